"""A formula as candidate or baseline."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Self

from ulpgate.approximations.language.graph import Graph
from ulpgate.approximations.language.parser import read
from ulpgate.approximations.semantics.dialects import other_arithmetic
from ulpgate.approximations.semantics.lowering import lower
from ulpgate.candidates.planned import Interface, Planned
from ulpgate.schema.errors import RequestError
from ulpgate.schema.implementation import Implementation
from ulpgate.schema.request import Request
from ulpgate.sweep.case import Case
from ulpgate.sweep.protocols import Candidate


class Formula(Planned):
    @classmethod
    def formula_of(cls, given: Implementation, request: Request) -> Graph:
        return read(given.formula or "", request.varied()).graph

    @classmethod
    def planned(
        cls, given: Implementation, role: str, interface: Interface, parsed: Graph | None = None
    ) -> Self:
        text, formats = given.formula or "", (interface.dtype, interface.output)
        reading = read(text, interface.request.varied())
        lowered = partial(lower, reading.graph, *formats, lengths=interface.lengths)
        graph = lowered(given.options())
        sentences = other_arithmetic(reading, graph, lowered)
        return cls(
            given=given,
            role=role,
            name=text,
            graph=graph,
            parsed=reading.graph,
            lowered=graph,
            warnings=tuple(("other_arithmetic", sentence) for sentence in sentences),
        )

    def prepared(self, case: Case, backend: str) -> Sequence[Candidate]:
        given = self.given
        is_ideal = backend == "cpu" and given.library == "ideal"
        if given.fast_math and is_ideal:
            cause = 'it needs the back end `gpu` or `simulator`, or `"library": "cuda"`'
            raise RequestError(f"{self.role}.fast_math", cause)
        library = "ideal, correctly rounded" if is_ideal else "CUDA's"
        assumed = [f"{library} library functions"]
        assumed += [
            name for name in ("ftz", "contract", "saturate", "fast_math") if getattr(given, name)
        ]
        assumed += [f"{given.compute} arithmetic"] if given.compute else []
        assumed += ["PyTorch's eager arithmetic"] if given.arithmetic == "torch" else []
        assumed += [f"{given.order} sums"] if case.lengths else []
        place = "GPU" if backend == "gpu" else "CPU"
        ready = replace(self, arithmetic=f"It ran on the {place} with {', '.join(assumed)}.")
        if is_ideal or backend == "gpu":
            return [ready]
        from ulpgate.candidates.cuda import simulated_formula  # which loads the simulator

        return [simulated_formula(ready, case)]
