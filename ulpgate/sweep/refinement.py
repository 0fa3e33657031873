"""Sweeps a batch, then refines the references that fp64 left too loose, within a budget of work.

The budget counts operations, not seconds, so that a request has one result on every machine.
"""

from collections import deque
from dataclasses import dataclass, replace

import numpy as np

from ulpgate.approximations.numbers.formats import FP32, Array
from ulpgate.approximations.numbers.operations import OPERATIONS
from ulpgate.approximations.semantics.expansion import expanded
from ulpgate.reference import pointwise, taylor
from ulpgate.schema.request import ROLES
from ulpgate.sweep.blocks import Blocks
from ulpgate.sweep.derivation import sweep_deriving
from ulpgate.sweep.grid import Grid
from ulpgate.sweep.runner import CaseRunner, ExactOverrides, Sweep
from ulpgate.sweep.statistics import NAN_FLAGS

_WORTH_POLYNOMIALS = 1_000  # undecided inputs
_SHORTEST_RUN = 8
_PAYING_RUN = 1 << 21  # inputs over which a polynomial saves more time than it takes to find
_FLAGS_AT_ONCE = 1 << 24


@dataclass
class Budget:
    """Work that one case may still spend on each kind of refinement, in `pointwise.cost` steps."""

    polynomials: int = 250_000
    undecided: int = 8_000_000
    deciding_tie: int = 1_000_000
    near_tolerance: int = 0
    near_tie: int = 0

    @classmethod
    def for_inputs(cls, count: int) -> "Budget":
        """Close calls are already judged within the bound, so they get little of the time.

        Ties get enough for all that chance puts within the loosest polynomial's bound.
        """
        return cls(near_tolerance=30_000 + (count >> 13), near_tie=60_000 + (count >> 10))


def sweep_batch(runner: CaseRunner, blocks: Blocks, budget: Budget) -> Sweep:
    case = runner.case
    floats = not (case.dtype.is_integer or case.output.is_integer)
    if isinstance(blocks, Grid) and len(blocks.variables) == 1 and floats:
        sweep = _sweep_one_variable(runner, blocks, budget)
    else:
        sweep = Sweep(runner, blocks, runner.run(blocks, counted=True)[0])
    for reason in ("undecided", "deciding_tie", "near_tolerance", "near_tie"):
        _refine(sweep, reason, budget)
    return sweep


def _sweep_one_variable(runner: CaseRunner, grid: Grid, budget: Budget) -> Sweep:
    """Polynomials go where they save time, and then where fp64 turns out too loose."""
    case = runner.case
    if runner.spec.long_running:
        everywhere = _runs(grid, np.ones(len(grid), bool))
        found = _polynomials(runner, everywhere, _PAYING_RUN, Budget(polynomials=40_000))
        # Without a library function fp64 is about as quick, and it can show that a tie is exact.
        is_costly = any(
            node.op in OPERATIONS and OPERATIONS[node.op].library for node in case.reference.nodes
        )
        sweep = sweep_deriving(runner, _with_pieces(grid, found)[0], keeps_pieces=is_costly)
    else:
        sweep = Sweep(runner, grid, runner.run(grid, counted=True)[0])
    if sweep.statistics.total("undecided") <= _WORTH_POLYNOMIALS:
        return sweep
    assert isinstance(sweep.blocks, Grid)
    loose = _runs(sweep.blocks, sweep.statistics["undecided"] >= np.minimum(4, sweep.blocks.counts))
    found = _polynomials(runner, loose, _SHORTEST_RUN, budget)
    finer, parents, covered = _with_pieces(sweep.blocks, found)
    statistics = sweep.statistics.take(parents)
    if len(again := np.flatnonzero(np.isin(parents, parents[covered]))):
        statistics.rows[again] = runner.run(finer.take(again))[0].aligned(statistics.columns).rows
    derived = None if sweep.derived is None else sweep.derived[parents]
    return Sweep(runner, finer, statistics, derived=derived)


def _runs(grid: Grid, held: Array) -> deque[tuple[int, int]]:
    """Held blocks joined into runs of one sign."""
    firsts, lasts = grid.lows[:, 0], grid.highs[:, 0]
    joins = held[1:] & held[:-1] & (firsts[1:] != 0)
    starts, ends = firsts[held & ~np.append(False, joins)], lasts[held & ~np.append(joins, False)]
    return deque(zip(starts.tolist(), ends.tolist(), strict=True))


def _with_pieces(grid: Grid, found: list[tuple[int, int, Array]]) -> tuple[Grid, Array, Array]:
    """The grid cut at the pieces' ends, each new block's old one, and whether it got a piece."""
    if not found:
        return grid, np.arange(len(grid)), np.zeros(len(grid), bool)
    firsts, lasts = grid.lows[:, 0], grid.highs[:, 0]
    in_order = sorted(found, key=lambda piece: piece[0])
    starts, ends, rows = (np.array(column) for column in zip(*in_order, strict=True))
    cuts = np.union1d(firsts, np.append(starts, ends[ends < lasts[-1]] + 1))
    parents = np.searchsorted(firsts, cuts, "right") - 1
    piece_of = np.searchsorted(starts, cuts, "right") - 1
    covered = (piece_of >= 0) & (cuts <= ends[piece_of])
    pieces = np.where(covered[:, None], rows[piece_of], grid.piece_rows()[parents])
    highs = np.append(cuts[1:] - 1, lasts[-1])[:, None]
    return (
        replace(grid.take(parents), lows=cuts[:, None], highs=highs, pieces=pieces),
        parents,
        covered,
    )


def _polynomials(
    runner: CaseRunner, runs: deque[tuple[int, int]], shortest: int, budget: Budget
) -> list[tuple[int, int, Array]]:
    """Halves runs, the longest first, until each has a polynomial or the budget is spent."""
    case, found = runner.case, []
    graph = expanded(case.reference)
    while runs and budget.polynomials > 0:
        first, last = runs.popleft()
        if last - first + 1 < shortest:
            continue
        low, high = case.dtype.values([first, last]).tolist()
        if not low or not high:
            # Zero has no sign for a model to keep, and another tier takes that one input.
            runs.append((first + (not low), last - (not high)))
            continue
        runner.advance(0)
        piece, work = taylor.piece(graph, low, high, case.output)
        budget.polynomials -= work
        if piece is not None:
            found.append((first, last, piece))
        else:
            # Split at the roundest ordinal, where blocks and binades end too.
            step = (first ^ last).bit_length() - 1
            middle = last >> step << step
            runs += [(first, middle - 1), (middle, last)]
    return found


def _refine(sweep: Sweep, reason: str, budget: Budget) -> None:
    """Exact values for the inputs with one flag, starting with the blocks that have the fewest."""
    runner, case = sweep.runner, sweep.runner.case
    flagged, counts = sweep.statistics[reason], sweep.blocks.counts
    held = np.flatnonzero(flagged)
    if not len(held):
        return
    each = sum(map(pointwise.cost, case.exact.values())) + 10
    costs = np.minimum(flagged, counts)[held] * each + counts[held] * runner.values_per_input / 1024
    allowance = getattr(budget, reason)
    if costs.sum() > allowance:
        # They cannot all be refined, so do not keep the user waiting.
        allowance = 0 if reason == "near_tie" else allowance // 20
    order = np.argsort(costs, kind="stable")
    chosen = np.sort(held[order[np.cumsum(costs[order]) <= allowance]])
    if not len(chosen):
        return
    blocks, offsets = _flagged_inputs(sweep, chosen, reason)
    singles = sweep.blocks.single(blocks, offsets)
    exact: dict[str, list[Array]] = {name: [] for name in case.exact}
    spent = 0
    for shard in runner.shards(singles):
        columns = shard.inputs()
        for index in range(len(shard)):
            if spent > allowance:
                break
            inputs = {name: values[index, ...] for name, values in columns.items()}
            for name, graph in case.exact.items():
                values, work = pointwise.scoring_values(
                    graph, inputs, case.output if name == "reference" else FP32
                )
                exact[name].append(
                    values if len(values) == case.width else values.repeat(case.width, 0)
                )
                spent += work
            runner.advance(0)
    setattr(budget, reason, getattr(budget, reason) - spent)
    done = len(exact["reference"])
    if done:
        _rescore(
            sweep,
            blocks[:done],
            offsets[:done],
            {name: np.array(rows) for name, rows in exact.items()},
        )


def _flagged_inputs(sweep: Sweep, chosen: Array, reason: str) -> tuple[Array, Array]:
    """The block and offset of each input with a flag."""
    blocks, offsets, width = [], [], sweep.runner.case.width
    part_of = sweep.blocks.take(chosen).firsts() * width // _FLAGS_AT_ONCE
    for part in np.split(chosen, np.flatnonzero(np.diff(part_of)) + 1):
        flags = sweep.inspect(part, [reason])[reason]
        at = np.flatnonzero(flags if width == 1 else flags.reshape(-1, width).any(axis=1))
        firsts = sweep.blocks.take(part).firsts()
        inside = np.searchsorted(firsts, at, "right") - 1
        blocks.append(part[inside])
        offsets.append(at - firsts[inside])
    return np.concatenate(blocks), np.concatenate(offsets)


def _rescore(sweep: Sweep, blocks: Array, offsets: Array, exact: dict[str, Array]) -> None:
    runner = sweep.runner
    # An input that cannot be evaluated exactly keeps what the faster tier said of it.
    useful = np.logical_and.reduce(
        [(values[:, :, 2] == 0).all(axis=1) for values in exact.values()]
    )
    for earlier in sweep.overrides:
        useful &= ~np.isin(blocks << 32 | offsets, earlier.blocks << 32 | earlier.offsets)
    if not useful.any():
        return
    blocks, offsets = blocks[useful], offsets[useful]
    names = [
        f"{role}{part}" for role in ROLES[: len(runner.case.sides)] for part in ("", ".overflowed")
    ]
    names += NAN_FLAGS
    old, results = runner.run(sweep.blocks.single(blocks, offsets), ["reference", *names])
    given = {f"given.{name}": results[name].reshape(len(blocks), -1) for name in names}
    for name, values in exact.items():
        given |= {f"given.{name}.{part}": values[useful, :, part] for part in range(3)}
    if sweep.blocks.masked is not None:
        given["masked"] = sweep.blocks.masked[blocks]
    sweep.statistics.replace_inputs(blocks, old, runner.rescore(given)[0])
    sweep.overrides.append(ExactOverrides(blocks, offsets, given))
