"""Loading machine code in a process whose free pages lie far apart."""

import subprocess
import sys

import pytest

PROGRAM = """
import ctypes, mmap, ulpgate
from ctypes import c_int, c_long, c_size_t, c_void_p

libc, plugs = ctypes.CDLL(None), []
libc.mmap.restype, libc.munmap.argtypes = c_void_p, [c_void_p, c_size_t]
libc.mmap.argtypes = [c_void_p, c_size_t, c_int, c_int, c_int, c_long]
for number in range(12):
    start = libc.mmap(None, 200 << 30, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    plugs += [mmap.mmap(-1, 4096) for _ in range(2000)]
    for hole in range(1, 60):
        libc.munmap(start + (3 * hole << 30), 4096 * (1 + number % 4))
    formula = f"log(exp(x) + {number}.5)"
    assert ulpgate.evaluate(candidate=formula, dtype="fp32", points={"x": [1]}).verdict == "safe"
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it lays out Linux's address space")
def test_code_stays_within_reach_of_its_constants():
    run = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
