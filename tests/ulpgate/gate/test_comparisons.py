"""A suite's comparisons, with the judge of tensor programs replaced by given reports."""

import subprocess
import sys

import pytest

import ulpgate
from ulpgate.gate import run_suite
from ulpgate.schema.comparison import ComparisonReport

FILES = 'compare = { baseline = "model.py", candidate = "new/model.py:Flash" }\n'
OVERWRITES = {"warnings": [{"code": "overwrites_input", "message": "It overwrites `q`."}]}


def run(folder, text, report=None, **options):
    asked = []

    def compare(programs, given):
        asked.append((programs, given))
        fields = {"verdict": "likely_safe", "headline": "It holds.", "status": "done"}
        return ComparisonReport(id="", progress=1, request={}, **fields | (report or {}))

    (folder / "suite.toml").write_text(text)
    evaluate = lambda fields: ulpgate.evaluate(**fields)  # noqa: E731
    return run_suite(folder / "suite.toml", evaluate, compare, **options), asked


def test_each_kind_of_check_takes_its_own_defaults(tmp_path):
    defaults = (
        '[defaults]\ndtype = "fp16"\nranges = { x = [0, 1] }\nfail_on = "major"\ntrials = 9\n'
    )
    checks = f'[[check]]\n{FILES}backward = true\n[[check]]\ncandidate = "x + 1"\n'
    outcome, ((programs, options),) = run(tmp_path, defaults + checks)
    assert programs == {
        "baseline": f"{tmp_path}/model.py",
        "candidate": f"{tmp_path}/new/model.py:Flash",
    }
    assert options == {"backward": True, "trials": 9, "fail_on": "major", "stop_early": True}
    assert (outcome.exit_code, outcome.checks[0].name) == (0, "new/model.py:Flash")
    assert "It holds" in outcome.markdown()


@pytest.mark.parametrize(
    ("keys", "report", "status"),
    [
        ("", {"verdict": "unsafe", "severity": "minor"}, "failed"),
        ('fail_on = "major"', {"verdict": "unsafe", "severity": "minor"}, "passed"),
        ('fail_on = "major"', {"verdict": "unsafe", "severity": "major"}, "failed"),
        ('fail_on = "major"', {"verdict": "inconclusive"}, "inconclusive"),
        (
            'fail_on = "major"\nexpect = "likely_safe"',
            {"verdict": "unsafe", "severity": "minor"},
            "failed",
        ),
        ('expect = "unsafe"', {"verdict": "unsafe", "severity": "major"}, "passed"),
        ('expect = "unsafe"', {}, "failed"),
        ("", OVERWRITES, "passed"),
        ('fail_on = "overwrites_input"', OVERWRITES, "failed"),
        ("", {"status": "failed", "verdict": None, "error": "out of time"}, "error"),
    ],
)
def test_the_gate(tmp_path, keys, report, status):
    assert run(tmp_path, f"[[check]]\n{FILES}{keys}", report)[0].checks[0].status == status


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('compare = "model.py"', "expected two files"),
        ('compare = { baseline = "a.py", candidate = 1 }', "compare.candidate"),
        (FILES + "backwards = true", "did you mean 'backward'"),
        (FILES + "max_ulp = 1", "max_ulp: a comparison has no such key"),
        (FILES + 'expect = "safe"', "at best likely_safe"),
        (FILES.replace(" }", ", seed = 1 }") + "seed = 2", "given both"),
        ('candidate = "x"\nbackward = true', "backward: unknown field"),
    ],
)
def test_a_slip_is_an_error_and_runs_nothing(tmp_path, text, cause):
    outcome, asked = run(tmp_path, f"[[check]]\n{text}")
    assert (outcome.exit_code, asked) == (2, [])
    assert cause in outcome.checks[0].message


def test_a_server_is_sent_no_python(tmp_path):
    outcome, asked = run(tmp_path, f"[[check]]\n{FILES}", is_local=False)
    assert ("--server" in outcome.checks[0].message, asked) == (True, [])


@pytest.mark.torch
def test_the_command_compares_real_files(tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "model.py").write_text(
        "import torch\n"
        "def get_inputs(): return [torch.linspace(-1, 1, 32).reshape(4, 8)]\n"
        "def softmax(x): return x.softmax(-1)\n"
        "def unshifted(x): return x.exp() / x.exp().sum(-1, keepdim=True)\n"
    )
    checks = (
        f'[[check]]\ncompare = {{ baseline = "model.py:softmax", candidate = "model.py:{name}" }}\n'
        for name in ("softmax", "unshifted")
    )
    (tmp_path / "suite.toml").write_text("[defaults]\ntrials = 40\n" + "".join(checks))
    command = [sys.executable, "-m", "ulpgate.service.cli", "check", tmp_path / "suite.toml"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (1, "1 of 2 checks passed")
    assert "FAILED  model.py:unshifted: critical" in done.stdout
