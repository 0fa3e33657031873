"""Functions that stand for several operations, each of which rounds."""

from dataclasses import dataclass
from typing import Literal

from ulpgate.approximations.numbers.formats import NAMED, Format

PARAMETERS = "abcd"  # what a definition calls its operands


@dataclass(frozen=True)
class Compound:
    """`fused` says that PyTorch computes it in one kernel, in fp32, and rounds only the result.

    `advice` says what to write for operands that are not of the kind that it `takes`.
    """

    name: str
    arity: int
    definition: str
    reduces: bool = False
    fused: bool = False
    takes: Literal["numbers", "integers", "floats"] = "numbers"
    advice: str = ""


def _of_rows(name: str, arity: int, definition: str) -> Compound:
    return Compound(name, arity, definition, reduces=True, fused=True)


_OPPOSITE_SIGNS = "r != 0 and (r < 0) != (b < 0)"
# fmt: off
_ROWS = (
    Compound("square", 1, "a*a"),
    Compound("reciprocal", 1, "1/a", takes="floats", advice="convert it first, as in fp32(x)"),
    Compound("true_divide", 2, "a/b", takes="floats",
             advice="convert an operand first, as in fp32(x), or write '//'"),
    Compound("sign", 1, "where(a > 0, 1, where(a < 0, -1, abs(a)))"),
    Compound("relu", 1, "max(a, 0)"),
    # In a format without infinities `inf` is NaN, and every comparison with it fails.
    Compound("isnan", 1, "not abs(a) >= -1.0"),
    Compound("isinf", 1, "abs(a) == inf"),
    Compound("isfinite", 1, "not (isnan(a) or isinf(a))"),
    Compound("remainder", 2, f"r = fmod(a, b); where({_OPPOSITE_SIGNS}, r + b, r)", fused=True),
    Compound("mod", 2, "remainder(a, b)", takes="integers",
             advice="write fmod(a, b), which takes the sign of a, or np.remainder(a, b)"),
    Compound("floordiv", 2, f"r = fmod(a, b); trunc(a/b) - ({_OPPOSITE_SIGNS})", takes="integers",
             advice="write floor(a/b); comments start with '#'"),
    Compound("truncdiv", 2, "trunc(a/b)"),
    Compound("invert", 1, "(iinfo(a.dtype).min + iinfo(a.dtype).max) - a", takes="integers",
             advice="'~' turns a comparison in brackets, or an integer"),
    Compound("lerp", 3, "where(abs(c) < 0.5, a + c*(b - a), b - (b - a)*(1 - c))", fused=True),
    Compound("hardsigmoid", 1, "clamp(a + 3, 0, 6)/6", fused=True),
    Compound("hardswish", 1, "a*clamp(a + 3, 0, 6)/6", fused=True),
    _of_rows("dot", 2, "sum(a*b)"),
    _of_rows("norm", 1, "sqrt(sum(a*a))"),
    _of_rows("var", 1, "mean(square(a - mean(a)))"),
    _of_rows("std", 1, "sqrt(var(a))"),
    _of_rows("sample_var", 1, "var(a)*(length(a)/(length(a) - 1))"),
    _of_rows("sample_std", 1, "sqrt(sample_var(a))"),
    _of_rows("softmax", 1, "e = exp(a - amax(a)); e/sum(e)"),
    _of_rows("log_softmax", 1, "t = a - amax(a); t - log(sum(exp(t)))"),
    _of_rows("logsumexp", 1,
             "m = amax(a); m = where(isinf(m), 0, m); log(sum(exp(a - m))) + m"),
    _of_rows("rms_norm", 3, "a*rsqrt(mean(a*a) + c)*b"),
    _of_rows("layer_norm", 4, "t = a - mean(a); t*rsqrt(mean(t*t) + d)*b + c"),
)
# fmt: on

COMPOUNDS = {row.name: row for row in _ROWS}


def clamping_cast(source: Format, target: Format) -> str:
    """A float to an integer, as the PTX `cvt.rzi` that Triton emits.

    It clamps, to 16 bits at least. NaN gives 0, or the top bit alone where either has 64 bits.
    """
    held = NAMED[target.name.replace("8", "16")]
    of_nan = -(2 ** (held.bits - 1)) if 64 in (source.bits, held.bits) else 0
    low, high, otherwise = (f"{held.name}({end})" for end in (held.lowest, held.largest, of_nan))
    inside = f"where(w == w, {held.name}(w), {otherwise})"
    clamped = f"where(w >= {held.largest + 1}, {high}, where(w <= {held.lowest}, {low}, {inside}))"
    return f"w = fp{max(source.bits, 32)}(a); {target.name}({clamped})"
