"""Judges one output of one trial by what rounding, and the baseline, would explain."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from ulpgate.approximations.numbers.formats import Array
from ulpgate.gpu.ptx.kernel import Location
from ulpgate.schema.comparison import Accuracy, ErrorMap, TensorCause
from ulpgate.schema.report import Severity
from ulpgate.tensors.formats import Tensor, extremes, major_limit, unit_roundoff, values_of
from ulpgate.tensors.reference import selection_of

ELEMENT_LIMIT = 32  # yardsticks
NOT_FINITE = ("overflow", "domain", "leaked_nan", "lost_infinity")  # of infinite errors
_FEW_ELEMENTS, _SHORT_ROW = 64, 8
_DISTINCT_FOR_BIAS = 1000
_MAP_TILES = 32, 64
_FP64_NOISE = 2.0**-40  # relative, after a few operations


class Fault(NamedTuple):
    """A `KernelError` without its traceback, which would keep a trial's tensors alive."""

    title: str
    cause: str
    location: Location | None
    source: str


class Regression(NamedTuple):
    cause: TensorCause
    severity: Severity
    output: str = ""
    place: tuple[int, ...] = ()  # an index into that output
    values: tuple[float | None, ...] = (None, None, None)  # the candidate's, the baseline's and r
    detail: str = ""  # a clause, for a fault or a wrong shape
    fault: Fault | None = None


class Judgement(NamedTuple):
    """On one output. `nearness` is 1 at the tightest of its limits."""

    regressions: list[Regression]
    is_judged: bool = True
    error: float = 0.0  # in RMS, as the yardstick is
    yardstick: float = 0.0
    nearness: float = 0.0
    ratios: Array | None = None  # each element's error over its yardstick


@dataclass(frozen=True)
class Results:
    """One output of a trial. `moved` is r again for each draw of inputs that moved by rounding."""

    name: str
    candidate: Tensor
    baseline: Tensor
    exact: Tensor
    moved: Sequence[Tensor]
    doubt: float = 0.0  # an error that r itself may have
    reruns: Sequence[Tensor] = ()  # the baseline's errors with other luck; the largest counts

    def regression(self, cause: TensorCause, severity: Severity, flat: Any) -> Regression:
        index = tuple(map(int, np.unravel_index(int(flat), self.baseline.shape)))
        sides = (self.candidate, self.baseline, self.exact)
        values = tuple(float(values_of(side[index])) for side in sides)
        return Regression(cause, severity, self.name, index, values)


def _rows(tensor: Tensor) -> Array:
    return values_of(tensor).reshape(-1, tensor.shape[-1] if tensor.ndim else 1)


def _row_squares(values: Array) -> Array:
    return np.asarray(np.einsum("ij,ij->i", values, values))


@np.errstate(all="ignore")
def judge_floats(
    results: Results, roundoff: float, needs_nan: Array | None = None, is_kept: bool = False
) -> Judgement:
    """`needs_nan` is given on a trial with NaN, and says where r depends on that input."""
    least, largest = extremes(results.baseline.dtype)
    exact, error, explained = (
        _rows(results.exact),
        _rows(results.candidate),
        _rows(results.baseline),
    )
    found = []
    if needs_nan is not None:
        is_lost = np.isnan(exact) & np.isnan(explained) & ~np.isnan(error)
        lost = np.flatnonzero(is_lost & needs_nan.reshape(exact.shape))
        found += [results.regression("lost_nan", "edge", at) for at in lost[:1]]
    error -= exact
    explained -= exact
    for other in map(_rows, results.reruns):
        np.copyto(explained, other, where=np.isfinite(other) & (np.abs(other) > np.abs(explained)))
    moves = _root_mean_square([_rows(moved) - exact for moved in results.moved])
    fits = np.abs(exact) / largest <= 1 + _FP64_NOISE
    is_judged = np.isfinite(explained) & np.isfinite(moves) & fits
    if not (count := int(is_judged.sum())):
        return Judgement(found, is_judged=needs_nan is not None and bool(np.isnan(exact).any()))
    if count < is_judged.size:
        for values in (exact, error, explained, moves):
            values[~is_judged] = 0
    counts = np.maximum(is_judged.sum(axis=1), 1)
    rounding = np.abs(exact) * (roundoff / 2) + least / 2
    squares = np.stack([_row_squares(one) for one in (explained, moves, rounding)])
    whole = max(math.sqrt(squares.sum(axis=1).max() / count), least, results.doubt)
    rows = np.maximum(np.sqrt(squares.max(axis=0) / counts), whole / 4)
    each = np.maximum(np.maximum(np.abs(explained, out=explained), moves), rounding, out=rounding)
    np.maximum(each, np.maximum(rows, whole)[:, None], out=each)
    is_held = moves <= largest * _FP64_NOISE
    del explained, moves
    if not (is_finite := np.isfinite(error)).all():
        # Next to the format's limit, a rounding may go either way, unless a clamp holds r there.
        share = max(1 / 8, 4 * (roundoff - unit_roundoff(results.baseline.dtype)))
        may_overflow = largest - np.abs(exact) <= np.minimum(4 * each, largest * share)
        wrong = np.flatnonzero(~is_finite & is_judged & (is_held | ~may_overflow))
        is_nan = len(wrong) and np.isnan(error.flat[wrong[0]])
        cause: TensorCause = "domain" if is_nan else "overflow"
        cause = "leaked_nan" if is_nan and needs_nan is not None else cause
        found += [results.regression(cause, "critical", at) for at in wrong[:1]]
        error[~is_finite] = 0
    error_squares = _row_squares(error)
    rms = math.sqrt(error_squares.sum() / count)
    of_whole = rms / whole / (8 if count < _FEW_ELEMENTS else 4)
    of_rows = np.sqrt(error_squares / counts) / rows / np.where(counts < _SHORT_ROW, 32, 8)
    ratios = np.divide(np.abs(error, out=error), each, out=each)
    nearness = max(of_whole, float(of_rows.max()), float(ratios.max()) / ELEMENT_LIMIT)
    if nearness > 1:
        is_over = (ratios > ELEMENT_LIMIT) | (
            (ratios > 4) & ((of_rows[:, None] > 1) | (of_whole > 1))
        )
        is_over.flat[ratios.argmax()] = True
        sizes = np.abs(exact) + np.sqrt(_row_squares(exact) / counts)[:, None]
        found.append(_graded(results, np.where(is_over, error, 0), sizes))
    if is_kept:
        ratios[~is_finite] = np.inf
    return Judgement(found, True, rms, whole, nearness, ratios if is_kept else None)


def _root_mean_square(draws: list[Array]) -> Array:
    if len(draws) == 1:
        return np.abs(draws[0], out=draws[0])
    return np.asarray(np.sqrt(sum(np.square(draw, out=draw) for draw in draws) / len(draws)))


def _graded(results: Results, errors: Array, sizes: Array) -> Regression:
    if (gross := errors / (0.001 + 0.1 * sizes)).max() > 1:
        return results.regression("wrong_value", "critical", gross.argmax())
    limit, dtype = major_limit(results.baseline.dtype), results.baseline.dtype
    allowed = limit.atol + (limit.rtol + 2 * limit.ulp * unit_roundoff(dtype)) * sizes
    major = np.nan_to_num(errors / allowed)
    return results.regression("rounding", "major" if major.max() > 1 else "minor", major.argmax())


def judge_integers(results: Results, precision: int | None) -> Judgement:
    """`moved` is of inputs that moved by the limit of an element, or else empty."""
    given, exact = values_of(results.candidate), values_of(results.exact)
    is_wrong = (given != exact) & (given != values_of(results.baseline))
    excused = _selects_alike(results, given, exact, precision) if is_wrong.any() else None
    if excused is None and results.moved:
        draws = np.stack([exact, *map(values_of, results.moved)])
        excused = (draws.min(axis=0) <= given) & (given <= draws.max(axis=0))
    if not (is_wrong := is_wrong if excused is None else is_wrong & ~excused).any():
        return Judgement([])
    sizes = np.abs(exact) + np.sqrt(
        np.mean(np.square(np.atleast_1d(exact), dtype=float), -1, keepdims=True)
    )
    gross = np.where(is_wrong, np.abs(given - exact.astype(float)) / (0.001 + 0.1 * sizes), 0)
    is_gross = gross.max() > 1 or selection_of(results.exact)
    return Judgement(
        [results.regression("integer", "critical" if is_gross else "major", gross.argmax())]
    )


@np.errstate(all="ignore")
def _selects_alike(
    results: Results, given: Array, exact: Array, precision: int | None
) -> Array | None:
    """Where an index selects a value that is within an element's limit of the right one."""
    if not (selection := selection_of(results.exact)) or not selection.values.ndim:
        return None
    values, dim = values_of(selection.values), selection.dim % selection.values.ndim
    shape = (*values.shape[:dim], -1, *values.shape[dim + 1 :])
    if given.size % (values.size // values.shape[dim]):
        return None
    indices = given.reshape(shape).clip(0, values.shape[dim] - 1)
    chosen, right = (
        np.take_along_axis(values, one, dim) for one in (indices, exact.reshape(shape))
    )
    sizes = np.where(np.isfinite(values), values, 0)
    sizes = np.maximum(np.abs(right), np.sqrt(np.mean(np.square(sizes), dim, keepdims=True)))
    rounding = sizes * unit_roundoff(selection.dtype, precision) + extremes(selection.dtype)[0]
    limit = ELEMENT_LIMIT / 2 * rounding
    draws = [one.values for one in map(selection_of, results.moved) if one]
    if draws:
        moves = _root_mean_square([values_of(draw) - values for draw in draws])
        limit = np.fmax(limit, np.take_along_axis(moves, exact.reshape(shape), dim))
    is_alike = (chosen == right) | (np.isfinite(right) & (np.abs(chosen - right) <= limit))
    if selection.are_distinct:
        is_alike &= (np.diff(np.sort(indices, dim), axis=dim) != 0).all(dim, keepdims=True)
    return np.asarray(is_alike & (indices == given.reshape(shape))).reshape(given.shape)


@np.errstate(all="ignore")
def accuracy(given: Tensor, exact: Tensor) -> Accuracy:
    """Over the elements where r is finite and fits the format."""
    values, wanted = values_of(given).ravel().astype(float), values_of(exact).ravel().astype(float)
    fits = np.abs(wanted) <= (extremes(given.dtype)[1] if given.is_floating_point() else np.inf)
    wanted = wanted[fits]
    errors = np.nan_to_num(values[fits] - wanted, nan=np.inf, posinf=np.inf, neginf=-np.inf)
    noise, signal = float(errors @ errors), float(wanted @ wanted)
    return Accuracy(
        rms_error=math.sqrt(noise / max(errors.size, 1)),
        max_error=float(np.abs(errors).max(initial=0)),
        bias=math.inf if noise == math.inf else abs(float(errors @ wanted)) / (signal or math.inf),
        sqnr_db=float(10 * np.log10(np.float64(signal) / noise)) if noise else math.inf,
    )


@np.errstate(all="ignore")
def judge_bias(results: Results, limit: float) -> list[Regression]:
    """Beyond the baseline's, and beyond what errors of random sign would add up to."""
    exact, error, other = _rows(results.exact), _rows(results.candidate), _rows(results.baseline)
    is_finite = np.isfinite(exact) & np.isfinite(error) & np.isfinite(other)
    if len(np.unique(exact[is_finite][: 1 << 16])) < _DISTINCT_FOR_BIAS:
        return []
    for values in (error, other):
        values -= exact
        values *= exact
        values[~is_finite] = 0
    signal = np.square(exact[is_finite]).sum()
    spreads = [error.std() * math.sqrt(error.size)]
    # One rounded factor, such as a norm, moves a whole row or column the same way.
    spreads += [sums.std() * math.sqrt(sums.size) for sums in (error.sum(0), error.sum(1))]
    if abs(error.sum()) <= abs(other.sum()) + max(limit * signal, 4 * max(spreads)):
        return []
    return [results.regression("bias", "minor", (error * np.sign(error.sum())).argmax())]


def error_map(ratios: Array) -> ErrorMap:
    tiles = ratios
    for axis, most in enumerate(_MAP_TILES):
        size = ratios.shape[axis]
        starts = np.arange(min(size, most)) * size // min(size, most)
        tiles = np.maximum.reduceat(tiles, starts, axis)
    rounded = [[float(f"{ratio:.3g}") for ratio in row] for row in tiles]
    return ErrorMap(rows=ratios.shape[0], columns=ratios.shape[1], ratios=rounded)


def has_other_form(name: str, given: Any, wanted: Any) -> Regression | None:
    """A wrong shape or format, or no tensor at all."""
    if not isinstance(wanted, torch.Tensor):
        detail = "" if repr(given) == repr(wanted) else f"is {given!r:.40}, and not {wanted!r:.40}"
    elif not isinstance(given, torch.Tensor):
        detail = "is missing"
    elif given.shape != wanted.shape:
        detail = f"has the shape {list(given.shape)}, and not {list(wanted.shape)}"
    else:
        detail = "" if given.dtype == wanted.dtype else f"is {given.dtype}, and not {wanted.dtype}"
    return Regression("shape", "critical", name, detail=f"`{name}` {detail}") if detail else None
