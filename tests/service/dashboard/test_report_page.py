"""Reading a report, and running again from it."""

import re

from playwright.sync_api import expect

# In fp16, x*x overflows from |x| = 256 = sqrt(2^16) on.
ROOT_OF_SQUARE = {"baseline": "abs(x)", "candidate": "sqrt(x*x)", "dtype": "fp16"}
HYPOT = {"baseline": "hypot(x, y)", "candidate": "sqrt(x*x + y*y)", "dtype": "fp8e5m2"}
VARIANCE = {
    "baseline": "d = x - mean(x); mean(d*d)",
    "candidate": "mean(x*x) - mean(x)*mean(x)",
    "dtype": "fp32",
    "length": 8,
}
PHONE = {"viewport": {"width": 360, "height": 740}, "is_mobile": True, "has_touch": True}
MARKUP = '<a href="/x">a</a><b>%{x}&amp;'


def next_report(page, api, action):
    """The report that an action starts, once the page shows it."""
    with page.expect_response("**/evaluate?*") as reply:
        action()
    started = reply.value.json()["id"]
    page.wait_for_url(f"**/reports/{started}")
    expect(page.locator(f"a[href^='reports/{started}/kernel']")).to_be_visible()
    return api.get(f"/reports/{started}").json()


def drag(page, plot, start, end):
    """`start` and `end` are fractions of the plot's area, from its top left."""
    area = plot.locator(".nsewdrag").first
    area.scroll_into_view_if_needed()
    box = area.bounding_box()
    (x0, y0), (x1, y1) = (
        (box["x"] + across * box["width"], box["y"] + down * box["height"])
        for across, down in (start, end)
    )
    page.mouse.move(x0, y0)
    page.mouse.down()
    page.mouse.move(x1, y1, steps=3)
    page.mouse.up()


def test_the_plot_marks_overflow_where_it_is_and_a_selection_reruns(report_page, api):
    page = report_page(ROOT_OF_SQUARE | {"ranges": {"x": [16, 4096]}})
    curve = page.get_by_role("img", name="Worst error against input")
    expect(curve.locator(".shape-label-text", has_text="overflow")).to_be_visible()
    # The axis spans eight binades, and overflow takes the last four.
    layout = curve.locator(".js-plotly-plot").evaluate("plot => plot.layout")
    (shade,) = [shape for shape in layout["shapes"] if shape["yref"] == "y domain"]
    size = layout["xaxis"]["range"][1]
    assert (round(shade["x0"] / size, 1), shade["x1"]) == (0.5, size)

    report = next_report(page, api, lambda: drag(page, curve, (0.13, 0.5), (0.37, 0.5)))
    low, high = report["request"]["ranges"]["x"]
    assert 30 < low < 35
    assert 120 < high < 130
    assert report["verdict"] == "safe"

    page.go_back()
    safe_range = page.get_by_role("region", name="Safe ranges").get_by_role("button")
    expect(safe_range).to_have_text(["[16, 255.875]"])
    assert next_report(page, api, safe_range.click)["verdict"] == "safe"


def test_two_variables_get_a_heat_map_for_each_side(report_page, api):
    page = report_page(HYPOT)
    candidate = page.get_by_role("img", name="Heat map of the candidate")
    expect(candidate.locator(".legendtext")).to_have_text(["overflow", "over tolerance"])
    baseline = page.get_by_role("img", name="Heat map of the baseline")
    expect(baseline.locator(".hm image")).to_have_count(1)
    expect(baseline.locator(".legendtext")).to_have_count(0)

    report = next_report(page, api, lambda: drag(page, candidate, (0.6, 0.6), (0.9, 0.9)))
    ranges = report["request"]["ranges"]
    assert 0 < ranges["x"][0] < ranges["x"][1]
    assert ranges["y"][0] < ranges["y"][1] < 0


def test_rows_show_the_onset_of_each_family_on_a_dark_phone(report_page):
    page = report_page(VARIANCE, color_scheme="dark", **PHONE)
    onsets = page.get_by_role("region", name="Onset by family")
    onsets.get_by_role("button", name=re.compile("^offset ✕")).tap()
    expect(onsets.locator(".xtitle")).to_have_text("ratio of mean to spread")
    onsets.get_by_role("button", name=re.compile("^normal")).tap()
    expect(onsets.locator(".xtitle")).to_have_text("magnitude")
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["viewport"]["width"]

    paper = onsets.locator(".main-svg").first
    expect(paper).to_have_css("background-color", re.compile(r"rgb\(\d\d, \d\d, \d\d\)"))
    page.get_by_role("button", name="Switch between light and dark").tap()
    expect(paper).to_have_css("background-color", "rgb(255, 255, 255)")


def test_many_results_open_on_the_worst_and_each_has_a_link(report_page):
    page = report_page({"approximation": "sample.*", "dtype": "fp16"})
    verdict = page.locator(".verdict .badge")
    expect(verdict).to_have_text("✕unsafe")
    page.get_by_role("row", name="halve").get_by_role("button").click()
    expect(verdict).to_have_text("✓safe")
    page.reload()
    expect(verdict).to_have_text("✓safe")


def test_a_repair_is_one_click_from_a_rerun_against_the_same_reference(report_page, api):
    page = report_page({"candidate": "sqrt(x*x)", "dtype": "fp16"})
    found = next_report(page, api, page.get_by_role("button", name="Find repairs").click)
    first = page.get_by_role("region", name="Repairs").get_by_role("listitem").first
    expect(first.locator(".badge")).to_have_text("✓safe")
    rerun = next_report(page, api, first.get_by_role("button", name="Run it").click)
    assert rerun["verdict"] == found["results"][0]["repairs"][0]["verdict"]
    assert rerun["request"]["reference"] == "sqrt(x*x)"


def test_the_kernel_script_and_tables_are_the_services_own(report_page, api):
    page = report_page(ROOT_OF_SQUARE)
    for name in ("CUDA kernel", "NumPy script", "Markdown"):
        link = page.get_by_role("link", name=name)
        link.click()
        served = api.get(link.get_attribute("href")).raise_for_status().text
        assert page.get_by_role("dialog").locator("pre").text_content() == served
        page.keyboard.press("Escape")
    link = page.get_by_role("link", name="CSV")
    with page.expect_download() as download:
        link.click()
    assert download.value.path().read_bytes() == api.get(link.get_attribute("href")).content


def test_text_stays_text_in_pages_and_plots(report_page):
    def alter(report):
        result = report["results"][0]
        result["summary"] = result["witnesses"][0]["trace"][0]["text"] = MARKUP
        result["profile"]["variables"] = [MARKUP]
        for witness in result["witnesses"]:
            witness["inputs"] = {MARKUP: witness["inputs"]["x"]}

    page = report_page(ROOT_OF_SQUARE | {"candidate": f"sqrt(x*x)  # {MARKUP}"}, alter)
    curve = page.get_by_role("img", name="Worst error against input")
    expect(curve.locator(".xtitle")).to_have_text(MARKUP)
    curve.locator(".nsewdrag").first.hover()
    expect(curve.locator(".hoverlayer")).to_contain_text(f"{MARKUP} in [")
    for place in ("h1", ".lead", ".source", ".trace tbody th"):
        expect(page.locator(place).first).to_contain_text(MARKUP)
    expect(page.locator("main b, main a[*|href='/x']")).to_have_count(0)


def test_only_the_dashboards_own_files_are_served(api):
    assert "default-src 'self'" in api.get("/").headers["content-security-policy"]
    etag = api.head("/static/plotly.min.js").headers["etag"]
    assert api.get("/static/plotly.min.js", headers={"If-None-Match": etag}).status_code == 304
    for name in ("widgetbundle.js", "..%2Fdashboard.py"):
        assert api.get(f"/static/{name}").status_code == 404
