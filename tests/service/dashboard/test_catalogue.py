"""The matrix of entry by format, and an entry's page."""

import re

from playwright.sync_api import expect

from tests.service.dashboard.pages import box, copied_request, fits_a_phone, press, region
from tests.service.harness import ENDLESS

EMPTY = ["▸ 63K", "◷ 4.3B"]


def test_a_cell_belongs_to_the_entry_as_it_is(page, api):
    # Safe on this range, which must not be taken for the entry's verdict.
    narrowed = {"approximation": "sample.root_of_square", "dtype": "fp16", "ranges": {"x": [1, 2]}}
    assert api.report(narrowed)["verdict"] == "safe"
    page.visit("")
    page.get_by_label("Project").select_option("<b>Sample</b>")
    cells = page.locator(".matrix td")
    expect(cells).to_have_text(EMPTY * 2)
    expect(page.locator(".description").first).to_have_text("<img src=x onerror=alert(1)> halves")
    press(page, re.compile("Fill in 2 quick cells"))
    expect(cells).to_contain_text(["✓safe", EMPTY[1], "✕unsafecritical", EMPTY[1]])

    file, broken = api.catalogue / "catalogue.toml", api.catalogue / "typo.toml"
    original = file.read_text()
    try:
        file.write_text(original.replace('"x*0.5"', '"x*0.25"'))
        broken.write_text("[[entry]\n")
        page.reload()
        expect(page.get_by_role("alert")).to_contain_text("typo.toml")
        expect(cells.first).to_have_text(EMPTY[0])
        cells.first.get_by_role("button").click()
        expect(cells.first).to_contain_text("unsafe")
    finally:
        file.write_text(original)
        broken.unlink()
    page.reload()
    expect(cells.first).to_have_text("✓safe")

    page.get_by_label("Severity").select_option("critical")
    expect(page.locator(".matrix tbody th > a")).to_have_text(["sample.root_of_square"])
    cells.first.get_by_role("link").click()
    expect(page.locator(".headline .outcome")).to_have_text("✕unsafecritical")


def test_search_takes_what_people_type_and_back_keeps_the_place(page):
    page.visit("#/catalogue")
    names, search = page.locator(".matrix tbody th > a"), page.get_by_role("searchbox")
    for typed, found in (
        ("Root-of-square", "sample.root_of_square"),
        ("rewrite_division", "sample.halve"),
        ("sample halve fp16", "sample.halve"),
        ("sample halve torch.Float16", "sample.halve"),
    ):
        search.fill(typed)
        expect(names).to_have_text([found])
    expect(page.locator(".matrix thead th")).to_have_text(["Entry", "fp16"])

    search.fill("e")
    names.last.scroll_into_view_if_needed()
    scroll = page.evaluate("scrollY")
    assert scroll > 1000
    names.last.click()
    expect(region(page, "Origin")).to_be_visible()
    page.go_back()
    expect(search).to_have_value("e")
    page.wait_for_function(f"() => scrollY === {scroll}")
    fits_a_phone(page)


def test_an_entry_has_a_page_and_opens_in_a_format_that_it_takes(page):
    page.visit("#/catalogue/sample.halve")
    expect(region(page, "Formulas").locator("pre")).to_have_text(["x*0.5", "x/2"])
    expect(region(page, "Origin")).to_contain_text("src/rewrite_division.cpp")
    expect(page.locator(".matrix td")).to_have_text(EMPTY)
    page.visit("#/catalogue/whole.twice")
    expect(page.get_by_role("heading", level=1)).to_have_text("whole.twice")
    press(page, "Open in the form")
    assert copied_request(page) == {"approximation": "whole.twice", "dtype": ["int8"]}


def test_a_fill_outlives_a_reload_and_stop_spares_the_jobs_of_others(page, jobs, refusals):
    refusals.add(409)
    jobs.add("sample.halve", "fp32")
    page.visit("#/catalogue?search=gelu&format=fp32")
    expect(page.locator(".run.long").nth(3)).to_be_visible()
    total = page.locator(".run.long").count()
    press(page, re.compile("long sweeps"))
    press(page, "Start them")
    expect(page.locator(".working[href]")).to_have_count(3)

    page.visit("#/catalogue?search=root_of_square")
    page.get_by_role("button", name="Run sample.root_of_square in fp16").click()
    expect(page.locator(".working[href]")).to_have_count(1)  # long jobs do not hold it up
    jobs.finish(jobs.items[0], "safe")
    jobs.finish(jobs.items[1], "no_worse")
    page.visit("#/catalogue?format=fp32")
    page.reload()
    expect(page.locator(".working")).to_have_count(total)
    expect(page.locator(".working[href]")).to_have_count(4)  # the next one was sent

    jobs.items[0]["shared"] = True
    page.locator(".matrix td").last.scroll_into_view_if_needed()
    expect(page.get_by_role("button", name="Stop")).to_be_in_viewport()
    press(page, "Stop")
    expect(page.get_by_role("dialog")).to_contain_text("2 jobs that someone else")
    press(page, "Not now")
    expect(page.locator(".working")).to_have_count(2)
    assert len(jobs.having("cancelled")) == 2
    press(page, "Stop")
    press(page, "Cancel for everyone")
    expect(page.get_by_role("button", name="Stop")).to_be_hidden()
    assert not jobs.having("queued")


def test_a_cell_follows_its_job_through_failure_deletion_and_silence(page, jobs, refusals):
    refusals.add(502)
    jobs.add("sample.halve", "fp16", "failed", error="out of memory")
    sweep = jobs.add("sample.halve", "fp32", "running")
    page.visit("#/catalogue/sample.halve")
    cells = page.locator(".matrix td")
    expect(cells).to_have_text(["failed, retry", "25%"])
    expect(page.get_by_text("fp16 failed: out of memory")).to_be_visible()

    jobs.is_down = True
    expect(cells.last).to_have_text("no answer")
    jobs.items.remove(sweep)
    jobs.finish(jobs.add("sample.halve", "fp16"), "safe", warnings=["nan_dropped"])
    jobs.is_down = False
    expect(cells).to_have_text(["✓safe⚠ 1", EMPTY[1]])
    expect(page.get_by_text("out of memory")).to_be_hidden()


def test_cudas_functions_have_cells_of_their_own(page, api):
    api.report({"approximation": "sample.halve", "dtype": "fp16", "backend": "cpu"})
    page.visit("#/catalogue/sample.halve")
    cell = page.locator(".matrix td").first
    expect(cell).to_have_text("✓safe")
    press(page, re.compile("CUDA's"))
    expect(cell).to_have_text(EMPTY[0])
    cell.get_by_role("button").click()
    expect(cell).to_have_text("✓safe")
    cuda, ideal = api.get("/reports").json()["items"]
    assert cuda["results"][0]["backend"] in ("simulator", "gpu")
    page.visit("#/catalogue?search=sample.halve")
    expect(cell.get_by_role("link")).to_have_attribute("href", re.compile(cuda["id"]))
    press(page, "Ideal functions")
    expect(cell.get_by_role("link")).to_have_attribute("href", re.compile(ideal["id"]))


def test_an_open_page_shows_a_verdict_beside_the_formulas_that_it_is_of(page, api):
    page.visit("#/catalogue/sample.halve")
    formulas, file = region(page, "Formulas").locator("pre"), api.catalogue / "catalogue.toml"
    expect(formulas).to_have_text(["x*0.5", "x/2"])
    original = file.read_text()
    try:
        file.write_text(original.replace('"x*0.5"', '"x*0.25"'))
        page.get_by_role("button", name="Run sample.halve in fp16").click()
        expect(page.locator(".matrix td").first).to_contain_text("unsafe")
        assert formulas.all_text_contents() == ["x*0.25", "x/2"]
    finally:
        file.write_text(original)


def test_stop_asks_nothing_about_a_job_that_this_browser_asked_for_twice(page, api):
    holder = api.queue(ENDLESS)  # keeps the next long job in the queue
    for _ in range(2):
        page.visit("#/catalogue/sample.halve")
        press(page, "Open in the form")
        box(page, "dtype.fp32").check()
        press(page, "Evaluate")
        expect(page.get_by_text("Queued")).to_be_visible()
    page.visit("#/catalogue")
    press(page, "Stop")
    expect(page.get_by_role("button", name="Stop")).to_be_hidden()
    statuses = [item["status"] for item in api.get("/reports").json()["items"]]
    assert statuses == ["cancelled", "running"]

    page.visit(f"#/reports/{holder}")
    press(page, "Cancel")
    expect(page.get_by_role("dialog")).to_contain_text("someone else")
