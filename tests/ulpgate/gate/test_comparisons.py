"""A suite's comparisons, with the judge of tensor programs replaced by given reports."""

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
