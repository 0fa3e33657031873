"""The form: what it sends, what it keeps, and where it shows a fault."""

import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.service.dashboard.pages import (
    TOKEN,
    box,
    copied_command,
    copied_request,
    next_report,
    press,
    region,
)
from tests.service.harness import clean_environment
from ulpgate.approximations.numbers.formats import FORMATS
from ulpgate.plan.planner import make_plan
from ulpgate.schema.request import read_request


def edit(page, request):
    page.visit("#/scan")
    page.evaluate("r => import('./static/requests.js').then(m => m.editRequest(r))", request)


def refused_at(page, name, message):
    """Evaluating marks this control, shows it, and puts the message in its field."""
    press(page, "Evaluate")
    field = page.locator(".field", has=box(page, name)).last
    expect(field.get_by_role("alert")).to_contain_text(message)
    expect(box(page, name)).to_have_attribute("aria-invalid", "true")
    expect(box(page, name)).to_be_focused()


def run_in_shell(command):
    environment = clean_environment(ULPGATE_TOKEN=TOKEN, no_proxy="127.0.0.1")
    return json.loads(subprocess.check_output(["sh"], input=command.encode(), env=environment))


def test_a_rewrite_goes_from_the_form_to_a_report_and_back_whole(page, api):
    page.visit("#/evaluate")
    assert page.locator("[name^='dtype.']").first.get_attribute("name") == "dtype.fp16"
    expect(page.locator("[name^='dtype.']")).to_have_count(len(FORMATS))
    page.get_by_label("Catalogue entry").fill("sample.halve")
    expect(box(page, "candidate")).to_have_attribute("placeholder", "x*0.5")
    for name in ("dtype.fp32", "repair"):
        box(page, name).check()
    page.get_by_label("Range from").fill("1")
    page.get_by_label("Range to").fill("1.001")
    page.get_by_text("Arithmetic").first.click()
    box(page, "candidate.ftz").check()
    report = next_report(page, api, lambda: press(page, "Evaluate"))
    sent = {
        "approximation": "sample.halve",
        "candidate": {"formula": "x*0.5", "ftz": True},
        "dtype": ["fp16", "fp32"],
        "ranges": {"x": [1, 1.001]},
        "repair": True,
    }
    assert report["request"] == sent | {"approximation": ["sample.halve"]}
    expect(page.get_by_role("heading", level=1)).to_have_text("sample.halve with changes")

    press(page, "Edit and rerun")
    expect(box(page, "baseline")).to_have_value("x/2")
    assert copied_request(page) == sent


def test_each_fault_is_shown_at_its_own_control(page, refusals):
    refusals.add(422)
    formula = "t = 2*x\n1 + tnah(t)"
    edit(page, {"candidate": "x + y", "baseline": formula, "ranges": {"x": [1, 2], "y": [2, 1]}})
    refused_at(page, "ranges.1.0", "Ranges, y: the range runs backwards")
    box(page, "ranges.1.1").fill("three")
    refused_at(page, "ranges.1.1", "three")
    box(page, "ranges.1.1").fill("3")
    box(page, "tolerance").select_option("custom")
    box(page, "tolerance.atol").fill("-1")
    refused_at(page, "tolerance.atol", "not negative")
    box(page, "tolerance").select_option("")

    refused_at(page, "baseline", "Baseline, line 2, column 5")
    expect(page.get_by_role("alert").locator("mark")).to_have_text("tnah")
    assert box(page, "baseline").evaluate("box => box.selectionStart") == formula.index("tnah")
    box(page, "baseline").fill("mean(x) + y")
    refused_at(page, "length", re.compile("^Row length: .*needs a row.*“Row length”"))
    box(page, "other").fill('{"baseline": "x"}')
    refused_at(page, "other", "baseline is also set in its own box")
    box(page, "other").fill('{"points": {"x": ["one"]}}')
    refused_at(page, "other", "Other fields, points.x")

    edit(page, {"approximation": "sample.*", "candidate": {"ftz": True}})
    refused_at(page, "candidate", "these options are for: ftz")


def test_a_stray_variable_is_shown_before_anything_runs(page, api):
    edit(page, {"candidate": "x/(1 + exp(-z))", "baseline": "x*sigmoid(x)", "dtype": "fp8e5m2"})
    refused_at(page, "candidate", "z is not in the reference, which has x")
    assert api.get("/reports").json()["total"] == 0
    next_report(page, api, lambda: press(page, "Run anyway"))
    expect(region(page, "Verdict").locator(".caution")).to_contain_text(["⚠ extra variable"])


def test_a_stray_variable_of_the_baseline_is_shown_too(page):
    edit(page, {"baseline": "x/(1 + exp(-z))", "candidate": "x*sigmoid(x)", "dtype": "fp8e5m2"})
    refused_at(page, "baseline", "z is not in the candidate, which has x")


def test_what_was_typed_outlives_a_reload_and_the_examples(page):
    page.visit("#/evaluate")
    page.get_by_text("Rows, sampling and more").click()
    typed = {"length": "1,024", "other": '{"ranges":{"x":null}}', "candidate": "x + "}
    for name, text in typed.items():
        box(page, name).press_sequentially(text)
    refused_at(page, "length", "one length or several")
    page.reload()

    examples = "import('./static/examples.js').then(m => Object.keys(m.EXAMPLES))"
    names = page.evaluate(examples)
    assert names
    for name in names:
        press(page, name)
        assert make_plan(read_request(copied_request(page))).work < 2**24
    page.visit("#/catalogue/sample.halve")
    press(page, "Open in the form")
    press(page, re.compile("Restore what you typed"))
    for name, text in typed.items():
        expect(box(page, name)).to_have_value(text)


def test_editing_a_request_loses_no_field(page):
    request = {
        "candidate": {"formula": "x + y  # it's $(one)", "compute": "int64", "arithmetic": "torch"},
        "baseline": {"cuda": "__global__", "launch": {"block": [8, 2]}, "flags": "-DN=4"},
        "dtype": ["int64"],
        "ranges": {"x": ["-0", str(2**53 + 1)], "y": [None, 0.1]},
        "tolerance": {"ulp": 1, "rtol": 0, "atol": 1e-7},
        "length": {"x": 4, "y": 4},
        "samples": 100,
        "parity": True,
        "backend": "simulator",
        "arch": "sm_80",
        "points": {"x": [1, "inf"]},
        "fail_on": ["major"],
    }
    edit(page, request)
    assert copied_request(page) == request


def test_a_copied_command_runs_however_many_points_it_has(page):
    points = np.random.default_rng(0).uniform(1, 2, 9000).tolist()
    edit(page, {"candidate": "x*0.5", "points": {"x": points}})
    command = copied_command(page)
    assert TOKEN not in command
    assert run_in_shell(command)["results"][0]["inputs"] == 9000


def test_a_tensor_file_is_kept_until_a_reload(page, api, tmp_path):
    np.savez(tmp_path / "batch.npz", small=np.float16([1, 2]), large=np.float16([1, 300, 400]))
    edit(page, {"candidate": "sqrt(x*x)"})
    press(page, "Add a tensor file")
    page.keyboard.type("x")
    page.get_by_label("Tensor name").fill("large")
    page.get_by_label("Tensor file").set_input_files(tmp_path / "batch.npz")
    command = copied_command(page)
    report = next_report(page, api, lambda: press(page, "Evaluate"))
    assert report["results"][0]["candidate"]["overflow"] == 2  # 300² and 400² are past 65504
    assert run_in_shell(f"cd '{tmp_path}'\n{command}")["id"] == report["id"]

    assert report["request"]["origins"] == {"x": "batch.npz:large"}

    repaired = next_report(page, api, lambda: press(page, "Find repairs"))
    assert (repaired["results"][0]["inputs"], repaired["request"]["repair"]) == (3, True)
    press(page, "Edit and rerun")
    box(page, "candidate").fill("abs(x)")
    assert next_report(page, api, lambda: press(page, "Evaluate"))["results"][0]["inputs"] == 3
    page.reload()
    press(page, "Edit and rerun")
    expect(page.get_by_label("Tensor name")).to_have_value("large")
    refused_at(page, "points.0.file", "choose this variable's file")


def test_a_tensor_file_can_be_removed_or_saved_again(page, api, tmp_path):
    edit(page, {"candidate": "y*y"})
    for row, name in enumerate("xy"):
        np.save(tmp_path / f"{name}.npy", np.float16([1, 2]))
        press(page, "Add a tensor file")
        page.keyboard.type(name)
        box(page, f"points.{row}.file").set_input_files(tmp_path / f"{name}.npy")
    page.locator(".tensor").first.get_by_role("button", name="Remove").click()
    expect(page.locator(".tensor").get_by_label("Variable")).to_have_value("y")
    assert next_report(page, api, lambda: press(page, "Evaluate"))["results"][0]["inputs"] == 2

    np.save(tmp_path / "y.npy", np.float16([1, 2, 3]))
    os.utime(tmp_path / "y.npy", (0, 1e9))
    page.go_back()
    refused_at(page, "points.0.file", "Tensors, y: y.npy has changed on disk")
    page.get_by_label("Tensor file").set_input_files(tmp_path / "y.npy")
    assert next_report(page, api, lambda: press(page, "Evaluate"))["results"][0]["inputs"] == 3


def test_an_entry_that_is_rerun_in_another_format_fills_its_cell(page, api, open_report):
    open_report({"approximation": "migraphx.gelu_erf", "dtype": "fp8e5m2"})
    press(page, "Edit and rerun")
    expect(box(page, "baseline")).not_to_be_empty()
    box(page, "dtype.fp8e5m2").uncheck()
    box(page, "dtype.fp8e4m3fn").check()
    report = next_report(page, api, lambda: press(page, "Evaluate"))
    assert report["request"] == {"approximation": ["migraphx.gelu_erf"], "dtype": ["fp8e4m3fn"]}
    expect(page.get_by_role("heading", level=1)).to_have_text("migraphx.gelu_erf")
    page.visit("#/catalogue/migraphx.gelu_erf")
    expect(page.locator(".matrix .badge")).to_have_count(2)


def test_an_entry_supplies_the_formula_that_depends_on_the_format(page, open_report):
    open_report({"approximation": "migraphx.mean", "dtype": "fp16", "length": 8, "samples": 64})
    press(page, "Edit and rerun")
    assert "candidate" not in copied_request(page)


RMS_NORM = """__global__ void rms_norm(float* out, const float* x, int cols) {
  x += blockIdx.x * cols;
  float sum = 0;
  for (int i = 0; i < cols; i++) sum += x[i] * x[i];
  for (int i = 0; i < cols; i++) out[blockIdx.x * cols + i] = x[i] * rsqrtf(sum / cols + 1e-6f);
}"""


def test_a_kernels_launch_and_variables_are_refused_at_their_own_boxes(page, api, refusals):
    refusals.add(422)
    launch = {"block": 1, "args": {"out": "result", "cols": "n"}}
    request = {"reference": "x*rsqrt(mean(x*x) + eps)", "dtype": "fp32", "length": 4}
    edit(page, request | {"candidate": {"cuda": RMS_NORM, "launch": launch}})
    refused_at(page, "reference", re.compile("^Reference.*eps"))
    expect(page.get_by_role("button", name="Run anyway")).to_have_count(0)

    box(page, "reference").fill("x*rsqrt(mean(x*x) + 1e-6)")
    for mistake, words in (({"args": {"out": "result"}}, "cols"), ({"block": 5000}, "5000")):
        box(page, "candidate.launch").fill(json.dumps(launch | mistake))
        refused_at(page, "candidate.launch", re.compile(f"^Launch.*{words}"))
    assert api.get("/reports").json()["total"] == 0


def test_a_kernel_is_judged_and_its_blamed_line_marked(page, api):
    page.visit("#/evaluate")
    press(page, "A CUDA kernel")
    expect(page.get_by_label("Language of the candidate")).to_have_value("cuda")
    page.get_by_label("Range from").fill("8")
    page.get_by_label("Range to").fill("16")
    next_report(page, api, lambda: press(page, "Evaluate"))
    # e^x passes 65504 at x = 11.09.
    expect(region(page, "What was judged").locator("mark")).to_contain_text("hexp(x[i])")
    expect(page.locator(".culprit th").first).to_contain_text("line 6")
    expect(page.locator("table.trace").first.locator("thead th")).to_have_text(
        ["operation", "format", "computed"]  # code has no exact values, which must not read as 0
    )
    expect(page.get_by_role("row", name="intermediate overflow")).to_contain_text("not counted")


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_c_is_refused_at_its_faulty_line_and_then_judged(page, api, refusals):
    refusals.add(422)
    source = "float half(float x) {\n  return x * FACTOR;\n}"
    edit(page, {"reference": "x/2", "dtype": "fp32", "ranges": {"x": [1, 1.001]}})
    page.get_by_label("Language of the candidate").select_option("c")
    box(page, "candidate").fill(source)
    refused_at(page, "candidate", "line 2")
    expect(page.get_by_role("alert").locator("pre")).to_contain_text("return x * FACTOR")
    box(page, "candidate.flags").fill("-DFACTOR=0.25f")
    next_report(page, api, lambda: press(page, "Evaluate"))
    expect(page.locator(".headline .outcome")).to_have_text("✕unsafecritical")
