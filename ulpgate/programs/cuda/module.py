"""`cuda_module`: the kernels of a file, by their C++ names, on the simulated device."""

import gc
import inspect
import operator
import os
import re
import shlex
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from ulpgate.approximations.errors import FormulaError
from ulpgate.approximations.numbers.formats import Array, find_format, numpy_type
from ulpgate.gpu.ptx.kernel import Parameter, Pointer
from ulpgate.io.includes import folders_of
from ulpgate.programs.cuda.launches import (
    Argument,
    Library,
    from_bytes,
    parameter_names,
    pointer_into,
)
from ulpgate.programs.cuda.nvcc import GENERATED, Unit, unit_of
from ulpgate.programs.cuda.signatures import (
    DeclaredType,
    KernelName,
    demangled,
    kernel_named,
    probed_entry,
    split_signature,
)
from ulpgate.programs.device import current_device, pointer_to
from ulpgate.schema.errors import RequestError

_Folder = str | os.PathLike[str]
_VECTOR = re.compile(r"(u?)(char|short|int|long|longlong|float|double)([1-4])")
_NUMPY_NAMES = {"char": "byte", "int": "intc", "long": "longlong", "float": "single"}
_USUAL_ALIAS = re.compile(r"\b(?:(?:at|torch)::(Half|BFloat16)|(half|nv_bfloat16))\b")


def cuda_module(
    path: _Folder, include: _Folder | Sequence[_Folder] = (), flags: str | Sequence[str] = ()
) -> "CudaModule":
    """Compiles a CUDA file where it stands. `include` has the folders of `-I`.

    `module["rms_norm<half>"][grid, block, shared](*arguments)` then simulates a launch. Raises
    `RequestError` with the compiler's first error.
    """
    words = shlex.split(flags) if isinstance(flags, str) else map(str, flags)
    return CudaModule(unit_of(path, words, folders_of(include)))


class _Entry(NamedTuple):
    library: Library
    symbol: str
    name: KernelName


class CudaModule:
    def __init__(self, unit: Unit) -> None:
        self._unit = unit
        self._variables: dict[str, Array] = {}
        self._library, self._entry = cache(self._compile), cache(self._find)
        self._library(current_device().arch, "")

    def __deepcopy__(self, memo: object) -> "CudaModule":
        return self

    def __getitem__(self, name: str) -> "CudaKernel":
        try:
            self._entry(current_device().arch, name)
        except FormulaError as error:
            raise RequestError(str(self._unit.path), str(error)) from None
        return CudaKernel(partial(self._launch, name))

    def _compile(self, arch: int, probe: str) -> tuple[Library, str]:
        ptx = self._unit.ptx(arch, after=probe)
        return Library(ptx, self._unit, self._variables), probe and probed_entry(ptx)

    def _find(self, arch: int, wanted: str) -> _Entry:
        """The file is compiled again only for a kernel that it does not have by that name."""
        name = kernel_named(wanted, self._unit.files.values())
        library, _ = self._library(arch, "")
        usual = _USUAL_ALIAS.sub(lambda it: f"c10::{it[1]}" if it[1] else f"__{it[2]}", str(name))
        tokens = r"\s*".join(map(re.escape, re.findall(r"\w+|\S", usual)))
        heads = {symbol: split_signature(demangled(symbol))[0] for symbol in library.entries}
        found = [symbol for symbol in heads if re.search(rf"(^|\s){tokens}$", heads[symbol])]
        if len(found) == 1:
            return _Entry(library, found[0], name)
        try:
            return _Entry(*self._library(arch, name.probe()), name)
        except RequestError as error:
            if error.field != GENERATED:
                raise
            cause = f"`{name}` cannot be launched: {error.cause}"
            instance = rf"\b{re.escape(name.name.partition('<')[0])}<.*"
            if like := re.findall(instance, "\n".join(heads.values())):
                cause += f"; the file has {', '.join(like[:4])}"
            raise RequestError(str(self._unit.path), cause) from None

    def _launch(self, wanted: str, shape: tuple[Any, ...], *given: Any) -> None:
        library, symbol, name = self._entry(current_device().arch, wanted)
        parameters = library.kernel(symbol).parameters
        names = parameter_names(name.definition, len(parameters))
        if (left := range(len(given), len(parameters))) and name.defaults.keys() >= set(left):
            given += tuple(name.defaults[position] for position in left)
        if len(given) != len(parameters):
            listed = ", ".join(names)
            raise TypeError(f"`{name}` takes {len(names)} arguments ({listed}), not {len(given)}")
        types: Sequence[DeclaredType | None] = split_signature(demangled(symbol))[1] or []
        types = types if len(types) == len(parameters) else [None] * len(parameters)
        library.launch(symbol, list(map(_argument, names, given, parameters, types)), *shape)


class CudaKernel:
    def __init__(self, launch: Callable[..., None]) -> None:
        self._launch = launch

    def __getitem__(self, shape: tuple[Any, ...]) -> Callable[..., None]:
        """The grid, the block and any dynamic shared memory in bytes. A stream may follow."""
        if not isinstance(shape, tuple) or not 2 <= len(shape) <= 4:
            raise TypeError("a kernel is launched as kernel[grid, block] or [grid, block, shared]")
        grid, block = (tuple(map(operator.index, np.atleast_1d(sizes))) for sizes in shape[:2])
        if max(len(grid), len(block)) > 3:
            raise TypeError("a grid and a block have at most three axes")
        return partial(self._launch, (grid, block, operator.index((*shape, 0)[2])))


def _argument(name: str, given: Any, parameter: Parameter, type: DeclaredType | None) -> Argument:
    """A kernel with C linkage, or a parameter of a dependent type, has only its type in PTX."""
    vector = type and not type.is_pointer and _VECTOR.fullmatch(type.name.replace("dim3", "uint3"))
    is_number = bool(type and type.element and not type.is_pointer and not vector)
    may_point = parameter.type[0] != "f" and parameter.size == 8 and not is_number and not vector
    is_record = isinstance(given, np.ndarray) and given.dtype.names and given.size == 1
    if is_record and not (type and type.is_pointer):
        given = given.reshape(-1)[0]
    if isinstance(given, np.ndarray) or hasattr(given, "untyped_storage"):
        if may_point:
            _check_elements(name, str(given.dtype).removeprefix("torch."), type)
            return pointer_to(name, given)
        if given.ndim:
            raise TypeError(f"`{name}` is no pointer, and was given an array")
        given = given.item()
    if given is None and may_point:
        return 0
    if vector and isinstance(given, tuple | list):
        data = np.array(given, vector[1] + _NUMPY_NAMES.get(vector[2], vector[2])).tobytes()
    elif isinstance(given, np.void | bytes):
        data = given if isinstance(given, bytes) else given.tobytes()
    elif type and type.is_pointer and not isinstance(given, int | np.integer):
        raise TypeError(f"`{name}` is a pointer, so it takes a tensor, an array or None")
    else:
        data = _number(name, given, parameter, type.element if type and is_number else None)
    if len(data) != parameter.size:
        raise TypeError(
            f"`{name}` has {parameter.size} bytes, and was given {len(data)}; "
            "a structure goes as a NumPy record, whose dtype is made with align=True"
        )
    return int.from_bytes(data, "little") if is_number else from_bytes(name, data, _living_array)


def _check_elements(name: str, given: str, type: DeclaredType | None) -> None:
    """Integers may carry a float's bits, and any array may be read as bytes."""
    if type and (wanted := type.element) and wanted != given and not wanted.endswith("int8"):
        are_floats = "float" in wanted and "float" in given
        is_other_width = re.findall(r"\d+", wanted)[:1] != re.findall(r"\d+", given)[:1]
        if are_floats or ("int" in wanted and "int" in given and is_other_width):
            raise TypeError(f"`{name}` points to {wanted}, and was given an array of {given}")


def _number(name: str, given: Any, parameter: Parameter, element: str | None) -> bytes:
    if not isinstance(given, int | float | np.generic):
        raise TypeError(f"`{name}` cannot take a {type(given).__name__}")
    if not element and parameter.type[0] == "f":
        element = f"float{8 * parameter.size}"
    if element and "float" in element:
        format = find_format(element) if parameter.size < 8 else None
        return np.array(format.round(given) if format else given, numpy_type(element)).tobytes()
    bits = 8 * parameter.size
    if parameter.type == "b8" and not element:
        if isinstance(given, np.generic):
            return given.tobytes()
        raise TypeError(f"`{name}` takes a NumPy record or scalar of {parameter.size} bytes")
    if (
        not isinstance(given, int | np.integer | np.bool)
        or not -(1 << bits - 1) <= int(given) < 1 << bits
    ):
        raise TypeError(f"`{name}` takes an integer of {bits} bits, and not {given!r}")
    return (int(given) % (1 << bits)).to_bytes(parameter.size, "little")


def _living_array(name: str, address: int) -> Pointer | None:
    """For an address in a record. The collector lists tensors, but not NumPy's arrays."""
    kinds = (np.ndarray, *([sys.modules["torch"].Tensor] if "torch" in sys.modules else []))

    def among(objects: Sequence[Any]) -> Pointer | None:
        arrays = []
        for one in objects:
            if issubclass(type(one), kinds):
                with suppress(RuntimeError, ValueError):  # it has no memory on the host
                    arrays.append(pointer_to(name, one).array)
        return pointer_into(name, address, arrays)

    frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
    nearby = [one for at in frames for one in (*at.f_locals.values(), *at.f_globals.values())]
    return among(nearby) or (among(gc.get_referents(*gc.get_objects())) if address >> 44 else None)
