from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import ulpgate
from ulpgate import RequestError, assert_safe
from ulpgate.gate import run_suite
from ulpgate.gate.expectation import Expectation
from ulpgate.schema.report import ResultWarning

SAFE = {"candidate": "x + 1", "dtype": "fp16", "points": {"x": [0.1, 3]}}
# 1 + 2**-12 is 1 in fp16, so the result is 0 and off by 2**10 of the exact value's ULP.
CANCELS = {"candidate": "(1 + x) - 1", "dtype": "fp16", "points": {"x": [2**-12]}}
SUITE = """
[defaults]
dtype = "fp16"

[[check]]
name = "adds"
candidate = "x + 1"
points = { x = [0.1, 3] }
tolerance = "torch"
expect = "safe"

[[check]]
name = "<b>a | b</b> \\u0001"
candidate = "(1 + x) - 1"
points = { x = ["0x1p-12"] }
"""


def run(folder, text):
    (folder / "suite.toml").write_bytes(text.encode())
    return run_suite(folder / "suite.toml", lambda fields: ulpgate.evaluate(**fields))


def test_assert_safe_returns_the_report_or_raises_with_the_witness():
    assert assert_safe(**SAFE).verdict == "safe"
    with pytest.raises(AssertionError, match=r"x = 0.000244140625 \(0x1p-12\) gives 0.0.*1024 ULP"):
        assert_safe(**CANCELS)
    with pytest.raises(RequestError, match="max_ulp"):
        assert_safe(**SAFE, max_ulp="nan")


@pytest.mark.parametrize(
    ("fields", "expected", "status"),
    [
        (SAFE, {"expect": "Likely safe"}, "passed"),
        (SAFE, {"expect": "unsafe"}, "failed"),
        (SAFE, {"max_ulp": 0.5}, "passed"),
        (SAFE, {"expect": "safe", "max_ulp": 0}, "failed"),
        (CANCELS, {"expect": "unsafe"}, "passed"),
        (CANCELS | {"dtype": ["fp16", "fp32"]}, {"expect": "unsafe"}, "passed"),
        (CANCELS, {"max_ulp": 1024}, "passed"),
        (CANCELS, {"max_ulp": 1023}, "failed"),
        (CANCELS, {"max_abs_error": 1e-3, "max_rel_error": 0.5}, "failed"),
        (CANCELS | {"baseline": "(1 + x) - 1"}, {}, "passed"),
        (CANCELS | {"baseline": "(1 + x) - 1"}, {"expect": "safe"}, "failed"),
        (CANCELS | {"baseline": "x", "parity": True}, {"max_ulp": 1e9}, "failed"),
        (SAFE | {"candidate": "log(-x)", "reference": "log(-x)"}, {}, "inconclusive"),
        (SAFE | {"candidate": "log(-x)", "reference": "log(-x)"}, {"max_ulp": 1}, "inconclusive"),
    ],
)
def test_verdicts_and_budgets(fields, expected, status):
    assert Expectation(**expected).assess(ulpgate.evaluate(**fields)).status == status


@pytest.mark.parametrize(
    ("candidate", "cause"),
    [("x*x/x", "wrongly infinite"), ("x*x/(x*x)*x", "NaN"), ("min(x, 1)", None)],
)
def test_a_budget_does_not_pass_what_the_figures_leave_out(candidate, cause):
    points = {"x": [300 if cause else "inf"]}
    with pytest.raises(AssertionError, match=f"1 results are {cause or 'finite where'}"):
        assert_safe(candidate=candidate, reference="x", dtype="fp16", points=points, max_ulp=1e9)


def test_a_failed_job_is_an_error(cancels):
    failed = cancels.model_copy(update={"status": "failed", "error": "out of time"})
    outcome = Expectation().assess(failed)
    assert (outcome.status, outcome.message) == ("error", "the job is failed: out of time")


@pytest.mark.parametrize(
    "fields",
    [
        {"candidate": "abs(x)", "reference": "max(x, 0)"},
        {"candidate": "x + 1", "reference": "(x + 1) - x - 1", "ranges": {"x": [1, 2]}},
        {"candidate": "x", "baseline": "0*x", "reference": "log(x)", "ranges": {"x": [-2, -1]}},
        # The exact value is below the least double, and the result is 1e400 times too large.
        {"candidate": "max(exp(x), 1e-7)", "reference": "exp(x)", "ranges": {"x": [None, -1000]}},
    ],
)
def test_a_relative_budget_does_not_pass_a_number_for_zero(fields):
    with pytest.raises(AssertionError):
        assert_safe(**fields, dtype="fp16", max_rel_error=0.01)


def test_a_budget_passes_a_right_zero_and_a_right_nan():
    assert_safe(candidate="max(x, 0)", dtype="fp16", max_rel_error=0)
    assert_safe(candidate="2*x", dtype="fp8e4m3fn", max_ulp=0.5)  # it overflows to NaN


@pytest.fixture(scope="module")
def cancels():
    return ulpgate.evaluate(**CANCELS)


DROPS_NAN = {"warnings": [ResultWarning(code="nan_dropped", message="It hides a NaN.")]}
CLEAN, OPEN = ({"verdict": verdict, "severity": None} for verdict in ("safe", "inconclusive"))


@pytest.mark.parametrize(
    ("result", "expected", "status"),
    [
        ({"severity": "minor"}, {}, "failed"),
        ({"severity": "edge"}, {"fail_on": "major"}, "passed"),
        ({"severity": "major"}, {"fail_on": "major"}, "failed"),
        ({"severity": "critical"}, {"fail_on": "Major"}, "failed"),
        ({"severity": "edge"}, {"fail_on": "critical,edge"}, "failed"),
        ({"severity": None}, {"fail_on": "critical"}, "failed"),
        ({"severity": "minor"}, {"fail_on": "nan_dropped"}, "failed"),
        ({"severity": "minor"}, {"fail_on": "major", "expect": "no_worse"}, "failed"),
        ({"severity": "major"}, {"fail_on": "major", "expect": "unsafe"}, "passed"),
        ({"severity": "major"}, {"fail_on": "major", "max_ulp": 1e9}, "failed"),
        ({"severity": "minor"}, {"fail_on": "major", "max_ulp": 1}, "failed"),
        ({"severity": "minor", "undecided": 1}, {"fail_on": "major"}, "inconclusive"),
        ({"severity": "minor", "unrepresentable": 1}, {"fail_on": "major"}, "inconclusive"),
        ({"severity": "minor", "stopped_early": True}, {"fail_on": "major"}, "inconclusive"),
        ({"verdict": "inconclusive", "severity": None}, {"fail_on": "critical"}, "inconclusive"),
        (OPEN | {"severity_at_worst": "edge"}, {"fail_on": "major"}, "passed"),
        (OPEN | {"severity_at_worst": "edge"}, {"fail_on": "edge"}, "inconclusive"),
        (OPEN | {"severity_at_worst": "edge"}, {}, "inconclusive"),
        (OPEN | {"severity_at_worst": "edge"}, {"fail_on": "skipped"}, "inconclusive"),
        (
            OPEN | {"severity_at_worst": "edge", "undecided": 1},
            {"fail_on": "major"},
            "inconclusive",
        ),
        ({"severity": "minor", "severity_at_worst": "major"}, {"fail_on": "major"}, "inconclusive"),
        (CLEAN | DROPS_NAN, {"fail_on": "major"}, "passed"),
        (CLEAN | DROPS_NAN, {"fail_on": ["major", "nan_dropped"]}, "failed"),
        (DROPS_NAN, {"fail_on": "nan_dropped", "max_ulp": 1e9}, "failed"),
        ({"undecided": 1}, {"max_ulp": 1e9}, "inconclusive"),
        ({"unrepresentable": 1}, {"max_ulp": 1e9}, "inconclusive"),
        ({"stopped_early": True}, {"max_ulp": 1e9}, "inconclusive"),
    ],
)
def test_fail_on_and_what_was_not_judged(cancels, result, expected, status):
    changed = cancels.results[0].model_copy(update=result)
    report = cancels.model_copy(update={"results": [changed], "verdict": changed.verdict})
    assert Expectation(**expected).assess(report).status == status


@pytest.mark.parametrize(
    ("fields", "stops"),
    [
        ({}, True),
        ({"fail_on": "major", "expect": "safe"}, True),
        ({"stop_early": False}, False),
        ({"max_ulp": 1}, False),
        ({"expect": "unsafe"}, False),
        ({"repair": True}, False),
    ],
)
def test_a_gate_stops_early_unless_it_needs_the_figures(fields, stops):
    assert Expectation.split(fields)[1].get("stop_early", False) is stops


def test_a_skipped_program_does_not_pass_but_an_entry_for_other_formats_does():
    programs = '(FPCore (x) (- x)) (FPCore (x) :name "mine" (tgamma x))'
    for expected in ({}, {"max_ulp": 1}, {"fail_on": "critical"}):
        with pytest.raises(AssertionError, match="`mine` could not be judged"):
            assert_safe(fpcore=programs, dtype="fp16", **expected)
    entry = {"approximation": "migraphx.gelu_erf", "dtype": ["fp16", "int8"], "points": {"x": [0]}}
    assert assert_safe(**entry).skipped
    with pytest.raises(AssertionError, match="skipped"):
        assert_safe(**entry, fail_on="skipped")


def test_the_recommended_setting_fails_exactly_the_three_regressions():
    suite = Path(__file__).parents[3] / "docs" / "numerics.toml"
    checks = run_suite(suite, lambda fields: ulpgate.evaluate(**fields)).checks
    assert [check.status for check in checks] == ["passed"] * 7 + ["failed"] * 3
    assert all(check.headline.startswith(("critical", "major")) for check in checks[7:])


def test_a_suite_writes_junit_and_markdown(tmp_path):
    outcome = run(tmp_path, SUITE)
    assert outcome.exit_code == 1
    suite = ElementTree.fromstring(outcome.junit_xml().encode()).find("testsuite")
    assert [suite.get(count) for count in ("tests", "failures", "errors")] == ["2", "1", "0"]
    passing, failing = suite.findall("testcase")
    assert passing.find("failure") is None
    assert failing.get("name").startswith("<b>a | b</b>")
    assert "0x1p-12" in failing.find("failure").text
    assert "1 of 2 checks passed" in outcome.markdown()
    assert r"| \<b\>a \| b\</b\>" in outcome.markdown()


def test_a_suite_as_windows_saves_it_gives_the_same_result(tmp_path):
    typed = SUITE.replace("fp16", "FP16").replace("torch", "Torch").replace('"safe"', '"SAFE"')
    saved = run(tmp_path, "\ufeff" + typed.replace("\n", "\r\n"))
    assert saved.markdown() == run(tmp_path, SUITE).markdown()


def test_a_bad_check_is_an_error_and_the_rest_still_run(tmp_path):
    outcome = run(tmp_path, SUITE.replace("expect", "expected"))
    assert [check.status for check in outcome.checks] == ["error", "failed"]
    assert "did you mean 'expect'" in outcome.checks[0].message
    assert outcome.exit_code == 2


def test_files_are_found_beside_the_suite(tmp_path):
    np.savez(tmp_path / "a.npz", fine=[3.0], tiny=[2.0**-12])
    (tmp_path / "r.json").write_text('{"candidate": "(1 + x) - 1", "dtype": "fp16"}')
    check = '[[check]]\nfile = "r.json"\ntensors.x = {{ file = "a.npz", name = "{}" }}\n'
    outcome = run(tmp_path, "".join(map(check.format, ["fine", "tiny", "absent"])))
    assert [check.status for check in outcome.checks] == ["passed", "failed", "error"]
    assert [check.name for check in outcome.checks] == ["r.json", "r.json (2)", "r.json (3)"]


def test_cuda_source_is_read_from_beside_the_suite(tmp_path):
    (tmp_path / "f.cu").write_text("source")
    (tmp_path / "s.toml").write_text('[[check]]\ncandidate = { cuda_file = "f.cu" }')

    def refuse(fields):
        raise RequestError("got", repr(fields))

    message = run_suite(tmp_path / "s.toml", refuse).checks[0].message
    assert message == "got: {'stop_early': True, 'candidate': {'cuda': 'source'}}"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "empty"),
        ("[defaults]", "no checks"),
        ("[check]\nname = 'a'", "no checks"),
        ("[[checks]]", "'checks' at its top level"),
        ("[[check]\n", "not valid TOML.*line 1"),
    ],
)
def test_what_is_no_suite_never_passes(tmp_path, text, cause):
    with pytest.raises(RequestError, match=cause):
        run(tmp_path, text)
