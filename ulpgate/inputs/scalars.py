"""The directed search over scalar inputs: hard cases, a spread, then hill climbing from the worst.

It only chooses inputs. They are then judged together, by cell, like any others.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ulpgate.approximations.numbers.formats import Array
from ulpgate.inputs.hard_cases import Space, first_of_each
from ulpgate.inputs.source import InputSource, Suspect
from ulpgate.sweep.blocks import BLOCK_INPUTS, Listed, bin_numbers, cell_numbers, joint_cells
from ulpgate.sweep.refinement import Budget, sweep_batch
from ulpgate.sweep.runner import CaseRunner, Sweep

_ROUND_VALUES = 1 << 21  # held at once; a larger sample is drawn in several rounds
_BATCH_BLOCKS = 1 << 16
_CLIMBS = 6
_SCORED = (
    "candidate.excess",
    "baseline.excess",
    "candidate.finite.0",
    "candidate.unexcused",
    "past_major",
    "past_gross",
)


class ScalarSearch(InputSource):
    is_exhaustive = False

    def sweeps(self) -> Iterator[Sweep]:
        case, budget = self.case, Budget.for_inputs(self.case.work)
        space = Space(case, np.random.default_rng(case.request.seed))
        step = _ROUND_VALUES // space.axes
        for start in range(0, case.sample_count, step):
            points = _search(self.runner, space, min(step, case.sample_count - start), not start)
            for blocks in _by_cell(space, points):
                yield sweep_batch(self.runner, blocks, budget)

    def shrink(self, suspect: Suspect) -> Suspect:
        return _simplified(self.runner, suspect)


def _search(runner: CaseRunner, space: Space, count: int, is_first: bool) -> Array:
    parts = [space.combinations(max(count * 2 // 5, min(count, 1024)))] if is_first else []
    if is_first and space.axes > 1:
        parts.insert(0, space.diagonals()[: max(1, count // 8)])
    parts += [space.boundaries(count // 8), space.related(count // 8 * (space.axes > 1))]
    points = _distinct(np.concatenate(parts))[:count]
    points = _distinct(np.concatenate([points, space.mixed(max(0, count * 4 // 5 - len(points)))]))
    pool, scores = points, _badness(runner, space, points)
    for climb in range(_CLIMBS):
        if (size := (count - len(points)) // (_CLIMBS - climb)) <= 0:
            break
        best = _leaders(space, pool, scores, max(4, size // 64))
        children = _mutated(space, pool[space.random.choice(best, size)])
        pool = np.concatenate([pool[best], children])
        scores = np.concatenate([scores[best], _badness(runner, space, children)])
        points = np.concatenate([points, children])
    points = _distinct(points)
    while len(points) < count:
        # Drawn in excess, since a sample may be most of all the inputs there are.
        points = _distinct(np.concatenate([points, space.uniform(count // 4 + 64)]))[:count]
    return points


def _distinct(points: Array) -> Array:
    keys = np.zeros(len(points), np.int64)
    for column in points.T:
        keys = (keys ^ keys >> 29) * 0x2545F4914F6CDD1D + column
    return np.asarray(points[first_of_each(keys)])


def _cells(space: Space, points: Array) -> Array:
    return joint_cells([cell_numbers(column, space.dtype, space.axes == 1) for column in points.T])


def _listed(space: Space, points: Array, starts: Array, cells: Array) -> Listed:
    columns = space.columns(points)
    ends = np.minimum.reduceat(points, starts), np.maximum.reduceat(points, starts)
    sizes = np.diff(starts, append=len(points))
    return Listed(
        space.case.variables,
        space.dtype,
        cells,
        *ends,
        lambda _: columns,
        starts * 0,
        starts,
        sizes,
    )


def _run(runner: CaseRunner, space: Space, points: Array) -> dict[str, Array]:
    starts = np.arange(0, len(points), BLOCK_INPUTS)
    return runner.run(_listed(space, points, starts, starts), _SCORED)[1]


def _badness(runner: CaseRunner, space: Space, points: Array) -> Array:
    """The candidate's error in tolerances, discounted by the baseline's where that fails too."""
    seen = _run(runner, space, points)
    with np.errstate(all="ignore"):
        badness = seen["candidate.excess"] / np.maximum(seen["baseline.excess"], 1)
    badness = np.where(np.isfinite(badness), badness, -1)
    return np.where(seen["candidate.unexcused"], np.inf, badness)


def _leaders(space: Space, points: Array, scores: Array, count: int) -> Array:
    """The worst points, and the worst of other cells so that one defect does not take them all."""
    order = np.argsort(-scores, kind="stable")[: 256 * count]
    firsts = first_of_each(_cells(space, points[order]))
    return np.concatenate([order[: count // 2], order[firsts[:count]]])


def _mutated(space: Space, parents: Array) -> Array:
    """Steps of every size, along one variable or along all of them together."""
    random, count = space.random, len(parents)
    reach = 2.0 ** random.uniform(
        0,
        min(space.dtype.bits - 2, space.dtype.precision + 3 if space.dtype.precision else 62),
        (count, 1),
    )
    steps = np.rint(reach * random.uniform(-1, 1, parents.shape)).astype(np.int64)
    steps = np.where(random.random((count, 1)) < 0.25, steps[:, :1] * np.sign(parents), steps)
    one = np.eye(space.axes, dtype=np.int64)[random.integers(space.axes, size=count)]
    steps = np.where(random.random((count, 1)) < 0.5, steps * one, steps)
    return np.asarray(np.clip(parents + steps, space.lows, space.highs))


def _by_cell(space: Space, points: Array) -> Iterator[Listed]:
    """Batches of whole cells, cut further where the profile's bins or being everyday change."""
    cells = _cells(space, points)
    bins = bin_numbers(points[:, :2], list(zip(space.lows[:2], space.highs[:2], strict=True)))
    bins = bins * 2 + space.case.is_everyday(space.columns(points))
    order = np.lexsort((bins, cells))
    points, cells, bins = points[order], cells[order], bins[order]
    starts = np.flatnonzero(np.append(True, (np.diff(cells) != 0) | (np.diff(bins) != 0)))
    blocks = _listed(space, points, starts, cells[starts])
    cuts = np.unique(np.searchsorted(blocks.cells, blocks.cells[::_BATCH_BLOCKS]))
    for first, last in zip(cuts, [*cuts[1:], len(blocks)], strict=True):
        yield blocks.take(slice(first, last))


def _simplified(runner: CaseRunner, suspect: Suspect) -> Suspect:
    """The suspect with values as short as they can be while it fails about as badly."""
    space = Space(runner.case, np.random.default_rng(0))
    start = point = np.array([space.dtype.ordinals(value) for value in suspect.inputs.values()])
    for axis in range(space.axes):
        value = float(space.dtype.values(point[axis]))
        texts = [f"{value:.{digits}g}" for digits in range(1, 8)]
        tries = np.tile(point, (len(texts) + 5, 1))
        tries[1:, axis] = space.nearest(np.array([1, -1, 2, -2, *map(float, texts)]))
        tries = space.inside(tries)
        seen, badness = _run(runner, space, tries), _badness(runner, space, tries)
        # A finite error is a regression by virtue of its cell, so it stays in that cell.
        alike = (
            seen["candidate.finite.0"]
            & (_cells(space, tries) == suspect.cell)
            & (badness >= badness[0] * 0.9)
        )
        alike = seen["candidate.unexcused"] if seen["candidate.unexcused"][0] else alike
        # It must stay as severe: as everyday, and as far past the lines that grade it.
        everyday = space.case.is_everyday(space.columns(tries))
        for grade in (everyday, seen["past_major"] > 0, seen["past_gross"] > 0):
            alike &= grade == grade[0]
        alike[0] = False
        point = tries[alike.argmax()]
    if (point == start).all():
        return suspect
    return replace(
        suspect,
        inputs={name: column[0, ...] for name, column in space.columns(point[None]).items()},
    )
