"""The findings page is written from runs, and a second command keeps the first one's."""

import ulpgate
from benchmarks import findings


def run(tmp_path, *arguments):
    places = ["--folder", str(tmp_path / "runs"), "--output", str(tmp_path / "findings.md")]
    assert findings.main([*arguments, "--library", "ideal", *places]) == 0
    return (tmp_path / "findings.md").read_text(encoding="utf-8")


def row(page, name):
    return next(line for line in page.splitlines() if line.startswith(f"| `{name}`"))


def test_runs_add_up_across_commands_and_the_rest_is_marked(tmp_path, monkeypatch):
    run(tmp_path, "megengine.round", "--dtype", "fp16")
    page = run(tmp_path, "migraphx.gelu_erf", "--dtype", "half")
    # 0.5 - 2^-12 and its negative round up to a whole once the half is added.
    assert "**critical**\N{DAGGER}" in row(page, "megengine.round")
    assert "0.4998 | not run | not run |" in row(page, "megengine.round")
    assert "| no_worse<br>1,906" in row(page, "migraphx.gelu_erf")
    assert "megengine.round" not in page.partition("## Counts")[0]  # a what-if is no defect

    monkeypatch.setattr(ulpgate, "evaluate", None)
    assert run(tmp_path, "megengine.round", "--dtype", "fp16") == page
    assert run(tmp_path, "--write-only") == page


def test_the_worst_defect_comes_first(tmp_path):
    # exp(x) - 1 is off by 6e-8 at most, and the negative base of a power gives NaN.
    page = run(tmp_path, "megengine.expm1", "megengine.pow", "--dtype", "fp32", "--samples", "4096")
    marks = "### Critical", "**`megengine.pow`", "### Minor", "**`megengine.expm1`", "## Counts"
    assert sorted(marks, key=page.index) == list(marks)


def test_a_wrong_id_is_refused(tmp_path, capsys):
    assert findings.main(["megengine.rond", "--folder", str(tmp_path)]) == 2
    assert "megengine.round" in capsys.readouterr().err
