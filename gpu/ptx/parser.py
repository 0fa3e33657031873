"""Splits PTX text into functions, scopes and statements. The linker reads the statements."""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from ulpgate.gpu.ptx.kernel import TYPE_BITS, Immediate, KernelError, Location, Variable

NAME = r"[A-Za-z_$%][\w$]*"
_MAX_VARIABLE_BYTES = 1 << 22
_COMMENT = re.compile(r'("[^"\n]*")|//[^\n]*|/\*.*?(?:\*/|\Z)', re.DOTALL)
_INLINE_ASSEMBLY = re.compile(r"// begin inline asm.*?(?:// end inline asm|\Z)", re.DOTALL)
_ITEM = re.compile(
    rf"""\s*(?P<item>
        \.(?:version|address_size)\s+[\d.]+ | \.target\s+\w+(?:\s*,\s*\w+)*
      | \.section\b[^{{]*\{{[^}}]*\}} | \.file\b[^\n]* | (?P<loc>\.loc\b[^\n]*)
      | (?P<brace>[{{}}]) | (?P<label>{NAME})\s*:(?!:)
      | (?:\.\w+\s+){{0,3}}\.(?P<kind>entry|func)\b(?P<head>[^{{;]*)(?P<opens>[{{;])
      | (?P<statement>[^;]*);
    )""",
    re.VERBOSE,
)
_HEAD = re.compile(rf"\s*(?:\(([^)]*)\))?\s*({NAME})\s*(?:\(([^)]*)\))?(.*)", re.DOTALL)
_DECLARATION = re.compile(r"((?:\.\w+\s*(?:\d+\s*)?)+)(.*)", re.DOTALL)
_DECLARATOR = re.compile(rf"\s*({NAME})\s*(<\s*\d+\s*>)?((?:\[\s*\d*\s*\])*)\s*")


class Declared(NamedTuple):
    """A register, a parameter or a label."""

    space: str
    type: str = ""
    size: int = 0


@dataclass(eq=False)
class Scope:
    parent: Scope | None
    number: int
    names: dict[str, Declared | Variable] = field(default_factory=dict)

    def find(self, name: str) -> tuple[Scope, Declared | Variable] | None:
        """`%r<9>` declares `%r0` to `%r8`."""
        scope: Scope | None = self
        while scope:
            if found := scope.names.get(name) or scope.names.get(name.rstrip("0123456789") + "<>"):
                return scope, found
            scope = scope.parent
        return None


class Statement(NamedTuple):
    text: str  # a label's ends in a colon
    scope: Scope
    location: Location | None


@dataclass(eq=False)
class Function:
    name: str
    scope: Scope
    returns: list[str]
    parameters: list[str]
    directives: str
    statements: list[Statement] = field(default_factory=list)


@dataclass(eq=False)
class Module:
    scope: Scope = field(default_factory=lambda: Scope(None, 0))
    functions: dict[str, Function] = field(default_factory=dict)
    entries: list[str] = field(default_factory=list)


def parse(text: str, is_users: Callable[[str], bool] | None = None) -> Module:
    """Locations are in the source files that `is_users` accepts, or without it in the PTX."""
    # Inside inline assembly, LLVM's `.loc` counts the assembly's own lines on from the source's.
    text = _INLINE_ASSEMBLY.sub(lambda found: re.sub(r"\.loc\b.*", "", found[0]), text)
    text = _COMMENT.sub(lambda found: found[1] or " " + "\n" * found[0].count("\n"), text)
    text = text.lstrip("\ufeff").rstrip("\0 \t\r\n")
    files = dict(re.findall(r'\.file\s+(\d+)\s+"([^"]*)"', text))
    module, function = Module(), None
    scope, at, line, counted = module.scope, 0, 1, 0
    location: Location | None = None
    callers: dict[tuple[str, ...], Location | None] = {}
    while at < len(text):
        found = _ITEM.match(text, at)
        start = found.start("item") if found else len(text) - len(text[at:].lstrip())
        line, counted = line + text.count("\n", counted, start), start
        location = location if is_users else Location("", line)
        if not found or (not function and (found["brace"] or found["label"])):
            raise KernelError(f"this is not PTX: {text[start : start + 40]!r}", location)
        at = found.end()
        if found["loc"] and is_users:
            own, *inlined_at = re.findall(r"(\d+)\s+(\d+)\s+(\d+)", found["loc"])
            if is_users(files.get(own[0], "")):
                location = Location(files[own[0]], *map(int, own[1:])) if int(own[1]) else location
            elif inlined_at:
                location = callers.get(inlined_at[0], location)
            callers[own] = location
        elif found["opens"] == "{":
            scope = Scope(module.scope, at)
            function = _function(found["head"], scope, location)
            module.functions[function.name] = function
            module.entries += [function.name] if found["kind"] == "entry" else []
            location = None
        elif found["brace"]:
            scope = Scope(scope, at) if found["brace"] == "{" else scope.parent or scope
            function = None if scope is module.scope else function
        elif function and found["label"]:
            scope.names[found["label"]] = Declared("label")
            function.statements.append(Statement(found["label"] + ":", scope, location))
        elif (statement := found["statement"]) and statement.startswith("."):
            _declare(statement, scope, location)
        elif statement:
            if not function:
                raise KernelError(f"this is not PTX: {statement[:40]!r}", location)
            function.statements.append(Statement(statement, scope, location))
    if function:
        raise KernelError(f"the PTX ends inside `{function.name}`", location)
    return module


def _function(head: str, scope: Scope, location: Location | None) -> Function:
    if not (found := _HEAD.fullmatch(head)):
        raise KernelError(f"cannot read the function {head[:40]!r}", location)
    returns, parameters = (
        [name for item in (group or "").split(",") for name in _declare(item, scope, location)]
        for group in (found[1], found[3])
    )
    return Function(found[2], scope, returns, parameters, found[4])


def _declare(text: str, scope: Scope, location: Location | None) -> list[str]:
    """Other directives declare nothing here, so a use of what they name is refused."""
    found = _DECLARATION.match(text.strip())
    words = re.findall(r"\.(\w+)", found[1]) if found else []
    spaces = [
        word for word in words if word in ("reg", "param", "global", "const", "shared", "local")
    ]
    types = [word for word in words if word in TYPE_BITS]
    if not found or not spaces or not types or {"v2", "v4"} & set(words):
        return []
    declarators, _, initial = found[2].partition("=")
    names = []
    for declarator in declarators.split(","):
        if not (parts := _DECLARATOR.fullmatch(declarator)):
            raise KernelError(f"cannot read the declaration {text.strip()[:60]!r}", location)
        counts = [int(count or 0) for count in re.findall(r"\[\s*(\d*)", parts[3])]
        size = TYPE_BITS[types[0]] // 8 * math.prod(counts)
        names.append(name := parts[1] + ("<>" if parts[2] else ""))
        if spaces[0] in ("reg", "param"):
            scope.names[name] = Declared(spaces[0], types[0], size)
            continue
        data = _initial_bytes(initial, types[0])
        size = max(size, len(data or b""))
        if size > _MAX_VARIABLE_BYTES:
            raise KernelError(f"`{name}` has more than {_MAX_VARIABLE_BYTES:,} bytes", location)
        is_dynamic = spaces[0] == "shared" and "extern" in words
        scope.names[name] = Variable(name, spaces[0], None if is_dynamic else size, data)
    return names


def _initial_bytes(text: str, type: str) -> bytes | None:
    numbers = [immediate(item) for item in re.findall(r"[^\s,{}]+", text)]
    size = TYPE_BITS[type] // 8
    if None in numbers:
        return None
    return b"".join(code_of(item, type).to_bytes(size, "little") for item in numbers if item)


def immediate(text: str) -> Immediate | None:
    if found := re.fullmatch(r"0[fF]([0-9a-fA-F]{8})|0[dD]([0-9a-fA-F]{16})", text):
        return Immediate(int(found[1] or found[2], 16), 32 if found[1] else 64)
    if found := re.fullmatch(
        r"([-+]?)(0[xX][0-9a-fA-F]+|0[bB][01]+|0[0-7]*|[1-9]\d{0,20})U?", text
    ):
        is_octal = found[2].isdigit() and found[2].startswith("0")
        return Immediate(int(found[1] + found[2], 8 if is_octal else 0))
    is_decimal = re.fullmatch(r"[-+]?(\d+\.\d*|\.\d+|\d+(?=[eE]))([eE][-+]?\d+)?", text)
    return Immediate(float(text)) if is_decimal else None


def code_of(given: Immediate, type: str) -> int:
    """The bits that a literal has as an operand of a type."""
    number, bits = given.number, TYPE_BITS[type]
    if given.float_bits not in (0, bits):
        raw = int(number).to_bytes(given.float_bits // 8, "little")
        number = struct.unpack("<f" if given.float_bits == 32 else "<d", raw)[0]
    if isinstance(number, float) or (type in ("f32", "f64") and not given.float_bits):
        number = int.from_bytes(struct.pack(f"<{'efd'[bits // 32]}", number), "little")
    return int(number) % (1 << bits)
