"""What passes between the routes, the queue, its workers and the store."""

import gzip
import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from ulpgate.fingerprint import engine_fingerprint
from ulpgate.schema.report import Envelope, WarningCode
from ulpgate.service.schemas import JobKind, ListedResult

# Those that compute some part of a result.
_LIBRARIES = (
    "llvmlite", "ml_dtypes", "mpmath", "numpy", "python-flint", "scipy", "onnx", "onnxruntime",
    "nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12",
)  # fmt: skip


@dataclass(frozen=True)
class JobSettings:
    """The settings that a worker is told. The token is not among them."""

    catalogue: Path | None
    scheduler: str | None
    max_work: int
    max_cpu_seconds: float
    max_memory: int
    max_upload: int
    server_run: str  # new at each start


@dataclass(frozen=True)
class Accepted:
    """A job that can be queued."""

    kind: JobKind
    key: str
    request: bytes  # JSON, as the report repeats it
    title: str
    details: str
    search_text: str
    results: list[ListedResult]
    is_short: bool
    revisions: tuple[str, ...] = ()  # of its catalogue entries, if it overrides nothing in them
    tensors: dict[str, tuple[str, str | None]] = field(default_factory=dict)  # path and name
    plan: bytes | None = None  # pickled, to spare the worker from making it again


@dataclass(frozen=True)
class Work:
    """A job, as its worker gets it."""

    id: str
    fields: dict[str, Any]
    uploads: Path
    plan: bytes | None
    settings: JobSettings
    deadline: float  # by `time.monotonic`, when the worker is killed


@dataclass(frozen=True)
class Finished:
    """A report, ready to store and serve."""

    key: str
    verdict: str | None
    severity: str | None
    results: list[ListedResult]
    report: bytes  # gzipped JSON
    brief: bytes  # the same without profiles, which are nearly all of its size
    revisions: tuple[str, ...] = ()
    model: Path | None = None  # a scan's mixed-precision model


def finished_whole(
    key: str, report: Envelope, dtype: str, warnings: Iterable[WarningCode] = ()
) -> Finished:
    """For a report that is listed as one result, and has no profile to leave out."""
    outcome, document = report.model_dump(include={"verdict", "severity"}), packed(report)
    codes = list(dict.fromkeys(warnings))
    listed = ListedResult(approximation=None, dtype=dtype, length=None, warnings=codes, **outcome)
    return Finished(key=key, **outcome, results=[listed], report=document, brief=document)


def packed(report: BaseModel) -> bytes:
    return gzip.compress(report.model_dump_json().encode(), compresslevel=3, mtime=0)


def store_key(*parts: Any) -> str:
    """A digest of the engine, its libraries and all else that an answer depends on."""
    text = json.dumps([engine_fingerprint(), _library_versions(), *parts], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def file_digests(folder: Path) -> dict[str, str]:
    files = [path for path in folder.rglob("*") if path.is_file()]
    return {str(path.relative_to(folder)): file_digest(path) for path in files}


@cache
def _library_versions() -> list[list[str]]:
    return [[found.version for found in metadata.distributions(name=name)] for name in _LIBRARIES]
