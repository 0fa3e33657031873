"""Code that is called, of whatever kind, as a side of a case."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from ulpgate.approximations.numbers.formats import FP32, Array, Format
from ulpgate.candidates.batches import Adapter, Batches, CodeError, LackingError, Tail, taken
from ulpgate.candidates.conformance import conformance
from ulpgate.candidates.planned import Interface
from ulpgate.gpu.ptx.blame import Tracker
from ulpgate.gpu.ptx.simulator import Outcome
from ulpgate.inputs.points import rounded_stretch
from ulpgate.programs.blame import blame_for
from ulpgate.programs.device import SimulatedGpu
from ulpgate.programs.simulation import arch_number
from ulpgate.reference.pointwise import Inputs
from ulpgate.schema.blame import Blame
from ulpgate.schema.errors import RequestError
from ulpgate.sweep.blocks import Blocks, Columns, as_columns, size_of
from ulpgate.sweep.case import Case
from ulpgate.sweep.grid import Grid
from ulpgate.sweep.protocols import Candidate

NO_TRACE = "The candidate is your own code, so there is no trace; a cause is read off its result."
_ALWAYS_CHECKED = 1 << 16  # values; a long sweep looks for races in no larger call


@contextmanager
def refusing(role: str, name: str) -> Iterator[None]:
    try:
        yield
    except CodeError as error:
        field = ".".join(filter(None, (role, error.field)))
        position = (error.line, 1) if error.line else None
        raise RequestError(field, f"`{name}`: {error}", position) from error.__cause__


@dataclass(frozen=True, eq=False, kw_only=True)
class Called(Candidate):
    batches: Batches
    output: Format
    is_long: bool
    outcomes: tuple[Outcome, ...]
    example: Columns  # one input that it takes
    lane: int = 0

    def run(self, inputs: Columns) -> Array:
        batches = self.batches
        if self.is_long and sum(values.size for values in inputs.values()) > _ALWAYS_CHECKED:
            batches = replace(batches, gpu=replace(batches.gpu, checks_races=False))
        with refusing(self.role, batches.adapter.name), np.errstate(all="ignore"):
            results = batches.run(inputs)
        if self.given.saturate and not self.given.formula:
            wide = results if results.dtype.kind in "iu" else results.astype(np.float64)
            return self.output.round(wide, saturate=True)
        if self.output == FP32 and results.dtype == np.float32:
            return results
        flat = results.reshape(-1)
        return rounded_stretch(flat, 0, flat.size, 0, self.output).reshape(results.shape)

    def run_blocks(self, blocks: Blocks) -> Array:
        return self.run(grid_inputs(blocks) if isinstance(blocks, Grid) else blocks.inputs())

    def other_outcomes(self) -> Sequence[Candidate]:
        return [
            replace(
                self,
                batches=replace(self.batches, gpu=replace(self.batches.gpu, outcome=outcome)),
                outcome=outcome,
            )
            for outcome in self.outcomes
        ]

    def blame(self, inputs: Inputs, element: int, reference: float) -> Blame | None:
        if not self.is_simulated:
            return None
        columns, position = self.batches.alone(as_columns(inputs))
        gpu = replace(self.batches.gpu, tracker=(tracker := Tracker()))
        results = replace(self.batches, gpu=gpu).once(columns, size_of(columns))
        culprit = tracker.culprit(results[position, element:].ctypes.data, reference)
        return blame_for(culprit, gpu.record.lines) if culprit else None

    def in_tail(self, tail: Tail | None) -> "Called":
        is_sampled = self.is_sampled or bool(tail and tail.period > 1)
        return replace(self, batches=replace(self.batches, tail=tail), is_sampled=is_sampled)


def beside(baselines: Sequence[Candidate], candidate: Candidate) -> Candidate:
    """The baseline in calls like the candidate's, so that a tail is compared with a tail."""
    if not isinstance(candidate, Called) or not isinstance(baselines[0], Called):
        return baselines[0]
    baseline, tail = baselines[min(candidate.lane, len(baselines) - 1)], candidate.batches.tail
    assert isinstance(baseline, Called)
    if (
        tail
        and baseline.batches.adapter.is_told_size
        and not tail.size % baseline.given.multiple_of
    ):
        with suppress(CodeError), np.errstate(all="ignore"):
            baseline.batches.calls(
                taken(baseline.example, np.zeros(tail.size, int)), tail.size, True
            )
            return baseline.in_tail(tail)
    return baseline


def called(
    side: Candidate, adapters: Iterable[Adapter], case: Case, kind: type[Called] = Called
) -> list[Called]:
    """A side's body and then its tails and lanes, by the first way to call it that conforms."""
    failures: list[RequestError] = []
    for adapter in adapters:
        try:
            return [
                replace(part, lane=lane)
                for lane, in_lane in enumerate((adapter, *adapter.other_lanes))
                for part in _parts(side, in_lane, case, kind)
            ]
        except RequestError as failure:
            failures.append(failure)
    raise failures[0]


def _parts(side: Candidate, adapter: Adapter, case: Case, kind: type[Called]) -> list[Called]:
    role, multiple, notes = side.role, side.given.multiple_of, list(adapter.notes)
    gpu = SimulatedGpu(arch_number(case.request.arch))
    with refusing(role, adapter.name), np.errstate(all="ignore"):
        # A device cannot tell of a fault, so a kernel is simulated first wherever it can be.
        with suppress(LackingError) if adapter.on_device else nullcontext():
            found = conformance(adapter, case, gpu, multiple, role == "candidate")
        if adapter.on_device:
            gpu, notes = SimulatedGpu(), list(adapter.on_device.notes)
            found = conformance(adapter.on_device, case, gpu, multiple, role == "candidate")
    record, things = gpu.record, "rows" if case.lengths else "values"
    if compiler := " and ".join(record.compilers):
        notes.append(f"The {role}, compiled by {compiler}, was simulated on the CPU.")
    elif record.launches:
        notes.append(f"The {role} was simulated on the CPU.")
    if topics := dict.fromkeys(outcome.topic for outcome in record.outcomes):
        notes.append(f"Its verdict allows for the other outcomes of {', '.join(topics)}.")
    if multiple > 1:
        notes.append(f"The {role} was given only multiples of {multiple:,} {things}.")
    if found.refused:
        notes.append(f"The {role} refuses some counts of {things}, such as {found.refused[0]:,}.")
    if found.tails:
        notes.append(f"Some counts of {things} end in a tail of other code, which was judged too.")
    known = {field.name: getattr(side, field.name) for field in fields(Candidate)}
    own: dict[str, Any] = {
        "graph": None,
        "is_simulated": record.launches > 0,
        "is_sampled": found.has_more_tails,
        "is_thread_safe": adapter.is_thread_safe,
        "notes": (*side.notes, *notes),
        "environment": {f"{role}_compiler": compiler} if compiler else {},
    }
    body = kind(
        **known | own,
        batches=found.body,
        output=case.output,
        is_long=case.is_long,
        outcomes=tuple(record.outcomes),
        example=Interface.of(case).sample(1, everyday_share=1),
    )
    return [
        body,
        *(
            replace(body.in_tail(tail), notes=(*body.notes, _told(tail, things)))
            for tail in found.tails
        ),
    ]


def _told(tail: Tail, things: str) -> str:
    share = "each input" if tail.period == 1 else f"one input in {tail.period:,}"
    place = f"from position {tail.positions[0]:,} on, in a call on {tail.size:,} {things}"
    return f"These figures have {share} run in the tail: {place}."


def grid_inputs(grid: Grid) -> Columns:
    """`Grid.inputs` in the format's own type, with little work for each input."""
    # A line is a run of the last variable, with the others held.
    sizes = grid.highs - grid.lows + 1
    heads = replace(grid, highs=np.column_stack([grid.highs[:, :-1], grid.lows[:, -1]]))
    counts = np.repeat(sizes[:, -1], heads.counts)
    *held, (last, starts) = heads.inputs().items()
    dtype = grid.dtype
    columns = {name: np.repeat(values.astype(dtype.storage), counts) for name, values in held}
    # A block has one sign, so its bit patterns are consecutive: falling for negative floats.
    codes = starts.astype(dtype.storage).view(f"u{dtype.bits // 8}")
    falling = np.signbit(starts) & (not dtype.is_integer)
    steps = np.where(falling, -1, 1).astype(codes.dtype)
    if (counts == counts[0]).all() and (steps == steps[0]).all():  # nearly always, and far quicker
        ramp = np.arange(counts[0], dtype=codes.dtype)[None]
        move = np.subtract if falling[0] else np.add
        runs = move(codes[:, None], ramp, out=ramp if len(codes) == 1 else None)
        return columns | {last: runs.ravel().view(dtype.storage)}
    runs = np.repeat(steps, counts)
    ends = codes + steps * (counts - 1).astype(codes.dtype)
    runs[np.cumsum(counts) - counts] = codes - np.append(codes.dtype.type(0), ends[:-1])
    return columns | {last: np.cumsum(runs, out=runs).view(dtype.storage)}
