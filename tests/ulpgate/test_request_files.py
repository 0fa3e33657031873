import sys

import numpy as np
import pytest

from ulpgate import RequestError
from ulpgate.request_files import load_request


@pytest.fixture
def write(tmp_path):
    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text, encoding="utf-8-sig", newline="\r\n")

    return write


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("f.c", {"c": "text\n"}),
        (" f.cu ", {"cuda": "text\n"}),
        ("My (1).PTX", {"ptx": "text\n"}),
        ({"file": "f.cu", "launch": {"block": 32}}, {"cuda": "text\n", "launch": {"block": 32}}),
        ({"cuda_file": "f.c", "ftz": True}, {"cuda": "text\n", "ftz": True}),
        ("x*self.c", "x*self.c"),
        ("x # as in f.c", "x # as in f.c"),
    ],
)
def test_source_is_read_by_its_suffix(write, tmp_path, given, expected):
    for name in ("f.c", "f.cu", "My (1).PTX"):
        write(name, "text\n")
    assert load_request({"baseline": given}, folder=tmp_path) == {"baseline": expected}


def test_layers_and_where_their_paths_start(write, tmp_path):
    write("sub/r.toml", 'candidate = "f.c"\ndtype = "bf16"\nseed = 1\ntensors.x = "x.npz:b"')
    write("sub/f.c", "inner")
    np.savez(tmp_path / "x.npz", a=[1.0], b=[2.0])
    defaults = {"dtype": "fp32", "samples": 9, "ranges": {"x": [0, 1]}}
    own = {"file": "sub/r.toml", "seed": 2}
    fields = load_request(own, defaults, tmp_path)
    assert fields.pop("points")["x"].tolist() == [2.0]
    assert fields.pop("origins") == {"x": "x.npz:b"}
    assert fields == {"candidate": {"c": "inner"}, "dtype": "bf16", "samples": 9, "seed": 2}
    write("f.c", "outer")
    with pytest.raises(RequestError, match="may be"):
        load_request(own, defaults, tmp_path)


@pytest.mark.parametrize(
    ("ops", "statement"), [("ops.py", "from sizes"), ("package/ops.py", "from .sizes")]
)
def test_two_versions_of_a_file_are_never_taken_for_each_other(write, tmp_path, ops, statement):
    for version, step in (("old", 1), ("new", 2)):
        write(f"{version}/{ops}", f"{statement} import STEP\ndef f(x):\n    return x + STEP\n")
        write(f"{version}/{ops.replace('ops', 'sizes')}", f"STEP = {step}")
        write(f"{version}/package/__init__.py", "")
    sides = {"baseline": f"old/{ops}:f", "candidate": {"function": f"new/{ops}:f"}}
    fields = load_request(sides, folder=tmp_path)
    assert [fields[role]["function"](0) for role in sides] == [1, 2]
    assert not [place for place in sys.path if place.startswith(str(tmp_path))]


CLASSES = """
class Double:
    def __call__(self, x):
        return 2*x
class Norm:
    def __init__(self, width): pass
EPS = 1e-6
"""


def test_a_class_is_made_and_a_file_runs_once(write, tmp_path, capsys):
    write("m.py", f"{CLASSES}\nprint('ran')")
    fields = load_request({"candidate": "m.py:Double", "baseline": "m.py:Double"}, folder=tmp_path)
    assert (fields["candidate"]["function"](4), capsys.readouterr().out) == (8, "ran\n")


@pytest.mark.parametrize(
    ("text", "given", "cause"),
    [
        (CLASSES, "m.py", "write .*m.py:NAME; it defines Double, Norm"),
        (CLASSES, "m.py:Doubel", "did you mean 'Double'"),
        (CLASSES, "m.py:Norm", "make an instance"),
        (CLASSES, "m.py:EPS", "is a float"),
        ("\nimport absent", "m.py:f", "line 2, raised ModuleNotFoundError"),
        ("raise SystemExit(0)", "m.py:f", "raised SystemExit"),
        ("def f(:", "m.py:f", "SyntaxError.*line 1"),
        ("", "absent.py:f", "No such file"),
        ("", "k.cu:kernel", "goes in `launch`"),
        ("", {"file": "m.rs"}, "expected a .c"),
        ("", {"file": "f.c", "formula": "x"}, "not both"),
    ],
)
def test_what_cannot_be_loaded_says_why(write, tmp_path, text, given, cause):
    write("m.py", text)
    with pytest.raises(RequestError, match=f"candidate.*{cause}"):
        load_request({"candidate": given}, folder=tmp_path)


def test_a_function_is_not_even_imported_for_a_server(write, tmp_path):
    write("m.py", "1/0")
    with pytest.raises(RequestError, match="runs only here"):
        load_request({"candidate": "m.py:f"}, folder=tmp_path, is_local=False)
