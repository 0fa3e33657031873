"""The steps of a scan of an uploaded model."""

import json
from dataclasses import replace
from pathlib import Path

from ulpgate.api import Progress
from ulpgate.service.catalogue import current_catalogue
from ulpgate.service.jobs.descriptions import search_text
from ulpgate.service.jobs.records import (
    Accepted,
    Finished,
    JobSettings,
    Work,
    file_digests,
    finished_whole,
    store_key,
)
from ulpgate.service.schemas import ListedResult

# An upload's folders. A model may read only its own, so its external data is kept beside it.
MODEL_FOLDER, INPUTS_FOLDER = "model", "inputs"
_SHORT_JOB_BYTES = 4 << 20


def check(request: dict[str, str], uploads: Path, settings: JobSettings) -> None:
    """Raises `RequestError`."""
    from ulpgate.scanning import check_scan

    check_scan(*_paths(request, uploads), request["dtype"], max_bytes=settings.max_upload)


def accept(request: dict[str, str], uploads: Path, settings: JobSettings) -> Accepted:
    details = f"scan on {request['inputs']}"
    return Accepted(
        kind="scan",
        key=_key(request, uploads, settings),
        request=json.dumps(request).encode(),
        title=request["model"],
        details=details,
        search_text=search_text([request["model"], details], []),
        results=[ListedResult(approximation=None, dtype=request["dtype"], length=None)],
        is_short=sum(path.stat().st_size for path in uploads.rglob("*")) <= _SHORT_JOB_BYTES,
    )


def run(work: Work, progress: Progress) -> Finished:
    from ulpgate.scanning import scan

    request, uploads, settings = work.fields, work.uploads, work.settings
    fixed, dtype = uploads / "fixed.onnx", request["dtype"]
    key = _key(request, uploads, settings)
    report = scan(
        *_paths(request, uploads),
        dtype=dtype,
        progress=progress,
        write=fixed,
        catalogue=settings.catalogue,
        max_bytes=settings.max_upload,
    )
    report.id, report.request = work.id, request
    if any(uploads.glob("fixed.onnx.*")):
        report.write_error = "it is too large for one file; use `ulpgate scan --write`"
    model = None if report.write_error else fixed
    return replace(finished_whole(key, report, dtype), model=model)


def _paths(request: dict[str, str], uploads: Path) -> tuple[Path, Path]:
    return uploads / MODEL_FOLDER / request["model"], uploads / INPUTS_FOLDER / request["inputs"]


def _key(request: dict[str, str], uploads: Path, settings: JobSettings) -> str:
    digests = [file_digests(uploads / folder) for folder in (MODEL_FOLDER, INPUTS_FOLDER)]
    return store_key(
        "scan", request, digests, sorted(current_catalogue(settings.catalogue).revisions)
    )
