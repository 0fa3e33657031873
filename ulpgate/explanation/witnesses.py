"""Turns leads into witnesses: run again, confirmed by mpmath and given a cause."""

import math
from collections.abc import Callable, Container

import numpy as np

from approximations import reals
from ulpgate.explanation.causes import Diagnosis
from ulpgate.explanation.examples import Example, as_columns
from ulpgate.explanation.leads import Lead
from ulpgate.reference import pointwise
from ulpgate.reference.record import AuditError
from ulpgate.report import Cause, Step, Witness
from ulpgate.sweep import Engine

_MOST_LEADS = 32
_WORK = 100_000


def find_witnesses(
    engine: Engine, leads: list[Lead], simplify: Callable[[Lead], Lead] | None = None
) -> list[tuple[Lead, Witness]]:
    """The worst violation of each cause, regressions first."""
    found: dict[Cause, tuple[Lead, Witness]] = {}
    count = max(2, min(_MOST_LEADS, _WORK // pointwise.cost(engine.case.reference)))
    for lead in _varied(leads, count):
        engine.advance(0)
        if witness := _witness(engine, lead, found):
            simpler = simplify(lead) if simplify else lead
            retold = witness if simpler is lead else _witness(engine, simpler, found)
            is_alike = retold and retold.cause == witness.cause
            found[witness.cause] = (simpler, retold) if retold and is_alike else (lead, witness)
    return list(found.values())


def _varied(leads: list[Lead], count: int) -> list[Lead]:
    """The best of each symptom, then the second best of each, and so on; in order of rank."""
    seen: dict[tuple[int, bool], int] = {}
    turns = []
    for lead in sorted(leads, key=lambda lead: lead.rank):
        kind = lead.symptom, lead.regression
        seen[kind] = seen.get(kind, 0) + 1
        turns.append((seen[kind], lead))
    chosen = sorted(turns, key=lambda turn: turn[0])[:count]
    return sorted((lead for _, lead in chosen), key=lambda lead: lead.rank)


def _scale_at(example: Example) -> float:
    graph = example.engine.case.exact.get("scale")
    if not graph:
        return 0.0
    values = pointwise.elements(pointwise.pinned_values(graph, example.inputs)[0][-1])
    size = abs(reals.to_double(values[example.element % len(values)]))
    return size if math.isfinite(size) else 0.0


def _witness(engine: Engine, lead: Lead, known: Container[Cause]) -> Witness | None:
    """None if its cause has a witness already, or its reference cannot be pinned down."""
    case, example = engine.case, Example.at(engine, lead.inputs, lead.element)
    if not pointwise.is_pinned(example.exact):
        return None
    scale = _scale_at(example)

    def differs(a: reals.Real, b: reals.Real) -> bool:
        if reals.is_unknown(a) or reals.is_unknown(b):
            return False
        x, y = reals.to_double(a), reals.to_double(b)
        if not math.isfinite(x) or not math.isfinite(y):
            return not (x == y or (x != x and y != y))
        if min(abs(x), abs(y)) > pointwise.FAR and x * y > 0:
            return False
        with reals.precision(256):
            gap = abs(reals.to_double(reals.apply("sub", a, b)))
        # The sweep may have told an error from its threshold more finely than doubles can here.
        return gap > case.limit.allowed(max(abs(y), scale), case.output) * (1 - 2.0**-40)

    error, ulps = example.errors()
    candidate, *baseline = example.results
    violates = error > 0 and differs(reals.real(candidate), example.target)
    if not violates and not (case.request.parity and repr(candidate) != repr(baseline[0])):
        place = example.fields()["inputs"]
        raise AuditError(f"a violation at {place} did not recur when it was run again")
    cause, culprit, trace = _explain(example, differs if violates else None, known)
    if cause in known:
        return None
    return Witness(
        **example.fields(),
        ulp_error=ulps,
        regression=lead.regression,
        cause=cause,
        culprit=culprit,
        trace=trace,
    )


def _explain(
    example: Example,
    differs: Callable[[reals.Real, reals.Real], bool] | None,
    known: Container[Cause],
) -> tuple[Cause, str, list[Step]]:
    """Without `differs`, the result is within tolerance and only its bits differ."""
    engine, side = example.engine, example.engine.case.sides[0]
    if not side.graph or side.given.formula is None:
        y = example.results[0]
        cause: Cause = (
            "domain"
            if y != y
            else "overflow"
            if math.isinf(y)
            else "underflow"
            if y == 0
            else "rounding"
        )
        return cause, getattr(side.given.function, "__name__", "the candidate"), []
    values = [
        np.array(value[0]) for value in engine.runner.trace(side.graph, as_columns(example.inputs))
    ]
    diagnosis = Diagnosis(
        side.graph,
        example.inputs,
        example.element,
        values,
        example.target,
        differs or (lambda a, b: False),
    )
    cause, culprit = diagnosis.blame()
    if cause in known:
        return cause, "", []
    if differs is None:
        culprit = _first_difference(example, values)
    culprit = diagnosis.costliest_rounding() if culprit is None else culprit
    return cause, side.graph.nodes[culprit].text, diagnosis.trace(culprit)


def _first_difference(example: Example, values: list[np.ndarray]) -> int:
    """The first operation of the candidate with a value that the baseline never computes."""
    engine = example.engine
    graph, other = (side.graph for side in engine.case.sides)
    assert graph
    if other:
        theirs = np.concatenate(
            [value.ravel() for value in engine.runner.trace(other, as_columns(example.inputs))]
        )
        for index, node in enumerate(graph.nodes):
            if (
                node.args
                and node.op not in ("concat", "broadcast", "neg")
                and not np.isin(values[index], theirs).all()
            ):
                return index
    return len(graph.nodes) - 1
