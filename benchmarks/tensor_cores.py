"""A matrix product and attention in Triton: simulated, with races checked, beside its interpreter.

python -m benchmarks.tensor_cores

Each figure is the best of several warm launches, in a process of its own.
"""

import json
import math
import os
import subprocess
import sys
import time
from contextlib import nullcontext

import torch
import triton
import triton.language as tl

import ulpgate


@triton.jit
def product_kernel(
    left, right, out, m, n, depth, TOTAL: tl.constexpr, PRECISION: tl.constexpr
):  # fmt: skip
    i = (tl.program_id(0) * 64 + tl.arange(0, 64))[:, None]
    j = (tl.program_id(1) * 64 + tl.arange(0, 64))[None, :]
    sums = tl.zeros((64, 64), TOTAL)
    for first in range(0, depth, 32):
        k = first + tl.arange(0, 32)
        a = tl.load(left + i * depth + k[None, :], (i < m) & (k[None, :] < depth), 0.0)
        b = tl.load(right + k[:, None] * n + j, (j < n) & (k[:, None] < depth), 0.0)
        sums = tl.dot(a, b, sums, PRECISION, out_dtype=TOTAL)
    tl.store(out + i * n + j, sums, (i < m) & (j < n))


def product(a, b, out_dtype=None, total=tl.float32, precision="tf32", stages=3):
    (m, depth), n = a.shape, b.shape[1]
    out = a.new_empty((m, n), dtype=out_dtype)
    launch = product_kernel[math.ceil(m / 64), math.ceil(n / 64)]
    launch(a.contiguous(), b.contiguous(), out, m, n, depth, total, precision, num_stages=stages)
    return out


@triton.jit
def attention_kernel(queries, keys, values, out, length, scale, WIDTH: tl.constexpr):
    """The online softmax, in base 2, for 64 queries of one head."""
    across = tl.program_id(1) * length * WIDTH + tl.arange(0, WIDTH)[None, :]
    i = (tl.program_id(0) * 64 + tl.arange(0, 64))[:, None]
    q = tl.load(queries + across + i * WIDTH, i < length, 0.0)
    peak = tl.full((64, 1), -math.inf, tl.float32)
    mass = tl.zeros((64, 1), tl.float32)
    sums = tl.zeros((64, WIDTH), tl.float32)
    for first in range(0, length, 32):
        j = first + tl.arange(0, 32)
        k = tl.load(keys + across + j[:, None] * WIDTH, j[:, None] < length, 0.0)
        v = tl.load(values + across + j[:, None] * WIDTH, j[:, None] < length, 0.0)
        logits = tl.where(j[None, :] < length, tl.dot(q, k.T) * scale, -math.inf)
        new_peak = tl.maximum(peak, tl.max(logits, 1, keep_dims=True))
        powers, decay = tl.exp2(logits - new_peak), tl.exp2(peak - new_peak)
        mass = mass * decay + tl.sum(powers, 1, keep_dims=True)
        sums = tl.dot(powers.to(v.dtype), v, sums * decay)
        peak = new_peak
    tl.store(out + across + i * WIDTH, sums / mass, i < length)


def attention(q, k, v, stages=2):
    (heads, length, width), out = q.shape, q.new_empty(q.shape)
    given, scale = [x.contiguous() for x in (q, k, v)], 1 / (math.log(2) * math.sqrt(width))
    launch = attention_kernel[math.ceil(length / 64), heads]
    launch(*given, out, length, scale, width, num_stages=stages)
    return out


JOBS = {
    "product 512x512x512": (product, torch.matmul, [(512, 512)] * 2),
    "attention 4x512x64": (
        attention, torch.nn.functional.scaled_dot_product_attention, [(4, 512, 64)] * 3,
    ),
}  # fmt: skip


def measure(name, way):
    """Seconds on the clock and of all cores, which a busy machine disturbs less."""
    function, exact, shapes = JOBS[name]
    torch.manual_seed(0)
    given, times = [torch.randn(shape).half() for shape in shapes], []
    with nullcontext() if way == "interpreter" else ulpgate.simulated_gpu(way):
        deadline = math.inf
        while len(times) < 3 or time.perf_counter() < deadline:
            start, used = time.perf_counter(), time.process_time()
            result = function(*given)
            times.append((time.perf_counter() - start, time.process_time() - used))
            deadline = min(deadline, time.perf_counter() + 8)
    expected = exact(*(x.double() for x in given))
    torch.testing.assert_close(result.double(), expected, rtol=2e-3, atol=2e-3)
    return [min(column) for column in zip(*times, strict=True)]


def main():
    for name in JOBS:
        figures = {}
        for way in ("interpreter", "sm_80", "sm_90"):
            environment = os.environ | {"TRITON_INTERPRET": str(int(way == "interpreter"))}
            command = [sys.executable, "-m", "benchmarks.tensor_cores", name, way]
            printed = subprocess.check_output(command, env=environment)
            clock, cores = figures[way] = json.loads(printed)
            speed = figures["interpreter"][0] / clock
            print(f"{name}, {way}: {clock:.3f} s ({cores:.3f} s of CPU), {speed:.1f} times as fast")


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:]))) if sys.argv[1:] else main()
