"""A new server's first answers, beside the C loop and the same sweep in a process of its own.

python -m benchmarks.first_request [RUNS]

Each sweep has a new server with an empty store and kernel cache, asked as soon as it answers.
"""

import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx

from benchmarks.sweeps import SWEEPS, c_loop, measured_apart

ROOT = Path(__file__).resolve().parents[1]
GELU = SWEEPS["gelu"] | {"dtype": "fp32", "backend": "cpu"}


@contextmanager
def new_server(cache=None):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "ulpgate.service.cli", "serve", "--port", "0"]
        variables = os.environ | {"XDG_CACHE_HOME": cache or folder, "ULPGATE_DATA": folder}
        with subprocess.Popen(command, cwd=ROOT, env=variables, stderr=subprocess.PIPE) as server:
            try:
                address = re.search(r"http://[\d.:]+", server.stderr.readline().decode())[0]
                with httpx.Client(base_url=address, trust_env=False, timeout=600) as client:
                    client.get("/healthz").raise_for_status()
                    yield client
            finally:
                server.terminate()


def first_sweep():
    with new_server() as client:
        start = time.perf_counter()
        report = client.post("/evaluate", json=GELU, params={"wait": 60}).json()
        seconds = time.perf_counter() - start
    if report.get("status") != "done":
        raise SystemExit(f"the sweep did not finish: {report}")
    return seconds


def first_catalogue(cache):
    """Seconds until the server answers, and then for the listing."""
    start = time.perf_counter()
    with new_server(cache) as client:
        ready = time.perf_counter()
        client.get("/approximations").raise_for_status()
        return ready - start, time.perf_counter() - ready


def main(runs="3"):
    def median(measure):
        return statistics.median(measure() for _ in range(int(runs)))

    with tempfile.TemporaryDirectory() as cache:
        for name in ("The first start after an install", "A later start"):
            ready, listed = first_catalogue(cache)
            print(f"{name}: {ready:.2f} s, and {listed:.2f} s for the catalogue", flush=True)
    served, alone = median(first_sweep), median(lambda: measured_apart("gelu")["seconds"])
    loop = c_loop("gelu")["seconds"]
    print(f"All of fp32 for the GELU rewrite; the C loop takes {loop:.1f} s")
    for name, seconds in {"as a first request": served, "in a process of its own": alone}.items():
        print(f"  {name}: {seconds:.2f} s, {loop / seconds:.1f} times as fast")


if __name__ == "__main__":
    main(*sys.argv[1:])
