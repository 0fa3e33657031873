"""Triton modules from their import on, and whole commands under `ulpgate run`."""

import math
import subprocess
import sys

import pytest

import ulpgate
from ulpgate.gpu.ptx.kernel import KernelError
from ulpgate.programs.device import SimulatedGpu
from ulpgate.programs.simulation import entered

pytestmark = pytest.mark.torch
torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")

# In the form that Inductor writes. Without `MASK`, only a block that divides the size is in bounds.
GENERATED = """
import torch
from torch._inductor.async_compile import AsyncCompile
from torch._C import _cuda_getCurrentRawStream as get_raw_stream
empty_strided_cuda = torch._C._dynamo.guards._empty_strided_cuda
async_compile = AsyncCompile()
triton_poi_0 = async_compile.triton('triton_poi_0', '''
import triton
import triton.language as tl
from torch._inductor.runtime import triton_helpers, triton_heuristics
from torch._inductor.runtime.hints import DeviceProperties
triton_helpers.set_driver_to_gpu()

@triton_heuristics.pointwise(
    size_hints={'x': 512}, filename=__file__,
    triton_meta={
        'signature': {'x': '*fp32', 'y': '*fp32', 'xnumel': 'i32', 'XBLOCK': 'constexpr'},
        'device': DeviceProperties('cuda', 3, 84, 86), 'constants': {}, 'configs': [{}]},
    inductor_meta={'grid_type': 'Grid1D', 'kernel_name': 'triton_poi_0', 'mutated_arg_names': []},
)
@triton.jit
def triton_poi_0(x, y, xnumel, XBLOCK: tl.constexpr):
    at = tl.program_id(0) * XBLOCK + tl.arange(0, XBLOCK)
    tl.store(y + at, triton_helpers.maximum(tl.load(x + at, MASK), 0), MASK)
''', device_str='cuda')
async_compile.wait(globals())

def call(x):
    with torch.cuda._DeviceGuard(0):
        torch.cuda.set_device(0)
        y = empty_strided_cuda((384,), (1,), torch.float32)
        triton_poi_0.run(x, y, 384, stream=get_raw_stream(0))
    return y
"""


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(("mask", "faults"), [("at < xnumel", 0), ("None", 1)])
def test_each_configuration_of_a_file_from_inductor_is_an_outcome(mask, faults):
    x, module, found = torch.arange(384.0) - 99, {"__name__": "generated"}, 0
    with ulpgate.simulated_gpu() as first:
        exec(GENERATED.replace("MASK", mask), module)
        try:
            assert torch.equal(module["call"](x), x.relu())
        except KernelError:
            found += 1
    (other,) = first.record.outcomes
    with entered(SimulatedGpu(80, other)):
        try:
            assert torch.equal(module["call"](x), x.relu())
        except KernelError:
            found += 1
    assert found == faults


@triton.jit
def copy_tile(source, target):
    target.store([16 * tl.program_id(0), 0], source.load([16 * tl.program_id(0), 0]) + 1)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_tensor_descriptors_made_on_the_host(arch):
    from triton.tools.tensor_descriptor import TensorDescriptor

    with ulpgate.simulated_gpu(arch):
        x = torch.arange(20 * 32, device="cuda").reshape(20, 32).bfloat16()
        y = torch.zeros(24, 32, dtype=x.dtype, device="cuda")
        copy_tile[(2,)](*(TensorDescriptor.from_tensor(one, [16, 32]) for one in (x, y)))
    assert torch.equal(y, torch.cat([x, x.new_zeros(4, 32)]) + 1)


def test_the_interpreter_is_refused():
    from triton.runtime.interpreter import InterpretedFunction

    with ulpgate.simulated_gpu(), pytest.raises(KernelError, match="unset TRITON_INTERPRET"):
        InterpretedFunction(copy_tile.fn)[(1,)](torch.ones(1), torch.ones(1))


def test_a_benchmark_runs_once_and_gives_no_time():
    runs = []
    with ulpgate.simulated_gpu():
        times = triton.testing.do_bench(lambda: runs.append(1), quantiles=[0.5, 0.2])
    assert (runs, list(map(math.isnan, times))) == ([1], [True, True])


def test_a_layer_norm_sums_its_gradients_in_fp32():
    """In fp16, a running sum of ones stops at 2048."""
    with ulpgate.simulated_gpu():
        norm = torch.nn.LayerNorm(2).cuda().half()
        norm(torch.rand(40_000, 2, device="cuda").half()).sum().backward()
    assert norm.bias.grad.tolist() == [40_000] * 2


TESTS = """

import pytest, torch, triton, triton.language as tl

DEVICE = triton.runtime.driver.active.get_active_torch_device()
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

@triton.jit
def double(x, ROWS: tl.constexpr):
    for row in tl.range(ROWS, num_stages=3):
        tl.store(x + row, 2 * tl.load(x + row))

@pytest.mark.parametrize("rows", [4, 5])
def test_double(rows):
    assert torch.cuda.get_device_capability() == (8, 0)
    x = torch.ones(4, device=DEVICE)
    kernel = double.warmup(x, rows, grid=(1,), num_warps=1)
    kernel._init_handles()
    assert kernel.n_regs
    kernel[(1, 1, 1)](x, rows)
    assert x.tolist() == [2] * 4
"""


def run(folder, *command):
    command = [sys.executable, "-m", "ulpgate.service.cli", "run", *command]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_a_projects_own_tests_run_and_a_fault_fails_one(tmp_path):
    (tmp_path / "test_kernel.py").write_text(TESTS)
    done = run(tmp_path, "--arch", "sm_80", "pytest", "-q", "--tb=line")
    assert (done.returncode, "1 failed, 1 passed" in done.stdout) == (1, True), done
    assert "out of bounds: byte 16 of `x`, which has 16 bytes, at line 11" in done.stdout


def test_a_script_gets_its_arguments_and_gives_its_exit_code(tmp_path):
    script = "import sys, torch; print(sys.argv[1:], torch.ones(1).cuda().device); sys.exit(7)"
    (tmp_path / "script.py").write_text(script)
    done = run(tmp_path, "script.py", "--arch", "--help")
    assert (done.returncode, done.stdout, done.stderr) == (7, "['--arch', '--help'] cuda:0\n", "")
    done = run(tmp_path, "no-such-command")
    assert (done.returncode, "cannot run 'no-such-command'" in done.stderr) == (2, True)


@triton.jit
def narrow_product(a, b, c):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)
    total = tl.dot(tl.load(a + at), tl.load(b + at), out_dtype=tl.float16)
    tl.store(c + at, total.to(tl.float32))


def test_a_tensor_cores_narrow_accumulator_is_blamed():
    def candidate(a, b):
        narrow_product[(1,)](a, b, c := a.new_empty(16, 16, dtype=torch.float32))
        return c

    example = tuple(torch.full((2, 16, 16), 100.0).half())  # each sum is 160,000
    options = {"trials": 1, "sizes": False, "arch": "sm_80"}
    report = ulpgate.compare(candidate, lambda a, b: a.float() @ b.float(), example, **options)
    assert "overflows in a tensor core's fp16 accumulator" in report.witnesses[0].reason
    assert report.witnesses[0].culprit.startswith("total = tl.dot(")
