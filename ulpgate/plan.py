"""A request resolved into cases, one per entry, format and length. All bad input is caught here."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from approximations.errors import FormulaError, suggestion
from approximations.formats import FORMATS, Format
from approximations.graph import Graph, Options
from approximations.lowering import lower, lower_exact
from approximations.parser import parse
from gpu.user_source import source_graph
from ulpgate.case import Case, Side
from ulpgate.entries import Entry, load_catalogue, matching
from ulpgate.errors import RequestError
from ulpgate.inputs.points import point_arrays, row_lengths
from ulpgate.reference.identities import conditioned
from ulpgate.report import Skipped
from ulpgate.request import MAX_LENGTH, Implementation, Request
from ulpgate.scoring import ROLES
from ulpgate.tolerance import Limit, presets_for

MAX_CASES = 1_000
MAX_VARIABLES = 32
_DEFAULT_FORMATS = ["fp16", "fp32"]


@dataclass(frozen=True)
class Plan:
    request: Request
    cases: list[Case]
    skipped: list[Skipped]

    @property
    def work(self) -> int:
        """About how many values will be run."""
        return sum(case.work for case in self.cases)


def make_plan(request: Request, catalogue: Path | None = None) -> Plan:
    """Raises `RequestError`."""
    if request.ranges and request.points:
        raise RequestError("points", "points replace ranges; give one or the other")
    entries: list[Entry | None] = [None]
    if request.approximation:
        entries = [*matching(load_catalogue(catalogue), request.approximation)]
    elif not request.candidate:
        raise RequestError("candidate", "give a candidate, or an approximation from the catalogue")
    jobs, skipped = [], []
    for entry in entries:
        saved = entry.request if entry else Request()
        for dtype in dict.fromkeys(request.dtype or saved.dtype or _DEFAULT_FORMATS):
            if entry and (reason := _why_not(entry, dtype)):
                skipped.append(Skipped(approximation=entry.id, dtype=dtype, reason=reason))
                continue
            length = request.length or (None if request.points else saved.length)
            tries = list(dict.fromkeys(length)) if isinstance(length, list) else [length]
            jobs += [(entry, FORMATS[dtype], one) for one in tries]
    if not jobs:
        raise RequestError("dtype", f"{skipped[0].approximation} {skipped[0].reason}")
    if len(jobs) > MAX_CASES:
        raise RequestError("request", f"{len(jobs):,} results is past the limit of {MAX_CASES:,}")
    cases = [_make_case(request, *job) for job in jobs]
    known = {name for case in cases for name in case.variables}
    for field in ("ranges", "points", "length"):
        given = getattr(request, field)
        for name in set(given) - known if isinstance(given, dict) else ():
            hint = suggestion(name, known) or f"; the variables are {', '.join(sorted(known))}"
            raise RequestError(
                f"{field}.{name}", f"'{name}' is not a variable of the formulas{hint}"
            )
    return Plan(request, cases, skipped)


def _why_not(entry: Entry, dtype: str) -> str | None:
    if entry.applies_to is None:
        return "applies to floating-point formats only" if FORMATS[dtype].is_integer else None
    return None if dtype in entry.applies_to else f"applies to {', '.join(entry.applies_to)} only"


@contextmanager
def _blaming(field: str) -> Iterator[None]:
    try:
        yield
    except FormulaError as error:
        raise RequestError(field, str(error), error.position) from None


def _merged(request: Request, entry: Entry | None, dtype: Format, length: Any) -> Request:
    """A request for one case alone, with the entry's defaults filled in."""
    fields: dict[str, Any] = {}
    if entry:
        rows = row_lengths(request.points or {}, length) or length or 0
        fields = entry.defaults(dtype.name, max(rows.values()) if isinstance(rows, dict) else rows)
    ranges = {} if request.points else fields.pop("ranges", {}) | (request.ranges or {})
    fields |= request.given()
    for name in ("approximation", "length", "ranges", *(["points"] if request.ranges else [])):
        fields.pop(name, None)
    extra = {"ranges": ranges, "length": [length] if isinstance(length, int) else length}
    fields |= {name: value for name, value in extra.items() if value}
    fields["dtype"] = [dtype.name]
    return Request.model_construct(**fields)


def _make_case(given: Request, entry: Entry | None, dtype: Format, length: Any) -> Case:
    request = _merged(given, entry, dtype, length)
    output = FORMATS[request.output_dtype or dtype.name]
    sides = {role: side for role in ROLES if (side := getattr(request, role))}
    if request.parity and not request.baseline:
        raise RequestError("parity", "parity needs a baseline to compare bits with")
    texts = {role: side.formula for role, side in sides.items() if side.formula is not None}
    texts |= {
        name: text
        for name in ("reference", "scale", "precondition")
        if (text := getattr(request, name)) is not None
    }
    parsed = {}
    for field, text in texts.items():
        with _blaming(field):
            parsed[field] = parse(text)
    intended = next(
        (name for name in ("reference", "baseline", "candidate") if name in parsed), None
    )
    if intended is None:
        raise RequestError("reference", "a function or CUDA source needs a reference formula")
    lengths = row_lengths(request.points or {}, length)
    if len(given.approximation or []) and entry and not entry.request.length and given.length:
        # A glob may match pointwise entries too, which have no use for a length.
        length = length if any(graph.uses_rows for graph in parsed.values()) else None
    variables = _variables(request, parsed, intended, bool(length or lengths))
    if not request.points and length:
        lengths = length if isinstance(length, dict) else dict.fromkeys(variables, length)
    lengths = {name: lengths[name] for name in variables if name in lengths}
    exact = {}
    for name, field in (
        ("reference", intended),
        ("scale", "scale"),
        ("precondition", "precondition"),
    ):
        if field in parsed:
            with _blaming(field):
                exact[name] = conditioned(lower_exact(parsed[field], dtype, lengths))
    lowered = []
    for role, side in sides.items():
        with _blaming(role):
            lowered.append(_side(side, parsed.get(role), dtype, output, variables, lengths))
    _check_shapes(exact, lowered)
    ranges = {name: ends for name, ends in (request.ranges or {}).items() if name in variables}
    if request.ranges:
        request = request.model_copy(update={"ranges": ranges})
    return Case(
        entry=entry,
        request=request,
        dtype=dtype,
        output=output,
        variables=variables,
        lengths=lengths,
        sides=lowered,
        exact=exact,
        limit=_limit(request, output),
        spans={name: _span(name, ranges.get(name, (None, None)), dtype) for name in variables},
        points=point_arrays(request.points, variables, lengths) if request.points else None,
    )


def _variables(
    request: Request, parsed: dict[str, Graph], intended: str, has_rows: bool
) -> tuple[str, ...]:
    """A name that only one formula has is taken for a slip if it looks like one."""
    names = {
        field: [name for name in graph.variables if not (has_rows and name == "n")]
        for field, graph in parsed.items()
    }
    declared = {*names[intended], *(request.ranges or ()), *(request.points or ())}
    for field, own in names.items():
        unused = [name for name in names[intended] if name not in own and field in ROLES]
        for node in parsed[field].nodes:
            base = parsed[field].nodes[node.args[0]] if node.op == "pow" else node
            if (
                base.name == "e"
                and base is not node
                and "e" not in (request.ranges or request.points or ())
            ):
                raise RequestError(
                    field,
                    "'e' would be a variable; write exp(x), or give 'e' a range",
                    base.position,
                )
            if node.op != "variable" or node.name in declared or node.name not in own:
                continue
            meant = get_close_matches(node.name.lower(), names[intended], 1) or unused
            if meant or field not in ROLES:
                hint = f"did you mean '{meant[0]}'? " if meant else ""
                cause = f"'{node.name}' is not a variable of the {intended}; {hint}To keep it, give it a range"
                raise RequestError(field, cause, node.position)
    variables = tuple(sorted({name for own in names.values() for name in own}))
    if not 0 < len(variables) <= MAX_VARIABLES:
        raise RequestError(
            "candidate", f"a formula needs 1 to {MAX_VARIABLES} variables, not {len(variables)}"
        )
    return variables


def _side(
    given: Implementation, parsed: Graph | None, dtype: Format, output: Format,
    variables: tuple[str, ...], lengths: dict[str, int],
) -> Side:  # fmt: skip
    compute = FORMATS[given.compute] if given.compute else None
    options = Options(
        compute, given.ftz, given.contract, given.order, given.saturate, given.fast_math
    )
    if parsed:
        return Side(given, lower(parsed, dtype, output, options, lengths))
    if given.function:
        if len(given.model_fields_set) > 1:
            raise FormulaError("options apply to formulas, not to a function")
        return Side(given, None)
    assert given.cuda is not None
    if lengths:
        raise FormulaError("CUDA source takes scalars, not rows")
    return Side(given, source_graph(given.cuda, variables, dtype, output, options))


def _check_shapes(exact: dict[str, Graph], sides: list[Side]) -> None:
    width = exact["reference"].result.length
    if width > 4 * MAX_LENGTH:
        raise RequestError("length", f"a result is limited to {4 * MAX_LENGTH:,} elements")
    for field, graph in (*zip(ROLES, (side.graph for side in sides), strict=False), *exact.items()):
        if graph and graph.result.length != width and (field in ROLES or graph.result.length):
            shapes = [
                f"a row of {count}" if count else "a scalar"
                for count in (graph.result.length, width)
            ]
            raise RequestError(field, "it gives {}, but the reference gives {}".format(*shapes))
        if graph and max(node.length for node in graph.nodes) > 4 * MAX_LENGTH:
            raise RequestError(field, f"a row is limited to {4 * MAX_LENGTH:,} elements")


def _limit(request: Request, output: Format) -> Limit:
    if not isinstance(request.tolerance, str):
        return Limit(
            *(
                float(term)
                for term in (request.tolerance.ulp, request.tolerance.rtol, request.tolerance.atol)
            )
        )
    if request.tolerance not in (presets := presets_for(output)):
        cause = f"the preset '{request.tolerance}' has no values for {output.name}; use strict, or ulp, rtol and atol"
        raise RequestError("tolerance", cause)
    return presets[request.tolerance]


def _span(name: str, ends: tuple[float | None, float | None], dtype: Format) -> tuple[int, int]:
    low, high = -math.inf if ends[0] is None else ends[0], math.inf if ends[1] is None else ends[1]
    first, last = dtype.span(low, high)
    if first > last:
        cause = f"the range [{low}, {high}] holds no finite {dtype.name} value"
        raise RequestError(
            f"ranges.{name}", cause + ("; `points` rounds a value to it" if low == high else "")
        )
    return first, last
