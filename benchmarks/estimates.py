"""The service's estimates of CPU time and memory beside measured figures, a fresh process each."""

import json
import os
import subprocess
import sys
from typing import Any

from ulpgate.plan.planner import make_plan
from ulpgate.schema.request import read_request
from ulpgate.service.jobs.estimate import estimate

RUN = "import json, sys, ulpgate; ulpgate.evaluate(**json.loads(sys.argv[1]))"


def chain(operations: int) -> str:
    """Elementwise steps that keep their operand's size, and round on the way."""
    steps = ("y = y*0.999", "y = y + x", "y = y - x", "y = y/0.999")
    return "\n".join(["y = x", *(steps[at % len(steps)] for at in range(operations)), "y"])


def of_rows(operations: int, length: int) -> dict[str, Any]:
    return {"candidate": chain(operations) + "/amax(x)", "length": length}


REQUESTS: dict[str, dict[str, Any]] = {
    "GELU, fp16": {"approximation": "migraphx.gelu_erf"},
    "GELU, fp16, with repairs": {"approximation": "migraphx.gelu_erf", "repair": True},
    "GELU, fp16, simulated": {"approximation": "migraphx.gelu_erf", "backend": "simulator"},
    "GELU, 2^28 of fp32": {
        "approximation": "migraphx.gelu_erf",
        "dtype": "fp32",
        "ranges": {"x": [2**-28, 16]},
    },
    "log-sum-exp, 2^26 pairs": {
        "approximation": "megengine.log_sum_exp",
        "ranges": {"x": [0.125, 32], "y": [0.125, 32]},
    },
    "400 operations": {"candidate": chain(400)},
    "variance, length 4,096": {"approximation": "migraphx.variance", "length": 4096},
    "layer norm, length 65,536": {"approximation": "migraphx.layernorm", "length": 65_536},
    "100 operations, length 10,000": of_rows(100, 10_000),
}


def main() -> None:
    print(
        "| Request | Estimated CPU s | Measured | Estimated MiB | Measured |\n|---|--:|--:|--:|--:|"
    )
    for name in sys.argv[1:] or REQUESTS:
        request = {"dtype": "fp16", "backend": "cpu"} | REQUESTS[name]
        cost = estimate(make_plan(read_request(request)))
        with subprocess.Popen([sys.executable, "-c", RUN, json.dumps(request)]) as child:
            _, status, usage = os.wait4(child.pid, 0)
        if status:
            raise SystemExit(f"{name} failed")
        times = f"{cost.cpu_seconds:.1f} | {usage.ru_utime + usage.ru_stime:.1f}"
        print(
            f"| {name} | {times} | {cost.memory >> 20:,} | {usage.ru_maxrss >> 10:,} |", flush=True
        )


if __name__ == "__main__":
    main()
