"""Formulas that put every operation of the table into few kernels."""

import re

import numpy as np

from ulpgate.approximations.language.graph import Options
from ulpgate.approximations.language.parser import parse
from ulpgate.approximations.numbers.formats import FORMATS
from ulpgate.approximations.numbers.operations import BITWISE, OPERATIONS
from ulpgate.approximations.semantics.lowering import lower
from ulpgate.gpu.ptx.kernel import Call, Kernel, Parameter, Pointer
from ulpgate.plan.planner import make_plan
from ulpgate.schema.request import read_request

# These functions are the ones for which the fast reference calls the target's own doubles.
CALLING_REFERENCE = "cbrt(x) + erfinv(x/7e4) + erfcinv(1 + x/7e4) + sin(x*2**40) + fmod(x, 3)"
_INFIX = {"and": "(x and y)", "or": "(x or y)", "not": "(not x)"}


def calls(dtype, library):
    """One call of each library function, or of each other operation, that the format has."""
    texts = [
        _INFIX.get(row.name, f"{row.name}({', '.join('xyz'[: row.arity])})")
        for row in OPERATIONS.values()
        if row.library == library
        and (row.on_integers if dtype.is_integer else row.name not in BITWISE)
    ]
    if library:
        return texts
    extra = "x**3" if dtype.is_integer else "x*y + z"
    through_bits = "x" if dtype.is_integer else f"{dtype.name}_from_bits(bits(x) ^ bits(y) >> 1)"
    texts += [through_bits, "[1, y, 3][int32(x)]", "cast(fp64(x)*y/3 + z)"]
    return [*texts, extra, *(f"cast({name}(x))" for name in FORMATS)]


def graph_of(texts, dtype, lengths=None, output=None, **options):
    """A graph whose result is a row with one element for each text."""
    formula = texts if isinstance(texts, str) else f"concat({', '.join(texts)})"
    return lower(parse(formula), dtype, output or dtype, Options(**options), lengths or {})


def hard_inputs(dtype, count=600):
    """Edges of the format in every pair, then random codes, and then values near 1."""
    random = np.random.default_rng(1)
    first, last = dtype.span(-np.inf, np.inf)
    edges = dtype.values(np.clip([first, -2, -1, 0, 1, last], first, last))
    special = dtype.round([1, -1, 2.5, dtype.least_normal, np.inf, -np.inf, np.nan])
    x, y = (grid.ravel() for grid in np.meshgrid(*[np.append(edges, special)] * 2))
    return {
        name: np.concatenate(
            [
                start,
                dtype.values(random.integers(first, last, count, endpoint=True)),
                dtype.round(random.normal(0, 2, count)),
            ]
        )
        for name, start in zip("xyz", (x, y, random.permutation(x)), strict=True)
    }


def bits(values):
    return values if values.dtype.kind == "i" else np.where(np.isnan(values), -1, values.view("i4"))


def plan_of(**fields):
    return make_plan(read_request(fields))


def launched(gpu, source, graph, dtype, inputs):
    """A file's first kernel's results, when it is launched as its comments say."""
    device = gpu.devices[0]
    kernel = device.load_source(source, re.search(r"__global__ void (\w+)", source)[1])
    count, output = len(inputs["x"]), graph.result.format
    result = np.zeros((count, graph.result.length or 1), output.storage)
    arrays = [*(np.asarray(values).astype(dtype.storage) for values in inputs.values()), result]
    arguments = [*(Pointer("array", array) for array in arrays), count]
    if scratch := re.search(r"needs (\d+) bytes for each row", source):
        arguments.append(Pointer("scratch", np.empty(count * int(scratch[1]), np.uint8)))
    blocks = count if "a block for each" in source else -(-count // 7)
    parameters = [Parameter("", at, "u64", 8) for at in range(len(arguments))]
    device.call(kernel, Call(arguments, (blocks,), (7,)), Kernel("", parameters, [], None, 1024))
    return result.astype(output.carrier)
