"""The routines that load, store and update memory, each lane within the bounds of one array.

A lane takes part by leaving an `address` and a `length` in the state. Its bytes go through the rows
of data. An address is a region's origin plus an offset, and a region lies in the host's memory.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, NoReturn

from ulpgate.approximations.codegen.ir import Value
from ulpgate.gpu.ptx import races
from ulpgate.gpu.ptx.floats import plain_sum
from ulpgate.gpu.ptx.integers import LOGIC, extremum
from ulpgate.gpu.ptx.kernel import TYPE_BITS, WARP, Instruction, Operand
from ulpgate.gpu.ptx.ordering import site_of, stamped
from ulpgate.gpu.ptx.rounding import elements, flushed, packed
from ulpgate.gpu.ptx.state import SPACES, State, cause_code, routine
from ulpgate.gpu.ptx.table import FLOATS, Step, as_type, is_below, shifted_right

# In place of a region's number. Region 0 is all of shared memory, and the last is nowhere.
ANY_REGION, NOT_SHARED = -1, -2
SECOND_OPERAND = 16  # where the bytes of a compare-and-swap's new value start


class Form(NamedTuple):
    """What a routine is built for."""

    span: int  # a lane's bytes, and their alignment
    has_region: bool  # one for all lanes, which is not local
    kind: str = "plain"  # see `races.check_read`
    is_partial: bool = False  # a lane's length may be less than the span
    is_bulk: bool = False  # the lanes are pieces of one thread's copy


def origin(region: int, is_argument: bool) -> int:
    """A region's first address. Those of variables fit in 32 bits."""
    return region << (40 if is_argument else 22)


def region_at(state: State, address: Value) -> Value:
    found, last = (
        is_below(address, 2**32).select(address >> 22, shifted_right(address, 40)),
        state["region count"] - 1,
    )
    return found.at_most(last)


def _locate(
    state: State, stamp: Value, region: Value, lanes: Value, form: Form,
    move: Callable[[Value, Value, Value], None] | None = None,
) -> None:  # fmt: skip
    """Gives each lane its host address. `move` gets the lanes, those, and which are valid."""
    builder = state.builder
    names = ("origin", "size", "start")
    known = [state.region(region)[name] for name in names] if form.has_region else None
    is_needed = (state["is checked"] | state["is logged"]).ne(0) | (move is None)
    with state.each_lane(lanes) as lane:
        length, address, number = state.row("length")[lane], state.row("address")[lane], region
        state.row("length")[lane], on = 0, length.ne(0)
        if not known:
            number = (region < 0).select(region_at(state, address), region)
            is_barred = number.eq(0) & region.eq(NOT_SHARED)
            number = is_barred.select(state["region count"] - 1, number)
        first, size, start = known or [state.region(number)[name] for name in names]
        offset = address - first
        is_inside = (offset >= 0) & (
            offset <= size - (length.to("i64") if form.is_partial else form.span)
        )
        is_valid = on & is_inside & (offset & form.span - 1).eq(0)
        with builder.when(on & ~is_valid):
            cause = is_inside.select(state.const(cause_code("alignment")), cause_code("bounds"))
            state.fail(on, cause, site_of(stamp), lane, address)
        host = start + offset if known else start + offset + lane * state.region(number)["stride"]
        with builder.when(is_needed):
            state.row("host")[lane], state.row("region")[lane] = host, number
            state.row("valid length")[lane] = is_valid.select(length, 0)
        if move:
            move(lane, host, is_valid)


@contextmanager
def _lanes(state: State, stamp: Value, lanes: Value, form: Form) -> Iterator[tuple[Value, Value]]:
    """One after another, each lane that takes part, and its stamp."""
    with state.threads_with("valid length", lanes) as lane:
        yield lane, stamped(state, stamp if form.is_bulk else stamp + lane)


def _pieces(state: State, lane: Value, form: Form) -> Iterator[tuple[Value, Value, Value, int]]:
    """Each piece of a lane's bytes: its offset, its places in memory and in the rows, its size."""
    builder, host = state.builder, state.row("host")[lane]
    length = (
        state.row("valid length")[lane].to("i64") if form.is_partial else state.const(form.span)
    )
    with builder.when(length.eq(form.span)):
        for byte in range(0, form.span, 4):
            yield state.const(byte), host + byte, state.data(lane, byte), min(form.span, 4)
    if form.is_partial:
        with builder.when(length < form.span), builder.repeat(length) as at:
            yield at, host + at, state.data(lane, at), 1


def _is_one_word(form: Form) -> bool:
    return form.span <= 4 and not form.is_partial


@routine
def load(state: State, stamp: Value, region: Value, lanes: Value, *, form: Form) -> None:
    builder, spare = state.builder, state["spare"]

    def move(lane: Value, host: Value, is_valid: Value) -> None:
        with builder.when(is_valid):
            state.row("data 0")[lane] = builder.peek(is_valid.select(host, spare), form.span)

    _locate(state, stamp, region, lanes, form, move if _is_one_word(form) else None)
    if not _is_one_word(form):
        with state.threads_with("valid length", lanes) as lane:
            for _, host, data, size in _pieces(state, lane, form):
                builder.write(data, builder.read(host, size), size)
    is_due = (state.region(region)["cells"] if form.has_region else state["is checked"]).ne(0)
    if form.kind == "unrivalled":
        (is_due,) = builder.lazily(
            is_due, lambda: [races.may_be_undefined(state, region, lanes, form.span)], [is_due]
        )
    with builder.when(is_due):
        _check_reads(state, stamp, lanes, form=Form(0, False, form.kind, is_bulk=form.is_bulk))


@routine
def _check_reads(state: State, stamp: Value, lanes: Value, *, form: Form) -> None:
    with _lanes(state, stamp, lanes, form) as (lane, own):
        races.check_read(state, lane, own, form.kind)


def _changed_bytes(old: Value, new: Value) -> Value:
    """A bit for each of the four bytes in which two words differ."""
    change = (old ^ new).to("i64")
    tops = ((change & 0x7F7F7F7F) + 0x7F7F7F7F | change) & 0x80808080
    return tops * 0x204081 >> 28 & 15


@routine
def _check_write(state: State, lane: Value, stamp: Value, changed: Value, *, kind: str) -> None:
    races.check_write(state, lane, stamp, changed, kind)


def _take_last_lanes_data(state: State, lanes: Value, span: int) -> None:
    """The lanes of a warp that store to one place all come to store what the last one does."""
    hosts, rows = state.row("host"), [state.row(f"data {word}") for word in range(-(-span // 4))]
    with state.threads_with("valid length", lanes) as other, state.builder.each(WARP) as lane:
        lane += other & -WARP
        with state.builder.when(hosts[lane].eq(hosts[other]) & (lane < other)):
            for row in rows:
                row[lane] = row[other]


@routine
def store(state: State, stamp: Value, region: Value, lanes: Value, *, form: Form) -> None:
    builder, is_checked, spare = state.builder, state["is checked"].ne(0), state["spare"]

    def move(lane: Value, host: Value, is_valid: Value) -> None:
        with builder.when(~is_checked), builder.when(is_valid):
            builder.poke(is_valid.select(host, spare), state.row("data 0")[lane], form.span)

    _locate(state, stamp, region, lanes, form, move if _is_one_word(form) else None)
    if form.kind == "agreed":
        with builder.when(is_checked):
            _take_last_lanes_data(state, lanes, form.span)
    changed = builder.variable("i64")
    with (
        builder.when(is_checked | (not _is_one_word(form))),
        _lanes(state, stamp, lanes, form) as (lane, own),
    ):
        with builder.when(is_checked):
            changed.set(0)
            for byte, host, data, size in _pieces(state, lane, form):
                bits = _changed_bytes(builder.read(host, size), builder.read(data, size))
                changed.set(changed.get() | bits << byte)
            _check_write(state, lane, own, changed.get(), kind=form.kind)
        # An array is copied before it is watched, and may not change until then.
        with builder.when(state.is_sound):
            for _, host, data, size in _pieces(state, lane, form):
                builder.write(host, builder.read(data, size), size)


@routine
def update(
    state: State, stamp: Value, region: Value, lanes: Value, *, form: Form, name: tuple[str, ...]
) -> None:
    """An atomic, whose `name` is its operation, its type and perhaps `noftz`. Lanes take turns."""
    builder, is_checked, size = state.builder, state["is checked"].ne(0), TYPE_BITS[name[1]] // 8
    _locate(state, stamp, region, lanes, form)
    changed = builder.variable("i64")
    with builder.repeat(lanes) as turn:
        lane = state["is reversed"].ne(0).select(lanes - 1 - turn, turn)
        length, host = state.row("valid length")[lane].to("i64"), state.row("host")[lane]
        own = stamp if form.is_bulk else stamp + lane
        is_shared = state.region(state.row("region")[lane])["space"].eq(SPACES.index("shared"))

        def words(place: Callable[[int], Value]) -> Value:
            if size < 8:
                return builder.read(place(0), size)
            low, high = (builder.read(place(byte), 4).to("i64") for byte in (0, 4))
            return low & 0xFFFFFFFF | high << 32

        with builder.when(length.ne(0)):
            with builder.when(is_checked):
                races.check_read(state, lane, stamped(state, own), "update")
            changed.set(0)
            with builder.repeat(length / size) as element:
                byte = element * size
                old = builder.read(host + byte, size)
                operand = words(lambda more: state.data(lane, byte + more))
                second = words(lambda more: state.data(lane, SECOND_OPERAND + more))
                new = _updated(name, is_shared, old, operand, second)
                changed.set(changed.get() | old.ne(new).select(state.const(2**size - 1) << byte, 0))
                for more in range(0, size, 4):
                    builder.write(state.data(lane, byte + more), old >> 8 * more, min(size, 4))
                is_copied = ~is_checked | state.region(state.row("region")[lane])["cells"].ne(0)
                with builder.when(is_copied):
                    builder.write(host + byte, new, size)
            with builder.when(is_checked):
                _check_write(state, lane, stamped(state, own), changed.get(), kind="plain")


def _updated(name: tuple[str, ...], is_shared: Value, *words: Value) -> Value:
    """The bits that an atomic stores, given those that were there and its operands."""
    operation, type = name[:2]

    def fetch(slot: Operand, _: str) -> Value:
        return words[int(str(slot))]

    step = Step(Instruction("atom", (type,), ()), is_shared.builder, fetch, _lacking, _lacking)
    if type in FLOATS.split():
        pairs = list(zip(elements(step, "0"), elements(step, "1"), strict=True))
        results = [_float_update(step, operation, a, b) for a, b in pairs]
        if type == "f32" and "noftz" not in name:  # in global memory, subnormals are flushed
            a, b = (flushed(value, type) for value in pairs[0])
            results = [is_shared.select(results[0], flushed(a + b, type))]
        return as_type(packed(step, results, type), f"b{step.bits}")
    a, b, c = (as_type(word, type) for word in words)
    if operation in ("min", "max"):
        return extremum(operation, type, a, b)
    if operation in LOGIC:
        return LOGIC[operation](a, b)
    return {
        "add": a + b, "exch": b, "cas": a.eq(b).select(c, a),
        "inc": is_below(a, b).select(a + 1, 0), "dec": (a.eq(0) | is_below(b, a)).select(b, a - 1),
    }[operation]  # fmt: skip


def _float_update(step: Step, operation: str, a: Value, b: Value) -> Value:
    if operation == "add":
        return plain_sum(step, a, b)
    is_less = (a < b) | (a.eq(b) & a.is_negative())
    return (b.is_nan() | (~a.is_nan() & (is_less ^ (operation == "max")))).select(a, b)


def _lacking(*_: object) -> NoReturn:
    raise LookupError("an atomic has no choices and no faults of its own")
