"""`store_format_1` and `store_format_2` were written by the servers of e251b33 and 20ba229."""

import csv
import gzip
import io
import json
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from tests.service.harness import figures, serving
from ulpgate.service.jobs import migrations
from ulpgate.service.jobs.store import FILE_NAME, Store, StoreError


@pytest.fixture
def old_store(tmp_path):
    return shutil.copytree(Path(__file__).with_name("store_format_1"), tmp_path / "data")


def rows(folder, query):
    with closing(sqlite3.connect(folder / FILE_NAME)) as database:
        return database.execute(query).fetchall()


def test_a_store_of_format_1_opens_whole_and_answers_no_new_request(old_store, tmp_path):
    jobs = rows(old_store, "SELECT id, status, title, created_at FROM jobs ORDER BY number")
    query = "SELECT content FROM documents WHERE kind = 'report' ORDER BY number"
    reports = [json.loads(gzip.decompress(content)) for (content,) in rows(old_store, query)]
    assert [status for _, status, *_ in jobs] == ["done"] * 4 + ["cancelled", "queued"]

    with serving(tmp_path) as server:

        def listed(**filters):
            return server.get("/reports", params=filters).json()["items"]

        assert figures(server.ended(jobs[-1][0])) == (2, 1)  # its upload holds 1 and 300
        assert server.ended(jobs[-2][0])["status"] == "cancelled"
        names = [(item["id"], item["title"], item["created_at"]) for item in reversed(listed())]
        assert names == [(report_id, *rest) for report_id, _, *rest in jobs]
        for report in reports:
            path = f"/reports/{report['id']}"
            assert server.get(path).json() == report
            for export in (
                "?format=csv",
                "?format=markdown",
                "?profile=false",
                "/script",
                "/kernel",
            ):
                assert server.get(path + export).status_code == 200, export

        squares, gelu, _, hypot = (report["id"] for report in reports)
        (item,) = listed(dtype="bf16", verdict="safe")
        assert (item["id"], item["details"].split(";")[0]) == (squares, "x in [128, 512]")
        assert not listed(dtype="bf16", verdict="unsafe")
        assert [item["id"] for item in listed(q="hypot")] == [hypot]
        assert [(item["id"], item["current"]) for item in listed(q="gelu")] == [(gelu, False)]
        again = server.report(reports[1]["request"])
        assert [item["id"] for item in listed(current=True)] == [again["id"]] != [gelu]


def test_a_store_of_format_2_opens_as_it_was_written(tmp_path):
    store = shutil.copytree(Path(__file__).with_name("store_format_2"), tmp_path / "data")
    jobs = rows(store, "SELECT id, status, kind, results FROM jobs ORDER BY number")
    query = "SELECT content FROM documents WHERE kind = 'report' ORDER BY number"
    reports = [gzip.decompress(content) for (content,) in rows(store, query)]
    assert [status for _, status, *_ in jobs] == ["done"] * 5 + ["cancelled", "queued"]
    (model,) = (store / "models").iterdir()

    with serving(tmp_path) as server:
        assert figures(server.ended(jobs[-1][0])) == (2, 1)  # its upload holds 1 and 300
        listed = {item["id"]: item for item in server.get("/reports").json()["items"]}
        for (report_id, _, kind, results), written in zip(jobs, reports, strict=False):
            path, report = f"/reports/{report_id}", json.loads(written)
            assert server.get(path).content == written
            assert listed[report_id]["results"] == json.loads(results)
            assert not listed[report_id]["current"]
            markdown = server.get(f"{path}?format=markdown").raise_for_status().text
            if kind == "scan":
                assert server.get(f"{path}/model").content == model.read_bytes()
                continue
            assert report["verdict"] in markdown.splitlines()[0]
            table = server.get(f"{path}?format=csv").content.decode("utf-8-sig")
            summaries = [row["summary"] for row in csv.DictReader(io.StringIO(table))]
            assert summaries == [result["summary"] for result in report["results"]]
        assert server.get(f"/reports/{jobs[0][0]}/script").status_code == 200


def test_a_migration_that_fails_leaves_the_store_as_it_was(old_store, monkeypatch):
    def no_room(*_):
        raise sqlite3.OperationalError("database or disk is full")

    before = rows(old_store, "SELECT * FROM jobs"), rows(old_store, "SELECT * FROM subjects")
    monkeypatch.setattr(migrations, "search_text", no_room)
    with pytest.raises(StoreError, match="full"):
        Store(old_store)
    assert rows(old_store, "PRAGMA user_version") == [(1,)]
    assert (
        rows(old_store, "SELECT * FROM jobs"),
        rows(old_store, "SELECT * FROM subjects"),
    ) == before


ON_A_FULL_DISK = """
import os, shutil, sys
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from ulpgate.service.jobs.records import Accepted, Finished
from ulpgate.service.jobs.store import Store, StoreError

def fill():
    with suppress(OSError), open(disk / "other", "ab", buffering=0) as file:
        while file.write(bytes(4096)):
            pass
    assert not shutil.disk_usage(disk).free

def write(name, size):
    store.add(name, Accepted("evaluation", name, b"{}", "", "", "", [], True))
    store.finish(name, Finished(name, None, None, [], os.urandom(size), b""))

disk = Path(sys.argv[1])
store = Store(disk)
write("large", 6 << 20)  # three times the reserve, and all that follows it must move
with suppress(StoreError):
    for count in range(10_000):
        write(str(count), 30_000)
for name in ("0", "large"):
    fill()
    assert store.delete(name)
assert shutil.disk_usage(disk).free > 5 << 20
write("after", 30_000)
store.close()
fill()
store = Store(disk)
assert store.prune(datetime.now(UTC)) >= count > 100
assert shutil.disk_usage(disk).free > 30_000 * (count - 20)
"""


def test_a_really_full_disk_can_be_freed(tmp_path):
    """The disk is 20 MB of memory, mounted where only this test's process sees it."""
    script = 'mount -t tmpfs -o size=20m none "$1" && shift && exec "$@"'
    mounted = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh", tmp_path]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"], check=False).returncode:
        pytest.skip("this user cannot mount a small disk")
    command = [*mounted, sys.executable, "-c", ON_A_FULL_DISK, os.fspath(tmp_path)]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr
