"""A request for one format and length, resolved into a case: graphs, variables and inputs."""

from collections.abc import Iterator
from contextlib import contextmanager
from difflib import get_close_matches

from ulpgate.approximations.errors import FormulaError
from ulpgate.approximations.language.graph import Graph
from ulpgate.approximations.language.parser import read
from ulpgate.approximations.numbers.formats import FORMATS, Format
from ulpgate.approximations.semantics.lowering import lower_exact
from ulpgate.candidates.kinds import kind_of
from ulpgate.candidates.planned import Interface
from ulpgate.inputs.points import row_lengths
from ulpgate.reference.identities import conditioned
from ulpgate.schema.entry import Entry
from ulpgate.schema.errors import RequestError
from ulpgate.schema.request import MAX_LENGTH, ROLES, Request
from ulpgate.schema.tolerance import Tolerance, presets_for
from ulpgate.sweep.case import Case
from ulpgate.sweep.kernel import EXACT_FORMULAS
from ulpgate.sweep.protocols import Candidate

MAX_VARIABLES = 32
Length = int | dict[str, int] | None


@contextmanager
def blaming(field: str) -> Iterator[None]:
    try:
        yield
    except FormulaError as error:
        raise RequestError(field, str(error), error.position) from None


def make_case(request: Request, dtype: Format, length: Length, entry: Entry | None = None) -> Case:
    """`request` has its defaults filled in. Raises `RequestError`."""
    output = FORMATS[request.output_dtype or dtype.name]
    if request.parity and not request.baseline:
        raise RequestError("parity", "parity needs a baseline to compare bits with")
    parsed = _parsed(request)
    intended = next((name for name in ("reference", *ROLES[::-1]) if name in parsed), None)
    if intended is None:
        raise RequestError("reference", "code that cannot be traced needs a reference formula")
    uses_rows = any(graph.uses_rows for graph in parsed.values())
    lengths = row_lengths(request.points or {}, length, uses_rows)
    variables = _variables(request, parsed, intended, bool(length or lengths))
    if length and not request.points:
        lengths = length if isinstance(length, dict) else dict.fromkeys(variables, length)
    lengths = {name: lengths[name] for name in variables if name in lengths}
    exact = {}
    for name in EXACT_FORMULAS:
        if (field := intended if name == "reference" else name) in parsed:
            with blaming(field):
                exact[name] = conditioned(lower_exact(parsed[field], dtype, lengths))
    ranges = {name: ends for name, ends in (request.ranges or {}).items() if name in variables}
    request = request.model_copy(update={"ranges": ranges}) if request.ranges else request
    interface = Interface(request, dtype, variables, lengths, exact["reference"])
    tolerance, spans, points = _tolerance(request, output), interface.spans, interface.points
    sides: list[Candidate] = []
    for role in ROLES:
        if given := getattr(request, role):
            with blaming(role):
                sides.append(kind_of(given).planned(given, role, interface, parsed.get(role)))
    _check_shapes(exact, sides, bool(lengths))
    return Case(
        entry=entry,
        request=request,
        dtype=dtype,
        output=output,
        variables=variables,
        lengths=lengths,
        sides=sides,
        exact=exact,
        tolerance=tolerance,
        spans=spans,
        points=points,
    )


def _parsed(request: Request) -> dict[str, Graph]:
    parsed: dict[str, Graph] = {}
    for field in (*ROLES, *EXACT_FORMULAS):
        if (given := getattr(request, field)) is not None:
            with blaming(field):
                graph = (
                    kind_of(given).formula_of(given, request)
                    if field in ROLES
                    else read(given, request.varied()).graph
                )
            parsed |= {field: graph} if graph else {}
    return parsed


def _variables(
    request: Request, parsed: dict[str, Graph], intended: str, has_rows: bool
) -> tuple[str, ...]:
    """A name that only one formula has is taken for a slip if it looks like one."""
    names = {
        field: [name for name in graph.variables if not (has_rows and name == "n")]
        for field, graph in parsed.items()
    }
    given = {*(request.ranges or ()), *(request.points or ())}
    for field, own in names.items():
        unused = [name for name in names[intended] if name not in own and field in ROLES]
        nodes = parsed[field].nodes
        for node in nodes:
            if node.op == "pow" and (base := nodes[node.args[0]]).name == "e" and "e" not in given:
                cause = "'e' would be a variable; write exp(x), or give 'e' a range"
                raise RequestError(field, cause, base.position)
            if node.op != "variable" or node.name not in set(own) - given - set(names[intended]):
                continue
            meant = get_close_matches(node.name.lower(), names[intended], 1) or unused
            if meant or field not in ROLES:
                hint = f"; did you mean '{meant[0]}'?" if meant else "."
                cause = f"'{node.name}' is not a variable of the {intended}{hint}"
                raise RequestError(field, f"{cause} To keep it, give it a range", node.position)
    variables = tuple(sorted({name for own in names.values() for name in own}))
    if not 0 < len(variables) <= MAX_VARIABLES:
        cause = f"a formula needs 1 to {MAX_VARIABLES} variables, not {len(variables)}"
        raise RequestError(intended if not variables else "candidate", cause)
    return variables


def _check_shapes(exact: dict[str, Graph], sides: list[Candidate], has_rows: bool) -> None:
    width = exact["reference"].result.length
    if width > 4 * MAX_LENGTH:
        raise RequestError("length", f"a result is limited to {4 * MAX_LENGTH:,} elements")
    for field, graph in (*zip(ROLES, (side.graph for side in sides), strict=False), *exact.items()):
        # Kernels for scalars put an input in each lane, and so have no room for a row.
        if graph and not has_rows and (row := next((x for x in graph.nodes if x.length), None)):
            cause = f"'{row.text}' is a row, but no variable is; give `length`, which may be 1"
            raise RequestError(field, cause, row.position)
        if graph and graph.result.length != width and (field in ROLES or graph.result.length):
            shapes = [
                f"a row of {count}" if count else "a scalar"
                for count in (graph.result.length, width)
            ]
            raise RequestError(field, "it gives {}, but the reference gives {}".format(*shapes))
        if graph and max(node.length for node in graph.nodes) > 4 * MAX_LENGTH:
            raise RequestError(field, f"a row is limited to {4 * MAX_LENGTH:,} elements")


def _tolerance(request: Request, output: Format) -> Tolerance:
    if not isinstance(request.tolerance, str):
        terms = request.tolerance
        return Tolerance(float(terms.ulp), float(terms.rtol), float(terms.atol))
    if request.tolerance not in (presets := presets_for(output)):
        cause = f"the preset '{request.tolerance}' has no values for {output.name}"
        raise RequestError("tolerance", f"{cause}; use strict, or ulp, rtol and atol")
    return presets[request.tolerance]
