"""A PTX kernel, with its calls inlined and its names resolved."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from ulpgate.approximations.numbers.formats import Array

WARP = 32
MAX_THREADS = 1024
TYPE_BITS = {
    **{f"{kind}{bits}": bits for kind in "bsu" for bits in (8, 16, 32, 64)},
    **dict.fromkeys(("e4m3", "e5m2"), 8),
    **dict.fromkeys(("f16", "bf16", "e4m3x2", "e5m2x2"), 16),
    **dict.fromkeys(("f32", "tf32", "f16x2", "bf16x2", "s16x2", "u16x2"), 32),
    **dict.fromkeys(("f64", "f32x2"), 64),
    "pred": 1,
}
_WITHOUT_TARGET = frozenset({
    "st", "red", "bra", "exit", "trap", "label", "bar", "bar.warp", "bar.arrive", "cp", "tensormap",
    "mbarrier init", "mbarrier inval", "mbarrier expect_tx", "wgmma wait_group",
})  # fmt: skip


class Location(NamedTuple):
    file: str
    line: int
    column: int = 0

    def __str__(self) -> str:
        """A reader would take a bare line for one of the kernel's own file."""
        name = self.file.rpartition("/")[2]
        is_header = name.endswith((".h", ".hpp", ".cuh", ".inc", ".inl"))
        return f"line {self.line} of {name}" if is_header else f"line {self.line}"


class KernelError(ValueError):
    """A kernel cannot be simulated, or did something that leaves it without a result.

    `other_location` is the second line of a fault that takes two, such as a race. The message
    calls it "the other".
    """

    def __init__(
        self, cause: str, location: Location | None = None, other_location: Location | None = None
    ) -> None:
        super().__init__(cause)
        self.cause, self.location, self.other_location = cause, location, other_location
        self.title = "a fault"
        self.source = ""  # the text at `location`, once a caller that has it adds it


class UnsupportedError(KernelError):
    """The kernel may be sound, but the simulator lacks something that it uses."""


@dataclass(frozen=True)
class Register:
    name: str
    bits: int  # 1 for a predicate
    negated: bool = field(default=False, compare=False)


@dataclass(frozen=True)
class Immediate:
    number: int | float
    float_bits: int = 0  # 32 or 64 where `number` is the code of a float


@dataclass(frozen=True)
class Special:
    """One of PTX's read-only registers, such as `%tid.x`."""

    name: str


@dataclass(frozen=True, eq=False)
class Variable:
    """As an operand, its address. Dynamic shared memory has no size until the launch."""

    name: str
    space: str
    size: int | None
    initial: bytes | None = b""  # None where it holds addresses


@dataclass(frozen=True)
class Parameter:
    """Of the kernel. As an operand, its value."""

    name: str
    position: int
    type: str
    size: int


@dataclass(frozen=True)
class Address:
    base: Operand
    offset: int


Operand = (
    Register | Immediate | Special | Variable | Parameter | Address | str | tuple["Operand", ...]
)


class Fusion(NamedTuple):
    """Under some `policies`, a sum takes operand `slot` as an unrounded product."""

    slot: int
    negated: bool
    policies: frozenset[int]


@dataclass(frozen=True, eq=False)
class Instruction:
    """A label's name is a string operand. A sum's `fusions` each add two factors as operands."""

    opcode: str
    modifiers: tuple[str, ...]
    operands: tuple[Operand, ...]
    guard: Register | None = None
    location: Location | None = None
    fusions: tuple[Fusion, ...] = ()
    collective: Any = None  # a `thread.Collective`, where threads compute the results together

    def __str__(self) -> str:
        return ".".join((self.opcode, *self.modifiers))

    @cached_property
    def types(self) -> list[str]:
        return [modifier for modifier in self.modifiers if modifier in TYPE_BITS]

    @cached_property
    def _has_target(self) -> bool:
        return _WITHOUT_TARGET.isdisjoint(
            {self.opcode, " ".join((self.opcode, *self.modifiers[:1]))}
        )

    @property
    def sources(self) -> tuple[Operand, ...]:
        return self.operands[1:] if self._has_target else self.operands

    @cached_property
    def targets(self) -> list[Register]:
        return list(registers_in(self.operands[:1])) if self._has_target else []

    @cached_property
    def reads(self) -> list[Register]:
        """Under a guard, a target may keep its old value."""
        kept = [self.guard, *self.targets] if self.guard else []
        return [*registers_in(self.sources), *kept]


@dataclass(frozen=True, eq=False)
class Kernel:
    name: str
    parameters: list[Parameter]
    instructions: list[Instruction]
    required_block: tuple[int, ...] | None
    most_threads: int
    static_shared: int = 0  # bytes


class Pointer(NamedTuple):
    """To `offset` bytes into a contiguous array, which the kernel may change."""

    name: str
    array: Array
    offset: int = 0


class Struct(NamedTuple):
    """A structure passed by value. The 8 bytes at each pointer's offset become its address."""

    data: bytes
    pointers: Mapping[int, Pointer] = {}


# Where a kernel is given a pointer: a parameter's position, with an offset if it is a structure.
Slot = int | tuple[int, int]


@dataclass(frozen=True)
class Call:
    """A number is given as its bits. `variables` has storage for the module's, by name in the
    PTX; the others start from their initial values."""

    arguments: Sequence[Pointer | Struct | int]
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared: int = 0
    variables: Mapping[str, Array] = field(default_factory=dict)
    filler: int = 0xFF  # each byte of a register that is read before it is written

    @property
    def pointers(self) -> frozenset[Slot]:
        return frozenset(self.by_slot)

    @property
    def by_slot(self) -> dict[Slot, Pointer]:
        found: dict[Slot, Pointer] = {}
        for position, given in enumerate(self.arguments):
            if isinstance(given, Pointer):
                found[position] = given
            elif isinstance(given, Struct):
                found |= {(position, at): pointer for at, pointer in given.pointers.items()}
        return found


def leaves(operand: Operand) -> Iterator[Operand]:
    if isinstance(operand, tuple):
        for part in operand:
            yield from leaves(part)
    else:
        yield operand.base if isinstance(operand, Address) else operand


def registers_in(operand: Operand) -> Iterator[Register]:
    return (leaf for leaf in leaves(operand) if isinstance(leaf, Register))
