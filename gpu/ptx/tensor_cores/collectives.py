"""Operations on registers of a whole warp or warpgroup.

Each thread posts its operands, one program works on those of a group, and each thread collects
its results. That program is compiled once for each form of instruction, apart from any kernel.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ulpgate.approximations.codegen.ir import Buffer, Builder, Permutation, Program, Value
from ulpgate.approximations.numbers.formats import Array
from ulpgate.gpu.ptx.kernel import MAX_THREADS, WARP, leaves
from ulpgate.gpu.ptx.table import Step
from ulpgate.gpu.ptx.tensor_cores import arithmetic
from ulpgate.gpu.ptx.tensor_cores.arithmetic import Adder, Factor
from ulpgate.gpu.ptx.tensor_cores.fragments import Fragments
from ulpgate.gpu.ptx.thread import Machine, Threads

# Words from one register's row to the next. A power of two would put all rows in one cache set.
_PITCH = MAX_THREADS + WARP
_BUFFERS = ("present", "operands", "results")
_INCOMPLETE = MAX_THREADS  # the word of `present` that says that some group lacked a thread


def _pieces(fragments: Fragments) -> Array:
    """Where each row and column lies among posted registers, counted in elements."""
    thread, element = fragments.holders
    register, part = np.divmod(element, 32 // fragments.bits)
    return np.asarray((register * _PITCH + thread) * (32 // fragments.bits) + part)


def _scatter(
    source: Buffer, pieces: Array, target: Fragments, at: Value, start: Value | int
) -> None:
    """Writes results. `pieces` has the place in `source` of each row and column."""
    builder = at.builder
    results = builder.buffer("results", "i32", "output")
    wanted = pieces[target.rows, target.columns].reshape(WARP, target.registers, -1)
    for register in range(target.registers):
        order = Permutation(
            results, source, target.bits, tuple(wanted[:, register].ravel().tolist())
        )
        builder.permute(order, at + register * _PITCH, start)


class MatrixOperation(ABC):
    threads = WARP  # that work together

    @property
    @abstractmethod
    def registers(self) -> tuple[int, int]:
        """How many each thread posts, and how many it collects."""

    @abstractmethod
    def _work(self, first: Value) -> None:
        """For the group that starts at this thread."""

    @cached_property
    def _program(self) -> Program:
        builder = Builder()
        present, seen = builder.buffer("present", "i32", "output"), builder.scratch("i32", 2)
        slots = [builder.const(slot, "i64") for slot in (0, 1, _INCOMPLETE)]
        no, yes = builder.const(0, "i32"), builder.const(1, "i32")
        first = builder.block * self.threads
        for slot in slots[:2]:
            builder.store(seen, slot, no)
        with builder.each(self.threads) as thread:
            flag = builder.load(present, thread + first)
            for value in (0, 1):
                with builder.when(flag.eq(value)):
                    builder.store(seen, slots[value], yes)
            builder.store(present, thread + first, no)
        with builder.when(builder.load(seen, 1).ne(0)):
            with builder.when(builder.load(seen, 0).ne(0)):
                builder.store(present, slots[2], yes)
            self._work(first)
        return builder.finish()

    def _buffers(self, builder: Builder) -> dict[str, Buffer]:
        sizes = zip(_BUFFERS, (1, *self.registers), strict=True)
        return {
            name: builder.scratch("i32", rows * _PITCH, f"{name} {rows}") for name, rows in sizes
        }

    def post(self, threads: Threads, step: Step, on: Value) -> None:
        builder, buffers = step.builder, self._buffers(step.builder)
        builder.store(buffers["present"], threads.index, on.select(builder.const(1, "i32"), 0))
        for row, source in zip(
            range(self.registers[0]), leaves(step.instruction.sources), strict=True
        ):
            builder.store(
                buffers["operands"], threads.index + row * _PITCH, step.integer(source, "b32")
            )

    def combine(self, machine: Machine) -> None:
        groups = (machine.setting("threads") + (self.threads - 1)) / self.threads
        machine.builder.launch(self._program, groups, self._buffers(machine.builder))

    def collect(self, threads: Threads, step: Step) -> list[Value]:
        builder, buffers = step.builder, self._buffers(step.builder)
        group = "warp" if self.threads == WARP else "warpgroup"
        step.fail(
            builder.load(buffers["present"], _INCOMPLETE).ne(0),
            f"runs a matrix instruction that needs its whole {group}, and some threads do not",
        )
        rows = range(self.registers[1])
        return [builder.load(buffers["results"], threads.index + row * _PITCH) for row in rows]


@dataclass(frozen=True, eq=False)
class Rearrangement(MatrixOperation):
    """One matrix passes from one layout to another."""

    source: Fragments
    target: Fragments

    @property
    def registers(self) -> tuple[int, int]:
        return self.source.registers, self.target.registers

    def source_of(self, thread: int, register: int, byte: int) -> tuple[int, int, int]:
        """The thread, register and byte that a byte of a result was."""
        place = self.target.place_of(thread, register, byte)
        holder, register, first = self.source.holder_of(*place, thread)
        return holder, register, first + byte % (self.source.bits // 8)

    def _work(self, first: Value) -> None:
        operands = first.builder.buffer("operands", "i32")
        _scatter(operands, _pieces(self.source), self.target, first, first)


@dataclass(frozen=True, eq=False)
class Product(MatrixOperation):
    """D = A B + C. Each warp has its own A, C and D, and all in a group share B, as n by k."""

    a: Fragments
    b: Fragments
    c: Fragments
    d: Fragments
    types: tuple[str, ...]  # of A, B, C and D
    adder: Adder
    saturates: bool

    def __post_init__(self) -> None:
        (m, k), (n, other_k), *sums = (_pieces(x).shape for x in (self.a, self.b, self.c, self.d))
        assert [other_k, *sums] == [k, (m, n), (m, n)]

    @property
    def threads(self) -> int:  # type: ignore[override]
        return self.b.threads

    @property
    def registers(self) -> tuple[int, int]:
        return self.a.registers + self.b.registers + self.c.registers, self.d.registers

    def terms_of(
        self, thread: int, register: int, byte: int
    ) -> Iterator[tuple[str, int, int, int]]:
        """A result's addend and then its factors in pairs: the type, thread, register and byte."""
        row, column = self.d.place_of(thread, register, byte)
        steps = range(self.a.holders[0].shape[1])
        factors = [item for k in steps for item in ((0, row, k), (1, column, k))]
        operands, starts = (
            (self.a, self.b, self.c),
            (0, self.a.registers, self.a.registers + self.b.registers),
        )
        for which, *place in [(2, row, column), *factors]:
            holder, register, byte = operands[which].holder_of(place[0], place[1], thread)
            yield self.types[which], holder, starts[which] + register, byte

    def _work(self, first: Value) -> None:
        """The lanes are the rows of D. Its columns are taken 8 at a time, as a tile."""
        builder = first.builder
        (m, k), n = _pieces(self.a).shape, len(_pieces(self.b))
        b_row, c_row = self.a.registers, self.a.registers + self.b.registers
        tile_of_d = Fragments(self.d.rows[:, : m // 4], self.d.columns[:, : m // 4], self.d.bits)
        with builder.repeat(self.threads // WARP) as warp:
            own = first + warp * WARP
            codes = _gathered(_pieces(self.a).T, self.a.bits, own)
            a = self._factors(builder, codes, self.types[0])
            with builder.repeat(n // 8) as tile:
                codes = _tile(_pieces(self.b), self.b.bits, tile, first + b_row * _PITCH)
                b = self._factors(builder, codes, self.types[1])
                sums = _tile(_pieces(self.c).T, self.c.bits, tile, own + c_row * _PITCH)
                with builder.repeat(8) as column, builder.each(m) as row:
                    pairs = [
                        (_load(a, row + step * m), _load(b, column * k + step)) for step in range(k)
                    ]
                    at = row + column * m
                    builder.store(sums, at, self._sum(pairs, builder.load(sums, at)))
                pieces = np.arange(8 * m).reshape(8, m).T * (32 // self.d.bits)
                _scatter(sums, pieces, tile_of_d, own + tile * (tile_of_d.registers * _PITCH), 0)

    def _factors(self, builder: Builder, codes: Buffer, type: str) -> tuple[Buffer, Buffer]:
        buffers = builder.scratch("f64", codes.size), builder.scratch("i32", codes.size)
        with builder.each(codes.size) as index:
            value = arithmetic.number(builder.load(codes, index), type)
            widened = "f16" if self.adder.through_fp16 and type[0] == "e" else type
            for buffer, part in zip(buffers, arithmetic.factor(value, widened), strict=True):
                builder.store(buffer, index, part)
        return buffers

    def _sum(self, pairs: arithmetic.Pairs, code: Value) -> Value:
        c_type, d_type = self.types[2:]
        if d_type == "s32":
            return arithmetic.integer_sum(pairs, code, self.saturates)
        # ptxas gives a `wmma` with two types of accumulator to the fp32 instruction.
        type = d_type if c_type == d_type else "f32"
        total = arithmetic.float_sum(self.adder, pairs, arithmetic.number(code, c_type), type)
        return arithmetic.code_of(total, d_type)


def _load(factors: tuple[Buffer, Buffer], index: Value) -> Factor:
    return Factor(*(index.builder.load(buffer, index) for buffer in factors))


def _gathered(pieces: Array, bits: int, start: Value) -> Buffer:
    """Posted elements in the order of `pieces`, each in a word of its own."""
    builder = start.builder
    codes = builder.scratch("i32", pieces.size)
    indices = tuple(pieces.repeat(32 // bits).tolist())
    builder.permute(Permutation(codes, builder.buffer("operands", "i32"), bits, indices), 0, start)
    return codes


def _tile(pieces: Array, bits: int, tile: Value, start: Value) -> Buffer:
    """Eight rows of `pieces`. All such tiles are laid out alike, so one shuffle serves."""
    tiles = pieces.reshape(-1, 8 * pieces.shape[1])
    offsets = tiles[:, 0] - tiles[0, 0]
    assert (tiles == tiles[0] + offsets[:, None]).all()
    table = tile.builder.constants(offsets * bits // 32, "i64")
    return _gathered(tiles[0], bits, start + tile.builder.load(table, tile))
