"""The wheel and the sdist. ulpgate/ holds links, and both must hold the folders behind them."""

import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path
from zipfile import ZipFile

import pytest

from tests.service.harness import SQUARE, SQUARE_FIGURES, figures, serving
from ulpgate import __version__
from ulpgate.fingerprint import engine_fingerprint

ROOT = Path(__file__).parents[1]
FOLDERS = ("ulpgate", "approximations", "gpu", "service")
ENVIRONMENT = {
    name: value for name, value in os.environ.items() if not name.startswith(("ULPGATE", "PYTHON"))
}
SOURCES = {
    f"ulpgate/{path.relative_to(ROOT).as_posix().removeprefix('ulpgate/')}"
    for folder in FOLDERS
    for path in (ROOT / folder).rglob("[!.]*")
    if path.is_file() and "__pycache__" not in path.parts
}


def build(folder, *flags):
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    for name in FOLDERS:
        unwanted = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=unwanted)
    command = [sys.executable, "-m", "build", "--no-isolation", "--skip-dependency-check", *flags]
    subprocess.run(command, cwd=folder, env=ENVIRONMENT, check=True)
    (built,) = folder.glob("dist/*.whl")
    return built


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """From the checkout, as `pip install .` builds it."""
    return build(tmp_path_factory.mktemp("wheel"), "--wheel")


@pytest.fixture(scope="module")
def from_wheel(wheel):
    """Variables under which the wheel's code runs, with this environment's libraries."""
    site = wheel.with_name("site")
    command = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", site]
    subprocess.run([*command, "--no-compile", wheel], env=ENVIRONMENT, check=True)
    return ENVIRONMENT | {"PYTHONPATH": str(site)}


def packed(wheel):
    with ZipFile(wheel) as archive:
        return {name for name in archive.namelist() if ".dist-info/" not in name}


def test_the_wheel_has_every_file_under_one_name(wheel):
    assert wheel.name.startswith(f"ulpgate-{__version__}-")
    assert packed(wheel) == SOURCES


def test_the_sdist_has_every_file_and_builds_the_same_wheel(tmp_path):
    assert packed(build(tmp_path)) == SOURCES
    with tarfile.open(tmp_path / f"dist/ulpgate-{__version__}.tar.gz") as archive:
        assert {one.name.partition("/")[2] for one in archive if one.isfile()} >= SOURCES


def test_a_users_own_modules_shadow_nothing_and_the_engine_is_the_checkouts(from_wheel, tmp_path):
    for name in FOLDERS[1:]:
        (tmp_path / f"{name}.py").write_text("raise SystemExit('ours was meant')")
    script = """
import ulpgate.gpu, ulpgate.service.http.server
from ulpgate.fingerprint import engine_fingerprint, Path
print(ulpgate.gpu.__file__, engine_fingerprint())
file = Path(ulpgate.gpu.__file__)
text = file.read_bytes()
file.write_bytes(text + b"# a fix")
print(engine_fingerprint.__wrapped__())
file.write_bytes(text)
"""
    command = [sys.executable, "-c", script]
    where, engine, fixed = subprocess.check_output(
        command, cwd=tmp_path, env=from_wheel, text=True
    ).split()
    assert where.startswith(from_wheel["PYTHONPATH"])
    assert engine == engine_fingerprint() != fixed


def test_the_wheel_serves(from_wheel, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with serving(tmp_path, PYTHONPATH=from_wheel["PYTHONPATH"]) as server:
        assert figures(server.report(SQUARE)) == SQUARE_FIGURES
        for path in ("/", "/static/main.js", "/approximations/migraphx.gelu_erf"):
            assert server.get(path).status_code == 200
