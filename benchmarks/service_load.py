"""The service under load: reading and listing beside a 2^32 sweep, and memory over many formulas.

Clients are closed loops on keep-alive connections, so each asks again as soon as it has its reply.
"""

import argparse
import asyncio
import itertools
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import psutil

from ulpgate.service.jobs import evaluations
from ulpgate.service.jobs.admission import Admission
from ulpgate.service.jobs.queue import new_id
from ulpgate.service.jobs.records import Work
from ulpgate.service.jobs.store import Store
from ulpgate.service.settings import Settings

CLIENTS = 50
ENTRIES = ("migraphx.gelu_erf", "migraphx.gelu_tanh")
LISTINGS = (
    "/reports",
    "/reports?offset=50",
    "/reports?verdict=unsafe&status=done",
    "/reports?approximation=migraphx.*&dtype=fp16",
)


@contextmanager
def serving(data: Path) -> Iterator[tuple[httpx.Client, psutil.Process]]:
    command = [
        sys.executable,
        "-m",
        "ulpgate.service.cli",
        "serve",
        "--port",
        "0",
        "--data",
        str(data),
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(
                found[0] for line in server.stderr if (found := re.search("http[^,]+", line))
            )
            with httpx.Client(base_url=url, timeout=600, trust_env=False) as client:
                yield client, psutil.Process(server.pid)
        finally:
            server.terminate()


def judged(client: httpx.Client, **request: object) -> str:
    report = client.post("/evaluate?wait=600", json=request).raise_for_status().json()
    if report["status"] != "done":
        raise SystemExit(f"a job failed: {report['error']}")
    return report["id"]


async def read_for(port: int, paths: list[str], encoding: str, until: float) -> list[float]:
    """Each reply's time in milliseconds. Any reply but a whole 200 ends the benchmark."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=1 << 22)
    times = []
    for path in itertools.cycle(paths):
        if (started := time.perf_counter()) > until:
            break
        writer.write(
            f"GET {path} HTTP/1.1\r\nHost: a\r\nAccept-Encoding: {encoding}\r\n\r\n".encode()
        )
        head = await reader.readuntil(b"\r\n\r\n")
        if not head.startswith(b"HTTP/1.1 200"):
            raise RuntimeError(f"{path}: {head!r}")
        await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
        times.append(1000 * (time.perf_counter() - started))
    writer.close()
    return times


def under_sweeps(
    client: httpx.Client, label: str, paths: list[str], encoding: str, seconds: float
) -> None:
    """Enough sweeps are queued that one is running from the first request to the last."""
    sweep = {"approximation": ENTRIES[0], "dtype": "fp32", "backend": "cpu"}
    jobs = [
        client.post("/evaluate?wait=0", json=sweep | {"seed": seed}).headers["location"]
        for seed in range(2 + int(seconds))
    ]
    while not (first := client.get(jobs[0]).json())["progress"]:
        if first["error"]:
            raise SystemExit(f"the sweep failed: {first['error']}")
        time.sleep(0.05)

    async def crowd() -> list[list[float]]:
        until, port = time.perf_counter() + seconds, client.base_url.port
        turns = [paths[at % len(paths) :] + paths[: at % len(paths)] for at in range(CLIENTS)]
        return await asyncio.gather(*(read_for(port, turn, encoding, until) for turn in turns))

    times = list(itertools.chain.from_iterable(asyncio.run(crowd())))
    if client.get(jobs[-1]).json()["status"] not in ("queued", "running"):
        raise SystemExit("the sweeps ended before the clients did")
    for job in reversed(jobs):
        client.delete(job)
    cuts = statistics.quantiles(times, n=100)
    print(
        f"{label}: p50 {cuts[49]:.1f} ms, p99 {cuts[98]:.1f} ms, most {max(times):.1f} ms, "
        f"{len(times) / seconds:,.0f} replies a second, no errors"
    )


def fill(data: Path, count: int) -> None:
    """Stores copies of one real report."""
    fields = {"approximation": ENTRIES[0], "dtype": "fp16", "backend": "cpu"}
    settings = Admission(Settings()).job_settings
    accepted = evaluations.accept(fields, data, settings)
    work = Work(new_id(), fields, Path(), None, settings, float("inf"))
    finished = evaluations.run(work, lambda fraction: None)
    with closing(Store(data)) as store:
        for _ in range(count):
            store.add(report_id := new_id(), accepted)
            store.finish(report_id, finished)


def megabytes(server: psutil.Process) -> float:
    return sum(one.memory_info().rss for one in (server, *server.children())) / 1e6


def many_formulas(client: httpx.Client, server: psutil.Process, count: int) -> None:
    times, marks = [], []
    for number in range(1, count + 1):
        started = time.perf_counter()
        candidate = f"x / (1 + exp(-{1 + number / 1024} * x))"
        judged(client, baseline="x * sigmoid(x)", candidate=candidate, dtype="fp16", backend="cpu")
        times.append(time.perf_counter() - started)
        if number % max(1, count // 10) == 0:
            marks.append(f"{number}: {megabytes(server):.0f}")
    print(f"a new fp16 formula, warm: median {statistics.median(times):.3f} s")
    print(f"resident MB of the server and its workers, by formulas judged: {', '.join(marks)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=10, help="of each load")
    parser.add_argument("--reports", type=int, default=10_000)
    parser.add_argument("--formulas", type=int, default=1000)
    options = parser.parse_args()
    with TemporaryDirectory() as folder, serving(Path(folder)) as (client, server):
        reports = [
            f"/reports/{judged(client, approximation=entry, dtype=dtype)}"
            for entry in ENTRIES
            for dtype in ("fp16", "bf16")
        ]
        size = statistics.mean(len(client.get(path).content) for path in reports) / 1000
        print(f"{CLIENTS} clients, beside a sweep of all fp32 inputs")
        for encoding in ("gzip", "identity"):
            label = f"reading reports of {size:,.0f} kB ({encoding})"
            under_sweeps(client, label, reports, encoding, options.seconds)
        for more in (100, max(0, options.reports - 100)):
            fill(Path(folder), more)
            label = f"listing {client.get('/reports').json()['total']:,} reports"
            under_sweeps(client, label, list(LISTINGS), "identity", options.seconds)
    with TemporaryDirectory() as folder, serving(Path(folder)) as (client, server):
        many_formulas(client, server, options.formulas)


if __name__ == "__main__":
    main()
