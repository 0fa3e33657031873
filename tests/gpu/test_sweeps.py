"""Whole requests through the generated CUDA, against the CPU executor."""

import numpy as np
import pytest

import ulpgate
from tests.gpu.formulas import CALLING_REFERENCE, plan_of
from ulpgate.gpu.backend import GpuKernel
from ulpgate.inputs.exhaustive import AllInputs
from ulpgate.sweep.launcher import Launcher
from ulpgate.sweep.runner import CaseRunner

_ROWS = np.random.default_rng(0).normal(30, 1, (5, 300)).tolist()
_NEAR_ONE = [1 - 2.0**-10, 1 + 2.0**-10]
REQUESTS = {
    "cancellation": {
        "candidate": "sqrt(x*x + 1) - x", "baseline": "1/(sqrt(x*x + 1) + x)", "dtype": "fp16",
    },
    "a reference with functions, and ftz": {
        "candidate": {"formula": "x - x*x/2", "ftz": True}, "reference": "log1p(x)",
        "dtype": "bf16",
    },
    "a reference that calls the library": {
        "candidate": "x*3", "reference": CALLING_REFERENCE, "dtype": "fp8e5m2",
    },
    "polynomial references": {
        "candidate": "x*0", "reference": "0.5*x*(1 + erf(x/sqrt(2)))", "dtype": "fp32",
        "ranges": {"x": [-9.01, -9]}, "tolerance": "torch",
    },
    "contraction and parity": {
        "candidate": {"formula": "x*x - 1", "contract": True}, "baseline": "x*x - 1",
        "dtype": "fp32", "ranges": {"x": _NEAR_ONE}, "parity": True,
    },
    "fp8 pairs": {"candidate": "x/y*y", "reference": "x", "dtype": "fp8e4m3fn"},
    "saturation": {
        "candidate": {"formula": "x", "saturate": True}, "dtype": "fp16", "output_dtype": "fp8e5m2",
    },
    "integers": {"candidate": "(x + y)/2", "baseline": "x + (y - x)/2", "dtype": "int8"},
    "points": {
        "candidate": "x*y/y", "dtype": "fp16",
        "points": {"x": [1, 300, "inf", "nan", 0], "y": [3, 300, 1, 1, 0]},
    },
    "search": {"candidate": "sqrt(x*x + y*y)", "dtype": "fp32", "samples": 5000},
    "given rows": {
        "candidate": {"formula": "mean(x*x) - mean(x)*mean(x)", "order": "block"},
        "dtype": "fp16", "points": {"x": _ROWS},
    },
    "generated rows": {"candidate": "x - mean(x)", "dtype": "fp16", "length": 9, "samples": 100},
}  # fmt: skip


def comparable(result):
    """Means are summed in another order, and a reference may call CUDA's own doubles."""

    def rounded(item, name=""):
        if isinstance(item, dict):
            return {key: rounded(value, key) for key, value in item.items()}
        if isinstance(item, list):
            return [rounded(value, name) for value in item]
        is_figure = name.startswith(("mean", "max_")) and type(item) is float
        return pytest.approx(item, rel=1e-9) if is_figure else item

    fields = result.model_dump(mode="json", exclude={"backend", "summary", "request"})
    fields["statements"] = [one for one in fields["statements"] if one["kind"] != "arithmetic"]
    return rounded(fields)


@pytest.mark.parametrize("name", REQUESTS)
def test_results_equal_the_cpus(gpu, name):
    (on_gpu,), (on_cpu,) = (
        ulpgate.evaluate(**REQUESTS[name], backend=backend).results for backend in ("gpu", "cpu")
    )
    assert on_gpu.backend == "gpu"
    assert on_gpu.candidate.misrounded + on_gpu.differences > 0
    assert comparable(on_gpu) == comparable(on_cpu)


def test_a_long_sweep_is_merged_by_cell_and_finds_a_single_wrong_input(gpu, monkeypatch):
    monkeypatch.setattr("ulpgate.sweep.case._LONG_RUNNING", 1)
    monkeypatch.setattr("ulpgate.sweep.merging.bin_numbers", lambda ordinals, _: ordinals[:, 0] * 0)
    request = {
        "candidate": "where(x == 1.3, 0, x*x/3)", "reference": "x*x/3", "dtype": "fp32",
        "ranges": {"x": [1.1, 1.4]},
    }  # fmt: skip
    sizes, launch = [], GpuKernel.launch
    monkeypatch.setattr(
        GpuKernel,
        "launch",
        lambda self, count, inputs, outputs: (
            sizes.extend([count] * (not outputs)) or launch(self, count, inputs, outputs)
        ),
    )
    (on_gpu,), (on_cpu,) = (
        ulpgate.evaluate(**request, backend=backend).results for backend in ("gpu", "cpu")
    )
    assert sizes[0] == 4  # a cell is an eighth of a binade
    assert on_gpu.candidate.violations == 1
    for result in (on_gpu, on_cpu):
        result.profile = None
    assert comparable(on_gpu) == comparable(on_cpu)


@pytest.mark.parametrize(("candidate", "is_derived"), [("x + x*x/2", True), ("expm1(x)", False)])
def test_trivial_runs_are_derived_unless_the_library_computes_them(
    gpu, monkeypatch, candidate, is_derived
):
    monkeypatch.setattr("ulpgate.sweep.case._LONG_RUNNING", 1)
    monkeypatch.setattr("ulpgate.sweep.refinement._PAYING_RUN", 1)
    plan = plan_of(
        candidate=candidate, reference="expm1(x)", dtype="fp32", ranges={"x": [1e-20, 1.001e-20]}
    )
    (sweep,) = AllInputs(CaseRunner(plan.cases[0], Launcher("gpu"), lambda _: None)).sweeps()
    assert np.any(sweep.derived) == is_derived
    assert sweep.blocks.counts.sum() == plan.cases[0].grid_size
    assert sweep.statistics.total("candidate.misrounded") == 0


def test_a_library_overflow_is_found_and_traced(gpu):
    report = ulpgate.evaluate(candidate="log(1 + exp(x))", dtype="fp16", ranges={"x": [0, 16]})
    (result,) = report.results
    # exp(x) rounds to infinity above log(65520) = 11.0901, and values there are 2**-7 apart.
    assert result.candidate.overflow == 16 * 128 - int(11.0901 * 128)
    assert (result.witnesses[0].cause, result.witnesses[0].culprit) == ("overflow", "exp(x)")
    assert "CUDA's library functions" in result.summary
    assert {"device", "driver", "nvrtc"} <= set(report.environment)
    assert "--ftz=false" in report.environment["nvrtc_options"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["exp", "tanh", "erf"])
def test_documented_limits_hold_over_all_of_fp32(real_gpu, name):
    """2 ULP from the correctly rounded result is 2.5 from the exact one."""
    report = ulpgate.evaluate(candidate=f"{name}(x)", dtype="fp32", backend="gpu")
    assert report.results[0].exhaustive
    assert report.results[0].candidate.max_ulp <= 2.5


@pytest.mark.gpu
def test_fast_math_is_the_approximate_intrinsic(real_gpu):
    """The guide allows __expf 2 + floor(1.173*|x|) ULP, and expf 2."""
    candidate = {"formula": "exp(x)", "fast_math": True}
    report = ulpgate.evaluate(candidate=candidate, dtype="fp32", ranges={"x": [32, 64]})
    assert 2.5 < report.results[0].candidate.max_ulp <= 2.5 + int(1.173 * 64)
