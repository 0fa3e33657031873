"""Severity, headlines, blame and warnings, on cases whose answers can be derived."""

import pytest

from tests.judging import judged

THROUGH_EXP = "(exp(2*x) - 1)/(exp(2*x) + 1)"
ONE_PASS = "m = mean(x); (x - m)/sqrt(mean(x*x) - m*m + 1e-5)"
TWO_PASS = "d = x - mean(x); d/sqrt(mean(d*d) + 1e-5)"


@pytest.mark.parametrize(
    ("candidate", "fields", "headline"),
    [
        # exp(2x) passes 65,520 at x = 5.545, and the next fp16 value is 5.546875.
        (
            THROUGH_EXP,
            {"baseline": "tanh(x)"},
            "critical: NaN for every x \u2265 5.547, because `exp(2*x)` overflows.",
        ),
        (
            "sqrt(x*x)",
            {"baseline": "abs(x)"},
            "critical: infinite for every x \u2264 -256 and for every x \u2265 256, because",
        ),
        ("x*rsqrt(x)", {"baseline": "sqrt(x)"}, "at x = 0, because `x*rsqrt(x)` is 0*inf."),
        ("(x + x)/2", {"baseline": "x"}, "edge: infinite for every x \u2264 -32768"),
        # 1 + x rounds by at most 2**-24 = 5.96e-8.
        (
            "log(1 + x)",
            {"baseline": "log1p(x)", "dtype": "fp32", "ranges": {"x": [5e-8, 7e-8]}},
            "minor: off by at most 6.3e-08, only for results below 1e-7; passes `torch`.",
        ),
    ],
)
def test_the_headline_leads_with_the_harm(candidate, fields, headline):
    result = judged(candidate, **fields)
    assert headline in result.headline
    assert result.summary.startswith(result.headline)
    assert result.witnesses[0].severity == result.severity


def test_a_range_end_makes_its_inputs_everyday():
    assert judged("(x + x)/2", baseline="x", ranges={"x": [0, 40000]}).severity == "critical"


def test_one_gross_input_among_mild_ones_is_critical():
    fields = {"baseline": "x", "ranges": {"x": [1, 1.5]}}
    result = judged("where(x == 1.25, 2, x*(1 + 2**-20))", "fp32", **fields)
    assert (result.severity, result.witnesses[0].inputs) == ("critical", {"x": 1.25})
    assert result.regressions == 2**22 + 1


def test_a_pass_explains_a_large_error_in_ulp():
    result = judged("x + 5e-6", reference="x", tolerance="torch", ranges={"x": [0, 1e-4]})
    assert "which rtol and atol allow" in result.summary


@pytest.mark.parametrize(
    ("candidate", "fields", "cause", "culprit"),
    [
        ("x/(abs(x) + 1e-12)", {"ranges": {"x": [0, 0]}}, "underflow", "1e-12"),
        (
            ONE_PASS,
            {"baseline": TWO_PASS, "dtype": "fp32", "length": 32, "ranges": {"x": [-1e4, 1e4]}},
            ("domain", "cancellation"),
            "mean(x*x) - m*m",
        ),
        (
            "(x + 12582912) - 12582912",
            {"reference": "x", "dtype": "fp32", "points": {"x": [2.3]}},
            "approximation",
            "x + 12582912",
        ),
        (THROUGH_EXP, {"baseline": "tanh(x)", "parity": True}, "overflow", "exp(2*x)"),
    ],
)
def test_blame(candidate, fields, cause, culprit):
    witness = judged(candidate, **fields).witnesses[0]
    assert witness.cause in cause
    assert witness.culprit == culprit


def test_a_sum_that_stalls_is_no_overflow():
    # 2,048 + 1 is a tie in fp16, and rounds to 2,048.
    result = judged({"formula": "sum(x)", "order": "sequential"}, points={"x": [[1.0] * 4096]})
    assert result.witnesses[0].cause == "rounding"
    assert "stalls at 2048" in result.headline


@pytest.mark.parametrize(
    ("code", "candidate", "fields"),
    [
        ("nan_dropped", "where(x > 0, x, 0)", {"baseline": "max(x, 0)"}),
        ("nan_dropped", "sum(fmax(x, 0))", {"points": {"x": [[1, 2]]}, "baseline": "sum(x)"}),
        ("result_overflows", "x*x", {"points": {"x": [300]}}),
        ("constant_lost", "abs(x) + 1e-12", {}),
        (
            "baseline_narrower",
            {"formula": "(x + 8192) - 8192", "compute": "fp32"},
            {"baseline": "(x + 8192) - 8192", "ranges": {"x": [0, 0.01]}},
        ),
        ("differs_in_kind", "x", {"baseline": "x*x/x", "ranges": {"x": [1, 300]}}),
        ("other_arithmetic", "torch.mean(x)", {"points": {"x": [[1, 2]]}}),
        ("extra_variable", "x*z", {"reference": "x", "samples": 100}),
        ("skipped", "x", {"points": {"x": [1, 1e9]}}),
    ],
)
def test_a_warning_is_in_the_summary(code, candidate, fields):
    result = judged(candidate, **fields)
    (warning,) = (warning for warning in result.warnings if warning.code == code)
    assert warning.message in result.summary


def test_plain_code_has_no_warning():
    assert not judged("x/(1 + exp(-x))", baseline="x*sigmoid(x)", ranges={"x": [-5, 5]}).warnings
