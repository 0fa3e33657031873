"""Reading a report, and running again from it."""

import codecs
import re

import pytest
from playwright.sync_api import expect

from tests.service.dashboard.pages import PHONE, WIDE, fits_a_phone, next_report, press, region

# In fp16, x*x overflows from |x| = 256 = sqrt(2^16) on.
ROOT_OF_SQUARE = {"baseline": "abs(x)", "candidate": "sqrt(x*x)", "dtype": "fp16"}
HYPOT = {"baseline": "hypot(x, y)", "candidate": "sqrt(x*x + y*y)", "dtype": "fp8e5m2"}
VARIANCE = {
    "baseline": "d = x - mean(x); mean(d*d)",
    "candidate": "mean(x*x) - mean(x)*mean(x)",
    "dtype": "fp16",
    "length": 8,
}
MARKUP = '<a href="/x">a</a><b>%{x}&amp;'


@pytest.fixture(scope="module")
def shared_tab(browser):
    return browser.new_page()


@pytest.fixture
def tab(shared_tab):
    """Loading Plotly is most of a test's time, so these tests take turns in one tab."""
    yield shared_tab
    shared_tab.keyboard.press("Escape")
    shared_tab.evaluate("location.hash = '#/scan'")
    shared_tab.set_viewport_size(WIDE)


def curve_of(page):
    return page.get_by_role("img", name="Worst error against input")


def traces(plot):
    """Each named trace's data."""
    data = plot.locator(".js-plotly-plot").evaluate("plot => plot.data")
    return {trace["name"]: trace for trace in data if "name" in trace}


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


def test_the_plot_marks_overflow_where_it_is_and_a_selection_reruns(page, open_report, api):
    open_report(ROOT_OF_SQUARE | {"ranges": {"x": [16, 4096]}})
    curve = curve_of(page)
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


def test_a_report_shows_its_severity_and_each_witness_apart(page, open_report):
    def alter(report):
        witnesses = report["results"][0]["witnesses"]
        witnesses.append(witnesses[0] | {"severity": "minor"})

    open_report(ROOT_OF_SQUARE, alter)
    expect(page.locator(".headline .outcome")).to_have_text("✕unsafecritical")
    # fp16 has 2^16 codes, of which 2^11 are infinite or NaN.
    expect(region(page, "In figures")).to_contain_text("63,488")
    expect(page.locator(".lead")).to_contain_text(re.compile("^Infinite .* x\\*x overflows"))
    measures = region(page, "Measures").locator("tbody th").all_text_contents()
    assert measures[:2] == ["max error (ULP)", "reached at"]
    curve = curve_of(page)
    expect(curve.locator(".legendtext")).to_contain_text(["critical witness", "minor witness"])
    expect(curve.locator(".y2tick")).to_have_text(["regression", "violation", "overflow"])
    first, *_, twin = (number.bounding_box() for number in curve.locator(".textpoint").all())
    assert abs(first["x"] - twin["x"]) > 16  # a mark's width
    expect(page.get_by_role("img", name="Histogram").locator(".legendtext")).to_have_count(2)

    underflow = page.locator(".witness", has=page.get_by_text("underflow", exact=True))
    underflow.locator("summary").click()
    expect(underflow.locator(".culprit th")).to_have_text("x*x◀ culprit")
    expect(underflow.locator(".culprit td").nth(1)).to_have_text("0")


def test_a_curve_is_drawn_only_where_inputs_were_judged(page, open_report):
    # Of the eight binades, the precondition keeps the first and the last.
    open_report(ROOT_OF_SQUARE | {"ranges": {"x": [1, 255.9]}, "precondition": "x < 2 or x >= 128"})
    slots = traces(curve_of(page))["candidate"]["x"]
    gap = slots.index(None)
    assert (slots[gap - 1] / slots[-1], slots[gap + 1] / slots[-1]) == (1 / 8, 7 / 8)

    # Whole numbers lie 8 or more values apart here, so every slice leaves some values out.
    open_report(ROOT_OF_SQUARE | {"ranges": {"x": [16, 255]}, "precondition": "x == floor(x)"})
    expect(curve_of(page).locator(".y2tick")).to_have_text(["partly left out"])
    assert traces(curve_of(page))["candidate"]["mode"] == "markers"

    open_report(ROOT_OF_SQUARE | {"points": {"x": [1, 2, 4]}})
    expect(region(page, "What was judged")).to_contain_text("the given points")
    dots = traces(curve_of(page))["candidate"]
    first, middle, last = dots["x"]
    assert dots["mode"] == "markers"
    assert abs((middle - first) - (last - middle)) <= 1


def test_given_points_are_never_silently_swapped_for_a_range(page, open_report, api):
    open_report(ROOT_OF_SQUARE | {"points": {"x": [1, 2, 4]}})
    plot = curve_of(page).locator(".js-plotly-plot")
    assert plot.evaluate("plot => plot.layout.dragmode") is False
    page.get_by_label("x from").fill("1")
    page.get_by_label("x to").fill("2")
    swept = next_report(page, api, lambda: press(page, "Sweep this range in place of the points"))
    assert swept["results"][0]["inputs"] == 1025


def test_the_absolute_view_marks_each_witness_at_its_error(page, open_report):
    open_report({"reference": "x", "candidate": "x + 1", "dtype": "fp16", "ranges": {"x": [1, 2]}})
    expect(curve_of(page).locator(".textpoint")).to_have_count(1)
    press(page, "Absolute")
    expect(curve_of(page).locator(".ytitle")).to_have_text("worst absolute error")
    assert traces(curve_of(page))["critical witness"]["y"] == [pytest.approx(1, abs=0.002)]


def test_the_verdict_is_told_from_its_statements_and_fields(page, open_report):
    def alter(report):
        kinds = {"headline": "Open.", "verdict": "One. Two.", "family": "Apart.", "note": "Last."}
        report["results"][0] |= {
            "verdict": "inconclusive",
            "severity": None,
            "severity_at_worst": "edge",
            "headline": "Open.",
            "summary": "Never read.",
            "statements": [{"kind": kind, "text": text} for kind, text in kinds.items()],
            "simulated": True,
            "arch": "sm_80",
        }

    open_report(ROOT_OF_SQUARE, alter)
    expect(page.locator(".sentences li")).to_have_text(["One. Two.", "Last."])
    expect(page.locator(".headline")).to_have_text(
        "?inconclusiveat worst edgefp16simulated as sm_80"
    )


def test_safe_does_not_claim_that_proved_inputs_ran(page, open_report):
    open_report({"baseline": "x/2", "candidate": "x*0.5", "dtype": "fp16"})
    expect(page.locator(".headline .badge")).to_have_attribute("title", re.compile("or proved"))
    expect(region(page, "In figures")).to_contain_text("inputs, all judged")


def test_an_infinite_point_is_labelled_and_its_witness_stands_there(page, open_report):
    # e^-inf is 0, and -inf/-inf is NaN.
    sides = {"reference": "exp(x)", "candidate": "exp(x)*(x/x)", "dtype": "fp16"}
    open_report(sides | {"points": {"x": ["-inf", 1, 2]}})
    curve = curve_of(page)
    expect(curve.locator("g.xtick").first).to_have_text("-inf")
    assert traces(curve)["critical witness"]["x"] == [0.5]


def test_no_figure_reads_as_no_error_where_the_result_was_lost(page, open_report):
    def alter(report):
        step = report["results"][0]["witnesses"][0]["trace"][0]
        pairs = [(0, "5e-435"), ("inf", "2.5e+434"), (0, "0.0"), (1.5, "1.0")]
        steps = [step | {"value": value, "exact": exact} for value, exact in pairs]
        report["results"][0]["witnesses"][0]["trace"] = steps

    all_nan = {"reference": "x", "candidate": "sqrt(-x)", "dtype": "fp16", "ranges": {"x": [1, 2]}}
    open_report(all_nan, alter)
    expect(page.locator(".trace td:last-child")).to_have_text(["1", "\N{EN DASH}", "0", "0.5"])
    expect(region(page, "In figures")).to_contain_text("NaN1,025")
    expect(region(page, "In figures")).not_to_contain_text("ULP")
    expect(page.get_by_role("row", name="max error (ULP)")).to_contain_text("none finite")


def test_two_variables_get_a_heat_map_for_each_side(page, open_report, api):
    open_report(HYPOT)
    candidate = page.get_by_role("img", name="Heat map of the candidate")
    expect(candidate.locator(".legendtext")).to_contain_text(["overflow", "regression", "witness"])
    baseline = page.get_by_role("img", name="Heat map of the baseline")
    expect(baseline.locator(".hm image")).to_have_count(1)
    expect(baseline.locator(".legendtext")).to_have_count(0)

    report = next_report(page, api, lambda: drag(page, candidate, (0.6, 0.6), (0.9, 0.9)))
    ranges = report["request"]["ranges"]
    assert 0 < ranges["x"][0] < ranges["x"][1]
    assert ranges["y"][0] < ranges["y"][1] < 0


def test_a_heat_map_marks_regressions_of_parity_on_a_phone(page, open_report):
    name = "a_variable_with_a_very_long_name_indeed"
    sides = {"baseline": f"x/{name}", "candidate": f"x*(1/{name})", "parity": True}
    page.set_viewport_size(PHONE)
    open_report(sides | {"dtype": "fp8e5m2", "ranges": {"x": [1, 8], name: [1, 8]}})
    candidate = page.get_by_role("img", name="Heat map of the candidate")
    assert traces(candidate)["regression"]["x"]
    expect(candidate.locator(".textpoint").first).to_have_text("1")
    assert page.get_by_label(f"{name} from").bounding_box()["width"] >= 80
    fits_a_phone(page)


def test_a_family_that_was_not_judged_has_no_tick(page, open_report):
    open_report(VARIANCE)
    masked = region(page, "Onset by family").get_by_role("button", name="masked with -inf")
    expect(masked).to_contain_text("? not judged")


def test_a_family_says_on_which_side_it_fails_in_either_theme(page, open_report):
    failing = {
        "up to 0.1": ("up to", 0.1, [1, 1, 0, 0]),
        "from 1": ("from", 1, [0, 0, 1, 1]),
        "at 0.1": ("at", 0.1, [0, 1, 0, 0]),
        "from 10, and 1 other level": ("from", 10, [1, 0, 0, 1]),
        "at 1, and 1 other level": ("at", 1, [1, 0, 1, 0]),
        "at every level": ("every", 1, [1, 1, 1, 1]),
    }

    def alter(report):
        result = report["results"][0]
        offset = next(family for family in result["families"] if family["name"] == "offset")
        result["families"] = [offset]
        for direction, onset, counts in failing.values():
            levels = [
                offset["levels"][0] | {"level": level, "regressions": count}
                for level, count in zip([0.01, 0.1, 1, 10], counts, strict=True)
            ]
            own = {"parameter": "magnitude", "direction": direction, "onset": onset}
            result["families"].append(offset | own | {"levels": levels})

    page.emulate_media(color_scheme="dark")
    open_report(VARIANCE, alter)
    onsets = region(page, "Onset by family")
    expect(onsets.locator(".xtitle")).to_have_text("ratio of mean to spread")
    labels = onsets.locator(".bad").all_text_contents()
    assert labels[1:] == [f"✕ magnitude {where}" for where in failing]
    onsets.get_by_role("button").last.click()
    expect(onsets.locator(".xtitle")).to_have_text("magnitude")
    fits_a_phone(page)

    paper = onsets.locator(".main-svg").first
    expect(paper).to_have_css("background-color", re.compile(r"rgb\(\d\d, \d\d, \d\d\)"))
    press(page, "Switch between light and dark")
    expect(paper).to_have_css("background-color", "rgb(255, 255, 255)")


def test_many_results_open_on_the_worst_and_each_has_a_link(page, open_report):
    open_report({"approximation": "sample.*", "dtype": "fp32", "points": {"x": [1, 1e30]}})
    verdict = page.locator(".verdict .badge")
    expect(verdict).to_have_text("✕unsafe")
    page.get_by_label("Verdict").first.select_option("safe")
    page.locator(".overview td button").click()
    expect(verdict).to_have_text("✓safe")
    page.reload()
    expect(verdict).to_have_text("✓safe")
    assert region(page, "Verdict").text_content().count("what-if") == 1


def test_a_repair_is_one_click_from_a_rerun_against_the_same_reference(page, open_report, api):
    open_report({"candidate": "sqrt(x*x)", "dtype": "fp16"})
    found = next_report(page, api, page.get_by_role("button", name="Find repairs").click)
    first = page.get_by_role("region", name="Repairs").get_by_role("listitem").first
    expect(first.locator(".badge")).to_have_text("✓safe")
    rerun = next_report(page, api, first.get_by_role("button", name="Run it").click)
    assert rerun["verdict"] == found["results"][0]["repairs"][0]["verdict"]
    assert rerun["request"]["reference"] == "sqrt(x*x)"


def test_a_repair_that_only_clears_the_gate_is_not_said_to_pass(page, open_report):
    def alter(report):
        repair = {"candidate": "x", "cost": 1, "description": "Widen it."}
        report["results"][0]["repairs"] = [repair | {"verdict": "unsafe", "severity": "minor"}]

    open_report(ROOT_OF_SQUARE, alter)
    expect(region(page, "Repairs")).to_contain_text("still unsafe only clears the gate")
    expect(region(page, "Repairs")).not_to_contain_text("passed")


def test_exports_are_the_services_own_in_this_tab_or_a_new_one(page, open_report, api):
    path = f"/reports/{open_report(ROOT_OF_SQUARE)['id']}"
    listing = page.get_by_role("dialog").locator("pre")
    for name, suffix in (("CUDA kernel", "/kernel"), ("Markdown", "?format=markdown")):
        page.get_by_role("link", name=name).click()
        assert listing.text_content() == api.get(path + suffix).text
        page.keyboard.press("Escape")
    with page.expect_download() as download:
        page.get_by_role("link", name="CSV").click()
    assert download.value.path().read_bytes() == api.get(f"{path}?format=csv").content
    assert download.value.path().read_bytes().startswith(codecs.BOM_UTF8)

    address = page.get_by_role("link", name="NumPy script").first.evaluate("link => link.href")
    page.goto("about:blank")
    page.goto(address)
    assert listing.text_content() == api.get(f"{path}/script").text


def test_text_stays_text_in_pages_and_plots(page, open_report):
    def alter(report):
        result = report["results"][0]
        result["headline"] = result["summary"] = result["witnesses"][0]["trace"][0]["text"] = MARKUP
        result["profile"]["variables"] = [MARKUP]
        for witness in result["witnesses"]:
            witness["inputs"] = {MARKUP: witness["inputs"]["x"]}

    open_report(ROOT_OF_SQUARE | {"candidate": f"sqrt(x*x)  # {MARKUP}"}, alter)
    curve = curve_of(page)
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
