"""What a sweep needs of a candidate."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ulpgate.approximations.language.graph import Graph
from ulpgate.approximations.numbers.formats import Array
from ulpgate.reference.pointwise import Inputs
from ulpgate.schema.blame import Blame
from ulpgate.schema.implementation import Implementation
from ulpgate.schema.report import WarningCode
from ulpgate.sweep.blocks import Blocks, Columns

if TYPE_CHECKING:
    from ulpgate.gpu.ptx.launch import Outcome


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
    outcome: Outcome | None = None  # which of its other outcomes it is
    arithmetic: str = ""  # a sentence that says where it ran, and what was assumed
    notes: tuple[str, ...] = ()  # sentences for the end of the summary
    environment: Mapping[str, str] = field(default_factory=dict)  # such as its compiler
    warnings: tuple[tuple[WarningCode, str], ...] = ()  # those known before it is run

    def run(self, inputs: Columns) -> Array:
        """Results in the output's carrier, one row per input. Only where there is no `graph`."""
        raise NotImplementedError

    def run_blocks(self, blocks: Blocks) -> Array:
        return self.run(blocks.inputs())

    def blame(self, inputs: Inputs, element: int, reference: float) -> Blame | None:
        """Its own account of a wrong result, where it has a better one than `lowered` gives."""
        return None

    def node_values(self, inputs: Columns) -> list[Array] | None:
        """What each node of `lowered` gives, where it is `run` and can still tell."""
        return None

    def other_outcomes(self) -> Sequence[Candidate]:
        """The same code under each other behaviour that its specification allows."""
        return ()
