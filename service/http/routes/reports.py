"""`/reports`: reading, listing, exporting, cancelling and deleting."""

from collections.abc import Callable, Sequence
from typing import Annotated, Literal, TypeVar

from anyio import to_thread
from fastapi import FastAPI, Query, Request, Response
from fastapi.responses import FileResponse, PlainTextResponse

from ulpgate.devices import kernel_source
from ulpgate.plan.planner import make_plan
from ulpgate.render.script import witness_script
from ulpgate.schema.comparison import ComparisonReport
from ulpgate.schema.report import Report, Severity, Status, Verdict, WarningCode
from ulpgate.schema.request import read_request
from ulpgate.schema.scan import ScanReport
from ulpgate.service.errors import Refusal
from ulpgate.service.http.context import Context
from ulpgate.service.http.replies import cacheable, documented
from ulpgate.service.http.request_bodies import format_name
from ulpgate.service.http.stored_reports import ReportReader, missing
from ulpgate.service.http.submission import WithProfile
from ulpgate.service.jobs.kinds import KINDS, AnyReport
from ulpgate.service.jobs.store import Filters
from ulpgate.service.schemas import JobKind, ReportPage

Item = TypeVar("Item")
Index = Annotated[int, Query(ge=0, description="Counted from 0.")]
MAX_PAGE = 1000
_BINARY = "application/octet-stream"
_TEXT = {"schema": {"type": "string"}}


_MEDIA_TYPES = {"csv": "text/csv", "markdown": "text/markdown"}


def _export(report: AnyReport, format: str) -> str:
    exports = next(kind.exports for kind in KINDS.values() if isinstance(report, kind.report))
    if format not in exports:
        raise _no_export()
    # Without a byte-order mark, Excel reads UTF-8 in the system's code page.
    return ("\ufeff" if format == "csv" else "") + exports[format](report)


def add_reports(app: FastAPI, context: Context, reader: ReportReader) -> None:
    async def exported(
        request: Request,
        report_id: str,
        write: Callable[[AnyReport], str],
        media_type: str,
    ) -> Response:
        def body() -> bytes:
            return write(reader.brief(report_id)).encode()

        return cacheable(request, await to_thread.run_sync(body, limiter=context.heavy), media_type)

    @app.get("/reports", response_model=ReportPage, responses=documented(304, 422))
    async def list_reports(
        request: Request,
        limit: Annotated[int, Query(ge=1, le=MAX_PAGE)] = 50,
        offset: Annotated[int, Query(ge=0, le=2**53)] = 0,
        status: Status | None = None,
        kind: JobKind | None = None,
        verdict: Verdict | None = None,
        severity: Severity | None = None,
        warning: WarningCode | None = None,
        approximation: Annotated[str, Query(max_length=200, description="An id or a glob.")] = "",
        dtype: str = "",
        as_catalogued: bool | None = None,
        current: bool | None = None,
        any_result: bool = False,
        q: Annotated[str, Query(max_length=1000, description="Words, in formulas or names.")] = "",
    ) -> Response:
        """Reports, newest first.

        With `approximation`, `dtype`, `warning` or `any_result`, one result must pass those,
        `verdict` and `severity` together. Else `verdict` and `severity` are the whole report's.
        """
        filters = Filters(
            status=status,
            kind=kind,
            verdict=verdict,
            severity=severity,
            warning=warning,
            approximation=approximation.strip().lower() or None,
            dtype=format_name(dtype) if dtype else None,
            as_catalogued=as_catalogued,
            current=current,
            any_result=any_result,
            words=tuple(dict.fromkeys(q.casefold().split())),
        )
        return cacheable(request, reader.page(filters, limit, offset))

    @app.get(
        "/reports/{id}",
        response_model=AnyReport,
        responses=documented(304, 404, 409, 422)
        | {200: {"content": dict.fromkeys(_MEDIA_TYPES.values(), _TEXT)}},
    )
    async def get_report(
        request: Request,
        id: str,
        format: Literal["json", "csv", "markdown"] = "json",
        profile: WithProfile = True,
    ) -> Response:
        """A report in any state as JSON, or a finished one as CSV or Markdown."""
        if format == "json":
            return reader.reply(request, id, profile=profile)
        return await exported(request, id, lambda one: _export(one, format), _MEDIA_TYPES[format])

    @app.delete("/reports/{id}", status_code=204, responses=documented(403, 404, 422, 507))
    def delete_report(id: str) -> None:
        """Delete a report, and stop its job if that is not over."""
        if not context.jobs.delete(id):
            raise missing(id)

    @app.post(
        "/reports/{id}/cancel",
        response_model=AnyReport,
        responses=documented(403, 404, 409, 422),
    )
    async def cancel_report(
        request: Request,
        id: str,
        unless_shared: Annotated[
            bool, Query(description="Answer 409 if another request waits for the job too.")
        ] = False,
    ) -> Response:
        """Stop a job. One that is over stays as it is."""
        await to_thread.run_sync(context.jobs.cancel, id, unless_shared)
        return reader.reply(request, id)

    errors = documented(304, 403, 404, 409, 422)

    @app.get("/reports/{id}/kernel", response_class=PlainTextResponse, responses=errors)
    async def get_kernel(request: Request, id: str, result: Index = 0) -> Response:
        """A result's candidate as a stand-alone CUDA kernel."""

        def write(report: AnyReport) -> str:
            chosen = _nth(_evaluation(report).results, result, "result")
            fields = chosen.request | ({"length": chosen.length} if chosen.length else {})
            context.admission.has_source(fields)
            return kernel_source(make_plan(read_request(fields)))

        return await exported(request, id, write, "text/plain")

    @app.get("/reports/{id}/script", response_class=PlainTextResponse, responses=errors)
    async def get_script(
        request: Request, id: str, result: Index = 0, witness: Index = 0
    ) -> Response:
        """A stand-alone NumPy script that reproduces a witness, or a comparison's test."""

        def write(report: AnyReport) -> str:
            if isinstance(report, ComparisonReport):
                return _nth(report.witnesses, witness, "witness").test
            chosen = _nth(_evaluation(report).results, result, "result")
            return witness_script(chosen, _nth(chosen.witnesses, witness, "witness"))

        return await exported(request, id, write, "text/plain")

    @app.get(
        "/reports/{id}/model",
        response_class=FileResponse,
        responses=documented(404, 409, 422) | {200: {"content": {_BINARY: {}}}},
    )
    def get_model(id: str) -> Response:
        """A scan's model in the low format, with the nodes of `keep_fp32` kept."""
        report = reader.brief(id)
        if not isinstance(report, ScanReport) or not context.store.model_path(id).is_file():
            cause = getattr(report, "write_error", None) or "only a scan has one"
            raise Refusal(404, f"this report has no model: {cause}", "id")
        name = f"{report.request['model'].removesuffix('.onnx')}.{report.request['dtype']}.onnx"
        return FileResponse(context.store.model_path(id), media_type=_BINARY, filename=name)


def _no_export() -> Refusal:
    return Refusal(404, "this kind of report has no such export", "id")


def _evaluation(report: AnyReport) -> Report:
    if not isinstance(report, Report):
        raise _no_export()
    return report


def _nth(items: Sequence[Item], index: int, field: str) -> Item:
    if index >= len(items):
        raise Refusal(404, f"there is no {field} {index}; there are {len(items)}, from 0", field)
    return items[index]
