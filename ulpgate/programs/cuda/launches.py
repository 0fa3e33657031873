"""Launches of compiled PTX whose arguments are bytes, with the host's addresses among them."""

import re
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ulpgate.approximations.numbers.formats import Array
from ulpgate.gpu.ptx.fusing import without_fusing
from ulpgate.gpu.ptx.kernel import Call, Kernel, Location, Pointer, Struct, Variable
from ulpgate.gpu.ptx.linker import link
from ulpgate.gpu.ptx.parser import Module, parse
from ulpgate.programs.cuda.nvcc import Unit, nvcc_name
from ulpgate.programs.cuda.signatures import kernels_in
from ulpgate.programs.device import current_device
from ulpgate.programs.scanner import Definition

Argument = Pointer | Struct | int
# Given a name and an address, the array that holds the address, if any does.
Locate = Callable[[str, int], Pointer | None]
_HEAP = range(1 << 20, 1 << 48)  # where an array may lie
_MARK = re.compile(r"//.*|[{}]|(?<=\n);")
_ENTRY = re.compile(r"(?m)^(?:\.\w+ +)*\.entry +([\w$]+)")


class Library:
    """The PTX of one file. Its `__device__` and `__constant__` variables last as long as it."""

    def __init__(self, ptx: str, unit: Unit, variables: dict[str, Array]) -> None:
        self._ptx, self._unit, self._variables = ptx, unit, variables
        self._kernels: dict[str, Kernel] = {}
        self.entries: list[str] = list(dict.fromkeys(_ENTRY.findall(ptx)))

    def _parsed(self, entry: str) -> Module:
        """A file may have hundreds of kernels, and reading them all would take seconds."""
        kept, start = [], 0
        for head in _ENTRY.finditer(self._ptx):
            if head[1] != entry:
                kept.append(self._ptx[start : head.start()])
                start = _end_of_function(self._ptx, head.end())
        kept.append(self._ptx[start:])
        return parse("".join(kept), {str(path) for path in self._unit.files}.__contains__)

    @cached_property
    def variables(self) -> dict[str, Array]:
        for name, found in self._parsed("").scope.names.items():
            if isinstance(found, Variable) and found.space != "shared" and found.size:
                initial = (found.initial or b"").ljust(found.size, b"\0")
                self._variables.setdefault(name, np.frombuffer(bytearray(initial), np.uint8))
        return self._variables

    @cached_property
    def definitions(self) -> dict[str, Definition]:
        return {one.name: one for one in kernels_in(self._unit.files.values())}

    def kernel(self, entry: str) -> Kernel:
        if entry not in self._kernels:
            with current_device().faulting(self._line):
                kernel = link(self._parsed(entry), entry)
            self._kernels[entry] = kernel if self._unit.may_fuse else without_fusing(kernel)
        return self._kernels[entry]

    def launch(self, entry: str, arguments: Sequence[Argument], *shape: Any) -> None:
        """`shape` is the grid, the block and the bytes of dynamic shared memory."""
        gpu = current_device()
        gpu.record.compilers[f"{nvcc_name()} for sm_{gpu.arch}"] = None
        grid, block, shared = shape
        call = Call(arguments, grid, block, shared, self.variables)
        gpu.launch(self.kernel(entry), call, self._line)

    def _line(self, location: Location) -> str:
        """As it was compiled, since the file may have changed or gone."""
        lines = self._unit.files.get(Path(location.file), "").split("\n")
        return "".join(lines[location.line - 1 : location.line])


def _end_of_function(ptx: str, start: int) -> int:
    """Of its body, or of a declaration that has none."""
    depth = 0
    for mark in _MARK.finditer(ptx, start):
        depth += (mark[0] == "{") - (mark[0] == "}")
        if not depth and mark[0] in "};":
            return mark.end()
    return len(ptx)


def parameter_names(definition: Definition | None, count: int) -> Sequence[str]:
    names = definition.parameter_names if definition else ()
    return names if len(names) == count else [f"argument {at + 1}" for at in range(count)]


def from_bytes(name: str, data: bytes, locate: Locate) -> Argument:
    """The PTX does not say where a structure has pointers, so each aligned word may be one."""
    words = np.frombuffer(data, np.uint64, len(data) // 8).tolist() if len(data) % 8 == 0 else []
    pointers = {
        8 * at: pointer
        for at, word in enumerate(words)
        if word in _HEAP and (pointer := locate(f"{name}+{8 * at}" if at else name, word))
    }
    if len(data) == 8 and pointers:
        return pointers[0]
    return int.from_bytes(data, "little") if len(data) in (1, 2, 4, 8) else Struct(data, pointers)


def pointer_into(name: str, address: int, arrays: Sequence[Array]) -> Pointer | None:
    """An address just past an array belongs to it, unless another array starts there."""
    offsets = ((address - array.ctypes.data, array) for array in arrays)
    found = [Pointer(f"`{name}`", array, at) for at, array in offsets if 0 <= at <= array.nbytes]
    return min(
        found, key=lambda one: (one.offset == one.array.nbytes, -one.array.nbytes), default=None
    )
