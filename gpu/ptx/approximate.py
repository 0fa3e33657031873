"""The `.approx` instructions, whose last bits PTX leaves to the chip.

A run gives each unit a direction. At 0 the unit is correctly rounded. At +1 or -1 it gives the
highest or lowest value that its limit allows, and a division is a product with such a reciprocal.

A limit is the PTX ISA's, or where that is less, the largest error that meta-pytorch/ptxv measured
over all inputs of a GB300. That work also found the inputs at which a unit is exact.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from ulpgate.approximations.codegen import elementary
from ulpgate.approximations.codegen.ir import Value
from ulpgate.approximations.codegen.rounding import binade
from ulpgate.gpu.ptx.rounding import FORMATS, element_type, rounded_to
from ulpgate.gpu.ptx.table import Step


class _Unit(NamedTuple):
    """All in f64. `limit` takes the operand and the exact result, and is 0 where that is given."""

    exact: Callable[[Value], Value]
    limit: Callable[[Value, Value], Value]


def _ulp(value: Value) -> Value:
    return binade(value) * 2.0**-23


def _exp2(x: Value) -> Value:
    """2**k is made from its bits, so that it is exact. Past 2**±300, f32 results are all alike."""
    x = x.at_least(-300).at_most(300)
    power = (x.rint().to("i32").to("i64") + 1023 << 52).bits()
    return x.is_nan().select(x, elementary.exp((x - x.rint()) * math.log(2)) * power)


def _rsqrt_limit(x: Value, exact: Value) -> Value:
    documented: Value = exact * 2.0**-22.9
    return documented.at_least(_ulp(exact) * 1.515)


def _log2_limit(x: Value, exact: Value) -> Value:
    documented = ((x > 0.5) & (x < 2)).select(1, abs(exact)) * 2.0**-22
    return x.eq(1).select(0, documented.at_least(_ulp(exact) + 2.62 * 2.0**-24))


def _sine_limit(x: Value, exact: Value) -> Value:
    documented = (abs(x) <= 2 * math.pi).select(2.0**-20.5, x.builder.const(2.0**-14.7))
    return x.eq(0).select(0, documented.at_least((abs(x) * 2.7 + 8) * 2.0**-24))


def _tanh_limit(x: Value, exact: Value) -> Value:
    return abs(exact) * 2.0**-11


UNITS = {
    # 2 ULP from the correctly rounded result is 2.5 from the exact one.
    "ex2": _Unit(_exp2, lambda x, exact: x.rint().eq(x).select(0, _ulp(exact) * 2.5)),
    "rcp": _Unit(lambda x: 1 / x, lambda x, exact: binade(x).eq(abs(x)).select(0, _ulp(exact))),
    "rsqrt": _Unit(lambda x: 1 / x.sqrt(), _rsqrt_limit),
    "sqrt": _Unit(Value.sqrt, lambda x, exact: exact * 2.0**-23),
    "lg2": _Unit(lambda x: elementary.log(x) / math.log(2), _log2_limit),
    "sin": _Unit(elementary.sin, _sine_limit),
    "cos": _Unit(elementary.cos, _sine_limit),
    "tanh": _Unit(elementary.tanh, _tanh_limit),
}
# The ISA's limits for 16 bits: relative for ex2, and absolute for tanh.
_HALF_LIMITS = {
    ("ex2", "f16"): 2.0**-9.9, ("ex2", "bf16"): 2.0**-7,
    ("tanh", "f16"): 2.0**-10.987, ("tanh", "bf16"): 2.0**-8,
}  # fmt: skip


def approximated(step: Step, *operands: Value) -> Value:
    name, type = step.opcode.replace("div", "rcp"), element_type(step.type)
    x = operands[-1].to("f64")
    if type == "f64":
        return _in_doubles(step, x)
    exact = UNITS[name].exact(x)

    def at_limit() -> list[Value]:
        limit = UNITS[name].limit(x, exact)
        if half_limit := _HALF_LIMITS.get((name, type)):
            limit = limit.eq(0).select(0, exact * half_limit if name == "ex2" else half_limit)
        value = _moved(step, name, exact, limit, FORMATS[type].precision)
        if name in ("sin", "cos", "tanh"):
            value = value.at_least(-1).at_most(1)
        if name == "tanh":
            value = (abs(x) < 2.0**-8).select(x, (abs(x) >= 8).select(exact.rint(), value))
        return [value * operands[0].to("f64") if step.opcode == "div" else value]

    # A quotient of f32 values rounds alike through f64.
    nominal = operands[0].to("f64") / x if step.opcode == "div" else exact
    (value,) = step.builder.lazily(step.choice(name).ne(0), at_limit, [nominal])
    if step.opcode == "div" and step.has("approx"):  # it loses the reciprocal; `.full` rescales
        value = (abs(x) > 2.0**126).select(exact * 0 * operands[0].to("f64"), value)
    return rounded_to(value, type, "rn")


def _moved(step: Step, name: str, exact: Value, limit: Value, precision: int) -> Value:
    """The farthest value of that precision within the limit, in this run's direction."""
    sign = step.choice(name).to("f64")
    end = exact * sign + limit
    spacing = binade(end).at_least(2.0**-1000) * 2.0 ** (1 - precision)
    moves = (limit > 0) & exact.is_finite() & sign.ne(0)
    return moves.select((end / spacing).floor() * spacing * sign, exact)


def _in_doubles(step: Step, x: Value) -> Value:
    """With `.ftz` these work on the upper word alone, to 1 ULP of its 21 bits."""
    if not step.has("ftz"):
        exact = UNITS[step.opcode].exact(x)
        return _moved(step, step.opcode, exact, abs(exact) * 2.0**-52, 53)
    exact = UNITS[step.opcode].exact(x.is_nan().select(x, (x.bits() & -(2**32)).bits()))
    value = _moved(step, step.opcode, exact, binade(exact) * 2.0**-20, 21)
    code = value.is_nan().select(0x7FFFFFFF << 32, value.bits() + 2**31 & -(2**32))
    return code.bits()
