"""A device's tensor cores beside the simulator's, on hard values. What a device gives is saved.

Without a device the simulator stands on both sides, which tests only the comparison itself.
"""

from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest

import ulpgate
from tests.gpu.ptx.matrices import by_mma, by_wgmma, by_wmma, codes, hard_matrix, hard_operands
from ulpgate.gpu.ptx.kernel import Call, Pointer
from ulpgate.gpu.ptx.linker import link
from ulpgate.gpu.ptx.parser import parse
from ulpgate.gpu.ptx.simulator import MAX_SHARED

RECORDINGS = Path("build/recordings")
_K = {"f16": 16, "bf16": 16, "tf32": 8, "e4m3": 32, "e5m2": 32, "s8": 32}
_SUMS = {"bf16": ["f32"], "tf32": ["f32"], "s8": ["s32"]}
INSTRUCTIONS = [
    pytest.param(
        by, (m, n, min(k, 16) if by is by_wmma else k), (inputs, inputs, total),
        id=f"{by.__name__[3:]}-{inputs}-{total}",
    )
    for by, m, n in [(by_mma, 16, 8), (by_wmma, 16, 16), (by_wgmma, 64, 16)]
    for inputs, k in _K.items()
    for total in _SUMS.get(inputs, ["f32", "f16"])
    if by is not by_wmma or inputs[0] != "e"
]  # fmt: skip


@pytest.fixture
def save(request, tmp_path):
    """Writes arrays under the test's name. The simulator's are no recordings, and are not kept."""

    def write(device, **arrays):
        folder = tmp_path if "simulator" in request.node.name else RECORDINGS
        folder.mkdir(parents=True, exist_ok=True)
        np.savez_compressed(path := folder / f"{device} {request.node.name}.npz", **arrays)
        return np.load(path)

    return write


def as_bits(values):
    return np.ascontiguousarray(values).view(f"u{values.itemsize}")


@pytest.mark.parametrize(("by", "shape", "types"), INSTRUCTIONS)
def test_an_instruction_gives_the_same_bits(gpu, save, by, shape, types):
    device, arch = gpu.devices[0], gpu.devices[0].architecture
    if arch not in MAX_SHARED or arch < (90 if by is by_wgmma else 89 if "e" in types[0] else 80):
        pytest.skip(f"this is not simulated for sm_{arch}")

    def on_device(text, arch, arrays, threads):
        call = Call([Pointer("array", array) for array in arrays], (1,), (threads,))
        device.call(device.load(text.encode(), "k"), call, link(parse(text), "k"))

    given = [
        hard_operands(seed, shape, types) for seed in range(4 if "simul" in device.name else 200)
    ]
    columns = [
        *zip(*given, strict=True),
        [by(*abc, types, arch, launch=on_device) for abc in given],
    ]
    saved = save(
        device.name, **{n: as_bits(np.array(v)) for n, v in zip("abcd", columns, strict=True)}
    )
    simulated = np.array([by(*operands, types, arch) for operands in given])
    np.testing.assert_array_equal(saved["d"], as_bits(simulated))


@pytest.mark.torch
@pytest.mark.parametrize("side", ["simulator", pytest.param("device", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("name", "type"),
    [*(("product", type) for type in ("f16", "bf16", "tf32")), ("attention", "f16")],
)
def test_a_triton_kernel_gives_the_same(side, save, name, type):
    torch, kernels = map(pytest.importorskip, ["torch", "benchmarks.tensor_cores"])
    random, kernel = np.random.default_rng(0), getattr(kernels, name)
    if name == "product":
        arrays = hard_operands(0, (80, 48, 96), [type] * 3)[:2]
    else:  # a NaN among one head's keys or values spoils much of it, so the others have none
        arrays = [np.array([hard_matrix(random, (80, 64), type) for _ in range(3)]) for _ in "qkv"]
        for array in arrays:
            array[1:] = np.nan_to_num(array[1:]).clip(-2, 2)
    dtype = {"f16": torch.float16, "bf16": torch.bfloat16, "tf32": torch.float32}[type]
    given = [torch.from_numpy(array.astype(np.float32)).to(dtype) for array in arrays]
    options = {"out_dtype": torch.float32} if name == "product" else {}
    with ulpgate.simulated_gpu("sm_80") if side == "simulator" else nullcontext():
        if not torch.cuda.is_available():
            pytest.skip("needs a GPU that PyTorch can use")
        (major, minor), device = torch.cuda.get_device_capability(), torch.cuda.get_device_name()
        if 10 * major + minor not in MAX_SHARED:
            pytest.skip(f"sm_{major}{minor} is not simulated")
        real = kernel(*(tensor.cuda() for tensor in given), **options).cpu()
    inputs = {f"input{at}": as_bits(array) for at, array in enumerate(arrays)}
    real = save(device, result=real.float().numpy(), **inputs)["result"]
    with ulpgate.simulated_gpu(f"sm_{major}{minor}"):
        simulated = kernel(*given, **options).float().numpy()
    assert np.isfinite(real).mean() > 0.5
    if name == "product":
        np.testing.assert_array_equal(codes(real), codes(simulated))
    else:  # its exponentials and its quotient are approximate, so their last bits are the chip's
        np.testing.assert_allclose(real[1:], simulated[1:], rtol=2**-9, atol=2**-9)
        np.testing.assert_array_equal(np.isfinite(real), np.isfinite(simulated))
