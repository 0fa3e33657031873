"""Runs a PTX kernel on the CPU. It cannot touch memory outside its arrays, nor run for ever."""

from __future__ import annotations

import math
import threading
import time
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from ulpgate.approximations.codegen import backend
from ulpgate.approximations.numbers.formats import Array
from ulpgate.gpu.ptx.approximate import UNITS
from ulpgate.gpu.ptx.checking import CheckedRun
from ulpgate.gpu.ptx.kernel import (
    MAX_THREADS,
    WARP,
    Call,
    Kernel,
    KernelError,
    Slot,
    UnsupportedError,
)
from ulpgate.gpu.ptx.launch import Launch, axes
from ulpgate.gpu.ptx.launch import Outcome as Outcome
from ulpgate.gpu.ptx.translation import LOG_WORDS, Translated, log_rows, translate

MAX_SHARED = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}  # bytes for a block, by `arch`
MAX_STATIC_SHARED = 48 * 1024
_MAX_GRID, _MAX_BLOCK = (2**31 - 1, 65_535, 65_535), (1024, 1024, 64)
_MAX_LAUNCH = 1 << 28  # threads
# A kernel starts unoptimized, until optimizing it would have saved about as long as that takes.
_SECONDS_PER_INSTRUCTION = 0.002
_CHECKED_SHARE = 0.1  # of a checked run's time; the rest is in routines, which are optimized
_ALWAYS_OPTIMIZED = 100  # instructions
_MAX_WORKERS, _WORKER_STEPS = 32, 1 << 23  # a thread is worth starting for this many


class Log(NamedTuple):
    translated: Translated
    rows: Array  # a column for each thread of a block


def check_call(kernel: Kernel, call: Call, arch: int = 90) -> None:
    threads = math.prod(call.block)
    if min(*call.grid, *call.block) < 1:
        raise KernelError(f"a grid of {call.grid} and a block of {call.block} hold no threads")
    if threads > (most := min(kernel.most_threads, MAX_THREADS)):
        raise KernelError(f"a block has {threads} threads, and this kernel allows {most}")
    for name, sizes, limits in (("grid", call.grid, _MAX_GRID), ("block", call.block, _MAX_BLOCK)):
        for axis, size, most in zip("xyz", sizes, limits, strict=False):
            if size > most:
                raise KernelError(f"the {name}'s {axis} is {size:,}, and CUDA allows {most:,}")
    if kernel.required_block and axes(kernel.required_block) != axes(call.block):
        raise KernelError(f"the kernel requires a block of {kernel.required_block} threads")
    if math.prod(call.grid) * max(threads, WARP) > _MAX_LAUNCH:
        raise UnsupportedError(f"a grid of {call.grid} has more than {_MAX_LAUNCH:,} threads")
    if kernel.static_shared > MAX_STATIC_SHARED:
        raise KernelError(
            f"the kernel declares {kernel.static_shared:,} bytes of static shared memory, and CUDA "
            f"allows {MAX_STATIC_SHARED:,}; more must be dynamic"
        )
    if not 0 <= call.shared <= (most := MAX_SHARED[arch] - kernel.static_shared):
        raise KernelError(
            f"the launch asks for {call.shared:,} bytes of dynamic shared memory, and this kernel "
            f"can have from 0 to {most:,} on sm_{arch}"
        )


class Simulator:
    """`pointers` has the positions of the parameters that get one. Any thread may `run` it."""

    def __init__(
        self, kernel: Kernel, pointers: frozenset[Slot], cpu: backend.Backend, arch: int = 90
    ) -> None:
        self.kernel, self._pointers, self._cpu, self.arch = kernel, pointers, cpu, arch
        self._translated = translate(kernel, pointers, arch)
        self._needs: dict[int, int] = {}  # see `CheckedRun`
        self._block_steps = len(kernel.instructions) * WARP  # as last seen
        size, self._lock = len(kernel.instructions), threading.Lock()
        is_brief = size >= _ALWAYS_OPTIMIZED
        self._compiled = self._compile(self._translated, is_brief)
        self._seconds_to_optimize = size * _SECONDS_PER_INSTRUCTION if is_brief else math.inf

    def _compile(self, translated: Translated, is_brief: bool) -> backend.Kernel:
        return self._cpu.compile(replace(translated.program, is_brief=is_brief), False)

    @cached_property
    def _logging(self) -> tuple[Translated, backend.Kernel]:
        translated = translate(self.kernel, self._pointers, self.arch, logging=True)
        return translated, self._compile(translated, is_brief=True)

    def other_outcomes(self) -> list[Outcome]:
        """Each unit by itself, since one direction for all would hide errors that cancel."""
        translated = self._translated
        units = [name for name in UNITS if name in translated.settings]
        return [
            *(Outcome(name, direction) for name in units for direction in (1, -1)),
            *(Outcome("fusing", policy) for policy in translated.fusing_policies),
            *([Outcome("atomics", 1)] if translated.has_atomics else []),
        ]

    def run(self, call: Call, outcome: Outcome, check_races: bool = True) -> None:
        """Raises `KernelError` for the first thing that a GPU would not do, or do at random.

        Without `check_races`, undefined values are not followed either. A kernel with
        asynchronous copies is checked regardless, since only that finds a missing wait.
        """
        check_call(self.kernel, call, self.arch)
        with self._lock:
            if self._seconds_to_optimize < 0:
                self._compiled = self._compile(self._translated, is_brief=False)
                self._seconds_to_optimize = math.inf
        launch, start = Launch(self.kernel, self._translated, call, outcome), time.thread_time()
        if is_checked := check_races or self._translated.has_copies:
            others = range(1, self._workers(launch.blocks))
            launches = [
                launch,
                *(Launch(self.kernel, self._translated, call, outcome) for _ in others),
            ]
            self._block_steps = (
                CheckedRun(self._compiled, launches, self._needs).run() // launch.blocks
            )
        elif fault := launch.run(self._compiled, launch.table()).fault:
            raise launch.error(fault)
        with self._lock:
            spent = time.thread_time() - start
            self._seconds_to_optimize -= spent * _CHECKED_SHARE if is_checked else spent

    def _workers(self, blocks: int) -> int:
        """Only the checker can tell that blocks were independent, so no other run is divided."""
        translated = self._translated
        if translated.blocks_communicate or any(
            item.space == "global" for item in translated.variables
        ):
            return 1
        return min(
            self._cpu.workers, _MAX_WORKERS, blocks, blocks * self._block_steps // _WORKER_STEPS
        )

    def logged_run(self, call: Call, outcome: Outcome) -> Log | None:
        """Nothing, if the run is too long to keep."""
        check_call(self.kernel, call, self.arch)
        translated, compiled = self._logging
        rows = max(1 + sum(map(log_rows, block.instructions)) for block in translated.blocks)
        launch, size = (
            Launch(self.kernel, translated, call, outcome),
            max(LOG_WORDS, rows * MAX_THREADS),
        )
        fault, words, outputs = (
            CheckedRun(compiled, [launch], self._needs).logged(size)  # it keeps the mbarriers
            if translated.has_copies
            else launch.run(compiled, launch.table(), {"is logged": 1}, outputs={"log": size})
        )
        if fault:
            raise launch.error(fault)
        if words["logged"] > LOG_WORDS:
            return None
        return Log(translated, outputs["log"][: words["logged"]].reshape(-1, words["lanes"]))
