"""Expected errors come from the same arithmetic written out in NumPy."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest

import ulpgate
from tests import models
from tests.models import build, normal

STORAGE = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16}


def distance(got, wanted):
    return np.linalg.norm(got.astype(float) - wanted) / np.linalg.norm(wanted.astype(float))


def rms_norm_error(x, kept, epsilon):
    def run(kept):
        def node(name, function, *operands):
            if name in kept:
                return function(*operands)
            return np.float32(np.float16(function(*(np.float32(np.float16(x)) for x in operands))))

        mean = node("mean", lambda a: a.mean(-1, keepdims=True), node("square", np.square, x))
        root = node("root", np.sqrt, node("shifted", np.add, mean, np.float32(epsilon)))
        return node("y", np.matmul, node("normed", np.divide, x, root), models.weights())

    with np.errstate(all="ignore"):
        error = distance(run(kept), run(["square", "mean", "shifted", "root", "normed", "y"]))
    return np.inf if np.isnan(error) else error


def whole_run(model, batch):
    return onnxruntime.InferenceSession(model).run(None, batch)[0]


@pytest.mark.parametrize("dtype", STORAGE)
def test_a_clean_model_has_only_the_error_of_its_roundings(dtype):
    model, batch = models.clean()
    report = ulpgate.scan(model, batch, dtype=dtype)
    x, w = (a.astype(STORAGE[dtype]).astype(np.float32) for a in (batch["x"], models.weights()))
    low, exact = (x @ w).astype(STORAGE[dtype]), batch["x"] @ models.weights()
    expected = distance(np.maximum(low, 0), np.maximum(exact, 0))
    assert report.output_error == report.output_error_kept == pytest.approx(expected, rel=0.01)
    assert (report.severity, report.verdict) == (None, "likely_safe")
    assert report.findings == report.keep_fp32 == report.unjudged == []
    assert "accumulators" in report.arithmetic


@pytest.mark.parametrize("rows", [1, 64])  # a large tensor is rounded by other code
def test_no_rounding_between_two_nodes_is_dropped(rows):
    """fp16 has steps of 2 at 2048, so every value below 1 is lost."""
    model = build("high = Add(x, c) y = Sub(high, c)", c=2048.0)
    report = ulpgate.scan(model, {"x": np.full((rows, 32), 0.75, np.float32)})
    assert (report.severity, report.output_error) == ("critical", 1)
    assert (report.keep_fp32, report.output_error_kept) == (["high", "y"], 0)
    [finding] = report.findings
    assert (finding.cause, finding.nodes[0]) == ("cancellation", "y")
    assert ulpgate.evaluate(**finding.request).verdict == "unsafe"


@pytest.mark.parametrize(
    ("planted", "cause", "epsilon"),
    [(models.overflow_that_matters, "overflow", 1e-6), (models.underflow, "underflow", 0)],
)
def test_a_fault_is_blamed_reproduced_and_mended(planted, cause, epsilon, tmp_path):
    model, batch = planted()
    report = ulpgate.scan(model, batch, write=tmp_path / "fixed.onnx")
    assert (report.severity, report.verdict) == ("critical", "unsafe")
    assert report.output_error == pytest.approx(rms_norm_error(batch["x"], [], epsilon), rel=0.01)

    [finding] = report.findings
    assert (finding.nodes, finding.severity, finding.cause) == (["square"], "critical", cause)
    [result] = ulpgate.evaluate(**finding.request).results
    assert (result.verdict, result.witnesses[0].cause) == ("unsafe", cause)

    kept = set(report.keep_fp32)
    expected = rms_norm_error(batch["x"], kept, epsilon)
    assert report.output_error_kept == pytest.approx(expected, rel=0.05)
    assert expected < 0.01 < min(rms_norm_error(batch["x"], kept - {x}, epsilon) for x in kept)

    fixed = onnx.load(tmp_path / "fixed.onnx")
    onnx.checker.check_model(fixed, full_check=True)
    [matrix] = [tensor for tensor in fixed.graph.initializer if len(tensor.dims) == 2]
    assert matrix.data_type == onnx.TensorProto.FLOAT16
    error = distance(*(whole_run(x.SerializeToString(), batch) for x in (fixed, model)))
    assert report.output_error_written == pytest.approx(error, rel=0.05)
    assert error < 0.01


def test_a_finding_names_the_pytorch_module():
    model, batch = models.overflow_that_matters()
    scopes = ": app.Model/blocks.0.norm: app.Norm/pow_1: aten.pow.Tensor_Scalar"
    model.graph.node[0].metadata_props.add(key="namespace", value=scopes)
    assert "(Pow in `blocks.0.norm`)" in ulpgate.scan(model, batch).findings[0].summary


def test_headroom_is_the_formats_limit_over_the_largest_value():
    first = ulpgate.scan(*models.overflow_that_matters()).headroom[0]
    assert (first.node, first.max_abs, first.headroom) == ("square", 250_000, 65_504 / 250_000)


@pytest.mark.parametrize("opset", [11, 17])
def test_bf16_has_the_range_that_fp16_lacks(opset, tmp_path):
    model, batch = models.overflow_that_matters()
    model.opset_import[0].version = opset
    report = ulpgate.scan(model, batch, "bfloat16", write=tmp_path / "fixed.onnx")
    assert (report.severity, report.findings) == (None, [])
    got, wanted = (
        whole_run(x, batch) for x in (tmp_path / "fixed.onnx", model.SerializeToString())
    )
    assert 2**-12 < distance(got, wanted) < 0.05


def test_an_overflow_into_a_saturated_tanh_is_minor():
    report = ulpgate.scan(*models.harmless_overflow())
    [finding] = report.findings
    assert (report.severity, finding.severity, finding.nodes) == ("minor", "minor", ["cube"])
    assert "68,921" in finding.summary
    assert "no harm" in finding.summary
    assert report.output_error < 0.001
    assert report.keep_fp32 == []


def test_one_wrong_value_in_many_is_minor_but_not_called_harmless():
    x = normal(200, 200)
    x[7, 0] = 300
    body = "square = Mul(x, x) root = Sqrt(square) y = Min(root, cap)"
    model = build(body, takes="float[N, M] x", cap=301.0)
    [finding] = ulpgate.scan(model, {"x": x}).findings
    assert finding.severity == "minor"
    assert "single values may be far off" in finding.summary


def test_a_stored_mask_is_clamped_and_the_finding_says_what_that_averts(tmp_path):
    report = ulpgate.scan(*models.masked_softmax(), write=tmp_path / "fixed.onnx")
    [finding] = report.findings
    assert (report.severity, finding.cause, finding.nodes) == ("minor", "constant", ["bias"])
    assert "Unclamped it is infinite, and that makes an output NaN" in finding.summary
    assert max(report.output_error, report.output_error_written) < 0.002
    assert max(entry.max_abs for entry in report.headroom) < 10


def test_a_clamped_constant_that_is_no_mask_is_critical():
    report = ulpgate.scan(build("y = Div(x, c)", c=1e5), {"x": normal(scale=1000)})
    assert report.output_error == pytest.approx(1e5 / 65_504 - 1, rel=0.01)
    assert [(x.severity, x.cause) for x in report.findings] == [("critical", "constant")]


def test_an_epsilon_that_becomes_zero_matters_only_on_a_row_of_zeros():
    x = normal()
    assert ulpgate.scan(*models.rms_norm(x, 1e-12)).severity == "minor"
    x[3] = 0
    report = ulpgate.scan(*models.rms_norm(x, 1e-12))
    assert (report.output_error, report.keep_fp32) == (np.inf, ["shifted", "root"])
    assert [(x.severity, x.tensor) for x in report.findings] == [("critical", "epsilon")]


def test_independent_faults_are_listed_worst_first_and_followers_are_not():
    body = """
        cube = Pow(x, three)  gate = Tanh(cube)
        big = Mul(x, c)  same = Neg(big)  again = Abs(same)  back = Div(again, c)
        y = Mul(gate, back)
    """
    report = ulpgate.scan(build(body, three=3.0, c=1000.0), {"x": normal(scale=50)})
    assert [(x.nodes, x.severity) for x in report.findings] == [
        (["big"], "critical"),
        (["cube"], "minor"),
    ]
    assert report.keep_fp32 == ["big", "same", "again", "back"]


def test_a_product_of_matrices_is_reproduced_as_one_dot_product():
    model = build("h = MatMul(x, w) y = Mul(h, c)", w=np.full((32, 4), 100.0), c=0.001)
    [finding] = ulpgate.scan(model, {"x": np.full((2, 32), 30.0)}).findings
    [result] = ulpgate.evaluate(**finding.request).results
    assert float(result.witnesses[0].reference) == 32 * 30 * 100


@pytest.mark.parametrize(
    ("dtype", "offset", "severity"),
    [("fp16", 16, None), ("fp16", 128, "major"), ("bf16", 16, None), ("bf16", 32, "major")],
)
def test_severity_follows_the_output_error(dtype, offset, severity):
    """Rounding to steps of s leaves an error of s/sqrt(12), and half as much below `offset`."""
    model = build("high = Add(x, c) y = Sub(high, c)", c=float(offset))
    report = ulpgate.scan(model, {"x": normal(64, 32)}, dtype)
    step = offset * float(ml_dtypes.finfo(STORAGE[dtype]).eps)
    assert report.output_error == pytest.approx(step * (1.25 / 24) ** 0.5, rel=0.1)
    assert report.severity == severity


def test_roundings_that_add_up_are_one_finding():
    """0.0004 is under half a step at 1, so fp16 loses all 40 of them."""
    chain = "".join(f"s{k + 1} = Add(s{k}, c) " for k in range(40))
    model = build(f"s0 = Abs(x) {chain} y = Neg(s40)", c=0.0004)
    report = ulpgate.scan(model, {"x": np.ones((1, 32))})
    assert report.output_error == pytest.approx(0.016 / 1.016, rel=0.001)
    assert [(x.severity, x.cause) for x in report.findings] == [("major", "rounding")]

    def error(kept):
        total = np.float32(1)
        for k in range(1, 41):
            kind = np.float32 if f"s{k}" in kept else np.float16
            total = kind(total) + kind(0.0004)
        return abs(float(np.float16(total)) / 1.016 - 1)

    kept = set(report.keep_fp32)
    assert error(kept) <= 0.01 < min(error(kept - {node}) for node in kept)


@pytest.mark.parametrize(("offset", "culprits"), [(8, ["variance"]), (40, ["centred", "variance"])])
def test_each_of_two_cancellations_answers_for_its_own_harm(offset, culprits):
    """With a mean of m and a variance of 1, x - m magnifies errors m times, and the variance m²."""
    body = """
        mean = ReduceMean<axes = [-1]>(x)  centred = Sub(x, mean)
        square = Mul(x, x)  second = ReduceMean<axes = [-1]>(square)
        product = Mul(mean, mean)  variance = Sub(second, product)
        y = Mul(centred, variance)
    """
    x = normal(64, 32) + offset
    report = ulpgate.scan(build(body), {"x": x}, "bf16")
    harms = {one.nodes[0]: one.output_error for one in report.findings}
    assert sorted(harms) == culprits
    assert harms["variance"] == pytest.approx(report.output_error, rel=0.1)
    if "centred" in harms:
        low, mean = ml_dtypes.bfloat16, x.mean(1, keepdims=True)
        alone = distance(
            (x.astype(low) - mean.astype(low)) * x.var(1)[:, None], (x - mean) * x.var(1)[:, None]
        )
        assert harms["centred"] == pytest.approx(alone, rel=0.05)


def test_the_worst_output_decides_however_small_it_is():
    model = build("y = Relu(x) tiny = Mul(x, c)", gives="float[N, M] y, float[N, M] tiny", c=1e-4)
    report = ulpgate.scan(model, {"x": normal(scale=1e-4)})
    assert (report.severity, report.keep_fp32) == ("critical", ["tiny"])


def test_an_unknown_operator_is_listed_and_never_passes(tmp_path):
    report = ulpgate.scan(*models.unknown_operator(), write=tmp_path / "fixed.onnx")
    assert report.verdict == "inconclusive"
    assert [one.nodes for one in report.unjudged] == [["mystery"], ["y"]]
    assert "mystery" in report.write_error
    assert not list(tmp_path.iterdir())


def test_a_fault_before_an_unknown_operator_is_still_found():
    model = build("square = Mul(x, x) root = Sqrt(square) y = custom.Mystery(root)")
    report = ulpgate.scan(model, {"x": normal(scale=300)})
    assert (report.severity, report.findings[0].nodes) == ("critical", ["square"])


def test_a_subgraph_is_listed_and_never_passes(tmp_path):
    body = """h = Neg(x) y = If(flag) <
        then_branch = yes () => (float[N, M] a) { square = Mul(h, h) a = Sqrt(square) },
        else_branch = no () => (float[N, M] b) { b = Abs(h) }>"""
    model, batch = build(body, flag=True), {"x": normal(scale=300)}
    report = ulpgate.scan(model, batch, write=tmp_path / "fixed.onnx")
    assert (report.verdict, [one.nodes for one in report.unjudged]) == ("inconclusive", [["y"]])
    assert distance(whole_run(tmp_path / "fixed.onnx", batch), np.abs(batch["x"])) < 0.001


@pytest.mark.parametrize(
    ("body", "unjudged"),
    [
        ("d = Cast<to = 11>(x) s = Mul(d, d) y = Cast<to = 1>(s)", ["s"]),
        ("h = Cast<to = 10>(x) s = Mul(h, h) y = Cast<to = 1>(s)", ["s"]),
        ("s = ai.onnx.ml.Scaler<scale = [2.0], offset = [0.0]>(x) y = Neg(s)", ["s"]),
        ("d = Cast<to = 11>(x) big = IsInf(d) y = Where(big, zero, x)", []),
        ("f = Cast<to = 1>(x) y = Mul(f, f)", []),
        ("n = Size(x) d = Cast<to = 11>(n) r = Sqrt(d) f = Cast<to = 1>(r) y = Div(x, f)", []),
    ],
)
def test_only_arithmetic_outside_the_format_stops_a_pass(body, unjudged):
    model = build(body, zero=0.0)
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    report = ulpgate.scan(model, {"x": normal()})
    assert [node for one in report.unjudged for node in one.nodes] == unjudged
    assert report.verdict == ("inconclusive" if unjudged else "likely_safe")


def test_an_output_that_is_nan_in_fp32_too_never_passes():
    report = ulpgate.scan(build("y = Sqrt(x)"), {"x": normal()})
    assert report.verdict == "inconclusive"


def large_attention():
    """Each query's score with itself is near 64·100²/8 = 80,000, and the results are below 500."""
    model = build(
        "y = Attention(q, q, q)",
        takes="float[1, 2, 4, 64] q",
        gives="float[1, 2, 4, 64] y",
        opset=23,
    )
    batch = {"q": normal(1, 2, 4, 64, scale=100)}
    half = build(
        "y = Attention(q, q, q)",
        takes="float16[1, 2, 4, 64] q",
        gives="float16[1, 2, 4, 64] y",
        opset=23,
    )
    if np.isfinite(whole_run(half.SerializeToString(), {"q": np.float16(batch["q"])})).all():
        pytest.skip("this ONNX Runtime's fp16 Attention does not overflow")
    return model, batch


def test_a_node_whose_fp16_kernel_fails_is_kept(tmp_path):
    model, batch = large_attention()
    report = ulpgate.scan(model, batch, write=tmp_path / "fixed.onnx")
    assert (report.severity, report.keep_fp32) == ("critical", ["y"])
    assert [one.cause for one in report.findings] == ["kernel"]
    assert distance(whole_run(tmp_path / "fixed.onnx", batch), batch["q"]) < 0.001


def test_a_converted_model_that_fails_when_run_whole_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr("ulpgate.scanning.survey.Survey._try_kernel", lambda *_: None)
    (path := tmp_path / "fixed.onnx").write_text("an earlier one")
    report = ulpgate.scan(*large_attention(), write=path)
    assert (report.output_error_written, "NaN" in report.write_error) == (None, True)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["an earlier one"]


DROPOUT = "y = Dropout(x, half, yes)"


@pytest.mark.parametrize(
    "body",
    [
        DROPOUT,
        "noise = RandomNormalLike(x) y = Mul(x, noise)",
        """y = If(yes) <then_branch = one () => (float[N, M] a) { a = Dropout(x, half, yes) },
        else_branch = other () => (float[N, M] b) { b = Abs(x) }>""",
    ],
)
def test_every_run_sees_the_same_draws(body, tmp_path):
    model, batch = build(body, half=0.5, yes=True), {"x": normal()}
    report = ulpgate.scan(model, batch, write=tmp_path / "fixed.onnx")
    assert max(report.output_error, report.output_error_written) < 3 * 2**-11  # three roundings
    assert b"seed" not in (tmp_path / "fixed.onnx").read_bytes()
    assert ulpgate.scan(model, batch).output_error == report.output_error


def test_a_model_that_differs_from_itself_is_refused(monkeypatch):
    monkeypatch.setattr("ulpgate.scanning.runtime.set_seeds", lambda nodes: None)
    with pytest.raises(ulpgate.RequestError, match="a second run in fp32"):
        ulpgate.scan(build(DROPOUT, half=0.5, yes=True), {"x": normal()})


def test_progress_only_rises_and_can_stop_the_work():
    seen = []
    ulpgate.scan(*models.overflow_that_matters(), progress=seen.append)
    assert (seen, seen[-1]) == (sorted(seen), 1)

    def cancel(fraction):
        if fraction > 0.2:
            raise TimeoutError

    with pytest.raises(TimeoutError):
        ulpgate.scan(*models.overflow_that_matters(), progress=cancel)
