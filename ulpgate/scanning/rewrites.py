"""Judges the catalogue's rewrites on a model's own activations, site by site and all together."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ulpgate.api import Progress, evaluate
from ulpgate.approximations.language.graph import GraphBuilder, Node
from ulpgate.approximations.language.parser import parse
from ulpgate.approximations.language.printer import formula_text
from ulpgate.approximations.language.rewrite import rebuild
from ulpgate.approximations.numbers.formats import Array, Format
from ulpgate.approximations.semantics.interpreter import interpret
from ulpgate.approximations.semantics.lowering import lower
from ulpgate.scanning.formulas import NORMS, as_rows, from_rows
from ulpgate.scanning.keeping import Trials
from ulpgate.scanning.measures import MAJOR_ERROR
from ulpgate.scanning.runtime import Nodes, Run
from ulpgate.scanning.sites import Site
from ulpgate.schema.implementation import Implementation
from ulpgate.schema.report import Measures
from ulpgate.schema.scan import Rewrite

MAX_SITE_VALUES = 1 << 17  # past this, a site is judged on its most extreme rows and a spread
_PART = 1 << 16  # values that are interpreted at a time


def _implementation(site: Site, role: str, low: Format, length: int) -> Implementation:
    """The entry's, with the site's epsilon."""
    given: Implementation = site.pattern.entry.defaults(low.name, length)[role]
    own, theirs = site.pattern.epsilon, site.epsilon
    if not own or not theirs or own.value == theirs.value:
        return given

    def swap(built: GraphBuilder, node: Node) -> int | None:
        return built.add(theirs) if (node.op, node.value) == ("literal", own.value) else None

    formula = formula_text(rebuild(parse(given.formula or ""), swap))
    return given.model_copy(update={"formula": formula})


def _codes(values: Array, low: Format) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(values.astype(low.storage).view(np.uint16))


def _every_value(low: Format) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(np.arange(1 << 16, dtype=np.uint16).view(low.storage), np.float32)


def _points(site: Site, values: Array, low: Format) -> tuple[Array, bool]:
    """And whether they are all of the site's."""
    if not site.axes:
        beyond = values[np.abs(values) >= low.overflow_threshold]
        held = values[~(np.abs(values) >= low.overflow_threshold)]
        seen = _every_value(low)[np.flatnonzero(np.bincount(_codes(held, low)))]
        return np.concatenate([seen, np.unique(beyond)[:_PART]]), True
    rows = as_rows(values, site.axes)
    room = max(MAX_SITE_VALUES // rows.shape[1], 1)
    if len(rows) <= room:
        return rows, True
    with np.errstate(all="ignore"):
        sizes, offsets = np.abs(rows).max(1), np.abs(rows.mean(1)) / rows.std(1)
    extremes = [np.argsort(key)[: room // 8 + 1] for key in (-sizes, sizes, -offsets)]
    spread = np.linspace(0, len(rows) - 1, room // 2).astype(int)
    return rows[np.unique(np.concatenate([*extremes, spread]))], False


def judge_site(
    site: Site, values: Array, low: Format, catalogue: Path | None, progress: Progress
) -> Rewrite:
    """Without `nodes` and `output_error`."""
    points, is_whole = _points(site, values, low)
    length = points.shape[1] if site.axes else 0
    sides: dict[str, Any] = {
        role: _implementation(site, role, low, length) for role in ("candidate", "baseline")
    }
    if len(site.nodes) == 1:  # one operator works in fp32, and has no 16-bit faults to excuse
        sides["baseline"] = sides["baseline"].model_copy(update={"compute": "fp32"})
    [result] = evaluate(
        approximation=site.pattern.entry.id,
        dtype=low.name,
        points={site.pattern.variable: points},
        backend="cpu",
        catalogue=catalogue,
        progress=progress,
        **sides,
    ).results
    return Rewrite(
        approximation=site.pattern.entry.id,
        nodes=[],
        verdict="likely_safe" if result.verdict == "safe" and not is_whole else result.verdict,
        severity=result.severity,
        summary=result.headline or result.summary,
        max_abs_error=_worst_error(result.candidate),
        baseline_max_abs_error=_worst_error(result.baseline),
    )


def _worst_error(side: Measures | None) -> float | None:
    return side.max_abs_error if side and any(row.count for row in side.histogram) else None


def error_with_rewrites(trials: Trials, kept: Nodes, sites: Sequence[Site]) -> float | None:
    """The model's, with one entry's candidate at those of its sites that have no node kept."""
    chosen = {site.nodes[-1]: site for site in sites if kept.isdisjoint(site.nodes)}
    if not chosen:
        return None
    run, tables = trials.run(kept), dict[str, Array]()
    starts = {site.nodes[0] for site in chosen.values()}

    def steps() -> Iterator[int]:
        inputs: dict[Site, Array] = {}
        for at in run.steps():
            if at in starts:
                inputs |= {site: run[site.input] for site in chosen.values() if site.nodes[0] == at}
            if site := chosen.get(at):
                name = run.runtime.model.steps[at].outputs[0]
                run.values[name] = _rewritten(site, inputs.pop(site), run, tables)
            yield at

    error = trials.finish(run, steps())
    is_hidden = error.overall <= MAJOR_ERROR[trials.rounding.format.name]
    return error.ruin.error if error.ruin and is_hidden else error.overall


def _rewritten(site: Site, values: Array, run: Run, tables: dict[str, Array]) -> Array:
    assert run.rounding
    low, step = run.rounding.format, run.runtime.model.steps[site.nodes[-1]]
    length = math.prod(values.shape[axis] for axis in site.axes) if site.axes else 0
    given, variable = _implementation(site, "candidate", low, length), site.pattern.variable
    lengths = {variable: length} if length else {}
    graph = lower(parse(given.formula or ""), low, low, given.options(), lengths)
    if not site.axes:
        if (key := given.model_dump_json()) not in tables:
            tables[key] = interpret(graph, {variable: _every_value(low)})[-1].ravel()
        return np.asarray(tables[key][_codes(values, low)])
    rows = as_rows(run.rounding(values), site.axes)
    parts = np.array_split(rows, min(rows.size // _PART + 1, len(rows)))
    made = np.concatenate([interpret(graph, {variable: part})[-1] for part in parts])
    if made.shape != rows.shape:
        return made.reshape(run[step.outputs[0]].shape)
    made = from_rows(made, values.shape, site.axes)
    if step.op in NORMS:
        # An instance norm's scale and bias are by channel, the axis before its rows.
        trailing = (1,) * len(site.axes) if step.op == "InstanceNormalization" else ()
        scale, *bias = (run[x].reshape(run[x].shape + trailing) for x in step.inputs[1:] if x)
        with np.errstate(all="ignore"):
            made = run.rounding(made * scale + sum(bias))
    return np.ascontiguousarray(made)
