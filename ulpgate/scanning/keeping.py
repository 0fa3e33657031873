"""The search for nodes to keep in fp32. Every step of it is a run of the model."""

from collections.abc import Iterable, Sequence

import numpy as np

from ulpgate.render.document import code
from ulpgate.scanning.measures import NOT_FINITE, OutputError, Reference
from ulpgate.scanning.runtime import (
    NodeError,
    Nodes,
    Rounding,
    Run,
    Runtime,
    is_fp32,
)
from ulpgate.scanning.sessions import MATRIX_OPS, OnnxValue
from ulpgate.scanning.survey import Survey
from ulpgate.schema.errors import RequestError

MAX_TRIALS = 2_000
# A NaN in any fp32 operand of these reaches their first output, unless that is empty.
_SPREADS_NAN = frozenset(
    {"Add", "Sub", "Mul", "Div", "MatMul", "Sqrt", "Tanh", "Erf", "ReduceMean", "ReduceSum",
     "Reshape", "Transpose", "Identity", "Cast", "Softmax", "LayerNormalization"}
)  # fmt: skip


class Trials:
    """The model's output error, for sets of kept nodes."""

    def __init__(
        self, runtime: Runtime, rounding: Rounding, reference: Sequence[OnnxValue]
    ) -> None:
        self.runtime, self.rounding = runtime, rounding
        self.reference = Reference(runtime.model, reference, rounding.format.name)
        self._errors: dict[Nodes, OutputError] = {}
        self._checkpoint = self.run(frozenset())
        self._fatal = self._fatal_tensors()

    def __len__(self) -> int:
        return len(self._errors)

    def run(self, kept: Nodes, rounding: Rounding | None = None) -> Run:
        return Run(self.runtime, rounding or self.rounding, kept)

    def _fatal_tensors(self) -> set[str]:
        """Those in which a NaN settles the error, so that the rest of a run can be skipped."""
        outputs = zip(self.runtime.model.outputs, self.reference.outputs, strict=True)
        fatal = {name for name, x in outputs if is_fp32(x) and x.size and not np.isnan(x).any()}
        for step in reversed(self.runtime.model.steps):
            if step.op in _SPREADS_NAN and step.outputs[0] in fatal:
                fatal.update(step.reads)
        return fatal

    def finish(self, run: Run, steps: Iterable[int] | None = None) -> OutputError:
        """A run's error. `steps` takes the place of `run.steps()`."""
        try:
            for at in steps or run.steps():
                name = self.runtime.model.steps[at].outputs[0]
                if (
                    name in self._fatal
                    and is_fp32(run[name])
                    and np.isnan(run[name].max(initial=0))
                ):
                    return NOT_FINITE
        except NodeError as error:
            return _failure(error)
        return self.reference.error_of(run.outputs())

    def error(self, kept: Nodes, but: Iterable[int] = ()) -> float:
        """The worst of the measures, so that what is kept satisfies them all."""
        return self.measured(kept, but).worst

    def measured(self, kept: Nodes, but: Iterable[int] = ()) -> OutputError:
        """With `kept`, `but` for some. Calls in the model's order share the run up to those."""
        dropped = kept.intersection(but)
        kept, start = kept - dropped, min(dropped, default=0)
        if kept not in self._errors:
            saved = self._checkpoint
            if saved.position > min([start, *(kept ^ saved.kept)]):
                saved = self.run(kept)
            saved = saved.fork(kept)
            try:
                for _ in saved.steps(until=start):
                    pass
            except NodeError as error:
                return _failure(error)
            self._checkpoint, self._errors[kept] = saved, self.finish(saved.fork(kept))
        return self._errors[kept]


def _failure(error: NodeError) -> OutputError:
    return OutputError(np.inf, f"gives {code(error.step.name)} an index or shape that it refuses")


def nodes_to_keep(trials: Trials, survey: Survey, suspects: Nodes, limit: float) -> Nodes:
    """Nodes that hold the error within `limit`, none of them spare.

    Without any one of them the error is past `limit`, or else a kept node's result overflows after
    all and that doubles the error: such a fix would fail on a batch with slightly larger values.
    After `MAX_TRIALS` runs it stops with a set that is enough, but may have some to spare.
    """
    model = survey.model
    everything = Nodes(filter(survey.floats, range(len(model.steps))))
    kept = suspects if trials.error(suspects) <= limit else everything
    if trials.error(kept) > limit:  # with every node kept, a run is the fp32 one again
        cause = f"a second run in fp32 {trials.measured(kept).effect}, so no error can be put down"
        raise RequestError("model", f"{cause} to the format; export it without its random nodes")

    def drop(nodes: Sequence[int]) -> bool:
        nonlocal kept
        if not nodes or len(trials) >= MAX_TRIALS:
            return False
        staying = kept.difference(nodes)
        overflows = any(
            survey.ranges[name].overflowing and model.producer.get(name) in staying
            for at in nodes
            for name in survey.floats(at)
        )
        allowed = min(limit, 2 * trials.error(kept)) if overflows else limit
        if trials.error(kept, but=nodes) <= allowed:
            kept = staying
        return kept is staying

    def drop_by_halves(nodes: Sequence[int]) -> None:
        if not drop(nodes) and len(nodes) > 1:
            drop_by_halves(nodes[: len(nodes) // 2])
            drop_by_halves(nodes[len(nodes) // 2 :])

    # The low format is wanted for the products of matrices, so those get the error's room first.
    drop([at for at in kept - suspects if model.steps[at].op in MATRIX_OPS])
    drop_by_halves(sorted(kept - suspects))
    # Dropping one node can leave an earlier one spare.
    while sum(drop([at]) for at in sorted(kept)):
        pass
    return kept
