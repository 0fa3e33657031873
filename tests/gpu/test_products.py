"""Triton's matrix products and attention, on simulated tensor cores."""

import linecache

import pytest

import ulpgate
from ulpgate.gpu.ptx.blame import Tracker
from ulpgate.programs.device import SimulatedGpu
from ulpgate.programs.simulation import entered

pytestmark = pytest.mark.torch
torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
kernels = pytest.importorskip("benchmarks.tensor_cores")


def normal(*shapes, dtype=torch.float16):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


@triton.jit
def transpose_kernel(x, y):
    rows, columns = tl.arange(0, 32), tl.arange(0, 64)
    tile = tl.load(x + rows[:, None] * 64 + columns[None, :])
    tl.store(y + columns[:, None] * 32 + rows[None, :], tl.trans(tile))


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_a_plain_transposition(arch):
    (x,), y = normal((32, 64)), torch.zeros(64, 32).half()
    with ulpgate.simulated_gpu(arch):
        transpose_kernel[(1,)](x, y)
    assert torch.equal(y, x.T)


@pytest.mark.parametrize(
    ("arch", "dtype", "precision"),
    [
        ("sm_80", "float16", "tf32"), ("sm_90", "float32", "tf32"), ("sm_90", "float32", "ieee"),
        ("sm_89", "float8_e4m3fn", "tf32"), ("sm_90", "float8_e5m2", "tf32"),
    ],
)  # fmt: skip
def test_a_ragged_product_of_small_integers_is_exact(arch, dtype, precision):
    a, b = (x.round().to(getattr(torch, dtype)) for x in normal((70, 112), (112, 48)))
    with ulpgate.simulated_gpu(arch):
        found = kernels.product(a, b, torch.float32, precision=precision)
    assert torch.equal(found.double(), a.double() @ b.double())


@pytest.mark.parametrize(
    ("arch", "scale", "cause"), [(80, 1, "rounding"), (90, 1, "rounding"), (90, 100, "overflow")]
)
def test_a_half_accumulator_is_blamed_on_its_tensor_core(arch, scale, cause):
    (a, b), tracker = (x * scale for x in normal((40, 256), (256, 48))), Tracker()
    with entered(SimulatedGpu(arch, tracker=tracker)):
        found = kernels.product(a, b, total=tl.float16).flatten()
    exact = (a.double() @ b.double()).flatten()
    worst = int((found - exact).abs().argmax())
    culprit = tracker.culprit(found[worst:].data_ptr(), float(exact[worst]))
    instruction = culprit.evaluated.instruction
    assert (culprit.cause, instruction.opcode) == (cause, "mma" if arch == 80 else "wgmma")
    assert "tl.dot(" in linecache.getline(*instruction.location[:2])
