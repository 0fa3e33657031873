"""Statements that once misled, each by its kind."""

import re

import numpy as np
import pytest

import ulpgate
from tests.judging import judged
from ulpgate.render.document import to_text
from ulpgate.render.reports import full_document, short_document

UNIT = {"ranges": {"x": [0, 1]}}


def said(result, kind):
    return " ".join(statement.text for statement in result.statements if statement.kind == kind)


@pytest.mark.parametrize(
    ("candidate", "baseline", "place"),
    [
        ("-log(1/x - 1)", "log(x/(1 - x))", "NaN at x = -0,"),
        ("x + 0*sqrt(-copysign(1, x)*(x == 0))", "x", "NaN at x = +0,"),
        ("x*x/x", "x", "NaN at x = 0,"),
    ],
)
def test_a_zero_has_its_sign_where_the_other_passes(candidate, baseline, place):
    sides = ({"formula": text, "compute": "fp32"} for text in (candidate, baseline))
    assert place in judged(next(sides), baseline=next(sides), **UNIT).headline


def test_each_range_has_its_own_cause():
    # exp passes 65,520 at 11.09, and falls to 2**-25 at -17.33.
    result = judged("exp(x)/exp(x)", reference="1 + 0*x")
    assert result.headline == "critical: NaN for every x \u2265 11.09, because `exp(x)` overflows."
    assert "also NaN for every x \u2264 -17.34, because `exp(x)/exp(x)` is 0/0" in result.summary


def test_one_range_with_two_causes_is_not_put_down_to_one():
    result = judged("x + 0*exp(x) + 0*sqrt(where(x > 5, x - 12, 1))", reference="x")
    assert re.match(r"critical: NaN for every x \u2265 5.004; at x = ", result.headline)


def test_a_mild_headline_quotes_only_the_regressions():
    shared = "where(x > 1, x*(1 + 2**-16), {})"
    fields = {"reference": "x", "ranges": {"x": [0.5, 2]}, "baseline": shared.format("x")}
    result = judged(shared.format("x + 2**-21"), "fp32", **fields)
    assert result.candidate.max_ulp > 200
    assert re.match("minor: at most [89] ULP", result.headline)  # the ulp below 1 is 2**-24


def test_rows_lead_with_everyday_data():
    fields = {"baseline": "mean(x)", "length": 512, "samples": 512, "ranges": {"x": [0, 1]}}
    result = judged("sum(x/n)", "fp32", **fields)
    assert result.headline.startswith("minor: no regression on everyday rows; on others, ")
    assert result.candidate.everyday_max_ulp < 4 < result.candidate.max_ulp
    result = judged("sum(x/n)*(1 + 2**-20)", "fp32", **fields)
    assert re.match(r"minor: on everyday rows, up to 1\d(\.\d)? ULP", result.headline)
    assert "tiny" not in said(result, "witness").partition(" it gives")[0]


def test_a_familys_range_has_no_clear_level_inside():
    size = "amax(abs(x))"
    wrong = f"amax(x) + where(2 < {size} < 15 or 500 < {size} < 2000, 1e3, 0)"
    result = judged(wrong, reference="amax(x)", length=8, samples=600)
    (family,) = (family for family in result.families if family.name == "constant")
    failing = [at for at, level in enumerate(family.levels) if level.regressions]
    assert f"at {len(failing)} of the {failing[-1] - failing[0] + 1} levels" in family.summary
    assert (family.onset, family.direction) == (family.levels[failing[0]].level, "at")


def test_a_repair_that_only_clears_the_gate_says_so():
    fields = {"baseline": "tanh(x)", "candidate": "t = exp(2*x); (t - 1)/(t + 1)"}
    report = ulpgate.evaluate(**fields, dtype="fp16", repair=True)
    report.results[0].repairs[0].verdict, report.results[0].repairs[0].severity = "unsafe", "minor"
    assert "clears the gate, but is still minor" in to_text(short_document(report))


def test_a_tensor_is_named_with_its_file_and_shape():
    fields = {"points": {"x": np.ones((2, 3))}, "origins": {"x": "model.safetensors:layer.0"}}
    report = ulpgate.evaluate(candidate="2*x", dtype="fp16", **fields)
    assert "all 6 given fp16 inputs, from `model.safetensors:layer.0`" in report.results[0].headline
    assert "`model.safetensors:layer.0`, of shape (2, 3)" in said(report.results[0], "origin")
    assert "shape (2, 3)" in to_text(short_document(report))


@pytest.mark.parametrize(
    "fields",
    [
        {"candidate": " + ".join(["x*x*1.0001"] * 30), "reference": "x*x*30.003/1e9"},
        {"candidate": "*".join(f"a_long_name_{at}" for at in range(12)), "samples": 200},
        {
            "candidate": "x*x/x",
            "baseline": "x*x/x",
            "tolerance": {"ulp": 1, "rtol": 1e-5, "atol": 1e-9},
        },
        {"candidate": "x", "points": {"x": [1]}, "origins": {"x": "long/" * 50}},
    ],
)
def test_a_headline_has_at_most_140_characters(fields):
    result = judged(**fields)
    assert len(result.headline) <= 140
    assert result.summary == " ".join(statement.text for statement in result.statements)


def test_the_terminal_fits_a_screen_and_verbose_has_the_rest():
    fields = {"baseline": "softmax(x)", "candidate": "exp(x)/sum(exp(x))"}
    report = ulpgate.evaluate(**fields, length=32, samples=256)
    short, full = (to_text(document(report), 100) for document in (short_document, full_document))
    assert len(short.splitlines()) <= 22
    assert re.search(r"Candidate +Baseline", short)
    for left_out in (r"\d{18}", "migraphx"):
        assert (bool(re.search(left_out, short)), bool(re.search(left_out, full))) == (False, True)


def test_an_error_that_the_baseline_shares_in_a_failing_cell_is_not_quoted():
    scaled = "softmax(x*0.0883883)"
    result = judged({"formula": scaled, "order": "sequential"}, "fp32", baseline=scaled, length=32)
    # Summing 32 terms in order costs at most 31 half ULPs; the shared product costs hundreds.
    assert float(re.search(r"up to ([\d.]+) ULP", result.headline)[1]) < 32
    assert result.candidate.everyday_max_ulp > 100
    assert result.witnesses[0].candidate != result.witnesses[0].baseline


def test_rows_that_a_range_moves_are_named_as_they_are():
    fields = {"length": 8, "samples": 256, "ranges": {"x": [99, 101]}}
    result = judged("mean(x*x) - mean(x)**2", "bf16", reference="var(x)", **fields)
    by_name = {family.name: family for family in result.families}
    assert "moved into the range" in by_name["tiny"].summary
    assert 99 <= by_name["normal"].onset <= 101


def test_a_nan_alone_is_given_no_size_in_ulp():
    result = judged({"formula": "x*x/x", "compute": "fp32"}, baseline="x", **UNIT)
    assert (result.candidate.nan, result.candidate.violations) == (2, 2)
    assert "up to 0 ULP" not in result.summary
