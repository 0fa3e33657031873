"""Host tensors that pass for a CUDA device's."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch._ops import OpOverload, OpOverloadPacket
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils import _device
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from ulpgate.programs.device import current_device
from ulpgate.programs.patches import Patches, instead
from ulpgate.programs.torch.cuda_queries import (
    ANSWERING,
    DEVICE,
    is_pretending,
    is_told_of_a_device,
)
from ulpgate.programs.torch.native_calls import NATIVE_DERIVATIVES, call_native, native_operators
from ulpgate.programs.torch.places import mark as mark
from ulpgate.programs.torch.places import (
    mark_new,
    on_host,
    place_among,
    place_of,
    storage_of,
    tensors_in,
)

Tensor = torch.Tensor
_RESIZING = {Tensor.resize_, Tensor.resize_as_}
_UNINITIALIZED = _RESIZING | {
    getattr(owner, name)
    for name in (
        "empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided",
    )
    for owner in (torch, Tensor, torch.ops.aten)
    if hasattr(owner, name)
}  # fmt: skip
_LAYER_NORMS = {torch.layer_norm, torch.nn.functional.layer_norm}
_MOVES = {Tensor.cuda: "cuda", Tensor.cpu: "cpu"}
_KERNELS_FOR_CUDA = ("CUDA", "CompositeExplicitAutograd")


def _place_named(given: Any) -> str | None:
    if isinstance(given, Tensor):
        return place_of(given) or "cuda"
    if type(given) is int:
        return "cuda"
    name = str(given).partition(":")[0] if isinstance(given, str | torch.device) else None
    return name if name in ("cpu", "cuda") else None


class _HostTensors(TorchFunctionMode):  # type: ignore[misc]
    """Keeps tensors on the host. Uninitialized ones are filled, so that it shows."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        if torch.compiler.is_compiling():
            return function(*args, **keywords)
        if function is torch.nn.functional.scaled_dot_product_attention:
            function = _attention
        written = storage_of(args[0]).nbytes() if function in _RESIZING else 0
        if not is_pretending.get():
            result = function(*args, **keywords)
        elif function in _MOVES or function is Tensor.to:
            return _moved(function, args, keywords)
        elif function in _LAYER_NORMS:
            return _placed(partial(_in_single_precision, function), args, keywords)
        else:
            result = _placed(function, args, keywords)
        if _allocates(function, args) and result.is_cpu and (storage := storage_of(result)):
            filler = current_device().filler
            ctypes.memset(storage.data_ptr() + written, filler, storage.nbytes() - written)
        return result


def _allocates(function: Any, args: Any) -> bool:
    """Memory that it does not initialize."""
    if function is Tensor.new:
        return all(isinstance(size, int | torch.Size) for size in args[1:])
    return function in _UNINITIALIZED or getattr(function, "overloadpacket", 0) in _UNINITIALIZED


def _attention(query: Any, key: Any, value: Any, *rest: Any, **options: Any) -> Any:
    """The CPU's fused one reads past the shorter of keys and values. It lacks CUDA's others."""
    if not key.is_nested and key.shape[-2:-1] != value.shape[-2:-1]:
        raise RuntimeError("attention needs as many keys as values")
    is_barred = is_pretending.get() and not torch.backends.cuda.math_sdp_enabled()
    with sdpa_kernel(SDPBackend.MATH) if is_barred else nullcontext():
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, *rest, **options)


def _in_single_precision(function: Any, *args: Any, **keywords: Any) -> Any:
    """The CPU's kernel sums a weight's gradient in 16 bits, and CUDA's in 32."""
    first, *weights = tensors_in((*args, *keywords.values()))
    is_narrow = first.element_size() == 2 and all(one.dtype == first.dtype for one in weights)
    if not (is_narrow and torch.is_grad_enabled() and any(one.requires_grad for one in weights)):
        return function(*args, **keywords)
    args, keywords = tree_map_only(Tensor, Tensor.float, (args, keywords))
    return function(*args, **keywords).to(first.dtype)


def _moved(function: Any, args: Any, keywords: dict[str, Any]) -> Any:
    tensor, *rest = args
    named = keywords.get("device", next(iter(rest), None))
    if not (place := _MOVES.get(function) or _place_named(named)):
        return _placed(function, args, keywords)
    if function in _MOVES:
        moved = tensor.to(memory_format=keywords.get("memory_format", torch.preserve_format))
    elif "device" in keywords:
        moved = tensor.to(*rest, **keywords | {"device": "cpu"})
    else:
        moved = tensor.to(named if isinstance(named, Tensor) else "cpu", *rest[1:], **keywords)
    if storage_of(moved) is storage_of(tensor) and place_of(tensor) != place:
        moved = moved.clone()
    mark(moved, place)
    return moved


def _placed(function: Any, args: Any, keywords: dict[str, Any]) -> Any:
    """Calls it on the host, and marks where its results would be."""
    if function is torch.device or getattr(function, "__name__", "") == "_parse_to":
        return function(*args, **keywords)
    named = keywords.get("device")
    if named is None and _device.CURRENT_DEVICE and function in _device._device_constructors():
        named = _device.CURRENT_DEVICE
    if place := _place_named(named):
        keywords = keywords | {"device": "cpu"}
    elif named is None:
        place = place_among((*args, *keywords.values()))
    if keywords.get("pin_memory"):
        keywords = keywords | {"pin_memory": False}
    is_operator = isinstance(function, OpOverload | OpOverloadPacket)
    if is_operator and not str(function).startswith(("aten.", "prims.", "profiler.")):
        result = _custom_operator(function, args, keywords)
    else:
        result = function(*args, **keywords)
    mark_new(result, place)
    return result


def _has_kernel(operator: OpOverload, *keys: str) -> bool:
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key) for key in keys)


def _custom_operator(function: Any, args: Any, keywords: dict[str, Any]) -> Any:
    """PyTorch would call its kernel for the CPU, and with no function mode in force."""
    operator = function if isinstance(function, OpOverload) else getattr(function, "default", None)
    is_composite = operator and _has_kernel(operator, "CompositeImplicitAutograd")
    if operator and is_composite and not _has_kernel(operator, "CUDA"):
        return _on_cuda(operator, args, keywords)
    with _CudaKernels():
        return function(*args, **keywords)


class _CudaKernels(TorchDispatchMode):  # type: ignore[misc]
    """It acts below autograd, so an operator keeps the derivative that is registered for it."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or else PyTorch imports its compiler, which takes seconds

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), keywords: Any = None
    ) -> Any:
        if operator.namespace in ("aten", "prims") or not _has_kernel(operator, *_KERNELS_FOR_CUDA):
            return operator(*args, **keywords or {})
        return _on_cuda(operator, args, keywords or {})


def _on_cuda(operator: OpOverload, args: Any, keywords: dict[str, Any]) -> Any:
    run = partial(operator.redispatch, DispatchKeySet(DispatchKey.CUDA))
    if operator.name() in native_operators:
        return call_native(run, *args, **keywords)
    with torch._C._EnableTorchFunction(), _HostTensors():
        return run(*args, **keywords)


def _passes_for_device(tensor: Any) -> bool:
    is_told = is_told_of_a_device(sys._getframe(2))
    return is_told and tensor.is_cpu and place_of(tensor) != "cpu"


def _query(name: str, answer: Any) -> tuple[Any, str, Any]:
    truth = getattr(Tensor, name)
    ask = truth if callable(truth) else truth.__get__

    def query(tensor: Any) -> Any:
        if _passes_for_device(tensor):
            return answer
        with torch._C.DisableTorchFunction() if type(tensor) is Tensor else ExitStack():
            return ask(tensor)

    return Tensor, name, query if callable(truth) else property(query)


def _backward(original: Any, *args: Any, **keywords: Any) -> Any:
    with _HostTensors():  # `backward` is itself a function that leaves the mode
        if NATIVE_DERIVATIVES in native_operators:
            return call_native(original, *args, **keywords)
        return original(*args, **keywords)


def _autocast(
    original: Any, self: Any, device_type: str, dtype: Any = None, *args: Any, **keywords: Any
) -> None:
    if device_type == "cuda":
        device_type, dtype = "cpu", dtype or torch.get_autocast_dtype("cuda")
    original(self, device_type, dtype, *args, **keywords)


def _restored(original: Any, storage: Any, location: str) -> Any:
    """For `torch.load`."""
    return original(storage, "cpu" if location.startswith("cuda") else location)


class _Generators(type):
    def __call__(cls, device: Any = "cpu") -> Any:
        return torch._C.Generator("cpu" if is_pretending.get() else device)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, torch._C.Generator)


DEVICE_QUERIES = Patches(
    *ANSWERING,
    _query("is_cuda", True),
    _query("is_cpu", False),
    _query("device", DEVICE),
    _query("get_device", 0),
    instead(
        Tensor, "pin_memory", lambda original, tensor, device=None: tensor.clone(), is_pretending
    ),
    instead(Tensor, "record_stream", lambda original, tensor, stream: None, is_pretending),
    instead(torch.autograd, "_engine_run_backward", _backward, is_pretending),
    instead(torch.autocast, "__init__", _autocast, is_pretending),
    instead(torch.serialization, "default_restore_location", _restored, is_pretending),
    (torch, "Generator", _Generators("Generator", (), {})),
)


@contextmanager
def host_tensors(pass_for_device: bool) -> Iterator[None]:
    token, marks = is_pretending.set(pass_for_device), on_host.set(object())
    # A second mode would take the first's move to the host for the user's own.
    is_nested = any(isinstance(mode, _HostTensors) for mode in _get_current_function_mode_stack())
    try:
        with nullcontext() if is_nested else _HostTensors():
            yield
    finally:
        is_pretending.reset(token)
        on_host.reset(marks)
