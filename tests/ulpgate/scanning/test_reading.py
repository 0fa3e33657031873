import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from safetensors.numpy import save_file

import ulpgate
from tests import models
from tests.models import build, normal
from ulpgate.scanning import mixed

EXPECTS = r"The model expects x float32\[N, 32\]"


@pytest.mark.parametrize(
    ("batch", "cause"),
    [
        ({}, "'x' is missing"),
        ({"X": normal()}, "no input 'X'"),
        ({"x": normal(32)}, r"'x' has the shape \[32\]"),
        ({"x": normal(8, 31)}, r"'x' has the shape \[8, 31\]"),
        ({"x": normal(0, 32)}, "empty"),
        ({"x": np.full((1, 32), "one")}, ""),
    ],
)
def test_a_bad_batch_names_what_the_model_expects(batch, cause):
    with pytest.raises(ulpgate.RequestError, match=f"{cause}.*{EXPECTS}"):
        ulpgate.scan(models.clean()[0], batch)


def test_a_batch_gives_one_answer_however_it_was_saved(tmp_path):
    model, batch = models.clean()
    path, saved = models.save(tmp_path, model, batch)
    np.savez_compressed(tmp_path / "unnamed.npz", np.asfortranarray(batch["x"], ">f8"))
    np.save(tmp_path / "x.npy", batch["x"])
    save_file(batch, tmp_path / "batch.safetensors")
    files = [tmp_path / name for name in ("unnamed.npz", "x.npy", "batch.safetensors")]
    forms = [str(saved), *files, batch["x"], {"x": batch["x"].tolist()}]
    expected = ulpgate.scan(model.SerializeToString(), batch).output_error
    assert {ulpgate.scan(path, form).output_error for form in forms} == {expected}


def test_indices_are_never_changed_to_fit_and_the_node_that_fails_is_named():
    model = build("y = Gather(table, ids)", takes="int64[N] ids", table=normal())
    assert ulpgate.scan(model, {"ids": np.int32([1, 2])}).severity is None
    with pytest.raises(ulpgate.RequestError, match="values that are not int64"):
        ulpgate.scan(model, {"ids": [1.5]})
    with pytest.raises(ulpgate.RequestError, match=r"fails on them in fp32, at y \(Gather\)"):
        ulpgate.scan(model, {"ids": [99]})


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (b"", "no outputs"),
        (models.clean()[0].SerializeToString()[:-2000], "truncated or damaged"),
        (
            build("named = Neg(x) y = Neg(named)")
            .SerializeToString()
            .replace(b"named", b"n\xffmed"),
            "is not UTF-8",
        ),
        (b"PK\x03\x04 a checkpoint", "export it"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("no such file.onnx", "cannot read"),
        (build("y = Add(x, nowhere)"), "nothing computes the tensor 'nowhere'"),
        (build("a = Add(x, y) y = Neg(a)"), "cycle"),
        (build("y = Add(x, x, x)"), "refuses the node y"),
        (build("c = Cast<to = 1>(w) y = Add(x, c)", w=np.float16(1)), "float16 already"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_model_is_refused_with_its_cause(model, cause):
    with pytest.raises(ulpgate.RequestError, match=cause):
        ulpgate.scan(model, {"x": normal()})


def test_only_16_bit_formats_are_scanned():
    with pytest.raises(ulpgate.RequestError, match="fp16 or bf16, not 'fp32'"):
        ulpgate.scan(*models.clean(), dtype="fp32")


def test_external_data_is_read_only_from_the_models_folder(tmp_path):
    model, batch = models.clean()
    expected, path = ulpgate.scan(model, batch).output_error, tmp_path / "upload" / "model.onnx"
    path.parent.mkdir()
    onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=0)
    assert ulpgate.scan(path, batch).output_error == expected

    outside = (path.parent / "weights").rename(tmp_path / "weights")
    stub = onnx.load(path, load_external_data=False)
    for location, cause in [
        ("weights", "missing"),
        ("../weights", "outside"),
        (outside, "outside"),
    ]:
        stub.graph.initializer[0].external_data[0].value = str(location)
        path.write_bytes(stub.SerializeToString())
        with pytest.raises(ulpgate.RequestError, match=cause):
            ulpgate.scan(path, batch)


def test_nodes_need_no_names_and_no_order():
    model, batch = models.overflow_that_matters()
    model.graph.node.reverse()
    for node in model.graph.node:
        node.name = ""
    assert ulpgate.scan(model, batch).keep_fp32 == ["Pow:square", "ReduceMean:mean"]


def calling_a_function(opset):
    model = build("h = Neg(x) y = custom.Magnitude(h)")
    text = f'<domain: "custom", opset_import: ["": {opset}]> Magnitude (a) => (b) '
    model.functions.append(onnx.parser.parse_function(text + "{ s = Mul(a, a) b = Sqrt(s) }"))
    return model


@pytest.mark.parametrize("opset", [17, 14])  # Mul last changed in 14, and Sqrt in 13
def test_a_local_function_is_judged_by_its_body(opset):
    report = ulpgate.scan(calling_a_function(opset), {"x": normal(scale=300)})
    assert (report.severity, report.unjudged) == ("critical", [])


def test_a_function_whose_operators_are_not_the_models_is_refused():
    with pytest.raises(ulpgate.RequestError, match=r"'Magnitude' .* whose Mul .* one opset"):
        ulpgate.scan(calling_a_function(13), {"x": normal()})


INT4, E4M3 = ml_dtypes.int4, ml_dtypes.float8_e4m3fn
SUM_OF_ROWS = """last, y = Scan<num_scan_inputs = 1, body = rows (float[] sum, float[] row)
    => (float[] next, float[] out) { next = Add(sum, row) out = Identity(next) }>(zeros, x)"""


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize(
    ("body", "is_complete"),
    [
        ("w = DequantizeLinear(int4, step) y = MatMul(x, w)", True),
        ("q = QuantizeLinear(x, step, zero4) y = DequantizeLinear(q, step)", True),
        ("q = QuantizeLinear(x, step, zero8) y = DequantizeLinear(q, step, zero8)", True),
        ("narrow = Cast<to = 16>(x) y = Cast<to = 1>(narrow)", True),
        ("y, mean, spread = LayerNormalization(x, ones)", True),
        ("h, mean, spread = LayerNormalization(x, ones) y = Add(h, mean)", True),
        ('y = ScatterND<reduction = "add">(x, first, ones)', True),
        (
            "none = SequenceEmpty<dtype = 7>() size = Shape(x) one = SequenceInsert(none, size)"
            " shape = ConcatFromSequence<axis = 0>(one) y = Reshape(x, shape)",
            True,
        ),
        ("some = Optional(x) w = OptionalGetElement(some) y = Mul(x, w)", True),
        ('size = Shape(x) y = Resize<mode = "nearest">(x, "", "", size)', True),
        (SUM_OF_ROWS, False),
    ],
)
def test_what_onnx_runtime_runs_is_scanned_and_written(body, is_complete, dtype, tmp_path):
    """Eighths below 1 are exact in every format here, so only the last roundings count."""
    x = np.random.default_rng(0).integers(-7, 8, (3, 32)).astype(np.float32) / 8
    stored = {
        "int4": (np.arange(32 * 5).reshape(32, 5) % 15 - 7).astype(INT4), "step": 0.125,
        "zero4": np.zeros((), INT4), "zero8": np.zeros((), E4M3), "ones": np.ones(32),
        "zeros": np.zeros(32), "first": [0],
    }  # fmt: skip
    model = build(body, opset=21, **{name: stored[name] for name in stored if name in body})
    model.ir_version = 10
    report = ulpgate.scan(model, {"x": x}, dtype, write=tmp_path / "low.onnx")
    assert (report.complete, report.severity, report.write_error) == (is_complete, None, None)
    wanted, got = (
        onnxruntime.InferenceSession(one).run(None, {"x": x})[0]
        for one in (model.SerializeToString(), tmp_path / "low.onnx")
    )
    np.testing.assert_allclose(got, wanted, atol=2**-6, rtol=2**-7)


def test_a_fault_behind_4_bit_weights_is_found():
    """7 times 64 is 448, whose square overflows; 1 times 64 does not."""
    body = "w = DequantizeLinear(q, step) h = Mul(x, w) square = Mul(h, h) y = Sqrt(square)"
    model = build(body, opset=21, q=np.array([1] * 31 + [7], INT4), step=64.0)
    report = ulpgate.scan(model, {"x": np.ones((1, 32))})
    assert report.severity == "critical"
    assert "reaches 200,704, 3.06 times the largest fp16 value, in 1 of 32" in (
        report.findings[0].summary
    )


def test_a_model_with_external_data_is_written_twice(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(mixed, "_MOST_INLINE_BYTES", 0)
    model, batch = models.clean()
    for _ in range(2):
        assert ulpgate.scan(model, batch, write="fixed.onnx").write_error is None
        assert (tmp_path / "fixed.onnx.data").stat().st_size == 32 * 32 * 2
    [got] = onnxruntime.InferenceSession("fixed.onnx").run(None, batch)
    np.testing.assert_allclose(got, np.maximum(batch["x"] @ models.weights(), 0), atol=0.01)


@pytest.mark.parametrize("target", ["fixed.onnx", "fixed.onnx.data"])
def test_the_scanned_models_external_data_is_never_overwritten(tmp_path, target):
    model, batch = models.clean()
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="fixed.onnx.data")
    with pytest.raises(ulpgate.RequestError, match=r"fixed\.onnx\.data, which is being scanned"):
        ulpgate.scan(tmp_path / "m.onnx", batch, write=tmp_path / target)


def test_the_scanned_model_is_never_overwritten(tmp_path):
    path, batch = models.save(tmp_path, *models.clean())
    for target in (path, tmp_path, tmp_path / "nowhere" / "fixed.onnx"):
        with pytest.raises(ulpgate.RequestError, match="write"):
            ulpgate.scan(path, batch, write=target)
    assert onnx.load(path) == models.clean()[0]


def test_without_the_extra_the_error_says_what_to_install():
    program = "import sys; sys.modules['onnx'] = None; import ulpgate; ulpgate.scan('a', 'b')"
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "RequestError: model: scanning needs onnx: pip install 'ulpgate[onnx]'" in ended.stderr
