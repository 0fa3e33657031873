"""Kernels whose last bits PTX leaves open."""

import pytest

import ulpgate
from tests.judging import judged
from ulpgate.schema.report import fails, worst_of

# Unfused it is 0, and fused it is the rounding error of the product.
RESIDUAL = "float p = __fmul_rn(x, x); return x + {}*(x*x - p);"
NEAR_ONE = {"reference": "x", "dtype": "fp32", "ranges": {"x": [1, 1.001]}}


def function(body):
    return {"cuda": f"__device__ float f(float x) {{ {body} }}"}


@pytest.mark.parametrize(("gain", "at_worst"), [("16.f", "minor"), ("1e4f", "major")])
def test_an_open_outcome_is_named_and_graded(gain, at_worst):
    result = judged(function(RESIDUAL.format(gain)), **NEAR_ONE)
    assert (result.verdict, result.severity, result.arch) == ("inconclusive", None, "sm_90")
    assert result.severity_at_worst == at_worst
    assert ("fus" in result.headline, "At x = 1.0" in result.summary) == (True, True)
    assert [fails(result, gate) for gate in (None, [at_worst], ["critical"])] == [True, True, False]


def test_a_sure_mild_failure_does_not_hide_a_worse_outcome():
    body = "if (x == 1.f) return 1.000001f; " + RESIDUAL.format("1e4f")
    with pytest.raises(AssertionError, match="major"):
        ulpgate.assert_safe(candidate=function(body), fail_on="major", **NEAR_ONE)


def test_nor_does_it_in_another_variant():
    mild, unsure = (
        judged("x + 1e-6", **NEAR_ONE),
        judged(function(RESIDUAL.format("1e4f")), **NEAR_ONE),
    )
    assert (fails(mild, ["major"]), fails(worst_of([mild, unsure]), ["major"])) == (False, True)


def test_a_failure_under_every_outcome_needs_no_fast_reference():
    source = """__global__ void k(const float* x, float* out) {
        float m = x[2*blockIdx.x];
        out[blockIdx.x] = m + logf(1.f + __expf(x[2*blockIdx.x + 1] - m)) - m;
    }"""
    kernel = {"cuda": source, "launch": {"block": 1, "args": {"out": "result"}}}
    result = judged(kernel, "fp32", reference="logsumexp(x) - amax(x)", points={"x": [[1e8, 1e8]]})
    assert (result.severity, result.witnesses[0].reference[:5]) == ("critical", "0.693")


@pytest.mark.parametrize("rewritten", ["return exp2f(x);", "float y = exp2f(x); return y;"])
def test_both_sides_run_on_one_device(rewritten):
    """`ex2.approx` may err either way, but it gives both sides the same bits."""
    fields = NEAR_ONE | {"reference": "exp2(x)", "parity": True}
    result = judged(function(rewritten), baseline=function("return exp2f(x);"), **fields)
    assert result.verdict == "likely_safe"
