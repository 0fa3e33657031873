"""Python expressions, other than calls, as nodes of the graph."""

import ast
import math
import re
from fractions import Fraction
from functools import reduce

from ulpgate.approximations.errors import suggestion
from ulpgate.approximations.language.names import (
    ARRAY_LIBRARIES,
    AS_CODE,
    AS_PROGRAM,
    CONSTANTS,
    LIBRARIES,
    LIBRARY_CONSTANTS,
)
from ulpgate.approximations.language.reader import (
    MAX_DEPTH,
    MAX_TABLE,
    Dtype,
    Function,
    Imported,
    Info,
    ParsedValue,
    Reader,
    Scope,
    Shape,
    Unusable,
)
from ulpgate.approximations.language.source import Syntax, exact_number
from ulpgate.approximations.numbers.formats import FP32, NAMED, find_format
from ulpgate.approximations.numbers.operations import OPERATIONS

_OPERATORS: dict[type, str] = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.Pow: "pow",
    ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq", ast.NotEq: "ne",
    ast.And: "and", ast.Or: "or", ast.Not: "not", ast.USub: "neg", ast.Invert: "invert",
    ast.BitAnd: "bit_and", ast.BitOr: "bit_or", ast.BitXor: "bit_xor", ast.LShift: "shl",
    ast.RShift: "shr", ast.Mod: "mod", ast.FloorDiv: "floordiv",
}  # fmt: skip
_ON_TESTS = {"bit_and": "and", "bit_or": "or", "bit_xor": "ne", "invert": "not"}
_MARKS = {"bit_xor": "^", "mod": "%", "floordiv": "//"}  # often meant as something else


class Expressions(Reader):
    def call(self, node: ast.Call, scope: Scope) -> ParsedValue:
        raise NotImplementedError

    def bind(self, target: ast.expr, value: ParsedValue, scope: Scope) -> None:
        raise NotImplementedError

    def number(self, node: ast.expr, scope: Scope) -> int:
        return self.term(self.value(node, scope), node)

    def value(self, node: ast.expr, scope: Scope) -> ParsedValue:
        if self.depth > MAX_DEPTH:
            self.refuse(f"operations are nested past the limit of {MAX_DEPTH}", node)
        self.count_step(node)
        self.depth += 1
        result = self.call(node, scope) if isinstance(node, ast.Call) else self._other(node, scope)
        self.depth -= 1
        return result

    def defined(self, formula: str, where: Syntax) -> int:
        with self.standing_for(where, formula) as definition:
            return self.number(definition, {})

    def _other(self, node: ast.expr, scope: Scope) -> ParsedValue:
        match node:
            case ast.Constant(bool() as truth):
                return self.literal(Fraction(truth), node, str(truth))
            case ast.Constant(int() | float()):
                text = self.source.text(node)
                return self.literal(exact_number(text, self.source.position(node)), node, text)
            case ast.Constant(str() | None as plain):
                return plain
            case ast.Name(name):
                return scope[name] if name in scope else self.free_name(name, node)
            case ast.Attribute():
                return self._attribute(node, scope)
            case ast.Subscript(owner, index):
                return self._subscript(self.value(owner, scope), index, node, scope)
            case ast.List() if numbers := self.number_list(node):
                return numbers
            case ast.List(items) | ast.Tuple(items):
                return tuple(self.value(item, scope) for item in items)
            case ast.ListComp(item, [loop]) | ast.GeneratorExp(item, [loop]) if not loop.ifs:
                inner, results = dict(scope), []
                for value in self.items(self.value(loop.iter, scope), loop.iter):
                    self.bind(loop.target, value, inner)
                    results.append(self.value(item, inner))
                return tuple(results)
            case ast.Lambda():
                return Function("lambda", node, scope)
            case ast.UnaryOp(ast.UAdd(), operand):
                return self.number(operand, scope)
            case ast.UnaryOp(op, operand):
                args = [self.number(operand, scope)]
                return self._noting_doubles(self._operator(_OPERATORS[type(op)], args, node), args)
            case ast.BinOp(_, ast.MatMult(), _):
                advice = f"for '@' write dot(a, b), or {AS_PROGRAM}"
                self.refuse(f"a formula has rows, not matrices; {advice}", node)
            case ast.BinOp(left, op, right):
                args = [self.number(left, scope), self.number(right, scope)]
                is_of_e = args[0] == self.variables.get("e") and args[1] not in self.known
                if isinstance(op, ast.Pow) and is_of_e:
                    self.cautions.append("`e` is a variable here; write exp(...) or math.e.")
                return self._noting_doubles(self._operator(_OPERATORS[type(op)], args, node), args)
            case ast.Compare(_, [_, _, *_]) if self.is_c:
                self.refuse("comparisons chain here, and do not in C; add brackets", node)
            case ast.Compare(left, tests, rest):
                sides = [self.value(side, scope) for side in (left, *rest)]
                links = [
                    self._compare(test, sides[at], sides[at + 1], node)
                    for at, test in enumerate(tests)
                ]
                return reduce(lambda a, b: self.add("and", [a, b], node), links)
            case ast.BoolOp(joint, operands):
                parts = [self.number(part, scope) for part in operands]
                if not all(self.is_test(part) or self.known.get(part) in (0, 1) for part in parts):
                    self.cautions.append(
                        f"{self.quoted(node)} gives 1 or 0, where Python would give an operand."
                    )
                return reduce(lambda a, b: self.add(_OPERATORS[type(joint)], [a, b], node), parts)
            case ast.IfExp(test, body, other):
                condition = self.number(test, scope)
                if condition in self.known:
                    return self.value(body if self.known[condition] else other, scope)
                branches = [self.number(body, scope), self.number(other, scope)]
                return self.add("where", [condition, *branches], node)
        self.refuse(f"{self.quoted(node)} is not part of a formula", node)

    def items(self, value: ParsedValue, where: ast.expr) -> tuple[ParsedValue, ...]:
        if not isinstance(value, tuple):
            message = (
                "is not a list or a range of constants; along a row, write sum(...) or amax(...)"
            )
            self.refuse(f"{self.quoted(where)} {message}", where)
        self.count_step(where, len(value) // 16)
        return value

    def _operator(self, op: str, args: list[int], node: ast.BinOp | ast.UnaryOp) -> int:
        if op in _ON_TESTS and all(map(self.is_test, args)):
            return self.add(_ON_TESTS[op], args, node)
        is_constant = op == "bit_xor" and not any(self.built.finish(arg).variables for arg in args)
        if is_constant and "0x" not in self.locate(node)[0].lower():
            self.refuse("'^' joins bits; write '**' for a power, or these numbers in hex", node)
        if op == "floordiv" and self.is_c:
            self.refuse("'//' divides in a formula; comments start with '#'", node)
        if op in ("mod", "floordiv") and (self.is_c or "triton" in self.libraries):
            # These two languages divide integers toward zero.
            return self.add("fmod" if op == "mod" else "truncdiv", args, node)
        if op == "mod" and self.libraries & ARRAY_LIBRARIES:
            return self.add("remainder", args, node)
        if op == "add" and self.libraries & {"numpy", "torch"} and all(map(self.is_test, args)):
            self.cautions.append(
                "A sum of comparisons counts them here, and is `or` in NumPy and PyTorch."
            )
        if op == "div" and self.is_c and all(map(self.is_written_whole, args)):
            self.cautions.append(f"{self.quoted(node)} is a fraction here, and an integer in C.")
        if op in _MARKS and isinstance(node, ast.BinOp) and not self.site:
            return self.add(
                op, args, node, position=self.source.position_after(node.left, _MARKS[op])
            )
        return self.add(op, args, node)

    def _noting_doubles(self, term: int, args: list[int]) -> int:
        for text in (self.doubles[arg] for arg in args if arg in self.doubles):
            if self.built.finish(term).variables:
                self.cautions.append(
                    f"`{text}` is a float64 in NumPy 2 and widens the array that it meets; here it "
                    "takes the array's format. Convert it, as in fp64(...) or fp32(...)."
                )
            else:
                self.doubles[term] = text
        return term

    def _compare(self, test: ast.cmpop, a: ParsedValue, b: ParsedValue, where: ast.expr) -> int:
        """Options, such as `bias is None`, are settled here."""
        is_numeric = all(isinstance(side, int | Unusable) for side in (a, b))
        if type(test) in _OPERATORS and is_numeric:
            return self.add(
                _OPERATORS[type(test)], [self.term(a, where), self.term(b, where)], where
            )
        choices = self.items(b, where) if isinstance(test, ast.In | ast.NotIn) else (b,)
        outcomes = [self._equal(a, choice) for choice in choices]
        if None in outcomes or isinstance(test, ast.Lt | ast.LtE | ast.Gt | ast.GtE):
            self.refuse(
                f"{self.quoted(where)} cannot be settled; keep only the branch meant", where
            )
        is_negated = isinstance(test, ast.NotIn | ast.IsNot | ast.NotEq)
        return self.whole_number(int(any(outcomes) != is_negated), where)

    def _equal(self, a: ParsedValue, b: ParsedValue) -> bool | None:
        if a is None or b is None:
            return a is b
        sides = [self.known.get(side, ...) if isinstance(side, int) else side for side in (a, b)]
        return sides[0] == sides[1] if all(isinstance(s, str | Fraction) for s in sides) else None

    def free_name(self, name: str, node: Syntax) -> int:
        if name == "pi":
            return self.add("pi", [], node)
        self.has_macros |= name in CONSTANTS and name[0].isupper()
        if isinstance(meaning := CONSTANTS.get(name), str):
            return self.defined(meaning, node)
        if meaning is not None:
            return self.literal(Fraction(meaning), node)
        if re.match(r"(FLT|DBL|CUDART)_[A-Z]|M_\w*(PI|SQRT|LN|LOG)", name):
            hint = suggestion(name, CONSTANTS, 0.85) or "; write its value"
            self.refuse(f"'{name}' is not a known constant{hint}", node)
        if self.source.uses_as_type(name):
            self.refuse(f"'{name}' is a type; write fp32(x) or fp64(x), or {AS_CODE}", node)
        if re.fullmatch(r"([A-Z]+_)*(PI|LOG2_?E|LN_?2|SQRT_?2)|(HALF|B?FP?16)_(MAX|MIN)", name):
            self.cautions.append(
                f"`{name}` is a variable here; write its value, or `{name} = ...`."
            )
        if name in OPERATIONS and OPERATIONS[name].library and not OPERATIONS[name].is_composite:
            self.refuse(f"'{name}' is a function; write {name}(x)", node)
        if f"self.{name}" in self.variables:
            self.refuse(f"'{name}' and 'self.{name}' would be one variable; rename one", node)
        return self.variable(name, node)

    def owner(self, node: ast.expr, scope: Scope) -> ParsedValue:
        """What stands before a dot. Only there is a library's name not a variable's."""
        if isinstance(node, ast.Name) and node.id in LIBRARIES and node.id not in scope:
            return Imported((node.id,))
        return self.value(node, scope)

    def _attribute(self, node: ast.Attribute, scope: Scope) -> ParsedValue:
        name, path = node.attr, ast.unparse(node) if is_of_self(node) else ""
        if path:
            return scope[path] if path in scope else self._member(path, node)
        match owner := self.owner(node.value, scope):
            case Imported(path_so_far):
                if name.lower() in LIBRARY_CONSTANTS:
                    return self.defined(LIBRARY_CONSTANTS[name.lower()], node)
                found = find_format(name)
                if name == "newaxis" or found:
                    return Dtype(found.name) if found else None
                return Imported((*path_so_far, name))
            case Info(Dtype(_, like)) if like is not None and name in FP32.facts:
                return self.add("info", [like], node, name=name)
            case Info(Dtype(stored)) | Dtype(stored) if stored and name in NAMED[stored].facts:
                return self.literal(Fraction(NAMED[stored].facts[name]), node)
            case int() if name in ("dtype", "shape", "size", "device"):
                if name == "size":
                    return self.add("length", [owner], node)
                return {"dtype": Dtype(like=owner), "shape": Shape(owner), "device": "cpu"}[name]  # type: ignore[return-value]
            case int() if name == "values" and self.built.nodes[owner].op in ("amax", "amin"):
                return owner
            case Unusable():
                return owner
        self.refuse(f"{self.quoted(node)} is not known; write a variable's name or a number", node)

    def _member(self, path: str, node: ast.Attribute) -> int:
        """`self.eps` is the variable `eps`."""
        if path not in self.variables:
            if node.attr in self.variables:
                self.refuse(f"'{path}' and another '{node.attr}' would be one variable", node)
            self.variables[path] = self.variable(node.attr, node)
        return self.variables[path]

    def _subscript(
        self, owner: ParsedValue, index: ast.expr, node: ast.expr, scope: Scope
    ) -> ParsedValue:
        spelled = re.sub(r"\w+\.newaxis", "None", ast.unparse(index)).strip("()")
        if isinstance(owner, int) and self.built.nodes[owner].op == "cast":
            owner = self._converted_entries(owner, node) or owner
        match owner:
            case tuple() if isinstance(index, ast.Slice):
                parts = (index.lower, index.upper, index.step)
                ends = [self.whole(part, scope) if part else None for part in parts]
                return owner[slice(*ends)] if ends[2] != 0 else self.refuse("a step of 0", node)
            case tuple() if owner:
                term = self.number(index, scope)
                if term not in self.known:
                    if len(owner) > MAX_TABLE:
                        self.refuse(f"a table is limited to {MAX_TABLE:,} entries", node)
                    entries = [self.term(entry, node) for entry in owner]
                    return self.add("table", [term, *entries], node)
                if (place := self.integer(term)) is not None and -len(owner) <= place < len(owner):
                    return owner[place]
                self.refuse(f"{self.quoted(node)} is outside its list of {len(owner)}", node)
            case Shape(row) if spelled in ("-1", "1", "-1:"):
                length = self.add("length", [row], node)
                return (length,) if spelled == "-1:" else length
            case int() if spelled == "0" and self.built.nodes[owner].op in ("amax", "amin"):
                return owner  # PyTorch's (values, indices)
            case int() if spelled in ("None, :", "None", "...", ":"):
                return owner
            case int() if spelled in (":, None", "..., None") and self.is_reduced(owner):
                return owner
        advice = "rows are not indexed; make each part a variable, or index a list, as in [a, b][i]"
        self.refuse(f"{self.quoted(node)} is not part of a formula: {advice}", node)

    def _converted_entries(self, term: int, where: ast.expr) -> tuple[int, ...]:
        """Those of a converted list, such as `np.array([1, 2], np.float32)`, if it is one."""
        cast = self.built.nodes[term]
        numbers = self.built.nodes[cast.args[0]].elements
        if len(numbers) > MAX_TABLE:
            self.refuse(f"a table is limited to {MAX_TABLE:,} entries", where)
        exact = (Fraction(value) if value and math.isfinite(value) else value for value in numbers)
        literals = (self.literal(value, where, repr(float(value))) for value in exact)
        return tuple(self.built.add(cast, args=(literal,)) for literal in literals)

    def whole(self, node: ast.expr, scope: Scope) -> int:
        value = self.integer(self.value(node, scope))
        if value is None:
            self.refuse(f"{self.quoted(node)} must be a whole number that is known here", node)
        return value


def is_of_self(node: ast.expr) -> bool:
    """Whether it is `self.a`, or `self.config.a`, but not `self.a.dtype`."""
    if not isinstance(node, ast.Attribute) or node.attr in ("dtype", "shape", "device"):
        return False
    return (isinstance(node.value, ast.Name) and node.value.id == "self") or is_of_self(node.value)
