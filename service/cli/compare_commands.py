"""`compare`."""

import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ulpgate.render.comparisons import comparison_document
from ulpgate.render.document import Heading, Items, to_markdown
from ulpgate.schema.report import gate_status
from ulpgate.service.cli import terminal
from ulpgate.service.cli.flags import AsJson, Scheduler, Verbose
from ulpgate.service.cli.judge_commands import _writable, empty_file
from ulpgate.service.cli.request_flags import with_compare_flags


@with_compare_flags
def compare(
    flags: dict[str, Any],
    baseline: Annotated[str, Argument(metavar="BASELINE.py[:NAME]", help="With `get_inputs`.")],
    candidate: Annotated[str, Argument(metavar="CANDIDATE.py[:NAME]", help="What replaces it.")],
    reference: Annotated[
        str | None, Option(metavar="FILE.py[:NAME]", help="To run in fp64. Default: the baseline.")
    ] = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
    export: Annotated[
        Path | None, Option(metavar="DIR", help="Write each witness there as a test.")
    ] = None,
    markdown: Annotated[Path | None, Option(metavar="FILE", help="Write the report.")] = None,
    scheduler: Scheduler = None,
) -> int:
    """Judge a tensor program against its PyTorch baseline, with no tolerance to choose.

    Without NAME the files are in KernelBench's form: Model, ModelNew, get_inputs and
    get_init_inputs. The exit codes are those of evaluate.

    \b
      ulpgate compare model.py model_new.py
      ulpgate compare ops.py:attention kernels.py:flash --backward --fail-on major
    """
    from ulpgate.gate import EXIT_CODES
    from ulpgate.service.cli import fields, running
    from ulpgate.service.jobs import comparisons

    empty_file("--markdown", markdown)
    if export:
        with _writable("--export", export):
            export.mkdir(parents=True, exist_ok=True)
    programs = {"baseline": baseline, "candidate": candidate}
    programs |= {"reference": reference} if reference else {}
    with running.users_output_aside(), running.progress_bar() as progress:
        report = comparisons.compare(programs, fields.read_flags(flags), progress, scheduler)
    fail_on = report.request.get("fail_on")
    status = gate_status(report, fail_on)
    if markdown:
        markdown.write_text(to_markdown(comparison_document(report)), encoding="utf-8")
    if as_json:
        terminal.print_json(report)
    else:
        notes = [f"Gate: {status}."] if fail_on else []
        notes += (
            [] if verbose else ["--verbose adds the sizes, the worst trials and every witness."]
        )
        notes += (
            ["--export DIR saves each witness as a test."]
            if report.witnesses and not export
            else []
        )
        document = comparison_document(report, verbose)
        terminal.print_document([*document, Heading(f"Verdict: {report.verdict}"), Items(notes)])
    if export and not report.witnesses:
        print("There is no witness to export.", file=sys.stderr)
    for number, witness in enumerate(report.witnesses if export else ()):
        path = Path(export or "", f"test_{witness.cause}_{number}.py")
        path.write_text(witness.test, encoding="utf-8")
        print(f"Wrote {path}", file=sys.stderr)
    return EXIT_CODES[status]
