"""`ulpgate.compare`: sound programs pass, planted faults fail, and the report says why."""

import inspect
import math
import runpy
import sys
from functools import partial

import pytest

import ulpgate
from ulpgate import RequestError, compare

pytestmark = pytest.mark.torch
torch = pytest.importorskip("torch")
programs = pytest.importorskip("tests.ulpgate.tensors.programs")
F, nn = torch.nn.functional, torch.nn
HALF, BRAIN, SINGLE, normal = programs.HALF, programs.BRAIN, programs.SINGLE, programs.normal
BROKEN = programs.broken_programs()
RANKS = [None, "minor", "edge", "major", "critical"]


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(at for at, line in enumerate(lines) if text in line)


@pytest.mark.parametrize("dtype", [HALF, BRAIN, SINGLE], ids=str)
@pytest.mark.parametrize("name", programs.sound_programs(HALF))
def test_a_sound_program_passes(name, dtype):
    report = compare(*programs.sound_programs(dtype)[name], trials=100)
    assert (report.verdict, report.warnings) == ("likely_safe", []), report.headline


@pytest.mark.parametrize("name", BROKEN)
def test_a_planted_fault_fails(name):
    least, *case = BROKEN[name]
    report = compare(*case, stop_early=True, fail_on=least)
    assert RANKS.index(report.severity) >= RANKS.index(least), report.headline
    assert len(report.headline) <= 140


@pytest.mark.parametrize("seed", range(1, 4))
def test_the_order_of_a_sum_never_matters_and_its_format_always_does(seed):
    args = normal(HALF, (80, 256), seed=seed)
    assert compare(programs.strided_sum, programs.row_sum, args, seed=seed).verdict == "likely_safe"
    narrow = partial(programs.strided_sum, accumulator=HALF)
    with pytest.raises(AssertionError, match="total"):
        ulpgate.assert_close(narrow, programs.row_sum, args, seed=seed)


def unnormalised_attention(q, k, v):
    scores = q.float() @ k.float().mT / math.sqrt(q.shape[-1])
    p = (scores - scores.amax(-1, keepdim=True)).exp().to(v.dtype)
    mixed = p @ v
    return (mixed / p.float().sum(-1, keepdim=True)).to(v.dtype)


def test_a_failure_is_shrunk_blamed_and_reproduced():
    args = normal(HALF, (2, 4, 32), (2, 256, 32), (2, 256, 32))
    report = compare(unnormalised_attention, F.scaled_dot_product_attention, args, vary=["v"])
    witness, line = report.witnesses[0], line_of(unnormalised_attention, "p @ v")
    assert report.headline.startswith("critical: infinite once `v` is shifted by ")
    assert report.headline.endswith(f"because `p @ v` overflows in fp16 (line {line}).")
    assert (witness.cause, witness.culprit, witness.line) == ("overflow", "p @ v", line)
    q, k, v = witness.args()
    assert q.numel() + k.numel() < args[0].numel() + args[1].numel()
    assert unnormalised_attention(q, k, v)[tuple(witness.index)].isinf()
    assert F.scaled_dot_product_attention(q, k, v).isfinite().all()
    assert ulpgate.evaluate(**witness.request).results[0].witnesses[0].cause == "overflow"
    assert math.inf in (ratio for row in witness.error_map.ratios for ratio in row)
    assert (witness.error_map.rows, witness.error_map.columns) == (2 * 4, 32)


def one_pass_variance(x):
    mean = x.mean(-1)
    return (x * x).mean(-1) - mean * mean


def test_a_cancellation_is_blamed_and_its_row_goes_to_the_exhaustive_engine():
    report = compare(one_pass_variance, lambda x: x.var(-1, correction=0), normal(SINGLE, (70, 64)))
    witness = report.witnesses[0]
    assert witness.culprit == "(x * x).mean(-1) - mean * mean"
    assert "magnifies the rounding of" in witness.reason
    assert ulpgate.evaluate(**witness.request).results[0].witnesses[0].cause == "cancellation"


def test_a_pole_that_only_an_underflow_reaches_is_blamed():
    report = compare(
        lambda x: x.softmax(-1).log(), lambda x: x.log_softmax(-1), normal(HALF, (4, 9))
    )
    assert report.witnesses[0].reason == "`x.softmax(-1).log()` becomes infinite"


def test_a_candidate_may_be_more_careful_than_fp64():
    def slope(x):
        return x.sigmoid() * (1 - x.sigmoid())

    def careful(x):
        return x.sigmoid() * (-x).sigmoid()

    args = normal(SINGLE, (4, 9))
    assert compare(careful, slope, args, ranges={"x": [-60, 60]}).verdict == "likely_safe"
    assert compare(torch.zeros_like, lambda x: x * 1e-25, args, trials=9).verdict == "unsafe"


def test_figures_are_those_of_the_example():
    """Scaling by 1.01 gives errors of r/100, which is 40 dB."""
    (x,) = normal(torch.float64, (50, 50))
    output = compare(lambda x: x * 1.01, torch.clone, (x,), trials=1).outputs[0]
    figures = output.candidate
    assert (figures.sqnr_db, figures.bias) == pytest.approx((40, 0.01))
    assert figures.rms_error == pytest.approx(x.square().mean().sqrt().item() / 100)
    assert figures.max_error == pytest.approx(x.abs().max().item() / 100)
    assert (output.baseline.rms_error, output.baseline.sqnr_db) == (0, math.inf)


def test_precision_accepts_a_rounding_and_no_more():
    args = normal(SINGLE, (16, 64), (64, 24))

    def rounded(bits):
        def cut(x):
            fractions, exponents = torch.frexp(x)
            return torch.ldexp((fractions * 2**bits).round() / 2**bits, exponents)

        return lambda a, b: cut(a) @ cut(b)

    def verdict(bits, **options):
        return compare(rounded(bits), torch.matmul, args, trials=40, **options).verdict

    found = verdict(11), verdict(11, precision="tf32"), verdict(6, precision="tf32")
    assert found == ("unsafe", "likely_safe", "unsafe")


def test_a_truncating_store_is_biased():
    def truncated(x):
        return (F.silu(x.float()).view(torch.int32) >> 16).short().view(BRAIN)

    report = compare(truncated, F.silu, normal(BRAIN, (32, 256)), trials=1)
    assert (report.severity, report.witnesses[0].cause) == ("minor", "bias")


def test_the_reference_sees_its_own_dtypes_and_rounds_nowhere():
    def baseline(x):
        assert x.dtype == (x + 1).dtype == HALF
        sign = (x.view(torch.int16) >> 15) | 1
        return ((x + 1024) - 1024).half() * sign + torch.finfo(x.dtype).eps

    output = compare(lambda x: x.abs() + 2**-10, baseline, normal(HALF, (64,)), trials=1).outputs[0]
    assert output.candidate.max_error <= 2**-10 < 0.1 < output.baseline.max_error


def test_vary_and_ranges_keep_trials_inside():
    seen = []

    def candidate(x, scale):
        seen.append((x.min().item(), x.max().item(), scale.tolist()))
        return x * scale

    args = torch.full((9,), 0.2, dtype=BRAIN), torch.tensor(3.0, dtype=BRAIN)
    compare(candidate, torch.mul, args, vary=[0], ranges={"x": [0.1, 0.3]}, trials=60)
    lows, highs, scales = zip(*seen, strict=True)
    assert 0.1 <= min(lows) < 0.11
    assert 0.29 < max(highs) <= 0.3
    assert set(scales) == {3}


def test_nested_arguments_keywords_and_unknown_formats_pass_through():
    packed = torch.arange(16, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)

    def program(inputs, *, codes, gain=1):
        return {"sum": inputs["a"] + inputs["b"][0] * gain, "more": (codes.clone(), 2.5, None)}

    a, b = normal(HALF, (6, 5), (6, 5))
    options = {"kwargs": {"codes": packed, "gain": 2}, "trials": 40}
    report = compare(program, program, ({"a": a, "b": [b]},), **options)
    names = [output.name for output in report.outputs]
    assert names == ["output['sum']", "output['more'][0]", "output['more'][1]"]
    assert report.verdict == "likely_safe"


def test_overwriting_an_input_is_a_warning_and_reaches_no_other_call():
    (x,) = normal(HALF, (8, 8))
    before = x.clone()
    report = compare(torch.relu_, torch.relu, (x,), trials=30)
    assert (report.verdict, report.warnings[0].code) == ("likely_safe", "overwrites_input")
    assert torch.equal(x, before)


class Norm(nn.Module):
    def __init__(self, uses_weight=True):
        super().__init__()
        self.gain, self.uses_weight = nn.Parameter(torch.zeros(32)), uses_weight

    def forward(self, x):
        normed = x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
        return normed * self.gain if self.uses_weight else normed


@pytest.mark.parametrize("wrap", [lambda module: module, lambda module: lambda x: module(x)])
@pytest.mark.parametrize(("uses_weight", "severity"), [(True, None), (False, "critical")])
def test_parameters_are_copied_across_and_varied(wrap, uses_weight, severity):
    candidate, baseline = Norm(uses_weight), nn.RMSNorm(32, eps=1e-6)
    report = compare(wrap(candidate), wrap(baseline), normal(SINGLE, (8, 32)), trials=50)
    assert report.severity == severity
    assert (candidate.gain.tolist(), baseline.weight.tolist()) == ([0] * 32, [1] * 32)


@pytest.mark.parametrize(("share", "severity"), [(1, None), (0, "critical")])
def test_a_new_norms_statistics_are_varied(share, severity):
    class Folded(nn.BatchNorm1d):
        def forward(self, x):
            scale = self.weight * (self.running_var + self.eps).rsqrt()
            return (x - share * self.running_mean) * scale + self.bias

    sides = {"candidate": Folded(8).eval(), "baseline": nn.BatchNorm1d(8).eval()}
    report = compare(**sides, args=normal(SINGLE, (20, 8)), backward=True, trials=50)
    assert (report.severity, report.warnings) == (severity, [])
    swept = ulpgate.evaluate(**sides, dtype="fp32", length=8, samples=64, ranges={"x": [-4, 4]})
    assert (swept.severity == "critical") == bool(severity)


@pytest.mark.parametrize(
    ("correction", "momentum", "output"),
    [(1, 0.1, None), (0, 0.1, "running_var"), (1, 0, "running_mean")],
)
def test_statistics_that_training_updates_are_outputs(correction, momentum, output):
    class Norm(nn.BatchNorm1d):
        def forward(self, x):
            self.running_mean.lerp_(x.mean(0), momentum)
            self.running_var.lerp_(x.var(0, correction=correction), 0.1)
            return F.batch_norm(x, None, None, self.weight, self.bias, training=True)

    baseline = nn.BatchNorm1d(8)
    report = compare(Norm(8), baseline, normal(SINGLE, (20, 8)), trials=50)
    assert {one.name for one in report.outputs if one.severity} == {output} - {None}
    assert not baseline.running_mean.any()


def test_outputs_of_several_ranks_have_gradients():
    def both(x):
        return x.softmax(-1), x.logsumexp(-1), x.sum()

    assert compare(both, both, normal(SINGLE, (6, 10)), backward=True).verdict == "likely_safe"


def test_a_light_example_is_judged_at_its_own_size_whatever_its_work(monkeypatch):
    monkeypatch.setattr("ulpgate.tensors.search._OWN_WORK", 1)

    def wrong_when_whole(x):
        return x * (x.shape != (600, 700))

    report = compare(wrong_when_whole, torch.clone, normal(SINGLE, (600, 700)), trials=8)
    assert report.severity == "critical"


def test_a_headline_gives_the_figures_of_the_trial_that_it_names():
    x = torch.ones(8, 64)
    report = compare(lambda x: 2 * x.sum(-1), lambda x: x.sum(-1), x, vary=[])
    assert report.headline.startswith("critical: 128 for 64 on the example")
    assert report.witnesses[0].shapes == {"x": [1, 1]}


def test_the_luck_of_the_baseline_does_not_decide():
    class Softmax(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(weights := x.softmax(-1))
            return weights

        @staticmethod
        def backward(context, given):
            (weights,) = context.saved_tensors
            return weights * (given - (given * weights).sum(-1, keepdim=True))

    args = normal(SINGLE, (12, 96), seed=5)
    report = compare(Softmax.apply, lambda x: x.softmax(-1), args, backward=True)
    assert report.verdict == "likely_safe", report.headline


def test_a_function_may_borrow_the_baselines_parameters():
    layer, args = nn.Linear(16, 8), normal(SINGLE, (4, 16))
    report = compare(
        lambda x: x @ layer.weight.T + layer.bias, layer, args, backward=True, trials=50
    )
    assert (report.verdict, report.warnings, layer.weight.grad) == ("likely_safe", [], None)
    assert "gradient of weight" in [output.name for output in report.outputs]
    copy = layer.weight.detach().clone()
    report = compare(lambda x: x @ copy.T + layer.bias, layer, args, trials=50)
    assert (report.verdict, report.warnings[0].code) == ("likely_safe", "skipped")


def softmax_with(derivative):
    class Softmax(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(y := x.float().softmax(-1))
            return y.to(x.dtype)

        @staticmethod
        def backward(context, gradient):
            return derivative(*context.saved_tensors, gradient).to(gradient.dtype)

    return Softmax.apply


def true_derivative(y, g):
    return y * (g - (y * g).sum(-1, keepdim=True))


@pytest.mark.parametrize(
    ("derivative", "severity"),
    [
        (true_derivative, None),
        (lambda y, g: y * (1 - y) * g, "critical"),
        (lambda y, g: true_derivative(y, g.clamp(-100, 100)), "critical"),
        (lambda y, g: true_derivative(y, g.as_strided(g.shape, (g.shape[1], 1))), "edge"),
    ],
)
def test_gradients_are_outputs_under_a_varied_cotangent(derivative, severity):
    case = softmax_with(derivative), lambda x: x.softmax(-1), normal(HALF, (8, 24))
    report = compare(*case, backward=True, trials=80)
    assert [(one.name, one.severity) for one in report.outputs] == [
        ("output", None),
        ("gradient of x", severity),
    ]


def test_a_candidate_with_no_gradient_fails():
    report = compare(lambda x: x.detach() * 2, lambda x: x * 2, normal(HALF, (8,)), backward=True)
    assert "`gradient of x` is missing" in report.headline


def test_a_size_that_is_refused_is_counted_and_never_passed():
    def tiled(x):
        assert x.shape[1] % 32 == 0
        return x[:, :64].sum(1)

    report = compare(tiled, programs.row_sum, normal(SINGLE, (4, 64)))
    refused = [one for one in report.trial_results if one.outcome == "refused"]
    assert report.refused == len(refused) == sum(size.refused for size in report.sizes) > 0
    assert report.severity == "critical"  # at a larger multiple, which it takes


def test_a_candidate_that_raises_on_values_is_warned_of():
    def fussy(x):
        assert x.abs().max() < 100
        return x * 2

    report = compare(fussy, lambda x: x * 2, normal(HALF, (8,)), trials=30, sizes=False)
    assert (len(report.sizes), report.warnings[0].code) == (1, "skipped")


def test_sizes_may_be_a_function():
    def sizes(seed):
        return (torch.randn(3, 2**seed),)

    report = compare(
        lambda x: x[:, :64].sum(1), programs.row_sum, sizes(3), sizes=sizes, trials=200
    )
    assert report.witnesses[0].args()[0].shape == (3, 128)


def test_a_costly_example_is_judged_once_and_varied_at_smaller_sizes():
    def wrong_when_long(x):
        return x * 2 if len(x) < 2048 else x

    report = compare(wrong_when_long, lambda x: x * 2, normal(HALF, (2048, 256)), trials=20)
    assert report.severity == "critical"
    assert "smaller sizes" in report.summary
    assert report.outputs[0].shape == [2048, 256]


def test_an_example_is_costly_by_its_output_too():
    report = compare(torch.outer, torch.outer, normal(HALF, (3000,), (2000,)), trials=20)
    assert report.verdict == "likely_safe"
    assert math.prod(report.sizes[0].shapes["args[0]"] + report.sizes[0].shapes["args[1]"]) < 2**20


@pytest.mark.parametrize("length", [8, 64])
def test_a_long_trial_is_no_longer_than_quadratic_work_allows(length):
    seen = []

    def scores(q, k):
        assert len(q) <= len(k)
        seen.append(len(q) * len(k))
        return (q @ k.T).amax(-1)

    compare(scores, scores, normal(SINGLE, (length, 4), (length, 4)), trials=100)
    assert 2**20 < max(seen) < 2**25


def test_attention_is_never_judged_with_fewer_keys_than_values():
    attention = F.scaled_dot_product_attention
    report = compare(attention, attention, normal(SINGLE, *[(2, 3, 24, 16)] * 3), trials=60)
    judged = [size.shapes for size in report.sizes if size.trials]
    assert all(shapes["args[1]"][2] == shapes["args[2]"][2] for shapes in judged)
    assert report.verdict == "likely_safe"


@pytest.mark.parametrize(("dtype", "seed"), [(BRAIN, 1), (SINGLE, 2)])
def test_plain_attention_has_the_gradients_of_the_fused_one(dtype, seed):
    def plain(q, k, v):
        weights = (q.float() @ k.float().mT * q.shape[-1] ** -0.5).softmax(-1)
        return (weights @ v.float()).to(v.dtype)

    args = normal(dtype, *[(2, 2, 24, 16)] * 3, seed=seed)
    report = compare(plain, F.scaled_dot_product_attention, args, backward=True)
    assert report.verdict == "likely_safe", report.headline


def test_nothing_to_judge_is_inconclusive():
    report = compare(torch.zeros_like, lambda x: x * math.nan, normal(HALF, (8,)), trials=20)
    assert (report.verdict, report.doubtful > 0) == ("inconclusive", True)
    with pytest.raises(AssertionError, match="Inconclusive"):
        ulpgate.assert_close(torch.zeros_like, lambda x: x * math.nan, normal(HALF, (8,)), trials=9)


def test_fail_on_lets_milder_regressions_through():
    _, *case = BROKEN["drops NaN"]
    assert ulpgate.assert_close(*case, fail_on="major", trials=40).severity == "edge"


def endless(x):
    while True:
        try:  # noqa: SIM105
            x = x + 0
        except Exception:
            pass


@pytest.mark.parametrize(
    ("candidate", "options", "message"),
    [
        (lambda x: (x, x), {}, r"candidate: it returns output\[0\], output\[1\], and the baseline"),
        (lambda x: x @ x, {}, "candidate: on the example, the candidate raised RuntimeError"),
        (nn.Dropout(), {}, r"candidate: it is random.*\.eval\(\)"),
        (endless, {"timeout": 0.5}, r"did not return within 0.5 s, and was at line \d+"),
        (lambda x: sys.exit(0), {}, "raised SystemExit"),
        (lambda x: x.numpy(), {}, "its output is a ndarray"),
        (nn.ReLU, {}, "give an instance"),
        (torch.relu, {"vary": ["y"]}, "vary: no tensor argument is 'y'; the tensors are x"),
        (torch.relu, {"trails": 3}, "did you mean 'trials'"),
        (torch.relu, {"precision": "tf33"}, "precision"),
    ],
)
def test_bad_input_gets_its_cause_and_no_verdict(candidate, options, message):
    with pytest.raises(RequestError, match=message):
        compare(candidate, lambda x: x.relu(), normal(HALF, (8, 12)), **options)


@pytest.mark.parametrize(
    ("body", "options"),
    [
        ("(x * x).sqrt()", {}),
        ("x.abs().clamp(max=65504)", {"args": torch.tensor([1, -torch.inf]).half()}),
        ("x.abs() * 1.5", {}),
        ("x.detach().abs() + 0 * x", {"backward": True}),
    ],
)
def test_an_exported_witness_fails_without_ulpgate_until_it_is_fixed(body, options, tmp_path):
    (source := tmp_path / "kernel.py").write_text(f"def f(x):\n    return {body}\n")
    candidate = runpy.run_path(str(source))["f"]
    options = {"args": normal(HALF, (4, 8))} | options
    report = compare(candidate, torch.abs, stop_early=True, **options)
    text = report.witnesses[0].test
    assert "import ulpgate" not in text
    (test := tmp_path / "test_witness.py").write_text(text)
    with pytest.raises(AssertionError):
        runpy.run_path(str(test))["test_witness"]()
    source.write_text("def f(x):\n    return x.abs()\n")
    runpy.run_path(str(test))["test_witness"]()
