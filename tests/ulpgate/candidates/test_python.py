import ctypes
import sys
import types

import ml_dtypes
import numpy as np
import pytest

import ulpgate
from ulpgate import RequestError
from ulpgate.approximations.numbers.formats import FORMATS
from ulpgate.candidates.called import grid_inputs
from ulpgate.candidates.signatures import match_arguments, parameters_of
from ulpgate.schema import arrays
from ulpgate.schema.arrays import as_numpy
from ulpgate.sweep.grid import grid_batches


class Foreign:
    """Another library's array, which NumPy can reach through DLPack alone."""

    def __init__(self, values):
        self.values = values

    def __dlpack_device__(self):
        return self.values.view(f"u{self.values.itemsize}").__dlpack_device__()

    def __dlpack__(self, stream=None):
        if self.values.dtype != ml_dtypes.bfloat16:
            return self.values.__dlpack__()
        capsule = self.values.view(np.uint16).__dlpack__()
        pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
            ("PyCapsule_GetPointer", ctypes.pythonapi)
        )
        # dlpack.h: the type code follows a pointer, the device and ndim, and kDLBfloat is 4.
        ctypes.c_uint8.from_address(pointer(capsule, b"dltensor") + 20).value = 4
        return capsule


def judged(function, reference="x*x", dtype="fp16", **fields):
    report = ulpgate.evaluate(candidate=function, reference=reference, dtype=dtype, **fields)
    return report.results[0]


def test_a_function_scores_as_its_formula_does():
    function, formula = judged(lambda x: x * x * x, "x**3"), judged("x*x*x", "x**3")
    unseen = {"intermediate_overflow"}
    assert function.inputs == 2**16 - 2**11
    assert function.candidate.misrounded > 0
    assert function.candidate.model_dump(exclude=unseen) == formula.candidate.model_dump(
        exclude=unseen
    )


def test_a_witness_has_no_trace_and_the_report_says_so():
    def broken(x):
        return np.where(x == 3, np.float16("nan"), x * x)

    result = judged(broken)
    assert (result.verdict, result.regressions) == ("unsafe", 1)
    assert (result.witnesses[0].inputs, result.witnesses[0].trace) == ({"x": 3}, [])
    assert "no trace" in result.summary
    assert "`broken(x)` on NumPy arrays" in result.summary
    assert result.request["candidate"] == {"function": "broken"}


def test_a_function_as_baseline_excuses_the_same_errors():
    assert judged("(x + 1) - 1", "x", baseline=lambda x: (x + 1) - 1).verdict == "no_worse"


def test_rows_come_with_scalars_as_columns():
    given = {"x": np.arange(12.0).reshape(3, 4), "s": [1, 2, 4]}
    result = judged(lambda x, s: (x * s).sum(-1), "sum(x*s)", points=given)
    assert (result.verdict, result.inputs, result.candidate.max_ulp) == ("safe", 3, 0)


def test_generated_rows_find_a_softmax_that_overflows():
    def softmax(x):
        return np.exp(x) / np.exp(x).sum(-1, keepdims=True)

    result = judged(softmax, "e = exp(x - amax(x)); e/sum(e)", length=8, samples=200)
    assert result.verdict == "unsafe"
    assert result.candidate.nan > 0


def test_a_sample_runs_a_function_with_its_arguments_in_written_order():
    result = judged(np.subtract, "y - x", "fp32", samples=500)
    assert result.verdict == "likely_safe"
    assert "`subtract(y, x)`" in result.summary


def test_a_result_does_not_depend_on_its_place_in_the_array():
    def with_a_scalar_tail(x):
        results = x * x
        results[: len(x) // 16 * 16][x[: len(x) // 16 * 16] == 3] = 0
        return results

    assert judged(with_a_scalar_tail).witnesses[0].inputs == {"x": 3}


@pytest.mark.parametrize("kind", [np.float32, ml_dtypes.bfloat16])
def test_dlpack_arrays_are_read_without_a_copy(kind):
    values = np.arange(6).astype(kind).reshape(2, 3).T
    read = as_numpy(Foreign(values))
    assert read.dtype == kind
    assert np.array_equal(read, values)
    assert np.shares_memory(read, values)


@pytest.mark.parametrize("device", [2, 3])
def test_a_tensor_whose_cpu_method_returns_itself_is_read(device):
    class Pinned(Foreign):
        def __dlpack_device__(self):
            return device, 0

        def __dlpack__(self, **options):
            return super().__dlpack__()

        def cpu(self):
            return self

    assert as_numpy(Pinned(np.arange(3.0))).tolist() == [0, 1, 2]


def test_a_function_gets_the_arrays_of_an_imported_library_that_it_takes(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", types.SimpleNamespace(asarray=Foreign))
    monkeypatch.setattr("ulpgate.programs.python.probe_driver", lambda: None)
    known = [one for one in arrays._LIBRARIES if one.module in ("numpy", "cupy")]
    monkeypatch.setattr(arrays, "_LIBRARIES", known)
    given = {"x": Foreign(np.array([1.5, 3, 257], ml_dtypes.bfloat16))}
    result = judged(lambda x: Foreign(x.values * x.values), dtype="bf16", points=given)
    assert (result.verdict, result.inputs) == ("safe", 3)
    assert "CuPy arrays" in result.summary


def test_cupy_without_a_device_is_passed_over(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", types.SimpleNamespace(asarray=lambda _: 1 / 0))
    monkeypatch.setattr("ulpgate.candidates.calls.has_real_device", lambda: False)
    with pytest.raises(RequestError, match="raised KeyError"):
        judged(lambda x: {}[0], reference="x")


def fails_far_out(x):
    if (x > 1000).any():
        raise OverflowError("too big")
    return x * x


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x[1:], r"returned shape \(16383,\) where \(16384,\)"),
        (lambda x: x.sum(), r"returned shape \(\)"),
        (lambda x: x.astype(np.float32), "dtype float32 where float16 .* output_dtype to fp32"),
        (lambda x: x > 0, "wrong dtype"),
        (lambda x: None, "returned NoneType"),
        (lambda x: 1 // 0, "raised ZeroDivisionError"),
        (fails_far_out, "raised OverflowError: too big"),
        (lambda x: np.multiply(x, x, out=x), "changed its input 'x'"),
        (lambda x: x / x.max(), "elementwise"),
        (lambda x, y: x, "no variable is left for its parameter 'y'"),
        (lambda: 1, "no parameter for the variable 'x'"),
        ({"function": np.square, "ftz": True}, "options apply to formulas"),
    ],
)
def test_a_faulty_function_gets_a_clear_error(function, cause):
    with pytest.raises(RequestError, match=f"candidate: .*{cause}"):
        judged(function)


def test_a_function_may_refuse_the_special_values_outside_its_range():
    def positive_only(x):
        if not (x > 0).all():
            raise ValueError("math domain error")
        return x * x

    assert judged(positive_only, ranges={"x": [1, 2]}).verdict == "safe"


def test_a_function_needs_a_reference():
    with pytest.raises(RequestError, match="needs a reference formula"):
        ulpgate.evaluate(candidate=np.exp)


@pytest.mark.parametrize(
    ("function", "positional", "keywords"),
    [
        (lambda x, y: 0, ("x", "y"), {}),
        (lambda a, b: 0, ("y", "x"), {}),
        (lambda x, other: 0, ("x", "y"), {}),
        (lambda *arrays: 0, ("y", "x"), {}),
        (lambda a, setting=1, y=2: 0, ("x",), {"y": "y"}),
        (lambda a, *, x: 0, ("y",), {"x": "x"}),
        (lambda **arrays: 0, (), {"x": "x", "y": "y"}),
    ],
)
def test_arguments_match_by_name_and_then_in_order(function, positional, keywords):
    matched = match_arguments(parameters_of(function), ["y", "x"], ["x", "y"])
    assert matched == (positional, keywords)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("variables", ["x", "xy"])
def test_the_quick_grid_is_the_grid(name, variables):
    dtype = FORMATS[name]
    first, last = dtype.span(-np.inf, np.inf)
    spans = dict.fromkeys(variables, (max(first, -300), min(last, 300)))
    for grid in grid_batches(spans, dtype):
        quick = grid_inputs(grid)
        for variable, values in grid.inputs().items():
            assert quick[variable].astype(dtype.carrier).tobytes() == values.tobytes()


def test_a_branch_on_the_whole_batch_gets_no_verdict():
    def halved(x):
        return x * x / x / 2 if np.abs(x).max() < 1e4 else x / 2

    with pytest.raises(ulpgate.RequestError, match="must be elementwise"):
        ulpgate.evaluate(candidate=halved, reference="x/2", dtype="fp16")


def test_a_lone_row_has_one_axis_for_a_function_that_needs_that():
    def weigh(x, w):
        assert w.ndim == 1
        return x * w

    points = {"x": [[1, 2], [3, 4], [5, 6]], "w": [[7, 8]]}
    report = ulpgate.evaluate(candidate=weigh, reference="x*w", dtype="fp16", points=points)
    assert (report.verdict, report.results[0].inputs) == ("safe", 6)
