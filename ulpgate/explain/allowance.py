"""How much of a row's error the rounding of its inputs explains."""

from dataclasses import replace
from functools import lru_cache

import numpy as np

from ulpgate.approximations.language.graph import Graph, GraphBuilder, Node
from ulpgate.approximations.language.rewrite import insert
from ulpgate.approximations.numbers.formats import Array
from ulpgate.approximations.numbers.operations import COMPARISONS, LOGIC, TO_WHOLE
from ulpgate.approximations.semantics.expansion import template
from ulpgate.approximations.semantics.interpreter import interpret
from ulpgate.explain.causes import deliberate_roundings
from ulpgate.reference.identities import conditioned
from ulpgate.sweep.blocks import Columns
from ulpgate.sweep.runner import CaseRunner

_DRAWS = 8
_ALLOWED_CHANGES = 8
_MOST_BITS = 20  # so that a sound fp32 reduction, which rounds at every level, is covered
_JUMPS = COMPARISONS | LOGIC | TO_WHOLE
_DECIDING_OPERAND = {"where": 0, "table": 0, "copysign": 1, "ldexp": 1}
_MOVED = "{}'"


@lru_cache(maxsize=8)
def _without_jumps(graph: Graph) -> Graph:
    """The same function of the moved variables, with each decision taken on the row itself."""
    built, moved = GraphBuilder(), list[int]()
    for node, own in zip(graph.nodes, unmoved := insert(built, graph, {}), strict=True):
        args = [moved[arg] for arg in node.args]
        if node.op == "variable":
            term = built.add(node, name=_MOVED.format(node.name))
        elif node.op in _JUMPS or node.format.is_integer or not args:
            term = own
        elif node.op == "fmod":
            operands = dict(zip("abcd", [*args, *(unmoved[arg] for arg in node.args)], strict=True))
            term = insert(built, template("a - trunc(c/d)*b"), operands, node)[-1]
        else:
            if (slot := _DECIDING_OPERAND.get(node.op)) is not None:
                args[slot] = unmoved[node.args[slot]]
            term = built.add(node, args=tuple(args))
        moved.append(term)
    return built.finish(moved[-1])


@np.errstate(all="ignore")
def explained_errors(runner: CaseRunner, rows: Columns, reference: Array, margins: Array) -> Array:
    """The error that the rounding of the inputs alone could cause, where a margin needs it."""
    case = runner.case
    reference, margins = (values.reshape(-1, case.width) for values in (reference, margins))
    explained, random = np.zeros(margins.shape), np.random.default_rng(0)
    step = 2.0 ** -min(case.output.precision, _MOST_BITS)
    for _ in range(0 if case.dtype.is_integer or case.output.is_integer else _DRAWS):
        if not len(at := np.flatnonzero(((margins > explained) & (margins < np.inf)).any(axis=1))):
            break
        inputs = {name: values[at].astype(float) for name, values in rows.items()}
        inputs |= {
            _MOVED.format(name): values * (1 + random.choice([-step, step], values.shape[1:]))
            for name, values in inputs.items()
        }
        value, bound = runner.exact_in_fp64(_without_jumps(case.reference), inputs)
        change = np.abs(value - reference[at]) - bound
        change = np.where(np.isfinite(change), change, 0)
        explained[at] = np.maximum(explained[at], _ALLOWED_CHANGES * change)
    return explained.ravel()


@lru_cache(maxsize=8)
def _unrounded(graph: Graph) -> Graph:
    """An implementation as an exact formula. Each deliberate rounding becomes a variable."""
    deliberate, nodes = set(deliberate_roundings(graph)), list(graph.nodes)
    for index, node in enumerate(graph.nodes):
        if index in deliberate:
            nodes[index] = Node("variable", name=str(index), length=node.length)
        elif node.op == "cast" and node.format.is_integer:
            nodes[index] = replace(node, op="trunc", name="")
    return conditioned(GraphBuilder(nodes).finish(len(nodes) - 1))


@np.errstate(all="ignore")
def is_approximation(runner: CaseRunner, rows: Columns, reference: Array, bound: Array) -> Array:
    """For each element, whether the candidate fails even in exact arithmetic."""
    case = runner.case
    if not (graph := case.sides[0].lowered):
        return np.zeros(reference.shape, bool)
    inputs = {name: values.astype(float) for name, values in rows.items()}
    if deliberate := set(deliberate_roundings(graph)):
        steps = interpret(graph, rows)
        for at in sorted(deliberate):
            inputs[str(at)] = (steps[at] if graph.nodes[at].length else steps[at][:, 0]).astype(
                float
            )
    size = np.abs(reference)
    if scale := case.exact.get("scale"):
        size = np.fmax(size, np.abs(runner.exact_in_fp64(scale, inputs)[0]))
    allowed = np.maximum(case.tolerance.allowed(size, case.output), case.output.ulp(size) / 2)
    ideal, own_bound = runner.exact_in_fp64(_unrounded(graph), inputs)
    is_close = np.abs(ideal - reference) <= allowed + bound + own_bound
    return np.asarray(np.isfinite(own_bound) & ~is_close)
