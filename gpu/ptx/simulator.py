"""Runs a PTX kernel on the CPU. It cannot touch memory outside its arrays, nor run for ever."""

from __future__ import annotations

import math
import threading
import time
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ulpgate.approximations.codegen import backend
from ulpgate.approximations.numbers.formats import Array
from ulpgate.gpu.ptx.approximate import UNITS
from ulpgate.gpu.ptx.kernel import (
    MAX_THREADS,
    WARP,
    Call,
    Kernel,
    KernelError,
    Pointer,
    Slot,
    Struct,
    UnsupportedError,
    Variable,
)
from ulpgate.gpu.ptx.memory import ATOMICS
from ulpgate.gpu.ptx.thread import SHARED_START, STATUS, Site, address_of_variable, origin
from ulpgate.gpu.ptx.translation import LOG_WORDS, Translated, log_rows, translate

MAX_SHARED = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}  # bytes for a block, by `arch`
MAX_STATIC_SHARED = 48 * 1024
_MAX_GRID, _MAX_BLOCK = (2**31 - 1, 65_535, 65_535), (1024, 1024, 64)
_MAX_LOCAL = 1 << 16  # bytes for a thread
_MAX_LAUNCH = 1 << 28  # threads
_STEPS_PER_BYTE = 1 << 13  # of the largest array: 32,768 instructions for each f32
# A kernel starts unoptimized, until running it has taken about as long as optimizing it would.
_SECONDS_PER_INSTRUCTION = 0.002
_UNOPTIMIZED = range(100, 10_000)  # instructions; more could overflow the stack
_FILL = 8 * WARP  # shared and local memory are reset in stretches of this many bytes


class Outcome(NamedTuple):
    """One choice in one thing that PTX leaves open. The default is the nominal run."""

    subject: str = ""
    choice: int = 0

    @property
    def topic(self) -> str:
        others = {"fusing": "fusing products with sums", "atomics": "the order of atomics"}
        unit = f"{self.subject}.approx" if self.subject in UNITS else self.subject
        return others.get(self.subject, unit)


class Log(NamedTuple):
    translated: Translated
    rows: Array  # a column for each thread of a block


class _Region(NamedTuple):
    name: str
    origin: int
    start: int = 0
    size: int = 0
    stride: int = 0
    shared: bool = False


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
    if kernel.required_block and _axes(kernel.required_block) != _axes(call.block):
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


def _axes(sizes: tuple[int, ...]) -> tuple[int, ...]:
    return (*sizes, 1, 1)[:3]


class Simulator:
    """`pointers` has the positions of the parameters that get one. Any thread may `run` it."""

    def __init__(
        self, kernel: Kernel, pointers: frozenset[Slot], cpu: backend.Backend, arch: int = 90
    ) -> None:
        self.kernel, self._pointers, self._cpu, self.arch = kernel, pointers, cpu, arch
        self._translated = translate(kernel, pointers, arch)
        size, self._lock = len(kernel.instructions), threading.Lock()
        self._compiled = self._compile(self._translated, is_brief=size in _UNOPTIMIZED)
        self._patience = size * _SECONDS_PER_INSTRUCTION if size in _UNOPTIMIZED else math.inf

    def _compile(self, translated: Translated, is_brief: bool) -> backend.Kernel:
        return self._cpu.compile(replace(translated.program, is_brief=is_brief), False)

    @cached_property
    def _logging(self) -> tuple[Translated, backend.Kernel]:
        translated = translate(self.kernel, self._pointers, self.arch, logging=True)
        is_large = len(self.kernel.instructions) >= _UNOPTIMIZED.stop // 2
        return translated, self._compile(translated, is_brief=not is_large)

    def other_outcomes(self) -> list[Outcome]:
        """Each unit by itself, since one direction for all would hide errors that cancel."""
        translated = self._translated
        units = [name for name in UNITS if name in translated.settings]
        has_atomics = any(made.opcode in ATOMICS for made in self.kernel.instructions)
        return [
            *(Outcome(name, direction) for name in units for direction in (1, -1)),
            *(Outcome("fusing", policy) for policy in translated.fusing_policies),
            *([Outcome("atomics", 1)] if has_atomics else []),
        ]

    def run(self, call: Call, outcome: Outcome, check_races: bool = True) -> None:
        """Raises `KernelError` for the first thing that a GPU would not do, or do at random."""
        check_call(self.kernel, call, self.arch)
        with self._lock:
            if self._patience < 0:
                self._compiled = self._compile(self._translated, is_brief=False)
                self._patience = math.inf
        run, start = _Run(self.kernel, self._translated, call, outcome), time.thread_time()
        run.launch(self._compiled, {})
        with self._lock:
            self._patience -= time.thread_time() - start

    def logged_run(self, call: Call, outcome: Outcome) -> Log | None:
        """Nothing, if the run is too long to keep."""
        translated, compiled = self._logging
        rows = max(1 + sum(map(log_rows, block.instructions)) for block in translated.blocks)
        size = max(LOG_WORDS, rows * MAX_THREADS)
        run = _Run(self.kernel, translated, call, outcome)
        outputs = run.launch(compiled, {"log": size})
        used = outputs["status"][STATUS.index("logged")]
        width = -(-math.prod(call.block) // WARP) * WARP
        return (
            Log(translated, outputs["log"][:used].reshape(-1, width)) if used <= LOG_WORDS else None
        )


class _Run:
    def __init__(
        self, kernel: Kernel, translated: Translated, call: Call, outcome: Outcome
    ) -> None:
        self._translated, self._call = translated, call
        self._arrays: list[Array] = []  # held, since the kernel has only their addresses
        blocks, threads = math.prod(call.grid), math.prod(call.block)
        arrays = [item.array for item in call.arguments if isinstance(item, Pointer)]
        self._settings = {
            **dict.fromkeys([*UNITS, "fusing", "atomics"], 0),
            outcome.subject: outcome.choice,
            **{f"ntid.{axis}": size for axis, size in zip("xyz", _axes(call.block), strict=True)},
            **{f"nctaid.{axis}": size for axis, size in zip("xyz", _axes(call.grid), strict=True)},
            "blocks": blocks,
            "threads": threads,
            "steps": _STEPS_PER_BYTE * max([array.nbytes for array in arrays] or [0]) // blocks,
            "dynamic_smem_size": call.shared,
            "spare": self._allocate(1024),  # a vector access, or its stamps, reaches this far
        }
        self._regions = self._variable_regions(threads)
        for position, argument in enumerate(call.arguments):
            region = _Region("", origin(len(self._regions), True))
            if isinstance(argument, Pointer):
                name, array, offset = argument
                assert array.flags.c_contiguous
                region = region._replace(name=name, start=array.ctypes.data, size=array.nbytes)
                argument = region.origin + offset
            self._regions.append(region)
            assert not isinstance(argument, Struct)
            self._settings[f"parameter {position}"] = (argument + 2**63) % 2**64 - 2**63
        self._settings["regions"] = len(self._regions)

    def _allocate(self, size: int, initial: bytes = b"") -> int:
        self._arrays.append(array := np.zeros(size, np.uint8))
        array[: len(initial)] = np.frombuffer(initial, np.uint8)
        return int(array.ctypes.data)

    def _variable_regions(self, threads: int) -> list[_Region]:
        """Region 0 is all of shared memory."""
        ends, offsets, variables = {"shared": 0, "local": 0}, {}, self._translated.variables
        for variable in variables:
            if (space := variable.space) in ends:
                at = address_of_variable(variables, variable) - SHARED_START
                offsets[variable] = at = at if space == "shared" else ends[space]
                size = self._call.shared if variable.size is None else variable.size
                ends[space] = max(ends[space], at + size)
        if ends["local"] > _MAX_LOCAL:
            raise KernelError(f"the limit is {_MAX_LOCAL:,} bytes of local memory")
        for space, size in (("shared", ends["shared"]), ("local", ends["local"] * threads)):
            size = -(-size // _FILL) * _FILL
            self._settings |= {space: self._allocate(size), f"{space} words": size // 8}
        self._settings["stamps"] = self._allocate(8 * ends["shared"])

        def region(number: int, variable: Variable) -> _Region:
            size = self._call.shared if variable.size is None else variable.size
            made = _Region(
                _plain_name(variable), address_of_variable(variables, variable), size=size
            )
            if (given := self._call.variables.get(variable.name)) is not None:
                return made._replace(start=given.ctypes.data, size=given.nbytes)
            if (space := variable.space) not in ends:
                return made._replace(start=self._allocate(size, variable.initial or b""))
            start, stride = self._settings[space] + offsets.get(variable, 0), ends["local"]
            return made._replace(
                start=start, stride=stride * (space == "local"), shared=space == "shared"
            )

        window = _Region("", SHARED_START, self._settings["shared"], ends["shared"], 0, True)
        return [window, *(region(*pair) for pair in enumerate(variables, 1))]

    def launch(self, compiled: backend.Kernel, outputs: dict[str, int]) -> dict[str, Array]:
        x, y, _ = _axes(self._call.block)
        numbers = np.arange(MAX_THREADS, dtype=np.int32)
        inputs = {
            "settings": np.array([self._settings[name] for name in self._translated.settings]),
            "regions": np.array([region[1:] for region in self._regions], np.int64),
            "tid.x": numbers % x, "tid.y": numbers // x % y, "tid.z": numbers // (x * y),
        }  # fmt: skip
        wanted = {"status": len(STATUS), "fault site": MAX_THREADS, "fault address": MAX_THREADS}
        results = compiled.launch(self._settings["blocks"], inputs, wanted | outputs)
        status = dict(zip(STATUS, results["status"].tolist(), strict=True))
        if status["site"] > 0:
            raise self._block_fault(self._translated.sites[status["site"] - 1], status)
        if status["site"]:
            thread = int(np.flatnonzero(results["fault site"])[0])
            site = self._translated.sites[results["fault site"][thread] - 1]
            cause = self._thread_fault(site, int(results["fault address"][thread]))
            raise KernelError(f"thread {thread} of block {status['block']} {cause}", site.location)
        return results

    def _block_fault(self, site: Site, status: dict[str, int]) -> KernelError:
        block = f"block {status['block']}"
        if site.kind == "steps":
            cause = (
                f"{block} is still in this loop after {status['steps']:,} steps: it may never end"
            )
            return KernelError(cause, site.location)
        barrier = next(
            before
            for before in self._translated.blocks
            if before.ends_in_barrier and before.successors[0].number == status["stuck"]
        )
        return KernelError(
            f"deadlock: only some threads of {block} reach this barrier, and others go past it",
            barrier.location,
        )

    def _thread_fault(self, site: Site, address: int) -> str:
        if site.kind == "trap":
            return "traps, or fails an assertion"
        if site.kind == "other":
            return site.action
        region = min(self._regions, key=lambda region: abs(address - region.origin))
        region = self._regions[site.region] if site.region else region
        if not region.name:
            return f"{site.action} out of bounds, at an address that is in no array"
        place = f"byte {address - region.origin:,} of {region.name}"
        if site.kind == "bounds":
            return f"{site.action} out of bounds: {place}, which has {region.size:,} bytes"
        if site.kind == "alignment":
            return f"{site.action} {place}, which is misaligned for an access of this size"
        return f"{site.action} {place} in a race with another warp; a barrier must part them"


def _plain_name(variable: Variable) -> str:
    """A C++ name ends in its length and the identifier."""
    if variable.space == "local":
        return "its local memory"
    name = variable.name
    if name.startswith("_Z"):
        tails = (name[start:] for start in range(len(name)))
        name = next((tail for tail in tails if name.endswith(f"{len(tail)}{tail}")), name)
    return f"`{name}`" + (", the dynamic shared memory" if variable.size is None else "")
