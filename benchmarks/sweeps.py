"""Full sweeps with their whole report, beside a hand-written C loop on the same cores."""

import os
import resource
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import ulpgate

GELU = {
    "reference": "0.5*x*(1 + erf(x/sqrt(2)))",
    "candidate": "c0 = -2*sqrt(2/pi); c1 = 0.044715*c0; x/(1 + exp(x*(x*(x*c1) + c0)))",
    "dtype": "fp32",
}
LOG_SUM_EXP = {"approximation": "megengine.log_sum_exp", "dtype": "fp16"}


def timed(**fields):
    start = time.perf_counter()
    result = ulpgate.evaluate(backend="cpu", **fields).results[0]
    return time.perf_counter() - start, result


def hand_written(program, job, cores):
    """Seconds, inputs and violations of the C loop, one process per core."""
    start = time.perf_counter()
    parts = [
        subprocess.Popen([program, job, str(part), str(cores)], stdout=subprocess.PIPE)
        for part in range(cores)
    ]
    outputs = [part.communicate()[0].split() for part in parts]
    return time.perf_counter() - start, *(sum(int(row[at]) for row in outputs) for at in (0, 1))


def main():
    cores = len(os.sched_getaffinity(0))
    timed(approximation="caffe2.fast_gelu", dtype="fp16")
    first = timed(approximation="migraphx.gelu_erf", dtype="fp16")[0]
    again = statistics.median(
        timed(approximation="migraphx.gelu_erf", dtype="fp16")[0] for _ in range(5)
    )
    print(f"fp16 GELU in a warm process: {first:.2f} s with its compile, {again:.2f} s repeated")
    with tempfile.TemporaryDirectory() as folder:
        program, source = Path(folder) / "hand_written", Path(__file__).with_name("hand_written.c")
        flags = ["-O2", "-march=native", "-ffp-contract=off"]
        subprocess.run(["cc", *flags, source, "-lm", "-o", program], check=True)
        for job, request in (("gelu", GELU), ("log_sum_exp", LOG_SUM_EXP)):
            seconds, result = timed(**request)
            theirs, inputs, violations = hand_written(program, job, cores)
            print(
                f"{job} on {cores} cores: ulpgate {seconds:.1f} s, C {theirs:.1f} s, "
                f"{theirs / seconds:.1f} times faster; inputs {result.inputs:,} and {inputs:,}, "
                f"violations {result.candidate.violations:,} and {violations:,}"
            )
    print(f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MB")


if __name__ == "__main__":
    main()
