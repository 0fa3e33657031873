"""From statistics to regressions, a verdict and a severity. Nothing here runs a kernel.

`number` picks one of the case's tolerances, 0 being the request's own.
"""

import numpy as np

from ulpgate.approximations.numbers.formats import Array
from ulpgate.schema.report import Severity, Verdict
from ulpgate.sweep.scoring import ScoringOptions
from ulpgate.sweep.statistics import Statistics

_TWICE = 2 * (1 + 1e-7)  # exactly twice passes, within the reference's bound
_OTHER = {"candidate": "baseline", "baseline": "candidate"}
# A rank is an index here, so that the worst severity is the largest.
SEVERITY_OF_RANK: tuple[Severity | None, ...] = (None, "minor", "edge", "major", "critical")
MINOR, EDGE, MAJOR, CRITICAL = range(1, 5)


class BaselineComparison:
    """Which blocks' violations the other side excuses: the cell rule."""

    def __init__(
        self, statistics: Statistics, cells: Array, options: ScoringOptions, by_count: bool
    ) -> None:
        names, self._cell_of = np.unique(cells, return_inverse=True)
        self._blocks, self._cells = statistics, statistics.grouped(self._cell_of, len(names))
        self._options, self._by_count = options, by_count

    def finite_unexcused(self, role: str = "candidate", number: int = 0) -> Array:
        """Per block, the finite violations that neither their input nor their cell excuses."""
        contested, cells, other = _contested(self._blocks, role, number), self._cells, _OTHER[role]
        if self._options.output.is_integer:
            return contested  # each input is its own cell
        theirs = cells[f"{other}.finite.{number}"]
        excused = theirs > 0
        for unit, measured in (("ulp", "max_ulp"), ("abs", "max_abs_error")):
            worst = np.maximum(cells[f"{other}.{measured}"], cells[f"{other}.beyond_{unit}"])
            excused &= cells[f"{role}.worst_{unit}.{number}"] <= _TWICE * worst
        if self._by_count:
            excused &= _contested(cells, role, number) <= 2 * theirs
        return np.where(excused[self._cell_of], 0, contested)

    def regressions(self, number: int = 0) -> Array:
        finite = self.finite_unexcused(number=number)
        if not self._options.parity:
            return np.asarray(finite + self._blocks["candidate.unexcused"])
        # An input that both differs and violates counts once.
        by_cell = (finite > 0) & (not self._options.output.is_integer)
        same = np.where(by_cell, self._blocks[f"same_bits.{number}"], 0)
        return np.asarray(self._blocks["differences"] + same)

    def improvements(self) -> Array:
        return np.asarray(self.finite_unexcused("baseline") + self._blocks["baseline.unexcused"])

    def ranks(self, is_everyday: Array) -> Array:
        """Each block's worst severity. For rows it is an upper bound."""
        lost = self.finite_unexcused() > 0
        past_major, past_gross = (
            (self._blocks[f"certain.{name}"] > 0) | (lost & (self._blocks[f"contested.{name}"] > 0))
            for name in ("past_major", "past_gross")
        )
        return severity_ranks(self.regressions() > 0, is_everyday, past_major, past_gross)


def _contested(statistics: Statistics, role: str, number: int) -> Array:
    return np.asarray(
        statistics[f"{role}.finite.{number}"] - statistics[f"{role}.excused.{number}"]
    )


def severity_ranks(
    is_regression: Array,
    is_everyday: Array,
    past_major: Array,
    past_gross: Array,
    explained: Array | float = 0.0,
) -> Array:
    """An error counts only beyond what is `explained`, but a gross one is never `minor`."""
    is_major, is_gross = past_major > explained, past_gross > explained
    rows = [is_everyday & is_gross, is_everyday & is_major, is_major | (past_gross > 0)]
    return np.where(is_regression, np.select(rows, [CRITICAL, MAJOR, EDGE], MINOR), 0)


def verdict_of(
    totals: Statistics, number: int, regressions: int, is_complete: bool, is_exhaustive: bool
) -> Verdict:
    """`is_complete` says that some input was judged, and that none was unrepresentable."""
    if regressions:
        return "unsafe"
    if totals.total("undecided") or totals.total(f"deciding_tie.{number}") or not is_complete:
        return "inconclusive"
    if totals.violations("candidate", number).any():
        return "no_worse"
    return "safe" if is_exhaustive else "likely_safe"
