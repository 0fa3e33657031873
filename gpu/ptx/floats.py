"""Floating-point instructions whose results PTX defines exactly."""

import math
from collections.abc import Callable
from functools import reduce, wraps

from ulpgate.approximations.codegen.ir import Value
from ulpgate.approximations.codegen.rounding import odd_sum, two_sum
from ulpgate.gpu.ptx.approximate import approximated
from ulpgate.gpu.ptx.integers import INTEGERS, LOGICAL, SCALARS, comparison_results, limits
from ulpgate.gpu.ptx.kernel import TYPE_BITS, Operand
from ulpgate.gpu.ptx.rounding import (
    FORMATS,
    directed,
    element_type,
    elements,
    packed,
    rounded_to,
)
from ulpgate.gpu.ptx.table import (
    Step,
    as_type,
    instruction,
    is_below,
    shifted_right,
    widened,
)

_RELATIONS = "eq|ne|lt|le|gt|ge|equ|neu|ltu|leu|gtu|geu|num|nan"
_ROUNDING, _WHOLE = "rn|rz|rm|rp", "rni|rzi|rmi|rpi"
_HALVES, _BFLOATS, _FP8 = "f16|f16x2", "bf16|bf16x2", "e4m3x2|e5m2x2"
_SUMS = (
    f"{_ROUNDING}? ftz? sat? f32", f"{_ROUNDING}? ftz? f32x2", f"{_ROUNDING}? f64",
    f"rn? ftz? sat? {_HALVES}", f"rn? {_BFLOATS}",
)  # fmt: skip
_ROUNDED = f"{_ROUNDING} ftz? f32", f"{_ROUNDING} f64"
_LARGEST_TF32 = (2 - 2.0**-10) * 2.0**127
_TO_WHOLE: dict[str, Callable[[Value], Value]] = {
    "rni": Value.rint, "rzi": Value.trunc, "rmi": Value.floor, "rpi": lambda a: -(-a).floor(),
}  # fmt: skip


def _elementwise(meaning: Callable[..., Value]) -> Callable[..., Value]:
    """From a function of values that gives a rounded value."""

    @wraps(meaning)
    def on_operands(step: Step, *operands: Operand) -> Value:
        columns = zip(*(elements(step, operand) for operand in operands), strict=True)
        return packed(step, [meaning(step, *column) for column in columns], step.type)

    return on_operands


def _mode(step: Step) -> str:
    return step.which("rz rm rp")


def _rounded(step: Step, value: Value) -> Value:
    return rounded_to(value, element_type(step.type), _mode(step))


def _is_native(step: Step) -> bool:
    """f32 has bits enough that rounding + or * again to 16 bits equals rounding once."""
    return not _mode(step) and not step.type.startswith("bf16")


def _by_residual(step: Step, nearest: Value, a: Value, b: Value, c: Value, finite: Value) -> Value:
    """An f64 result that is too low by the sign of a*b + c, for operands that are `finite`."""
    # An exact zero is +0 both ways, and a residual too small to hold keeps its sign.
    is_low, is_high = (-a).fma(b, -c).is_negative(), a.fma(b, c).is_negative()
    return directed(nearest, is_low & finite, is_high & finite, "f64", _mode(step))


def _sum(step: Step, a: Value, b: Value) -> Value:
    """Of two exact f64 values."""
    if step.type == "f64":
        large, small = (abs(a) < abs(b)).select(b, a), (abs(a) < abs(b)).select(a, b)
        lost = small - (a + b - large)  # exact, and NaN for an infinite operand
        total = directed(a + b, lost > 0, lost < 0, "f64", _mode(step))
    else:
        total = _rounded(step, odd_sum(a, b))
    # Downward, an exact zero is negative unless both operands are +0.
    return (a + b).eq(0).select((-(-a - b)).to(total.type), total) if step.has("rm") else total


@instruction("fma mad", f"{_ROUNDING} ftz? sat? f32", "rn f64")
@instruction(
    "fma", f"{_ROUNDING} ftz? f32x2", f"rn ftz? sat|relu? {_HALVES}", f"rn relu? {_BFLOATS}"
)
@_elementwise
def _fma(step: Step, a: Value, b: Value, c: Value) -> Value:
    return _fused(step, a, b, c)


def _fused(step: Step, a: Value, b: Value, c: Value) -> Value:
    if step.type in ("f32", "f32x2", "f64") and not _mode(step):
        return a.fma(b, c)
    return _sum(step, a.to("f64") * b.to("f64"), c.to("f64"))


def plain_sum(step: Step, a: Value, b: Value) -> Value:
    return _rounded(step, a + b) if _is_native(step) else _sum(step, a.to("f64"), b.to("f64"))


@instruction("add sub", *_SUMS)
@_elementwise
def _add(step: Step, a: Value, b: Value, *factors: Value) -> Value:
    terms = a, -b if step.opcode == "sub" else b
    total = plain_sum(step, *terms)
    pairs = zip(step.instruction.fusions, factors[::2], factors[1::2], strict=True)
    for (slot, negated, policies), x, y in pairs:
        x = -x if negated != (step.opcode == "sub" and slot == 1) else x
        applies = reduce(Value.__or__, [step.choice("fusing").eq(policy) for policy in policies])
        total = applies.select(_fused(step, x, y, terms[1 - slot]), total)
    return total


@instruction("add sub", f"{_ROUNDING}? sat? f32 f16|bf16")
@instruction("fma", f"{_ROUNDING} sat? f32 f16|bf16")
def _mixed(step: Step, *operands: Operand) -> Value:
    """Only the last operand is an f32. The others are widened first."""
    wide, (c,) = step.of_type("f32"), elements(step, operands[-1], "f32")
    narrow = [elements(step, operand)[0] for operand in operands[:-1]]
    if step.opcode == "fma":
        return packed(wide, [_fused(wide, narrow[0], narrow[1], c)], "f32")
    (a,) = narrow
    return packed(wide, [plain_sum(wide, a, -c if step.opcode == "sub" else c)], "f32")


@instruction("mul", *_SUMS)
@_elementwise
def _multiply(step: Step, a: Value, b: Value) -> Value:
    if step.type == "f64" and _mode(step):
        return _by_residual(step, a * b, a, b, -(a * b), a.is_finite() & b.is_finite())
    return _rounded(step, a * b if _is_native(step) else a.to("f64") * b.to("f64"))


@instruction("div", *_ROUNDED, "approx|full ftz? f32")
@_elementwise
def _divide(step: Step, a: Value, b: Value) -> Value:
    return approximated(step, a, b) if step.which("approx full") else _quotient(step, a, b)


def _quotient(step: Step, a: Value, b: Value) -> Value:
    """A quotient or root of f32 values that is no f32 value is none after rounding to f64."""
    if not _mode(step):
        return a / b
    if step.type == "f32":
        return _rounded(step, a.to("f64") / b.to("f64"))
    dividend = b.is_negative().select(-a, a)
    finite = a.is_finite() & b.is_finite() & b.ne(0)
    return _by_residual(step, a / b, -(a / b), abs(b), dividend, finite)


@instruction("rcp sqrt", *_ROUNDED, "approx ftz? f32")
@instruction("rcp", "approx ftz f64")
@_elementwise
def _invert(step: Step, a: Value) -> Value:
    if step.has("approx"):
        return approximated(step, a)
    if step.opcode == "rcp":
        return _quotient(step, step.builder.const(1, a.type), a)
    if step.type == "f64" and _mode(step):
        return _by_residual(step, a.sqrt(), -a.sqrt(), a.sqrt(), a, a.is_finite() & (a > 0))
    return _rounded(step, a.to("f64").sqrt()) if _mode(step) else a.sqrt()


_approximate = _elementwise(approximated)
instruction("lg2 sin cos", "approx ftz? f32")(_approximate)
instruction("rsqrt", "approx ftz? f32|f64")(_approximate)
instruction("ex2", "approx ftz? f32", f"approx {_HALVES}", f"approx ftz {_BFLOATS}")(_approximate)
instruction("tanh", f"approx f32|{_HALVES}|{_BFLOATS}")(_approximate)


@instruction("abs neg", f"ftz? f32|{_HALVES}", f"f64|{_BFLOATS}")
@_elementwise
def _sign(step: Step, a: Value) -> Value:
    return abs(a) if step.opcode == "abs" else -a


@instruction("copysign", "f32|f64")
def _copy_sign(step: Step, sign: Operand, size: Operand) -> Value:
    return step.integer(size).bits().copysign(step.integer(sign).bits()).bits()


@instruction("min max", "f64", "ftz? NaN? abs? f32", f"ftz? NaN? {_HALVES}", f"NaN? {_BFLOATS}")
@instruction("min max", f"ftz? NaN? xorsign abs f32|{_HALVES}", f"NaN? xorsign abs {_BFLOATS}")
@_elementwise
def _extremum(step: Step, a: Value, b: Value, *more: Value) -> Value:
    """-0 is less than +0. A NaN is passed over, unless the instruction says `.NaN`."""
    signs = (a.bits() ^ b.bits()).bits()
    a, *others = map(abs, (a, b, *more)) if step.has("abs") else (a, b, *more)
    for other in others:
        if step.opcode == "min":
            picked, tie = (a < other).select(a, other), a.bits() | other.bits()
        else:
            picked, tie = (a > other).select(a, other), a.bits() & other.bits()
        picked = a.eq(other).select(tie.bits(), picked)
        a = (a if step.has("NaN") else other).is_nan().select(a, picked)
    return a.is_nan().select(a, a.copysign(signs)) if step.has("xorsign") else a


_COMPARED = f"{_RELATIONS} {LOGICAL}"


@instruction("setp", f"{_COMPARED} ftz? f32|{_HALVES}", f"{_COMPARED} f64|{_BFLOATS}")
@instruction(
    "set", f"{_COMPARED} ftz? u32|s32|f32|f16 f32", f"{_COMPARED} u32|s32|f32|f16|bf16 f32|f64"
)
@instruction(
    "set", f"{_COMPARED} ftz? u16|s16|u32|s32|f16 f16", f"{_COMPARED} u16|s16|u32|s32|bf16 f16|bf16"
)
@instruction("set", f"{_COMPARED} ftz? u32|s32|f16x2 f16x2", f"{_COMPARED} u32|s32|bf16x2 bf16x2")
def _compare(step: Step, left: Operand, right: Operand, *other: Operand) -> list[Value]:
    relation, tests = step.which(_RELATIONS), []
    for a, b in zip(elements(step, left), elements(step, right), strict=True):
        unordered = a.is_nan() | b.is_nan()
        test = {
            "eq": a.eq(b), "ne": (a < b) | (a > b), "lt": a < b, "le": a <= b, "gt": a > b,
            "ge": a >= b, "num": ~unordered, "nan": unordered,
        }[relation.removesuffix("u")]  # fmt: skip
        tests.append(test | unordered if relation.endswith("u") else test)
    return comparison_results(step, tests, other)


@instruction("testp", "finite|infinite|number|notanumber|normal|subnormal f32|f64")
def _classify(step: Step, source: Operand) -> Value:
    """PTX counts the zeros as normal."""
    (a,) = elements(step, source)
    subnormal = a.ne(0) & (abs(a) < 2.0 ** (-126 if step.type == "f32" else -1022))
    return {
        "finite": a.is_finite(), "infinite": abs(a).eq(math.inf), "number": ~a.is_nan(),
        "notanumber": a.is_nan(), "normal": a.is_finite() & ~subnormal, "subnormal": subnormal,
    }[step.instruction.modifiers[0]]  # fmt: skip


@instruction("slct", f"{SCALARS} s32", f"ftz? {SCALARS} f32")
def _select_by_sign(step: Step, a: Operand, b: Operand, c: Operand) -> Value:
    test = step.integer(c) if step.type == "s32" else elements(step, c)[0]
    return (test >= 0).select(*(step.integer(item, step.instruction.types[0]) for item in (a, b)))


@instruction("cvt", f"sat? {INTEGERS} {INTEGERS}", f"{_ROUNDING} ftz? sat? f32 {INTEGERS}")
@instruction("cvt", f"{_ROUNDING} sat? f16|f64 {INTEGERS}", f"{_ROUNDING} bf16 {INTEGERS}")
def _from_integer(step: Step, source: Operand) -> Value:
    target, signed = step.instruction.types[0], step.type[0] == "s"
    value = step.integer(source)
    if target[0] in "su" and not step.has("sat"):
        return as_type(widened(value, signed) if TYPE_BITS[target] == 64 else value, target)
    if target == "f32" and not _mode(step) and (signed or step.bits < 32) and step.bits < 64:
        return packed(step, [value.to("f32")], target)
    value = widened(value, signed)
    if target[0] in "su":
        low, high = limits(target)
        if signed:
            return value.at_least(low).at_most(min(high, 2**63 - 1))
        return value if high >= 2**63 else is_below(value, high).select(value, high)
    upper = (value >> 32 if signed else shifted_right(value, 32)).to("f64") * 2.0**32
    lower = (value & 0xFFFFFFFF).to("f64")
    if target != "f64":
        return packed(step, [rounded_to(odd_sum(upper, lower), target, _mode(step))], target)
    total, lost = two_sum(upper, lower)
    total = directed(total, lost > 0, lost < 0, target, _mode(step)) if _mode(step) else total
    return packed(step, [total], target)


@instruction(
    "cvt",
    f"{_WHOLE} ftz? sat? {INTEGERS} f32", f"{_WHOLE} sat? {INTEGERS} f16|f64",
    f"{_WHOLE} {INTEGERS} bf16", f"{_WHOLE}? ftz? sat? f32 f32", f"{_WHOLE}? sat? f16 f16",
    f"{_WHOLE}? sat? f64 f64", f"{_WHOLE}? bf16 bf16", "ftz? sat? f32 f16", "ftz? sat? f64 f32",
    "sat? f64 f16", f"{_ROUNDING}? ftz? f32 bf16", f"{_ROUNDING}? f16|f64 bf16",
    f"{_ROUNDING} ftz? sat? f32 f64", f"{_ROUNDING} ftz? sat? f16 f32", f"{_ROUNDING} sat? f16 f64",
    f"{_ROUNDING} ftz? bf16 f32", f"{_ROUNDING} bf16 f64", f"{_ROUNDING}? bf16 f16",
    f"rn|rz relu? satfinite? {_HALVES}|{_BFLOATS}|tf32 f32", "rna satfinite? tf32 f32",
    f"rn satfinite relu? {_FP8} f32|f16x2|bf16x2", f"rn relu? f16x2 {_FP8}",
)  # fmt: skip
def _from_float(step: Step, *sources: Operand) -> Value:
    """Of two sources, the first goes to the upper half."""
    target = step.instruction.types[0]
    values = [value for source in sources[::-1] for value in elements(step, source)]
    if len(values) != (2 if target.endswith("x2") else 1):
        raise TypeError("wrong number of sources")
    if to_whole := step.which(_WHOLE):
        values = [_TO_WHOLE[to_whole](value) for value in values]
    if target[0] in "su":
        return _to_integer(step, values[0].to("f64"), target)
    if target == "tf32":
        return _to_tf32(step, *values)
    kind = element_type(target)
    if step.has("satfinite"):
        values = [v.at_least(FORMATS[kind].lowest).at_most(FORMATS[kind].largest) for v in values]
    return packed(step, [rounded_to(value, kind, _mode(step)) for value in values], target)


def _to_integer(step: Step, whole: Value, target: str) -> Value:
    """It clamps. NaN gives 0, or the top bit alone where either type has 64 bits."""
    (low, high), bits = limits(target), TYPE_BITS[target]
    wrapped = (whole >= 2.0**63).select(whole - 2.0**64, whole).to("i64")
    result = (whole >= high).select(high if high < 2**63 else -1, wrapped)
    result = (whole <= low).select(low, result)
    of_nan = -(2 ** (bits - 1)) if 64 in (bits, step.bits) else 0
    return as_type(whole.is_nan().select(of_nan, result), target)


def _to_tf32(step: Step, value: Value) -> Value:
    if step.has("satfinite"):
        value = value.at_least(-_LARGEST_TF32).at_most(_LARGEST_TF32)
    code = packed(step, [value], "f32").bits()
    half = 0x1000 if step.has("rna") else 0 if step.has("rz") else 0xFFF + (code >> 13 & 1)
    return value.is_nan().select(0x7FFFE000, code + half & -0x2000)
