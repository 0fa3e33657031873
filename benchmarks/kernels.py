"""Simulated CUDA: `logf` over all of fp32 beside the hand-written C loop, and two kernels.

python -m benchmarks.kernels [JOB ...]

Each job is a process of its own with an empty kernel cache, so compiling is included. It runs
twice, the second time with no launch checked for races.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
from itertools import product

from benchmarks.sweeps import c_loop, timed
from ulpgate.gpu.ptx.simulator import Simulator

TANH = """
__global__ void tanh_by_exp(const half* x, half* y, int size) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= size) return;
    float grown = __expf(2 * float(x[i]));
    y[i] = (grown - 1) / (grown + 1);
}"""
RMS_NORM = """
__global__ void rms_norm(const half* x, half* y, int n) {
    __shared__ float parts[8];
    x += blockIdx.x * n, y += blockIdx.x * n;
    float own = 0, total = 0;
    for (int at = threadIdx.x; at < n; at += 256) own += float(x[at]) * float(x[at]);
    for (int step = 16; step; step /= 2) own += __shfl_down_sync(~0u, own, step);
    if (threadIdx.x % 32 == 0) parts[threadIdx.x / 32] = own;
    __syncthreads();
    for (float part : parts) total += part;
    for (int at = threadIdx.x; at < n; at += 256) y[at] = float(x[at]) * rsqrtf(total / n + 1e-6f);
}"""
JOBS = {
    "pointwise": {
        "candidate": {"cuda": TANH, "launch": {"args": {"y": "result", "size": "count"}}},
        "reference": "tanh(x)",
        "dtype": "fp16",
    },
    "rows": {
        "candidate": {"cuda": RMS_NORM, "launch": {"args": {"y": "result", "n": "n"}}},
        "reference": "x*rsqrt(mean(x*x) + 1e-6)",
        "dtype": "fp16",
        "length": 4096,
    },
    "logf": {
        "candidate": {"cuda": "__device__ float f(float x) { return logf(x); }"},
        "reference": "log(x)",
    },
}


def measure(job):
    seconds, result = timed(**JOBS[job])
    figures = [result.verdict, result.candidate.misrounded, round(result.candidate.max_ulp, 4)]
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    return {"seconds": round(seconds, 2), "figures": figures, "peak MB": megabytes}


def main():
    if sys.argv[1:2] == ["--here"]:
        if sys.argv[3] == "unchecked":
            run = Simulator.run
            Simulator.run = lambda self, call, outcome, *_: run(self, call, outcome, False)
        return print(json.dumps(measure(sys.argv[2])))
    for job, way in product(sys.argv[1:] or JOBS, ("checked", "unchecked")):
        with tempfile.TemporaryDirectory() as cache:
            command = [sys.executable, "-m", "benchmarks.kernels", "--here", job, way]
            answer = subprocess.check_output(command, env=os.environ | {"XDG_CACHE_HOME": cache})
        print(f"{job}, {way}: {json.loads(answer)}", flush=True)
        if (job, way) == ("logf", "unchecked"):
            print(f"  the C loop over as many inputs: {c_loop('gelu')['seconds']:.2f} s")


if __name__ == "__main__":
    main()
