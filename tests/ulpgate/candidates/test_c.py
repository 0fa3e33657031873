import gc
import shutil
import tempfile

import numpy as np
import psutil
import pytest

import ulpgate
from ulpgate import RequestError
from ulpgate.programs.c import program as c_program

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
NEEDS_CPLUSPLUS = pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
VECTOR = "typedef float lanes __attribute__((vector_size(16)));\n"
NEAR_ONE = {"x": [1, 1.01]}


def judged(source, reference="x*x", dtype="fp16", flags=None, **fields):
    report = ulpgate.evaluate(
        candidate={"c": source, "flags": flags}, reference=reference, dtype=dtype, **fields
    )
    return report.results[0]


@pytest.mark.parametrize(
    "source",
    [
        "inline float square(const float x) { return x * x; } // float other(float y) {}",
        "static float y1 = 1; double f(double x) { return y1 * x * x; }",
        "#include <stdio.h>\n#if 0\nfloat old(float x) { return 0; }\n#endif\n"
        "typedef float real;\nstatic real times(real a, real b) { return a * b; }\n"
        'real f(real v) { puts("}"); return times(v, v); }\nint main(void) { return f(2); }',
        VECTOR + "static inline __attribute__((always_inline)) lanes f(lanes x) { return x * x; }",
        "void f(const int n, float *restrict y, const float x[]) {\n"
        "  for (int i = 0; i < n; i++) y[i] = x[i] * x[i]; }",
        "void f(float *in, float *out, size_t size) { while (size--) *out++ = *in * *in, in++; }",
        "void f(float *x, long n) { while (n--) x[n] *= x[n]; }",
        "void f(float x, float *result) { *result = x * x; }",
        "int f(float *a, float *b, int n) { while (n--) b[n] = a[n] * a[n]; return 0; }",
        "static float unused(float f) { return f; }\n"
        "static float fabsf(float x) { return x * x; }\nfloat f(float x) { return fabsf(x); }",
        pytest.param("float f(float x) { auto y = x * x; return y; }", marks=NEEDS_CPLUSPLUS),
        pytest.param(
            "template <class T> T square(T x) { return x * x; }\n"
            "namespace fast { float f(const float &x) noexcept { return square(x); } }",
            marks=NEEDS_CPLUSPLUS,
        ),
    ],
)
def test_each_form_computes_what_its_formula_does(source):
    result = judged(source, baseline="x*x", parity=True)
    assert (result.verdict, result.inputs, result.differences) == ("safe", 2**16 - 2**11, 0)


def test_one_wrong_result_is_found():
    result = judged("float f(float x) { return x == 3 ? 9.5f : x * x; }")
    assert (result.verdict, result.regressions) == ("unsafe", 1)
    assert result.witnesses[0].inputs == {"x": 3}


@pytest.mark.parametrize(("result", "reference"), [("1", "exp(x)"), ("x", "sin(x)")])
def test_one_wrong_result_is_found_in_a_long_run_of_trivial_ones(result, reference):
    source = f"float f(float x) {{ return x == 0x1.2345p-62f ? 3 : {result}; }}"
    found = judged(source, reference, "fp32", ranges={"x": [2.0**-64, 2.0**-60]})
    assert (found.inputs, found.regressions, found.candidate.misrounded) == (2**25 + 1, 1, 1)
    assert found.witnesses[0].inputs == {"x": float.fromhex("0x1.2345p-62")}


def test_parameters_take_variables_by_name():
    result = judged("float f(float y, float x) { return x - y; }", "x - y", samples=500)
    assert result.verdict == "likely_safe"
    assert "`f(y, x)`" in result.summary


def test_an_unsigned_result_as_wide_as_the_format_is_its_bits():
    truncated = "uint16_t f(float x) { uint32_t i; memcpy(&i, &x, 4); return i >> 16; }"
    measures = judged(truncated, "x", "fp32", output_dtype="bf16", ranges=NEAR_ONE).candidate
    assert measures.max_ulp == pytest.approx(1 - 2.0**-16)


def test_a_double_result_is_rounded_once():
    # Through fp32 this would be the tie 1 + 2^-11, and then 1.
    source = "double f(double x) { return x + 0x1p-11 + 0x1p-40; }"
    result = judged(source, "x + 2**-11 + 2**-40", points={"x": [1]})
    assert result.candidate.misrounded == 0


def test_rows_are_passed_whole_with_their_length():
    source = """void softmax(float *x, int n) {
        float sum = 0;
        for (int i = 0; i < n; i++) sum += x[i] = expf(x[i]);
        for (int i = 0; i < n; i++) x[i] /= sum; }"""
    reference = "e = exp(x - amax(x)); e/sum(e)"
    assert judged(source, reference, points={"x": [[1, 2, 3], [0, -1, 5]]}).verdict == "safe"
    assert judged(source, reference, points={"x": [[1, 2, 3], [0, 1, 99]]}).candidate.nan == 1


def test_a_reduction_returns_its_result():
    source = """float f(int n, float *x, float s) {
        float sum = 0; while (n--) sum += x[n]; return sum * s; }"""
    points = {"x": [[1, 2, 3], [4, 5, 6]], "s": [2, 3]}
    assert judged(source, "sum(x)*s", points=points).candidate.max_ulp == 0


@pytest.mark.parametrize("wrong", ["body", "tail"])
def test_a_loop_is_unsafe_if_its_body_or_its_tail_is(wrong):
    source = """void f(int n, float *y, const float *x) {
        int i = 0;
        for (; i < n / 8 * 8; i++) y[i] = x[i] * x[i] + (x[i] == 3) * body;
        for (; i < n; i++) y[i] = x[i] * x[i] + (x[i] == 3) * tail; }"""
    result = judged(source, flags=[f"-D{part}={int(part == wrong)}" for part in ("body", "tail")])
    assert (result.verdict, result.regressions) == ("unsafe", 1)
    assert ("run in the tail" in result.summary) == (wrong == "tail")


def test_a_loop_of_whole_vectors_is_judged_on_those():
    source = LOOP.format("i < (n + 7) / 8 * 8", "= x[i] * x[i]")
    with pytest.raises(RequestError, match=r"count = 15, it wrote past the end.*`multiple_of`"):
        judged(source)
    fields = {"reference": "x*x", "dtype": "fp16"}
    assert ulpgate.evaluate(candidate={"c": source, "multiple_of": 8}, **fields).verdict == "safe"
    asserting = judged(source.replace("for", "assert(n % 256 == 0); for"))
    assert (asserting.verdict, "refuses some counts" in asserting.summary) == ("safe", True)


def test_a_tail_that_is_wrong_only_in_its_last_place_is_found():
    assert judged(LOOP.format("i < n", "= x[i] + (n % 8 > 4 && i == n - 1)"), "x").regressions


def test_vectors_may_change_their_type():
    source = f"""{VECTOR} typedef short words __attribute__((vector_size(8)));
        words f(lanes x) {{ return __builtin_convertvector(x, words); }}"""
    result = judged(source, "trunc(x)", output_dtype="int16", ranges={"x": [-999, 999]})
    assert (result.verdict, result.candidate.misrounded) == ("safe", 0)


def test_nothing_fuses_unless_a_flag_asks():
    source = "float f(float x) { return x * x - 1; }"
    fields = {"baseline": "x*x - 1", "ranges": NEAR_ONE}
    assert judged(source, "x*x - 1", "fp32", **fields).differences == 0
    with_macro = "float f(float x) { return FMA(x, x, -1); }"
    assert judged(with_macro, "x*x - 1", "fp32", "-DFMA=fmaf", **fields).verdict == "safe"


def test_fast_math_flushes_only_in_the_code_that_asked_for_it():
    tiny = {"x": [2.0**-140, 2.0**-139]}
    result = judged("float f(float x) { return x * 3; }", "3*x", "fp32", "-ffast-math", ranges=tiny)
    assert result.inputs == 513
    assert result.candidate.underflow in (0, 513)  # some compilers do not link the flushing in
    assert (np.array([1], np.uint32).view(np.float32) * 3).view(np.uint32) == 3


LATE = "x == 60000"
LOOP = "void f(int n, float *y, const float *x) {{ for (int i = 0; {}; i++) y[i] {}; }}"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (f"float f(float x) {{ return {LATE} ? *(volatile float *)0 : x; }}", "crashed.* = 60000"),
        (f"float f(float x) {{ while ({LATE}); return x; }}", "endless loop.* = 60000"),
        (f"float f(float x) {{ assert(!({LATE})); return x; }}", r"candidate.c:1.*Assert.*60000"),
        ("#include <stdlib.h>\nfloat f(float x) { exit(0); }", "exit code 0"),
        (LOOP.format("i < n", "= x[i] == 60000 ? *(volatile float *)0 : 0"), "crashed.* = 60000"),
        (LOOP.format("i <= n", "= x[i]"), "wrote past the end"),
        (LOOP.format("i < n / 8 * 8", "= x[i]"), "unwritten"),
        (LOOP.format("i < n", "+= x[i]"), "read before it is written"),
        (LOOP.format("i < n", "= x[i] / x[0]"), "elementwise"),
        ("float f(float x) { static int calls; return calls++; }", "repeatable"),
        ("float f(float x) {\n  return x +;\n}", r"line 2, column 13.*does not compile"),
        ("float f(float x) {\n  return helper(x);\n}", r"line 2.*helper"),
        ("float g(float); float f(float x) { return g(x); }", "undefined"),
        ("float f(float x) { return x; } float g(float x) { return x; }", "'f' or 'g'"),
        ("struct s { float a; }; float f(struct s x) { return x.a; }", "`struct s x` is not"),
        ("int f(int x) { return x; }", "cannot hold fp16"),
        ("float f(float x, float y) { return x; }", "no variable is left for its parameter 'y'"),
        ("__device__ float f(float x) { return x; }", "cuda"),
        ("x * x", "does not compile"),
        ("", "defines no function"),
    ],
)
def test_faulty_code_gets_an_error_that_names_the_cause(source, cause, monkeypatch):
    monkeypatch.setattr(c_program, "CALL_SECONDS", 0.5 if "while" in source else 3)
    with pytest.raises(RequestError, match=cause):
        judged(source)


@pytest.mark.parametrize(
    ("head", "test", "end", "reference"),
    [
        ("float f(int n, const float *x)", ">", "return m;", "amax(x)"),
        ("float f(int n, const float *x)", "<", "return m;", "amin(x)"),
        ("void f(int n, float *x)", ">", "while (n--) x[n] -= m;", "x - amax(x)"),
    ],
)
def test_a_read_past_a_row_gets_no_verdict(head, test, end, reference):
    loop = f"float m = x[0]; for (int i = 1; i <= n; i++) m = x[i] {test} m ? x[i] : m;"
    with pytest.raises(RequestError, match="read past the end of its input"):
        judged(f"{head} {{ {loop} {end} }}", reference, length=100, samples=20)


def test_a_tail_that_is_wrong_only_at_zero_is_found():
    source = LOOP.format("i < n", "= i >= n / 8 * 8 && !x[i] ? 1 : x[i]")
    assert judged(source, "x", "fp32", samples=2000).regressions == 2


def test_a_loop_that_is_endless_only_at_infinity_is_told_of(monkeypatch):
    monkeypatch.setattr(c_program, "CALL_SECONDS", 0.5)
    result = judged("float f(volatile float x) { while (x - 1 == x && x > 1e9); return x * x; }")
    assert result.verdict == "safe"
    assert "endless loop" in result.summary


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(RequestError, match="needs a compiler, and there is no `no-such-compiler`"):
        judged("float f(float x) { return x; }")


@pytest.mark.parametrize("source", ["float f(float x) { return y; }", "int f(int x) { return x; }"])
def test_a_refused_request_leaves_no_folder(source, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(RequestError) as raised:
        judged(source)
    assert (raised.value.field, list(tmp_path.iterdir())) == ("candidate", [])


def test_a_compiler_that_overruns_is_stopped_and_not_tried_again(tmp_path, monkeypatch):
    (script := tmp_path / "cc").write_text(f"echo started >> {tmp_path}/log; sleep 600")
    for variable in ("CC", "CXX"):
        monkeypatch.setenv(variable, f"sh {script}")
    monkeypatch.setattr(c_program, "COMPILE_SECONDS", 2)
    with pytest.raises(RequestError, match="compiling took more than 2 seconds"):
        judged("float f(float x) { return x; }")
    assert (tmp_path / "log").read_text() == "started\n"


def test_headers_are_found_from_the_working_directory(tmp_path, monkeypatch):
    (tmp_path / "include").mkdir()
    (tmp_path / "include" / "square.h").write_text("#define SQUARE(x) ((x) * (x))")
    (tmp_path / "near.h").write_text("#include <square.h>\n#warning a warning is no source")
    monkeypatch.chdir(tmp_path)
    source = '#include "near.h"\nfloat f(float x) { return SQUARE(x); }'
    assert judged(source, flags=["-Iinclude"]).verdict == "safe"


def test_no_process_outlives_its_request():
    judged("float f(float x) { return x * x; }")
    gc.collect()
    assert "program" not in [child.name() for child in psutil.Process().children()]
