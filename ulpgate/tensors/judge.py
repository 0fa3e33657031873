"""`compare`: a candidate and its baseline, from one example to a report."""

import platform
import uuid
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from pydantic import ValidationError

from ulpgate.cpu.environment import callers_environment, default_environment
from ulpgate.fingerprint import VERSION
from ulpgate.programs.simulation import patched
from ulpgate.render.comparisons import comparison_document
from ulpgate.render.document import to_text
from ulpgate.schema.comparison import (
    CompareOptions,
    ComparisonReport,
)
from ulpgate.schema.implementation import function_name
from ulpgate.schema.report import Verdict, fails
from ulpgate.schema.request import first_error
from ulpgate.tensors.deadlines import deadlines
from ulpgate.tensors.preparation import Prepared, prepare
from ulpgate.tensors.report import (
    outputs_of_trials,
    passing_headline,
    summary,
    trial_result,
    tried_sizes,
    warnings_of,
)
from ulpgate.tensors.search import Mapper, Search, worst_of_each_cause
from ulpgate.tensors.witnesses import witness_of

Progress = Callable[[float], None]
Function = Callable[..., Any]
_ATTEMPTS = (60, 20, 20, 20)  # at shrinking each witness


def compare(
    candidate: Function, baseline: Function, args: Any, *, kwargs: Mapping[str, Any] | None = None,
    reference: Function | None = None, progress: Progress | None = None, **options: Any,
) -> ComparisonReport:  # fmt: skip
    """Judge a program over PyTorch tensors against its baseline, from one example of arguments.

    The other keywords are `backward`, `vary`, `ranges`, `sizes`, `precision`, `trials`, `seed`,
    `fail_on`, `stop_early`, `arch` and `timeout`. Bad input raises `RequestError`.
    """
    functions = {"candidate": candidate, "baseline": baseline}
    functions |= {} if reference is None else {"reference": reference}
    with comparing():
        return judged(prepare(functions, args, kwargs, read_options(options)), progress)


def assert_close(
    candidate: Function, baseline: Function, args: Any, **options: Any
) -> ComparisonReport:
    """`compare`, raising `AssertionError` with the witness unless the candidate passes.

    It stops at the first regression that fails. `fail_on` lets milder ones through.
    """
    __tracebackhide__ = True  # pytest then points at the caller's line
    options.setdefault("stop_early", True)
    report = compare(candidate, baseline, args, **options)
    if fails(report, report.request.get("fail_on")):
        raise AssertionError(to_text(comparison_document(report, verbose=False)))
    return report


@contextmanager
def comparing() -> Iterator[None]:
    """What PyTorch warns of on a trial, such as a variance of one value, is no news to a user."""
    quiet = warnings.catch_warnings(action="ignore")
    with default_environment(), torch.inference_mode(False), patched(), deadlines(), quiet:
        yield


def read_options(given: Mapping[str, Any]) -> CompareOptions:
    try:
        return CompareOptions.model_validate(given)
    except ValidationError as error:
        raise first_error(error.errors()) from None


def judged(
    prepared: Prepared, progress: Progress | None, mapper: Mapper | None = None,
    origin: str | None = None,
) -> ComparisonReport:  # fmt: skip
    """`mapper` judges trials elsewhere. `origin` is an expression for the candidate, for tests."""
    comparison, options = prepared.comparison, prepared.comparison.options
    tell = callers_environment()(progress) if progress else lambda fraction: None
    search = Search(prepared, mapper or partial(map, comparison.judge), tell)
    search.run()
    trials, causes = search.trials, worst_of_each_cause(search.trials)
    pairs = zip(causes, _ATTEMPTS[: 1 if search.stopped_early else None], strict=False)
    found = [
        witness_of(prepared, *cause, attempts, partial(tell, 0.95), origin)
        for cause, attempts in pairs
    ]
    outputs, outcomes = outputs_of_trials(trials), Counter(trial.outcome for trial in trials)
    is_judged = any(one.is_judged and one.recipe.is_example for one in trials)
    verdict: Verdict = "likely_safe"
    if found or not is_judged or any(one.verdict == "inconclusive" for one in outputs):
        verdict = "unsafe" if found else "inconclusive"
    is_simulated = any(trial.launches for trial in trials)
    compilers = dict.fromkeys(one for trial in trials for one in trial.compilers)
    names = {role: function_name(side.program.function) for role, side in comparison.sides.items()}
    tell(1.0)
    return ComparisonReport(
        id=uuid.uuid4().hex,
        status="done",
        progress=1,
        request=names | options.model_dump(mode="json", exclude_unset=True),
        environment={
            "ulpgate": VERSION,
            "python": platform.python_version(),
            "torch": torch.__version__,
            "backend": comparison.sides["candidate"].program.place,
            **({"candidate_compiler": " and ".join(compilers)} if compilers else {}),
        },
        verdict=verdict,
        severity=found[0][0].severity if found else None,
        headline=found[0][1] if found else passing_headline(verdict, trials, outputs),
        summary=" ".join(summary(prepared, search)),
        warnings=prepared.warnings + list(warnings_of(search)),
        simulated=is_simulated,
        arch=f"sm_{comparison.arch}" if is_simulated else None,
        stopped_early=search.stopped_early,
        trials=len(trials),
        refused=outcomes["refused"],
        doubtful=outcomes["doubtful"],
        sizes=tried_sizes(trials),
        outputs=outputs,
        witnesses=[witness for witness, _ in found],
        trial_results=list(map(trial_result, trials)),
    )
