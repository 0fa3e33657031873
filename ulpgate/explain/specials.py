"""What each side gives for zeros, infinities and NaN, which no range holds."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from ulpgate.approximations.language.graph import Graph
from ulpgate.approximations.numbers import reals
from ulpgate.approximations.numbers.formats import Array
from ulpgate.approximations.numbers.operations import COMPARISONS
from ulpgate.candidates.batches import RefusalError
from ulpgate.explain.audit import same_values
from ulpgate.explain.points import EvaluatedPoint, results_at
from ulpgate.inputs.hard_cases import Space
from ulpgate.inputs.source import Suspect
from ulpgate.reference import pointwise
from ulpgate.reference.pointwise import Hashed
from ulpgate.schema.errors import RequestError
from ulpgate.schema.tolerance import GROSS, major_tolerance
from ulpgate.sweep.blocks import Columns
from ulpgate.sweep.case import Case
from ulpgate.sweep.runner import CaseRunner
from ulpgate.sweep.verdict import EDGE, MINOR

_SPECIALS = (0.0, -0.0, math.inf, -math.inf, math.nan)
_BESIDE = 128  # about how many values of the other variables each special one is tried with
_LONGEST_ROW = 1 << 16  # past it, a look at NaN would cost more than the sweep


def _compares_specials(case: Case) -> bool:
    request = case.request
    return request.parity and not (case.lengths or request.ranges or request.points)


def _reported(runner: CaseRunner, causes: list[str]) -> list[EvaluatedPoint]:
    """In pairs with 1 and -1 for two variables, singly for more."""
    case, count = runner.case, len(runner.case.variables)
    if case.lengths or case.dtype.is_integer:
        return []
    values = _held(case, _SPECIALS)
    if count <= 2:
        pairs = itertools.product([*values, 1.0, -1.0], repeat=count)
        rows = [row for row in pairs if any(abs(value) != 1 for value in row)]
    else:
        places = itertools.product(range(count), values)
        rows = [
            tuple(value if slot == at else 1.0 for slot in range(count)) for at, value in places
        ]
    columns = dict(zip(case.variables, np.array(rows, np.float32).T.copy(), strict=True))
    results = _results(runner, columns, causes)
    return [
        EvaluatedPoint(
            runner,
            {name: column[index, ...] for name, column in columns.items()},
            0,
            [side[index, 0].item() for side in results],
        )
        for index in range(len(rows) if results else 0)
    ]


def _results(runner: CaseRunner, columns: Columns, causes: list[str]) -> list[Array]:
    """Nothing if a side cannot take these values, and then `causes` gets why.

    Where they are part of the verdict only raising on the host excuses it, and no fault does.
    """
    case = runner.case
    try:
        return [results_at(runner, side.role, columns) for side in case.sides]
    except RequestError as error:
        is_fault = not isinstance(error.__context__, RefusalError)
        if _compares_specials(case) or (is_fault and _open_variables(case)):
            cause = f"{error.cause} (on an infinity or NaN, which `ranges` would leave out)"
            raise RequestError(error.field, cause, error.position) from None
        causes.append(error.cause.partition("\n")[0].removesuffix("."))
        return []


def _open_variables(case: Case) -> list[str]:
    """Those that are also tried at infinities and NaN."""
    if len(case.sides) < 2 or case.dtype.is_integer:
        return []
    return [name for name in case.variables if name not in {*case.request.varied(), *case.lengths}]


class SpecialInputs:
    """The regressions at infinities and NaN. None is everyday, and none is among the `inputs`."""

    def __init__(self, runner: CaseRunner) -> None:
        self.causes: list[str] = []  # why a side could not take some
        self.reported = _reported(runner, self.causes)
        self.refused: list[float] = []  # values on which a side raises
        self.settled: dict[tuple[str, str], float] = {}  # the baseline's one result at a value
        case, found = runner.case, {}
        for point in self.reported if _compares_specials(case) else ():
            found[Hashed.of(point.inputs)] = point, _parity_rank(point)
        for value in _held(case, _SPECIALS[2:]) if _open_variables(case) else ():
            columns = _beside_others(case, value)
            if not (results := _results(runner, columns, self.causes)):
                self.refused.append(value)
                continue
            for name in _open_variables(case):
                theirs = np.unique(results[1][same_values(columns[name], np.array(value))])
                self.settled |= {(name, str(value)): theirs.item()} if len(theirs) == 1 else {}
            for point in _of_other_kind(runner, columns, results):
                if _has_lost_kind(point):
                    found[Hashed.of(point.inputs)] = point, EDGE
        self.regressions = [
            Suspect(point.inputs, point.element, 0.0, rank)
            for point, rank in found.values()
            if rank and _meets_precondition(point)
        ]


def _held(case: Case, values: Sequence[float]) -> list[float]:
    pairs = zip(values, case.dtype.round(values).tolist(), strict=True)
    return [value for value, rounded in pairs if repr(value) == repr(rounded)]


def _beside_others(case: Case, value: float) -> Columns:
    """Each open variable at that value, with the others at hard values inside their ranges."""
    space, names = Space(case, np.random.default_rng(0)), _open_variables(case)
    count = 4 if case.lengths else max(8, _BESIDE // space.axes)
    points = [space.diagonals()[:4], space.combinations(count), space.mixed(count)]
    table = case.dtype.values(np.concatenate(points))
    is_open = np.isin(case.variables, names)
    specials = [np.where(is_open, other, table[2]) for other in _held(case, _SPECIALS[2:])]
    table = np.concatenate([table, specials], dtype=np.float32)
    table = np.concatenate(
        [np.where(np.equal(case.variables, name), value, table) for name in names]
    )
    table = np.unique(table.view(np.int32), axis=0).view(np.float32)
    columns = dict(zip(case.variables, table.T.copy(), strict=True))
    for name, length in case.lengths.items():
        ramp = case.dtype.round(np.outer(columns[name], np.linspace(-0.5, 1, length + 1)[1:]))
        columns[name] = ramp.clip(*case.dtype.values(case.spans[name]))
    return columns


def _kind(values: ArrayLike) -> Array:
    return np.asarray(np.isinf(values) + 2 * np.isnan(values))


def _of_other_kind(
    runner: CaseRunner, columns: Columns, results: list[Array]
) -> Iterator[EvaluatedPoint]:
    differs = _kind(results[0]) != _kind(results[1])
    for at in np.flatnonzero(differs.any(axis=1)):
        element = int(differs[at].argmax())
        inputs = {name: column[at, ...] for name, column in columns.items()}
        yield EvaluatedPoint(
            runner, inputs, element, [side[at, element].item() for side in results]
        )


def _has_lost_kind(point: EvaluatedPoint) -> bool:
    """Whether the baseline's result is of the reference's kind, and the candidate's is not."""
    case = point.runner.case
    # A NaN input is a NaN, and no value that fails to exist, so a guard can test for it.
    nodes = (
        replace(node, nan_is_unordered=node.op in COMPARISONS) for node in case.reference.nodes
    )
    exact = pointwise.accurate_value(Graph(tuple(nodes)), point.inputs, point.element)
    if reals.is_unknown(exact):
        return False
    value = reals.to_double(exact)
    own, theirs = np.isin(_kind(point.results), _kind([value, float(case.output.round(value))]))
    return bool(theirs and not own and point.violates)


def _parity_rank(point: EvaluatedPoint) -> int:
    """Finite inputs are the sweep's."""
    output, (y, r) = point.runner.case.output, point.results
    if not point.is_changed or all(np.isfinite(value) for value in point.inputs.values()):
        return 0
    lines = (tolerance.allowed(abs(r), output) for tolerance in (GROSS, major_tolerance(output)))
    return MINOR if math.isfinite(y - r) and all(abs(y - r) <= line for line in lines) else EDGE


def _meets_precondition(point: EvaluatedPoint) -> bool:
    if not (test := point.runner.case.exact.get("precondition")):
        return True
    holds = pointwise.accurate_value(test, point.inputs, point.element)
    return not (reals.is_nan(holds) or holds == 0)


def dropped_nan(runner: CaseRunner, points: list[EvaluatedPoint]) -> EvaluatedPoint | None:
    """A NaN input that the candidate alone turns into a number."""
    if runner.case.guards_nan and not runner.case.sides[1:]:
        return None
    for point in points or _rows_with_nan(runner):
        has_nan = any(np.isnan(value).any() for value in point.inputs.values())
        if has_nan and not math.isnan(point.results[0]) and not runner.case.output.is_integer:
            theirs = reals.real(point.results[1]) if point.results[1:] else point.exact
            if reals.is_nan(theirs):
                return point
    return None


def _rows_with_nan(runner: CaseRunner) -> list[EvaluatedPoint]:
    """For each variable, ones with a NaN in the middle; at an element that tells, if one does."""
    case, count = runner.case, len(runner.case.variables)
    if not case.lengths or case.dtype.is_integer or runner.values_per_input > _LONGEST_ROW:
        return []
    columns = {}
    for at, name in enumerate(case.variables):
        values = np.ones((count, case.lengths.get(name, 1)), np.float32)
        values[at, values.shape[1] // 2] = np.nan
        columns[name] = values if name in case.lengths else values[:, 0]
    results, points = _results(runner, columns, []), []
    for at in range(count if results else 0):
        is_number = ~np.isnan(results[0][at])
        telling = is_number * (1 + np.isnan(results[-1][at]))
        element = case.width // 2 if telling[case.width // 2] == telling.max() else telling.argmax()
        inputs = {name: column[at, ...] for name, column in columns.items()}
        found = [side[at, element].item() for side in results]
        points.append(EvaluatedPoint(runner, inputs, int(element), found))
    return points
