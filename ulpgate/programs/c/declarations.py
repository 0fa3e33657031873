"""Finds the function to judge in preprocessed C, and the types that it takes."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from ulpgate.approximations.errors import FormulaError
from ulpgate.approximations.numbers.formats import numpy_type
from ulpgate.programs.scanner import ATTRIBUTE, PREFERRED, definitions, function_to_judge

SOURCE_NAME = "candidate.c"
RENAMED_MAIN = "ulpgate_unused_main"
_LINE_MARKER = re.compile(r'^# (\d+) "(.*)".*\n', re.MULTILINE)
_QUALIFIER = re.compile(r"_*(const|constexpr|volatile|register|restrict|static|inline|extern)_*")
# The first of these words that a type has decides it. The rest are NumPy's names for C's types.
_ELEMENTS = {
    "_Float16": "float16", "__fp16": "float16", "__bf16": "bfloat16", "_Float32": "single",
    "_Float64": "double", "long double": "longdouble", "double": "double", "float": "single",
    "char": "byte", "short": "short", "long": "longlong", "int": "intc", "unsigned": "intc",
    "_Bool": "byte", "bool": "byte",
}  # fmt: skip


@dataclass(frozen=True, eq=False)
class Declared:
    """A parameter, or a function's result. `element` is None for `void`."""

    name: str
    type: str  # as C spells it, without qualifiers or a pointer's star
    element: np.dtype[Any] | None
    is_vector: bool
    is_pointer: bool
    is_const: bool


@dataclass(frozen=True)
class Function:
    name: str
    parameters: tuple[Declared, ...]
    result: Declared
    neighbours: tuple[str, ...]  # every function that the source defines

    @property
    def slots(self) -> tuple[Declared, ...]:
        return *self.parameters, self.result


def find_function(preprocessed: str) -> Function:
    """The one named `candidate`, or else the only one that no other calls, `static` ones aside."""
    callers = [one for one in definitions(_own_lines(preprocessed)) if one.name != RENAMED_MAIN]
    eligible = [
        one
        for one in callers
        if one.name and not re.search(r"\b(template|constructor)\b", one.specifiers)
    ]
    if not eligible:
        raise FormulaError(
            "the source defines no function, or only templates; "
            "write one such as `float f(float x) { ... }`"
        )
    chosen, *overloads = function_to_judge(eligible, callers)
    name, typedefs = chosen.scope + chosen.name, _typedefs(preprocessed)
    try:
        if overloads:
            raise ValueError(f"it is overloaded; call one from a function named `{PREFERRED}`")
        parameters = [_declared(text, typedefs) for text in chosen.parameters]
        result = _declared(f"{ATTRIBUTE.sub(' ', chosen.specifiers)} result", typedefs)
        if result.is_pointer or any(parameter.element is None for parameter in parameters):
            raise ValueError("a pointer must be a parameter, and have a type")
    except ValueError as error:
        raise FormulaError(f"`{name}` cannot be called: {error}", (chosen.position[0], 1)) from None
    neighbours = dict.fromkeys(one.scope + one.name for one in eligible)
    return Function(name, tuple(parameters), result, tuple(neighbours))


def _own_lines(preprocessed: str) -> str:
    """The user's code without its headers, each line at its own number."""
    lines: dict[int, str] = {}
    _, *parts = _LINE_MARKER.split(preprocessed)
    for first, file, text in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        for number, line in enumerate(text.splitlines() if file == SOURCE_NAME else (), int(first)):
            lines[number] = lines.get(number, "") + line
    return "\n".join(lines.get(number + 1, "") for number in range(max(lines, default=0)))


def _typedefs(preprocessed: str) -> dict[str, str]:
    """What each name stands for. A vector's definition gains the word `vector`."""
    found = {}
    for text in re.findall(r"\btypedef\s([^;{}]*);", _LINE_MARKER.sub("", preprocessed)):
        *words, name = re.findall(r"\w+|[*\[]", ATTRIBUTE.sub(" ", text))
        found[name] = " ".join(words) + (" vector" if re.search("vector_(size|type)", text) else "")
    return found


def _declared(text: str, typedefs: dict[str, str]) -> Declared:
    *words, name = re.findall(r"[\w:]+", re.sub(r"\[.*\]|=.*", "", text)) or [""]
    spelled = " ".join(word for word in words if not _QUALIFIER.fullmatch(word))
    resolved = spelled.replace("std::", "")
    for _ in range(16):
        resolved = " ".join(typedefs.get(word, word) for word in resolved.split())
    # GCC builds Arm's vector types in, under names such as __Float32x4_t.
    resolved = re.sub(r"__Float(\d+)x\d+_t", r"_Float\1 vector", resolved)
    kind = next((kind for word, kind in _ELEMENTS.items() if f" {word} " in f" {resolved} "), None)
    stars = len(re.findall(r"[*\[]", text))
    if (kind is None and resolved != "void") or stars > 1 or re.search(r"\*|omplex", resolved):
        raise ValueError(
            f"`{' '.join(text.split())}` is not a number, a SIMD vector or a pointer to numbers; "
            f"wrap the function in one named `{PREFERRED}`"
        )
    prefix = "u" if "unsigned" in resolved.split() else ""
    element = np.dtype(numpy_type(prefix + kind)) if kind else None
    is_const = "const" in re.findall(r"\w+", text.partition("*")[0])
    return Declared(name, spelled, element, "vector" in resolved.split(), bool(stars), is_const)
