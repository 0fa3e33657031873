"""What a reader should know, whatever the verdict."""

import math
from collections.abc import Iterator

from ulpgate.approximations.language.graph import CONVERSIONS, Graph
from ulpgate.approximations.numbers.formats import Format
from ulpgate.explain.causes import is_lost_constant
from ulpgate.explain.points import describe_row, input_values
from ulpgate.explain.specials import SpecialInputs, dropped_nan
from ulpgate.explain.wording import at_inputs, short
from ulpgate.inputs.source import Suspect
from ulpgate.schema.numbers import counted
from ulpgate.schema.report import Result, ResultWarning, WarningCode
from ulpgate.sweep.case import Case
from ulpgate.sweep.runner import CaseRunner
from ulpgate.sweep.statistics import Statistics

Found = Iterator[tuple[WarningCode, str]]


def warnings_of(
    result: Result,
    runner: CaseRunner,
    totals: Statistics,
    specials: SpecialInputs,
    unjudged_nan: Suspect | None,
) -> list[ResultWarning]:
    case = runner.case
    found = [
        *_of_nans(runner, specials, unjudged_nan),
        *_of_results(result, case, totals),
        *_of_formulas(case),
    ]
    return [ResultWarning(code=code, message=text) for code, text in dict.fromkeys(found)]


def _of_nans(runner: CaseRunner, specials: SpecialInputs, unjudged: Suspect | None) -> Found:
    case = runner.case
    if unjudged:
        place = (
            describe_row(unjudged.inputs, "a row")
            if case.lengths
            else at_inputs(input_values(unjudged.inputs), case.dtype)
        )
        told = f"For {place} the candidate gives NaN through 0/0, 0*inf or inf - inf"
        yield "nan_unjudged", f"{told}. The reference has no value there, so it is not judged."
    if specials.refused:
        values = ", ".join(map(str, specials.refused))
        yield "skipped", f"Not judged: inputs of {values}. {specials.causes[-1]}."
    if point := dropped_nan(runner, specials.reported):
        place = (
            "a row with a NaN"
            if case.lengths
            else at_inputs(input_values(point.inputs), case.dtype)
        )
        given = short(point.results[0], case.output)
        other = "baseline" if case.sides[1:] else "reference"
        yield "nan_dropped", f"For {place} the candidate gives {given}, and the {other} NaN."


def _of_results(result: Result, case: Case, totals: Statistics) -> Found:
    noun = "output" if case.lengths else "input"
    if case.points is not None and (count := int(totals.total("result_overflows"))):
        beyond = f"the exact result is too large for {case.output.name}"
        yield "result_overflows", f"On {counted(count, f'given {noun}')} {beyond}."
    if count := int(totals.total("differs_in_kind")):
        where = f"on {counted(count, noun)} where the baseline is not"
        advice = "" if case.request.parity else "; `parity` would test that"
        yield "differs_in_kind", f"The candidate is finite {where}{advice}."
    formats = [_widest(side.lowered) for side in case.sides if side.lowered]
    is_excused = result.candidate.violations > result.regressions
    if is_excused and len(formats) == 2 and not formats[1].holds(formats[0]):
        own, theirs = (entry.name for entry in formats)
        told = (
            f"The baseline excuses errors, but it computes in {theirs} and the candidate in {own}"
        )
        yield (
            "baseline_narrower",
            f"{told}; give both the same `compute` to compare like with like.",
        )
    if result.unrepresentable:
        count_of = counted(result.unrepresentable, noun)
        yield (
            "skipped",
            f"Not judged: {count_of} with a given value that {result.dtype} cannot hold.",
        )


def _widest(graph: Graph) -> Format:
    """The most precise format that it computes in."""
    nodes = [node for node in graph.nodes if node.args and node.op not in CONVERSIONS]
    formats = [node.format for node in nodes or graph.nodes]
    return max(formats, key=lambda entry: (entry.precision, entry.bits))


def _of_formulas(case: Case) -> Found:
    for side in case.sides:
        for node in filter(is_lost_constant, side.lowered.nodes if side.lowered else ()):
            becomes = "zero" if node.value == 0 else "NaN" if math.isnan(node.value) else "infinity"
            told = f"The {side.role}'s constant `{node.text}` rounds to {becomes}"
            yield "constant_lost", f"{told} in {node.format.name}."
        yield from side.warnings
    if parsed := case.sides[0].parsed:
        own = [name for name in parsed.variables if name in case.variables]
        intended = case.reference.variables
        given = case.request.varied()
        for name in (name for name in own if name not in intended and name not in given):
            yield "extra_variable", f"`{name}` is in the candidate but not in the reference."
        if own and intended and not set(own) & set(intended):
            yield "extra_variable", "The candidate and the reference share no variable."
