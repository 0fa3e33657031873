"""Picks, from a sweep's statistics, the few inputs that are worth a closer look."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from ulpgate.approximations.numbers.formats import Array
from ulpgate.explain.severity import graded
from ulpgate.inputs.source import Suspect
from ulpgate.schema.request import ROLES
from ulpgate.sweep.runner import Sweep
from ulpgate.sweep.verdict import MINOR, BaselineComparison

_SPREAD = 10  # blocks taken from across the inputs, since the worst ones tend to share a cause
_UNDEFINED_EXAMPLES = 4
_VALUES_AT_ONCE = 1 << 19
_OUTPUTS = (
    "candidate", "candidate.overflowed", "candidate.infinite", "candidate.violation_ulp",
    "is_own_error",
)  # fmt: skip


@dataclass
class Suspects:
    violations: list[Suspect] = field(default_factory=list)
    worst: dict[str, Suspect] = field(default_factory=dict)
    hidden_nans: list[Suspect] = field(default_factory=list)
    unjudged_nan: Suspect | None = None  # an everyday input

    @property
    def severity(self) -> int:
        """The worst rank among all regressions so far, since one of those is always a suspect."""
        return max((suspect.severity for suspect in self.violations), default=0)

    def gather(self, sweep: Sweep, comparison: BaselineComparison, extremity: Array) -> None:
        finder = _Finder(sweep, comparison, extremity)
        self.violations += finder.violations_in(finder.promising_blocks())
        self.violations += finder.violations_in(finder.block_worse_than(self.severity))
        for role in ROLES:
            ulps = sweep.statistics[f"{role}.max_ulp"] * finder.is_swept
            if ulps.max() > (self.worst[role].ulps if role in self.worst else 0):
                self.worst[role] = finder.peak(int(ulps.argmax()), f"{role}.ulp")
        hiding = np.flatnonzero(sweep.statistics["hides_nan"] * finder.is_swept)
        for block in _spread(hiding, _UNDEFINED_EXAMPLES - len(self.hidden_nans)):
            self.hidden_nans.append(finder.peak(block, "hides_nan"))
        self.unjudged_nan = self.unjudged_nan or finder.everyday_input("nan_unjudged")

    def first_failure(self) -> Suspect | None:
        return min(self.violations, key=lambda one: (not one.severity, one.rank[2:]), default=None)


def _spread(blocks: Array, count: int) -> list[int]:
    places = np.linspace(0, len(blocks) - 1, max(0, min(count, len(blocks)))).round().astype(int)
    return list(map(int, blocks[places]))


class _Finder:
    def __init__(self, sweep: Sweep, comparison: BaselineComparison, extremity: Array) -> None:
        self.sweep, self.case, self.extremity = sweep, sweep.runner.case, extremity
        # A derived block has nothing worse than the blocks at its ends.
        self.is_swept = (
            np.ones(len(sweep.blocks), bool) if sweep.derived is None else ~sweep.derived
        )
        self.ranks = comparison.ranks(sweep.is_everyday()) * self.is_swept
        self.lost = comparison.finite_unexcused() > 0

    def promising_blocks(self) -> Array:
        statistics, sizes = self.sweep.statistics, self.extremity
        ulps, vanished = statistics["candidate.worst_ulp.0"], statistics["candidate.underflow"] > 0
        overflowed = statistics["candidate.intermediate_overflow"] > 0
        is_negative = self.sweep.blocks.lows[:, :1] < 0
        excused = (self.ranks == 0) & (statistics.violations("candidate") > 0) & self.is_swept
        chosen: list[int] = []
        for rank in range(MINOR, self.ranks.max() + 1):
            chosen += _least(sizes, self.ranks == rank) + _least(-ulps, self.ranks == rank)
        if self.case.method == "rows":
            chosen += _least(
                -statistics["own_ulp"], (self.ranks > 0) & (self.sweep.everyday_share == 1)
            )
        chosen += _least(-statistics["own_ulp"], self.ranks == MINOR)
        for group in (self.ranks > 0, excused):
            for symptom in ("nan", "overflow", "unexcused", "infinite"):
                for among in (overflowed, ~overflowed):
                    chosen += _least(
                        sizes, group & among & (statistics[f"candidate.{symptom}"] > 0)
                    )
            for among in (overflowed, ~overflowed & vanished, ~overflowed & ~vanished):
                chosen += _least(-ulps, group & among & (ulps > 0))
            for side in (is_negative, ~is_negative):
                chosen += _least(sizes, group & side.all(axis=1))
            members = np.flatnonzero(group)
            for part in np.array_split(members, _SPREAD if len(chosen) < 2 * _SPREAD else 3):
                chosen += [int(part[ulps[part].argmax()])] if len(part) else []
        return np.unique(np.array(chosen, np.int64))

    def batches(self, blocks: Array) -> list[Array]:
        values = self.sweep.blocks.take(blocks).firsts() * self.sweep.runner.values_per_input
        parts = np.split(blocks, np.flatnonzero(np.diff(values // _VALUES_AT_ONCE)) + 1)
        return [np.sort(part) for part in parts if len(part)]

    def block_worse_than(self, rank: int) -> Array:
        """The block of the worst severity, if it beats a rank. Rows' ranks are only bounds."""
        found, waiting = np.zeros(0, np.int64), np.flatnonzero(self.ranks > rank)
        for batch in self.batches(
            waiting[np.lexsort((self.extremity[waiting], -self.ranks[waiting]))]
        ):
            if len(batch := batch[self.ranks[batch] > rank]):
                ranks = graded(self.sweep, batch, self.lost)[0]
                firsts = self.sweep.blocks.take(batch).firsts() * self.case.width
                if (worst := np.maximum.reduceat(ranks, firsts)).max() > rank:
                    found, rank = batch[[worst.argmax()]], worst.max()
        return found

    def violations_in(self, blocks: Array) -> list[Suspect]:
        found: list[Suspect] = []
        for batch in self.batches(blocks):
            ranks, seen = graded(self.sweep, batch, self.lost, _OUTPUTS)
            ends = np.cumsum(self.sweep.blocks.counts[batch]) * self.case.width
            for block, start, stop in zip(batch, [0, *ends], ends, strict=False):
                inside = {name: values[start:stop] for name, values in seen.items()}
                found += self.picks(int(block), ranks[start:stop], inside)
        return found

    def picks(self, block: int, ranks: Array, seen: dict[str, Array]) -> Iterator[Suspect]:
        """The worst of each symptom and severity, and the one nearest zero."""
        at = np.flatnonzero((ranks > 0) | seen["candidate.finite.0"] | seen["candidate.infinite"])
        if not len(at):
            return
        y, ranks = seen["candidate"][at], ranks[at]
        is_infinite = seen["candidate.infinite"][at] | (seen["past_gross"][at] == np.inf)
        ulps = np.where(is_infinite, np.inf, seen["candidate.violation_ulp"][at])
        # A cell fails as a whole, but an error that the baseline shares would not show why.
        ulps[(ranks == MINOR) & ~is_infinite & ~seen["is_own_error"][at]] = 0
        symptoms = np.select([y != y, np.isinf(y), y == 0], [1, 2, 3])
        symptoms += 4 * seen["candidate.overflowed"][at]
        sizes = np.zeros(len(at))
        if not self.case.lengths:
            columns = self.sweep.blocks.take(slice(block, block + 1)).inputs()
            sizes = np.abs(np.array([values[at] for values in columns.values()], float)).sum(axis=0)
        kinds = symptoms * 8 + ranks
        picks = _least(sizes, ranks >= min(ranks.max(), MINOR))
        for kind in np.flatnonzero(np.bincount(kinds)):
            own = np.where(kinds == kind, ulps, -1)
            picks += _least(sizes, own == own.max())
        for pick in sorted(set(picks)):
            offset, element = divmod(int(at[pick]), self.case.width)
            details = int(ranks[pick]), int(symptoms[pick]), int(self.sweep.blocks.cells[block])
            yield Suspect(self.sweep.input_at(block, offset), element, float(ulps[pick]), *details)

    def everyday_input(self, flag: str) -> Suspect | None:
        """One that has a flag."""
        sweep, width = self.sweep, self.case.width
        flagged = np.flatnonzero(sweep.statistics[flag] * sweep.is_everyday() * self.is_swept)
        in_order = flagged[np.argsort(self.extremity[flagged], kind="stable")]
        for batch in (*self.batches(in_order[:1]), *self.batches(in_order[1:])):
            columns = sweep.blocks.take(batch).inputs()
            found = sweep.inspect(batch, [flag])[flag] & self.case.is_everyday(columns).repeat(
                width
            )
            if found.any():
                at, element = divmod(int(found.argmax()), width)
                return Suspect(
                    {name: columns[name][at, ...] for name in self.case.variables}, element
                )
        return None

    def peak(self, block: int, output: str) -> Suspect:
        values = self.sweep.inspect(np.array([block]), [output])[output]
        offset, element = divmod(int(values.argmax()), self.case.width)
        return Suspect(self.sweep.input_at(block, offset), element, float(values.max()))


def _least(values: Array, among: Array) -> list[int]:
    members = np.flatnonzero(among)
    return [int(members[values[members].argmin()])] if len(members) else []
