"""A side as it is planned: read and checked, with no compiler started."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from ulpgate.approximations.language.graph import Graph
from ulpgate.approximations.numbers.formats import FORMATS, Format
from ulpgate.candidates.signatures import default_variables, written_order
from ulpgate.inputs.points import point_arrays, shared_rows
from ulpgate.inputs.samples import sample_inputs
from ulpgate.schema.errors import RequestError
from ulpgate.schema.implementation import Implementation
from ulpgate.schema.request import Request
from ulpgate.sweep.blocks import Columns
from ulpgate.sweep.case import Case
from ulpgate.sweep.protocols import Candidate


@dataclass(frozen=True, eq=False)
class Interface:
    """What each side of a case takes and gives."""

    request: Request
    dtype: Format
    variables: tuple[str, ...]
    lengths: dict[str, int]  # of the variables that are rows
    reference: Graph | None  # nothing, while a function is traced to give it

    @classmethod
    def of(cls, case: Case) -> Self:
        return cls(case.request, case.dtype, case.variables, case.lengths, case.reference)

    @property
    def output(self) -> Format:
        return FORMATS[self.request.output_dtype or self.dtype.name]

    @property
    def length(self) -> int:
        return max(self.lengths.values(), default=1)

    @property
    def result_length(self) -> int | None:
        """0 for a scalar."""
        return self.reference.result.length if self.reference else None

    @property
    def width(self) -> int:
        return self.result_length or 1

    @property
    def order(self) -> list[str]:
        """The variables that a function must take, in the order that they fill its parameters."""
        request = self.request
        intended = request.baseline or request.candidate
        if not self.reference or (request.reference is None and intended and intended.function):
            return [name for name in default_variables(request) if name in self.variables]
        return written_order(self.reference)

    @property
    def lone_rows(self) -> tuple[str, ...]:
        return shared_rows(self.request.points, self.lengths)

    @cached_property
    def spans(self) -> dict[str, tuple[int, int]]:
        """Each variable's first and last ordinal."""
        return {name: self._span(name) for name in self.variables}

    @cached_property
    def points(self) -> Columns | None:
        given = self.request.points
        return point_arrays(given, self.variables, self.lengths, self.dtype) if given else None

    def sample(self, count: int, everyday_share: float = 0.5) -> Columns:
        return sample_inputs(
            count, self.dtype, self.lengths, self.spans, self.points, everyday_share
        )

    def _span(self, name: str) -> tuple[int, int]:
        ends = (self.request.ranges or {}).get(name, (None, None))
        low = -math.inf if ends[0] is None else ends[0]
        high = math.inf if ends[1] is None else ends[1]
        first, last = self.dtype.span(low, high)
        if first > last:
            cause = f"the range [{low}, {high}] holds no finite {self.dtype.name} value"
            advice = "; `points` rounds a value to it" if low == high else ""
            raise RequestError(f"ranges.{name}", cause + advice)
        return first, last


class Planned(Candidate):
    """Each kind of side is a subclass. Its methods raise `FormulaError` or `RequestError`."""

    @classmethod
    def formula_of(cls, given: Implementation, request: Request) -> Graph | None:
        """The parsed graph that names its variables, and may serve as the default reference."""
        return None

    @classmethod
    def planned(
        cls, given: Implementation, role: str, interface: Interface, parsed: Graph | None = None
    ) -> Self:
        """`parsed` is what `formula_of` gave."""
        raise NotImplementedError

    def prepared(self, case: Case, backend: str) -> Sequence[Candidate]:
        """What runs there, and then each other part of its code that must be judged too."""
        raise NotImplementedError
