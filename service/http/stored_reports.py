"""Reports as replies. Finished ones are served as stored, and never parsed on the way."""

import gzip
import json
import re
import sqlite3
from collections.abc import Iterator
from functools import lru_cache
from io import BytesIO

from fastapi import Request, Response
from fastapi.responses import StreamingResponse

from ulpgate.service.catalogue import current_catalogue
from ulpgate.service.errors import Refusal
from ulpgate.service.http.context import Context
from ulpgate.service.http.replies import JSON, cacheable, not_modified, validators
from ulpgate.service.jobs.kinds import KINDS, AnyReport
from ulpgate.service.jobs.store import DocumentKind, Filters

_HELD_BYTES = 32 << 20
_STREAMED_FROM = 4 << 20
_TAKES_GZIP = re.compile(r"\bgzip\b(?!\s*;\s*q=0(\.0*)?\s*(,|$))", re.IGNORECASE)


def missing(report_id: str) -> Refusal:
    return Refusal(404, f"there is no report '{report_id[:64]}'", "id")


class ReportReader:
    """Used from the event loop, but for `brief`: each read is far quicker than a thread switch."""

    def __init__(self, context: Context) -> None:
        self._store, self._live = context.store, context.jobs.live
        self._catalogue = context.settings.catalogue
        self._held: dict[tuple[str, DocumentKind, bool], bytes] = {}
        self._held_bytes = 0

    def reply(
        self, request: Request, report_id: str, unfinished: int = 200, profile: bool = True
    ) -> Response:
        """The report in any state; `unfinished` is the status code while it is not over."""
        state = self._state(report_id)
        if state.status != "done" and (fields := self._store.document(report_id, "request")):
            # The request may be megabytes, and is JSON already.
            head = state.model_dump_json(exclude={"request"}).encode()
            reply = cacheable(request, head[:-1] + b',"request":' + fields + b"}")
            if reply.status_code == 200 and state.status in ("queued", "running"):
                reply.status_code = unfinished
            return reply
        return self._finished(request, report_id, "report" if profile else "brief")

    def submitted(self, request: Request, report_id: str, profile: bool = True) -> Response:
        reply = self.reply(request, report_id, unfinished=202, profile=profile)
        reply.headers["Location"] = f"/reports/{report_id}"
        return reply

    def brief(self, report_id: str) -> AnyReport:
        """A finished report without its profiles."""
        state = self._state(report_id)
        if state.status != "done" or not (packed := self._store.document(report_id, "brief")):
            raise Refusal(409, f"the report has no results: its status is {state.status}", "id")
        return type(state).model_validate_json(gzip.decompress(packed))

    def page(self, filters: Filters, limit: int, offset: int) -> bytes:
        revisions = current_catalogue(self._catalogue).revisions
        rows, total = self._store.page(filters, limit, offset, revisions)
        items = []
        for row in rows:
            status, error = row["status"], row["error"]
            progress, is_shared = float(status == "done"), False
            if status != "done" and (job := self._live.get(row["id"])):
                status, error = (job.status, job.error) if job.is_over else (status, error)
                progress, is_shared = job.progress, job.is_shared and not job.is_over
            items.append(
                _item(row, status=status, error=error, progress=progress, shared=is_shared)
            )
        return f'{{"items":[{",".join(items)}],"total":{total}}}'.encode()

    def _state(self, report_id: str) -> AnyReport:
        job, row = self._live.get(report_id), self._store.job(report_id)
        if row is None:
            raise missing(report_id)
        if job and row["status"] in ("queued", "running"):
            status, progress, error = job.status, job.progress, job.error
        else:
            status, progress, error = row["status"], 0.0, row["error"]
        kind = KINDS[row["kind"]].report
        return kind(id=report_id, status=status, progress=progress, request={}, error=error)

    def _finished(self, request: Request, report_id: str, document: DocumentKind) -> Response:
        tag = report_id if document == "report" else f"{report_id}-{document}"
        if unchanged := not_modified(request, tag):
            return unchanged
        is_packed = bool(_TAKES_GZIP.search(request.headers.get("accept-encoding", "")))
        headers = validators(tag) | ({"Content-Encoding": "gzip"} if is_packed else {})
        if (body := self._held.get((report_id, document, is_packed))) is None:
            if (body := self._store.document(report_id, document)) is None:
                raise missing(report_id)
            if not is_packed:
                # A gzip stream ends with the size of its content.
                if int.from_bytes(body[-4:], "little") > _STREAMED_FROM:
                    return StreamingResponse(_unpacked(body), 200, headers, JSON)
                body = gzip.decompress(body)
            self._hold((report_id, document, is_packed), body)
        return Response(body, 200, headers, JSON)

    def _hold(self, key: tuple[str, DocumentKind, bool], body: bytes) -> None:
        self._held[key] = body
        self._held_bytes += len(body)
        while self._held_bytes > _HELD_BYTES or len(self._held) > 128:
            self._held_bytes -= len(self._held.pop(next(iter(self._held))))


@lru_cache(maxsize=1024)
def _item(row: sqlite3.Row, **live: object) -> str:
    head = dict(row) | live | {name: bool(row[name]) for name in ("as_catalogued", "current")}
    results = head.pop("results")  # JSON already
    return f'{json.dumps(head)[:-1]},"results":{results}}}'


def _unpacked(packed: bytes) -> Iterator[bytes]:
    with gzip.open(BytesIO(packed)) as file:
        yield from iter(lambda: file.read(1 << 20), b"")
