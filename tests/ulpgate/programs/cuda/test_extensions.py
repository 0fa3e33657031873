"""A PyTorch extension's own launcher on the simulated device. It is compiled once, for all."""

from functools import partial
from pathlib import Path

import pytest

import ulpgate
from ulpgate.gpu.ptx.kernel import KernelError, UnsupportedError
from ulpgate.programs.cuda import nvcc

pytestmark = pytest.mark.torch
SOURCE = Path(__file__).with_name("extension.cu")
torch = pytest.importorskip("torch")


def load(**more):
    from torch.utils.cpp_extension import load

    flags = {"extra_cuda_cflags": ["-O3 -arch=sm_75"], "extra_ldflags": ["-lcublas"]}
    return load("sample", [str(SOURCE)], **flags | more)


@pytest.fixture
def extension():
    with ulpgate.simulated_gpu():
        yield load()


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_a_launcher_dispatches_guards_and_allocates(extension, dtype):
    x = torch.arange(130, dtype=dtype, device="cuda").reshape(2, 65).t()
    for scale in (extension.scale, torch.ops.ulpgate_extension.scale):
        y = scale(x, 0.5, 0)
        assert y.is_cuda
        assert torch.equal(y, x / 2)
    assert extension.capability() == 9


def test_a_second_load_compiles_nothing(extension, monkeypatch):
    monkeypatch.delattr(nvcc, "run_compiler")
    monkeypatch.delattr("ulpgate.programs.cuda.extensions.run_compiler")
    assert load() is extension


def test_a_second_build_of_a_library_is_refused(extension):
    with pytest.raises(ulpgate.RequestError, match=r"another build of `TORCH_LIBRARY\(ulpgate_"):
        load(extra_ldflags=["-lm"])


def test_a_derivative_in_cplusplus(extension):
    x = torch.ones(3, device="cuda", requires_grad=True)
    (extension.doubled(x) * 3).sum().backward()
    assert x.grad.tolist() == [6, 6, 6]


def test_constants_accessors_and_the_runtimes_own_memory(extension):
    x, w = torch.tensor([[1.0, 2], [3, 4]], device="cuda"), torch.tensor([10.0, 1])
    assert extension.weigh(x, w, 8, False) == 46
    with pytest.raises(KernelError, match="of 12 bytes has room for 8"):
        extension.weigh(x, torch.ones(3), 8, False)
    with pytest.raises(KernelError, match="may have 49,152; `cudaFuncSetAttribute`"):
        extension.weigh(x, w, 50_000, False)
    assert extension.weigh(x.t(), w, 50_000, True) == 37


def test_what_a_kernel_leaves_unwritten_shows(extension):
    assert extension.scale(torch.ones(3, device="cuda"), 1, -1).isnan().tolist() == [0, 0, 1]


def test_a_fault_is_raised_with_its_line_even_if_caught(extension):
    x = torch.ones(3, device="cuda")
    calls = [lambda: extension.scale(x, 1, 1), lambda: extension.hiding(x)]
    for call in [*calls, lambda: torch.ops.ulpgate_extension.scale(x, 1, 1)]:
        with pytest.raises(KernelError, match=r"byte 12 of `x`.*line 10: `if \(at < size\)"):
            call()


def test_the_hosts_tensors_are_not_the_devices(extension):
    with pytest.raises(RuntimeError, match="x must be a CUDA tensor"):
        extension.scale(torch.ones(3), 1, 0)
    with pytest.raises(KernelError, match="`y` is a tensor on the host"):
        extension.into_host(torch.ones(3, device="cuda"))


def test_a_launcher_moves_a_tensor_to_the_device(extension):
    assert extension.moved().tolist() == [3, 6]


def test_what_cannot_be_simulated_is_refused_by_name(extension):
    with pytest.raises(UnsupportedError, match="`cublasCreate`, and the simulator lacks cuBLAS"):
        extension.by_cublas()
    with ulpgate.simulated_gpu("sm_80"), pytest.raises(UnsupportedError, match="built for sm_90"):
        extension.scale(torch.ones(3, device="cuda"), 1, 0)


def test_inline_sources_share_a_build_whatever_their_folder(extension, monkeypatch):
    """Without PyTorch's headers, this takes seconds."""
    from torch.utils.cpp_extension import load_inline

    host = """#include <Python.h>
    float answer();
    PyMODINIT_FUNC PyInit_inline() {
        static PyMethodDef methods[] = {
            {"answer", [](PyObject*, PyObject*) {
                try { return PyFloat_FromDouble(answer()); }
                catch (...) { return PyErr_NoMemory(); }  // as pybind11 would pass it on
            }, 4}, {}};
        static PyModuleDef module = {PyModuleDef_HEAD_INIT, "inline", 0, -1, methods};
        return PyModule_Create(&module);
    }"""
    device = """__device__ float x;
    static __global__ void k(int at) { (&x)[at] = 42; }
    __global__ void other() { __shared__ float s[2]; s[threadIdx.x] = x; x = s[blockIdx.x]; }
    float answer() { k<<<1, 1>>>(AT); float y; cudaMemcpyFromSymbol(&y, x, 4); return y; }"""

    def built(at):
        flags = {"extra_cuda_cflags": [f"-DAT={at}"], "no_implicit_headers": True}
        return load_inline("inline", host, device, **flags)

    with pytest.raises(KernelError, match=r"out of bounds.*line 2: `static __global__"):
        built(1).answer()
    with pytest.raises(ulpgate.RequestError, match=r'cuda.cu \(line 4.*"nowhere" is undefined'):
        built("nowhere")
    assert built(0).answer() == 42
    monkeypatch.delattr(nvcc, "run_compiler")
    assert built(0).answer() == 42


def test_an_extension_on_the_stable_abi():
    from torch.utils.cpp_extension import load

    source = str(SOURCE.with_name("stable.cu"))
    built = partial(
        load, "stable", [source], extra_cuda_cflags=["-DUSE_CUDA"], is_python_module=False
    )
    with ulpgate.simulated_gpu():
        built()
        negate, x = torch.ops.ulpgate_stable.negate, torch.arange(3.0, device="cuda")
        y = negate(x, False)
        assert (y.is_cuda, y.tolist()) == (True, [0, -1, -2])
        with pytest.raises(RuntimeError, match="x must be a CUDA tensor"):
            negate(x.cpu(), False)
        with pytest.raises(UnsupportedError, match="lacks cuBLAS"):
            negate(x, True)
        with pytest.raises(ulpgate.RequestError, match="another build"):
            built(extra_ldflags=["-lm"])
