"""Scanning a model, from the upload to the fixed model."""

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.service.dashboard.pages import fits_a_phone, next_report, press, region

onnx = pytest.importorskip("onnx")

# The square of 300 is past fp16's 65504, though its root is not.
ROOT_MEAN_SQUARE = """
<ir_version: 8, opset_import: ["" : 17]>
rms (float[2, 8] x) => (float[2, 1] y) {
    squares = Mul(x, x)
    mean = ReduceMean<axes = [-1]>(squares)
    y = Sqrt(mean)
}
"""


def test_a_scan_leads_to_an_evaluation_and_a_fixed_model(page, api, tmp_path, refusals):
    refusals.add(422)
    model = onnx.parser.parse_model(ROOT_MEAN_SQUARE)
    for node in model.graph.node:
        node.name = f"<b>{node.op_type}"
    onnx.save(model, tmp_path / "rms.onnx")
    np.savez(tmp_path / "batch.npz", x=np.linspace(1, 300, 16, dtype=np.float32).reshape(2, 8))
    (tmp_path / "text.npz").write_text("not an archive")

    page.visit("#/scan")
    page.get_by_label("Model an ONNX").set_input_files(tmp_path / "rms.onnx")
    page.get_by_label("Batch").set_input_files(tmp_path / "text.npz")
    press(page, "Scan")
    expect(page.get_by_label("Batch")).to_have_attribute("aria-invalid", "true")
    page.get_by_label("Batch").set_input_files(tmp_path / "batch.npz")
    scan = next_report(page, api, lambda: press(page, "Scan"))

    expect(page.locator(".headline .outcome")).to_have_text("✕unsafecritical")
    expect(region(page, "Findings").get_by_role("listitem")).to_contain_text(["<b>Mul"])
    expect(region(page, "Headroom").get_by_role("row", name="squares")).to_contain_text(
        "90000✕ overflows: 0.728"
    )
    fits_a_phone(page)
    with page.expect_download() as download:
        page.get_by_role("link", name="Download the fixed model").click()
    assert download.value.suggested_filename == "rms.fp16.onnx"
    assert download.value.path().read_bytes() == api.get(f"/reports/{scan['id']}/model").content

    assert next_report(page, api, lambda: press(page, "Evaluate it"))["verdict"] == "unsafe"
    page.visit("#/history?q=rms.onnx")
    expect(page.locator(".history .chip")).to_have_text(["fp16✕unsafecritical"])

    unwritten = scan | {"write_error": "an unknown operator"}
    page.route(f"**/reports/{scan['id']}", lambda route: route.fulfill(json=unwritten))
    page.visit(f"#/reports/{scan['id']}")
    expect(region(page, "Keep in fp32")).to_contain_text("no model to download: an unknown")
    expect(region(page, "Keep in fp32").get_by_role("link")).to_have_count(0)


def test_a_clean_scan_has_its_model_too(page, api, tmp_path):
    onnx.save(onnx.parser.parse_model(ROOT_MEAN_SQUARE), tmp_path / "rms.onnx")
    np.savez(tmp_path / "batch.npz", x=np.ones((2, 8), np.float32))
    page.visit("#/scan")
    page.get_by_label("Model an ONNX").set_input_files(tmp_path / "rms.onnx")
    page.get_by_label("Batch").set_input_files(tmp_path / "batch.npz")
    page.get_by_label("Format").select_option("bf16")
    assert not next_report(page, api, lambda: press(page, "Scan"))["findings"]
    with page.expect_download() as download:
        page.get_by_role("link", name="Download the bf16 model").click()
    assert onnx.load(download.value.path(), format="protobuf").graph.node
