"""Kernels by their C++ names, and the types of their parameters, which mangled names spell."""

import ast
import ctypes
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from ulpgate.approximations.errors import FormulaError, suggestion
from ulpgate.gpu.ptx.parser import Module
from ulpgate.programs.scanner import Definition, definitions, split_list

_SIGNATURE = "ulpgate_signature"
_TEMPLATE = f"template <class> __global__ void {_SIGNATURE}() {{}}"
# The file's macros are in force, so no name here is an ordinary one.
_VOID = (
    "template <class... ulpgate_types> "
    "auto ulpgate_void(void (*ulpgate_given)(ulpgate_types...)) -> decltype(ulpgate_given);"
)
_LITERALS = {"nullptr": "0", "NULL": "0", "false": "0", "true": "1"}
# NumPy's name for the elements of each C++ type. Any other is taken to hold the format's own bits.
_ELEMENTS = {
    "float": "float32", "float2": "float32", "float4": "float32", "double": "float64",
    "double2": "float64", "__half": "float16", "__half2": "float16", "__nv_bfloat16": "bfloat16",
    "__nv_bfloat162": "bfloat16", "__nv_fp8_e4m3": "float8_e4m3fn", "__nv_fp8_e5m2": "float8_e5m2",
    "c10::Half": "float16", "c10::BFloat16": "bfloat16", "c10::Float8_e4m3fn": "float8_e4m3fn",
    "c10::Float8_e5m2": "float8_e5m2", "bool": "uint8", "char": "int8", "signed char": "int8",
    "unsigned char": "uint8", "short": "int16", "unsigned short": "uint16", "int": "int32",
    "unsigned int": "uint32", "long": "int64", "long long": "int64", "unsigned long": "uint64",
    "unsigned long long": "uint64",
}  # fmt: skip


class DeclaredType(NamedTuple):
    element: str | None  # as NumPy names it
    is_pointer: bool
    name: str = ""  # of the type, or of what it points to


@cache
def demangled(symbol: str) -> str:
    demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    demangle.restype = ctypes.c_char_p
    text = demangle(symbol.encode(), None, None, None) if symbol.startswith("_Z") else None
    return text.decode().replace("(anonymous namespace)::", "") if text else symbol


def split_signature(text: str) -> tuple[str, list[DeclaredType] | None]:
    """What comes before the last list of parameters, and their types."""
    depth = 0
    for at in reversed(range(len(text) if text.endswith(")") else 0)):
        if not (depth := depth + (text[at] == ")") - (text[at] == "(")):
            return text[:at], [_declared(item) for item in split_list(text[at + 1 : -1])]
    return text, None


def _declared(text: str) -> DeclaredType:
    plain = re.sub(r" (const|volatile|restrict)\b", "", text)
    name = plain.removesuffix("*")
    return DeclaredType(_ELEMENTS.get(name), name != plain, name)


def declared_types(module: Module) -> list[DeclaredType] | None:
    """Of the parameters of the kernel that a probe names."""
    names = (demangled(entry) for entry in module.entries if _SIGNATURE in entry)
    return split_signature(next(names, "").removesuffix(">()").rstrip())[1]


@dataclass(frozen=True)
class KernelName:
    scope: str
    name: str  # with any template arguments, which may use other names of the scope
    definition: Definition | None = None

    def __str__(self) -> str:
        return self.scope + self.name

    @property
    def defaults(self) -> dict[int, Any]:
        """By position, those that are literals, such as `nullptr` or `make_uint3(0, 0, 0)`."""
        found = {}
        for position, declared in enumerate(self.definition.parameters if self.definition else ()):
            text = re.sub(r"^make_\w+|(?<=[\d.])f\b", "", declared.partition("=")[2].strip())
            with suppress(ValueError, SyntaxError):
                found[position] = ast.literal_eval(_LITERALS.get(text, text))
        return found

    def probe(self) -> str:
        """Text that instantiates the kernel, and spells its entry and its types in the PTX."""
        scope, type = self.scope.removesuffix("::"), f"decltype(&{self.name})"
        if self.definition and "template" not in self.definition.specifiers:
            type = f"decltype(ulpgate_void({self.name}))"  # a kernel may overload CUDA's `norm`
        addresses = (
            f"ulpgate_kernel[] = {{(void*)({type})&{self.name}, (void*)&{_SIGNATURE}<{type}>}}"
        )
        text = f'extern "C" {{ __device__ void* {addresses}; }}'
        text = f"namespace {scope} {{ {text} }}" if scope else text
        return f"{_TEMPLATE}\n{_VOID}\n{text}\n"

    def probe_for_nvrtc(self) -> str:
        """NVRTC takes no kernel's address, and names the entry itself."""
        return f"{_TEMPLATE}\ntemplate __global__ void {_SIGNATURE}<decltype(&{self})>();\n"


def probed_entry(ptx: str) -> str:
    entry = "".join(re.findall(r"ulpgate_kernel\[2\] = \{([\w$]+)", ptx))
    if f".entry {entry}(" not in ptx:
        raise FormulaError("only a `__global__` function can be launched")
    return entry


def kernels_in(sources: Iterable[str]) -> list[Definition]:
    found = (one for source in sources if "__global__" in source for one in definitions(source))
    return [one for one in found if "__global__" in one.specifiers]


def kernel_named(wanted: str, sources: Iterable[str]) -> KernelName:
    """Its namespaces may be left out, where that leaves one kernel."""
    sources = list(sources)
    kernels = kernels_in(sources)
    found = re.fullmatch(r"\s*(?:::)?((?:\w+::)*)(\w+)\s*(<[\w\s:,<>()&+*.-]*>)?\s*", wanted)
    if not found or not any(re.search(rf"\b{found[2]}\b|##", source) for source in sources):
        hint = suggestion(wanted.partition("<")[0], (one.name for one in kernels))
        raise FormulaError(f"the source has no kernel '{wanted[:60]}'{hint}")
    scope, name, arguments = found.groups("")
    scopes = {
        one.scope: one
        for one in kernels
        if one.name == name and f"::{one.scope}".endswith(f"::{scope}")
    }
    if scope not in scopes and len(scopes) > 1:
        choices = " or ".join(f"'{other}{name}'" for other in scopes)
        raise FormulaError(f"'{name}' could be {choices}")
    scope = scope if scope in scopes else next(iter(scopes), scope)
    overloads = {one.parameter_names for one in kernels if (one.scope, one.name) == (scope, name)}
    return KernelName(scope, name + arguments, scopes[scope] if len(overloads) == 1 else None)
