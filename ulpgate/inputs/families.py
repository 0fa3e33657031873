"""Families of rows: the shapes of data on which reductions fail."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ulpgate.approximations.numbers.formats import Array, Format

Parameter = Literal["magnitude", "ratio of mean to spread", "share masked"]


@dataclass(frozen=True)
class Draw:
    """What a family needs to draw rows for one variable."""

    random: np.random.Generator
    shape: tuple[int, int]
    dtype: Format
    low: float
    high: float
    turns: Array  # each row's number among those of its cell that pick the same variables
    seeds: Mapping[float, list[Array]]  # hard values by level, in groups that share a row
    normals: Array  # far more than a row's worth

    def normal(self) -> Array:
        """Stretches of values drawn once, since drawing takes longer than judging does."""
        windows = sliding_window_view(self.normals, self.shape[1])
        return np.asarray(windows[self.random.integers(len(windows), size=self.shape[0])])

    def centres(self, size: float) -> Array:
        """One value per row: the size itself, then others a little under it, of either sign."""
        factors = self.random.uniform(0.7, 1, (self.shape[0], 1)) * self.random.choice(
            [1, -1], (self.shape[0], 1)
        )
        factors[0] = 1
        return np.broadcast_to(factors * size, self.shape)

    def outliers(self, size: float, count: int) -> Array:
        rows = self.normal() * min(1, size / 8)
        places = self.random.integers(self.shape[1], size=(self.shape[0], count))
        np.put_along_axis(
            rows,
            places,
            self.centres(size)[:, :1] * self.random.uniform(0.9, 1, places.shape),
            axis=1,
        )
        return rows

    def offset(self, ratio: float) -> Array:
        reach = max(abs(self.low), abs(self.high))
        spread = min(1, reach / (ratio + 4))
        nearest = min(abs(self.low), abs(self.high)) if self.low * self.high > 0 else 0
        spread = max(spread, min(nearest * 1.5, (nearest + reach) / 2) / ratio)
        return np.sign(self.centres(1)) * (ratio + self.normal()) * spread

    def nearly_constant(self, size: float) -> Array:
        centres = self.centres(size)
        return np.asarray(
            centres + self.dtype.ulp(centres[:, :1]) * self.random.integers(-2, 3, self.shape)
        )

    def alternating(self, size: float) -> Array:
        signs = 1 - np.arange(self.shape[1]) % 2 * 2
        return np.asarray(self.centres(size) * signs * (1 - np.abs(self.normal()) / 64))

    def masked(self, share: float, value: float) -> Array:
        hidden = self.random.random(self.shape) < share
        hidden[:, -1] |= self.shape[1] > 1
        at_the_end = self.turns % 3 != 1  # as a causal or padding mask lies
        hidden[at_the_end] = np.sort(hidden[at_the_end])
        hidden[:, 0] &= share == 1
        at_the_start = self.turns % 3 == 2  # as left padding lies
        hidden[at_the_start] = hidden[at_the_start, ::-1]
        return np.where(hidden, value, self.placed(self.normal()))

    def mostly_zeros(self, size: float) -> Array:
        """One value, at the end, at the start or anywhere; or an eighth of the row."""
        length, turns = self.shape[1], self.turns[:, None] % 4
        place = np.choose(turns, [length - 1, 0, self.random.integers(length), -1])
        kept = (np.arange(length) == place) | (
            (place < 0) & (self.random.random(self.shape) < 1 / 8)
        )
        return np.where(kept & (length > 1), self.centres(size) * (1 + self.normal() / 64), 0)

    def seeded(self, level: float) -> Array:
        rows, groups = self.placed(self.normal()), self.seeds.get(level, [])
        for row, turn in zip(rows, self.turns, strict=True):
            if groups:
                seeds = groups[turn % len(groups)][: len(row)]
                # The same places in every variable, so that the values also meet.
                row[np.random.default_rng(turn).permutation(len(row))[: len(seeds)]] = seeds
        return rows

    def placed(self, rows: Array) -> Array:
        """Mirrors what falls outside the range, or moves it inside if the range is off zero."""
        if rows.min() >= self.low and rows.max() <= self.high:
            return rows
        rows = np.where((rows < self.low) | (rows > self.high), -rows, rows)
        if self.low > 0 or self.high < 0:
            edge = self.low if self.low > 0 else self.high
            moved = edge + np.sign(edge) * (np.abs(rows) % max(self.high - self.low, 1e-300))
            rows = np.where((rows < self.low) | (rows > self.high), moved, rows)
        return rows.clip(self.low, self.high)


@dataclass(frozen=True)
class RowFamily:
    name: str
    rows: str  # its name in a sentence
    draw: Callable[[Draw, float], Array]
    parameter: Parameter = "magnitude"

    def levels(self, dtype: Format, reach: float, length: int) -> list[float]:
        """`reach` is the greatest magnitude that the ranges allow."""
        if self.parameter == "share masked":
            return [0.1, 0.5, 0.9, 0.999, 1.0]
        if self.parameter == "ratio of mean to spread":
            ratios = (digit * 10.0**power for power in range(8) for digit in (1, 3))
            return [ratio for ratio in ratios if ratio <= 2.0 ** (dtype.precision or dtype.bits)]
        if self.name == "tiny":
            top = (
                max(dtype.least_normal * length, dtype.least_positive * 4)
                if not dtype.is_integer
                else 4
            )
            sizes = 2.0 ** np.linspace(math.log2(dtype.least_positive), math.log2(top), 8).round()
        else:
            root = math.sqrt(dtype.largest)
            sizes = np.array(
                [1e-30, 1e-20, 1e-10, 1e-4, 1e-2, 0.1, 1, 3, 10, 30, 100, 1e3, 1e4, 1e6, 1e12]
            )
            sizes = np.append(
                sizes[sizes >= dtype.least_normal], [float(f"{root * 2:.1g}"), reach / 16, reach]
            )
        return sorted(
            {min(float(size), reach) for size in sizes if size >= dtype.least_positive}
        ) or [reach]

    def rows_beyond(self, least: float) -> str:
        """Its name in a sentence, where the range has no magnitude below `least`."""
        is_moved = least and self in (ZEROS, MOSTLY_ZEROS, TINY)
        return f"{self.rows} moved into the range" if is_moved else self.rows

    def at(self, *levels: float) -> str:
        """A level, or the two ends of some, to follow "once" or "where"."""
        if self.parameter == "share masked":
            shares = " to ".join(f"{level:.1%}".replace(".0%", "%") for level in levels)
            return f"{shares} of the row is masked"
        number = " to ".join(f"{x:,.0f}" if 100 <= x < 1e7 else f"{x:.3g}" for x in levels)
        return (
            f"the magnitude is {number}"
            if self.parameter == "magnitude"
            else f"the mean is {number} times the spread"
        )


@dataclass(frozen=True)
class Cell:
    family: RowFamily
    level: float

    @property
    def extremity(self) -> float:
        """How far from everyday data. A mask holds the range's lowest value, so it is far."""
        if self.family.parameter == "share masked":
            return math.inf
        return abs(math.log(self.level or 1))


# fmt: off
TINY = RowFamily("tiny", "rows of tiny values",
                 lambda draw, size: draw.random.uniform(0.5, 1, draw.shape) * size)
FAMILIES = (
    RowFamily("normal", "normally distributed rows", lambda draw, size: draw.normal() * size),
    RowFamily("uniform", "uniform rows", lambda draw, size: draw.random.uniform(
        -size * (np.arange(draw.shape[0])[:, None] % 2), size, draw.shape)),
    RowFamily("offset", "rows with an offset", Draw.offset, "ratio of mean to spread"),
    RowFamily("constant", "constant rows", Draw.centres),
    RowFamily("nearly constant", "nearly constant rows", Draw.nearly_constant),
    RowFamily("one outlier", "rows with one outlier", lambda draw, size: draw.outliers(size, 1)),
    RowFamily("few outliers", "rows with a few outliers",
              lambda draw, size: draw.outliers(size, 4)),
    RowFamily("alternating", "rows of alternating signs", Draw.alternating),
    RowFamily("sorted", "sorted rows",
              lambda draw, size: np.sort(draw.normal()) * draw.centres(size)),
    TINY,
    RowFamily("heavy tails", "heavy-tailed rows",
              lambda draw, size: draw.random.standard_cauchy(draw.shape) * size),
    RowFamily("masked", "masked rows",
              lambda draw, share: draw.masked(share, draw.low), "share masked"),
)
# Rows that data holds all the time, and that no distribution draws. Each is tried for every
# variable alone and for all together, before any of the above.
ZEROS = RowFamily("zeros", "rows of zeros", lambda draw, _: np.zeros(draw.shape))
MOSTLY_ZEROS = RowFamily("mostly zeros", "rows of mostly zeros", Draw.mostly_zeros)
SEEDED = RowFamily("hard cases", "typical rows with a hard case", Draw.seeded)
MINUS_INFINITY = RowFamily("masked with -inf", "rows masked with -inf",
                           lambda draw, share: draw.masked(share, -np.inf), "share masked")
# fmt: on
