"""`/docs`: Swagger UI, served from a wheel so that it needs no internet."""

from importlib.resources import files
from typing import Literal

from fastapi import FastAPI, Response
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import FileResponse


def add_docs(app: FastAPI) -> None:
    @app.get("/docs", include_in_schema=False)
    async def docs() -> Response:
        # Relative, so that a proxy may add a prefix.
        return get_swagger_ui_html(
            title="ulpgate API",
            openapi_url="openapi.json",
            swagger_js_url="docs/swagger-ui-bundle.js",
            swagger_css_url="docs/swagger-ui.css",
            swagger_favicon_url="static/icon.svg",
            # Colouring a report takes an element for each token, which freezes the tab.
            swagger_ui_parameters={"validatorUrl": None, "syntaxHighlight": False},
        )

    @app.get("/docs/{name}", include_in_schema=False)
    async def docs_file(name: Literal["swagger-ui-bundle.js", "swagger-ui.css"]) -> Response:
        return FileResponse(str(files("fastapi_offline") / "static" / name))
