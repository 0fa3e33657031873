"""The compiled executor equals the NumPy interpreter bit for bit."""

import platform

import llvmlite.binding as llvm
import numpy as np
import pytest

from tests import oracle
from ulpgate.approximations.codegen.arithmetic import ideal
from ulpgate.approximations.codegen.implementation import Rounded, trace_program
from ulpgate.approximations.codegen.ir import Builder
from ulpgate.approximations.codegen.rounding import carrier
from ulpgate.approximations.codegen.walker import Walker
from ulpgate.approximations.language.graph import Options
from ulpgate.approximations.language.parser import parse
from ulpgate.approximations.numbers.formats import BF16, FORMATS, FP16, FP32
from ulpgate.approximations.numbers.operations import BITWISE, OPERATIONS
from ulpgate.approximations.semantics.interpreter import interpret
from ulpgate.approximations.semantics.lowering import lower
from ulpgate.cpu.backend import CpuBackend
from ulpgate.cpu.emitter import emit
from ulpgate.cpu.tables import with_tables

COUNT = 1 << 16
FLOATS = [entry for entry in FORMATS.values() if not entry.is_integer]
INTEGERS = [entry for entry in FORMATS.values() if entry.is_integer]


def call_of(name):
    if name in ("and", "or", "not"):
        return "not a" if name == "not" else f"a {name} b"
    return f"{name}({', '.join('abc'[: OPERATIONS[name].arity])})"


def operands(dtype):
    """Every 16-bit code for each operand, or seeded wider ones, and all triples of edge values."""
    random, columns = np.random.default_rng(0), {}
    edges = [0, -0.0, 1, -1, 2, 3, 0.5, dtype.least_positive, dtype.largest, dtype.lowest]
    edges = dtype.round([*edges, np.inf, -np.inf, np.nan], saturate=dtype.is_integer)
    for name, combined in zip("abc", np.meshgrid(edges, edges, edges), strict=True):
        codes = (
            random.permutation(COUNT)
            if dtype.bits <= 16
            else random.integers(-(2**63), 2**63, COUNT)
        )
        with np.errstate(invalid="ignore"):
            values = codes.astype(f"u{dtype.bits // 8}").view(dtype.storage).astype(dtype.carrier)
        if dtype == FP32:
            values[::2] = oracle.hard_floats(random, COUNT // 2)
        columns[name] = np.append(values, combined)
    return columns


def program_for(graphs, dtype, count, arithmetic):
    builder = Builder()
    with builder.each(count) as at:
        for slot, graph in enumerate(graphs):
            walker = Walker(
                builder,
                Rounded(builder, graph, arithmetic),
                lambda name, _: builder.load(builder.buffer(name, carrier(dtype)), at),
            )
            builder.output(str(slot), at, walker.result().value)
    return builder.finish()


def assert_equal_to_interpreter(
    formulas, dtype, options=None, output=None, arithmetic=ideal, backend=None
):
    graphs = [
        lower(parse(text), dtype, output or dtype, options or Options(), {}) for text in formulas
    ]
    columns = operands(dtype)
    count = len(columns["a"])
    kernel = (backend or CpuBackend()).compile(program_for(graphs, dtype, count, arithmetic), False)
    seen = kernel.launch(1, columns, {str(slot): count for slot in range(len(graphs))})
    for slot, graph in enumerate(graphs):
        wrong = ~oracle.same_bits(seen[str(slot)], interpret(graph, columns)[-1][:, 0])
        assert not wrong.any(), (
            formulas[slot],
            {name: values[wrong][0] for name, values in columns.items()},
        )


@pytest.mark.parametrize("dtype", FLOATS, ids=lambda entry: entry.name)
def test_every_operation_on_floats(dtype):
    names = [name for name in OPERATIONS if name not in BITWISE]
    assert_equal_to_interpreter([*map(call_of, names), "a**2", "a**3", "a**-1"], dtype)


@pytest.mark.parametrize("dtype", [FP16, BF16], ids=lambda entry: entry.name)
def test_functions_from_tables(dtype):
    assert_equal_to_interpreter(
        ["exp(a)", "log(a*b)", "tanh(fp8e5m2(a) + b)"], dtype, arithmetic=with_tables
    )


@pytest.mark.parametrize("dtype", INTEGERS, ids=lambda entry: entry.name)
def test_every_operation_on_integers(dtype):
    names = [name for name, row in OPERATIONS.items() if row.on_integers]
    assert_equal_to_interpreter([*map(call_of, names), "a**3"], dtype)


@pytest.mark.parametrize("saturate", [False, True])
@pytest.mark.parametrize(
    "dtype", [FP16, FP32, FORMATS["int64"], FORMATS["uint8"]], ids=lambda entry: entry.name
)
def test_every_conversion(dtype, saturate):
    for output in (FP32, FORMATS["int64"]):
        formulas = [
            f"{name}(a)" for name, entry in FORMATS.items() if entry.is_integer == output.is_integer
        ]
        assert_equal_to_interpreter(formulas, dtype, Options(saturate=saturate), output)


@pytest.mark.parametrize(
    "options", [Options(ftz=True), Options(contract=True), Options(compute=FP32)]
)
def test_options_and_mixed_precision(options):
    assert_equal_to_interpreter(["a*b - c", "bf16(a)*b + fp32(c)/3", "exp(a)*0.001"], FP16, options)


def test_fp64_bits_and_tables():
    formulas = [
        *(f"{name}(fp64(a))*b" for name in ("exp", "sqrt", "tanh", "silu", "floor")),
        "fma(fp64(a), b, c)/fp64(b) - a",
        "fp16_from_bits(bits(a) >> 1 ^ (b < c) << 15)",
        "bf16_from_bits(bits(bf16(a)) + bits(fp8e4m3fnuz(b))//3 % 5)",
        "[1, b, 0.1][int32(a)] + [c, 2][a]",
    ]
    assert_equal_to_interpreter(formulas, FP16, arithmetic=with_tables)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 processors")
def test_a_processor_without_fma_or_half_conversion():
    backend = CpuBackend(("x86-64", "+sse2"))
    for dtype in (FP16, FP32):
        assert_equal_to_interpreter(
            ["fma(a, b, c)", "floor(a/b)", "erf(a)"], dtype, backend=backend
        )


@pytest.mark.parametrize(
    ("triple", "processor", "lanes", "features"),
    [
        ("aarch64-unknown-linux-gnu", "neoverse-n1", 8, "+neon"),
        ("x86_64-unknown-linux-gnu", "znver4", 32, "+f16c,+avx512bw"),
    ],
)
def test_the_code_compiles_for_other_processors(triple, processor, lanes, features):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    try:
        machine = llvm.Target.from_triple(triple).create_target_machine(processor)
    except RuntimeError:
        pytest.skip("this LLVM has no such target")
    graph = lower(parse("e = exp(x - amax(x)); e/sum(e)"), FP16, FP16, Options(), {"x": 40})
    assert "sweep" in machine.emit_assembly(
        llvm.parse_assembly(emit(trace_program(graph), lanes, features)[0])
    )


@pytest.mark.parametrize("length", [1, 2, 7, 256, 777])
@pytest.mark.parametrize("order", ["pairwise", "sequential", "block"])
def test_rows(order, length):
    formula = "d = x - mean(x); concat(d*d, amax(x), amin(x)*y)*y + sum(d*x)"
    graph = lower(parse(formula), FP16, FP16, Options(order=order, contract=True), {"x": length})
    random = np.random.default_rng(length)
    columns = {"x": FP16.round(random.normal(1, 2, (3, length))), "y": FP16.round([1, 0.3, -2])}
    inputs = {f"input{slot}": columns[name] for slot, name in enumerate(graph.variables)}
    sizes = {f"node{slot}": 3 * (node.length or 1) for slot, node in enumerate(graph.nodes)}
    seen = CpuBackend().compile(trace_program(graph), False).launch(3, inputs, sizes)
    for name, expected in zip(sizes, interpret(graph, columns), strict=True):
        assert oracle.same_bits(seen[name], expected.ravel()).all(), name
