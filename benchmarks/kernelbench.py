"""Compares each of KernelBench's models with itself, and with zeros in its place.

Usage: python -m benchmarks.kernelbench FOLDER [PATTERN], on a checkout's `KernelBench/level1`.
"""

import sys
import tempfile
import time
from pathlib import Path

from ulpgate import RequestError
from ulpgate.tensors.files import compare_files

ZEROS = """

class ModelNew(Model):
    def forward(self, *args):
        return torch.zeros_like(super().forward(*args))
"""


def verdict(baseline: Path, candidate: str, **options: bool) -> str:
    try:
        report = compare_files(str(baseline), candidate, **options)
    except RequestError as error:
        return f"refused ({error})"
    detail = f"{report.trials} trials" if report.verdict == "likely_safe" else report.headline
    return f"{report.verdict} ({detail})"


def main(folder: str, pattern: str = "*.py") -> None:
    files = sorted(Path(folder).glob(pattern), key=lambda path: int(path.name.partition("_")[0]))
    passed = zeros_passed = 0
    for path in files:
        started = time.process_time()
        own = verdict(path, f"{path}:Model")
        with tempfile.TemporaryDirectory() as scratch:
            (broken := Path(scratch, "zeros.py")).write_text(path.read_text() + ZEROS)
            zeros = verdict(path, str(broken), stop_early=True)
        passed += own.startswith("likely_safe")
        zeros_passed += zeros.startswith("likely_safe")
        seconds = time.process_time() - started
        print(f"{path.stem[:40]:40} {seconds:5.1f} s  {own}; zeros: {zeros[:60]}", flush=True)
    print(
        f"of {len(files)}: {passed} are likely_safe beside themselves, and {zeros_passed} as zeros"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
