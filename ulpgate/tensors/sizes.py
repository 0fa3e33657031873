"""Which axes of an example change together, and the example at other sizes."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import combinations, islice
from typing import NamedTuple

import numpy as np
import torch

from ulpgate.tensors.arguments import Values
from ulpgate.tensors.formats import Tensor, codes, is_float

Axis = tuple[str, int]  # a tensor's name and axis; an integer argument is its own axis 0
Sizes = tuple[tuple[Axis, int], ...]
_MOST_SUBSETS, _MOST_PINNED = 128, 3
_FLOORS = (16, 32, 128)  # a kernel's window or tile may need an axis to be this long


class Group(NamedTuple):
    """Axes of one size."""

    axes: tuple[Axis, ...]
    size: int
    is_batch: bool = False  # it leads tensors of three axes or more, so two of it are enough

    def at(self, size: int) -> Sizes:
        return tuple((axis, size) for axis in self.axes)


def _shape(value: Tensor | int) -> tuple[int, ...]:
    return (value,) if isinstance(value, int) else tuple(value.shape)


def shapes_of(values: Values) -> dict[str, list[int]]:
    return {name: list(one.shape) for name, one in values.items() if not isinstance(one, int)}


def elements_at(values: Values, sizes: Sizes) -> int:
    new = dict(sizes)
    return sum(
        math.prod(new.get((name, axis), size) for axis, size in enumerate(shape))
        for name, shape in shapes_of(values).items()
    )


def _group(values: Values, axes: Collection[Axis]) -> Group:
    shapes = [(_shape(values[name]), axis) for name, axis in axes]
    is_batch = all(axis < min(len(shape) - 2, 1 + (len(shape) == 4)) for shape, axis in shapes)
    return Group(tuple(axes), shapes[0][0][shapes[0][1]], is_batch)


def equal_sizes(values: Values) -> list[Group]:
    """An axis of 1 may be meant to broadcast, so it counts only if every full tensor has it."""
    by_size: dict[int, list[Axis]] = {}
    for name, value in values.items():
        for axis, size in enumerate(_shape(value)):
            if size > 1 and (isinstance(value, int) or value.layout == torch.strided):
                by_size.setdefault(size, []).append((name, axis))
    shapes = shapes_of(values)
    rank = max(map(len, shapes.values()), default=0)
    full = [name for name, shape in shapes.items() if len(shape) == rank]
    ones = [
        [(name, axis) for name in full]
        for axis in range(rank)
        if all(shapes[name][axis] == 1 for name in full)
    ]
    groups = [axes for axes in by_size.values() if any(name in shapes for name, _ in axes)]
    return [_group(values, axes) for axes in groups + ones]


def free_groups(
    values: Values, is_accepted: Callable[[Sizes], bool], held: Collection[int]
) -> list[Group]:
    """Each group of equal sizes that may change, after the smallest such groups inside it.

    They are tried at a larger size, since 1 would be accepted as broadcasting. `held` are sizes
    that a module was built for: where the baseline takes another, only the candidate may know.
    """
    found = []
    for whole in equal_sizes(values):

        def takes(axes: Collection[Axis], size: int = whole.size) -> bool:
            others = (size + 1, 2 * size) if size > 1 else (3,)
            return any(is_accepted(tuple((axis, new) for axis in axes)) for new in others)

        is_free = takes(whole.axes)
        axes = [axis for axis in whole.axes if not isinstance(values[axis[0]], int)]
        if is_free and whole.size in held:
            continue
        # A baseline may ignore an integer that tells the candidate its size.
        may_part = whole.size > 1 and not (is_free and len(axes) < len(whole.axes))
        subsets = (one for count in range(1, len(axes) + 1) for one in combinations(axes, count))
        used: set[Axis] = set()
        for subset in islice(subsets, _MOST_SUBSETS if may_part else 0):
            if subset != whole.axes and used.isdisjoint(subset) and takes(subset):
                used.update(subset)
                found.append(_group(values, subset))
        found += [whole] if is_free else []
    return found


def smallest(groups: list[Group]) -> list[Group]:
    """Those that have no other inside them."""
    return [one for one in groups if not any({*other.axes} < {*one.axes} for other in groups)]


def halved(
    values: Values, groups: list[Group], elements: int, floor: int, fixed: Sizes = ()
) -> Sizes:
    """Halves one group after another, to reach a count of elements. An odd size stays odd."""
    sizes = {group: group.size for group in groups}

    def result() -> Sizes:
        return (*fixed, *(one for group in groups for one in group.at(sizes[group])))

    while elements_at(values, result()) > elements:
        free = [one for one in groups if sizes[one] // 2 >= (2 if one.is_batch else floor)]
        if not free:
            break
        group = max(free, key=lambda one: (one.is_batch, sizes[one]))
        sizes[group] = sizes[group] // 2 | sizes[group] % 2
    return tuple(
        (axis, size) for axis, size in result() if size != _shape(values[axis[0]])[axis[1]]
    )


def smaller_sizes(values: Values, elements: int, held: Collection[int]) -> Iterator[Sizes]:
    """Ways to bring a costly example down, the smallest first. Some groups may have to stay."""
    groups = [group for group in equal_sizes(values) if group.size > 1]
    ways: dict[Sizes, tuple[int, int]] = {}
    for count in range(min(len(groups), _MOST_PINNED) + 1):
        for pinned in combinations(groups, count):
            free = [group for group in groups if group not in pinned]
            is_risky = any(group.size in held and not group.is_batch for group in free)
            for floor in (2, *_FLOORS)[len(groups) < 4 :]:
                sizes = halved(values, free, elements, floor)
                excess = (elements_at(values, sizes) // elements).bit_length()
                ways.setdefault(sizes, (max(excess, 1) + 6 * is_risky, floor == 2))
    return iter(sorted(filter(None, ways), key=ways.__getitem__))


def resized(values: Values, sizes: Sizes, seed: int) -> Values:
    """What the example has stays in its place."""
    new, random = dict(sizes), np.random.default_rng(seed)
    return {
        name: new.get((name, 0), value)
        if isinstance(value, int)
        else _resized(value, name, new, random)
        for name, value in values.items()
    }


def _resized(
    tensor: Tensor, name: str, new: Mapping[Axis, int], random: np.random.Generator
) -> Tensor:
    """Masks and integers repeat. Other new elements are drawn from the old, with no period."""
    shape = tuple(new.get((name, axis), size) for axis, size in enumerate(tensor.shape))
    if shape == tensor.shape:
        return tensor
    common = tuple(slice(min(pair)) for pair in zip(shape, tensor.shape, strict=True))
    old = codes(tensor)[common]
    if old.shape == shape:
        grown = old
    elif is_float(tensor.dtype) and not tensor.float().isinf().any():
        grown = old.flatten()[torch.from_numpy(random.integers(old.numel(), size=shape))]
        grown[common] = old
    else:
        places = np.ix_(
            *(np.arange(size) % own for size, own in zip(shape, old.shape, strict=True))
        )
        grown = old[tuple(map(torch.from_numpy, places))]
    order = sorted(range(tensor.ndim), key=lambda axis: -tensor.stride(axis))
    order = sorted(order) if tensor.is_contiguous() else order
    return torch.empty_permuted(shape, order, dtype=grown.dtype).copy_(grown).view(tensor.dtype)
