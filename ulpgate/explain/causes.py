"""Why a result is wrong, and which operation is to blame.

An operation is blamed only if its own fault, put into otherwise exact arithmetic, spoils the
result. An overflow in a branch not taken, or one that a later tanh absorbs, is no cause.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from flint import arb

from ulpgate.approximations.language.graph import Graph, Node
from ulpgate.approximations.numbers import reals
from ulpgate.approximations.numbers.formats import Array
from ulpgate.approximations.numbers.operations import OPERATIONS
from ulpgate.approximations.semantics.exact import ExactValue, constant_value, exact_values
from ulpgate.approximations.semantics.interpreter import Doubles
from ulpgate.approximations.semantics.object_rows import Row, elements
from ulpgate.reference.pointwise import Inputs, accurate_values, as_reals
from ulpgate.schema.report import Cause, Step

_SUMS = ("add", "sub", "fma", "sum")
_SYMBOLS = {"add": " + ", "sub": " - ", "mul": "*", "div": "/"}
_HAND_VALUES_ON = ("variable", "concat", "broadcast", "where", "amax", "amin", "bitcast")
_MOST_REPLAYS = 12
REASONS: dict[Cause, str] = {
    "overflow": "`{}` overflows",
    "domain": "`{}` has no value there and gives NaN",
    "underflow": "`{}` underflows to zero",
    "approximation": "the formula is off even in exact arithmetic",
    "cancellation": "`{}` cancels and magnifies earlier rounding error",
    "rounding": "`{}` loses too much in rounding",
}


def is_lost_constant(node: Node) -> bool:
    """Whether a constant that is finite and not zero rounded to zero, or overflowed."""
    if not node.source or node.format.is_integer or (node.value and math.isfinite(node.value)):
        return False
    return type(constant_value(node.source)) is not float


def deliberate_roundings(graph: Graph) -> Iterator[int]:
    """Sums that add a magic number in order to round, and bits that are read."""
    for index, node in enumerate(graph.nodes):
        addends = node.args if node.op in ("add", "sub") else node.args[2:] * (node.op == "fma")
        for addend in (graph.nodes[arg] for arg in addends if graph.nodes[arg].source):
            # 1.5*2**k or 2**k, so large that the sum keeps few bits, if any, after the point.
            mantissa, exponent = math.frexp(math.fabs(addend.value))
            spare = {0.75: node.format.precision // 2, 0.5: 0}.get(mantissa, -math.inf)
            if exponent >= node.format.precision - spare and not node.format.is_integer:
                yield index
        if node.op == "bitcast":
            yield from (node.args[0], index)


@dataclass
class Diagnosis:
    """`values` are the nodes' rounded values, each a flat array.

    `differs(a, b)` says whether result a is beyond tolerance of b.
    """

    graph: Graph
    inputs: Inputs
    element: int
    values: list[Array]
    target: reals.Real
    differs: Callable[[reals.Real, reals.Real], bool]

    def __post_init__(self) -> None:
        self.exact, self.bits = accurate_values(self.graph, self.inputs, self.element)
        self.as_written = elements(self.exact[-1])[self.element]
        self.deliberate = {at: self.rounded(at) for at in deliberate_roundings(self.graph)}
        if self.deliberate:
            with reals.precision(self.bits):
                self.exact = exact_values(self.graph, as_reals(self.inputs), self.deliberate)
        self.ideal = elements(self.exact[-1])[self.element]
        self.shown: dict[int, int] = {}

    def blame(self) -> tuple[Cause, int | None, str]:
        """The cause, the culprit's place and a reason, if the usual one would mislead.

        For `rounding`, ask `costliest_rounding`.
        """
        with np.errstate(all="ignore"), reals.precision(self.bits):
            if (last := self.dropping_nan()) is not None:
                return "approximation", last, f"`{self.graph.nodes[last].text}` drops the NaN"
            if found := self.spoiling_constant() or self.spoiling_operation():
                return found
            if self.differs(self.ideal, self.target):
                if self.deliberate and not self.differs(self.as_written, self.target):
                    at = min(self.deliberate)
                    return "approximation", at, f"`{self.graph.nodes[at].text}` drops the low bits"
                return "approximation", len(self.graph.nodes) - 1, ""
            if (culprit := self.cancelling_sum()) is not None:
                return "cancellation", culprit, ""
            return "rounding", None, ""

    def dropping_nan(self) -> int | None:
        """Where the result should be NaN, the last operation that turns one into a number."""
        if not reals.is_nan(self.target) or math.isnan(self.values[-1][self.element]):
            return None
        has_nan = [bool(np.isnan(value).any()) for value in self.values]
        nodes = reversed(list(enumerate(self.graph.nodes)))
        found = (at for at, node in nodes if any(has_nan[arg] > has_nan[at] for arg in node.args))
        return next(found, None)

    def spoiling_constant(self) -> tuple[Cause, int, str] | None:
        for index, node in enumerate(self.graph.nodes):
            if is_lost_constant(node) and self.spoils(index, np.ones(1, bool)):
                verb = "overflows" if node.value else "rounds to zero in"
                reason = f"the constant `{node.text}` {verb} {node.format.name}"
                return "overflow" if node.value else "underflow", index, reason
        return None

    def spoiling_operation(self) -> tuple[Cause, int, str] | None:
        events: tuple[Cause, ...] = ("overflow", "domain", "underflow")
        for cause in events:
            if (culprit := self.spoiling_event(cause)) is None:
                continue
            # An operand that left the domain only through cancellation is the sum's fault.
            has_value = not any(map(reals.is_nan, elements(self.exact[culprit])))
            if (
                cause == "domain"
                and has_value
                and (total := self.cancelling_sum(culprit)) is not None
            ):
                first, then = (self.graph.nodes[at].text for at in (total, culprit))
                return cause, total, f"`{first}` cancels, so that `{then}` has no value"
            return cause, culprit, self.invalid_operation(culprit) if cause == "domain" else ""
        if not math.isnan(self.values[-1][self.element]):
            return None
        # A NaN input: blame the first operation that handed it on.
        nodes = enumerate(self.graph.nodes)
        sources = (at for at, node in nodes if node.args and np.isnan(self.values[at]).any())
        return "domain", next(filter(self.reaches_result, sources), len(self.values) - 1), ""

    def invalid_operation(self, index: int) -> str:
        """A reason such as 0/0."""
        node = self.graph.nodes[index]
        if node.op not in _SYMBOLS:
            return ""
        at = self.events("domain", index).argmax()
        a, b = (values[at % len(values)] + 0 for values in self.operands(node))
        return f"`{node.text}` is {a:g}{_SYMBOLS[node.op]}{f'({b:g})' if b < 0 else f'{b:g}'}"

    def spoils(self, index: int, where: Array) -> bool:
        return self.differs(self.replayed({index: self.as_computed(index, where)}), self.ideal)

    @cached_property
    def doubles(self) -> list[Array]:
        """The exact values, roughly. A row's follow in fp64 from the scalars'."""
        known = {
            index: np.array([_approximately(value)])
            for index, value in enumerate(self.exact)
            if type(value) is not Row
        }
        known |= {index: self.values[index].astype(np.float64) for index in self.deliberate}
        return self.in_fp64(known)

    def unrounded(self, index: int, operands: list[Array]) -> Array:
        """One node in fp64."""
        node = self.graph.nodes[index]
        if node.op == "variable":
            return self.values[index].astype(np.float64)
        return Doubles(self.graph).apply(node, [part.astype(np.float64) for part in operands])

    def operands(self, node: Node) -> list[Array]:
        return [self.values[arg] for arg in node.args]

    def events(self, cause: Cause, index: int) -> Array:
        """The elements at which this node went wrong by itself."""
        node, value = self.graph.nodes[index], self.values[index]
        is_ordinary = value.all() if cause == "underflow" else np.isfinite(value).all()
        if node.op in _HAND_VALUES_ON or (is_ordinary and not node.format.is_integer):
            return np.zeros(len(value), bool)
        operands = self.operands(node)
        local = self.unrounded(index, operands)
        finite, numbers = np.ones(len(value), bool), np.ones(len(value), bool)
        for operand in operands:
            finite &= np.isfinite(operand).all() if node.op == "sum" else np.isfinite(operand)
            numbers &= (operand == operand).all() if node.op == "sum" else operand == operand
        if cause == "domain":
            return np.asarray(np.isnan(value) & numbers & np.isnan(local))
        if node.format.is_integer:
            outside = (local >= node.format.largest + 1.0) | (local <= node.format.lowest - 1.0)
            return outside if cause == "overflow" else np.zeros(len(value), bool)
        if cause == "overflow":
            row = OPERATIONS.get(node.op)
            pole = np.isinf(local) & (row is None or not row.can_overflow)
            if node.op in ("div", "pow"):
                pole = operands[node.op == "div"] == 0
            return np.asarray(~np.isfinite(value) & finite & ~np.isnan(local) & ~pole)
        # fp64 underflows too, so ask what cannot be zero.
        never_zero = node.op in OPERATIONS and OPERATIONS[node.op].never_zero
        nonzero = (local != 0) | never_zero | (node.op == "pow" and operands[0] != 0)
        return np.asarray((value == 0) & finite & nonzero & (abs(local) < node.format.least_normal))

    def replayed(self, forced: dict[int, ExactValue]) -> reals.Real:
        known, changed = self.deliberate | forced, set(forced)
        for index, node in enumerate(self.graph.nodes):
            if changed.intersection(node.args):
                changed.add(index)
            known |= {} if index in changed else {index: self.exact[index]}
        return elements(exact_values(self.graph, {}, known)[-1])[self.element]

    def rounded(self, index: int) -> ExactValue:
        value = self.values[index]
        return Row.of(value) if self.graph.nodes[index].length else reals.real(value.item())

    def as_computed(self, index: int, where: Array) -> ExactValue:
        """A node's exact value, with the rounded one put in at some elements."""
        if where.all():
            return self.rounded(index)
        operands = [Row.of(where), self.rounded(index), self.exact[index]]
        return Row.mapped(lambda chosen, a, b: a if chosen else b, operands, len(where))

    def spoiling_event(self, cause: Cause) -> int | None:
        forced: dict[int, ExactValue] = {}
        for index in range(len(self.graph.nodes)):
            events = self.events(cause, index)
            if not events.any() or len(forced) >= _MOST_REPLAYS:
                continue
            forced[index] = self.as_computed(index, events)
            result = self.replayed(forced)
            # An operation that gives NaN in exact arithmetic too is still the cause.
            is_lasting_nan = (
                cause == "domain"
                and reals.is_nan(result)
                and math.isnan(self.values[-1][self.element])
            )
            if is_lasting_nan or self.differs(result, self.ideal):
                if is_lasting_nan and not self.reaches_result(index):
                    del forced[index]
                    continue
                if len(events) != len(self.values[-1]) or not events[self.element]:
                    self.shown[index] = int(events.argmax())
                return index
        return None

    def reaches_result(self, source: int) -> bool:
        """Whether a NaN is handed on from this node to the result."""
        reached = {source}
        for index, node in enumerate(self.graph.nodes):
            args = node.args
            if node.op == "where":
                test = self.values[args[0]]
                args = (*(args[1:2] if test.any() else ()), *(args[2:] if not test.all() else ()))
            if reached.intersection(args) and np.isnan(self.values[index]).any():
                reached.add(index)
        return len(self.graph.nodes) - 1 in reached

    def cancelling_sum(self, before: int | None = None) -> int | None:
        """The sum that most magnifies the error of its terms, if that error spoils the result."""
        gains = []
        for index, node in enumerate(self.graph.nodes[:before]):
            if node.op not in _SUMS or node.format.is_integer:
                continue
            terms = [np.abs(self.doubles[arg]) for arg in node.args]
            terms = [terms[0] * terms[1], terms[2]] if node.op == "fma" else terms
            size = terms[0].sum(keepdims=True) if node.op == "sum" else terms[0] + terms[1]
            exact = np.abs(self.doubles[index])
            error = np.abs(self.values[index] - self.doubles[index])
            cancelled = (size >= 3 * exact) & (error > node.format.ulp(exact))
            if cancelled.any():
                gain = np.where(cancelled, error / np.maximum(exact, 2.0**-900), 0)
                own = len(gain) == len(self.values[-1]) and cancelled[self.element]
                gains.append((-gain[self.element] if own else -gain.max(), index, cancelled))
        for _, index, cancelled in sorted(gains, key=lambda found: found[:2])[:_MOST_REPLAYS]:
            # A NaN is the fault of a sum only if that sum's error gives one too.
            result = self.replayed({index: self.as_computed(index, cancelled)})
            if self.differs(result, self.ideal) and (before is None or reals.is_nan(result)):
                return index
        return None

    @np.errstate(all="ignore")
    def costliest_rounding(self) -> tuple[int, str]:
        """The operation whose own rounding error moves the result most, to first order."""
        nodes = self.graph.nodes
        unmoved = self.in_fp64({})
        effects = np.zeros(len(nodes))
        for index, node in enumerate(nodes):
            slip = self.values[index] - self.unrounded(index, self.operands(node))
            if np.isfinite(slip).all() and slip.any() and index not in self.deliberate:
                known = {**dict(enumerate(unmoved[:index])), index: unmoved[index] + slip}
                moved = self.in_fp64(known)[-1][self.element]
                effects[index] = np.nan_to_num(abs(moved - unmoved[-1][self.element]), nan=np.inf)
        culprit = int(effects.argmax()) if effects.any() else len(nodes) - 1
        return culprit, self.stall(culprit)

    def stall(self, index: int) -> str:
        """A reason, if this is a running sum that grew too large for its terms to register."""
        node = self.graph.nodes[index]
        if node.op != "sum" or self.graph.options.order == "pairwise":
            return ""
        terms, total = np.abs(self.values[node.args[0]]), self.values[index][0]
        lost = np.count_nonzero((terms > 0) & (terms <= node.format.ulp(total) / 2))
        if lost * 4 < len(terms) or not abs(total) < abs(self.doubles[index][0]):
            return ""
        return f"the sum in `{node.text}` stalls at {total:g}, where its terms no longer register"

    @np.errstate(all="ignore")
    def in_fp64(self, known: dict[int, Array]) -> list[Array]:
        inputs = {name: np.ravel(value).astype(np.float64) for name, value in self.inputs.items()}
        return Doubles(self.graph).walk(self.graph, inputs, known)

    def trace(self, culprit: int) -> list[Step]:
        steps, nodes = [], self.graph.nodes
        # A sum that has its consumer's text is a part of one function, such as a mean.
        inner_sums = {
            arg
            for node in nodes
            for arg in node.args
            if nodes[arg].op == "sum" and nodes[arg].text == node.text and node.op != "store"
        }
        # PyTorch's 16-bit operation is one in fp32 and then a conversion. It is shown as one step.
        unrounded = {
            node.args[0]
            for node in nodes
            if node.op == "cast" and nodes[node.args[0]].text == node.text
        }
        unrounded = unrounded if self.graph.options.arithmetic == "torch" else set()
        for index, node in enumerate(self.graph.nodes):
            if index != culprit and (self.is_trivial(index) or index in unrounded):
                continue
            at = self.shown.get(
                index, self.element if len(self.values[index]) == len(self.values[-1]) else 0
            )
            if len(self.values[index]) == len(self.values[culprit]):
                at = self.shown.get(culprit, at)
            at = self.element if index == len(self.graph.nodes) - 1 else at
            exact = _decimal(elements(self.exact[index])[at])
            value, element = self.values[index][at].item(), at if node.length else None
            steps.append(
                Step(
                    text=f"the sum in {node.text}" if index in inner_sums else node.text,
                    format=node.format.name,
                    value=value,
                    exact=exact,
                    is_culprit=index == culprit,
                    element=element,
                )
            )
        return steps

    def is_trivial(self, index: int) -> bool:
        node = self.graph.nodes[index]
        is_exact_constant = (
            node.op == "constant" and self.values[index][0] == self.doubles[index][0]
        )
        return node.op in ("variable", "broadcast") or bool(is_exact_constant)


def _approximately(value: reals.Real) -> float:
    return value if type(value) is float else float(arb(value).mid())


def _decimal(value: reals.Real) -> str:
    if type(value) is float or reals.is_unknown(value):
        return str(value) if type(value) is float else "undecided"
    with reals.precision(96):
        ball = arb(value)
        if 2.0**-1000 < abs(ball.mid()) < 2.0**1000:
            return repr(float(ball.mid()))
        return str(ball.mid().str(17, radius=False))
