"""The table of instructions that compute, and how their operands are read.

A register holds an integer of the IR: i64, or i32 for anything narrower, whose upper bits mean
nothing. A predicate is a bool. The result of f32 or f64 arithmetic stays a float until its bits
are wanted.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from ulpgate.approximations.codegen.ir import Builder, Value
from ulpgate.gpu.ptx.kernel import TYPE_BITS, Instruction, Operand, UnsupportedError

FLOATS = "f16 f16x2 bf16 bf16x2 f32 f64"
INTEGERS = " ".join(name for name in TYPE_BITS if name[0] in "bsu" and name[1].isdigit())
ROUNDINGS = "rn rz rm rp"
Meaning = TypeVar("Meaning", bound=Callable[..., Any])


class Row(NamedTuple):
    meaning: Callable[..., Value | Sequence[Value]]
    modifiers: frozenset[str]


# By opcode and last type.
TABLE: dict[tuple[str, str], Row] = {}


def instruction(opcodes: str, types: str, modifiers: str = "") -> Callable[[Meaning], Meaning]:
    """Adds rows. A meaning takes a `Step` and the sources, and gives the targets' values."""

    def add(meaning: Meaning) -> Meaning:
        row = Row(meaning, frozenset(modifiers.split()))
        TABLE.update({(opcode, type): row for opcode in opcodes.split() for type in types.split()})
        return meaning

    return add


def lacking(made: Instruction) -> UnsupportedError:
    return UnsupportedError(f"the simulator lacks the instruction `{made}`", made.location)


@dataclass(frozen=True)
class Step:
    """One instruction being translated."""

    instruction: Instruction
    builder: Builder
    fetch: Callable[[Operand, str], Value]  # as a register would hold it
    choice: Callable[[str], Value]  # of this run, in something that PTX leaves open
    fail: Callable[[Value, str], None] = lambda test, cause: None  # a fault, where a test holds

    @property
    def opcode(self) -> str:
        return self.instruction.opcode

    @property
    def type(self) -> str:
        return self.instruction.types[-1]

    @property
    def bits(self) -> int:
        return TYPE_BITS[self.type]

    def has(self, modifier: str) -> bool:
        return modifier in self.instruction.modifiers

    def which(self, modifiers: str) -> str:
        """The first of the instruction's modifiers that is among these, or nothing."""
        return next((word for word in self.instruction.modifiers if word in modifiers.split()), "")

    def integer(self, operand: Operand, type: str = "") -> Value:
        """An operand's bits, extended as its type says."""
        type = type or self.type
        return as_type(self.fetch(operand, type), type)

    def results(self) -> Sequence[Value]:
        made = self.instruction
        row = TABLE.get((made.opcode, self.type)) if made.types else None
        if not row or not set(made.modifiers) - set(made.types) <= row.modifiers:
            raise lacking(made)
        results = row.meaning(self, *made.sources)
        return [results] if isinstance(results, Value) else results


def as_type(held: Value, type: str) -> Value:
    if held.type == "f32":  # a GPU's f32 arithmetic gives only this NaN
        held = held.is_nan().select(0x7FFFFFFF, held.bits())
    elif held.type == "f64":
        held = held.bits()
    bits = TYPE_BITS[type]
    if bits == 1:
        return held if held.type == "bool" else held.ne(0)
    if bits == 64:
        return widened(held, signed=False)
    held = held.to("i32")
    if bits == 32:
        return held
    return held << (32 - bits) >> (32 - bits) if type[0] == "s" else held & (2**bits - 1)


def widened(value: Value, signed: bool) -> Value:
    return value.to("i64") if signed or value.type == "i64" else value.to("i64") & 0xFFFFFFFF


def shifted_right(value: Value, count: Value | int) -> Value:
    """With zeros coming in."""
    return value.builder.apply("lshr", value, count)


def is_below(a: Value, b: Value | int) -> Value:
    """As unsigned integers."""
    least = -(2**63) if a.type == "i64" else -(2**31)
    return (a ^ least) < (b ^ least)
