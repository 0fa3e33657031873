"""From a new process to the end of a first launch, for a file that was compiled before.

python -m benchmarks.second_run
"""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

RUNS = 5
SOURCE = Path(__file__).parents[1] / "tests/ulpgate/programs/cuda/extension.cu"
SCRIPTS = {
    "cuda_module": f"""import numpy, ulpgate
x = numpy.ones(64, numpy.float32)
ulpgate.cuda_module("{SOURCE}")["scale_kernel<float>"][1, 64](x, x, 64, 2)""",
    "cpp_extension.load": f"""import torch, ulpgate
from torch.utils.cpp_extension import load
with ulpgate.simulated_gpu():
    load("sample", ["{SOURCE}"]).scale(torch.ones(64, device="cuda"), 2, 0)""",
    "import torch alone": "import torch",
}


def timed(script):
    """Seconds on the clock, and of CPU. Python's own ending is left out."""
    start, used = time.perf_counter(), sum(os.times()[2:4])
    subprocess.run([sys.executable, "-c", f"{script}\nimport os; os._exit(0)"], check=True)
    return time.perf_counter() - start, sum(os.times()[2:4]) - used


if __name__ == "__main__":
    for name, script in SCRIPTS.items():
        first, *later = (timed(script) for _ in range(RUNS + 1))
        clock, cpu = map(statistics.median, zip(*later, strict=True))
        print(f"{name}: {clock:.2f} s ({cpu:.2f} s of CPU); the first run took {first[0]:.0f} s")
