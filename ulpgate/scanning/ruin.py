"""Rows and columns that are ruined, however little they weigh in a tensor's norm."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ulpgate.approximations.numbers.formats import Array
from ulpgate.render.document import code
from ulpgate.scanning.sessions import OnnxValue

# Sound public models have slices that are off by 0.04 in fp16, and by 0.3 in bf16.
RUINED_ERROR = {"fp16": 0.25, "bf16": 0.5}
_LEAST_WRONG = 0.1  # a relative error
_LOST_VARIATION = 0.8  # the error's standard deviation, over that of the values
_LEAST_VARIATION = {"fp16": 0.01, "bf16": 0.03}  # relative; well above the format's rounding
# Dead units and a softmax's tail lie below this, times the largest value if that is under 1.
_NEGLIGIBLE = 2.0**-14
_FP16_FAINT = 2.0**-21  # below this, fp16's own rounding is 6% or more
_SHORTEST_LINE = 8  # along an axis other than the last


@dataclass(frozen=True)
class Ruin:
    """`count` of `total` like slices are ruined. The worst is at `index`, such as `[3, :]`."""

    index: str
    error: float  # of that slice, in the 2-norm
    count: int
    total: int

    def __str__(self) -> str:
        said = f"{code(self.index)} is ruined: it is off by {self.error:.2g}"
        return f"{said}, the worst of {self.count:,} in {self.total:,}" if self.count > 1 else said


def find_ruin(got: OnnxValue, wanted: OnnxValue, dtype: str) -> Ruin | None:
    """A slice is ruined if its error in the 2-norm is past `RUINED_ERROR`, or if it is past 0.1
    and as large as the slice's variation, or if that variation is gone, as from scores that all
    become 0.5.

    Changes of shape, and values that are not finite, are left to the tensor's norm.
    """
    if not isinstance(wanted, np.ndarray) or wanted.dtype.kind in "OU" or got.shape != wanted.shape:
        return None
    with np.errstate(all="ignore"):
        errors = np.subtract(got, wanted, dtype=np.float32, casting="unsafe")
        is_float, wanted = wanted.dtype.kind not in "iub", wanted.astype(np.float32, copy=False)
    if not (is_finite := np.isfinite(errors)).all():
        wanted, errors = np.where(is_finite, wanted, 0), np.where(is_finite, errors, 0)
    limit, sizes = RUINED_ERROR[dtype], np.abs(wanted)
    unit = min(1.0, float(sizes.max(initial=0)))
    floor = max(_NEGLIGIBLE * unit, _FP16_FAINT if dtype == "fp16" else 0)
    is_live = sizes > floor
    is_wrong = np.abs(errors) > np.where(is_live, _LEAST_WRONG * sizes, _LEAST_WRONG * limit * unit)
    is_off = is_live & (np.abs(errors) > _LEAST_VARIATION[dtype] * sizes)
    if not ((is_wrong.any() or is_off.any()) and is_live.any()):
        return None
    # Integers flip at a near tie, so one of them alone shows nothing.
    typical = np.quantile(sizes[is_live], 0.75) if is_float else np.inf
    is_glaring = np.abs(errors) > limit * np.maximum(sizes, typical)
    is_live, found = is_live | is_wrong, []
    for axes in _slicings(wanted.shape):
        wrong = is_wrong.sum(axes, np.int32, keepdims=True)
        # Rounding alone swamps a few values near zero, in some slice of a large tensor. So few
        # count only if they are most of their slice, and one is off beside a typical value too.
        is_clear = are_many = wrong >= 3 + np.log10(wrong.size)
        if is_glaring.any():
            are_most = 2 * wrong > is_live.sum(axes, np.int32, keepdims=True)
            is_clear = are_many | (are_most & is_glaring.any(axes, keepdims=True))
        length = wanted.size // wrong.size
        are_off = 2 * is_off.sum(axes, np.int32, keepdims=True) > max(length, 2 * _SHORTEST_LINE)
        if not (is_clear.any() or are_off.any()):
            continue
        (error, noise), (size, variation) = _moments(errors, axes), _moments(wanted, axes)
        ratios = error / np.maximum(size, floor)
        is_flat = are_many & (ratios > _LEAST_WRONG) & (noise > _LOST_VARIATION * variation)
        if are_off.any():
            is_flat |= (
                are_off
                & (variation > _LEAST_VARIATION[dtype] * size)
                & (_moments(wanted + errors, axes)[1] < (1 - _LOST_VARIATION) * variation)
            )
        is_ruined = is_clear & (ratios > limit) | is_flat
        if count := int(np.count_nonzero(is_ruined)):
            at = np.unravel_index(np.where(is_ruined, ratios, -1).argmax(), ratios.shape)
            index = ", ".join(":" if k in axes else str(place) for k, place in enumerate(at))
            found.append(Ruin(f"[{index}]", float(ratios[at]), count, ratios.size))
    return max(found, key=lambda ruin: ruin.error, default=None)


def _slicings(shape: tuple[int, ...]) -> Iterable[tuple[int, ...]]:
    """The axes that a slice runs along: one, as a row or a column does, or all but one."""
    axes = [k for k, extent in enumerate(shape) if extent > 1]
    planes = [tuple(other for other in axes if other != k) for k in axes]
    lines = [(k,) for k in axes if shape[k] >= _SHORTEST_LINE or k == axes[-1]]
    return dict.fromkeys(planes + lines)


def _moments(values: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
    """Each slice's root mean square and standard deviation."""
    mean = values.mean(axes, np.float64, keepdims=True)
    square = np.square(values, dtype=np.float64).mean(axes, keepdims=True)
    return np.sqrt(square), np.sqrt(np.maximum(square - mean * mean, 0))
