import pytest

from ulpgate.approximations.errors import FormulaError
from ulpgate.approximations.language.graph import Options
from ulpgate.approximations.language.parser import parse
from ulpgate.approximations.numbers.formats import FP16
from ulpgate.approximations.semantics.lowering import lower


def structure(text):
    graph = parse(text)

    def tree(node):
        return node.op, node.name, node.value, *(tree(graph.nodes[arg]) for arg in node.args)

    return tree(graph.result)


@pytest.mark.parametrize(
    ("pasted", "clean"),
    [
        ("  y = torch.tanh(x)  # as is\r\n  return y\r\n", "tanh(x)"),
        ("y = x*x\n        y + 1", "x*x + 1"),
        ("\ufeff\tnp.exp(\u2212x) \u00d7 math.pi", "exp(-x)*pi"),
        ('import torch\ndef f(x: Tensor):\n    """Doc."""\n    return x.exp() - 1', "exp(x) - 1"),
        ("def square(a):\n    return a*a\nsquare(x + 1)", "(x + 1)*(x + 1)"),
        ("y = x\ny += 2\ny *= y", "(x + 2)*(x + 2)"),
        ("0.5f*expf(x);", "0.5*exp(x)"),
        ("std::log1p(x) + std::exp(x)", "log1p(x) + exp(x)"),
        ("x*0x1.8p-2", "x*0.375"),
        ("x + 1_000", "x + 1e3"),
        ("torch.nn.functional.sigmoid(x)", "sigmoid(x)"),
        ("np.where((x > 0) & (x < 1), x, 0)", "where(x > 0 and x < 1, x, 0)"),
        ("x if 0 < x < 1 else 0", "where(0 < x and x < 1, x, 0)"),
        ("x.clamp(min=0)", "max(x, 0)"),
        ("np.clip(x, 0, 6)", "clamp(x, 0, 6)"),
        ("x.float().sum(dim=-1, keepdim=True)", "sum(fp32(x))"),
        ("(x - x.max(-1)).sum(-1) + max(x, -1)", "sum(x - amax(x)) + max(x, -1)"),
        ("torch.cat([x, y])", "concat(x, y)"),
    ],
)
def test_code_as_people_paste_it(pasted, clean):
    assert structure(pasted) == structure(clean)


@pytest.mark.parametrize(
    ("text", "words", "position"),
    [
        ("1 + tahn(x)", "did you mean 'tanh'", (1, 5)),
        ("y = 2\n   y*x^3", r"\*\*", (2, 7)),
        ("2x", "needs its '\\*'", (1, 1)),
        ("x % 2", "fmod", (1, 3)),
        ("x > 0 ? x : 0", "where", (1, 7)),
        ("exp(x, 2)", "takes 1", (1, 1)),
        ("x\n+ 1", "brackets", (1, 1)),
        ("x.sum(dim=0)", "dim", (1, 11)),
        ("__import__('os').system('true')", "unknown function", (1, 1)),
        ("(lambda: x)()", "function", (1, 1)),
        ("x[0]", "not part of a formula", (1, 1)),
        ("def f(a):\n    return f(a)\nf(x)", "calls itself", (2, 12)),
        ("x*1e99999999", "limited", (1, 3)),
        ("x*9**9**9", "past the limit", (1, 3)),
        ("x + 1/0", "no value", (1, 5)),
        ("sum(x)", "length", (1, 1)),
        ("# nothing", "empty", None),
    ],
)
def test_errors_name_the_cause_and_the_place(text, words, position):
    with pytest.raises(FormulaError, match=words) as refused:
        lower(parse(text), FP16, FP16, Options(), {})
    assert refused.value.position == position


DOUBLING = "".join(f"def f{k + 1}(a):\n    return f{k}(f{k}(f{k}(a)))\n" for k in range(14))


@pytest.mark.parametrize(
    "text",
    [
        "(" * 5000 + "x" + ")" * 5000,
        "-" * 9000 + "x",
        "+".join("x" * 5000),
        "x" + " " * 30_000,
        "y = x\n" + "y = y*y\n" * 1500,
        "y = x\n" + "y = exp(y)\n" * 150,
        f"def f0(a):\n    return a\n{DOUBLING}f14(x)",
    ],
    ids=["brackets", "signs", "chain", "length", "operations", "functions", "expansion"],
)
def test_limits(text):
    with pytest.raises(FormulaError, match=r"limit|too deeply"):
        parse(text)


@pytest.mark.parametrize(
    "text",
    ["x @ w", "torch.cumsum(x, -1)", "F.linear(x, w)", "F.scaled_dot_product_attention(q, k, v)"],
)
def test_a_tensor_program_is_sent_to_compare(text):
    with pytest.raises(FormulaError, match="ulpgate compare"):
        parse(text)


def test_a_lone_surrogate_is_refused_even_in_a_comment():
    with pytest.raises(FormulaError, match="not text"):
        parse("x # \ud800")
