"""Pieces of a result as short text. Every output takes its wording from here."""

import json
from typing import Any

from pydantic import BaseModel

from ulpgate.render.document import code
from ulpgate.schema.fields import CODE_FIELDS
from ulpgate.schema.numbers import counted, few_digits
from ulpgate.schema.report import Report, Result, Witness, Worst
from ulpgate.schema.request import ROLES
from ulpgate.schema.tolerance import Tolerance

_SHOWN_ELEMENTS = 8
# Fields of a request that are worded apart, or that no verdict depends on.
_NOT_LISTED = (
    *ROLES, "reference", "dtype", "output_dtype", "length", "ranges", "tolerance", "seed",
    "backend", "stop_early",
)  # fmt: skip


def figure(value: float | None) -> str:
    return "" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.4g}"


def label(model: type[BaseModel], field: str) -> str:
    return model.model_fields[field].title or field.replace("_", " ")


def subject(result: Result) -> str:
    """What tells a result from the others of its report."""
    parts = [result.approximation or result.name, result.dtype]
    if result.output_dtype != result.dtype:
        parts[-1] = f"{result.dtype} to {result.output_dtype}"
    if isinstance(result.length, dict):
        parts += [f"{name} of length {length:,}" for name, length in result.length.items()]
    elif result.length:
        parts.append(f"length {result.length:,}")
    if result.stopped_early and result.severity != "critical":
        parts.append("stopped early, so it may be worse")
    return ", ".join(filter(None, [*parts, "simulated" * result.simulated]))


def harm(result: Result) -> str:
    """The oldest reports have no headline."""
    return (result.headline or result.verdict).removesuffix(".")


def _shown(value: Any) -> str:
    if not isinstance(value, list):
        return str(value)
    most = 2 if value and isinstance(value[0], list) else _SHOWN_ELEMENTS
    rest = f", ... {len(value):,} in all" if len(value) > most else ""
    return f"[{', '.join(map(_shown, value[:most]))}{rest}]"


def inputs_text(point: Worst) -> str:
    """A long row is given by its description, where it has one."""
    rows = [value for value in point.inputs.values() if isinstance(value, list)]
    is_long = any(len(row) > _SHOWN_ELEMENTS for row in rows)
    if is_long and isinstance(point, Witness) and point.description:
        return point.description
    hexes = {name: f" ({text})" for name, text in point.inputs_hex.items()}
    return ", ".join(
        f"{name} = {_shown(value)}{hexes.get(name, '')}" for name, value in point.inputs.items()
    )


def point_text(point: Worst, in_full: bool = False) -> str:
    exact = (
        point.reference if in_full else few_digits(point.reference, type(point.candidate) is int)
    )
    element = "" if point.element is None else f" in element {point.element}"
    baseline = "" if point.baseline is None else f", baseline {point.baseline}"
    text = (
        f"{inputs_text(point)} gives {point.candidate}{element}{baseline}, "
        f"exact {exact} ({figure(point.ulp_error)} ULP)"
    )
    return f"{text}; {blame(point)}" if isinstance(point, Witness) else text


def blame(witness: Witness) -> str:
    line = f" at line {witness.line}" if witness.line else ""
    return f"{witness.cause} in {code(witness.culprit)}{line}"


def source_of(result: Result, role: str) -> str | None:
    """A formula, source, or a function's name."""
    side = result.request.get(role)
    return next(filter(None, map(side.get, CODE_FIELDS)), None) if isinstance(side, dict) else side


def _setting(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return " ".join(value)
    return value if isinstance(value, str) else json.dumps(value)


def conditions(result: Result, report: Report) -> dict[str, str]:
    """All that the verdict depends on but the formulas and the `subject`, by the request's names.

    A field that is not known here is listed as it was given, so a new one cannot be left out.
    """
    request, found = result.request, {}
    if points := report.request.get("points"):
        files = {
            name: f" from {file}" for name, file in (report.request.get("origins") or {}).items()
        }
        found["points"] = ", ".join(
            f"{name} = {_shown(given)}{files.get(name, '')}" for name, given in points.items()
        )
    else:
        ranges = [
            f"{name} in [{'-inf' if low is None else low}, {'inf' if high is None else high}]"
            for name, (low, high) in (request.get("ranges") or {}).items()
        ]
        found["ranges"] = ", ".join(ranges) or "all finite values"
    found |= {name: _setting(request[name]) for name in request if name not in _NOT_LISTED}
    if not result.exhaustive:
        found["seed"] = str(request.get("seed", 0))
    preset, terms = request.get("tolerance", "strict"), Tolerance(**result.tolerance)
    found["tolerance"] = f"{preset} ({terms})" if isinstance(preset, str) else str(terms)
    for role in ROLES:
        side = request.get(role)
        options = dict(side) if isinstance(side, dict) else {}
        if "headers" in options:
            options["headers"] = list(options["headers"])  # their names, and not their text
        named = (name for name in options if name not in CODE_FIELDS)
        if given := [f"{name}={_setting(options[name])}" for name in named]:
            found[f"{role}_options"] = ", ".join(given)
    return found


def extent(result: Result) -> str:
    """How much was judged, and where."""
    judged = counted(result.inputs, "output" if result.length else "input")
    if result.stopped_early:
        judged = "until the first regression that fails the gate, so counts are of a part"
    elif not result.exhaustive:
        judged = f"a sample of {judged}"
    elif result.inputs > 1:
        judged = f"all {judged}"
    return f"{judged}, {'simulated ' * result.simulated}on the {result.backend}"
