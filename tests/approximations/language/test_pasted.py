"""Pasted text gets its author's meaning, a refusal that says what to write, or a caution."""

import math

import numpy as np
import pytest

from tests.approximations.language.snippets import SNIPPETS, TORCH
from tests.approximations.semantics.test_arithmetic import run
from ulpgate.approximations.errors import FormulaError
from ulpgate.approximations.language.parser import parse, read
from ulpgate.approximations.language.printer import formula_text

X, W = np.float32(np.random.default_rng(0).normal(0, 2, (2, 16))).astype(np.float64)


@pytest.mark.parametrize("text", SNIPPETS, ids=range(len(SNIPPETS)))
def test_snippets_compute_what_their_library_does(text):
    if SNIPPETS[text] is None:
        with pytest.raises(FormulaError, match=r"make each part|between load and store|\"c\""):
            parse(text)
        return
    found = run(text, "fp32", x=X, w=W)
    np.testing.assert_allclose(found, SNIPPETS[text](X, W), rtol=2e-5, atol=1e-6)
    assert run(formula_text(parse(text)), "fp32", x=X, w=W) == found


@pytest.mark.torch
def test_the_torch_snippets_that_are_expressions_agree_with_torch():
    torch = pytest.importorskip("torch")
    names = {"torch": torch, "F": torch.nn.functional, "x": torch.tensor(X), "w": torch.tensor(W)}
    expressions = [text for text in TORCH if "\n" not in text]
    assert len(expressions) == 4
    for text in expressions:
        np.testing.assert_allclose(eval(text, names), TORCH[text](X, W), rtol=1e-6)


@pytest.mark.torch
@pytest.mark.parametrize(
    "text",
    [
        *(f"F.{name}(x)" for name in ("selu", "softsign", "tanhshrink", "relu6", "hardtanh")),
        *(f"torch.{name}(x)" for name in ("sinc", "frac", "logit", "signbit", "nan_to_num")),
        "F.celu(x, 0.5) + F.elu(x, alpha=2) + F.leaky_relu(x, 0.2) + F.threshold(x, 1, 7)",
        "F.normalize(x, dim=-1) + F.rms_norm(x, (16,), w, 1e-6) + F.softplus(x, 2, 1)",
        "torch.max(x, torch.tensor(1)) + x.min(torch.tensor(-1)) + x.max(torch.tensor(0))",
        "F.normalize(x, p=2, dim=-1) + torch.abs(x) % -2 + F.relu(x*1, inplace=True).cpu()",
        "torch.add(x, w, alpha=2) + x.sub(w, alpha=3) + torch.rsub(x, 1) + x.add(other=w)",
        "torch.addcmul(x, x, w, value=0.5) + x.addcdiv(x, w) + torch.logical_xor(x > 0, w > 0)",
        "torch.div(x, w, rounding_mode='trunc') + (9*x).int().div(4, rounding_mode='floor')",
        "torch.lerp(x, w, 0.7) + torch.xlogy(x, w.abs()) + torch.remainder(x, w)",
    ],
)
def test_other_functions_agree_with_torch(text):
    torch = pytest.importorskip("torch")
    names = {"torch": torch, "F": torch.nn.functional, "x": torch.tensor(X), "w": torch.tensor(W)}
    found = run(text, "fp32", x=X, w=W)
    np.testing.assert_allclose(found, eval(text, names).double(), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("text", "x", "expected"),
    [
        ("round(x)", 2.5, 3),
        *((f"{name}.round(x)", 2.5, 2) for name in ("np", "torch", "jnp", "tf.math", "mx")),
        ("x.round()", 2.5, 2),
        ("from numpy import round as r\nr(x)", 2.5, 2),
        ("from torch import *\nround(x)", 2.5, 2),
        ("import numpy as xp\nxp.round(x)", 2.5, 2),
        ("std::round(x) + lax.round(x)", 2.5, 6),
        ("x.max(1) + torch.min(x, 1).values", [2, 5, 3], 7),
        ("m, _ = torch.max(x, dim=-1); m + x.min(-1)[0]", [2, 5, 3], 7),
        ("max(x, 4)", [2, 5], [4, 5]),
        ("torch.max(x, 7 - x)", [2, 5], [5, 5]),
        ("x.where(x > 3, 9)", [2, 5], [9, 5]),
        ("x.clamp(None, 3) + np.clip(x, 4, None)", [2, 5], [6, 8]),
        ("np.var(x) + var(x) + x.var(axis=-1)", [1, 3], 3),
        ("torch.var(x) + x.var(dim=-1) + np.var(x, ddof=1)", [1, 3], 6),
        ("x.var(-1, unbiased=False) + torch.var(x, False)", [1, 3], 2),
        ("x.shape[-1] + len(x) + x.size(-1) + x.numel() + 0*x.sum()", [1, 3], 8),
        ("tl.maximum(x, 1)", math.nan, 1),
        ("torch.sign(x)", math.nan, 0),
        ("np.mod(x, 3) + torch.remainder(x, -3)", -1, 1),
        ("x*FLT_EPSILON*FLT_MAX/M_SQRT2*M_SQRT1_2", 1, (2 - 2.0**-23) * 2.0**103),
        ("x + finfo(x.dtype).eps + np.finfo(np.float16).max*0", 1, 1 + 2.0**-23),
        ("y: fp16 = x*x\ny", 300, math.inf),
        ("def f(x: torch.float16) -> torch.Tensor:\n    return x", 2049, 2048),
        ("eps: float = 0.5\nx + eps", 1, 1.5),
        ("def f(x, k=3, *, b=None):\n    return x*k if b is None else b", 2, 6),
        ("(x.astype(float) + 2**-40) - x", 1, 2.0**-40),
        ("if x < 0:\n    x = -x\nx + 1", -2, 3),
        ("if x > 0:\n\ty = 1\nelif x < -1:\n\ty = 2\nelse:\n\ty = 3", -0.5, 3),
        ("y = 5*x\nif x > 0:\n    y = x", -1, -5),
        (
            "def f(x):\n  for k in range(3):\n    if x < k:\n      return k\n  return 9",
            1,
            2,
        ),
        ("c = [1, 2, 3]\nsum(a*x**k for k, a in enumerate(c)) + c[-1]", 2, 20),
        ("p = 0\nfor a in reversed((1, 2, 3)[:2]): p = p*x + a\np", 5, 11),
        ("f = lambda a: a*a\nf(f(x))", 2, 16),
        ("var = x*x; std = sqrt(var); sign = 2; std*sign", -3, 6),
        ("x*self.y", 3, 6),
        ("```python\r\n>>> def f(x):\r\n...     return \u2212x\r\n```\r\n", 3, -3),
        ("static_cast<int>(x)", 2.5, 2),
        ("torch.pow(input=x, exponent=3) + np.clip(x, a_min=3, a_max=None)", 2, 11),
        ("x*tf.float16.max + 0*np.finfo(x).eps + math.log(x, 2)", 1, 65504),
        ("y = x*x\n-y + 1", 2, -3),
        ("x + [0, -inf]", [1, 1], [1, -math.inf]),
        ("copysign(x, [-0.0, 0.0])", [1, 1], [-1, 1]),
        ("fp32_from_bits(bits(x) + 8*(x == 1.5))", 1.5, 1.5 + 2.0**-20),
        ("fp32_from_bits(bits(x) - where(x > 1, 0x800001, 0))", 4, 2 - 2.0**-23),
        ("fp32_from_bits(bits(x) | (x > 0) << 31)", 2, -2),
        ("fp32_from_bits([0x3f800001, 0][x > 9])", 2, 1 + 2.0**-23),
        ("fp32_from_bits(0x3f800001*(x > 0))", 2, 1 + 2.0**-23),
        ("(int32(x) + (x > 0)) - int32(x)", 2.0**30, 1),
        ("(int32(x) + (x > 0))*0.5", 2, 1.5),
        ("-(int32(x) + (x > 0))/2", 2, -1.5),
        ("int32(x)/(1 + (x > 0)) + sqrt(int32(x) + (x > 0))", 3, 3.5),
        ("mean(int32(x)*(x > 0))", [-1, 3], 1.5),
        ("mx.var(x, -1, True) + tf.math.reduce_variance(x, -1, True)", [1, 3], 2),
        ("np.nan_to_num(x, True) + torch.nan_to_num(x, 5)", math.nan, 5),
        ("nn.functional.gelu(x) + triton_helpers.maximum(x, 1)", 0, 1),
        ("(x > 0)/2 + 0.5*(x > 1)", 2, 1),
    ],
)
def test_meanings(text, x, expected):
    found = run(text, "fp32", x=x, y=2)
    assert found == (pytest.approx(expected, rel=3e-7) if "FLT" in text else expected)


@pytest.mark.parametrize(
    "name", ["var", "std", "sign", "gelu", "softplus", "dot", "bits", "mx", "float", "double"]
)
def test_a_new_functions_name_is_still_a_variable(name):
    assert parse(f"x*{name}").variables == ("x", name)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("torch.max(x, 0)", "maximum"),
        ("np.max(x, y)", "axis"),
        ("tl.sum(x, 0) + tl.sum(x, 1)", "one axis"),
        ("x.float().var(axis=-1)", "correction=1 or ddof=0"),
        ("x.var()", "correction=1 or ddof=0"),
        ("x[:, None]*y", "rows are not indexed"),
        ("x.unsqueeze(-1)", "keeps its shape"),
        ("x*(2^10)", r"'\*\*'"),
        ("x*2.0f // scale", "comments"),
        ("x.to(dtype)", "x.dtype"),
        ("x.astype('i8')", "one format"),
        ("x.mul_(2) + x", "in place"),
        ("x.float().neg_() + x", "in place"),
        ("x > 0.0f == y > 0.0f", "do not in C"),
        ("K.exp(x)", "not a known library"),
        ("nn.gelu(x)", "gelu_tanh"),
        ("F.gelu(x, approximate='fast')", "'fast'"),
        ("fp16_from_bits(bits(x) + 0*x)", "needs an integer"),
        ("z = x*2\n    - y", "several lines"),
        ("x*M_SQRT3", "not a known constant"),
        ("convert<float>(x)", "is a type"),
        ("std::numeric_limits<float>::max()*x", '"c"'),
        ("nn.SiLU()(x)", "is a module"),
        ("torch.round(x, decimals=2)", "decimals"),
        ("torch.div(x, y, rounding_mode='up')", "'up'"),
        ("np.maximum(x, 0, y)", "`out`"),
        ("K.maximum(x, 0)", "not a known library"),
        ("(float) -x", "is a type"),
        ("2*(half) + x", "is a type"),
        ("F.rms_norm(x, (2,))", "eps"),
        ("x @ y", "dot"),
        ("cumsum(x)", "ulpgate compare"),
        ("dott(x, x)", "did you mean 'dot'"),
        ("gel(x)", "did you mean 'gelu'"),
        ("zeta(x)", "define it with def"),
        ("x*FLT_MAXX", "did you mean 'FLT_MAX'"),
        ("while x > 1:\n    x = x/2\nx", "fixed number"),
        ("s = 0\nfor v in x:\n    s += v\ns", r"sum\("),
        ("if x > 0:\n    y = 1\ny + x", "only one branch"),
        ("def f(x):\n    y = 2*x\n    if x > 0:\n        return y", "returns nothing"),
        ("x[x < 0] = 0\nx", "where"),
        ("self.eps + eps", "one variable"),
        ("float t = x*x; return t;", '"c"'),
        ("__device__ half f(half x) {\n  return x;\n}", '"cuda"'),
        ("for k in range(10**9):\n    x += 1\nx", "limited"),
    ],
)
def test_refusals_say_what_to_write(text, words):
    with pytest.raises(FormulaError, match=words):
        run(text, x=[1, 2], y=[3, 4])


@pytest.mark.parametrize("text", ["x/255.0", "x*1e3", "x*(2.0*3)", "np.true_divide(x, 2)"])
def test_a_float_beside_an_integer_is_refused(text):
    with pytest.raises(FormulaError, match="convert"):
        run(text, "uint8", x=1)


@pytest.mark.parametrize(
    ("text", "dialect", "caution"),
    [
        ("np.exp(x).sum()", "numpy", None),
        ("round(np.abs(x))", "numpy", "to even"),
        ("x*torch.tensor(1e4, dtype=torch.float32)", "torch", "no dimensions"),
        ("F.silu(x, inplace=True)", "torch", "as it was"),
        ("expf(x)*(-1/(1 + 2))", "c", "integer in C"),
        ("x.pow(2)", "torch", None),
        ("F.relu(x)", "torch", None),
        ("expf(x)*0.5f + 0x1.8p3f", "c", None),
        ("expf(0.5*x)", "c", "`0.5` is a double"),
        ("x*M_PI", "c", "`M_PI` is a double"),
        ("1/2*x*1.0f", "c", "integer in C"),
        ("@torch.no_grad()\ndef f(x):\n    return x", "torch", None),
        ("@torch.compile\ndef f(x):\n    return x", "torch", "torch.compile"),
        ("@njit(fastmath=True)\ndef f(x):\n    return x", None, "fastmath"),
        ("with torch.autocast('cuda'):\n    y = x\ny", "torch", "autocast"),
        ("y: NDArray[np.float16] = x*x\ny", "numpy", "converts nothing"),
        ("y: int = x*x\ny", None, "converts nothing"),
        ("def f(x: float, k: int = 2) -> np.ndarray:\n    return k*x", "numpy", None),
        ("e**x", None, "exp("),
        ("2*PI*x", None, "is a variable"),
        ("x or 1e-6", None, "1 or 0"),
        ("y = x; y += torch.exp(x); x*y", "torch", "in place"),
    ],
)
def test_dialects_and_cautions(text, dialect, caution):
    reading = read(text)
    assert reading.dialect == dialect
    assert [caution in sentence for sentence in reading.cautions] == [True] * bool(caution)


@pytest.mark.parametrize(
    ("make", "limit"),
    [
        (lambda count: "x" + " + 1" * count, 200),
        (lambda count: "x" + ".abs()" * count, 200),
        (lambda count: "-" * count + "x", 200),
        (lambda count: "abs(" * count + "x" + ")" * count, 100),
        (lambda count: "x*0." + "3" * count, 1000),
        (lambda count: "x*1." + "3" * count, 999),
        (lambda count: f"x*1e-{count}", 1000),
        (lambda count: "x = x*x\n" * count, 1000),
        (lambda count: "x = exp(x)\n" * count, 100),
    ],
)
def test_a_limit_admits_its_stated_value(make, limit):
    assert not math.isnan(run(make(limit), x=1))
    with pytest.raises(FormulaError, match="limit"):
        parse(make(limit + 1))


@pytest.mark.parametrize("dtype", ["fp8e4m3fn", "fp8e4m3fnuz", "fp8e5m2fnuz", "fp8e5m2"])
def test_numbers_are_finite_also_in_a_format_without_infinities(dtype):
    found = run("4*isnan(x) + 2*isinf(x) + isfinite(x)", dtype, x=[0, -3, math.nan])
    assert found == [1, 1, 4]


def test_a_long_list_of_weights_is_outside_the_limit_on_characters():
    weights = np.float32([-0.0, -np.inf, 2, *np.random.default_rng(1).normal(size=4093)])
    text = formula_text(parse(f"x*{weights.tolist()}"))
    assert len(text) > 50_000
    assert repr(run(text, "fp32", x=[1] * 4096)) == repr(weights.tolist())
    with pytest.raises(FormulaError, match="1,024 entries"):
        parse(f"{weights.tolist()}[x]")
    assert run(f"{list(range(-99, 99))}[int32(x)]", x=3) == -96


@pytest.mark.parametrize(
    ("setup", "meaning"),
    [("if fast: k = 3", "x*3"), ("if not fast: k = 3", "x*2"), ("for k in sizes: pass", "x*k")],
)
def test_a_class_follows_its_setup_or_leaves_a_variable(setup, meaning):
    text = f"""class Scale:
    def __init__(self, fast=True):
        k = 2
        {setup}
        self.k = k
    def forward(self, x):
        return times(x, self.k)
def times(a, b):
    return a*b"""
    assert formula_text(read(text).graph) == formula_text(read(meaning).graph)
