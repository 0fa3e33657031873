"""Ruined rows and columns, and sound outputs that look like them."""

import numpy as np
import onnxruntime
import pytest

import ulpgate
from tests import models
from tests.models import build, normal
from ulpgate.approximations.numbers.formats import FORMATS
from ulpgate.scanning.model import read_model
from ulpgate.scanning.ruin import find_ruin
from ulpgate.scanning.runtime import Rounding, Run, Runtime

ANY_SHAPE = {"gives": "float[] y"}


def detector(rows, scores, ending, spread=1.0):
    """Boxes in pixels, beside scores whose logits become 0 where a square overflows."""
    body = f"""
        square = Mul(x, x)
        mean = ReduceMean<axes = [-1]>(square)
        root = Sqrt(mean)
        normed = Div(x, root)
        logits = MatMul(normed, w)
        scores = Sigmoid(logits)
        joined = Concat<axis = -1>(boxes, scores)
        {ending}
    """
    weights = normal(32, scores, scale=spread * 32**-0.5, seed=1)
    takes = "float[N, 32] x, float[N, 4] boxes"
    model = build(body, takes=takes, w=weights, shape=[2, -1, 4 + scores], **ANY_SHAPE)
    boxes = np.random.default_rng(2).uniform(0, 1280, (rows, 4)).astype(np.float32)
    return model, {"x": normal(rows, 32, scale=300), "boxes": boxes}


@pytest.mark.parametrize(
    ("rows", "scores", "spread", "ending"),
    [
        (200, 16, 1, "y = Identity(joined)"),
        (200, 16, 0.3, "y = Identity(joined)"),  # the scores are within 0.15 of 0.5 anyway
        (200, 16, 0.08, "y = Identity(joined)"),  # or within 0.05
        (200, 1, 1, "y = Identity(joined)"),
        (4, 16, 1, "y = Identity(joined)"),
        (1, 16, 1, "y = Identity(joined)"),
        (200, 16, 1, "y = Transpose(joined)"),
        (200, 16, 1, "split = Reshape(joined, shape) y = Transpose<perm = [0, 2, 1]>(split)"),
    ],
)
def test_ruined_scores_beside_boxes_are_major_and_mended(rows, scores, spread, ending, tmp_path):
    model, batch = detector(rows, scores, ending, spread)
    report = ulpgate.scan(model, batch, write=tmp_path / "fixed.onnx")
    assert report.output_error < 0.01
    assert (report.verdict, report.severity) == ("unsafe", "major")
    assert [(one.nodes, one.severity) for one in report.findings] == [(["square"], "major")]
    assert "is ruined" in report.summary
    wanted, got = (
        onnxruntime.InferenceSession(one).run(None, batch)[0]
        for one in (model.SerializeToString(), tmp_path / "fixed.onnx")
    )
    np.testing.assert_allclose(got, wanted, rtol=0.01)
    batch["x"] /= 300
    assert ulpgate.scan(model, batch).severity is None


@pytest.mark.parametrize("shape", [(512, 64), (8, 64, 64)])
def test_one_row_that_bf16_flattens_is_major(shape):
    """bf16 steps by 8 at 2,000, so the row is constant and its norm is 0: an error of 1."""
    x = normal(*shape, scale=0.5)
    x.reshape(-1, 64)[7] += 2000
    body = "y = LayerNormalization(x, ones)"
    model = build(body, takes="float[] x", ones=np.ones(64), **ANY_SHAPE)
    report = ulpgate.scan(model, {"x": x}, "bf16")
    assert report.output_error < 0.05  # 1 row in 512 gives 0.044
    assert (report.severity, report.ruined_error, report.keep_fp32) == ("major", 1, ["y"])
    assert [(one.cause, one.severity) for one in report.findings] == [("cancellation", "major")]
    assert "7, :]` is ruined: it is off by 1." in report.summary


def test_one_row_in_20_000_is_major():
    x = normal(20_000, 32)
    x[7, 0] = 300
    report = ulpgate.scan(*models.rms_norm(x))
    assert (report.severity, report.findings[0].nodes) == ("major", ["square"])
    assert "`y[7, :]` is ruined" in report.summary


def test_a_ruined_row_in_a_sequence_is_major():
    x = normal(20_000, 32)
    x[7, 0] = 300
    body = """square = Mul(x, x) mean = ReduceMean<axes = [-1]>(square) root = Sqrt(mean)
        normed = Div(x, root) y = SequenceConstruct(x, normed)"""
    assert (
        "`y[1][7, :]` is ruined"
        in ulpgate.scan(build(body, gives="seq(float[]) y"), {"x": x}).summary
    )


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("shape", [(1, 32), (3, 32), (5_000, 32), (2, 50, 32)])
@pytest.mark.parametrize("width", [1, 2, 500])
@pytest.mark.parametrize(
    "ending",
    [
        "y = Identity(h)",
        "low = Sub(h, bias) y = Relu(low)",  # dead and nearly dead units
        "low = Sub(h, bias) y = Softmax(low)",  # tails that underflow
        "low = Sub(h, bias) y = Sigmoid(low)",
        "mean = ReduceMean<axes = [-1]>(x) centred = Sub(x, mean)"
        " zero = ReduceMean<axes = [-1]>(centred) y = Concat<axis = -1>(x, zero)",
    ],
)
def test_rounding_alone_ruins_nothing(ending, width, shape, dtype):
    stored = {"w": normal(32, width, scale=32**-0.5, seed=1), "bias": np.arange(width) / 16}
    model = build(f"h = MatMul(x, w) {ending}", takes="float[] x", **ANY_SHAPE, **stored)
    runtime = Runtime(read_model(model), {"x": normal(*shape)}, lambda: None)
    [got], [wanted] = (Run(runtime, low).outputs() for low in (Rounding(FORMATS[dtype]), None))
    assert find_ruin(got, wanted, dtype) is None
