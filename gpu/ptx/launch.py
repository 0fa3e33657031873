"""One launch of a translated kernel: its regions of memory, its settings, and its faults."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ulpgate.approximations.codegen import backend
from ulpgate.approximations.numbers.formats import Array
from ulpgate.gpu.ptx import ordering, warps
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
from ulpgate.gpu.ptx.state import FAULTS, REGION, SPACES, WORDS, new_state, row_of
from ulpgate.gpu.ptx.thread import SHARED_START, address_of_variable
from ulpgate.gpu.ptx.transfers import origin
from ulpgate.gpu.ptx.translation import STEPS, Translated

_MAX_LOCAL = 1 << 16  # bytes for a thread
_STEPS_PER_BYTE = 1 << 13  # of the largest array: 32,768 instructions for each f32
_SLACK = 1024  # bytes past an array's end that a vector may touch
_TITLES = {
    "race": "a race", "raced read": "a race", "bounds": "an access out of bounds",
    "alignment": "a misaligned access", "in flight": "a missing wait", "deadlock": "a deadlock",
    "unwritten": "a read of unwritten memory", "inactive lane": "a read of an inactive lane",
}  # fmt: skip
_NUMBERS = np.arange(MAX_THREADS, dtype=np.int32)


class Outcome(NamedTuple):
    """One choice in one thing that PTX leaves open. The default is the nominal run."""

    subject: str = ""
    choice: int = 0

    @property
    def is_of_device(self) -> bool:
        """As opposed to a choice made in compiling or launching one kernel."""
        return self.subject in UNITS

    @property
    def phrase(self) -> str:
        if self.subject == "autotuning":
            return f"`autotune`'s configs[{self.choice}]"
        return f"another outcome of {self.topic}"

    @property
    def topic(self) -> str:
        others = {"fusing": "fusing products with sums", "atomics": "the order of atomics"}
        unit = f"{self.subject}.approx" if self.subject in UNITS else self.subject
        return others.get(self.subject, unit)


class Region(NamedTuple):
    name: str
    origin: int
    start: int = 0  # in the host's memory
    size: int = 0
    stride: int = 0  # from one thread's local memory to the next one's
    space: str = "global"


class Fault(NamedTuple):
    """`other` is the stamp of a second access. It is another block's if before `block_start`."""

    cause: str
    site: int
    thread: int
    block: int
    address: int
    other: int
    block_start: int


class Ending(NamedTuple):
    fault: Fault | None
    words: dict[str, int]  # of the state
    outputs: dict[str, Array]


def axes(sizes: tuple[int, ...]) -> tuple[int, ...]:
    return (*sizes, 1, 1)[:3]


class Launch:
    """It has shared and local memory for one block at a time."""

    def __init__(
        self, kernel: Kernel, translated: Translated, call: Call, outcome: Outcome
    ) -> None:
        self.translated, self._call = translated, call
        self._arrays: list[Array] = []  # held, since the kernel has only their addresses
        self.blocks, self.threads = math.prod(call.grid), math.prod(call.block)
        pointers = call.by_slot
        first = 1 + len(translated.variables)
        # Arguments in one array share its addresses, since a kernel may compare or subtract them.
        of_array: dict[tuple[int, int], int] = {}
        origins = {}
        for number, slot in enumerate(translated.slots, first):
            array = pointers[slot].array
            extent = array.ctypes.data, array.nbytes
            origins[slot] = of_array.setdefault(extent, origin(number, True))
        self._parameters = {
            parameter.name: _bytes_of(given, parameter.size, parameter.position, origins)
            for parameter, given in zip(kernel.parameters, call.arguments, strict=True)
        }
        largest = max([pointer.array.nbytes for pointer in pointers.values()] or [0])
        self.settings = {
            **dict.fromkeys([*UNITS, "fusing", "atomics"], 0),
            outcome.subject: outcome.choice,
            **{f"ntid.{axis}": size for axis, size in zip("xyz", axes(call.block), strict=True)},
            **{f"nctaid.{axis}": size for axis, size in zip("xyz", axes(call.grid), strict=True)},
            **{
                f"parameter {position} {slot}": word
                for position, data in enumerate(self._parameters.values())
                for slot, word in enumerate(np.frombuffer(data, np.int64).tolist())
            },
            "blocks": self.blocks,
            "threads": self.threads,
            "steps": _STEPS_PER_BYTE * largest // self.blocks,
            "dynamic_smem_size": call.shared,
            "filler": int.from_bytes(bytes([call.filler] * 8), signed=True),
        }
        self._reserve("barriers", 8 * warps.BARRIERS * len(warps.BARRIER))
        self.regions = self._variable_regions()
        for slot, first in origins.items():
            name, array, _ = pointers[slot]
            assert array.flags.c_contiguous
            self.regions.append(Region(name, first, array.ctypes.data, array.nbytes))
        self.regions.append(Region("", 0))  # nowhere

    def _allocate(self, size: int, initial: bytes = b"") -> int:
        self._arrays.append(array := np.zeros(max(size, len(initial)) + _SLACK, np.uint8))
        array[: len(initial)] = np.frombuffer(initial, np.uint8)
        return int(array.ctypes.data)

    def _reserve(self, name: str, size: int) -> None:
        """Memory that each block fills anew."""
        self.settings |= {name: self._allocate(size), f"{name} words": -(-size // 4)}

    def _variable_regions(self) -> list[Region]:
        ends, offsets, variables = {"shared": 0, "local": 0}, {}, self.translated.variables
        for variable in (variable for variable in variables if variable.space in ends):
            space, size = (
                variable.space,
                self._call.shared if variable.size is None else variable.size,
            )
            shared_at = address_of_variable(variables, variable) - SHARED_START
            offsets[variable] = at = shared_at if space == "shared" else ends[space]
            ends[space] = max(ends[space], at + size + (-size % 16 if space == "local" else 0))
        if ends["local"] > _MAX_LOCAL:
            raise UnsupportedError(f"the limit is {_MAX_LOCAL:,} bytes of local memory")
        self._reserve("shared", ends["shared"])
        self._reserve("local", ends["local"] * self.threads)

        def region(variable: Variable) -> Region:
            space, given = variable.space, self._call.variables.get(variable.name)
            size = self._call.shared if variable.size is None else variable.size
            if space in ends:
                start = self.settings[space] + offsets[variable]
            elif given is not None:
                start, size = given.ctypes.data, given.nbytes
            else:
                initial = self._parameters[variable.name] if space == "param" else variable.initial
                start = self._allocate(size, initial or b"")
            first, stride = (
                address_of_variable(variables, variable),
                ends["local"] * (space == "local"),
            )
            return Region(_plain_name(variable), first, start, size, stride, space)

        whole = Region("", SHARED_START, self.settings["shared"], ends["shared"], 0, "shared")
        return [whole, *map(region, variables)]

    def table(self) -> Array:
        """The regions as routines take them, with no cells for the race checker."""
        table = np.zeros(len(self.regions), [(name, np.int64) for name in REGION])
        for name in ("origin", "start", "size", "stride"):
            table[name] = [getattr(region, name) for region in self.regions]
        table["space"], table["base"] = (
            [SPACES.index(item.space) for item in self.regions],
            table["start"],
        )
        return table

    def run(
        self, compiled: backend.Kernel, table: Array, words: dict[str, int] | None = None,
        blocks: range | None = None, outputs: dict[str, int] | None = None,
    ) -> Ending:  # fmt: skip
        """`words` are those of the state that are not to start as they would."""
        blocks, state, spare = blocks or range(self.blocks), new_state(), np.zeros(_SLACK, np.uint8)
        words = {
            "lanes": self.threads + -self.threads % WARP, "is reversed": self.settings["atomics"],
            "most steps": STEPS, "failed block": -1, "barriers": self.settings["barriers"],
            "regions": table.ctypes.data, "region count": len(table), "spare": spare.ctypes.data,
        } | (words or {})  # fmt: skip
        state[: len(WORDS)] = [words.get(name, 0) for name in WORDS]
        settings = self.settings | {"state": state.ctypes.data, "first block": blocks.start}
        settings["steps"] *= not words.get("is replay")  # a replay has a budget of its own
        x, y, _ = axes(self._call.block)
        inputs = {
            "settings": np.array([settings[name] for name in self.translated.settings]),
            "tid.x": _NUMBERS % x, "tid.y": _NUMBERS // x % y, "tid.z": _NUMBERS // (x * y),
        }  # fmt: skip
        results = compiled.launch(len(blocks), inputs, outputs or {})
        words, fault = dict(zip(WORDS, state[: len(WORDS)].tolist(), strict=True)), None
        if words["failed block"] >= 0:
            thread = int(np.flatnonzero(row_of(state, "fault"))[0])
            site, code = divmod(int(row_of(state, "fault")[thread]), 256)
            fault = Fault(
                list(FAULTS)[code - 1], site, thread, words["failed block"],
                int(row_of(state, "fault address")[thread]), words["other stamp"],
                words["block start"],
            )  # fmt: skip
        return Ending(fault, words, results)

    def error(self, fault: Fault) -> KernelError:
        sites = self.translated.sites
        site, other = sites[fault.site], sites[ordering.site_of(fault.other)]
        is_near = fault.other >> ordering.TIME_SHIFT >= fault.block_start
        thread = fault.other & ordering.THREAD_MASK
        rival = "a copy" if thread == ordering.COPY_ENGINE else f"thread {thread}"
        missing = (
            "no `__syncwarp()` or barrier"
            if thread // WARP == fault.thread // WARP
            else "no barrier"
        )
        if fault.cause == "bounds" and self._is_from_table(fault.address):
            cause = "the simulator cannot follow a pointer that is loaded from an array"
            return UnsupportedError(cause, site.location)
        place, bounds = self._place(fault, site.region)
        cause = FAULTS[fault.cause].format(
            action=site.action, place=place, bounds=bounds, other_action=other.action,
            other=f"{rival} of {'the same' if is_near else 'another'} block",
            missing=missing if is_near else "no lock or flag of atomics, with its fence,",
        )  # fmt: skip
        subject = "a bulk copy" if site.is_bulk else f"thread {fault.thread}"
        subject = "" if fault.cause in ("steps", "deadlock") else f"{subject} of "
        kind = UnsupportedError if fault.cause.startswith("lacks") else KernelError
        error = kind(f"{subject}block {fault.block} {cause}", site.location, other.location)
        error.title = _TITLES.get(fault.cause, error.title)
        return error

    def _is_from_table(self, address: int) -> bool:
        """Whether an argument holds a host's address a little below it."""
        if not origin(len(self.regions), True) <= address < 1 << 48:
            return False
        arrays = (one.array.reshape(-1).view(np.uint8) for one in self._call.by_slot.values())
        tables = (array[: len(array) & -8].view(np.int64) for array in arrays)
        return any(((words <= address) & (words > address - 2**32)).any() for words in tables)

    def _place(self, fault: Fault, number: int) -> tuple[str, str]:
        """A fault of bounds or alignment has the kernel's address, and the others the host's."""
        is_hosts = fault.cause not in ("bounds", "alignment")

        def offset(region: Region) -> int:
            at = fault.address - (region.start if is_hosts else region.origin)
            return at - region.stride * fault.thread if is_hosts else at

        def distance(region: Region) -> int:
            return max(-offset(region), offset(region) - region.size + 1, 0)

        named = [region for region in self.regions if region.name]
        region = self.regions[number] if number > 0 else min(named, key=distance, default=None)
        if not region or (number <= 0 and distance(region) >= min(abs(fault.address), 1 << 38)):
            return "memory", ", at an address that is in no array"
        place = f"byte {offset(region):,} of {region.name}"
        return place, f": {place}, which has {region.size:,} bytes"


def _bytes_of(
    given: Pointer | Struct | int, size: int, position: int, origins: dict[Slot, int]
) -> bytes:
    """An argument, in whole words of 8 bytes."""
    if isinstance(given, Struct):
        data = bytearray(given.data)
        for at, pointer in given.pointers.items():
            data[at : at + 8] = (origins[position, at] + pointer.offset).to_bytes(8, "little")
    else:
        number = origins[position] + given.offset if isinstance(given, Pointer) else given
        data = bytearray((int(number) % 2**64).to_bytes(8, "little"))
    if len(data) < size:
        raise KernelError(f"argument {position} has {len(data)} bytes, and its parameter {size}")
    return bytes(data + bytes(-len(data) % 8))


def _plain_name(variable: Variable) -> str:
    """A C++ name ends in its length and the identifier."""
    if variable.space == "local":
        return "its local memory"
    name = variable.name
    if name.startswith("_Z"):
        tails = (name[start:] for start in range(len(name)))
        name = next((tail for tail in tails if name.endswith(f"{len(tail)}{tail}")), name)
    return f"`{name}`" + (", the dynamic shared memory" if variable.size is None else "")
