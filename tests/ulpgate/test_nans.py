"""NaN and infinities that no range holds, and NaN where the reference has no value."""

import math

import numpy as np
import pytest

import ulpgate
from tests.judging import judged

WIDE = {"compute": "fp32"}
SOFTMAX = "e = exp(x - amax(x)); e/sum(e)"


@pytest.mark.parametrize(
    ("baseline", "candidate", "count"),
    [
        ("relu(x)", "x if x > 0 else 0", 1),
        ("clamp(x, -1, 1)", "fmin(fmax(x, -1), 1)", 1),
        ("abs(x)", "abs(x) + 0*x", 2),
        ("x", "clamp(x, -65504, 65504)", 2),
        ("where(isnan(sqrt(abs(x))), 0, sqrt(abs(x)))", "sqrt(abs(x))", 1),
    ],
)
@pytest.mark.parametrize("samples", [None, 500])
def test_another_kind_of_result_at_a_special_is_an_edge_regression(
    baseline, candidate, count, samples
):
    result = judged(candidate, baseline=baseline, samples=samples)
    assert (result.severity, result.regressions) == ("edge", count)
    assert result.inputs == (samples or 63_488)
    assert not math.isfinite(result.witnesses[0].inputs["x"])
    assert set(result.verdicts.values()) == {"unsafe"}


@pytest.mark.parametrize(
    ("candidate", "fields"),
    [
        ("0 if x < 0 else x", {"baseline": "relu(x)"}),
        ("fmax(x, 0)", {"baseline": "relu(x)", "ranges": {"x": [None, 9]}}),
        ("fmax(x, 0)", {"baseline": "relu(x)", "precondition": "x < 9"}),
        ("fmax(x, 0)", {"reference": "relu(x)"}),
        ("fmax(x, 0)", {"baseline": "relu(x) + 0*x", "reference": "fmax(x, 0)"}),
    ],
)
def test_specials_count_only_where_the_baseline_has_the_references_kind(candidate, fields):
    assert judged(candidate, **fields).verdict == "safe"


def test_a_special_is_tried_with_the_other_variables_inside_their_ranges():
    candidate = "where(y > 50, fmax(x, 0), max(x, 0))"
    fields = {"baseline": "max(x, 0) + 0*y", "samples": 500}
    result = judged(candidate, ranges={"y": [10, 100]}, **fields)
    assert (result.severity, result.witnesses[0].inputs["y"] > 50) == ("edge", True)
    assert judged(candidate, ranges={"y": [10, 40]}, **fields).verdict == "likely_safe"


def test_a_scalar_beside_rows_is_tried_at_nan():
    fields = {"length": {"x": 4}, "samples": 64, "ranges": {"x": [-9, 9]}}
    assert judged("fmin(x, top)", baseline="min(x, top)", **fields).severity == "edge"


def test_code_that_raises_for_nan_is_judged_on_the_infinities():
    def clipped(x):
        if np.isnan(x).any():
            raise ValueError("NaN")
        return np.clip(x, -65504, 65504)

    result = judged(clipped, baseline="x")
    assert (result.regressions, [warning.code for warning in result.warnings]) == (2, ["skipped"])


def test_parity_on_a_sample_keeps_its_nan_witness():
    result = judged("fmin(x, 3)", baseline="min(x, 3)", parity=True, samples=2000)
    assert (result.regressions, math.isnan(result.witnesses[0].inputs["x"])) == (1, True)


def test_a_gate_on_all_of_fp32_sees_a_lost_nan():
    with pytest.raises(AssertionError, match="drops the NaN"):
        ulpgate.assert_safe(baseline="relu(x)", candidate="fmax(x, 0)", dtype="fp32")


@pytest.mark.parametrize(
    ("formula", "dtype", "count", "undefined"),
    [
        ("x*log(x)", "fp16", 2, 31_743),  # both zeros; below them it is outside log's domain
        ("sin(x)/x", "fp16", 2, 0),
        ("sqrt(x)/x", "bf16", 2, 2**15 - 2**7 - 1),
        ("1/x - 1/x", "bf16", 2, 0),
        ("sqrt(x)/x", "fp8e4m3fn", 2, 126),
        ("where(x == 0, log(x - 1), x/x)", "fp16", 0, 2),
        ("log(x)", "fp16", 0, 31_743),
        ("1/x + 0", "fp16", 0, 2),  # infinite, and no NaN
    ],
)
def test_a_lone_formula_may_not_give_nan_through_an_indeterminate_form(
    formula, dtype, count, undefined
):
    own, given = (
        judged({"formula": formula, **WIDE}, dtype, **fields)
        for fields in ({}, {"reference": formula})
    )
    assert (own.regressions - given.regressions, own.undefined) == (count, undefined)
    assert own.candidate.nan - given.candidate.nan == count
    assert ("nan_unjudged" in [warning.code for warning in given.warnings]) == bool(count)
    assert ["its own reference" in one.summary for one in (own, given)] == [True, False]


def test_a_pole_that_is_nan_in_its_format_still_makes_an_indeterminate_form():
    result = judged("x*log(x)", "fp8e4m3fn", ranges={"x": [0, 1]})
    assert (result.severity, result.witnesses[0].inputs["x"]) == ("critical", 0)


def test_one_operation_keeps_its_domain():
    result = judged("x/y", "fp8e5m2")
    assert (result.verdict, result.undefined) == ("safe", 2 * 248)


def test_on_given_points_any_nan_from_finite_values_counts():
    assert judged("2*log(x)", points={"x": [1, -1]}).severity == "critical"
    assert judged("2*log(x)", points={"x": [1, "nan", "-inf"]}).verdict == "safe"
    masked = judged(SOFTMAX, points={"x": [[1, 1], ["-inf", "-inf"]]})
    assert (masked.verdict, masked.warnings[0].code) == ("safe", "nan_unjudged")


@pytest.mark.parametrize("order", ["pairwise", "sequential", "block"])
def test_a_nan_is_followed_through_a_sum(order):
    candidate = {"formula": "sum(x*log(x))", "order": order, **WIDE}
    result = judged(candidate, length=300, samples=64, ranges={"x": [0, 1]})
    assert (result.severity, 0 in result.witnesses[0].inputs["x"]) == ("critical", True)


def test_code_with_no_formula_is_warned_of_too():
    with np.errstate(all="ignore"):
        result = judged(lambda x: x / x, reference="x/x")
    assert [warning.code for warning in result.warnings] == ["nan_unjudged"]


def test_a_masked_row_is_judged_where_the_baseline_has_a_value():
    fields = {"length": 8, "samples": 256}
    guarded = {"formula": "nan_to_num(softmax(x))", **WIDE}
    result = judged({"formula": "softmax(x)", **WIDE}, baseline=guarded, **fields)
    assert (result.severity, set(result.witnesses[0].inputs["x"])) == ("critical", {-math.inf})
    assert judged(guarded, baseline=guarded, **fields).verdict == "likely_safe"


@pytest.mark.parametrize(
    ("body", "fields"), [("softmax(x)", {"length": 8, "samples": 64}), ("x/abs(x)", {})]
)
@pytest.mark.parametrize(
    "guard",
    [
        "nan_to_num({})",
        "p = {}; where(isnan(p), 0, p)",
        "p = {}; where(p != p, 0, p)",
        "p = {}; where(p == p, p, 0)",
    ],
)
def test_a_guard_in_the_reference_must_be_kept_too(guard, body, fields):
    bare, guarded = ({"formula": text, **WIDE} for text in (body, guard.format(body)))
    assert judged(bare, reference=guarded["formula"], **fields).severity == "critical"
    kept = judged(guarded, reference=guarded["formula"], **fields)
    assert kept.verdict in ("safe", "likely_safe")
    assert "nan_dropped" not in [warning.code for warning in kept.warnings]


def test_a_lone_softmax_need_not_guard_a_wholly_masked_row():
    assert judged({"formula": SOFTMAX, **WIDE}, length=8, samples=64).verdict == "likely_safe"


def test_minus_infinity_that_reaches_an_output_is_no_mask():
    quantiser = "s = max(amax(abs(x)), 1e-10); (x/s)*s"
    assert judged(quantiser, "fp32", reference="x", length=8, samples=256).severity == "edge"


@pytest.mark.parametrize(
    ("baseline", "candidate"),
    [("relu(x)*1", "x if x > 0 else 0"), ("abs(x)*1", "abs(x) + 0*x")],
)
def test_a_repair_restores_the_specials(baseline, candidate):
    repair = judged(candidate, baseline=baseline, repair=True).repairs[0]
    assert judged(repair.candidate, baseline=baseline).verdict == "safe"


def test_a_repair_of_a_lone_formula_gives_no_nan():
    for repair in judged("x/sqrt(sum(x*x))", length=8, samples=128, repair=True).repairs:
        assert not judged(repair.candidate, points={"x": [[0] * 8]}).candidate.nan
