"""The real NVRTC on generated source: it compiles, and nothing in it fuses or flushes."""

import re
import struct
from dataclasses import replace

import pytest

from tests.gpu.formulas import CALLING_REFERENCE, calls, graph_of, plan_of
from ulpgate.approximations.codegen.implementation import trace_program
from ulpgate.approximations.numbers.formats import BF16, FORMATS, FP16, FP32
from ulpgate.devices import kernel_source
from ulpgate.gpu import compiler
from ulpgate.gpu.arithmetic import on_device
from ulpgate.gpu.compiler import compile_source
from ulpgate.gpu.standalone import Subject, standalone_source
from ulpgate.gpu.sweep import sweep_source
from ulpgate.plan.frontends.catalogue import load_catalogue
from ulpgate.sweep.kernel import build

pytestmark = pytest.mark.parametrize("architecture", ["sm_90", "sm_80"])
# Without a rounding mode, ptxas is free to fuse a product and a sum.
_FUSABLE = re.compile(r"\b(?:add|sub|mul|mad)\.b?f(?:16|32|64)\b")
_INEXACT = re.compile(r"\S*\.(?:ftz|approx|full)\.\S*")
_LIBRARY = re.compile(r"\d+(?:cuda|fast)_|__internal")


def own_code(ptx):
    """The PTX outside CUDA's library functions, whose insides are their own business."""
    functions = re.split(r"(?m)^(?=\.(?:visible \.)?(?:entry|func))", ptx)
    return "".join(text for text in functions if not _LIBRARY.search(text.partition("\n")[0]))


def assert_neither_fuses_nor_flushes(source, architecture):
    ptx = own_code(compile_source(source, architecture.replace("sm", "compute")).ptx)
    assert ".entry" in ptx
    assert not _FUSABLE.findall(ptx)
    assert not _INEXACT.findall(ptx)


def kernels(*graphs):
    variables = dict.fromkeys("xyz", 0)
    return standalone_source([Subject("k", graph, dtype, variables) for dtype, graph in graphs])


def machine_code(source, architecture):
    """The executable sections of the ELF file."""
    cubin = compile_source.__wrapped__(source, architecture).cubin
    table, size, count = struct.unpack_from("<Q10xHH", cubin, 40)
    sections = [struct.unpack_from("<8xQ8xQQ", cubin, table + at * size) for at in range(count)]
    return [cubin[start : start + length] for flags, start, length in sections if flags & 4]


@pytest.mark.parametrize("name", FORMATS)
def test_every_operation(architecture, name):
    dtype = FORMATS[name]
    graphs = [
        (dtype, graph_of(calls(dtype, library), dtype))
        for library in (False, True)[: 1 if dtype.is_integer else 2]
    ]
    assert_neither_fuses_nor_flushes(kernels(*graphs), architecture)


@pytest.mark.parametrize("formats", ["one", "all"])
def test_every_catalogue_entry(architecture, formats):
    plan = plan_of(approximation="*", dtype=list(FORMATS), length=300)
    by_entry = {case.entry.id: case for case in plan.cases}
    assert by_entry.keys() == load_catalogue(None).keys()
    plan = plan if formats == "all" else replace(plan, cases=list(by_entry.values()))
    assert_neither_fuses_nor_flushes(kernel_source(plan), architecture)


@pytest.mark.parametrize(
    "fields",
    [
        {"approximation": "migraphx.gelu_erf", "dtype": "fp32"},
        {"candidate": "x/sum(x)", "dtype": "bf16", "length": 300},
        {"candidate": "x*y/3", "dtype": "int8"},
    ],
    ids=["grid", "rows", "integers"],
)
def test_whole_sweeps(architecture, fields):
    program = build(plan_of(**fields).cases[0].spec(), on_device)
    assert_neither_fuses_nor_flushes(sweep_source(program), architecture)


def test_a_trace(architecture):
    graph = graph_of("concat(fma(x, y, z)/sqrt(x), int8(x), tanh(x))", BF16)
    assert_neither_fuses_nor_flushes(sweep_source(trace_program(graph, on_device)), architecture)


def test_a_sweep_whose_reference_calls_the_library(architecture):
    spec = plan_of(candidate="x", reference=CALLING_REFERENCE, dtype="fp16").cases[0].spec()
    source = sweep_source(build(spec, on_device))
    assert "erfcinv(" in source
    assert compile_source(source, architecture).cubin.startswith(b"\x7fELF")


def test_machine_code_is_the_same_with_fusing_forbidden(architecture, monkeypatch):
    """Half-precision operations fuse in ptxas, after the PTX."""
    ours = kernels(*((dtype, graph_of("x*y + z", dtype)) for dtype in (FP16, BF16, FP32)))
    plain = "#include <cuda_fp16.h>\n__global__ void k(__half* x) { x[0] = x[0]*x[1] + x[2]; }"
    before = [machine_code(source, architecture) for source in (ours, plain)]
    forbidden = [option.replace("fmad=true", "fmad=false") for option in compiler.OPTIONS]
    monkeypatch.setattr(compiler, "OPTIONS", forbidden)
    assert machine_code(ours, architecture) == before[0]
    assert machine_code(plain, architecture) != before[1]


@pytest.mark.parametrize(("dtype", "suffix"), [(FP16, "f16"), (BF16, "bf16"), (FP32, "f32")])
def test_contract_gives_the_formats_own_fma(architecture, dtype, suffix):
    source = kernels((dtype, graph_of("x*y + z", dtype, contract=True)))
    ptx = compile_source(source, architecture).ptx
    assert re.findall(r"\b(?:add|mul|fma)\.rn\.\w+", ptx) == [f"fma.rn.{suffix}"]


def test_fast_math_gives_approximate_instructions_and_does_not_flush(architecture):
    graph = graph_of([*calls(FP32, library=True), "x/y", "sqrt(x)"], FP32, fast_math=True)
    ptx = compile_source(kernels((FP32, graph)), architecture).ptx
    for instruction in ("ex2", "lg2", "sin", "cos", "tanh", "div", "sqrt"):
        assert f"{instruction}.approx.f32" in ptx
