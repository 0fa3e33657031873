"""Parsed graph to typed graph: formats, row lengths, folded constants and the final store."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import NoReturn

from flint import arb, fmpq

from ulpgate.approximations.errors import FormulaError
from ulpgate.approximations.language.graph import REDUCTIONS, Graph, GraphBuilder, Node, Options
from ulpgate.approximations.language.parser import parse
from ulpgate.approximations.language.source import MAX_DIGITS
from ulpgate.approximations.numbers import reals
from ulpgate.approximations.numbers.compounds import COMPOUNDS, PARAMETERS, clamping_cast
from ulpgate.approximations.numbers.formats import FP32, FP64, INT64, NAMED, Format, widest
from ulpgate.approximations.numbers.operations import BITWISE, COMPARISONS, LOGIC, OPERATIONS
from ulpgate.approximations.semantics.contraction import contracted
from ulpgate.approximations.semantics.exact import constant_value, literal_graph, nearest

Lengths = Mapping[str, int]
# PyTorch keeps a Python scalar unrounded in these. Others convert it to the tensor's type.
_TORCH_ARITHMETIC = frozenset({"add", "sub", "mul", "div", "fma"})
_TESTS = COMPARISONS | LOGIC
_KEEPS_WHOLE = frozenset({"add", "sub", "mul", "neg", "abs", "min", "max"})


def lower(
    parsed: Graph, dtype: Format, output: Format, options: Options, lengths: Lengths
) -> Graph:
    """An implementation, in which every operation rounds. `lengths` names the rows."""
    if options.compute and widest([options.compute, dtype]) != options.compute:
        raise FormulaError(f"compute format {options.compute.name} is narrower than {dtype.name}")
    lowering = _Lowering(dtype, options, lengths, exact=False)
    result = lowering.typed(lowering.include(parsed), output)
    last = lowering.built.nodes[result]
    if last.format != output or options.saturate:
        store = Node("store", (result,), parsed.result.text, parsed.result.position)
        result = lowering.built.add(store, format=output, length=last.length)
    graph = lowering.built.finish(result, options)
    return contracted(graph) if options.contract else graph


def lower_exact(parsed: Graph, dtype: Format, lengths: Lengths) -> Graph:
    """A reference. Its formats say only which divisions are of integers."""
    lowering = _Lowering(dtype, Options(), lengths, exact=True)
    return lowering.built.finish(lowering.typed(lowering.include(parsed), FP32))


class _Lowering:
    """A term is a place in `parsed`, which grows as compound functions are written out.

    Constants, and rows and tables of them, have no format until an operation uses them.
    """

    def __init__(self, dtype: Format, options: Options, lengths: Lengths, exact: bool) -> None:
        self.dtype, self.options, self.lengths, self.exact = dtype, options, lengths, exact
        self.working = options.compute or dtype
        self.parsed, self.built = GraphBuilder(), GraphBuilder()
        self.lowered: dict[int, int] = {}  # the terms that have a format, and their places
        # Tests, and whole numbers made from them. Beside an integer they are integers, as in C.
        self.counts: set[int] = set()
        # Integers made with a count, and its format, to which they go back where a float is needed.
        self.mixed: dict[int, Format] = {}
        self.is_in_definition = False
        self.partial: set[int] = set()  # places whose value may not exist, as that of 1/0

    def include(self, graph: Graph, operands: Sequence[int] = (), like: Node | None = None) -> int:
        """Lowers a formula, or a definition in the place of a node `like`."""
        terms: list[int] = []
        for node in graph.nodes:
            if like and node.op == "variable":
                terms.append(operands[PARAMETERS.index(node.name)])
                continue
            if like:
                node = replace(node, text=like.text if node.args else node.text)
                node = replace(node, position=like.position)
            terms.append(self.term(replace(node, args=tuple(terms[arg] for arg in node.args))))
        return terms[-1]

    def term(self, node: Node) -> int:
        if node.op in COMPOUNDS:
            return self.compound(node)
        if (value := self.known_value(node)) is not None:
            node = replace(node, op="literal", args=(), name="", value=value)
        elif node.op in ("type_as", "triton_cast"):
            name = self.format_of(node.args[1], self.working).name
            if node.op == "triton_cast" and not self.exact:
                source = self.format_of(node.args[0], self.working)
                if NAMED[name].is_integer and not source.is_integer:
                    return self.include(parse(clamping_cast(source, NAMED[name])), node.args, node)
            node = replace(node, op="cast", args=node.args[:1], name=name)
        node = self.with_mixed_as_floats(node)
        own = _value_operands(node) if node.op not in ("cast", "bitcast", *BITWISE) else ()
        floats = self.formats([arg for arg in own if arg in self.counts])
        floats += [self.mixed[arg] for arg in own if arg in self.mixed]
        term = self.parsed.add(node := self.with_integer_counts(node))
        if (index := self.visit(node)) is not None:
            self.lowered[term] = index
            if self.built.nodes[index].format.is_integer:
                self.mixed |= {term: widest(floats)} if floats else {}
            elif self.is_count(node):
                self.counts.add(term)
        return term

    def with_mixed_as_floats(self, node: Node) -> Node:
        """So that `(int32(x) + (x > 0))*0.5` and `int32(x)/(1 + (x > 0))` have fractions."""
        own = _value_operands(node)
        formats = {arg: self.mixed[arg] for arg in own if arg in self.mixed}
        may_refuse = formats and node.op in OPERATIONS and node.op not in BITWISE
        if not (self.is_quotient(node) or (may_refuse and not self.suits_integers(node))):
            return node
        cast = replace(node, op="cast")
        floats = {
            arg: self.term(replace(cast, args=(arg,), name=target.name))
            for arg, target in formats.items()
        }
        return replace(node, args=tuple(floats.get(arg, arg) for arg in node.args))

    def is_quotient(self, node: Node) -> bool:
        return node.op == "mean" or (node.op == "div" and not self.is_in_definition)

    def is_count(self, node: Node) -> bool:
        if node.op not in (*_KEEPS_WHOLE, "where", "table"):
            return node.op in _TESTS
        return all(
            arg in self.counts or (arg not in self.lowered and self.is_whole(arg))
            for arg in _value_operands(node)
        )

    def as_integer(self, term: int, target: Format) -> int:
        """A count, as a new term that is computed in an integer format."""
        needed = {term}
        for at in range(term, -1, -1):
            if at in needed and self.parsed.nodes[at].op not in _TESTS:
                needed |= self.counts.intersection(_value_operands(self.parsed.nodes[at]))
        again: dict[int, int] = {}
        for at in sorted(needed):
            node = self.parsed.nodes[at]
            if node.op in _TESTS:
                node = replace(node, op="cast", args=(at,), name=target.name)
                index = self.conversion(node)
            else:
                node = replace(node, args=tuple(again.get(arg, arg) for arg in node.args))
                index = self.operation(node, target)
            again[at] = self.parsed.add(node)
            self.lowered[again[at]] = index
        return again[term]

    def with_integer_counts(self, node: Node) -> Node:
        own = _value_operands(node)
        others = self.formats([arg for arg in own if arg not in self.counts])
        named = NAMED[node.name] if node.op in ("cast", "bitcast") and node.name else None
        reads_integer = node.op in BITWISE or (named and named.is_integer == (node.op == "cast"))
        row = OPERATIONS.get(node.op)
        is_integer = all(entry.is_integer for entry in others) and (not row or row.on_integers)
        is_integer &= not self.is_quotient(node)
        if not self.counts.intersection(own) or not is_integer or not (others or reads_integer):
            return node
        target = widest(others or [INT64])
        whole = {arg: self.as_integer(arg, target) for arg in own if arg in self.counts}
        return replace(node, args=tuple(whole.get(arg, arg) for arg in node.args))

    def add(self, node: Node, target: Format, args: Sequence[int], op: str = "") -> int:
        node = replace(node, op=op or node.op, args=tuple(args), format=target)
        if node.op not in REDUCTIONS and args:
            node = replace(node, length=self.length_of(node))
        is_partial = bool(self.partial.intersection(args))
        unordered = self.exact and node.op in COMPARISONS and not is_partial
        index = self.built.add(node, nan_is_unordered=unordered)
        if is_partial or may_lack_value(self.built.nodes, node):
            self.partial.add(index)
        return index

    def refuse(self, node: Node, problem: str) -> NoReturn:
        raise FormulaError(f"'{node.text}' {problem}", node.position)

    def formats(self, terms: Sequence[int]) -> list[Format]:
        return [self.built.nodes[self.lowered[at]].format for at in terms if at in self.lowered]

    def format_of(self, term: int, otherwise: Format) -> Format:
        return next(iter(self.formats([term])), otherwise)

    def is_constant(self, term: int) -> bool:
        return term not in self.lowered and self.parsed.nodes[term].op not in ("row", "table")

    def is_narrow_in_torch(self, target: Format) -> bool:
        return self.options.arithmetic == "torch" and not target.is_integer and target.bits < 32

    def known_value(self, node: Node) -> Fraction | float | None:
        """Of what becomes a literal once formats and lengths are known."""
        if node.op == "variable" and node.name == "n" and self.lengths:
            if len(set(self.lengths.values())) > 1:
                self.refuse(node, "is ambiguous: the rows differ in length; write x.shape[-1]")
            return Fraction(next(iter(self.lengths.values())))
        if node.op == "length":
            return Fraction(self.built.nodes[self.row_operand(node)].length)
        if node.op == "info":
            facts = self.format_of(node.args[0], INT64).facts
            if node.name not in facts:
                self.refuse(node, "is unknown")
            return Fraction(facts[node.name])
        if node.op == "bitcast" and node.name and self.is_constant(node.args[0]):
            target, code = NAMED[node.name], self.folded(node.args[0])[1]
            if not target.is_integer and _is_whole(code):
                value = target.decode(int(nearest(code, INT64))).item()
                return Fraction(value) if value and math.isfinite(value) else value
        return None

    def compound(self, node: Node) -> int:
        row, formats = COMPOUNDS[node.op], self.formats(node.args)
        target = widest(formats) if formats else None
        if target and row.takes == ("floats" if target.is_integer else "integers"):
            kind = "integers" if target.is_integer else "floats"
            if not (self.exact and target.is_integer):
                self.refuse(node, f"is not defined for {kind}; {row.advice}")
        else:
            target = target if target and row.fused and self.is_narrow_in_torch(target) else None
        cast, operands = replace(node, op="cast", name=FP32.name), list(node.args)
        for slot, arg in enumerate(operands):
            if target and arg in self.lowered:
                operands[slot] = self.term(replace(cast, args=(arg,)))
        before, self.is_in_definition = self.is_in_definition, True
        result = self.include(parse(row.definition), operands, node)
        self.is_in_definition = before
        if target and not self.exact:
            return self.term(replace(cast, args=(result,), name=target.name))
        return result

    def visit(self, node: Node) -> int | None:
        if node.op == "variable":
            index = self.add(replace(node, length=self.lengths.get(node.name, 0)), self.dtype, ())
            if self.working == self.dtype and not self.options.ftz:
                return index
            return self.add(node, self.working, [index], "cast")
        if node.op == "cast":
            return self.conversion(node)
        if node.op == "bitcast":
            return self.bitcast(node)
        if node.op in REDUCTIONS or node.op == "mean":
            return self.reduction(node)
        if node.op == "row":
            return self.constant_row(node, NAMED[node.name]) if node.name else None
        if node.op == "table":
            formats = self.formats(node.args[1:])
            return self.operation(node, widest(formats)) if formats else None
        if node.op != "concat" and all(map(self.is_constant, node.args)):
            return None
        target = self.checked_format(node, self.natural_format(node))
        if self.options.arithmetic == "torch":
            return self.as_torch(node, target)
        return self.operation(node, target)

    def natural_format(self, node: Node) -> Format:
        """The widest among the operands that supply its value."""
        terms, formats = _value_operands(node), self.formats(node.args)
        if node.op in ("ldexp", "shl", "shr"):
            terms = terms[:1]
        if self.options.arithmetic == "torch":  # where a comparison gives booleans
            terms = tuple(at for at in terms if self.parsed.nodes[at].op not in _TESTS)
        if own := self.formats(terms):
            return widest(own)
        target = widest(formats or [INT64 if node.op in BITWISE else self.working])
        needs_float = node.op == "ldexp" or (
            node.op == "where" and not all(map(self.is_whole, terms))
        )
        return self.working if target.is_integer and needs_float else target

    def operation(self, node: Node, target: Format) -> int:
        formats = [target] * len(node.args)
        if node.op in ("where", "table"):
            formats[0] = self.format_of(node.args[0], target if node.op == "where" else FP32)
        elif node.op == "ldexp" and target != FP64:
            formats[1] = FP32
        return self.add(node, target, list(map(self.operand, node.args, formats)))

    def as_torch(self, node: Node, target: Format) -> int:
        is_library = node.op in OPERATIONS and OPERATIONS[node.op].library
        has_scalar = node.op in _TORCH_ARITHMETIC and any(map(self.is_constant, node.args))
        is_slash = node.op == "div" and not self.is_in_definition
        if is_slash and target.is_integer:
            self.refuse(node, "gives floats in PyTorch; convert it, as in fp32(x), or write '//'")
        if is_slash and self.is_constant(node.args[0]) and self.folded(node.args[0])[1] != 1:
            # Tensor.__rtruediv__ is two operations.
            return self.lowered[self.include(parse("(1/b)*a"), node.args, node)]
        if not self.is_narrow_in_torch(target) or not (is_library or has_scalar):
            return self.operation(node, target)
        args = [
            self.operand(arg, FP32 if has_scalar and self.is_constant(arg) else target)
            for arg in node.args
        ]
        return self.add(node, target, [self.add(node, FP32, args)], "cast")

    def is_whole(self, term: int) -> bool:
        """Whether a term without a format can be an integer. `255.0` was not meant as one."""
        node = self.parsed.nodes[term]
        if node.op == "row":
            return all(value % 1 == 0 for value in node.elements)
        if node.op == "table":
            return all(map(self.is_whole, node.args[1:]))
        source, value = self.folded(term)
        return _is_whole(value) and not any(part.has_point for part in source.nodes)

    def suits_integers(self, node: Node) -> bool:
        if not all(self.is_whole(arg) for arg in node.args if arg not in self.lowered):
            return False
        if node.op == "pow" and self.is_constant(node.args[1]):
            return 0 <= reals.to_double(self.folded(node.args[1])[1]) <= 64
        return node.op not in OPERATIONS or OPERATIONS[node.op].on_integers

    def checked_format(self, node: Node, target: Format) -> Format:
        row = OPERATIONS.get(node.op)
        if row and node.op in BITWISE and not all(f.is_integer for f in self.formats(node.args)):
            self.refuse(node, f"needs integers, as bits(x) gives; {row.advice}")
        if not target.is_integer or self.suits_integers(node):
            return target
        if self.exact and node.op not in BITWISE:
            return FP32
        self.refuse(node, "is not an integer operation; convert its operand first, as in fp32(x)")

    def length_of(self, node: Node) -> int:
        lengths = [self.built.nodes[arg].length for arg in node.args]
        if node.op == "concat":
            return sum(length or 1 for length in lengths)
        if len(rows := sorted(set(lengths) - {0})) > 1:
            self.refuse(node, f"mixes rows of lengths {rows[0]} and {rows[1]}")
        return max(lengths)

    def conversion(self, node: Node) -> int:
        target, term = NAMED[node.name] if node.name else self.dtype, node.args[0]
        if self.is_constant(term):
            if target.is_integer:
                term = self.parsed.add(node, op="trunc", name="")
            return self.constant(term, target, self.options.saturate)
        index = self.typed(term, target)
        if self.exact and target.is_integer and not self.built.nodes[index].format.is_integer:
            return self.add(replace(node, name=""), target, [index], "trunc")
        return index if term not in self.lowered else self.add(node, target, [index])

    def bitcast(self, node: Node) -> int:
        """Without a name it is `bits`. Any integer's low bits make a float."""
        if self.exact:
            self.refuse(
                node, "reads bits, which exact values lack; give a `reference` without them"
            )
        from_bits = bool(node.name) and not NAMED[node.name].is_integer
        index = self.typed(node.args[0], INT64 if from_bits else self.working)
        operand = self.built.nodes[index]
        source = operand.format
        target = NAMED[node.name] if node.name else NAMED.get(f"uint{source.bits}", INT64)
        if from_bits and source == target:
            self.refuse(node, f"needs an integer, and its operand is {source.name} already")
        if source.bits != target.bits and not (from_bits and source.is_integer):
            self.refuse(node, f"reads {source.name} as {target.name}, which has another width")
        if operand.op == "bitcast" and not self.options.ftz:
            index = operand.args[0]  # so that a NaN keeps its bits on the way through
        return self.add(node, target, [index])

    def row_operand(self, node: Node) -> int:
        index = self.typed(node.args[0], self.working)
        if not self.built.nodes[index].length:
            self.refuse(node, "needs a row: give `length`, or rows in `points`")
        return index

    def reduction(self, node: Node) -> int:
        index = self.row_operand(node)
        row, op = self.built.nodes[index], "sum" if node.op == "mean" else node.op
        target = row.format
        if op == "sum" and self.options.arithmetic == "torch":
            if target.is_integer and node.op == "mean":
                self.refuse(node, "needs floats in PyTorch; convert its operand, as in fp32(x)")
            target = INT64 if target.is_integer else widest([target, FP32])
        result = self.add(node, target, [index], op)
        if node.op == "mean":
            # The divisor alone is wider than its operation, which keeps it exact.
            source = literal_graph(Fraction(row.length))
            length = Node("constant", text="n", value=row.length, source=source)
            exactly = INT64 if target.is_integer else FP64
            result = self.add(node, target, [result, self.add(length, exactly, ())], "div")
        if target == row.format or target.is_integer:
            return result
        return self.add(node, row.format, [result], "cast")

    def typed(self, term: int, otherwise: Format) -> int:
        """A term's place, in its own format if it has one."""
        node = self.parsed.nodes[term]
        if term in self.lowered:
            return self.lowered[term]
        if node.op == "row":
            return self.constant_row(node, otherwise)
        if node.op == "table":
            return self.operation(node, otherwise)
        return self.constant(term, otherwise)

    def operand(self, term: int, target: Format) -> int:
        """The same, in the carrier that an operation in `target` takes."""
        index = self.typed(term, target)
        node = self.built.nodes[index]
        if node.format.carrier == target.carrier or target.is_integer:
            return index
        return self.add(Node("cast", (), node.text, node.position), target, [index])

    def constant_row(self, node: Node, target: Format) -> int:
        return self.add(replace(node, length=len(node.elements)), target, ())

    def folded(self, term: int) -> tuple[Graph, reals.Real]:
        source = self.parsed.finish(term)
        value, node = constant_value(source), source.result
        if reals.is_nan(value) and node.op != "literal":
            raise FormulaError(f"the constant '{node.text}' has no value", node.position)
        if type(value) is not float:
            with reals.precision(64):
                size, limit = abs(arb(value)), arb(10) ** (MAX_DIGITS + 1)
                if not size < limit or (size < 1 / limit and size > 0):
                    message = (
                        f"the constant '{node.text}' is past the limit of 1e\u00b1{MAX_DIGITS}"
                    )
                    raise FormulaError(message, node.position)
        return source, value

    def constant(self, term: int, target: Format, saturate: bool = False) -> int:
        source, exact = self.folded(term)
        value = nearest(exact, target, saturate)
        if self.options.ftz and not target.is_integer and abs(value) < target.least_normal:
            value = float(target.round(math.copysign(0.0, value)))
        node = Node("constant", (), source.result.text, source.result.position)
        return self.add(replace(node, value=value, source=source), target, ())


def may_lack_value(nodes: Sequence[Node], node: Node) -> bool:
    """Whether some finite operands are outside its domain."""
    if node.op in ("div", "fmod", "pow"):
        last = nodes[node.args[1]]
        is_whole = node.op != "pow" or last.value % 1 == 0
        return not (last.op == "constant" and last.value > 0 and is_whole)
    row = OPERATIONS.get(node.op)
    return math.isfinite(row.domain[0]) if row else node.op == "table"


def _value_operands(node: Node) -> tuple[int, ...]:
    """All but a condition or an index."""
    return node.args[1:] if node.op in ("where", "table") else node.args


def _is_whole(value: reals.Real) -> bool:
    return bool(value.q == 1 if type(value) is fmpq else type(value) is float and value == 0)


def constant_overflows(node: Node) -> bool:
    """Whether a finite constant was too large for its format."""
    assert node.source
    return not math.isfinite(node.value) and type(constant_value(node.source)) is not float
