"""Given points and rows as blocks. They are read a chunk at a time, and may exceed memory."""

import threading
from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from ulpgate.approximations.numbers.formats import Array, Format
from ulpgate.inputs.points import rounded_stretch, stretch_of
from ulpgate.inputs.source import InputSource
from ulpgate.sweep.blocks import BLOCK_INPUTS, Columns, Listed, cell_numbers, joint_cells
from ulpgate.sweep.refinement import Budget, sweep_batch
from ulpgate.sweep.runner import CaseRunner, Sweep

_CHUNK_VALUES = 1 << 20


class GivenInputs(InputSource):
    is_exhaustive = True

    def __init__(self, runner: CaseRunner) -> None:
        super().__init__(runner)
        self._points = self.case.points or {}
        name, values = next(iter(self._points.items()))
        self._total = values.size // self.case.lengths.get(name, 1)
        self._longest = max(self.case.lengths.values(), default=1)
        self._step = max(1, _CHUNK_VALUES // self._longest)
        self._reading, self._cached = threading.Lock(), lru_cache(3)(self._in_order)

    def sweeps(self) -> Iterator[Sweep]:
        """Each chunk is sorted by cell, and cut into blocks where the cell changes."""
        case, parts = self.case, []
        longest = max(1, min(BLOCK_INPUTS // self._longest, self._total // 256))
        for chunk in range(-(-self._total // self._step)):
            ordinals = self._ordinals(self._fetch(chunk))
            if not len(cells := self._cells(ordinals)):
                continue
            changes = np.flatnonzero(np.diff(cells)) + 1
            starts = np.union1d(changes, np.arange(0, len(cells), longest))
            ends = (
                np.stack([end.reduceat(column, starts) for column in ordinals], axis=1)
                for end in (np.minimum, np.maximum)
            )
            sizes = np.diff(starts, append=len(cells))
            parts.append((cells[starts], *ends, np.full(len(starts), chunk), starts, sizes))
        self.unrepresentable = self._total - sum(int(part[-1].sum()) for part in parts)
        if parts:
            cells, lows, highs, *stretches = map(np.concatenate, zip(*parts, strict=True))
            blocks = Listed(case.variables, case.dtype, cells, lows, highs, self._fetch, *stretches)
            yield sweep_batch(self.runner, blocks, Budget.for_inputs(case.work))

    def _fetch(self, chunk: int) -> Columns:
        with self._reading:
            return self._cached(chunk)

    def _in_order(self, chunk: int) -> Columns:
        """A chunk's inputs that the format can hold, sorted by cell."""
        case, columns, fits = self.case, {}, []
        for name, values in self._points.items():
            place = chunk * self._step, (chunk + 1) * self._step, case.lengths.get(name, 0)
            columns[name] = rounded_stretch(values, *place, case.dtype)
            held = _is_held(stretch_of(values, *place), columns[name], case.dtype)
            fits.append(held.reshape(len(held), -1).all(axis=1))
        if not (kept := np.logical_and.reduce(fits)).all():
            columns = {name: values[kept] for name, values in columns.items()}
        if len(columns) == 1 and not case.lengths:
            return {name: _sorted(values, case.dtype) for name, values in columns.items()}
        order = np.argsort(self._cells(self._ordinals(columns)), kind="stable")
        return {name: values[order] for name, values in columns.items()}

    def _ordinals(self, columns: Columns) -> list[Array]:
        """With rows, each variable's largest magnitude stands for it, masked elements aside."""
        values = list(columns.values())
        if self.case.lengths:
            rows = (part if part.ndim > 1 else part[:, None] for part in values)
            values = [np.abs(row).max(axis=1, where=row != -np.inf, initial=0) for row in rows]
        return list(map(self.case.dtype.ordinals, values))

    def _cells(self, ordinals: list[Array]) -> Array:
        alone = len(ordinals) == 1 and not self.case.lengths
        return joint_cells([cell_numbers(column, self.case.dtype, alone) for column in ordinals])


@np.errstate(all="ignore")
def _is_held(given: Array, rounded: Array, dtype: Format) -> Array:
    """Rounding and truncating are what `points` promises. Overflowing and wrapping are not."""
    if not dtype.is_integer:
        is_finite = np.isfinite(rounded)
        return is_finite if is_finite.all() else is_finite | _is_same_special(given, rounded)
    if given.dtype.kind in "iu":
        return np.asarray(given.astype(np.int64) == rounded)
    return np.asarray(np.trunc(given.astype(np.float64)) == rounded)


def _is_same_special(given: Array, rounded: Array) -> Array:
    wide = given.astype(np.float64)
    return np.asarray((wide == rounded) | np.isnan(wide))


def _sorted(values: Array, dtype: Format) -> Array:
    if dtype.is_integer:
        return np.sort(values)

    def flipped(bits: Array) -> Array:
        """Between float32's bit patterns and integers that rise with its values, either way."""
        return np.asarray(bits ^ ((bits >> 31) & 0x7FFFFFFF))

    return flipped(np.sort(flipped(values.view(np.int32)))).view(np.float32)
