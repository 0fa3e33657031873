"""Finds the functions that C, C++ or CUDA source defines. The compiler does the real parsing."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ulpgate.approximations.errors import FormulaError

PREFERRED = "candidate"
_COMMENT_OR_TEXT = re.compile(
    r"""//[^\n]*|/\*.*?(?:\*/|\Z)|"(?:\\.|[^"\\\n])*"?|'(?:\\.\w*|[^'\\\n])'""", re.DOTALL
)
_DIRECTIVE = re.compile(r"(?m)^[ \t]*#(?:.*\\\r?\n)*.*")
ATTRIBUTE = re.compile(r"\b__\w+__\s*\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)|\[\[.*?\]\]")
_OPENS_SCOPE = re.compile(r"\b(?:namespace(?:\s+([\w:]+))?|extern)\s*$")
_HEAD = re.compile(r"\b(\w+)\s*\(((?:[^()]|\([^()]*\))*)\)\s*(?:noexcept\s*)?(?:->[^()]*)?$")
_NESTED = re.compile(r"<[^<>]*>|\([^()]*\)|\[[^][]*\]")


class Statement(NamedTuple):
    """A declaration or a definition at the level of a namespace, by its offsets."""

    start: int
    opening: int  # its brace or semicolon
    end: int
    scope: str  # such as `a::b::`


@dataclass(frozen=True)
class Definition:
    name: str
    scope: str
    specifiers: str  # all that comes before the name
    parameters: tuple[str, ...]
    body: str
    position: tuple[int, int]

    @property
    def parameter_names(self) -> tuple[str, ...]:
        declarators = (_flattened(text).partition("=")[0] for text in self.parameters)
        return tuple("".join(re.findall(r"\w+", text)[-1:]) for text in declarators)


def spaces(found: re.Match[str] | str) -> str:
    """As many spaces as there are characters, with the line ends kept, so that positions stay."""
    return re.sub(r"[^\n]", " ", found if isinstance(found, str) else found[0])


def without_comments(source: str) -> str:
    return _COMMENT_OR_TEXT.sub(lambda it: spaces(it) if it[0][0] == "/" else it[0], source)


def code_of(source: str) -> str:
    """The source with its comments, strings and directives blanked."""
    return _DIRECTIVE.sub(spaces, _COMMENT_OR_TEXT.sub(spaces, source))


def position_of(source: str, offset: int) -> tuple[int, int]:
    return source.count("\n", 0, offset) + 1, offset - source.rfind("\n", 0, offset)


def _flattened(text: str) -> str:
    count = 1
    while count:
        text, count = _NESTED.subn(spaces, text)
    return text


def split_list(listed: str) -> tuple[str, ...]:
    """Splits parameters at the commas that no bracket encloses."""
    items = (listed[slice(*it.span())].strip() for it in re.finditer("[^,]+", _flattened(listed)))
    return tuple(item for item in items if item not in ("", "void"))


def statements(code: str) -> Iterator[Statement]:
    depth = start = opening = 0
    scopes: list[str] = []
    for mark in re.finditer(r"[{};]", code):
        scope = mark[0] == "{" and not depth and _OPENS_SCOPE.search(code, start, mark.start())
        opening = opening if depth else mark.start()
        if scope:
            scopes.append(f"{scope[1]}::" if scope[1] else "")
        elif mark[0] == "}" and not depth:
            del scopes[-1:]
        elif depth := depth + {"{": 1, "}": -1, ";": 0}[mark[0]]:
            continue
        else:
            yield Statement(start, opening, mark.end(), "".join(scopes))
        start = mark.end()


def definitions(source: str) -> list[Definition]:
    """The functions outside classes. A class or an initializer is listed too, with no name."""
    code, found = code_of(source), []
    for start, opening, end, scope in statements(code):
        if code[opening] == "{":
            head = _HEAD.search(ATTRIBUTE.sub(spaces, code[start:opening]))
            name, listed, at = (head[1], head[2], head.start()) if head else ("", "", 0)
            before, body = code[start : start + at], code[opening:end]
            position = position_of(code, start + at)
            found.append(Definition(name, scope, before, split_list(listed), body, position))
    return found


def function_to_judge(
    eligible: Sequence[Definition], callers: Sequence[Definition], is_cuda: bool = False
) -> list[Definition]:
    """The overloads of the one named `candidate`, or else of the only one that no other calls.

    CUDA also passes functions to templates, and has `static` on helpers and others alike.
    """
    use = r"\w+" if is_cuda else r"\b(\w+)\s*(?:<[^<>()]*>\s*)?\("
    used = {name for one in callers for name in {*re.findall(use, one.body)} - {one.name}}
    unused = [one for one in eligible if one.name not in used]
    exported = [one for one in unused if is_cuda or "static" not in one.specifiers.split()]
    left = [one for one in eligible if one.name == PREFERRED] or exported or unused or [*eligible]
    if len(names := dict.fromkeys(one.scope + one.name for one in left)) != 1:
        choices = " or ".join(f"'{name}'" for name in list(names)[:5])
        raise FormulaError(f"the function to judge could be {choices}; name it `{PREFERRED}`")
    return left
