"""What a sweep needs of a candidate and of a source of inputs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from ulpgate.approximations.language.graph import Graph
from ulpgate.approximations.numbers.formats import Array
from ulpgate.reference.pointwise import Inputs
from ulpgate.schema.blame import Blame
from ulpgate.schema.implementation import Implementation
from ulpgate.schema.report import Family, WarningCode
from ulpgate.sweep.blocks import Blocks, Columns

if TYPE_CHECKING:
    from ulpgate.sweep.runner import CaseRunner, Sweep


@dataclass(frozen=True)
class Suspect:
    """An input that may become a witness."""

    inputs: Inputs
    element: int
    ulps: float = 0.0
    severity: int = 0  # its rank, or 0 for a violation that is excused
    symptom: int = 0  # suspects that share one probably share a cause
    cell: int = 0

    @property
    def size(self) -> float:
        return sum(float(np.abs(value.astype(np.float64)).max()) for value in self.inputs.values())

    @property
    def rank(self) -> tuple[int, float, float, int]:
        """The most severe first, then the worst, then the nearest zero, then the positive."""
        negatives = sum(bool(np.signbit(value).all()) for value in self.inputs.values())
        return -self.severity, -self.ulps, self.size, negatives


class InputSource(ABC):
    """Where a case's inputs come from."""

    is_exhaustive: ClassVar[bool]
    unrepresentable = 0  # given inputs that were left out, known once they are swept

    def __init__(self, runner: CaseRunner) -> None:
        self.runner, self.case = runner, runner.case

    @abstractmethod
    def sweeps(self) -> Iterator[Sweep]:
        """Batches of whole cells, judged."""

    def extremity(self, blocks: Blocks) -> Array:
        """How far each block is from ordinary data. Witnesses are sought in the nearest."""
        ends = (
            np.abs(blocks.dtype.values(end), dtype=float) for end in (blocks.lows, blocks.highs)
        )
        return np.asarray(np.minimum(*ends).sum(axis=1))

    def shrink(self, suspect: Suspect) -> Suspect:
        """A simpler input that fails alike, or the same one."""
        return suspect

    def origin(self, cell: int) -> str:
        """Where a cell's rows came from, as the start of a description."""
        return "a given row"

    def families(self, sweep: Sweep) -> list[Family]:
        return []


@dataclass(frozen=True, eq=False, kw_only=True)
class Candidate:
    """An implementation in one case, as its candidate or its baseline.

    One with a `graph` is compiled into the sweep's kernel. Any other is `run` on each shard.
    """

    given: Implementation
    role: str
    name: str  # a few words for a title, or for a culprit where nothing finer is known
    graph: Graph | None = None
    # The formula that it is known to compute, as parsed and as lowered. Blame, the search for
    # hard inputs, warnings and repairs read these.
    parsed: Graph | None = None
    lowered: Graph | None = None
    is_simulated: bool = False
    is_sampled: bool = False  # some of its code sees only a share of the inputs
    is_thread_safe: bool = False  # `run` may be called from several threads at once
    outcome: str = ""  # which of its other outcomes it is, as a phrase
    arithmetic: str = ""  # a sentence that says where it ran, and what was assumed
    notes: tuple[str, ...] = ()  # sentences for the end of the summary
    environment: Mapping[str, str] = field(default_factory=dict)  # such as its compiler
    warnings: tuple[tuple[WarningCode, str], ...] = ()  # those known before it is run

    def run(self, inputs: Columns) -> Array:
        """Results in the output's carrier, one row per input. Only where there is no `graph`."""
        raise NotImplementedError

    def run_blocks(self, blocks: Blocks) -> Array:
        return self.run(blocks.inputs())

    def blame(self, inputs: Inputs, element: int) -> Blame | None:
        """Its own account of a wrong result, where it has a better one than `lowered` gives."""
        return None

    def node_values(self, inputs: Columns) -> list[Array] | None:
        """What each node of `lowered` gives, where it is `run` and can still tell."""
        return None

    def other_outcomes(self) -> Sequence[Candidate]:
        """The same code under each other behaviour that its specification allows."""
        return ()
