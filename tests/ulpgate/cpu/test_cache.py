import shutil

import pytest

from ulpgate.cpu.cache import cached


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cached("kernel for one processor", lambda: b"first") == b"first"
    return tmp_path / "ulpgate" / "kernels"


def recompiled(description="kernel for one processor"):
    return cached(description, lambda: b"again") == b"again"


def test_code_is_reused_only_for_the_same_description(folder):
    assert not recompiled()
    assert recompiled("kernel for another processor")
    assert folder.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("damage", [lambda old: b"", lambda old: old[:-1], lambda old: old[::-1]])
def test_a_damaged_file_is_replaced(folder, damage):
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert recompiled()
    assert cached("kernel for one processor", lambda: b"third") == b"again"


def test_a_deleted_folder_comes_back(folder):
    shutil.rmtree(folder)
    assert recompiled()
    assert folder.is_dir()


def test_a_folder_that_others_can_write_is_not_read(folder):
    folder.chmod(0o777)
    assert recompiled()


def test_many_quick_compiles_evict_no_slow_one(folder, monkeypatch):
    monkeypatch.setattr("ulpgate.cpu.cache._MOST_FILES", 8)
    cached("slow", lambda: b"kept", ".nvcc")
    for number in range(20):
        cached(str(number), bytes)
    assert len(list(folder.iterdir())) <= 9
    assert cached("slow", lambda: b"again", ".nvcc") == b"kept"
