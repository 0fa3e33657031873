"""The state of a launch, and the routines that work on it.

Memory accesses, barriers and their checks are routines: programs that are compiled once, apart
from any kernel. A kernel passes them the address of its state, which has single words and rows
with a word for each thread.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, wraps
from inspect import signature
from typing import Any

import numpy as np

from ulpgate.approximations.codegen.ir import Buffer, Builder, Operand, Program, Value
from ulpgate.approximations.numbers.formats import Array
from ulpgate.gpu.ptx.kernel import MAX_THREADS, WARP

WORDS = (
    *("block", "lanes", "is reversed", "steps", "most steps", "logged", "answer"),
    *("failed block", "other stamp", "barrier bits", "pending blocks", "barriers", "mbarriers"),
    *(
        "regions",
        "region count",
        "spare",
        "is checked",
        "is logged",
        "is replay",
        "junk",
        "vain waits",
    ),
    *("clock", "block start", "last barrier", "events", "marked from", "marked to", "last join"),
    *("shared history", "copies", "copy count", "suspects", "suspect slots", "suspect count"),
)
DATA_WORDS = 8  # the most that one thread moves in an access
_NARROW_ROWS = (
    *(f"data {word}" for word in range(DATA_WORDS)),
    *("position", "length", "valid length", "fault", "waits for", "site", "value", "source"),
    *("members", "reduction", "ticket", "requests"),
    *(f"{what} {kind}" for what in ("committed", "awaited") for kind in ("copy", "bulk", "wgmma")),
)
_WIDE_ROWS = (
    *("address", "host", "region", "fault address", "target", "latest event", "counter"),
    *(f"operand {slot}" for slot in range(8)),
)
PITCH = MAX_THREADS + WARP  # a power of two would put all rows in one cache set
_NARROW_START, _WIDE_START = 128, 64 + len(_NARROW_ROWS) * PITCH // 2  # in their own words
REGION = (
    "origin",
    "start",
    "size",
    "stride",
    "space",
    "cells",
    "base",
    "shift",
    "history",
    "needs",
)
SPACES = ("global", "shared", "local", "const", "param")
# Each follows "thread T of block B". `action` is the site's: a verb such as "reads", or more.
FAULTS = {
    "stated": "{action}",
    "bounds": "{action} out of bounds{bounds}",
    "alignment": "{action} {place}, which is misaligned for an access of this size",
    **dict.fromkeys(
        ("race", "raced read"),
        "{action} {place} in a race: {other} {other_action} it, and {missing} orders the two",
    ),
    "in flight": "{action} {place} while an asynchronous operation still {other_action} it: "
    "a wait is missing",
    "unwritten": "{action} {place}, which is unwritten, and the results depend on it",
    "inactive lane": "takes a value from an inactive lane, and the results depend on it",
    "deadlock": "is in a deadlock: only some of the threads that this barrier counts reach it",
    "steps": "is still in this loop after billions of steps: it may never end",
    "no mbarrier": "uses an mbarrier that is misplaced or not initialised",
    "endless wait": "waits at an mbarrier that never gets all of its arrivals and bytes",
    "extra arrival": "arrives at an mbarrier more often than its count allows",
    "bad descriptor": "uses a tensor descriptor that is invalid, or has another rank",
    "finer cells": "",  # no fault of the kernel's: the race checker starts again
    "lacks descriptor": "uses a tensor descriptor with an element stride, an interleave, a type "
    "or a swizzle that the simulator lacks",
    "lacks room": "does more between two ordered accesses than the race checker can follow",
}


def new_state() -> Array:
    return np.zeros(_WIDE_START + len(_WIDE_ROWS) * PITCH, np.int64)


def row_of(state: Array, name: str) -> Array:
    if name in _WIDE_ROWS:
        return state[_WIDE_START + _WIDE_ROWS.index(name) * PITCH :][:PITCH]
    return state.view(np.int32)[_NARROW_START + _NARROW_ROWS.index(name) * PITCH :][:PITCH]


class Record:
    """Named words of 64 bits, at a host address."""

    def __init__(self, table: Value, columns: Sequence[str], number: Value | int = 0) -> None:
        is_first = isinstance(number, int) and not number
        self.address = table if is_first else table + number * (8 * len(columns))
        self.builder, self._columns = table.builder, columns

    def address_of(self, name: str) -> Value:
        return self.address + 8 * self._columns.index(name)

    def __getitem__(self, name: str) -> Value:
        at = self.address_of(name)
        return self.builder.peek(at, 8) if at.shape else self.builder.read(at, 8)

    def __setitem__(self, name: str, value: Operand) -> None:
        self.builder.write(self.address_of(name), value, 8)


@dataclass(frozen=True)
class Row:
    buffer: Buffer
    start: int

    def __getitem__(self, thread: Value) -> Value:
        return thread.builder.load(self.buffer, thread + self.start)

    def __setitem__(self, thread: Value, value: Operand) -> None:
        builder, type = thread.builder, self.buffer.type
        value = value.to(type) if isinstance(value, Value) else builder.const(value, type)
        builder.store(self.buffer, thread + self.start, value)


class State(Record):
    def __init__(self, address: Value) -> None:
        super().__init__(address, WORDS)
        self._narrow = self.builder.buffer_at(address, "i32")
        self._wide = self.builder.buffer_at(address, "i64")

    def row(self, name: str) -> Row:
        if name in _WIDE_ROWS:
            return Row(self._wide, _WIDE_START + _WIDE_ROWS.index(name) * PITCH)
        return Row(self._narrow, _NARROW_START + _NARROW_ROWS.index(name) * PITCH)

    def address_in(self, name: str, thread: Value) -> Value:
        """Of a word in a narrow row."""
        return self.address + (thread + self.row(name).start) * 4

    def data(self, thread: Value, byte: Value | int) -> Value:
        """The address of one byte of those that a thread moves."""
        return self.address_in("data 0", thread) + (byte >> 2) * (4 * PITCH) + (byte & 3)

    def region(self, number: Value) -> Record:
        return Record(self["regions"], REGION, number)

    def const(self, number: int) -> Value:
        return self.builder.const(number, "i64")

    def flag(self, test: Value) -> Value:
        return test.select(self.const(1), 0)

    @contextmanager
    def each_lane(self, lanes: Value | None = None) -> Iterator[Value]:
        """As `each`, without its tests of the bounds: lanes come in whole warps."""
        warps = (self["lanes"] if lanes is None else lanes) >> 5
        with self.builder.repeat(warps) as warp, self.builder.each(WARP) as lane:
            yield lane + warp * WARP

    def holds_anywhere(self, lanes: Value, test: Callable[[Value], Value]) -> Value:
        found = self.builder.variable("i64")
        found.set(0)
        with self.each_lane(lanes) as lane, self.builder.when(test(lane)):
            found.set(1)
        return found.get().ne(0)

    @contextmanager
    def threads_with(self, name: str, lanes: Value | None = None) -> Iterator[Value]:
        """One after another, the threads whose word in a row is not zero."""
        with (
            self.builder.repeat(self["lanes"] if lanes is None else lanes) as thread,
            self.builder.when(self.row(name)[thread].ne(0)),
        ):
            yield thread

    @property
    def is_sound(self) -> Value:
        return self["failed block"] < 0

    def fail(
        self, test: Value, cause: str | Value, site: Operand, thread: Value, address: Operand = 0,
        other: Operand = 0,
    ) -> None:  # fmt: skip
        """Only the first fault is kept. `other` is the stamp of a second access."""
        with self.builder.when(test), self.builder.when(self.is_sound):
            code = cause_code(cause) if isinstance(cause, str) else cause
            self.row("fault")[thread] = site * 256 + code
            self.row("fault address")[thread] = address
            self["failed block"], self["other stamp"] = self["block"], other


def cause_code(cause: str) -> int:
    return 1 + list(FAULTS).index(cause)


def routine(build: Callable[..., None]) -> Callable[..., None]:
    """Turns calls of `build` into calls of a program that it builds once.

    After the state come uniform i64 arguments. Keyword arguments choose among such programs.
    """
    kinds = [parameter.kind.name for parameter in signature(build).parameters.values()]

    @cache
    def program(**choices: Any) -> Program:
        builder = Builder()
        state, *arguments = map(builder.argument, range(kinds.count("POSITIONAL_OR_KEYWORD")))
        build(State(state), *arguments, **choices)
        return builder.finish()

    @wraps(build)
    def call(state: State, *arguments: Operand, **choices: Any) -> None:
        state.builder.launch(program(**choices), 1, {}, state.address, *arguments)

    return call
