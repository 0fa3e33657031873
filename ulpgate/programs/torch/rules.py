"""PyTorch's operators as formulas in a, b and c. The others go through its own decompositions."""

import math
import re
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

_SAME_NAME = (
    "abs sqrt rsqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh "
    "tanh asinh acosh atanh erf erfc erfinv sigmoid floor ceil trunc isnan isinf isfinite"
)
_SAME_NAME_OF_TWO = "atan2 hypot logaddexp fmod fmin fmax copysign"
_ELEMENTWISE = {
    **{name: f"{name}(a)" for name in _SAME_NAME.split()},
    **{name: f"{name}(a, b)" for name in _SAME_NAME_OF_TWO.split()},
    "add": "a + b", "sub": "a - b", "rsub": "b - a", "mul": "a*b", "div": "a/b", "pow": "a**b",
    "neg": "-a", "reciprocal": "1/a", "round": "rint(a)", "erf_inv": "erfinv(a)",
    "lt": "a < b", "le": "a <= b", "gt": "a > b", "ge": "a >= b", "eq": "a == b", "ne": "a != b",
    "maximum": "max(a, b)", "minimum": "min(a, b)", "relu": "max(a, 0)", "fma": "fma(a, b, c)",
    "clamp": "clamp(a, b, c)", "clamp_min": "max(a, b)", "clamp_max": "min(a, b)",
    "where": "where(a, b, c)", "masked_fill": "where(b, c, a)",
    "sign": "(a > 0) - (a < 0)", "sgn": "(a > 0) - (a < 0)", "signbit": "copysign(1, a) < 0",
    "logical_and": "a and b", "logical_or": "a or b", "logical_not": "not a",
    "remainder": "r = fmod(a, b); where(r != 0 and (r < 0) != (b < 0), r + b, r)",
    "ndtri": "-sqrt(2)*erfcinv(2*a)", "special_ndtri": "-sqrt(2)*erfcinv(2*a)",
    "_to_copy": "a", "convert_element_type": "a", "clone": "a", "lift_fresh_copy": "a",
    "copy": "b", "copy_to": "b", "fill": "b", "full": "b", "full_like": "b", "new_full": "c",
    "scalar_tensor": "a", "zero": "0", "zeros_like": "0", "new_zeros": "0", "ones_like": "1",
    "new_ones": "1", "empty": "nan", "empty_like": "nan", "new_empty": "nan",
}  # fmt: skip
_ON_MASKS = {
    "bitwise_and": "a and b", "bitwise_or": "a or b", "bitwise_xor": "a != b",
    "bitwise_not": "not a", "add": "a or b",
}  # fmt: skip
_ON_INTEGERS = {
    "bitwise_and": "a & b", "bitwise_or": "a | b", "bitwise_xor": "a ^ b", "bitwise_not": "~a",
    "__lshift__": "a << b", "bitwise_left_shift": "a << b", "shift_left": "a << b",
    "__rshift__": "a >> b", "bitwise_right_shift": "a >> b", "shift_right_arithmetic": "a >> b",
    "floor_divide": "a // b",
}  # fmt: skip
# With any other value for one of these, an operator is not the one in the tables.
_PLAIN = {"alpha": 1, "rounding_mode": None, "decimals": None}
_REDUCTIONS = {
    "sum": "sum(a)", "mean": "mean(a)", "amax": "amax(a)", "amin": "amin(a)",
    "max": "amax(a)", "min": "amin(a)", "any": "amax(a != 0)", "all": "amin(a != 0)",
}  # fmt: skip
# The operand that is a condition or an index, and so keeps its own type.
CONDITIONS = {"where": "a", "masked_fill": "b", "index": "a"}


def elementwise_formula(name: str, arguments: dict[str, Any], result: Any) -> str | None:
    """`arguments` are in the schema's order, and `result` is the result's `torch.dtype`."""
    values: Sequence[Any] = list(arguments.values())
    if arguments.get("rounding_mode") and result.is_floating_point:
        return f"{arguments['rounding_mode']}(fp64(a)/b)"
    if name == "floor_divide" and result.is_floating_point:
        return "floor(fp64(a)/b)"
    if any(arguments.get(setting, plain) != plain for setting, plain in _PLAIN.items()):
        return None
    if name == "clamp" and (values[1] is None or values[2] is None):
        return "min(a, c)" if values[1] is None else "max(a, b)"
    if name == "mul" and isinstance(values[1], int | float) and values[1] == 1:
        return "a"  # PyTorch spells 1/x as reciprocal(x)*1
    special = _ON_MASKS if str(result) == "torch.bool" else _ON_INTEGERS
    return (not result.is_floating_point and special.get(name)) or _ELEMENTWISE.get(name)


def reduction_formula(operator: str, arguments: dict[str, Any], length: int) -> str | None:
    """`operator` is as `aten::sum`."""
    if operator == "prims::var":
        correction = arguments["correction"]
        divisor = max(0, length - (1 if correction is None else correction))
        return f"d = a - mean(a); sum(d*d)/{divisor:.17g}"
    return _REDUCTIONS.get(operator.partition("::")[2])


def table_formula(entries: Sequence[float]) -> str:
    """A negative index counts from the end."""
    listed = ", ".join(literal(entry, True) for entry in entries)
    return f"[{listed}][where(a < 0, a + {len(entries)}, a)]"


def literal(value: Any, is_stored: bool = False) -> str:
    """A Python number is the decimal that it prints as, unless it is one that fp32 holds."""
    if not isinstance(value, float):
        return str(int(value))
    if not math.isfinite(value) or Fraction(repr(value)) == value:
        return repr(value).removesuffix(".0")
    is_binary = is_stored or (math.frexp(value)[0] * 2**24).is_integer()
    return re.sub(r"\.?0*p", "p", value.hex()) if is_binary else repr(value)


def is_reduction(operator: str) -> bool:
    return operator == "prims::var" or operator.partition("::")[2] in _REDUCTIONS
