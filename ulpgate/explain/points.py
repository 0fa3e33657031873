"""Single inputs for the report, run again and given their value from mpmath."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from flint import arb

from ulpgate.approximations.numbers import reals
from ulpgate.approximations.numbers.formats import Array
from ulpgate.approximations.semantics.exact import exact_values
from ulpgate.inputs.source import Suspect
from ulpgate.reference.pointwise import FAR, Inputs, accurate_value, as_reals, is_accurate_enough
from ulpgate.reference.record import MpmathValue, record
from ulpgate.schema.report import InputValues
from ulpgate.schema.request import ROLES
from ulpgate.sweep.blocks import Columns
from ulpgate.sweep.runner import CaseRunner, Sweep

_END_BITS = 512


def results_at(runner: CaseRunner, role: str, columns: Columns) -> Array:
    """One side's results, a row per input, by another path than the sweep's."""
    side = runner.case.sides[ROLES.index(role)]
    return runner.launcher.trace(side.graph, columns)[-1] if side.graph else side.run(columns)


def input_values(inputs: Inputs) -> InputValues:
    return {name: value.tolist() for name, value in inputs.items()}


def describe_row(inputs: Inputs, origin: str) -> str:
    return f"{origin} ({'; '.join(_described(name, row) for name, row in inputs.items())})"


def _described(name: str, row: Array) -> str:
    values = row.astype(np.float64)
    if not row.size:
        return f"{name}: no number"
    if not row.ndim:
        return f"{name} = {values:.6g}"
    if values.min() == values.max():
        return f"{name}: {row.size:,} values of {values.min():.6g}"
    if masked := int(np.isneginf(values).sum()):
        return f"{_described(name, values[values != -np.inf])}, and {masked:,} of -inf"
    with np.errstate(all="ignore"):
        moments = f"mean {values.mean():.6g}, spread {values.std():.3g}"
    return f"{name}: {row.size:,} values from {values.min():.6g} to {values.max():.6g}, {moments}"


def _hex(value: float) -> str:
    if isinstance(value, int):
        return hex(value)
    mantissa, mark, exponent = value.hex().partition("p")
    return f"{mantissa.rstrip('0').rstrip('.')}{mark}{exponent}"


@dataclass(frozen=True)
class EvaluatedPoint:
    runner: CaseRunner
    inputs: Inputs
    element: int
    results: list[float]  # the candidate's, then any baseline's
    steps: list[Array] | None = None  # each node's values, for a candidate that is a graph

    @classmethod
    def at(cls, runner: CaseRunner, inputs: Inputs, element: int = 0) -> "EvaluatedPoint":
        return next(cls.each(runner, [Suspect(inputs, element)]))

    @classmethod
    def each(cls, runner: CaseRunner, suspects: Sequence[Suspect]) -> Iterator["EvaluatedPoint"]:
        """Scalars run all together, and rows one at a time."""
        case = runner.case
        for batch in ([one] for one in suspects) if case.lengths else filter(None, [suspects]):
            columns = {
                name: np.stack([one.inputs[name] for one in batch]) for name in case.variables
            }
            steps = runner.launcher.trace(graph, columns) if (graph := case.sides[0].graph) else []
            results = steps[-1:]
            results += [
                results_at(runner, side.role, columns) for side in case.sides[len(results) :]
            ]
            for at, one in enumerate(batch):
                values = [side[at, one.element].item() for side in results]
                own = [np.array(step[at]) for step in steps]
                yield cls(runner, one.inputs, one.element, values, own or None)

    @cached_property
    def exact(self) -> reals.Real:
        return accurate_value(self.runner.case.reference, self.inputs, self.element)

    @cached_property
    def mpmath_value(self) -> MpmathValue | None:
        return record(self.runner.case.reference, self.inputs, self.element)

    @property
    def target(self) -> reals.Real:
        """The exact value, or the baseline's result where there is none."""
        stands_in = reals.is_nan(self.exact) and len(self.results) == 2
        return reals.real(self.results[1]) if stands_in else self.exact

    @cached_property
    def scale(self) -> float:
        if not (graph := self.runner.case.exact.get("scale")):
            return 0.0
        size = abs(reals.to_double(accurate_value(graph, self.inputs, self.element)))
        return size if math.isfinite(size) else 0.0

    def differs(self, a: reals.Real, b: reals.Real) -> bool:
        """Whether a is beyond the tolerance of b: a second opinion on the compiled scorer."""
        if reals.is_unknown(a) or reals.is_unknown(b):
            return False
        x, y, case = reals.to_double(a), reals.to_double(b), self.runner.case
        if not math.isfinite(x) or not math.isfinite(y):
            return not (x == y or (x != x and y != y))
        if min(abs(x), abs(y)) > FAR and x * y > 0:
            return False
        with reals.precision(256):
            gap = abs(reals.to_double(reals.apply("sub", a, b)))
        # The sweep may have told an error from its threshold more finely than doubles can here.
        return bool(
            gap > case.tolerance.allowed(max(abs(y), self.scale), case.output) * (1 - 2.0**-40)
        )

    @property
    def is_changed(self) -> bool:
        """Whether parity is asked for, and the two results differ."""
        return self.runner.case.request.parity and repr(self.results[0]) != repr(self.results[1])

    @property
    def violates(self) -> bool:
        if not is_accurate_enough(self.exact) or not (error := self.errors()[0]):
            return False
        return error == math.inf or self.differs(reals.real(self.results[0]), self.target)

    def errors(self, side: int = 0) -> tuple[float, float]:
        """The absolute error and the error in ULP."""
        output, y, exact = self.runner.case.output, self.results[side], self.target
        double = reals.to_double(exact)
        if math.isnan(y) and math.isnan(double) and (rule := self.runner.case.nan_rule):
            return (math.inf, math.inf) if rule.regresses != "never" else (0.0, 0.0)
        if not math.isfinite(y) or not math.isfinite(double):
            nearest = float(output.round(double)) if not output.is_integer else double
            return (
                (0.0, 0.0)
                if y == nearest or (y != y and nearest != nearest)
                else (math.inf, math.inf)
            )
        with reals.precision(256):
            error = abs(reals.to_double(reals.apply("sub", reals.real(y), exact)))
        return error, error / float(output.ulp(double))

    def fields(self) -> dict[str, Any]:
        baseline = self.results[1] if len(self.results) == 2 else None
        return {
            "inputs": input_values(self.inputs),
            "element": self.element if self.runner.case.reference.result.length else None,
            "candidate": self.results[0],
            "baseline": baseline,
            "reference": self.mpmath_value.text if self.mpmath_value else "undecided",
            "inputs_hex": {
                name: _hex(value.item()) for name, value in self.inputs.items() if not value.ndim
            },
            "candidate_hex": _hex(self.results[0]),
            "baseline_hex": None if baseline is None else _hex(baseline),
        }


def absolute_errors_at_ends(sweep: Sweep) -> list[float]:
    """Each side's greater error at the first and last input, exactly.

    An error far below an ULP is lost in the fast reference's bound, yet at large values it can be
    the largest in absolute terms. Where it is, it grows toward the ends.
    """
    case, last = sweep.runner.case, len(sweep.blocks) - 1
    errors = [0.0] * len(case.sides)
    if case.lengths or case.output.is_integer or "precondition" in case.exact:
        return errors
    ends = (0, 0), (last, int(sweep.blocks.counts[last]) - 1)
    for point in EvaluatedPoint.each(
        sweep.runner, [Suspect(sweep.input_at(*at), 0) for at in ends]
    ):
        with reals.precision(_END_BITS):
            exact = exact_values(case.reference, as_reals(point.inputs))[-1]
            if reals.is_unknown(exact) or not abs(reals.to_double(exact)) < case.output.largest:
                continue
            for side, result in enumerate(point.results):
                if math.isfinite(result):
                    errors[side] = max(errors[side], float((arb(exact) - result).abs_lower()))
    return errors
