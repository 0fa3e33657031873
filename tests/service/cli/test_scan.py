import json

import numpy as np
import onnxruntime
import pytest

from tests import models


@pytest.fixture
def scan(ulpgate, tmp_path):
    def run(planted, *words):
        model, batch = models.save(tmp_path, *planted())
        return ulpgate("scan", model, "--inputs", batch, *words)

    return run


def ruined_beside(fill):
    """The squares overflow, so all 192 logits near 1 become 0, beside 64 fills."""
    body = "s = Mul(x, x) r = Sqrt(s) h = Div(x, r) y = Where(live, h, fill)"
    model = models.build(body, live=np.arange(32) < 24, fill=fill)
    return lambda: (model, {"x": np.full((8, 32), 300, np.float32)})


@pytest.mark.parametrize(
    ("planted", "words", "heading", "code"),
    [
        (models.clean, ["--fail-on", "minor"], "ok", 0),
        (models.masked_softmax, [], "minor", 0),
        (models.masked_softmax, ["--fail-on", "Minor"], "minor", 1),
        (models.masked_softmax, ["--fail-on", "minor", "--fail-on", "major,critical"], "minor", 1),
        (models.underflow, [], "critical", 1),
        (models.underflow, ["--dtype", "torch.bfloat16"], "ok", 0),
        (models.unknown_operator, ["--fail-on", "critical"], "inconclusive", 3),
        (ruined_beside(-1e4), [], "major", 1),
        (ruined_beside(-100.0), ["--fail-on", "critical"], "major", 3),
    ],
)
def test_the_first_word_and_the_exit_code(scan, planted, words, heading, code):
    ended = scan(planted, *words)
    assert (ended.stdout.partition(":")[0], ended.exit_code) == (heading, code)


def test_json_markdown_and_the_fixed_model_come_from_one_run(scan, tmp_path):
    fixed, page = tmp_path / "fixed.onnx", tmp_path / "out" / "scan.md"
    ended = scan(models.underflow, "--json", "--write", fixed, "--markdown", page)
    report = json.loads(ended.stdout, parse_constant=pytest.fail)
    assert (ended.exit_code, report["output_error"]) == (1, "inf")
    assert all(f"`{node}`" in page.read_text() for node in report["keep_fp32"])
    assert onnxruntime.InferenceSession(fixed).get_inputs()[0].type == "tensor(float)"


def test_a_model_that_cannot_be_written_keeps_its_report_and_fails(scan, tmp_path):
    ended = scan(models.unknown_operator, "--write", tmp_path / "fixed.onnx")
    assert (ended.exit_code, "Not judged" in ended.stdout) == (4, True)
    assert "was not written" in ended.stderr


def test_many_findings_fit_a_screen(scan):
    def many():
        body = "".join(f"s{k} = Mul(x, x) r{k} = Sqrt(s{k}) " for k in range(12))
        total = ", ".join(f"r{k}" for k in range(12))
        return models.build(f"{body} y = Sum({total})"), {"x": models.normal(scale=200)}

    printed = scan(many).stdout
    assert "And: 9 critical overflow" in printed
    assert len(printed.splitlines()) <= 24


def test_bad_input_exits_2_and_says_what_is_expected(scan, ulpgate, tmp_path):
    ended = scan(models.clean, "--fail-on", "severe")
    assert (ended.exit_code, "critical, major or minor" in ended.stderr) == (2, True)
    ended = ulpgate("scan", tmp_path / "model.onnx")
    assert (ended.exit_code, "expects x float32[N, 32]" in ended.stderr) == (2, True)
