"""How tensor cores sum their products. docs/tensor-cores.md gives the rules and their sources."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from ulpgate.approximations.codegen.ir import Value
from ulpgate.approximations.codegen.rounding import binade
from ulpgate.gpu.ptx.kernel import TYPE_BITS
from ulpgate.gpu.ptx.rounding import FORMATS, decoded, encoded, rounded_to
from ulpgate.gpu.ptx.table import as_type

_OF_ZERO = -1000  # an exponent so low that a zero never sets the alignment


class Adder(NamedTuple):
    """One device's way with one kind of input."""

    terms: int  # products that are aligned together
    fraction_bits: int  # that a term keeps below the largest exponent
    least_exponents: tuple[int, int]  # of the alignment, for fp32 and for fp16
    result_bits: int = 23  # of an fp32 result's fraction
    through_fp16: bool = False  # ptxas widens the inputs, sums from zero, and adds c last


_AMPERE, _HOPPER = (-132, -20), (-133, -21)


def adder_for(arch: int, opcode: str, bits: int) -> Adder:
    if bits == 8 and arch < 90:
        return Adder(16, 13, _AMPERE, 13)
    if bits == 8:
        return Adder(32, 13, _HOPPER, 13) if opcode == "wgmma" else Adder(16, 25, _HOPPER, 23, True)
    if arch < 90:
        return Adder(128 // bits, 24, _AMPERE)
    # ptxas makes each tf32 `wmma` of instructions with four products.
    return Adder(4 if (opcode, bits) == ("wmma", 32) else 256 // bits, 25, _HOPPER)


class Factor(NamedTuple):
    value: Value  # an f64, in which every product is exact
    exponent: Value  # that of its code, so a subnormal has the least normal one


def number(code: Value, type: str) -> Value:
    """An element, from the low bits of an i32: an f32, or an integer."""
    if type[0] in "su":
        return as_type(code, type)
    if TYPE_BITS[type] == 32:
        return (code & -0x2000 if type == "tf32" else code).bits()
    return decoded(code, type)


def factor(value: Value, type: str) -> Factor:
    if type[0] in "su":
        return Factor(value.to("f64"), value)
    exponent = ((value.bits() >> 23 & 255) - 127).at_least(
        FORMATS.get(type, FORMATS["f32"]).min_exponent
    )
    return Factor(value.to("f64"), value.eq(0).select(_OF_ZERO, exponent))


Pairs = Sequence[tuple[Factor, Factor]]


def integer_sum(pairs: Pairs, c: Value, saturates: bool) -> Value:
    total = reduce(lambda total, pair: pair[0].value.fma(pair[1].value, total), pairs, c.to("f64"))
    if saturates:
        total = total.at_least(-(2**31)).at_most(2**31 - 1)
    return total.to("i64").to("i32")


def float_sum(adder: Adder, pairs: Pairs, c: Value, type: str) -> Value:
    """Both `c` and the result are f32 values that the accumulator's type holds."""
    if adder.through_fp16:
        total = c.builder.const(0, "f32")
        for half in (0, 1):
            chosen = [pair for k, pair in enumerate(pairs) if k // 2 % 2 == half]
            total = _aligned_sum(adder, chosen, total, type)
        return rounded_to(total + c, type, "rn")
    for start in range(0, len(pairs), adder.terms):
        c = _aligned_sum(adder, pairs[start : start + adder.terms], c, type)
    return c


def _power_of_two(exponent: Value) -> Value:
    return ((exponent + 1023).to("i64") << 52).bits()


def _aligned_sum(adder: Adder, pairs: Pairs, c: Value, type: str) -> Value:
    """Counted in units of the last bit that is kept, the terms are whole, and add exactly."""
    addend = factor(c, type)
    exponents = [a.exponent + b.exponent for a, b in pairs]
    largest = reduce(Value.at_least, exponents, addend.exponent)
    unit = largest.at_least(adder.least_exponents[type == "f16"]) - adder.fraction_bits
    scale = _power_of_two(-unit)
    terms = [
        (term * scale).trunc() for term in (addend.value, *(a.value * b.value for a, b in pairs))
    ]
    while len(terms) > 1:  # in a tree, so that the additions need not wait for one another
        terms = [*terms[2:], terms[0] + terms[1]]
    total = terms[0] * _power_of_two(unit)
    if type == "f16":
        return rounded_to(total, type, "rn") + 0.0
    step = binade(total).at_least(2.0**-126).at_most(2.0**128) * 2.0**-adder.result_bits
    reciprocal = ((2046 << 52) - step.bits()).bits()
    return ((total * reciprocal).trunc() * step).to("f32") + 0.0


def code_of(value: Value, type: str) -> Value:
    return encoded(rounded_to(value, type, "rn"), type) if type == "f16" else as_type(value, "b32")
