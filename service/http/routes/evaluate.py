"""`POST /evaluate`, and `POST /check`."""

from pathlib import Path
from typing import Any

from anyio import to_thread
from fastapi import FastAPI, Request, Response

from ulpgate.plan.planner import MAX_VARIABLES
from ulpgate.schema.report import Report
from ulpgate.service.http.context import Context
from ulpgate.service.http.guards import is_upload
from ulpgate.service.http.replies import JSON, documented
from ulpgate.service.http.request_bodies import REQUEST_PART, form_fields, json_fields
from ulpgate.service.http.stored_reports import ReportReader
from ulpgate.service.http.submission import (
    ClientName,
    Wait,
    WithProfile,
    job_replies,
    saved_form,
    submit,
)
from ulpgate.service.jobs.records import Accepted
from ulpgate.service.schemas import Outline

EXAMPLES = {
    "catalogue": {
        "summary": "A catalogue entry over every fp16 input",
        "value": {"approximation": "migraphx.gelu_erf", "dtype": "fp16"},
    },
    "rewrite": {
        "summary": "A rewrite of your own, under PyTorch's tolerance",
        "value": {
            "baseline": "log1p(x)",
            "candidate": "log(1 + x)",
            "dtype": "bf16",
            "tolerance": "torch",
        },
    },
    "points": {
        "summary": "Given points, computed in a wider format",
        "value": {
            "baseline": "hypot(x, y)",
            "candidate": {"formula": "sqrt(x*x + y*y)", "compute": "fp32"},
            "dtype": "fp16",
            "points": {"x": [3, 300], "y": [4, 400]},
        },
    },
}
_UPLOAD = {
    "type": "object",
    "description": "Each other part is a tensor file, named `VARIABLE` or `VARIABLE:TENSOR`.",
    "properties": {REQUEST_PART: {"type": "string", "description": "The request, as JSON."}},
    "required": [REQUEST_PART],
    "additionalProperties": {"type": "string", "format": "binary"},
}
# The routes read their own body, so that Content-Type and number spellings do not matter.
_AS_JSON = {JSON: {"schema": {"$ref": "#/components/schemas/Request"}, "examples": EXAMPLES}}
_AS_FORM = {"multipart/form-data": {"schema": _UPLOAD}}


def add_evaluate(app: FastAPI, context: Context, reader: ReportReader) -> None:
    admission, settings = context.admission, context.settings

    async def json_body(request: Request) -> dict[str, Any]:
        return await to_thread.run_sync(json_fields, await request.body())

    @app.post(
        "/evaluate",
        response_model=Report,
        responses=job_replies(Report),
        openapi_extra={"requestBody": {"required": True, "content": _AS_JSON | _AS_FORM}},
    )
    async def evaluate(
        request: Request, wait: Wait = 60, profile: WithProfile = True, client: ClientName = None
    ) -> Response:
        """Judge a rewrite. A request that has been judged already is answered from the store."""

        async def accept(uploads: Path) -> Accepted:
            if is_upload(request.headers):
                fields = await saved_form(
                    request,
                    lambda form: form_fields(form, uploads, settings),
                    max_files=MAX_VARIABLES + 1,
                    max_part_size=settings.max_body,
                )
            else:
                fields = await json_body(request)
            return await to_thread.run_sync(
                admission.evaluation, fields, uploads, limiter=context.heavy
            )

        report_id = await submit(context.jobs, accept, wait, client)
        return reader.submitted(request, report_id, profile)

    @app.post(
        "/check",
        responses=documented(400, 403, 413, 422),
        openapi_extra={"requestBody": {"required": True, "content": _AS_JSON}},
    )
    async def check(request: Request) -> Outline:
        """Plan a request, and run nothing. Its errors are those that `/evaluate` would give."""
        fields = await json_body(request)
        return await to_thread.run_sync(admission.outline, fields, limiter=context.heavy)
