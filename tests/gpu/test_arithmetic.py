"""Generated CUDA against the NumPy interpreter, operation by operation."""

import gmpy2
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.gpu.formulas import bits, calls, graph_of, hard_inputs, launched
from ulpgate.approximations.numbers.formats import BF16, FORMATS, FP16, FP32
from ulpgate.approximations.semantics.interpreter import interpret
from ulpgate.gpu.standalone import Subject, standalone_source


def assert_same_nodes(gpu, graph, inputs):
    pairs = zip(graph.nodes, gpu.trace(graph, inputs), interpret(graph, inputs), strict=True)
    for node, computed, expected in pairs:
        assert_array_equal(bits(computed), bits(expected), node.text)


def computed(gpu, graph, dtype, inputs):
    source = standalone_source([Subject("k", graph, dtype, dict.fromkeys(inputs, 0))])
    return launched(gpu, source, graph, dtype, inputs)


def assert_same_results(gpu, name, **options):
    texts, inputs = calls(dtype := FORMATS[name], library=False), hard_inputs(dtype, 200)
    graph = graph_of(texts, dtype, **options)
    results = computed(gpu, graph, dtype, inputs).T, interpret(graph, inputs)[-1].T
    for text, got, expected in zip(texts, *results, strict=True):
        assert_array_equal(bits(got), bits(expected), text)


@pytest.mark.parametrize("name", FORMATS)
def test_arithmetic_equals_the_cpus_bit_for_bit(gpu, name):
    assert_same_results(gpu, name)


@pytest.mark.parametrize("name", ["fp32", "fp16", "bf16", "fp8e4m3fn"])
def test_options_equal_the_cpus_bit_for_bit(gpu, name):
    assert_same_results(gpu, name, ftz=True, contract=True, saturate=True)


def test_bf16_fma_rounds_once(gpu):
    # 17*17 = 289 is halfway between 288 and 290, so the least addend decides.
    inputs = {"x": [17, 17], "y": [17, 17], "z": [2.0**-100, -(2.0**-100)]}
    assert gpu.trace(graph_of("fma(x, y, z)", BF16), inputs)[-1].ravel().tolist() == [290, 288]


@pytest.mark.parametrize("order", ["pairwise", "sequential", "block"])
def test_rows_add_in_the_cpus_order(gpu, order):
    formula = "concat(mean(x*x) - mean(x)*mean(x), amax(x) - amin(x), sum(concat(x, y)), x/sum(x))"
    random = np.random.default_rng(2)
    inputs = {"x": FP16.round(random.normal(1, 1, (3, 777))), "y": FP16.round([1, 2, 3])}
    assert_same_nodes(gpu, graph_of(formula, FP16, {"x": 777}, order=order), inputs)


def test_rows_take_turns_when_scratch_memory_is_short(gpu, monkeypatch):
    monkeypatch.setattr("ulpgate.gpu.backend._SCRATCH_BYTES", 10_000)
    rows = np.random.default_rng(3).integers(-128, 128, (7, 300))
    assert_same_nodes(gpu, graph_of("mean(x)", FORMATS["int8"], {"x": 300}), {"x": rows})


@pytest.mark.parametrize("name", ["fp32", "fp16", "bf16", "fp8e4m3fn"])
def test_each_library_function_is_the_one_that_was_asked_for(gpu, name):
    texts, random = calls(dtype := FORMATS[name], library=True), np.random.default_rng(4)
    inputs = {name: dtype.round(random.uniform(0.05, 1.95, 200)) for name in "xy"}
    graph = graph_of(texts, dtype)
    results, ideal = computed(gpu, graph, dtype, inputs), interpret(graph, inputs)[-1]
    assert_array_equal(dtype.round(results), results)
    for text, got, expected in zip(texts, results.T, ideal.T, strict=True):
        # No CUDA function is documented to be worse than 5 fp32 ULP.
        rtol = max(6 * 2.0**-23, 2.0 ** (1 - dtype.precision))
        np.testing.assert_allclose(got, expected, rtol, dtype.least_positive, err_msg=text)


@pytest.mark.parametrize("name", ["exp", "tanh", "erf"])
def test_library_functions_stay_inside_cudas_documented_limit(gpu, name):
    """The CUDA C++ Programming Guide gives each 2 ULP from the correctly rounded result."""
    x = FP32.round(np.random.default_rng(5).normal(0, 3, 2000))
    results = computed(gpu, graph_of(f"{name}(x)", FP32), FP32, {"x": x}).ravel()
    with gmpy2.ieee(32):
        nearest = [float(getattr(gmpy2, name)(value)) for value in x.tolist()]
    assert abs(FP32.ordinals(results) - FP32.ordinals(nearest)).max() <= 2
