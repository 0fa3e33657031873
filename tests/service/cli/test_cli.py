import json
import os
import pty
import shlex
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from functools import partial
from xml.etree import ElementTree

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.service.harness import (
    ENDLESS,
    SQUARE_OVERFLOWS,
    ULPGATE,
    clean_environment,
    figures,
)
from ulpgate.schema.request import read_request
from ulpgate.service.cli.fields import request_fields

SQUARE = shlex.split("--baseline 'abs(x)' --candidate 'sqrt(x*x)' --dtype fp16 --backend cpu")


def typed(**flags):
    return read_request(request_fields(flags))


@pytest.fixture(params=["here", "server"])
def evaluate(request, ulpgate):
    """`ulpgate evaluate`, which must do the same with and without `--server`."""
    where = ["--server", request.getfixturevalue("api").url] if request.param == "server" else []
    return lambda *words: ulpgate("evaluate", *words, *where)


@pytest.mark.parametrize(
    ("words", "verdict", "code"),
    [
        (SQUARE, "unsafe", 1),
        ([*SQUARE, "--range", "x=-255:-1"], "safe", 0),
        ([*SQUARE, "--compute", "fp32"], "safe", 0),
        ([*SQUARE, "--range", "x=1:255", "--samples", "1e3"], "likely_safe", 0),
        (["--baseline", "-x*x/x", "--candidate", "-x*x/x", "--dtype", "half"], "no_worse", 0),
        (["--candidate", "log(x)", "--dtype", "fp16", "--range", "x=:-1"], "inconclusive", 3),
    ],
)
def test_exit_codes(evaluate, words, verdict, code):
    outcome = evaluate(*words)
    assert (outcome.exit_code, outcome.stdout.splitlines()[-1]) == (code, f"Verdict: {verdict}")


def test_json_is_alone_on_standard_output(evaluate):
    assert figures(json.loads(evaluate(*SQUARE, "--json").stdout))[1] == SQUARE_OVERFLOWS


def test_a_bad_formula_is_pointed_at(evaluate):
    outcome = evaluate("--candidate", "1 + tahn(x)")
    assert (outcome.exit_code, outcome.stdout) == (2, "")
    assert outcome.stderr.endswith("'tanh'?\n  1 + tahn(x)\n      ^\n")


def test_a_tensor_file(evaluate, tmp_path):
    tensors = {"in:0": np.array([[1, 2], [304, 4]], ml_dtypes.bfloat16), "other": np.ones(1)}
    save_file(tensors, file := tmp_path / "My Acts.safetensors")
    report = json.loads(evaluate(*SQUARE, "--json", "--points", f"x={file}:in:0").stdout)
    assert figures(report) == (4, 1)
    outcome = evaluate(*SQUARE, "--points", f"x={file}")
    assert (outcome.exit_code, "ambiguous" in outcome.stderr) == (2, True)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("r.json", '{"baseline": "abs(x)",\n"candidate": "sqrt(x*x)", "dtype": "FP32"}'),
        ("r.TOML", 'baseline = "abs(x)"\ncandidate = "sqrt(x*x)"\ndtype = "FP32"\n'),
        ("r.fpcore", "(FPCore (x)\n:spec (fabs x) (sqrt (* x x)))\n"),
    ],
)
def test_request_files_with_flags_over_them(evaluate, tmp_path, name, text):
    (tmp_path / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    outcome = evaluate("--file", tmp_path / name, "--dtype", "fp16", "--json")
    assert figures(json.loads(outcome.stdout))[1] == SQUARE_OVERFLOWS


@pytest.mark.parametrize(
    "text",
    ["x=-10:.5", "x=-10,0.5", "x = [-10, 0.5]", "x=-1e1..0x1p-1", '{"x": [-10, 0.5]}'],
)
def test_spellings_of_a_range(text):
    assert typed(ranges=[text]).ranges == {"x": (-10, 0.5)}


def test_spellings_of_the_other_flags():
    assert typed(ranges=["x=0:, y=:1"]).ranges == {"x": (0, None), "y": (None, 1)}
    assert typed(points=["x=-1,inf y=[3, 0x4]"]).points == {"x": [-1, np.inf], "y": [3, 4]}
    assert typed(points=["x=[[1,2],[3,-inf]]"]).points == {"x": [[1, 2], [3, -np.inf]]}
    assert typed(length=["8, 128", "4096"]).length == [8, 128, 4096]
    assert typed(length=["x=8,y=4"]).length == {"x": 8, "y": 4}
    assert typed(dtype=["half,BF16", "fp32"]).dtype == ["fp16", "bf16", "fp32"]
    tolerance = typed(tolerance=["ULP=2, atol=1e-5"]).tolerance
    assert (tolerance.ulp, tolerance.rtol, tolerance.atol) == (2, 0, 1e-5)
    side = typed(candidate=['{"formula": "x", "ftz": true}'], ftz=False, order=["block"]).candidate
    assert (side.formula, side.ftz, side.order) == ("x", False, "block")
    side = typed(ids=["migraphx.gelu_erf"], compute=["fp32"]).candidate
    assert ("exp" in side.formula, side.compute) == (True, "fp32")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("evaluate", "give a candidate"),
        ("evaluate migraphx.gelu_erg", "migraphx.gelu_erf"),
        ("evaluate migraphx.* --ftz", "one formula"),
        ("evaluate --candidate x --range -1:1", "x=LO:HI"),
        ("evaluate --candidate x --range x=1...5", "LO:HI"),
        ("evaluate --candidate x --range x=1,000", "one number or two"),
        ("evaluate --candidate x --range x=0:1 --range x=1:2", "twice"),
        ("evaluate --candidate x --range x=0:1 --points x=1", "one or the other"),
        ("evaluate --candidate sum(x) --length 4,096", "one number or two"),
        ("evaluate --candidate {x", "not valid JSON"),
        ("evaluate --candidate x --points x=absent.npy", "absent.npy"),
        ("evaluate --candidate absent.cu", "absent.cu"),
        ("evaluate --file absent.json", "absent.json"),
        ("evaluate --candidate x --server file:///a", "not an http"),
        ("evaluate --nonsense", "--nonsense"),
        ("list --catalogue absent", "not a folder"),
        ("serve --allow-cuda-source", "needs a token"),
        ("serve --port 70000", "ULPGATE_PORT"),
        ("prune --older-than 1", "no store"),
    ],
)
def test_bad_input(ulpgate, monkeypatch, tmp_path, line, words):
    monkeypatch.chdir(tmp_path)
    outcome = ulpgate(*line.split())
    assert (outcome.exit_code, outcome.stdout) == (2, "")
    assert words in outcome.stderr


def test_failures_have_a_code_of_their_own(ulpgate, monkeypatch, tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        outcome = ulpgate("evaluate", *SQUARE, "--server", f"127.0.0.1:{deaf.getsockname()[1]}")
    assert (outcome.exit_code, "cannot reach" in outcome.stderr) == (4, True)
    monkeypatch.setattr("ulpgate.service.cli.running.execute", lambda *_: 1 / 0)
    assert ulpgate("evaluate", *SQUARE).exit_code == 4
    (tmp_path / "suite.toml").write_text('[[check]]\ncandidate = "x"\n')
    assert ulpgate("check", tmp_path / "suite.toml", "--junit", tmp_path / "x.xml").exit_code == 4
    assert "ZeroDivisionError" in (tmp_path / "x.xml").read_text()


def test_the_terminal_blames_the_operation_and_its_repair_can_be_pasted(ulpgate):
    lines = ulpgate("evaluate", *SQUARE, "--repair", "--verbose").stdout.splitlines()
    assert any(line.endswith("; overflow in `x*x`") for line in lines)
    assert [">", "x*x", "fp16", "inf"] in [line.split()[:4] for line in lines]
    repair = next(line for line in lines if line.lstrip().startswith("--candidate"))
    assert ulpgate("evaluate", *SQUARE, *shlex.split(repair)).exit_code == 0


def test_the_terminal_shows_row_families_and_no_long_row(ulpgate):
    words = ["migraphx.variance", "--dtype", "fp16", "--length", 512, "--samples", 256]
    text = ulpgate("evaluate", *words, "-v").stdout
    (result,) = json.loads(ulpgate("evaluate", *words, "--json").stdout)["results"]
    assert all(family["name"] in text for family in result["families"])
    assert "Row families" in text
    assert max(line.count(",") for line in text.splitlines()) < 100


def test_exported_witnesses_run(ulpgate, tmp_path):
    assert ulpgate("evaluate", *SQUARE, "--export", tmp_path / "out").exit_code == 1
    script = tmp_path / "out" / "witness_fp16_0_0.py"
    assert "inf" in subprocess.run([sys.executable, script], capture_output=True, text=True).stdout


def test_a_users_catalogue(ulpgate, tmp_path, monkeypatch):
    entry = 'id = "mine.abs"\ndescription = "[red]\\u001b[2J"\ncandidate = "abs(x)"'
    (tmp_path / "mine.toml").write_text(f"[[entry]]\n{entry}\n")
    assert ulpgate("list", "mine.*", "--catalogue", tmp_path).stdout == "mine.abs  [red] [2J\n"
    monkeypatch.setenv("ULPGATE_CATALOGUE", str(tmp_path))
    assert {"mine.abs", "migraphx.gelu_erf"} <= {
        entry["id"] for entry in json.loads(ulpgate("list", "--json").stdout)
    }
    assert ulpgate("evaluate", "mine.abs", "--dtype", "fp16,bf16").exit_code == 0


def test_kernel_and_doctor(ulpgate):
    assert "__global__" in ulpgate("kernel", *SQUARE, "--ftz").stdout
    outcome = ulpgate("doctor")
    assert (outcome.exit_code, outcome.stdout.split()[:2]) == (0, ["ok", "CPU:"])


@pytest.mark.parametrize("remote", [False, True])
def test_check(ulpgate, request, tmp_path, remote):
    save_file({"x": np.array([1, 320], ml_dtypes.float8_e4m3fn)}, tmp_path / "x.safetensors")
    (tmp_path / "suite.toml").write_text(
        '[defaults]\nbaseline = "abs(x)"\ncandidate = "sqrt(x*x)"\ndtype = "fp16"\n'
        '[[check]]\nname = "narrow"\nranges = { x = [1, 2] }\n'
        '[[check]]\nname = "activations"\ntensors = { x = "x.safetensors" }\n'
    )
    where = ["--server", request.getfixturevalue("api").url] if remote else []
    junit, summary = tmp_path / "out" / "junit.xml", tmp_path / "summary.md"
    outcome = ulpgate(
        "check", tmp_path / "suite.toml", "--junit", junit, "--markdown", summary, *where
    )
    assert (outcome.exit_code, outcome.stdout.splitlines()[-1]) == (1, "1 of 2 checks passed")
    assert "x = 320.0" in outcome.stdout
    assert ElementTree.parse(junit).getroot().get("failures") == "1"
    assert "activations" in summary.read_text()


def test_help_does_not_load_the_engine():
    command = [sys.executable, "-X", "importtime", *ULPGATE[1:], "evaluate", "--help"]
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    assert ("--candidate" in run.stdout, "llvmlite" in run.stderr) == (True, False)


def test_a_name_that_the_locale_cannot_print_does_not_lose_the_result(tmp_path):
    suite = tmp_path / "suite.toml"
    suite.write_text('[[check]]\nname = "café"\ncandidate = "-x"\ndtype = "fp16"', encoding="utf-8")
    environment = clean_environment(LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    shown = subprocess.check_output([*ULPGATE, "check", suite], env=environment, text=True)
    assert r"caf\xe9: safe" in shown.lower()


def test_a_terminal_gets_a_progress_bar_and_ctrl_c_is_no_verdict(tmp_path):
    (file := tmp_path / "endless.json").write_text(json.dumps(ENDLESS))
    ours, theirs = pty.openpty()
    command = [*ULPGATE, "evaluate", "--file", file]
    environment = clean_environment(TERM="xterm")
    # A shell's background jobs inherit Ctrl-C as ignored.
    listen = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, stderr=theirs, env=environment, preexec_fn=listen) as run:
        os.close(theirs)
        shown = b""
        with open(ours, "rb", buffering=0) as terminal, suppress(OSError):
            while b"Judging" not in shown:
                shown += terminal.read(4096)
            run.send_signal(2)
            terminal.read()
    assert (b"Judging" in shown, run.returncode) == (True, 130)


def test_a_closed_pipe_is_no_verdict():
    with subprocess.Popen([*ULPGATE, "list"], stdout=subprocess.PIPE) as run:
        run.stdout.close()
    assert run.returncode == 141


@pytest.mark.parametrize("flags", [["--library", "cuda"], ["--backend", "simulator"]])
def test_several_entries_are_judged_with_cudas_functions(ulpgate, flags):
    words = ["megengine.exp", "megengine.log1*", "--dtype", "fp32", "--points", "x=1,2", "--json"]
    results = json.loads(ulpgate("evaluate", *words, *flags, "--arch", "sm_80").stdout)["results"]
    assert [(result["simulated"], result["arch"]) for result in results] == [(True, "sm_80")] * 2


def test_a_report_names_the_file_of_its_points(ulpgate, api, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("batch.npz", first=np.float16([1, 2]))
    words = ["--candidate", "x*y", "--points", "x=batch.npz:first", "--points", "y=3,4", "--json"]
    for place in ([], ["--server", api.url]):
        report = json.loads(ulpgate("evaluate", *words, "--dtype", "fp16", *place).stdout)
        assert report["request"]["origins"] == {"x": "batch.npz:first"}
