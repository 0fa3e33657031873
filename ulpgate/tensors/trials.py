"""Trials as seeded recipes, and the choice of them."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain, permutations, zip_longest
from typing import Literal

import numpy as np

from ulpgate.gpu.ptx.simulator import Outcome
from ulpgate.programs.device import FILLERS
from ulpgate.tensors.arguments import Values, elements_in
from ulpgate.tensors.changes import EVERYDAY, KINDS, Change, Profile
from ulpgate.tensors.sizes import Group, Sizes, elements_at, halved, smallest

COTANGENT = "the cotangent"
Changes = tuple[Change, ...]
_LONG, _OUTLIER = 520, 9  # a size past usual tiles; the level of a massive activation
_TILE, _ALIGNMENTS = 256, (8, 32, 16, 64)  # elements
_MOST_APART = 3  # parameters that get trials of their own
_COMBINED_SHARE = 0.1


@dataclass(frozen=True)
class Recipe:
    changes: Changes = ()
    sizes: Sizes = ()
    seed: int = 0
    outcome: Outcome = field(default_factory=Outcome)
    # The example as trials use it; as given, where that is larger; or one that `sizes` makes.
    source: Literal["base", "own"] | int = "base"
    filler: int = FILLERS[0]  # each byte of the candidate's uninitialized memory

    @property
    def is_example(self) -> bool:
        """In any size."""
        return not self.changes and not self.outcome.subject and self.filler == FILLERS[0]

    def words(self, with_sizes: bool = True) -> str:
        alike: dict[Change, list[str]] = {}
        for change in self.changes:
            alike.setdefault(change._replace(name=""), []).append(change.name)
        parts = [f"{_listed(names)} {one.words(len(names) > 1)}" for one, names in alike.items()]
        by_size: dict[int, list[str]] = {}
        for (name, axis), size in self.sizes if with_sizes else ():
            by_size.setdefault(size, []).append(f"`{name}.shape[{axis}]`")
        parts += [f"{axes[0]} is {size:,}" for size, axes in by_size.items()]
        if self.outcome.subject == "autotuning":
            parts.append(f"`autotune` picks configs[{self.outcome.choice}]")
        elif self.outcome.subject:
            parts.append(f"{self.outcome.topic} has another outcome")
        if self.filler != FILLERS[0]:
            parts.append(f"uninitialized bytes are 0x{self.filler:02X}")
        if isinstance(self.source, int):
            parts.insert(0, f"the example is `sizes({self.source})`")
        return " and ".join(parts) or "the example"


def _listed(names: list[str]) -> str:
    shown = [name if name == COTANGENT else f"`{name}`" for name in names]
    return ", ".join(shown) if len(shown) <= 4 else f"{shown[0]} and {len(shown) - 1} more"


def _of_mask(name: str, rank: int) -> list[Changes]:
    kinds = [
        Change(name, "inverted"),
        Change(name, "dropped", place="first half"),
        Change(name, "random mask"),
        Change(name, "flipped"),
        Change(name, "kept"),
        Change(name, "dropped", place="last half"),
        Change(name, "dropped", place="most"),
        Change(name, "dropped", axis=0, place="first"),
        Change(name, "dropped", place="first"),
        Change(name, "dropped", axis=max(-2, -rank), place="last"),
        Change(name, "flipped", axis=0),
        Change(name, "dropped"),
        Change(name, "transposed" if rank > 1 else "stepped"),
    ]
    return [(change,) if rank or change.kind in ("kept", "dropped") else () for change in kinds]


def _of_floats(name: str, profile: Profile, rank: int) -> list[Changes]:
    """The likeliest to show a fault first. Every tensor has the same list, with gaps."""
    top, own, rows = profile.headroom, profile.level, max(-2, -rank)
    near, middle, far = (min(own + step, EVERYDAY - 1) for step in (2, 7, 2 * EVERYDAY))
    beyond = min(math.ceil(math.log2(profile.largest)) + 2, EVERYDAY - 1)
    outlier, is_open = min(_OUTLIER, top), not profile.limits

    def one(kind: str, *args: int, when: object = True, **place: object) -> Changes:
        is_shaped = rank or not (place or "{axis}" in KINDS[kind].words or not KINDS[kind].rule)
        return (Change(name, kind, *args, **place),) if when and is_shaped else ()  # type: ignore[arg-type]

    def mask(place: str) -> Changes:
        return one("-inf", place=place, when=is_open or profile.limits[0] == -math.inf)  # type: ignore[index]

    return [
        one("redrawn", when=profile.is_constant or not is_open),
        one("scale", top, when=top),
        one("offset", far),
        one("offset", middle, -1),
        one("zeros"),
        one("offset", beyond, place="last"),
        one("scale", -10),
        one("nan", place="one", when=is_open),
        one("both signs" if len(profile.signs) == 1 else "positive"),
        one("scale", top // 2, when=top > 1),
        one("ramp", middle),
        mask("first half"),
        one("constant", EVERYDAY, -1),  # below the -1e4 that often stands in for -inf
        one("offset", middle),
        one("zeros", axis=0, place="first"),
        one("transposed" if rank > 1 else "stepped"),
        one("constant", own + 1),
        one("offset", near, -1),
        one("scale", outlier, place="first", when=outlier),
        one("range's end", when=not is_open and math.isfinite(sum(profile.limits or ()))),
        one("negative", when=profile.signs != {-1}),
        one("offset", far, -1),
        one("ramp", middle, axis=rows, when=rank > 1),
        one("offset", beyond, place="first"),
        one("scale", outlier, axis=rows, place="last", when=outlier and rank > 1),
        one("scale", max(-20, -22 - own)),
        one("constant rows"),
        one("zeros", place="most"),
        one("offset", near),
        one("scale", 3, when=top > 3),
        one("padded", when=rank > 1),
        one("nan", place="first", when=is_open),
        mask("last"),
        one("zeros", place="last"),
        one("ramp", middle, -1, axis=rows),
        one("scale", -5),
        one("growth", -12, axis=rows),
        one("scale", top, place="one", when=top),
        one("zeros", axis=rows, place="first half"),
        one("constant", far),
        one("nan", axis=0, place="last", when=is_open),
        mask("some"),
        one("zeros", axis=0, place="last"),
        one("scale", 3 * top // 4, when=top > 4),
        one("offset", beyond, -1, axis=0, place="last"),
        one("growth", outlier, when=outlier),
        one("stepped", when=rank > 1),
        one("redrawn", when=not profile.is_constant and is_open),
    ]


@dataclass(frozen=True)
class Planner:
    values: Values  # the arguments, at the size of value trials
    ranks: Mapping[str, int]  # of each tensor that may change
    profiles: Mapping[str, Profile]
    parameters: list[str]
    integers: list[str]
    groups: list[Group]
    room: int  # for the elements of a long trial
    seed: int

    @property
    def floats(self) -> list[str]:
        others = (COTANGENT, *self.integers)
        return [name for name in self.ranks if name not in others and not self.profiles[name].mask]

    def _own(self, name: str) -> list[Changes]:
        if name in self.integers:
            return [(Change(name, "redrawn"),)] * 4
        if self.profiles[name].mask:
            return _of_mask(name, self.ranks[name])
        return _of_floats(name, self.profiles[name], self.ranks[name])

    def _together(self, names: list[str]) -> list[Changes]:
        """Not NaN and masks, which would leave nothing to judge."""
        lists = (sum(each, ()) for each in zip(*map(self._own, names), strict=True))
        return [() if one and one[0].kind in ("nan", "-inf") else one for one in lists]

    def of_all(self, kind: str, level: int, sign: int = 1) -> Changes:
        """`level` is above each tensor's own size."""
        if kind == "scale":
            return tuple(
                Change(one, kind, min(level, self.profiles[one].headroom)) for one in self.floats
            )
        levels = {
            name: min(self.profiles[name].level + level, EVERYDAY - 1) for name in self.floats
        }
        return tuple(Change(name, kind, level, sign) for name, level in levels.items())

    def value_changes(self) -> Iterator[Changes]:
        """Each tensor's first, then each one's second, and so on."""
        floats, grouped = self.floats, self.parameters if len(self.parameters) > _MOST_APART else []
        lists = [self._own(name) for name in self.ranks if name not in grouped]
        lists += [self._together([name for name in grouped if name in floats])] if grouped else []
        if len(floats) > 1:
            # Two operands of opposite signs make every product, and so every score, negative.
            opposed = [
                (first, second._replace(sign=-1))
                for level in (3, 6)
                for first, second in permutations(self.of_all("offset", level)[:3], 2)
            ]
            ladder = [self.of_all("scale", level) for level in (7, 4, 9, 2, 5)]
            lists += [self._together(floats), [*chain(*zip_longest(opposed, ladder, fillvalue=()))]]
        return filter(None, chain(*zip_longest(*lists, fillvalue=())))

    def lengthened(self, group: Group, size: int, stretch: int = 1) -> Sizes:
        """Ragged unless `size` is a multiple of the group's own. Other axes shrink to make room."""
        others = [one for one in smallest(self.groups) if {*one.axes}.isdisjoint(group.axes)]
        room = max(stretch * self.room, 2 * elements_in(self.values))
        while size > group.size + 1:
            sizes = halved(self.values, others, room, 16, group.at(size))
            if elements_at(self.values, sizes) <= room:
                return sizes
            size = size // 2 | size % 2
        return ()

    def size_recipes(self) -> Iterator[Recipe]:
        atoms = smallest(self.groups)
        ragged = sum((group.at(_ragged(group.size + 4)) for group in atoms), ())
        firsts = [group.at(_ragged(group.size + 4)) for group in self.groups]
        ones = [group.at(1) for group in self.groups if group.size > 1]
        longs = [self.lengthened(one, _ragged(max(4 * one.size, _LONG))) for one in self.groups]
        shorts = [group.at(_ragged(group.size // 2 - 2)) for group in self.groups if group.size > 7]
        # Fast paths are taken only by whole tiles, or by small ones with a larger left ragged.
        wide = [group for group in self.groups if not group.is_batch]
        tiled = [self.lengthened(one, _whole_tiles(one.size)) for one in wide]
        aligned = [
            self.lengthened(one, step * max(one.size // step + 1 | 1, 3))
            for step in _ALIGNMENTS
            for one in wide
            if one in atoms
        ]
        for sizes in filter(None, [ragged, *firsts, *ones, *longs, *tiled]):
            yield Recipe(sizes=sizes)
        # A kernel's padding shows once real values lie all on one side of it.
        for changes in (
            self.of_all("offset", 3, -1),
            self.of_all("offset", 3),
            self.of_all("scale", 6),
        ):
            yield Recipe(changes, ragged)
        # A count of tiles that is rounded up wrongly loses only a tail of one.
        past = [self.lengthened(one, _whole_tiles(one.size) + 1) for one in wide if one in atoms]
        yield from (Recipe(sizes=sizes) for sizes in filter(None, (*shorts, *past)))
        # A count that is off by one shows most here, and a variance of one value does not exist.
        yield from (Recipe(sizes=group.at(3)) for group in atoms if group.size > 3)
        yield from (Recipe(sizes=sizes) for sizes in aligned if sizes)

    def recipes(self, count: int) -> list[Recipe]:
        by_size = list(self.size_recipes()) if self.groups else []
        by_value = [Recipe(changes) for changes in self.value_changes()]
        turns = zip_longest(by_value[::2], by_value[1::2], by_size)
        planned = list(filter(None, chain(*turns)))[: math.ceil(count * (1 - _COMBINED_SHARE))]
        planned += self._combined(count - len(planned), [one.sizes for one in by_size[:1]])
        return [replace(recipe, seed=self.seed + at) for at, recipe in enumerate(planned, 1)]

    def _combined(self, count: int, sizes: list[Sizes]) -> Iterator[Recipe]:
        """Several changes at once, none of which would make the trial a mere edge."""
        random, plain = np.random.default_rng(self.seed), []
        for name in self.ranks:
            kinds = (one[0] for one in self._own(name) if one and KINDS[one[0].kind].rule)
            plain.append(
                [
                    one
                    for one in kinds
                    if one.kind not in ("nan", "-inf", "zeros") or one.place == "most"
                ]
            )
        for _ in range(count if any(plain) else 0):
            chosen = [plain[at] for at in random.integers(len(plain), size=random.integers(2, 4))]
            changes = tuple(own[random.integers(len(own))] for own in chosen if own)
            yield Recipe(changes, sizes[0] if sizes and random.random() < 0.3 else ())

    def pushed(self, recipe: Recipe) -> Iterator[Recipe]:
        """Further the same way."""
        for step in (1, 3):
            changes = tuple(self._further(change, step) for change in recipe.changes)
            if changes != recipe.changes:
                yield replace(recipe, changes=changes)
        if not any(KINDS[change.kind].mildest for change in recipe.changes):
            for extra in (self.of_all("offset", 4), self.of_all("scale", 3)):
                yield replace(recipe, changes=recipe.changes + extra)

    def _further(self, change: Change, step: int) -> Change:
        if not KINDS[change.kind].mildest:
            return change
        if change.kind in ("scale", "growth"):
            level = change.level + (step if change.level > 0 else -step)
            return change._replace(level=min(level, self.profiles[change.name].headroom))
        return change._replace(level=min(change.level + step, EVERYDAY - 1))


def _whole_tiles(size: int) -> int:
    return max(2 << size.bit_length(), _TILE)


def _ragged(size: int) -> int:
    """Odd, and for a size past a tile no multiple of 3 either."""
    return (size | 1) + (2 if size > 8 and not (size | 1) % 3 else 0)
