"""Runs a case's kernel over blocks, in shards, and looks inside blocks afterwards."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np

from ulpgate.approximations.language.graph import Graph
from ulpgate.approximations.numbers.formats import Array
from ulpgate.reference.record import AuditError
from ulpgate.sweep.blocks import Blocks, Columns, Listed, size_of
from ulpgate.sweep.case import Case
from ulpgate.sweep.kernel import KernelSpec, Layout, Part
from ulpgate.sweep.launcher import Launched, Launcher, ShardLaunch, launch
from ulpgate.sweep.statistics import OUTPUTS, Statistics
from ulpgate.sweep.verdict import BaselineComparison

# Told how many more values have been run, often and sometimes with 0. It may raise to cancel.
Advance = Callable[[int], None]
_WORTH_A_KERNEL = 3 << 20  # inputs to look inside at once, as the search for safe ranges does
_SHARD_BLOCKS = 1 << 13
_SHARD_VALUES = 1 << 18  # where inputs or per-input outputs are held in memory


class CaseRunner:
    def __init__(self, case: Case, launcher: Launcher, advance: Advance) -> None:
        self.case, self.launcher, self.advance = case, launcher, advance
        self.spec = case.spec()
        self.values_per_input = max(case.width, *self.spec.lengths)

    def shards(self, blocks: Blocks, in_memory: bool = True) -> Iterator[Blocks]:
        size = _SHARD_VALUES if in_memory else self.launcher.shard_inputs
        shard_of = blocks.firsts() * self.values_per_input // size
        blocks_per_shard = max(_SHARD_BLOCKS, size >> 12)
        starts = np.union1d(
            np.flatnonzero(np.diff(shard_of)) + 1, np.arange(0, len(blocks), blocks_per_shard)
        )
        for start, stop in zip(starts, [*starts[1:], len(blocks)], strict=True):
            yield blocks.take(slice(start, stop))

    def _launch(self, spec: KernelSpec, outputs: tuple[str, ...], shard: Blocks) -> ShardLaunch:
        width = self.case.width
        inputs, elements = shard.buffers(width), int(shard.counts.sum()) * width
        for side in self.case.sides:
            if side.graph is None:
                inputs[f"given.{side.role}"] = results = side.run_blocks(shard).ravel()
                if len(results) != elements:
                    raise AuditError(f"the {side.role} gave {len(results)} results, not {elements}")
                # What happens inside it cannot be seen.
                inputs[f"given.{side.role}.overflowed"] = np.zeros(elements, bool)
        scorer_blocks = shard.table(width, width) if spec.part == "values" else None
        return ShardLaunch(spec, inputs, outputs, elements, scorer_blocks)

    def run(self, blocks: Blocks, outputs: Sequence[str] = (), counted: bool = False) -> Launched:
        """Statistics for each block and, if asked for, outputs for each element."""
        part: Part = "statistics" if self.case.is_long and not outputs else "values"
        if outputs and self.spec.long_running and blocks.counts.sum() >= _WORTH_A_KERNEL:
            part = "whole"
        spec, sides = replace(self.spec, part=part), self.case.sides
        in_memory = outputs or spec.layout != "grid" or None in spec.implementations
        shards = list(self.shards(blocks, bool(in_memory) or spec.part == "values"))
        make = partial(self._launch, spec, _declared(outputs))
        results: Iterable[Launched] = self.launcher.run(
            make, shards, all(side.graph or side.is_thread_safe for side in sides)
        )
        if len(shards) == 1:
            results = [self.launcher.run_one(make(blocks))]
        whole, done, parts = None, 0, []
        for shard, (statistics, arrays) in zip(shards, results, strict=True):
            columns = statistics.columns
            whole = whole or Statistics(columns, np.empty((len(blocks), len(columns)), order="F"))
            whole.rows[done : done + len(shard)] = statistics.rows
            done += len(shard)
            parts.append(arrays)
            self.advance(int(shard.counts.sum()) * self.values_per_input if counted else 0)
        assert whole
        if len(parts) == 1:
            return whole, parts[0]
        return whole, {name: np.concatenate([part[name] for part in parts]) for name in outputs}

    def outputs_at(self, inputs: Columns, outputs: Sequence[str]) -> dict[str, Array]:
        """At any inputs, from the fast reference alone."""
        layout: Layout = "rows" if self.case.lengths else "listed"
        spec = replace(self.spec, layout=layout, part="values", long_running=False)
        return self.launcher.run_one(self._launch(spec, _declared(outputs), _singly(spec, inputs)))[
            1
        ]

    def exact_in_fp64(self, graph: Graph, rows: Columns) -> tuple[Array, Array]:
        """An exact formula's values and their bounds, at rows that the format need not hold."""
        lengths = tuple(values.shape[1] if values.ndim > 1 else 0 for values in rows.values())
        spec = replace(
            self.spec, variables=tuple(rows), lengths=lengths, exact=(("reference", graph),),
            implementations=(), part="values", inputs_in_fp64=True, nan_rule=None,
        )  # fmt: skip
        blocks, width = _singly(spec, rows), self.case.width
        arrays = launch("cpu", ShardLaunch(spec, blocks.buffers(width), (), len(blocks) * width))[1]
        value, tail, bound = (arrays[f"given.reference.{at}"].reshape(-1, width) for at in range(3))
        return value, bound + np.abs(tail)

    def rescore(self, given: dict[str, Array], outputs: Sequence[str] = ()) -> Launched:
        """Scores given results against given exact values, on this CPU, one block per input.

        `given` has the buffers of `KernelSpec.given_buffers`, and may say which rows are `masked`.
        """
        count, width = len(given["given.candidate"]), self.case.width
        masked = given.get("masked", np.zeros(count, np.int64))
        blocks = np.stack([np.arange(count) * width, np.full(count, width), masked], axis=1)
        inputs = given | {"blocks": blocks}
        return launch(
            "cpu", ShardLaunch(self.spec.scorer(), inputs, _declared(outputs), count * width)
        )


def _singly(spec: KernelSpec, inputs: Columns) -> Listed:
    """Each input as a block."""
    count = size_of(inputs)
    zeros, none = np.zeros(count, np.int64), np.zeros((count, 0), np.int64)
    places = zeros, np.arange(count), zeros + 1
    return Listed(spec.variables, spec.dtype, zeros, none, none, lambda _: inputs, *places)


def _declared(outputs: Sequence[str]) -> tuple[str, ...]:
    for name in set(outputs) - OUTPUTS:
        raise KeyError(f"no output is named '{name}'")
    return tuple(outputs)


@dataclass
class ExactOverrides:
    """Inputs whose reference was computed exactly, with what `rescore` needs for each."""

    blocks: Array
    offsets: Array
    given: dict[str, Array]


@dataclass
class Sweep:
    """One batch of blocks with its statistics."""

    runner: CaseRunner
    blocks: Blocks
    statistics: Statistics
    overrides: list[ExactOverrides] = field(default_factory=list)
    # Blocks whose statistics were derived from the inputs at their two ends, which are blocks too.
    derived: Array | None = None

    def joined(self, other: "Sweep") -> "Sweep":
        assert isinstance(self.blocks, Listed)
        assert isinstance(other.blocks, Listed)
        moved = [replace(item, blocks=item.blocks + len(self.blocks)) for item in other.overrides]
        blocks = self.blocks.joined(other.blocks)
        statistics = self.statistics.joined(other.statistics)
        return Sweep(self.runner, blocks, statistics, self.overrides + moved)

    def comparison(self) -> BaselineComparison:
        case = self.runner.case
        by_count = len(case.variables) > 1 or bool(case.lengths)
        return BaselineComparison(
            self.statistics, self.blocks.cells, self.runner.spec.scoring, by_count
        )

    @cached_property
    def everyday_share(self) -> Array:
        """For each block. Scalars are cut so that a block's inputs are alike; rows may not be."""
        blocks, case = self.blocks, self.runner.case
        if case.method == "rows":
            flags = [case.is_everyday(shard.inputs()) for shard in self.runner.shards(blocks)]
            return (
                np.add.reduceat(np.concatenate(flags), blocks.firsts(), dtype=int) / blocks.counts
            )
        low, high = (
            case.is_everyday(dict(zip(blocks.variables, case.dtype.values(end).T, strict=True)))
            for end in (blocks.lows, blocks.highs)
        )
        return np.asarray(low & high)

    def is_everyday(self) -> Array:
        """Whether each block has an everyday input."""
        return self.everyday_share > 0

    def inspect(self, chosen: Array, outputs: Sequence[str]) -> dict[str, Array]:
        """Per-element outputs of some blocks, given in ascending order, as finally judged."""
        taken, width = self.blocks.take(chosen), self.runner.case.width
        arrays = self.runner.run(taken, outputs)[1]
        for exact in self.overrides:
            if (inside := np.isin(exact.blocks, chosen)).any():
                given = {name: values[inside] for name, values in exact.given.items()}
                at = (
                    taken.firsts()[np.searchsorted(chosen, exact.blocks[inside])]
                    + exact.offsets[inside]
                )
                for name, values in self.runner.rescore(given, outputs)[1].items():
                    arrays[name].reshape(-1, width)[at] = values.reshape(-1, width)
        return arrays

    def input_at(self, block: int, offset: int) -> dict[str, Array]:
        columns = self.blocks.single(np.array([block]), np.array([offset])).inputs()
        return {name: columns[name][0, ...] for name in self.runner.case.variables}
