import inspect
import math

import gmpy2
import numpy as np
import pytest

from tests.judging import judged
from ulpgate import RequestError
from ulpgate.approximations.semantics.interpreter import interpret
from ulpgate.plan.planner import make_plan
from ulpgate.plan.preparation import prepared
from ulpgate.programs.torch import rules as pytorch_rules
from ulpgate.schema.arrays import as_numpy
from ulpgate.schema.request import read_request

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.torch
F, nn = torch.nn.functional, torch.nn
NAMED_ALIKE = [name for name in pytorch_rules._SAME_NAME.split() if name[:2] not in ("is", "cb")]
ALL_FP16 = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
ALL_FP16[np.isnan(ALL_FP16)] = np.nan  # a formula's NaN has no payload


def side_of(function, dtype="fp16", **fields):
    case = make_plan(read_request({"candidate": function, "dtype": dtype, **fields})).cases[0]
    return case, prepared(case, "cpu")[0].sides[0]


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(at for at, line in enumerate(lines) if text in line)


def my_silu(x):
    denominator = 1 + torch.exp(-x)
    return x / denominator


class RMSNorm(nn.Module):
    def __init__(self, weight, wide):
        super().__init__()
        self.weight, self.wide, self.eps = nn.Parameter(weight), wide, 1e-6

    def forward(self, hidden):
        x = hidden.float() if self.wide else hidden
        scale = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)
        return self.weight * (x * scale).to(hidden.dtype)


def in_place(x):
    y = x.clone()
    y.mul_(2).add_(x, alpha=3)
    y.view(-1).clamp_(max=9)
    y[x < -5] = 1
    return torch.exp(y, out=y)


def in_inference_mode(x):
    with torch.inference_mode():
        return x.float().square().reshape(-1).to(x.dtype)


def gradient(x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(torch.tanh(x), x, torch.ones_like(x))[0]


def by_bits(x):
    return ((x.view(torch.int16) >> 1) + 0x1E00).view(torch.float16)


def by_masks(x):
    y, positive = torch.empty_like(x), x >= 0
    y[positive] = 1 / (1 + torch.exp(-x[positive]))
    y[~positive] = x[~positive].exp()
    return y


def by_table(x):
    return torch.linspace(0, 1, 16, dtype=x.dtype)[x.nan_to_num().clamp(-16, 15).long()]


def keeps_statistics(x):
    keeps_statistics.largest = x.abs().max()
    return x * x


def assert_agrees(function, inputs, reference=None, **fields):
    _, side = side_of(
        function,
        points={name: torch.ones(1, 8) for name in inputs},
        reference=reference or " + ".join(inputs),
        **fields,
    )
    assert side.lowered, side.notes
    with np.errstate(all="ignore"):
        real, traced = side.run(inputs), interpret(side.lowered, inputs)[-1]
        np.testing.assert_allclose(traced, real, rtol=2.0**-9, atol=2.0**-20)


@pytest.mark.parametrize(
    "function",
    [
        *(getattr(torch, name) for name in NAMED_ALIKE),
        *(torch.round, torch.sign, torch.neg, torch.reciprocal, torch.frac, torch.nan_to_num),
        *(F.relu, F.silu, F.mish, F.softplus, F.logsigmoid, F.elu, F.hardswish, nn.PReLU()),
        *(in_place, in_inference_mode, gradient, by_bits, by_masks, by_table, keeps_statistics),
        nn.SiLU(inplace=True),
        nn.Sequential(nn.Tanh(), nn.Dropout()).eval(),
        lambda x: 1 / x - 3 + x / 100000.0,
        lambda x: x * (x > 0.3) + (x.signbit() ^ (x < -2)) + ((x > 1) + (x > 2)),
        lambda x: x.masked_fill((x > 1) & ~(x >= 5), -math.inf).clamp(min=-2),
        lambda x: torch.where(x.isfinite(), x / torch.tensor(2.0).sqrt(), 0.1),
        lambda x: (x.double() * 1e30 * 1e30).sqrt().div(1e30).half(),
        lambda x: (x.nan_to_num() * 10).round().clamp(-128, 127).to(torch.int8).half() * 0.1,
    ],
)  # fmt: skip
def test_a_trace_computes_what_pytorch_does_on_all_of_fp16(function):
    assert_agrees(function, {"x": ALL_FP16})


@pytest.mark.parametrize(
    "function",
    [
        *(getattr(torch, name) for name in pytorch_rules._SAME_NAME_OF_TWO.split()),
        *(torch.maximum, torch.minimum, torch.remainder, torch.rsub, torch.clamp_min),
        lambda x, y: y,
    ],
)
def test_a_trace_of_two_variables_does_too(function):
    values = np.array([0, -0.0, 0.5, -0.5, 1, -3, 7.25, 60000, -1e-7, np.inf, -np.inf, np.nan])
    x, y = (axis.ravel() for axis in np.meshgrid(*[values.astype(np.float16).astype("f")] * 2))
    if function in (torch.remainder, torch.fmod):  # PyTorch's vector code takes a rounded quotient
        x, y = (axis[(abs(x) < 100) & (abs(y) > 0.1)] for axis in (x, y))
    assert_agrees(function, {"x": x, "y": y})


@pytest.mark.parametrize(
    "function",
    [
        *(nn.LayerNorm(8), nn.GroupNorm(1, 8), nn.Softmax(-1)),
        lambda x: x.float().log_softmax(-1).half(),
        lambda x: (x + torch.tensor([0, -math.inf] * 4).half()).softmax(-1),
        RMSNorm(torch.linspace(-1, 2, 8), wide=True),
        lambda x: x - x.max(-1, keepdim=True).values + x.var(1, keepdim=True),
        lambda x: F.normalize(x.unsqueeze(1), dim=2).flatten(1),
        lambda x: x * (1 + torch.linspace(0, 1, 8).half()).expand_as(x),
    ],
)
def test_a_trace_of_rows_does_too(function):
    rows = np.random.default_rng(0).normal(0, 3, (50, 8)).astype(np.float16).astype(np.float32)
    assert_agrees(function, {"x": rows}, length=8)


def test_a_rewrite_is_judged_with_nothing_retyped_and_blamed_by_its_line():
    result = judged(my_silu, baseline=F.silu)
    witness = result.witnesses[0]
    x = gmpy2.mpfr(witness.inputs["x"], 200)
    assert result.verdict == "unsafe"
    assert float(witness.reference) == pytest.approx(float(x / (1 + gmpy2.exp(-x))), rel=1e-12)
    assert (witness.cause, witness.culprit) == ("overflow", "torch.exp(-x)")
    assert witness.line == line_of(my_silu, "torch.exp")
    steps = ["-x", "torch.exp(-x)", "1 + torch.exp(-x)", "x / denominator"]
    assert [step.text for step in witness.trace] == steps
    again = judged("x/(1 + exp(-x))", reference=result.request["reference"])
    assert again.candidate.violations == result.candidate.violations


def test_a_traced_function_is_repaired():
    result = judged(my_silu, baseline=F.silu, repair=True, ranges={"x": [-20, -8]})
    assert result.repairs
    assert judged(result.repairs[0].candidate, reference="x*sigmoid(x)").verdict == "safe"


def test_modules_are_judged_with_their_own_weights():
    weight = torch.linspace(0.5, 1.5, 16)
    fields = {"baseline": RMSNorm(weight, wide=True), "length": 16, "samples": 256}
    narrow = judged(RMSNorm(weight, wide=False), **fields)
    assert narrow.verdict == "unsafe"
    assert "x.pow(2)" in [witness.culprit for witness in narrow.witnesses]
    assert "with its weights in fp16" in narrow.summary
    assert fields["baseline"].weight.dtype == torch.float32
    assert judged(RMSNorm(weight, wide=True), **fields).regressions == 0
    one_off = weight.index_fill(0, torch.tensor(11), 1.25)
    assert judged(RMSNorm(one_off, wide=True), **fields).verdict == "unsafe"


@pytest.mark.parametrize(
    ("candidate", "baseline", "fields", "variables"),
    [
        (F.silu, None, {}, ("x",)),
        (lambda h: h, F.silu, {}, ("h",)),
        (lambda h: h, F.silu, {"ranges": {"x": [0, 1]}}, ("x",)),
        (lambda gate, up: gate * up, torch.mul, {"ranges": {"up": [0, 1]}}, ("gate", "up")),
        ("t*t", torch.square, {}, ("t",)),
        (lambda used, unused: used, None, {}, ("unused", "used")),
        (nn.Softmax(-1), None, {"points": {"scores": torch.ones(2, 3, 4)}}, ("scores",)),
    ],
)
def test_variables_are_named_as_the_user_names_them(candidate, baseline, fields, variables):
    case, _ = side_of(candidate, baseline=baseline, **fields)
    assert case.variables == variables


def test_arguments_keep_their_order_without_a_reference():
    result = judged(lambda p, q: q - p, baseline=lambda a, b: b - a, samples=300)
    assert (result.verdict, result.differences) == ("likely_safe", 0)


def catches(x):
    try:
        return x if x.isnan().any() else 2 * x
    except Exception:
        return x


def knows_it_is_traced(x: torch.Tensor):
    return x * (2 if torch.utils._python_dispatch.is_in_torch_dispatch_mode() else 3)


@torch.library.custom_op("ulpgate_test::exp", mutates_args=())
def own_exp(x: torch.Tensor) -> torch.Tensor:
    return x.exp().clamp(min=2.0**-24)


def test_a_custom_operator_is_traced_by_its_body_and_not_by_its_name():
    assert_agrees(own_exp, {"x": ALL_FP16})


def writes_a_part(x):
    y = (x > 1000).to(x.dtype)
    y[0] = 0
    return y


@pytest.mark.parametrize(
    ("function", "length", "cause"),
    [
        (lambda x: x if x[0] > 1e4 else x * 2, None, r"x\[0\] > 1e4"),
        (lambda x: x * 2 if max(x.tolist()) < 1e4 else x, None, "takes the values out"),
        (lambda x: x + len(x.nonzero()), None, "picks elements out"),
        (lambda x: x + x[x > 1e4].sum(), None, "does not reduce"),
        (lambda x: x + 0 * torch.rand_like(x), None, "random"),
        (lambda x: x - x.mean(), None, "give `length`"),
        (torch.lgamma, None, "prims::lgamma"),
        (lambda x: x / len(x), 128, "disagrees"),
        (lambda x: torch.stack([x, -x], -1).amax(-1), None, "a row out of single values"),
        (catches, None, "x.isnan"),
        (knows_it_is_traced, None, "its trace disagrees with it"),
        (writes_a_part, None, r"`y\[0\]`.* a part"),
        (lambda x: x - x.amax(0), 13, "mixes inputs"),
        (lambda x: x - x[:1], 13, "mixes inputs"),
        (nn.Dropout(), None, r"\.eval\(\)"),
        (lambda x: x[:, :4] * x[:, 4:], 8, "part of a row"),
        (lambda x: x * x.max(-1, keepdim=True).indices, 8, "index"),
    ],
)
def test_what_cannot_be_traced_asks_for_a_reference(function, length, cause):
    with pytest.raises(RequestError, match=cause):
        side_of(function, length=length)


@pytest.mark.parametrize("candidate", [torch.cos, "cos(x)"])
def test_a_candidate_is_never_its_own_reference_beside_a_baseline(candidate):
    with pytest.raises(RequestError, match="needs a reference formula"):
        judged(candidate, baseline=torch.lgamma)


@pytest.mark.parametrize(
    ("function", "length", "cause"),
    [
        (nn.GELU, None, "is a class"),
        (nn.LayerNorm(8), None, "a `length` of 8"),
        (nn.Dropout(0.1), None, r"repeatable.*\.eval"),
        (nn.Dropout(0.1), 8, r"repeatable.*\.eval"),
        (lambda x: x - x.mean(0), 8, "independent of the other rows"),
        (torch.frexp, None, "pick one"),
    ],
)
def test_a_slip_is_named_though_there_is_a_reference(function, length, cause):
    with pytest.raises(RequestError, match=cause):
        side_of(function, length=length, reference="x")


def test_a_function_that_takes_only_its_range_is_traced():
    table = torch.tensor([1.0, 2, 4, 8]).half()
    _, side = side_of(lambda x: table[x.long()], ranges={"x": [0, 3]})
    assert interpret(side.lowered, {"x": np.array([0.5, 2.5])})[-1].ravel().tolist() == [1, 4]


def test_overwriting_the_input_is_told_of():
    assert "overwrites its input 'x'" in " ".join(side_of(nn.ReLU(inplace=True))[1].notes)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_is_traced():
    assert_agrees(torch.jit.script(my_silu), {"x": ALL_FP16})


def test_weights_may_be_as_long_as_a_model_has_them():
    weight = torch.linspace(0.5, 1.5, 8192).half()
    _, side = side_of(RMSNorm(weight, wide=True), length=8192)
    assert interpret(side.lowered, {"hidden": np.full((1, 8192), 3)})[-1].tolist() == [
        weight.tolist()
    ]


def test_a_wrong_graph_is_not_blamed():
    result = judged(knows_it_is_traced, reference="2*x", ranges={"x": [1, 2]})
    assert (result.verdict, result.witnesses[0].trace) == ("unsafe", [])
    assert "could not be traced" in result.summary


def test_a_graph_that_is_wrong_only_at_the_witness_is_not_blamed():
    def wrong_in_one_place(x):
        is_traced = torch.utils._python_dispatch.is_in_torch_dispatch_mode()
        return x * 2 if is_traced else torch.where(x == 3, 7, x * 2)

    witness = judged(wrong_in_one_place, ranges={"x": [2, 4]}).witnesses[0]
    assert (witness.inputs, witness.trace) == ({"x": 3}, [])


def test_a_function_keeps_its_flushing_and_is_caught_at_it():
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor cannot flush")
    try:
        result = judged(lambda x: x * 3, "fp32", ranges={"x": [2.0**-140, 2.0**-139]})
    finally:
        torch.set_flush_denormal(False)
    assert (result.verdict, result.candidate.underflow) == ("unsafe", 513)


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2fnuz"])
def test_eight_bit_tensors_are_read(name):
    values = as_numpy(torch.tensor([0.5, -3]).to(getattr(torch, name)))
    assert (values.dtype.name, values.tolist()) == (name, [0.5, -3])
