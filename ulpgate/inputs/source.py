"""What the judge needs of a source of inputs."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ulpgate.approximations.numbers.formats import Array
from ulpgate.reference.pointwise import Inputs
from ulpgate.schema.report import Family
from ulpgate.sweep.blocks import Blocks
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
