"""ONNX Runtime's sessions, and the values of every ONNX type that go in and out of them."""

import ctypes
import re
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from ulpgate.approximations.numbers.formats import Array

OnnxValue = Any  # an array, a list for a sequence, a dict for a map, or None for an empty optional
# Every session has its own threads, so only those of these operators get more than one.
MATRIX_OPS = frozenset({"MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum"})
_FATAL_ONLY = 4  # failures are raised, so they need not be logged too
_NOT_IN_NUMPY = re.compile(r"tensor\((bfloat16|float\de\w+|u?int[24])\)")


def open_session(model: bytes | str, threads: int = 1) -> Any:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = threads, _FATAL_ONLY
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(
        model, options, ["CPUExecutionProvider"], enable_fallback=False
    )


def node_session(
    node: Any, types: Mapping[str, str], opsets: Any, shapes: Mapping[str, Any] | None = None
) -> Any:
    """A session of one node. `types` are those of its inputs, as ONNX's schemas spell them."""
    inputs = [
        helper.make_value_info(name, _type_proto(spelled, (shapes or {}).get(name)))
        for name, spelled in types.items()
    ]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    model = helper.make_model(
        helper.make_graph([node], "node", inputs, outputs),
        opset_imports=opsets,
        ir_version=10,  # the newest that every supported ONNX Runtime reads
    )
    return open_session(model.SerializeToString(), 0 if node.op_type in MATRIX_OPS else 1)


@cache
def tensor_type(dtype: Any) -> str:
    """Such as `tensor(float)`."""
    number = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return f"tensor({onnx.TensorProto.DataType.Name(number).lower()})"


def _type_proto(spelled: str, shape: Any = None) -> Any:
    kind, _, inner = spelled[:-1].partition("(")
    if kind == "seq":
        return helper.make_sequence_type_proto(_type_proto(inner))
    if kind == "optional":
        return helper.make_optional_type_proto(_type_proto(inner))
    element, _, value = inner.partition(",")
    number = onnx.TensorProto.DataType.Value(element.upper())
    if kind == "map":
        return helper.make_map_type_proto(number, _type_proto(value))
    return helper.make_tensor_type_proto(number, shape)


def run_session(session: Any, feed: Mapping[str, OnnxValue]) -> list[OnnxValue]:
    """ONNX Runtime takes and gives bf16, fp8 and 4-bit tensors only as its own values."""
    feed = {name: _packed(x) if _is_outside_numpy(x) else x for name, x in feed.items()}
    if not any(_NOT_IN_NUMPY.fullmatch(output.type) for output in session.get_outputs()):
        return list(session.run(None, feed))
    wrap = onnxruntime.OrtValue.ortvalue_from_numpy
    feed = {name: wrap(x) if isinstance(x, np.ndarray) else x for name, x in feed.items()}
    return list(map(_unpacked, session.run_with_ort_values(None, feed)))


def _is_outside_numpy(value: OnnxValue) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.type.__module__ == "ml_dtypes"


def _packed(values: Array) -> Any:
    tensor = numpy_helper.from_array(values)
    made = onnxruntime.OrtValue.ortvalue_from_shape_and_type(values.shape, tensor.data_type)
    if values.size:
        ctypes.memmove(made.data_ptr(), tensor.raw_data, made.tensor_size_in_bytes())
    return made


def _unpacked(value: Any) -> Any:
    if not _NOT_IN_NUMPY.fullmatch(value.data_type()):
        return value.numpy().copy()
    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    tensor = onnx.TensorProto(dims=value.shape(), data_type=value.element_type(), raw_data=data)
    return numpy_helper.to_array(tensor)
