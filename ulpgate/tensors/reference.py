"""Runs PyTorch code with every floating operation in fp64, where a conversion changes no value.

Each tensor remembers the dtype that it would have had. The code is told that one, so its asserts,
`finfo` and bit views mean what they do in a real run.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from ulpgate.programs.torch.operators import eager_mode
from ulpgate.tensors.formats import Tensor, is_float

aten = torch.ops.aten
_WIDE = {torch.complex32: torch.complex128, torch.complex64: torch.complex128}
# Operators whose last result is of indices, each with the position of its `dim` and the default.
_SELECTING = {
    "argmax": (1, None), "argmin": (1, None), "max": (1, None), "min": (1, None), "topk": (2, -1),
    "sort": (1, -1), "kthvalue": (2, -1), "median": (1, None), "cummax": (1, -1), "cummin": (1, -1),
}  # fmt: skip
_KEEPING_INDICES = {
    "view", "_unsafe_view", "squeeze", "unsqueeze", "_to_copy", "clone", "detach", "alias", "slice",
    "select",
}  # fmt: skip
_ASKED = 2  # a dtype that is asked for outranks a tensor with axes, and that one with none
_DTYPE = torch.Tensor.dtype.__get__
_OPERATOR_WORK, _PRODUCTS_PER_WORK = 1000, 16


class Selection(NamedTuple):
    """What an integer tensor holds indices into."""

    values: Tensor
    dtype: Any  # that those values would have had
    dim: int
    are_distinct: bool


def widened(dtype: Any) -> Any:
    return torch.float64 if is_float(dtype) else _WIDE.get(dtype, dtype)


def selection_of(tensor: Tensor) -> Selection | None:
    return getattr(tensor, "_ulpgate_selection", None)


class Exact(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.work = 0  # about as many units as elements were computed
        self.has_undefined_integers = False  # NaN or an infinity was converted to one
        self._formats: dict[int, tuple[Tensor, Any]] = {}  # of the caller's tensors, by `id`
        self._twins: dict[int, tuple[Tensor, Tensor]] = {}  # of narrow ones that the code holds

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or else PyTorch imports its compiler, which takes seconds

    def declare(self, tensor: Tensor, dtype: Any) -> None:
        self._formats[id(tensor)] = tensor, dtype

    def format_of(self, tensor: Tensor) -> Any:
        known = self._formats.get(id(tensor))
        return known[1] if known else getattr(tensor, "_ulpgate_format", None) or tensor.dtype

    @contextmanager
    def running(self) -> Iterator[None]:
        with eager_mode(), _Formats(self), self:
            yield

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), keywords: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunction():
            return self.applied(operator, args, keywords or {})

    def _wide(self, value: Any, formats: list[tuple[int, Any]]) -> Any:
        if isinstance(value, torch.Tensor):
            if value.is_floating_point():
                formats.append((value.ndim > 0, self.format_of(value)))
            if value.dtype == (wide := widened(value.dtype)):
                return value
            if id(value) not in self._twins:
                self._twins[id(value)] = value, value.to(wide)
            return self._twins[id(value)][1]
        if isinstance(value, list | tuple) and value and not isinstance(value[0], int):
            return [self._wide(item, formats) for item in value]
        if isinstance(value, torch.dtype) and value.is_floating_point:
            formats.append((_ASKED, value))
        return widened(value) if isinstance(value, torch.dtype) else value

    def applied(self, operator: Any, args: Any, keywords: dict[str, Any]) -> Any:
        formats: list[tuple[int, Any]] = []
        given, name = args, operator._opname
        args = [self._wide(arg, formats) for arg in args]
        keywords = {key: self._wide(value, formats) for key, value in keywords.items()}
        if operator is aten.view.dtype:
            results = args[0].to(self.format_of(given[0])).view(given[1])
        elif name == "_scaled_mm":
            results = _scaled_product(*args, **keywords)
        else:
            args[2:] = [False] if name in ("_softmax", "_log_softmax") else args[2:]  # to fp32
            results = operator(*args, **keywords)
        if isinstance(results, torch.Tensor) and not formats and results.dtype == torch.float32:
            results = self._from_integers(operator, args, keywords, results)
            formats.append((True, torch.float32))
        self.work += _OPERATOR_WORK + _products(name, args, results) // _PRODUCTS_PER_WORK
        if isinstance(results, torch.Tensor):
            return self._result(results, formats, operator, given, keywords)
        if not isinstance(results, list | tuple):
            return results
        each = (self._result(one, formats, operator, given, keywords) for one in results)
        return type(results)(each)

    def _from_integers(self, operator: Any, args: Any, keywords: Any, narrow: Tensor) -> Tensor:
        """Again in fp64, where PyTorch chose its default dtype."""
        if operator is aten.view.dtype:
            return narrow
        if any(one.name == "dtype" and one.kwarg_only for one in operator._schema.arguments):
            return operator(*args, **keywords | {"dtype": torch.float64})
        if torch.Tag.pointwise in operator.tags:
            return operator(*(a.double() if torch.is_tensor(a) else a for a in args), **keywords)
        return narrow

    def _result(
        self, result: Any, formats: list[tuple[int, Any]], operator: Any, args: Any, keywords: Any
    ) -> Any:
        if not isinstance(result, torch.Tensor):
            return result
        name, first = operator._opname, args[0] if args else None
        self.work += 0 if operator.is_view else result.numel()
        if result.is_floating_point() or result.is_complex():
            dtype = (
                result.dtype if operator is aten.view.dtype else _promoted(formats, result.dtype)
            )
            result = result if result.dtype == (wide := widened(result.dtype)) else result.to(wide)
            if not operator._schema.is_mutable:
                result._ulpgate_format = dtype
        elif not isinstance(first, torch.Tensor):
            return result
        elif name in _SELECTING and result.dtype == torch.int64 and first.is_floating_point():
            result._ulpgate_selection = self._selection(name, args, keywords)
        elif name in _KEEPING_INDICES and (selection := selection_of(first)):
            result._ulpgate_selection = selection
        elif name == "_to_copy" and first.is_floating_point() and result.dtype != torch.bool:
            self.has_undefined_integers |= not first.isfinite().all()
        return result

    def _selection(self, name: str, args: Any, keywords: Any) -> Selection:
        values = self._wide(args[0], [])
        position, default = _SELECTING[name]
        dim = args[position] if len(args) > position else keywords.get("dim", default)
        values = values.flatten() if dim is None else values
        return Selection(
            values.clone(), self.format_of(args[0]), dim or 0, name in ("topk", "sort")
        )


def _promoted(formats: list[tuple[int, Any]], default: Any) -> Any:
    rank = max((rank for rank, _ in formats), default=0)
    dtypes = {dtype for own, dtype in formats if own == rank}
    if len(dtypes) > 1:
        return reduce(torch.promote_types, [one for one in dtypes if one.itemsize > 1], torch.half)
    return dtypes.pop() if dtypes else default


def _products(name: str, args: Any, results: Any) -> int:
    if name in ("mm", "bmm", "addmm", "baddbmm"):
        return int(results.numel() * args[1 + name.endswith(("addmm", "addbmm"))].shape[-2])
    if name == "convolution":
        return int(max(results.numel(), args[0].numel()) * math.prod(args[1].shape[1:]))
    if "attention" in name and "backward" not in name:
        return int(2 * args[0].numel() * args[1].shape[-2])
    return 0


def _scaled_product(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor = None, *rest: Any,
    **keywords: Any,
) -> Tensor:  # fmt: skip
    """`torch._scaled_mm` takes only fp8."""
    product = (a * scale_a) @ (b * scale_b)
    return product if bias is None else product + bias


class _Formats(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, exact: Exact) -> None:
        super().__init__()
        self._exact = exact

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        if function == _DTYPE:
            with torch._C.DisableTorchFunction():
                return self._exact.format_of(args[0])
        is_norm = function in (torch.rms_norm, torch.nn.functional.rms_norm)
        if is_norm and keywords.get("eps", [*args, None, None, None][3]) is None:
            # Its default is the epsilon of the format that it would compute in.
            dtype = torch.promote_types(self._exact.format_of(args[0]), torch.float32)
            args, keywords = args[:3], keywords | {"eps": torch.finfo(dtype).eps}
        return function(*args, **keywords)
