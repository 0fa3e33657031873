"""A report as CSV or Markdown."""

import csv
import io
import re
from typing import Any

from ulpgate.render.document import Heading, to_markdown
from ulpgate.render.phrases import conditions, harm, inputs_text, source_of
from ulpgate.render.reports import MEASURES, full_document, skipped
from ulpgate.schema.report import Report, Result
from ulpgate.schema.request import ROLES

_OWN_COLUMNS = ("approximation", "name", "dtype", "output_dtype", "length", "backend", "verdict")
_FIGURES = ("inputs", "undefined", "undecided", "regressions", "improvements", "differences")
# Always there, so that a column is not missed for being empty. Other conditions follow them.
_CONDITIONS = (
    "ranges", "points", "precondition", "samples", "seed", "tolerance", "scale", "parity",
    "candidate_options", "baseline_options",
)  # fmt: skip


def as_markdown(report: Report) -> str:
    severity = f" ({report.severity})" if report.severity else ""
    return to_markdown([Heading(f"Verdict: {report.verdict}{severity}", 1), *full_document(report)])


def as_csv(report: Report) -> str:
    """One line for each result."""
    return csv_text([_csv_row(result, report) for result in report.results])


def csv_text(rows: list[dict[str, Any]]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, list({name: None for row in rows for name in row}))
    writer.writeheader()
    writer.writerows({name: _cell(value) for name, value in row.items()} for row in rows)
    return text.getvalue()


def _csv_row(result: Result, report: Report) -> dict[str, Any]:
    def whole(owner: object, name: str) -> Any:
        return None if result.stopped_early else getattr(owner, name, None)

    row = {name: getattr(result, name) for name in (*_OWN_COLUMNS, "exhaustive")}
    row |= {name: whole(result, name) for name in _FIGURES}
    for role in ROLES:
        row[role] = source_of(result, role)
        row |= {f"{role}_{name}": whole(getattr(result, role), name) for name in MEASURES}
    witness = next(iter(result.witnesses), None)
    row |= {
        "witness": witness and inputs_text(witness),
        "cause": witness and witness.cause,
        "culprit": witness and witness.culprit,
        "summary": result.summary,
        "line": witness and witness.line,
        "severity": result.severity,
        "headline": harm(result),
        "warnings": " ".join(f"{one.code}: {one.message}" for one in result.warnings),
        "skipped": "; ".join(skipped(report).texts),
        "unrepresentable": whole(result, "unrepresentable"),
        "simulated": result.simulated,
        "stopped_early": result.stopped_early,
        "reference": source_of(result, "reference"),
    }
    return row | dict.fromkeys(_CONDITIONS) | conditions(result, report)


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like one of its formulas."""
    is_risky = isinstance(value, str) and re.match(r"[\t\r\n]|\s*[=+\-@]", value)
    return f"'{value}" if is_risky else value
