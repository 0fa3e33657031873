"""Runs a model one node at a time, so that nothing can fuse or drop a rounding between two."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from copy import copy
from functools import cache, cached_property
from typing import Any, TypeGuard

import numpy as np
import onnx
from onnx import helper

from ulpgate.approximations.numbers.formats import FP16, Array, Format
from ulpgate.scanning.model import Model, ModelStep, set_seeds
from ulpgate.scanning.sessions import OnnxValue, node_session, run_session, tensor_type

Nodes = frozenset[int]  # by their place in `Model.steps`
_NO_KERNEL = re.compile("NOT_IMPLEMENTED|is not a registered function/op")


class NodeError(Exception):
    """ONNX Runtime could not load a node or, if `loaded`, could not run it."""

    def __init__(self, step: ModelStep, error: Exception, loaded: bool) -> None:
        said = str(error).rpartition("Status Message: ")[2].strip()
        if newest := re.search(r"official support for domain \S+ is till opset \d+", said):
            said = f"the model's opset is too new; {newest[0]}"
        super().__init__(f"{step.name} ({step.op}): {said[-300:]}")
        self.step, self.loaded = step, loaded
        self.is_unsupported = not loaded and (
            not step.is_standard or step.has_subgraph or bool(_NO_KERNEL.search(str(error)))
        )


def is_fp32(value: OnnxValue) -> TypeGuard[Array]:
    return isinstance(value, np.ndarray) and value.dtype == np.float32


@cache
def _cast(source: Any, target: Any) -> Any:
    node = helper.make_node("Cast", ["x"], ["y"], to=helper.np_dtype_to_tensor_dtype(target))
    return node_session(node, {"x": tensor_type(source)}, [helper.make_opsetid("", 13)])


def _converted(values: Array, to: Any) -> Array:
    """Between fp32 and fp16. NumPy takes 10 times as long, and 100 times on subnormals."""
    return np.asarray(_cast(values.dtype, np.dtype(to)).run(None, {"x": values})[0])


class Rounding:
    """Rounds fp32 values to a format, and gives them back in fp32."""

    def __init__(self, low: Format) -> None:
        self.format = low
        self.native = set[int]()  # nodes that run in ONNX Runtime's own kernel for the format
        self._constants: dict[str, Array] = {}

    def without_clamping(self, constants: Mapping[str, Array]) -> "Rounding":
        other = copy(self)
        other._constants = self._constants | {name: self(x) for name, x in constants.items()}
        return other

    def __call__(self, values: Array) -> Array:
        if self.format != FP16 or values.size < 1000:
            with np.errstate(all="ignore"):
                return values.astype(self.format.storage).astype(np.float32)
        return _converted(_converted(values, np.float16), np.float32)

    def constant(self, name: str, values: Array) -> Array:
        """A stored value past the format's range is clamped, as converters do."""
        if name not in self._constants:
            rounded = self(values)
            if np.isinf(rounded).any():
                largest = np.copysign(np.float32(self.format.largest), values)
                rounded = np.where(np.isinf(rounded) & np.isfinite(values), largest, rounded)
            self._constants[name] = rounded
        return self._constants[name]


class RoundingWithoutRange(Rounding):
    """The format's precision with fp32's range. What this cures is a fault of range."""

    def __call__(self, values: Array) -> Array:
        with np.errstate(all="ignore"):
            fraction, exponent = np.frexp(values)
            whole = np.rint(np.ldexp(fraction, self.format.precision))
            return np.asarray(np.ldexp(whole, exponent - self.format.precision))


class Runtime:
    """A model and its batch. Nodes that differ only in their tensors' names share a session."""

    def __init__(self, model: Model, batch: Mapping[str, Array], tick: Callable[[], None]) -> None:
        self.model, self.batch, self.tick = model, batch, tick
        self.constants = {name: x for name, x in model.constants.items() if name not in batch}
        # The value of an empty sequence or of an optional does not show its type.
        self._containers: dict[str, str] = {}
        self._need_shapes = set[int]()
        self._sessions: dict[Any, Any] = {}
        self._templates = list(map(_template, model.steps))

    def type_of(self, name: str, value: OnnxValue) -> str:
        return self._containers.get(name) or tensor_type(value.dtype)

    def compute(self, at: int, values: Mapping[str, OnnxValue]) -> dict[str, OnnxValue]:
        """One node, as it is. Raises `NodeError`."""
        self.tick()
        if at not in self._need_shapes:
            try:
                return self._compute(at, values, with_shapes=False)
            except NodeError as error:
                # Some subgraphs and functions work only with shapes. Those take more sessions.
                with suppress(NodeError):
                    results = self._compute(at, values, with_shapes=True)
                    self._need_shapes.add(at)
                    return results
                raise error
        return self._compute(at, values, with_shapes=True)

    def _compute(
        self, at: int, values: Mapping[str, OnnxValue], with_shapes: bool
    ) -> dict[str, OnnxValue]:
        step, template = self.model.steps[at], self._templates[at]
        names = {f"ulpgate.in{k}": name for k, name in enumerate(step.inputs) if name}
        names |= {name: name for name in step.captured}
        feed, session = {alias: values[name] for alias, name in names.items()}, None
        try:
            types = {alias: self.type_of(name, values[name]) for alias, name in names.items()}
            shapes = {k: x.shape for k, x in feed.items() if with_shapes and hasattr(x, "shape")}
            key = (template, *types.values(), *shapes.values())
            # A new session starts from its seed, so every run has the same draws.
            if step.draws or key not in self._sessions:
                node, opsets = onnx.NodeProto.FromString(template), self.model.header.opset_import
                self._sessions[key] = node_session(node, types, opsets, shapes)
            session, made = self._sessions[key], list(filter(None, step.outputs))
            for name, output in zip(made, session.get_outputs(), strict=True):
                if not output.type.startswith("tensor"):
                    self._containers[name] = output.type
            return dict(zip(made, run_session(session, feed), strict=True))
        except Exception as error:  # ONNX Runtime's errors share no other base
            raise NodeError(step, error, loaded=session is not None) from None

    @cached_property
    def last_read(self) -> list[list[str]]:
        """For each node, the tensors that nothing needs after it."""
        last = {
            x: at for at, step in enumerate(self.model.steps) for x in step.outputs + step.reads
        }
        freed: list[list[str]] = [[] for _ in self.model.steps]
        for name in last.keys() - set(self.model.outputs):
            freed[last[name]].append(name)
        return freed


def _template(step: ModelStep) -> bytes:
    node = copy(step.node)
    set_seeds([node])
    node.name = node.doc_string = ""
    node.ClearField("metadata_props")
    node.input[:] = [name and f"ulpgate.in{k}" for k, name in enumerate(step.inputs)]
    node.output[:] = [name and f"ulpgate.out{k}" for k, name in enumerate(step.outputs)]
    return bytes(node.SerializeToString())


class Run:
    """A pass over the model, which holds only the tensors that are still needed.

    A node in the low format rounds its inputs, computes in fp32 and rounds its outputs. A `kept`
    node rounds nothing, and without `rounding` no node does.
    """

    def __init__(
        self, runtime: Runtime, rounding: Rounding | None = None, kept: Nodes = frozenset()
    ) -> None:
        self.runtime, self.rounding, self.kept = runtime, rounding, kept
        self.values: dict[str, OnnxValue] = dict(runtime.batch)
        self.position = 0

    def fork(self, kept: Nodes) -> "Run":
        other = copy(self)
        other.values, other.kept = dict(self.values), kept
        return other

    def __getitem__(self, name: str) -> OnnxValue:
        return self.values[name] if name in self.values else self.runtime.constants[name]

    def _rounds(self, at: int, name: str, value: OnnxValue) -> bool:
        is_low = self.rounding is not None and at not in self.kept
        return is_low and is_fp32(value) and name not in self.runtime.model.steps[at].always_wide

    def _operand(self, at: int, name: str) -> OnnxValue:
        value = self[name]
        if self.rounding is None or not self._rounds(at, name, value):
            return value
        if name in self.runtime.constants:
            return self.rounding.constant(name, value)
        source = self.runtime.model.producer.get(name)
        is_rounded = source is not None and self._rounds(source, name, value)
        return value if is_rounded else self.rounding(value)

    def compute(self, at: int) -> None:
        step = self.runtime.model.steps[at]
        operands = {name: self._operand(at, name) for name in step.reads}
        is_native = self.rounding and at in self.rounding.native and at not in self.kept
        if is_native:
            low = [name for name in operands if self._rounds(at, name, operands[name])]
            operands |= {name: _converted(operands[name], np.float16) for name in low}
        for name, value in self.runtime.compute(at, operands).items():
            if is_native and getattr(value, "dtype", None) == np.float16:
                value = _converted(value, np.float32)
            is_low = self.rounding and self._rounds(at, name, value)
            self.values[name] = self.rounding(value) if self.rounding and is_low else value

    def advance(self) -> None:
        for name in self.runtime.last_read[self.position]:
            self.values.pop(name, None)
        self.position += 1

    def steps(self, until: int | None = None) -> Iterator[int]:
        """Yields each node's place once it has run, while its inputs and outputs are held."""
        for at in range(self.position, len(self.runtime.model.steps) if until is None else until):
            self.compute(at)
            yield at
            self.advance()

    def outputs(self) -> list[OnnxValue]:
        for _ in self.steps():
            pass
        return [self[name] for name in self.runtime.model.outputs]


def flattened(value: OnnxValue) -> Array:
    if isinstance(value, np.ndarray):
        return value.ravel()
    parts = (
        value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
    )
    if parts is None:
        return np.ravel([] if value is None else value)
    return np.concatenate([*map(flattened, parts)] or [np.zeros(0)])


def relative_error(low: OnnxValue, exact: OnnxValue) -> float:
    """In the 2-norm. Where fp32 gives NaN, or the same infinity, there is nothing to compare."""
    got, wanted = flattened(low), flattened(exact)
    if got.shape != wanted.shape or wanted.dtype.kind in "OU":
        return 0.0 if np.array_equal(got, wanted) else np.inf
    difference = size = 0.0
    for start in range(0, wanted.size, 1 << 20):  # in fp64, a part at a time
        a, b = (side[start : start + (1 << 20)].astype(np.float64) for side in (got, wanted))
        if not (is_finite := np.isfinite(b)).all():
            if (np.isinf(b) & (a != b)).any():
                return np.inf
            a, b = a[is_finite], b[is_finite]
        if not np.isfinite(a).all():
            return np.inf
        difference, size = difference + np.square(a - b).sum(), size + np.square(b).sum()
    return float(np.sqrt(difference / size)) if size else np.inf if difference else 0.0
