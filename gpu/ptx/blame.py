"""Finds, in logged runs, the instruction that spoiled a result."""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from typing import Any, Literal, NamedTuple

import numpy as np

from ulpgate.gpu.ptx.dataflow import Dataflow, Input, Operation
from ulpgate.gpu.ptx.kernel import TYPE_BITS, Instruction
from ulpgate.gpu.ptx.simulator import Log
from ulpgate.gpu.ptx.translation import LOG_WORDS

Cause = Literal["overflow", "domain", "underflow", "cancellation", "rounding"]
_EXACT: dict[str, Callable[..., Any]] = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": np.divide,
    "fma": lambda a, b, c: a * b + c, "mad": lambda a, b, c: a * b + c, "cvt": float,
    "rcp": np.reciprocal, "sqrt": np.sqrt, "rsqrt": lambda a: 1 / np.sqrt(a), "ex2": np.exp2,
    "lg2": np.log2, "sin": np.sin, "cos": np.cos, "tanh": np.tanh, "neg": operator.neg, "abs": abs,
    "min": lambda *x: np.fmin.reduce(x), "max": lambda *x: np.fmax.reduce(x),
    "dot": lambda c, *factors: c + sum(map(operator.mul, factors[::2], factors[1::2])),
}  # fmt: skip
_SUMS = frozenset({"add", "sub", "fma", "mad"})
_WITH_POLES = frozenset({"div", "rcp", "rsqrt", "lg2"})
_MAX_OPERATIONS, _MAX_LINES, _MAX_STEPS = 300_000, 24, 2000
_LONG_CHAIN = 5  # operations; a library function's polynomial makes one
_MAGNIFIES = 16  # a sum cancels if its result is this much smaller than a term


class Evaluated(NamedTuple):
    """A floating-point instruction in one thread. A tensor core's one operand is its addend."""

    instruction: Instruction
    operands: list[float]
    value: float


class Culprit(NamedTuple):
    """`before` is the last value of each other source line that its thread had run.

    Where rounding is to blame, `exact` is what the instruction would give had nothing rounded.
    Where a cancellation magnifies it, `source` is the instruction with most of that rounding.
    """

    cause: Cause
    evaluated: Evaluated
    before: list[Evaluated]
    exact: float | None = None
    source: Evaluated | None = None


class Tracker:
    """Keeps the logs of launches, as many of the last as fit, to trace results through them."""

    def __init__(self) -> None:
        self._logs: list[Log] = []

    def follow(self, log: Log | None) -> None:
        self._logs = [*self._logs, log] if log else []
        while sum(kept.rows.size for kept in self._logs) > LOG_WORDS:
            del self._logs[0]

    def culprit(self, address: int, reference: float | None = None) -> Culprit | None:
        """Of the result at a host address.

        Rounding is blamed only given the `reference`, and only if the same operations without it
        come at least halfway there. Otherwise the kernel computes something else.
        """
        with np.errstate(all="ignore"):
            flow = Dataflow(self._logs)
            if not (result := flow.maker(address)):
                return None
            if found := _first_spoiled(flow, result):
                return _culprit(flow, _cause(flow, found), found, {})
            if reference is None or not (ancestry := _ancestry(flow, result, lambda _: True)):
                return None
            exact, shares = _unrounded(flow, ancestry)
            if not abs(exact[result] - reference) < abs(result.value - reference) / 2:
                return None
            return _main_error(flow, ancestry, exact, shares)


def _ancestry(
    flow: Dataflow, result: Operation, follows: Callable[[float], bool]
) -> list[Operation]:
    """In the order that they ran. There are none where there would be too many."""
    found, seen, work = [result], {result}, 0
    for operation in found:
        inputs = flow.inputs(operation)
        work += max(1, len(inputs) - 2)  # a tensor core's result has dozens
        for value, maker in inputs:
            if maker and maker not in seen and follows(value):
                seen.add(maker)
                found.append(maker)
        if work > _MAX_OPERATIONS:
            return []
    return sorted(found, key=lambda operation: (operation.time, operation.thread))


def _is_special(value: float) -> bool:
    return value == 0 or not math.isfinite(value)


def _is_to_whole(operation: Operation) -> bool:
    return any(word in ("rni", "rzi", "rmi", "rpi") for word in operation.instruction.modifiers)


def _first_spoiled(flow: Dataflow, result: Operation) -> Operation | None:
    """The first operation that made an infinity or NaN that reaches the result, or else a zero."""
    causes: list[Operation] = []
    stems_from_one: set[Operation] = set()
    for operation in _ancestry(flow, result, _is_special) if _is_special(result.value) else []:
        inputs, value, opcode = flow.inputs(operation), operation.value, operation.opcode
        given = [item.value for item in inputs]
        inherits = any(item.maker in stems_from_one for item in inputs)
        finite = all(map(math.isfinite, given))
        if opcode == "selp":  # a constant for a special value; one that an index picks is a mask
            is_new = value != 0 and bool(given) and not inherits
        elif value != 0:
            # After a zero that was itself made, a pole or 0/0 is that zero's doing.
            is_new = finite or (math.isnan(value) and not any(map(math.isnan, given)))
            is_new &= not (inherits and 0 in given and opcode in _WITH_POLES)
        else:
            rounds = opcode not in ("lg2", "sin", "cos", "min", "max", "constant", "dot")
            is_new = finite and 0 not in given and rounds and not _is_to_whole(operation)
        if is_new:
            causes.append(operation)
        if is_new or inherits:
            stems_from_one.add(operation)
    return min(causes, key=lambda operation: operation.value == 0, default=None)


def _cause(flow: Dataflow, operation: Operation) -> Cause:
    last = [item.value for item in flow.inputs(operation)][-1:]
    if operation.value == 0:
        is_flushed = "ftz" in operation.instruction.modifiers and abs(last[0]) < 2.0**-126
        return "cancellation" if operation.opcode in _SUMS and not is_flushed else "underflow"
    is_pole = operation.opcode in _WITH_POLES and last == [0]
    return "domain" if math.isnan(operation.value) or is_pole else "overflow"


def _is_deliberate(operation: Operation, inputs: list[Input]) -> bool:
    """Rounding to a whole number, or by adding a constant whose last bit is worth 1."""
    shifter = 1.5 * 2.0 ** {"f32": 23, "f64": 52}.get(operation.type, math.inf)
    shifts = any(not maker and abs(abs(value) / shifter - 1) < 0.001 for value, maker in inputs)
    return _is_to_whole(operation) or (shifts and operation.opcode in _SUMS)


def _unrounded(
    flow: Dataflow, ancestry: list[Operation]
) -> tuple[dict[Operation, float], dict[Operation, list[float]]]:
    """Runs the operations again in fp64. Also gives the shares of each one's error that its
    inputs bring, with the share of its own rounding last."""
    exact: dict[Operation, float] = {}
    shares: dict[Operation, list[float]] = {}
    for operation in ancestry:
        inputs, meaning = flow.inputs(operation), _EXACT.get(operation.opcode)
        if not meaning or _is_deliberate(operation, inputs):
            exact[operation], shares[operation] = operation.value, []
            continue
        given = [
            exact[maker] * (value / maker.value if not _is_special(value) else 1)
            if maker
            else value
            for value, maker in inputs
        ]
        # The inputs take their rounded values one by one, and each is charged with the change.
        steps = [float(meaning(*given))]
        for at, (value, _) in enumerate(inputs):
            changes, given[at] = given[at] != value, value
            steps.append(float(meaning(*given)) if changes else steps[-1])
        exact[operation], error = steps[0], operation.value - steps[0]
        parts = [
            after - before
            for before, after in zip(steps, [*steps[1:], operation.value], strict=True)
        ]
        if (
            first := next((at for at, part in enumerate(parts) if not math.isfinite(part)), None)
        ) is not None:
            shares[operation] = [float(at == first) for at in range(len(parts))]
        else:
            shares[operation] = [part / error for part in parts] if error else []
    return exact, shares


def _main_error(
    flow: Dataflow, ancestry: list[Operation], exact: dict[Operation, float],
    shares: dict[Operation, list[float]],
) -> Culprit:  # fmt: skip
    """The line whose rounding makes most of the result's error, or the sum that magnifies it."""
    through: defaultdict[Operation | None, float] = defaultdict(float, {ancestry[-1]: 1.0})
    own: defaultdict[object, dict[Operation, float]] = defaultdict(dict)
    for operation in reversed(ancestry):
        *brought, rounding = shares[operation] or [0.0]
        own[_line_of(operation)][operation] = through[operation] * rounding
        for item, share in zip(flow.inputs(operation), brought, strict=False):
            through[item.maker] += through[operation] * share
    line = max(own.values(), key=lambda parts: sum(parts.values()))
    source = max(line, key=line.__getitem__)
    if not math.isfinite(source.value) or (
        source.value == 0 and source.opcode not in {*_SUMS, "dot"}
    ):
        return _culprit(flow, _cause(flow, source), source, exact)

    reductions = _argument_reductions(flow, ancestry)

    def magnification(total: Operation) -> float:
        # Where a narrower format or a tensor core rounded, that is the thing to change.
        is_as_wide = source.opcode != "dot" and TYPE_BITS[source.type] >= TYPE_BITS[total.type]
        if total.opcode not in _SUMS or not is_as_wide or total in reductions:
            return 0
        inherited = through[total] - own[_line_of(total)][total]
        return (
            np.divide(abs(flow.inputs(total)[-1].value), abs(exact[total]))
            if inherited >= 0.5
            else 0
        )

    if magnification(total := max(ancestry, key=magnification)) >= _MAGNIFIES:
        found = _culprit(flow, "cancellation", total, exact)
        return found._replace(source=_evaluated(flow, source))
    return _culprit(flow, "rounding", source, exact)


def _argument_reductions(flow: Dataflow, ancestry: list[Operation]) -> set[Operation]:
    """Sums that seem to be a library function's, whose cancelling its caller cannot change.

    They take off a whole number that was rounded on purpose, or a long chain follows in one call.
    """
    whole: set[Operation | None] = set()
    for operation in ancestry:
        makers = {item.maker for item in flow.inputs(operation)} - {None}
        if _is_deliberate(operation, flow.inputs(operation)) or (makers and makers <= whole):
            whole.add(operation)
    found, chains = set(), defaultdict[Operation | None, int](int)
    for operation in reversed(ancestry):
        for _, maker in flow.inputs(operation):
            if maker and maker.instruction.location == operation.instruction.location:
                chains[maker] = max(chains[maker], chains[operation] + 1)
            if maker in whole or chains[operation] >= _LONG_CHAIN:
                found.add(operation)
    return found


def _line_of(operation: Operation) -> object:
    location = operation.instruction.location
    return location and location[:2]


def _evaluated(flow: Dataflow, operation: Operation) -> Evaluated:
    operands = [item[0] for item in operation.operands or flow.inputs(operation)]
    shown = operands[:1] if operation.opcode == "dot" else operands
    return Evaluated(operation.instruction, shown, operation.value)


def _culprit(
    flow: Dataflow, cause: Cause, operation: Operation, exact: dict[Operation, float]
) -> Culprit:
    evaluated, line = _evaluated(flow, operation), _line_of(operation)
    if cause == "overflow" and operation.opcode == "fma":
        # The compiler may fuse a call's last product, such as expf's, with a later line's sum.
        a, b, c = flow.inputs(operation)
        places = {flow.written_at(place) for _, place in operation.operands[:2]}
        is_product = a.value != b.value and abs(a.value * b.value) > abs(c.value) * 2**24
        if is_product and len(places) == 1 and (location := places.pop()):
            evaluated = evaluated._replace(
                instruction=replace(operation.instruction, location=location)
            )
            line = location[:2]
    lines: dict[object, Operation] = {}
    for earlier in islice(flow.before(operation), _MAX_STEPS):
        lines.setdefault(_line_of(earlier), earlier)
    lines.pop(line, None)
    shown = reversed(list(lines.values())[:_MAX_LINES])
    return Culprit(
        cause, evaluated, [_evaluated(flow, earlier) for earlier in shown], exact.get(operation)
    )
