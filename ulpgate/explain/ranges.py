"""Runs of one variable's inputs: those that are safe or decided, and those that fail alike."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ulpgate.approximations.numbers.formats import Array
from ulpgate.explain.witnesses import worst_witness
from ulpgate.inputs.source import InputSource, Suspect
from ulpgate.schema.report import Witness
from ulpgate.sweep.runner import Sweep

MOST_RANGES = 32
# Past this many inputs looked at again, the runs are still clean but may not be the longest.
_MOST_INSPECTED = 1 << 28
_AT_ONCE = 1 << 22


def safe_ranges(sweep: Sweep) -> list[tuple[float, float]]:
    """Judged, and free of violations and regressions."""
    apart = ["candidate.finite.0", "candidate.infinite", "undecided", "undefined", "excluded"]
    overlapping = ["deciding_tie.0", *["differences"] * sweep.runner.case.request.parity]
    counts = [np.sum([sweep.statistics[name] for name in apart], axis=0)]
    counts += [sweep.statistics[name] for name in overlapping]
    return _clean_ranges(sweep, np.max(counts, axis=0), apart + overlapping)


def decided_ranges(sweep: Sweep) -> list[tuple[float, float]]:
    undecided = sweep.statistics["undecided"]
    return _clean_ranges(sweep, undecided, ["undecided"]) if undecided.any() else []


class Extent(NamedTuple):
    """A run of inputs at which every result is the same wrong NaN, infinity or zero."""

    low: float
    high: float
    reason: str | None  # None where the cause changes along it


def extents_of(source: InputSource, sweep: Sweep, witness: Witness) -> list[Extent]:
    """The run round a witness and, if that reaches one end of the range, any at the other end."""
    ((name, x),), dtype = witness.inputs.items(), source.case.dtype
    if not (own := _run_round(sweep, x, witness.candidate)):
        return []

    def explained(value: float) -> Witness:
        suspect = Suspect({name: dtype.round([value])[0, ...]}, 0)
        return worst_witness(source, [suspect]) or witness

    is_alike = all(explained(end).cause == witness.cause for end in own)
    found = [Extent(*own, witness.reason if is_alike else None)]
    is_first, is_last = dtype.ordinals(own) == (span := source.case.spans[name])
    far_end = dtype.values(span[1] if is_first else span[0])
    if is_first != is_last and (other := _run_round(sweep, far_end, witness.candidate)):
        found.append(Extent(*other, explained(other[0] if is_first else other[1]).reason))
    return found


def _run_round(sweep: Sweep, x: ArrayLike, y: float) -> tuple[float, float] | None:
    blocks = sweep.blocks
    symptom = "nan" if y != y else "overflow" if math.isinf(y) else "underflow"
    if not np.isfinite(x) or not (symptom != "underflow" or y == 0):
        return None
    ordinal, ends = int(blocks.dtype.ordinals(x)), []
    own = int(np.searchsorted(blocks.lows[:, 0], ordinal, "right")) - 1
    wrong = np.minimum(
        sweep.statistics[f"candidate.{symptom}"], sweep.statistics.violations("candidate")
    )
    names = ["candidate", "candidate.finite.0", "candidate.infinite"]
    for step, last in ((-1, 0), (1, len(blocks) - 1)):
        partial = np.flatnonzero(wrong < blocks.counts)[::step]
        end = int((blocks.lows if step < 0 else blocks.highs)[last, 0])
        for block in partial[(partial - own) * step >= 0][:2]:
            ordinals = np.arange(blocks.lows[block, 0], blocks.highs[block, 0] + 1)
            if wrong[block]:
                seen = sweep.inspect(np.array([block]), names)
                values, finite, infinite = (seen[name] for name in names)
                alike = np.isnan(values) if y != y else np.abs(values) == abs(y)
                ordinals = ordinals[~(alike & (finite | infinite))]
            if len(beyond := ordinals[(ordinals - ordinal) * step >= 0][::step]):
                end = int(beyond[0]) - step
                break
        ends.append(end)
    low, high = blocks.dtype.values(ends).tolist()
    return (low, high) if ends[0] <= ordinal <= ends[1] else None


def _clean_ranges(sweep: Sweep, marked: Array, flags: Sequence[str]) -> list[tuple[float, float]]:
    """`marked` is at most each block's inputs that have a flag, and zero only if none has."""
    blocks = sweep.blocks
    firsts, lasts, counts = blocks.lows[:, 0], blocks.highs[:, 0], blocks.counts
    whole = marked == 0
    runs = _joined(firsts[whole], lasts[whole])
    mixed = np.flatnonzero(~whole & (marked < counts))
    flags = [name for name in flags if sweep.statistics[name][mixed].any()]
    # A run through a mixed block has at most its clean inputs and those of the stretches beside it.
    clean = counts - marked
    before = np.cumsum(clean) - clean
    dirty = np.flatnonzero(~whole)
    place = np.searchsorted(dirty, mixed)
    left, right = np.append(0, dirty)[place], np.append(dirty, len(blocks) - 1)[place + 1]
    reach = before[right] + clean[right] - before[left]
    order = np.argsort(-reach, kind="stable")
    waiting, reach, inspected = mixed[order], reach[order], 0
    while len(waiting) and inspected < _MOST_INSPECTED:
        shortest = _lengths(_longest(runs)).min() if len(runs) >= MOST_RANGES else 0
        count = min(
            int((reach > shortest).sum()),
            max(1, int((np.cumsum(counts[waiting]) <= _AT_ONCE).sum())),
        )
        if not count:
            break
        chosen, waiting, reach = np.sort(waiting[:count]), waiting[count:], reach[count:]
        inspected += int(counts[chosen].sum())
        runs = np.concatenate([runs, _runs_inside(sweep, chosen, flags, shortest)])
        runs = _joined(*runs[np.argsort(runs[:, 0])].T)
    return [(low, high) for low, high in blocks.dtype.values(_longest(runs)).tolist()]


def _lengths(runs: Array) -> Array:
    return np.asarray(runs[:, 1] - runs[:, 0] + 1)


def _longest(runs: Array) -> Array:
    return np.asarray(runs[np.sort(np.argsort(-_lengths(runs), kind="stable")[:MOST_RANGES])])


def _joined(firsts: Array, lasts: Array) -> Array:
    apart = firsts[1:] != lasts[:-1] + 1
    if not len(firsts):
        return np.zeros((0, 2), np.int64)
    return np.stack([firsts[np.append(True, apart)], lasts[np.append(apart, True)]], axis=1)


def _runs_inside(sweep: Sweep, chosen: Array, flags: Sequence[str], shortest: int) -> Array:
    """Runs that touch a block's edge, and the longest of the others."""
    taken = sweep.blocks.take(chosen)
    starts = taken.firsts()
    clean = ~reduce(np.logical_or, sweep.inspect(chosen, flags).values())
    opens, closes = clean.copy(), clean.copy()
    opens[1:] &= ~clean[:-1]
    closes[:-1] &= ~clean[1:]
    ends = starts + taken.counts - 1
    opens[starts], closes[ends] = clean[starts], clean[ends]
    runs = np.stack([np.flatnonzero(opens), np.flatnonzero(closes)], axis=1)
    lengths = _lengths(runs)
    if len(runs) > MOST_RANGES:
        shortest = max(shortest, int(np.partition(lengths, -MOST_RANGES)[-MOST_RANGES]))
    kept = lengths >= shortest
    kept[np.searchsorted(runs[:, 0], starts[clean[starts]])] = True
    kept[np.searchsorted(runs[:, 1], ends[clean[ends]])] = True
    runs = runs[kept]
    inside = np.searchsorted(starts, runs[:, 0], "right") - 1
    return np.asarray(runs + (taken.lows[inside, 0] - starts[inside])[:, None])
