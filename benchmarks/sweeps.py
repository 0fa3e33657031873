"""Whole reports, beside a hand-written C loop on the same cores.

python -m benchmarks.sweeps [--avx2] [JOB ...]

Each measurement is a process of its own with an empty kernel cache, so compiling is included.
Imports are not: `cold_start` has them.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import ulpgate
from ulpgate.sweep import launcher

SWEEPS = {
    "gelu": {
        "reference": "0.5*x*(1 + erf(x/sqrt(2)))",
        "candidate": "c0 = -2*sqrt(2/pi); c1 = 0.044715*c0; x/(1 + exp(x*(x*(x*c1) + c0)))",
    },
    "log_sum_exp": {"approximation": "megengine.log_sum_exp", "dtype": "fp16"},
    "sin": {"approximation": "megengine.sin"},
    "tanh": {"baseline": "tanh(x)", "candidate": "(exp(2*x) - 1)/(exp(2*x) + 1)"},
    "log1p": {"baseline": "log1p(x)", "candidate": "log(1 + x)"},
    "silu": {"baseline": "x*sigmoid(x)", "candidate": "x/(1 + exp(-x))"},
    "reciprocal": {"baseline": "x/3", "candidate": "x*(1/3)"},
}
HAVE_A_C_LOOP = ("gelu", "log_sum_exp")


def timed(**fields):
    evaluate, start = ulpgate.evaluate, time.perf_counter()  # the first use imports the engine
    result = evaluate(**{"backend": "cpu", "dtype": "fp32"} | fields).results[0]
    return time.perf_counter() - start, result


def new_formula():
    """The median over new fp16 formulas, once one has been judged."""
    pairs = [SWEEPS[name] for name in ("tanh", "log1p", "silu", "reciprocal")]
    seconds = [
        timed(dtype="fp16", **{role: f"({text})*{factor}" for role, text in pair.items()})[0]
        for factor in (1.1, 1.2, 1.3, 1.4)
        for pair in pairs
    ]
    return statistics.median(seconds[1:])


def timed_launches(work):
    """Seconds in all, seconds with no launch running, and the answer."""
    spans, launch = [], launcher.launch

    def recorded(*arguments):
        began, answer = time.perf_counter(), launch(*arguments)
        spans.append((began, time.perf_counter()))
        return answer

    launcher.launch, start = recorded, time.perf_counter()
    try:
        answer = work()
    finally:
        launcher.launch = launch
    seconds, busy, reached = time.perf_counter() - start, 0.0, start
    for began, ended in sorted(spans):
        busy += max(0, ended - max(began, reached))
        reached = max(reached, ended)
    return seconds, seconds - busy, answer


def outside_launches():
    """For a repeated fp32 sweep, the seconds during which no kernel runs."""
    timed(approximation="migraphx.gelu_erf")
    return timed_launches(lambda: timed(approximation="migraphx.gelu_erf"))[1]


def failing_gate():
    timed(dtype="fp16", **SWEEPS["log1p"])
    start = time.perf_counter()
    try:
        ulpgate.assert_safe(dtype="fp32", backend="cpu", **SWEEPS["tanh"])
    except AssertionError:
        return time.perf_counter() - start
    raise SystemExit("the gate passed")


OTHER_JOBS = {job.__name__: job for job in (new_formula, outside_launches, failing_gate)}


def hold_to_avx2():
    import llvmlite.binding as llvm

    features = llvm.get_host_cpu_features()
    features.update({name: False for name in features if "avx512" in name or "evex" in name})
    llvm.get_host_cpu_features, llvm.get_host_cpu_name = lambda: features, lambda: "haswell"


def measure(job):
    if job in OTHER_JOBS:
        return {"seconds": OTHER_JOBS[job]()}
    seconds, result = timed(**SWEEPS[job])
    figures = [result.verdict, result.inputs, result.candidate.violations]
    figures += [result.candidate.misrounded, float(f"{result.candidate.max_ulp:.6g}")]
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    return {"seconds": seconds, "figures": figures, "peak MB": megabytes}


def measured_apart(job, avx2=False):
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, __file__, "--here", job, *["--avx2"] * avx2]
        environment = os.environ | {"XDG_CACHE_HOME": cache}
        return json.loads(subprocess.check_output(command, env=environment))


def c_loop(job, avx2=False):
    """Seconds and violations, with one process per core."""
    cores, source = len(os.sched_getaffinity(0)), Path(__file__).with_name("hand_written.c")
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder) / "loop"
        flags = ["-O2", f"-march={'haswell' if avx2 else 'native'}", "-ffp-contract=off"]
        subprocess.run(["cc", *flags, source, "-lm", "-o", program], check=True)
        start = time.perf_counter()
        parts = [
            subprocess.Popen([program, job, str(part), str(cores)], stdout=subprocess.PIPE)
            for part in range(cores)
        ]
        violations = sum(int(part.communicate()[0].split()[1]) for part in parts)
    return {"seconds": time.perf_counter() - start, "violations": violations}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=[*SWEEPS, *OTHER_JOBS])
    parser.add_argument("--avx2", action="store_true", help="use no AVX-512 on either side")
    parser.add_argument("--here", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.here:
        if given.avx2:
            hold_to_avx2()
        return print(json.dumps(measure(given.here)))
    for job in given.jobs:
        now = measured_apart(job, given.avx2)
        print(f"{job}: {now}", flush=True)
        if job in HAVE_A_C_LOOP:
            loop = c_loop(job, given.avx2)
            print(f"  {loop['seconds'] / now['seconds']:.1f} times as fast as the C loop: {loop}")


if __name__ == "__main__":
    main()
