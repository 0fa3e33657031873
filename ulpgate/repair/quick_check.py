"""A quick test of a proposal: the interpreter runs a few inputs, and the sweep's scorer judges.

It gives no verdict, and compiles nothing for each proposal.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ulpgate.approximations.language.graph import Graph
from ulpgate.approximations.numbers.formats import FP32, Array
from ulpgate.approximations.semantics.interpreter import interpret
from ulpgate.explain.allowance import explained_errors
from ulpgate.explain.severity import element_ranks
from ulpgate.reference import pointwise
from ulpgate.reference.pointwise import Inputs
from ulpgate.schema.report import Severity
from ulpgate.sweep.runner import CaseRunner
from ulpgate.sweep.statistics import NAN_FLAGS
from ulpgate.sweep.verdict import SEVERITY_OF_RANK, BaselineComparison

# Past this many times the tolerance, one wrong result is as bad as another.
_WORST_EXCESS = 2.0**24
# What the interpreter spends on one call into NumPy, counted in array elements.
_CALL_WORK = 3000
_OUTPUTS = ("candidate.excess", "past_major", "past_gross")


class Score(NamedTuple):
    harm: float  # falls as regressions get fewer or smaller
    regressions: int
    violations: int
    is_hopeless: bool  # no cell of the baseline could excuse some regression


UNUSABLE = Score(math.inf, 2**62, 2**62, True)


@dataclass(frozen=True)
class Errors:
    """For each example, its elements' errors as multiples of the tolerance, and its regressions."""

    excess: Array
    regressions: Array

    @property
    def worst(self) -> Array:
        return np.asarray(self.excess.max(axis=1))

    @property
    def is_infinite(self) -> Array:
        return np.asarray((self.regressions > 0) & np.isinf(self.worst))

    def score(self, share: float = 1.0) -> Score:
        """`share` is how much of the tolerance may be used, to leave room for unseen inputs."""
        size = np.log2(1 + np.clip(self.worst, 1, _WORST_EXCESS))
        return Score(
            harm=float((size * self.regressions).sum()),
            regressions=int(self.regressions.sum()),
            violations=int((self.excess > share).sum()),
            is_hopeless=bool(self.is_infinite.any()),
        )


class QuickCheck:
    """With a `threshold`, a regression that is less severe does not count."""

    def __init__(
        self, runner: CaseRunner, examples: Iterable[Inputs], threshold: Severity | None
    ) -> None:
        self.runner, self.case, self.threshold = runner, runner.case, threshold
        self.examples: list[Inputs] = []
        self._exact: dict[str, list[Array]] = {name: [] for name in self.case.exact}
        self.add(examples)

    def add(self, examples: Iterable[Inputs]) -> None:
        case = self.case
        for example in examples:
            self.runner.advance(0)
            if case.points is None and any(
                not (x.ndim or np.isfinite(x)) for x in example.values()
            ):
                continue  # infinities and NaN get a guard at the end
            self.examples.append(example)
            for name, graph in case.exact.items():
                held_in = case.output if name == "reference" else FP32
                values = pointwise.scoring_values(graph, example, held_in)[0]
                self._exact[name].append(np.broadcast_to(values, (case.width, 3)))
        self.columns = {
            name: np.stack([example[name] for example in self.examples]) for name in case.variables
        }
        self._given = {
            f"given.{name}.{part}": np.stack(rows)[:, :, part]
            for name, rows in self._exact.items()
            for part in range(3)
        }
        self.target = self._given["given.reference.0"]
        for side in case.sides:
            self._given[f"given.{side.role}.overflowed"] = np.zeros(self.target.shape, bool)
        flags = self.runner.outputs_at(self.columns, NAN_FLAGS)
        self._given |= {f"given.{name}": flags[name] for name in NAN_FLAGS}
        for side in case.sides[1:]:
            results = self.results(side.graph) if side.graph else side.run(self.columns)
            self._given["given.baseline"] = results
        self._is_everyday, self._explained = case.is_everyday(self.columns), np.zeros(1)
        if case.method == "rows":
            rows = [self.columns[name] == -np.inf for name in case.lengths]
            self._given["masked"] = np.asarray(np.hstack(rows).any(axis=1), np.int64)
        if case.lengths and self.threshold:
            margins = np.full(self.target.shape, np.finfo(float).max)
            self._explained = explained_errors(self.runner, self.columns, self.target, margins)
        # A sample is thin, so for scalars a cell is a whole binade.
        keys = [(np.signbit(x), np.frexp(x)[1]) for x in self.columns.values() if not case.lengths]
        self._cells = np.arange(len(self.examples))
        if keys:
            self._cells = np.unique(np.concatenate(keys).T, axis=0, return_inverse=True)[1].ravel()

    @property
    def zero_row(self) -> int | None:
        """The first example whose rows are all zeros."""
        rows = [self.columns[name] for name in self.case.lengths]
        if not rows or not len(found := np.flatnonzero(~np.hstack(rows).any(axis=1))):
            return None
        return int(found[0])

    def results(self, graph: Graph) -> Array:
        values = interpret(graph, self.columns)[-1]
        return np.broadcast_to(values, (len(self.examples), values.shape[-1]))

    def errors(self, graph: Graph) -> Errors:
        given = self._given | {"given.candidate": self.results(graph)}
        statistics, seen = self.runner.rescore(given, _OUTPUTS)
        comparison = BaselineComparison(statistics, self._cells, self.runner.spec.scoring, False)
        regressions, shape = comparison.regressions(), self.target.shape
        if self.threshold:
            regresses, everyday = np.repeat([regressions > 0, self._is_everyday], shape[1], axis=1)
            ranks = element_ranks(self.case, regresses, everyday, seen, self._explained)
            ranks = ranks.reshape(shape).max(axis=1)
            regressions = regressions * (ranks >= SEVERITY_OF_RANK.index(self.threshold))
        return Errors(seen["candidate.excess"].reshape(shape), regressions)

    def work(self, graph: Graph) -> int:
        """What it takes to score a graph, in array elements."""
        steps = 1 if graph.options.order != "sequential" else max(self.case.lengths.values() or [1])
        return sum(
            len(self.examples) * max(node.length, 1)
            + _CALL_WORK * (10 + steps // 3 if node.op == "sum" else 1)
            for node in graph.nodes
        )
