"""`POST /scan`."""

from pathlib import Path
from typing import Annotated

from anyio import to_thread
from fastapi import FastAPI, Query, Request, Response

from ulpgate.schema.scan import SCAN_FORMATS, ScanReport
from ulpgate.service.http.context import Context
from ulpgate.service.http.request_bodies import scan_fields
from ulpgate.service.http.stored_reports import ReportReader
from ulpgate.service.http.submission import ClientName, Wait, job_replies, saved_form, submit
from ulpgate.service.jobs.records import Accepted
from ulpgate.service.schemas import MAX_FILES

_FILE = {"type": "string", "format": "binary"}
_FORM = {
    "type": "object",
    "description": "Any other file is the model's external data, under its own file name.",
    "properties": {
        "model": _FILE | {"description": "An ONNX model."},
        "inputs": _FILE | {"description": "A batch, by input name: `.npz` or `.safetensors`."},
        "dtype": {"type": "string", "enum": SCAN_FORMATS, "default": "fp16"},
    },
    "required": ["model", "inputs"],
}
_BODY = {"required": True, "content": {"multipart/form-data": {"schema": _FORM}}}


def add_scan(app: FastAPI, context: Context, reader: ReportReader) -> None:
    @app.post(
        "/scan",
        response_model=ScanReport,
        responses=job_replies(ScanReport),
        openapi_extra={"requestBody": _BODY},
    )
    async def scan(
        request: Request,
        wait: Wait = 60,
        client: ClientName = None,
        dtype: Annotated[str | None, Query(description="In place of the form's.")] = None,
    ) -> Response:
        """Judge a whole model in a low format, on a batch of its inputs."""

        async def accept(uploads: Path) -> Accepted:
            fields = await saved_form(
                request, lambda form: scan_fields(form, uploads, dtype), max_files=MAX_FILES
            )
            return await to_thread.run_sync(
                context.admission.scan,
                fields,
                uploads,
                context.store.answer_to,
                limiter=context.heavy,
            )

        return reader.submitted(request, await submit(context.jobs, accept, wait, client))
