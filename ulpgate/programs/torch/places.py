"""Where each tensor would be on a real machine.

A storage is marked with the place that it would have on a real machine, so that `.cuda()` copies
exactly when it would there. One that was made out of sight, as before entering,
has no mark, and passes for the device's.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

_places: WeakKeyDictionary[Any, str] = WeakKeyDictionary()


def storage_of(tensor: Any) -> Any:
    with torch._C.DisableTorchFunction(), suppress(RuntimeError):  # a sparse one has none
        return tensor.untyped_storage()


def place_of(tensor: Any) -> str | None:
    return None if (storage := storage_of(tensor)) is None else _places.get(storage)


def mark(given: Any, place: str = "cuda") -> None:
    for tensor in tensors_in([given]):
        if (storage := storage_of(tensor)) is not None:
            _places[storage] = place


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
        if place and (storage := storage_of(tensor)) is not None:
            _places.setdefault(storage, place)


def is_on_host(storage: Any) -> bool:
    return _places.get(storage) == "cpu"
