"""A comparison of tensor programs as a document, for the terminal, assertions and Markdown."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from ulpgate.render.document import Code, Document, Heading, Items, Table, code
from ulpgate.render.phrases import figure, label
from ulpgate.schema.comparison import Accuracy, ComparisonReport, TrialResult, TrialWitness
from ulpgate.schema.report import VERDICTS_WORST_FIRST
from ulpgate.schema.request import ROLES

_ON_A_SCREEN = 3  # of each list
_NEAREST_TRIALS = 10
_UNJUDGED = ("refused", "doubtful")


def comparison_document(report: ComparisonReport, verbose: bool = True) -> Document:
    """Unless `verbose`, it has the start of each list, and fits a screen."""
    most = None if verbose else _ON_A_SCREEN
    warnings = [f"Warning {code(one.code)}: {one.message}" for one in report.warnings]
    notes = ["It stopped early, so it may be worse."] if report.stopped_early else []
    document: Document = [Heading(report.headline, 1), report.summary, Items([*warnings, *notes])]
    document += _outputs(report, most)
    for witness in report.witnesses[:most]:
        document += _witness(witness, verbose)
    if rest := report.witnesses[most:] if most else []:
        document.append("And: " + ", ".join(f"{one.severity} {one.cause}" for one in rest))
    document += _unjudged(report.trial_results, most)
    return [*document, *_sizes(report), *_nearest(report.trial_results)] if verbose else document


def trial_rows(report: ComparisonReport) -> list[dict[str, Any]]:
    """For CSV. Each row repeats the verdict, so that no passed trial stands for the whole."""
    whole = {
        "verdict": report.verdict,
        "worst_severity": report.severity,
        "headline": report.headline,
        "warnings": " ".join(f"{one.code}: {one.message}" for one in report.warnings),
    }
    return [trial.model_dump() | whole for trial in report.trial_results] or [whole]


def _outputs(report: ComparisonReport, most: int | None) -> Document:
    outputs = sorted(report.outputs, key=lambda one: VERDICTS_WORST_FIRST.index(one.verdict))
    measures = list(Accuracy.model_fields)
    rows = [["Output", "Side", *(label(Accuracy, name) for name in measures), "Verdict"]]
    for output in outputs[:most]:
        name = f"{code(output.name)} {output.dtype} {output.shape}"
        verdict = f"{output.verdict}, {output.severity}" if output.severity else output.verdict
        for role, first, last in zip(ROLES, (name, ""), (verdict, ""), strict=True):
            figures = [figure(getattr(getattr(output, role), one, None)) for one in measures]
            rows.append([first, role, *figures, last])
    rest = Counter(one.verdict for one in outputs[most:]) if most else {}
    more = [f"And {count} more that are {verdict}." for verdict, count in rest.items()]
    return [Heading("On the example"), Table(rows, range(2, 6)), Items(more)] if outputs else []


def _witness(witness: TrialWitness, verbose: bool) -> Document:
    lines = [f"Sizes: {_shapes(witness.shapes)}"]
    if witness.candidate is not None:
        lines.append(
            f"{code(witness.output)} at {witness.index} is {witness.candidate:.7g}; "
            f"baseline {_value(witness.baseline)}, exact {_value(witness.reference)}"
        )
    if reason := witness.reason or code(witness.culprit):
        has_line = not witness.line or f"line {witness.line}" in reason
        lines.append(f"Why: {reason}" if has_line else f"Why: {reason} (line {witness.line})")
    cause = witness.cause.replace("_", " ").replace("nan", "NaN")
    document: Document = [Heading(f"{witness.severity} {cause}: {witness.recipe}"), Items(lines)]
    if verbose and witness.request:
        document += ["A request for `evaluate` reproduces it:", Code(json.dumps(witness.request))]
    return document


def _unjudged(trials: Sequence[TrialResult], most: int | None) -> Document:
    unjudged = [trial for trial in trials if trial.outcome in _UNJUDGED]
    counts = Counter((trial.outcome, trial.reason) for trial in unjudged)
    recipes = {(trial.outcome, trial.reason): trial.recipe for trial in reversed(unjudged)}
    lines = [
        f"{count:,} {outcome}, such as {recipes[outcome, reason]}: {reason}"
        for (outcome, reason), count in counts.most_common(most)
    ]
    if len(counts) > len(lines):
        lines.append(f"And {len(counts) - len(lines)} more reasons.")
    return [Heading("Not judged"), Items(lines)] if lines else []


def _sizes(report: ComparisonReport) -> Document:
    rows = [[_shapes(one.shapes), figure(one.trials), figure(one.refused)] for one in report.sizes]
    return [Heading("Sizes"), Table([["Shapes", "Judged", "Refused"], *rows], (1, 2))]


def _nearest(trials: Sequence[TrialResult]) -> Document:
    def rank(trial: TrialResult) -> tuple[bool, float]:
        ratio = (trial.error or 0) / trial.yardstick if trial.yardstick else 0
        return trial.outcome == "regression", ratio if ratio == ratio else float("inf")

    judged = sorted((one for one in trials if one.outcome not in _UNJUDGED), key=rank, reverse=True)
    rows = [
        [one.severity or one.outcome, one.recipe, figure(one.error), figure(one.yardstick)]
        for one in judged[:_NEAREST_TRIALS]
    ]
    header = ["Outcome", "Trial", "RMS error", "Yardstick"]
    return [Heading("Worst trials"), Table([header, *rows], (2, 3))] if rows else []


def _shapes(shapes: Mapping[str, list[int]]) -> str:
    return ", ".join(f"{code(name)} {shape}" for name, shape in shapes.items())


def _value(value: float | None) -> str:
    return "none" if value is None else f"{value:.7g}"
