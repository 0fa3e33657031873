"""The two steps of an evaluation, accepting and judging. Either may run in a worker process."""

import json
import pickle
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ulpgate.api import Progress, execute
from ulpgate.approximations.codegen.backend import BackendError
from ulpgate.candidates.kinds import untrusted_field
from ulpgate.plan.frontends.catalogue import select_entries
from ulpgate.plan.planner import Plan, make_plan
from ulpgate.plan.preparation import prepared
from ulpgate.schema.entry import Entry
from ulpgate.schema.errors import RequestError
from ulpgate.schema.report import Profile, Result
from ulpgate.schema.request import ROLES, Request, read_request
from ulpgate.service.catalogue import revision
from ulpgate.service.jobs.cluster import placed, placement
from ulpgate.service.jobs.descriptions import details_of, search_text, title_of
from ulpgate.service.jobs.estimate import SHORT_JOB_SECONDS, check_limits
from ulpgate.service.jobs.records import (
    Accepted,
    Finished,
    JobSettings,
    Work,
    file_digest,
    packed,
    store_key,
)
from ulpgate.service.jobs.tensor_files import tensor_files, with_arrays
from ulpgate.service.schemas import ListedResult, Outline
from ulpgate.sweep.case import Case
from ulpgate.sweep.launcher import Launcher

# Of CPU time, while a client waits. A request that takes longer is planned by its job.
PLANNING_SECONDS = 1.0
_MAX_QUICK_FPCORE = 200_000  # characters: reading them has no checkpoint, and takes that second
_MAX_HELD_PLAN = 1 << 20  # bytes, for each queued job
# With these alone, a request judges its entries as they are catalogued.
SELECTING_FIELDS = {"approximation", "dtype", "backend", "repair"}


class _SlowToPlan(Exception):
    pass


def source_field(fields: dict[str, Any], catalogue: Path | None) -> str | None:
    """The first field that holds code to run, in a request or in the entries that it names."""
    request = read_request({name: fields.get(name) for name in ("approximation", *ROLES)})
    return _source_field(request, _entries(request, catalogue))


def outline(fields: dict[str, Any], settings: JobSettings, may_plan: bool) -> Outline:
    """Raises `RequestError`."""
    request = read_request(fields)
    if not (plan := may_plan and _quick_plan(request, settings)):
        return Outline()
    variables: dict[str, set[str]] = {}
    for case in plan.cases:
        graphs = {side.role: side.graph for side in case.sides} | {"reference": case.reference}
        for name, graph in graphs.items():
            if graph:
                variables.setdefault(name, set()).update(graph.variables)
    return Outline(work=plan.work, variables={name: sorted(of) for name, of in variables.items()})


def accept(
    fields: dict[str, Any], uploads: Path, settings: JobSettings, may_plan: bool = True
) -> Accepted:
    """Raises `RequestError`, or `Failure` if the cluster is out of reach."""
    request = read_request(with_arrays(fields))
    entries, as_json = _entries(request, settings.catalogue), request.as_json()
    checkpoint = _within(PLANNING_SECONDS)
    plan = _quick_plan(request, settings, checkpoint) if may_plan else None
    cases = plan.cases if plan else []
    if plan:
        entries = _judged_entries(plan, entries)
    with placement(settings.scheduler) as workers:
        launcher = _launcher(request, entries, workers)
    has_source = bool(_source_field(request, entries))
    is_held = plan and not has_source and not tensor_files(fields)
    pickled = pickle.dumps((plan, entries)) if is_held else b""
    try:
        for case in cases:
            # Source is accepted in a process of its own. No compiler may start in the server's.
            libraries = {side.given.library for side in case.sides}
            if has_source or (libraries == {"ideal"} and launcher.backend != "simulator"):
                prepared(case, launcher.backend)
            checkpoint()
    except _SlowToPlan:
        pass
    title = title_of(as_json, (cases[0].name or cases[0].sides[0].name) if cases else None)
    saved = [entry.request.as_json() for entry in entries]
    return Accepted(
        kind="evaluation",
        key=_key(request, entries, launcher, fields, settings),
        request=json.dumps(as_json, separators=(",", ":")).encode(),
        title=title,
        details=details_of(as_json),
        search_text=search_text([title, *(entry.id for entry in entries)], [as_json, *saved]),
        results=[_planned(case, launcher.backend) for case in cases],
        is_short=bool(plan and check_limits(plan, settings).cpu_seconds <= SHORT_JOB_SECONDS),
        revisions=_revisions(request, entries),
        tensors={
            variable: (str(file.path.relative_to(uploads)), file.name)
            for variable, file in tensor_files(fields).items()
        },
        plan=pickled if 0 < len(pickled) <= _MAX_HELD_PLAN else None,
    )


def run(work: Work, progress: Progress) -> Finished:
    fields, settings = work.fields, work.settings
    if work.plan:
        plan, entries = pickle.loads(work.plan)
    else:
        request = read_request(with_arrays(fields))
        plan = make_plan(request, settings.catalogue)
        entries = _judged_entries(plan, _entries(request, settings.catalogue))
        check_limits(plan, settings)
    with placed(plan, settings.scheduler) as launcher:
        # The catalogue, the engine or the hardware may have changed while the job waited.
        key = _key(plan.request, entries, launcher, fields, settings)
        report = execute(plan, launcher, progress)
    report.id = work.id
    whole = packed(report)
    for result in report.results:
        result.profile = Profile(variables=result.profile.variables, bins=[])
    return Finished(
        key=key,
        verdict=report.verdict,
        severity=report.severity,
        results=[_listed(result, launcher.backend) for result in report.results],
        report=whole,
        brief=packed(report),
        revisions=_revisions(plan.request, entries),
    )


def _within(seconds: float) -> Callable[[], None]:
    deadline = time.thread_time() + seconds

    def checkpoint() -> None:
        if time.thread_time() > deadline:
            raise _SlowToPlan

    return checkpoint


def _quick_plan(
    request: Request, settings: JobSettings, checkpoint: Callable[[], None] | None = None
) -> Plan | None:
    if len(request.fpcore or "") > _MAX_QUICK_FPCORE:
        return None
    try:
        plan = make_plan(request, settings.catalogue, checkpoint or _within(PLANNING_SECONDS))
    except _SlowToPlan:
        return None
    check_limits(plan, settings)
    return plan


def _entries(request: Request, catalogue: Path | None) -> list[Entry]:
    return select_entries(request.approximation, catalogue) if request.approximation else []


def _judged_entries(plan: Plan, named: list[Entry]) -> list[Entry]:
    """Each as the plan read it, should its file have changed between the two readings."""
    planned = {case.entry.id: case.entry for case in plan.cases if case.entry}
    return list(({entry.id: entry for entry in named} | planned).values())


def _source_field(request: Request, entries: list[Entry]) -> str | None:
    saved = [entry.request for entry in entries]
    saved += [variant.request for entry in entries for variant in entry.variants]
    merged = [one.model_copy(update=request.given()) for one in saved]
    return next(filter(None, map(untrusted_field, [request, *merged])), None)


def _launcher(request: Request, entries: list[Entry], workers: dict[str, Any]) -> Launcher:
    chooser = entries[0].request if entries and "backend" not in request.given() else request
    try:
        return Launcher(chooser.backend, **workers)
    except BackendError as error:
        raise RequestError("backend", str(error)) from None


def _key(
    request: Request,
    entries: list[Entry],
    launcher: Launcher,
    fields: dict[str, Any],
    settings: JobSettings,
) -> str:
    files = tensor_files(fields)
    return store_key(
        launcher.backend,
        launcher.environment,
        request.as_json(),
        [revision(entry) for entry in entries],
        {variable: (file_digest(file.path), file.name) for variable, file in files.items()},
        # Source also depends on the host's compiler and headers, which we cannot digest.
        settings.server_run if _source_field(request, entries) else None,
    )


def _revisions(request: Request, entries: list[Entry]) -> tuple[str, ...]:
    return tuple(map(revision, entries)) if request.model_fields_set <= SELECTING_FIELDS else ()


def _planned(case: Case, backend: str) -> ListedResult:
    first, *others = {case.lengths.get(name) for name in case.variables}
    return ListedResult(
        approximation=case.entry.id if case.entry else None,
        dtype=case.dtype.name,
        length=case.lengths if others else first,
        backend=backend,
    )


def _listed(result: Result, backend: str) -> ListedResult:
    shared = result.model_dump(include=set(ListedResult.model_fields) - {"warnings", "backend"})
    codes = list(dict.fromkeys(one.code for one in result.warnings))
    return ListedResult(**shared, backend=backend, warnings=codes)
