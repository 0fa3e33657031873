"""Time against the size of a tensor file, and the memory used beyond its mapping. Linux only."""

import argparse
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

import ulpgate

_ROW = 4096
_REQUESTS = {
    "values": {"candidate": "x/(1 + exp(-x))", "reference": "x*sigmoid(x)"},
    "rows": {"candidate": "d = x - mean(x); mean(d*d)", "length": _ROW},
}


def write_normal(path: Path, megabytes: int) -> None:
    rows = (megabytes << 20) // (4 * _ROW)
    values = np.lib.format.open_memmap(path, "w+", np.float32, (rows, _ROW))
    random = np.random.default_rng(0)
    for start in range(0, rows, 256):
        random.standard_normal(dtype=np.float32, out=values[start : start + 256])
    values.flush()


def own_megabytes() -> float:
    """Resident memory that no file backs."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("RssAnon")) / 1024


def measure(path: Path, fields: dict) -> tuple[float, float]:
    """Seconds, and the process's peak of `own_megabytes`."""
    readings, finished = [own_megabytes()], threading.Event()

    def watch() -> None:
        while not finished.wait(0.01):
            readings.append(own_megabytes())

    threading.Thread(target=watch, daemon=True).start()
    started = time.perf_counter()
    ulpgate.evaluate(**fields, dtype="fp32", points={"x": ulpgate.load_tensor(path)})
    finished.set()
    return time.perf_counter() - started, max(readings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[16, 64, 256, 1024])
    sizes = parser.parse_args().megabytes
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "x.npy")
        write_normal(path, 1)
        for fields in _REQUESTS.values():
            measure(path, fields)  # compiles
        print("| File, fp32 | Read as | Seconds | ns per value | Peak MiB beyond the mapping |")
        print("|--:|---|--:|--:|--:|")
        for megabytes in sizes:
            path.unlink()
            write_normal(path, megabytes)
            for kind, fields in _REQUESTS.items():
                seconds, peak = measure(path, fields)
                each = seconds / (megabytes << 18) * 1e9
                row = f"| {megabytes:,} MiB | {kind} | {seconds:.1f} | {each:.0f} | {peak:.0f} |"
                print(row, flush=True)


if __name__ == "__main__":
    main()
