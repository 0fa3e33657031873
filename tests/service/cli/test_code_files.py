"""Each kind of code as a file. All take the root of a square, which overflows fp16 from 256 on."""

import json

import pytest

from tests.service.harness import SQUARE_OVERFLOWS

FILES = {
    "root.c": """#include <math.h>
float root(float x) { return sqrtf(x*x > LIMIT ? INFINITY : x*x); }
""",
    "ops.py": """import numpy as np
print("loading")
def root(x):
    return np.sqrt(x*x)
""",
    "root.cu": """#include <cuda_fp16.h>
__global__ void root(const __half* x, __half* out, int size) {
  int at = blockIdx.x*blockDim.x + threadIdx.x;
  if (at >= size) return;
  __half square = x[at]*x[at];
  out[at] = sqrtf(square);
}
""",
    "root.ptx": """.version 8.0
.target sm_80
.address_size 64
.visible .entry root(.param .u64 x, .param .u64 out) {
  .reg .b64 %rd<5>; .reg .b32 %r<2>; .reg .b16 %h<3>; .reg .f32 %f<3>;
  ld.param.u64 %rd1, [x];
  ld.param.u64 %rd2, [out];
  mov.u32 %r1, %ctaid.x;
  mul.wide.u32 %rd3, %r1, 2;
  add.s64 %rd1, %rd1, %rd3;
  add.s64 %rd2, %rd2, %rd3;
  ld.global.b16 %h1, [%rd1];
  mul.rn.f16 %h2, %h1, %h1;
  cvt.f32.f16 %f1, %h2;
  sqrt.rn.f32 %f2, %f1;
  cvt.rn.f16.f32 %h2, %f2;
  st.global.b16 [%rd2], %h2;
  ret;
}
""",
    "typo.c": "float f(float x) {\n  return y;\n}\n",
}
JUDGED = ["--reference", "abs(x)", "--dtype", "fp16", "--backend", "cpu", "--json"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text, "utf-8-sig", newline="\r\n")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("words", "line"),
    [
        (["root.c", "--flags", "-DLIMIT=65504"], None),
        (["ops.py:root"], None),
        (["root.cu", "--launch", "block=64,out=result,size=count"], 5),
    ],
    ids=["c", "python", "cuda"],
)
def test_on_the_command_line(ulpgate, words, line):
    outcome = ulpgate("evaluate", "--candidate", *words, *JUDGED)
    assert outcome.exit_code == 1, outcome.stderr
    (result,) = json.loads(outcome.stdout)["results"]
    assert result["candidate"]["overflow"] == SQUARE_OVERFLOWS
    assert result["witnesses"][0]["line"] == line


def test_in_a_suite(ulpgate, folder, monkeypatch):
    (folder / "suite.toml").write_text("""
        [defaults]
        reference = "abs(x)"
        dtype = "fp16"
        backend = "cpu"
        points = { x = [-3, 300] }
        [[check]]
        candidate = { file = "root.ptx", launch = { block = 1, args = { out = "result" } } }
        [[check]]
        candidate = "ops.py:root"
        points = { x = [-3, 200] }
    """)
    monkeypatch.chdir(folder.parent)
    outcome = ulpgate("check", folder / "suite.toml")
    assert (outcome.exit_code, outcome.stdout.splitlines()[-1]) == (1, "1 of 2 checks passed")
    assert outcome.stdout.startswith("FAILED  root.ptx: critical: inf for an exact 300")


def test_a_compilers_error_shows_the_files_line(ulpgate):
    outcome = ulpgate("evaluate", "--candidate", "typo.c", *JUDGED)
    assert (outcome.exit_code, "line 2" in outcome.stderr) == (2, True)
    assert "return y;" in outcome.stderr


def test_the_argument_may_be_a_file_with_headers_elsewhere(ulpgate, folder):
    (folder / "include").mkdir()
    (folder / "include" / "root.h").write_text("#define ROOT(x) fabsf(x)\n")
    source = '#include "root.h"\n__device__ float root(float x) { return ROOT(x); }\n'
    (folder / "main.cu").write_text(source)
    assert (
        json.loads(ulpgate("evaluate", "main.cu", "-I", "include", *JUDGED).stdout)["verdict"]
        == "safe"
    )
    shown = ulpgate("evaluate", "main.cu", "-I", "include", "--reference=abs(x)", "--dtype=fp16")
    assert ("root.h" in shown.stdout, "#define" in shown.stdout) == (True, False)
    missing = ulpgate("evaluate", "main.cu", *JUDGED)
    assert (missing.exit_code, "root.h" in missing.stderr) == (2, True)
