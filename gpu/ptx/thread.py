"""What the translation of an instruction can reach: registers, this run's settings, and faults."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from ulpgate.approximations.codegen.ir import Buffer, Builder, Type, Value
from ulpgate.gpu.ptx.kernel import (
    MAX_THREADS,
    TYPE_BITS,
    WARP,
    Address,
    Immediate,
    Location,
    Operand,
    Parameter,
    Register,
    Special,
    UnsupportedError,
    Variable,
)
from ulpgate.gpu.ptx.parser import code_of
from ulpgate.gpu.ptx.table import Step, as_type

# The words of the output `status`. The first three place the first fault, if there was one.
STATUS = ("site", "block", "stuck", "steps", "phase", "waiting", "barrier", "logged")
# What is read where a GPU would give anything: 3.4e38 as an f32 or a bf16, and NaN as an f16.
UNDEFINED = 0x7F7F7F7F
FaultKind = Literal["bounds", "alignment", "race", "barrier", "steps", "trap", "other"]
SHARED_START = 1024  # a GPU keeps the shared memory below this for itself


class Site(NamedTuple):
    """A place where a run can fail, and how. `action` is a verb, such as `reads`."""

    kind: FaultKind
    location: Location | None
    action: str = ""
    region: int | None = None


def origin(region: int, is_argument: bool) -> int:
    """A region's first address. Those of variables fit in 32 bits, as shared addresses must."""
    return region << (40 if is_argument else 22)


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


@dataclass
class Machine:
    """One translation's state. Region 0 is nowhere; then come variables, and then arguments."""

    variables: list[Variable]
    builder: Builder = field(default_factory=Builder)
    settings: dict[str, int] = field(default_factory=dict)  # the words of the input `settings`
    sites: list[Site] = field(default_factory=list)  # a fault's number is 1 for the first
    _homes: dict[object, Buffer] = field(default_factory=dict)

    def setting(self, name: str) -> Value:
        slot = self.settings.setdefault(name, len(self.settings))
        return self.builder.load(self.builder.buffer("settings", "i64"), slot)

    def status(self, name: str) -> Value:
        return self.builder.load(self.builder.buffer("status", "i64", "output"), STATUS.index(name))

    def set_status(self, name: str, value: Value | int) -> None:
        self.set_word(self.builder.buffer("status", "i64", "output"), STATUS.index(name), value)

    def set_word(self, buffer: Buffer, index: Value | int, value: Value | int) -> None:
        at, word = self.builder.alike(index, value, self.builder.block)[:2]
        self.builder.store(buffer, at, word)

    def per_thread(self, key: object, type: Type) -> Buffer:
        if key not in self._homes:
            self._homes[key] = self.builder.scratch(type, MAX_THREADS)
        return self._homes[key]

    def site(self, site: Site) -> int:
        self.sites.append(site)
        return len(self.sites)

    def fail_block(self, test: Value, site: Site) -> None:
        with self.builder.when(test & self.status("site").eq(0)):
            self.set_status("site", self.site(site))
            self.set_status("block", self.block_number())
            self.set_status("stuck", self.status("waiting"))

    def block_number(self) -> Value:
        block = self.builder.block
        return self.setting("atomics").ne(0).select(self.setting("blocks") - 1 - block, block)

    def region_of(self, variable: Variable) -> int:
        return 1 + self.variables.index(variable)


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
        self._address = self.builder.const(0, "i64")

    def _home(self, register: Register) -> Buffer:
        return self.machine.per_thread(register, "i64" if register.bits == 64 else "i32")

    def fetch(self, operand: Operand, type: str) -> Value:
        machine, builder = self.machine, self.builder
        if isinstance(operand, Register):
            held = self.written.get(operand, self._loaded.get(operand))
            if held is None:
                held = self._loaded[operand] = builder.load(self._home(operand), self.index)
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
            if not 0 <= operand.offset < 8:
                raise UnsupportedError("the simulator lacks parameters of more than 8 bytes")
            return machine.setting(f"parameter {parameter.position}") >> 8 * operand.offset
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
            number = machine.block_number()
            for before in "xyz"[: "xyz".index(axis)]:
                number = number / machine.setting(f"nctaid.{before}")
            return number % machine.setting(f"nctaid.{axis}")
        if name == "dynamic_smem_size":
            return machine.setting(name)
        own = self.builder.const(1, "i32") << lane
        known = {
            "laneid": lane, "warpid": self.number >> 5, "lanemask_eq": own, "lanemask_lt": own - 1,
            "lanemask_le": own * 2 - 1, "lanemask_ge": -own, "lanemask_gt": own * -2,
        }  # fmt: skip
        if name not in known:
            raise UnsupportedError(f"the simulator lacks the register `%{name}`")
        return known[name]

    def write(self, register: Register, value: Value, guard: Value | None) -> None:
        if guard is not None:
            type = "pred" if register.bits == 1 else f"b{max(register.bits, 32)}"
            value = guard.select(as_type(value, type), as_type(self.fetch(register, type), type))
        self.written[Register(register.name, register.bits)] = value

    def fail(self, test: Value, site: Site, address: Value | None = None) -> None:
        first = test & self._site.eq(0)
        self._site = first.select(self.machine.site(site), self._site)
        if address is not None:
            self._address = first.select(address, self._address)

    def finish(self, kept: set[Register]) -> None:
        """Stores the registers that later code reads, and reports the first fault."""
        machine, builder = self.machine, self.builder
        for register, value in self.written.items():
            if register in kept:
                if value.type == "bool":
                    value = value.select(builder.const(1, "i32"), 0)
                word = as_type(value, f"b{max(register.bits, 32)}")
                builder.store(self._home(register), self.index, word)
        if self._site.op == "const":
            return
        failed = self._site.ne(0) & self.active
        with builder.when(failed & machine.status("site").eq(0)):
            for name, value in (("site", self._site.to("i64")), ("address", self._address)):
                builder.store(builder.buffer(f"fault {name}", "i64", "output"), self.index, value)
            machine.set_status("site", -1)  # each thread's own is in those outputs
            machine.set_status("block", machine.block_number())
