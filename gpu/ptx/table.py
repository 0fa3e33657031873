"""The table of instructions that compute, and how their operands are read.

A register holds an integer of the IR: i64, or i32 for anything narrower, whose upper bits mean
nothing. A predicate is a bool. The result of f32 or f64 arithmetic stays a float until its bits
are wanted.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, TypeVar

from ulpgate.approximations.codegen.ir import Builder, Value
from ulpgate.gpu.ptx.kernel import TYPE_BITS, Instruction, Operand, UnsupportedError

FLOATS = "f16 f16x2 bf16 bf16x2 f32 f64"
Meaning = TypeVar("Meaning", bound=Callable[..., Any])
# By opcode: each form that it takes, and what that means.
TABLE: dict[str, list[tuple[str, Callable[..., Value | Sequence[Value]]]]] = {}


def instruction(opcodes: str, *forms: str) -> Callable[[Meaning], Meaning]:
    """Adds rows. A meaning takes a `Step` and the sources, and gives the targets' values."""

    def add(meaning: Meaning) -> Meaning:
        for opcode in opcodes.split():
            TABLE.setdefault(opcode, []).extend((form, meaning) for form in forms)
        return meaning

    return add


@cache
def matches(modifiers: tuple[str, ...], form: str) -> bool:
    """In a form such as `rn|rz ftz? f16|bf16 f32`, each slot takes one modifier, or with `?` none.

    As in ptxas, only the types must come in order.
    """
    words = sorted(modifiers, key=lambda word: word in TYPE_BITS)
    for slot in form.split():
        choices = slot.removesuffix("?").split("|")
        found = [
            word for word in (words[:1] if choices[0] in TYPE_BITS else words) if word in choices
        ]
        if found:
            words.remove(found[0])
        elif not slot.endswith("?"):
            return False
    return not words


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
        return next(
            (word for word in self.instruction.modifiers if word in re.split("[ |]", modifiers)), ""
        )

    def integer(self, operand: Operand, type: str = "") -> Value:
        """An operand's bits, extended as its type says."""
        type = type or self.type
        return as_type(self.fetch(operand, type), type)

    def results(self) -> Sequence[Value]:
        for form, meaning in TABLE.get(self.opcode, []):
            if matches(self.instruction.modifiers, form):
                results = meaning(self, *self.instruction.sources)
                return [results] if isinstance(results, Value) else results
        raise lacking(self.instruction)

    def of_type(self, type: str) -> Step:
        """The same instruction, with this one type in place of its own."""
        others = [word for word in self.instruction.modifiers if word not in TYPE_BITS]
        return replace(self, instruction=replace(self.instruction, modifiers=(*others, type)))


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
