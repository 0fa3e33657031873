"""Planted bugs times kinds of code. Each program should negate its input."""

import runpy
from typing import NamedTuple

import numpy as np
import pytest

import ulpgate
from ulpgate.gpu.compiler import compile_source

pytestmark = pytest.mark.torch
torch = pytest.importorskip("torch")


class Program(NamedTuple):
    """In what every language shares. `v` is element `i` of `n`, and `first` is element 0."""

    is_wrong: str = "i < 0"
    wrong_value: str = "v"
    written: str = "n"


SOUND = Program()
BUGS = {
    "one wrong value": Program("v == 1234"),
    "a wrong tail": Program("i >= n - n % 8"),
    "a tail that is wrong at zero": Program("(i >= n - n % 8) & (v == 0)", "v + 1"),
    "a wrong last element": Program("(i == n - 1) & (n % 2 == 1)"),
    "a wrong lone element": Program("(n == 1) & (i == 0)"),
    "a lane that is wrong at zero": Program("(i % 4 == 3) & (v == 0)", "v + 1"),
    "a short second block": Program("(i >= 1024) & (i >= n - n % 1024)"),
    "an index that wraps at 16 bits": Program("i >= 65536"),
    "a dependence on a neighbour": Program("(first < 0) & (v == 1)"),
    "a floored grid": Program(written="n - n % 64"),
    "an unwritten last element": Program(written="n - n % 2"),
}
IN_PYTHON = """
import numpy as np, torch

def negate(x: {array}):
    n, i, v, first, out = len(x), {module}.arange(len(x)), x, x[0], {module}.empty_like(x)
    out[:] = 0  # NumPy may hand back memory that happens to hold the right results
    out[: {written}] = {module}.where({is_wrong}, {wrong_value}, -v)[: {written}]
    return out
"""
IN_TRITON = """
import torch, triton, triton.language as tl

@triton.jit(do_not_specialize=["n"])
def kernel(x, out, n):
    i = tl.program_id(0) * 256 + tl.arange(0, 256)
    v, first = tl.load(x + i, i < n), tl.load(x)
    tl.store(out + i, tl.where({is_wrong}, {wrong_value}, -v), i < {written})

def negate(x: torch.Tensor):
    out = torch.empty_like(x)
    kernel[(triton.cdiv(len(x), 256),)](x, out, len(x))
    return out
"""
BODY = "{{ float v = x[i], first = x[0]; out[i] = ({is_wrong}) ? {wrong_value} : -v; }}"
IN_C = "void negate(int n, float* out, const float* x) {{ for (int i = 0; i < {written}; i++) "
IN_CUDA = """#include <cuda_fp16.h>
extern "C" __global__ void negate(const half* x, half* out, int n) {{
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < {written}) """


def from_file(template, **names):
    def made(program, folder):
        (file := folder / "negate.py").write_text(template.format(**program._asdict(), **names))
        return {"function": runpy.run_path(str(file))["negate"]}

    return made


def in_c(program, folder):
    return {"c": (IN_C + BODY + "}}").format(**program._asdict())}


def in_cuda(program, folder):
    launch = {"args": {"0": "x", "1": "result", "2": "count"}}
    return {"cuda": (IN_CUDA + BODY + "}}").format(**program._asdict()), "launch": launch}


def in_ptx(program, folder):
    given = in_cuda(program, folder)
    return {"ptx": compile_source(given["cuda"], "compute_90").ptx, "launch": given["launch"]}


KINDS = {
    "NumPy": from_file(IN_PYTHON, module="np", array="np.ndarray"),
    "PyTorch": from_file(IN_PYTHON, module="torch", array="torch.Tensor"),
    "Triton": from_file(IN_TRITON),
    "C": in_c,
    "CUDA": in_cuda,
    "PTX": in_ptx,
}


def outcome(candidate):
    try:
        report = ulpgate.evaluate(candidate=candidate, reference="-x", dtype="fp16", backend="cpu")
    except ulpgate.RequestError as error:
        return error.cause
    return report.severity or report.verdict


@pytest.mark.parametrize("kind", KINDS)
def test_the_sound_program_is_safe(kind, tmp_path):
    assert outcome(KINDS[kind](SOUND, tmp_path)) == "safe"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("bug", BUGS)
def test_no_planted_bug_passes(bug, kind, tmp_path):
    found = outcome(KINDS[kind](BUGS[bug], tmp_path))
    assert found == "critical" or "unwritten" in found or "depends on its place" in found, found


@pytest.mark.parametrize("kind", KINDS)
def test_multiple_of_leaves_out_other_sizes_and_no_more(kind, tmp_path):
    floored = KINDS[kind](BUGS["a floored grid"], tmp_path)
    assert outcome(floored | {"multiple_of": 64}) == "safe"
    assert outcome(floored | {"multiple_of": 32}) != "safe"


def test_a_sweep_inside_the_simulated_device_still_knows_of_its_kernels(tmp_path):
    with ulpgate.simulated_gpu():
        candidate = KINDS["Triton"](SOUND, tmp_path)
        assert (
            ulpgate.evaluate(candidate=candidate, reference="-x", dtype="fp16").results[0].simulated
        )


def test_a_weight_may_be_an_argument():
    def norm(x, w):
        return torch.nn.functional.rms_norm(x, (32,), w, 1e-6)

    def unweighted(x, w):
        return norm(x, torch.ones_like(w))

    fields = {"baseline": norm, "dtype": "fp16", "length": 32, "samples": 128}
    assert ulpgate.evaluate(candidate=norm, **fields).verdict != "unsafe"
    assert ulpgate.evaluate(candidate=unweighted, **fields).severity == "critical"


@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize("ignored", [None, "weight", "bias"])
def test_parameters_that_hold_one_value_are_seeded(ignored, is_wrapped):
    class Norm(torch.nn.LayerNorm):
        def forward(self, x):
            used = {name: one for name, one in self.named_parameters() if name != ignored}
            return torch.nn.functional.layer_norm(x, (32,), **used)

    candidate, baseline = Norm(32), torch.nn.LayerNorm(32)
    report = ulpgate.evaluate(
        candidate=(lambda x: candidate(x)) if is_wrapped else candidate,
        baseline=baseline,
        dtype="fp32",
        length=32,
        samples=128,
    )
    assert report.severity == ("critical" if ignored else None)
    assert np.array_equal(baseline.weight.detach(), np.ones(32))


@pytest.mark.parametrize(("power", "severity"), [(1, None), (0, "critical")])
def test_a_borrowed_weight_that_is_ignored_fails_under_both_judges(power, severity):
    norm = torch.nn.RMSNorm(32, eps=1e-6)

    def candidate(x):
        return torch.nn.functional.rms_norm(x, (32,), norm.weight**power, 1e-6)

    swept = ulpgate.evaluate(
        candidate=candidate, baseline=norm, dtype="fp32", length=32, samples=99
    )
    compared = ulpgate.compare(candidate, norm, (torch.linspace(-1, 1, 64).view(2, 32),), trials=20)
    assert swept.severity == compared.severity == severity


def test_each_function_is_traced_once(monkeypatch):
    from ulpgate.candidates import pytorch

    roles, trace = [], pytorch.checked_trace
    monkeypatch.setattr(
        pytorch, "checked_trace", lambda *args: roles.append(args[0].name) or trace(*args)
    )
    ulpgate.evaluate(candidate=torch.neg, baseline=torch.negative, dtype="fp16")
    assert len(roles) == len(set(roles)) == 2
