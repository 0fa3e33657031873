"""Watches an extension's C++ code use PyTorch, where no function mode can see it."""

import ctypes
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any
from weakref import WeakSet

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ulpgate.programs.device import current_device
from ulpgate.programs.torch.places import is_on_host, mark_new, place_among, storage_of, tensors_in

NATIVE_DERIVATIVES = "torch::autograd::Function"
# Those that extensions have registered, and the name above once one has a derivative in C++.
native_operators: set[str] = set()
# A kernel is given bare addresses, and these tell how far each may reach.
known_storages: WeakSet[Any] = WeakSet()


class _NativeCall(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.errors: list[BaseException] = []
        self.on_host: set[int] = set()  # the addresses of `TensorImpl`s
        # A device's allocator also keeps the memory of a temporary that a kernel still reads.
        self._held: set[Any] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or else PyTorch imports its compiler, which takes seconds

    def note(self, values: Any) -> None:
        for tensor in tensors_in(tree_leaves(values)):
            if (storage := storage_of(tensor)) is not None and storage.device.type == "cpu":
                known_storages.add(storage)
                self._held.add(storage)
                (self.on_host.add if is_on_host(storage) else self.on_host.discard)(tensor._cdata)

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), keywords: Any = None
    ) -> Any:
        """PyTorch's own code names the CPU for either place, so that marks nothing."""
        keywords = dict(keywords or {})
        with torch._C.DisableTorchFunction():
            place = None if (device := keywords.get("device")) else place_among(tree_leaves(args))
            if device and device.type == "cuda":
                place, keywords["device"] = "cuda", torch.device("cpu")
            if keywords.get("pin_memory"):
                keywords["pin_memory"] = False
            result = operator(*args, **keywords)
            if operator.name().startswith(("aten::empty", "aten::new_empty")) and result.is_cpu:
                storage = result.untyped_storage()
                ctypes.memset(storage.data_ptr(), current_device().filler, storage.nbytes())
            mark_new(result, place)
            self.note(result)
        return result


native_call: ContextVar[_NativeCall | None] = ContextVar("call of an extension", default=None)


def call_native(function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    """A fault is raised as itself, whatever the C++ code has made of it."""
    token = native_call.set(call := _NativeCall())
    try:
        call.note((args, keywords))
        with call:
            result = function(*args, **keywords)
    except Exception:
        if not call.errors:
            raise
    finally:
        native_call.reset(token)
    if call.errors:
        raise call.errors[0]
    return result
