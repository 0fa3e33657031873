"""What the parser's parts share: the graph so far, the limits, and what an expression can be."""

import ast
import operator
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from typing import Any, NoReturn

from ulpgate.approximations.errors import FormulaError
from ulpgate.approximations.language.graph import ROW_OPERATIONS, GraphBuilder, Node
from ulpgate.approximations.language.names import FUNCTIONS, LIBRARIES, TORCH_METHODS
from ulpgate.approximations.language.source import Source, Syntax, exact_number
from ulpgate.approximations.numbers.compounds import COMPOUNDS
from ulpgate.approximations.numbers.operations import COMPARISONS, LOGIC, OPERATIONS

MAX_DEPTH = 200
MAX_OPERATIONS = 1_000
MAX_LIBRARY_CALLS = 100
MAX_TABLE = 1_024
_MAX_STEPS = 50_000  # expressions and statements read, with loops and calls unrolled
_MAX_TEXT = 300
_MAX_KNOWN_BITS = 8_192
# Enough to know, while parsing, a loop's bounds, an index, an axis or which branch is taken.
_FOLDS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", *COMPARISONS)},
    "div": operator.truediv, "mod": operator.mod, "floordiv": operator.floordiv,
    "and": lambda a, b: bool(a and b), "or": lambda a, b: bool(a or b), "not": operator.not_,
    "pow": lambda a, b: a**b if b.denominator == 1 and abs(b) <= 64 else None,
}  # fmt: skip


@dataclass(frozen=True)
class Dtype:
    """A format by name, or that of the term `like`."""

    name: str = ""
    like: int | None = None


@dataclass(frozen=True)
class Info:
    """What `finfo` gives."""

    dtype: Dtype


@dataclass(frozen=True)
class Shape:
    row: int


@dataclass(frozen=True)
class Imported:
    """A library, or something in it."""

    path: tuple[str, ...]

    @property
    def library(self) -> str | None:
        if self.path[:2] == ("nn", "functional"):
            return "torch"
        return "lax" if "lax" in self.path else LIBRARIES.get(self.path[0])


@dataclass(frozen=True)
class Function:
    name: str
    syntax: ast.FunctionDef | ast.Lambda
    scope: "Scope"


@dataclass(frozen=True)
class Unusable:
    """Harmless until it is used."""

    reason: str


# An int is a term: a node's place in the graph.
ParsedValue = (
    int
    | str
    | None
    | tuple["ParsedValue", ...]
    | Dtype
    | Info
    | Shape
    | Imported
    | Function
    | Unusable
)
Scope = dict[str, ParsedValue]


class Reader:
    def __init__(self, source: Source) -> None:
        self.source, self.built = source, GraphBuilder()
        self.variables: dict[str, int] = {}
        self.known: dict[int, Fraction] = {}
        self._lists: dict[ast.List, tuple[int, ...]] = {}
        self.cautions: list[str] = []
        self.doubles: dict[int, str] = {}  # constants that NumPy holds as float64, and why
        syntax = [node for statement in source.statements for node in ast.walk(statement)]
        self.libraries = _libraries(syntax)
        self.has_methods = self.has_macros = False
        self.is_c = source.is_c or any(map(_calls_c, syntax))
        self.depth = self._operations = self._library_calls = self._steps = 0
        # While one of our own definitions is read, the user's text that it stands for.
        self.site: tuple[str, tuple[int, int]] | None = None

    def locate(self, where: Syntax) -> tuple[str, tuple[int, int]]:
        if self.site:
            return self.site
        text = self.source.text(where)
        text = text if len(text) <= _MAX_TEXT else f"{text[:150]} ... {text[-140:]}"
        return text, self.source.position(where)

    def refuse(self, message: str, where: Syntax) -> NoReturn:
        raise FormulaError(message, self.locate(where)[1])

    def quoted(self, where: Syntax) -> str:
        return f"'{self.locate(where)[0][:60]}'"

    @contextmanager
    def standing_for(self, where: Syntax, definition: str) -> Iterator[ast.expr]:
        """Reads a definition of ours as if it were the text at `where`."""
        before = self.source, self.site, self.depth
        self.site, self.depth = self.locate(where), self.depth - 10
        self.source = _definition(definition)
        statement = self.source.statements[0]
        assert isinstance(statement, ast.Expr)
        try:
            yield statement.value
        finally:
            self.source, self.site, self.depth = before

    def count_step(self, where: Syntax, steps: int = 1) -> None:
        self._steps += steps
        if self._steps > _MAX_STEPS or self._operations > MAX_OPERATIONS:
            self.refuse(f"the formula is past the limit of {MAX_OPERATIONS:,} operations", where)

    def add(self, op: str, args: list[int], where: Syntax, **fields: Any) -> int:
        text, position = self.locate(where)
        term = self.built.add(Node(op, tuple(args), text, position), **fields)
        if op in _FOLDS and all(arg in self.known for arg in args):
            self._fold(term, _FOLDS[op], [self.known[arg] for arg in args])
        self._operations += bool(args) and term not in self.known
        self._library_calls += op in OPERATIONS and OPERATIONS[op].library
        self._library_calls += op in COMPOUNDS and COMPOUNDS[op].reduces
        if self._library_calls > MAX_LIBRARY_CALLS:
            self.refuse(f"the formula is past the limit of {MAX_LIBRARY_CALLS} functions", where)
        self.count_step(where)
        return term

    def _fold(self, term: int, form: Callable[..., Any], operands: list[Fraction]) -> None:
        try:
            value = Fraction(form(*operands))
        except (ZeroDivisionError, TypeError):
            return  # lowering says what is wrong with it, if it is used
        if (value.numerator * value.denominator).bit_length() < _MAX_KNOWN_BITS:
            self.known[term] = value

    def literal(self, value: Fraction | float, where: Syntax, text: str | None = None) -> int:
        """`text` is needed unless the user's text at `where` is this number."""
        spelling = {"text": text, "has_point": _has_point(text)} if text else {}
        term = self.add("literal", [], where, value=value, **spelling)
        if isinstance(value, Fraction):
            self.known[term] = value
        return term

    def number_list(self, node: ast.List) -> tuple[int, ...]:
        """A long list of plain numbers, read in one step. Any other list gives nothing."""
        if node not in self._lists:
            position, terms = self.locate(node)[1], []
            for text in self.source.plain_numbers(node) or ():
                size, sign = text.removeprefix("-"), -1 if text[0] == "-" else 1
                value = float(size) if size in ("inf", "nan") else exact_number(size, position)
                value = value * sign if value or sign > 0 else -0.0
                literal = Node("literal", (), text, position, value=value)
                terms.append(self.built.add(literal, has_point=_has_point(size)))
                if isinstance(value, Fraction):
                    self.known[terms[-1]] = value
            self._lists[node] = tuple(terms)
        return self._lists[node]

    def whole_number(self, value: int, where: Syntax) -> int:
        return self.literal(Fraction(value), where, str(value))

    def variable(self, name: str, where: Syntax) -> int:
        if name not in self.variables:
            self.variables[name] = self.add("variable", [], where, name=name, text=name)
        return self.variables[name]

    def integer(self, value: ParsedValue) -> int | None:
        """A value that is known already, if it is whole."""
        known = self.known.get(value) if isinstance(value, int) else None
        return int(known) if known is not None and known.denominator == 1 else None

    def is_written_whole(self, term: int) -> bool:
        """Whether it is a known whole number, made of literals that have no point."""
        if self.integer(term) is None:
            return False
        return not any(node.has_point for node in self.built.finish(term).nodes)

    def is_test(self, term: int) -> bool:
        return self.built.nodes[term].op in {*COMPARISONS, *LOGIC, "isnan", "isinf", "isfinite"}

    def term(self, value: ParsedValue, where: Syntax) -> int:
        """A value that must be a number or a row."""
        if isinstance(value, int):
            return value
        if isinstance(value, tuple) and value:
            self.count_step(where, len(value) // 16)
            if None not in (numbers := tuple(map(self._double, value))):
                return self.add("row", [], where, elements=numbers)
        if isinstance(value, Unusable):
            self.refuse(f"{self.quoted(where)} {value.reason}", where)
        hint = "; to make a row of values, write concat(a, b)" if isinstance(value, tuple) else ""
        self.refuse(f"{self.quoted(where)} is not a number{hint}", where)

    def _double(self, value: ParsedValue) -> float | None:
        """A number that is known already. A `Fraction` would have no -0, infinity or NaN."""
        if not isinstance(value, int):
            return None
        node = self.built.nodes[value]
        if node.op == "neg":
            return None if (size := self._double(node.args[0])) is None else -size
        if value in self.known:
            return float(self.known[value]) if abs(self.known[value]) < 2**1023 else None
        return float(node.value) if node.op == "literal" else None

    def is_reduced(self, term: int) -> bool:
        """Whether a term is one value for each row, whichever variables are rows."""
        nodes, reduced = self.built.finish(term).nodes, list[bool]()
        for node in nodes:
            reduces = node.op in ROW_OPERATIONS - _ROW_VALUED
            is_row = node.op in _ROW_VALUED or node.op == "variable"
            reduced.append(reduces or (not is_row and all(reduced[arg] for arg in node.args)))
        return reduced[-1]


_ROW_VALUED = {"concat", "row", "softmax", "log_softmax", "layer_norm", "rms_norm"}
_definition = cache(Source)


def _has_point(literal: str) -> bool:
    return bool(re.match(r"[\d_]*\.|[\d_]+e|0x[\da-f.]*p", literal, re.IGNORECASE))


def _calls_c(node: ast.AST) -> bool:
    """Such as `expf` or `__float_as_int`."""
    name = getattr(node.func, "id", "") if isinstance(node, ast.Call) else ""
    is_of_floats = name.endswith("f") and FUNCTIONS.get(name[:-1], "") in OPERATIONS
    return (is_of_floats and name not in FUNCTIONS) or name.startswith("__")


def _libraries(nodes: list[ast.AST]) -> set[str]:
    """Those that the text names, or whose own methods it calls."""
    owners = {getattr(node.value, "id", "") for node in nodes if isinstance(node, ast.Attribute)}
    for node in nodes:
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            owners.discard(node.id)
        if isinstance(node, ast.Call) and getattr(node.func, "attr", "") in TORCH_METHODS:
            owners.add("torch")
    return {LIBRARIES[name] for name in owners if name in LIBRARIES}
