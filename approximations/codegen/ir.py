"""The kernel IR and its builder.

A program runs once for each *block* of a launch. Inside, `each` is a parallel loop whose
iterations are the lanes, `repeat` is a serial loop and `when` guards code that few lanes need.
Every `each` ends in a barrier, after which what it stored in scratch memory may be read.

Instructions, by `op`:

| op | args | attr |
|---|---|---|
| const, block | | the number |
| add sub mul div fma sqrt abs neg floor trunc rint copysign | floats: IEEE, never fused | |
| add sub mul div rem and or xor shl shr | integers: wrapping, signed, `shr` arithmetic | |
| and or xor | booleans | |
| lt le eq ne | `ne` is true for NaN, the others false | |
| select | test, a, b | |
| convert | a; floats to integers truncate and must be in range | |
| bitcast | a | |
| half | an f32; the same rounded to fp16 by other means, for targets that cannot convert | |
| call | operands | a double function of C or CUDA, or a target's own text |
| load, store | index (, a load's stride or a store's value) | the buffer |
| wanted | | an output buffer: whether this launch asked for it |
| count, sum, max | a test, or a double (`max` starts at 0 and ignores NaN) | the statistic's name |
| each, repeat | count | `body` runs with `results[0]` as its index |
| when | test, *defaults | `results` are `yields` where the test holds, else the defaults |

Only the CPU has the following, which the PTX simulator needs:

| op | args | attr |
|---|---|---|
| lshr udiv urem | integers, taken as unsigned | |
| ctlz ctpop bitreverse | an integer: its leading zeros, its ones, its bits in reverse | |
| peek, poke | an i64 address (, value); it must be valid in every lane, on or off | the bytes |
| cycle | | `body` runs once, and again for as long as the uniform `yields[0]` holds |
| permute | where to start in the target and in the source, in their elements | a `Permutation` |
| launch | blocks, *arguments | another program, and this one's buffer for each of its own |
| view | a uniform i64 address | the buffer that starts there |
| argument | | which of the launch's, each a uniform i64 |
| address | | a buffer |
| read, write | a uniform i64 address (, a uniform value) | the bytes |
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

Type = Literal["f64", "f32", "i64", "i32", "bool"]
NUMPY_TYPES: dict[Type, Any] = {
    "f64": np.float64, "f32": np.float32, "i64": np.int64, "i32": np.int32, "bool": np.bool_,
}  # fmt: skip
_BIT_TWIN: dict[Type, Type] = {"f64": "i64", "i64": "f64", "f32": "i32", "i32": "f32"}
_EFFECTS = frozenset({"store", "poke", "write", "view", "permute", "launch", "count", "sum", "max"})
Shared = TypeVar("Shared")


class Shape(IntEnum):
    """How a value differs between lanes. A linear one rises by 1 from lane to lane."""

    UNIFORM = 0
    LINEAR = 1
    VARYING = 2


@dataclass(frozen=True)
class Buffer:
    """Outputs start as zeros. Each block has `size` elements of a scratch buffer to itself."""

    name: str
    type: Type
    role: Literal["input", "output", "scratch", "constant", "local", "view"]
    size: int = 0


class Permutation(NamedTuple):
    """Piece i of the target gets piece `indices[i]` of the source. They fill 128 bytes evenly."""

    target: Buffer
    source: Buffer
    bits: int  # of a piece
    indices: tuple[int, ...]


class Local(NamedTuple):
    """A uniform variable. A launched program keeps it in a register."""

    builder: Builder
    home: Buffer

    def get(self) -> Value:
        return self.builder.load(self.home, 0)

    def set(self, value: Operand) -> None:
        value = value if isinstance(value, Value) else self.builder.const(value, self.home.type)
        self.builder.store(self.home, self.builder.const(0, "i64"), value)


class Value:
    """One instruction and the value that it gives. Operators append to its builder."""

    def __init__(
        self, builder: Builder, op: str, type: Type, args: Sequence[Value], attr: Any, shape: Shape
    ) -> None:
        self.builder, self.op, self.type = builder, op, type
        self.args, self.attr, self.shape = list(args), attr, shape
        self.number = builder.next_number()
        self.body: list[Value] = []
        self.yields: list[Value] = []
        self.results: list[Value] = []

    def __bool__(self) -> bool:
        raise TypeError("a value has no truth until the program runs")

    def holds(self, constant: float) -> bool:
        """Whether this is known, while building, to be that constant."""
        return self.op == "const" and bool(self.attr == constant)

    def _with(self, op: str, *others: Operand) -> Value:
        return self.builder.apply(op, self, *others)

    # fmt: off
    def __add__(self, other: Operand) -> Value: return self._with("add", other)
    def __sub__(self, other: Operand) -> Value: return self._with("sub", other)
    def __mul__(self, other: Operand) -> Value: return self._with("mul", other)
    def __truediv__(self, other: Operand) -> Value: return self._with("div", other)
    def __mod__(self, other: Operand) -> Value: return self._with("rem", other)
    def __and__(self, other: Operand) -> Value: return self._with("and", other)
    def __or__(self, other: Operand) -> Value: return self._with("or", other)
    def __xor__(self, other: Operand) -> Value: return self._with("xor", other)
    def __lshift__(self, other: Operand) -> Value: return self._with("shl", other)
    def __rshift__(self, other: Operand) -> Value: return self._with("shr", other)
    def __lt__(self, other: Operand) -> Value: return self._with("lt", other)
    def __le__(self, other: Operand) -> Value: return self._with("le", other)
    def __gt__(self, other: Operand) -> Value: return self.builder.apply("lt", other, self)
    def __ge__(self, other: Operand) -> Value: return self.builder.apply("le", other, self)
    def __radd__(self, other: float) -> Value: return self + other
    def __rmul__(self, other: float) -> Value: return self * other
    def __rsub__(self, other: float) -> Value: return self.builder.apply("sub", other, self)
    def __rtruediv__(self, other: float) -> Value: return self.builder.apply("div", other, self)
    def __invert__(self) -> Value: return self ^ True
    def __abs__(self) -> Value: return self if self.op == "abs" else self._with("abs")
    def __neg__(self) -> Value: return self._with("neg") if self.type[0] == "f" else 0 - self
    def eq(self, other: Operand) -> Value: return self._with("eq", other)
    def ne(self, other: Operand) -> Value: return self._with("ne", other)
    def fma(self, times: Operand, plus: Operand) -> Value: return self._with("fma", times, plus)
    def copysign(self, sign: Value) -> Value: return self._with("copysign", sign)
    def sqrt(self) -> Value: return self._with("sqrt")
    def floor(self) -> Value: return self._with("floor")
    def trunc(self) -> Value: return self._with("trunc")
    def rint(self) -> Value: return self._with("rint")
    def is_nan(self) -> Value: return self.ne(self)
    def is_finite(self) -> Value: return abs(self) < np.inf
    def is_negative(self) -> Value: return self.bits() < 0
    # fmt: on

    def at_least(self, floor: Operand) -> Value:
        """The larger of the two; NaN in this value stays."""
        return (self < floor).select(floor, self)

    def at_most(self, ceiling: Operand) -> Value:
        return (self > ceiling).select(ceiling, self)

    def select(self, chosen: Operand, other: Operand) -> Value:
        a, b = self.builder.alike(chosen, other)
        if self.op == "const" or a is b:
            return a if a is b or self.attr else b
        return self.builder.emit("select", a.type, [self, a, b])

    def to(self, type: Type) -> Value:
        if type == self.type:
            return self
        if self.op == "const" and (type, self.type) == ("f64", "f32"):
            return self.builder.const(self.attr, type)
        return self.builder.emit("convert", type, [self])

    def bits(self) -> Value:
        """The same bits as an integer, or as a float."""
        return self.builder.emit("bitcast", _BIT_TWIN[self.type], [self])


Operand = Value | float


@dataclass(frozen=True, eq=False)
class Program:
    """`statistics` maps each name to count, sum or max; a launch gives a row per block."""

    body: list[Value]
    buffers: list[Buffer]
    statistics: dict[str, str]
    preamble: str = ""  # source that a target's own `call` texts rely on
    constants: dict[Buffer, Any] = field(default_factory=dict)  # arrays, compiled in
    is_brief: bool = False  # it runs for less time than optimising it would take
    arguments: int = 0


class Builder:
    def __init__(self) -> None:
        self._count = self._arguments = 0
        self._bodies: list[list[Value]] = [[]]
        self._known: list[dict[Any, Any]] = [{}]
        self._buffers: dict[str, Buffer] = {}
        self._statistics: dict[str, str] = {}
        self._constants: dict[Buffer, Any] = {}
        self.preamble = ""
        self.block = self.emit("block", "i64", [])

    def next_number(self) -> int:
        self._count += 1
        return self._count

    def shared(self, key: Any, make: Callable[[], Shared]) -> Shared:
        """Build something once for as long as it stays in scope."""
        for known in self._known:
            if key in known:
                found: Shared = known[key]
                return found
        made = self._known[-1][key] = make()
        return made

    def const(self, number: float, type: Type = "f64") -> Value:
        with np.errstate(over="ignore"):
            number = NUMPY_TYPES[type](number).item()
        made = self._known[0].get(key := ("const", type, repr(number)))
        if made is None:
            made = self._known[0][key] = Value(self, "const", type, [], number, Shape.UNIFORM)
        return made

    def alike(self, *operands: Operand) -> list[Value]:
        """Operands as values of one type; plain numbers take the type of the others."""
        type = next((item.type for item in operands if isinstance(item, Value)), None)
        type = type or ("bool" if isinstance(operands[0], bool) else "f64")
        values = [item if isinstance(item, Value) else self.const(item, type) for item in operands]
        assert all(value.type == type for value in values), [value.type for value in values]
        return values

    def _append(self, op: str, type: Type, args: Sequence[Value], attr: Any = None) -> Value:
        shapes = sorted(arg.shape for arg in args)
        shape = Shape.VARYING if any(shapes) else Shape.UNIFORM
        if op == "add" and shapes == [Shape.UNIFORM, Shape.LINEAR]:
            shape = Shape.LINEAR
        self._bodies[-1].append(value := Value(self, op, type, args, attr, shape))
        return value

    def emit(self, op: str, type: Type, args: Sequence[Value], attr: Any = None) -> Value:
        key = (op, type, attr, *(arg.number for arg in args))
        return self.shared(key, lambda: self._append(op, type, args, attr))

    def apply(self, op: str, *operands: Operand) -> Value:
        args = self.alike(*operands)
        simpler = _simplified(self, op, args)
        if simpler is not None:
            return simpler
        return self.emit(op, "bool" if op in ("lt", "le", "eq", "ne") else args[0].type, args)

    def call(self, name: str, *args: Value, type: Type = "f64") -> Value:
        return self.emit("call", type, args, name)

    def buffer(self, name: str, type: Type, role: Literal["input", "output"] = "input") -> Buffer:
        return self._buffers.setdefault(name, Buffer(name, type, role))

    def scratch(self, type: Type, size: int, key: str = "") -> Buffer:
        """A new one, unless there is one already with this key."""
        name = f"scratch{key or len(self._buffers)}"
        return self._buffers.setdefault(name, Buffer(name, type, "scratch", size))

    def variable(self, type: Type) -> Local:
        return Local(self, Buffer(f"local{self.next_number()}", type, "local", 1))

    def buffer_at(self, address: Value, type: Type) -> Buffer:
        """Host memory from a uniform address. A linear store touches a whole vector there."""
        view = Buffer(f"view{self.next_number()}", type, "view")
        self._append("view", type, [address], view)
        return view

    def address(self, buffer: Buffer) -> Value:
        return self.emit("address", "i64", [], buffer)

    def argument(self, position: int) -> Value:
        self._arguments = max(self._arguments, position + 1)
        return self.emit("argument", "i64", [], position)

    def read(self, address: Value, size: int) -> Value:
        """A uniform `peek`."""
        assert not address.shape
        return self._append("read", "i64" if size == 8 else "i32", [address], size)

    def write(self, address: Value, value: Operand, size: int) -> None:
        """A uniform `poke`, of a value's low bytes."""
        value = value if isinstance(value, Value) else self.const(value, "i64")
        assert address.shape == value.shape == Shape.UNIFORM
        self._append("write", value.type, [address, value.to("i64")], size)

    def constants(self, values: Any, type: Type) -> Buffer:
        """Read-only data that lives in the program, and so is no input of a launch."""
        array = np.ascontiguousarray(values, NUMPY_TYPES[type]).ravel()
        name = f"constants_{type}_{hashlib.sha256(array.tobytes()).hexdigest()[:16]}"
        self._constants[buffer := Buffer(name, type, "constant", array.size)] = array
        return buffer

    def load(self, buffer: Buffer, index: Value | int, stride: int = 0) -> Value:
        """A `stride` of 2 promises that a scratch index rises by 2 from lane to lane."""
        at = index if isinstance(index, Value) else self.const(index, "i64")
        build = self.emit if buffer.role in ("input", "constant") else self._append
        return build("load", buffer.type, [at, *[self.const(stride, "i64")] * bool(stride)], buffer)

    def store(self, buffer: Buffer, index: Value, value: Value) -> None:
        """At a linear index inside `each`; on the CPU, also a uniform value at a uniform index."""
        assert index.shape == Shape.LINEAR or not (index.shape or value.shape)
        assert value.type == buffer.type
        self._append("store", buffer.type, [index, value], buffer)

    def peek(self, address: Value, size: int) -> Value:
        """Fewer than four bytes are extended with zeros."""
        value = self._append("peek", "i64" if size == 8 else "i32", [address], size)
        value.shape = Shape.VARYING
        return value

    def poke(self, address: Value, value: Value, size: int) -> None:
        """Where lanes share an address, the last one's value stays."""
        assert value.type == ("i64" if size == 8 else "i32")
        self._append("poke", value.type, [address, value], size)

    def permute(self, order: Permutation, target_at: Value | int, source_at: Value | int) -> None:
        """Shuffles of whole vectors, which are many times as fast as a load at varying indices."""
        assert len(order.indices) * order.bits % 1024 == 0
        self._append("permute", "bool", self.alike(target_at, source_at, self.block)[:2], order)

    def launch(
        self,
        program: Program,
        blocks: Value | int,
        buffers: Mapping[str, Buffer],
        *arguments: Operand,
    ) -> None:
        """Runs a program that is compiled apart, and once, so that this one stays small.

        `buffers` has this program's buffer for each input and output of that one.
        """
        given = [
            self.scratch(own.type, own.size, f" {own}")
            if own.role == "scratch"
            else buffers[own.name]
            for own in program.buffers
        ]
        assert all(a.type == b.type for a, b in zip(given, program.buffers, strict=True))
        assert not program.statistics
        assert len(arguments) == program.arguments
        self._append(
            "launch", "bool", self.alike(self.block, blocks, *arguments)[1:], (program, given)
        )

    def output(self, name: str, index: Value, value: Value) -> None:
        """Store a value if the launch asks for this output."""
        buffer = self.buffer(name, value.type, "output")
        with self.when(self.emit("wanted", "bool", [], buffer)):
            self.store(buffer, index, value)

    def accumulate(self, kind: Literal["count", "sum", "max"], name: str, value: Value) -> None:
        """Only inside `each`. Lanes that a `when` has turned off add nothing."""
        self._statistics[name] = kind
        if not value.holds(0):
            self._append(kind, value.type, [value], name)

    @contextmanager
    def _region(self, op: str, args: Sequence[Value]) -> Iterator[Value]:
        region = self._append(op, "bool", args)
        self._bodies.append(region.body)
        self._known.append({})
        yield region
        self._bodies.pop()
        self._known.pop()

    @contextmanager
    def _loop(self, op: str, count: Value | int, shape: Shape) -> Iterator[Value]:
        limit = count if isinstance(count, Value) else self.const(count, "i64")
        with self._region(op, [limit]) as region:
            region.results = [Value(self, "result", "i64", [], None, shape)]
            yield region.results[0]

    def each(self, count: Value | int) -> Any:
        return self._loop("each", count, Shape.LINEAR)

    def repeat(self, count: Value | int) -> Any:
        return self._loop("repeat", count, Shape.UNIFORM)

    def when(self, test: Value) -> Any:
        return self._region("when", [test])

    def cycle(self, body: Callable[[], Value]) -> None:
        """`body()` builds the steps, and gives whether to run them again."""
        with self._region("cycle", []) as region:
            region.yields = [body()]

    @contextmanager
    def loop(self, test: Callable[[], Value]) -> Iterator[None]:
        """Runs for as long as the uniform `test()` holds before a turn."""
        with self.when(test()), self._region("cycle", []) as region:
            yield
            region.yields = [test()]

    def lazily(
        self, test: Value, compute: Callable[[], Sequence[Operand]], defaults: Sequence[Value]
    ) -> list[Value]:
        """`compute()` where the test holds, else the defaults; skipped if no lane needs it."""
        if test.holds(False):
            return list(defaults)
        with self._region("when", [test, *defaults]) as region:
            pairs = zip(compute(), defaults, strict=True)
            region.yields = [self.alike(computed, default)[0] for computed, default in pairs]
        varies = any(value.shape for value in (*region.args, *region.yields))
        shape = Shape.VARYING if varies else Shape.UNIFORM
        region.results = [Value(self, "result", item.type, [], None, shape) for item in defaults]
        return list(region.results)

    def finish(self) -> Program:
        body = _without_dead_code(self._bodies[0], set())
        buffers = list(self._buffers.values())
        return Program(
            body,
            buffers,
            self._statistics,
            self.preamble,
            self._constants,
            arguments=self._arguments,
        )


_FOLDS: dict[str, Callable[..., Any]] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative, "abs": np.abs,
    "lt": np.less, "le": np.less_equal, "eq": np.equal, "ne": np.not_equal, "xor": np.bitwise_xor,
}  # fmt: skip


def _simplified(builder: Builder, op: str, args: list[Value]) -> Value | None:
    """Only rules that hold for NaN and for both zeros."""
    first = args[0]
    if op in _FOLDS and all(arg.op == "const" for arg in args):
        with np.errstate(all="ignore"):
            folded = _FOLDS[op](*(NUMPY_TYPES[arg.type](arg.attr) for arg in args))
        return builder.const(folded, "bool" if folded.dtype == np.bool_ else first.type)
    if op in ("and", "or") and first.type == "bool":
        for one, other in (args, args[::-1]):
            if one.op == "const" or one is other:
                return other if one is other or one.attr == (op == "and") else one
    if op == "mul" and (first.holds(1) or args[1].holds(1)):
        return args[1] if first.holds(1) else first
    is_flag = first.op == "select" and first.args[1].holds(1) and first.args[2].holds(0)
    return first.args[0] if op == "ne" and is_flag and args[1].holds(0) else None


def _without_dead_code(body: list[Value], live: set[int]) -> list[Value]:
    kept = []
    for value in reversed(body):
        if value.op == "when":
            used = [slot for slot, result in enumerate(value.results) if result.number in live]
            value.args[1:] = [value.args[1 + slot] for slot in used]
            value.yields = [value.yields[slot] for slot in used]
            value.results = [value.results[slot] for slot in used]
        live.update(item.number for item in value.yields)
        value.body = _without_dead_code(value.body, live) if value.body else []
        if value.op in _EFFECTS or value.body or value.yields or value.number in live:
            live.update(arg.number for arg in value.args)
            kept.append(value)
    return kept[::-1]
