"""Reads logged runs backward, from a stored result to the floating-point operations behind it.

A byte is followed through registers, memory and other threads, until an operation made it.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ulpgate.approximations.numbers.formats import Array
from ulpgate.gpu.ptx.kernel import (
    TYPE_BITS,
    Immediate,
    Instruction,
    Location,
    Operand,
    Register,
    leaves,
)
from ulpgate.gpu.ptx.parser import code_of
from ulpgate.gpu.ptx.rounding import FORMATS, element_type
from ulpgate.gpu.ptx.simulator import Log
from ulpgate.gpu.ptx.tensor_cores.collectives import Product, Rearrangement
from ulpgate.gpu.ptx.translation import log_rows

_ARITHMETIC = frozenset({
    "add", "sub", "mul", "fma", "mad", "div", "rcp", "sqrt", "rsqrt", "ex2", "lg2", "sin", "cos",
    "tanh", "cvt", "min", "max", "neg", "abs",
})  # fmt: skip
# These may leave a float's bytes in place, as when they change its sign or its exponent.
_IN_PLACE = frozenset({"and", "or", "xor", "lop3", "add", "sub", "cvt", "copysign"})
_STORAGE: dict[str, Any] = {"f64": np.float64, "tf32": np.float32} | {
    k: v.storage for k, v in FORMATS.items()
}
_TIME_BITS, _LINE_BITS = 21, 5  # of a store's key; no access crosses a line
MAX_EVENTS = 1 << _TIME_BITS


class _Event(NamedTuple):
    """One instruction, run by some threads of a block. That block began at `start`."""

    instruction: Instruction
    active: Array
    rows: Array
    start: int


class Byte(NamedTuple):
    """Of an operand, as one thread read it at some time."""

    time: int
    thread: int
    operand: Operand
    offset: int


class Input(NamedTuple):
    """An operand's value. It is a power of two times that of `maker`, if there is one."""

    value: float
    maker: Operation | None


@dataclass(eq=False)
class Operation:
    """One floating-point result. A `dot` takes its addend, and then pairs of factors."""

    instruction: Instruction
    opcode: str
    type: str
    value: float
    time: int
    thread: int
    operands: list[tuple[float, Byte]]
    inputs: list[Input] | None = field(default=None, repr=False)


@cache
def _size(type: str) -> int:
    return int(np.dtype(_STORAGE[type]).itemsize)


def _float(bits: int, type: str) -> float:
    size = _size(type)
    return float(np.frombuffer((bits % 256**size).to_bytes(size, "little"), _STORAGE[type])[0])


def _is_arithmetic(instruction: Instruction) -> bool:
    types = instruction.types
    if isinstance(instruction.collective, Product):
        return instruction.collective.types[3] != "s32"
    return instruction.opcode in _ARITHMETIC and element_type(types[0]) in _STORAGE


class Dataflow:
    def __init__(self, logs: Sequence[Log]) -> None:
        self._events: list[_Event] = []
        self._writes: defaultdict[Operand, list[int]] = defaultdict(list)
        self._operations: dict[tuple[int, ...], Operation] = {}
        keys, threads = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
        for time, event in zip(range(MAX_EVENTS), _executed(logs), strict=False):
            self._events.append(event)
            for target in event.instruction.targets:
                self._writes[target].append(time)
            if event.instruction.opcode in ("st", "atom", "red"):
                threads.append(np.flatnonzero(event.active))
                keys.append(event.rows[-1, threads[-1]] >> _LINE_BITS << _TIME_BITS | time)
        order = np.argsort(joined := np.concatenate(keys), kind="stable")
        self._store_keys, self._store_threads = joined[order], np.concatenate(threads)[order]

    def _writers(self, operand: Operand, time: int, thread: int) -> Iterator[int]:
        """Latest first, with those whose guard was off."""
        times, start = self._writes.get(operand, []), self._events[time].start
        for at in range(bisect_left(times, time) - 1, bisect_left(times, start) - 1, -1):
            if self._events[times[at]].active[thread]:
                yield times[at]

    def _bits(self, operand: Operand, time: int, thread: int, type: str = "b64") -> int:
        if isinstance(operand, Immediate):
            return code_of(operand, type)
        for written in self._writers(operand, time, thread):
            instruction, _, rows, _ = self._events[written]
            assert isinstance(operand, Register)
            return int(rows[instruction.targets.index(operand), thread])
        return 0

    def _holds(self, test: Operand | None, time: int, thread: int) -> bool:
        negated = isinstance(test, Register) and test.negated
        return test is None or bool(self._bits(test, time, thread)) != negated

    def _read(self, place: Byte, type: str) -> tuple[float, Byte]:
        """An element that starts at a byte, and the byte that has its sign."""
        time, thread, operand, offset = place
        bits = self._bits(operand, time, thread, type if type in ("f32", "f64") else "b64")
        return _float(bits >> 8 * offset, type), place._replace(offset=offset + _size(type) - 1)

    def inputs(self, operation: Operation) -> list[Input]:
        if operation.inputs is None:
            operation.inputs = [self._input(*operand) for operand in operation.operands]
        return operation.inputs

    def _input(self, value: float, place: Byte) -> Input:
        for maker in self._makers(place):
            ours, theirs = (abs(math.frexp(x)[0]) for x in (value, maker.value))
            if ours == theirs or (math.isnan(ours) and math.isnan(theirs)):
                return Input(value, maker)
        return Input(value, None)

    def _makers(self, first: Byte) -> Iterator[Operation]:
        """The operations that a byte may come from, likeliest first."""
        waiting, seen = [first], {first}
        while waiting:
            for found in reversed(self._sources(waiting.pop())):
                if isinstance(found, Operation):
                    yield found
                elif found not in seen and isinstance(found.operand, Register):
                    seen.add(found)
                    waiting.append(found)

    def _sources(self, place: Byte) -> Sequence[Byte | Operation]:
        _, thread, register, offset = place
        for time in self._writers(register, place.time, thread):
            instruction, _, rows, _ = self._events[time]
            if self._holds(instruction.guard, time, thread):
                break
        else:
            return []
        opcode, sources = instruction.opcode, instruction.sources
        slot = instruction.targets.index(register)  # type: ignore[arg-type]
        if _is_arithmetic(instruction):
            return [self._operation(time, thread, slot, offset)]
        if isinstance(instruction.collective, Rearrangement):
            thread, slot, offset = instruction.collective.source_of(thread, slot, offset)
            return [Byte(time, thread, [*leaves(sources)][slot], offset)]
        size = TYPE_BITS[instruction.types[-1]] // 8 if instruction.types else 0
        if opcode in ("ld", "ldu") and offset < size:
            address = int(rows[-1, thread]) + slot * size + offset
            return self._stored(address, time, int(rows[slot, thread]) >> 8 * offset & 255)
        if opcode == "shfl":
            return [Byte(time, int(rows[-1, thread]), sources[0], offset)]
        if opcode == "selp":
            chosen = sources[0 if self._holds(sources[2], time, thread) else 1]
            is_float = instruction.types[0] in _STORAGE and isinstance(chosen, Immediate)
            return [
                self._operation(time, thread, 0, 0)
                if is_float
                else Byte(time, thread, chosen, offset)
            ]
        if opcode == "mov":
            parts, offset = [*leaves(sources)], slot * size // len(instruction.targets) + offset
            slot, offset = divmod(offset, max(size // len(parts), 1))
            return [Byte(time, thread, part, offset) for part in parts[slot:][:1]]
        if opcode == "prmt":
            slot, offset = divmod(self._bits(sources[2], time, thread) >> 4 * offset & 7, 4)
            return [Byte(time, thread, sources[slot], offset)]
        if opcode in ("shl", "shr"):
            offset += (
                self._bits(sources[1], time, thread) % 256 // 8 * (1 if opcode == "shr" else -1)
            )
            return [Byte(time, thread, sources[0], offset)] if 0 <= offset < size else []
        return [Byte(time, thread, source, offset) for source in sources if opcode in _IN_PLACE]

    def _stored(self, address: int, before: int, byte: int | None) -> Sequence[Byte | Operation]:
        """What a byte of memory came from. Other code may have written it, so `byte` must agree."""
        line, added = address >> _LINE_BITS << _TIME_BITS, []
        first, end = self._store_keys.searchsorted([line, line + before])
        for at in range(end - 1, first - 1, -1):
            time, thread = int(self._store_keys[at]) - line, int(self._store_threads[at])
            instruction, _, rows, _ = self._events[time]
            type, parts = (
                instruction.types[-1],
                [*leaves(instruction.sources[-1 if "cas" in instruction.modifiers else 1])],
            )
            slot, offset = divmod(address - int(rows[-1, thread]), TYPE_BITS[type] // 8)
            if not 0 <= slot < len(parts) or not self._holds(instruction.guard, time, thread):
                continue
            place, type = Byte(time, thread, parts[slot], offset), element_type(type)
            if "add" in instruction.modifiers and type in _STORAGE:
                added.append(
                    (instruction, type, place._replace(offset=offset - offset % _size(type)))
                )
            elif added:
                size = _size(added[0][1])
                return [self._total(added, place._replace(offset=offset - offset % size))]
            elif byte in (None, self._bits(parts[slot], time, thread) >> 8 * offset & 255):
                return [place]
            elif instruction.opcode == "st":
                break
        return [self._total(added, None)] if added else []

    def _total(self, added: list[tuple[Instruction, str, Byte]], start: Byte | None) -> Operation:
        """Of atomic sums, latest first. Memory that no kernel wrote is taken to start at zero."""
        held = self._input(*self._read(start, added[0][1])) if start else Input(0.0, None)
        for instruction, type, place in reversed(added):
            if (key := (*place[:2], id(place.operand), place.offset)) not in self._operations:
                term = self._input(*self._read(place, type))
                value = float(_STORAGE[type](held.value + term.value))
                self._operations[key] = Operation(
                    instruction, "add", type, value, *place[:2], [], [held, term]
                )
            total = self._operations[key]
            held = Input(total.value, total)
        return total

    def _operation(self, time: int, thread: int, slot: int, offset: int) -> Operation:
        instruction, _, rows, _ = self._events[time]
        product, opcode = instruction.collective, instruction.opcode
        type = product.types[3] if product else element_type(instruction.types[0])
        element = offset // _size(type)
        if known := self._operations.get(key := (time, thread, slot, element)):
            return known
        value = _float(int(rows[slot, thread]) >> 8 * element * _size(type), type)
        if product:
            sources = [*leaves(instruction.sources)]
            operands = [
                self._read(Byte(time, holder, sources[register], at), kind)
                for kind, holder, register, at in product.terms_of(
                    thread, slot, element * _size(type)
                )
            ]
        else:
            opcode, operands = self._scalar_operands(time, thread, element, value)
        found = Operation(
            instruction, "dot" if product else opcode, type, value, time, thread, operands
        )
        return self._operations.setdefault(key, found)

    def _scalar_operands(
        self, time: int, thread: int, element: int, value: float
    ) -> tuple[str, list[tuple[float, Byte]]]:
        instruction = self._events[time].instruction
        opcode, sources, types = instruction.opcode, instruction.sources, instruction.types
        if opcode == "selp":  # a constant for a special case stems from what was compared
            for compared in self._writers(sources[2], time, thread):
                if self._events[compared].instruction.opcode in ("setp", "testp"):
                    return opcode, self._scalar_operands(compared, thread, 0, value)[1]
                break
            return opcode, []
        if (kind := element_type(types[-1])) not in _STORAGE:
            return "constant", []
        if opcode == "cvt" and len(sources) == 2:
            sources, element = sources[1 - element :][:1], 0
        kinds = [kind] * len(sources[: 2 if opcode == "setp" else None])
        kinds[-1] = element_type(types[0]) if opcode in ("add", "sub", "fma") else kind
        operands = [
            self._read(Byte(time, thread, source, element * _size(kind)), kind)
            for source, kind in zip(sources, kinds, strict=False)
        ]
        if not instruction.fusions:
            return opcode, operands
        # The log does not say whether the sum took a product unrounded, but its value does.
        (a, b, *factors), sign = operands, -1 if opcode == "sub" else 1
        terms = a, (sign * b[0], b[1])
        readings = [(terms[0][0] + terms[1][0], opcode, [a, b])]
        for fusion, (x, place), y in zip(
            instruction.fusions, factors[::2], factors[1::2], strict=True
        ):
            x, other = x * (-1 if fusion.negated else 1) * sign**fusion.slot, terms[1 - fusion.slot]
            readings.append((x * y[0] + other[0], "fma", [(x, place), y, other]))
        return min(readings, key=lambda reading: abs(reading[0] - value))[1:]

    def written_at(self, place: Byte) -> Location | None:
        times = self._writers(place.operand, place.time, place.thread)
        return next((self._events[time].instruction.location for time in times), None)

    def maker(self, address: int) -> Operation | None:
        """Of the result that lies at a host address."""
        for found in self._stored(address, len(self._events), None):
            return found if isinstance(found, Operation) else next(self._makers(found), None)
        return None

    def before(self, operation: Operation) -> Iterator[Operation]:
        """What its thread had computed, latest first."""
        for time in range(operation.time - 1, self._events[operation.time].start - 1, -1):
            instruction, active, _, _ = self._events[time]
            if active[operation.thread] and _is_arithmetic(instruction):
                yield self._operation(time, operation.thread, 0, 0)


def _executed(logs: Sequence[Log]) -> Iterator[_Event]:
    time = start = 0
    for translated, rows in logs:
        at = 0
        while at < len(rows):
            active, number = rows[at] != 0, int(rows[at].max())
            at, start = at + 1, time if number == 1 else start
            for instruction in translated.blocks[number - 1].instructions if number else []:
                yield _Event(
                    instruction, active, rows[at : (at := at + log_rows(instruction))], start
                )
                time += 1
