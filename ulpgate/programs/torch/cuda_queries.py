"""What `torch.cuda` and its like answer on the simulated device.

PyTorch's own modules get the true answers. So its operators, optimizers and compiler take their
paths for the CPU, while the user's code takes its path for a device.
"""

import sys
import time
from collections import defaultdict
from contextlib import nullcontext
from contextvars import ContextVar
from types import FrameType, ModuleType, SimpleNamespace
from typing import Any, Self

import torch

from ulpgate.gpu.ptx.kernel import MAX_THREADS, WARP
from ulpgate.programs.device import current_device

DEVICE = torch.device("cuda", 0)
is_pretending = ContextVar("host tensors pass for a device's", default=False)


def is_told_of_a_device(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return is_pretending.get() and package not in ("torch", "ulpgate")


def _nothing(*args: Any, **keywords: Any) -> None:
    """A launch has ended when it returns, so there is nothing to wait for, choose or free."""


def _zero(*args: Any, **keywords: Any) -> int:
    return 0


def _true(*args: Any, **keywords: Any) -> bool:
    return True


def _guard(*args: Any, **keywords: Any) -> nullcontext[None]:
    return nullcontext()


class Event:
    wait = synchronize = _nothing
    query = _true

    def __init__(self, *args: Any, **keywords: Any) -> None:
        self._recorded = time.perf_counter()

    def record(self, stream: Any = None) -> None:
        self._recorded = time.perf_counter()

    def elapsed_time(self, end: Self) -> float:
        return 1000 * (end._recorded - self._recorded)


class Stream:
    device, device_index, cuda_stream, stream_id = DEVICE, 0, 0, 0
    __init__ = __exit__ = synchronize = wait_stream = wait_event = _nothing
    query = _true

    def __enter__(self) -> Self:
        return self

    def record_event(self, event: Event | None = None) -> Event:
        (event := event or Event()).record()
        return event


def _properties(device: Any = None) -> SimpleNamespace:
    gpu = current_device()
    return SimpleNamespace(
        name=gpu.model.name,
        major=gpu.arch // 10,
        minor=gpu.arch % 10,
        total_memory=gpu.model.memory,
        multi_processor_count=gpu.model.multiprocessors,
        max_threads_per_multi_processor=gpu.model.threads_per_multiprocessor,
        max_threads_per_block=MAX_THREADS,
        regs_per_multiprocessor=1 << 16,
        warp_size=WARP,
        shared_memory_per_block=48 << 10,
        shared_memory_per_block_optin=gpu.shared_per_block,
        shared_memory_per_multiprocessor=gpu.shared_per_block + 1024,
        is_integrated=0,
        is_multi_gpu_board=0,
    )


_STREAM = Stream()
_OF_ANY_ACCELERATOR = {
    "is_available": _true,
    "device_count": lambda: 1,
    "current_stream": lambda device=None: _STREAM,
    **dict.fromkeys(["synchronize", "set_stream", "empty_cache"], _nothing),
    "reset_peak_memory_stats": _nothing,
    "memory_stats": lambda device=None: defaultdict(int),
    **{
        f"{most}memory_{kind}": _zero for most in ("", "max_") for kind in ("allocated", "reserved")
    },
}
_ANSWERS: dict[ModuleType, dict[str, Any]] = {
    torch.cuda: {
        **_OF_ANY_ACCELERATOR,
        **dict.fromkeys(["is_initialized", "is_bf16_supported", "is_tf32_supported"], _true),
        **dict.fromkeys(["init", "set_device"], _nothing),
        **dict.fromkeys(["device", "device_of", "_DeviceGuard", "stream", "StreamContext"], _guard),
        "current_device": _zero,
        "is_current_stream_capturing": lambda: False,
        "default_stream": lambda device=None: _STREAM,
        "get_device_properties": _properties,
        "get_device_name": lambda device=None: current_device().model.name,
        "get_device_capability": lambda device=None: divmod(current_device().arch, 10),
        "get_arch_list": lambda: [f"sm_{current_device().arch}"],
        "mem_get_info": lambda device=None: (current_device().model.memory,) * 2,
        # Random tensors come from the host's generator.
        "manual_seed": torch.default_generator.manual_seed,
        "manual_seed_all": torch.default_generator.manual_seed,
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "set_rng_state": lambda state, device=None: torch.set_rng_state(state),
        "nvtx": SimpleNamespace(range=_guard, range_push=_zero, range_pop=_zero, mark=_nothing),
        "Stream": Stream,
        "Event": Event,
    },
    torch.accelerator: {
        **_OF_ANY_ACCELERATOR,
        "current_accelerator": lambda check_available=False: torch.device("cuda"),
        "current_device_index": _zero,
        "set_device_index": _nothing,
        "device_index": _guard,
    },
    torch.backends.cuda: {"is_built": _true},
    torch.version: {"cuda": torch.version.cuda or "13.0"},
}


class _Answering(ModuleType):
    def __getattribute__(self, name: str) -> Any:
        if name in _ANSWERS[self] and is_told_of_a_device(sys._getframe(1)):
            return _ANSWERS[self][name]
        return super().__getattribute__(name)


ANSWERING = [(module, "__class__", _Answering) for module in _ANSWERS]
