"""Where each tensor would be on a real machine.

A storage is marked with the place that it would have on a real machine, so that `.cuda()` copies
exactly when it would there. One that was made out of sight, as before entering,
has no mark, and passes for the device's.
"""

from collections.abc import Iterator
from contextlib import suppress
from contextvars import ContextVar
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

_on_device: WeakSet[Any] = WeakSet()
# It lasts for one stay on the device, since a module that is judged in a later one has moved there.
on_host: ContextVar[WeakSet[Any]] = ContextVar("storages on the host")


def storage_of(tensor: Any) -> Any:
    with torch._C.DisableTorchFunction(), suppress(RuntimeError):  # a sparse one has none
        return tensor.untyped_storage()


def place_of(tensor: Any) -> str | None:
    storage = storage_of(tensor)
    return "cpu" if is_on_host(storage) else "cuda" if storage in _on_device else None


def mark(given: Any, place: str = "cuda") -> None:
    for tensor in tensors_in([given]):
        if (storage := storage_of(tensor)) is not None:
            hosts = on_host.get(WeakSet())
            (hosts if place == "cpu" else _on_device).add(storage)
            (_on_device if place == "cpu" else hosts).discard(storage)


def tensors_in(values: Any) -> Iterator[Any]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple) and value and isinstance(value[0], Tensor):
            yield from tensors_in(value)


def place_among(values: Any) -> str | None:
    """Of the result of an operator that is given these, and no device."""
    places = set(map(place_of, tensors_in(values)))
    return "cuda" if "cuda" in places else None if None in places else "cpu"


def mark_new(given: Any, place: str | None) -> None:
    for tensor in tensors_in([given]):
        if place and not place_of(tensor):
            mark(tensor, place)


def is_on_host(storage: Any) -> bool:
    return storage in on_host.get(())
