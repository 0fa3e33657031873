"""Floating-point instructions against MPFR, and against the PTX ISA's rules for special values."""

import itertools
import math
import operator

import gmpy2
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.gpu.ptx.harness import Program
from ulpgate.gpu.ptx.kernel import UnsupportedError
from ulpgate.gpu.ptx.simulator import Outcome

TYPES = {
    "f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64,
    "e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2,
}  # fmt: skip
MODES = {
    "rn": gmpy2.RoundToNearest, "rz": gmpy2.RoundToZero, "rm": gmpy2.RoundDown, "rp": gmpy2.RoundUp,
}  # fmt: skip
EXACT = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv,
    "fma": gmpy2.fma, "sqrt": gmpy2.sqrt, "rcp": lambda a: 1 / a,
}  # fmt: skip
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def width(type):
    return 8 * np.dtype(TYPES[type]).itemsize


def codes(values, type):
    return np.asarray(values, np.float64).astype(TYPES[type]).view(f"u{width(type) // 8}")


def values(bits, type):
    return np.asarray(bits).astype(f"u{width(type) // 8}").view(TYPES[type]).astype(np.float64)


def operands(type):
    """Every pair of edges and ties, then random codes, then values near 1."""
    facts, random = ml_dtypes.finfo(TYPES[type]), np.random.default_rng(0)
    eps, least = float(facts.eps), float(facts.smallest_subnormal)
    edges = [0, 1, 1 + eps, eps / 2, 1.5, least, 3 * least, float(facts.tiny), float(facts.max)]
    edges = [*edges, math.inf, *(-edge for edge in edges), -math.inf, math.nan]
    a, b = (grid.ravel() for grid in np.meshgrid(edges, edges))
    return [
        np.concatenate([
            start,
            values(random.integers(0, 2 ** width(type), 300, np.uint64), type),
            values(codes(random.normal(0, 2, 724 - len(a)), type), type),
        ])
        for start in (a, b, random.permutation(a))
    ]  # fmt: skip


def rounded(function, columns, type, mode="rn"):
    facts = ml_dtypes.finfo(TYPES[type])
    rows = [[gmpy2.mpfr(value, 64) for value in row] for row in zip(*columns, strict=True)]
    with gmpy2.context(
        precision=facts.nmant + 1, emax=facts.maxexp, emin=facts.minexp - facts.nmant + 1,
        subnormalize=True, round=MODES[mode],
    ):  # fmt: skip
        return np.array([float(function(*row)) for row in rows])


def converted(value):
    return value * 1


def flushed(given):
    return np.where(abs(given) < 2.0**-126, np.copysign(0, given), given)


def assert_same(bits, type, expected, text):
    got, expected = values(bits, type), np.asarray(expected, np.float64)
    assert_array_equal(got, expected, text)
    assert_array_equal(np.signbit(got)[got == 0], np.signbit(expected)[got == 0], text)


def check(expected, type, columns):
    """`expected` has each instruction's result type and values."""
    results = Program(expected)(*(codes(column, type) for column in columns))
    for text, (target, wanted) in expected.items():
        assert_same(results[text], target, wanted, text)


def spelled(name, type, arity, target=None):
    sources = ", ".join(f"{letter}{width(type)}" for letter in "abc"[:arity])
    return f"{name}.{type} d{width(target or type)}, {sources}"


@pytest.mark.parametrize("type", ["f16", "bf16", "f32", "f64"])
def test_arithmetic_rounds_once_in_each_mode(type):
    columns, expected, is_half = operands(type), {}, width(type) == 16
    for name, mode in itertools.product(EXACT, ["rn"] if is_half else MODES):
        if name in ("div", "sqrt", "rcp") * is_half or (name, type, mode == "rn") == (
            "fma",
            "f64",
            False,
        ):
            continue
        arity = {"fma": 3, "sqrt": 1, "rcp": 1}.get(name, 2)
        wanted = rounded(EXACT[name], columns[:arity], type, mode)
        expected[spelled(f"{name}.{mode}", type, arity)] = type, wanted
    check(expected, type, columns)


def test_flushing_and_saturation():
    columns, expected = operands("f32"), {}
    for name, arity in (("add", 2), ("mul", 2), ("fma", 3), ("div", 2)):
        exact = rounded(EXACT[name], [flushed(column) for column in columns[:arity]], "f32")
        expected[spelled(f"{name}.rn.ftz", "f32", arity)] = "f32", flushed(exact)
    total = rounded(operator.add, columns[:2], "f32")
    expected[spelled("add.sat", "f32", 2)] = "f32", np.where(total > 0, np.minimum(total, 1), 0)
    check(expected, "f32", columns)


@pytest.mark.parametrize("type", ["f16", "bf16"])
def test_packed_forms_are_two_of_the_plain_one(type):
    a, b, c = columns = operands(type)
    pairs = [codes(one, type) | codes(one[::-1], type).astype(np.uint32) << 16 for one in columns]
    fused = rounded(gmpy2.fma, columns, type)
    expected = {
        f"fma.rn.{type}x2 d32, a32, b32, c32": fused,
        f"fma.rn.relu.{type}x2 d32, a32, b32, c32": np.where(fused <= 0, 0, fused),
        f"sub.{type}x2 d32, a32, b32": rounded(operator.sub, (a, b), type),
        f"neg.{type}x2 d32, c32": -c,
        f"set.lt.{type}x2.{type}x2 d32, a32, b32": a < b,
    }
    for text, bits in Program(expected)(*pairs).items():
        assert_same(bits & 0xFFFF, type, expected[text], text)
        assert_same(bits >> 16, type, expected[text][::-1], text)


def test_signs_extremes_and_comparisons():
    a, b, _ = columns = operands("f32")
    zeros, unordered = (a == 0) & (b == 0), np.isnan(a) | np.isnan(b)
    least = np.where(zeros, -(-a - b), np.fmin(a, b))  # -0 is less than +0
    expected = {
        "min.f32 d32, a32, b32": least,
        "max.f32 d32, a32, b32": np.where(zeros, a + b, np.fmax(a, b)),
        "min.NaN.f32 d32, a32, b32": np.where(unordered, np.nan, least),
        "min.xorsign.abs.f32 d32, a32, b32": np.fmin(abs(a), abs(b))
        * np.where(np.signbit(a) ^ np.signbit(b), np.float32(-1), np.float32(1)),
        "abs.f32 d32, a32": abs(a),
        "copysign.f32 d32, a32, b32": np.copysign(b, a),
        "slct.f32.f32 d32, a32, a32, b32": a,
    }
    tests = {"setp.nan.f32 p, a32, b32": unordered, "setp.num.f32 p, a32, b32": ~unordered}
    for name in ("eq", "ne", "lt", "le", "gt", "ge"):
        holds = getattr(operator, name)(a, b) & ~unordered
        tests |= {f"setp.{name}.f32 p, a32, b32": holds}
        tests |= {f"setp.{name}u.f32 p, a32, b32": holds | unordered}
    tests |= {"testp.finite.f32 p, a32": np.isfinite(a)}
    tests |= {"testp.subnormal.f32 p, a32": (a != 0) & (flushed(a) == 0)}
    expected |= {f"{text}; selp.f32 d32, 1.0, 0.0, p": holds for text, holds in tests.items()}
    check({text: ("f32", wanted) for text, wanted in expected.items()}, "f32", columns)


@pytest.mark.parametrize(("source", "targets"), [("f32", "f16 bf16"), ("f64", "f16 bf16 f32")])
def test_narrowing_rounds_once_in_each_mode(source, targets):
    given = operands(source)[0]
    for at, target in enumerate(targets.split()):
        below = codes(operands(target)[0][400:500], target)
        ties = (values(below, target) + values(below + 1, target)) / 2
        nudged = ties * (1 + np.resize([0, 1, -1], 100) * float(np.finfo(TYPES[source]).eps))
        given[700 + 100 * at :][:100] = values(codes(nudged, source), source)
    expected = {
        spelled(f"cvt.{mode}.{target}", source, 1, target): (
            target, rounded(converted, [given], target, mode)
        )
        for target, mode in itertools.product(targets.split(), MODES)
    }  # fmt: skip
    whole = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
    for mode, function in whole.items():
        expected[spelled(f"cvt.{mode}.{source}", source, 1)] = source, function(given)
    check(expected, source, [given])


def test_widening_is_exact_and_fp8_saturates():
    every = np.arange(1 << 16)
    texts = [
        "cvt.f32.f16 d32, a16", "cvt.f32.bf16 d32, a16", "cvt.rn.f16x2.e4m3x2 d32, a16",
        "cvt.rn.f16x2.e5m2x2 d32, a16",
        "cvt.f32.f16 u, a16; cvt.rn.satfinite.e4m3x2.f32 d16, 0.0, u",
        "cvt.f32.f16 u, a16; cvt.rn.satfinite.e5m2x2.f32 d16, 0.0, u",
    ]  # fmt: skip
    half, brain, *small = Program(texts)(every).values()
    assert_same(half, "f32", values(every, "f16"), "f16")
    assert_same(brain, "f32", values(every, "bf16"), "bf16")
    for kind, wide, narrow in zip(("e4m3", "e5m2"), small[:2], small[2:], strict=True):
        assert_same(wide >> 16, "f16", values(every >> 8, kind), kind)
        most = float(ml_dtypes.finfo(TYPES[kind]).max)
        clamped = np.clip(values(every, "f16"), -most, most)
        assert_same(narrow, kind, values(codes(clamped, kind), kind), kind)


def test_conversions_between_floats_and_integers():
    given = operands("f32")[0]
    given[-4:] = 2.0**31, -(2.0**31), 2.0**63, 2.5
    results = Program(f"cvt.rni.{t}.f32 d{t[1:]}, a32" for t in ("s32", "u32", "s16", "u64"))
    for bits, kind in zip(results(codes(given, "f32")).values(), "iIhQ", strict=True):
        limits, known = np.iinfo(kind), ~np.isnan(given)
        wanted = [
            max(limits.min, min(limits.max, v if math.isinf(v) else round(v)))
            for v in given[known].tolist()
        ]
        assert bits.astype(kind)[known].tolist() == wanted
    random = np.random.default_rng(1)
    whole = random.integers(-(2**63), 2**63, 1024) >> random.integers(0, 64, 1024)
    whole[:3] = 2**24 + 1, 2**53 + 1, 2**62 + 2**38 + 1
    cases = itertools.product(("s32", "u32", "s64", "u64"), ("f32", "f64"), ("rn", "rm"))
    texts = {f"cvt.{m}.{f}.{i} d{f[1:]}, a{i[1:]}": (i, f, m) for i, f, m in cases}
    for text, bits in Program(texts)(whole.view(np.uint64)).items():
        source, target, mode = texts[text]
        held = whole.astype(f"{source[0].replace('s', 'i')}{int(source[1:]) // 8}").tolist()
        assert_same(bits, target, rounded(converted, [held], target, mode), text)


# The exact function, and the largest error measured on a GB300 by meta-pytorch/ptxv, in ULP or
# as a function of the operand.
APPROXIMATE = {
    "ex2": (np.exp2, 2.056), "rcp": (np.reciprocal, 0.975), "sqrt": (np.sqrt, 0.944),
    "rsqrt": (lambda x: x**-0.5, 1.515), "lg2": (np.log2, 1), "tanh": (np.tanh, 134),
    "sin": (np.sin, lambda x: (8 + 2.7 * x) * 2.0**-24),
    "cos": (np.cos, lambda x: (8 + 2.7 * x) * 2.0**-24),
}  # fmt: skip


def test_the_outcomes_of_an_approximate_unit_enclose_what_hardware_was_seen_to_give():
    program = Program(f"{name}.approx.f32 d32, a32" for name in APPROXIMATE)
    x = values(codes(np.random.default_rng(2).uniform(0.01, 2, 1024), "f32"), "f32")
    nominal = program(codes(x, "f32"))
    assert len(program.simulator.other_outcomes()) == 2 * len(APPROXIMATE)
    for text, (name, (function, error)) in zip(nominal, APPROXIMATE.items(), strict=True):
        exact = function(x)
        ulp = np.spacing(abs(exact).astype(np.float32)).astype(float)
        assert (abs(values(nominal[text], "f32") - exact) <= 0.5001 * ulp).all(), name
        for direction in (1, -1):
            moved = program(codes(x, "f32"), outcome=Outcome(name, direction))
            farthest = exact + direction * (error(x) if callable(error) else error * ulp)
            farthest = farthest.clip(-1, 1) if callable(error) else farthest
            step = np.spacing(abs(farthest).astype(np.float32))
            assert ((values(moved.pop(text), "f32") - farthest) * direction > -step).all(), name
            assert all((moved[other] == nominal[other]).all() for other in moved)


def test_approximate_units_at_special_values():
    given = [3, 2.0**127, 2.0**-140, -0.0, -1, math.inf]
    nan, inf = math.nan, math.inf
    expected = {
        "ex2.approx.f32 d32, a32": [8, inf, 1, 1, 0.5, inf],
        "rsqrt.approx.ftz.f32 d32, a32": [3**-0.5, 2**-63.5, inf, -inf, nan, 0],
        "lg2.approx.f32 d32, a32": [math.log2(3), 127, -140, -inf, nan, inf],
        "div.approx.f32 d32, 6.0, a32": [2, 0, inf, -inf, -6, 0],
        "div.full.f32 d32, 6.0, a32": [2, 6 * 2.0**-127, inf, -inf, -6, 0],
    }
    check({text: ("f32", np.float32(wanted)) for text, wanted in expected.items()}, "f32", [given])


def test_only_unpinned_products_and_sums_may_fuse():
    """(1 + e)*(1 - e) - 1 is -e*e fused, and else 0."""
    e, texts = 2.0**-20, [f"mul{m}.f32 u, a32, b32; add{m}.f32 d32, u, c32" for m in ("", ".rn")]
    given = [codes([value], "f32") for value in (1 + e, 1 - e, -1)]
    for text, wanted in zip(texts, ({0, -e * e}, {0}), strict=True):
        outcomes = [Outcome(), *(program := Program([text])).simulator.other_outcomes()]
        assert {values(program(*given, outcome=one)[text], "f32")[0] for one in outcomes} == wanted


def test_the_nominal_quotient_and_tanh_are_correctly_rounded():
    a, b, _ = operands("f32")
    quotient = rounded(operator.truediv, (a, b), "f32")
    expected = {
        "div.full.f32 d32, a32, b32": quotient,
        "div.approx.f32 d32, a32, b32": np.where(abs(b) > 2.0**126, a * (0 / b), quotient),
        "tanh.approx.f32 d32, a32": rounded(gmpy2.tanh, [a], "f32"),
    }
    check({text: ("f32", wanted) for text, wanted in expected.items()}, "f32", [a, b])


def test_the_other_outcomes_keep_what_the_hardware_is_known_to_do():
    """Its tanh is x below 2**-8 and 1 from 8, and its quotient is a product with a reciprocal."""
    tanh, divide = texts = "tanh.approx.f32 d32, a32", "div.full.f32 d32, a32, b32"
    program, given = Program(texts), [codes(row, "f32") for row in ([2**-9, 8, 41], [1, 1, 41])]
    for direction in (1, -1):
        found = program(*given, outcome=Outcome("tanh", direction))[tanh]
        assert values(found, "f32").tolist() == [2**-9, 1, 1]
    low, high = (program(*given, outcome=Outcome("rcp", side))[divide][2] for side in (-1, 1))
    assert values(low, "f32") <= np.float32(41) * np.float32(1 / 41) < 1 <= values(high, "f32")


@pytest.mark.parametrize("type", ["f16", "bf16"])
def test_mixed_forms_widen_their_operands_and_round_to_f32(type):
    (a, b, _), c = operands(type), operands("f32")[2]
    expected = {}
    for mode in MODES:
        for name, columns in (("add", (a, c)), ("sub", (a, c)), ("fma", (a, b, c))):
            sources = "a16, b16, c32" if name == "fma" else "a16, c32"
            wanted = rounded(EXACT[name], columns, "f32", mode)
            expected[f"{name}.{mode}.f32.{type} d32, {sources}"] = wanted
    for text, found in Program(expected)(codes(a, type), codes(b, type), codes(c, "f32")).items():
        assert_same(found, "f32", expected[text], text)


def test_pairs_of_f32():
    columns = operands("f32")
    pairs = [codes(v, "f32") | codes(v[::-1], "f32").astype(np.uint64) << 32 for v in columns]
    expected = {
        "add.f32x2 d64, a64, b64": rounded(operator.add, columns[:2], "f32"),
        "mul.rp.f32x2 d64, a64, b64": rounded(operator.mul, columns[:2], "f32", "rp"),
        "fma.rn.f32x2 d64, a64, b64, c64": rounded(gmpy2.fma, columns, "f32"),
    }
    for text, found in Program(expected)(*pairs).items():
        assert_same(found, "f32", expected[text], text)
        assert_same(found >> 32, "f32", expected[text][::-1], text)


def test_tf32_saturates_and_rectifies():
    largest, given = (2 - 2**-10) * 2.0**127, [math.inf, -3.4028234e38, 1 + 2**-11, math.nan]
    expected = {
        "cvt.rna.satfinite.tf32.f32 d32, a32": [largest, -largest, 1 + 2**-10, math.nan],
        "cvt.rn.relu.tf32.f32 d32, a32": [math.inf, 0, 1, math.nan],
    }
    check({text: ("f32", wanted) for text, wanted in expected.items()}, "f32", [given])


@pytest.mark.parametrize(
    "name",
    [
        "add.f16.f32", "add.rz.f16", "add.rn.rz.f32", "mul.f32.f16", "div.f32", "fma.f32",
        "add.sat.f64", "add.sat.u32", "mul.u32", "mad.hi.sat.s32", "ex2.approx.bf16",
        "cvt.f16.f32", "cvt.rn.e4m3x2.f32", "cvt.rs.f16x2.f32", "fma.rn.oob.f16", "setp.lo.s32",
    ],
)  # fmt: skip
def test_a_form_is_never_run_as_its_neighbour(name):
    with pytest.raises(UnsupportedError, match=f"lacks the instruction `{name}`"):
        Program([f"{name} d32, a32, b32"])
