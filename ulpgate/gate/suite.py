"""Reads a TOML suite and runs its checks."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from ulpgate.approximations.errors import suggestion
from ulpgate.gate.comparison import Comparer, run_comparison
from ulpgate.gate.expectation import Expectation
from ulpgate.gate.outcome import CheckOutcome, SuiteOutcome
from ulpgate.io.files import read_toml
from ulpgate.reference.record import AuditError
from ulpgate.render.document import one_line
from ulpgate.request_files import load_request
from ulpgate.schema.comparison import CompareOptions
from ulpgate.schema.errors import RequestError
from ulpgate.schema.report import Report
from ulpgate.schema.request import Request

MAX_CHECKS = 10_000
Evaluator = Callable[[dict[str, Any]], Report]
_KEYS = (*Request.model_fields, *Expectation.model_fields, "name", "file", "tensors")


def run_suite(
    path: Path,
    run: Evaluator,
    compare: Comparer | None = None,
    overrides: dict[str, Any] | None = None,
    is_local: bool = True,
    on_check: Callable[[CheckOutcome], None] = lambda check: None,
) -> SuiteOutcome:
    """A file that is no suite raises `RequestError`; a bad check is an error among the rest.

    `run` takes a request's fields, with tensors as arrays in `points`. `overrides` replace those
    of the suite's defaults. Without `compare`, a comparison is refused.
    """
    defaults, tables = _read_suite(path)
    defaults |= overrides or {}
    checks, seen = [], Counter[str]()
    for number, table in enumerate(tables, 1):
        name = one_line(str(table.get("name") or _default_name(table) or f"check {number}"))
        seen[name] += 1
        # CI systems merge tests that share a name.
        name += f" ({seen[name]})" if seen[name] > 1 else ""
        started = time.perf_counter()
        try:
            _check_keys(defaults, (*_KEYS, *CompareOptions.model_fields))
            if "compare" not in table:
                _check_keys(table, (*_KEYS, "compare"))
                shared = {key: value for key, value in defaults.items() if key in _KEYS}
                fields = load_request(table, shared, path.parent, is_local)
                fields.pop("name", None)
                expectation, request = Expectation.split(fields)
                outcome = expectation.assess(run(request))
            elif compare and is_local:
                outcome = run_comparison(table, defaults, path.parent, compare)
            else:
                raise RequestError("compare", "Python files run only here; leave out --server")
        except (RequestError, AuditError) as error:
            first, *rest = str(error).splitlines()
            outcome = CheckOutcome("error", first, [*rest])
        checks.append(replace(outcome, name=name, seconds=time.perf_counter() - started))
        on_check(checks[-1])
    return SuiteOutcome(path.stem, checks)


def _read_suite(path: Path) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    document = read_toml(path)
    tables, defaults = document.pop("check", None), document.pop("defaults", {})
    layout = "a suite is [[check]] tables and, at most, a [defaults] table"
    for key in document:
        raise RequestError("file", f"{path} has '{key[:100]}' at its top level, but {layout}")
    if (
        not isinstance(tables, list)
        or not tables
        or not all(isinstance(table, dict) for table in (defaults, *tables))
    ):
        raise RequestError("file", f"{path} has no checks; {layout}")
    if len(tables) > MAX_CHECKS:
        raise RequestError("file", f"{path} is past the limit of {MAX_CHECKS:,} checks")
    return defaults, tables


def _default_name(table: dict[str, Any]) -> str | None:
    table = inner if isinstance(inner := table.get("compare"), dict) else table
    subjects = [table.get(key) for key in ("approximation", "file", "candidate")]
    if isinstance(side := subjects[-1], dict):
        subjects += [side.get("file"), side.get("formula")]
    return next((one_line(text)[:80] for text in subjects if isinstance(text, str)), None)


def _check_keys(fields: dict[str, Any], known: tuple[str, ...]) -> None:
    for key in fields:
        if key not in known:
            meant = {"verdict": "expect", "severity": "fail_on"}.get(key, key)
            raise RequestError(key[:100], f"unknown field{suggestion(meant, known)}")
