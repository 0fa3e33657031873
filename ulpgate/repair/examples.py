"""The inputs that proposals are quickly checked on: known failures, and a fixed sample."""

import numpy as np

from ulpgate.approximations.numbers.formats import Array
from ulpgate.inputs.samples import sample_inputs
from ulpgate.reference import pointwise
from ulpgate.reference.pointwise import Inputs
from ulpgate.schema.report import Result
from ulpgate.sweep.blocks import size_of
from ulpgate.sweep.case import Case

_MOST_EXAMPLES = 1200
_MOST_ROWS = 48
_REFERENCE_WORK = 100_000
_MOST_EDGES = 16


def failures(result: Result, case: Case) -> list[Inputs]:
    """The witnesses and worst inputs of a sweep, and the inputs just outside its safe ranges."""
    points = [*result.witnesses, result.candidate.worst]
    named = [*(point.inputs for point in points if point), result.first_failure]
    found: list[Inputs] = [
        {name: case.dtype.round(inputs[name]) for name in case.variables}
        for inputs in named
        if inputs and all(np.shape(inputs[name]) == _shape(case, name) for name in case.variables)
    ]
    if result.safe_ranges:
        (name, (first, last)), *_ = case.spans.items()
        edges = (case.dtype.ordinals(result.safe_ranges[:_MOST_EDGES]) + np.array([-1, 1])).ravel()
        found += as_examples({name: case.dtype.values(edges[(first <= edges) & (edges <= last)])})
    return found[: max(2, 4 * _affordable(case))]


def _affordable(case: Case) -> int:
    """How many inputs' exact values make up one budget of work."""
    return _REFERENCE_WORK // sum(map(pointwise.cost, case.exact.values()))


def as_examples(columns: dict[str, Array]) -> list[Inputs]:
    count = size_of(columns)
    return [{name: values[at, ...] for name, values in columns.items()} for at in range(count)]


def sample(case: Case) -> list[Inputs]:
    count = max(1, min(_MOST_ROWS if case.lengths else _MOST_EXAMPLES, _affordable(case)))
    drawn = as_examples(sample_inputs(count, case.dtype, case.lengths, case.spans, case.points))
    if case.points is None or not case.lengths:
        return drawn
    padding = {name: np.zeros_like(x) if x.ndim else x for name, x in drawn[0].items()}
    return [padding, *drawn]


def _shape(case: Case, name: str) -> tuple[int, ...]:
    return (case.lengths[name],) if name in case.lengths else ()
