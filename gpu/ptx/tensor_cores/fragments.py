"""Which thread holds which element of a matrix, after the PTX ISA's figures."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ulpgate.approximations.numbers.formats import Array
from ulpgate.gpu.ptx.kernel import WARP


@dataclass(frozen=True, eq=False)
class Fragments:
    """`rows[thread, i]` and `columns[thread, i]` place a thread's i-th element in the matrix.

    Elements fill the thread's 32-bit registers in order, each from its low end.
    """

    rows: Array
    columns: Array
    bits: int

    def __post_init__(self) -> None:
        assert self.rows.shape == self.columns.shape
        assert self.threads in (WARP, 4 * WARP)
        assert self.rows.shape[1] * self.bits % 32 == 0, "a register is only partly filled"
        assert self.holders[0].min() >= 0, "no thread holds some element"

    @property
    def threads(self) -> int:
        return len(self.rows)

    @property
    def registers(self) -> int:
        return int(self.rows.shape[1]) * self.bits // 32

    @cached_property
    def holders(self) -> tuple[Array, Array]:
        """For each row and column, the first thread that holds it, and as which element."""
        found = np.full((self.rows.max() + 1, self.columns.max() + 1), self.rows.size)
        places = np.arange(self.rows.size).reshape(self.rows.shape)
        np.minimum.at(found, (self.rows, self.columns), places)
        thread, element = np.divmod(found, self.rows.shape[1])
        return np.where(found < self.rows.size, thread, -1), element

    def place_of(self, thread: int, register: int, byte: int) -> tuple[int, int]:
        """The row and column of what a register holds. Each group of a block is laid out alike."""
        at = thread % self.threads, (register * 32 + byte * 8) // self.bits
        return int(self.rows[at]), int(self.columns[at])

    def holder_of(self, row: int, column: int, neighbour: int) -> tuple[int, int, int]:
        """The thread, register and first byte, in the group that a given thread is in."""
        thread, element = (int(found[row, column]) for found in self.holders)
        return neighbour - neighbour % self.threads + thread, *divmod(element * self.bits // 8, 4)

    def transposed(self) -> Fragments:
        return Fragments(self.columns, self.rows, self.bits)

    def with_tiles_transposed(self) -> Fragments:
        """Of a stack of 8x8 matrices."""
        return Fragments(self.rows // 8 * 8 + self.columns, self.rows % 8, self.bits)

    def repeated(self, registers: int) -> Fragments:
        copies = registers // self.registers
        return Fragments(np.tile(self.rows, copies), np.tile(self.columns, copies), self.bits)


def in_tiles(rows: int, columns: int, bits: int, run: int) -> Fragments:
    """Every operand that is in registers, with B taken as n by k.

    A tile has 8 rows. Four neighbouring lanes share a row, each with `run` consecutive elements.
    Tiles follow one another down the matrix, and then across.
    """
    lane, element = np.indices((WARP, rows * columns // WARP))
    across, down = np.divmod(element // run, rows // 8)
    return Fragments(down * 8 + lane // 4, (across * 4 + lane % 4) * run + element % run, bits)


def in_runs(rows: int, columns: int, bits: int, run: int, threads: int = WARP) -> Fragments:
    """A matrix as it is loaded: threads take turns at runs of a row, and spare ones start over."""
    runs = rows * columns // run
    thread, element = np.indices((threads, -(-runs // threads) * run))
    place = (element // run * threads + thread) % runs * run + element % run
    return Fragments(place // columns, place % columns, bits)


def in_shared(rows: int, bits: int, threads: int, is_k_major: bool) -> Fragments:
    """A `wgmma` operand, whose rows have 32 bytes. Each 16 runs of 16 bytes make 8 of its rows.

    Threads read them backward. Were each to read what it had written, no barrier would be missed.
    """
    if is_k_major:
        runs = in_runs(rows, 256 // bits, bits, 128 // bits, threads)
        return Fragments(runs.rows[::-1], runs.columns[::-1], bits)
    stack = in_runs(2 * rows, 8, bits, 8, threads)
    return Fragments((stack.rows // 16 * 8 + stack.columns)[::-1], stack.rows[::-1] % 16, bits)
