"""A PTX kernel as kernel IR, whose block is a CUDA block and whose lanes are its threads.

Each thread has the number of the basic block that it stands at. A basic block runs once any thread
does, for all of those threads. They are tried in `flow`'s order, so threads that branched apart
meet again as soon as they can. Threads at a barrier stand aside until no other can run.

A basic block is cut into stretches wherever threads must see one another's work. Each stretch is
one `each`, and registers that outlive it are kept in scratch memory.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import TypeVar

from ulpgate.approximations.codegen.ir import Program, Value
from ulpgate.gpu.ptx import floats, flow, tensor_cores, warps  # noqa: F401 (floats fills the table)
from ulpgate.gpu.ptx.flow import BARRIERS, Block, Loop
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
    UnsupportedError,
    Variable,
)
from ulpgate.gpu.ptx.memory import ACCESSES, ATOMICS, Access, Provenance, variables_in
from ulpgate.gpu.ptx.table import Step, as_type, lacking, widened
from ulpgate.gpu.ptx.thread import UNDEFINED, Machine, Site, Threads

# A step is one instruction in one thread. A block may take this many, and its share of the work's.
STEPS = 1 << 32
LOG_WORDS = 1 << 23
Answer = TypeVar("Answer")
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
    settings: list[str]
    sites: list[Site]
    fusing_policies: list[int]


def log_rows(made: Instruction) -> int:
    return len(made.targets) + (made.opcode in ACCESSES or made.opcode == "shfl")


def translate(
    kernel: Kernel, pointers: frozenset[Slot], arch: int, logging: bool = False
) -> Translated:
    """`pointers` has the positions of the parameters that are given arrays."""
    blocks = flow.basic_blocks(kernel.instructions)
    tensor_cores.lower(blocks, arch)
    policies = fuse(blocks)
    translation = _Translation(blocks, pointers, logging)
    machine = translation.machine
    program = machine.builder.finish()
    return Translated(
        program, blocks, machine.variables, list(machine.settings), machine.sites, policies
    )


class _Translation:
    def __init__(self, blocks: list[Block], pointers: frozenset[Slot], logging: bool) -> None:
        everything = [made for block in blocks for made in block.instructions]
        variables = variables_in(everything)
        if len(variables) > _MAX_VARIABLES:
            raise UnsupportedError(f"the kernel has over {_MAX_VARIABLES} variables in memory")
        self.machine = machine = Machine(variables)
        self.builder = builder = machine.builder
        self._logging, self._provenance = logging, Provenance(machine, everything, pointers)
        self._stretches = {block: self._cut(block) for block in blocks}
        self._kept = {register for block in blocks for register in self._read_first(block)}
        self._position = machine.per_thread("position", "i32")
        self._pending = builder.scratch("i64", len(blocks) + 1)
        barriers = [block for block in blocks if block.ends_in_barrier]
        self._barrier_bits = {block: 1 << slot % 63 for slot, block in enumerate(barriers)}
        self._after = {block: flow.reachable(block.successors[0]) for block in barriers}
        with builder.when(machine.status("site").eq(0)):
            self._start_block()
            order = flow.nested(blocks)
            builder.cycle(lambda: self._phase(order))

    def _cut(self, block: Block) -> list[list[Instruction]]:
        stretches: list[list[Instruction]] = [[]]
        shared_accesses: set[str] = set()
        for made in block.instructions:
            is_shared = made.opcode in ACCESSES and self._checked(made, self._is_shared)
            follows_atomic = stretches[-1] and stretches[-1][-1].opcode in ATOMICS
            begins = made.opcode in warps.EXCHANGES | ATOMICS or made.opcode == "bar.warp"
            begins |= is_shared and bool(shared_accesses - {made.opcode})
            is_due = begins or follows_atomic or len(stretches[-1]) >= _STRETCH
            if made.collective or (stretches[-1] and is_due):
                if made.collective and follows_atomic:
                    stretches.append([])
                stretches.append([])
                shared_accesses.clear()
            stretches[-1].append(made)
            shared_accesses |= {made.opcode} if is_shared else set()
        ends_in_atomic = stretches[-1] and stretches[-1][-1].opcode in ATOMICS
        return [*stretches, []] if ends_in_atomic else stretches

    def _is_shared(self, made: Instruction) -> bool:
        return "volatile" in made.modifiers or self._provenance.may_be_in("shared", made)

    def _read_first(self, block: Block) -> Iterator[Register]:
        """The registers that some stretch reads before it writes them."""
        written: set[Register] = set()
        for stretch in self._stretches[block]:
            written = set()
            for made in stretch:
                yield from set(made.reads) - written
                written.update(made.targets)
        if block.test and block.test not in written:
            yield block.test

    def _start_block(self) -> None:
        machine, builder = self.machine, self.builder
        with builder.each(self._padded()) as index:
            first = (index < machine.setting("threads")).select(builder.const(1, "i32"), _EXITED)
            builder.store(self._position, index, first)
        for space in {variable.space for variable in machine.variables} & {"shared", "local"}:
            with builder.each(machine.setting(f"{space} words")) as index:
                filler = builder.const(UNDEFINED << 32 | UNDEFINED, "i64")
                builder.poke(machine.setting(space) + index * 8, filler, 8)
        machine.set_word(self._pending, 1, 1)
        # What a block leaves of its share is not saved up.
        machine.set_status("steps", machine.status("steps").at_least(0) - machine.setting("steps"))

    def _padded(self) -> Value:
        return self.machine.setting("threads") + (WARP - 1) & -WARP

    def _phase(self, order: list[Block | Loop]) -> Value:
        """Runs threads until each has ended or waits, and says whether any waits."""
        machine = self.machine
        machine.set_status("phase", machine.status("phase") + 1)
        machine.set_status("waiting", _EXITED)
        machine.set_status("barrier", 0)
        self._in_order(order)
        waiting = machine.status("waiting")
        machine.set_word(self._pending, waiting, 1)
        return waiting.ne(_EXITED) & machine.status("site").eq(0)

    def _in_order(self, order: list[Block | Loop]) -> None:
        for item in order:
            if isinstance(item, Loop):
                self.builder.cycle(partial(self._iteration, item))
            else:
                with self.builder.when(self._is_pending(item)):
                    self._basic_block(item)

    def _is_pending(self, block: Block) -> Value:
        return self.builder.load(self._pending, block.number).ne(0)

    def _iteration(self, loop: Loop) -> Value:
        self._in_order(loop.body)
        return self._is_pending(loop.head) & self.machine.status("site").eq(0)

    def _basic_block(self, block: Block) -> None:
        machine = self.machine
        machine.set_word(self._pending, block.number, 0)
        # Running a basic block at all costs about as much as 8 instructions in 64 threads.
        steps = machine.status("steps") + (self._padded() + 64) * (len(block.instructions) + 8)
        machine.set_status("steps", steps)
        if any(successor.number <= block.number for successor in block.successors):
            machine.fail_block(steps > STEPS, Site("steps", block.location))
        self._check_barriers(block)
        frame, rows = self._new_frame(block), count(1)
        stretches = self._stretches[block]
        for stretch, following in zip(stretches, [*stretches[1:], []], strict=True):
            if stretch and stretch[0].opcode in warps.EXCHANGES:
                self._post(block, stretch[0])
            if stretch and stretch[0].collective:
                self._checked(stretch[0], lambda made: made.collective.combine(machine))
            with self._threads_at(block, bool(stretch) and stretch[0].opcode in ATOMICS) as threads:
                for made in stretch:
                    for value in self._checked(made, partial(self._perform, threads)):
                        if frame is not None:
                            self._log(threads, frame + self._padded() * next(rows), value)
                if following and following[0].collective:
                    self._checked(following[0], partial(self._post_collective, threads))
                if stretch is stretches[-1]:
                    self._branch(threads, block)
                threads.finish(self._kept)
        if block.ends_in_barrier:
            machine.set_status("waiting", block.successors[0].number)
            machine.set_status("barrier", self._barrier_bits[block])
        elif block.following and not block.test:
            machine.set_word(self._pending, block.following.number, 1)

    def _check_barriers(self, block: Block) -> None:
        """No thread may act past a barrier at which others wait, or wait at another."""
        effects = {*ACCESSES} - {"ld", "ldu"}
        acts = any(made.opcode in effects for made in block.instructions)
        bits = 0
        for barrier, bit in self._barrier_bits.items():
            is_another = block.ends_in_barrier and barrier is not block
            bits |= bit if is_another or (acts and block in self._after[barrier]) else 0
        if bits:
            waits = (self.machine.status("barrier") & bits).ne(0)
            self.machine.fail_block(waits, Site("barrier", block.location))

    @contextmanager
    def _threads_at(self, block: Block, one_by_one: bool) -> Iterator[Threads]:
        machine, builder = self.machine, self.builder
        with ExitStack() as inside:
            if one_by_one:
                turn = inside.enter_context(builder.repeat(threads := machine.setting("threads")))
                thread = machine.setting("atomics").ne(0).select(threads - 1 - turn, turn)
                is_here = builder.load(self._position, thread).eq(block.number)
                inside.enter_context(builder.when(is_here))
                lane = inside.enter_context(builder.each(1))
                index, active = lane + thread, lane.eq(0)
            else:
                index = inside.enter_context(builder.each(self._padded()))
                active = builder.load(self._position, index).eq(block.number)
            with builder.when(active):
                yield Threads(machine, index, active)

    def _post(self, block: Block, made: Instruction) -> None:
        with self.builder.each(self._padded()) as index:
            active = self.builder.load(self._position, index).eq(block.number)
            threads = Threads(self.machine, index, active)
            if made.guard:
                active &= as_type(threads.fetch(made.guard, "pred"), "pred")
            value = self._checked(made, lambda made: warps.posted(self._step(threads, made)))
            self.builder.store(warps.board(threads), index, active.select(value, warps.ABSENT))

    def _post_collective(self, threads: Threads, made: Instruction) -> None:
        step = self._step(threads, made)
        on = threads.active & step.integer(made.guard, "pred") if made.guard else threads.active
        made.collective.post(threads, step, on)

    def _branch(self, threads: Threads, block: Block) -> None:
        builder = self.builder
        following, taken = (
            builder.const(successor.number if successor else _EXITED, "i32")
            for successor in (block.following, block.taken)
        )
        if block.test:
            test = as_type(threads.fetch(block.test, "pred"), "pred")
            following = test.select(taken, following)
            for goes, successor in ((test, block.taken), (~test, block.following)):
                if successor:
                    with builder.when(goes):
                        self.machine.set_word(self._pending, successor.number, 1)
        builder.store(self._position, threads.index, following)

    def _step(self, threads: Threads, made: Instruction) -> Step:
        def fail(test: Value, text: str) -> None:
            if made.guard:
                test &= as_type(threads.fetch(made.guard, "pred"), "pred")
            threads.fail(test, Site("other", made.location, text))

        return Step(made, self.builder, threads.fetch, self.machine.setting, fail)

    def _perform(self, threads: Threads, made: Instruction) -> list[Value]:
        """Gives the values for the log."""
        step = self._step(threads, made)
        guard = step.integer(made.guard, "pred") if made.guard else None
        extra: list[Value] = []
        if made.collective:
            results = made.collective.collect(threads, step)
        elif made.opcode == "wgmma" and made.modifiers[0] in ("commit_group", "wait_group"):
            results = []
        elif made.opcode in ACCESSES:
            on = threads.active if guard is None else threads.active & guard
            access = Access(threads, step, self._provenance, on)
            results, extra = access.perform(), [access.address]
        elif made.opcode in warps.EXCHANGES:
            results = warps.exchanged(threads, step)
            extra = [warps.shuffle_source(threads, step)[0]] if made.opcode == "shfl" else []
        elif made.opcode == "trap":
            threads.fail(threads.active, Site("trap", made.location))
            results = []
        elif made.opcode in ("bar", "bar.warp"):
            if len(made.operands) != 1 or made.modifiers:
                raise UnsupportedError("the simulator lacks barriers for part of a block")
            results = []
        else:
            results = list(step.results())
        if made.opcode in BARRIERS and not isinstance(made.sources[0], Immediate):
            raise lacking(made)
        for target, value in zip(made.targets, results, strict=True):
            is_signed = made.opcode in ("ld", "ldu", "cvt", "mov") and made.types[0][0] == "s"
            extends = is_signed and target.bits == 64 and TYPE_BITS[made.types[0]] < 64
            threads.write(target, widened(value.to("i32"), True) if extends else value, guard)
        return [*(threads.written[target] for target in made.targets), *extra]

    @staticmethod
    def _checked(made: Instruction, translate: Callable[[Instruction], Answer]) -> Answer:
        """PTX that ptxas would refuse, such as too few operands, fails inside its meaning."""
        try:
            return translate(made)
        except KernelError as error:
            error.location = error.location or made.location
            raise
        except (TypeError, ValueError, LookupError, AssertionError, OverflowError) as error:
            raise KernelError(f"`{made}` does not take these operands", made.location) from error

    def _new_frame(self, block: Block) -> Value | None:
        """Where the log's next row starts. A full log starts again, and shows as overfull."""
        if not self._logging:
            return None
        machine, builder, padded = self.machine, self.builder, self._padded()
        start = machine.status("logged")
        end = start + padded * (1 + sum(map(log_rows, block.instructions)))
        machine.set_status("logged", end)
        start = (end <= LOG_WORDS).select(start, 0)
        with builder.each(padded) as index:
            ran = builder.load(self._position, index).eq(block.number)
            number = ran.select(builder.const(block.number, "i64"), 0)
            builder.store(builder.buffer("log", "i64", "output"), index + start, number)
        return start

    def _log(self, threads: Threads, start: Value, value: Value) -> None:
        if value.type == "bool":
            value = value.select(self.builder.const(1, "i64"), 0)
        log = self.builder.buffer("log", "i64", "output")
        self.builder.store(log, threads.index + start, as_type(value, "b64"))
