"""Source text is only a label, and Triton's conversions are a device's."""

import ast
import math
import random

import numpy as np
import pytest

from ulpgate.approximations.errors import FormulaError
from ulpgate.approximations.language.graph import Options
from ulpgate.approximations.language.parser import parse
from ulpgate.approximations.language.printer import formula_text
from ulpgate.approximations.numbers.formats import FP32, FP64, INT64, NAMED
from ulpgate.approximations.semantics.interpreter import interpret
from ulpgate.approximations.semantics.lowering import lower

X = np.array([-7, -2.5, 0, 1, 2, 4, 5, 300], np.float32)
LEAVES = ["x", "int32(x)", "int8(x)", "fp16(x)", "(x > 0)", "1", "2", "3", "2.0", "0.5", "1e1"]
FORMS = [
    *(f"({{}} {mark} {{}})" for mark in ("+", "-", "*", "/", "/", "//", "//", "%", "<")),
    "(-{})", "where({} > 1, {}, {})", "min({}, {})", "floor({})", "int32({})",
]  # fmt: skip


def values(text, inputs=X, dtype=FP32, output=FP64, arithmetic="ieee"):
    graph = lower(parse(text), dtype, output, Options(arithmetic=arithmetic), {})
    return interpret(graph, {"x": inputs})[-1].ravel().tolist()


def drawn(draw, depth):
    if not depth:
        return draw.choice(LEAVES)
    form = draw.choice(FORMS)
    return form.format(*(drawn(draw, draw.randrange(depth)) for _ in range(form.count("{}"))))


class Naming(ast.NodeTransformer):
    """Gives every subexpression a name."""

    def __init__(self):
        self.lines = []

    def generic_visit(self, node):
        node = super().generic_visit(node)
        if not isinstance(node, ast.BinOp | ast.UnaryOp | ast.Call | ast.Compare | ast.Constant):
            return node
        self.lines.append(f"t{len(self.lines)} = {ast.unparse(node)}")
        return ast.Name(f"t{len(self.lines) - 1}")


def outcome(text, arithmetic):
    try:
        return repr(values(text, arithmetic=arithmetic))
    except FormulaError:
        return "refused"


@pytest.mark.parametrize(
    ("start", "arithmetic"), [("", "ieee"), ("", "torch"), ("u = tl.abs(x); ", "ieee")]
)
def test_naming_a_subexpression_never_changes_its_value(start, arithmetic):
    draw, judged = random.Random(0), 0
    for text in ["(int32(x)//1 + (x > 0))/2", *(f"({drawn(draw, 4)} + 0*x)" for _ in range(150))]:
        (naming := Naming()).visit(ast.parse(text))
        plain = outcome(start + text, arithmetic)
        assert outcome(start + "; ".join(naming.lines), arithmetic) == plain, text
        judged += plain != "refused"
    assert judged > 50


def test_a_named_float_is_no_axis():
    assert values("k = 1.0; torch.max(x, -k)") == np.maximum(X, -1).tolist()


# PTX's cvt.rzi clamps, and Triton converts to 8 bits through 16.
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("int32", [2**31 - 1, -(2**31), 2**31 - 1, 0, -3, 300]),
        ("uint32", [2**32 - 1, 0, 2**32 - 1, 0, 0, 300]),
        ("int16", [2**15 - 1, -(2**15), 2**15 - 1, 0, -3, 300]),
        ("int8", [-1, 0, -1, 0, -3, 44]),
        ("uint8", [255, 0, 255, 0, 0, 44]),
        ("int64", [2**40, -(2**40), 2**63 - 1, -(2**63), -3, 300]),
    ],
)
@pytest.mark.parametrize("text", ["x.to(tl.{})", "tl.cast(x, tl.{})", "x.to(tl.{}(0).dtype)"])
def test_tritons_conversion_of_a_float_clamps(text, name, expected):
    inputs = np.array([2.0**40, -(2.0**40), math.inf, math.nan, -3.9, 300], np.float32)
    for spelled in (text.format(name), formula_text(parse(text.format(name)))):
        assert values(spelled, inputs, output=INT64) == expected


def test_other_conversions_wrap():
    large = np.array([2**32 + 512])
    assert values("x.to(tl.int32)", large, INT64, NAMED["int32"]) == [512]
    assert values("x.to(torch.int32)", large.astype(np.float32), output=INT64) == [512]
