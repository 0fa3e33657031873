"""Calls: the user's own functions, conversions, and each library's functions and their options."""

import ast
from functools import reduce

from ulpgate.approximations.errors import suggestion
from ulpgate.approximations.language.expressions import Expressions, is_of_self
from ulpgate.approximations.language.names import (
    ADVICE,
    ALONG_ROWS,
    ARRAY_LIBRARIES,
    FUNCTIONS,
    KEYWORDS,
    METHOD,
    SIGNATURES,
    TENSOR_MAKERS,
)
from ulpgate.approximations.language.reader import (
    MAX_OPERATIONS,
    Dtype,
    Function,
    Imported,
    Info,
    ParsedValue,
    Scope,
    Shape,
)
from ulpgate.approximations.language.source import Source
from ulpgate.approximations.numbers.compounds import COMPOUNDS
from ulpgate.approximations.numbers.formats import FORMATS, NAMED, find_format
from ulpgate.approximations.numbers.operations import COMPARISONS, EXTREMA, LOGIC, OPERATIONS

Keywords = dict[str, ParsedValue]
_CONVERTERS = ("cast", "to", "astype", "type", "convert_element_type")
_REREADERS = ("bitcast", "view", "bitcast_convert_type")
_OF_LISTS = ("range", "len", "reversed", "enumerate", "zip", "list", "tuple")
# As formats, NumPy and PyTorch take Python's own types for these.
_PYTHON_TYPES = {"float": "fp64", "int": "int64"}


class Calls(Expressions):
    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.star_library = ""  # of `from ... import *`
        self._axes: set[int] = set()
        self._has_axis: dict[bool, str] = {}  # a reduction of each kind
        self._tensors: set[ParsedValue] = set()  # `torch.tensor(1)` is a value, and never an axis

    def inline(
        self, function: Function, args: list[ParsedValue], named: Keywords, node: ast.Call
    ) -> ParsedValue:
        raise NotImplementedError

    def call(self, node: ast.Call, scope: Scope) -> ParsedValue:
        args: list[ParsedValue] = []
        library, callee = "" if self.site else self.star_library, None
        match node.func:
            case ast.Name(name):
                callee = scope.get(name)
            case ast.Attribute(ast.Name("self"), name):
                callee = scope.get(f"self.{name}")
                if not isinstance(callee, Function | Imported):
                    self.refuse(f"'self.{name}' is not defined here; write what it computes", node)
            case ast.Attribute(ast.Name(name), _) if self._is_unknown_library(node, name, scope):
                self.refuse(f"'{name}' is not a known library; write the function without it", node)
            case ast.Attribute(before, name):
                if isinstance(owner := self.owner(before, scope), Imported):
                    callee = Imported((*owner.path, name))
                else:
                    library, args, self.has_methods = METHOD, [owner], True
            case ast.Call(ast.Attribute(_, name)) if name[0].isupper():
                self.refuse(f"'{name}' is a module; write its function, as in F.silu(x)", node)
            case _:
                self.refuse("only a function can be called; a product needs its '*'", node)
        if isinstance(callee, Imported):
            if not callee.library:
                self.refuse(f"'{'.'.join(callee.path)}' is not from a known library", node)
            library, name = callee.library, callee.path[-1]
        takes_dtype = name in (*_CONVERTERS, *_REREADERS, "finfo", "iinfo", "array", "asarray")
        for slot, arg in enumerate(node.args, len(args)):
            is_dtype = takes_dtype and (slot or name.endswith("info"))
            args.append(self.dtype(arg, scope) if is_dtype else self.value(arg, scope))
        named = {
            item.arg or "**": (self.dtype if item.arg == "dtype" else self.value)(item.value, scope)
            for item in node.keywords
        }
        if isinstance(callee, Function):
            return self.inline(callee, args, named, node)
        if library in ("torch", METHOD) and name.endswith("_") and args:
            name = self._in_place(name, args[0], node, scope)
        result = self._builtin(library, name, args, named, node)
        if name in TENSOR_MAKERS.split():
            self._tensors.add(result)
        self._warn_of(library, name, args, named, node)
        if library == "numpy" and isinstance(result, int) and self._is_of_bare_numbers(result):
            self.doubles[result] = self.locate(node)[0]
        return result

    def _is_of_bare_numbers(self, term: int) -> bool:
        """Whether it is a function, such as a root, of constants that have no format."""
        op = self.built.nodes[term].op
        is_function = op == "sqrt" or (op in OPERATIONS and OPERATIONS[op].library)
        return is_function and not any(
            node.op in ("variable", "cast", "row") for node in self.built.finish(term).nodes
        )

    def _warn_of(
        self, library: str, name: str, args: list[ParsedValue], named: Keywords, node: ast.Call
    ) -> None:
        if name == "round" and not library and self.libraries - {"std"} and not self.site:
            self.cautions.append(
                f"{self.quoted(node)} takes halves away from zero, and Python's `round` takes "
                "them to even; write rint(x) for that."
            )
        is_scalar = library == "torch" and name.endswith("tensor") and args[0] in self.known
        if is_scalar and named.get("dtype") in (Dtype("fp32"), Dtype("fp64")):
            self.cautions.append(
                f"{self.quoted(node)} widens what it meets here, but not in PyTorch, where it "
                "has no dimensions; write the bare number."
            )

    def _is_unknown_library(self, node: ast.Call, name: str, scope: Scope) -> bool:
        """`K.exp(x)` gives a function of one operand two, if `K` is taken for a variable."""
        assert isinstance(node.func, ast.Attribute)
        row = OPERATIONS.get(FUNCTIONS.get(node.func.attr, ""))
        is_free = name not in scope and not Imported((name,)).library
        return bool(is_free and row and len(node.args) == row.arity)

    def dtype(self, node: ast.expr, scope: Scope) -> ParsedValue:
        """An argument that may name a format, in which a bare `fp16` is no variable."""
        if isinstance(node, ast.Name) and node.id not in scope:
            if found := find_format(_PYTHON_TYPES.get(node.id, node.id)):
                return Dtype(found.name)
            if node.id == "dtype" or node.id.endswith("_dtype"):
                self.refuse(f"'{node.id}' has no value here; write a format, or x.dtype", node)
        if is_of_self(node) and ast.unparse(node) not in scope:
            self.refuse(f"{self.quoted(node)} has no value here; write a format, or x.dtype", node)
        value = self.value(node, scope)
        if isinstance(value, Imported) and (found := find_format(value.path[-1])):
            return Dtype(found.name)
        # NumPy's codes count bytes, so that "i8" is not int8.
        if isinstance(value, str) and len(value) > 2:
            found = find_format(_PYTHON_TYPES.get(value, value))
            return Dtype(found.name) if found else value
        return value

    def _in_place(self, name: str, changed: ParsedValue, node: ast.Call, scope: Scope) -> str:
        # A conversion to the format that a tensor has is that tensor.
        while isinstance(changed, int) and changed not in scope.values():
            if (made := self.built.nodes[changed]).op not in ("cast", "type_as"):
                break
            changed = made.args[0]
        if changed in scope.values() or changed in self.variables.values():
            self.refuse(f"'{name}' changes a value in place; write x = x.{name[:-1]}(...)", node)
        return name[:-1]

    def _builtin(
        self, library: str, name: str, args: list[ParsedValue], named: Keywords, node: ast.Call
    ) -> ParsedValue:
        keys = (f"{library}.{name}", name)
        if name in ("float", *_OF_LISTS) and not library and not named:
            found = self._python(name, args, node)
            if found is not None:
                return found
        if name in ("finfo", "iinfo"):
            match [*args, *named.values()]:
                case [Dtype() as given]:
                    return Info(given)
                case [int(term)]:
                    return Info(Dtype(like=term))
            self.refuse(f"'{name}' needs a format, as in {name}(x.dtype)", node)
        if name in (*_CONVERTERS, *_REREADERS, "bits") or find_format(
            name.removesuffix("_from_bits")
        ):
            return self._conversion(library, name, args, named, node)
        if name in ("unsqueeze", "squeeze", "size") and library in ("torch", METHOD) and args:
            return self._reshaped(name, args, named, node)
        if advice := next((ADVICE[key] for key in keys if key in ADVICE), None):
            self.refuse(f"{self.quoted(node.func)} is not in formulas: {advice}", node)
        if "inplace" in named and self.integer(named.pop("inplace")) != 0:
            self.cautions.append(f"{self.quoted(node)} leaves its operand as it was.")
        named = {KEYWORDS.get(keyword, keyword): value for keyword, value in named.items()}
        if keys[0] == "torch.rms_norm" and named.get("eps", next(iter(args[3:]), None)) is None:
            self.refuse("`rms_norm` needs its `eps` written out", node)
        if not self.site and (key := next((key for key in keys if key in SIGNATURES), None)):
            self._check_options(name, [*args, *named.values()], node)
            with self.standing_for(node, SIGNATURES[key]) as definition:
                assert isinstance(definition, ast.Lambda)
                return self.inline(Function(name, definition, {}), args, named, node)
        return self._operation(library, name, args, named, node)

    def _check_options(self, name: str, given: list[ParsedValue], node: ast.Call) -> None:
        known = ("tanh", "none", "cpu", "cuda")
        for option in given:
            if isinstance(option, str) and option not in (
                ("floor", "trunc") if name.startswith("div") else known
            ):
                self.refuse(f"the option '{option[:40]}' is not supported here", node)

    def _python(self, name: str, args: list[ParsedValue], node: ast.Call) -> ParsedValue:
        first = args[0] if args else None
        if name == "float":
            if not isinstance(first, str):
                return None
            if first.lower().lstrip("+-") not in ("inf", "infinity", "nan"):
                self.refuse("write the number without float('...')", node)
            return self.literal(float(first), node)
        if name == "range":
            ends = [self.whole_of(arg, node) for arg in args]
            if not 1 <= len(ends) <= 3 or 0 in ends[2:] or range(*ends)[MAX_OPERATIONS:]:
                self.refuse(f"a range is limited to {MAX_OPERATIONS:,} steps", node)
            return tuple(self.whole_number(value, node) for value in range(*ends))
        if name == "len" and isinstance(first, int):
            return self.add("length", [first], node)
        lists = [self.items(arg, node) for arg in args]
        if name == "zip":
            return tuple(zip(*lists, strict=False))
        if len(lists) != 1:
            self.refuse(f"'{name}' takes 1 argument(s), not {len(lists)}", node)
        if name == "enumerate":
            return tuple((self.whole_number(at, node), item) for at, item in enumerate(lists[0]))
        if name == "len":
            return self.whole_number(len(lists[0]), node)
        return lists[0][::-1] if name == "reversed" else lists[0]

    def whole_of(self, value: ParsedValue, node: ast.Call) -> int:
        if (whole := self.integer(value)) is None:
            message = "needs constant whole numbers; along a row, write sum(...) or amax(...)"
            self.refuse(f"{self.quoted(node)} {message}", node)
        return whole

    def _conversion(
        self, library: str, name: str, args: list[ParsedValue], named: Keywords, node: ast.Call
    ) -> int:
        rereads = name in (*_REREADERS, "bits") or name.endswith("_from_bits")
        rereads |= bool(self.integer(named.pop("bitcast", None)))
        for harmless in ("device", "non_blocking", "copy"):
            named.pop(harmless, None)
        targets = [*args[1:], *([named.pop("dtype")] if "dtype" in named else [])]
        self._refuse_keywords(named, node)
        if found := find_format(name.removesuffix("_from_bits")):
            targets.append(Dtype(found.name))
        elif name == "to":
            targets = [item for item in targets if item not in ("cpu", "cuda")]
            if not targets and args:
                return self.term(args[0], node)
        elif name in ("cast", "bits") and not targets:
            targets = [Dtype()]
        target = targets[0] if len(targets) == 1 and args else None
        if name == "to" and isinstance(target, int) and target not in self.known:
            target = Dtype(like=target)
        if not isinstance(target, Dtype) or (rereads and target.like is not None):
            example = "fp32_from_bits(bits(x))" if rereads else "fp32(x) or x.to(y.dtype)"
            self.refuse(f"{self.quoted(node)} needs a value and one format, as in {example}", node)
        term = self.term(args[0], node)
        is_tritons = "triton" in self.libraries and library in (METHOD, "triton") and not rereads
        if is_tritons and (
            target.like is not None or (target.name and NAMED[target.name].is_integer)
        ):
            like = self.converted(self.whole_number(0, node), target, node)
            return self.add("triton_cast", [term, like], node)
        return self.converted(term, target, node, "bitcast" if rereads else "cast")

    def converted(
        self, term: int, target: Dtype, where: ast.expr | ast.stmt, op: str = "cast"
    ) -> int:
        if target.like is not None:
            return self.add("type_as", [term, target.like], where)
        return self.add(op, [term], where, name=target.name)

    def _reshaped(
        self, name: str, args: list[ParsedValue], named: Keywords, node: ast.Call
    ) -> ParsedValue:
        term, axes = self.term(args[0], node), [*args[1:], *named.values()]
        if name == "size" and not axes:
            return Shape(term)
        if len(axes) == 1:
            self._check_axis(METHOD, axes[0], node)
            if name == "size":
                return self.add("length", [term], node)
        if name == "size" or (name == "unsqueeze" and not self.is_reduced(term)):
            self.refuse(
                f"{self.quoted(node)} is not part of a formula: a row keeps its shape", node
            )
        return term

    def _refuse_keywords(self, named: Keywords, node: ast.Call) -> None:
        for keyword in node.keywords:
            if KEYWORDS.get(name := keyword.arg or "**", name) in named:
                self.refuse(f"the argument '{keyword.arg}' is not supported here", keyword.value)

    def _operation(
        self, library: str, name: str, args: list[ParsedValue], named: Keywords, node: ast.Call
    ) -> int:
        op = self._operation_named(library, name, node)
        for place, keyword in ((0, "x"), (1, "y"), (1, "other")):
            if keyword in named and len(args) == place:
                args = [*args, named.pop(keyword)]
        is_pythons = op in ("sum", *EXTREMA) and not library
        if is_pythons and len(args) == 1 and isinstance(args[0], tuple) and args[0]:
            terms = [self.term(item, node) for item in args[0]]
            return reduce(lambda a, b: self.add(op.replace("sum", "add"), [a, b], node), terms)
        if name in ("min", "max") and self._is_reduction(library, args, node):
            op = f"a{op}"
        if op in ALONG_ROWS:
            op, args = self._along_row(library, op, args, named, node)
        self._refuse_keywords(named, node)
        terms = [self.term(arg, node) for arg in args]
        if op in EXTREMA and len(terms) > 2:
            if library == "numpy" and terms[2] not in terms[:2]:
                self.refuse(
                    f"the third argument of '{name}' is NumPy's `out`; nest the calls", node
                )
            return reduce(lambda a, b: self.add(op, [a, b], node), terms)
        row = OPERATIONS.get(op) or COMPOUNDS.get(op)
        arity = row.arity if row else 2 if op in ("type_as", "triton_cast") else 1
        if len(terms) != arity and not (op == "concat" and terms):
            self.refuse(f"'{name}' takes {arity} argument(s), not {len(terms)}", node)
        return self.add(op, terms, node)

    def _operation_named(self, library: str, name: str, node: ast.Call) -> str:
        if name in FUNCTIONS:
            return FUNCTIONS[name]
        # C spells expf what a formula spells exp.
        if name.endswith("f") and (op := FUNCTIONS.get(name[:-1], "")) in OPERATIONS:
            return op
        known = {*FUNCTIONS, *SIGNATURES, *FORMATS, "cast", "bits"} - COMPARISONS - LOGIC
        hint = suggestion(name, [word for word in known if "." not in word], closeness=0.8)
        self.refuse(
            f"unknown function '{name}'{hint or '; write it out, or define it with def'}", node
        )

    def _is_reduction(self, library: str, args: list[ParsedValue], node: ast.Call) -> bool:
        """In `x.max(1)` and `np.max(x, 1)` 1 is an axis, unlike `torch.max(x, y)`'s y."""
        if len(args) == 1 or library in ("", "math", "std", "lax"):
            return len(args) == 1
        if library not in ("torch", METHOD) or not isinstance(args[1], int):
            return True
        if args[1] in self._tensors:
            return False
        second = self.built.nodes[args[1]]
        is_axis = second.op == "variable" and second.name in ("dim", "axis")
        return is_axis or self.is_written_whole(args[1])

    def _along_row(
        self, library: str, op: str, args: list[ParsedValue], named: Keywords, node: ast.Call
    ) -> tuple[str, list[ParsedValue]]:
        """Takes the axis and the other options out of the arguments."""
        if op == "concat" and not (
            args and isinstance(args[0], tuple) and (library or len(args) == 1)
        ):
            return op, args
        first, *rest = args or [None]
        if op == "norm":
            order = rest.pop(0) if rest else named.pop("p", named.pop("ord", None))
            if order is not None and self.integer(order) != 2:
                self.refuse(
                    "only the 2-norm is a function; write sum(abs(x)) or amax(abs(x))", node
                )
        if rest and not self._is_flag(rest[0]):
            named["axis"] = rest.pop(0)
        if op in ("var", "std"):
            # PyTorch's first flag is `unbiased`. The others' is `keepdims`.
            is_unbiased = library in ("torch", METHOD, "") and rest and self._is_flag(rest[0])
            flag = rest.pop(0) if is_unbiased else None
            op = f"sample_{op}" if self._correction(library, flag, named, node) else op
        if (
            library in (METHOD, *ARRAY_LIBRARIES)
            and op not in ("concat", "softmax")
            and not self.site
        ):
            self._has_axis[named.get("axis", named.get("dim")) is not None] = self.quoted(node)
            if len(self._has_axis) > 1:
                self.cautions.append(
                    f"{self._has_axis[False]} has no axis where {self._has_axis[True]} has one, so "
                    "in its library it spans all rows; here it takes one row."
                )
        for name in ("axis", "dim"):
            if name in named:
                where = next((item.value for item in node.keywords if item.arg == name), node)
                self._check_axis(library, named.pop(name), where)
        for name in ("keepdim", "keepdims", "keep_dims"):
            named.pop(name, None)
        if isinstance(target := named.get("dtype"), Dtype):
            first = self.converted(self.term(first, node), target, node)
            del named["dtype"]
        rest = [item for item in rest if not self._is_flag(item)]
        parts = first if op == "concat" and isinstance(first, tuple) else [first]
        return op, [*parts, *rest]

    def _is_flag(self, value: ParsedValue) -> bool:
        return isinstance(value, int) and self.built.nodes[value].text in ("True", "False")

    def _correction(self, library: str, flag: ParsedValue, named: Keywords, node: ast.Call) -> int:
        """What a variance takes from the length. PyTorch's default is 1, and the others' 0."""
        given = [named.pop(name) for name in ("correction", "ddof", "unbiased") if name in named]
        if given := given or ([] if flag is None else [flag]):
            if (correction := self.integer(given[0])) not in (0, 1):
                self.refuse("a variance's correction may be 0 or 1", node)
            return int(correction or 0)
        if library != METHOD:
            return int(library == "torch")
        keywords = {item.arg for item in node.keywords}
        if keywords & {"dim", "keepdim"}:
            return 1
        # PyTorch takes NumPy's keywords too, so those decide only where nothing points to it.
        clues = {name == "torch" for name in self.libraries - {"math", "nn"}}
        clues |= {False for _ in keywords & {"axis", "keepdims"}}
        if len(clues) != 1:
            message = "divides by n - 1 in PyTorch and by n in NumPy; give correction=1 or ddof=0"
            self.refuse(f"{self.quoted(node)} {message}", node)
        return int(clues.pop())

    def _check_axis(self, library: str, axis: ParsedValue, where: ast.expr) -> None:
        """A row is the last axis: -1, or 1 in a batch of rows, or 0 in one of Triton's blocks."""
        if axis is None:
            return
        number = self.integer(axis[0] if isinstance(axis, tuple) and len(axis) == 1 else axis)
        if number not in (-1, 1) and not (number == 0 and library == "triton"):
            self.refuse(
                f"{self.quoted(where)} gives an axis that is not the row's; write dim=-1, "
                "or maximum(a, b) or minimum(a, b) to compare with a number",
                where,
            )
        self._axes.add(number)
        if len(self._axes) > 1:
            self.refuse("a formula has one axis, the row's; write dim=-1 throughout", where)
