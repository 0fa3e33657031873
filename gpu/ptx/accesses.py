"""The forms of loads, stores and atomics, and how their operands reach the routines."""

import re
from collections import defaultdict
from functools import reduce

from ulpgate.approximations.codegen.ir import Value
from ulpgate.gpu.ptx import ordering, transfers
from ulpgate.gpu.ptx.kernel import (
    TYPE_BITS,
    Address,
    Instruction,
    Operand,
    leaves,
)
from ulpgate.gpu.ptx.memory import ACCESSES, ATOMICS
from ulpgate.gpu.ptx.state import DATA_WORDS
from ulpgate.gpu.ptx.table import Step, as_type, lacking, widened
from ulpgate.gpu.ptx.thread import Machine, Site, Threads
from ulpgate.gpu.ptx.transfers import SECOND_OPERAND, Form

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


def modifiers_of(issued: Instruction, *kinds: str) -> list[str]:
    """Its modifier for each pattern, or an empty string. One that has any other is refused."""
    left, found = list(issued.modifiers), []
    for kind in kinds:
        word = next((word for word in left if re.fullmatch(kind, word)), "")
        found.append(left.pop(left.index(word)) if word else "")
    if left:
        raise lacking(issued)
    return found


class Access:
    """`partial`, `copy` and `wgmma` are modifiers that only lowered instructions have."""

    def __init__(
        self,
        machine: Machine,
        issued: Instruction,
        region: int,
        flags: int,
        kind: str,
        is_decisive: bool,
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
        site = machine.site(
            Site(issued.location, ACCESSES[issued.opcode], region, is_decisive=is_decisive)
        )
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
