"""Instructions on integers, bits and predicates."""

import operator
from collections.abc import Callable
from dataclasses import replace
from functools import reduce

from ulpgate.approximations.codegen.ir import Value
from ulpgate.gpu.ptx.kernel import Operand
from ulpgate.gpu.ptx.table import (
    Step,
    as_type,
    instruction,
    is_below,
    shifted_right,
    widened,
)

LOGIC: dict[str, Callable[[Value, Value], Value]] = {
    "and": operator.and_, "or": operator.or_, "xor": operator.xor,
}  # fmt: skip
LOGICAL = "and|or|xor?"
_BITS, _SIGNED, _UNSIGNED = ("|".join(f"{kind}{bits}" for bits in (16, 32, 64)) for kind in "bsu")
_NUMBERS, _WORDS = f"{_SIGNED}|{_UNSIGNED}", "u32|u64|s32|s64"
INTEGERS, SCALARS = f"{_NUMBERS}|s8|u8", f"{_BITS}|{_NUMBERS}|f32|f64"
# What the forms of `prmt` select, for each value of the selector's low two bits.
_SELECTORS = {
    "f4e": 0x6543_5432_4321_3210, "b4e": 0x0123_7012_6701_5670, "rc8": 0x3333_2222_1111_0000,
    "ecl": 0x3333_3222_3211_3210, "ecr": 0x3210_2210_1110_0000, "rc16": 0x3232_1010_3232_1010,
}  # fmt: skip


def less(type: str, a: Value, b: Value) -> Value:
    return a < b if type[0] == "s" else is_below(a, b)


def limits(type: str) -> tuple[int, int]:
    bits = int(type[1:])
    return (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if type[0] == "s" else (0, 2**bits - 1)


def _flag(test: Value, like: Value) -> Value:
    return test.select(test.builder.const(1, like.type), 0)


@instruction("mov", f"{SCALARS}|pred|b8|s8|u8|f16|f16x2|bf16|bf16x2")
def _move(step: Step, source: Operand) -> Value | list[Value]:
    """Also packs a vector into a register, and unpacks one, lowest part first."""
    target = step.instruction.operands[0]
    if isinstance(source, tuple):
        bits = step.bits // len(source)
        parts = [as_type(step.integer(part, f"b{bits}"), step.type) for part in source]
        return reduce(operator.or_, [part << bits * slot for slot, part in enumerate(parts)])
    if isinstance(target, tuple):
        bits = step.bits // len(target)
        return [step.integer(source) >> bits * slot for slot in range(len(target))]
    held = step.fetch(source, step.type)
    return held if held.type == f"f{step.bits}" else as_type(held, step.type)


@instruction("cvta", "to? global|shared|shared::cta|local|const u32|u64")
def _convert_address(step: Step, source: Operand) -> Value:
    """Each variable has one address, which serves in every space."""
    return step.integer(source)


@instruction("selp", SCALARS)
def _select(step: Step, a: Operand, b: Operand, test: Operand) -> Value:
    return step.integer(test, "pred").select(step.integer(a), step.integer(b))


@instruction("and or xor", f"{_BITS}|pred")
def _logic(step: Step, a: Operand, b: Operand) -> Value:
    return LOGIC[step.opcode](step.integer(a), step.integer(b))


@instruction("not", f"{_BITS}|pred")
def _not(step: Step, a: Operand) -> Value:
    return step.integer(a) ^ -1


@instruction("cnot", _BITS)
def _c_not(step: Step, a: Operand) -> Value:
    return _flag(step.integer(a).eq(0), step.integer(a))


@instruction("lop3", "b32")
def _lookup(step: Step, a: Operand, b: Operand, c: Operand, table: Operand) -> Value:
    result = step.builder.const(0, "i32")
    for row in range(8):
        x, y, z = (step.integer(v) ^ ((row >> at & 1) - 1) for v, at in ((a, 2), (b, 1), (c, 0)))
        result |= x & y & z & -(step.integer(table) >> row & 1)
    return result


def _sum(step: Step, a: Value, b: Value, carry: tuple[Operand, ...]) -> Value | list[Value]:
    """With the carry, or the borrow, where `.cc` asks for it."""
    combine = operator.sub if step.opcode.startswith("sub") else operator.add
    if step.has("sat"):
        return combine(a.to("i64"), b.to("i64")).at_least(-(2**31)).at_most(2**31 - 1)  # type: ignore[no-any-return]
    partial = combine(a, b)
    total: Value = combine(partial, step.integer(*carry, "u32").to(a.type)) if carry else partial  # type: ignore[call-arg,arg-type]
    if not step.has("cc"):
        return total
    pairs = [(a, partial), (partial, total)]
    wraps = [is_below(*(pair if combine is operator.sub else pair[::-1])) for pair in pairs]
    return [total, _flag(wraps[0] | wraps[1], total)]


@instruction("add sub", _NUMBERS, "sat s32", f"cc {_WORDS}")
@instruction("addc subc", f"cc? {_WORDS}")
def _add(step: Step, a: Operand, b: Operand, *carry: Operand) -> Value | list[Value]:
    return _sum(step, step.integer(a), step.integer(b), carry)


@instruction("mul", f"lo|hi {_NUMBERS}", "wide s16|u16|s32|u32")
def _multiply(step: Step, left: Operand, right: Operand) -> Value:
    a, b, signed = step.integer(left), step.integer(right), step.type[0] == "s"
    if not step.which("hi wide"):
        return a * b
    if step.bits < 64:
        whole = a * b if step.bits < 32 else widened(a, signed) * widened(b, signed)
        return whole if step.has("wide") else (whole >> step.bits).to("i32")
    (a_low, a_high), (b_low, b_high) = ((v & 0xFFFFFFFF, shifted_right(v, 32)) for v in (a, b))
    middle = a_high * b_low + shifted_right(a_low * b_low, 32)
    other = a_low * b_high + (middle & 0xFFFFFFFF)
    high = a_high * b_high + shifted_right(middle, 32) + shifted_right(other, 32)
    return high - (a >> 63 & b) - (b >> 63 & a) if signed else high


@instruction("mad", f"lo|hi {_NUMBERS}", "wide s16|u16|s32|u32", f"lo|hi cc {_WORDS}")
@instruction("madc", f"lo|hi cc? {_WORDS}")
def _multiply_add(
    step: Step, a: Operand, b: Operand, c: Operand, *carry: Operand
) -> Value | list[Value]:
    addend = step.integer(c, f"{step.type[0]}{2 * step.bits}" if step.has("wide") else "")
    return _sum(step, _multiply(step, a, b), addend, carry)


@instruction("mul24 mad24", "lo|hi u32|s32")
def _multiply_24(step: Step, a: Operand, b: Operand, *addend: Operand) -> Value:
    x, y = (step.integer(v).to("i64") << 40 for v in (a, b))
    shift = operator.rshift if step.type[0] == "s" else shifted_right
    product: Value = (shift(x, 40) * shift(y, 40) >> 16 * step.has("hi")).to("i32")
    return reduce(operator.add, map(step.integer, addend), product)


@instruction("div rem", _NUMBERS)
def _divide(step: Step, left: Operand, right: Operand) -> Value:
    """PTX leaves division by zero to the machine; this one gives all ones."""
    a, b, signed = step.integer(left), step.integer(right), step.type[0] == "s"
    negates = b.eq(-1) & signed  # the least integer over -1 would trap
    divisor = (b.eq(0) | negates).select(1, b)
    if step.bits < 64:
        # Vectors have no integer division. Below 2**32, doubles cannot round up to an integer.
        quotient = widened(a, signed).to("f64") / widened(divisor, signed).to("f64")
        quotient = quotient.to("i64").to("i32")
    else:
        quotient = step.builder.apply("div" if signed else "udiv", a, divisor)
    result = a - quotient * divisor if step.opcode == "rem" else negates.select(-a, quotient)
    return b.eq(0).select(-1, result)


@instruction("neg abs", _SIGNED)
def _negate(step: Step, source: Operand) -> Value:
    a = step.integer(source)
    return -a if step.opcode == "neg" else (a < 0).select(-a, a)


def extremum(opcode: str, type: str, a: Value, b: Value) -> Value:
    return (less(type, a, b) if opcode == "min" else less(type, b, a)).select(a, b)


@instruction("min max", _NUMBERS, "relu s32")
def _extremum(step: Step, a: Operand, b: Operand) -> Value:
    result = extremum(step.opcode, step.type, step.integer(a), step.integer(b))
    return result.at_least(0) if step.has("relu") else result


@instruction("sad", _NUMBERS)
def _absolute_difference(step: Step, left: Operand, right: Operand, c: Operand) -> Value:
    a, b = step.integer(left), step.integer(right)
    return step.integer(c) + less(step.type, a, b).select(b - a, a - b)


@instruction("add min max", "s16x2|u16x2")
@instruction("min max", "relu s16x2")
def _by_halves(step: Step, *operands: Operand) -> Value:
    low = step.of_type(step.type.removesuffix("x2"))
    high = replace(low, fetch=lambda operand, _: step.integer(operand) >> 16)
    meaning: Callable[..., Value] = _add if step.opcode == "add" else _extremum  # type: ignore[assignment]
    return meaning(low, *operands) & 0xFFFF | meaning(high, *operands) << 16


@instruction("dp4a", "u32|s32 u32|s32")
@instruction("dp2a", "lo|hi u32|s32 u32|s32")
def _dot_product(step: Step, a: Operand, b: Operand, c: Operand) -> Value:
    total, (left, right), bits = step.integer(c), step.instruction.types, 32 // int(step.opcode[2])
    for slot in range(32 // bits):
        x = as_type(step.integer(a) >> slot * bits, f"{left[0]}{bits}")
        y = as_type(step.integer(b) >> slot * 8 + (16 if step.has("hi") else 0), f"{right[0]}8")
        total += x * y
    return total


def _shift(value: Value, count: Value, op: str) -> Value:
    """A count past the width shifts everything out."""
    last = 63 if value.type == "i64" else 31
    inside = is_below(count, last + 1)
    shifted = value.builder.apply(op, value, inside.select(count, last).to(value.type))
    return shifted if op == "shr" else inside.select(shifted, 0)


@instruction("shl", _BITS)
@instruction("shr", f"{_BITS}|{_NUMBERS}")
def _shift_by(step: Step, a: Operand, count: Operand) -> Value:
    op = "lshr" if step.opcode == "shr" and step.type[0] != "s" else step.opcode
    return _shift(step.integer(a), step.integer(count, "u32"), op)


def _joined(step: Step, low: Operand, high: Operand) -> Value:
    return widened(step.integer(low), False) | step.integer(high).to("i64") << 32


@instruction("shf", "l|r clamp|wrap b32")
def _funnel_shift(step: Step, low: Operand, high: Operand, given: Operand) -> Value:
    count = widened(step.integer(given), False)
    count = count & 31 if step.has("wrap") else count.at_most(32)
    return _joined(step, low, high) >> (32 - count if step.has("l") else count)


@instruction("prmt", f"{'|'.join(_SELECTORS)}? b32")
def _permute(step: Step, low: Operand, high: Operand, control: Operand) -> Value:
    result, selectors = step.builder.const(0, "i32"), step.integer(control)
    if mode := step.which(" ".join(_SELECTORS)):
        selectors = (
            step.builder.const(_SELECTORS[mode], "i64") >> (selectors.to("i64") & 3) * 16
        ).to("i32")
    for slot in range(4):
        selector = selectors >> 4 * slot
        byte = (_joined(step, low, high) >> ((selector & 7) << 3).to("i64")).to("i32")
        result |= ((selector & 8).ne(0).select(byte << 24 >> 31, byte) & 255) << 8 * slot
    return result


def _ones(count: Value, like: Value) -> Value:
    return _shift(count.builder.const(-1, like.type), count, "shl") ^ -1


def _bit_count(step: Step, operand: Operand) -> Value:
    return step.integer(operand) & 31 if step.has("wrap") else step.integer(operand)


@instruction("bmsk", "clamp|wrap b32")
def _mask(step: Step, first: Operand, length: Operand) -> Value:
    start = _bit_count(step, first)
    return _shift(_ones(_bit_count(step, length), start), start, "shl")


@instruction("szext", "clamp|wrap u32|s32")
def _extend(step: Step, source: Operand, length: Operand) -> Value:
    a = step.integer(source)
    kept = _ones(_bit_count(step, length), a)
    sign = (kept ^ shifted_right(kept, 1)) & (-1 if step.type == "s32" else 0)
    return (a & kept ^ sign) - sign


@instruction(
    "cvt", "pack sat u16|s16 s32", "pack sat u8|s8 s32 b32", "pack sat u2|s2|u4|s4 s32 b32"
)
def _pack(step: Step, high: Operand, low: Operand, *above: Operand) -> Value:
    type = step.which("u2 s2 u4 s4") or step.instruction.types[0]
    (least, most), bits = limits(type), int(type[1:])
    a, b = (step.integer(v, "s32").at_least(least).at_most(most) & 2**bits - 1 for v in (high, low))
    both: Value = a << bits | b
    return both | step.integer(above[0]) << 2 * bits if bits < 16 else both


@instruction("bfe", _WORDS)
def _extract(step: Step, source: Operand, first: Operand, length: Operand) -> Value:
    a, start, count = step.integer(source), step.integer(first, "u8"), step.integer(length, "u8")
    if step.type[0] != "s":
        return _shift(a, start, "lshr") & _ones(count, a)
    sign = count.eq(0).select(0, -(_shift(a, start + count - 1, "shr") & 1))
    return (_shift(a, start, "shr") ^ sign) & _ones(count, a) ^ sign


@instruction("bfi", "b32|b64")
def _insert(step: Step, part: Operand, whole: Operand, first: Operand, length: Operand) -> Value:
    a, b, start = step.integer(part), step.integer(whole), step.integer(first, "u8")
    field = _shift(_ones(step.integer(length, "u8"), a), start, "shl")
    return (_shift(a, start, "shl") ^ b) & field ^ b


@instruction("clz popc brev", "b32|b64")
def _count(step: Step, a: Operand) -> Value:
    op = {"clz": "ctlz", "popc": "ctpop", "brev": "bitreverse"}[step.opcode]
    return step.builder.apply(op, step.integer(a))


@instruction("bfind", f"shiftamt? {_WORDS}")
def _find(step: Step, source: Operand) -> Value:
    a = step.integer(source)
    a = a ^ a >> step.bits - 1 if step.type[0] == "s" else a
    zeros = step.builder.apply("ctlz", a)
    return a.eq(0).select(-1, zeros if step.has("shiftamt") else step.bits - 1 - zeros)


def comparison_results(step: Step, tests: list[Value], other: tuple[Operand, ...]) -> list[Value]:
    """What `setp` or `set` writes, given a test for each element of its operands."""
    if step.opcode == "setp" and len(tests) == 1:
        tests = [tests[0], ~tests[0]][: len(step.instruction.targets)]
    if other or step.which("and or xor"):
        (operand,), combine = other, LOGIC[step.which("and or xor")]
        tests = [combine(test, step.integer(operand, "pred")) for test in tests]
    if step.opcode == "setp":
        return tests
    kind = step.instruction.types[0].removesuffix("x2")
    true = {"f32": 0x3F800000, "f16": 0x3C00, "bf16": 0x3F80}.get(kind, -1)
    parts = [test.select(step.builder.const(true, "i32"), 0) for test in tests]
    return [parts[0] & 0xFFFF | parts[1] << 16] if len(parts) == 2 else parts


_COMPARED = {
    f"eq|ne {LOGICAL}": _BITS,
    f"eq|ne|lt|le|gt|ge {LOGICAL}": _NUMBERS,
    f"lo|ls|hi|hs {LOGICAL}": _UNSIGNED,
}


@instruction("setp", *(f"{words} {types}" for words, types in _COMPARED.items()))
@instruction(
    "set", *(f"{words} u32|s32|f32|f16|bf16 {types}" for words, types in _COMPARED.items())
)
def _compare(step: Step, left: Operand, right: Operand, *other: Operand) -> list[Value]:
    a, b = step.integer(left), step.integer(right)
    relation = step.which("eq ne lt le gt ge lo ls hi hs")
    if relation in ("le", "ls", "gt", "hi"):
        a, b = b, a
    test = a.eq(b) if relation in ("eq", "ne") else less(step.type, a, b)
    is_opposite = relation in ("ne", "ge", "hs", "le", "ls")
    return comparison_results(step, [~test if is_opposite else test], other)
