"""Counts, regressions and severity against a plain NumPy reading of their definitions."""

from dataclasses import replace

import numpy as np
import pytest

import ulpgate
from tests import contract
from tests.contract import STRICT, TORCH, Judged, assert_agrees, compute
from ulpgate.sweep import case, derivation, refinement

# The baseline is also the reference, and is accurate in doubles.
ONE_VARIABLE = [
    ("tanh(x)", "(exp(2*x) - 1)/(exp(2*x) + 1)"),
    ("log1p(x)", "log(1 + x)"),
    ("expm1(x)", "exp(x) - 1"),
    ("x*sigmoid(x)", "x*exp(x)/(1 + exp(x))"),
    ("abs(x)", "sqrt(x*x)"),
    ("x/3", "x*0.333"),
    ("log1p(exp(min(x, 30)))", "log(1 + exp(min(x, 30)))"),
    ("log(x)", "log(abs(x))"),
    ("x*x*x", "x*(x*x) + 0"),
    ("x*min(max(x + 3, 0), 6)/6", "x*(min(max(x + 3, 0), 6)/6)"),
]
TWO_VARIABLES = [
    ("x/y", "x*(1/y)"),
    ("hypot(x, y)", "sqrt(x*x + y*y)"),
    ("(x + y)*(x - y)", "x*x - y*y"),
    ("x/2 + y/2", "(x + y)/2"),
    ("x*y - x", "x*(y - 1)"),
]
ROWS = [
    ("mean((x - mean(x))*(x - mean(x)))", "mean(x*x) - mean(x)*mean(x)"),
    ("exp(x - amax(x))/sum(exp(x - amax(x)))", "exp(x)/sum(exp(x))"),
    ("x/sqrt(mean(x*x) + 0.001)", "x*(1/sqrt(sum(x*x)/16 + 0.00105))"),
    ("x - mean(x)", "x - sum(x/16)"),
]


def drawn_fields(random, pair, dtype):
    """A tolerance and a way of comparing, as request fields and as the oracle's arguments."""
    choices = [STRICT[dtype], (1, 0, 0), (0, 0.004, 1e-6), (2, 1e-4, 1e-7)]
    tolerance = [*choices, TORCH.get(dtype, (0, 0.3, 0))][random.integers(5)]
    mode = ["alone", "baseline", "baseline", "parity"][random.integers(4)]
    fields = {
        "reference" if mode == "alone" else "baseline": pair[0],
        "candidate": pair[1],
        "dtype": dtype,
        "tolerance": dict(zip(("ulp", "rtol", "atol"), tolerance, strict=True)),
        "parity": mode == "parity",
        "backend": "cpu",
    }
    return fields, tolerance


def oracle_for(fields, inputs, tolerance, **more):
    reference, dtype = fields.get("baseline") or fields["reference"], fields["dtype"]
    texts = [fields["candidate"], *[reference] * ("baseline" in fields)]
    exact = compute(reference, inputs)
    if "y" in inputs and "/y" in reference:
        exact = np.where(inputs["y"] == 0, np.nan, exact)  # a pole with two sides has no value
    return Judged(
        [compute(text, inputs, dtype) for text in texts],
        exact,
        dtype,
        tolerance=tolerance,
        parity=fields.get("parity", False),
        scale=np.abs(compute(fields["scale"], inputs)) if "scale" in fields else 0.0,
        **more,
    )


def check_grid(fields, tolerance, ranges):
    dtype = fields["dtype"]
    axes = np.meshgrid(*(contract.values_between(*ends, dtype) for ends in ranges.values()))
    inputs = {name: axis.ravel() for name, axis in zip(ranges, axes, strict=True)}
    judged = oracle_for(
        fields,
        inputs,
        tolerance,
        cells=contract.cells_of(inputs.values(), dtype, 3 * (len(ranges) == 1)),
        everyday=np.all([contract.is_everyday(inputs[name], ranges[name]) for name in ranges], 0),
        by_count=len(ranges) > 1,
    )
    result = ulpgate.evaluate(**fields, ranges=ranges).results[0]
    assert_agrees(result, *(replace(judged, nudge=1 + step).figures() for step in (-1e-6, 1e-6)))
    return result


def drawn_range(random, dtype):
    reach = 14 if dtype == "fp16" else 60
    low, high = 2.0 ** random.integers(-reach, reach, 2) * 1.5
    return [[-low, high], [-np.inf, high], [min(low, high), max(low, high) * 2]][random.integers(3)]


@pytest.fixture
def long_sweeps(monkeypatch):
    """Sends small formats down the path of a full fp32 sweep."""
    monkeypatch.setattr(case, "_LONG_RUNNING", 1)
    monkeypatch.setattr(refinement, "_PAYING_RUN", 64)
    monkeypatch.setattr(derivation, "_SHORTEST_RUN", 8)


@pytest.mark.parametrize("seed", range(20))
def test_one_variable(seed):
    random, dtype = np.random.default_rng(seed), ("fp16", "bf16")[seed // 10 % 2]
    fields, tolerance = drawn_fields(random, ONE_VARIABLE[seed % 10], dtype)
    check_grid(fields, tolerance, {"x": drawn_range(random, dtype)})


@pytest.mark.parametrize("seed", range(10))
def test_two_variables(seed):
    random, dtype = np.random.default_rng(seed), ("fp8e5m2", "fp16")[seed // 5 % 2]
    fields, tolerance = drawn_fields(random, TWO_VARIABLES[seed % 5], dtype)
    if random.random() < 0.4:
        fields["scale"] = "abs(x)"
    starts = 2.0 ** random.integers(-9, 15) * random.uniform(0.8, 1, 2)
    ranges = [[start, start * 1.25] if dtype == "fp16" else [-np.inf, np.inf] for start in starts]
    check_grid(fields, tolerance, dict(zip("xy", ranges, strict=True)))


@pytest.mark.parametrize("seed", range(12))
def test_given_rows(seed):
    random, dtype = np.random.default_rng(seed), ("fp16", "fp32", "bf16")[seed // 4 % 3]
    fields, tolerance = drawn_fields(random, ROWS[seed % 4], dtype)
    sizes = 2.0 ** random.integers(-4, random.integers(1, 9), (48, 1))
    rows = contract.nearest((random.normal(size=(48, 16)) + random.choice([0, 9])) * sizes, dtype)
    judged = oracle_for(fields, {"x": rows}, tolerance, cells=0, everyday=True, by_count=True)
    cells = contract.cells_of([np.abs(rows).max(axis=1, keepdims=True)], dtype, 0)
    judged.cells = np.broadcast_to(cells, judged.exact.shape)
    # Any 8 draws of signs will do, so a lucky few and very many bracket the allowance.
    step, reference = max(contract.ulp(1.0, dtype) / 2, 2.0**-20), ROWS[seed % 4][0]
    moved = rows * (1 + random.choice([-step, step], (256, *rows.shape)))
    changes = 8 * np.abs(compute(reference, {"x": moved}) - judged.exact)
    ideal = compute(fields["candidate"], {"x": rows})
    is_off = np.abs(ideal - judged.exact) > judged.allowed(tolerance, judged.exact)
    changes *= ~is_off
    bounds = [
        replace(judged, nudge=1 - 1e-6, explained=np.quantile(changes, 0.3, axis=0)),
        replace(judged, nudge=1 + 1e-6, explained=changes.max(axis=0)),
    ]
    result = ulpgate.evaluate(**fields, points={"x": rows}).results[0]
    assert_agrees(result, *(bound.figures() for bound in bounds))


@pytest.mark.parametrize("seed", range(10))
def test_the_long_sweep_kernel(seed, long_sweeps):
    random, dtype = np.random.default_rng(100 + seed), ("bf16", "bf16", "fp16")[seed % 3]
    fields, tolerance = drawn_fields(random, ONE_VARIABLE[seed % 10], dtype)
    check_grid(fields, tolerance, {"x": [-np.inf, np.inf]})


def test_the_long_sweep_kernel_on_pairs(long_sweeps):
    fields = {"baseline": "hypot(x, y)", "candidate": "sqrt(x*x + y*y)", "dtype": "fp8e5m2"}
    check_grid(fields, STRICT["fp8e5m2"], dict.fromkeys("xy", (-np.inf, np.inf)))


@pytest.mark.parametrize(
    ("pair", "low", "high"),
    [(0, 44.0, 46.0), (0, 2.0**-26 * 0.95, 2.0**-26 * 1.05), (3, 1e-40, 1e-39), (5, 3.0, 3.2)],
)
def test_the_long_sweep_kernel_in_fp32(pair, low, high, long_sweeps):
    fields = dict(zip(("baseline", "candidate"), ONE_VARIABLE[pair], strict=True), dtype="fp32")
    check_grid(fields, STRICT["fp32"], {"x": np.float32([low, high]).tolist()})


def test_integers_follow_the_definitions():
    x = np.arange(-128, 128)
    exact = (3 * x) / 2
    wrapped = np.trunc((3 * x).astype(np.int8) / 2)
    wrong = wrapped != np.trunc(exact)
    result = ulpgate.evaluate(reference="x*3/2", candidate="x*3/2", dtype="int8").results[0]
    assert (result.regressions, result.severity) == (wrong.sum(), "critical")
    assert result.candidate.max_ulp == np.abs(wrapped - np.trunc(exact)).max()
