import io
import json
import pickle

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save

from tests.service.harness import SQUARE, figures

VALUES = np.array([[1, 2, 300], [4, -500, 6]], np.float32)  # two have squares that overflow fp16


def npy(values):
    np.save(file := io.BytesIO(), values)
    return file.getvalue()


def npz(**tensors):
    np.savez_compressed(file := io.BytesIO(), **tensors)
    return file.getvalue()


def upload(api, files, request=SQUARE):
    return api.post("/evaluate", data={"request": json.dumps(request)}, files=files)


@pytest.mark.parametrize(
    ("part", "name", "content"),
    [
        ("x", "x.npy", npy(np.asfortranarray(VALUES.astype(">f8")))),
        ("x:b", "../../x.npz", npz(a=np.ones(2), b=VALUES)),
        ("x:layer.0", "x", save({"layer.0": VALUES.astype(ml_dtypes.bfloat16), "b": np.ones(1)})),
    ],
    ids=["npy", "npz", "safetensors"],
)
def test_a_tensor_gives_a_variable_its_values(api, part, name, content):
    assert figures(upload(api, {part: (name, content)}).json()) == (6, 2)
    assert not list((api.data / "uploads").iterdir())


def test_rows_and_listed_points_go_together(api):
    request = {"candidate": "sum(x) * y / y", "dtype": "fp16", "length": {"x": 3}}
    reply = upload(api, {"x": ("x.npy", npy(VALUES))}, request | {"points": {"y": [1, 200]}})
    assert figures(reply.json()) == (2, 1)  # -490 * 200 overflows


def test_the_store_goes_by_a_tensors_content_and_a_report_names_its_own_file(api):
    first, again, renamed, other = (
        upload(api, {"x": (name, npy(VALUES / scale))}).json()
        for name, scale in (("a.npy", 1), ("a.npy", 1), ("b.npy", 1), ("a.npy", 8))
    )
    assert first["id"] == again["id"]
    assert renamed["request"]["origins"] == {"x": "b.npy"}
    assert (first["verdict"], other["verdict"]) == ("unsafe", "safe")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "empty"),
        (npy(VALUES)[:-4], "truncated"),
        (npz(a=VALUES, b=VALUES), "ambiguous"),
        (pickle.dumps([1.0]), "pickle"),
    ],
    ids=["empty", "truncated", "ambiguous", "pickle"],
)
def test_a_bad_file_is_named_and_not_kept(api, content, words):
    reply = upload(api, {"x": ("mine.npy", content)})
    error = reply.json()["error"]
    assert (reply.status_code, error["field"]) == (422, "points.x")
    assert error["message"].startswith("mine.npy: ")
    assert words in error["message"]
    assert not list((api.data / "uploads").iterdir())


def test_a_form_needs_its_request_and_nothing_else(api):
    files = {"x": ("x.npy", npy(VALUES))}
    assert api.post("/evaluate", files=files).json()["error"]["field"] == "request"
    stray = api.post("/evaluate", data={"request": "{}", "dtype": "fp16"}, files=files)
    assert stray.json()["error"]["field"] == "dtype"
    twice = upload(api, files, SQUARE | {"points": {"x": [1]}})
    assert "twice" in twice.json()["error"]["message"]
