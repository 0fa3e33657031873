"""`scan`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ulpgate.render.document import Items, code, to_markdown
from ulpgate.schema.errors import RequestError
from ulpgate.schema.report import SEVERITIES_WORST_FIRST, gate_status
from ulpgate.service.cli import terminal
from ulpgate.service.cli.exits import FAILED
from ulpgate.service.cli.flags import AsJson, Catalogue, Verbose


def scan(
    model: Annotated[Path, Argument(metavar="MODEL.onnx", help="An fp32 ONNX model.")],
    inputs: Annotated[
        Path | None, Option(metavar="BATCH.npz", help="Real inputs by name; or .safetensors.")
    ] = None,
    dtype: Annotated[str, Option(metavar="FORMAT", help="fp16 or bf16.")] = "fp16",
    fail_on: Annotated[
        list[str] | None,
        Option(
            metavar="SEVERITY", help="The mildest that exits 1: critical, major (default), minor."
        ),
    ] = None,
    write: Annotated[
        Path | None, Option(metavar="FIXED.onnx", help="Save the mixed-precision model.")
    ] = None,
    markdown: Annotated[Path | None, Option(metavar="FILE", help="Write the report.")] = None,
    catalogue: Catalogue = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> int:
    """Tell whether a model runs in fp16 or bf16, and which of its nodes must stay in fp32.

    Exits 1 for a major or critical model, 2 for bad input, 3 if the scan is inconclusive
    and 4 if the work failed.

    \b
      ulpgate scan model.onnx --inputs batch.npz --write fixed.onnx
    """
    from ulpgate.gate import EXIT_CODES
    from ulpgate.render.scans import scan_document
    from ulpgate.scanning import scan as scan_model
    from ulpgate.service.cli.judge_commands import empty_file
    from ulpgate.service.cli.running import progress_bar

    given = [word.strip().lower() for word in ",".join(fail_on or ["major"]).split(",")]
    for word in given:
        if word not in SEVERITIES_WORST_FIRST:
            raise RequestError("--fail-on", f"expected critical, major or minor, not {word[:40]!r}")
    if markdown and markdown.resolve() in [x.resolve() for x in (model, inputs, write) if x]:
        raise RequestError("--markdown", f"{markdown} would replace a model or the batch")
    empty_file("--markdown", markdown)
    with progress_bar() as progress:
        report = scan_model(
            model, inputs or {}, dtype, progress=progress, write=write, catalogue=catalogue
        )
    if markdown:
        markdown.write_text(to_markdown(scan_document(report)), encoding="utf-8")
    if as_json:
        terminal.print_json(report)
    else:
        notes = [] if verbose else ["--verbose lists everything, and the arithmetic assumed."]
        if report.output_error_written is not None:
            error = f"{report.output_error_written:.2g}"
            notes.append(f"Wrote {code(str(write))}. On ONNX Runtime's CPU its error is {error}.")
        elif report.keep_fp32 and not write:
            notes.append("--write FIXED.onnx saves the model with those nodes kept.")
        terminal.print_document([*scan_document(report, verbose), Items(notes)])
    if report.write_error:
        print(f"failed: {write} was not written: {report.write_error}", file=sys.stderr)
        return FAILED
    return EXIT_CODES[gate_status(report, given)]
