"""Whole comparisons of PyTorch programs: time, the share of it in calls, and memory. Linux only.

python -m benchmarks.comparisons

Each job is a process of its own, in which one small comparison has run already.
"""

import re
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import torch
import torch.nn.functional as F

import ulpgate
from ulpgate.tensors import sides


def attention(q, k, v):
    weights = (q.float() @ k.float().mT * q.shape[-1] ** -0.5).softmax(-1)
    return (weights @ v.float()).to(v.dtype)


def narrow_attention(q, k, v):
    return (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v


def rms_norm(x):
    return (x.float() * x.float().square().mean(-1, keepdim=True).add(1e-6).rsqrt()).to(x.dtype)


def norm_job(rows):
    return (
        ulpgate.compare,
        rms_norm,
        lambda x: F.rms_norm(x, x.shape[-1:], eps=1e-6),
        [(rows, 1024)],
    )


ATTENTION = F.scaled_dot_product_attention, [(2, 24, 32), (2, 96, 32), (2, 96, 32)]
JOBS = {
    "attention": (ulpgate.compare, attention, *ATTENTION),
    "a failing assert_close": (ulpgate.assert_close, narrow_attention, *ATTENTION),
    **{f"RMS norm of {rows} rows": norm_job(rows) for rows in (12, 120, 1200, 12000)},
}


def resident_bytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def measure(name):
    judge, candidate, baseline, shapes = JOBS[name]
    ulpgate.compare(torch.relu, torch.relu, (torch.ones(4),), trials=4)
    torch.manual_seed(0)
    args, call, in_calls = [torch.randn(shape).half() for shape in shapes], sides.call, []

    def timed_call(*given, **keywords):
        began = time.perf_counter()
        try:
            return call(*given, **keywords)
        finally:
            in_calls.append(time.perf_counter() - began)

    sides.call, before, start = timed_call, resident_bytes("VmRSS"), time.perf_counter()
    verdict = "unsafe"
    with suppress(AssertionError):
        verdict = judge(candidate, baseline, args).verdict
    seconds, grown = time.perf_counter() - start, resident_bytes("VmHWM") - before
    print(
        f"{name}: {verdict} in {seconds:.2f} s, {sum(in_calls) / seconds:.0%} of it in calls; "
        f"{grown >> 20} MiB, {grown / sum(8 * x.numel() for x in args):.1f} examples in fp64"
    )


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(sys.argv[1])
    else:
        for name in JOBS:
            subprocess.run([sys.executable, "-m", "benchmarks.comparisons", name], check=True)
