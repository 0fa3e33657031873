"""Outputs whose error a norm hides or misstates."""

import numpy as np
import pytest

import ulpgate
from tests import models
from tests.models import build, normal

LIVE = np.arange(32) < 24
NORM = (
    "square = Mul(x, x) mean = ReduceMean<axes = [-1]>(square) root = Sqrt(mean) h = Div(x, root)"
)


def masked(masking, fill, scale):
    model = build(f"{NORM} {masking}", live=LIVE, fill=fill, bias=np.where(LIVE, 0, fill), half=0.5)
    return model, {"x": normal(scale=scale)}


@pytest.mark.parametrize(
    ("masking", "fill", "severity", "verdict"),
    [
        ("y = Where(live, h, fill)", -1e4, "major", "unsafe"),
        ("sum = Add(h, bias) y = Mul(sum, half)", -1e3, "major", "unsafe"),
        ("y = Where(live, h, fill)", -1e9, "critical", "unsafe"),  # the fill itself is clamped
    ],
)
def test_a_fill_does_not_hide_ruined_logits(masking, fill, severity, verdict):
    """Every row has a square that overflows, so every logit becomes 0: an error of 1."""
    model, batch = masked(masking, fill, 1000)
    report, x = ulpgate.scan(model, batch), batch["x"].astype(float)
    logits = x / np.sqrt(np.mean(x * x, 1, keepdims=True))
    logits = logits if "Add" in masking else logits[:, LIVE]
    lost = np.hypot(np.linalg.norm(logits), 8 * max(-fill - 65_504, 0))  # 64 fills
    assert report.output_error == pytest.approx(lost / (8 * -fill), rel=0.02)
    assert (report.severity, report.verdict, report.element_error) == (severity, verdict, 1)
    assert (report.findings[0].nodes, report.findings[0].severity) == (["square"], "critical")
    assert {"square", "mean", "root"} <= set(report.keep_fp32)
    assert max(report.output_error_kept, report.element_error_kept) < 0.01
    assert "apart from what looks like a mask, `y` is off by 1" in report.summary


def test_sound_logits_beside_a_fill_pass_and_plain_outputs_have_one_measure():
    report = ulpgate.scan(*masked("y = Where(live, h, fill)", -1e4, 1))
    assert (report.verdict, 2**-14 < report.element_error < 2**-10) == ("likely_safe", True)
    assert ulpgate.scan(models.clean()[0], {"x": normal(scale=1000)}).element_error is None


@pytest.mark.parametrize(
    ("first", "second", "severity", "verdict"),
    [(998, 999, "minor", "inconclusive"), (0, 999, "critical", "unsafe")],
)
def test_indices_that_differ_are_counted(first, second, severity, verdict):
    """1.0001 rounds to 1, and ArgMax takes the first of a tie."""
    x = np.zeros((4, 1000), np.float32)
    x[:, second], x[0, first], x[0, second] = 1, 1, 1.0001
    model = build("y = ArgMax<axis = 1>(x)", takes="float[N, M] x", gives="int64[N, 1] y")
    report = ulpgate.scan(model, {"x": x})
    assert report.output_error == pytest.approx((second - first) / (2 * second))
    assert (report.severity, report.verdict, report.element_error) == (severity, verdict, 0.25)
    assert (report.keep_fp32, report.element_error_kept) == (["y"], 0)
    assert "1 of the 4 indices in `y` differ" in report.summary


@pytest.mark.parametrize(
    ("body", "effect"),
    [
        ("over = Greater(x, edge) at = NonZero(over) y = Cast<to = 1>(at)", "changes the shape"),
        ("at = Cast<to = 7>(x) y = Gather(table, at)", "gives `y` an index or shape that it"),
    ],
)
def test_a_changed_shape_or_a_bad_index_is_not_called_nan(body, effect):
    """4095.5 rounds to 4096."""
    model = build(body, edge=4095.25, table=normal(4096))
    report = ulpgate.scan(model, {"x": np.full((1, 32), 4095.5)})
    assert (report.output_error, report.output_error_kept) == (np.inf, pytest.approx(0, abs=1e-3))
    assert report.findings[0].severity == "critical"
    assert effect in report.summary
    assert effect in report.findings[0].summary
