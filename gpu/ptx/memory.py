"""Loads, stores and atomics: the array that each reaches, what it orders, and its operands."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import reduce

from ulpgate.approximations.codegen.ir import Value
from ulpgate.gpu.ptx import flow, ordering, transfers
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
from ulpgate.gpu.ptx.state import DATA_WORDS
from ulpgate.gpu.ptx.table import Step, as_type, lacking, widened
from ulpgate.gpu.ptx.thread import Machine, Site, Threads
from ulpgate.gpu.ptx.transfers import ANY_REGION, NOT_SHARED, SECOND_OPERAND, Form

ACCESSES = {"ld": "reads", "ldu": "reads", "st": "writes", "atom": "updates", "red": "updates"}
ATOMICS = frozenset({"atom", "red"})
_HALVES = "f16 f16x2 bf16 bf16x2"
_ATOMIC_TYPES = {
    **dict.fromkeys(("and", "or", "xor", "exch"), "b32 b64"),
    **dict.fromkeys(("inc", "dec"), "u32"),
    **dict.fromkeys(("min", "max"), f"u32 s32 u64 s64 {_HALVES}"),
    "add": f"u32 s32 u64 s64 f32 f64 {_HALVES}",
    "cas": "b16 b32 b64",
}
SPACE, SCOPE = "global|shared(::cta)?|local|const|param(::entry)?", "cta|gpu|sys"
# An access has at most one modifier of each kind. Caching changes no value.
_MODIFIERS = (
    *(r"[bsu]\d+|b?f16(x2)?|f32|f64", "v[248]", SPACE, SCOPE),
    *("weak|volatile|relaxed|acquire|release|acq_rel", "nc", "c[agsv]|lu|w[bt]", r"L1::\w+"),
    *(r"L2::evict_\w+", r"L2::\d+B", "L2::cache_hint", "partial|copy|wgmma"),
)
_MAY_GIVE_ADDRESS = frozenset({"mov", "cvta", "cvt", "add", "sub", "selp", "and", "or", "xor"})
_UNKNOWN = -1


def modifiers_of(issued: Instruction, *kinds: str) -> list[str]:
    """Its modifier for each pattern, or an empty string. One that has any other is refused."""
    left, found = list(issued.modifiers), []
    for kind in kinds:
        word = next((word for word in left if re.fullmatch(kind, word)), "")
        found.append(left.pop(left.index(word)) if word else "")
    if left:
        raise lacking(issued)
    return found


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
    swapped = {
        item.targets[0] for item in instructions if "bfly" in item.modifiers and item.targets
    }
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


def ordering_flags(
    blocks: list[flow.Block], order: list[flow.Block | flow.Loop], provenance: Provenance
) -> dict[Instruction, int]:
    """Which accesses are atomic, and which acquire or release.

    In global memory, an atomic releases if it says so or a fence comes before it. A read that
    starts a loop of compare-and-swap counts as atomic, since the loop is right whatever it gave.
    """
    everything = [issued for block in blocks for issued in block.instructions]
    used = {register for issued in everything for register in issued.reads}
    used |= {block.test for block in blocks if block.test}
    polled = set(_polled(order))
    swapped = {issued.sources[0] for issued in everything if "cas" in issued.modifiers}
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
        own = ordering.ATOMIC if is_strong or (reads and issued.sources[0] in swapped) else 0
        own |= ordering.BLOCK_SCOPE if "cta" in words else 0
        if is_strong and not used.isdisjoint(issued.targets):
            may_acquire = is_shared or has_fence or words & {"acquire", "acq_rel", "volatile"}
            own |= ordering.ACQUIRES if may_acquire else 0
        if issued.opcode not in ("ld", "ldu") and (is_strong or "volatile" in words):
            own |= ordering.RELEASES if is_shared or words & {"release", "acq_rel"} else fenced
        flags[issued] = own
    if any(own & ordering.ACQUIRES for own in flags.values()):
        return flags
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


class Access:
    """`partial`, `copy` and `wgmma` are modifiers that only lowered instructions have."""

    def __init__(
        self, machine: Machine, issued: Instruction, region: int, flags: int, kind: str
    ) -> None:
        is_atomic = issued.opcode in ATOMICS
        more = ("|".join(_ATOMIC_TYPES), "noftz") if is_atomic else ()
        self._type, vector, *words = modifiers_of(issued, *_MODIFIERS, *more)
        self._size, self._count = TYPE_BITS[self._type] // 8, int(vector[1:] or 1)
        self._name = tuple(filter(None, (words[-2], self._type, words[-1]))) if is_atomic else ()
        span = self._size * self._count
        if span > 4 * DATA_WORDS or (is_atomic and not self._is_listed(words[-2], words[-1], span)):
            raise lacking(issued)
        self._group = next((word for word in ("copy", "wgmma") if word in words), "")
        kinds = {
            "in flight": self._group,
            "atomic": flags & ordering.ATOMIC and issued.opcode in ("ld", "ldu"),
        }
        kind = next((name for name, holds in kinds.items() if holds), kind)
        is_local = any(
            item.space == "local" for item in machine.variables[max(region, 1) - 1 : region]
        )
        self._form = Form(span, region >= 0 and not is_local, kind, "partial" in words)
        self._region = region
        site = machine.site(Site(issued.location, ACCESSES[issued.opcode], region))
        flags |= ordering.OF_WARPGROUP if "wgmma" in words else 0
        self._opcode, self._stamp = issued.opcode, site << ordering.SITE_SHIFT | flags

    def _is_listed(self, operation: str, noftz: str, span: int) -> bool:
        is_half, is_vector = self._type in _HALVES.split(), self._count > 1
        if self._type not in _ATOMIC_TYPES.get(operation, "").split():
            return False
        if is_half:
            return bool(noftz) and span <= 16 and (operation == "add" or is_vector)
        return span <= 16 if self._type == "f32" else not (noftz or is_vector)

    def post(self, threads: Threads, step: Step, on: Value) -> None:
        state, index, (address, *operands) = (
            threads.machine.state,
            threads.index,
            step.instruction.sources,
        )
        if not isinstance(address, Address):
            raise TypeError("an access needs an address in brackets")
        length = step.builder.const(self._form.span, "i32")
        if self._form.is_partial:
            given = step.integer(operands[0], "u32")
            step.fail((given < 0) | (given > length), "copies more bytes than the copy's size")
            length = given.at_least(0).at_most(length)
            for word in range(self._form.span // 4):
                state.row(f"data {word}")[index] = 0
        elif self._opcode not in ("ld", "ldu"):
            self._post_data(threads, step, operands[0], 0)
        if "cas" in self._name:
            self._post_data(threads, step, operands[1], SECOND_OPERAND)
        if self._group:
            state.row("counter")[index] = state.address_in(f"awaited {self._group}", index)
            state.row("ticket")[index] = state.row(f"committed {self._group}")[index]
        state.row("address")[index] = step.integer(address, "u64")
        state.row("length")[index] = on.select(length, 0)

    def _post_data(self, threads: Threads, step: Step, operand: Operand, start: int) -> None:
        words: defaultdict[int, list[Value]] = defaultdict(list)
        for slot, part in zip(range(self._count), leaves(operand), strict=True):
            word, byte = divmod(start + slot * self._size, 4)
            value = step.integer(part, self._type if self._size > 2 else f"b{8 * self._size}")
            words[word].append(value << 8 * byte if byte else value)
            if self._size == 8:
                words[word + 1].append(value >> 32)
        for word, parts in words.items():
            threads.machine.state.row(f"data {word}")[threads.index] = reduce(Value.__or__, parts)

    def combine(self, machine: Machine) -> None:
        arguments = machine.state, self._stamp, self._region, machine.lanes
        if self._name:
            transfers.update(*arguments, form=self._form, name=self._name)
        else:
            (transfers.store if self._opcode == "st" else transfers.load)(
                *arguments, form=self._form
            )

    def collect(self, threads: Threads, step: Step) -> list[Value]:
        def element(slot: int) -> Value:
            word, byte = divmod(slot * self._size, 4)
            value = threads.machine.state.row(f"data {word}")[threads.index]
            if self._size == 8:
                high = threads.machine.state.row(f"data {word + 1}")[threads.index]
                return widened(value, signed=False) | high.to("i64") << 32
            return as_type(value >> 8 * byte if byte else value, self._type)

        return [] if self._opcode in ("st", "red") else list(map(element, range(self._count)))
