from ulpgate.service import catalogue

ENTRY = """
[[entry]]
id = "own.square"
description = "A square"
candidate = "x*x"
ranges = {{ x = [1, {high}] }}
"""


def test_an_entrys_work_is_planned_once_for_each_revision(tmp_path, monkeypatch):
    def in_a_new_process(high):
        (tmp_path / "own.toml").write_text(ENTRY.format(high=high))
        monkeypatch.setattr(catalogue, "_known", {})
        entry = catalogue.current_catalogue(tmp_path).entries["own.square"]
        return catalogue.described(entry, tmp_path).work["fp16"]

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert (in_a_new_process(2), in_a_new_process(4)) == (1024 + 1, 2 * 1024 + 1)
    monkeypatch.setattr(catalogue, "make_plan", None)
    assert in_a_new_process(2) == 1024 + 1
