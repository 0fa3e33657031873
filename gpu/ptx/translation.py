"""A PTX kernel as kernel IR, whose block is a CUDA block and whose lanes are its threads.

A thread's position is the number of the basic block that it stands at. A basic block runs once any
thread does, for all of those threads. A round tries them in `flow`'s order, so threads that
branched apart meet again as soon as they can. Rounds go on until every thread has ended.

A basic block is cut into stretches at each instruction that a routine performs, such as an access.
Each stretch is one `each`, and registers that outlive it are kept in scratch memory.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count

from ulpgate.approximations.codegen.ir import Program, Value
from ulpgate.gpu.ptx import async_copy, flow, memory, races, tensor_cores, warps
from ulpgate.gpu.ptx.accesses import Access, modifiers_of
from ulpgate.gpu.ptx.async_copy import ASYNCHRONOUS
from ulpgate.gpu.ptx.flow import Block, Loop
from ulpgate.gpu.ptx.fusing import fuse
from ulpgate.gpu.ptx.kernel import (
    TYPE_BITS,
    WARP,
    Immediate,
    Instruction,
    Kernel,
    KernelError,
    Register,
    Slot,
    Special,
    UnsupportedError,
    Variable,
    registers_in,
)
from ulpgate.gpu.ptx.memory import ACCESSES, ATOMICS, Provenance
from ulpgate.gpu.ptx.ordering import ATOMIC
from ulpgate.gpu.ptx.state import SPACES
from ulpgate.gpu.ptx.table import Step, as_type, widened
from ulpgate.gpu.ptx.thread import UNDEFINED, Collective, Machine, Site, Threads
from ulpgate.gpu.ptx.transfers import region_at

# A step is one instruction in one thread. A block may take this many, and its share of the work's.
STEPS = 1 << 32
LOG_WORDS = 1 << 25
_EXITED = 0
_MAX_VARIABLES = 1000  # their origins must fit in 32 bits
_STRETCH = 64  # instructions; LLVM's time grows faster than a stretch's length


@dataclass(frozen=True)
class Translated:
    """With logging, each run of a basic block adds a frame to the output `log`: a row of its
    number in the threads that ran it, then for each instruction a row for each target and,
    for an access or a shuffle, one of the host addresses or of the source threads."""

    program: Program
    blocks: list[Block]
    variables: list[Variable]
    slots: list[Slot]
    settings: list[str]
    sites: list[Site]
    fusing_policies: list[int]
    has_copies: bool  # asynchronous ones
    has_atomics: bool
    blocks_communicate: bool  # by atomics


def log_rows(issued: Instruction) -> int:
    return len(issued.targets) + (issued.opcode in ACCESSES or issued.opcode == "shfl")


@contextmanager
def _reading(issued: Instruction) -> Iterator[None]:
    """PTX that ptxas would refuse, such as too few operands, fails inside its meaning."""
    try:
        yield
    except KernelError as error:
        error.location = error.location or issued.location
        raise
    except (
        TypeError,
        ValueError,
        LookupError,
        AssertionError,
        OverflowError,
        AttributeError,
    ) as error:
        raise KernelError(f"`{issued}` does not take these operands", issued.location) from error


def translate(
    kernel: Kernel, pointers: frozenset[Slot], arch: int, logging: bool = False
) -> Translated:
    instructions: list[Instruction] = []
    for issued in kernel.instructions:
        with _reading(issued):
            instructions += async_copy.lowered(issued)
    blocks = flow.basic_blocks(instructions)
    tensor_cores.lower(blocks, arch)
    policies = fuse(blocks)
    blocks[0].instructions[:0] = [
        Instruction("mov", (f"b{max(register.bits, 16)}",), (register, Special("%filler")))
        for register in sorted(flow.read_unwritten(blocks), key=str)
        if register.bits > 1
    ]
    if any(
        item.opcode in ("mbarrier", "atom") or "volatile" in item.modifiers for item in instructions
    ):
        for block in blocks:  # only in a loop that spins can threads fall behind
            block.instructions = warps.with_gathering(block.instructions)
    blocks = flow.cut_at_meetings(blocks)
    instructions = [issued for block in blocks for issued in block.instructions]
    provenance = Provenance(instructions, pointers)
    if len(provenance.variables) > _MAX_VARIABLES:
        raise UnsupportedError(f"the kernel has over {_MAX_VARIABLES} variables in memory")
    machine = Machine(kernel, provenance.variables, arch)
    atomics = _Translation(machine, blocks, provenance, logging).atomics
    has_reductions = any(str(issued).startswith("cp.reduce") for issued in instructions)
    return Translated(
        machine.builder.finish(), blocks, provenance.variables, provenance.slots,
        list(machine.settings), machine.sites, policies,
        has_copies=any(map(_is_asynchronous, instructions)),
        has_atomics=has_reductions or any(issued.opcode in ATOMICS for issued in atomics),
        blocks_communicate=has_reductions or not all(map(provenance.is_shared, atomics)),
    )  # fmt: skip


class _Translation:
    def __init__(
        self, machine: Machine, blocks: list[Block], provenance: Provenance, logging: bool
    ) -> None:
        self.machine, self.state, self._logging = machine, machine.state, logging
        self.builder = builder = machine.builder
        order = flow.nested(blocks)
        flags = memory.ordering_flags(blocks, order, provenance)
        self.atomics = {access for access, own in flags.items() if own & ATOMIC}
        plain = [block for block in blocks if _is_syncthreads(block.meeting)]
        self._barrier_bits = {block: 1 << slot % 63 for slot, block in enumerate(plain)}
        self._after = {block: flow.reachable(block.successors[0]) for block in plain}
        instructions = [issued for block in blocks for issued in block.instructions]
        unrivalled = memory.unrivalled_reads(flow.phases(blocks, self._after), provenance)
        kinds = dict.fromkeys(unrivalled, "unrivalled")
        kinds |= dict.fromkeys(memory.agreed_stores(instructions), "agreed")
        decisive = set().union(*map(memory.decisive_reads, blocks))
        self._collectives: dict[Instruction, Collective] = {}
        for issued in instructions:
            with _reading(issued):
                if issued.collective:
                    self._collectives[issued] = issued.collective
                elif issued.opcode in ACCESSES:
                    facts = provenance.region(issued), flags[issued], kinds.get(issued, "plain")
                    self._collectives[issued] = Access(machine, issued, *facts, issued in decisive)
                elif issued.opcode in ASYNCHRONOUS:
                    self._collectives[issued] = async_copy.operation(machine, issued)
        self._stretches = {block: self._cut(block) for block in blocks}
        machine.kept = {register for block in blocks for register in self._read_first(block)}
        self._position = self.state.row("position")
        self._pending = builder.scratch("i64", len(blocks) + 1)
        self._has_barriers = any(_is_barrier(block.meeting) for block in blocks)
        self._waits_for_blocks = memory.waits_for_blocks(order, self.atomics, provenance)
        self._may_wait = any(block.meeting for block in blocks)
        with builder.when(self.state.is_sound):
            self._start_block()
            builder.cycle(partial(self._round, order))

    def _cut(self, block: Block) -> list[list[Instruction]]:
        """A collective comes first in its stretch, and posts its operands in the one before."""
        stretches: list[list[Instruction]] = [[]]
        for issued in block.instructions:
            if issued in self._collectives or len(stretches[-1]) >= _STRETCH:
                stretches.append([])
            stretches[-1].append(issued)
        return stretches

    def _read_first(self, block: Block) -> Iterator[Register]:
        """The registers that some stretch reads before it writes them."""
        written: set[Register] = set()
        for stretch in self._stretches[block]:
            is_collective = bool(stretch) and stretch[0] in self._collectives
            if is_collective:
                first = stretch[0]
                yield from set(registers_in((first.sources, first.guard or ""))) - written
                yield from [first.guard, *first.targets] if first.guard and first.targets else []
            written = set(stretch[0].targets if is_collective else ())
            for issued in stretch[is_collective:]:
                yield from set(issued.reads) - written
                written.update(issued.targets)
        if block.test and block.test not in written:
            yield block.test

    def _set_pending(self, block: Block | None, value: int = 1) -> None:
        if block:
            self.builder.store(self._pending, *map(self.state.const, (block.number, value)))

    def _start_block(self) -> None:
        machine, builder, state = self.machine, self.builder, self.state
        number = machine.setting("first block") + builder.block
        is_reversed = machine.setting("atomics").ne(0) & (not self._waits_for_blocks)
        state["block"] = is_reversed.select(machine.setting("blocks") - 1 - number, number)
        state["pending blocks"] = builder.address(self._pending)
        with builder.each(machine.lanes) as index:
            self._position[index] = state.flag(index < machine.setting("threads"))
        spaces = {variable.space for variable in machine.variables} & {"shared", "local"}
        for name in sorted(spaces) + (["barriers"] if self._has_barriers else []):
            memory = builder.buffer_at(machine.setting(name), "i32")
            filler = builder.const(0 if name == "barriers" else UNDEFINED, "i32")
            with builder.each(machine.setting(f"{name} words")) as index:
                builder.store(memory, index, filler)
        builder.store(self._pending, state.const(1), state.const(1))
        # What a block leaves of its share is not saved up.
        allowed = state["most steps"].at_most(state["steps"] + STEPS)
        state["most steps"] = allowed + machine.setting("steps")
        with builder.when(state["is checked"].ne(0)):
            races.start_block(state)

    def _round(self, order: list[Block | Loop]) -> Value:
        """Runs threads until each has ended or waits, and says whether any is left."""
        self._in_order(order)
        if not self._may_wait:
            return self.builder.const(False, "bool")
        with self.builder.when(self._any_thread(lambda position: position < 0)):
            # Threads may have ended that others wait for. Only after that are they stuck.
            self._meet_in_warps(is_stuck=0)
            if self._has_barriers:
                warps.meet_at_barriers(self.state, 0)
            with self.builder.when(~self._any_thread(lambda position: position > 0)):
                self._meet_in_warps(is_stuck=1)
            if self._has_barriers:
                with self.builder.when(~self._any_thread(lambda position: position > 0)):
                    warps.meet_at_barriers(self.state, 1)
        return self._any_thread(lambda position: position > 0) & self.state.is_sound

    def _meet_in_warps(self, is_stuck: int) -> None:
        for form, kind in self.machine.exchanges.items():
            warps.meet_in_warps(self.state, kind, is_stuck, form=form)

    def _any_thread(self, test: Callable[[Value], Value]) -> Value:
        return self.state.holds_anywhere(self.machine.lanes, lambda at: test(self._position[at]))

    def _in_order(self, order: list[Block | Loop]) -> None:
        for item in order:
            if isinstance(item, Block):
                with self.builder.when(self._is_pending(item)):
                    self._basic_block(item)
            elif self._may_spin(item):  # one turn in a round, so that other threads can end it
                self._may_wait = True
                self._in_order(item.body)
            else:
                self.builder.cycle(partial(self._iteration, item))

    def _may_spin(self, loop: Loop) -> bool:
        return any(
            issued.targets and (issued in self.atomics or issued.opcode == "mbarrier")
            for block in loop.blocks
            for issued in block.instructions
        )

    def _is_pending(self, block: Block) -> Value:
        return self.builder.load(self._pending, block.number).ne(0)

    def _iteration(self, loop: Loop) -> Value:
        self._in_order(loop.body)
        return self._is_pending(loop.head) & self.state.is_sound

    def _basic_block(self, block: Block) -> None:
        machine, state = self.machine, self.state
        self._set_pending(block, 0)
        # Running a basic block at all costs about as much as 8 instructions in 64 threads.
        state["steps"] = steps = state["steps"] + (machine.lanes + 64) * (
            len(block.instructions) + 8
        )
        if any(successor.number <= block.number for successor in block.successors):
            site = machine.site(Site(block.location))
            state.fail(steps > state["most steps"], "steps", site, state.const(0))
        self._check_barriers(block)
        frame, rows = self._new_frame(block), count(1)

        def log(threads: Threads, values: list[Value]) -> None:
            if frame is not None:
                for value in values:
                    self._log(threads, frame + machine.lanes * next(rows), value)

        stretches, meeting = self._stretches[block], None
        if block.meeting:
            with _reading(block.meeting):
                meeting = warps.meeting(machine, block.meeting)
        for stretch, following in zip(stretches, [*stretches[1:], []], strict=True):
            if stretch and stretch[0] in self._collectives:
                with _reading(stretch[0]):
                    self._collectives[stretch[0]].combine(machine)
            with self._threads_at(block.number) as threads:
                for issued in stretch:
                    with _reading(issued):
                        if meeting and issued is block.meeting:
                            meeting.post(threads, self._step(threads, issued), threads.active)
                        else:
                            log(threads, self._perform(threads, issued))
                if following and following[0] in self._collectives:
                    with _reading(following[0]):
                        self._post(threads, following[0])
                if stretch is stretches[-1]:
                    self._branch(threads, block)
                threads.finish()
        if meeting and block.meeting:
            if block in self._barrier_bits:
                state["barrier bits"] = self._barrier_bits[block]
            meeting.combine(machine)
            if frame is not None and block.meeting.targets:
                with self.builder.each(machine.lanes) as index:
                    threads = Threads(machine, index, index >= 0)
                    log(threads, [threads.fetch(item, "b32") for item in block.meeting.targets])
                    source = (index & -WARP) + (state.row("source")[index] & WARP - 1).to("i64")
                    log(threads, [source] if block.meeting.opcode == "shfl" else [])
        elif not block.test:
            self._set_pending(block.following)

    def _check_barriers(self, block: Block) -> None:
        """No thread may act past a `__syncthreads()` at which others wait."""
        if any(issued.opcode in ("st", *ATOMICS) for issued in block.instructions):
            bits = 0
            for barrier, bit in self._barrier_bits.items():
                bits |= (
                    bit if block.number > barrier.number and block in self._after[barrier] else 0
                )
            if bits:
                site = self.builder.read(
                    self.state["barriers"] + 8 * warps.BARRIER.index("site"), 8
                )
                waits = (self.state["barrier bits"] & bits).ne(0)
                self.state.fail(waits, "deadlock", site, self.state.const(0))

    @contextmanager
    def _threads_at(self, position: int) -> Iterator[Threads]:
        with self.builder.each(self.machine.lanes) as index:
            active = self._position[index].eq(position)
            with self.builder.when(active):
                yield Threads(self.machine, index, active)

    def _post(self, threads: Threads, issued: Instruction) -> None:
        step = self._step(threads, issued)
        on = (
            step.integer(issued.guard, "pred") if issued.guard else self.builder.const(True, "bool")
        )
        self._collectives[issued].post(threads, step, on)

    def _branch(self, threads: Threads, block: Block) -> None:
        builder, sign = self.builder, -1 if block.meeting else 1
        following, taken = (
            builder.const(sign * successor.number if successor else _EXITED, "i32")
            for successor in (block.following, block.taken)
        )
        if block.test:
            test = as_type(threads.fetch(block.test, "pred"), "pred")
            following = test.select(taken, following)
            for goes, successor in ((test, block.taken), (~test, block.following)):
                with builder.when(goes):
                    self._set_pending(successor)
        self._position[threads.index] = following

    def _step(self, threads: Threads, issued: Instruction) -> Step:
        def fail(test: Value, text: str) -> None:
            if issued.guard:
                test &= as_type(threads.fetch(issued.guard, "pred"), "pred")
            threads.fail(test, Site(issued.location, text))

        return Step(issued, self.builder, threads.fetch, self.machine.setting, fail)

    def _perform(self, threads: Threads, issued: Instruction) -> list[Value]:
        """Gives the values for the log."""
        step, state = self._step(threads, issued), self.state
        guard = step.integer(issued.guard, "pred") if issued.guard and issued.targets else None
        results: list[Value] = []
        if issued in self._collectives:
            results = self._collectives[issued].collect(threads, step)
        elif issued.opcode == "trap":
            step.fail(threads.active, "traps, or fails an assertion")
        elif str(issued) == "elect.sync":
            leader = warps.lowest_bit(step.integer(issued.sources[0], "b32"))
            results = [leader, leader.eq(threads.number & WARP - 1)]
        elif issued.opcode == "isspacep":
            (space,) = modifiers_of(issued, "global|shared(::cta)?|local|const|param")
            region = state.region(region_at(state, step.integer(issued.sources[0], "u64")))
            results = [region["space"].eq(SPACES.index(space.removesuffix("::cta")))]
        elif issued.opcode != "fence":
            results = list(step.results())
        for target, value in zip(issued.targets, results, strict=True):
            is_signed = issued.opcode in ("ld", "ldu", "cvt", "mov") and issued.types[0][0] == "s"
            extends = is_signed and target.bits == 64 and TYPE_BITS[issued.types[0]] < 64
            threads.write(target, widened(value.to("i32"), True) if extends else value, guard)
        hosts = (
            [state.row("host")[threads.index]]
            if issued.opcode in ACCESSES and self._logging
            else []
        )
        return [*(threads.written[target] for target in issued.targets), *hosts]

    def _new_frame(self, block: Block) -> Value | None:
        """Where the log's next row starts. A full log starts again, and shows as overfull."""
        if not self._logging:
            return None
        builder, lanes, start = self.builder, self.machine.lanes, self.state["logged"]
        end = start + lanes * (1 + sum(map(log_rows, block.instructions)))
        self.state["logged"] = end
        start = (end <= LOG_WORDS).select(start, 0)
        with builder.each(lanes) as index:
            number = (
                self._position[index].eq(block.number).select(self.state.const(block.number), 0)
            )
            builder.store(builder.buffer("log", "i64", "output"), index + start, number)
        return start

    def _log(self, threads: Threads, start: Value, value: Value) -> None:
        value = self.state.flag(value) if value.type == "bool" else value
        log = self.builder.buffer("log", "i64", "output")
        self.builder.store(log, threads.index + start, as_type(value, "b64"))


def _is_asynchronous(issued: Instruction) -> bool:
    return issued.opcode in ASYNCHRONOUS or "copy" in issued.modifiers


def _is_barrier(meeting: Instruction | None) -> bool:
    return meeting is not None and meeting.opcode in ("bar", "bar.red", "bar.arrive")


def _is_syncthreads(meeting: Instruction | None) -> bool:
    if meeting is None or meeting.opcode not in ("bar", "bar.red"):
        return False
    return meeting.sources[: -1 if meeting.opcode == "bar.red" else None] == (Immediate(0),)
