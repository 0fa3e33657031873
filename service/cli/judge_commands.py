"""`evaluate` and `check`."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TypeVar

from typer import Argument, Option

from ulpgate.render.document import Heading, Items
from ulpgate.render.reports import full_document, short_document
from ulpgate.schema.comparison import ComparisonReport
from ulpgate.schema.errors import RequestError
from ulpgate.schema.report import Envelope, Report
from ulpgate.service.cli import terminal
from ulpgate.service.cli.exits import FAILED, VERDICT_CODES
from ulpgate.service.cli.flags import AsJson, Catalogue, Scheduler, Server, Token, Verbose
from ulpgate.service.cli.request_flags import with_request_flags
from ulpgate.service.errors import explain

_Report = TypeVar("_Report", bound=Envelope)


@with_request_flags
def evaluate(
    flags: dict[str, Any],
    catalogue: Catalogue = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
    export: Annotated[
        Path | None, Option(metavar="DIR", help="Write each witness there as a NumPy script.")
    ] = None,
    scheduler: Scheduler = None,
    server: Server = None,
    token: Token = None,
) -> int:
    """Judge a rewrite, or entries of the catalogue.

    Exits 0 for safe, likely_safe or no_worse, 1 for unsafe, 2 for bad input, 3 for inconclusive
    and 4 if the work failed. With --fail-on, an unsafe result of a milder severity exits 0.

    \b
      ulpgate evaluate migraphx.gelu_erf --dtype fp16
      ulpgate evaluate --baseline 'log1p(x)' --candidate 'log(1 + x)' --range x=-0.5:10
    """
    from ulpgate.service.cli import fields, running

    if export:
        with _writable("--export", export):
            export.mkdir(parents=True, exist_ok=True)
    with running.users_output_aside():
        given = fields.request_fields(flags, catalogue, is_local=not server)
        with fields.pointing_into(given):
            report = running.run(given, catalogue, scheduler, server, token)
    code, notes = VERDICT_CODES[str(report.verdict)], []
    if fail_on := report.request.get("fail_on"):
        from ulpgate.gate import EXIT_CODES, Expectation

        outcome = Expectation(fail_on=fail_on).assess(report)
        code = EXIT_CODES[outcome.status]
        reasons = outcome.faults[0] if outcome.faults else ""
        notes.append(f"Gate: {outcome.status}. {reasons}")
    if as_json:
        terminal.print_json(report)
    else:
        document = full_document(report) if verbose else short_document(report)
        notes += [] if verbose else ["--verbose adds the measures, safe ranges and traces."]
        terminal.print_document([*document, Items(notes), Heading(f"Verdict: {report.verdict}")])
    if export:
        _export(report, export)
    return code


@contextmanager
def _writable(flag: str, path: Path) -> Iterator[None]:
    """For trying a destination before the work, when a slip in it costs nothing."""
    try:
        yield
    except OSError as error:
        raise RequestError(flag, f"cannot write to {path}: {error.strerror}") from None


def empty_file(flag: str, path: Path | None) -> None:
    """Before the work, so that an earlier run's result cannot pass for this one's."""
    if path:
        with _writable(flag, path):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(b"")


def _export(report: Report, folder: Path) -> None:
    from ulpgate.render.script import witness_script

    if not any(result.witnesses for result in report.results):
        print("There is no witness to export.", file=sys.stderr)
    for number, result in enumerate(report.results):
        subject = re.sub(r"\W", "_", result.approximation or "witness")
        for index, witness in enumerate(result.witnesses):
            path = folder / f"{subject}_{result.dtype}_{number}_{index}.py"
            path.write_text(witness_script(result, witness), encoding="utf-8")
            print(f"Wrote {path}", file=sys.stderr)


def check(
    suite: Annotated[Path, Argument(metavar="FILE", help="A TOML suite of requests.")],
    junit: Annotated[Path | None, Option(metavar="FILE", help="Write JUnit XML.")] = None,
    markdown: Annotated[Path | None, Option(metavar="FILE", help="Write a summary.")] = None,
    fail_on: Annotated[
        list[str] | None,
        Option(metavar="SEVERITY,CODE,...", help="For each check that does not have its own."),
    ] = None,
    verbose: Verbose = False,
    catalogue: Catalogue = None,
    scheduler: Scheduler = None,
    server: Server = None,
    token: Token = None,
) -> int:
    """Run a suite of checks, and fail if one is not met."""
    from ulpgate.gate import CheckOutcome, run_suite
    from ulpgate.service.cli import running

    empty_file("--junit", junit)
    empty_file("--markdown", markdown)
    failures: list[str] = []

    def finished(work: Callable[[], _Report], kind: type[_Report]) -> _Report:
        """Work that fails is one check's error, so that the others' outcomes are not lost."""
        try:
            with running.users_output_aside():
                return work()
        except RequestError:
            raise
        except (Exception, SystemExit) as error:
            failures.append(explain(error))
            return kind(id="", status="failed", progress=0, request={}, error=failures[-1])

    def judged(given: dict[str, Any]) -> Report:
        return finished(partial(running.run, given, catalogue, scheduler, server, token), Report)

    def compared(programs: dict[str, str], options: dict[str, Any]) -> ComparisonReport:
        from ulpgate.service.jobs.comparisons import compare

        with running.progress_bar() as progress:
            return finished(
                partial(compare, programs, options, progress, scheduler), ComparisonReport
            )

    def show(one: CheckOutcome) -> None:
        terminal.print_finding(one.passed, one.name, one.headline)
        terminal.print_document(one.judged if verbose and one.judged else one.faults, indent=8)
        sys.stdout.flush()

    overrides = {"fail_on": ",".join(fail_on)} if fail_on else {}
    outcome = run_suite(suite, judged, compared, overrides, is_local=not server, on_check=show)
    if junit:
        junit.write_text(outcome.junit_xml(), encoding="utf-8")
    if markdown:
        markdown.write_text(outcome.markdown(), encoding="utf-8")
    print(outcome.score)
    return FAILED if failures else outcome.exit_code
