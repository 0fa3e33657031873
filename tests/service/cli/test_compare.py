import json
import subprocess
import sys

import pytest

from tests.service.harness import cluster
from tests.service.programs import BASELINE, ONE_SIZE, OVERFLOWING, SOUND

pytestmark = pytest.mark.torch


@pytest.fixture
def compare(ulpgate, tmp_path, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)

    def run(source, *flags):
        (tmp_path / "model.py").write_text(BASELINE)
        (tmp_path / "model_new.py").write_text(f"{source}print('loading')\n")
        return ulpgate("compare", "model.py", "model_new.py", *flags)

    return run


def test_an_overflow_fits_a_screen_and_its_saved_test_fails(compare, tmp_path):
    outcome = compare(OVERFLOWING, "--export", "found", "--markdown", "report.md")
    lines = outcome.stdout.splitlines()
    assert (outcome.exit_code, lines[0].split(":")[0]) == (1, "critical")
    assert (len(lines) <= 40, "loading" in outcome.stdout) == (True, False)
    assert "`x * x`" in (tmp_path / "report.md").read_text()
    test = tmp_path / "found" / "test_overflow_0.py"
    run = subprocess.run([sys.executable, "-m", "pytest", test], capture_output=True, text=True)
    assert (run.returncode, "AssertionError" in run.stdout) == (1, True), run.stdout


def test_flags_are_the_options(compare):
    flags = ["--range", "x=1:100", "--no-sizes", "--trials", 20, "--vary", "x", "--arch", 80]
    outcome = compare(OVERFLOWING, *flags, "--json")
    report = json.loads(outcome.stdout)
    assert (outcome.exit_code, report["verdict"]) == (0, "likely_safe")
    assert [size["shapes"] for size in report["sizes"]] == [{"x": [8, 64]}]
    refused = compare(SOUND, "--trials", 0)
    assert (refused.exit_code, refused.stdout, "trials" in refused.stderr) == (2, "", True)


def test_refused_trials_are_counted_apart_and_explained(compare):
    report = json.loads(compare(ONE_SIZE, "--json").stdout)
    passed = report["trials"] - report["refused"] - report["doubtful"]
    shown = compare(ONE_SIZE).stdout
    assert report["refused"]
    assert f"{passed} passed, 0 failed, {report['refused']} were refused" in shown
    assert "only the tuned size" in shown


def test_a_cluster_gives_the_same_trials(compare, tmp_path):
    pytest.importorskip("distributed")
    flags = ["--trials", 20, "--json"]
    with cluster(tmp_path, workers=1) as (address, *_):
        spread = json.loads(compare(OVERFLOWING, *flags, "--scheduler", address).stdout)
    alone = json.loads(compare(OVERFLOWING, *flags).stdout)
    assert spread["trial_results"] == alone["trial_results"]
