"""Serves the dashboard: static files that talk to the public API from the browser."""

import json
from importlib.resources import files
from pathlib import Path
from typing import get_args

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.staticfiles import StaticFiles

from ulpgate.approximations.numbers.formats import FORMATS, SPELLINGS
from ulpgate.render.phrases import label
from ulpgate.render.reports import MEASURES
from ulpgate.schema.implementation import Implementation
from ulpgate.schema.report import Measures, Severity, Status, Verdict, WarningCode
from ulpgate.schema.request import Request as Fields
from ulpgate.schema.scan import SCAN_FORMATS
from ulpgate.schema.tolerance import PRESETS
from ulpgate.service.jobs.evaluations import SELECTING_FIELDS
from ulpgate.service.schemas import CompareRequest, JobKind

_OWN_FILES = Path(__file__).with_name("static")
_PLOTLY = "plotly.min.js"
_HEADERS = {
    # File names carry no version, so a browser must ask again after an upgrade; the ETag answers.
    "Cache-Control": "no-cache",
    # Nothing from another origin and no inline script. Plotly writes inline styles and draws heat
    # maps into data URLs.
    "Content-Security-Policy": (
        "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; "
        "object-src 'none'; base-uri 'none'; form-action 'none'; frame-ancestors 'self'"
    ),
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


def _schema_module() -> str:
    """The names that the pages offer, so that a new format or option needs no change to them."""
    constants = {
        "FORMATS": {
            name: {"bits": form.bits, "precision": form.precision, "minExponent": form.min_exponent}
            for name, form in FORMATS.items()
        },
        "SPELLINGS": {spelling: form.name for spelling, form in SPELLINGS.items()},
        "BACKENDS": get_args(Fields.model_fields["backend"].annotation),
        "ARCHES": get_args(Fields.model_fields["arch"].annotation),
        "COMPARISON": CompareRequest.model_json_schema()["properties"],
        "SCAN_FORMATS": SCAN_FORMATS,
        "PRESETS": list(PRESETS),
        "SELECTING_FIELDS": sorted(SELECTING_FIELDS),
        "VERDICTS": get_args(Verdict),
        "SEVERITIES": get_args(Severity),
        "WARNINGS": get_args(WarningCode),
        "KINDS": get_args(JobKind),
        "STATUSES": get_args(Status),
        "IMPLEMENTATION": Implementation.model_json_schema()["properties"],
        "MEASURES": {
            name: {"label": label(Measures, name), "isCount": field.annotation in (int, int | None)}
            for name, field in Measures.model_fields.items()
            if name in MEASURES
        },
    }
    return "".join(
        f"export const {name} = {json.dumps(value)};\n" for name, value in constants.items()
    )


def mount_dashboard(app: FastAPI) -> None:
    """Adds `/` and `/static/{name}`. They hold no data, so they need no token."""
    own = StaticFiles(directory=_OWN_FILES)
    wheel = StaticFiles(directory=str(files("plotly") / "package_data"))
    folders = {path.name: own for path in _OWN_FILES.iterdir()} | {_PLOTLY: wheel}
    schema = _schema_module()

    @app.get("/static/schema.js", include_in_schema=False)
    async def schema_module() -> Response:
        return Response(schema, headers=_HEADERS, media_type="text/javascript")

    @app.api_route("/static/{name}", methods=["GET", "HEAD"], include_in_schema=False)
    async def static_file(name: str, request: Request) -> Response:
        if name not in folders:
            raise HTTPException(404, "the dashboard has no such file")
        response = await folders[name].get_response(name, request.scope)
        response.headers.update(_HEADERS)
        return response

    @app.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
    async def dashboard(request: Request) -> Response:
        return await static_file("index.html", request)
