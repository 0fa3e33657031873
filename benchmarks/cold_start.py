"""A new fp16 formula from a cold command line."""

import os
import random
import statistics
import subprocess
import sys
import time

RUNS = 5
# Each run gets a constant of its own, so that nothing cached on disk can answer it.
PAIRS = {
    "softplus": ("log1p(exp(x)) + {}", "max(x, 0) + log(1 + exp(-abs(x))) + {}"),
    "GELU": ("0.5*x*(1 + erf(x/sqrt(2))) + {}", "x/(1 + exp(-1.702*x)) + {}"),
}


def timed(baseline, candidate):
    command = [sys.executable, "-m", "ulpgate.service.cli", "evaluate", "--dtype", "fp16"]
    command += ["--baseline", baseline, "--candidate", candidate]
    environment = dict(os.environ)
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    start = time.perf_counter()
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    if "Verdict:" not in run.stdout:
        sys.exit(run.stderr)
    return time.perf_counter() - start


if __name__ == "__main__":
    for name, pair in PAIRS.items():
        constants = [random.uniform(0.001, 0.002) for _ in range(RUNS + 1)]
        runs = [timed(*(formula.format(one) for formula in pair)) for one in constants]
        print(f"{name}: {statistics.median(runs[1:]):.2f} s")  # the first compiles bytecode
