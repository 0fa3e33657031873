"""The findings page is written from runs, and a second command keeps the first one's."""

import ulpgate
from benchmarks import findings


def run(tmp_path, *arguments):
    places = ["--folder", str(tmp_path / "runs"), "--output", str(tmp_path / "findings.md")]
    assert findings.main([*arguments, *places]) == 0
    return (tmp_path / "findings.md").read_text(encoding="utf-8")


def row(page, name):
    return next(line for line in page.splitlines() if line.startswith(f"| `{name}`"))


def test_runs_add_up_across_commands_and_the_rest_is_marked(tmp_path, monkeypatch):
    run(tmp_path, "megengine.round", "--dtype", "fp16")
    page = run(tmp_path, "migraphx.gelu_erf", "--dtype", "half")
    # 0.5 - 2^-12 and its negative round up to a whole once the half is added.
    assert "**unsafe** *(what-if)*" in row(page, "megengine.round")
    assert "0.4998 | not run | not run |" in row(page, "megengine.round")
    assert "| no_worse<br>1,906 ULP" in row(page, "migraphx.gelu_erf")
    assert "violations in 63,488 inputs" in page.partition("## Notable defects")[2]

    monkeypatch.delattr(ulpgate, "evaluate")
    assert run(tmp_path, "megengine.round", "--dtype", "fp16") == page
    assert run(tmp_path, "--write-only") == page


def test_a_wrong_id_is_refused(tmp_path, capsys):
    assert findings.main(["megengine.rond", "--folder", str(tmp_path)]) == 2
    assert "megengine.round" in capsys.readouterr().err
