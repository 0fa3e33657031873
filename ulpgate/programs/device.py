"""The simulated device: it runs each launch, and remembers what the launches were."""

import ctypes
import linecache
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ulpgate.cpu.backend import CpuBackend
from ulpgate.cpu.environment import default_environment
from ulpgate.gpu.ptx.blame import Tracker
from ulpgate.gpu.ptx.kernel import Call, Kernel, KernelError, Location, Pointer, Slot
from ulpgate.gpu.ptx.simulator import MAX_SHARED, Outcome, Simulator

# Repeated, these bytes are NaN, and large numbers that would win a maximum and a minimum.
FILLERS = 0xFF, 0x7B, 0xFB
LineText = Callable[[Location], str]


class Model(NamedTuple):
    """A card of one architecture, as the CUDA Programming Guide and its data sheet give it."""

    name: str
    multiprocessors: int
    threads_per_multiprocessor: int
    memory: int


MODELS = {
    80: Model("Simulated NVIDIA A100", 108, 2048, 80 << 30),
    89: Model("Simulated NVIDIA L40S", 142, 1536, 48 << 30),
    90: Model("Simulated NVIDIA H100", 132, 2048, 80 << 30),
}


def line_of_file(location: Location) -> str:
    return linecache.getline(location.file, location.line)


def quoted(location: Location | None, lines: LineText) -> str:
    text = " ".join(lines(location).split()) if location else ""
    return text if len(text) <= 100 else f"{text[:96]} ..."


@dataclass
class Record:
    """What code has done on a device."""

    launches: int = 0
    outcomes: dict[Outcome, None] = field(default_factory=dict)  # that it could also have had
    compilers: dict[str, None] = field(default_factory=dict)
    last_kernel: Kernel | None = None
    lines: LineText = line_of_file  # of that kernel's source


@dataclass(frozen=True, eq=False)
class SimulatedGpu:
    arch: int = 90
    outcome: Outcome = field(default_factory=Outcome)
    filler: int = FILLERS[0]  # each byte of memory that was allocated and not yet written
    checks_races: bool = True
    tracker: Tracker | None = None  # follows each launch, for blame
    record: Record = field(default_factory=Record)
    faults: list[KernelError] = field(default_factory=list, init=False)

    @property
    def model(self) -> Model:
        return MODELS[self.arch]

    @property
    def shared_per_block(self) -> int:
        """In bytes, with opting in."""
        return MAX_SHARED[self.arch]

    @default_environment()
    def launch(self, kernel: Kernel, call: Call, lines: LineText = line_of_file) -> None:
        """Raises `KernelError`, which quotes the source lines."""
        record, call = self.record, replace(call, filler=self.filler)
        record.launches, record.last_kernel, record.lines = record.launches + 1, kernel, lines
        with self.faulting(lines):
            simulator = _simulator(kernel, call.pointers, self.arch)
            record.outcomes.update(dict.fromkeys(simulator.other_outcomes()))
            if self.tracker:
                self.tracker.follow(simulator.logged_run(call, self.outcome))
            else:
                simulator.run(call, self.outcome, self.checks_races)

    @contextmanager
    def faulting(self, lines: LineText = line_of_file) -> Iterator[None]:
        """Keeps a `KernelError` in `faults`, since the code that launched may catch it."""
        try:
            yield
        except KernelError as error:
            if error not in self.faults:
                error.args = (_with_lines(error, lines),)
                error.source = quoted(error.location, lines)
                self.faults.append(error)
            raise


def _with_lines(error: KernelError, lines: LineText) -> str:
    places = {", at": error.location, "; the other is at": error.other_location}
    told = (f"{link} {at}: `{quoted(at, lines)}`" for link, at in places.items() if at)
    return "".join([str(error), *told])


@lru_cache(maxsize=64)
def _simulator(kernel: Kernel, pointers: frozenset[Slot], arch: int) -> Simulator:
    return Simulator(kernel, pointers, CpuBackend(), arch)


in_force: ContextVar[SimulatedGpu | None] = ContextVar("simulated GPU", default=None)


def current_device() -> SimulatedGpu:
    """The one in force on this thread, or else a new one."""
    return in_force.get() or SimulatedGpu()


def pointer_to(name: str, given: Any) -> Pointer:
    """To a tensor's or an array's first element. A kernel may reach all of its storage."""
    if isinstance(given, np.ndarray):
        whole = given
        while isinstance(whole.base, np.ndarray):
            whole = whole.base
        start, size, first = whole.ctypes.data, whole.nbytes, given.ctypes.data
    else:
        storage = given.untyped_storage()
        if storage.device.type != "cpu":
            raise KernelError(f"`{name}` is on a real device, which the simulator cannot reach")
        start, size, first = storage.data_ptr(), storage.nbytes(), given.data_ptr()
    memory = np.frombuffer(memoryview((ctypes.c_uint8 * size).from_address(start)), np.uint8)
    return Pointer(f"`{name}`", memory, first - start if first else 0)
