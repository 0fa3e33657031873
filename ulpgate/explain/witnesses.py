"""Turns suspects into witnesses: run again, confirmed by mpmath and given a cause."""

import math
from collections.abc import Container
from dataclasses import replace

import numpy as np

from ulpgate.approximations.numbers import reals
from ulpgate.approximations.numbers.formats import Array
from ulpgate.approximations.semantics.interpreter import interpret
from ulpgate.explain.causes import REASONS, Diagnosis
from ulpgate.explain.points import EvaluatedPoint, describe_row
from ulpgate.inputs.source import InputSource, Suspect
from ulpgate.reference import pointwise
from ulpgate.reference.record import AuditError
from ulpgate.schema.blame import Blame
from ulpgate.schema.errors import RequestError
from ulpgate.schema.report import Cause, Witness
from ulpgate.sweep.blocks import as_columns
from ulpgate.sweep.case import Case
from ulpgate.sweep.runner import CaseRunner
from ulpgate.sweep.verdict import SEVERITY_OF_RANK

_OF_FINITE_ERRORS: tuple[Cause, ...] = ("cancellation", "rounding")
_MOST_SUSPECTS = 32
_WORK = 40_000


def find_witnesses(source: InputSource, suspects: list[Suspect]) -> list[Witness]:
    """The worst violation of each cause, the most severe first.

    A regression is one under every outcome that the code allows.
    """
    runner, found = source.runner, dict[Cause, Witness]()
    count = max(2, min(_MOST_SUSPECTS, _WORK // pointwise.cost(runner.case.reference)))
    suspects = [one for one in suspects if not (one.severity and passing_outcome(runner, one))]
    suspects = _varied(suspects, count)
    for suspect, point in zip(suspects, EvaluatedPoint.each(runner, suspects), strict=True):
        runner.advance(0)
        if witness := _witness(source, suspect, point, found):
            simpler = source.shrink(suspect) if suspect.size < math.inf else suspect
            if simpler is not suspect and not passing_outcome(runner, simpler):
                point = EvaluatedPoint.at(runner, simpler.inputs, simpler.element)
                retold = _witness(source, simpler, point, found)
                witness = retold if retold and retold.cause == witness.cause else witness
            found[witness.cause] = witness
    return list(found.values())


def worst_witness(source: InputSource, suspects: list[Suspect]) -> Witness | None:
    """The worst regression of this one outcome, whatever the others give there."""
    worst = min(suspects, key=lambda suspect: suspect.rank)
    return _witness(
        source, worst, EvaluatedPoint.at(source.runner, worst.inputs, worst.element), ()
    )


def _varied(suspects: list[Suspect], count: int) -> list[Suspect]:
    """The best of each symptom, then the second best of each, and so on; in order of rank."""
    seen: dict[tuple[int, bool], int] = {}
    turns = []
    for suspect in sorted(suspects, key=lambda suspect: suspect.rank):
        kind = suspect.symptom, bool(suspect.severity)
        seen[kind] = seen.get(kind, 0) + 1
        turns.append((seen[kind], suspect))
    chosen = sorted(turns, key=lambda turn: turn[0])[:count]
    return sorted((suspect for _, suspect in chosen), key=lambda suspect: suspect.rank)


def passing_outcome(runner: CaseRunner, suspect: Suspect) -> Case | None:
    """The case under another outcome that a side's code allows, if this is no violation there."""
    others = (
        CaseRunner(one, runner.launcher, runner.advance) for one in runner.case.other_outcomes()
    )
    return next((one.case for one in others if not _fails(one, suspect)), None)


def _fails(runner: CaseRunner, suspect: Suspect) -> bool:
    """No cell excuses it. Where the fast reference cannot tell, the exact one does."""
    names = ("candidate.finite.0", "candidate.unexcused", "differences", "undecided", "undefined")
    seen = runner.outputs_at(as_columns(suspect.inputs), names)
    finite, infinite, differs, *unjudged = (seen[name][suspect.element] for name in names)
    if not any(unjudged):
        return bool(finite or infinite or (differs and runner.case.request.parity))
    point = EvaluatedPoint.at(runner, suspect.inputs, suspect.element)
    return point.is_changed or point.violates


def _witness(
    source: InputSource, suspect: Suspect, point: EvaluatedPoint, known: Container[Cause]
) -> Witness | None:
    """None if its cause has a witness already, or its reference is not accurate enough."""
    case, violates = source.case, point.violates
    is_known = pointwise.is_accurate_enough(point.exact)
    if not is_known and not point.is_changed:
        return None
    if not violates and not point.is_changed:
        place = point.fields()["inputs"]
        for side in (side for side in case.sides if not side.graph):
            cause = "gave two results for one input; it must not depend on the other inputs"
            raise RequestError(side.role, f"`{side.name}` {cause}")
        raise AuditError(f"a violation at {place} did not recur when it was run again")
    blame = _blame(point, violates, known)
    if blame.cause in known:
        return None
    return Witness(
        **point.fields(),
        **vars(replace(blame, reason=blame.reason or REASONS[blame.cause].format(blame.culprit))),
        ulp_error=point.errors()[1] if is_known else 0.0,
        regression=bool(suspect.severity),
        severity=SEVERITY_OF_RANK[suspect.severity],
        description=describe_row(suspect.inputs, source.origin(suspect.cell))
        if case.lengths
        else None,
    )


def _blame(point: EvaluatedPoint, violates: bool, known: Container[Cause]) -> Blame:
    """Where it does not violate, the result is within tolerance and only its bits differ."""
    side, y = point.runner.case.sides[0], point.results[0]
    if side.is_simulated and not side.lowered and y and math.isfinite(y):
        # Tracing a finite result through a kernel is slow, so one such witness must do.
        for told in (cause for cause in _OF_FINITE_ERRORS if cause in known):
            return Blame(told, "")
    reference = reals.to_double(point.target) if violates else math.nan
    if own := side.blame(point.inputs, point.element, reference):
        return own
    if not side.lowered or (values := _traced(point)) is None:
        kinds: dict[Cause, bool] = {
            "domain": y != y,
            "overflow": math.isinf(y),
            "underflow": y == 0,
        }
        cause: Cause = next((cause for cause, holds in kinds.items() if holds), "rounding")
        return Blame(cause, side.name, reason=f"`{side.name}` gives that, and cannot be traced")
    graph, differs = side.lowered, point.differs if violates else lambda a, b: False
    diagnosis = Diagnosis(graph, point.inputs, point.element, values, point.target, differs)
    cause, culprit, reason = diagnosis.blame()
    if cause in known:
        return Blame(cause, "")
    if not violates:
        culprit = _first_difference(point, values)
        reason = f"the two part at `{graph.nodes[culprit].text}`"
    elif culprit is None:
        culprit, reason = diagnosis.costliest_rounding()
    blame = Blame(cause, graph.nodes[culprit].text, diagnosis.trace(culprit), reason=reason)
    position = graph.nodes[culprit].position
    return replace(blame, line=position[0]) if position and side.given.formula is None else blame


def _traced(point: EvaluatedPoint) -> list[Array] | None:
    """Each node's values, or None if a graph that only stands for the code misses its result."""
    side, columns = point.runner.case.sides[0], as_columns(point.inputs)
    assert side.lowered
    if side.graph is side.lowered:
        return point.steps
    steps = side.node_values(columns) or interpret(side.lowered, columns)
    values = [np.array(value[0]) for value in steps]
    y, traced = point.results[0], values[-1][point.element].item()
    if not all(math.isfinite(value) and value for value in (y, traced)):
        return values if repr(y + 0.0) == repr(traced + 0.0) else None
    allowed = max(float(point.runner.case.output.ulp(y)), point.errors()[0] / 8)
    return values if abs(y - traced) <= allowed else None


def _first_difference(point: EvaluatedPoint, values: list[Array]) -> int:
    """The first operation of the candidate with a value that the baseline never computes."""
    graph, other = (side.lowered for side in point.runner.case.sides)
    assert graph
    if other:
        steps = point.runner.launcher.trace(other, as_columns(point.inputs))
        theirs = np.concatenate([value.ravel() for value in steps])
        for index, node in enumerate(graph.nodes):
            is_shared = (
                np.isin(values[index], theirs) | np.isnan(values[index]) & np.isnan(theirs).any()
            )
            if node.args and node.op not in ("concat", "broadcast", "neg") and not is_shared.all():
                return index
    return len(graph.nodes) - 1
