"""A driver for Triton whose device is the simulator, so that Triton launches as it really does."""

import hashlib
import inspect
import math
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from functools import lru_cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver as nvidia_driver
from triton.backends.nvidia.compiler import CUDABackend
from triton.compiler import ASTSource
from triton.runtime import Autotuner, _allocation
from triton.runtime.interpreter import InterpretedFunction

from ulpgate.gpu.ptx.fusing import without_fusing
from ulpgate.gpu.ptx.kernel import (
    MAX_THREADS,
    WARP,
    Call,
    Kernel,
    Pointer,
    Struct,
    UnsupportedError,
)
from ulpgate.gpu.ptx.linker import link
from ulpgate.gpu.ptx.parser import parse
from ulpgate.gpu.ptx.simulator import Outcome
from ulpgate.gpu.ptx.tensor_maps import tensor_map
from ulpgate.programs.device import SimulatedGpu, current_device, in_force, pointer_to
from ulpgate.programs.patches import Patches, instead

Argument = Pointer | Struct | int
AUTOTUNING = "autotuning"  # the subject of an outcome, whose choice is a configuration
_FLOATS: dict[str, Any] = {"fp16": np.float16, "fp32": np.float32, "fp64": np.float64}
_REGISTERS = 32  # that a thread is said to use; only ptxas could tell


class _Ordinal(int):
    """Device 0. Triton keys its caches by device, so each architecture hashes as another."""

    arch: int

    def __hash__(self) -> int:
        return self.arch


@lru_cache
def _ordinal(arch: int) -> _Ordinal:
    ordinal = _Ordinal()
    ordinal.arch = arch
    return ordinal


class _Launcher:
    def __init__(self, source: Any, metadata: Any) -> None:
        self._signature, self._metadata = source.signature, metadata

    def __call__(self, x: int, y: int, z: int, stream: int, ptx: str, *rest: Any) -> None:
        gpu, metadata, values = current_device(), self._metadata, rest[4:]  # after the hooks
        if not x * y * z:
            return
        gpu.record.compilers[f"Triton {triton.__version__} for sm_{gpu.arch}"] = None
        maps = iter(getattr(metadata, "tensordesc_meta", None) or ())
        with gpu.faulting():
            if metadata.num_ctas > 1:
                raise UnsupportedError("the simulator lacks clusters, which `num_ctas` asks for")
            kernel = _linked(ptx, metadata.enable_fp_fusion)
            arguments = [
                argument
                for (name, kind), value in zip(self._signature.items(), values, strict=True)
                for argument in _arguments(name, kind, value, maps)
            ]
        if size := x * y * z * metadata.global_scratch_size:
            scratch = _allocation._allocator.get()(size, metadata.global_scratch_align, stream)
            arguments.append(pointer_to("Triton's scratch memory", scratch))
        arguments += [0] * (len(kernel.parameters) - len(arguments))  # unused scratch memory
        grid, block = (int(x), int(y), int(z)), (metadata.num_warps * WARP,)
        gpu.launch(kernel, Call(arguments, grid, block, metadata.shared))


@lru_cache(maxsize=64)
def _linked(ptx: str, may_fuse: bool) -> Kernel:
    library = os.path.dirname(triton.__file__) + os.sep
    module = parse(ptx, lambda file: not file.startswith(library))
    kernel = link(module, module.entries[0])
    return kernel if may_fuse else without_fusing(kernel)


def _arguments(name: str, kind: Any, value: Any, maps: Iterator[Any]) -> Iterator[Argument]:
    """`maps` has what the compiler chose for each tensor descriptor, where the device has TMA."""
    if isinstance(kind, tuple):
        for item_kind, item in zip(kind, value, strict=True):
            yield from _arguments(name, item_kind, item, maps)
    elif kind.startswith("tensordesc<"):
        expand = nvidia_driver.make_tensordesc_arg
        given = (value, next(maps, None), None)[: expand.__code__.co_argcount]
        first, *numbers = expand(*given)
        pointer = pointer_to(name, value.base)
        yield first(pointer) if isinstance(first, partial) else pointer
        yield from map(int, numbers)
    elif kind.startswith("*"):
        # `reinterpret` gives a wrapper.
        yield 0 if value is None else pointer_to(name, getattr(value, "base", value))
    elif kind == "bf16":  # Triton's launcher keeps the upper half of an fp32
        with np.errstate(over="ignore"):
            yield int(np.float32(value).view(np.uint32)) >> 16
    elif kind in _FLOATS:
        with np.errstate(over="ignore"):
            number = _FLOATS[kind](value)
        yield int(number.view(f"u{number.itemsize}"))
    elif kind[0] in "iu":
        yield int(value)
    elif kind != "constexpr":
        raise UnsupportedError(f"the simulator lacks arguments of type {kind}, such as `{name}`")


class _Driver:
    """It is its own `utils` too."""

    launcher_cls = _Launcher

    def __init__(self) -> None:
        self.utils = self

    def get_current_device(self) -> int:
        return _ordinal(current_device().arch)

    def set_current_device(self, device: int) -> None:
        """There is only one."""

    def get_current_stream(self, device: Any = None) -> int:
        return 0

    def get_device_capability(self, device: Any = None) -> tuple[int, int]:
        return divmod(current_device().arch, 10)

    def get_current_target(self) -> Any:
        return GPUTarget("cuda", current_device().arch, WARP)

    def get_active_torch_device(self) -> Any:
        return torch.device("cuda", 0)

    def get_device_interface(self) -> Any:
        return torch.cuda

    def get_device_properties(self, device: int) -> dict[str, int]:
        gpu = current_device()
        return {
            "max_shared_mem": gpu.shared_per_block,
            "max_num_regs": 1 << 16,
            "multiprocessor_count": gpu.model.multiprocessors,
            "warpSize": WARP,
        }

    def fill_tma_descriptor_tiled(
        self, address: int, swizzle: int, size: int, dtype: int, box: Any, shape: Any, strides: Any,
        fills_nan: int,
    ) -> Callable[[Pointer], Struct]:  # fmt: skip
        layout = {"shape": shape, "strides": strides, "box": box, "dtype": dtype}
        return partial(tensor_map, **layout, swizzle=swizzle, nan_fill=bool(fills_nan))

    fill_tma_descriptor = fill_tma_descriptor_tiled  # its name in earlier releases

    def load_binary(self, name: str, binary: bytes, shared: int, device: int) -> tuple[Any, ...]:
        """With no module, Triton asks no driver to unload one later."""
        return None, binary.decode(), _REGISTERS, 0, MAX_THREADS


_tuners: WeakKeyDictionary[SimulatedGpu, dict[Any, Any]] = WeakKeyDictionary()


def in_order_of_speed(gpu: SimulatedGpu, configs: Sequence[Any]) -> list[Any]:
    """That of `gpu.outcome` comes first, and each other is noted as an outcome."""
    gpu.record.outcomes.update({Outcome(AUTOTUNING, at): None for at in range(1, len(configs))})
    first = gpu.outcome.choice % len(configs) if gpu.outcome.subject == AUTOTUNING else 0
    return [*configs[first:], *configs[:first]]


def _tuner_on(gpu: SimulatedGpu, shared: Any) -> Any:
    """A copy that has tuned nothing yet, and finds fastest the configuration of `gpu.outcome`.

    Any could be the fastest on some device. Tuning runs the kernel on the caller's tensors, so this
    does too, but only once. Triton itself passes over a configuration that does not compile or fit.
    """
    tuner, has_winner = copy(shared), False

    def prune_configs(keywords: dict[str, Any]) -> list[Any]:
        nonlocal has_winner
        has_winner = False
        return in_order_of_speed(gpu, Autotuner.prune_configs(tuner, keywords))

    def do_bench(run: Callable[[], None], quantiles: Sequence[float]) -> list[float]:
        nonlocal has_winner
        if has_winner:
            return [1.0] * len(quantiles)
        run()
        has_winner = True
        return [0.0] * len(quantiles)

    tuner.cache, tuner.cache_results = {}, False
    tuner.prune_configs, tuner.do_bench = prune_configs, do_bench
    return tuner


def _tuned(run: Any, shared: Any, *args: Any, **keywords: Any) -> Any:
    gpu = current_device()
    tuners = _tuners.setdefault(gpu, {})
    tuner = tuners[shared] = tuners.get(shared) or _tuner_on(gpu, shared)
    compiled = run(tuner, *args, **keywords)
    shared.best_config = tuner.best_config
    return compiled


def _timed(original: Any, run: Callable[[], Any], *args: Any, **keywords: Any) -> Any:
    """It runs once. A simulator's time says nothing of a device's, so the answer is NaN."""
    given = inspect.signature(original).bind(run, *args, **keywords).arguments
    run()
    count = len(given.get("quantiles") or ())
    return [math.nan] * count if count > 1 else math.nan


def _skipped(original: Any, *args: Any, **keywords: Any) -> None:
    print("ulpgate: a benchmark is skipped on the simulated device", file=sys.stderr)


def _interpreted(run: Any, *args: Any, **keywords: Any) -> None:
    with current_device().faulting():
        raise UnsupportedError(
            "Triton's interpreter computes as NumPy does; unset TRITON_INTERPRET"
        )


def _source_hash(original: Any, source: Any) -> str:
    """Triton's disk cache is not keyed on a kernel's path, so it could name another file's lines.

    The key also keeps apart what is cached with PTX in the place of machine code.
    """
    path = source.fn.fn.__code__.co_filename
    return hashlib.sha256(os.fsencode(f"{original(source)} simulated {path}")).hexdigest()


def _options(original: Any, *args: Any) -> Any:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "TRITON_DEFAULT_FP_FUSION is unset")
        return original(*args)


_DRIVER = _Driver()
SIMULATED_DRIVER = Patches(
    instead(type(triton.runtime.driver), "active", lambda original, config: _DRIVER, in_force),
    instead(Autotuner, "run", _tuned, in_force),
    instead(InterpretedFunction, "rewrite", _interpreted, in_force),
    instead(triton.testing, "do_bench", _timed, in_force),
    instead(triton.testing, "do_bench_cudagraph", _timed, in_force),
    instead(triton.testing.Mark, "run", _skipped, in_force),
    instead(ASTSource, "hash", _source_hash, in_force),
    instead(CUDABackend, "parse_options", _options, in_force),
    instead(CUDABackend, "make_cubin", lambda original, self, ptx, *rest: ptx.encode(), in_force),
)
