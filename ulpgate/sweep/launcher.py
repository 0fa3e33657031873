"""Chooses a back end, and runs launches on it here or on an executor's workers."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, TypeVar

import numpy as np

from ulpgate.approximations.codegen.backend import STATISTICS, Backend, BackendError, Kernel
from ulpgate.approximations.codegen.ir import NUMPY_TYPES
from ulpgate.approximations.language.graph import Graph
from ulpgate.approximations.numbers.formats import Array
from ulpgate.cpu.backend import CpuBackend
from ulpgate.cpu.environment import default_environment
from ulpgate.gpu.backend import GpuBackend
from ulpgate.gpu.compiler import MissingError
from ulpgate.gpu.device import find_devices
from ulpgate.sweep.kernel import KernelSpec, build
from ulpgate.sweep.self_check import check_device
from ulpgate.sweep.statistics import Statistics

Answer = TypeVar("Answer")
Shard = TypeVar("Shard")
_compiling = threading.RLock()
_choosing = threading.Lock()  # so that jobs which start together share one self-check


@cache
def backend_named(name: str) -> Backend:
    """Raises `BackendError` if the GPU is missing or fails its self-check.

    For `simulator`, each side brings its own simulated kernel, and the CPU scores the results.
    """
    if name != "gpu":
        return CpuBackend()
    devices = find_devices()
    for device in devices:
        check_device(device)
    return GpuBackend(devices)


def _chosen(name: str) -> tuple[Backend, dict[str, str]]:
    """`auto` passes over a GPU that is missing, and says so, but never one that is broken."""
    try:
        with _choosing if name in ("auto", "gpu") else nullcontext():
            return backend_named("gpu" if name == "auto" else name), {}
    except MissingError as error:
        if name == "auto":
            return backend_named("cpu"), {"gpu": f"not used: {error}"}
        raise BackendError(f"the gpu back end is not available: {error}") from None
    except BackendError as error:
        raise BackendError(f"{error}. To do without the GPU, ask for the cpu back end") from None


@lru_cache(maxsize=32)
def _compiled(spec: KernelSpec, name: str) -> tuple[Kernel, dict[str, int]]:
    backend = backend_named(name)
    program = build(spec, backend.arithmetic)
    columns = {name: column for column, name in enumerate(program.statistics)}
    return backend.compile(program, spec.part == "statistics"), columns


@dataclass(frozen=True)
class ShardLaunch:
    """One shard of work. It holds all that a worker on another machine needs.

    With `scorer_blocks`, a `values` kernel hands what it wrote to its scorer.
    """

    spec: KernelSpec
    inputs: dict[str, Array]
    outputs: tuple[str, ...]
    elements: int
    scorer_blocks: Array | None = None


Launched = tuple[Statistics, dict[str, Array]]


@default_environment()
def launch(name: str, work: ShardLaunch) -> Launched:
    spec, given = work.spec, work.spec.given_buffers()
    with _compiling:
        kernel, columns = _compiled(spec, name)
    wanted = dict.fromkeys(given if spec.part == "values" else work.outputs, work.elements)
    arrays = kernel.launch(len(work.inputs["blocks"]), work.inputs, wanted)
    rows = arrays.pop(STATISTICS)
    # A kernel leaves out what is always zero, such as an absent baseline's outputs.
    for absent in wanted.keys() - arrays.keys() - work.inputs.keys():
        arrays[absent] = np.zeros(work.elements, NUMPY_TYPES[given.get(absent, "bool")])
    if work.scorer_blocks is None:
        return Statistics(columns, rows), arrays
    inputs = work.inputs | arrays | {"blocks": work.scorer_blocks}
    return launch("cpu", ShardLaunch(spec.scorer(), inputs, work.outputs, work.elements))


@default_environment()
def _trace(name: str, graph: Graph, inputs: dict[str, Array]) -> list[Array]:
    return backend_named(name).trace(graph, inputs)


@default_environment()
def _facts(name: str) -> tuple[str, int, int, dict[str, str]]:
    backend, remarks = _chosen(name)
    name = backend.name if name == "auto" else name
    return name, backend.workers, backend.shard_inputs, backend.describe() | remarks


class Launcher:
    """Runs work on this machine's threads, or on `executor` and its `workers` if one is given."""

    def __init__(
        self, backend: str, executor: Executor | None = None, workers: int | None = None
    ) -> None:
        self._executor = executor
        self.backend, own_workers, self.shard_inputs, self.environment = self._call(_facts, backend)
        self.workers = workers or own_workers

    def _call(self, function: Callable[..., Answer], *args: Any) -> Answer:
        if not self._executor:
            return function(*args)
        return self._executor.submit(function, *args).result()

    def trace(self, graph: Graph, inputs: dict[str, Array]) -> list[Array]:
        return self._call(_trace, self.backend, graph, inputs)

    def run_one(self, work: ShardLaunch) -> Launched:
        return self._call(launch, self.backend, work)

    def run(
        self, make: Callable[[Shard], ShardLaunch], shards: Iterable[Shard], is_thread_safe: bool
    ) -> Iterator[Launched]:
        """Results in order. Only a few launches are in flight, which bounds memory."""

        @default_environment()
        def make_and_launch(shard: Shard) -> Launched:
            return launch(self.backend, make(shard))

        waiting: deque[Future[Any]] = deque()
        with ExitStack() as cleanup:
            executor = self._executor or cleanup.enter_context(ThreadPoolExecutor(self.workers))
            cleanup.callback(lambda: [future.cancel() for future in waiting])
            for shard in shards:
                if is_thread_safe and not self._executor:
                    waiting.append(executor.submit(make_and_launch, shard))
                else:
                    waiting.append(executor.submit(launch, self.backend, make(shard)))
                if len(waiting) >= 3 * self.workers:
                    yield waiting.popleft().result()
            while waiting:
                yield waiting.popleft().result()
