"""The line that is blamed for a wrong result, in kernels with one known weakness each."""

import math

import numpy as np
import pytest

import ulpgate
from ulpgate.cpu.backend import CpuBackend
from ulpgate.gpu.compiler import compile_apart
from ulpgate.gpu.ptx.blame import Tracker
from ulpgate.gpu.ptx.kernel import Call, Pointer
from ulpgate.gpu.ptx.linker import link
from ulpgate.gpu.ptx.parser import parse
from ulpgate.gpu.ptx.simulator import Outcome, Simulator

HEAD = """#include <cuda_fp16.h>
#include <cuda_bf16.h>
__device__ float total(float v) {
    for (int step = 16; step; step /= 2) v += __shfl_xor_sync(~0u, v, step);
    return v;
}
"""
N = 1024


def blamed(bodies, x, reference, x_type="float"):
    """Runs each body as a kernel of `x` and `y`, and gives the cause and the line for `y[0]`."""
    head = f"({x_type}* x, float* y) {{\nint t = threadIdx.x;"
    kernels = [f"__global__ void k{at}{head}{body}\n}}" for at, body in enumerate(bodies)]
    source, y, tracker = "\n".join([HEAD, *kernels]), np.zeros(512, np.float32), Tracker()
    ptx = compile_apart(source, "compute_80", ("-lineinfo",), "").ptx
    module = parse(ptx, lambda file: "include" not in file)
    for entry in module.entries:
        simulator = Simulator(link(module, entry), frozenset({0, 1}), CpuBackend(), 80)
        call = Call([Pointer("x", x), Pointer("y", y)], (1,), (32,))
        tracker.follow(simulator.logged_run(call, Outcome()))
    if not (culprit := tracker.culprit(y.ctypes.data, reference)):
        return None
    line = source.splitlines()[culprit.evaluated.instruction.location.line - 1]
    return culprit.cause, line.strip()


def near(centre, spread, type=np.float32):
    return np.random.default_rng(0).normal(centre, spread, N).astype(type)


def test_a_one_pass_variance_cancels():
    body = f"""
    float sum = 0, squares = 0;
    for (int i = t; i < {N}; i += 32) sum += x[i], squares += x[i] * x[i];
    float mean = total(sum) / {N};
    float variance = total(squares) / {N} - mean * mean;
    if (t == 0) y[0] = rsqrtf(variance + 1e-5f);"""
    x = near(1000, 1)
    found = blamed([body], x, (x.astype(float).var() + 1e-5) ** -0.5)
    assert found == ("cancellation", f"float variance = total(squares) / {N} - mean * mean;")


NARROW_SUM = """
    half sum = 0;
    for (int i = t; i < %d; i += 32)
        sum += x[i];
    float whole = total(sum);
    if (t == 0) y[1] = logf(whole);"""


def test_a_narrow_accumulator_is_found_through_a_library_call_and_a_second_launch():
    x, second = near(1.003, 0.001, np.float16), "\nif (t == 0) y[0] = expf(y[1] / 2);"
    reference = math.sqrt(x.astype(float).sum())
    assert blamed([NARROW_SUM % N, second], x, reference, "half") == ("rounding", "sum += x[i];")


def test_rounding_is_not_blamed_for_a_kernel_that_computes_something_else():
    x, second = near(1.003, 0.001, np.float16), "\nif (t == 0) y[0] = expf(y[1]);"
    assert blamed([NARROW_SUM % (N - 32), second], x, x.astype(float).sum(), "half") is None


def test_a_conversion_is_found_behind_shared_memory_and_atomics():
    body = """
    __shared__ __nv_bfloat162 pairs[32];
    pairs[t] = __floats2bfloat162_rn(x[t], x[t + 32]);
    __syncthreads();
    float scaled = __high2float(pairs[31 - t]) * 3;
    atomicAdd(y, scaled);"""
    x = near(1.003, 0.0001)
    found = blamed([body], x, 3 * x[32:64].astype(float).sum())
    assert found == ("rounding", "pairs[t] = __floats2bfloat162_rn(x[t], x[t + 32]);")


def test_an_overflow_is_found_behind_a_finite_result():
    body = """
    float square = __half2float(__hmul(x[t], x[t]));
    if (t == 0) y[0] = 1 + 90000 / square;"""
    found = blamed([body], np.full(32, 300, np.float16), 2, "half")
    assert found == ("overflow", "float square = __half2float(__hmul(x[t], x[t]));")


def test_a_report_names_the_line_of_a_finite_error():
    source = """__global__ void variance(const float* x, float* y, int n) {
        float sum = 0, squares = 0;
        for (int i = 0; i < n; i++) {
            float v = x[blockIdx.x * n + i];
            sum += v, squares += v * v;
        }
        y[blockIdx.x] = squares / n - (sum / n) * (sum / n);
    }"""
    candidate = {"cuda": source, "launch": {"block": 1, "args": {"y": "result", "n": "n"}}}
    fields = {"reference": "mean((x - mean(x))**2)", "dtype": "fp32"}
    report = ulpgate.evaluate(candidate=candidate, points={"x": [near(100, 1).tolist()]}, **fields)
    (witness,) = report.results[0].witnesses
    assert (witness.cause, witness.line) == ("cancellation", 7)
    assert "magnifies the fp32 rounding at line 5" in report.results[0].summary
    assert float(witness.trace[-1].exact) == pytest.approx(near(100, 1).astype(float).var())


@pytest.mark.parametrize(
    ("call", "x", "exact", "cause"),
    [
        ("expf(-v)", 7.1, lambda t: math.exp(-t), "rounding"),
        ("sinf(v)", 1.7724, math.sin, "rounding"),
        ("logf(v)", 1.0003, math.log, "rounding"),
        ("(v - 1) / (v + 1)", 1.0003, lambda t: (t - 1) / (t + 1), "cancellation"),
    ],
)
def test_a_library_functions_own_cancelling_is_not_blamed(call, x, exact, cause):
    lines = {"rounding": "float v = __fmul_rn(x[0], x[0]);", "cancellation": f"y[0] = {call};"}
    body = "\n".join(["", *lines.values()])
    given = np.full(1, x, np.float32)
    found = blamed([body], given, exact(float(given[0]) ** 2))
    assert found == (cause, lines[cause])


def test_a_masks_infinity_is_no_overflow():
    body = """
    float logit = t < 20 ? x[t] : -__int_as_float(0x7F800000);
    float power = __expf(logit);
    y[t] = power / total(power);"""
    found = blamed([body], np.full(32, -200, np.float32), 1 / 20)
    assert found == ("underflow", "float power = __expf(logit);")
