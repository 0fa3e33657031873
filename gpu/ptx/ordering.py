"""Which accesses happen before which.

Each barrier, release and acquire is an event. It covers the earlier accesses of some threads of its
block, and follows up to two other events. An access happens before a thread's next one if an event
that covers it leads to the thread's latest event. The clock counts events.

An access is known by its stamp: the clock, its site, flags and its thread, from the high bits down.
"""

from typing import TypeVar

from ulpgate.approximations.codegen.ir import Operand, Value
from ulpgate.approximations.numbers.formats import Array
from ulpgate.gpu.ptx.kernel import MAX_THREADS, WARP
from ulpgate.gpu.ptx.state import Record, State, routine

THREAD_MASK, SITE_SHIFT, TIME_SHIFT = 2047, 19, 34
MAX_SITES = 1 << TIME_SHIFT - SITE_SHIFT
ATOMIC, ACQUIRES, RELEASES = 1 << 11, 1 << 12, 1 << 13
UNCHANGING = 1 << 14  # a write of the value that was there
WITH_OTHERS = 1 << 15  # a cell's history has other writes that are not ordered with this one
OF_WARPGROUP = 1 << 16  # no one thread of the four warps makes this access
BLOCK_SCOPE = 1 << 17  # atomic only for the threads of its own block
RELEASES_TO_BLOCK = 1 << 18  # only, as after `__threadfence_block`, or if no fence follows a store
IN_FLIGHT = (1 << 63) - (1 << TIME_SHIFT)  # the time of an access that is not yet waited for
COPY_ENGINE = MAX_THREADS  # the thread that copies tracked by an mbarrier are put down to
EVENT = ("warps", "lanes", "first", "second", "mark")
MAX_EVENTS = 1 << 21  # older ones are overwritten
Stamp = TypeVar("Stamp", Value, int, Array)
_BLOCK_START = -2  # as an event's `warps`


def site_of(stamp: Stamp) -> Stamp:
    return stamp >> SITE_SHIFT & MAX_SITES - 1


def has(stamp: Value, flags: int) -> Value:
    return (stamp & flags).ne(0)


def stamped(state: State, stamp: Operand) -> Value:
    return state["clock"] << TIME_SHIFT | stamp


def _event(state: State, number: Value) -> Record:
    return Record(state["events"], EVENT, number & MAX_EVENTS - 1)


def add_event(
    state: State, warps: Operand, lanes: Operand, first: Operand, second: Operand = 0
) -> Value:
    """`warps` and `lanes` are masks of the threads that it covers."""
    state["clock"] = number = state["clock"] + 1
    event = _event(state, number)
    for name, value in zip(EVENT, (warps, lanes, first, second, 0), strict=True):
        event[name] = value
    return number


def masks_of(thread: Value) -> tuple[Value, Value]:
    one = thread.builder.const(1, "i64")
    return one << (thread >> 5), one << (thread & WARP - 1)


def joined(state: State, first: Value, second: Value) -> Value:
    """An event that follows both, of which the first may be 0. Threads in turn share one."""
    builder, is_new = state.builder, first.ne(0) & first.ne(second)

    def join() -> list[Value]:
        last = _event(state, state["last join"])
        is_repeated = last["first"].eq(first) & last["second"].eq(second) & last["warps"].eq(0)
        with builder.when(~is_repeated):
            state["last join"] = add_event(state, 0, 0, first, second)
        return [state["last join"]]

    return builder.lazily(is_new, join, [second])[0]


def acquire(state: State, thread: Value, released: Value) -> None:
    latest = state.row("latest event")
    latest[thread] = joined(state, released, latest[thread])


def release(state: State, thread: Value, earlier: Value) -> Value:
    return add_event(state, *masks_of(thread), state.row("latest event")[thread], earlier)


def pass_barrier(state: State, event: Value) -> None:
    """Every thread has passed one, so no access before it need be remembered in shared memory."""
    state["last barrier"] = event
    history = Record(state["shared history"], HISTORY)
    history["floor"] = history["count"]
    with state.each_lane() as thread:
        state.row("latest event")[thread] = event


HISTORY = ("entries", "count", "floor")  # entries at or below the floor are forgotten


def start_block(state: State) -> None:
    state["block start"] = start = add_event(state, _BLOCK_START, 0, 0)
    pass_barrier(state, start)
    state.fail(start >= 1 << 62 - TIME_SHIFT, "lacks room", 0, state.const(0))


def _covers(event: Record, stamp: Value) -> Value:
    warps, lanes = masks_of(thread := stamp & THREAD_MASK)
    is_wide = has(stamp, OF_WARPGROUP)
    warps = is_wide.select(event.builder.const(15, "i64") << (thread >> 7 << 2), warps)
    return (event["warps"] & warps).ne(0) & (is_wide | (event["lanes"] & lanes).ne(0))


def is_before(state: State, earlier: Value, stamp: Value) -> Value:
    """Whether the access `earlier` happens before the present one."""
    time = earlier >> TIME_SHIFT
    is_own = (earlier ^ stamp) & THREAD_MASK <= has(earlier, OF_WARPGROUP).select(
        state.const(127), 0
    )
    is_plain = (time >= state["block start"]) & (
        (time < state["last barrier"]) | (is_own & (earlier < IN_FLIGHT))
    )

    def search() -> list[Value]:
        _search(state, earlier, stamp)
        return [state["answer"].ne(0)]

    is_unfenced = (earlier & (RELEASES_TO_BLOCK | RELEASES | ATOMIC)).eq(RELEASES_TO_BLOCK)
    is_out_of_reach = is_unfenced & (time < state["block start"])
    return state.builder.lazily(~is_plain & ~is_out_of_reach, search, [is_plain])[0]


@routine
def _search(state: State, earlier: Value, stamp: Value) -> None:
    """Marks the events that lead to the thread's latest, and looks among them for a cover."""
    builder, thread = state.builder, stamp & THREAD_MASK
    time, latest = earlier >> TIME_SHIFT, state.row("latest event")[thread]
    is_direct = (time >= state["block start"]) & _covers(_event(state, latest), earlier)
    state["answer"] = state.flag(is_direct & (time < latest))
    oldest = state["clock"] - MAX_EVENTS
    is_open = ~is_direct & (time < latest) & (latest > state["block start"])
    state.fail(is_open & (time <= oldest), "lacks room", site_of(stamp), thread)
    with builder.when(is_open & (time > oldest)):
        with builder.when(state["marked from"].ne(latest)):
            state["marked from"] = state["marked to"] = _event(state, latest)["mark"] = latest
        with builder.loop(lambda: state["marked to"] > time):
            event = _event(state, state["marked to"])
            state["marked to"] -= 1
            with builder.when(event["mark"].eq(latest)):
                for parent in (event["first"], event["second"]):
                    with builder.when(parent > oldest.at_least(0)):
                        _event(state, parent)["mark"] = latest
        number = builder.variable("i64")
        number.set(time + 1)
        with builder.loop(lambda: number.get() <= latest):
            event = _event(state, number.get())
            is_past = event["warps"].eq(_BLOCK_START)
            is_cover = ~is_past & event["mark"].eq(latest) & _covers(event, earlier)
            state["answer"] = state.flag(is_cover)
            number.set((is_past | is_cover).select(latest, number.get()) + 1)
