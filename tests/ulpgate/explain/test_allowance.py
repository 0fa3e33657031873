"""What the rounding of a row's inputs explains, and what it does not."""

import numpy as np
import pytest

from tests.judging import judged

NORM = "(x - mean(x))*rsqrt(var(x) + 1e-5)"
ROWS = {"length": 16, "samples": 1024, "ranges": {"x": [-8, 8]}}


def row_sum(x):
    return x.sum(axis=-1, dtype=np.float64).astype(x.dtype)


@pytest.mark.parametrize(
    "reference",
    [
        "sum(where(x == 7, 0, x))",
        "sum(x*(x != 7))",
        "sum(x - 7*floor(x/7)*(1 - ceil(abs(x - 7)/16)))",
        "sum(where(x - 7, x, 0))",
    ],
)
def test_a_jump_is_no_rounding(reference):
    """The candidate is code, so that no cause is known and only this rule can tell."""
    assert judged(row_sum, reference=reference, **ROWS).severity == "critical"


@pytest.mark.parametrize(
    "candidate",
    [f"0.5*{NORM}", NORM.replace("rsqrt(var(x) + 1e-5)", "fp32_from_bits(bits(fp32(x))*0 + 1)")],
)
def test_a_wrong_formula_has_no_allowance(candidate):
    """In bf16, rounding these rows moves their norm by more than it is."""
    fields = {"reference": NORM, "length": 16, "samples": 256, "ranges": {"x": [99, 101]}}
    assert (
        judged({"formula": candidate, "compute": "fp32"}, "bf16", **fields).severity == "critical"
    )


def test_a_gross_error_that_is_explained_is_edge_unless_the_row_was_given():
    # The fp16 sum of 16 values near 1,000 is off by up to 4, and their mean by a quarter.
    centred = {"candidate": "x - mean(x)", "tolerance": "torch"}
    result = judged(**centred, length=16, samples=256, ranges={"x": [1000, 1001]})
    assert result.severity == "edge"
    assert "where rounding the inputs moves the result as far" in result.headline
    assert judged(**centred, points={"x": [result.witnesses[0].inputs["x"]]}).severity == "critical"


@pytest.mark.parametrize("formula", ["sum(x)", "mean(x)", "dot(x, y)"])
def test_a_sound_reduction_in_fp32_is_minor(formula):
    ranges = {name: [-1e4, 1e4] for name in "xy" if name in formula}
    assert judged(formula, "fp32", length=768, samples=512, ranges=ranges).severity == "minor"


def test_a_narrow_accumulator_is_not_explained():
    fields = {"length": 768, "samples": 256, "ranges": {"x": [-9, 9]}, "reference": "sum(x)"}
    assert judged("sum(fp16(x))", "fp32", **fields).severity in ("major", "critical")
