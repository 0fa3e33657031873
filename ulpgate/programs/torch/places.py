"""Where each tensor would be on a real machine.

A storage is marked with the place that it would have on a real machine, so that `.cuda()` copies
exactly when it would there. One that was made out of sight, as before entering,
has no mark, and passes for the device's.
"""

from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

# The host's mark lasts one stay on the device: a module judged in a later one has moved there.
on_host: ContextVar[object] = ContextVar("the host's mark", default="outside")


def storage_of(tensor: Any) -> Any:
    with torch._C.DisableTorchFunction():
        try:
            return tensor.untyped_storage()
        except RuntimeError:  # a sparse one has none
            return None


def _place(storage: Any) -> str | None:
    found = getattr(storage, "_ulpgate_place", None)
    return "cuda" if found == "cuda" else "cpu" if found is on_host.get() else None


def place_of(tensor: Any) -> str | None:
    return _place(storage_of(tensor))


def mark(given: Any, place: str = "cuda", overwrites: bool = True) -> None:
    for tensor in tensors_in([given]):
        if (storage := storage_of(tensor)) is not None and (overwrites or not _place(storage)):
            storage._ulpgate_place = on_host.get() if place == "cpu" else place


def tensors_in(values: Any) -> Iterator[Any]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple) and value and isinstance(value[0], Tensor):
            yield from tensors_in(value)


def place_among(values: Any) -> str | None:
    """Of the result of an operator that is given these, and no device."""
    found: str | None = "cpu"
    for place in map(place_of, tensors_in(values)):
        if place == "cuda":
            return place
        found = place and found
    return found


def mark_new(given: Any, place: str | None) -> None:
    if place:
        mark(given, place, overwrites=False)


def is_on_host(storage: Any) -> bool:
    return _place(storage) == "cpu"
