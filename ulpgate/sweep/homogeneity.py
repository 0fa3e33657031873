"""Derives the statistics of blocks from those of the same significands at other scales.

Where both sides are proved to obey f(4*x) = 4**d * f(x), and the reference's certified polynomials
do too, errors in ULP repeat every two binades. Only an absolute tolerance tells the scales apart,
and an input crosses it at most once. So if the two ends of a chain of such blocks count alike, so
do all between. If they do not, the chain is halved.
"""

import numpy as np

from ulpgate.approximations.numbers.formats import Array
from ulpgate.reference.taylor import DEGREE
from ulpgate.sweep.affine import ANY_DEGREE, degrees
from ulpgate.sweep.grid import Grid
from ulpgate.sweep.runner import CaseRunner
from ulpgate.sweep.statistics import Statistics

# Two polynomials that are this close at the Chebyshev nodes are within three times that between
# them. With their own bounds it makes under 2**-15 ULP, where a reference is allowed 2**-12.
_CLOSE = 2.0**-42
_NODES = (1 - np.cos(np.pi * (np.arange(DEGREE + 1) + 0.5) / (DEGREE + 1))) / 2
_IN_DOUBT = ("undecided", "deciding_tie", "near_tolerance")


def swept_by_scale(runner: CaseRunner, grid: Grid, pieces: Array) -> Statistics:
    """What `runner.run` would give for one variable's blocks, whose polynomials are `pieces`."""
    period = 1 << grid.dtype.precision  # the ordinals in two binades
    order = np.lexsort((grid.lows[:, 0], grid.lows[:, 0] % period))
    steps = _side_steps(runner, grid.lows[order, 0], grid.counts[order], period)
    if np.isnan(steps).all():
        return runner.run(grid, counted=True)[0]
    shapes, exponents = _reference(runner, grid.take(order), pieces[order])
    rises = np.diff(exponents)
    is_linked = np.isfinite(rises) & ((steps == rises) | (abs(steps) == ANY_DEGREE)).all(axis=0)
    firsts = np.flatnonzero(np.append(True, ~is_linked))
    lasts, statistics = np.append(firsts[1:], len(grid)) - 1, None
    waiting = np.union1d(firsts, lasts)
    while len(waiting):
        found = runner.run(grid.take(chosen := np.sort(order[waiting])), counted=True)[0]
        columns = found.columns
        statistics = statistics or Statistics(
            columns, np.empty((len(grid), len(columns)), order="F")
        )
        statistics.rows[chosen] = found.rows
        firsts, lasts = (ends[lasts - firsts > 1] for ends in (firsts, lasts))
        sizes = lasts - firsts - 1
        chain = np.repeat(np.arange(len(firsts)), sizes)
        first = firsts[chain]
        inner = first + 1 + np.arange(len(chain)) - (np.cumsum(sizes) - sizes)[chain]
        shifts = exponents[inner] - exponents[first]

        held = statistics.take(order[firsts]).counts_like(statistics.take(order[lasts]), _IN_DOUBT)
        for one, other in ((inner, first), (lasts[chain], inner)):
            is_close = np.abs(shapes[one] - shapes[other]).max(axis=1, initial=0) <= _CLOSE
            is_close &= exponents[one] - exponents[other] == rises[first] * (one - other)
            held[chain[~is_close]] = False
        at = held[chain]
        ends = order[first[at]], order[lasts[chain[at]]]
        _fill(statistics, order[inner[at]], *ends, shifts[at].astype(int))
        runner.advance(int(grid.counts[order[inner[at]]].sum()))

        waiting = (firsts[~held] + lasts[~held]) // 2
        firsts, lasts = np.append(firsts[~held], waiting), np.append(waiting, lasts[~held])
    assert statistics
    return statistics


def _side_steps(runner: CaseRunner, lows: Array, counts: Array, period: int) -> Array:
    """For each side, the power of two by which its results grow from a block to the next."""
    case, graphs = runner.case, [side.graph for side in runner.case.sides if side.graph]
    if len(graphs) < len(case.sides) or len(case.exact) > 1:
        return np.full((1, len(lows) - 1), np.nan)
    # A window holds the binade of a block, and that of the next.
    binade = period // 2
    starts, window = np.unique(lows[:-1] // binade * binade, return_inverse=True)
    ends = (
        np.clip(end, *case.spans[case.variables[0]]) for end in (starts, starts + 3 * binade - 1)
    )
    low, high = map(case.dtype.values, ends)
    is_normal = np.minimum(np.abs(low), np.abs(high)) >= case.dtype.least_normal
    is_next = is_normal[window] & (np.diff(lows) == period) & (np.diff(counts) == 0)
    if not is_next.any():
        return np.full((1, len(lows) - 1), np.nan)
    steps = 2 * np.stack([degrees(graph, low, high)[window] for graph in graphs])
    steps *= np.sign(low)[window]  # below zero the next block is the smaller
    return np.where(is_next & ~np.isnan(steps).any(axis=0), steps, np.nan)


@np.errstate(all="ignore")
def _reference(runner: CaseRunner, grid: Grid, pieces: Array) -> tuple[Array, Array]:
    """Its values at each block's nodes, over a power of two. That power is NaN where it is unknown,
    or where the output's ulp does not follow it."""
    low, high = (grid.dtype.values(end).astype(float) for end in (grid.lows, grid.highs))
    t = (low * pieces[:, 1:2] + pieces[:, :1]) + (high - low) * pieces[:, 1:2] * _NODES
    values = np.polynomial.polynomial.polyval(t, pieces[:, 3:].T[:, :, None], tensor=False)
    least, most, output = np.abs(values).min(axis=1), np.abs(values).max(axis=1), runner.case.output
    is_usable = (pieces[:, 2] >= 0) & (most < least * 1.25)  # so it stays within twice, between
    is_usable &= (least > 2 * output.least_normal) & (most < output.largest / 2)
    exponents = np.frexp(most)[1]
    return np.ldexp(values, -exponents[:, None]), np.where(is_usable, exponents, np.nan)


def _fill(
    statistics: Statistics, blocks: Array, firsts: Array, lasts: Array, shifts: Array
) -> None:
    for name in statistics.columns:
        column = statistics[name]
        if "_abs" in name or name == "own_result":
            # An error far below one ULP, such as a lost constant, need not grow with the result.
            most = np.maximum(column[firsts], column[lasts])
            column[blocks] = np.minimum(np.ldexp(column[firsts], shifts), most)
        else:
            column[blocks] = (column[firsts] + column[lasts]) / 2
