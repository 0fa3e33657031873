"""One thing to judge: a candidate in one format, at one length, over known inputs."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from ulpgate.approximations.errors import FormulaError
from ulpgate.approximations.language.graph import CONVERSIONS, Graph, Options
from ulpgate.approximations.language.parser import read
from ulpgate.approximations.numbers.formats import Array, Format
from ulpgate.approximations.semantics.lowering import lower, may_lack_value
from ulpgate.schema.entry import Entry
from ulpgate.schema.request import Request
from ulpgate.schema.tolerance import Tolerance, presets_for
from ulpgate.sweep.blocks import Columns, size_of
from ulpgate.sweep.kernel import KernelSpec, NanRule
from ulpgate.sweep.protocols import Candidate
from ulpgate.sweep.scoring import ScoringOptions

MAX_EXHAUSTIVE = 1 << 32
_BRIEF, _LONG_RUNNING = 1 << 18, 1 << 25  # values run
_EVERYDAY = 2.0**-24, 2.0**14


@dataclass(frozen=True, eq=False)
class Case:
    entry: Entry | None
    request: Request  # for this case alone, with the entry's defaults filled in
    dtype: Format
    output: Format
    variables: tuple[str, ...]
    lengths: dict[str, int]  # of the variables that are rows
    sides: list[Candidate]  # the candidate, then any baseline
    exact: dict[str, Graph]  # the reference, then any scale and precondition
    tolerance: Tolerance
    spans: dict[str, tuple[int, int]]  # each variable's first and last ordinal
    points: dict[str, Array] | None
    name: str | None = None  # of a program in an imported file
    notes: tuple[str, ...] = ()  # sentences for the end of the summary

    @property
    def reference(self) -> Graph:
        return self.exact["reference"]

    @property
    def width(self) -> int:
        return self.reference.result.length or 1

    @property
    def tolerances(self) -> tuple[Tolerance, ...]:
        return tuple(dict.fromkeys([self.tolerance, *presets_for(self.output).values()]))

    @property
    def grid_size(self) -> int:
        return math.prod(last - first + 1 for first, last in self.spans.values())

    @property
    def method(self) -> Literal["points", "rows", "grid", "search"]:
        if self.points is not None:
            return "points"
        if self.lengths:
            return "rows"
        return "grid" if self.grid_size <= (self.request.samples or MAX_EXHAUSTIVE) else "search"

    @property
    def sample_count(self) -> int:
        """Inputs, or rows, that a search tries."""
        if self.lengths:
            return self.request.samples or min(
                4096, max(512, (1 << 22) // sum(self.lengths.values()))
            )
        return self.request.samples or (1 << 20 if len(self.variables) <= 2 else 1 << 18)

    @property
    def work(self) -> int:
        """About how many values will be run."""
        if self.points is not None:
            return sum(values.size for values in self.points.values())
        if self.method == "grid":
            return self.grid_size
        return self.sample_count * max([self.width, *self.lengths.values()])

    @property
    def least_row_magnitude(self) -> float:
        """Zero, unless the range of every row leaves it out."""
        ends = (self.dtype.values(self.spans[name]).tolist() for name in self.lengths)
        return float(min(max(low, -high, 0) for low, high in ends))

    @property
    def is_long(self) -> bool:
        """Whether run time matters more than compile time."""
        return self.work >= _LONG_RUNNING

    @property
    def is_own_reference(self) -> bool:
        return not self.request.reference and not any(side.parsed for side in self.sides[1:])

    @cached_property
    def nan_rule(self) -> NanRule | None:
        """None where every input has an exact value, or no result can be NaN."""
        nodes, is_given = self.reference.nodes, self.points is not None
        is_partial = is_given or any(may_lack_value(nodes, node) for node in nodes)
        is_partial |= not all(math.isfinite(node.value) for node in nodes)
        if not is_partial or self.output.is_integer or not (graph := self._nearest_formula()):
            return None
        steps = sum(bool(node.args) and node.op not in CONVERSIONS for node in graph.nodes)
        if len(self.sides) == 1 and self.is_own_reference and steps > 1:
            return NanRule(graph, "finite" if is_given else "indeterminate")
        return NanRule(graph, "always" if len(self.sides) == 1 and self.guards_nan else "never")

    @cached_property
    def guards_nan(self) -> bool:
        """Whether the reference ends by replacing NaN, though an exact value is never one."""
        if not self.request.reference:
            return False
        nodes = read(self.request.reference, self.request.varied()).graph.nodes
        last = next(node for node in nodes[::-1] if node.op not in ("cast", "type_as"))
        if last.op != "where":
            return False
        test, if_true, if_false = nodes[last.args[0]], *last.args[1:]
        if test.op in ("eq", "ne") and test.args[0] == test.args[1]:
            return test.args[0] != (if_true if test.op == "ne" else if_false)
        return test.op == "isnan" and test.args[0] != if_true

    def _nearest_formula(self) -> Graph | None:
        """The candidate's graph. For code that has none, the reference's formula stands in."""
        for side in self.sides:
            if side.lowered and side.lowered.result.length == self.reference.result.length:
                return side.graph or side.lowered
        try:
            parsed = read(self.request.reference or "", self.request.varied()).graph
            return lower(parsed, self.dtype, self.output, Options(), self.lengths)
        except FormulaError:
            return None

    def other_outcomes(self) -> list["Case"]:
        """The case under each other behaviour that its code allows. Both sides share a device."""
        is_same_code = self.sides[0].given == self.sides[-1].given
        changed: dict[object, dict[str, Candidate]] = {}
        for side in self.sides:
            for other in side.other_outcomes():
                is_shared = is_same_code or (other.outcome and other.outcome.is_of_device)
                key = other.outcome, None if is_shared else side.role
                changed.setdefault(key, {})[side.role] = other
        return [
            replace(self, sides=[others.get(side.role, side) for side in self.sides])
            for others in changed.values()
        ]

    def everyday_limit(self, name: str) -> float:
        """The largest everyday magnitude of a variable."""
        ends = (self.request.ranges or {}).get(name, ())
        finite = [abs(end) for end in ends if end is not None and math.isfinite(end)]
        return max([math.nextafter(_EVERYDAY[1], 0), *finite])

    def everyday_cuts(self, name: str) -> Array:
        """The ordinals at which a variable's values start or stop being everyday."""
        runs = [
            (0.0, 0.0),
            (_EVERYDAY[0], limit := self.everyday_limit(name)),
            (-limit, -_EVERYDAY[0]),
        ]
        return np.unique([np.add(self.dtype.span(*run), (0, 1)) for run in runs])

    def is_everyday(self, inputs: Columns) -> Array:
        """For each input. A row goes by its largest magnitude, masked elements aside."""
        found = np.ones(size_of(inputs), bool)
        if self.points is not None or self.dtype.is_integer:
            return found
        for name, values in inputs.items():
            size = np.abs(values.astype(np.float64))
            if name in self.lengths:
                size = size.max(axis=1, where=values != -np.inf, initial=0)
            found &= (size == 0) | ((size >= _EVERYDAY[0]) & (size <= self.everyday_limit(name)))
        return found

    def spec(self) -> KernelSpec:
        is_grid = self.method == "grid"
        # The widest variable goes last, where the loop is vectorised.
        order = sorted(
            self.variables,
            key=lambda name: self.spans[name][1] - self.spans[name][0] if is_grid else 0,
        )
        return KernelSpec(
            layout="grid" if is_grid else "rows" if self.lengths else "listed",
            dtype=self.dtype,
            variables=tuple(order),
            lengths=tuple(self.lengths.get(name, 0) for name in order),
            width=self.width,
            implementations=tuple(side.graph for side in self.sides),
            exact=tuple(self.exact.items()),
            scoring=ScoringOptions(
                self.output, self.tolerances, self.request.parity, has_rows=bool(self.lengths)
            ),
            long_running=is_grid and self.is_long,
            is_brief=self.work <= _BRIEF,
            nan_rule=self.nan_rule,
        )
