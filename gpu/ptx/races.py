"""Finds races, reads of unwritten memory, and uses of asynchronous copies that are still in flight.

Memory that the kernel writes is divided into cells, as large as its accesses allow. A cell has the
stamp of its last write, and a link into a history of the accesses since. Two writes that race are a
fault at once. A read that races, or gets an undefined value, is only a suspect: the launch is
replayed with junk for that value, to see whether it matters.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from ulpgate.approximations.codegen.ir import Operand, Value
from ulpgate.gpu.ptx import ordering
from ulpgate.gpu.ptx.ordering import (
    ACQUIRES,
    ATOMIC,
    BLOCK_SCOPE,
    COPY_ENGINE,
    HISTORY,
    IN_FLIGHT,
    RELEASES,
    RELEASES_TO_BLOCK,
    SITE_SHIFT,
    THREAD_MASK,
    TIME_SHIFT,
    UNCHANGING,
    WITH_OTHERS,
    has,
    is_before,
    site_of,
)
from ulpgate.gpu.ptx.state import Record, State, cause_code, routine

CELL, ENTRY = ("write", "link"), ("stamp", "link")
# Above an entry's number, a link counts the reads in flight, and has the site of the last.
_NUMBER_MASK, _ONE_READ, _READER_SHIFT = (1 << 36) - 1, 1 << 36, 48
_READS_MASK = (1 << _READER_SHIFT) - _ONE_READ
MAX_ENTRIES = 1 << 23  # older ones are overwritten
SUSPECT = ("stamp", "key", "cause", "other", "block", "block start", "number", "gets junk")
# An access in flight is complete once the 32-bit word at `counter` is above its ticket.
COPY = ("cell", "cells", "stamp", "counter", "ticket", "is write")
MAX_COPIES = 1 << 18
_OWN_WRITES_SEARCHED, _ATOMICS_SEARCHED = 4096, 4  # entries; a search must not be quadratic


def _suspect_at(state: State, stamp: Value, key: Value) -> Record:
    """Its slot in a hash table, which is empty if it is not there."""
    builder, slot = state.builder, state.builder.variable("i64")
    slot.set((stamp + (stamp >> 32) + key * 0x2545F491) * 0x5851F42D4C957F2D >> 32)

    def entry() -> Record:
        return Record(state["suspects"], SUSPECT, slot.get() & state["suspect slots"] - 1)

    def is_another() -> Value:
        found = entry()
        return found["stamp"].ne(0) & (found["stamp"].ne(stamp) | found["key"].ne(key))

    with builder.loop(is_another):
        slot.set(slot.get() + 1)
    return entry()


def _key(host: Operand, is_seen_later: bool) -> Operand:
    return host * 2 + int(is_seen_later)


@routine
def _add_suspect(state: State, stamp: Value, key: Value, cause: Value, other: Value) -> None:
    entry, count = _suspect_at(state, stamp, key), state["suspect count"]
    with state.builder.when(entry["stamp"].eq(0) & state["is replay"].eq(0)):
        state["suspect count"] = count + 1
        with state.builder.when(count * 2 < state["suspect slots"]):
            values: tuple[Operand, ...] = (
                stamp,
                key,
                cause,
                other,
                state["block"],
                state["block start"],
                count,
                0,
            )
            for name, value in zip(SUSPECT, values, strict=True):
                entry[name] = value
    state["answer"] = entry["gets junk"]


def suspect(
    state: State, test: Value, cause: str, stamp: Value, host: Operand = 0, other: Operand = 0
) -> Value:
    """Notes a read where the test holds, and says whether it gets junk in this run."""

    def add() -> list[Value]:
        key = _key(host, is_seen_later=cause == "raced read")
        _add_suspect(state, stamp, key, cause_code(cause), other)
        return [state["answer"].ne(0)]

    return state.builder.lazily(test, add, [state.builder.const(False, "bool")])[0]


class _Cells:
    """Those that one lane's access covers."""

    def __init__(self, state: State, lane: Value, stamp: Value) -> None:
        self.state, self.lane, self.stamp = state, lane, stamp
        self.region = region = state.region(state.row("region")[lane])
        self.host, self.length = state.row("host")[lane], state.row("valid length")[lane].to("i64")
        self.shift, self.offset = region["shift"], self.host - region["base"]
        self.size, self.count = state.const(1) << self.shift, self.length >> self.shift
        self.first = Record(region["cells"], CELL, self.offset >> self.shift)
        self.history = region["history"]
        # Shared and local memory is unwritten unless this block has written it.
        start = state["block start"] << TIME_SHIFT
        self.written_from = region["space"].eq(0).select(state.const(0), start)

    def are_ready(self, writes: bool) -> Value:
        """An array has no cells until it is written, and large ones until a small access comes."""
        state, is_watched = self.state, self.region["cells"].ne(0)
        fits = ((self.offset | self.length) & self.size - 1).eq(0)
        with state.builder.when(is_watched.select(~fits, writes)):
            self.region["needs"] |= self.offset | self.length
            state.fail(state.is_sound, "finer cells", 0, self.lane)
        return is_watched & fits

    @contextmanager
    def each(self) -> Iterator[tuple[Record, Value]]:
        """A cell, and the offset of its first byte in the access."""
        with self.state.builder.repeat(self.count) as number:
            yield Record(self.first.address, CELL, number), number << self.shift

    def start_flight(self, stamp: Value, is_write: bool) -> None:
        state, count = self.state, self.state["copy count"]
        state.fail(count >= MAX_COPIES, "lacks room", site_of(self.stamp), self.lane)
        state["copy count"] = (count + 1).at_most(MAX_COPIES)
        copy = Record(state["copies"], COPY, count.at_most(MAX_COPIES - 1))
        counter, ticket = state.row("counter")[self.lane], state.row("ticket")[self.lane]
        values: tuple[Operand, ...] = (
            self.first.address,
            self.count,
            stamp & ~IN_FLIGHT,
            counter,
            ticket,
            is_write,
        )
        for name, value in zip(COPY, values, strict=True):
            copy[name] = value


def _entry(history: Record, number: Value) -> Record:
    return Record(history["entries"], ENTRY, number - history["floor"] & MAX_ENTRIES - 1)


def _remember(history_at: Value, cell: Record, stamp: Value) -> None:
    history, link = Record(history_at, HISTORY), cell["link"]
    history["count"] = number = history["count"] + 1
    entry = _entry(history, number)
    entry["stamp"], entry["link"] = stamp, link
    cell["link"] = link & ~_NUMBER_MASK | number


@contextmanager
def _remembered(
    state: State, history_at: Value, cell: Record, stamp: Value, budget: int
) -> Iterator[Value]:
    """A cell's accesses, latest first, until `budget` atomics have come, or as many of any kind."""
    builder, history = state.builder, Record(history_at, HISTORY)
    number, left = builder.variable("i64"), builder.variable("i64")
    number.set(cell["link"] & _NUMBER_MASK)
    left.set(budget)
    with builder.loop(lambda: (number.get() > history["floor"]) & left.get().ne(0)):
        is_lost = number.get() <= history["count"] - MAX_ENTRIES
        state.fail(is_lost, "lacks room", site_of(stamp), stamp & THREAD_MASK)
        entry = _entry(history, number.get())
        number.set(is_lost.select(0, entry["link"] & _NUMBER_MASK))
        counts = has(entry["stamp"], ATOMIC) & has(stamp, ATOMIC)
        left.set(left.get() - (state.flag(counts) if budget == _ATOMICS_SEARCHED else 1))
        with builder.when(~is_lost):
            yield entry["stamp"]


def _both_atomic(state: State, earlier: Value, stamp: Value) -> Value:
    is_near = earlier >> TIME_SHIFT >= state["block start"]
    return has(earlier & stamp, ATOMIC) & (is_near | ~has(earlier | stamp, BLOCK_SCOPE))


def may_be_undefined(state: State, number: Value, lanes: Value, span: int) -> Value:
    """A quick test of all lanes: whether any reads what was not written before the last barrier."""
    builder, region = state.builder, state.region(number)
    cells, shift, base = builder.buffer_at(region["cells"], "i64"), region["shift"], region["base"]
    start, barrier = (state[name] << TIME_SHIFT for name in ("block start", "last barrier"))
    found = builder.variable("i64")
    found.set(state["is replay"] | (state.const(span) >> shift).eq(0).select(state.const(1), 0))
    with state.each_lane(lanes) as lane, builder.when(state.row("valid length")[lane].ne(0)):
        first = state.row("host")[lane] - base >> shift
        with builder.repeat(state.const(span) >> shift) as more:
            write = builder.load(cells, (first + more) * len(CELL))
            with builder.when((write < start) | (write >= barrier)):
                found.set(1)
    return found.get().ne(0)


def check_read(state: State, lane: Value, stamp: Value, kind: str) -> None:
    """`kind` is plain, atomic, in flight, update (whose data is still in memory), or unrivalled:
    no thread can write shared memory between the barriers around it."""
    builder, cells = state.builder, _Cells(state, lane, stamp)
    barrier = state["last barrier"] << TIME_SHIFT
    start, is_replay = state["block start"] << TIME_SHIFT, state["is replay"].ne(0)
    with builder.when(cells.are_ready(writes=False)):
        with cells.each() as (cell, byte):
            write = cell["write"]
            is_own = ((write ^ stamp) & (THREAD_MASK | ATOMIC)).eq(0) & (write < IN_FLIGHT)
            is_quiet = (write >= start) & ((write < barrier) | is_own)
            # A barrier orders the others too, unless they may be in other blocks.
            is_quiet &= ~has(write, WITH_OTHERS) | ((write < barrier) & cells.written_from.ne(0))
            is_quiet |= (write | cells.written_from).eq(0)
            with builder.when(~is_quiet | is_replay | has(stamp, ACQUIRES)):
                at = cell.address, cells.history, cells.host + byte, cells.written_from
                _examine_read(state, stamp, *at)
                with builder.when(state["answer"].ne(0)), builder.repeat(cells.size) as more:
                    is_update, at_byte = kind == "update", byte + more
                    place = cells.host + at_byte if is_update else state.data(lane, at_byte)
                    builder.write(place, state["junk"], 1)
            if kind == "plain":
                with builder.when(cells.region["stride"].eq(0)):  # local memory has no races
                    _remember(cells.history, cell, stamp)
            elif kind == "in flight":
                reads = cell["link"] + _ONE_READ & (1 << _READER_SHIFT) - 1
                cell["link"] = reads | site_of(stamp) << _READER_SHIFT
        if kind == "in flight":
            cells.start_flight(stamp, is_write=False)


@routine
def _examine_read(
    state: State, stamp: Value, at: Value, history: Value, host: Value, written_from: Value
) -> None:
    """Answers whether the read gets junk."""
    builder, cell = state.builder, Record(at, CELL)
    write, rival = cell["write"], builder.variable("i64")
    is_written = (write >= written_from) & write.ne(0)
    rival.set(0)
    is_in_reach = (write >> TIME_SHIFT >= state["block start"]) | ~has(write, RELEASES_TO_BLOCK)
    with builder.when(is_written & has(stamp, ACQUIRES) & has(write, RELEASES) & is_in_reach):
        ordering.acquire(state, stamp & THREAD_MASK, (write >> TIME_SHIFT) + 1)
    with builder.when(is_written & ~has(stamp, ATOMIC)):
        rival.set(is_before(state, write, stamp).select(0, write))
        with (
            builder.when(has(write, WITH_OTHERS)),
            _remembered(state, history, cell, stamp, _OWN_WRITES_SEARCHED) as other,
            builder.when(has(other, UNCHANGING | ATOMIC)),
        ):
            is_seen = is_before(state, other, stamp)
            with builder.when(has(other, ATOMIC) & ~is_seen):
                rival.set(other)
            with builder.when(has(other, UNCHANGING) & is_seen & rival.get().eq(write)):
                rival.set(0)
    is_flying = write >= IN_FLIGHT
    gets_junk = suspect(state, ~is_written & written_from.ne(0), "unwritten", stamp, host)
    gets_junk |= suspect(state, is_flying, "in flight", stamp, host, write)
    gets_junk |= suspect(state, rival.get().ne(0) & ~is_flying, "race", stamp, host, rival.get())
    gets_junk |= suspect(state, state["is replay"].ne(0), "raced read", stamp, host)
    state["answer"] = state.flag(gets_junk)


def check_write(state: State, lane: Value, stamp: Value, changed: Value, kind: str) -> None:
    """`changed` has a bit for each byte that the write changes.

    `kind` is plain, in flight, or tracked: in flight until an mbarrier's phase is waited for.
    """
    builder, cells, is_flying = (
        state.builder,
        _Cells(state, lane, stamp),
        kind in ("in flight", "tracked"),
    )
    barrier, start = (state[name] << TIME_SHIFT for name in ("last barrier", "block start"))
    floor = Record(cells.history, HISTORY)["floor"]
    with builder.when(cells.are_ready(writes=True)):
        with cells.each() as (cell, byte):
            write = cell["write"]
            is_unwritten = write < cells.written_from
            changes = (changed >> byte & (state.const(1) << cells.size) - 1).ne(0) | is_unwritten
            is_quiet = is_unwritten | write.eq(0) | ((write >= start) & (write < barrier))
            link = cell["link"] & (1 << _READER_SHIFT) - 1
            is_simple = is_quiet & (link <= floor) & changes & ~has(stamp, RELEASES)
            # Other blocks' atomics must still see the plain write that the first one replaces.
            is_initial = write.ne(0) & ~has(write, ATOMIC) & cells.written_from.eq(0)
            is_simple &= ~(is_initial & has(stamp, ATOMIC))
            with builder.when(is_simple):
                cell["write"] = stamp
            with builder.when(~is_simple):
                earlier = is_unwritten.select(0, write)
                at = cell.address, cells.history, cells.host + byte
                _examine_write(state, stamp, *at, earlier, state.flag(changes))
            if is_flying:
                cell["write"] = stamp | IN_FLIGHT
        if is_flying:
            engine = stamp & ~THREAD_MASK | COPY_ENGINE
            cells.start_flight(engine if kind == "tracked" else stamp, is_write=True)


@routine
def _examine_write(
    state: State, stamp: Value, at: Value, history: Value, host: Value, write: Value, changes: Value
) -> None:
    builder, cell, thread = state.builder, Record(at, CELL), stamp & THREAD_MASK

    def fail(test: Value, cause: str, other: Value) -> None:
        state.fail(test, cause, site_of(stamp), thread, host, other)

    no = builder.const(False, "bool")
    (is_rival,) = builder.lazily(write.ne(0), lambda: [~is_before(state, write, stamp)], [no])
    with builder.when(changes.eq(0) & ~has(stamp, ATOMIC)):
        _remember(history, cell, stamp | UNCHANGING)
        cell["write"] |= is_rival.select(state.const(WITH_OTHERS), 0)
    with builder.when(changes.ne(0)):
        fail(write >= IN_FLIGHT, "in flight", write)
        reader = cell["link"] >> _READER_SHIFT << SITE_SHIFT | IN_FLIGHT | COPY_ENGINE
        fail(has(cell["link"], _READS_MASK), "in flight", reader)
        fail(is_rival & ~_both_atomic(state, write, stamp), "race", write)
        # Whoever draws the last ticket of a counter may reset it, with or without a fence.
        as_atomic = stamp | is_rival.select(0, write & ATOMIC)
        # The write that atomics start from must come before them all, so it stays in sight.
        initial = builder.variable("i64")
        initial.set((write.eq(0) | has(write, ATOMIC)).select(0, write | WITH_OTHERS))
        with (
            _remembered(state, history, cell, stamp, _ATOMICS_SEARCHED) as other,
            builder.when(~_both_atomic(state, other, as_atomic)),
        ):
            is_write = has(other, UNCHANGING | ATOMIC | WITH_OTHERS)
            with builder.when(is_write & is_rival & ~has(other, ATOMIC) & initial.get().eq(0)):
                initial.set(other & ~UNCHANGING | WITH_OTHERS)
            with builder.when(~is_before(state, other, stamp)):
                fail(is_write, "race", other)
                suspect(state, ~is_write, "raced read", other, host, stamp)
        is_atomic = has(stamp, ATOMIC)
        with builder.when(is_atomic & is_rival):
            _remember(history, cell, write)
        with builder.when(is_atomic & initial.get().ne(0)):
            _remember(history, cell, initial.get())
        with builder.when(~is_atomic):
            cell["link"] = 0
        others = is_atomic & (is_rival | has(write, WITH_OTHERS))
        # A write that releases is followed at once by its event, and an atomic passes one on.
        passes_on = is_atomic & has(write, RELEASES)
        earlier = passes_on.select((write >> TIME_SHIFT) + 1, 0)
        flags = others.select(state.const(WITH_OTHERS), 0) | state.flag(passes_on) * RELEASES
        cell["write"] = ordering.stamped(state, stamp & ~IN_FLIGHT | flags)
        with builder.when(has(stamp, RELEASES)):
            ordering.release(state, thread, earlier)
        with builder.when(passes_on & ~has(stamp, RELEASES)):
            ordering.add_event(state, 0, 0, earlier)


@routine
def complete_copies(state: State, everything: Value) -> None:
    """Accesses in flight that have now been waited for take place at this time."""
    builder, kept = state.builder, state.builder.variable("i64")
    kept.set(0)
    copies, history = state["copies"], state["shared history"]
    with builder.repeat(state["copy count"]) as number:
        copy = Record(copies, COPY, number)
        is_due = (builder.read(copy["counter"], 4).to("i64") > copy["ticket"]) | everything.ne(0)
        with builder.when(is_due):
            stamp, first, is_write = (
                ordering.stamped(state, copy["stamp"]),
                copy["cell"],
                copy["is write"],
            )
            with builder.repeat(copy["cells"]) as at:
                cell = Record(first, CELL, at)
                with builder.when(is_write.ne(0) & (cell["write"] >= IN_FLIGHT)):
                    cell["write"] = stamp | cell["write"] & WITH_OTHERS
                with builder.when(is_write.eq(0)):
                    cell["link"] -= _ONE_READ
                    _remember(history, cell, stamp)
        with builder.when(~is_due):
            moved = Record(copies, COPY, kept.get())
            for name in COPY:
                moved[name] = copy[name]
            kept.set(kept.get() + 1)
    state["copy count"] = kept.get()


@routine
def start_block(state: State) -> None:
    complete_copies(state, 1)
    ordering.start_block(state)
