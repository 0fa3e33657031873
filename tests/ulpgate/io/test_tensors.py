import json
import pickle
import zipfile

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import ulpgate
from ulpgate import RequestError, load_tensor
from ulpgate.approximations.numbers.formats import FORMATS
from ulpgate.inputs import points
from ulpgate.io.tensors import load_tensors

VALUES = np.arange(24, dtype=np.float32).reshape(2, 3, 4) / 4 - 2
WRITERS = {
    "x.npy": np.save,
    "x.npz": lambda path, values: np.savez(path, x=values),
    "packed.npz": lambda path, values: np.savez_compressed(path, x=values),
    "x.safetensors": lambda path, values: save_file({"x": values}, path, {"format": "pt"}),
}


def written(folder, name, values=VALUES):
    WRITERS[name](folder / name, values)
    return folder / name


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("kind", [np.float64, np.float16, ml_dtypes.bfloat16, np.int8])
def test_a_file_is_mapped_whatever_it_is_called(tmp_path, name, kind):
    path = written(tmp_path, name, VALUES.astype(kind)).rename(tmp_path / "upload")
    loaded = load_tensor(path)
    assert isinstance(loaded, np.memmap)
    assert loaded.dtype == kind
    assert np.array_equal(loaded, VALUES.astype(kind))


@pytest.mark.parametrize("name", WRITERS)
def test_every_truncation_is_reported(tmp_path, name):
    path = written(tmp_path, name)
    whole = path.read_bytes()
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match=f"{name}: .*{'truncated' if size else 'empty'}"):
            load_tensor(path)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_no_flipped_bit_of_an_archive_changes_a_value(tmp_path, save):
    path, tensors = tmp_path / "x.npz", {"x": np.float32([1000, 2]), "y": np.float32([3])}
    save(path, **tensors)
    whole = int.from_bytes(path.read_bytes(), "little")
    size, refused = path.stat().st_size, 0
    for bit in range(8 * size):
        path.write_bytes((whole ^ 1 << bit).to_bytes(size, "little"))
        try:
            loaded = load_tensors(path)
        except ValueError:
            refused += 1
        else:
            np.testing.assert_equal(loaded, tensors)
    assert refused > 4 * size


def test_damage_far_into_a_stored_member_is_reported(tmp_path):
    path = written(tmp_path, "x.npz", np.full(1 << 20, 1000, np.float32))
    damaged = bytearray(path.read_bytes())
    damaged[3 << 20] ^= 4
    path.write_bytes(damaged)
    with pytest.raises(ValueError, match=r"x\.npz: .*damaged .*Bad CRC-32"):
        load_tensor(path)


@pytest.mark.parametrize("name", WRITERS)
def test_e5m2_is_read_as_it_was_saved(tmp_path, name):
    values = np.array([57344, -0.75, 2**-16], ml_dtypes.float8_e5m2)
    loaded = load_tensor(written(tmp_path, name, values))
    assert (loaded.dtype, loaded.tolist()) == (values.dtype, [57344, -0.75, 2**-16])


@pytest.mark.parametrize("name", WRITERS)
def test_empty_and_oversized_tensors_are_refused(tmp_path, name):
    with pytest.raises(ValueError, match="too large"):
        load_tensor(written(tmp_path, name), max_bytes=64)
    with pytest.raises(ValueError, match="empty"):
        load_tensor(written(tmp_path, name, np.zeros((0, 4), np.float32)))


def test_one_of_several_tensors_is_chosen_by_name(tmp_path):
    tensors = {"layer.0": VALUES, "layer.1": -VALUES}
    np.savez(tmp_path / "a.npz", **tensors)
    save_file(tensors, tmp_path / "a.safetensors")
    for path in tmp_path.iterdir():
        assert np.array_equal(load_tensor(path, "layer.1"), -VALUES)
        with pytest.raises(ValueError, match=r"ambiguous; name one of layer\.0, layer\.1"):
            load_tensor(path)
        with pytest.raises(ValueError, match="no tensor is named 'layer'"):
            load_tensor(path, "layer")


def test_pickles_are_refused(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}]), allow_pickle=True)
    np.savez(tmp_path / "objects.npz", x=np.array([{}]))
    (tmp_path / "x.pkl").write_bytes(pickle.dumps(VALUES))
    with zipfile.ZipFile(tmp_path / "x.pt", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps(VALUES))
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match="pickles are never loaded"):
            load_tensor(path)


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"dtype": "F32", "shape": [3], "data_offsets": [0, 8]}, "disagree"),
        ({"dtype": "F32", "shape": [2], "data_offsets": [-8, 0]}, "disagree"),
        ({"dtype": "F32", "shape": [-1, -2], "data_offsets": [0, 8]}, "damaged"),
        ({"dtype": "F32", "shape": [2**70], "data_offsets": [0, 2**72]}, "truncated"),
        ({"dtype": "C64", "shape": [1], "data_offsets": [0, 8]}, "C64 values"),
        ([], "damaged"),
    ],
)
def test_a_damaged_safetensors_header_is_reported(tmp_path, entry, cause):
    header = json.dumps({"x": entry}).encode()
    (tmp_path / "x").write_bytes(len(header).to_bytes(8, "little") + header + bytes(8))
    with pytest.raises(ValueError, match=cause):
        load_tensor(tmp_path / "x")


def test_a_byte_that_shifts_a_safetensors_file_is_reported(tmp_path):
    path = written(tmp_path, "x.safetensors", VALUES)
    whole = path.read_bytes()
    path.write_bytes(whole[:-9] + b"\r" + whole[-9:])
    with pytest.raises(ValueError, match="1 byte in no tensor"):
        load_tensor(path)


def test_a_missing_file_and_complex_values_are_reported(tmp_path):
    with pytest.raises(ValueError, match="No such file"):
        load_tensor(tmp_path / "x.npy")
    with pytest.raises(ValueError, match="real numbers"):
        load_tensor(written(tmp_path, "x.npy", VALUES * 1j))


def judged(formula, values, **fields):
    report = ulpgate.evaluate(candidate=formula, dtype="fp16", points={"x": values}, **fields)
    worded = {"request", "statements", "summary"}  # these name the array's shape
    return report.results[0].model_dump(mode="json", exclude=worded)


@pytest.mark.parametrize(("formula", "shape"), [("x*x*x", (-1,)), ("sum(x*x)", (6, 4))])
def test_byte_order_and_memory_order_do_not_matter(tmp_path, formula, shape):
    values = VALUES * np.float32(33.3)
    expected = judged(formula, values.reshape(shape).tolist())
    for form in (values, values.astype(">f4"), np.asfortranarray(values.astype(">f8"))):
        assert judged(formula, load_tensor(written(tmp_path, "x.npy", form))) == expected
    assert judged(formula, values.repeat(2, axis=2)[..., ::2]) == expected


def test_length_cuts_a_flat_array_into_rows():
    assert judged("sum(x*x)", VALUES.ravel(), length=4) == judged("sum(x*x)", VALUES)
    with pytest.raises(RequestError, match="whole rows of length 5"):
        judged("sum(x*x)", VALUES.ravel(), length=5)
    with pytest.raises(RequestError, match="rows have 4 values, not length 3"):
        judged("sum(x*x)", VALUES, length=3)


def test_a_flat_array_beside_rows_has_one_value_for_each():
    given = {"x": np.ones((3, 3)), "s": np.ones(3)}
    assert points.row_lengths(given, None, True) == points.row_lengths(given, 3, True) == {"x": 3}
    assert points.row_lengths(given, None, False) == {}


def test_every_chunk_of_a_large_array_is_judged(monkeypatch):
    monkeypatch.setattr("ulpgate.inputs.given._CHUNK_VALUES", 64)
    values = np.random.default_rng(0).normal(0, 20, (25, 41)).astype(np.float16).T
    with np.errstate(over="ignore"):
        overflows = int(np.isinf(values * values * values).sum())
    measures = judged("x*x*x", values)
    assert measures["inputs"] == values.size
    assert measures["candidate"]["intermediate_overflow"] == overflows > 0


@pytest.mark.parametrize("dtype", [entry for entry in FORMATS.values() if not entry.is_integer])
def test_the_quick_conversion_rounds_as_the_definition_does(dtype):
    ties = np.arange(1 << 20, dtype=np.uint32) << 12
    values = np.concatenate([ties, ties[::16] + 1]).view(np.float32)
    quick = points.rounded_stretch(values, 0, len(values), 0, dtype)
    assert np.array_equal(quick, dtype.round(values), equal_nan=True)


@pytest.mark.parametrize("name", ["batch.npz", "batch.safetensors"])
def test_a_whole_batch_has_masks_scalars_and_empty_tensors(tmp_path, name):
    batch = {"mask": np.array([True, False]), "step": np.array(7), "cache": np.ones((1, 0, 4))}
    path = tmp_path / name
    np.savez(path, **batch) if name.endswith("npz") else save_file(batch, path)
    loaded = load_tensors(path)
    assert {key: (one.shape, one.dtype, one.tolist()) for key, one in loaded.items()} == {
        key: (one.shape, one.dtype, one.tolist()) for key, one in batch.items()
    }
    with pytest.raises(ValueError, match="too large"):
        load_tensors(path, max_bytes=9)


def test_amds_eight_bit_formats(tmp_path):
    # 0x40 is 1 in both, with biases of 8 and 16, and 0x80 is their one NaN.
    for kind in ("F8_E4M3FNUZ", "F8_E5M2FNUZ"):
        header = json.dumps({"x": {"dtype": kind, "shape": [2], "data_offsets": [0, 2]}}).encode()
        (tmp_path / kind).write_bytes(len(header).to_bytes(8, "little") + header + b"\x40\x80")
        assert str(load_tensor(tmp_path / kind).astype(float).tolist()) == "[1.0, nan]"
