"""Gives the sides of a comparison the same weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.nn.parameter import is_lazy

from ulpgate.gpu.ptx.kernel import KernelError
from ulpgate.programs.torch.operators import eager_mode
from ulpgate.programs.torch.weights import Borrowing, is_learned, modules_of, paired, weights_of
from ulpgate.tensors.arguments import Values
from ulpgate.tensors.formats import are_identical, is_float
from ulpgate.tensors.sides import RefusedError, Run, Side

Runner = Callable[..., Run]  # a side, on the example, with given weights
_LEAST_SIZE = 4


class Pairing(NamedTuple):
    sides: dict[str, Side]
    values: Values  # the baseline's parameters and buffers, by their names
    parameters: list[str]  # those that every side uses, which trials may change
    unpaired: list[str]  # the baseline's other parameters


def _own_modules(functions: list[Callable[..., Any]]) -> list[Any]:
    """Those that are known without a call."""
    return [module for function in functions for module in modules_of(function, lambda: None)]


def held_sizes(functions: list[Callable[..., Any]]) -> set[int]:
    """The integers that modules were built with, any of which may be a size."""

    def integers(value: Any) -> Iterator[int]:
        for item in value if isinstance(value, tuple | list) else [value]:
            yield from [item] if type(item) is int and item >= _LEAST_SIZE else []

    parts = [part for module in _own_modules(functions) for part in module.modules()]
    return {size for part in parts for value in vars(part).values() for size in integers(value)}


@contextmanager
def buffers_kept(functions: list[Callable[..., Any]]) -> Iterator[None]:
    """Until they are paired, modules run on the user's own buffers, and may update them."""
    buffers = (buffer for module in _own_modules(functions) for buffer in module.buffers())
    own = [(buffer, buffer.data) for buffer in buffers if not is_lazy(buffer)]
    try:
        for buffer, data in own:
            buffer.data = data.clone()
        yield
    finally:
        for buffer, data in own:
            buffer.data = data


def pair_weights(sides: dict[str, Side], taken: set[str], run: Runner) -> Pairing:
    """`taken` are the names of the arguments."""

    def weights(side: Side) -> dict[str, Any]:
        def example() -> None:
            with suppress(KernelError):
                run(side, {})

        found = weights_of(modules_of(side.program.function, example))
        return {f"self.{name}" if name in taken else name: one for name, one in found.items()}

    own = weights(sides["baseline"])
    values = {name: tensor.detach().cpu() for name, tensor in own.items()}
    every = [name for name, one in own.items() if is_learned(name, one)]
    parameters = [name for name in every if is_float(own[name].dtype)]
    ready = {
        "baseline": replace(sides["baseline"], weights={one: name for name, one in own.items()})
    }
    for role in (role for role in sides if role != "baseline"):
        theirs = weights(sides[role])
        pairs = _pairs(own, theirs)
        # A function may use the baseline's own tensors, as `lambda x: f(x, module.weight)` does.
        borrowing = {one: name for name, one in own.items() if name not in pairs}
        side = replace(
            sides[role], weights=borrowing | {theirs[pairs[name]]: name for name in pairs}
        )
        ready[role] = side
        parameters = [
            name for name in parameters if name in pairs or _uses(side, name, values, run)
        ]
    return Pairing(ready, values, parameters, [name for name in every if name not in parameters])


def _pairs(own: dict[str, Any], theirs: dict[str, Any]) -> dict[str, str]:
    """Order is no guide between modules that keep their weights in different forms."""
    pairs: dict[str, str] = {}
    for are_parameters in (True, False):
        first, second = (
            {
                name: one
                for name, one in side.items()
                if isinstance(one, torch.nn.Parameter) == are_parameters
            }
            for side in (own, theirs)
        )
        found = paired(first, second)
        is_whole = are_parameters and len(found) == min(len(first), len(second))
        pairs |= {
            name: other
            for name, other in found.items()
            if (is_whole or name.rpartition(".")[2] == other.rpartition(".")[2])
            and is_float(first[name].dtype) == is_float(second[other].dtype)
        }
    return pairs


def _uses(side: Side, name: str, values: Values, run: Runner) -> bool:
    """A kernel may take a weight and ignore it. Only its results show that C++ code took one."""
    moved = values[name] + torch.linspace(1, 2, values[name].numel()).view_as(values[name])
    borrowing = Borrowing({own: tensor for tensor, own in side.weights.items()})
    with suppress(KernelError, RefusedError):
        with eager_mode():
            before = run(side, values, mode=borrowing).outputs
        after = run(side, values | {name: moved}).outputs
        is_moved = not all(are_identical(before[output], after.get(output)) for output in before)
        return is_moved or name in borrowing.taken
    return False
