"""From a request to a report: the one core behind Python, the command line and HTTP."""

import os
import platform
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flint
import mpmath
import numpy

from ulpgate.approximations.codegen.backend import BackendError
from ulpgate.cpu.environment import callers_environment, default_environment
from ulpgate.fingerprint import VERSION as VERSION
from ulpgate.inputs.onset import note_onset_lengths
from ulpgate.judge import judge
from ulpgate.plan.planner import Plan, make_plan
from ulpgate.plan.preparation import prepared
from ulpgate.schema.errors import RequestError
from ulpgate.schema.report import Report, Result, Skipped, worst_first, worst_of
from ulpgate.schema.request import read_request
from ulpgate.sweep.launcher import Launcher

# Called often with the fraction done. Raising from it stops the work.
Progress = Callable[[float], None]
_SWEEPS_WITH_REPAIR = 3  # a usual count, for progress only


@default_environment()
def evaluate(
    *,
    progress: Progress | None = None,
    catalogue: str | os.PathLike[str] | None = None,
    **fields: Any,
) -> Report:
    """Judge a rewrite. The keywords are the request's fields; bad ones raise `RequestError`.

    `progress` is called with the fraction done. `catalogue` is a folder of your own entries,
    by default the one that `ULPGATE_CATALOGUE` names.
    """
    folder = catalogue or os.environ.get("ULPGATE_CATALOGUE")
    plan = make_plan(read_request(fields), Path(folder) if folder else None)
    return execute(plan, launcher_for(plan), progress)


def launcher_for(plan: Plan, **placement: Any) -> Launcher:
    """The back end that a plan asks for, or `RequestError`. `placement` is passed to `Launcher`."""
    try:
        return Launcher(plan.cases[0].request.backend, **placement)
    except BackendError as error:
        raise RequestError("backend", str(error)) from None


@default_environment()
def execute(plan: Plan, launcher: Launcher, progress: Progress | None = None) -> Report:
    tell = callers_environment()(progress) if progress else lambda fraction: None
    results, finished, total = [], 0, plan.work
    environment = dict(launcher.environment)
    # Code that is refused must not wait for the sweeps of the cases before it.
    ready = []
    for case in plan.cases:
        ready.append(prepared(case, launcher.backend))
        tell(0.0)
    for case, *variants in ready:
        done = 0.0
        sweeps = _SWEEPS_WITH_REPAIR if case.request.repair else 1

        def advance(
            values: int, work: int = case.work, before: int = finished, sweeps: int = sweeps
        ) -> None:
            nonlocal done
            done += values / sweeps
            # The last of a case's share is kept for refinement and the witnesses.
            tell((before + 0.95 * min(done, work)) / total)

        judged = [judge(case, launcher, advance)]
        for variant in variants:
            if judged[-1].severity != "critical":
                judged.append(judge(variant, launcher, lambda _: advance(0)))
        results.append(worst_of(judged))
        for side in case.sides:
            environment |= side.environment
        if case.request.repair:
            from ulpgate.repair.search import add_repairs  # slow to load, and rarely asked for

            add_repairs(results[-1], case, launcher, advance)
        finished += case.work
    note_onset_lengths(results)
    for result in results if plan.skipped else ():
        _warn_of(plan.skipped, result)
    tell(1.0)
    libraries = {"numpy": numpy, "mpmath": mpmath, "python-flint": flint}
    worst = worst_first(results)[0]
    return Report(
        id=uuid.uuid4().hex,
        status="done",
        progress=1,
        request=plan.request.as_json(),
        environment={
            "ulpgate": VERSION,
            "python": platform.python_version(),
            "backend": launcher.backend,
            **{name: module.__version__ for name, module in libraries.items()},
            **environment,
        },
        verdict=worst.verdict,
        severity=worst.severity,
        results=results,
        skipped=plan.skipped,
    )


def _warn_of(skipped: list[Skipped], result: Result) -> None:
    first, more = skipped[0], f", and {len(skipped) - 1} more" * (len(skipped) > 1)
    message = f"Not judged: {first.approximation} in {first.dtype} ({first.reason}){more}."
    result.warn("skipped", message)
