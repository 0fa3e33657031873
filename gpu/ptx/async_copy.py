"""Asynchronous copies, and the groups and mbarriers by which threads wait for them.

The bytes move when a copy is issued, but the race checker holds them in flight until some thread
has waited, so a use that comes sooner is a fault. Kernels with such copies are always checked.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import reduce

from ulpgate.approximations.codegen.ir import Value
from ulpgate.gpu.ptx import ordering, races, transfers
from ulpgate.gpu.ptx.accesses import SCOPE, modifiers_of
from ulpgate.gpu.ptx.kernel import (
    MAX_THREADS,
    TYPE_BITS,
    WARP,
    Address,
    Immediate,
    Instruction,
    Operand,
    Register,
    Special,
)
from ulpgate.gpu.ptx.ordering import COPY_ENGINE, SITE_SHIFT, add_event, site_of, stamped
from ulpgate.gpu.ptx.state import Record, State, routine
from ulpgate.gpu.ptx.table import Step, lacking
from ulpgate.gpu.ptx.tensor_maps import ELEMENT_TYPES, FIELDS, MAP_BYTES, MAX_BOX
from ulpgate.gpu.ptx.thread import SHARED_START, Collective, Machine, Site, Threads
from ulpgate.gpu.ptx.transfers import NOT_SHARED, Form

ASYNCHRONOUS = frozenset({"cp", "mbarrier", "wgmma"})
MBARRIER = ("stamp", "phase", "seen", "expected", "pending", "bytes", "gathering", "completed")
_CHUNK = 16  # bytes; bulk copies and swizzles move no less
_SHARED = "shared(::cta)?"
_MOST_VAIN_WAITS = 1 << 23  # in a row, counted over all threads
_NAN = 0x7FF77FF7  # in each floating-point type
_GROUPS = {"cp.async": "copy", "cp.async.bulk": "bulk", "wgmma": "wgmma"}
_GROUP = re.compile(r"(.*)\.(commit_group|wait_group|wait_all)(\.read|\.sync\.aligned)?")


def lowered(issued: Instruction) -> Iterator[Instruction]:
    """What can be said as loads and stores is, so that it is checked and traced as they are."""

    def new(name: str, *operands: Operand) -> Instruction:
        opcode, *modifiers = name.split(".")
        return replace(issued, opcode=opcode, modifiers=tuple(modifiers), operands=operands)

    words = tuple(Register(f"copied {slot}", 32) for slot in range(4))
    if issued.opcode == "cp" and issued.modifiers[1:2] in (("ca",), ("cg",)):
        *_, hint = modifiers_of(
            issued, "async", "c[ag]", _SHARED, "global", r"L2::\d+B", "L2::cache_hint"
        )
        target, source, size, *more = issued.operands[: -1 if hint else None]
        sizes = (16,) if "cg" in issued.modifiers else (4, 8, 16)
        if not isinstance(size, Immediate) or size.number not in sizes:
            raise lacking(issued)
        (length,), count = more or [size], int(size.number) // 4
        if isinstance(length, Register) and length.bits == 1:
            yield new("selp.b32", words[0], Immediate(0), size, length)
            length = words[0]
        type = f"v{count}.b32" if count > 1 else "b32"
        yield new(f"ld.global.partial.{type}", words[:count], source, length)
        yield new(f"st.shared.copy.{type}", target, words[:count])
    elif str(issued).startswith("tensormap.replace"):
        kinds = "replace", "tile", "|".join(FIELDS), f"global|{_SHARED}", "b1024", "b32|b64"
        _, _, field, space, _, type = modifiers_of(issued, *kinds)
        place, *axis, value = issued.operands
        assert isinstance(place, Address)
        number = axis[0] if axis else Immediate(0)
        assert isinstance(number, Immediate)
        offset = int(number.number) * TYPE_BITS[type] // 8
        at = Address(place.base, place.offset + FIELDS[field] + offset)
        yield new(".".join(filter(None, ["st", space, type])), at, value)
    elif str(issued).startswith("tensormap.cp_fenceproxy.global.shared::cta."):
        target, source = issued.operands[:2]  # each lane of the warp copies a word
        for name, place in (("ld.shared", source), ("st.global", target)):
            assert isinstance(place, Address)
            yield new("cvt.u64.u64", start := Register(name, 64), place.base)
            yield new("mad.wide.u32", start, Special("%laneid"), Immediate(4), start)
            at = Address(start, place.offset)
            yield new(f"{name}.b32", *((words[0], at) if name == "ld.shared" else (at, words[0])))
    else:
        yield issued


def operation(machine: Machine, issued: Instruction) -> Collective:
    if (found := _GROUP.fullmatch(str(issued))) and found[1] in _GROUPS:
        return _Group(_GROUPS[found[1]], found[2])
    if "bulk" in issued.modifiers and machine.arch >= 90:
        return _bulk_copy(machine, issued)
    if issued.opcode == "mbarrier" or str(issued).startswith("cp.async.mbarrier.arrive"):
        return _mbarrier(machine, issued)
    raise lacking(issued)


class _Group:
    """A thread counts the groups that it has committed, and those that it has waited for."""

    def __init__(self, kind: str, action: str) -> None:
        self._kind, self._action = kind, action

    def post(self, threads: Threads, step: Step, on: Value) -> None:
        state, index = threads.machine.state, threads.index
        committed, awaited = (
            state.row(f"{what} {self._kind}") for what in ("committed", "awaited")
        )
        with step.builder.when(on):
            if self._action != "wait_group":
                committed[index] += 1
            if self._action != "commit_group":
                left = sum(step.integer(item, "u32") for item in step.instruction.sources)
                awaited[index] = awaited[index].at_least(committed[index] - left)

    def combine(self, machine: Machine) -> None:
        if self._action != "commit_group":
            races.complete_copies(machine.state, 0)

    def collect(self, threads: Threads, step: Step) -> list[Value]:
        return []


class _Request:
    """Each thread posts its operands, and a routine serves the threads in turn."""

    def __init__(self, operands: list[Operand], serve: Callable[[], None]) -> None:
        self._operands, self._serve = operands, serve

    def post(self, threads: Threads, step: Step, on: Value) -> None:
        state = threads.machine.state
        state.row("requests")[threads.index] = state.flag(on)
        for slot, operand in enumerate(self._operands):
            value = step.fetch(operand, "u64")
            is_place = isinstance(operand, Address)
            value = step.integer(operand, "u64") if is_place or value.type != "i32" else value
            state.row(f"operand {slot}")[threads.index] = value

    def combine(self, machine: Machine) -> None:
        self._serve()

    def collect(self, threads: Threads, step: Step) -> list[Value]:
        answer = threads.machine.state.row("operand 0")[threads.index]
        return [answer.ne(0) if target.bits == 1 else answer for target in step.instruction.targets]


def _mbarrier(machine: Machine, issued: Instruction) -> _Request:
    actions = "init|inval|arrive|test_wait|try_wait"
    kinds = actions, "expect_tx", "parity", "async", "noinc", "noComplete", "mbarrier", _SHARED
    found = modifiers_of(issued, *kinds, "b64", "relaxed|acquire|release", SCOPE)
    words = frozenset(filter(None, found[:5]))
    if not words:
        raise lacking(issued)
    operands = [*issued.sources, Immediate(1)][:2]
    stamp = machine.site(Site(issued.location, "uses")) << SITE_SHIFT
    return _Request(operands, lambda: _serve_mbarrier(machine.state, stamp, words=words))


def _mbarrier_at(state: State, address: Value, stamp: Value, is_new: bool = False) -> Record:
    site, thread = site_of(stamp), stamp & ordering.THREAD_MASK
    offset, window = address - SHARED_START, state.region(state.const(0))
    is_placed = (offset >= 0) & (offset <= window["size"] - 8) & (offset & 7).eq(0)
    barrier = Record(state["mbarriers"], MBARRIER, is_placed.select(offset >> 3, 0))
    is_known = barrier["stamp"] >> ordering.TIME_SHIFT >= state["block start"]
    state.fail(~(is_placed & (is_known | is_new)), "no mbarrier", site, thread)
    if not is_new:
        is_early = ~ordering.is_before(state, barrier["stamp"], stamp)
        state.fail(is_early, "race", site, thread, window["start"] + offset, barrier["stamp"])
    return barrier


def _complete_phase(state: State, barrier: Record) -> None:
    with state.builder.when((barrier["pending"] | barrier["bytes"]).eq(0)):
        barrier["phase"] += 1
        barrier["pending"], barrier["completed"] = barrier["expected"], barrier["gathering"]


@routine
def _serve_mbarrier(state: State, stamp: Value, *, words: frozenset[str]) -> None:
    builder, answers = state.builder, state.row("operand 0")
    with state.threads_with("requests") as thread:
        state.row("requests")[thread] = 0
        own, given = stamped(state, stamp + thread), state.row("operand 1")[thread]
        barrier = _mbarrier_at(state, answers[thread], own, is_new="init" in words)
        answers[thread] = phase = barrier["phase"]
        if words & {"init", "inval"}:
            start = {"stamp": own if "init" in words else 0, "expected": given, "pending": given}
            for name in MBARRIER:
                barrier[name] = start.get(name, 0)
        elif words & {"test_wait", "try_wait"}:
            is_over = ((phase ^ given) & 1).ne(0) if "parity" in words else phase.ne(given)
            answers[thread] = state.flag(is_over)
            state["vain waits"] = waits = is_over.select(0, state["vain waits"] + 1)
            state.fail(waits > _MOST_VAIN_WAITS, "endless wait", site_of(stamp), thread)
            with builder.when(is_over & barrier["seen"].ne(phase)):
                barrier["seen"] = phase
                races.complete_copies(state, 0)
                engine = ordering.masks_of(state.const(COPY_ENGINE))
                barrier["completed"] = add_event(state, *engine, barrier["completed"])
            with builder.when(is_over):
                ordering.acquire(state, thread, barrier["completed"])
        else:
            barrier["bytes"] += given if "expect_tx" in words else 0
            if "async" in words:
                _track_copies(state, thread, barrier)
            if "arrive" in words and ("async" not in words or "noinc" in words):
                barrier["pending"] -= 1 if "expect_tx" in words else given
                state.fail(barrier["pending"] < 0, "extra arrival", site_of(stamp), thread)
                barrier["gathering"] = ordering.release(state, thread, barrier["gathering"])
            _complete_phase(state, barrier)


def _track_copies(state: State, thread: Value, barrier: Record) -> None:
    """The thread's copies now complete with the barrier's phase."""
    with state.builder.repeat(state["copy count"]) as number:
        copy = Record(state["copies"], races.COPY, number)
        with state.builder.when(copy["counter"].eq(state.address_in("awaited copy", thread))):
            copy["counter"], copy["ticket"] = barrier.address_of("seen"), barrier["phase"]
            copy["stamp"] = copy["stamp"] & ~ordering.THREAD_MASK | COPY_ENGINE


def _bulk_copy(machine: Machine, issued: Instruction) -> _Request:
    """The operands are posted as: global address or descriptor, shared address, mbarrier, rest."""
    kinds = "[1-5]d", "reduce", "add", "mbarrier::complete_tx::bytes", "bulk_group", "tensor"
    rank, reduces, adds, tracked, grouped, is_tensor, *_ = modifiers_of(
        issued, *kinds, "async", "bulk", "tile", "L2::cache_hint", "global", "shared::(cta|cluster)"
    )
    spaces = [word[:6] for word in issued.modifiers if word[:6] in ("global", "shared")]
    is_listed = spaces == (["shared", "global"] if tracked else ["global", "shared"])
    is_listed &= bool(tracked) != bool(grouped) and bool(rank) == bool(is_tensor)
    if not is_listed or bool(reduces) != bool(adds) or (reduces and (tracked or not rank)):
        raise lacking(issued)
    far, near = issued.operands[1::-1] if tracked else issued.operands[:2]
    rest = list(issued.operands[2:])
    if rank:
        assert isinstance(far, tuple)
        far, *sizes = far
        assert len(sizes) == int(rank[0])
    else:
        sizes = [rest.pop(0)]
    actions = "reads", "updates" if reduces else "writes"
    sites = [machine.site(Site(issued.location, action, is_bulk=True)) for action in actions]
    stamps = [site << SITE_SHIFT for site in sites]
    stamps[1] |= ordering.ATOMIC if reduces else 0
    choices = {"rank": int(rank[:1] or 0), "way": "in" if tracked else adds or "out"}
    operands = [far, near, rest[0] if tracked else Immediate(0), *sizes]
    return _Request(operands, lambda: _serve_bulk_copy(machine.state, *stamps, **choices))


class _Tile:
    """The box of a tensor that one thread copies, as chunks in the order of shared memory."""

    def __init__(self, state: State, thread: Value, stamp: Value, rank: int) -> None:
        builder, site = state.builder, site_of(stamp)
        address = state.row("operand 0")[thread]
        with builder.each(WARP) as lane:
            state.row("address")[lane] = address + lane * _CHUNK
            state.row("length")[lane] = (lane < MAP_BYTES // _CHUNK).select(state.const(_CHUNK), 0)
        transfers.load(state, stamp, NOT_SHARED, WARP, form=_pieces("plain"))

        def field(name: str, word: int = 0) -> Value:
            lane, byte = divmod(FIELDS[name] + 4 * word, _CHUNK)
            return builder.read(state.data(state.const(lane), byte), 4).to("i64") & 0xFFFFFFFF

        def wide(name: str, slot: int = 0) -> Value:
            return field(name, 2 * slot) | field(name, 2 * slot + 1) << 32

        axes, self.type, swizzle = range(rank), field("elemtype"), field("swizzle_mode")
        sizes = builder.constants([TYPE_BITS[name] // 8 for name in ELEMENT_TYPES], "i64")
        size = builder.load(sizes, self.type.at_most(len(ELEMENT_TYPES) - 1))
        self._start, self.swizzle = (
            wide("global_address"),
            (state.const(1) << (swizzle & 3)) - 1 << 4,
        )
        self._strides = [size, *(wide("global_stride", axis) for axis in axes[:-1])]
        self._shape = [field("global_dim", axis) for axis in axes]
        self._corner = [state.row(f"operand {3 + axis}")[thread] for axis in axes]
        box = [field("box_dim", axis) for axis in axes]
        self._box, row = [box[0] * size >> 4, *box[1:]], box[0] * size
        self.chunks = math.prod(self._box[1:], start=self._box[0])
        self.filler = field("fill_mode").ne(0).select(state.const(_NAN), 0)
        flaws = [field("rank").ne(rank - 1), (row & _CHUNK - 1).ne(0), self.chunks > 1 << 14]
        flaws += [length.eq(0) | (length > MAX_BOX) for length in box]
        flaws += [(stride & _CHUNK - 1).ne(0) for stride in self._strides[1:]]
        flaws += [swizzle.ne(0) & (row > self.swizzle + _CHUNK)]
        state.fail(reduce(Value.__or__, flaws), "bad descriptor", site, thread)
        lacks = [self.type >= ELEMENT_TYPES.index("tf32"), field("interleave_layout").ne(0)]
        lacks += [field("element_stride", axis) > 1 for axis in axes]
        lacks += [swizzle > 3, swizzle.ne(0) & row.ne(self.swizzle + _CHUNK)]
        state.fail(reduce(Value.__or__, lacks), "lacks descriptor", site, thread)

    def piece(self, chunk: Value) -> tuple[Value, Value]:
        """A chunk's global address, and how many of its bytes lie inside the tensor."""
        size, address, length = self._strides[0], self._start, chunk
        for axis, (box, corner) in enumerate(zip(self._box, self._corner, strict=True)):
            rest = chunk.builder.apply("udiv", chunk.to("i32"), box.to("i32")).to("i64")
            place, chunk = chunk - rest * box, rest
            if axis:
                at, end = corner + place, self._shape[axis]
                address += at * self._strides[axis]
                length = ((at >= 0) & (at < end)).select(length, 0)
            else:
                at = corner * size + place * _CHUNK
                address += at
                length = (at > -_CHUNK).select((self._shape[0] * size - at).at_most(_CHUNK), 0)
        return address, length.at_least(0)


def _pieces(kind: str, is_shared: bool = False) -> Form:
    return Form(_CHUNK, has_region=is_shared, kind=kind, is_partial=not is_shared, is_bulk=True)


@routine
def _serve_bulk_copy(state: State, reading: Value, writing: Value, *, rank: int, way: str) -> None:
    """`way` is in, out or add. A rank of 0 means plain bytes."""
    builder = state.builder
    with state.threads_with("requests") as thread:
        state.row("requests")[thread] = 0
        far, near, at_barrier, size = (state.row(f"operand {slot}")[thread] for slot in range(4))
        tile = _Tile(state, thread, reading + thread, rank) if rank else None
        chunks, site = tile.chunks if tile else size >> 4, site_of(reading)
        is_misaligned = (near & 127 if tile else size & _CHUNK - 1).ne(0)
        state.fail(is_misaligned, "alignment", site, thread, near)
        counter, ticket = (
            state.address_in("awaited bulk", thread),
            state.row("committed bulk")[thread],
        )
        if way == "in":
            barrier = _mbarrier_at(state, at_barrier, stamped(state, reading + thread))
            counter, ticket = barrier.address_of("seen"), barrier["phase"]
        batches = state.is_sound.select(chunks.at_most(1 << 15) + (MAX_THREADS - 1) >> 10, 0)
        with builder.repeat(batches) as batch:
            left = (chunks - batch * MAX_THREADS).at_most(MAX_THREADS)
            lanes = left + (WARP - 1) & -WARP
            for is_source in (True, False):
                is_shared = is_source != (way == "in")
                with builder.each(lanes) as lane:
                    chunk = lane + batch * MAX_THREADS
                    address, length = (
                        (near if is_shared else far) + chunk * _CHUNK,
                        state.const(_CHUNK),
                    )
                    if tile and is_shared:
                        address ^= address >> 3 & tile.swizzle
                    elif tile:
                        address, length = tile.piece(chunk)
                    state.row("address")[lane] = address
                    state.row("length")[lane] = (lane < left).select(length, 0)
                    state.row("counter")[lane], state.row("ticket")[lane] = counter, ticket
                    for word in range(4) if is_source else ():
                        state.row(f"data {word}")[lane] = tile.filler if tile else 0
                kind = ("in flight" if is_source else "tracked") if is_shared else "plain"
                stamp = (reading if is_source else writing) + thread
                arguments = state, stamp, 0 if is_shared else NOT_SHARED, lanes
                if tile and way == "add" and not is_source:
                    _add_pieces(arguments, tile.type, thread)
                else:
                    move = transfers.load if is_source else transfers.store
                    move(*arguments, form=_pieces(kind, is_shared))
        if way == "in":
            barrier["bytes"] -= chunks * _CHUNK
            _complete_phase(state, barrier)


def _add_pieces(arguments: tuple[State, Value, int, Value], type: Value, thread: Value) -> None:
    state, known = arguments[0], type.builder.const(False, "bool")
    for name in ("u32", "s32", "u64", "f16", "bf16", "f32"):
        known |= (is_it := type.eq(ELEMENT_TYPES.index(name)))
        with state.builder.when(is_it):
            transfers.update(*arguments, form=_pieces("plain"), name=("add", name))
    state.fail(~known, "lacks descriptor", site_of(arguments[1]), thread)
