"""Loads, stores and atomics, each checked against the bounds of one array.

An address is a region's origin plus an offset. The input `regions` has a row for each region:
where it lies in the host's memory, its size, the distance between threads' copies if it is local,
and whether it is shared. A lane that is off, or out of bounds, goes to a spare address instead.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ulpgate.approximations.codegen.ir import Value
from ulpgate.gpu.ptx.floats import plain_sum
from ulpgate.gpu.ptx.integers import LOGIC, extremum
from ulpgate.gpu.ptx.kernel import (
    Address,
    Instruction,
    Operand,
    Parameter,
    Register,
    Slot,
    Variable,
    leaves,
)
from ulpgate.gpu.ptx.rounding import elements, flushed, packed
from ulpgate.gpu.ptx.table import FLOATS, Step, as_type, is_below, lacking, shifted_right
from ulpgate.gpu.ptx.thread import FaultKind, Machine, Site, Threads

ACCESSES = {"ld": "reads", "ldu": "reads", "st": "writes", "atom": "updates", "red": "updates"}
ATOMICS = frozenset({"atom", "red"})
REGION_COLUMNS = ("origin", "start", "size", "stride", "shared")
_ATOMIC_OPERATIONS = "add min max and or xor exch cas inc dec"
# Spaces are told apart by address. Caching and ordering mean nothing when accesses are immediate.
_WITHOUT_EFFECT = frozenset(
    [
        "global",
        "shared",
        "shared::cta",
        "local",
        "const",
        "v2",
        "v4",
        "v8",
        "nc",
        "ca",
        "cg",
        "cs",
        "lu",
        "cv",
        "wb",
        "wt",
        "volatile",
        "weak",
        "relaxed",
        "acquire",
        "release",
        "acq_rel",
        "cta",
        "gpu",
        "sys",
        "noftz",
        "wgmma",
    ]
)
_MAY_GIVE_ADDRESS = frozenset({"mov", "cvta", "cvt", "add", "sub", "selp", "and", "or", "xor"})
_UNKNOWN = -1
# A stamp is a barrier phase, shifted left by 8, and one of these or a warp's number.
_SEVERAL_WARPS, _ATOMIC = 32, 128


class Provenance:
    """The regions that each register may point into. Knowing the one saves a lookup by lane."""

    def __init__(
        self, machine: Machine, instructions: Sequence[Instruction], pointers: frozenset[Slot]
    ) -> None:
        self._machine, self._pointers = machine, pointers
        self._regions: defaultdict[Register, set[int]] = defaultdict(set)
        changed = True
        while changed:
            changed = False
            for made in instructions:
                found = self._given_by(made)
                for target in made.targets:
                    changed |= not found <= self._regions[target]
                    self._regions[target] |= found

    def _given_by(self, made: Instruction) -> set[int]:
        if made.opcode == "mad":
            return self._of(made.sources[2:])
        if made.opcode in _MAY_GIVE_ADDRESS:
            return self._of(made.sources)
        is_fetched = made.opcode in (*ACCESSES, "shfl") and made.types[-1:] != ["f64"]
        return {_UNKNOWN} if is_fetched and any(t.bits == 64 for t in made.targets) else set()

    def _of(self, operand: Operand) -> set[int]:
        found = set()
        for leaf in leaves(operand):
            if isinstance(leaf, Register):
                found |= self._regions[leaf]
            elif isinstance(leaf, Variable):
                found.add(self._machine.region_of(leaf))
            elif isinstance(leaf, Parameter) and leaf.position in self._pointers:
                found.add(self.of_argument(leaf.position))
        return found

    def of_argument(self, position: int) -> int:
        return 1 + len(self._machine.variables) + position

    def region(self, made: Instruction) -> int | None:
        found = self._of(address_of(made))
        return found.pop() if len(found) == 1 and _UNKNOWN not in found else None

    def may_be_in(self, space: str, made: Instruction) -> bool:
        variables, region = self._machine.variables, self.region(made)
        if region is not None:
            return region <= len(variables) and variables[region - 1].space == space
        named = {word.partition(":")[0] for word in made.modifiers} & {"global", "shared", "local"}
        return named <= {space} and any(variable.space == space for variable in variables)


def variables_in(instructions: Sequence[Instruction]) -> list[Variable]:
    named = (leaf for made in instructions for leaf in leaves(made.operands))
    return list(dict.fromkeys(leaf for leaf in named if isinstance(leaf, Variable)))


def may_update(
    instructions: Sequence[Instruction], pointers: frozenset[Slot], position: int
) -> bool:
    """Whether an atomic may reach the array that the kernel gets at `position`."""
    if not (atomics := [made for made in instructions if made.opcode in ATOMICS]):
        return False
    provenance = Provenance(Machine(variables_in(instructions)), instructions, pointers)
    own = provenance.of_argument(position)
    return any(provenance.region(made) in (own, None) for made in atomics)


def address_of(made: Instruction) -> Address:
    address = made.sources[0]
    if not isinstance(address, Address):
        raise TypeError("an access needs an address in brackets")
    return address


class _Place(NamedTuple):
    """Host addresses: of an access's first element, and of that element's stamps."""

    data: Value
    stamps: Value | None
    is_shared: Value
    given: Value  # as the kernel has it


class Access:
    def __init__(self, threads: Threads, step: Step, provenance: Provenance, on: Value) -> None:
        made = step.instruction
        hints = {word for word in made.modifiers if word.startswith(("L1::", "L2::"))}
        operation = [step.which(_ATOMIC_OPERATIONS)] if made.opcode in ATOMICS else []
        if set(made.modifiers) - hints - _WITHOUT_EFFECT != {step.type, *operation}:
            raise lacking(made)
        self._threads, self._step, self._builder = threads, step, step.builder
        self.size, self.count = step.bits // 8, int(step.which("v2 v4 v8")[1:] or 1)
        if not self.size or (operation and self.count > 1):
            raise lacking(made)
        self._region = provenance.region(made)
        self._place = self._located(provenance, on)
        self.address = self._place.data

    def _site(self, kind: FaultKind) -> Site:
        made = self._step.instruction
        return Site(kind, made.location, ACCESSES[made.opcode], self._region)

    def _located(self, provenance: Provenance, on: Value) -> _Place:
        threads, builder, made = self._threads, self._builder, self._step.instruction
        machine, span = threads.machine, self.size * self.count
        given = self._step.integer(address_of(made), "u64")
        if self._region is not None:
            region = builder.const(self._region, "i64")
        else:
            region = is_below(given, 2**32).select(given >> 22, shifted_right(given, 40))
            region = (region < machine.setting("regions")).select(region, 0)
            if "global" in made.modifiers:  # region 0 is all of shared memory
                given = region.eq(0).select(0, given)

        def column(name: str) -> Value:
            at = region * len(REGION_COLUMNS) + REGION_COLUMNS.index(name)
            return builder.load(builder.buffer("regions", "i64"), at)

        offset = given - column("origin")
        inside = (offset >= 0) & (offset <= column("size") - span)
        aligned = (offset & span - 1).eq(0)
        threads.fail(on & ~inside, self._site("bounds"), given)
        if span > 1:
            threads.fail(on & ~aligned, self._site("alignment"), given)
        data, on, spare = column("start") + offset, on & inside, machine.setting("spare")
        if provenance.may_be_in("local", made):
            data += threads.index * column("stride")
        is_shared, stamps = on & column("shared").ne(0), None
        if provenance.may_be_in("shared", made):
            stamps = (data - machine.setting("shared") << 3) + machine.setting("stamps")
            stamps = is_shared.select(stamps, spare)
        return _Place(on.select(data, spare), stamps, is_shared, given)

    def _address(self, element: int) -> Value:
        return self._place.data + element * self.size

    def _word(self, operand: Operand) -> Value:
        return self._step.integer(operand, f"b{self._step.bits}")

    def perform(self) -> list[Value]:
        """The values that it gives."""
        step, builder, sources = self._step, self._builder, self._step.instruction.sources
        old = [builder.peek(self._address(element), self.size) for element in range(self.count)]
        if step.opcode in ("ld", "ldu"):
            self._check_race(None)
            return [as_type(value, step.type) for value in old]
        if step.opcode == "st":
            new = [self._word(part) for part in leaves(sources[1])]
        else:
            new = [as_type(self._updated(old[0], *sources[1:]), f"b{step.bits}")]
        changes = builder.const(False, "bool")
        for element, (before, after) in enumerate(zip(old, new, strict=True)):
            builder.poke(self._address(element), after, self.size)
            changes |= before.ne(after)
        self._check_race(changes)
        return old if step.opcode == "atom" else []

    def _updated(self, held: Value, operand: Operand, *more: Operand) -> Value:
        step, operation = self._step, self._step.which(_ATOMIC_OPERATIONS)
        if step.type in FLOATS.split():
            if operation != "add":
                raise lacking(step.instruction)
            stored = elements(
                Step(step.instruction, step.builder, lambda *_: held, step.choice), ""
            )
            pairs = list(zip(stored, elements(step, operand), strict=True))
            if step.type != "f32":
                return packed(step, [plain_sum(step, a, b) for a, b in pairs], step.type)
            ((a, b),) = pairs  # in global memory, subnormals are flushed
            return self._place.is_shared.select(
                a + b, flushed(flushed(a, "f32") + flushed(b, "f32"), "f32")
            )
        a, b = as_type(held, step.type), step.integer(operand)
        if operation == "cas":
            return a.eq(b).select(step.integer(more[0]), a)
        if operation in ("min", "max"):
            return extremum(operation, step.type, a, b)
        if operation in LOGIC:
            return LOGIC[operation](a, b)
        return {
            "add": a + b, "exch": b, "inc": is_below(a, b).select(a + 1, 0),
            "dec": (a.eq(0) | is_below(b, a)).select(b, a - 1),
        }[operation]  # fmt: skip

    def _check_race(self, changes: Value | None) -> None:
        """Warps move in step here, which would hide a missing barrier, so races are looked for.

        Each shared byte has stamps of its last write and read. Two warps race if one changes what
        the other touches in the same phase. Only an element's first byte is stamped.
        """
        # A loop of compare-and-swap starts from a plain read, and is right whatever that gave.
        if self._place.stamps is None or self._step.has("cas"):
            return
        threads, builder = self._threads, self._builder
        phase, warp = threads.machine.status("phase").to("i32") << 8, threads.number >> 5

        def is_anothers(stamp: Value) -> Value:
            return (stamp & -256).eq(phase) & (stamp & 63).ne(warp)

        for element in range(self.count):
            at = self._place.stamps + 8 * element * self.size
            stamps = builder.peek(at, 8)
            write, read = stamps.to("i32"), (stamps >> 32).to("i32")
            own = phase | is_anothers(read if changes is None else write).select(
                _SEVERAL_WARPS, warp
            )
            if changes is None:  # several plain writes that did not race wrote one value
                races = is_anothers(write) & (write & 255).ne(_SEVERAL_WARPS)
                builder.poke(at + 4, own, 4)
            elif self._step.opcode in ATOMICS:
                races = (is_anothers(write) & (write & _ATOMIC).eq(0)) | (
                    changes & is_anothers(read)
                )
                builder.poke(at, own | _ATOMIC, 4)
            else:
                races = changes & (is_anothers(write) | is_anothers(read))
                builder.poke(at, own, 4)
            threads.fail(self._place.is_shared & races, self._site("race"), self._place.given)
