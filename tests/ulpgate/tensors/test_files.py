"""Comparisons of files, in KernelBench's form among others."""

from contextlib import chdir

import pytest

from ulpgate import RequestError

pytestmark = pytest.mark.torch
compare_files = pytest.importorskip("ulpgate.tensors.files").compare_files

MODEL = """
import torch

class {name}(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layer = torch.nn.Linear(width, 8)

    def forward(self, x):
        return {body}
"""
INPUTS = """
def get_inputs():
    return [torch.rand({rows}, 64)]

def get_init_inputs():
    return [64]
"""
BY_HAND = "x @ self.layer.weight.T + self.layer.bias"


def compared(folder, body, rows=16, **options):
    baseline = MODEL.format(name="Model", body="self.layer(x)") + INPUTS.format(rows=rows)
    (folder / "model.py").write_text(baseline)
    (folder / "new.py").write_text(MODEL.format(name="ModelNew", body=body))
    with chdir(folder):
        return compare_files("model.py", "new.py", trials=40, **options)


def test_an_edit_between_two_comparisons_is_seen(tmp_path):
    assert compared(tmp_path, BY_HAND).verdict == "likely_safe"
    assert compared(tmp_path, BY_HAND.replace("+", "-")).severity == "critical"


@pytest.mark.parametrize(("body", "severity"), [(BY_HAND, None), ("0 * " + BY_HAND, "critical")])
def test_an_example_of_terabytes_is_never_made(body, severity, tmp_path):
    report = compared(tmp_path, body, rows=2**33)
    assert report.severity == severity
    assert "smaller sizes" in report.summary


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("def f(x): return x", "must define `get_inputs"),
        ("def f(x): return x\ndef get_inputs(): return 1/0", "`get_inputs` .* ZeroDivisionError"),
        ("def f(x): return x\ndef get_inputs():\n while True: pass", "did not return within"),
        ("def f(x): pass\ndef g(x): pass\ndef get_inputs(): return []", "NAME; it defines f, g"),
        ("raise SystemExit(0)", "line 1, raised SystemExit"),
    ],
)
def test_a_bad_file_is_explained(text, message, tmp_path):
    (file := tmp_path / "ops.py").write_text(text)
    with pytest.raises(RequestError, match=message):
        compare_files(str(file), str(file), timeout=2)
