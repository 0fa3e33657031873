"""Kernel IR to LLVM IR text, with explicit vectors so that no auto-vectoriser is needed."""

import struct

from ulpgate.approximations.codegen.ir import Buffer, Program, Shape, Type, Value
from ulpgate.cpu.assembly import ATTRIBUTES, Assembly, Mask
from ulpgate.cpu.tables import TABLE

ENTRY, LAUNCHED = "sweep", "launched"
_SCALARS: dict[Type, str] = {
    "f64": "double", "f32": "float", "i64": "i64", "i32": "i32", "bool": "i1",
}  # fmt: skip
_INTEGER_OPS = {"div": "sdiv", "rem": "srem", "shr": "ashr"}
_FLOAT_TESTS = {"lt": "olt", "le": "ole", "eq": "oeq", "ne": "une"}
_INTEGER_TESTS = {"lt": "slt", "le": "sle", "eq": "eq", "ne": "ne"}
_INTRINSICS = {
    "abs": "fabs", "fma": "fma", "sqrt": "sqrt", "floor": "floor", "trunc": "trunc",
    "rint": "rint", "copysign": "copysign", "ctpop": "ctpop", "bitreverse": "bitreverse",
}  # fmt: skip


def emit(program: Program, lanes: int, features: str) -> tuple[str, list[Program]]:
    """Defines `sweep(buffers, blocks, statistics)`, where `buffers` is an array of pointers.

    Also gives the programs that it launches. The array `launched` must hold their addresses.
    """
    emitter = _Emitter(program, lanes, features)
    return emitter.module(), list(emitter.launched)


def _bits(type: Type) -> int:
    return 64 if type.endswith("64") else 32


class _Emitter(Assembly):
    """Uniform values are scalars, and a linear value is the scalar of its first lane."""

    def __init__(self, program: Program, lanes: int, features: str) -> None:
        super().__init__(lanes, "+avx512bw" in features)
        self.program, self.converts_half = program, "+f16c" in features or "+neon" in features
        self.all_lanes = Mask(f"splat (i{self.mask_bits()} -1)", self.mask_bits())
        self.active = self.in_bounds = self.all_lanes  # the lanes that are on, inside `each`
        self.doubles = 8 if self.has_mask_registers else 4  # in a register
        self.launched: dict[Program, int] = {}
        self.names: dict[int, str] = {}
        self.masks: dict[int, Mask] = {}
        self.pointers = {buffer: f"%buffer{slot}" for slot, buffer in enumerate(program.buffers)}
        self.statistics = {
            name: (f"%statistic{slot}", "i32" if kind == "count" else f"<{self.doubles} x double>")
            for slot, (name, kind) in enumerate(program.statistics.items())
        }

    def module(self) -> str:
        for slot, pointer in enumerate(self.pointers.values()):
            address = self.let(f"getelementptr ptr, ptr %buffers, i64 {slot}")
            self.lines.append(f"{pointer} = load ptr, ptr {address}")
        for buffer, values in self.program.constants.items():
            self.pointers[buffer] = self.constant_bytes(buffer.name, values.tobytes())
        self.lines += [f"{pointer} = alloca {kind}" for pointer, kind in self.statistics.values()]
        blocks = self.open_loop("%block", "%blocks", 1)
        self.lines += [
            f"store {kind} zeroinitializer, ptr {at}" for at, kind in self.statistics.values()
        ]
        self.body(self.program.body)
        self.write_statistics()
        self.close_loop(blocks)
        if self.launched:
            widest = max(len(program.buffers) for program in self.launched)
            self.lines.insert(0, f"%passed = alloca [{widest} x ptr]")
            kind = f"[{len(self.launched)} x ptr]"
            self.declarations[LAUNCHED] = f"@{LAUNCHED} = dso_local global {kind} zeroinitializer"
        more = "".join(f", i64 %argument{at}" for at in range(self.program.arguments))
        parameters = f"ptr %buffers, i64 %blocks, ptr %statistics{more}"
        head = f"define void @{ENTRY}({parameters}) {ATTRIBUTES} {{"
        return "\n".join([head, "entry:", *self.lines, "ret void\n}", *self.declarations.values()])

    def kind(self, type: Type, wide: bool) -> str:
        return self.vector(_SCALARS[type]) if wide else _SCALARS[type]

    def use(self, value: Value, wide: bool) -> str:
        scalar = _SCALARS[value.type]
        if value.op == "const":
            is_float = value.type[0] == "f"
            text = f"0x{struct.pack('>d', value.attr).hex()}" if is_float else str(int(value.attr))
            return f"splat ({scalar} {text})" if wide else text
        name = "%block" if value.op == "block" else self.names[value.number]
        if not wide or value.shape == Shape.VARYING:
            return name
        return self.counting_from(scalar, name) if value.shape else self.splat(scalar, name)

    def mask(self, value: Value, bits: int = 32) -> Mask:
        """A boolean as a mask. `bits` serves if it is uniform, and so has no width yet."""
        if value.shape:
            return self.masks[value.number]
        bits = self.mask_bits(bits)
        if value.op == "const":
            return Mask(f"splat (i{bits} {-int(value.attr)})", bits)
        ones = self.use(value, False)
        ones = ones if bits == 1 else self.let(f"sext i1 {ones} to i{bits}")
        return Mask(self.splat(f"i{bits}", ones), bits)

    def narrowest(self, values: list[Value]) -> int:
        return min(
            (self.masks[value.number].bits for value in values if value.shape),
            default=self.mask_bits(),
        )

    def body(self, values: list[Value]) -> None:
        for value in values:
            if value.op in ("each", "repeat"):
                self.loop(value)
            elif value.op == "when":
                self.when(value)
            elif value.op == "cycle":
                self.cycle(value)
            elif value.op == "poke":
                self.poke(value.attr, *(self.use(arg, True) for arg in value.args))
            elif value.op == "permute":
                target, source, bits, indices = value.attr
                to, start = map(self.access, (target, source), value.args)
                self.permute(to[2], start[2], bits, indices)
            elif value.op == "view":
                self.pointers[value.attr] = self.host_pointer(value.args[0])
            elif value.op in ("read", "write"):
                self.scalar_access(value)
            elif value.op == "launch":
                self.launch(value)
            elif value.op in ("count", "sum", "max"):
                self.accumulate(value)
            elif value.op == "store":
                self.store(value)
            elif value.type == "bool" and value.shape:
                self.masks[value.number] = self.lane_test(value)
            elif value.op != "block":
                self.names[value.number] = self.expression(value)

    def loop(self, value: Value) -> None:
        counter = self.names[value.results[0].number] = f"%{self.fresh()}"
        count = self.use(value.args[0], False)
        loop = self.open_loop(counter, count, self.lanes if value.op == "each" else 1)
        if value.op == "each" and value.args[0].op == "const" and not int(count) % self.lanes:
            self.active = self.in_bounds = self.all_lanes
        elif value.op == "each":
            left = self.let(f"trunc i64 {self.let(f'sub i64 {count}, {counter}')} to i32")
            limit = self.splat("i32", left)
            inside = self.let(f"icmp slt {self.vector('i32')} {self.steps('i32')}, {limit}")
            self.active = self.in_bounds = self.mask_of(inside, 32)
        self.body(value.body)
        self.close_loop(loop)

    def launch(self, value: Value) -> None:
        program, buffers = value.attr
        for slot, buffer in enumerate(buffers):
            address = self.let(f"getelementptr ptr, ptr %passed, i64 {slot}")
            self.lines.append(f"store ptr {self.pointers[buffer]}, ptr {address}")
        slot = self.launched.setdefault(program, len(self.launched))
        entry = self.let(f"load ptr, ptr getelementptr (ptr, ptr @{LAUNCHED}, i64 {slot})")
        blocks, *more = (f"i64 {self.use(arg, False)}" for arg in value.args)
        self.lines.append(
            f"call void {entry}({', '.join(['ptr %passed', blocks, 'ptr null', *more])})"
        )

    def host_pointer(self, address: Value) -> str:
        return self.let(f"inttoptr i64 {self.use(address, False)} to ptr")

    def scalar_access(self, value: Value) -> None:
        kind, at = f"i{8 * value.attr}", f"ptr {self.host_pointer(value.args[0])}, align 1"
        if value.op == "write":
            text = self.use(value.args[1], False)
            text = text if kind == "i64" else self.let(f"trunc i64 {text} to {kind}")
            self.lines.append(f"store {kind} {text}, {at}")
        else:
            text = self.let(f"load {kind}, {at}")
            is_narrow = value.attr < 4
            self.names[value.number] = self.let(f"zext {kind} {text} to i32") if is_narrow else text

    def cycle(self, value: Value) -> None:
        self.close_branch(head := self.fresh())
        self.body(value.body)
        again, after = self.use(value.yields[0], False), self.fresh()
        self.lines.append(f"br i1 {again}, label %{head}, label %{after}")
        self.start(after)

    def when(self, value: Value) -> None:
        test, outer = value.args[0], self.active
        # Lanes past the end of a loop may as well enter, which saves a mask at most branches.
        deciding = self.mask(test) if test.shape else None
        if deciding and outer is not self.in_bounds:
            deciding = self.combined("and", outer, deciding, deciding.bits)
        taken = self.any_lane(deciding) if deciding else self.use(test, False)
        wide = any(result.shape for result in value.results)
        widths = [
            self.narrowest([test, item]) if item.type == "bool" and wide else 0
            for item in value.args[1:]
        ]

        def text(item: Value, bits: int) -> str:
            return self.resized(self.mask(item, bits), bits) if bits else self.use(item, wide)

        defaults = list(map(text, value.args[1:], widths))
        before, after = self.label, self.open_branch(taken)
        if deciding and outer is self.in_bounds:
            deciding = self.combined("and", outer, deciding, deciding.bits)
        self.active = deciding or outer
        self.body(value.body)
        merges = []
        for result, item, default, bits in zip(
            value.results, value.yields, defaults, widths, strict=True
        ):
            kind = self.vector(f"i{bits}") if bits else self.kind(result.type, wide)
            chosen = text(item, bits)
            if test.shape:
                flags = self.flags(self.mask(test), bits or _bits(result.type))
                chosen = self.let(
                    f"select {self.vector('i1')} {flags}, {kind} {chosen}, {kind} {default}"
                )
            name = self.names[result.number] = f"%{self.fresh()}"
            self.masks[result.number] = Mask(name, bits)
            merges.append(f"{name} = phi {kind} [{chosen}, %{self.label}], [{default}, %{before}]")
        self.close_branch(after)
        self.lines += merges
        self.active = outer

    def accumulate(self, value: Value) -> None:
        (pointer, kind), operand = self.statistics[value.attr], value.args[0]
        old = self.let(f"load {kind}, ptr {pointer}")
        if value.op == "count":
            counted = self.combined("and", self.active, self.mask(operand), self.active.bits)
            self.overwrite(kind, self.let(f"add i32 {old}, {self.lanes_set(counted)}"), pointer)
            return
        doubles, flags = self.vector("double"), self.flags(self.active, 64)
        kept = f"{doubles} {self.use(operand, True)}, {doubles} zeroinitializer"
        parts, count = [self.let(f"select {self.vector('i1')} {flags}, {kept}")], self.lanes
        while count > self.doubles:
            parts = [half for part in parts for half in self.halves("double", part, count)]
            count //= 2
        for part in parts:
            if value.op == "sum":
                old = self.let(f"fadd {kind} {old}, {part}")
            else:
                larger = self.let(f"fcmp ogt {kind} {part}, {old}")
                old = self.let(f"select <{count} x i1> {larger}, {kind} {part}, {kind} {old}")
        self.overwrite(kind, old, pointer)

    def overwrite(self, kind: str, value: str, pointer: str) -> None:
        """Volatile, or LLVM makes a blend and a store into a masked store, which is slow on AMD."""
        self.lines.append(f"store volatile {kind} {value}, ptr {pointer}, align 1")

    def write_statistics(self) -> None:
        row = self.let(f"mul i64 %block, {len(self.statistics)}")
        row = self.let(f"getelementptr double, ptr %statistics, i64 {row}")
        for slot, (name, (pointer, kind)) in enumerate(self.statistics.items()):
            lanes, fold = (kind, self.let(f"load {kind}, ptr {pointer}")), "llvm.vector.reduce"
            if self.program.statistics[name] == "count":
                total = f"sitofp i32 {lanes[1]} to double"
            elif self.program.statistics[name] == "sum":
                total = self.intrinsic(
                    f"{fold}.fadd.v{self.doubles}f64", "double", ("double", "0.0"), lanes
                )
            else:
                total = self.intrinsic(f"{fold}.fmax.v{self.doubles}f64", "double", lanes)
                total = total.replace("call", "call nnan nsz")
            address = self.let(f"getelementptr double, ptr {row}, i64 {slot}")
            self.lines.append(f"store double {self.let(total)}, ptr {address}")

    def access(self, buffer: Buffer, index: Value) -> tuple[str, str, str]:
        """The element type in memory, its name in intrinsics, and the pointer or pointers."""
        element = "i8" if buffer.type == "bool" else _SCALARS[buffer.type]
        if buffer.role == "local" and buffer not in self.pointers:
            self.pointers[buffer] = f"%{buffer.name}"
            self.lines.insert(0, f"%{buffer.name} = alloca {element}")
        wide = index.shape == Shape.VARYING
        offset = f"{self.kind('i64', wide)} {self.use(index, wide)}"
        pointer = self.let(f"getelementptr {element}, ptr {self.pointers[buffer]}, {offset}")
        return element, f"v{self.lanes}{buffer.type.replace('bool', 'i8')}", pointer

    def lanes_on(self, type: Type) -> list[tuple[str, str]]:
        return [("i32", "1"), (self.vector("i1"), self.flags(self.active, _bits(type)))]

    def store(self, value: Value) -> None:
        element, _, pointer = self.access(value.attr, value.args[0])
        if not value.args[0].shape:
            text = self.use(value.args[1], False)
            text = self.let(f"zext i1 {text} to i8") if value.type == "bool" else text
            self.lines.append(f"store {element} {text}, ptr {pointer}")
            return
        # Buffers have a vector's slack at their end, so lanes that are off can be written back.
        kind, bits = self.vector(element), 8 if value.type == "bool" else _bits(value.type)
        if value.type == "bool":
            new = self.let(f"and {kind} {self.resized(self.mask(value.args[1]), 8)}, splat (i8 1)")
        else:
            new = self.use(value.args[1], True)
        if self.active is not self.all_lanes:
            old = self.let(f"load {kind}, ptr {pointer}, align 1")
            flags = self.flags(self.active, bits)
            new = self.let(f"select {self.vector('i1')} {flags}, {kind} {new}, {kind} {old}")
        self.overwrite(kind, new, pointer)

    def load(self, value: Value) -> str:
        index = value.args[0]
        element, suffix, pointer = self.access(value.attr, index)
        kind = self.vector(element) if index.shape else element
        loaded = f"load {kind}, ptr {pointer}"
        if value.args[1:]:
            start = self.let(f"extractelement {self.vector('ptr')} {pointer}, i32 0")
            both, evens = f"<{2 * self.lanes} x {element}>", range(0, 2 * self.lanes, 2)
            loaded = f"shufflevector {both} {self.let(f'load {both}, ptr {start}, align 1')}, "
            loaded += f"{both} poison, {self.vector('i32')} {self.steps('i32', evens)}"
        elif index.shape == Shape.LINEAR and (
            self.active is self.all_lanes
            or (value.attr.role == "scratch" and self.active is self.in_bounds)
        ):
            loaded += ", align 1"
        elif index.shape:
            name, where = f"llvm.masked.load.{suffix}.p0", "ptr"
            if index.shape == Shape.VARYING:
                name, where = f"llvm.masked.gather.{suffix}.v{self.lanes}p0", self.vector("ptr")
            rest = [*self.lanes_on(value.type), (kind, "zeroinitializer")]
            if value.attr.name.startswith(TABLE):
                rest[1] = self.vector("i1"), "splat (i1 true)"  # any index is inside a table
            loaded = self.intrinsic(name, kind, (where, pointer), *rest)
        if value.type == "bool":
            loaded = f"icmp ne {kind} {self.let(loaded)}, zeroinitializer"
        return self.let(loaded)

    def call(self, value: Value, operands: list[str]) -> str:
        """A scalar function, called for each lane that is on."""
        if not value.shape:
            return self.intrinsic(value.attr, "double", *(("double", text) for text in operands))
        doubles = self.vector("double")
        slots = [f"%{self.fresh()}" for _ in range(len(operands) + 1)]
        self.lines[:0] = [f"{slot} = alloca {doubles}" for slot in slots]
        for slot, text in zip(slots, [*operands, "zeroinitializer"], strict=True):
            self.lines.append(f"store {doubles} {text}, ptr {slot}")
        bits, lane = self.let(f"zext i32 {self.packed(self.active)} to i64"), f"%{self.fresh()}"
        loop = self.open_loop(lane, str(self.lanes), 1)
        after = self.open_branch(
            self.let(f"trunc i64 {self.let(f'lshr i64 {bits}, {lane}')} to i1")
        )
        *sources, target = [self.let(f"getelementptr double, ptr {at}, i64 {lane}") for at in slots]
        typed = [("double", self.let(f"load double, ptr {source}")) for source in sources]
        result = self.let(self.intrinsic(value.attr, "double", *typed))
        self.lines.append(f"store double {result}, ptr {target}")
        self.close_branch(after)
        self.close_loop(loop)
        return f"load {doubles}, ptr {slots[-1]}"

    def lane_test(self, value: Value) -> Mask:
        if value.op == "load" or value.op in _FLOAT_TESTS:
            return self.mask_of(self.expression(value), _bits(value.args[0].type))
        bits = self.narrowest(value.args)
        a, b, *other = (self.mask(arg, bits) for arg in value.args)
        if value.op != "select":
            return self.combined(value.op, a, b, bits)
        change = self.combined("and", a, self.combined("xor", b, other[0], bits), bits)
        return self.combined("xor", change, other[0], bits)

    def expression(self, value: Value) -> str:
        if value.op == "load":
            return self.load(value)
        if value.op == "peek":
            return self.peek(value.attr, self.use(value.args[0], True))
        if value.op == "argument":
            return f"%argument{value.attr}"
        if value.op == "address":
            return self.let(f"ptrtoint ptr {self.pointers[value.attr]} to i64")
        if value.op == "wanted":
            return self.let(f"icmp ne ptr {self.pointers[value.attr]}, null")
        first, wide = value.args[0], value.shape == Shape.VARYING
        kind = self.kind(value.type, wide)
        if value.op == "select":
            test = (
                f"{self.vector('i1')} {self.flags(self.mask(first), _bits(value.type))}"
                if first.shape
                else f"i1 {self.use(first, False)}"
            )
            a, b = (self.use(arg, wide) for arg in value.args[1:])
            return self.let(f"select {test}, {kind} {a}, {kind} {b}")
        if value.op == "half":
            if not self.converts_half:
                return self.use(value.args[1], wide)
            half = self.vector("half") if wide else "half"
            narrow = self.let(f"fptrunc {kind} {self.use(first, wide)} to {half}")
            return self.let(f"fpext {half} {narrow} to {kind}")
        if value.op == "convert" and first.shape == Shape.LINEAR and value.type == "i32":
            return self.counting_from("i32", self.let(f"trunc i64 {self.use(first, False)} to i32"))
        return self.let(self.arithmetic(value, [self.use(arg, wide) for arg in value.args], wide))

    def arithmetic(self, value: Value, operands: list[str], wide: bool) -> str:
        op, first = value.op, value.args[0]
        source, kind = self.kind(first.type, wide), self.kind(value.type, wide)
        if op == "call":
            return self.call(value, operands)
        if op == "bitcast":
            return f"bitcast {source} {operands[0]} to {kind}"
        if op == "convert":
            conversion = f"{_conversion(first.type, value.type)} {source} {operands[0]} to {kind}"
            # A freeze stops poison, and stops LLVM from merging two roundings into one.
            return f"freeze {kind} {self.let(conversion)}"
        suffix = f"{f'v{self.lanes}' if wide else ''}{value.type}"
        if op == "ctlz":
            return self.intrinsic(f"llvm.ctlz.{suffix}", kind, (kind, operands[0]), ("i1", "false"))
        if op in _INTRINSICS:
            typed = [(kind, text) for text in operands]
            return self.intrinsic(f"llvm.{_INTRINSICS[op]}.{suffix}", kind, *typed)
        is_float = first.type[0] == "f"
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
