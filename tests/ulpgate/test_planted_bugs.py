"""Broken code that ordinary random data would pass, and sound code that must not raise an alarm."""

import math

import numpy as np
import pytest

from tests.judging import judged

SOFTMAX = "e = exp(x - amax(x)); e/sum(e)"
RMS_NORM = "x*rsqrt(mean(x*x) + 1e-5)"
LAYER_NORM = "d = x - mean(x); d*rsqrt(mean(d*d) + 1e-5)"
ROWS = {"length": 64, "samples": 512, "dtype": "fp32", "tolerance": "torch"}
ORDINARY = np.random.default_rng(0).normal(size=(400, 64))
SCALAR_BUGS = {
    "a bound that is off at the bound": ("where(x >= 6, 0, x)", "where(x > 6, 0, x)"),
    "a gap between branches": ("abs(x)", "where(x > 2, x, where(x < 2, abs(x), 0))"),
    "a sign lost": ("cbrt(x)", "exp(log(abs(x))/3)"),
    "a wrong digit": ("x*0.7978845608", "x*0.7879845608"),
    "rounding by adding a half": ("rint(x)", "floor(x + 0.5)"),
    "a remainder with the wrong sign": ("fmod(x, 3)", "x - 3*floor(x/3)"),
    "a clamp that is too tight": ("tanh(x)", "tanh(clamp(x, -2.5, 2.5))"),
    "a trip through a narrow integer": ("trunc(x)", "fp16(int8(x))"),
}
ROW_BUGS = {
    "an epsilon outside the root": (RMS_NORM, "x/(sqrt(mean(x*x)) + 1e-5)"),
    "another epsilon": (LAYER_NORM, LAYER_NORM.replace("1e-5", "1e-6")),
    "n - 1 for n": (LAYER_NORM, "d = x - mean(x); d*rsqrt(sum(d*d)/(n - 1) + 1e-5)"),
    "a maximum that starts at zero": (SOFTMAX, "e = exp(x - max(amax(x), 0)); e/sum(e)"),
    "a shift by the mean": (SOFTMAX, "e = exp(x - mean(x)); e/sum(e)"),
    "a mask that is only -1e4": (SOFTMAX, "m = max(x, -1e4); e = exp(m - amax(m)); e/sum(e)"),
    "an accumulator in fp16": (RMS_NORM, "x*rsqrt(fp32(mean(fp16(x*x))) + 1e-5)"),
    "the largest value for the largest magnitude": ("amax(abs(x))", "abs(amax(x))"),
    "a mean left out of the variance": (LAYER_NORM, "(x - mean(x))*rsqrt(mean(x*x) + 1e-5)"),
}


@pytest.mark.parametrize("name", SCALAR_BUGS)
def test_a_scalar_bug(name):
    baseline, candidate = SCALAR_BUGS[name]
    assert judged(candidate, baseline=baseline).severity in ("critical", "major")


@pytest.mark.parametrize("name", ROW_BUGS)
def test_a_bug_in_rows(name):
    baseline, candidate = ROW_BUGS[name]
    limits = {"ranges": {"x": [-2e4, 2e4]}}
    assert judged(candidate, baseline=baseline, **ROWS, **limits).severity in ("critical", "major")


@pytest.mark.parametrize(
    ("baseline", "candidate", "odd_row"),
    [
        (SOFTMAX, "e = exp(x); e/sum(e)", np.full(64, -120.0)),
        (RMS_NORM, "x*rsqrt(mean(x*x))", np.zeros(64)),
        ("amax(x)", "amax(fmax(x, -65504))", np.full(64, -np.inf)),
    ],
)
def test_one_bad_row_among_given_ones(baseline, candidate, odd_row):
    rows = np.vstack([ORDINARY[:200], odd_row, ORDINARY[200:]])
    result = judged(candidate, "fp32", baseline=baseline, points={"x": rows}, tolerance="torch")
    assert result.severity == "critical"
    assert result.witnesses[0].inputs["x"] == odd_row.tolist()


@pytest.mark.parametrize(
    ("baseline", "candidate"),
    [
        ("x/max(amax(abs(x)), 1e-3)", "x/amax(abs(x))"),
        ("sum(where(x > 0, x*log(x), 0))", "sum(abs(x)*log(abs(x))*(x > 0))"),
        ("sum(x*x)", "sum(x*x*(x - 7)/(x - 7))"),
        ("m = max(amax(x), -1e4); sum(exp(x - m))", "sum(exp(x - amax(x)))"),
    ],
)
def test_zeros_hard_cases_and_masks_are_among_the_rows(baseline, candidate):
    assert judged(candidate, baseline=baseline, **ROWS).severity == "critical"


def test_twelve_variables_are_all_zero_together():
    total = " + ".join(f"abs(x{at})" for at in range(12))
    fields = {"baseline": f"x0/max({total}, 1e-44)", "samples": 4096, "tolerance": "torch"}
    ranges = {f"x{at}": [-1, 1] for at in range(12)}
    result = judged(f"x0/({total})", "fp32", ranges=ranges, **fields)
    assert set(result.witnesses[0].inputs.values()) == {0}


def test_more_data_hides_no_bug():
    small, flushing = ORDINARY[:100] * 2e-3, {"formula": "mean(x*x)", "ftz": True}
    fields = {"baseline": "mean(x*x)", "tolerance": {"ulp": 1}}
    alone, together = (
        judged(flushing, points={"x": rows}, **fields).regressions
        for rows in (small, np.vstack([small, ORDINARY]))
    )
    assert alone == together == 100


def test_parity_holds_where_there_is_no_value_and_on_the_specials():
    result = judged("log(abs(x))", baseline="log(x)", parity=True, ranges={"x": [None, 0]})
    assert result.regressions == 31 * 1024 - 1  # the negative fp16 values
    assert judged("fmax(x, 0)", baseline="max(x, 0)", parity=True).regressions == 1  # NaN


def test_data_that_does_not_fit_is_not_judged():
    result = judged("x", points={"x": [1.0, 270628.0, math.inf]})
    assert (result.verdict, result.inputs, result.unrepresentable) == ("inconclusive", 3, 1)
    rows = judged("x - amax(x)", points={"x": [[1.0, 2.0], [1.0, 1e5]]})
    assert (rows.verdict, rows.unrepresentable) == ("inconclusive", 2)


def test_safe_ranges_hold_only_what_was_judged_safe():
    assert judged("log(1 + x)").safe_ranges[0][0] == -1
    result = judged("x*(1/3)", baseline="x/3", parity=True, ranges={"x": [1, 2]})
    values = np.arange(1024, 2049, dtype=np.float16) / np.float16(1024)
    changed = values[values * np.float16(1 / 3) != values / np.float16(3)]
    assert len(result.safe_ranges) > 1
    assert not any(((low <= changed) & (changed <= high)).any() for low, high in result.safe_ranges)


def test_a_baseline_that_gives_nan_is_not_the_better_one():
    fields = {"reference": "tanh(x)", "ranges": {"x": [6, 10]}}
    assert (
        judged("0.99 + 0*x", baseline="expm1(2*x)/(exp(2*x) + 1)", **fields).verdict == "no_worse"
    )


def test_an_absolute_error_far_under_the_last_bit_is_reported():
    result = judged("x + y", "fp32", points={"x": [2.0**100], "y": [2.0**40]})
    assert result.candidate.max_abs_error == 2.0**40
