"""A report as a document."""

import json
import shlex
from collections import Counter
from collections.abc import Iterable, Mapping

from ulpgate.render.document import Block, Code, Document, Heading, Items, Table, code
from ulpgate.render.phrases import (
    blame,
    conditions,
    extent,
    figure,
    harm,
    label,
    point_text,
    source_of,
    subject,
)
from ulpgate.schema.report import (
    VERDICTS_WORST_FIRST,
    Measures,
    Report,
    Result,
    ResultWarning,
    Witness,
    worst_first,
)
from ulpgate.schema.request import ROLES

MEASURES = [name for name in Measures.model_fields if name not in ("histogram", "worst")]
_COUNTS = (
    "undefined", "undecided", "unrepresentable", "regressions", "improvements", "differences",
)  # fmt: skip
_FAULTS = ("nan", "overflow", "missed_overflow")
# How many statements of each kind fit one screen.
_AT_A_GLANCE = {
    "witness": 1, "range": 2, "family": 1, "unjudged": 3, "advice": 2, "repair": 2, "reference": 1,
    "note": 2,
}  # fmt: skip
_SHOWN_APART = ("headline", "warning")
_SHOWN_RANGES = 6
_SHOWN_STEPS = 24
_SHOWN_LINES = 400
_STEP_WIDTH = 60


def title(result: Result) -> str:
    return f"{harm(result)} ({subject(result)})"


def short_document(report: Report) -> Document:
    """One screen: how the worst result fails, why and what to do, then each other's headline."""
    worst, *others = worst_first(report.results)
    kinds = _AT_A_GLANCE | ({"repair": 0} if worst.repairs else {})  # those follow, to be copied
    blamed = [f"Blamed: {blame(one)}" for one in worst.witnesses[:1] if one.line]
    document: Document = [Heading(harm(worst)), _side_by_side(worst)]
    document += [
        Items([*_said(worst, kinds), *blamed, *warnings(worst).texts, _judged(worst, report)])
    ]
    document += _repairs(worst, most=2)
    shown = {warning.message for warning in worst.warnings}
    for result in others:
        fresh = [warning for warning in result.warnings if warning.message not in shown]
        shown |= {warning.message for warning in fresh}
        document += [Heading(title(result)), Items([*map(_warning, fresh)])]
        document += _repairs(result, most=1)
    return [*document, *_overview(report, with_table=False)]


def full_document(report: Report) -> Document:
    document: Document = []
    for result in worst_first(report.results):
        told = " ".join(one.text for one in result.statements if one.kind not in _SHOWN_APART)
        document += [Heading(title(result)), told if result.statements else result.summary]
        document += [Items([*warnings(result).texts, _judged(result, report)])]
        document += [*sources(result), *_figures(result), *_repairs(result)]
        for witness in result.witnesses:
            document += [Heading(_kind(witness), 3), point_text(witness, in_full=True)]
            document += _trace(witness)
    return [*document, *_overview(report, with_table=True)]


def in_brief(result: Result, report: Report) -> Document:
    """What follows a `title` in a gate's message. Each witness is there to be copied."""
    told = _said(result, {"verdict": 1} | _AT_A_GLANCE | {"witness": 0})
    if result.verdict == "inconclusive":  # its witness may be of another run than the figures
        told += _said(result, {"witness": 1}) if result.statements else []
    lines = [f"{_kind(one)}: {point_text(one)}" for one in result.witnesses]
    return [" ".join(told), Items([*warnings(result).texts, *lines, _judged(result, report)])]


def _said(result: Result, most: Mapping[str, int]) -> list[str]:
    """The first statements of some kinds. An older report has only its summary."""
    seen, texts = Counter[str](), []
    for statement in result.statements:
        seen[statement.kind] += 1
        if seen[statement.kind] <= most.get(statement.kind, 0):
            texts.append(statement.text)
    return texts if result.statements else [result.summary]


def _judged(result: Result, report: Report) -> str:
    settings = (
        f"{name.replace('_', ' ')} {code(text)}"
        for name, text in conditions(result, report).items()
    )
    return f"Judged {'; '.join([extent(result), *settings])}"


def _measures(result: Result, names: Iterable[str], corner: str) -> Table:
    sides = {role.capitalize(): side for role in ROLES if (side := getattr(result, role))}
    rows = [
        [label(Measures, name), *(figure(getattr(side, name)) for side in sides.values())]
        for name in names
        if getattr(result.candidate, name) is not None
    ]
    return Table([[corner, *sides], *rows], figures=(1, 2))


def _side_by_side(result: Result) -> Block:
    if result.stopped_early:
        return subject(result)
    sides = [side for side in (result.candidate, result.baseline) if side]
    faults = [name for name in _FAULTS if any(getattr(side, name) for side in sides)]
    return _measures(
        result, ["everyday_max_ulp", "max_ulp", "violations", *faults], subject(result)
    )


def _warning(warning: ResultWarning) -> str:
    return f"Warning {code(warning.code)}: {warning.message}"


def warnings(result: Result) -> Items:
    return Items([*map(_warning, result.warnings)])


def sources(result: Result) -> Document:
    document: Document = []
    for role in (*ROLES, "reference"):
        if lines := (source_of(result, role) or "").strip().splitlines():
            cut = f", its first {_SHOWN_LINES} lines" if len(lines) > _SHOWN_LINES else ""
            document += [f"{role.capitalize()}{cut}:", Code("\n".join(lines[:_SHOWN_LINES]))]
    return document


def skipped(report: Report) -> Items:
    return Items(
        [f"Skipped {one.approximation} in {one.dtype}: {one.reason}" for one in report.skipped]
    )


def _kind(witness: Witness) -> str:
    if not witness.regression:
        return "Violation that the baseline shares"
    return f"Regression ({witness.severity})" if witness.severity else "Regression"


def _overview(report: Report, with_table: bool) -> Document:
    if len(report.results) == 1:
        return [skipped(report)]
    counts = Counter(result.verdict for result in report.results)
    counted = ", ".join(f"{counts[one]} {one}" for one in VERDICTS_WORST_FIRST if counts[one])
    rows = [["Result", "Verdict", "Severity", "Max ULP", "Regressions", "Inputs"]]
    for one in report.results:
        figures = (one.candidate.max_ulp, one.regressions, one.inputs)
        shown = ["" if one.stopped_early else figure(value) for value in figures]
        rows.append([subject(one), one.verdict, one.severity or "", *shown])
    table: Document = [Table(rows, figures=(3, 4, 5))] if with_table else []
    return [Heading(f"{len(report.results)} results: {counted}"), *table, skipped(report)]


def _figures(result: Result) -> Document:
    if result.stopped_early:
        return []
    lists = {
        "Counts": [f"{count:,} {name}" for name in _COUNTS if (count := getattr(result, name))],
        "By preset": [f"{name} {verdict}" for name, verdict in result.verdicts.items()],
        "Safe ranges": _widest(result.safe_ranges if result.candidate.violations else []),
        "Decided ranges": _widest(result.decided_ranges),
    }
    document: Document = [
        Heading("Measures", 3),
        _measures(result, MEASURES, "Measure"),
        Items([f"{name}: {', '.join(items)}" for name, items in lists.items() if items]),
    ]
    if families := sorted(result.families, key=lambda family: not family.failing):
        found = [
            f"{one.name}{' fails' * one.failing}{' is clear' * one.is_clear}: " for one in families
        ]
        summaries = [start + one.summary for start, one in zip(found, families, strict=True)]
        document += [Heading("Row families", 3), Items(summaries)]
    return document


def _widest(ranges: list[tuple[float, float]]) -> list[str]:
    widest = sorted(sorted(ranges, key=lambda ends: ends[0] - ends[1])[:_SHOWN_RANGES])
    rest = [f"and {len(ranges) - len(widest)} narrower"] if len(ranges) > len(widest) else []
    return [*(f"[{low}, {high}]" for low, high in widest), *rest]


def _trace(witness: Witness) -> Document:
    steps = witness.trace
    culprit = next((at for at, step in enumerate(steps) if step.is_culprit), 0)
    first = max(0, min(culprit - _SHOWN_STEPS // 2, len(steps) - _SHOWN_STEPS))
    rows = [["", "Line", "Operation", "Format", "Value", "Exact"]]
    for step in steps[first : first + _SHOWN_STEPS]:
        text = step.text if len(step.text) <= _STEP_WIDTH else f"{step.text[: _STEP_WIDTH - 3]}..."
        marks = [">" * step.is_culprit, str(step.line or "")]
        rows.append([*marks, code(text), step.format, str(step.value), step.exact])
    if not any(step.line for step in steps):
        rows = [[mark, *rest] for mark, _, *rest in rows]
    cut = f"These are {_SHOWN_STEPS} of {len(steps)} operations; the JSON report has all."
    return [Table(rows), cut * (len(steps) > _SHOWN_STEPS)] if steps else []


def _repairs(result: Result, most: int | None = None) -> Document:
    document: Document = []
    for repair in result.repairs[:most]:
        side, state = repair.candidate, str(repair.verdict)
        if repair.severity:
            state = f"clears the gate, but is still {repair.severity}"
        document += [
            f"Repair ({state}, {repair.cost:.3g} times the cost): {repair.description}",
            Code(f"--candidate {shlex.quote(side if isinstance(side, str) else json.dumps(side))}"),
        ]
    return document
