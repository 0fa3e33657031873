"""Comparing two tensor programs, from the form to the witness."""

import pytest
from playwright.sync_api import expect

from tests.service.dashboard.pages import box, fits_a_phone, next_report, press, region
from tests.service.programs import BASELINE, ONE_SIZE, OVERFLOWING

pytestmark = pytest.mark.torch
pytest.importorskip("torch")


def figure_of(page, name):
    plot = page.get_by_role("img", name=name).first.locator(".js-plotly-plot")
    return {trace.get("name"): trace for trace in plot.evaluate("plot => plot.data")}


def test_a_comparison_goes_from_the_form_to_a_witness_and_back(page, api, tmp_path, refusals):
    refusals.add(422)
    (tmp_path / "model.py").write_text(BASELINE)
    (tmp_path / "helper.py").write_text(OVERFLOWING)
    page.visit("#/compare")
    with page.expect_file_chooser() as chooser:
        press(page, "Open a file as the baseline")
    chooser.value.set_files(tmp_path / "model.py")
    expect(box(page, "baseline")).to_have_value(BASELINE)
    box(page, "files").set_input_files(tmp_path / "helper.py")
    box(page, "candidate").fill("import helper\nclass ModelNew(:")
    press(page, "Compare")
    expect(page.get_by_role("alert")).to_contain_text("Candidate, line 2")
    box(page, "candidate").fill(f"{OVERFLOWING}import helper  # <b>text</b>")
    report = next_report(page, api, lambda: press(page, "Compare"))

    expect(page.locator(".headline .outcome")).to_have_text("✕unsafecritical")
    expect(region(page, "What was compared").locator("mark").first).to_contain_text("x * x")
    expect(region(page, "Beside the baseline").locator("tbody tr")).to_have_count(2)
    outcomes = [trial["outcome"] for trial in report["trial_results"]]
    trials = figure_of(page, "Error of each trial")
    assert len(trials["failed"]["x"]) == outcomes.count("regression")
    assert len(trials["error, passed"]["x"]) == outcomes.count("passed")
    assert figure_of(page, "Map of the error")["infinite or NaN"]["x"]
    page.get_by_role("link", name="As a test").first.click()
    expect(page.get_by_role("dialog").locator("pre")).to_have_text(report["witnesses"][0]["test"])
    page.keyboard.press("Escape")
    expect(page.locator("main b")).to_have_count(0)
    fits_a_phone(page)

    press(page, "Edit and rerun")
    assert next_report(page, api, lambda: press(page, "Compare"))["id"] == report["id"]
    page.visit("#/history?kind=comparison")
    expect(page.locator(".history .chip")).to_contain_text(["fp16✕unsafecritical"])


def test_refused_trials_never_read_as_passed(page, api):
    report = api.post(
        "/compare?wait=240", json={"baseline": BASELINE, "candidate": ONE_SIZE}
    ).json()
    page.visit(f"#/reports/{report['id']}")
    refused, passed = report["refused"], report["trials"] - report["refused"] - report["doubtful"]
    expect(region(page, "In figures")).to_contain_text(f"passed{passed}failed0refused{refused}")
    trials = figure_of(page, "Error of each trial")
    assert (len(trials["refused"]["x"]), len(trials["error, passed"]["x"])) == (refused, passed)
    page.get_by_text("refused, and so not judged").click()
    expect(region(page, "Trials").locator("tbody tr").first).to_contain_text("only the tuned size")


@pytest.mark.parametrize(
    ("name", "verdict"),
    [("Attention that divides last", "unsafe"), ("A sum in another order", "likely_safe")],
)
def test_the_examples_show_both_verdicts(page, api, name, verdict):
    page.visit("#/compare")
    press(page, name)
    assert next_report(page, api, lambda: press(page, "Compare"))["verdict"] == verdict
