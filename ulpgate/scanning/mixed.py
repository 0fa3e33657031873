"""Writes the mixed-precision model: all but the kept nodes in the low format."""

import tempfile
from collections.abc import Mapping
from copy import copy
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper, version_converter
from onnx.external_data_helper import set_external_data

from ulpgate.approximations.numbers.formats import BF16
from ulpgate.scanning.keeping import Trials
from ulpgate.scanning.measures import MAJOR_ERROR
from ulpgate.scanning.model import ModelStep, set_seeds
from ulpgate.scanning.runtime import Nodes
from ulpgate.scanning.sessions import node_session, open_session, run_session, tensor_type
from ulpgate.scanning.survey import Survey
from ulpgate.schema.errors import RequestError

_FLOAT = onnx.TensorProto.FLOAT
_FIRST_BF16_OPSET = 13
_MOST_INLINE_BYTES = 0.95 * onnx.checker.MAXIMUM_PROTOBUF
_LEAST_EXTERNAL_BYTES = 1024  # shape inference reads small tensors, and only from the model itself


def write_mixed(survey: Survey, trials: Trials, kept: Nodes, path: Path) -> float:
    """Returns the error of the file, run whole. Raises `RequestError`, and leaves `path` as it was,
    unless that is within the limit.

    Inputs, outputs and nodes keep their names, and inputs and outputs their types.
    """
    batch = trials.runtime.batch
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        _save(survey, kept, batch, draft, is_seeded=True)
        try:
            outputs = run_session(open_session(str(draft), threads=0), batch)
        except Exception as failure:  # ONNX Runtime's errors share no other base
            cause = f"ONNX Runtime cannot run the converted model: {str(failure)[-300:]}"
            raise RequestError("write", cause) from None
        error = trials.reference.error_of(outputs)
        if error.worst > MAJOR_ERROR[survey.format.name]:
            cause = f"run whole in ONNX Runtime, the converted model {error.effect}"
            raise RequestError("write", cause)
        if any(step.draws for step in survey.model.steps):  # the seeds were only for comparing
            _save(survey, kept, batch, draft, is_seeded=False)
        for file in list(draft.parent.iterdir()):
            file.replace(path.with_name(file.name))
    return error.norm


def data_file(path: Path) -> Path:
    """Where the weights go, if they are too many for the model's own file."""
    return path.with_name(f"{path.name}.data")


def _save(
    survey: Survey, kept: Nodes, batch: Mapping[str, Any], path: Path, is_seeded: bool
) -> None:
    proto = _Conversion(survey, batch).model(kept)
    if is_seeded:
        set_seeds(proto.graph.node)
    if survey.format == BF16 and survey.model.opset < _FIRST_BF16_OPSET:
        try:
            proto = version_converter.convert_version(proto, _FIRST_BF16_OPSET)
        except (RuntimeError, version_converter.ConvertError) as error:
            cause = f"bf16 needs opset 13, so export the model with that ({str(error)[-200:]})"
            raise RequestError("write", cause) from None
    proto.ir_version = max(4, helper.find_min_ir_version_for(proto.opset_import, True))
    size = sum(len(tensor.raw_data) for tensor in proto.graph.initializer)
    if size > _MOST_INLINE_BYTES:
        # onnx's own `save_as_external_data` refuses a name that is taken in the current folder.
        data = data_file(path)
        data.unlink(missing_ok=True)  # onnx would append to it
        for tensor in proto.graph.initializer:
            if len(tensor.raw_data) >= _LEAST_EXTERNAL_BYTES:
                set_external_data(tensor, data.name)
    onnx.save(proto, path, "protobuf")


class _Conversion:
    """A tensor keeps its own name for its fp32 form, whether or not that is needed."""

    def __init__(self, survey: Survey, batch: Mapping[str, Any]) -> None:
        self._survey, self._rounding = survey, survey.rounding
        self._constants = {x: v for x, v in survey.model.constants.items() if x not in batch}
        self._storage = np.dtype(survey.format.storage)
        self._low_type = helper.np_dtype_to_tensor_dtype(self._storage)
        self._proto = copy(survey.model.header)
        self._graph = self._proto.graph
        self._defined = {x.name for x in self._graph.input if x.name not in self._constants}
        self._taken = {*survey.types, *self._defined, *(step.name for step in survey.model.steps)}
        self._forms: dict[tuple[str, str], str] = {}
        self._loads: dict[bytes, bool] = {}

    def model(self, kept: Nodes) -> Any:
        for at, step in enumerate(self._survey.model.steps):
            self._add(step, set() if at in kept else set(self._survey.floats(at)))
        for name in self._survey.model.outputs:
            self._wide(name)
        inputs = [copy(x) for x in self._graph.input if x.name not in self._constants]
        self._graph.ClearField("input")
        self._graph.input.extend(inputs)
        return self._proto

    def _form(self, name: str, suffix: str) -> str:
        if (name, suffix) not in self._forms:
            new = f"{name}.{suffix}"
            while new in self._taken:
                new += "_"
            self._taken.add(new)
            self._forms[name, suffix] = new
        return self._forms[name, suffix]

    def _cast(self, source: str, target: str, to: int) -> str:
        if target not in self._defined:
            name = self._form(target, "cast")
            self._graph.node.append(helper.make_node("Cast", [source], [target], name, to=to))
            self._defined.add(target)
        return target

    def _store(self, name: str, values: Any) -> None:
        self._graph.initializer.append(numpy_helper.from_array(values, name))
        self._defined.add(name)

    def _wide(self, name: str) -> str:
        if name in self._constants and name not in self._defined:
            self._store(name, self._constants[name])
        if name in self._defined:
            return name
        return self._cast(self._low(name), name, _FLOAT)

    def _low(self, name: str) -> str:
        low = self._form(name, self._rounding.format.name)
        if name in self._constants and low not in self._defined:
            rounded = self._rounding.constant(name, self._constants[name])
            self._store(low, rounded.astype(self._storage))
        return self._cast(name, low, self._low_type)

    def _add(self, step: ModelStep, rounded: set[str]) -> None:
        node, low = copy(step.node), self._rounding.format.name
        for name in step.captured:
            self._wide(name)
        if step.op == "Cast" and step.outputs[0] in rounded:
            next(one for one in node.attribute if one.name == "to").i = self._low_type
        is_native = bool(rounded) and self._runs_in_low_format(node, step, rounded)
        if not is_native:
            node = copy(step.node)
        for k, name in enumerate(step.inputs):
            if name in rounded and is_native:
                node.input[k] = self._low(name)
            elif name in rounded:
                node.input[k] = self._cast(self._low(name), self._form(name, "rounded"), _FLOAT)
            elif name:
                self._wide(name)
        node.output[:] = [
            self._form(name, low if is_native else "unrounded") if name in rounded else name
            for name in step.outputs
        ]
        self._graph.node.append(node)
        self._defined.update(node.output)
        for name, made in zip(step.outputs, node.output, strict=True):
            if name in rounded:
                self._cast(made, self._form(name, low), self._low_type)

    def _runs_in_low_format(self, node: Any, step: ModelStep, rounded: set[str]) -> bool:
        """Where ONNX Runtime has no such kernel, the node computes in fp32 between casts."""
        if not self._survey.may_have_kernel(step):
            return False
        own = self._survey.types
        trial, types = copy(node), {}
        trial.name, trial.output[:] = "", [x and f"out{k}" for k, x in enumerate(step.outputs)]
        for k, name in enumerate(step.inputs):
            if name:
                trial.input[k] = f"in{k}"
                types[f"in{k}"] = tensor_type(self._storage) if name in rounded else own[name]
        key = trial.SerializeToString() + repr(types).encode()
        if key not in self._loads:
            try:
                made = node_session(trial, types, self._proto.opset_import).get_outputs()
                self._loads[key] = all(
                    output.type == (tensor_type(self._storage) if name in rounded else own[name])
                    for name, output in zip(filter(None, step.outputs), made, strict=True)
                )
            except Exception:  # ONNX Runtime's errors share no other base
                self._loads[key] = False
        return self._loads[key]
