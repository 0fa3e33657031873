"""Users' CUDA and PTX as candidates: simulated, and through the device's code."""

from pathlib import Path

import numpy as np
import pytest

import ulpgate
from tests.gpu.formulas import plan_of
from ulpgate.gpu import compiler
from ulpgate.programs.cuda import source as user_source
from ulpgate.schema.errors import RequestError

SOURCE = Path(__file__).with_name("samples.cu").read_text()
ROWS = np.random.default_rng(0).normal(0, 100, (5, 200)).astype(np.float32)
PTX = """.version 8.0
.target sm_80
.address_size 64
.visible .entry twice(.param .u64 given, .param .u64 made) {
    .reg .b64 %rd<4>; .reg .b32 %r; .reg .b16 %h;
    ld.param.u64 %rd1, [given]; ld.param.u64 %rd2, [made]; mov.u32 %r, %ctaid.x;
    mad.wide.u32 %rd1, %r, 2, %rd1; mad.wide.u32 %rd2, %r, 2, %rd2;
    ld.global.b16 %h, [%rd1];
    add.rn.f16 %h, %h, %h;
    st.global.b16 [%rd2], %h;
}"""


def sample(kernel, shared=0, block=64, **args):
    launch = {"kernel": kernel, "block": block, "shared": shared, "args": args}
    return {"cuda": SOURCE, "launch": launch}


def function(body, **options):
    return {"cuda": f"__device__ float f(float x) {{ return {body}; }}", **options}


def judged(candidate, reference, dtype="fp16", backend="cpu", **fields):
    fields |= {"reference": reference, "dtype": dtype, "backend": backend}
    return ulpgate.evaluate(candidate=candidate, **fields).results[0]


SAMPLES = {
    "softplus": (sample("softplus", y="result", size="count"), "log1p(exp(x))", "fp16", {}),
    "scale": (sample("scale", x="result", by=0.5, size="count"), "x/2", "bf16", {}),
    "log4": (
        sample("log4", y="result", vectors="count/4") | {"multiple_of": 4}, "log(x)", "fp32",
        {"ranges": {"x": [1.5, 1.5 + 4095 * 2.0**-23]}},
    ),
    "square_pairs": (
        sample("square_pairs", y="result", size="count", tail_factor=1), "x*x", "fp16", {},
    ),
    "tree_sum": (
        sample("tree_sum", "4*block", y="result", n="n"), "sum(x)", "fp32", {"points": {"x": ROWS}},
    ),
    "weigh": (
        sample("weigh", w="w[0]", y="result", n="n"), "x*w", "fp16", {"length": 9, "samples": 40},
    ),
    "ptx": ({"ptx": PTX, "launch": {"block": 1, "args": ["x", "result"]}}, "2*x", "fp16", {}),
}  # fmt: skip


def judged_sample(name, **more):
    *given, fields = SAMPLES[name]
    return judged(*given, **fields | more)


@pytest.mark.parametrize("name", SAMPLES)
def test_a_device_agrees_with_the_simulator(gpu, name):
    real, simulated = (judged_sample(name, backend=backend) for backend in ("gpu", "cpu"))
    assert (real.simulated, simulated.simulated) == (False, True)
    assert "ran on GPU 0" in real.summary
    assert (real.verdict, real.severity) == (simulated.verdict, simulated.severity)
    assert real.candidate.violations == simulated.candidate.violations
    if "approx" not in simulated.summary:
        assert real.candidate == simulated.candidate


def test_an_overflow_is_blamed_on_its_line():
    result = judged_sample("softplus")
    # exp(x) rounds to infinity above log(65520) = 11.0901: 0x498C is the first such code.
    assert result.candidate.overflow == 0x7C00 - 0x498C
    witness = result.witnesses[0]
    assert (witness.cause, witness.line) == ("overflow", 7)
    assert witness.culprit == "half grown = __float2half(expf(x[i]));"
    assert (witness.trace[-1].value, witness.trace[-1].is_culprit) == (np.inf, True)
    assert "NVRTC" in result.summary
    assert "GPU" not in result.summary


def test_a_product_fused_into_a_later_line_keeps_its_own():
    lines = [
        "__device__ float f(float x) {",
        "float t = expf(2*x);",
        "return (t - 1)/(t + 1);",
        "}",
    ]
    witness = judged({"cuda": "\n".join(lines)}, "tanh(x)", points={"x": [44.5]}).witnesses[0]
    assert (witness.cause, witness.line) == ("overflow", 2)


@pytest.mark.parametrize("name", ["scale", "log4", "square_pairs", "ptx"])
def test_a_sound_kernel_is_safe(name):
    assert judged_sample(name).verdict == "safe"


def test_a_reduction_keeps_the_kernels_own_order():
    parts = np.pad(ROWS, ((0, 0), (0, 56))).reshape(5, 4, 64).cumsum(axis=1)[:, -1]
    while parts.shape[1] > 1:
        parts = np.add(*np.split(parts, 2, axis=1))
    exact = ROWS.sum(axis=1, dtype=np.float64)
    ulps = abs(parts[:, 0] - exact) / np.spacing(abs(exact).astype(np.float32))
    assert judged_sample("tree_sum").candidate.mean_ulp == pytest.approx(ulps.mean(), abs=1e-3)


def test_a_wrong_tail_is_caught():
    result = judged(sample("square_pairs", y="result", size="count", tail_factor=1.01), "x*x")
    assert result.verdict == "unsafe"
    assert "tail" in result.summary
    assert (result.exhaustive, result.safe_ranges) == (False, [])


def by_eights(tail):
    source = f"""__global__ void k(const float* x, float* y, int size) {{
        int i = (blockIdx.x*blockDim.x + threadIdx.x)*8;
        if (i + 8 <= size) for (int j = i; j < i + 8; j++) y[j] = x[j];
        else for (int j = i; j < size; j++) y[j] = {tail};
    }}"""
    return {"cuda": source, "launch": {"block": 32, "args": {"y": "result", "size": "count"}}}


@pytest.mark.parametrize("count", [7, 8])
def test_a_tail_that_reads_its_neighbour_gets_no_verdict(count):
    with pytest.raises(RequestError, match="depends on its place"):
        judged(by_eights("x[i]"), "x", points={"x": list(range(count))})


def test_a_tail_that_is_wrong_at_one_hard_input_is_caught():
    candidate = by_eights("x[j] == 2.5f ? 0 : x[j]")
    assert judged(candidate, "x").witnesses[0].inputs == {"x": 2.5}


def test_one_place_of_a_vector_that_is_wrong_at_zero_gets_no_verdict():
    candidate = by_eights("x[j]")
    candidate["cuda"] = candidate["cuda"].replace("x[j];", "j % 8 == 1 && !x[j] ? 1 : x[j];", 1)
    with pytest.raises(RequestError, match="at x = 0, an input's result depends on its place"):
        judged(candidate, "x", "fp32", samples=2000)


@pytest.mark.parametrize(("factor", "verdict"), [("1.0000001f", "safe"), ("1.01f", "unsafe")])
def test_few_rows_may_round_otherwise_than_many(factor, verdict):
    source = f"""__global__ void k(const float* x, float* y) {{
        int i = blockIdx.x*blockDim.x + threadIdx.x;
        y[i] = gridDim.x < 4 ? x[i]*{factor} : x[i];
    }}"""
    candidate = {"cuda": source, "launch": {"block": 200, "args": {"y": "result"}}}
    assert judged(candidate, "x", "fp32", length=200, points={"x": ROWS}).verdict == verdict


def test_a_tail_that_is_wrong_only_past_its_first_place_is_caught():
    result = judged(by_eights("j - i == 2 ? 0 : x[j]"), "x", points={"x": [*range(1, 9)]})
    assert (result.verdict, result.regressions) == ("unsafe", 8)


@pytest.mark.parametrize(
    ("lanes", "regressions"),
    [("a, b", 0), ("a, x.y", 2), ("x.x, b", 2), ("b, a", 4), ("a, x.x > zero ? x.y : zero", 4)],
)
def test_each_lane_of_a_pair_is_judged(lanes, regressions):
    source = f"""__device__ half2 f(half2 x) {{
        half zero = 0, a = __hmax(x.x, zero), b = __hmax(x.y, zero);
        return __halves2half2({lanes});
    }}"""
    result = judged({"cuda": source}, "max(x, 0)", points={"x": [-2, -1, 1, 2]})
    assert result.regressions == regressions


@pytest.mark.parametrize(
    ("w", "fields"), [("w[0]", {"samples": 40}), ("w", {"points": {"x": ROWS, "w": ROWS[0]}})]
)
def test_a_shared_weight_has_no_second_row(w, fields):
    source = """__global__ void k(const float* x, const float* w, float* y) {
        int i = blockIdx.x*blockDim.x + threadIdx.x;
        y[i] = x[i]*w[i];
    }"""
    candidate = {"cuda": source, "launch": {"block": 200, "args": {"y": "result", "w": w}}}
    with pytest.raises(RequestError, match="block 1 reads out of bounds: byte 800 of `w`"):
        judged(candidate, "x*w", "fp32", length=200, **fields)


def test_shared_weights_must_be_declared():
    assert judged_sample("weigh").verdict == "likely_safe"
    with pytest.raises(RequestError, match=r'depend on the other rows.*"w\[0\]"'):
        judged(sample("weigh", y="result", n="n"), "x*w", length=9, samples=40)


@pytest.mark.parametrize(
    ("ulp", "verdict"), [(4, "likely_safe"), (1, "inconclusive"), (0, "inconclusive")]
)
def test_an_approximate_instruction_is_no_proof(ulp, verdict):
    """The PTX ISA allows ex2.approx 2 ULP."""
    fields = {"ranges": {"x": [1.5, 1.501]}, "tolerance": {"ulp": ulp}}
    assert judged(function("exp2f(x)"), "exp2(x)", "fp32", **fields).verdict == verdict


def test_a_verdict_that_hangs_on_fusing_is_inconclusive():
    """Near -1, x*x + x cancels unless the product is kept whole."""
    source = "__device__ half f(half x) { return x*x + x; }"
    assert judged({"cuda": source}, "x*x + x").verdict == "inconclusive"
    assert judged({"cuda": source, "flags": "--fmad=false"}, "x*x + x").verdict == "unsafe"


def test_a_formula_gets_cudas_library():
    """The Programming Guide allows expf 2 ULP from the rounded result, and __expf 2 + 1.173*x."""
    fields = {"reference": "exp(x)", "dtype": "fp32", "ranges": {"x": [80, 80.1]}}
    plain, fast = (
        judged({"formula": "exp(x)", "library": "cuda", "fast_math": fast}, **fields)
        for fast in (False, True)
    )
    assert (plain.verdict, plain.simulated) == ("likely_safe", True)
    assert 0.5 < plain.candidate.max_ulp <= 2.5
    assert 10 < fast.candidate.max_ulp <= 2.5 + 1.173 * 80.1
    assert (fast.verdict, fast.witnesses[0].culprit) == ("unsafe", "exp(x)")


def test_parameters_bind_by_name_and_may_reuse_cudas_names():
    source = "namespace own {{ __device__ int min(int y, int x) {{ return {}; }} }}"
    sides = [{"cuda": source.format(body)} for body in ("x - y", "y - x")]
    result = judged(sides[0], "x - y", "int8", baseline=sides[1], output_dtype="int16")
    assert (result.verdict, result.baseline.violations) == ("safe", 256 * 255)


def test_cub_and_a_pytorch_extensions_host_code():
    source = """#include <torch/extension.h>
    #include <limits>
    #include <cub/cub.cuh>
    __global__ void largest(const float* x, float* y, int n) {
        using Reduce = cub::BlockReduce<float, 256>;
        __shared__ Reduce::TempStorage room;
        float own = std::numeric_limits<float>::lowest();
        if (threadIdx.x < n) own = x[blockIdx.x*n + threadIdx.x];
        own = Reduce(room).Reduce(own, cub::Max{});
        if (n < 0) printf("%d", n);
        if (threadIdx.x == 0) y[blockIdx.x] = own;
    }
    torch::Tensor forward(torch::Tensor x);
    PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("forward", &forward); }"""
    candidate = {"cuda": source, "launch": {"args": {"y": "result", "n": "n"}}}
    result = judged(candidate, "amax(x)", "fp32", points={"x": ROWS})
    assert (result.verdict, result.candidate.misrounded) == ("safe", 0)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "if (i <= size) y[i] = x[i];",
            "count = 15, thread 15 of block 0 reads out of bounds.*`x`",
        ),
        ("if (i < size && x[i] != 2) y[i] = x[i];", "result 1 of 1,024 is left unwritten"),
        (
            "if (i < 2) y[i] = x[i]; else atomicAdd(x + 2, 1);",
            "result 2 of 1,024 is left unwritten",
        ),
        ("if (i < size) y[i] = fmaxf(y[i], x[i]);", "read before it is written"),
        ("if (i < size) y[i] += x[i];", "read before it is written"),
        ("if (i < size) y[i] = expz(x[i]);", '"expz" is undefined'),
    ],
)
def test_a_faulty_kernel_gets_its_line_and_no_verdict(body, message):
    head = "__global__ void k(float* x, float* y, int size) {"
    source = "\r\n".join([head, "int i = threadIdx.x + blockIdx.x*64;", body, "}"])
    candidate = {"cuda": source, "launch": {"block": 64, "args": {"y": "result", "size": "count"}}}
    with pytest.raises(RequestError, match=message) as raised:
        judged(candidate, "x", "fp32", points={"x": [1, 2, 3]})
    assert (raised.value.field, raised.value.position[0]) == ("candidate", 3)


@pytest.mark.parametrize(
    ("candidate", "message"),
    [
        ({"cuda": SOURCE}, "needs `launch`"),
        ({"cuda": SOURCE, "launch": {}}, "must name a `__global__` kernel.*softplus, scale"),
        (sample("softplas"), "did you mean 'softplus'"),
        (sample("softplus", y="result"), "must say what 'size' gets"),
        (sample("softplus", y="result", sise=1), "did you mean 'size'"),
        (sample("softplus", y="x", size=1), 'exactly one pointer "result"'),
        (sample("softplus", y="result", size="cols"), "cannot work out 'cols'"),
        (sample("softplus", block=2048, y="result", size="count"), "allows 1024"),
        ({"cuda": "__device__ int f(int x) {}\n__device__ int g(int x) {}"}, "'f' or 'g'"),
        ({"cuda": "__device__ float f(float a, float b) { return a; }"}, r"takes \(a, b\)"),
        ({"cuda": '#include "/etc/hosts"\n' + function("x")["cuda"]}, "cannot be included"),
        (function("x", order="block"), "`order` does not apply"),
        (function("x", flags="-I/"), "the flag '-I/' is not taken"),
        ({"ptx": "int main() {}", "launch": {"args": ["x"]}}, "this is not PTX"),
    ],
)
def test_unusable_code_is_refused_by_cause(candidate, message):
    with pytest.raises(RequestError, match=message):
        judged(candidate, "x")


def test_a_variable_that_the_kernel_never_gets_is_refused():
    candidate = sample("scale", x="result", by=0.5, size="count")
    with pytest.raises(RequestError, match=r"`by` is a variable here.*never gets it") as raised:
        judged(candidate, "x*by")
    assert (raised.value.field, raised.value.position) == ("reference", (1, 3))
    assert judged(candidate, "x*by", ranges={"by": [0.5, 0.5]}).verdict == "safe"


@pytest.mark.parametrize(
    "candidate",
    [
        sample("softplas"),
        sample("softplus", y="result"),
        sample("softplus", 1 << 20, y="result", size="count"),
    ],
)
def test_a_mistake_in_the_launch_names_that_field(candidate):
    with pytest.raises(RequestError) as raised:
        judged(candidate, "x")
    assert raised.value.field == "candidate.launch"


@pytest.mark.parametrize("fields", [{"ranges": {"x": [1, 1.01]}}, {"length": 8, "samples": 32}])
def test_the_simulator_back_end_gives_both_sides_cudas_library(fields):
    fields |= {"baseline": "exp(x)", "arch": "sm_80", "backend": "simulator", "dtype": "fp32"}
    report = ulpgate.evaluate(candidate="exp(x)", **fields)
    result = report.results[0]
    assert (result.backend, result.simulated, result.differences) == ("simulator", True, 0)
    assert 0.5 < result.baseline.max_ulp <= 2.5  # the Programming Guide allows expf 2 ULP more
    assert "compute_80" in report.environment["baseline_compiler"]


def test_a_slow_compile_is_cut_off(monkeypatch):
    monkeypatch.setattr(compiler, "COMPILE_SECONDS", 0)
    with pytest.raises(RequestError, match="compiling took more than"):
        judged(function("x + 12345"), "x")


def test_planning_starts_no_compiler(monkeypatch):
    monkeypatch.delattr(user_source, "compile_apart")
    assert plan_of(candidate=function("x"), reference="x").cases[0].sides[0].name == "f"
