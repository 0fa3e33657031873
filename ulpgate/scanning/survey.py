"""The fp32 run: its outputs, the range of every tensor, and the nodes that cannot be judged."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from ulpgate.approximations.numbers.formats import FP16, Array, Format
from ulpgate.render.document import code
from ulpgate.scanning.measures import MAJOR_ERROR
from ulpgate.scanning.model import Model, ModelStep
from ulpgate.scanning.ruin import find_ruin
from ulpgate.scanning.runtime import (
    NodeError,
    Nodes,
    Rounding,
    Run,
    Runtime,
    flattened,
    relative_error,
)
from ulpgate.scanning.sessions import MATRIX_OPS, OnnxValue
from ulpgate.schema.errors import RequestError
from ulpgate.schema.scan import Unjudged

_FEW = 16  # values, as in a list of axes
# Below 8 subnormal steps a value has three bits left, and can be 6% off.
_FAINT_STEPS = 8
# These move, choose or convert values, so the type that they do it in hides no arithmetic.
_NO_ARITHMETIC = frozenset(
    {"Cast", "CastLike", "DynamicQuantizeLinear", "Identity", "Reshape", "Flatten", "Squeeze",
     "Unsqueeze", "Transpose", "Concat", "Split", "Slice", "Gather", "GatherElements", "GatherND",
     "Expand", "Tile", "Where", "ai.onnx.ml.ArrayFeatureExtractor"}
)  # fmt: skip
_UNCONVERTED = {
    "tensor(double)": "float64", "tensor(float16)": "float16", "tensor(bfloat16)": "bfloat16"
}  # fmt: skip


@dataclass(frozen=True)
class TensorRange:
    """Of an fp32 tensor's finite values."""

    size: int
    max_abs: float
    overflowing: int
    faint: float  # the share of those other than zero that keep three bits or fewer
    underflow_error: float  # of the whole tensor; 0 unless all of it is subnormal

    @classmethod
    def of(cls, values: Array, low: Format) -> "TensorRange":
        sizes = np.abs(values).ravel()
        if not np.isfinite(sizes.max(initial=0)):
            sizes = sizes[np.isfinite(sizes)]
        largest, zeros = float(sizes.max(initial=0)), int(np.count_nonzero(sizes == 0))
        faint = int(np.count_nonzero(sizes < _FAINT_STEPS * low.least_positive)) - zeros
        return cls(
            values.size,
            largest,
            int(np.count_nonzero(sizes >= low.overflow_threshold)),
            faint / max(sizes.size - zeros, 1),
            relative_error(Rounding(low)(sizes), sizes) if largest < low.least_normal else 0,
        )


class Survey:
    def __init__(self, runtime: Runtime, low: Format) -> None:
        self.model, self.format = runtime.model, low
        self.rounding, self._runtime = Rounding(low), runtime
        self.ranges: dict[str, TensorRange] = {}
        self.types: dict[str, str] = {}  # such as `tensor(float)`
        self.shapes: dict[str, tuple[int, ...]] = {}
        # Small tensors that no input's values affect, such as a Sqrt of a stored 2.
        self.fixed: dict[str, Array] = {}
        self.not_run: dict[int, str] = {}
        self._variable = set(runtime.batch)
        run = Run(runtime)
        for name in (*runtime.batch, *runtime.constants):
            if name in self.model.readers or name in self.model.outputs:
                self._note(name, run[name])
        for at, step in enumerate(self.model.steps):
            self._run(run, at, step)
            run.advance()
        self.outputs = [run[name] for name in self.model.outputs if name in self.types]

    def _run(self, run: Run, at: int, step: ModelStep) -> None:
        if not all(name in self.types for name in step.reads):
            self.not_run[at] = "Not run: they need the result of a node that was not."
            return
        try:
            run.compute(at)
        except NodeError as error:
            if error.loaded:
                raise RequestError(
                    "inputs", f"the model fails on them in fp32, at {error}"
                ) from None
            if not error.is_unsupported:
                raise RequestError("model", f"ONNX Runtime refuses the node {error}") from None
            self.not_run[at] = f"Not run: ONNX Runtime cannot load this {step.op}."
            return
        if self._variable.intersection(step.reads) and step.op not in ("Shape", "Size"):
            self._variable.update(step.outputs)
        for name in filter(None, step.outputs):
            self._note(name, run[name])
        # Only fp16 has less range than fp32. A product's accumulator is a stated assumption.
        is_plain = step.is_standard and self.may_have_kernel(step)
        if self.format == FP16 and is_plain and step.op not in MATRIX_OPS and self.floats(at):
            self._try_kernel(run, at, step)

    def may_have_kernel(self, step: ModelStep) -> bool:
        """Whether ONNX Runtime's 16-bit kernel, if there is one, can take this node's place."""
        types = [self.types[name] for name in step.reads + step.outputs if name]
        # ONNX Runtime loads a 16-bit scatter that reduces, and fails only when it is run.
        reduces = step.op.startswith("Scatter") and step.attribute("reduction", b"none") != b"none"
        has_containers = not all(spelled.startswith("tensor") for spelled in types)
        return not (step.has_subgraph or step.draws or reduces or has_containers)

    def _try_kernel(self, exact: Run, at: int, step: ModelStep) -> None:
        """Where ONNX Runtime's fp16 kernel fails and fp32 inside the node does not, runs use it."""
        made, native = [name for name in step.outputs if name], self.rounding.native
        # The operands' nodes count as kept, so that what they hand over is rounded.
        run = exact.fork(Nodes(self.model.producer.get(name, -1) for name in step.reads))
        run.rounding = self.rounding

        def is_far_from(other: Run) -> bool:
            return any(
                relative_error(got[x], other[x]) > MAJOR_ERROR["fp16"]
                or find_ruin(got[x], other[x], "fp16")
                for x in made
            )

        try:
            native.add(at)
            run.compute(at)
        except NodeError:  # there is no such kernel
            return
        finally:
            native.remove(at)
        got = {name: run[name] for name in made}
        if is_far_from(exact):
            with suppress(NodeError):
                run.compute(at)
            if is_far_from(run):
                native.add(at)

    def _note(self, name: str, value: OnnxValue) -> None:
        self.types[name] = self._runtime.type_of(name, value)
        if isinstance(value, np.ndarray):
            self.shapes[name] = value.shape
            if value.size <= _FEW and name not in self._variable:
                self.fixed[name] = value
        if self.types[name] == "tensor(float)":
            self.ranges[name] = TensorRange.of(value, self.format)

    def runnable_part(self) -> Model:
        """It ends at the outputs that ran, and at what the nodes that did not would have read."""
        read = [name for at in self.not_run for name in self.model.steps[at].reads]
        stops = [name for name in read if name in self.ranges and name in self.model.producer]
        outputs = [name for name in self.model.outputs if name in self.types]
        return self.model.ending_at(dict.fromkeys(outputs + stops))

    def floats(self, at: int) -> list[str]:
        """The fp32 tensors that a node rounds when it is in the low format."""
        step = self.model.steps[at]
        return [
            x for x in step.reads + step.outputs if x in self.ranges and x not in step.always_wide
        ]

    def unjudged(self) -> list[Unjudged]:
        """Nodes whose arithmetic was not run in the format, so that the model cannot pass."""
        groups = defaultdict(list)
        for at, step in enumerate(self.model.steps):
            if reason := self.not_run.get(at) or self._why_unjudged(step):
                groups[reason].append(step.name)
        if not groups and not any(map(self.floats, range(len(self.model.steps)))):
            groups["No node has a 16-bit form."] = [step.name for step in self.model.steps]
        for name, value in zip(self.model.outputs, self.outputs, strict=False):
            values = flattened(value)
            if self.not_run or values.dtype.kind != "f":
                continue
            # Some infinities among finite values are a mask, and can be compared.
            if np.isnan(values).any() or (values.size and np.isinf(values).all()):
                source = self.model.producer.get(name)
                reason = f"The output {code(name)} is not finite in fp32 either, on this batch."
                groups[reason] = self.model.names([] if source is None else [source])
        return [Unjudged(nodes=nodes, reason=reason) for reason, nodes in groups.items()]

    def _why_unjudged(self, step: ModelStep) -> str | None:
        if step.has_subgraph:
            return f"Checked for range only: the subgraphs of {step.op} ran in fp32."
        if not step.is_standard and any(name in self.ranges for name in step.reads + step.outputs):
            return f"Checked for range only: {step.op} is no standard operator, and ran in fp32."
        # What comes of shapes and stored values alone is a constant, whatever its type.
        made = [] if step.op in _NO_ARITHMETIC else self._variable.intersection(step.outputs)
        for name in sorted(filter(None, made)):
            if kind := _UNCONVERTED.get(self.types[name]):
                return f"They compute in {kind} in both runs; export them in fp32 to judge them."
        # Statistics beside a 16-bit result, as of a LayerNormalization, are fp32 on any device.
        results = {name for name in made if name in self.ranges}
        if results and results <= step.always_wide:
            return f"{step.op} has no 16-bit form, and stays in fp32."
        return None
