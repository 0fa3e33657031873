"""PTX's floating-point types as kernel IR: their codes, and rounding in each direction."""

import math

from ulpgate.approximations.codegen.ir import Value
from ulpgate.approximations.codegen.rounding import rounded
from ulpgate.approximations.numbers.formats import BF16, FP8E4M3, FP8E5M2, FP16, FP32
from ulpgate.gpu.ptx.kernel import Operand
from ulpgate.gpu.ptx.table import Step, as_type

# A value of any of these is held in an f32. A packed type has two of them.
FORMATS = {"f32": FP32, "f16": FP16, "bf16": BF16, "e4m3": FP8E4M3, "e5m2": FP8E5M2}


def element_type(type: str) -> str:
    return type.removesuffix("x2")


def decoded(code: Value, type: str) -> Value:
    """From the low bits of an i32."""
    source = FORMATS[type]
    if source is BF16:
        return (code << 16).bits()
    ones, fraction = 2 ** (source.bits - 1) - 1, source.precision - 1
    size = code & ones
    raised = ((size << 23 - fraction) + (source.min_exponent + 126 << 23)).bits()
    small = size.to("f32") * source.least_positive
    value = (size < 2**fraction).select(small, raised)
    infinity = ones >> fraction << fraction if source.has_infinity else ones
    beyond = size.eq(infinity) & source.has_infinity
    value = (size >= infinity).select(beyond.select(math.inf, value * math.nan), value)
    signed: Value = value.copysign((code << 32 - source.bits).bits())
    return signed


def encoded(value: Value, type: str) -> Value:
    """Of a value that the type holds. Every NaN gets the code that a GPU gives it."""
    target = FORMATS[type]
    ones, fraction = 2 ** (target.bits - 1) - 1, target.precision - 1
    if target is BF16:
        return value.is_nan().select(ones, value.bits() >> 16 & 0xFFFF)
    size = abs(value)
    normal = size.bits() - (target.min_exponent + 126 << 23) >> 23 - fraction
    small = (size * (1 / target.least_positive)).to("i32")
    code = (size < target.least_normal).select(small, normal)
    code = size.eq(math.inf).select(ones >> fraction << fraction, code)
    return value.is_nan().select(ones, code | value.bits() >> 31 & ones + 1)


def flushed(value: Value, type: str) -> Value:
    least = 2.0**-1022 if type == "f64" else FORMATS[type].least_normal
    return (abs(value) < least).select(value.builder.const(0, value.type).copysign(value), value)


def elements(step: Step, operand: Operand, type: str = "") -> list[Value]:
    """A floating-point operand's one or two values, lowest first, flushed if `.ftz` says so."""
    type = type or step.type
    kind = element_type(type)
    if type == "f32x2":
        values = [(step.integer(operand, type) >> shift).to("i32").bits() for shift in (0, 32)]
    elif kind in ("f32", "f64"):
        held = step.fetch(operand, type)
        values = [held if held.type == kind else step.integer(operand, type).bits()]
    else:
        code = step.integer(operand, type)
        codes = [code] if kind == type else [code, code >> FORMATS[kind].bits]
        values = [decoded(part, kind) for part in codes]
    flushes = step.has("ftz") and (step.opcode != "cvt" or kind == "f32")
    return [flushed(value, kind) for value in values] if flushes else values


def packed(step: Step, values: list[Value], type: str) -> Value:
    """What a register holds of rounded results, after `.ftz`, `.sat` and `.relu`."""
    kind, parts = element_type(type), []
    for value in values:
        if step.has("ftz") and (step.opcode != "cvt" or kind == "f32"):
            value = flushed(value, kind)
        if step.has("sat"):
            value = (value > 0).select(value.at_most(1), 0)
        if step.has("relu"):
            value = (value <= 0).select(0, value)
        parts.append(value if kind in ("f32", "f64") else encoded(value, kind))
    if type == "f32x2":
        parts = [as_type(part, "b64") for part in parts]
    return parts[0] if len(parts) == 1 else parts[0] | parts[1] << FORMATS[kind].bits


def directed(nearest: Value, is_low: Value, is_high: Value, type: str, mode: str) -> Value:
    """From the nearest value, and whether that lies below the exact one or above it."""
    negative = nearest.is_negative()
    too_large, too_small = negative.select(is_low, is_high), negative.select(is_high, is_low)
    outward = {"rz": negative & False, "rm": negative, "rp": ~negative}[mode]
    code = nearest.bits() if type in ("f32", "f64") else encoded(nearest, type)
    code = (too_small & outward).select(code + 1, (too_large & ~outward).select(code - 1, code))
    return code.bits() if type in ("f32", "f64") else decoded(code, type)


def rounded_to(value: Value, type: str, mode: str) -> Value:
    """`value` is exact, or an f64 rounded to odd."""
    if type == "f64":
        return value.to("f64")
    nearest = rounded(value, FORMATS[type])
    if mode in ("", "rn"):
        return nearest
    wide = nearest.to(value.type)
    return directed(nearest, wide < value, wide > value, type, mode)
