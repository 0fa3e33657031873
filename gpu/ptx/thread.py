"""What the translation of an instruction can reach: registers, this run's settings, and faults."""

from __future__ import annotations

import math
from typing import NamedTuple, Protocol

from ulpgate.approximations.codegen.ir import Buffer, Builder, Type, Value
from ulpgate.gpu.ptx.kernel import (
    MAX_THREADS,
    TYPE_BITS,
    WARP,
    Address,
    Immediate,
    Kernel,
    Location,
    Operand,
    Parameter,
    Register,
    Special,
    UnsupportedError,
    Variable,
)
from ulpgate.gpu.ptx.ordering import MAX_SITES
from ulpgate.gpu.ptx.parser import code_of
from ulpgate.gpu.ptx.state import State
from ulpgate.gpu.ptx.table import Step, as_type
from ulpgate.gpu.ptx.transfers import origin

# What is read where a GPU would give anything: 3.4e38 as an f32 or a bf16, and NaN as an f16.
UNDEFINED = 0x7F7F7F7F
SHARED_START = 1024  # a GPU keeps the shared memory below this for itself

# Cooperative groups reach these through registers that the user's source never names.
_FEATURES = {"envreg": "barriers across a grid", "reserved_smem_offset": "tiles of over 32 threads"}


class Site(NamedTuple):
    """A place where a run can fail. `action` is a verb, such as `reads`, or all that went wrong."""

    location: Location | None
    action: str = ""
    region: int = 0  # that it reaches, if above 0
    is_bulk: bool = False
    is_decisive: bool = False  # a read whose value is sure to be used


def address_of_variable(variables: list[Variable], wanted: Variable) -> int:
    """Shared addresses are a GPU's, since descriptors and swizzles take them apart.

    Static arrays come first, and all dynamic ones start at one place.
    """
    if wanted.space != "shared":
        return origin(1 + variables.index(wanted), False)
    end = SHARED_START
    for variable in variables:
        if variable.space == "shared" and variable.size is not None:
            end += -end % (1024 if variable.size >= 1024 else 128)
            if variable is wanted:
                return end
            end += variable.size
    return end + -end % 1024


class Machine:
    """One translation's state. `kept` has the registers that outlive a stretch of code."""

    def __init__(self, kernel: Kernel, variables: list[Variable], arch: int) -> None:
        self.variables, self.arch, self.builder = variables, arch, Builder()
        self.settings: dict[str, int] = {}  # the words of the input `settings`
        self.sites = [Site(None)]
        self.exchanges: dict[str, int] = {}  # a number for each form of warp instruction
        self.kept: set[Register] = set()
        self._homes: dict[Register, Buffer] = {}
        self.state = State(self.setting("state"))
        most = min(math.prod(kernel.required_block or [kernel.most_threads]), MAX_THREADS)
        self._most_lanes = most + -most % WARP
        # A count that is known now saves each loop its test of the bounds.
        is_known = kernel.required_block is not None
        self.lanes = self.state.const(self._most_lanes) if is_known else self.state["lanes"]

    def setting(self, name: str) -> Value:
        slot = self.settings.setdefault(name, len(self.settings))
        return self.builder.load(self.builder.buffer("settings", "i64"), slot)

    def home(self, register: Register) -> Buffer:
        if register not in self._homes:
            type: Type = "i64" if register.bits == 64 else "i32"
            self._homes[register] = self.builder.scratch(type, self._most_lanes)
        return self._homes[register]

    def site(self, site: Site) -> int:
        if len(self.sites) >= MAX_SITES:
            raise UnsupportedError(f"the kernel has over {MAX_SITES:,} accesses and checks")
        self.sites.append(site)
        return len(self.sites) - 1


class Collective(Protocol):
    """An instruction whose results the threads of a warp or warpgroup compute together."""

    def post(self, threads: Threads, step: Step, on: Value) -> None:
        """Stores each thread's sources. Threads far from any that take part may be skipped."""

    def combine(self, machine: Machine) -> None:
        """Runs once for the block, after all threads have posted."""

    def collect(self, threads: Threads, step: Step) -> list[Value]:
        """The values of each thread's targets."""


class Threads:
    """Some threads of a block, as the lanes of one `each`, in one stretch of straight code."""

    def __init__(self, machine: Machine, index: Value, active: Value) -> None:
        self.machine, self.builder = machine, machine.builder
        self.index, self.active = index, active
        self.number = index.to("i32")
        self.written: dict[Register, Value] = {}
        self._loaded: dict[Register, Value] = {}
        self._site = self.builder.const(0, "i32")

    def address_of(self, register: Register) -> Value:
        """Where a routine can write 32 bits of each thread's register."""
        return self.builder.address(self.machine.home(register)) + self.index * 4

    def fetch(self, operand: Operand, type: str) -> Value:
        machine, builder = self.machine, self.builder
        if isinstance(operand, Register):
            held = self.written.get(operand, self._loaded.get(operand))
            if held is None:
                held = self._loaded[operand] = builder.load(machine.home(operand), self.index)
            return ~as_type(held, "pred") if operand.negated else held
        if isinstance(operand, Immediate):
            bits = max(TYPE_BITS[type], 32)
            code = (code_of(operand, type) ^ 2 ** (bits - 1)) - 2 ** (bits - 1)
            return builder.const(code, "i64" if bits == 64 else "i32")
        if isinstance(operand, Variable):
            return builder.const(address_of_variable(machine.variables, operand), "i64")
        if isinstance(operand, Special):
            return self._special(operand.name[1:])
        if isinstance(operand, Address) and isinstance(parameter := operand.base, Parameter):
            word, byte = divmod(operand.offset, 8)
            if operand.offset not in range(parameter.size) or 8 * byte + TYPE_BITS[type] > 64:
                raise ValueError("this is no part of the parameter")
            return machine.setting(f"parameter {parameter.position} {word}") >> 8 * byte
        if isinstance(operand, Address):
            base = self.fetch(operand.base, "u64")
            is_wide = base.type.endswith("64")
            return as_type(base, "u64" if is_wide else "u32") + operand.offset
        raise TypeError("this is no value")

    def _special(self, name: str) -> Value:
        machine, lane = self.machine, self.number & WARP - 1
        group, _, axis = name.partition(".")
        if group in ("ntid", "nctaid") and axis in ("x", "y", "z"):
            return machine.setting(name)
        if group == "tid" and axis in ("x", "y", "z"):
            return self.builder.load(self.builder.buffer(name, "i32"), self.index)
        if group == "ctaid" and axis in ("x", "y", "z"):
            number = machine.state["block"]
            for before in "xyz"[: "xyz".index(axis)]:
                number = number / machine.setting(f"nctaid.{before}")
            return number % machine.setting(f"nctaid.{axis}")
        if name in ("dynamic_smem_size", "filler"):
            return machine.setting(name)
        if name == "globaltimer":  # libcu++ backs off by it while it waits
            return machine.state["steps"]
        own = self.builder.const(1, "i32") << lane
        known = {
            "laneid": lane, "warpid": self.number >> 5, "lanemask_eq": own, "lanemask_lt": own - 1,
            "lanemask_le": own * 2 - 1, "lanemask_ge": -own, "lanemask_gt": own * -2,
        }  # fmt: skip
        if name not in known:
            feature = _FEATURES.get(name.rstrip("_0123456789"), f"the register `%{name}`")
            raise UnsupportedError(f"the simulator lacks {feature}")
        return known[name]

    def write(self, register: Register, value: Value, guard: Value | None) -> None:
        if value.type == "i64" and register.bits < 64:
            value = value.to("i32")
        if guard is not None:
            type = "pred" if register.bits == 1 else f"b{max(register.bits, 32)}"
            value = guard.select(as_type(value, type), as_type(self.fetch(register, type), type))
        self.written[Register(register.name, register.bits)] = value

    def fail(self, test: Value, site: Site) -> None:
        self._site = (test & self._site.eq(0)).select(self.machine.site(site), self._site)

    def finish(self) -> None:
        """Stores the registers that later code reads, and reports the first fault."""
        machine, builder = self.machine, self.builder
        for register, value in self.written.items():
            if register in machine.kept:
                if value.type == "bool":
                    value = value.select(builder.const(1, "i32"), 0)
                word = as_type(value, f"b{max(register.bits, 32)}")
                builder.store(machine.home(register), self.index, word)
        if not self._site.holds(0):
            machine.state.fail(self._site.ne(0), "stated", self._site, self.index)
