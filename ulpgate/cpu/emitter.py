"""Lane program to LLVM IR text, with explicit vectors so that no auto-vectoriser is needed."""

import struct

from approximations.lanes.program import Buffer, Program, Shape, Type, Value

ENTRY = "sweep"
_SCALARS: dict[Type, str] = {
    "f64": "double", "f32": "float", "i64": "i64", "i32": "i32", "bool": "i1",
}  # fmt: skip
_INTEGER_OPS = {"div": "sdiv", "rem": "srem", "shr": "ashr"}
_FLOAT_TESTS = {"lt": "olt", "le": "ole", "eq": "oeq", "ne": "une"}
_INTEGER_TESTS = {"lt": "slt", "le": "sle", "eq": "eq", "ne": "ne"}
_INTRINSICS = {
    "abs": "fabs", "fma": "fma", "sqrt": "sqrt", "floor": "floor", "trunc": "trunc",
    "rint": "rint", "copysign": "copysign",
}  # fmt: skip


def emit(program: Program, lanes: int) -> str:
    """Defines `sweep(buffers, blocks, tallies)`, where `buffers` is an array of pointers."""
    return _Emitter(program, lanes).module()


class _Emitter:
    """Uniform values are scalars, and a linear value is the scalar of its first lane."""

    def __init__(self, program: Program, lanes: int) -> None:
        self.program, self.lanes = program, lanes
        self.lines: list[str] = []
        self.declarations: dict[str, str] = {}
        self.serial = 0
        self.label = "entry"
        self.mask: str | None = None  # the lanes that are on; None outside `each`
        self.masks = f"<{lanes} x i1>"
        self.pointers = {buffer: f"%buffer{slot}" for slot, buffer in enumerate(program.buffers)}
        self.tallies = {name: f"%tally{slot}" for slot, name in enumerate(program.tallies)}

    def module(self) -> str:
        for slot, pointer in enumerate(self.pointers.values()):
            address = self.let(f"getelementptr ptr, ptr %buffers, i64 {slot}")
            self.lines.append(f"{pointer} = load ptr, ptr {address}")
        kinds = {
            pointer: "i64" if self.program.tallies[name] == "count" else self.vector("double")
            for name, pointer in self.tallies.items()
        }
        self.lines += [f"{pointer} = alloca {kind}" for pointer, kind in kinds.items()]
        exit_loop = self.open_loop("%block", "%blocks", 1)
        self.lines += [f"store {kind} zeroinitializer, ptr {at}" for at, kind in kinds.items()]
        self.body(self.program.body)
        self.write_tallies()
        self.close_loop(exit_loop)
        head = f"define void @{ENTRY}(ptr %buffers, i64 %blocks, ptr %tallies) #0 {{\nentry:"
        attributes = 'attributes #0 = { nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512" }'
        return "\n".join(
            [head, *self.lines, "ret void\n}", *self.declarations.values(), attributes]
        )

    def fresh(self) -> str:
        self.serial += 1
        return f"t{self.serial}"

    def let(self, expression: str) -> str:
        self.lines.append(f"%{(name := self.fresh())} = {expression}")
        return f"%{name}"

    def start(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.label = label

    def vector(self, scalar: str) -> str:
        return f"<{self.lanes} x {scalar}>"

    def kind(self, type: Type, wide: bool) -> str:
        return self.vector(_SCALARS[type]) if wide else _SCALARS[type]

    def splat(self, scalar: str, name: str) -> str:
        kind = self.vector(scalar)
        first = self.let(f"insertelement {kind} poison, {scalar} {name}, i32 0")
        return self.let(
            f"shufflevector {kind} {first}, {kind} poison, {self.vector('i32')} zeroinitializer"
        )

    def steps(self, scalar: str) -> str:
        return f"<{', '.join(f'{scalar} {lane}' for lane in range(self.lanes))}>"

    def counting_from(self, scalar: str, first: str) -> str:
        return self.let(
            f"add {self.vector(scalar)} {self.splat(scalar, first)}, {self.steps(scalar)}"
        )

    def use(self, value: Value, wide: bool) -> str:
        scalar = _SCALARS[value.type]
        if value.op == "const":
            text = str(int(value.attr)) if value.type[0] != "f" else ""
            text = text or f"0x{struct.pack('>d', value.attr).hex()}"
            return f"splat ({scalar} {text})" if wide else text
        name = "%block" if value.op == "block" else f"%v{value.number}"
        if not wide or value.shape == Shape.VARYING:
            return name
        return self.counting_from(scalar, name) if value.shape else self.splat(scalar, name)

    def intrinsic(self, name: str, returns: str, *typed: tuple[str, str]) -> str:
        kinds = ", ".join(kind for kind, _ in typed)
        self.declarations[name] = f"declare {returns} @{name}({kinds})"
        return f"call {returns} @{name}({', '.join(f'{kind} {text}' for kind, text in typed)})"

    def open_loop(self, index: str, count: str, step: int) -> tuple[str, str, str, int]:
        head, inside, after, before = self.fresh(), self.fresh(), self.fresh(), self.label
        self.lines.append(f"br label %{head}")
        self.start(head)
        self.lines.append(f"{index} = phi i64 [0, %{before}], [%{head}.next, %{head}.latch]")
        more = self.let(f"icmp slt i64 {index}, {count}")
        self.lines.append(f"br i1 {more}, label %{inside}, label %{after}")
        self.start(inside)
        return index, head, after, step

    def close_loop(self, loop: tuple[str, str, str, int]) -> None:
        index, head, after, step = loop
        self.lines.append(f"br label %{head}.latch\n{head}.latch:")
        self.lines.append(f"%{head}.next = add i64 {index}, {step}\nbr label %{head}")
        self.start(after)

    def body(self, values: list[Value]) -> None:
        for value in values:
            if value.op in ("each", "repeat"):
                self.loop(value)
            elif value.op == "when":
                self.when(value)
            elif value.op in ("count", "sum", "max"):
                self.tally(value)
            elif value.op == "store":
                self.store(value)
            elif value.op != "block":
                expression = self.expression(value)
                self.lines.append(f"%v{value.number} = {expression}")

    def loop(self, value: Value) -> None:
        index, count = f"%v{value.results[0].number}", self.use(value.args[0], False)
        loop = self.open_loop(index, count, self.lanes if value.op == "each" else 1)
        if value.op == "each":
            left = self.let(f"trunc i64 {self.let(f'sub i64 {count}, {index}')} to i32")
            limit = self.splat("i32", left)
            self.mask = self.let(f"icmp slt {self.vector('i32')} {self.steps('i32')}, {limit}")
        self.body(value.body)
        self.mask = None
        self.close_loop(loop)

    def mask_bits(self, mask: str | None) -> str:
        return self.let(f"bitcast {self.masks} {mask} to i{self.lanes}")

    def when(self, value: Value) -> None:
        test, outer = value.args[0], self.mask
        taken = lanes_on = self.use(test, bool(test.shape))
        if test.shape:
            self.mask = self.let(f"and {self.masks} {outer}, {lanes_on}")
            taken = self.let(f"icmp ne i{self.lanes} {self.mask_bits(self.mask)}, 0")
        wide = any(result.shape for result in value.results)
        defaults = [self.use(default, wide) for default in value.args[1:]]
        inside, after, before = self.fresh(), self.fresh(), self.label
        self.lines.append(f"br i1 {taken}, label %{inside}, label %{after}")
        self.start(inside)
        self.body(value.body)
        merges = []
        for result, computed, default in zip(value.results, value.yields, defaults, strict=True):
            kind, chosen = self.kind(result.type, wide), self.use(computed, wide)
            if test.shape:
                chosen = self.let(
                    f"select {self.masks} {lanes_on}, {kind} {chosen}, {kind} {default}"
                )
            sources = f"[{chosen}, %{self.label}], [{default}, %{before}]"
            merges.append(f"%v{result.number} = phi {kind} {sources}")
        self.lines.append(f"br label %{after}")
        self.start(after)
        self.lines += merges
        self.mask = outer

    def tally(self, value: Value) -> None:
        pointer, operand = self.tallies[value.attr], self.use(value.args[0], True)
        kind = "i64" if value.op == "count" else self.vector("double")
        old = self.let(f"load {kind}, ptr {pointer}")
        if value.op == "count":
            bits = self.mask_bits(self.let(f"and {self.masks} {self.mask}, {operand}"))
            word = self.let(f"zext i{self.lanes} {bits} to i64")
            ones = self.let(self.intrinsic("llvm.ctpop.i64", "i64", ("i64", word)))
            new = self.let(f"add i64 {old}, {ones}")
        else:
            if value.op == "sum":
                new = self.let(f"fadd {kind} {old}, {operand}")
            else:
                larger = self.let(f"fcmp ogt {kind} {operand}, {old}")
                new = self.let(f"select {self.masks} {larger}, {kind} {operand}, {kind} {old}")
            new = self.let(f"select {self.masks} {self.mask}, {kind} {new}, {kind} {old}")
        self.lines.append(f"store {kind} {new}, ptr {pointer}")

    def write_tallies(self) -> None:
        row = self.let(f"mul i64 %block, {len(self.tallies)}")
        row = self.let(f"getelementptr double, ptr %tallies, i64 {row}")
        doubles, words = self.vector("double"), self.vector("i64")
        for slot, (name, pointer) in enumerate(self.tallies.items()):
            if self.program.tallies[name] == "count":
                total = self.let(f"sitofp i64 {self.let(f'load i64, ptr {pointer}')} to double")
            elif self.program.tallies[name] == "sum":
                parts = (doubles, self.let(f"load {doubles}, ptr {pointer}"))
                fold = f"llvm.vector.reduce.fadd.v{self.lanes}f64"
                total = self.let(self.intrinsic(fold, "double", ("double", "0.0"), parts))
            else:
                # Doubles that are not negative order as their bits do.
                parts = (words, self.let(f"load {words}, ptr {pointer}"))
                fold = f"llvm.vector.reduce.smax.v{self.lanes}i64"
                total = self.let(
                    f"bitcast i64 {self.let(self.intrinsic(fold, 'i64', parts))} to double"
                )
            address = self.let(f"getelementptr double, ptr {row}, i64 {slot}")
            self.lines.append(f"store double {total}, ptr {address}")

    def address(self, buffer: Buffer, index: Value) -> tuple[str, str, str]:
        """The element type in memory, its name in intrinsics, and the pointer or pointers."""
        element = "i8" if buffer.type == "bool" else _SCALARS[buffer.type]
        wide = index.shape == Shape.VARYING
        offset = f"{self.kind('i64', wide)} {self.use(index, wide)}"
        pointer = self.let(f"getelementptr {element}, ptr {self.pointers[buffer]}, {offset}")
        return element, f"v{self.lanes}{buffer.type.replace('bool', 'i8')}", pointer

    def store(self, value: Value) -> None:
        element, suffix, pointer = self.address(value.attr, value.args[0])
        kind, stored = self.vector(element), self.use(value.args[1], True)
        if value.type == "bool":
            stored = self.let(f"zext {self.masks} {stored} to {kind}")
        typed = (kind, stored), ("ptr", pointer), ("i32", "1"), (self.masks, str(self.mask))
        self.lines.append(self.intrinsic(f"llvm.masked.store.{suffix}.p0", "void", *typed))

    def load(self, value: Value) -> str:
        index = value.args[0]
        element, suffix, pointer = self.address(value.attr, index)
        kind = self.vector(element) if index.shape else element
        loaded = f"load {kind}, ptr {pointer}"
        if index.shape:
            name, where = f"llvm.masked.load.{suffix}.p0", "ptr"
            if index.shape == Shape.VARYING:
                name, where = f"llvm.masked.gather.{suffix}.v{self.lanes}p0", self.vector("ptr")
            rest = ("i32", "1"), (self.masks, str(self.mask)), (kind, "zeroinitializer")
            loaded = self.intrinsic(name, kind, (where, pointer), *rest)
        if value.type == "bool":
            return f"icmp ne {kind} {self.let(loaded)}, zeroinitializer"
        return loaded

    def call(self, value: Value, operands: list[str]) -> str:
        """A scalar function, called for each lane that is on."""
        if not value.shape:
            return self.intrinsic(value.attr, "double", *(("double", text) for text in operands))
        doubles, word = self.vector("double"), f"i{self.lanes}"
        slots = [f"%v{value.number}.{slot}" for slot in range(len(operands) + 1)]
        self.lines[:0] = [f"{slot} = alloca {doubles}" for slot in slots]
        for slot, text in zip(slots, [*operands, "zeroinitializer"], strict=True):
            self.lines.append(f"store {doubles} {text}, ptr {slot}")
        bits, lane = self.let(f"zext {word} {self.mask_bits(self.mask)} to i64"), f"%{self.fresh()}"
        loop = self.open_loop(lane, str(self.lanes), 1)
        is_on = self.let(f"trunc i64 {self.let(f'lshr i64 {bits}, {lane}')} to i1")
        inside, after = self.fresh(), self.fresh()
        self.lines.append(f"br i1 {is_on}, label %{inside}, label %{after}")
        self.start(inside)
        *sources, target = [self.let(f"getelementptr double, ptr {at}, i64 {lane}") for at in slots]
        typed = [("double", self.let(f"load double, ptr {source}")) for source in sources]
        result = self.let(self.intrinsic(value.attr, "double", *typed))
        self.lines.append(f"store double {result}, ptr {target}\nbr label %{after}")
        self.start(after)
        self.close_loop(loop)
        return f"load {doubles}, ptr {slots[-1]}"

    def expression(self, value: Value) -> str:
        op, wide = value.op, value.shape == Shape.VARYING
        if op == "load":
            return self.load(value)
        if op == "wanted":
            return f"icmp ne ptr {self.pointers[value.attr]}, null"
        first = value.args[0]
        if op == "convert" and first.shape == Shape.LINEAR and value.type == "i32":
            start = self.let(f"trunc i64 {self.use(first, False)} to i32")
            return f"freeze {self.vector('i32')} {self.counting_from('i32', start)}"
        operands = [self.use(arg, wide) for arg in value.args]
        source, kind = self.kind(first.type, wide), self.kind(value.type, wide)
        is_float = first.type[0] == "f"
        if op == "call":
            return self.call(value, operands)
        if op == "select":
            return f"select {source} {operands[0]}, {kind} {operands[1]}, {kind} {operands[2]}"
        if op == "bitcast":
            return f"bitcast {source} {operands[0]} to {kind}"
        if op == "convert":
            conversion = f"{_conversion(first.type, value.type)} {source} {operands[0]} to {kind}"
            return f"freeze {kind} {self.let(conversion)}" if "fptosi" in conversion else conversion
        if op in _INTRINSICS:
            name = f"llvm.{_INTRINSICS[op]}.{f'v{self.lanes}' if wide else ''}{value.type}"
            return self.intrinsic(name, kind, *((kind, text) for text in operands))
        if op in _FLOAT_TESTS:
            op = f"fcmp {_FLOAT_TESTS[op]}" if is_float else f"icmp {_INTEGER_TESTS[op]}"
        else:
            op = f"f{op}" if is_float else _INTEGER_OPS.get(op, op)
        return f"{op} {source} {', '.join(operands)}"


def _conversion(source: Type, target: Type) -> str:
    if source[0] != target[0]:
        return "sitofp" if target[0] == "f" else "fptosi"
    if source[0] == "f":
        return "fpext" if target == "f64" else "fptrunc"
    return "sext" if target == "i64" else "trunc"
