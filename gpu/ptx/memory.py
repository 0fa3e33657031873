"""What is known of accesses before a kernel runs: the arrays they reach, and what they order."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import takewhile

from ulpgate.gpu.ptx import flow, ordering
from ulpgate.gpu.ptx.kernel import (
    TYPE_BITS,
    Address,
    Instruction,
    Operand,
    Parameter,
    Register,
    Slot,
    Special,
    Variable,
    leaves,
    registers_in,
)
from ulpgate.gpu.ptx.transfers import ANY_REGION, NOT_SHARED

ACCESSES = {"ld": "reads", "ldu": "reads", "st": "writes", "atom": "updates", "red": "updates"}
ATOMICS = frozenset({"atom", "red"})
_MAY_GIVE_ADDRESS = frozenset({"mov", "cvta", "cvt", "add", "sub", "selp", "and", "or", "xor"})
_UNKNOWN = -1
_KEEP_ALL_BITS = frozenset({
    "add", "sub", "mul", "fma", "mad", "div", "min", "max", "neg", "not", "xor", "mov", "setp",
})  # fmt: skip


class Provenance:
    """The regions that each register may point into. Knowing the one saves a lookup by lane.

    Region 0 is all of shared memory. Then come the variables, and then the arguments' arrays.
    """

    def __init__(self, instructions: Sequence[Instruction], pointers: frozenset[Slot]) -> None:
        named = (leaf for issued in instructions for leaf in leaves(issued.operands))
        self.variables = list(dict.fromkeys(leaf for leaf in named if isinstance(leaf, Variable)))
        self.slots = sorted(pointers, key=str)
        self.numbers = {key: at for at, key in enumerate([*self.variables, *self.slots], 1)}
        self._regions: defaultdict[Register, set[int]] = defaultdict(set)
        changed = True
        while changed:
            changed = False
            for issued in instructions:
                found = self._given_by(issued)
                for target in issued.targets if found else ():
                    changed |= not found <= self._regions[target]
                    self._regions[target] |= found

    def _given_by(self, issued: Instruction) -> set[int]:
        if issued.opcode == "mad":
            return self._of(issued.sources[2:])
        if issued.opcode in _MAY_GIVE_ADDRESS:
            return self._of(issued.sources)
        is_fetched = issued.opcode in (*ACCESSES, "shfl") and issued.types[-1:] != ["f64"]
        return {_UNKNOWN} if is_fetched and any(t.bits == 64 for t in issued.targets) else set()

    def _of(self, operand: Operand) -> set[int]:
        if isinstance(operand, tuple):
            return set().union(*map(self._of, operand))
        if isinstance(operand, Address) and isinstance(operand.base, Parameter):
            slots = operand.base.position, (operand.base.position, operand.offset & -8)
            return {self.numbers[slot] for slot in slots if slot in self.numbers}
        if isinstance(operand, Address):
            return self._of(operand.base)
        if isinstance(operand, Variable):
            return {self.numbers[operand]}
        return self._regions[operand] if isinstance(operand, Register) else set()

    def region(self, access: Instruction) -> int:
        """A number below 0 where only the address can tell."""
        found = self._of(access.sources[:1])
        if len(found) == 1 and _UNKNOWN not in found:
            return next(iter(found))
        if any(word.startswith("shared") for word in access.modifiers):
            return 0
        return NOT_SHARED if "global" in access.modifiers else ANY_REGION

    def is_shared(self, access: Instruction) -> bool:
        region = self.region(access)
        is_variable = 0 < region <= len(self.variables)
        return not region or (is_variable and self.variables[region - 1].space == "shared")


def may_update(
    instructions: Sequence[Instruction], pointers: frozenset[Slot], position: int
) -> bool:
    """Whether an atomic may reach the array that the kernel gets at `position`."""
    if not (atomics := [issued for issued in instructions if issued.opcode in ATOMICS]):
        return False
    provenance = Provenance(instructions, pointers)
    reaching = provenance.numbers[position], ANY_REGION, NOT_SHARED
    return any(provenance.region(atomic) in reaching for atomic in atomics)


def _loops(order: list[flow.Block | flow.Loop]) -> Iterator[list[Instruction]]:
    for loop in (item for item in order if isinstance(item, flow.Loop)):
        yield from _loops(loop.body)
        yield [issued for block in loop.blocks for issued in block.instructions]


def _polled(order: list[flow.Block | flow.Loop]) -> Iterator[Operand]:
    """The addresses that a loop reads again and again as volatile, while it stores nothing."""
    for body in _loops(order):
        written = {target for issued in body for target in issued.targets}
        if not any(issued.opcode == "st" for issued in body):
            places = (issued.sources[0] for issued in body if "volatile" in issued.modifiers)
            yield from (place for place in places if written.isdisjoint(registers_in(place)))


def waits_for_blocks(
    order: list[flow.Block | flow.Loop], atomics: set[Instruction], provenance: Provenance
) -> bool:
    """Whether a loop watches a flag in global memory, so that blocks must come in their order.

    One that takes a lock does not: it swaps in something other than what it found.
    """

    def watches(access: Instruction) -> bool:
        swaps = "exch" in access.modifiers or (
            "cas" in access.modifiers and access.sources[1] != access.sources[2]
        )
        return access in atomics and bool(access.targets) and not swaps

    reaches = (
        [item for item in body if item.opcode in ACCESSES and not provenance.is_shared(item)]
        for body in _loops(order)
    )
    return any(accesses and all(map(watches, accesses)) for accesses in reaches)


def agreed_stores(instructions: list[Instruction]) -> Iterator[Instruction]:
    """Stores of a butterfly's sum, or of what is computed from it and nothing of a lane's own.

    A fused product makes the lanes' sums differ in the last bits, and any one of them is right.
    """
    swapped: set[Operand] = set()
    for issued in instructions:  # a shuffle has 32 bits, so other widths are packed for it
        unpacks = issued.opcode in ("cvt", "mov", "prmt") and swapped & set(leaves(issued.sources))
        if unpacks or "bfly" in issued.modifiers:
            swapped.update(issued.targets)
    reduced: set[Register] = set()
    own: set[Operand] = {Special(f"%{name}") for name in ("tid.x", "tid.y", "tid.z", "laneid")}
    for _ in range(2 if swapped else 0):  # the second pass follows values round loops
        for issued in instructions:
            sources = set(leaves(issued.sources))
            if issued.opcode in ("add", "fma") and not sources.isdisjoint(swapped):
                reduced.update(issued.targets)
            elif issued.opcode in ("atom", "shfl") or not sources.isdisjoint(own):
                own.update(issued.targets)
            elif not sources.isdisjoint(reduced):
                reduced.update(issued.targets)
    for issued in instructions if reduced else ():
        if issued.opcode == "st" and all(
            part in reduced and part not in own for part in leaves(issued.sources[1:2])
        ):
            yield issued


def _swap_starts(instructions: list[Instruction], used: set[Register]) -> Iterator[Instruction]:
    """Reads that start a compare-and-swap, which is right whatever they gave if it can retry."""
    swaps = [issued for issued in instructions if "cas" in issued.modifiers]
    retried = [swap for swap in swaps if not used.isdisjoint(swap.targets)]
    expected, count = {swap.sources[1] for swap in retried}, 0
    while count < (count := len(expected)):
        for issued in instructions:
            if issued.opcode == "mov" and not expected.isdisjoint(issued.targets):
                expected.update(registers_in(issued.sources))
    places = set()  # that a later instruction swaps
    for issued in reversed(instructions if swaps else []):
        if issued in retried or (issued in swaps and not isinstance(issued.sources[1], Register)):
            places.add(issued.sources[0])
        if issued.opcode == "ld" and (issued.sources[0] in places or expected & {*issued.targets}):
            yield issued


def _unfenced_stores(
    blocks: list[flow.Block], flags: dict[Instruction, int]
) -> Iterator[Instruction]:
    """Plain ones that nothing can release to another block. A named barrier may hand one on."""

    def may_release(issued: Instruction) -> bool:
        is_named = issued.opcode.startswith("bar") and len(issued.sources) > 1
        releases = not {"release", "acq_rel"}.isdisjoint(issued.modifiers)
        return is_named or releases or issued.opcode in ("fence", "mbarrier")

    releasing = {block for block in blocks if any(map(may_release, block.instructions))}
    count = 0
    while count < (count := len(releasing)):  # and those that lead to one
        releasing.update(one for one in blocks[::-1] if not releasing.isdisjoint(one.successors))
    for block in blocks:
        if releasing.isdisjoint(block.successors):
            for issued in takewhile(lambda one: not may_release(one), block.instructions[::-1]):
                if issued.opcode == "st" and not flags[issued]:
                    yield issued


def ordering_flags(
    blocks: list[flow.Block], order: list[flow.Block | flow.Loop], provenance: Provenance
) -> dict[Instruction, int]:
    """Which accesses are atomic, and which acquire or release.

    In global memory, an atomic releases if it says so or a fence comes before it.
    """
    everything = [issued for block in blocks for issued in block.instructions]
    used = {register for issued in everything for register in registers_in(issued.sources)}
    used |= {block.test for block in blocks if block.test}
    polled = set(_polled(order))
    starts = set(_swap_starts(everything, used))
    has_fence = any(issued.opcode == "fence" for issued in everything)
    flags, fenced = {}, 0
    for issued in everything:
        words = set(issued.modifiers)
        if issued.opcode == "fence" and fenced != ordering.RELEASES:
            fenced = ordering.RELEASES | (ordering.RELEASES_TO_BLOCK if "cta" in words else 0)
        if issued.opcode not in ACCESSES or not issued.sources:
            continue
        reads, is_shared = issued.opcode != "st", provenance.is_shared(issued)
        is_strong = issued.opcode in ATOMICS or bool(words & {"relaxed", "acquire", "release"})
        is_strong |= reads and "volatile" in words and issued.sources[0] in polled
        own = ordering.ATOMIC if is_strong or issued in starts else 0
        own |= ordering.BLOCK_SCOPE if "cta" in words else 0
        if is_strong and not used.isdisjoint(issued.targets):
            may_acquire = is_shared or has_fence or words & {"acquire", "acq_rel", "volatile"}
            own |= ordering.ACQUIRES if may_acquire else 0
        if issued.opcode not in ("ld", "ldu") and (is_strong or "volatile" in words):
            own |= ordering.RELEASES if is_shared or words & {"release", "acq_rel"} else fenced
        flags[issued] = own
    if any(own & ordering.ACQUIRES for own in flags.values()):
        return flags | dict.fromkeys(_unfenced_stores(blocks, flags), ordering.RELEASES_TO_BLOCK)
    return {issued: own & ~ordering.RELEASES for issued, own in flags.items()}


def unrivalled_reads(
    phases: list[set[flow.Block]], provenance: Provenance
) -> Iterator[Instruction]:
    """Reads of shared memory between barriers that have no write to it between them."""
    for phase in phases:
        body = [issued for block in phase for issued in block.instructions]
        writes = (issued for issued in body if issued.opcode in ("st", "cp", *ATOMICS))
        if not any(
            "bulk" in write.modifiers
            if write.opcode == "cp"
            else provenance.is_shared(write) or provenance.region(write) == ANY_REGION
            for write in writes
        ):
            yield from (read for read in body if read.opcode == "ld" and provenance.is_shared(read))


def decisive_reads(block: flow.Block) -> set[Instruction]:
    """Loads whose values reach a store, an atomic or a branch in every thread that runs them."""
    reaching: set[Operand] = {block.test} if block.test else set()
    found = set()
    for issued in reversed(block.instructions):
        is_needed = bool(issued.targets) and reaching.issuperset(issued.targets)
        reaching.difference_update(issued.targets)
        if issued.opcode == "ld" and is_needed:
            found.add(issued)
        if issued.opcode in ("st", *ATOMICS):
            reaching.update([issued.guard] if issued.guard else registers_in(issued.sources))
        elif is_needed and not issued.guard:
            reaching.update(registers_in(_deciding_sources(issued)))
    return found


def _deciding_sources(issued: Instruction) -> tuple[Operand, ...]:
    """A conversion to a narrower integer may drop the very bytes that race."""
    if issued.opcode == "cvt":
        to, of = issued.types[0], issued.types[-1]
        is_cut = to[0] in "us" and of[0] in "us" and TYPE_BITS[to] < TYPE_BITS[of]
        return () if is_cut else issued.sources
    if issued.opcode == "selp":
        return issued.sources[2:]
    return issued.sources if issued.opcode in _KEEP_ALL_BITS else ()
