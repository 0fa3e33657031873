"""A suite's check that compares two tensor programs."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ulpgate.approximations.errors import suggestion
from ulpgate.gate.expectation import Expectation
from ulpgate.gate.outcome import CheckOutcome
from ulpgate.render.comparisons import comparison_document
from ulpgate.render.document import Document, Heading, code
from ulpgate.schema.comparison import CompareOptions, ComparisonReport
from ulpgate.schema.errors import RequestError
from ulpgate.schema.report import GateStatus, gate_status

# Takes each role's FILE.py[:NAME], and the options.
Comparer = Callable[[dict[str, str], dict[str, Any]], ComparisonReport]
_PROGRAMS = ("baseline", "candidate", "reference")
_KEYS = (*CompareOptions.model_fields, "expect", "name")


def run_comparison(
    table: dict[str, Any], defaults: dict[str, Any], folder: Path, compare: Comparer
) -> CheckOutcome:
    """Options may stand in the `compare` table or beside it. Raises `RequestError`."""
    options, inner = dict(table), table["compare"]
    if not isinstance(inner, dict) or not inner.keys() >= {*_PROGRAMS[:2]}:
        example = '{ baseline = "model.py", candidate = "model_new.py:NAME" }'
        raise RequestError("compare", f"expected two files, as in {example}")
    programs = {role: _located(role, inner[role], folder) for role in _PROGRAMS if role in inner}
    for key in options.keys() & inner.keys():
        raise RequestError(key[:100], "it is given both in `compare` and beside it")
    options |= {key: value for key, value in inner.items() if key not in _PROGRAMS}
    for key in options.keys() - {*_KEYS, "compare"}:
        raise RequestError(key[:100], f"a comparison has no such key{suggestion(key, _KEYS)}")
    # The default `ranges` are of formulas' variables, and not of these programs' arguments.
    options = {key: defaults[key] for key in _KEYS if key in defaults and key != "ranges"} | options
    expectation, options = Expectation.split(options)
    if expectation.expect == "safe":
        raise RequestError("expect", "a comparison is at best likely_safe")
    given = {key: options[key] for key in CompareOptions.model_fields if key in options}
    return _assess(expectation, compare(programs, given))


def _located(role: str, given: Any, folder: Path) -> str:
    if not isinstance(given, str):
        raise RequestError(f"compare.{role}", 'expected "FILE.py" or "FILE.py:NAME"')
    return str(folder / Path(given.strip()).expanduser())


def _assess(expectation: Expectation, report: ComparisonReport) -> CheckOutcome:
    if report.status != "done":
        return CheckOutcome("error", f"the job is {report.status}: {report.error}")
    expect, named = expectation.expect, expectation.fail_on or []
    codes = [warning.code for warning in report.warnings]
    status = gate_status(report, None if expect else named)
    headline = report.headline.removesuffix(".")
    if expect in ("unsafe", "inconclusive"):
        unmet: GateStatus = "inconclusive" if report.verdict == "inconclusive" else "failed"
        status = "passed" if report.verdict == expect else unmet
        headline = headline if status == "passed" else f"expected {expect}: {headline}"
    if any(one in named for one in codes):
        status = "failed"
    if codes:
        headline += f"; warnings: {', '.join(map(code, dict.fromkeys(codes)))}"
    faults = [] if status == "passed" else comparison_document(report, verbose=False)[1:]
    return CheckOutcome(status, headline, faults, _nested(comparison_document(report)))


def _nested(document: Document) -> Document:
    """Its headings go below the check's own."""
    return [Heading(one.text, one.level + 3) if type(one) is Heading else one for one in document]
