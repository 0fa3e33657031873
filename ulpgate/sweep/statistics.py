"""What a sweep measures, declared once, and tables of it with one row per block.

A side's names start with its role. A tolerance's end with its number, 0 being the request's own.
"""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ulpgate.approximations.numbers.formats import Array
from ulpgate.schema.request import ROLES
from ulpgate.schema.tolerance import PRESETS

Kind = Literal["count", "sum", "max"]
HISTOGRAM_EDGES = (0.5, 1.0, 2.0, 4.0, 16.0, 256.0, 65536.0)

_OF_INPUTS: dict[str, Kind] = {
    "excluded": "count",  # by the precondition, or in a masked row where r is not finite
    "undefined": "count",
    "undecided": "count",
    "hides_nan": "count",  # undefined, and the candidate gives a number
    "nan_unjudged": "count",  # undefined, and the candidate gives NaN through 0/0 or its like
    "differences": "count",
    "differs_in_kind": "count",  # the candidate is finite and the baseline is not
    "result_overflows": "count",  # a finite r rounds to infinity
    # Inputs that a more exact reference might judge otherwise.
    "near_tie": "count",
    "near_tolerance": "count",
    "deciding_tie": "count",
    "negative": "count",  # in rows, violations below zero where r is not
    "vanished": "count",  # in rows, violations that are zero
    # The error and |r| at finite violations, but for those where the baseline is about as far off.
    **{f"own_{name}": "max" for name in ("ulp", "abs", "result")},
    # How far an error is past the `major` tolerance, and past gross. A `certain` one is a
    # regression by itself, and a `contested` one is if its cell is not excused.
    **{f"{group}.past_{line}": "max" for group in ("certain", "contested")
       for line in ("major", "gross")},
}  # fmt: skip
_OF_A_SIDE: dict[str, Kind] = {
    "misrounded": "count",
    "misrounded_open": "count",  # r is within its bound of a tie, and y is one of the two values
    "overflow": "count",
    "nan": "count",
    "underflow": "count",
    "missed_overflow": "count",
    "intermediate_overflow": "count",
    "nonzero_for_zero": "count",
    "unmeasured": "count",  # y or the rounded r is not finite
    "infinite": "count",  # violations whose error is infinite
    "unexcused": "count",  # infinite violations that the other side does not excuse
    "sum_ulp": "sum",
    "max_ulp": "max",
    "max_abs_error": "max",
    "max_rel_error": "max",
    "beyond_ulp": "max",  # finite errors that are unmeasured
    "beyond_abs": "max",
    **{f"above.{slot}": "count" for slot in range(len(HISTOGRAM_EDGES))},
}
_OF_A_TOLERANCE: dict[str, Kind] = {
    "deciding_tie": "count",
    "same_bits": "count",  # finite violations with the baseline's bits
    **{f"{role}.finite": "count" for role in ROLES},  # violations with a finite error
    **{f"{role}.excused": "count" for role in ROLES},  # of those, by the other side's result there
    **{f"{role}.worst_{unit}": "max" for role in ROLES for unit in ("ulp", "abs")},  # of the rest
}
KINDS: dict[str, Kind] = {
    **_OF_INPUTS,
    **{f"{role}.{name}": kind for role in ROLES for name, kind in _OF_A_SIDE.items()},
    **{f"{name}.{number}": kind for name, kind in _OF_A_TOLERANCE.items()
       for number in range(len(PRESETS) + 1)},
}  # fmt: skip

# What the scorer is told of a NaN that the candidate gives where r has no value: whether it came
# of 0/0 or its like, and whether it is a regression.
NAN_FLAGS = ("is_indeterminate", "nan_regresses")
# What an inspection can ask for at each element. A count gives whether the element counted.
OUTPUTS = frozenset({
    *KINDS, *ROLES, *NAN_FLAGS, "reference", "bound", "past_major", "past_gross",
    "candidate.violation_ulp", "is_own_error",
    *(f"{role}.{name}" for role in ROLES for name in ("overflowed", "ulp", "excess")),
})  # fmt: skip


@dataclass(frozen=True)
class Statistics:
    """`columns` numbers those that the kernel made. Any other declared one is zero."""

    columns: dict[str, int]
    rows: Array

    def __getitem__(self, name: str) -> Array:
        if name not in KINDS:
            raise KeyError(f"no statistic is named '{name}'")
        return (
            self.rows[:, self.columns[name]] if name in self.columns else np.zeros(len(self.rows))
        )

    def total(self, name: str) -> float:
        return float(self[name].max(initial=0) if KINDS[name] == "max" else self[name].sum())

    def violations(self, role: str, number: int = 0) -> Array:
        return np.asarray(self[f"{role}.infinite"] + self[f"{role}.finite.{number}"])

    def counts_like(self, other: Statistics, doubts: Container[str]) -> Array:
        """For each row: the same counts and severity as in `other`, and none of the `doubts`."""
        held = np.ones(len(self.rows), bool)
        for name in self.columns:
            if KINDS[name] == "count":
                held &= (self[name] == other[name]) & ((self[name] == 0) | (name not in doubts))
            elif ".past_" in name:
                held &= (self[name] > 0) == (other[name] > 0)
        return held

    def take(self, chosen: Array | slice) -> Statistics:
        return Statistics(self.columns, np.asfortranarray(self.rows[chosen]))

    def joined(self, *others: Statistics) -> Statistics:
        parts = [self.rows, *(other.aligned(self.columns).rows for other in others)]
        return Statistics(self.columns, np.asfortranarray(np.concatenate(parts)))

    def with_total_of(self, other: Statistics, among: Array) -> Statistics:
        """One more row, which merges some of another table's."""
        if not among.any():
            return self
        total = other.grouped(among.astype(int), 2).take(slice(1, 2))
        return self.joined(total) if self.columns else total

    def aligned(self, columns: dict[str, int]) -> Statistics:
        """In another kernel's order."""
        if columns == self.columns:
            return self
        for name in self.columns.keys() - columns.keys():
            if self[name].any():
                raise KeyError(f"the statistic '{name}' would be lost")
        return Statistics(columns, np.stack([self[name] for name in columns]).T)

    def grouped(self, groups: Array, count: int) -> Statistics:
        """Rows merged by group number."""
        merged = Statistics(self.columns, np.zeros((count, len(self.columns)), order="F"))
        for name in self.columns:
            if self[name].any():
                (np.maximum if KINDS[name] == "max" else np.add).at(
                    merged[name], groups, self[name]
                )
        return merged

    def replace_inputs(self, blocks: Array, old: Statistics, new: Statistics) -> None:
        """Take some inputs' old statistics out of their blocks and put their new ones in."""
        new = new.aligned(self.columns)
        for name in self.columns:
            if KINDS[name] == "max":
                np.maximum.at(self[name], blocks, new[name])
            else:
                np.add.at(self[name], blocks, new[name] - old[name])
