"""What a comparison needs to know of PyTorch's dtypes."""

from functools import cache
from typing import Any

import numpy as np
import torch

from ulpgate.approximations.numbers.formats import FP32, Array, find_format
from ulpgate.schema.tolerance import Tolerance, major_tolerance

Tensor = Any
LEAST_ROUNDOFF = 2.0**-20  # below it, the order of an fp32 sum would matter


@cache
def is_float(dtype: Any) -> bool:
    """One whose values we know. Packed fp4 and scales of 8 exponent bits are only codes."""
    return bool(dtype == torch.float64 or (dtype.is_floating_point and find_format(str(dtype))))


@cache
def format_name(dtype: Any) -> str:
    found = find_format(str(dtype))
    return found.name if found else str(dtype).removeprefix("torch.")


@cache
def unit_roundoff(dtype: Any, precision: int | None = None) -> float:
    """`precision` is a number of significant bits that is accepted on purpose."""
    own = find_format(str(dtype)) if is_float(dtype) else None
    bits = [one for one in (own and own.precision, precision) if one]
    return max([LEAST_ROUNDOFF, *(2.0**-one for one in bits)])


@cache
def extremes(dtype: Any) -> tuple[float, float]:
    """The least positive value and the largest."""
    own = find_format(str(dtype)) if dtype != torch.float64 else None
    if own:
        return float(own.least_positive), float(own.largest)
    return 5e-324, torch.finfo(torch.float64).max


@cache
def major_limit(dtype: Any) -> Tolerance:
    return major_tolerance(FP32 if dtype == torch.float64 else find_format(str(dtype)) or FP32)


def codes(tensor: Tensor) -> Tensor:
    """Its bits, as integers."""
    if not tensor.is_floating_point():
        return tensor
    return tensor.view(getattr(torch, f"int{8 * tensor.element_size()}"))


def values_of(tensor: Tensor) -> Array:
    """A new array: of fp64 for floats, and else of int64."""
    if is_float(tensor.dtype):
        return np.asarray(tensor.to("cpu", torch.float64, copy=True).numpy())
    return np.asarray(codes(tensor).to("cpu", torch.int64, copy=True).numpy())


def are_identical(first: Any, second: Any) -> bool:
    """Bit for bit, if they are tensors."""
    if not isinstance(first, torch.Tensor) or not isinstance(second, torch.Tensor):
        return type(first) is type(second) and repr(first) == repr(second)
    return first.dtype == second.dtype and bool(torch.equal(codes(first), codes(second)))


def copy_of(tensor: Tensor, dtype: Any = None, device: Any = None) -> Tensor:
    """With the same strides, in a storage no longer than they need."""
    dtype, device = dtype or tensor.dtype, device or tensor.device
    if tensor.layout != torch.strided or tensor.is_contiguous():
        return tensor.to(device, dtype, copy=True)
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    memory = tensor.as_strided([1 + sum((size - 1) * stride for size, stride in steps)], [1])
    return memory.to(device, dtype, copy=True).as_strided(tensor.shape, tensor.stride())
