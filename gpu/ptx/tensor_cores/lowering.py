"""Each matrix instruction as ordinary loads and stores, around one operation on registers.

So its accesses are checked for bounds, alignment and races as any others are.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from itertools import product
from typing import NamedTuple

from ulpgate.approximations.codegen.ir import Value
from ulpgate.gpu.ptx.kernel import (
    TYPE_BITS,
    WARP,
    Address,
    Immediate,
    Instruction,
    KernelError,
    Operand,
    Register,
    Special,
    leaves,
)
from ulpgate.gpu.ptx.table import Step, instruction, lacking
from ulpgate.gpu.ptx.tensor_cores.arithmetic import adder_for
from ulpgate.gpu.ptx.tensor_cores.collectives import MatrixOperation, Product, Rearrangement
from ulpgate.gpu.ptx.tensor_cores.fragments import Fragments, in_runs, in_shared, in_tiles

_LANE, _WARP = Special("%laneid"), Special("%warpid")
_SPACES = ("global", "shared", "shared::cta")


class Form(NamedTuple):
    opcode: str
    shape: tuple[int, ...]  # m, n and k
    types: tuple[str, ...]  # of A, B, C and D


def _forms() -> Iterator[tuple[Form, int]]:
    """Every product that is simulated, and the first device that has it."""
    kinds = [
        (["f16"], ["f16", "f32"]), (["bf16"], ["f32"]), (["tf32"], ["f32"]),
        (["e4m3", "e5m2"], ["f16", "f32"]), (["s8", "u8"], ["s32"]),
    ]  # fmt: skip
    for inputs, accumulators in kinds:
        k, is_fp8, is_integer = 256 // TYPE_BITS[inputs[0]], "e4m3" in inputs, "s8" in inputs
        for a, b, c, d in product(inputs, inputs, accumulators, accumulators):
            shapes = {"mma": [], "wgmma": [], "wmma": []}  # type: dict[str, list[tuple[int, ...]]]
            if c == d:
                shapes["mma"] = [(16, 8, k), (16, 8, k // 2), *([(8, 8, 16)] if is_integer else [])]
                shapes["wgmma"] = [(64, n, k) for n in range(8, 257, 8)]
            if a == "tf32":
                shapes["wmma"] = [(16, 16, 8)]
            elif a == b and not is_fp8:
                shapes["wmma"] = [(16, 16, 16), (8, 32, 16), (32, 8, 16)]
            for opcode, listed in shapes.items():
                arch = 90 if opcode == "wgmma" else 89 if is_fp8 else 80
                yield from ((Form(opcode, shape, (a, b, c, d)), arch) for shape in listed)


FORMS = dict(_forms())


def _fragments(opcode: str, matrix: str, shape: tuple[int, ...], type: str) -> Fragments:
    """Of one warp. The ISA leaves those of `wmma` unspecified, and they follow those of `mma`."""
    (m, n, k), bits = shape, TYPE_BITS[type]
    m = m // 4 if opcode == "wgmma" else m
    if matrix in "cd":
        return in_tiles(m, n, bits, 2)
    fragments = in_tiles(m if matrix == "a" else n, k, bits, 32 // bits)
    return fragments.repeated(8) if (opcode, type) == ("wmma", "f16") else fragments


@cache
def _product(form: Form, arch: int, saturates: bool, k_major: tuple[bool | None, ...]) -> Product:
    """`k_major` is None for an A or B that is in registers."""
    opcode, shape, types = form
    a, b, c, d = (
        _fragments(opcode, name, shape, type) for name, type in zip("abcd", types, strict=True)
    )
    if k_major[0] is not None:
        a = in_shared(16, a.bits, WARP, k_major[0])
    if k_major[1] is not None:
        b = in_shared(shape[1], b.bits, 4 * WARP, k_major[1])
    return Product(a, b, c, d, types, adder_for(arch, opcode, a.bits), saturates)


@cache
def _tile_move(opcode: str, tiles: int, transposes: bool) -> Rearrangement:
    rows, held = in_runs(8 * tiles, 8, 16, 8), in_tiles(8 * tiles, 8, 16, 2)
    moved = held.with_tiles_transposed() if transposes else held
    layouts = {"ldmatrix": (rows, moved), "stmatrix": (moved, rows), "movmatrix": (held, moved)}
    return Rearrangement(*layouts[opcode])


@cache
def _wmma_move(
    matrix: str, shape: tuple[int, ...], type: str, layout: str
) -> tuple[Rearrangement, int, int]:
    """Also the length of a row or column in memory, and of the run that a thread moves at once."""
    held = _fragments("wmma", matrix, shape, type)
    held = held.transposed() if (layout == "row") == (matrix == "b") else held
    lines, length = held.holders[0].shape
    run = min(128 // held.bits, length, lines * length // WARP)
    layouts = in_runs(lines, length, held.bits, run), held
    return Rearrangement(*layouts[:: -1 if matrix == "d" else 1]), length, run


class Lowering:
    """Of one instruction, into `instructions`."""

    def __init__(self, original: Instruction, arch: int, serials: Iterator[int]) -> None:
        self._original, self._arch, self._serials = original, arch, serials
        self._words = [word for word in original.modifiers if word not in ("sync", "aligned")]
        self.instructions: list[Instruction] = []

    def _take(self, pattern: str, is_needed: bool = True) -> str:
        """Removes the first modifier that matches. One that is left at the end is refused."""
        word = next((word for word in self._words if re.fullmatch(pattern, word)), "")
        if word:
            self._words.remove(word)
        elif is_needed:
            raise lacking(self._original)
        return word

    def _needs(self, arch: int) -> None:
        if self._arch < arch:
            cause = f"`{self._original}` needs sm_{arch}, and the device is sm_{self._arch}"
            raise KernelError(cause, self._original.location)

    def _fresh(self, bits: int = 32) -> Register:
        return Register(f"matrix {next(self._serials)}", bits)

    def _add(self, name: str, *operands: Operand, guard: Register | None = None) -> None:
        opcode, *modifiers = name.split(".")
        location = self._original.location
        self.instructions.append(Instruction(opcode, tuple(modifiers), operands, guard, location))

    def _compute(self, name: str, *sources: Operand | int, bits: int = 32) -> Register:
        operands = (Immediate(item) if isinstance(item, int) else item for item in sources)
        self._add(name, target := self._fresh(bits), *operands)
        return target

    def _operate(self, operation: MatrixOperation, targets: Operand, *sources: Operand) -> None:
        operands = tuple(leaves(targets)), tuple(leaves(sources))
        if tuple(map(len, operands))[::-1] != operation.registers:
            raise ValueError("wrong number of registers")
        self.instructions.append(replace(self._original, operands=operands, collective=operation))

    def _access(
        self, name: str, at: Operand, words: tuple[Operand, ...], guard: Register | None
    ) -> None:
        name += f".v{len(words)}.b32" if len(words) > 1 else ".b32"
        data = words if len(words) > 1 else words[0]
        self._add(name, *((data, at) if name.startswith("ld") else (at, data)), guard=guard)

    def _synchronize(self) -> None:
        """The warp moves a matrix as one, so which of its lanes moves a row decides no race."""
        guard, location = self._original.guard, self._original.location
        self.instructions.append(Instruction("bar.warp", (), (Immediate(-1),), guard, location))

    def _shape(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d+", self._take(r"m\d+n\d+k\d+"))))

    def _product(self, types: str, k_major: tuple[bool | None, ...] = (None, None)) -> Product:
        """`types` names the matrices whose types are given, in order."""
        given = dict(
            zip(types, [self._take(r"(b|t)?f\d+|[su]\d+|e\dm\d") for _ in types], strict=True)
        )
        given = {"a": "f16", "b": "f16", "c": given["d"]} | given
        form = Form(self._original.opcode, self._shape(), tuple(given[name] for name in "abcd"))
        if form not in FORMS:
            raise lacking(self._original)
        self._needs(FORMS[form])
        saturates = given["d"] == "s32" and bool(self._take("satfinite", False))
        return _product(form, self._arch, saturates, k_major)

    def _mma(self, d: Operand, *sources: Operand) -> None:
        if (self._take("row|col"), self._take("row|col")) != ("row", "col"):
            raise lacking(self._original)
        self._operate(self._product("dabc"), d, *sources)

    def _movmatrix(self, d: Operand, a: Operand) -> None:
        for word in ("m8n8", "trans", "b16"):
            self._take(word)
        self._operate(_tile_move("movmatrix", 1, True), d, a)

    def _move_tiles(self, first: Operand, second: Operand) -> None:
        """Each of the first lanes gives the address of one row, and here moves that row."""
        opcode, guard = self._original.opcode, self._original.guard
        for word in ("m8n8", "b16"):
            self._take(word)
        self._take("shared(::cta)?", False)
        tiles, row = int(self._take("x[124]")[1]), tuple(self._fresh() for _ in range(4))
        operation = _tile_move(opcode, tiles, bool(self._take("trans", False)))
        if tiles < 4:
            guard = self._compute("setp.lt.and.u32", _LANE, 8 * tiles, guard or 1, bits=1)
        if opcode == "ldmatrix":
            self._synchronize()
            self._access("ld.shared", second, row, guard)
            self._synchronize()
            self._operate(operation, first, row)
        else:
            self._needs(90)
            self._operate(operation, row, second)
            self._synchronize()
            self._access("st.shared", first, row, guard)
            self._synchronize()

    def _wmma(self, *operands: Operand) -> None:
        action, layout = self._take("mma|load|store"), self._take("row|col")
        if action == "mma":
            self._take("row|col")
            self._operate(
                self._product("dc" if len(self._original.types) == 2 else "dabc"), *operands
            )
            return
        matrix, shape = self._take("d" if action == "store" else "[abc]"), self._shape()
        type, space = self._take(r"\w+\d+"), self._take("|".join(_SPACES), False)
        held = {form.types["abcd".index(matrix)] for form in FORMS if form[:2] == ("wmma", shape)}
        if type not in held:
            raise lacking(self._original)
        operation, length, run = _wmma_move(matrix, shape, type, layout)
        registers, address = operands[:2] if action == "load" else operands[1::-1]
        (stride,) = operands[2:] or [Immediate(length)]
        words = tuple(self._fresh() for _ in range(operation.registers[action == "store"]))
        if action == "store":
            self._operate(operation, words, registers)
        self._synchronize()
        size = TYPE_BITS[type] // 8
        assert isinstance(address, Address)
        for turn, start in enumerate(range(0, len(words), width := run * size // 4)):
            offset = self._compute(
                "wmma_offset.s64", _LANE, turn, stride, length, run, size, bits=64
            )
            is_narrow = isinstance(address.base, Register) and address.base.bits < 64
            base = self._compute(
                "add.u32" if is_narrow else "add.u64",
                address.base,
                offset,
                bits=32 if is_narrow else 64,
            )
            name = ".".join(filter(None, ["ld" if action == "load" else "st", space]))
            at = Address(base, address.offset)
            self._access(name, at, words[start : start + width], self._original.guard)
        self._synchronize()
        if action == "load":
            self._operate(operation, registers, words)

    def _wgmma(self, *operands: Operand) -> None:
        self._needs(90)
        action = self._take("mma_async|fence|commit_group|wait_group")
        if action != "mma_async":
            self.instructions += [] if action == "fence" else [self._original]
            return
        d, a, b, keeps_d, *rest = operands
        numbers = [item.number if isinstance(item, Immediate) else None for item in rest]
        signs, transposed = numbers[:2], [0, 0, *numbers[2:]][-2:]
        k_major = None if isinstance(a, tuple) else not transposed[0], not transposed[1]
        operation = self._product("dab", k_major)
        expected = 0 if operation.types[3] == "s32" else 2
        expected += 2 - k_major.count(None) if operation.a.bits == 16 else 0
        if len(numbers) != expected or not ({*signs} <= {1, -1} and {*transposed} <= {0, 1}):
            raise ValueError("wrong scales or transpositions")
        if not isinstance(a, tuple):  # each warp reads its own 16 rows
            a = self._from_shared(a, operation.a, 64, not transposed[0])
        b = self._from_shared(b, operation.b, len(operation.b.holders[0]), k_major[1])
        if signs.count(-1) == 1:
            mask = sum(1 << top - 1 for top in range(32, 0, -operation.a.bits))
            a = tuple(self._compute("xor.b32", word, mask) for word in leaves(a))
        c = tuple(self._compute("selp.b32", word, 0, keeps_d) for word in leaves(d))
        self._operate(operation, d, a, b, c)

    def _from_shared(
        self, descriptor: Operand, held: Fragments, rows: int, k_major: bool
    ) -> Operand:
        words, guard = tuple(self._fresh() for _ in range(held.registers)), self._original.guard
        for turn in range(len(words) // 4):
            layout = held.threads, turn, 2 * rows, int(k_major)
            at = self._compute("wgmma_address.u32", descriptor, _WARP, _LANE, *layout)
            self._access("ld.shared.wgmma", Address(at, 0), words[4 * turn :][:4], guard)
        return words

    def run(self) -> list[Instruction]:
        original = self._original
        try:
            LOWERINGS[original.opcode](self, *original.operands)
        except KernelError:
            raise
        except (TypeError, ValueError, AssertionError) as error:
            raise KernelError(
                f"`{original}` does not take these operands", original.location
            ) from error
        if self._words:
            raise lacking(original)
        return self.instructions


LOWERINGS: dict[str, Callable[..., None]] = {
    "mma": Lowering._mma, "wmma": Lowering._wmma, "wgmma": Lowering._wgmma,
    "ldmatrix": Lowering._move_tiles, "stmatrix": Lowering._move_tiles,
    "movmatrix": Lowering._movmatrix,
}  # fmt: skip


@instruction("wmma_offset", "s64")
def _offset(step: Step, *operands: Operand) -> Value:
    lane, turn, stride, length, run, size = (step.integer(item, "s32") for item in operands)
    place = (lane + turn * WARP) * run
    return (place / length).to("i64") * (stride * size).to("i64") + (place % length * size).to(
        "i64"
    )


@instruction("wgmma_address", "u32")
def _address(step: Step, descriptor: Operand, *operands: Operand) -> Value:
    """Of this thread's run of 16 bytes, by the ISA's table of canonical layouts."""
    warp, lane, threads, turn, runs, is_k_major = (step.integer(item) for item in operands)
    fields = step.integer(descriptor, "b64")
    start, leading, stride = (((fields >> at).to("i32") & 0x3FFF) << 4 for at in (0, 16, 32))
    base, mode = (fields >> 49).to("i32") & 7, (fields >> 62).to("i32") & 3
    swizzled = -mode & 3  # the log of the runs in a swizzled row: 3, 2 and 1 for modes 1, 2 and 3
    last = (step.builder.const(1, "i32") << swizzled) - 1
    run = (((warp & 3) * WARP + lane ^ threads - 1) + turn * 4 * WARP) % runs
    tile, is_plain = run >> 4, mode.eq(0)
    if is_k_major.holds(0):
        row, half = run & 7, run >> 3 & 1
        outer = (tile >> swizzled) * leading + (tile & last) * 16 + half * stride
        outer = is_plain.select(tile * stride + half * leading, outer)
    else:
        row, half = run >> 1 & 7, run & 1
        outer = tile * stride + half * is_plain.select(leading, 16)
    address = start + outer + (row * 16 << swizzled)
    return address ^ ((address >> 7) - base & last) << 4
