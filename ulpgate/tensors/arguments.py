"""An example's arguments and a program's outputs, as flat tensors with names."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, NamedTuple, Self

import torch
from torch.utils import _pytree as pytree

from ulpgate.approximations.errors import suggestion
from ulpgate.schema.errors import RequestError
from ulpgate.tensors.formats import Tensor

Values = dict[str, Any]  # tensors, and integers that may be sizes
_LEAST_SIZE = 4  # a smaller integer is more likely an axis or a flag


class _Slot(NamedTuple):
    name: str


@dataclass(frozen=True)
class Example:
    """A tensor that is passed twice has one name, and stays one tensor."""

    values: Values
    leaves: list[Any]
    structure: Any
    aliases: dict[str, list[str]]  # what `vary` and `ranges` may say, and the tensors that it means
    needs_grad: frozenset[str]

    @classmethod
    def of(
        cls, args: Any, keywords: Mapping[str, Any] | None, functions: Sequence[Callable[..., Any]]
    ) -> Self:
        args = (args,) if isinstance(args, torch.Tensor) else args
        if not isinstance(args, tuple | list):
            raise RequestError("args", f"expected a tuple of arguments, not {type(args).__name__}")
        known = [_parameter_names(function, len(args)) for function in functions]
        names = [next(filter(None, each), "") for each in zip(*known, strict=True)]
        names = [
            one if one and names.count(one) == 1 else f"args[{at}]" for at, one in enumerate(names)
        ]
        leaves, structure = pytree.tree_flatten_with_path((tuple(args), dict(keywords or {})))
        values: Values = {}
        slots: list[Any] = []
        aliases: dict[str, list[str]] = {}
        for (_, key, *path), leaf in leaves:
            at = getattr(key, "idx", None)
            spellings = (
                [key.key] if at is None else [names[at], str(at), *(one[at] for one in known)]
            )
            name = spellings[0] + pytree.keystr(tuple(path))
            if isinstance(leaf, torch.Tensor):
                name = next((other for other in values if values[other] is leaf), name)
                for alias in {name, *filter(None, spellings)}:
                    aliases.setdefault(alias, []).append(name)
            is_kept = isinstance(leaf, torch.Tensor) or (type(leaf) is int and leaf >= _LEAST_SIZE)
            values |= {name: leaf} if is_kept else {}
            slots.append(_Slot(name) if is_kept else leaf)
        tensors = {name: one for name, one in values.items() if isinstance(one, torch.Tensor)}
        needs_grad = frozenset(name for name, tensor in tensors.items() if tensor.requires_grad)
        values |= {name: _on_host(tensor) for name, tensor in tensors.items()}
        return cls(values, slots, structure, aliases, needs_grad)

    def arguments(self, values: Values) -> tuple[tuple[Any, ...], dict[str, Any]]:
        leaves = [values[leaf.name] if isinstance(leaf, _Slot) else leaf for leaf in self.leaves]
        args, keywords = pytree.tree_unflatten(leaves, self.structure)
        return args, keywords


def _on_host(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().resolve_conj().resolve_neg()
    return tensor if tensor.is_meta or tensor.is_cpu else tensor.cpu()


def _parameter_names(function: Callable[..., Any], count: int) -> list[str]:
    names = []
    with suppress(TypeError, ValueError):
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
        names = [one.name for one in parameters if one.kind <= one.POSITIONAL_OR_KEYWORD]
    return [*names, *[""] * count][:count]


def tensors_in(values: Values) -> dict[str, Tensor]:
    return {name: value for name, value in values.items() if isinstance(value, torch.Tensor)}


def elements_in(values: Values) -> int:
    return sum(tensor.numel() for tensor in tensors_in(values).values())


def named(field: str, given: str, aliases: Mapping[str, list[str]]) -> list[str]:
    """The tensors that an option means."""
    if given not in aliases:
        choices = [name for name in aliases if not name.isdigit()]
        hint = suggestion(given, choices) or f"; the tensors are {', '.join(sorted(choices)[:20])}"
        raise RequestError(field, f"no tensor argument is '{given[:100]}'{hint}")
    return aliases[given]


def outputs_of(returned: Any, name: str = "output") -> Iterator[tuple[str, Any]]:
    """A tuple, a list and a named tuple are alike. A number becomes a tensor."""
    if isinstance(returned, Mapping):
        for key, value in returned.items():
            yield from outputs_of(value, f"{name}[{key!r}]")
    elif isinstance(returned, tuple | list):
        for at, value in enumerate(returned):
            yield from outputs_of(value, f"{name}[{at}]")
    elif is_dataclass(returned) and not isinstance(returned, type):
        for field in fields(returned):
            yield from outputs_of(getattr(returned, field.name), f"{name}.{field.name}")
    elif isinstance(returned, bool | int | float):
        yield name, torch.tensor(returned, dtype=torch.float64 if type(returned) is float else None)
    elif isinstance(returned, torch.Tensor) and returned.layout != torch.strided:
        yield name, returned.to_dense()
    elif isinstance(returned, torch.Tensor):
        is_complex = returned.is_complex()
        yield name, torch.view_as_real(returned.resolve_conj()) if is_complex else returned
    elif isinstance(returned, str | torch.dtype):
        yield name, returned
    elif returned is not None:
        yield name, _Opaque(type(returned).__name__)


class _Opaque(NamedTuple):
    type: str


def unreadable(outputs: Mapping[str, Any]) -> str | None:
    """The first output that no comparison can look inside."""
    found = (f"{name} is a {one.type}" for name, one in outputs.items() if isinstance(one, _Opaque))
    return next(found, None)
