"""The manual's examples run and print what it shows, and its links lead somewhere."""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    """Each fenced block's language and text."""
    return re.findall(
        r"```([\w+]+)\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL
    )


def run_console(text, folder):
    """`...` in the output stands for anything. Gives the exit code."""
    command, shown = text.replace("\\\n", "").split("\n", 1)
    arguments = shlex.split(command.removeprefix("$ ulpgate"))
    run = subprocess.run(
        [sys.executable, "-m", "ulpgate.service.cli", *arguments],
        cwd=folder,
        capture_output=True,
        encoding="utf-8",
    )
    pattern = ".*".join(re.escape(" ".join(part.split())) for part in shown.split("..."))
    assert re.fullmatch(pattern, " ".join(run.stdout.split())), run.stdout + run.stderr
    return run.returncode


def run_python(text, folder):
    (script := folder / "example.py").write_text(text, encoding="utf-8")
    return runpy.run_path(str(script))


def test_the_walkthrough(tmp_path):
    codes, kernel = [], tmp_path / "gelu.cu"
    for language, text in blocks("docs/walkthrough.md"):
        if language == "console":
            codes.append(run_console(text, tmp_path))
        elif language == "diff":
            old, new = (line[1:] for line in text.splitlines())
            kernel.write_text(kernel.read_text().replace(old, new))
        else:
            (tmp_path / text.split()[1]).write_text(text)
    kernel.write_text(kernel.read_text().replace(new, old))
    codes.append(run_console("$ ulpgate check numerics.toml\nFAILED ...", tmp_path))
    assert codes == [1, 1, 0, 1]


@pytest.mark.parametrize("page", ["README.md", "docs/kernels.md"])
def test_a_command_that_finds_a_fault(page, tmp_path):
    (tmp_path / "softplus.cu").write_text(dict(blocks("docs/kernels.md"))["c++"])
    assert run_console(dict(blocks(page))["console"], tmp_path) == 1


@pytest.mark.torch
def test_the_sound_attention_passes(tmp_path):
    pytest.importorskip("torch")
    example = dict(blocks("docs/compare.md"))["python"]
    run_python(example, tmp_path)
    with pytest.raises(AssertionError, match="critical"):
        run_python(example.replace("** -0.5", "** -0.25"), tmp_path)


@pytest.mark.torch
def test_the_readmes_comparison(tmp_path, capsys):
    pytest.importorskip("torch")
    run_python(example := dict(blocks("README.md"))["python"], tmp_path)
    assert example.endswith(f"# {capsys.readouterr().out}")


@pytest.mark.parametrize("page", ["docs/reference.md", "docs/reports.md", "docs/search.md"])
def test_an_example_that_asserts(page, tmp_path):
    assert run_python(dict(blocks(page))["python"], tmp_path)["result"].verdict == "unsafe"


def test_the_repairs_are_those_shown(tmp_path, capsys):
    run_python(example := dict(blocks("docs/repairs.md"))["python"], tmp_path)
    assert capsys.readouterr().out.splitlines() == re.findall(r"^# (.*)", example, re.MULTILINE)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
            assert anchor in slugs, f"{file}#{anchor}"
