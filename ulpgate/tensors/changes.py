"""The ways in which a trial changes one tensor's values or strides."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import numpy as np
import torch

from ulpgate.approximations.numbers.formats import Array
from ulpgate.tensors.formats import Tensor, extremes, is_float, values_of

EVERYDAY = 14  # no trial makes a magnitude above 2**14, unless the example or a range has one
Place = Literal["all", "first", "last", "first half", "last half", "one", "some", "most"]
_MASK_FILL = -1e4  # this or less, beside zeros, is an additive mask
_SIGNS = {1: "", -1: "-"}


class Change(NamedTuple):
    name: str  # of a tensor
    kind: str
    level: int = 0  # an exponent of two, for the kinds that have a size
    sign: int = 1
    axis: int = -1
    place: Place = "all"

    @property
    def size(self) -> float:
        return self.sign * 2.0**self.level

    def words(self, are_several: bool) -> str:
        """What follows the names of its tensors."""
        power = f"{2**self.level:,}" if 0 <= self.level <= 10 else f"2^{self.level}"
        slices = {
            "all": "", "one": " in one element", "some": " in half of the elements",
            "most": " in most elements", "first": " in the first slice of axis {}",
            "last": " in the last slice of axis {}", "first half": " in the first half of axis {}",
            "last half": " in the last half of axis {}",
        }  # fmt: skip
        text = KINDS[self.kind].words.format(size=_SIGNS[self.sign] + power, axis=self.axis)
        verb, _, rest = text.partition(" ")
        verb = {"is": "are", "has": "have"}[verb] if are_several else verb
        return f"{verb} {rest}{slices[self.place].format(self.axis)}"


@dataclass(frozen=True)
class Profile:
    """What a tensor of the example is like."""

    rms: float = 1.0
    largest: float = 1.0
    signs: frozenset[int] = frozenset({1, -1})  # those that it has; both, if it has none
    is_constant: bool = False
    mask: tuple[float, float] | None = None  # the two values of a mask: dropped and kept
    limits: tuple[float, float] | None = None  # its range

    @classmethod
    def of(cls, tensor: Tensor, ends: tuple[float | None, float | None] | None) -> Self:
        values = values_of(tensor).ravel()
        finite = values[np.isfinite(values)] if is_float(tensor.dtype) else values.astype(float)
        low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
        mask = (0.0, 1.0) if tensor.dtype == torch.bool else None
        pair = float(np.fmin.reduce(values, initial=high)), high
        is_mask = pair in ((0, 1), (-1, 1)) or (pair[0] <= _MASK_FILL and not high)
        if is_float(tensor.dtype) and is_mask and values.size > 4 and np.isin(values, pair).all():
            mask = pair
        largest = max(-low, high)
        rms = largest * math.sqrt(np.mean(np.square(finite / largest))) if largest else 1.0
        limits = ends and (
            -math.inf if ends[0] is None else ends[0],
            math.inf if ends[1] is None else ends[1],
        )
        signs = signs_in(np.array([low, high, *(limits or ())])) or frozenset({1, -1})
        return cls(rms, largest or 1.0, signs, low == high, mask, limits)

    @property
    def level(self) -> int:
        return round(math.log2(self.rms))

    @property
    def headroom(self) -> int:
        """The largest level that it may be scaled by."""
        return max(0, min(EVERYDAY - math.ceil(math.log2(self.largest)), 2 * EVERYDAY))


def signs_in(values: Array) -> frozenset[int]:
    return frozenset(sign for sign in (1, -1) if (sign * values > 0).any())


Random = np.random.Generator
_Rule = Callable[[Array, Change, Profile, Random], Array | float]


class Kind(NamedTuple):
    words: str
    rule: _Rule | None = None  # the new values, where the change applies; nothing for strides
    mildest: Callable[[Profile], int] | None = None  # the level at which it changes next to nothing


def _ramp(values: Array, change: Change) -> Array:
    size, shape = values.shape[change.axis], [1] * values.ndim
    shape[change.axis] = size
    return np.linspace(0, 1, size).reshape(shape)


def _constant_rows(values: Array, change: Change, profile: Profile, random: Random) -> Array:
    """With few significant bits, since a sum of equal terms otherwise errs always the same way."""
    fractions, exponents = np.frexp(np.take(values, [0], change.axis))
    return np.asarray(np.ldexp(np.round(fractions * 32) / 32, exponents))


def _redrawn(values: Array, change: Change, profile: Profile, random: Random) -> Array:
    if profile.limits and math.isfinite(profile.limits[1] - profile.limits[0]):
        return random.uniform(*profile.limits, values.shape)
    if values.dtype.kind == "i":
        return random.permuted(values)
    if profile.is_constant and values.any():
        return values * random.uniform(0.5, 1.5, values.shape)
    noise = random.standard_normal(values.shape) * profile.rms
    return noise if len(profile.signs) == 2 else np.abs(noise) * next(iter(profile.signs))


def _mask(profile: Profile, kept: Array | bool) -> Array:
    assert profile.mask
    return np.where(kept, profile.mask[1], profile.mask[0])


def _own_level(profile: Profile) -> int:
    return profile.level - 1


KINDS = {
    "scale": Kind("is scaled by {size}", lambda v, c, p, r: v * c.size, lambda p: 0),
    "offset": Kind("is shifted by {size}", lambda v, c, p, r: v + c.size, _own_level),
    "ramp": Kind(
        "has a ramp to {size} along axis {axis}",
        lambda v, c, p, r: v + c.size * _ramp(v, c),
        _own_level,
    ),
    "growth": Kind(
        "has a scale that goes to {size} along axis {axis}",
        lambda v, c, p, r: v * c.size ** _ramp(v, c),
        lambda p: 0,
    ),
    "constant": Kind("is {size} throughout", lambda v, c, p, r: c.size, _own_level),
    "constant rows": Kind("is constant along axis {axis}", _constant_rows),
    "zeros": Kind("is zero", lambda v, c, p, r: 0.0),
    "positive": Kind("is made positive", lambda v, c, p, r: np.abs(v)),
    "negative": Kind("is made negative", lambda v, c, p, r: -np.abs(v)),
    "both signs": Kind("has random signs", lambda v, c, p, r: v * r.choice([-1, 1], v.shape)),
    "redrawn": Kind("has new random values", _redrawn),
    "range's end": Kind(
        "is at an end of its range", lambda v, c, p, r: r.choice(p.limits or (), v.shape)
    ),
    "nan": Kind("is NaN", lambda v, c, p, r: math.nan),
    "-inf": Kind("is -inf", lambda v, c, p, r: -math.inf),
    "flipped": Kind("is flipped along axis {axis}", lambda v, c, p, r: np.flip(v, c.axis)),
    "inverted": Kind("is inverted", lambda v, c, p, r: _mask(p, v != _mask(p, True))),
    "random mask": Kind("is a random mask", lambda v, c, p, r: _mask(p, r.random(v.shape) < 0.5)),
    "kept": Kind("is set", lambda v, c, p, r: _mask(p, True)),
    "dropped": Kind("is cleared", lambda v, c, p, r: _mask(p, False)),
    "transposed": Kind("has transposed strides"),
    "padded": Kind("is a slice of longer rows"),
    "stepped": Kind("has a stride of 2"),
}


def _chosen(shape: tuple[int, ...], change: Change, random: Random) -> Array:
    if change.place in ("some", "most") or not shape:
        return random.random(shape) < {"some": 0.5, "most": 0.9}.get(change.place, 1)
    chosen, size = np.zeros(shape, bool), shape[change.axis]
    if change.place == "one":
        chosen.flat[random.integers(chosen.size)] = True
        return chosen
    places = {
        "first": slice(1), "last": slice(-1, None), "first half": slice(-(-size // 2)),
        "last half": slice(size // 2, None),
    }  # fmt: skip
    np.moveaxis(chosen, change.axis, 0)[places[change.place]] = True
    return chosen


def changed(tensor: Tensor, changes: list[Change], profile: Profile, seed: list[int]) -> Tensor:
    """Values keep the tensor's dtype and order in memory, and stay inside its range."""
    rules = [(change, rule) for change in changes if (rule := KINDS[change.kind].rule)]
    if rules and tensor.numel():
        values = values_of(tensor)
        for change, rule in rules:
            # A change draws the same numbers at any level, and whatever goes with it.
            random = np.random.default_rng([*seed, list(KINDS).index(change.kind)])
            new = rule(values, change, profile, random)
            is_whole = change.place == "all"
            values = np.where(is_whole or _chosen(values.shape, change, random), new, values)
        tensor = torch.empty_like(tensor).copy_(_bounded(values, tensor.dtype, profile))
    for change in changes:
        tensor = tensor if KINDS[change.kind].rule else _restrided(tensor, change.kind)
    return tensor


def _bounded(values: Array, dtype: torch.dtype, profile: Profile) -> Tensor:
    low, high = profile.limits or (-math.inf, math.inf)
    if profile.mask or not is_float(dtype):
        return torch.from_numpy(np.asarray(np.round(values).clip(low, high)))
    ends = [abs(end) for end in (low, high) if math.isfinite(end)]
    most = min(max(2.0**EVERYDAY, profile.largest, *ends), extremes(dtype)[1])
    inside = np.where(np.isfinite(values), values.clip(max(low, -most), min(high, most)), values)
    rounded = torch.from_numpy(inside).to(dtype)
    if not profile.limits:
        return rounded
    # Rounding may step over an end that the format does not hold.
    wide, step = rounded.double(), torch.finfo(dtype).eps
    inward = wide.abs() * step * 0.75 + extremes(dtype)[0]
    return wide + inward * (wide < low) - inward * (wide > high)


def _restrided(tensor: Tensor, kind: str) -> Tensor:
    """The gaps hold ordinary numbers, as a neighbour's memory would."""
    if kind == "transposed":
        return tensor.mT.contiguous().mT if tensor.ndim > 1 else tensor  # outputs differ in rank
    length = tensor.shape[-1]
    room = (2 * length if kind == "stepped" else length + 16,)
    memory = torch.ones(tensor.shape[:-1] + room).to(tensor.dtype)
    return (memory[..., ::2] if kind == "stepped" else memory[..., :length]).copy_(tensor)
