"""An ONNX model, read into nodes in running order and stored constants."""

import heapq
import os
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message
from onnx import helper, inliner, numpy_helper
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from ulpgate.approximations.numbers.formats import Array
from ulpgate.schema.errors import RequestError

# A node that calls a local function is replaced by its body, so a small file could fill memory.
MAX_NODES = 200_000
_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")


@dataclass(frozen=True, eq=False)
class ModelStep:
    """One node. `captured` are the tensors that its subgraphs read from outside."""

    name: str
    node: Any
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    captured: tuple[str, ...]
    # Tensors for which the operator has no 16-bit type, such as the scales of a Resize.
    always_wide: frozenset[str]
    is_standard: bool
    has_subgraph: bool

    @cached_property
    def op(self) -> str:
        return ".".join(filter(None, [self.node.domain, self.node.op_type]))

    @cached_property
    def reads(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(filter(None, self.inputs + self.captured)))

    @cached_property
    def draws(self) -> bool:
        return any(map(_is_random, _nodes_in([self.node])))

    @property
    def module(self) -> str:
        """The PyTorch module that it came from, where the exporter wrote that down."""
        notes = {one.key: one.value for one in self.node.metadata_props}
        *scopes, _ = notes.get("namespace", "").split("/")  # each is "name: class"
        return scopes[-1].partition(":")[0] if scopes else ""

    def attribute(self, name: str, default: Any = None) -> Any:
        found = (helper.get_attribute_value(one) for one in self.node.attribute if one.name == name)
        return next(found, default)


@dataclass(frozen=True, eq=False)
class Model:
    """`header` is the model's proto without its nodes and stored tensors."""

    header: Any
    steps: tuple[ModelStep, ...]
    constants: dict[str, Array]
    outputs: tuple[str, ...]
    data_files: frozenset[Path] = frozenset()  # that its external tensors were read from

    @cached_property
    def opset(self) -> int:
        return _opsets(self.header).get("", 0)

    @cached_property
    def producer(self) -> dict[str, int]:
        return {name: at for at, step in enumerate(self.steps) for name in step.outputs if name}

    @cached_property
    def readers(self) -> dict[str, list[int]]:
        found = defaultdict(list)
        for at, step in enumerate(self.steps):
            for name in step.reads:
                found[name].append(at)
        return found

    def names(self, nodes: Iterable[int]) -> list[str]:
        return [self.steps[at].name for at in nodes]

    def ending_at(self, outputs: Iterable[str]) -> "Model":
        """With these outputs, and only the nodes that they need."""
        outputs = tuple(outputs)
        needed, steps = set(outputs), []
        for step in reversed(self.steps):
            if needed.intersection(step.outputs):
                needed.update(step.reads)
                steps.append(step)
        return replace(self, steps=tuple(reversed(steps)), outputs=outputs)


def read_model(given: Any) -> Model:
    """From a path, bytes or a proto, which is left unchanged. Raises `RequestError`."""
    proto, folder = _parsed(given)
    try:
        if not proto.graph.output or not proto.opset_import:
            raise ValueError("it has no outputs, or names no operator set")
        if proto.functions:
            _check_inlined_size(proto)
            proto = _inlined(proto)
        external = filter(uses_external_data, _tensors_in(proto))
        files = frozenset(_load_external(tensor, folder) for tensor in external)
        return replace(_unpacked(proto), data_files=files)
    except RequestError:
        raise
    except (
        ValueError,
        TypeError,
        LookupError,
        RuntimeError,
        onnx.checker.ValidationError,
    ) as error:
        raise RequestError("model", f"it is damaged: {str(error)[:300]}") from None


def _parsed(given: Any) -> tuple[Any, Path | None]:
    proto, folder = onnx.ModelProto(), None
    if isinstance(given, onnx.ModelProto):
        proto.CopyFrom(given)
        return proto, None
    if isinstance(given, str | os.PathLike):
        path = Path(given)
        try:
            given, folder = path.read_bytes(), path.parent
        except OSError as error:
            raise RequestError("model", f"cannot read {path.name}: {error.strerror}") from None
    if not isinstance(given, bytes):
        kind = type(given).__name__
        raise RequestError("model", f"expected an ONNX model, not a {kind}; export it first")
    try:
        proto.ParseFromString(given)
    except DecodeError:
        cause = "it is not an ONNX model, or it is truncated or damaged"
        if given.startswith((b"PK", b"\x80")):
            cause = "it is an archive or a pickle, not an ONNX model; export it with torch.onnx"
        if given.startswith(b"version https://git-lfs"):
            cause = "it is a Git LFS pointer, not the model; run `git lfs pull`"
        raise RequestError("model", cause) from None
    return proto, folder


def _check_inlined_size(proto: Any) -> None:
    def calls(body: Any) -> list[tuple[str, str]]:
        return [(node.domain, node.op_type) for node in _nodes_in(body.node)]

    bodies: dict[Any, list[tuple[str, str]]] = defaultdict(list, {None: calls(proto.graph)})
    for function in proto.functions:
        bodies[function.domain, function.name] += calls(function)
    sizes: dict[Any, int] = {}
    for key in TopologicalSorter(bodies).static_order():
        sizes[key] = sum(sizes[call] for call in bodies.get(key, ())) or 1
    if sizes[None] > MAX_NODES:
        raise RequestError("model", f"its functions expand past the limit of {MAX_NODES:,} nodes")


def _inlined(proto: Any) -> Any:
    """ONNX lets a function import another opset than its model's, if its operators are the same in
    both. onnx's inliner passes over such a function, so it is given the model's."""
    opsets, changed = _opsets(proto), {}
    for function in proto.functions:
        own = _opsets(function)
        for domain in own.keys() - opsets.keys():
            opsets[domain] = own[domain]
            proto.opset_import.add(domain=domain, version=own[domain])
        for node in _nodes_in(function.node):
            if len({getattr(_schema(node, x), "since_version", 0) for x in (own, opsets)}) > 1:
                changed[function.domain, function.name] = node.op_type
        if (function.domain, function.name) not in changed:
            del function.opset_import[:]
            function.opset_import.extend(proto.opset_import)
    proto = inliner.inline_local_functions(proto)
    for node in _nodes_in(proto.graph.node):
        if op := changed.get((node.domain, node.op_type)):
            cause = f"its function '{node.op_type[:100]}' imports an opset whose {op[:100]} is not"
            raise RequestError("model", f"{cause} the model's; export both with one opset")
    return proto


def _schema(node: Any, opsets: dict[str, int]) -> Any:
    try:
        return onnx.defs.get_schema(node.op_type, opsets.get(node.domain, 1), node.domain)
    except onnx.defs.SchemaError:
        return None


def subgraphs(node: Any) -> list[Any]:
    return [g for one in node.attribute for g in ([one.g] if one.HasField("g") else one.graphs)]


def _is_random(node: Any) -> bool:
    """A Dropout draws only where its third input, `training_mode`, says so."""
    if node.op_type == "Dropout" and not any(node.input[2:]):
        return False
    return not node.domain and node.op_type.startswith(_RANDOM)


def set_seeds(nodes: Iterable[Any]) -> None:
    """Gives each random node, in subgraphs too, a seed of its own unless it has one."""
    for node in filter(_is_random, _nodes_in(nodes)):
        if all(one.name != "seed" for one in node.attribute):
            seed = zlib.crc32((node.name or node.output[0]).encode()) >> 8  # a float holds 24 bits
            value = seed if node.op_type == "Dropout" else float(seed)
            node.attribute.append(helper.make_attribute("seed", value))


def _nodes_in(nodes: Iterable[Any]) -> Iterator[Any]:
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from _nodes_in(graph.node)


def _tensors_in(message: Any) -> Iterator[Any]:
    """Wherever they are, so that ONNX Runtime is never left a file to open."""
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type:
            for item in [value] if isinstance(value, Message) else value:
                yield from _tensors_in(item)


def _load_external(tensor: Any, folder: Path | None) -> Path:
    """onnx's own reader refuses links, and a model in Hugging Face's cache is made of them."""
    where = ExternalDataInfo(tensor)
    what = f"the external data of '{tensor.name[:100]}', {where.location[:200]!r},"
    # Windows' rules take both kinds of slash, and drives.
    location = PureWindowsPath(where.location)
    if location.anchor or ".." in location.parts:
        raise RequestError("model", f"{what} points outside the model's folder")
    if folder is None:
        raise RequestError("model", f"{what} is not loaded; give the model's path")
    path, offset = Path(folder, where.location), where.offset or 0
    if not path.is_file():
        raise RequestError("model", f"{what} is missing; it goes beside the model")
    if offset + (where.length or 0) > path.stat().st_size:
        raise RequestError("model", f"{what} is truncated")
    with path.open("rb") as file:
        file.seek(offset)
        tensor.raw_data = file.read(where.length or -1)
    tensor.data_location = onnx.TensorProto.DEFAULT
    del tensor.external_data[:]
    return path


def _opsets(proto: Any) -> dict[str, int]:
    return {"" if x.domain == "ai.onnx" else x.domain: x.version for x in proto.opset_import}


def _unpacked(proto: Any) -> Model:
    graph, opsets = proto.graph, _opsets(proto)
    if graph.sparse_initializer:
        raise RequestError("model", "sparse initializers are not supported; save them as dense")
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    steps, taken = [], set[str]()
    for original in graph.node:
        node = onnx.NodeProto()
        node.CopyFrom(original)  # a part would hold on to the whole proto's memory
        for name in (node.name, node.op_type, node.domain, *node.input, *node.output):
            if isinstance(name, bytes):  # as protobuf gives text that is not UTF-8
                raise RequestError("model", f"it is damaged: the name {name!r:.60} is not UTF-8")
        if node.domain == "ai.onnx":
            node.domain = ""
        if not node.name or node.name in taken:
            node.name = f"{node.name or node.op_type}:{next(filter(None, node.output), '')}"
        taken.add(node.name)
        if not _moved_to_constants(node, constants):
            steps.append(_step(node, opsets))
    for field in ("node", "initializer", "value_info"):
        graph.ClearField(field)
    header = onnx.ModelProto.FromString(proto.SerializeToString())
    outputs = [one.name for one in graph.output]
    given = {*constants, *(one.name for one in graph.input)}
    return Model(header, _in_order(steps, given, outputs), constants, ()).ending_at(outputs)


def _moved_to_constants(node: Any, constants: dict[str, Array]) -> bool:
    """Takes a stored value out of a node, and says whether that leaves it nothing to do."""
    if node.domain or node.op_type not in ("Constant", "ConstantOfShape") or not node.attribute:
        return False
    value = helper.get_attribute_value(node.attribute[0])
    if isinstance(value, onnx.TensorProto):
        value = numpy_helper.to_array(value)
    elif node.attribute[0].name.startswith("value_float"):
        value = np.array(value, np.float32)
    elif node.attribute[0].name.startswith("value_int"):
        value = np.array(value, np.int64)
    else:
        return False
    if node.op_type == "Constant":
        constants[node.output[0]] = value
        return True
    if value.dtype == np.float32:
        constants[f"{node.output[0]}/value"] = value.reshape(())
        node.op_type = "Expand"
        node.input.insert(0, f"{node.output[0]}/value")
        del node.attribute[:]
    return False


def _captured(node: Any) -> Iterator[str]:
    for graph in subgraphs(node):
        own = {one.name for one in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        read = [name for inner in graph.node for name in (*inner.input, *_captured(inner))]
        yield from (x for x in (*read, *(one.name for one in graph.output)) if x and x not in own)


def _step(node: Any, opsets: dict[str, int]) -> ModelStep:
    wide = set[str]()
    if (schema := _schema(node, opsets)) is not None:
        for names, formals in ((node.input, schema.inputs), (node.output, schema.outputs)):
            for at, name in enumerate(names):
                if "tensor(float16)" not in formals[min(at, len(formals) - 1)].types:
                    wide.add(name)
    return ModelStep(
        node.name, node, tuple(node.input), tuple(node.output), tuple(_captured(node)),
        frozenset(wide), schema is not None, bool(subgraphs(node)),
    )  # fmt: skip


def _in_order(
    steps: list[ModelStep], given: Collection[str], outputs: list[str]
) -> tuple[ModelStep, ...]:
    """The file's own order where that can run. Some optimizers leave nodes out of order."""
    producer: dict[str, int] = {}
    for at, step in enumerate(steps):
        for name in filter(None, step.outputs):
            if producer.setdefault(name, at) != at or name in given:
                raise ValueError(f"the tensor '{name}' is defined twice")
    for name in (*outputs, *(name for step in steps for name in step.reads)):
        if name not in producer and name not in given:
            raise ValueError(f"nothing computes the tensor '{name}'")
    sorter = TopologicalSorter(
        {at: [producer[x] for x in step.reads if x in producer] for at, step in enumerate(steps)}
    )
    try:
        sorter.prepare()
    except CycleError:
        raise ValueError("its nodes form a cycle") from None
    ready, ordered = list[int](), []
    while sorter.is_active():
        for at in sorter.get_ready():
            heapq.heappush(ready, at)
        sorter.done(first := heapq.heappop(ready))
        ordered.append(steps[first])
    return tuple(ordered)
