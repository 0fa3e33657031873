"""A request's fields from an HTTP body: JSON, or a form with files."""

import os
import re
import shutil
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO

from starlette.datastructures import FormData, UploadFile

from ulpgate.approximations.numbers.formats import format_named
from ulpgate.io.files import parse_json, read_json, without_repeats
from ulpgate.schema.errors import RequestError
from ulpgate.service.errors import Refusal
from ulpgate.service.jobs.scans import INPUTS_FOLDER, MODEL_FOLDER
from ulpgate.service.jobs.tensor_files import TensorFile
from ulpgate.service.schemas import PROGRAMS, CompareRequest, read_as
from ulpgate.service.settings import Settings

REQUEST_PART = "request"


def json_fields(body: bytes) -> dict[str, Any]:
    try:
        fields = parse_json(body)
    except RequestError:
        raise
    except ValueError as error:
        raise Refusal(400, f"the body is not valid JSON: {error}", "body") from None
    if not isinstance(fields, dict):
        raise RequestError("body", "expected a JSON object of the request's fields")
    return fields


def form_fields(form: FormData, folder: Path, settings: Settings) -> dict[str, Any]:
    """Saves each file, named `VARIABLE` or `VARIABLE:TENSOR` in the form, under `folder`."""
    parts = without_repeats(form.multi_items())
    if (given := parts.pop(REQUEST_PART, None)) is None:
        raise RequestError(REQUEST_PART, "an upload needs a part `request` that holds the JSON")
    fields = json_fields(_content(REQUEST_PART, given, settings))
    points = fields.get("points") or {}
    if not isinstance(points, dict):
        raise RequestError("points", "expected an object of variables")
    origins = {}
    for number, (label, part) in enumerate(parts.items()):
        variable, _, tensor = label.partition(":")
        if not isinstance(part, UploadFile):
            raise RequestError(label[:100], "expected a file; other fields go in `request`")
        if variable in points:
            raise RequestError(f"points.{variable[:100]}", "it is given twice")
        path = _save(part.file, folder / str(number) / _harmless_name(part, "tensor"))
        points[variable] = TensorFile(path, tensor or None, settings.max_upload)
        origins[variable] = ":".join(filter(None, [part.filename or "an upload", tensor]))[-1000:]
    if origins and isinstance(named := fields.get("origins") or {}, dict):
        fields["origins"] = origins | named  # a client may have saved its tensor anew to send it
    return fields | {"points": points} if points else fields


def scan_fields(form: FormData, folder: Path, dtype: str | None) -> dict[str, str]:
    """Saves `model` and `inputs` under `folder`. Any other file is the model's external data."""
    named = [item for item in form.multi_items() if item[0] in ("model", "inputs", "dtype")]
    parts = without_repeats(named + ([("dtype", dtype)] if dtype else []))
    fields = {}
    for label, subfolder in (("model", MODEL_FOLDER), ("inputs", INPUTS_FOLDER)):
        if not isinstance(part := parts.get(label), UploadFile):
            raise RequestError(label, f"a scan needs a part `{label}` that is a file")
        fields[label] = _harmless_name(part, label)
        _save(part.file, folder / subfolder / fields[label])
    for label, part in form.multi_items():
        if label in parts:
            continue
        if not isinstance(part, UploadFile):
            raise RequestError(label[:100], "unknown field; a scan has `model`, `inputs`, `dtype`")
        _save_named(label, part.filename or "", part.file, folder / MODEL_FOLDER)
    return fields | {"dtype": format_name(str(parts.get("dtype") or "fp16"))}


def comparison_fields(form: FormData, folder: Path, settings: Settings) -> dict[str, Any]:
    """A part is a field, or `request` with fields as JSON, or a further file, which is saved."""
    pairs: list[tuple[str, Any]] = []
    uploaded = []
    for label, part in form.multi_items():
        if label == REQUEST_PART:
            pairs += json_fields(_content(label, part, settings)).items()
        elif isinstance(part, UploadFile) and label not in PROGRAMS:
            _save_named(label, part.filename or "", part.file, folder)
            uploaded.append(part.filename)
        else:
            try:
                text = _content(label, part, settings).decode()
            except UnicodeDecodeError:
                raise RequestError(label[:100], "it is not UTF-8 text; save it as UTF-8") from None
            pairs.append((label, read_json(text, label) if label == "ranges" else text))
    fields = without_repeats(pairs)
    if uploaded and isinstance(files := fields.get("files") or {}, dict):
        fields["files"] = dict.fromkeys(uploaded) | files
    return fields


def saved_comparison(fields: dict[str, Any], folder: Path) -> CompareRequest:
    """Saves each program as `ROLE.py`, and the further files that came as text."""
    request = read_as(CompareRequest, fields)
    programs = {f"{role}.py": text for role in PROGRAMS if (text := getattr(request, role))}
    for name, text in [*programs.items(), *request.files.items()]:
        if text is not None:
            _save_named("files", name, BytesIO(text.encode()), folder)
        elif not _place("files", name, folder).is_file():
            raise RequestError("files", f"'{name}' has no text, and was not uploaded")
    return request


def format_name(spelling: str) -> str:
    try:
        return format_named(spelling).name
    except ValueError as error:
        raise RequestError("dtype", str(error)) from None


def _content(label: str, part: UploadFile | str, settings: Settings) -> bytes:
    most = settings.max_body
    content = part.file.read(most + 1) if isinstance(part, UploadFile) else part.encode()
    if len(content) > most:
        raise Refusal(413, f"it is past the size limit of {most:,} bytes", label[:100])
    return content


def _place(label: str, name: str, folder: Path) -> Path:
    steps = name.removeprefix("./").split("/")
    if {"", ".", ".."} & set(steps) or not name.isprintable() or len(name.encode()) > 255:
        cause = f"{name[:60]!r} is not a file's name, or a relative path without '..'"
        raise RequestError(label[:100], cause)
    return folder.joinpath(*steps)


def _save_named(label: str, name: str, content: BinaryIO, folder: Path) -> None:
    """Under its own name, since a model or a program refers to it by that."""
    path = _place(label, name, folder)
    if path.exists() or any(parent.is_file() for parent in path.parents):
        raise RequestError(label[:100], f"two files are named '{name}'")
    _save(content, path)


def _harmless_name(upload: UploadFile, default: str) -> str:
    """A form of the file's name, for messages."""
    return re.sub(r"[^A-Za-z0-9_.-]", "_", upload.filename or "")[-100:].lstrip(".") or default


def _save(content: BinaryIO, path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        shutil.copyfileobj(content, file, 1 << 20)
        file.flush()
        os.fsync(file.fileno())
    return path
