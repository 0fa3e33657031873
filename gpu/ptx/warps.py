"""Instructions at which threads wait for one another: barriers, shuffles, votes and reductions.

Each ends a basic block. A thread leaves its operands in the state and sleeps, with its position
negated. A routine wakes those whose partners have all come, and writes their results.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from operator import and_

from ulpgate.approximations.codegen.ir import Value
from ulpgate.gpu.ptx import races
from ulpgate.gpu.ptx.integers import LOGIC, extremum
from ulpgate.gpu.ptx.kernel import WARP, Instruction
from ulpgate.gpu.ptx.ordering import SITE_SHIFT, add_event, joined, masks_of, pass_barrier, stamped
from ulpgate.gpu.ptx.state import Record, State, routine
from ulpgate.gpu.ptx.table import Step, lacking
from ulpgate.gpu.ptx.thread import UNDEFINED, Machine, Site, Threads

BARRIERS = 16
BARRIER = ("arrived", "ran on", "expected", "total", "warps", "new warps", "event", "last", "site")
# What a thread waits for. Higher numbers are the kernel's forms of warp instruction.
_ARRIVES, _SYNCS, _AT_BARRIER = 1, 2, 3
_REDUCTIONS = ("", "popc.u32", "and.pred", "or.pred")
_WARP_FORMS = {
    "bar.warp", "gather.32", "gather.128", "activemask.b32", "match.any.b32", "match.any.b64",
    "vote.ballot.b32",
    *(f"shfl.{mode}.b32" for mode in ("up", "down", "bfly", "idx")),
    *(f"vote.{mode}.pred" for mode in ("all", "any", "uni")),
    *(f"redux.{name}.{type}" for name in ("add", "min", "max") for type in ("u32", "s32")),
    *(f"redux.{name}.b32" for name in LOGIC),
}  # fmt: skip


def meeting(machine: Machine, issued: Instruction) -> Barrier | Exchange:
    is_of_warp = issued.opcode not in ("bar", "bar.red", "bar.arrive")
    return Exchange(machine, issued) if is_of_warp else Barrier(issued)


def lowest_bit(mask: Value) -> Value:
    return mask.builder.apply("ctpop", (mask & -mask) - 1)


def _post(threads: Threads, issued: Instruction, **words: Value | int) -> None:
    state, index = threads.machine.state, threads.index
    words["site"] = threads.machine.site(Site(issued.location))
    if issued.targets:
        words["target"] = threads.address_of(issued.targets[0])
    for name, value in words.items():
        state.row(name.replace("_", " "))[index] = value


def _wake(state: State, thread: Value) -> None:
    position = -state.row("position")[thread]
    state.row("position")[thread], state.row("waits for")[thread] = position, 0
    state.builder.write(state["pending blocks"] + position.to("i64") * 8, 1, 8)


class Barrier:
    def __init__(self, issued: Instruction) -> None:
        self._reduction = ".".join(issued.modifiers)
        self._operands = issued.sources[: -1 if self._reduction else None]
        is_reduction, self._is_partial = issued.opcode == "bar.red", len(self._operands) > 1
        if self._reduction not in (_REDUCTIONS[1:] if is_reduction else _REDUCTIONS[:1]):
            raise lacking(issued)

    def post(self, threads: Threads, step: Step, on: Value) -> None:
        issued = step.instruction
        number, *count = (step.integer(operand, "u32") for operand in self._operands)
        vote = step.integer(issued.sources[-1], "pred") if self._reduction else on & False
        _post(
            threads, issued, waits_for=_ARRIVES if issued.opcode == "bar.arrive" else _SYNCS,
            source=number & BARRIERS - 1, members=count[0] if count else 0,
            value=threads.machine.state.flag(vote), reduction=_REDUCTIONS.index(self._reduction),
        )  # fmt: skip

    def combine(self, machine: Machine) -> None:
        (meet_at_barriers if self._reduction or self._is_partial else _synchronise)(
            machine.state, 0
        )


@routine
def _synchronise(state: State, is_stuck: Value) -> None:
    """The usual case, in vectors: all threads come to one `__syncthreads()` together."""
    builder, first, lanes = state.builder, state.const(0), state["lanes"]
    is_whole = _are_alike(state, first, lanes, "position", "site", "waits for")
    with builder.when(is_whole):
        with builder.when(state["is checked"].ne(0)):
            latest, event = state.row("latest event"), builder.variable("i64")
            event.set(latest[first])
            with builder.repeat(lanes - 1) as at, builder.when(latest[at + 1].ne(latest[at])):
                event.set(joined(state, event.get(), latest[at + 1]))
            pass_barrier(state, add_event(state, -1, -1, event.get()))
        state["barrier bits"] = 0
        _wake_all(state, first, lanes)
    with builder.when(~is_whole):
        meet_at_barriers(state, is_stuck)


@routine
def meet_at_barriers(state: State, is_stuck: Value) -> None:
    """Threads that have ended are not waited for. A count is of whole warps."""
    builder, waits = state.builder, state.row("waits for")
    alive, complete = builder.variable("i64"), builder.variable("i64")

    def barrier_of(thread: Value) -> Record:
        return Record(state["barriers"], BARRIER, state.row("source")[thread].to("i64"))

    alive.set(0)
    with state.threads_with("position") as thread:
        alive.set(alive.get() + 1)
        with builder.when(waits[thread].eq(_ARRIVES) | waits[thread].eq(_SYNCS)):
            barrier, site = barrier_of(thread), state.row("site")[thread].to("i64")
            count = state.row("members")[thread].to("i64")
            # CUDA wants all threads at the same __syncthreads(), which is barrier 0.
            is_plain = (count | state.row("source")[thread].to("i64")).eq(0)
            is_elsewhere = is_plain & barrier["arrived"].ne(0) & barrier["site"].ne(site)
            state.fail(is_elsewhere, "deadlock", barrier["site"], thread)
            barrier["site"], barrier["expected"] = site, count
            barrier["arrived"] += 1
            barrier["total"] += state.row("value")[thread].to("i64")
            barrier["new warps"] |= masks_of(thread)[0]
            with builder.when((latest := state.row("latest event")[thread]).ne(barrier["last"])):
                barrier["event"], barrier["last"] = joined(state, barrier["event"], latest), latest
            with builder.when(waits[thread].eq(_ARRIVES)):
                barrier["ran on"] = 1
                _wake(state, thread)
            with builder.when(waits[thread].ne(0)):
                waits[thread] = _AT_BARRIER
    complete.set(0)
    with builder.repeat(BARRIERS) as number:
        barrier = Record(state["barriers"], BARRIER, number)
        with builder.when(barrier["arrived"].ne(0)):
            is_whole = barrier["expected"].eq(0) | (barrier["expected"] >= state["lanes"])
            barrier["warps"] |= barrier["new warps"]
            present = is_stuck.ne(0).select(builder.apply("ctpop", barrier["warps"]) * WARP, 0)
            is_complete = is_whole.select(
                barrier["arrived"] >= alive.get(),
                barrier["arrived"].at_least(present) >= barrier["expected"],
            )
            complete.set(complete.get() | state.flag(is_complete) << number)
            is_pass = is_whole & is_complete & barrier["ran on"].eq(0)
            with builder.when(state["is checked"].ne(0) & (barrier["new warps"].ne(0) | is_pass)):
                warps = is_pass.select(-1, barrier["new warps"])
                barrier["event"] = add_event(state, warps, -1, barrier["event"])
                with builder.when(is_pass):
                    pass_barrier(state, barrier["event"])
            barrier["new warps"] = 0
    with builder.when((complete.get() | is_stuck).ne(0)), state.threads_with("waits for") as thread:
        is_here, barrier = waits[thread].eq(_AT_BARRIER), barrier_of(thread)
        is_deadlock = is_here & complete.get().eq(0)
        state.fail(is_deadlock, "deadlock", state.row("site")[thread].to("i64"), thread)
        with builder.when(is_here & (complete.get() >> _lane(state, "source", thread) & 1).ne(0)):
            state.row("latest event")[thread] = barrier["event"]
            with builder.when((reduction := state.row("reduction")[thread]).ne(0)):
                total = barrier["total"]
                holds = reduction.eq(2).select(total.eq(barrier["arrived"]), total.ne(0))
                result = reduction.eq(1).select(total, state.flag(holds))
                builder.write(state.row("target")[thread], result, 4)
            _wake(state, thread)
    with builder.repeat(BARRIERS) as number, builder.when((complete.get() >> number & 1).ne(0)):
        for name in BARRIER:
            Record(state["barriers"], BARRIER, number)[name] = 0
    state["barrier bits"] = complete.get().eq(0).select(state["barrier bits"], 0)


def _lane(state: State, row: str, thread: Value) -> Value:
    return state.row(row)[thread].to("i64") & WARP - 1


class Exchange:
    """Threads meet if they have the same form of instruction and mask, even on other paths."""

    def __init__(self, machine: Machine, issued: Instruction) -> None:
        self._form = str(issued).replace(".sync", "")
        has_mask = (
            issued.opcode in ("bar.warp", "activemask", "gather") or "sync" in issued.modifiers
        )
        if self._form not in _WARP_FORMS or not has_mask:
            raise lacking(issued)
        self._kind = machine.exchanges.setdefault(
            self._form, _AT_BARRIER + 1 + len(machine.exchanges)
        )

    def post(self, threads: Threads, step: Step, on: Value) -> None:
        issued, state = step.instruction, threads.machine.state
        words: dict[str, Value | int] = {"waits_for": self._kind, "members": 0}
        if issued.sources:
            words["members"] = step.integer(issued.sources[-1], "b32")
        if issued.opcode == "vote":
            words["value"] = state.flag(step.integer(issued.sources[0], "pred"))
        elif len(issued.sources) > 1:
            words["value"] = step.integer(issued.sources[0], "b32")
        if issued.opcode == "match":
            words["source"] = step.integer(issued.sources[0]).to("i64") >> 32
        if issued.opcode == "shfl":
            words["source"], in_range = _shuffle_source(threads, step)
            for flag in issued.targets[1:]:
                threads.write(flag, in_range, None)
        _post(threads, issued, **words)

    def combine(self, machine: Machine) -> None:
        meet_in_warps(machine.state, self._kind, 0, form=self._form)


def _shuffle_source(threads: Threads, step: Step) -> tuple[Value, Value]:
    """The lane that each thread reads from, and whether that was in range."""
    lane = threads.number & WARP - 1
    given, limits = (step.integer(operand, "b32") for operand in step.instruction.sources[1:3])
    distance, segment = given & 31, limits >> 8 & 31
    first, others = lane & segment, segment ^ 31
    bound = first | limits & others
    source = {
        "up": lane - distance, "down": lane + distance, "bfly": lane ^ distance,
        "idx": first | distance & others,
    }[step.which("up down bfly idx")]  # fmt: skip
    in_range = source >= bound if step.has("up") else source <= bound
    return in_range.select(source, lane), in_range


@routine
def meet_in_warps(state: State, kind: Value, is_stuck: Value, *, form: str) -> None:
    """When no thread can run, a warp's earliest instruction goes ahead without those it lacks."""
    if form.startswith("gather"):
        return _gather(state, kind, is_stuck, int(form.partition(".")[2]))
    builder, position, members = state.builder, state.row("position"), state.row("members")
    alive, waiting, group, earliest = (builder.variable("i64") for _ in range(4))
    with (
        builder.repeat(state["lanes"] >> 5) as warp,
        builder.when(~_met_as_one(state, kind, form, first := warp * WARP)),
    ):
        for variable, start in ((alive, 0), (waiting, 0), (earliest, -(2**31))):
            variable.set(start)
        with builder.repeat(WARP) as lane:
            at, waits = position[first + lane].to("i64"), state.row("waits for")[first + lane]
            alive.set(alive.get() | state.flag(at.ne(0)) << lane)
            waiting.set(waiting.get() | state.flag(waits.to("i64").eq(kind)) << lane)
            earliest.set((waits > _AT_BARRIER).select(at.at_least(earliest.get()), earliest.get()))
        with builder.loop(lambda: waiting.get().ne(0)):
            leader = first + lowest_bit(waiting.get())
            group.set(0)
            with builder.repeat(WARP) as lane:
                is_alike = members[first + lane].eq(members[leader])
                group.set(group.get() | state.flag(is_alike) << lane & waiting.get())
            waiting.set(waiting.get() ^ group.get())
            is_ready = (members[leader].to("i64") & (alive.get() ^ group.get())).eq(0)
            is_forced = is_stuck.ne(0) & position[leader].to("i64").eq(earliest.get())
            with builder.when(is_ready | is_forced):
                _exchange(state, form, first, group.get())


def _are_alike(state: State, first: Value, lanes: Value, *rows: str) -> Value:
    def differs(lane: Value) -> Value:
        words = (state.row(name) for name in rows)
        return reduce(Value.__or__, (row[lane + first].ne(row[first]) for row in words))

    return ~state.holds_anywhere(lanes, differs)


def _wake_all(state: State, first: Value, lanes: Value) -> None:
    _wake(state, first)
    position = state.row("position")[first]
    with state.each_lane(lanes) as lane:
        state.row("position")[lane + first], state.row("waits for")[lane + first] = position, 0


def with_gathering(instructions: list[Instruction]) -> list[Instruction]:
    """A matrix instruction waits for those of its threads that are held up. That orders nothing."""
    for at, issued in enumerate(instructions):
        if issued.collective:
            gather = Instruction(
                "gather", (str(issued.collective.threads),), (), None, issued.location
            )
            return [*instructions[:at], gather, *instructions[at:]]
    return instructions


def _gather(state: State, kind: Value, is_stuck: Value, size: int) -> None:
    builder, waits, lanes = state.builder, state.row("waits for"), state.const(size)
    with builder.repeat(state["lanes"] / size) as group:
        is_waiting = waits[first := group * size].to("i64").eq(kind)
        with builder.when(is_waiting & _are_alike(state, first, lanes, "position")):
            _wake_all(state, first, lanes)
    with builder.when(is_stuck.ne(0)), state.threads_with("waits for") as thread:  # noqa: SIM117
        with builder.when(waits[thread].to("i64").eq(kind)):
            _wake(state, thread)


def _met_as_one(state: State, kind: Value, form: str, first: Value) -> Value:
    """The usual case, in vectors: a whole warp at one shuffle or `__syncwarp()`."""
    builder, lanes, is_sync = state.builder, state.const(WARP), form == "bar.warp"
    if not (is_sync or form.startswith("shfl")):
        return builder.const(False, "bool")
    rows = "position", "site", "members", *(["latest event"] if is_sync else [])
    is_whole = state.row("waits for")[first].to("i64").eq(kind) & state.row("members")[first].eq(-1)
    is_whole &= _are_alike(state, first, lanes, *rows)
    with builder.when(is_whole):
        if is_sync:
            with builder.when(state["is checked"].ne(0)):
                event = add_event(state, masks_of(first)[0], -1, state.row("latest event")[first])
                with builder.each(WARP) as lane:
                    state.row("latest event")[lane + first] = event
        else:
            targets = builder.buffer_at(state.row("target")[first], "i32")
            with builder.each(WARP) as lane:
                source = first + _lane(state, "source", lane + first)
                builder.store(targets, lane, state.row("value")[source])
        _wake_all(state, first, lanes)
    return is_whole


@contextmanager
def _each_of(group: Value, first: Value) -> Iterator[Value]:
    left = group.builder.variable("i64")
    left.set(group)
    with group.builder.loop(lambda: left.get().ne(0)):
        yield first + lowest_bit(left.get())
        left.set(left.get() & left.get() - 1)


def _exchange(state: State, form: str, first: Value, group: Value) -> None:
    builder, values, latest = state.builder, state.row("value"), state.row("latest event")
    opcode, operation, *type = form.split(".")
    total, last = builder.variable("i64"), builder.variable("i64")

    def lanes_where(test: Callable[[Value], Value]) -> Value:
        total.set(0)
        with _each_of(group, first) as other:
            total.set(total.get() | state.flag(test(other)) << other - first)
        return total.get()

    result = group
    if opcode == "bar":
        total.set(0)
        last.set(0)
        with builder.when(state["is checked"].ne(0)):
            with _each_of(group, first) as thread, builder.when(latest[thread].ne(last.get())):
                last.set(latest[thread])
                total.set(joined(state, total.get(), latest[thread]))
            total.set(add_event(state, masks_of(first)[0], group, total.get()))
    elif opcode == "vote":
        ayes = lanes_where(lambda other: values[other].ne(0))
        verdicts = {"all": ayes.eq(group), "any": ayes.ne(0), "uni": ayes.eq(group) | ayes.eq(0)}
        result = state.flag(verdicts[operation]) if operation in verdicts else ayes
    elif opcode == "redux":
        total.set(values[first + lowest_bit(group)].to("i64"))
        with _each_of(group & group - 1, first) as thread:
            a, b = total.get().to("i32"), values[thread]
            if operation in ("min", "max"):
                total.set(extremum(operation, type[0], a, b).to("i64"))
            else:
                total.set(LOGIC.get(operation, Value.__add__)(a, b).to("i64"))
        result = total.get()
    with _each_of(group, first) as thread:
        if opcode == "shfl":
            result = _shuffled(state, first, group, thread)
        elif opcode == "match":
            halves = values, state.row("source")
            result = lanes_where(
                lambda at: reduce(and_, (row[at].eq(row[thread]) for row in halves))
            )
        if opcode == "bar":
            latest[thread] = total.get()
        else:
            builder.write(state.row("target")[thread], result, 4)
        _wake(state, thread)


def _shuffled(state: State, first: Value, group: Value, thread: Value) -> Value:
    source = _lane(state, "source", thread)
    is_absent = ((group & state.row("members")[thread].to("i64")) >> source & 1).eq(0)

    def undefined() -> list[Value]:
        stamp = stamped(state, state.row("site")[thread].to("i64") << SITE_SHIFT | thread)
        gets_junk = races.suspect(state, state["is checked"].ne(0), "inactive lane", stamp)
        return [gets_junk.select(state["junk"].to("i32"), UNDEFINED)]

    return state.builder.lazily(is_absent, undefined, [state.row("value")[first + source]])[0]
