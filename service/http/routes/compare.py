"""`POST /compare`."""

from pathlib import Path

from anyio import to_thread
from fastapi import FastAPI, Request, Response

from ulpgate.schema.comparison import ComparisonReport
from ulpgate.service.http.context import Context
from ulpgate.service.http.guards import is_upload
from ulpgate.service.http.replies import JSON
from ulpgate.service.http.request_bodies import comparison_fields, json_fields, saved_comparison
from ulpgate.service.http.stored_reports import ReportReader
from ulpgate.service.http.submission import ClientName, Wait, job_replies, saved_form, submit
from ulpgate.service.jobs import comparisons
from ulpgate.service.jobs.records import Accepted
from ulpgate.service.schemas import MAX_FILES

EXAMPLE = {
    "baseline": """import torch


class Model(torch.nn.Module):
    def forward(self, x):
        return torch.softmax(x, -1)


def get_inputs():
    return [torch.randn(32, 128, dtype=torch.float16)]
""",
    "candidate": """import torch


class ModelNew(torch.nn.Module):
    def forward(self, x):
        grown = torch.exp(x)
        return grown / grown.sum(-1, keepdim=True)
""",
}
_FILE = {"type": "string", "format": "binary"}
_FORM = {
    "type": "object",
    "description": "Any other file is saved under its own name. Any other field is an option.",
    "properties": {"baseline": _FILE, "candidate": _FILE},
    "required": ["baseline", "candidate"],
}
_CONTENT = {
    JSON: {"schema": {"$ref": "#/components/schemas/CompareRequest"}, "example": EXAMPLE},
    "multipart/form-data": {"schema": _FORM},
}


def add_compare(app: FastAPI, context: Context, reader: ReportReader) -> None:
    admission, settings = context.admission, context.settings

    @app.post(
        "/compare",
        response_model=ComparisonReport,
        responses=job_replies(ComparisonReport),
        openapi_extra={"requestBody": {"required": True, "content": _CONTENT}},
    )
    async def compare(request: Request, wait: Wait = 60, client: ClientName = None) -> Response:
        """Judge a tensor program against its PyTorch baseline. The server must allow source."""

        async def accept(uploads: Path) -> Accepted:
            folder = uploads / comparisons.FOLDER
            if is_upload(request.headers):
                fields = await saved_form(
                    request,
                    lambda form: comparison_fields(form, folder, settings),
                    max_files=MAX_FILES,
                    max_part_size=settings.max_body,
                )
            else:
                fields = await to_thread.run_sync(json_fields, await request.body())
            admission.require_source("candidate")
            return await to_thread.run_sync(
                lambda: comparisons.accept(
                    saved_comparison(fields, folder), uploads, admission.job_settings
                ),
                limiter=context.heavy,
            )

        return reader.submitted(request, await submit(context.jobs, accept, wait, client))
