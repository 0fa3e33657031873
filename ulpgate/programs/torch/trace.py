"""Records the operators that a PyTorch function dispatches, as a parsed graph.

The function runs on real tensors that hold a few inputs. Views are not followed: each storage has
one term, and at each use its elements must stand where that term's do. A value that no formula
gives is an error only if the result needs it. Importing this imports PyTorch.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np
import torch
from torch._decomp import decomposition_table
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ulpgate.approximations.errors import FormulaError
from ulpgate.approximations.language.graph import Graph, GraphBuilder, Node, Options
from ulpgate.approximations.language.parser import MAX_OPERATIONS, parse
from ulpgate.approximations.language.rewrite import insert
from ulpgate.approximations.numbers.formats import Array, find_format
from ulpgate.cpu.environment import default_environment
from ulpgate.programs.torch.operators import (
    LONGEST_TEXT,
    Source,
    eager_mode,
    is_random,
    user_source,
)
from ulpgate.programs.torch.rules import (
    CONDITIONS,
    elementwise_formula,
    is_reduction,
    literal,
    reduction_formula,
    table_formula,
)

Tensor = Any
Arrange = Callable[[Array], Array]  # from a tensor's shape to a row for each input
# These hand a tensor's values to code that no dispatcher sees.
_EXITS = {"numpy", "tolist", "data_ptr", "untyped_storage", "storage", "__array__", "__dlpack__"}
_MOVES = "takes a part of a row, moves its elements, or mixes inputs"


@dataclass(frozen=True)
class _Held:
    """What a storage holds. `places` are its elements' offsets, a row for each input."""

    tensor: Tensor  # kept alive, so that its address is not used again
    term: int | FormulaError  # or why no formula gives it
    places: Array
    varies: bool  # with the inputs
    is_row: bool


def trace(
    call: Callable[[Mapping[str, Tensor]], Any],
    inputs: Mapping[str, Tensor],
    lengths: Mapping[str, int],
    shared: Collection[str] = (),
) -> Graph:
    """Raises `FormulaError`, with the position in the user's source where there is one.

    A `shared` variable is one row for all inputs.
    """
    recorder = _Recorder(inputs, lengths, shared)
    try:
        # A compiled function that meets a dispatch mode may fall back to eager mode for good.
        with eager_mode(), _ExitGuard(recorder), recorder:
            result = call(inputs)
    except Exception as error:
        raise recorder.failure or FormulaError(
            f"under the tracer it raised {error!r:.200}"
        ) from None
    if recorder.failure:  # the function caught it
        raise recorder.failure
    return recorder.graph(result)


class _ExitGuard(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, recorder: "_Recorder") -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _EXITS and self.recorder.any_varies(args):
            self.recorder.stop(func.__name__, "takes the values out of PyTorch")
        return func(*args, **kwargs or {})


class _Recorder(TorchDispatchMode):  # type: ignore[misc]
    def __init__(
        self, inputs: Mapping[str, Tensor], lengths: Mapping[str, int], shared: Collection[str]
    ) -> None:
        super().__init__()
        self.built, self.held = GraphBuilder(), dict[int, _Held]()
        self.failure: FormulaError | None = None
        self.decomposing: list[Source] = []
        self.conversions: dict[tuple[int, str], int] = {}
        self.site: Source = "", None
        first = next(tensor for name, tensor in inputs.items() if name not in shared)
        self.count, self.dtype = len(first), first.dtype
        for name, tensor in inputs.items():
            term = self.built.add(Node("variable", (), name, name=name))
            self.keep(tensor, term, name not in shared, name in lengths)
        self.variables = len(inputs)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or else PyTorch imports its compiler, which takes seconds

    def graph(self, result: Any) -> Graph:
        if not isinstance(result, torch.Tensor) or result.numel() % self.count:
            raise FormulaError("it does not return a tensor with a result for each input")
        self.site = "its result", None
        term, is_row = self.operand(result, lambda values: values.reshape(self.count, -1))
        if not is_row and result.numel() != self.count:
            self.fail("repeats one value along a row")
        # A variable that it ignores is still one of its parameters.
        whole = self.built.finish(self.built.add(Node("", (*range(self.variables), term))))
        nodes = whole.nodes[: max(whole.result.args[-1], self.variables - 1) + 1]
        if term < self.variables - 1:
            nodes += (Node("cast", (term,), nodes[term].text),)
        if sum(bool(node.args) for node in nodes) > MAX_OPERATIONS:
            raise FormulaError(f"it is past the limit of {MAX_OPERATIONS:,} operations")
        return Graph(nodes, Options(arithmetic="torch"))

    def error(self, cause: str) -> FormulaError:
        return FormulaError(f"`{self.site[0]}` {cause}", self.site[1])

    def fail(self, cause: str) -> NoReturn:
        raise self.error(cause)

    def stop(self, name: str, cause: str) -> NoReturn:
        """For what may steer the function itself, whatever becomes of the value."""
        text, position = user_source(whole_line=True)
        self.failure = self.failure or FormulaError(f"`{text or name}` {cause}", position)
        raise self.failure

    def any_varies(self, arguments: Any) -> bool:
        return any(held.varies for held in map(self.find, tree_leaves(arguments)) if held)

    def find(self, value: Any) -> _Held | None:
        is_dense = isinstance(value, torch.Tensor) and value.numel() and not value.is_sparse
        return self.held.get(value.untyped_storage().data_ptr()) if is_dense else None

    def keep(self, tensor: Tensor, term: int | FormulaError, varies: bool, is_row: bool) -> None:
        old, count = self.find(tensor), self.count if varies else 1
        if isinstance(term, int) and old and old.varies and old.places.size != tensor.numel():
            term = self.error("writes to a part of a tensor")
        if tensor.numel():
            places = _places(tensor).reshape(count if isinstance(term, int) else 1, -1)
            if old and old.varies and isinstance(term, FormulaError):
                places = old.places
            held = _Held(tensor, term, places, varies, is_row)
            self.held[tensor.untyped_storage().data_ptr()] = held

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # TorchScript comes here with the exit guard still on.
        with torch._C.DisableTorchFunction():
            return self.recorded(func, args, kwargs or {})

    def recorded(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        schema = func._schema
        # Autograd takes composite operators apart, but it is off here and in inference mode.
        with self:
            if (results := func.decompose(*args, **kwargs)) is not NotImplemented:
                return results
        name = schema.name.partition("::")[2]
        if func.is_view or torch.Tag.inplace_view in func.tags or name == "_unsafe_view":
            return func(*args, **kwargs)
        name = name if name.startswith("__") else name.removesuffix("_")
        arguments = {one.name: one.default_value for one in schema.arguments if not one.is_out}
        arguments |= dict(zip(arguments, args, strict=False))
        arguments |= {key: value for key, value in kwargs.items() if key in arguments}
        self.site = self.site_of(name, list(arguments.values()))
        if is_random(func, arguments):
            self.stop(name, "draws random numbers; for dropout, call .eval() on the module")
        takes_shape_only = name.startswith("new_") or name.endswith("_like")
        varies = self.any_varies(arguments) and not takes_shape_only
        if varies and torch.Tag.data_dependent_output in func.tags:
            self.stop(name, "lets Python act on the values; write a branch with torch.where")
        if varies and (results := self.masked(name, schema.is_mutable, *args)) is not None:
            return results
        is_lookup = name == "index" and all(map(_is_integer, args[1]))
        if varies and torch.Tag.dynamic_output_shape in func.tags and not is_lookup:
            self.stop(name, "picks elements out; write a branch with torch.where")
        # The operands are read first, since an operator may overwrite them.
        copies = [arg.clone() if isinstance(arg, torch.Tensor) else arg for arg in args[:1]]
        dry = {key: value.clone() for key, value in kwargs.items() if key not in arguments}
        first = next(iter(tree_leaves(func(*copies, *args[1:], **kwargs | dry))), None)
        term: int | FormulaError
        try:
            with default_environment():  # or a subnormal weight might be read as zero
                found = self.translated(schema.name, name, arguments, first, varies)
            if not found and varies and func in decomposition_table and len(self.decomposing) < 8:
                with self.inside():
                    return decomposition_table[func](*args, **kwargs)
            term, is_row = found or self.fail(f"uses {schema.name}, which no formula has")
        except FormulaError as error:
            term, is_row = error, False
        results = func(*args, **kwargs)
        for slot, result in enumerate(tree_leaves(results)):
            if slot and isinstance(term, int):
                term = self.error("gives an index, which no formula has")
            if isinstance(result, torch.Tensor):
                self.keep(result, term, varies, is_row)
        return results

    @contextmanager
    def inside(self) -> Iterator[None]:
        self.decomposing.append(self.site)
        try:
            with self:
                yield
        finally:
            self.site = self.decomposing.pop()

    def masked(self, name: str, in_place: bool, *args: Any) -> Tensor | None:
        """`y[mask] = f(x[mask])` as `where`: all elements are picked, and only some written."""
        if name not in ("index", "index_put") or any(args[3:]):
            return None
        target, (mask, *others) = args[:2]
        if others or getattr(mask, "dtype", None) != torch.bool or mask.shape != target.shape:
            return None
        if name == "index":
            is_varying = self.any_varies(mask)
            with self:
                return target.clone().flatten() if is_varying else None
        if (value := args[2]).numel() not in (1, target.numel()):
            return None
        with self:
            chosen = torch.where(
                mask, value.view(target.shape if value.numel() > 1 else ()), target
            )
            return target.copy_(chosen) if in_place else chosen

    def translated(
        self, operator: str, name: str, arguments: dict[str, Any], result: Any, varies: bool
    ) -> tuple[int, bool] | None:
        """The result's term, and whether it is a row."""
        if not isinstance(result, torch.Tensor) or not result.numel():
            return None
        if not operator.startswith(("aten::", "prims::")):
            return None  # someone's own `exp` is not known to be the function
        values, count = list(arguments.values()), self.count if varies else 1
        if varies and is_reduction(operator):
            dims = next((arguments[key] for key in ("dim", "dims") if key in arguments), None)
            dims = [dims] if isinstance(dims, int) else list(dims or range(values[0].ndim))
            if result.numel() != count:
                self.fail("does not reduce each whole row alone; give `length`, and use dim=-1")
            formula = reduction_formula(operator, arguments, values[0].numel() // count)
            last = list(range(-len(dims), 0))
            term, _ = self.applied(
                formula or "",
                {"a": values[0]},
                result.dtype,
                lambda array: np.moveaxis(array, dims, last).reshape(count, -1),
            )
            return term, False
        if varies and name == "cat" and math.prod(result.shape[: values[1]]) == count:
            parts = {f"a{slot}": part for slot, part in enumerate(values[0])}
            formula = f"concat({', '.join(parts)})"
            term, _ = self.applied(formula, parts, result.dtype, lambda a: a.reshape(count, -1))
            return term, True
        if varies and name == "index" and values[0].ndim == 1 and not self.any_varies(values[0]):
            formula, values = table_formula(values[0].tolist()), values[1]
        elif not (formula := elementwise_formula(name, arguments, result.dtype)):
            return None
        if result.numel() % count:
            self.fail(_MOVES)
        operands = {one: values["abc".index(one)] for one in self.parsed(formula).variables}
        return self.applied(
            formula,
            operands,
            result.dtype,
            lambda array: np.broadcast_to(array, result.shape).reshape(count, -1),
            CONDITIONS.get(name),
        )

    def applied(
        self,
        formula: str,
        operands: dict[str, Any],
        dtype: Any,
        arrange: Arrange,
        condition: str | None = None,
    ) -> tuple[int, bool]:
        """A formula of some operands, with the conversions that make its result a `dtype`."""
        terms, formats, is_row = {}, set(), False
        for name, value in operands.items():
            if not isinstance(value, torch.Tensor):
                terms[name] = self.spliced(literal(value))
                continue
            terms[name], has_rows = self.operand(value, arrange)
            is_row |= has_rows
            if name == condition:
                continue
            is_wider = value.dtype.is_floating_point and not _holds(dtype, value.dtype)
            if value.dtype != dtype != torch.bool and not is_wider:
                terms[name] = self.converted(terms[name], dtype)
            formats.add(value.dtype if is_wider else dtype)
        term = self.spliced(formula, terms)
        if dtype == torch.bool:
            is_copy = formula in operands and getattr(operands[formula], "dtype", 0) != dtype
            return self.spliced("a != 0", {"a": term}) if is_copy else term, is_row
        is_typed = formats == {dtype} and "fp64" not in formula
        return term if is_typed else self.converted(term, dtype), is_row

    def operand(self, tensor: Tensor, arrange: Arrange) -> tuple[int, bool]:
        held = self.find(tensor)
        if held and isinstance(held.term, FormulaError):
            if held.varies:
                raise held.term
        elif held and isinstance(held.term, int) and held.tensor.itemsize == tensor.itemsize:
            is_one_value = not held.varies and not held.is_row
            places = _places(tensor)
            if (
                np.isin(places, held.places).all()
                if is_one_value
                else _is_spread(held.places, arrange(places))
            ):
                return self.reinterpreted(held.term, held.tensor.dtype, tensor.dtype), held.is_row
        if held and held.varies:
            self.fail(_MOVES)
        if tensor.is_complex():
            self.fail("uses complex numbers")
        wide = torch.float64 if tensor.is_floating_point() else torch.int64
        values = arrange(tensor.detach().to("cpu", wide).numpy())
        codes = np.ascontiguousarray(values).view(np.int64)
        if (codes != codes[0]).any():
            self.fail("uses a tensor that differs from one input to the next, but not with it")
        if is_row := bool((codes != codes[0, 0]).any()):
            elements = tuple(map(float, values[0]))
            term = self.built.add(Node("row", (), "weights", self.site[1], elements=elements))
        else:
            term = self.spliced(literal(values[0, 0].item(), True))
        stored = self.dtype if tensor.dtype == torch.bool else tensor.dtype
        return self.converted(term, stored), is_row

    def reinterpreted(self, term: int, stored: Any, viewed: Any) -> int:
        if stored == viewed:
            return term
        term = self.spliced("bits(a)", {"a": term}) if stored.is_floating_point else term
        if not viewed.is_floating_point:
            return self.converted(term, viewed)
        return self.spliced(f"{self.format_name(viewed)}_from_bits(a)", {"a": term})

    def converted(self, term: int, dtype: Any) -> int:
        name = "cast" if dtype == self.dtype else self.format_name(dtype)
        if (term, name) not in self.conversions:
            is_repeat = (last := self.built.nodes[term]).op == "cast" and (
                last.name or "cast"
            ) == name
            new = term if is_repeat else self.spliced(f"{name}(a)", {"a": term})
            self.conversions[term, name] = new
        return self.conversions[term, name]

    def format_name(self, dtype: Any) -> str:
        if dtype == torch.float64:
            return "fp64"
        found = find_format(str(dtype))
        return found.name if found else self.fail(f"uses {dtype}, which no formula has")

    def parsed(self, formula: str) -> Graph:
        try:
            return parse(formula)
        except FormulaError as error:
            self.fail(f"has no formula: {error}")

    def spliced(self, formula: str, terms: Mapping[str, int] | None = None) -> int:
        """Operations take the text of the user's source. A number keeps its own."""
        (text, position), start = self.site, len(self.built.nodes)
        term = insert(self.built, self.parsed(formula), terms or {})[-1]
        for index, node in enumerate(self.built.nodes[start:], start):
            own = text if terms and node.args else node.text
            self.built.nodes[index] = replace(node, text=own, position=position)
        return term

    def site_of(self, name: str, values: list[Any]) -> Source:
        name = "to" if name in ("_to_copy", "convert_element_type") else name
        if self.decomposing:
            text, position = self.decomposing[0]
            return f"{name} in {text}", position
        text, position = user_source()
        if not text:
            terms = [held.term for held in map(self.find, values) if held]
            texts = [self.built.nodes[term].text for term in terms if isinstance(term, int)]
            text = f"{name}({', '.join(one if len(one) < 20 else '...' for one in texts)})"
        return text if len(text) <= LONGEST_TEXT else f"{text[:LONGEST_TEXT]} ...", position


def _is_integer(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.int32, torch.int64)


def _places(tensor: Tensor) -> Array:
    """Each element's offset in the storage."""
    axes = np.indices(tensor.shape, sparse=True)
    offsets = sum(axis * stride for axis, stride in zip(axes, tensor.stride(), strict=True))
    return np.asarray(offsets + tensor.storage_offset())


def _is_spread(own: Array, used: Array) -> bool:
    """Whether `used` is `own`, at most repeated for each input or along each row."""
    fits = all(size in (1, other) for size, other in zip(own.shape, used.shape, strict=True))
    return fits and bool((own == used).all())


def _holds(wide: Any, narrow: Any) -> bool:
    is_wider = wide.is_floating_point and wide.itemsize > narrow.itemsize
    return bool(wide == narrow or is_wider)
