"""Pasted text made into Python syntax, keeping every position for error messages."""

import ast
import re
import warnings
from fractions import Fraction

from ulpgate.approximations.errors import FormulaError
from ulpgate.approximations.language.names import AS_CODE

MAX_CHARACTERS = 20_000
MAX_WITH_LISTS = 1_000_000  # counting long lists of plain numbers, such as weights
LONG_LIST = 64
MAX_BRACKETS = 100
MAX_DIGITS = 1_000  # of a literal, and of a constant's decimal exponent

Syntax = ast.expr | ast.stmt
_TYPOGRAPHY = str.maketrans(
    "\u2212\u2013\u00d7\u00b7\u22c5\u00f7\u00a0\u2009\u202f\u200b\ufeff\u201c\u201d\u2018\u2019",
    "--***/     \"\"''",
)
# A Markdown fence, and the prompts of Python's shell.
_FRAMING = re.compile(r"(?m)^ *+(?:```\w*\r?$|>>> |\.\.\. )")
_HEX_FLOAT = re.compile(r"\b0[xX][0-9a-fA-F]*\.?[0-9a-fA-F]*[pP][-+]?\d+")
_FLOAT_SUFFIX = re.compile(r"(?<![\w.])((?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)[fF]\b")
_INTEGER_SUFFIX = re.compile(r"(?<![\w.])(\d+|0[xX][0-9a-fA-F]+)([uU][lL]{0,2}|[lL]{1,2})\b")
_DOUBLE = re.compile(
    r"(?<![\w.])(?:(?:\d+\.\d*|\.\d+)(?:[eE][-+]?\d+)?|\d+[eE][-+]?\d+|M_[A-Z0-9_]+)(?![\w.])"
)
_DECIMAL = r"(?:\d++\.?\d*+|\.\d++)(?:[eE][-+]?\d++)?"
_PLAIN = rf"\s*+-?(?:inf|nan|0x[0-9a-fA-F]++(?:\.?[0-9a-fA-F]*+p[-+]?\d++)?|{_DECIMAL})\s*+"
NUMBER_LIST = re.compile(rf"\[{_PLAIN}(?:,{_PLAIN}){{{LONG_LIST - 1},}}+,?\s*\]")
_STATIC_CAST = re.compile(r"static_cast<(float|double|half|int)>")
_BLOCK = re.compile(r"(def|class|if|elif|else|for|while|with|try)\b")
_C_TYPE = r"(?:float|double|half|void|int|unsigned|auto|const|u?int\d+_t|__\w+|float\d\w*)"
_C_SOURCE = re.compile(
    rf"\b{_C_TYPE}[ *&]+\w+ *[(=;,)]|\({_C_TYPE}\) *[\w(]|\) *\{{|/\*|\w::\w|>::"
)
_HINTS = (
    ("?", f"write 'a if condition else b' or where(condition, a, b), or {AS_CODE}"),
    ("&&", "write 'and'"),
    ("||", "write 'or'"),
    ("\u00b2", "write **2"),
    ("\u00b3", "write **3"),
    ("//", "as a comment write '#'"),
)


class Source:
    """A formula's text and its syntax tree. `is_c` says that it has C's way of writing numbers."""

    def __init__(self, text: str) -> None:
        if len(text) > MAX_WITH_LISTS:
            raise FormulaError(f"{len(text):,} characters is past the limit of {MAX_WITH_LISTS:,}")
        if len(NUMBER_LIST.sub("", text)) > MAX_CHARACTERS:
            raise FormulaError(f"{len(text):,} characters is past the limit of {MAX_CHARACTERS:,}")
        if re.search("[\ud800-\udfff]", text):
            raise FormulaError("the formula holds a character that is not text")
        text = _FRAMING.sub(lambda found: " " * len(found[0]), text.translate(_TYPOGRAPHY))
        lines = [line.partition("#")[0] for line in text.splitlines()]
        _check_brackets(lines)
        self._indents = _indents(lines)
        self._lines = [line[indent:] for line, indent in zip(lines, self._indents, strict=True)]
        self._encoded = [line.encode() for line in self._lines]
        plain = _HEX_FLOAT.sub(lambda found: "0" * len(found[0]), "\n".join(self._lines))
        code = _FLOAT_SUFFIX.sub(
            r"\1 ", _STATIC_CAST.sub(_as_call, plain).replace("std::", "std .")
        )
        code = _INTEGER_SUFFIX.sub(lambda found: found[1].ljust(len(found[0])), code)
        self.is_c = code != plain
        self.statements = self._parse(code)

    def _parse(self, code: str) -> list[ast.stmt]:
        try:
            with warnings.catch_warnings(action="ignore"):
                return ast.parse(code).body
        except SyntaxError as error:
            row = min(error.lineno or 1, len(self._lines)) - 1
            line, message = self._lines[row], error.msg
            hint = next((f"; for '{mark}' {advice}" for mark, advice in _HINTS if mark in line), "")
            if _C_SOURCE.search(code):
                message, hint = "this is C or CUDA, and a formula is Python", f"; {AS_CODE}"
            elif "decimal literal" in message:
                hint = "; a product needs its '*'"
            elif re.search(r"!(?!=)", line):
                hint = hint or "; for '!' write 'not'"
            column = (error.offset or 1) + self._indents[row]
            raise FormulaError(f"{message}{hint}", (row + 1, column)) from None
        except (RecursionError, MemoryError):
            raise FormulaError("the formula is nested too deeply") from None
        except ValueError:
            raise FormulaError("the formula holds a character that is not text") from None

    def plain_numbers(self, node: ast.List) -> list[str] | None:
        """The entries of a long list that has only numbers."""
        if len(node.elts) < LONG_LIST or not NUMBER_LIST.fullmatch(text := self.text(node)):
            return None
        return text[1:-1].replace(",", " ").split()

    def starts_line_with_sign(self, node: ast.expr) -> bool:
        return self._lines[node.lineno - 1].lstrip().startswith(("+", "-"))

    def uses_as_type(self, name: str) -> bool:
        """As in `(float) -x` or `convert<float>(x)`, which Python would read as arithmetic."""
        if not re.fullmatch(_C_TYPE, name):
            return False
        pattern = rf"(?<![\w)\]])\({name}\) *[-+*&]|\w<{name}>"
        return bool(re.search(pattern, "\n".join(self._lines)))

    def first_double(self) -> str | None:
        """A constant that C would take as a double."""
        found = _DOUBLE.search(_HEX_FLOAT.sub("0", "\n".join(self._lines)))
        return found[0] if found else None

    def position(self, node: Syntax) -> tuple[int, int]:
        row, column = node.lineno - 1, node.col_offset
        if not self._lines[row].isascii():
            column = len(self._encoded[row][:column].decode())
        return node.lineno, column + self._indents[row] + 1

    def position_after(self, node: ast.expr, mark: str) -> tuple[int, int]:
        """Where an operator stands, given its left operand."""
        row = (node.end_lineno or node.lineno) - 1
        found = self._lines[row].find(mark, node.end_col_offset)
        return (row + 1, found + self._indents[row] + 1) if found >= 0 else self.position(node)

    def text(self, node: Syntax) -> str:
        lines = self._encoded[node.lineno - 1 : node.end_lineno]
        lines[0] = lines[0][node.col_offset : None if lines[1:] else node.end_col_offset]
        lines[1:] = [*lines[1:-1], lines[-1][: node.end_col_offset]] if lines[1:] else []
        return " ".join(line.decode().strip(" \t\\") for line in lines)


def exact_number(text: str, position: tuple[int, int]) -> Fraction:
    """A literal's exact value."""
    text = text.replace("_", "").lower()
    is_hex = text.startswith("0x")
    digits, _, exponent = text.removeprefix("0x").partition("p" if is_hex else "e")
    whole, _, fraction = digits.partition(".")
    if len(whole.lstrip("0") + fraction) > MAX_DIGITS or abs(float(exponent or 0)) > MAX_DIGITS:
        raise FormulaError(
            f"a number's digits and exponent are limited to {MAX_DIGITS:,}", position
        )
    if text[:2] in ("0o", "0b"):
        return Fraction(int(text, 0))
    power = int(float(exponent or 0)) - len(fraction) * (4 if is_hex else 1)
    mantissa = int((whole + fraction).lstrip("0") or "0", 16 if is_hex else 10)
    return mantissa * Fraction(2 if is_hex else 10) ** power


def _as_call(cast: re.Match[str]) -> str:
    return cast[1].ljust(len(cast[0]))


def _check_brackets(lines: list[str]) -> None:
    depth = 0
    for row, line in enumerate(lines, 1):
        for column, character in enumerate(line, 1):
            depth += (character in "([{") - (character in ")]}")
            if depth > MAX_BRACKETS:
                message = f"brackets are nested past the limit of {MAX_BRACKETS}"
                raise FormulaError(message, (row, column))


def _indents(lines: list[str]) -> list[int]:
    """What to cut from each line: all of its indentation, except inside a block."""
    cuts, outer, depth = [], None, 0
    for line in lines:
        code = line.lstrip()
        indent = len(line) - len(code)
        if outer is not None and code and indent <= outer and not depth:
            outer = None
        if outer is None and not depth and _BLOCK.match(code):
            outer = indent
        cuts.append(indent if outer is None else min(outer, indent))
        depth = max(0, depth + sum(map(code.count, "([{")) - sum(map(code.count, ")]}")))
    return cuts
