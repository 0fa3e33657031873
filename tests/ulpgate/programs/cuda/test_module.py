"""Files as they stand, through `cuda_module` and through `evaluate`, with the real nvcc."""

import subprocess
import sys
import time

import ml_dtypes
import numpy as np
import psutil
import pytest

import ulpgate
from ulpgate import RequestError
from ulpgate.gpu import compiler
from ulpgate.gpu.ptx.kernel import KernelError
from ulpgate.programs.cuda import nvcc
from ulpgate.request_files import load_request

HEADER = """#pragma once
#include <cuda_fp16.h>
#include <cuda_bf16.h>
#include "detail/factor.h"
template <class T> __device__ float widened(const T* x, int at) { return FACTOR * (float)x[at]; }
"""
SOURCE = """#include <cublas_v2.h>
#include <vector>
#include <widen.cuh>
#pragma nv_diag_suppress 177
namespace lib {
struct Span { int size; float* data; double by; };
__device__ int calls;
__device__ float twice(float x) { return 2 * x; }
template <class T, int Step = 1>
__global__ void __launch_bounds__(64) scale(const T* x, float* y, int size, float by = 0.5f) {
    int at = blockIdx.x * blockDim.x + threadIdx.x;
    if (at < size) y[at] = widened(x, at * Step) * by;
}
template <float (*F)(float)> __global__ void apply(float* x) { x[0] = F(x[0]); }
namespace { static __global__ void count(int* out) { *out = ++calls; } }
__global__ void fill(Span span, uint3 at, half h, bool b, const float* absent) {
    span.data[span.size - 1] = span.by + at.x + 10 * at.z + (float)h + b + (absent ? 1000 : 0);
}
__global__ void twin() {}
}
namespace other { __global__ void twin() {} }
extern "C" __global__ void plain(double* y, double a, long b) { y[0] = a + b; }
void run(cublasHandle_t handle, std::vector<half> x) {
    if (cublasSetMathMode(handle, CUBLAS_DEFAULT_MATH) == CUBLAS_STATUS_SUCCESS)
        lib::scale<half><<<1, 64>>>(x.data(), nullptr, 0);
}
#define T threadIdx.x
#define kernel 0
"""
SPAN = np.dtype([("size", np.int32), ("data", np.uint64), ("by", np.float64)], align=True)


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    files = {"src/k.cu": SOURCE, "inc/widen.cuh": HEADER, "inc/detail/factor.h": "#define FACTOR 3"}
    return write(tmp_path_factory.mktemp("my project"), files)


@pytest.fixture(scope="module")
def module(project):
    return ulpgate.cuda_module(project / "src/k.cu", include=[project / "inc"])


@pytest.fixture
def compiles(monkeypatch):
    runs = []
    run = nvcc.run_compiler
    monkeypatch.setattr(nvcc, "run_compiler", lambda *given: runs.append(given) or run(*given))
    return runs


def test_a_kernel_that_the_file_instantiates_needs_no_second_compile(module, compiles):
    x, y = np.arange(70, dtype=np.float16), np.zeros(70, np.float32)
    module["lib::scale< half, 1 >"][2, (64, 1)](x, y, 70, 2)
    assert (y.tolist(), compiles) == ([6 * at for at in range(70)], [])


def test_other_templates_are_instantiated_and_defaults_are_filled_in(module):
    x, y = np.arange(8).astype(ml_dtypes.bfloat16), np.zeros(4, np.float32)
    module["scale<nv_bfloat16, 2>"][1, 4](x, y, 4)
    module["apply<twice>"][1, 1](y[3:])
    assert y.tolist() == [0, 3, 6, 18]


def test_a_static_kernel_and_a_variable_that_outlasts_a_launch(module):
    out = np.zeros(2, np.int32)
    for at in range(2):
        module["count"][1, 1](out[at:])
    assert out[1] == out[0] + 1


def test_structures_vectors_and_scalars(module):
    y, wide = np.zeros(3, np.float32), np.zeros(1)
    span = np.array((3, y.ctypes.data, 0.25), SPAN)
    module["fill"][1, 1](span, (1, 2, 3), 0.5, True, None)
    module["plain"][1, 1](wide, 1, -(2**40))
    assert (y.tolist(), wide[0]) == ([0, 0, 32.75], 1 - 2**40)
    span["size"] = 4
    with pytest.raises(KernelError, match=r"out of bounds.*`span\+8`.*line 17: `span.data"):
        module["fill"][1, 1](span, (1, 2, 3), 0.5, True, None)


def test_a_fault_in_a_header_quotes_the_header(module):
    with pytest.raises(
        KernelError, match=r"bounds: byte 6 of `x`.*line 5 of \w+\.\w+: `template <class T>"
    ):
        module["scale<half, 1>"][1, 4](np.ones(3, np.float16), np.ones(4, np.float32), 4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.ones(1), None, 0), "`x` points to float16, and was given an array of float64"),
        ((None, None), r"takes 4 arguments \(x, y, size, by\), not 2"),
        ((None, None, 1.5), "`size` takes an integer"),
        ((None, None, 2**32), "`size` takes an integer of 32 bits"),
        ((None, 1.0, 0), "`y` is a pointer"),
        ((None, None, np.ones(2)), "`size` is no pointer"),
    ],
)
def test_a_wrong_argument_is_named(module, arguments, message):
    with pytest.raises(TypeError, match=message):
        module["scale<half, 1>"][1, 1](*arguments)


def test_a_record_without_padding_is_refused(module):
    with pytest.raises(TypeError, match=r"`span` has 24 bytes, and was given 20.*align=True"):
        module["fill"][1, 1](np.zeros((), "i4,u8,f8"), (0, 0, 0), 0, 0, None)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("scael", "did you mean 'scale'"),
        ("twin", "could be 'lib::twin' or 'other::twin'"),
        ("scale", "cannot be launched.*the file has scale<__half, 1>"),
        ("lib::twice", "only a `__global__` function"),
    ],
)
def test_a_wrong_name_is_explained(module, name, message):
    with pytest.raises(RequestError, match=message):
        module[name]


def test_the_cache_goes_by_the_content_of_all_that_is_included(tmp_path, compiles, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    source = """#include "a.h"
    #define NAME "b.h"
    #include NAME
    __global__ void k(int* y) { *y = A + B + C + __CUDA_ARCH__; }"""
    write(tmp_path, {"k.cu": source, "inc/a.h": "#define A 1", "b.h": "#define B 2"})

    def result(extra=0):
        before, y = len(compiles), np.zeros(1, np.int32)
        flags = f"-I {tmp_path / 'inc'} -DC={extra} -arch sm_75 --threads 1"
        ulpgate.cuda_module(tmp_path / "k.cu", flags=flags)["k"][1, 1](y)
        return y[0], len(compiles) - before

    assert [result(), result(), result(10)] == [(903, 1), (903, 0), (913, 1)]
    for change, wanted in [({"b.h": "#define B 5"}, 906), ({"a.h": "#define A 2"}, 907)]:
        write(tmp_path, change)
        assert [result(), result()] == [(wanted, 1), (wanted, 0)]
    with ulpgate.simulated_gpu("sm_80"):
        assert result() == (807, 1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n\n__device__ int f() { return g(); }\nint h = i;", r'a.h \(line 3.*"g" is undefined$'),
        ('\n#include "absent.h"', r"a.h \(line 2.*absent.h: No such file"),
        ("#include <array>\n\nstd::array<void, 2> a;", r"a.h \(line 3.*\(in array, line \d+\)"),
    ],
)
def test_the_first_error_is_given_at_its_line(tmp_path, text, message):
    write(tmp_path, {"k.cu": '#include "a.h"', "a.h": text})
    with pytest.raises(RequestError, match=message):
        ulpgate.cuda_module(tmp_path / "k.cu")


def test_what_is_missing_is_named(project, monkeypatch):
    with pytest.raises(RequestError, match=r"absent\.cu: No such file"):
        ulpgate.cuda_module(project / "absent.cu")
    with pytest.raises(RequestError, match="absent is not a folder"):
        ulpgate.cuda_module(project / "src/k.cu", include=project / "absent")
    monkeypatch.setenv("PATH", str(project))
    monkeypatch.setenv("CXX", "")
    monkeypatch.setattr("cuda.pathfinder.find_nvidia_binary_utility", lambda name: None)
    with pytest.raises(compiler.MissingError, match=r"install g\+\+"):
        nvcc.host_compiler.__wrapped__()
    with pytest.raises(compiler.MissingError, match=r"install `ulpgate\[kernels\]`"):
        nvcc.nvcc.__wrapped__()


@pytest.mark.parametrize("ending", ["time limit", "caller killed"])
def test_a_compiler_is_stopped_with_its_children(tmp_path, ending):
    command = ["sh", "-c", "sleep 600 & echo $! > started; mv started child; wait"]
    script = f"""from pathlib import Path; from ulpgate.gpu.compiler import run_compiler
run_compiler({command}, Path(), {2 if ending == "time limit" else 600})"""
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, stderr=-1) as caller:
        while not (tmp_path / "child").exists():
            assert caller.poll() is None
            time.sleep(0.02)
        child = psutil.Process(int((tmp_path / "child").read_text()))
        if ending == "caller killed":
            caller.kill()
        else:
            assert b"compiling took more than 2 seconds" in caller.communicate()[1]
    for _ in range(500):
        try:
            if child.status() == psutil.STATUS_ZOMBIE:
                return
        except psutil.NoSuchProcess:
            return
        time.sleep(0.02)
    child.kill()
    pytest.fail("the compiler's child is still running")


def test_evaluate_takes_a_file_with_its_headers(project):
    launch = {"kernel": "scale", "block": 64, "args": {"y": "result", "size": "count", "by": 1}}
    own = {"candidate": {"file": "src/k.cu", "launch": launch}, "include": ["inc"]}
    fields = load_request(own, folder=project)
    assert fields["candidate"]["headers"].keys() == {"inc/widen.cuh", "inc/detail/factor.h"}
    fields |= {"dtype": "fp16", "output_dtype": "fp32"}
    result = ulpgate.evaluate(**fields, reference="3*x").results[0]
    assert (result.verdict, result.inputs) == ("safe", 2**16 - 2**11)
    assert "nvcc" in result.summary


def judged(source, **more):
    candidate = {"cuda": f"{source}\n__device__ float f(float x) {{ return g(x); }}", **more}
    return ulpgate.evaluate(candidate=candidate, reference="x", dtype="fp16").results[0]


def test_a_device_function_is_blamed_in_its_header():
    header = "\n__device__ float g(float x) {\n  return x * BIG / BIG; }"
    result = judged('#include "g.h"', headers={"g.h": header}, flags=["-DBIG=1e38f", "-DX=$(no)"])
    assert (result.witnesses[0].line, result.witnesses[0].culprit) == (3, "return x * BIG / BIG; }")


def test_a_standard_header_that_the_prelude_lacks_is_the_real_one():
    source = "#include <array>\n__device__ float g(float x) { return std::array<float, 1>{x}[0]; }"
    assert judged(source).verdict == "safe"


@pytest.mark.parametrize(
    ("call", "reference"),
    [
        # By the C++ standard, these give their first argument unless the comparison holds.
        ("std::max(sqrtf(-x), 0.f) == 0", "0*x"),
        ("std::min(sqrtf(-x), 0.f) == 0", "0*x"),
        # And these work in fp64.
        ("pow(x, 23)", "x**23"),
        ("std::pow(x, 23.0) * (float)half(1)", "x**23"),
    ],
)
def test_pasted_source_has_the_standard_librarys_meanings(call, reference):
    candidate = {"cuda": f"__device__ float f(float x) {{ return {call}; }}"}
    points = {"x": np.linspace(1, 2, 50, dtype=np.float32).tolist()}
    report = ulpgate.evaluate(candidate=candidate, reference=reference, dtype="fp32", points=points)
    assert report.results[0].candidate.misrounded == 0


@pytest.mark.parametrize(
    "spelling",
    [
        '#include "{}"',
        "#include <../../../../../../../../..{}>",
        '#define NAME "{}"\n#include NAME',
        '%:include "{}"',
        '#inc\\\nlude "{}"',
        '#/*\n*/import "{}"',
    ],
)
@pytest.mark.parametrize("headers", [{}, {"unused.h": ""}])
@pytest.mark.parametrize("text", ["__device__ float g(float x) { return x; }", "#error private"])
def test_a_request_includes_no_other_file(tmp_path, spelling, headers, text):
    write(tmp_path, {"other.h": text})
    with pytest.raises(RequestError, match="include") as raised:
        judged(spelling.format(tmp_path / "other.h"), headers=headers)
    assert "private" not in str(raised.value)


@pytest.mark.parametrize("path", ["../a.h", "/a.h", "a/../../b.h", "$(a).h"])
def test_a_header_stays_in_its_folder(path):
    with pytest.raises(RequestError, match="must be a relative path"):
        judged("", headers={path: ""})


def test_uploaded_python_is_confined_too(tmp_path, monkeypatch):
    write(tmp_path, {"upload/k.cu": "#include <other.h>", "other.h": "#error private"})
    monkeypatch.setattr(nvcc, "_upload_folders", [])
    nvcc.confine_includes(tmp_path / "upload")
    with pytest.raises(RequestError, match="only the files of the request"):
        ulpgate.cuda_module(tmp_path / "upload/k.cu", include=tmp_path)


def test_a_header_that_only_a_macro_names_is_not_taken_from_the_cache():
    source = '#define NAME "g.h"\n#include NAME'
    for result, verdict in [("x", "safe"), ("-x", "unsafe")]:
        header = f"__device__ float g(float x) {{ return {result}; }}"
        assert judged(source, headers={"g.h": header}).verdict == verdict


@pytest.mark.parametrize(
    ("shape", "outcome"),
    [
        ("{int8(1), int64(count), float32(0.5)}", "safe"),
        ("{int8(1), int64(count), float32(0.6)}", "unsafe"),
        ("{int64(count), float32(0.5)}", "has 24 bytes, and these fields 16"),
        ("count", "is a structure of 24 bytes; write its fields"),
    ],
)
def test_a_launch_spells_a_structure_and_leaves_out_defaults(shape, outcome):
    source = """struct Shape { bool is_on; long size; float by; };
    __global__ void k(const half* x, float* y, Shape shape, float by = 4.f, float* more = nullptr,
                      uint3 at = make_uint3(0, 0, 0)) {
        long i = blockIdx.x * blockDim.x + threadIdx.x + at.z;
        if (shape.is_on && i < shape.size && !more) y[i] = (float)x[i] * shape.by * by;
    }"""
    candidate = {"cuda": source, "launch": {"args": {"y": "result", "shape": shape}}}
    fields = {"candidate": candidate, "reference": "2*x", "dtype": "fp16"}
    if outcome.endswith("safe"):
        assert ulpgate.evaluate(**fields).verdict == outcome
    else:
        with pytest.raises(RequestError, match=outcome):
            ulpgate.evaluate(**fields)


@pytest.mark.parametrize("headers", [{}, {"unused.h": ""}])
def test_a_kernel_may_have_the_name_of_one_of_cudas_functions(headers):
    source = "__global__ void norm(float* y, const float* x) { y[blockIdx.x] = x[blockIdx.x]; }"
    launch = {"block": 1, "args": {"y": "result"}}
    candidate = {"cuda": source, "launch": launch, "headers": headers}
    report = ulpgate.evaluate(candidate=candidate, reference="x", points={"x": [1, 2]})
    assert report.verdict == "safe"
