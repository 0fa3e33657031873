"""The steps of a comparison of two tensor programs."""

import ast
import json
import os
import time
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ulpgate.api import Progress
from ulpgate.approximations.numbers.formats import find_format
from ulpgate.schema.comparison import CompareOptions, ComparisonReport
from ulpgate.schema.errors import RequestError
from ulpgate.service.errors import Failure, explain
from ulpgate.service.jobs.cluster import placement
from ulpgate.service.jobs.descriptions import comparison_details, comparison_title, search_text
from ulpgate.service.jobs.records import (
    Accepted,
    Finished,
    JobSettings,
    Work,
    file_digests,
    finished_whole,
    store_key,
)
from ulpgate.service.schemas import PROGRAMS, CompareRequest

# In an upload. The compiler's cache leaves a path out of its keys up to a folder of this name.
FOLDER = "ulpgate-sources-upload"


def compare(
    programs: dict[str, str],
    options: dict[str, Any],
    progress: Progress,
    scheduler: str | None = None,
) -> ComparisonReport:
    """`programs` has each role's `FILE.py[:NAME]`. Raises `RequestError` or `Failure`."""
    _require_torch()
    from ulpgate.tensors.files import compare_files

    with placement(scheduler) as workers:
        executor = workers.get("executor")
        return compare_files(**programs, progress=progress, executor=executor, **options)


def _require_torch() -> None:
    if not find_spec("torch"):
        raise Failure("a comparison needs PyTorch: pip install 'ulpgate[torch]'")


def accept(request: CompareRequest, uploads: Path, settings: JobSettings) -> Accepted:
    """Nothing of it runs yet. Raises `RequestError`, or `Failure` if it could not."""
    _require_torch()
    sources = request.model_dump(include=set(PROGRAMS), exclude_none=True)
    outlines = {
        role: _outline(role, source, getattr(request, f"{role}_name"))
        for role, source in sources.items()
    }
    with placement(settings.scheduler):  # a cluster out of reach is told now
        as_json = request.model_dump(mode="json", exclude_unset=True)
    title = comparison_title(outlines["candidate"][0], outlines["baseline"][1])
    details = comparison_details(as_json)
    return Accepted(
        kind="comparison",
        key=_key(as_json, uploads, settings),
        request=json.dumps(as_json).encode(),
        title=title,
        details=details,
        search_text=search_text([title, details, *sources.values()], []),
        results=[],
        is_short=False,  # nothing bounds a program's time before it runs
    )


def run(work: Work, progress: Progress) -> Finished:
    """In a process of its own, since the programs open their files by relative paths."""
    from ulpgate.programs.cuda.nvcc import confine_includes

    request, key = CompareRequest(**work.fields), _key(work.fields, work.uploads, work.settings)
    os.chdir(folder := (work.uploads / FOLDER).resolve())
    confine_includes(folder)
    programs = {
        role: ":".join(filter(None, [f"{role}.py", getattr(request, f"{role}_name")]))
        for role in PROGRAMS
        if getattr(request, role)
    }
    options = {name: work.fields[name] for name in work.fields.keys() & CompareOptions.model_fields}
    # A side that never returns is named by its timeout, so that must come before the job's limit.
    import_module("torch")
    options["timeout"] = min(request.timeout, max(1, int(work.deadline - time.monotonic()) // 2))
    try:
        report = compare(programs, options, progress, work.settings.scheduler)
    except RequestError as error:  # a client knows its files by their own names
        cause = error.cause.replace(f"{folder}/", "")
        raise RequestError(error.field, cause, error.position) from None
    report.id, report.request = work.id, work.fields
    dtype = report.outputs[0].dtype if report.outputs else ""
    dtype = known.name if (known := find_format(dtype)) else dtype
    return finished_whole(key, report, dtype, [one.code for one in report.warnings])


def _outline(role: str, source: str, name: str | None) -> tuple[str, str]:
    """For a title: the name of what will probably be called, and what that returns."""
    try:
        statements = ast.parse(source).body
    except SyntaxError as error:
        position = (error.lineno, error.offset or 1) if error.lineno else None
        raise RequestError(role, f"it is not valid Python: {error.msg}", position) from None
    except (ValueError, RecursionError, MemoryError) as error:
        raise RequestError(role, f"it cannot be read as Python: {explain(error)}") from None
    if all(isinstance(one, ast.Expr | ast.AnnAssign) for one in statements):
        raise RequestError(role, "it defines nothing; send the Python source, not a file's name")
    defined = {
        one.name: one
        for one in statements
        if isinstance(one, ast.FunctionDef | ast.ClassDef) and not one.name.startswith("get_in")
    }
    name = name or next((one for one in ("ModelNew", "Model", *defined) if one in defined), role)
    nodes = ast.walk(defined[name]) if name in defined else ()
    results = [one.value for one in nodes if isinstance(one, ast.Return) and one.value]
    return name, (ast.get_source_segment(source, results[-1]) if results else None) or name


def _key(request: dict[str, Any], uploads: Path, settings: JobSettings) -> str:
    # Source also depends on the host's packages and compilers, which we cannot digest.
    return store_key("comparison", request, file_digests(uploads), settings.server_run)
