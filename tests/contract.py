"""The documented measures, cell rule and severities in plain NumPy, sharing no product code."""

import ast
from dataclasses import dataclass

import ml_dtypes
import numpy as np

TYPES = {
    "fp16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "fp32": np.float32,
    "fp8e5m2": ml_dtypes.float8_e5m2,
}
TORCH = {"fp16": (0, 1e-3, 1e-5), "bf16": (0, 1.6e-2, 1e-5), "fp32": (0, 1.3e-6, 1e-5)}
STRICT = {"fp16": (4, 0, 0), "bf16": (4, 0, 0), "fp32": (4, 0, 0), "fp8e5m2": (1, 0, 0)}
SEVERITIES = [None, "minor", "edge", "major", "critical"]
_FUNCTIONS = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mult": np.multiply,
    "Div": np.divide,
    "USub": np.negative,
    "max": np.maximum,
    "min": np.minimum,
    "sigmoid": lambda a: 1 / (1 + np.exp(-a)),
    "amax": lambda a: a.max(axis=-1, keepdims=True),
}


@np.errstate(all="ignore")
def nearest(values, dtype):
    """Rounded once. ml_dtypes would round to fp32 first."""
    info, values = ml_dtypes.finfo(TYPES[dtype]), np.asarray(values, float)
    step = np.ldexp(1.0, np.maximum(np.frexp(values)[1] - 1, info.minexp) - info.nmant)
    rounded = np.rint(values / step) * step
    return np.where(np.abs(rounded) > float(info.max), values * np.inf, rounded)


def ulp(size, dtype):
    info = ml_dtypes.finfo(TYPES[dtype])
    exponent = np.frexp(np.maximum(size * (1 + 2.0**-32), float(info.tiny)))[1] - 1
    return np.ldexp(1.0, exponent - info.nmant)


@np.errstate(all="ignore")
def compute(text, inputs, dtype=None):
    """With every operation rounded to `dtype`, or in doubles. Rows have a power-of-two length."""

    def fit(values):
        return nearest(values, dtype) if dtype else values

    def value(node):
        if isinstance(node, ast.Constant):
            return fit(float(node.value))
        if isinstance(node, ast.Name):
            return inputs[node.id]
        if isinstance(node, ast.Call):
            name, operands = node.func.id, list(map(value, node.args))
        else:
            children = [node.left, node.right] if isinstance(node, ast.BinOp) else [node.operand]
            name, operands = type(node.op).__name__, list(map(value, children))
        if name in ("sum", "mean"):
            total = operands[0]
            while total.shape[-1] > 1:
                total = fit(total[..., ::2] + total[..., 1::2])
            return fit(total / operands[0].shape[-1]) if name == "mean" else total
        return fit((_FUNCTIONS.get(name) or getattr(np, name))(*operands))

    return value(ast.parse(text, mode="eval").body)


def values_between(low, high, dtype):
    """Every finite value of a format of at most 16 bits, or of a positive fp32 range."""
    if dtype == "fp32":
        first, last = np.array([low, high], np.float32).view(np.uint32)
        return np.arange(first, last + 1, dtype=np.uint32).view(np.float32).astype(float)
    size = np.dtype(TYPES[dtype]).itemsize
    with np.errstate(invalid="ignore"):
        values = np.arange(256**size).astype(f"u{size}").view(TYPES[dtype]).astype(float)
    return values[np.isfinite(values) & (low <= values) & (values <= high)]


def cells_of(columns, dtype, fraction_bits):
    size, info = np.dtype(TYPES[dtype]).itemsize, ml_dtypes.finfo(TYPES[dtype])
    cells = 0
    for values in columns:
        codes = values.astype(TYPES[dtype]).view(f"u{size}").astype(np.int64)
        cells = cells * 4096 + (codes >> max(info.nmant - fraction_bits, 0))
    return cells


def is_everyday(values, range_ends=()):
    size, ends = np.abs(values), [abs(end) for end in range_ends if np.isfinite(end)]
    return (size == 0) | ((size >= 2.0**-24) & ((size < 2.0**14) | (size <= max(ends, default=0))))


@dataclass
class Judged:
    """`nudge` scales every threshold, so that two runs bracket the inputs that sit on one."""

    results: list  # the candidate's, then any baseline's
    exact: np.ndarray
    dtype: str
    cells: np.ndarray
    everyday: np.ndarray
    tolerance: tuple
    by_count: bool = False
    scale: np.ndarray = 0.0
    parity: bool = False
    explained: np.ndarray = 0.0
    nudge: float = 1.0

    def allowed(self, terms, r, scale=0.0):
        size = np.maximum(np.abs(r), scale)
        return np.maximum(terms[0] * ulp(size, self.dtype), terms[2] + terms[1] * size) * self.nudge

    def errors(self, y, r):
        is_right = (y == nearest(r, self.dtype)) & np.isinf(y)
        return np.where(is_right, 0, np.where(np.isfinite(y - r), np.abs(y - r), np.inf))

    @np.errstate(all="ignore")
    def figures(self):
        y, baseline = self.results[0], self.results[-1]
        has_baseline = len(self.results) == 2
        r = np.where(np.isnan(self.exact), baseline, self.exact) if has_baseline else self.exact
        judged, rounded = ~np.isnan(r), nearest(r, self.dtype)
        errors = [np.where(judged, self.errors(side, r), 0) for side in self.results]
        limit = self.allowed(self.tolerance, r, self.scale)
        violates = [
            (side != rounded) & ((error > limit) | np.isinf(error))
            for side, error in zip(self.results, errors, strict=True)
        ]
        regressions = violates[0]
        if has_baseline:
            regressions = regressions & ~self.excused(r, errors, violates)
        ranks = self.ranks(regressions, y, r, errors[0], self.scale)
        differs = ~(np.isnan(y) & np.isnan(baseline))
        differs &= (y != baseline) | (np.signbit(y) != np.signbit(baseline))
        if self.parity:
            regressions = regressions | differs
            apart = np.where(differs, self.errors(y, baseline), 0)
            ranks = self.ranks(regressions, y, baseline, apart, 0.0)
        measured = judged & np.isfinite(y) & np.isfinite(rounded)
        ulps = (errors[0] / ulp(np.abs(r), self.dtype))[measured]
        return {
            "inputs": y.size,
            "undefined": (~judged).sum(),
            "violations": violates[0].sum(),
            "nan": (judged & np.isnan(y)).sum(),
            "overflow": (judged & np.isinf(y) & (y != rounded)).sum(),
            "regressions": regressions.sum(),
            "differences": (differs & (judged | self.parity)).sum(),
            "max_ulp": ulps.max(initial=0),
            "mean_ulp": ulps.sum() / max(ulps.size, 1),
            "severity": ranks.max(),
        }

    def excused(self, r, errors, violates):
        (y, baseline), (own, theirs) = self.results, errors
        is_infinite = np.isinf(own)
        alike = np.isnan(baseline) | (y == baseline) | (np.isinf(y) & np.isinf(baseline))
        is_gross = own > self.allowed((0, 0.1, 0.01), r)
        excused = np.isinf(theirs) & np.where(is_infinite, alike, ~is_gross)
        contested = violates[0] & ~is_infinite & ~excused
        cell = np.unique(self.cells, return_inverse=True)[1].reshape(y.shape)

        def worst(values, among):
            found = np.zeros(cell.max() + 1)
            np.maximum.at(found, cell[among], values[among])
            return found

        def count(among):
            return np.bincount(cell[among], minlength=cell.max() + 1)

        their_count = count(violates[1] & np.isfinite(theirs))
        holds = (their_count > 0) & ((count(contested) <= 2 * their_count) | (not self.by_count))
        for unit in (ulp(np.abs(r), self.dtype), 1):
            best = worst(theirs / unit, np.isfinite(theirs) & (theirs > 0))
            holds &= worst(own / unit, contested) <= 2 * best * self.nudge
        return excused | (contested & holds[cell])

    def ranks(self, regressions, y, r, error, scale):
        largest = float(ml_dtypes.finfo(TYPES[self.dtype]).max)
        threshold = largest + ulp(largest, self.dtype) / 2
        is_harmless = (y == r * np.inf) & np.isfinite(r)
        is_harmless &= np.abs(r) + self.allowed(self.tolerance, r) >= threshold
        error = np.where(is_harmless, 0, error)
        # Only given rows are judged here, and on those a gross error has no allowance.
        is_gross = (error == np.inf) | (error > self.allowed((0, 0.1, 0.01), r))
        error = error - self.explained
        is_major = error > self.allowed(TORCH.get(self.dtype, STRICT[self.dtype]), r, scale)
        rows = [self.everyday & is_gross, self.everyday & is_major, is_gross | is_major]
        return np.select(rows, [4, 3, 2], 1) * regressions


def assert_agrees(result, *bounds):
    """Each figure of a result lies between those that the bounds give."""
    seen = dict(result) | dict(result.candidate) | {"severity": SEVERITIES.index(result.severity)}
    for name in bounds[0]:
        ends = [float(bound[name]) for bound in bounds]
        slack = 1e-3 + 1e-9 * max(ends) if name.endswith("_ulp") else 0
        assert min(ends) - slack <= seen[name] <= max(ends) + slack, (name, seen[name], ends)
