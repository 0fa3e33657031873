"""The list of reports, jobs in progress, the token, and what an earlier release stored."""

import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.service.dashboard.pages import TOKEN, box, fits_a_phone, press, region
from tests.service.harness import serving

# x*x overflows from 256 on in fp16, and not here in bf16.
SQUARES = {"baseline": "abs(x)", "candidate": "sqrt(x*x)", "ranges": {"x": [128, 512]}}


def test_rows_tell_runs_apart_and_filters_hold_of_one_result(page, api):
    api.report(SQUARES | {"dtype": ["fp16", "bf16"]})
    api.report({"approximation": "sample.halve", "dtype": "fp16", "tolerance": "torch"})
    page.visit("#/history")
    titles, outcomes = page.locator(".history th a"), page.locator(".history .chip")
    expect(titles).to_have_text(["sample.halve with changes", "sqrt(x*x)"])
    expect(page.locator(".description")).to_contain_text(["torch", "x in [128, 512]"])
    expect(outcomes).to_contain_text(["fp16✓safe", "fp16✕unsafecritical", "bf16✓safe"])
    fits_a_phone(page)

    for typed, found in (("halv", "sample.halve"), ("abs(x)", "sqrt(x*x)")):
        page.get_by_role("searchbox").fill(typed)
        expect(titles.locator("code")).to_have_text([found])
    page.get_by_label("Format").select_option("bf16")
    page.get_by_label("Severity").select_option("critical")
    expect(page.get_by_text("No report matches")).to_be_visible()
    page.get_by_label("Severity").select_option("")
    page.reload()
    expect(outcomes).to_have_text(["bf16✓safe"])
    titles.click()
    expect(page.locator(".headline")).to_have_text("✓safebf16")


def test_a_filter_finds_a_milder_result_and_hides_no_worse_one(page, api):
    api.report(SQUARES | {"dtype": ["fp16", "bf16"]})
    # A running fp16 sum of ones stops at 2,048, and a single one is exact.
    ones = {"candidate": {"formula": "sum(x)", "order": "sequential"}, "ranges": {"x": [1, 1]}}
    api.report(ones | {"dtype": "fp16", "length": [1, 4096], "samples": 16})
    page.visit("#/history?verdict=safe&q=sqrt")
    outcomes = page.locator(".history .chip")
    expect(outcomes).to_have_text(["fp16✕unsafecritical", "bf16✓safe"])
    (item,) = api.get("/reports?q=sum").json()["items"]
    page.visit(f"#/history?verdict={item['results'][0]['verdict']}&dtype=fp16")
    expect(outcomes).to_have_text([re.compile("^fp16✕unsafe"), re.compile("^↳ 1 of 2.*safe$")])
    page.locator(".history th a").click()
    expect(page.locator(".headline strong")).to_have_text("fp16, length 1")


def test_reports_are_found_by_entry_and_by_names_as_people_spell_them(page, api):
    for name in ("exp", "expm1", "h_swish"):
        request = {"approximation": f"megengine.{name}", "points": {"x": [1]}}
        api.report(request | {"dtype": ["fp16", "bf16"] if name == "h_swish" else "fp32"})
    page.visit("#/catalogue/megengine.exp")
    page.get_by_role("link", name="Its reports").click()
    titles = page.locator(".history th a code")
    expect(titles).to_have_text(["megengine.exp"])
    page.get_by_label("Entry").select_option("")
    expect(titles).to_have_count(3)
    for typed, formats in (("h-swish", ["fp16", "bf16"]), ("megengine float16", ["fp16"])):
        page.get_by_role("searchbox").fill(typed)
        expect(page.locator(".history .format")).to_have_text(formats)
        expect(titles).to_have_text(["megengine.h_swish"])


@pytest.mark.parametrize("fragment", ["#/history", "#/catalogue/sample.halve", "#/reports/job0"])
def test_updates_go_on_once_a_declined_token_is_given(page, jobs, refusals, fragment):
    refusals.add(401)
    job = jobs.add("sample.halve", "fp16", "running")
    page.visit(fragment)
    expect(page.get_by_text("25%")).to_be_visible()
    page.route("**/reports**", lambda route: route.fulfill(status=401), times=1)
    press(page, "Not now")
    expect(page.get_by_text("not being updated")).to_be_visible()
    job["progress"] = 0.75
    press(page, "Enter it and go on")
    page.get_by_label("Token", exact=True).fill(TOKEN)
    press(page, "Continue")
    expect(page.get_by_text("75%")).to_be_visible()
    expect(page.get_by_text("not being updated")).to_be_hidden()


def test_an_emptied_last_page_turns_back_and_a_restart_is_waited_out(page, jobs, refusals):
    refusals.add(502)
    jobs.finish(jobs.add("sample.halve", "fp16"), "safe")
    for _ in range(25):
        jobs.add("sample.halve", "fp32", "running")
    jobs.is_down = True
    page.visit("#/history?offset=25")
    expect(page.get_by_role("alert")).to_contain_text("not answering")
    jobs.is_down = False
    press(page, "Delete")
    page.get_by_role("dialog").get_by_role("button", name="Delete").click()
    expect(page.get_by_text("25 of 25")).to_be_visible()

    newest = page.locator(".history .badge").first
    jobs.is_down = True
    expect(newest).to_have_text("no answer")
    jobs.is_down = False
    expect(newest).to_have_text("running 25%")


def test_a_job_shows_progress_or_silence_and_can_be_cancelled(page, jobs, refusals):
    refusals.update({409, 502})
    job = jobs.add("sample.halve", "fp32", "running", shared=True)
    page.visit(f"#/reports/{job['id']}")
    expect(page.get_by_role("progressbar")).to_have_attribute("value", "0.25")
    jobs.is_down = True
    expect(page.get_by_text("not answering")).to_be_visible()
    expect(page.get_by_role("progressbar")).not_to_have_attribute("value", "0.25")
    jobs.is_down = False
    press(page, "Cancel")
    press(page, "Cancel for everyone")
    expect(page.get_by_text("The job was cancelled, so there is no verdict")).to_be_visible()


def test_it_asks_for_the_token_and_then_says_that_a_link_is_dead(page, refusals):
    refusals.update({401, 404})
    page.visit("#/history")
    expect(page.get_by_text("No reports yet")).to_be_visible()
    press(page, "Forget token")
    press(page, "Not now")
    press(page, "Enter the token")
    page.get_by_label("Token", exact=True).fill("wrong")
    press(page, "Continue")
    expect(page.get_by_role("dialog")).to_contain_text("refused that token")
    page.get_by_label("Token", exact=True).fill(f" {TOKEN} ")
    press(page, "Continue")
    expect(page.get_by_text("No reports yet")).to_be_visible()
    page.visit("#/reports/none")
    expect(page.get_by_role("alert")).to_contain_text("no report")


def test_the_api_docs_work_offline_and_take_the_token(page):
    page.visit("#/history")
    page.get_by_role("link", name="API").click()
    page.locator(".btn.authorize").click()
    page.locator(".auth-container input").fill(TOKEN)
    press(page, "Apply credentials")
    press(page, "Close")
    route = page.locator(".opblock", has=page.locator("[data-path='/capabilities']"))
    route.locator(".opblock-summary-control").click()
    press(page, "Try it out")
    press(page, "Execute")
    expect(route.locator(".live-responses-table")).to_contain_text('"source": true')

    route = page.locator(".opblock", has=page.locator("[data-path='/evaluate']"))
    route.locator(".opblock-summary-control").click()
    for name in ("Try it out", "Execute"):
        route.get_by_role("button", name=name).click()
    reply = route.locator(".live-responses-table")
    expect(reply).to_contain_text('"status": "done"')
    assert reply.locator("*").count() < 1000  # an element for each token would freeze the tab


@pytest.mark.parametrize("store", ["store_format_1", "store_format_2"])
def test_what_a_release_stored_opens_whole_in_every_page(page, tmp_path, store):
    shutil.copytree(Path(__file__).parents[1] / "jobs" / store, tmp_path / "data")
    with serving(tmp_path) as old:
        items = old.get("/reports?status=done").json()["items"]
        assert len(items) >= 4
        page.goto(f"{old.url}/#/history")
        expect(page.get_by_text("from an earlier entry or engine")).to_be_visible()
        for item in items:
            page.goto(f"{old.url}/#/reports/{item['id']}?result=0")
            expect(page.locator(f".title a[href*='{item['id']}']").first).to_be_visible()
            report = old.get(f"/reports/{item['id']}").json()
            first = report.get("results", [report])[0]
            verdict = region(page, "Verdict")
            expect(verdict.locator(".badge")).to_have_class(f"badge {first['verdict']}")
            if not first.get("statements"):
                expect(verdict).to_contain_text(first["summary"].replace("`", ""))
            expect(page.locator(".plot:not(:has(.main-svg))")).to_have_count(0)
            if item["kind"] == "evaluation":
                press(page, "Edit and rerun")
                expect(box(page, "candidate")).not_to_be_empty()
        page.goto(f"{old.url}/#/compare")
        expect(page.get_by_role("alert")).to_contain_text("--allow-source")
        page.goto(f"{old.url}/#/catalogue")
        expect(page.locator(".matrix .run").first).to_be_visible()
        expect(page.locator(".matrix .badge")).to_have_count(0)
