"""First causes: where a value leaves the format's range or loses its digits, and at what cost."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ulpgate.render.document import code
from ulpgate.scanning.keeping import Trials
from ulpgate.scanning.measures import CRITICAL_ERROR, MAJOR_ERROR
from ulpgate.scanning.ruin import Ruin, find_ruin
from ulpgate.scanning.runtime import (
    NodeError,
    Nodes,
    RoundingWithoutRange,
    is_fp32,
    relative_error,
)
from ulpgate.scanning.sessions import OnnxValue
from ulpgate.scanning.survey import Survey, TensorRange
from ulpgate.schema.numbers import brief
from ulpgate.schema.report import SEVERITIES_WORST_FIRST, Severity
from ulpgate.schema.scan import Finding, FindingCause

_MAGNIFICATION = 8  # of the relative error by one node; an ordinary one about keeps it
_NOTICEABLE = 1.5  # a ratio of two output errors
_SUMS = ("Add", "Sub", "Sum", "ReduceSum", "ReduceMean", "MatMul", "Gemm", "LayerNormalization")


@dataclass(frozen=True)
class Fault:
    """`nodes` do the harm, and `followers` pass the harmed values on."""

    cause: FindingCause
    tensors: tuple[str, ...]
    nodes: tuple[int, ...]
    followers: Nodes
    description: str

    @property
    def extent(self) -> Nodes:
        return self.followers.union(self.nodes)


def range_faults(survey: Survey) -> list[Fault]:
    """From the fp32 run alone: each tensor that the format cannot hold, though it holds all that
    the tensor is computed from. Stored constants of one size are one fault."""
    least_normal, faults = survey.format.least_normal, dict[object, Fault]()
    tests: dict[
        FindingCause, tuple[Callable[[TensorRange], bool], Callable[[TensorRange], bool]]
    ] = {
        "overflow": (lambda r: r.overflowing > 0, lambda r: r.overflowing > 0),
        "underflow": (
            lambda r: r.underflow_error > CRITICAL_ERROR,
            lambda r: 0 < r.max_abs < least_normal,
        ),
    }
    for cause, (starts, goes_on) in tests.items():
        follows = set[str]()
        for name, found in survey.ranges.items():
            if name in follows or not starts(found):
                continue
            followers, reached = _followed(survey, name, goes_on)
            follows |= reached
            fault = _range_fault(survey, cause, name, followers)
            key = found.max_abs if fault.cause == "constant" else name
            if like := faults.get(key):
                fault = replace(
                    like,
                    tensors=(*like.tensors, name),
                    nodes=tuple(sorted({*like.nodes, *fault.nodes})),
                    followers=like.followers | followers,
                )
            if fault.nodes:
                faults[key] = fault
    return list(faults.values())


def _has_faint(found: TensorRange) -> bool:
    return found.faint > 0


def _followed(
    survey: Survey, name: str, goes_on: Callable[[TensorRange], bool]
) -> tuple[Nodes, set[str]]:
    """The nodes that read a tensor until its values are back in range, and the tensors between."""
    nodes, reached, waiting = set[int](), {name}, [name]
    while waiting:
        for at in set(survey.model.readers[waiting.pop()]) - nodes:
            nodes.add(at)
            made = survey.model.steps[at].outputs
            fresh = [x for x in made if x in survey.ranges and goes_on(survey.ranges[x])]
            reached.update(fresh)
            waiting += fresh
    return frozenset(nodes), reached


def _range_fault(survey: Survey, cause: FindingCause, name: str, followers: Nodes) -> Fault:
    model, low, found = survey.model, survey.format, survey.ranges[name]
    source, size = model.producer.get(name), brief(found.max_abs)
    nodes = [at for at in model.readers[name] if name in survey.floats(at)]
    subject = f"The input {code(name)}"
    if source is not None:
        nodes = [source] if name in survey.floats(source) else nodes
        subject = _result_of(survey, source)
    elif name in model.constants:
        subject = f"The stored constant {code(name)}"
    if cause == "underflow":
        said = (
            f"underflows: it is at most {size}, and {found.faint:.0%} of its values other than "
            f"zero lose most or all of their digits ({low.name} ends at {low.least_positive:.3g})"
        )
    else:
        said = (
            f"overflows: it reaches {size}, {brief(found.max_abs / low.largest)} times the "
            f"largest {low.name} value, in {found.overflowing:,} of {found.size:,} values"
        )
    if name in model.constants:
        if cause == "overflow":
            said = f"reaches {size} in magnitude, and is clamped to {brief(low.largest)}"
        elif found.size == 1:
            said = f"is {size} in magnitude, and becomes {brief(float(low.round(found.max_abs)))}"
        cause = "constant"
    return Fault(cause, (name,), tuple(nodes), followers, f"{subject} {said}.")


def _result_of(survey: Survey, at: int) -> str:
    step = survey.model.steps[at]
    power = (
        survey.fixed.get(step.inputs[1], np.zeros(0)).ravel().tolist() if step.op == "Pow" else []
    )
    is_square = power == [2] or (step.op == "Mul" and len(step.reads) == 1)
    what = "square in" if is_square else "cube in" if power == [3] else "result of"
    where = f" in {code(step.module)}" if step.module else ""
    return f"The {what} {code(step.name)} ({step.op}{where})"


class FaultAnalysis:
    """Weighs each fault by runs in which it alone is left in the low format."""

    def __init__(
        self, survey: Survey, trials: Trials, faults: Sequence[Fault], kept: Nodes
    ) -> None:
        self._survey, self._model, self._trials = survey, survey.model, trials
        self._faults, self._kept = sorted(faults, key=lambda fault: min(fault.nodes)), kept
        self._limit = MAJOR_ERROR[survey.format.name]
        self._suspects = frozenset[int]().union(*(fault.extent for fault in faults))
        self._mended = kept | self._suspects
        self._without_range = RoundingWithoutRange(survey.format)

    def findings(self) -> list[tuple[Finding, Fault]]:
        """Worst first, and then in the model's order."""
        found, unexplained = [], self._kept
        for fault in self._faults:
            matters = bool(self._kept.intersection(fault.nodes)) and (
                self._kept <= self._suspects or self._is_of_range(fault.nodes)
            )
            if matters:
                unexplained -= fault.extent
                if self._survey.ranges[fault.tensors[0]].faint:
                    # A lost epsilon goes on to spoil only some values of the tensors after it.
                    unexplained -= _followed(self._survey, fault.tensors[0], _has_faint)[0]
            found.append((self._finding(fault, fault.nodes if matters else ()), fault))
        slight = list[int]()
        for group in self._connected(unexplained):
            diagnosed = self._diagnosed(group)
            found += [(self._finding(fault, needed), fault) for fault, needed in diagnosed]
            if not diagnosed:
                slight += group
        if slight:
            said = (
                f"Rounding errors add up over {len(slight)} nodes, and no one of them is to blame."
            )
            last = self._model.steps[max(slight)].outputs[0]
            fault = Fault("rounding", (last,), tuple(sorted(slight)), frozenset(), said)
            found.append((self._finding(fault, slight), fault))
        rank = SEVERITIES_WORST_FIRST.index
        return sorted(found, key=lambda x: (rank(x[0].severity), min(x[1].nodes)))

    def _finding(self, fault: Fault, needed: Sequence[int]) -> Finding:
        """`needed` are the nodes that must be kept on its account."""
        sentences, error = [fault.description], None
        severity: Severity = "minor"
        if len(fault.tensors) > 1:
            sentences.append(f"The same goes for {len(fault.tensors) - 1} more of that size.")
        if needed:
            error = self._trials.measured(self._mended, but=needed)
            is_critical = min(error.worst, self._trials.error(frozenset())) > CRITICAL_ERROR
            severity = "critical" if is_critical else "major"
            sentences.append(f"By itself that {error.effect}.")
        else:
            sentences.append(self._slight_effect(fault))
        if fault.cause == "constant" and self._survey.ranges[fault.tensors[0]].overflowing:
            stored = {name: self._model.constants[name] for name in fault.tensors}
            rounding = self._trials.rounding.without_clamping(stored)
            unclamped = self._trials.run(self._kept.difference(fault.nodes), rounding)
            harm = self._trials.finish(unclamped)
            said = harm.effect if harm.worst > self._limit else "does no harm"
            sentences.append(f"Unclamped it is infinite, and that {said}.")
        return Finding(
            nodes=self._model.names(fault.nodes),
            severity=severity,
            cause=fault.cause,
            summary=" ".join(sentences),
            tensor=fault.tensors[0],
            output_error=error.norm if error else None,
        )

    def _slight_effect(self, fault: Fault) -> str:
        """A few ruined values in a large batch can stay within the limit, and are not harmless."""
        floor = self._trials.error(self._mended)
        if self._trials.error(self._kept) > _NOTICEABLE * floor:
            error = self._trials.error(self._mended, but=fault.extent - self._kept)
            if error > _NOTICEABLE * floor:
                return (
                    f"It takes the outputs' error from {floor:.2g} to {error:.2g}. That needs no "
                    "node kept, but single values may be far off."
                )
        return "That does no harm to the outputs, on this batch."

    def _is_of_range(self, nodes: Sequence[int]) -> bool:
        """Whether most of the error that these nodes cause goes, given an unbounded exponent."""
        run = self._trials.run(self._mended.difference(nodes), self._without_range)
        unbounded = self._trials.finish(run).worst
        return _NOTICEABLE * unbounded < self._trials.error(self._mended, but=nodes)

    def _connected(self, nodes: Nodes) -> Iterator[list[int]]:
        left = set(nodes)
        while left:
            group = [min(left)]
            left.remove(group[0])
            for at in group:
                step = self._model.steps[at]
                near = {self._model.producer.get(name, -1) for name in step.reads}
                near.update(*(self._model.readers[name] for name in step.outputs))
                group += near & left
                left -= near
            yield sorted(group)

    def _diagnosed(self, group: list[int]) -> list[tuple[Fault, list[int]]]:
        """Why some neighbouring nodes must be kept, where no whole tensor is out of range.

        With each fault come the nodes that are kept on its account.
        """
        if self._trials.error(self._mended, but=group) <= self._limit:
            return []
        ranges = self._survey.ranges
        faint = {name: ranges[name].faint for at in group for name in self._survey.floats(at)}
        if any(faint.values()) and self._is_of_range(group):
            name = next(name for name, share in faint.items() if 2 * share >= max(faint.values()))
            fault = _range_fault(self._survey, "underflow", name, frozenset(group))
            nodes = tuple(at for at in fault.nodes if at in group) or fault.nodes
            return [(replace(fault, nodes=nodes), group)]
        losses = list(self._losses(group))
        alone = {at: self._trials.error(self._mended, but=[at]) for at, _, _ in losses}
        # The costliest answers for the group, less the nodes that pass the limit by themselves.
        losses.sort(key=lambda loss: -alone[loss[0]])
        losses[1:] = [x for x in losses[1:] if x[0] in group and alone[x[0]] > self._limit]
        apart, faults = {at for at, _, _ in losses[1:]}, []
        for at, cause, said in losses:
            needed = [at] if at in apart else [other for other in group if other not in apart]
            nodes = (at, *(other for other in needed if other != at))
            name, said = self._model.steps[at].outputs[0], f"{_result_of(self._survey, at)} {said}."
            faults.append((Fault(cause, (name,), nodes, frozenset(), said), needed))
        return faults

    def _losses(self, group: list[int]) -> Iterator[tuple[int, FindingCause, str]]:
        """Runs the model with and without the group kept, side by side, to see where they part."""
        low, errors, has_parted = self._survey.format, dict[str, float](), False
        is_hidden = self._trials.measured(self._mended, but=group).overall <= self._limit
        good = self._trials.run(self._kept)
        for _ in good.steps(until=group[0]):
            pass
        bad = good.fork(self._kept.difference(group))
        try:
            for at, _ in zip(good.steps(), bad.steps(), strict=True):
                step = self._model.steps[at]
                made = step.outputs[0]
                ruin = find_ruin(bad[made], good[made], low.name) if is_hidden else None
                errors[made] = max(relative_error(bad[made], good[made]), ruin.error if ruin else 0)
                before = max([2.0**-low.precision, *(errors.get(name, 0) for name in step.reads)])
                if errors[made] > max(self._limit, _MAGNIFICATION * before):
                    yield at, *self._loss(at, bad[made], good[made], before, ruin)
                    # Mended, so that what only follows is no loss, and a later cause still shows.
                    bad.values |= {name: good[name] for name in step.outputs if name}
                    errors[made], has_parted = 0, True
                if has_parted and at >= group[-1]:
                    return
        except NodeError:
            yield bad.position, "domain", "cannot be computed, once its operands are rounded"

    def _loss(
        self, at: int, got: OnnxValue, wanted: OnnxValue, before: float, ruin: Ruin | None
    ) -> tuple[FindingCause, str]:
        op, error = self._model.steps[at].op, relative_error(got, wanted)
        off = f"is off by {error:.2g}"
        if ruin:
            off = f"is off by {ruin.error:.2g} in {code(ruin.index)}"
        if getattr(got, "shape", ()) != getattr(wanted, "shape", ()):
            return "rounding", "changes its shape, once its operands are rounded"
        if at in self._trials.rounding.native:
            said = "is not finite" if error == np.inf else off
            return "kernel", f"{said} in ONNX Runtime's fp16 kernel, which loses values inside it"
        if error == np.inf and is_fp32(got) and not np.isfinite(got).all():
            if np.isnan(got).any() or op in ("Log", "Div", "Reciprocal"):
                return "domain", "is not finite, once its operands are rounded"
            return "overflow", "overflows, once its operands are rounded"
        said = f"{off}, from operands that are off by {before:.2g}"
        if op in _SUMS:
            return "cancellation", f"cancels: it {said}"
        return "rounding", f"magnifies rounding errors: it {said}"
