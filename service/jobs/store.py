"""Jobs and reports in one SQLite file. Every change is one transaction, synced to disk."""

import json
import os
import re
import shutil
import sqlite3
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

from ulpgate.approximations.numbers.formats import find_format
from ulpgate.schema.report import Status
from ulpgate.service.errors import Failure
from ulpgate.service.jobs.migrations import FORMAT_VERSION, migrate, write_results
from ulpgate.service.jobs.records import Accepted, Finished

FILE_NAME = "reports.sqlite3"
# SQLite must write its log before it can delete, so a file holds this much room for that. The log's
# backlog and each step of freeing are 64 pages of 4 KiB and what points to them, well under it.
RESERVE_BYTES = 2 << 20
_STEP_PAGES = 64
_PRAGMAS = f"""
PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON;
PRAGMA wal_autocheckpoint = {_STEP_PAGES}; PRAGMA journal_size_limit = {RESERVE_BYTES // 4};
PRAGMA secure_delete = OFF
"""
_UNFINISHED = "status IN ('queued', 'running')"
_LISTED = (
    "id, kind, status, verdict, severity, error, created_at, title, details, as_catalogued,"
    " is_current(revisions) AS current, results"
)
DocumentKind = Literal["request", "report", "brief"]
_Test = tuple[str, list[Any]]  # SQL, and the values of its parameters


class StoreError(Failure):
    """The store cannot be opened or written."""


@dataclass(frozen=True)
class Filters:
    status: str | None = None
    kind: str | None = None
    verdict: str | None = None
    severity: str | None = None
    warning: str | None = None
    approximation: str | None = None  # an id or a glob
    dtype: str | None = None
    as_catalogued: bool | None = None
    current: bool | None = None
    any_result: bool = False
    words: tuple[str, ...] = ()

    def as_sql(self) -> _Test:
        """Once a filter picks results, the verdict and severity are those of the same result."""
        of_report: dict[str, Any] = {
            "status = ?": self.status,
            "kind = ?": self.kind,
            "as_catalogued = ?": self.as_catalogued,
            "is_current(revisions) = ?": self.current,
        }
        of_result: dict[str, Any] = {
            "approximation GLOB ?": self.approximation,
            "dtype = ?": self.dtype,
            "instr(warnings, ?)": self.warning and f" {self.warning} ",
        }
        outcome = {"verdict = ?": self.verdict, "severity = ?": self.severity}
        formats = {word: found.name for word in self.words if (found := find_format(word))}
        is_by_result = self.any_result or formats or any(of_result.values())
        (of_result if is_by_result else of_report).update(outcome)
        outer, inner = (
            [(test, [value]) for test, value in tests.items() if value is not None]
            for tests in (of_report, of_result)
        )
        outer += [_has_words([word]) for word in self.words if word not in formats]
        if formats:  # `half` may also be a word of some source
            test, words = _has_words(formats)
            inner.append(
                (
                    f"({test} OR instr(?, ' ' || dtype || ' '))",
                    [*words, f" {' '.join(formats.values())} "],
                )
            )
        if inner:
            test, values = _all_of(inner)
            outer.append((f"number IN (SELECT number FROM results WHERE {test})", values))
        return _all_of(outer)


def _all_of(tests: list[_Test]) -> _Test:
    return " AND ".join(test for test, _ in tests) or "1", [one for _, own in tests for one in own]


def _has_words(words: Iterable[str]) -> _Test:
    """In a name, `-` and `_` do not count: `h-swish` finds `h_swish`. In a formula they do."""
    test, values = _all_of(
        [
            ("instr(replace(replace(content, '_', ''), '-', ''), ?)", [re.sub("[-_]", "", word)])
            if re.fullmatch(r"[a-z][\w.]*(-[a-z]\w+)*", word)
            else ("instr(content, ?)", [word])
            for word in words
        ]
    )
    return f"number IN (SELECT number FROM search_texts WHERE {test})", values


def timestamp(moment: datetime) -> str:
    return moment.astimezone(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


class Store:
    """Safe for any thread. Reads have their own connection, and never wait for a write."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._reserve = folder, folder / "reserve"
        path = folder / FILE_NAME
        self._write_lock, self._read_lock = threading.RLock(), threading.RLock()
        self._page = lru_cache(maxsize=32)(self._read_page)
        self._revisions: frozenset[str] = frozenset()
        self._writer = self._reader = _connect(path)
        try:
            with self._using_reserve():  # opening makes the log's files
                self._prepare(path)
            self._reader = _connect(path)
            self._reader.create_function("is_current", 1, self._is_current)
        except BaseException:
            self.close()
            raise

    def _prepare(self, path: Path) -> None:
        try:
            (version,) = self._writer.execute("PRAGMA user_version").fetchone()
            if version > FORMAT_VERSION:
                raise StoreError(
                    f"{path} has format version {version}, from a newer ulpgate; this one reads "
                    f"up to {FORMAT_VERSION}. Upgrade, or choose another --data folder"
                )
            if version < FORMAT_VERSION:
                migrate(self._writer)
            self._writer.executescript(_PRAGMAS)
        except sqlite3.Error as error:
            raise StoreError(f"cannot open the store {path}: {error}") from None

    def close(self) -> None:
        with self._write_lock, self._read_lock:
            self._reader.close()
            self._writer.close()

    @contextmanager
    def _using_reserve(self) -> Iterator[None]:
        with self._write_lock:
            with suppress(OSError):
                self._reserve.unlink()
            try:
                yield
            finally:
                # Random, so that no file system compresses it. What fits is kept.
                with suppress(OSError), self._reserve.open("wb", buffering=0) as file:
                    file.write(os.urandom(RESERVE_BYTES))

    @contextmanager
    def _writing(self, size: int = 0) -> Iterator[sqlite3.Connection]:
        """`size` bytes need room twice. A log that cannot be copied in could not be emptied."""
        if size and shutil.disk_usage(self._folder).free < 2 * size + RESERVE_BYTES // 2:
            raise StoreError("cannot write to the store (no room); is its disk full?")
        try:
            with self._write_lock, self._writer:
                yield self._writer
        except sqlite3.OperationalError as error:
            is_disk = error.sqlite_errorname.startswith(("SQLITE_FULL", "SQLITE_IOERR"))
            hint = "; is its disk full?" if is_disk else ""
            raise StoreError(f"cannot write to the store ({error}){hint}") from None

    def _read(self, query: str, *values: Any) -> list[sqlite3.Row]:
        with self._read_lock:
            return self._reader.execute(query, values).fetchall()

    def add(self, report_id: str, accepted: Accepted) -> None:
        columns = {
            "id": report_id,
            "kind": accepted.kind,
            "key": accepted.key,
            "created_at": timestamp(datetime.now(UTC)),
            "status": "queued",
            "is_short": accepted.is_short,
            "as_catalogued": bool(accepted.revisions),
            "revisions": " ".join(accepted.revisions),
            "title": accepted.title,
            "details": accepted.details,
            "tensors": json.dumps(accepted.tensors),
            "results": "[]",
        }
        query = f"INSERT INTO jobs ({', '.join(columns)}) VALUES (:{', :'.join(columns)})"
        with self._writing(len(accepted.request)) as database:
            number = database.execute(query, columns).lastrowid
            assert number
            write_results(database, number, accepted.results)
            database.execute(
                "INSERT INTO search_texts VALUES (?, ?)", (number, accepted.search_text)
            )
            database.execute(
                "INSERT INTO documents VALUES (?, 'request', ?)", (number, accepted.request)
            )

    def mark(self, report_id: str, status: Status, starts: int, error: str | None = None) -> None:
        with self._writing() as database:
            database.execute(
                f"UPDATE jobs SET status = ?, starts = ?, error = ? WHERE id = ? AND {_UNFINISHED}",
                (status, starts, error, report_id),
            )

    def finish(self, report_id: str, finished: Finished) -> None:
        outcome = (finished.key, finished.verdict, finished.severity, " ".join(finished.revisions))
        with self._writing(len(finished.report) + len(finished.brief)) as database:
            query = f"SELECT number FROM jobs WHERE id = ? AND {_UNFINISHED}"
            for (number,) in database.execute(query, (report_id,)).fetchall():
                database.execute(
                    "UPDATE jobs SET status = 'done', key = ?, verdict = ?, severity = ?,"
                    " revisions = ? WHERE number = ?",
                    (*outcome, number),
                )
                write_results(database, number, finished.results)
                database.execute("DELETE FROM documents WHERE number = ?", (number,))
                database.executemany(
                    "INSERT INTO documents VALUES (?, ?, ?)",
                    [(number, "report", finished.report), (number, "brief", finished.brief)],
                )
                if finished.model:
                    self.model_path(report_id).parent.mkdir(exist_ok=True)
                    finished.model.replace(self.model_path(report_id))

    def model_path(self, report_id: str) -> Path:
        """Where a scan's mixed-precision model is kept. The id must be one of the store's."""
        return self._folder / "models" / f"{report_id}.onnx"

    def delete(self, report_id: str) -> bool:
        return bool(self._delete_where("id = ?", report_id))

    def prune(self, before: datetime) -> int:
        """Deletes the ended jobs that were created before a time, and counts them."""
        return self._delete_where(f"created_at < ? AND NOT {_UNFINISHED}", timestamp(before))

    def _delete_where(self, test: str, value: str) -> int:
        """In steps that the reserve can hold, each of which gives its room back to the disk."""
        if not (
            found := [row["id"] for row in self._read(f"SELECT id FROM jobs WHERE {test}", value)]
        ):
            return 0
        with self._using_reserve():
            for start in range(0, len(found), 8):
                batch = found[start : start + 8]
                with self._writing() as database:
                    database.executemany("DELETE FROM jobs WHERE id = ?", zip(batch))
                for report_id in batch:
                    self.model_path(report_id).unlink(missing_ok=True)
            with self._writing() as database:
                (free_pages,) = database.execute("PRAGMA freelist_count").fetchone()
                for _ in range(0, free_pages, _STEP_PAGES):
                    database.executescript(f"PRAGMA incremental_vacuum({_STEP_PAGES})")
                database.executescript("PRAGMA wal_checkpoint(TRUNCATE)")
        return len(found)

    def job(self, report_id: str) -> sqlite3.Row | None:
        query = "SELECT kind, status, error, tensors FROM jobs WHERE id = ?"
        return next(iter(self._read(query, report_id)), None)

    def unfinished(self) -> list[sqlite3.Row]:
        return self._read(
            f"SELECT id, key, starts, is_short FROM jobs WHERE {_UNFINISHED} ORDER BY number"
        )

    def answer_to(self, key: str) -> str | None:
        """The id of a finished report with this key."""
        found = self._read("SELECT id FROM jobs WHERE key = ? AND +status = 'done' LIMIT 1", key)
        return found[0]["id"] if found else None

    def document(self, report_id: str, kind: DocumentKind) -> bytes | None:
        found = self._read(
            "SELECT content FROM jobs JOIN documents USING (number)"
            " WHERE id = ? AND documents.kind = ?",
            report_id,
            kind,
        )
        return found[0]["content"] if found else None

    def page(
        self, filters: Filters, limit: int, offset: int, revisions: frozenset[str]
    ) -> tuple[list[sqlite3.Row], int]:
        """Jobs, newest first, and how many there are. `revisions` are the catalogue's now."""
        return self._page(
            filters, limit, offset, revisions, self._read("PRAGMA data_version")[0][0]
        )

    def _read_page(
        self, filters: Filters, limit: int, offset: int, revisions: frozenset[str], _version: int
    ) -> tuple[list[sqlite3.Row], int]:
        tests, values = filters.as_sql()
        query = f"SELECT {_LISTED} FROM jobs WHERE {tests} ORDER BY number DESC LIMIT ? OFFSET ?"
        with self._read_lock:
            self._revisions = revisions
            rows = self._read(query, *values, limit, offset)
            return rows, self._read(f"SELECT count(*) FROM jobs WHERE {tests}", *values)[0][0]

    def _is_current(self, revisions: str) -> bool:
        return bool(revisions) and self._revisions.issuperset(revisions.split())


def _connect(path: Path) -> sqlite3.Connection:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        connection = sqlite3.connect(path, check_same_thread=False)
    except (OSError, sqlite3.Error) as error:
        raise StoreError(f"cannot open the store {path}: {error}") from None
    connection.row_factory = sqlite3.Row
    return connection
