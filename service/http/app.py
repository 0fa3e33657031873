"""The HTTP application."""

from importlib.util import find_spec
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

import ulpgate.schema.request
from ulpgate.api import VERSION
from ulpgate.schema.errors import RequestError
from ulpgate.service.catalogue import current_catalogue
from ulpgate.service.errors import Failure, Refusal
from ulpgate.service.http.context import Context
from ulpgate.service.http.dashboard import mount_dashboard
from ulpgate.service.http.guards import Guards
from ulpgate.service.http.replies import documented, error_reply
from ulpgate.service.http.routes.catalogue import add_catalogue
from ulpgate.service.http.routes.compare import add_compare
from ulpgate.service.http.routes.docs import add_docs
from ulpgate.service.http.routes.evaluate import add_evaluate
from ulpgate.service.http.routes.reports import add_reports
from ulpgate.service.http.routes.scan import add_scan
from ulpgate.service.http.stored_reports import ReportReader
from ulpgate.service.jobs.store import StoreError
from ulpgate.service.schemas import Capabilities, CompareRequest, Error, Health


def create_app(context: Context) -> FastAPI:
    app = FastAPI(
        title="ulpgate",
        summary="Tells whether a floating-point rewrite or kernel is safe.",
        version=VERSION,
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
    )
    reader = ReportReader(context)
    add_reports(app, context, reader)
    add_evaluate(app, context, reader)
    add_compare(app, context, reader)
    add_scan(app, context, reader)
    add_catalogue(app, context)
    add_docs(app)

    @app.get("/capabilities", responses=documented())
    def capabilities() -> Capabilities:
        """What this server accepts."""
        settings = context.settings
        return Capabilities(
            source=settings.allow_source,
            scan=all(map(find_spec, ("onnx", "onnxruntime"))),
            compare=settings.allow_source and bool(find_spec("torch")),
            gpu=context.admission.has_gpu(),
            max_upload=settings.max_upload,
            catalogue_errors=current_catalogue(settings.catalogue).errors,
        )

    @app.head("/healthz", include_in_schema=False)
    @app.get("/healthz")
    async def health() -> Health:
        """Answers while the server is up. It needs no token."""
        return Health(status="ok", version=VERSION)

    @app.get("/metrics", response_class=PlainTextResponse, responses=documented())
    async def metrics() -> Response:
        """Prometheus metrics."""
        return Response(generate_latest(context.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    mount_dashboard(app)
    for kind in (
        RequestError, RequestValidationError, Refusal, Failure, HTTPException, ClientDisconnect
    ):  # fmt: skip
        app.add_exception_handler(kind, _explained)
    app.add_middleware(Guards, settings=context.settings, metrics=context.metrics)
    if context.settings.cors_origins:
        # Outside the guards: a preflight has no token, and a page must be able to read a refusal.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=context.settings.cors_origins,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["Authorization", "Content-Type", "If-None-Match"],
            expose_headers=["ETag", "Location", "Retry-After"],
        )
    _complete_openapi(app, needs_token=context.settings.token is not None)
    return app


async def _explained(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        error = RequestError(str(first["loc"][-1]), first["msg"])
    if isinstance(error, RequestError):
        return error_reply(422, error.cause, error.field, error.position)
    if isinstance(error, Refusal):
        return error_reply(error.status, error.message, error.field)
    if isinstance(error, HTTPException):
        return error_reply(error.status_code, error.detail, headers=error.headers)
    if isinstance(error, ClientDisconnect):
        return error_reply(400, "the body was cut short", "body")
    return error_reply(507 if isinstance(error, StoreError) else 503, str(error))


def _complete_openapi(app: FastAPI, needs_token: bool) -> None:
    """Adds what FastAPI cannot see: the schemas of requests and errors, and the token."""
    generate = app.openapi

    def openapi() -> dict[str, Any]:
        schema = generate()
        components = schema["components"]
        if "Request" not in components["schemas"]:
            _, definitions = models_json_schema(
                [
                    (ulpgate.schema.request.Request, "validation"),
                    (CompareRequest, "validation"),
                    (Error, "serialization"),
                ],
                ref_template="#/components/schemas/{model}",
            )
            components["schemas"] |= definitions["$defs"]
        if needs_token:
            components["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
            schema["security"] = [{"token": []}]
            schema["paths"]["/healthz"]["get"]["security"] = []
        return schema

    app.openapi = openapi  # type: ignore[method-assign]
