"""Turns a case's inputs into a kernel's call, as a request's `launch` says."""

import ast
import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from ulpgate.approximations.errors import FormulaError, suggestion
from ulpgate.approximations.numbers.formats import Array, find_format, numpy_type
from ulpgate.candidates.planned import Interface
from ulpgate.gpu.ptx.kernel import Call, Kernel, Parameter, Pointer, Struct
from ulpgate.gpu.ptx.memory import may_update
from ulpgate.programs.cuda.signatures import DeclaredType
from ulpgate.programs.scanner import split_list
from ulpgate.schema.implementation import Launch
from ulpgate.schema.numbers import read_number
from ulpgate.sweep.blocks import Columns, size_of

RESULT, SCRATCH = "result", "scratch"
_FIELD = re.compile(r"(u?int(?:8|16|32|64)|float(?:16|32|64))\s*\((.*)\)")
_FIELDS = "write its fields in order with their types, as in {int64(n), float32(0.5)}"
_DEFAULT_BLOCK = 256
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: math.pow,
    ast.USub: operator.neg, ast.UAdd: operator.pos,
}  # fmt: skip
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "ceil": math.ceil, "floor": math.floor, "min": min, "max": max, "sqrt": math.sqrt,
    "rsqrt": lambda a: 1 / math.sqrt(a), "log2": math.log2, "cdiv": lambda a, b: -(-a // b),
    "next_power_of_2": lambda a: 1 << (math.ceil(a) - 1).bit_length(),
}  # fmt: skip


def number_of(given: float | str, sizes: Mapping[str, int]) -> float | Fraction:
    """A formula in the sizes is exact until a function makes it a float."""

    def value(node: ast.expr) -> Any:
        match node:
            case ast.Constant(int() | float() as number):
                return Fraction(number) if isinstance(number, int) else number
            case ast.Name(name) if name in sizes:
                return Fraction(sizes[name])
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](value(left), value(right))
            case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](value(operand))
            case ast.Call(ast.Name(name), operands, []) if name in _FUNCTIONS:
                return _FUNCTIONS[name](*map(value, operands))
        raise ValueError(f"it may use {', '.join(sizes)}, arithmetic and {', '.join(_FUNCTIONS)}")

    if not isinstance(given, str):
        return given
    try:
        return read_number({"true": 1, "false": 0}.get(given.strip().lower(), given))
    except ValueError:
        text = re.sub(r"(?<=[\d.])f\b", "", given.strip())
    try:
        return value(ast.parse(text, mode="eval").body)  # type: ignore[no-any-return]
    except (SyntaxError, ValueError, TypeError, ArithmeticError, RecursionError) as error:
        cause = error.msg if isinstance(error, SyntaxError) else error
        raise FormulaError(f"in `launch`, cannot work out '{given[:60]}': {cause}") from None


def _whole(given: float | str, sizes: Mapping[str, int], name: str) -> int:
    """A formula truncates, as C's division does."""
    number = number_of(given, sizes)
    if not -(2**64) < number < 2**64 or (isinstance(given, float) and number != int(number)):
        raise FormulaError(f"in `launch`, `{name}` must be an integer, not {given}")
    return int(number)


@dataclass(frozen=True)
class _Argument:
    name: str
    parameter: Parameter
    given: float | str
    element: Any  # NumPy's type, of a scalar or of what a pointer points to; None if unknown
    is_array: bool


class Binding:
    """`types` is what the compiler said of the parameters; PTX alone says less."""

    def __init__(
        self, kernel: Kernel, names: Sequence[str], types: Sequence[DeclaredType] | None,
        launch: Launch, interface: Interface, scratch_bytes: int = 0, may_accumulate: bool = False,
    ) -> None:  # fmt: skip
        self._kernel, self._launch, self._interface = kernel, launch, interface
        self._length = interface.length
        self._scratch_bytes = scratch_bytes or 8 * self._length  # for each row
        self.shared = set(interface.lone_rows)  # the variables of which it reads only one row
        names = list(names) if len(names) == len(kernel.parameters) else []
        names = names or [parameter.name for parameter in kernel.parameters]
        for key in launch.args.keys() - {*names, *map(str, range(len(names)))}:
            raise FormulaError(
                f"`launch.args` has '{key[:60]}', and the kernel takes ({', '.join(names)})"
                f"{suggestion(key, names)}"
            )
        self._arguments = [
            self._bound(name, parameter, types[parameter.position] if types else None)
            for name, parameter in zip(names, kernel.parameters, strict=True)
        ]
        self.pointers = frozenset(a.parameter.position for a in self._arguments if a.is_array)
        results = [argument for argument in self._arguments if self._is_result(argument)]
        if len(results) != 1:
            raise FormulaError(f'`launch.args` must give exactly one pointer "{RESULT}"')
        self._result = results[0]
        self._is_in_place = self._result.name in interface.variables
        if self._is_in_place and interface.lengths.get(self._result.name, 1) != interface.width:
            raise FormulaError(
                f"'{self._result.name}' is an input, and has no room for the results"
            )
        # Atomics add to what is there, so their results start at zero.
        self._accumulates = may_accumulate or may_update(
            kernel.instructions, self.pointers, self._result.parameter.position
        )
        self.threads = math.prod(self._block({"n": self._length, "rows": 1, "count": self._length}))

    @property
    def is_told_size(self) -> bool:
        """By an argument or its grid. The default grid for scalars tells only of whole blocks."""
        launch, has_rows = self._launch, bool(self._interface.lengths)
        scalars = [argument.given for argument in self._arguments if not argument.is_array]
        words = re.findall(r"\w+", str([*scalars, launch.grid, launch.block]))
        sizes = {"rows", "count"} if has_rows else {"rows", "count", "n"}
        return bool(sizes.intersection(words)) or (has_rows and launch.grid is None)

    def _is_result(self, argument: _Argument) -> bool:
        return argument.is_array and argument.given == RESULT

    def _bound(self, name: str, parameter: Parameter, declared: DeclaredType | None) -> _Argument:
        variables, args = self._interface.variables, self._launch.args
        given = args.get(
            name, args.get(str(parameter.position), name if name in variables else None)
        )
        if given is None:
            raise FormulaError(
                f"`launch.args` must say what '{name}' gets: a variable "
                f'({", ".join(variables)}), "{RESULT}", a number or a formula'
            )
        given = given.strip() if isinstance(given, str) else given
        if isinstance(given, str) and given.endswith("[0]") and given[:-3] in variables:
            self.shared.add(given := given[:-3])
        is_array = given in (*variables, RESULT, SCRATCH)
        is_pointer = declared.is_pointer if declared else is_array and parameter.size == 8
        if is_array and not is_pointer:
            raise FormulaError(f"'{name}' is no pointer, so it takes a number and not '{given}'")
        if is_pointer and not is_array and given not in (0, "0"):
            raise FormulaError(
                f"'{name}' is a pointer, so it takes a variable ({', '.join(variables)}), "
                f'"{RESULT}", "{SCRATCH}" or 0, and not {given!r}'
            )
        element = numpy_type(declared.element) if declared and declared.element else None
        size = np.dtype(element).itemsize if element and not is_pointer else parameter.size
        is_structure = parameter.size not in (1, 2, 4, 8) or size != parameter.size
        if is_structure and given not in (0, "0") and not str(given).startswith("{"):
            raise FormulaError(f"'{name}' is a structure of {parameter.size} bytes; {_FIELDS}")
        if is_array and given != SCRATCH:
            element = self._array_element(name, given == RESULT, element)
        return _Argument(
            name, parameter, given, element if is_array == is_pointer else np.int64, is_array
        )

    def _array_element(self, name: str, is_result: bool, element: Any) -> Any:
        interface = self._interface
        wanted = interface.output if is_result else interface.dtype
        if element is None:
            return wanted.storage
        kind = np.dtype(element)
        # bf16 and fp8 often travel as integers of their width.
        is_bits = kind.kind in "iu" and not wanted.is_integer and wanted.bits < 32
        if is_bits and kind.itemsize * 8 == wanted.bits and name != "ulpgate_results":
            return wanted.storage
        held = find_format(kind.name)
        is_wider = (
            held.holds(interface.dtype)
            if held and kind.itemsize < 8
            else kind.kind == "f" or interface.dtype.is_integer
        )
        if not is_wider and (not is_result or name in interface.variables):
            raise FormulaError(
                f"'{name}' points to {kind.name}, which cannot hold {interface.dtype.name}; "
                "set `dtype`"
            )
        return element

    def _block(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        default = self._kernel.required_block or (min(_DEFAULT_BLOCK, self._kernel.most_threads),)
        block = self._sizes(self._launch.block, sizes, "block") or default
        if min(block) < 1:
            raise FormulaError(f"in `launch`, a `block` of {block} holds no threads")
        return block

    def call(self, inputs: Columns, filler: int) -> tuple[Call, Array]:
        """Also the results' array, each byte of which starts as `filler`."""
        interface, launch = self._interface, self._launch
        rows = size_of(inputs)
        sizes = {
            "n": self._length if interface.lengths else rows,
            "rows": rows,
            "count": rows * self._length,
        }
        block = self._block(sizes)
        sizes["block"] = math.prod(block)
        grid = self._sizes(launch.grid, sizes, "grid")
        grid = grid or (rows if interface.lengths else -(-rows // sizes["block"]),)
        results = np.empty(rows * interface.width, self._result.element)
        results.view(np.uint8).fill(0 if self._accumulates else filler)
        if self._is_in_place:
            results = self._stored(inputs[self._result.name], self._result)
        arguments: list[Pointer | Struct | int] = []
        for argument in self._arguments:
            if not argument.is_array:
                arguments.append(self._bits(argument, sizes))
                continue
            if self._is_result(argument):
                array = results
            elif argument.given in inputs:
                values = inputs[argument.given]
                is_shared = argument.given in self.shared
                array = self._stored(values[:1] if is_shared else values, argument)
            else:
                array = np.zeros(rows * self._scratch_bytes, np.uint8)
            arguments.append(Pointer(f"`{argument.name}`", array))
        return Call(arguments, grid, block, _whole(launch.shared, sizes, "shared")), results

    @staticmethod
    def _stored(values: Array, argument: _Argument) -> Array:
        with np.errstate(all="ignore"):
            return np.array(values, argument.element, order="C").reshape(-1)

    @staticmethod
    def _sizes(given: Any, sizes: Mapping[str, int], name: str) -> tuple[int, ...]:
        listed = [] if given is None else given if isinstance(given, list) else [given]
        return tuple(_whole(item, sizes, name) for item in listed)

    @staticmethod
    def _structure(argument: _Argument, sizes: Mapping[str, int]) -> Struct:
        """Its fields are laid out as C does."""
        name, size = argument.name, argument.parameter.size
        fields = [_FIELD.fullmatch(item) for item in split_list(str(argument.given).strip("{}"))]
        if not fields or None in fields:
            raise FormulaError(f"cannot read '{name}'; {_FIELDS}")
        layout = np.dtype([("", field[1]) for field in fields if field], align=True)
        if layout.itemsize != size:
            raise FormulaError(f"'{name}' has {size} bytes, and these fields {layout.itemsize}")
        values = (
            float(number_of(it[2], sizes)) if "float" in it[1] else _whole(it[2], sizes, name)
            for it in fields
            if it
        )
        try:
            return Struct(np.array(tuple(values), layout).tobytes())
        except OverflowError as error:
            raise FormulaError(f"in '{name}', {error}") from None

    def _bits(self, argument: _Argument, sizes: Mapping[str, int]) -> Struct | int:
        given, type, size = argument.given, argument.parameter.type, argument.parameter.size
        if str(given).startswith("{"):
            return self._structure(argument, sizes)
        if type == "b8" and str(given) == "0":
            return Struct(bytes(size))
        number, element = number_of(given, sizes), argument.element
        if element is None and (type[0] == "f" or (type[0] == "b" and isinstance(number, float))):
            is_own = self._interface.dtype.bits == 8 * size and not self._interface.dtype.is_integer
            element = self._interface.dtype.storage if is_own else np.dtype(f"f{max(size, 2)}")
        if element is not None and np.dtype(element).kind not in "iu":
            target = find_format(np.dtype(element).name) if size < 8 else None
            rounded = target.round(float(number)) if target else np.float64(number)
            return int(rounded.astype(element).view(f"u{size}"))
        whole = _whole(given, sizes, argument.name)
        if not -(2 ** (8 * size - 1)) <= whole < 2 ** (8 * size):
            raise FormulaError(f"in `launch`, {whole} does not fit in `{argument.name}`")
        return whole % (1 << 8 * size)
