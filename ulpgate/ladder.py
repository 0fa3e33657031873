"""Sends inputs that rung 1 could not judge up the ladder, within a budget of work.

The budget counts operations, not seconds, so that a request has one result on every machine.
"""

from collections import deque
from dataclasses import dataclass, replace

import numpy as np

from approximations.expansion import expanded
from approximations.formats import FP32, Array
from ulpgate.inputs.blocks import Blocks
from ulpgate.inputs.grid import NO_PIECE, Grid
from ulpgate.reference import pointwise, taylor
from ulpgate.scoring import ROLES
from ulpgate.sweep import Engine, Settled, Sweep
from ulpgate.tallies import Tallies

_WORTH_POLYNOMIALS = 1_000  # undecided inputs
_SHORTEST_RUN = 16
_FLAGS_AT_ONCE = 1 << 24


@dataclass
class Budget:
    """Work that one case may still spend on each kind of climb, in `pointwise.cost` steps."""

    polynomials: int = 400_000
    undecided: int = 8_000_000
    borderline: int = 0
    near_tie: int = 0

    @classmethod
    def for_inputs(cls, count: int) -> "Budget":
        """Close calls are already judged within the bound, so they get a small share of the time."""
        return cls(borderline=30_000 + (count >> 13), near_tie=15_000 + (count >> 15))


def sweep_batch(engine: Engine, blocks: Blocks, budget: Budget) -> Sweep:
    sweep = Sweep(engine, blocks, engine.run(blocks, counted=True)[0])
    one_float = (
        isinstance(blocks, Grid) and len(blocks.variables) == 1 and not blocks.dtype.is_integer
    )
    if (
        one_float
        and not engine.case.output.is_integer
        and sweep.tallies.total("undecided") > _WORTH_POLYNOMIALS
    ):
        sweep = _with_polynomials(sweep, budget)
    for reason in ("undecided", "borderline", "near_tie"):
        _climb(sweep, reason, budget)
    return sweep


def _with_polynomials(sweep: Sweep, budget: Budget) -> Sweep:
    grid, engine = sweep.blocks, sweep.engine
    assert isinstance(grid, Grid)
    firsts, lasts, undecided = grid.lows[:, 0], grid.highs[:, 0], sweep.tallies["undecided"]
    held = undecided >= np.minimum(4, grid.counts)
    joins = held[1:] & held[:-1] & (firsts[1:] != 0)
    runs = zip(
        firsts[held & ~np.append(False, joins)], lasts[held & ~np.append(joins, False)], strict=True
    )
    found = _polynomials(engine, deque((int(first), int(last)) for first, last in runs), budget)
    if not found:
        return sweep
    starts, ends, rows = (
        np.array(column) for column in zip(*sorted(found, key=lambda piece: piece[0]), strict=True)
    )
    cuts = np.union1d(firsts, np.append(starts, ends[ends < lasts[-1]] + 1))
    parents = np.searchsorted(firsts, cuts, "right") - 1
    piece_of = np.searchsorted(starts, cuts, "right") - 1
    covered = (piece_of >= 0) & (cuts <= ends[piece_of])
    finer = replace(
        grid.take(parents),
        lows=cuts[:, None],
        highs=np.append(cuts[1:] - 1, lasts[-1])[:, None],
        pieces=np.where(covered[:, None], rows[piece_of], NO_PIECE),
    )
    tallies = Tallies(sweep.tallies.kinds, np.asfortranarray(sweep.tallies.rows[parents]))
    again = np.flatnonzero(np.isin(parents, parents[covered]))
    tallies.rows[again] = engine.run(finer.take(again))[0].rows
    return Sweep(engine, finer, tallies)


def _polynomials(
    engine: Engine, runs: deque[tuple[int, int]], budget: Budget
) -> list[tuple[int, int, Array]]:
    """Halves runs, the longest first, until each has a polynomial or the budget is spent."""
    case, found = engine.case, []
    graph = expanded(case.reference)
    while runs and budget.polynomials > 0:
        first, last = runs.popleft()
        if last - first + 1 < _SHORTEST_RUN // 2:
            continue
        budget.polynomials -= pointwise.cost(graph)
        engine.advance(0)
        low, high = case.dtype.values([first, last]).tolist()
        # A run that ends at zero has no sign to keep, and rung 3 takes that input.
        piece = taylor.piece(graph, low, high, case.output) if low and high else None
        if piece is not None:
            found.append((first, last, piece))
        elif not low or not high:
            runs.append((first + (not low), last - (not high)))
        elif last - first + 1 >= _SHORTEST_RUN:
            runs += [(first, (first + last) // 2), ((first + last) // 2 + 1, last)]
    return found


def _climb(sweep: Sweep, reason: str, budget: Budget) -> None:
    """Rung 3 for the inputs with one mark, starting with the blocks that have the fewest."""
    engine, case = sweep.engine, sweep.engine.case
    marked, counts = sweep.tallies[reason], sweep.blocks.counts
    held = np.flatnonzero(marked)
    if not len(held):
        return
    each = sum(map(pointwise.cost, case.exact.values())) + 10
    costs = np.minimum(marked, counts)[held] * each + counts[held] * engine.values_per_input / 1024
    allowance = getattr(budget, reason)
    if reason == "undecided" and costs.sum() > allowance:
        allowance //= 20  # they cannot all be decided, so do not keep the user waiting
    order = np.argsort(costs, kind="stable")
    chosen = np.sort(held[order[np.cumsum(costs[order]) <= allowance]])
    if not len(chosen):
        return
    blocks, offsets = _marked_inputs(sweep, chosen, reason)
    singles = sweep.blocks.single(blocks, offsets)
    exact: dict[str, list[Array]] = {name: [] for name in case.exact}
    spent = 0
    for shard in engine.shards(singles, ()):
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
            engine.advance(0)
    setattr(budget, reason, getattr(budget, reason) - spent)
    done = len(exact["reference"])
    if done:
        _rescore(
            sweep,
            blocks[:done],
            offsets[:done],
            {name: np.array(rows) for name, rows in exact.items()},
        )


def _marked_inputs(sweep: Sweep, chosen: Array, reason: str) -> tuple[Array, Array]:
    """The block and offset of each input with a mark, other than those that already climbed."""
    blocks, offsets = [], []
    part_of = sweep.blocks.take(chosen).firsts() * sweep.engine.case.width // _FLAGS_AT_ONCE
    for part in np.split(chosen, np.flatnonzero(np.diff(part_of)) + 1):
        flags = sweep.inspect(part, [reason])[reason]
        at = np.unique(np.flatnonzero(flags) // sweep.engine.case.width)
        firsts = sweep.blocks.take(part).firsts()
        inside = np.searchsorted(firsts, at, "right") - 1
        blocks.append(part[inside])
        offsets.append(at - firsts[inside])
    return np.concatenate(blocks), np.concatenate(offsets)


def _rescore(sweep: Sweep, blocks: Array, offsets: Array, exact: dict[str, Array]) -> None:
    engine = sweep.engine
    # An input that rung 3 cannot pin down keeps what the rung below said of it.
    useful = np.logical_and.reduce(
        [(values[:, :, 2] == 0).all(axis=1) for values in exact.values()]
    )
    for earlier in sweep.settled:
        useful &= ~np.isin(blocks << 32 | offsets, earlier.blocks << 32 | earlier.offsets)
    if not useful.any():
        return
    blocks, offsets = blocks[useful], offsets[useful]
    names = [
        f"{role}{part}" for role in ROLES[: len(engine.case.sides)] for part in ("", ".overflowed")
    ]
    old, results = engine.run(sweep.blocks.single(blocks, offsets), ["reference", *names])
    given = {f"given.{name}": results[name].reshape(len(blocks), -1) for name in names}
    for name, values in exact.items():
        given |= {f"given.{name}.{part}": values[useful, :, part] for part in range(3)}
    sweep.tallies.replace_inputs(blocks, old, engine.rescore(given)[0])
    sweep.settled.append(Settled(blocks, offsets, given))
