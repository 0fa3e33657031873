"""Writes LLVM IR text: names, loops, vectors and masks."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

ATTRIBUTES = 'nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512"'


class Mask(NamedTuple):
    """Lanes of all ones or all zeros, as wide as the values that were compared.

    With mask registers they are one bit wide. Without, vectors of i1 would be packed and unpacked
    at every branch.
    """

    text: str
    bits: int


class Loop(NamedTuple):
    counter: str
    head: str
    after: str
    step: int


class Assembly:
    def __init__(self, lanes: int, has_mask_registers: bool = False) -> None:
        self.lanes, self.has_mask_registers = lanes, has_mask_registers
        self.lines: list[str] = []
        self.declarations: dict[str, str] = {}
        self.label = "entry"
        self._serial = 0

    def fresh(self) -> str:
        self._serial += 1
        return f"t{self._serial}"

    def let(self, expression: str) -> str:
        self.lines.append(f"%{(name := self.fresh())} = {expression}")
        return f"%{name}"

    def start(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.label = label

    def intrinsic(self, name: str, returns: str, *typed: tuple[str, str]) -> str:
        kinds = ", ".join(kind for kind, _ in typed)
        self.declarations[name] = f"declare {returns} @{name}({kinds})"
        return f"call {returns} @{name}({', '.join(f'{kind} {text}' for kind, text in typed)})"

    def open_loop(self, counter: str, count: str, step: int) -> Loop:
        head, inside, after, before = self.fresh(), self.fresh(), self.fresh(), self.label
        self.lines.append(f"br label %{head}")
        self.start(head)
        self.lines.append(f"{counter} = phi i64 [0, %{before}], [%{head}.next, %{head}.latch]")
        more = self.let(f"icmp slt i64 {counter}, {count}")
        self.lines.append(f"br i1 {more}, label %{inside}, label %{after}")
        self.start(inside)
        return Loop(counter, head, after, step)

    def close_loop(self, loop: Loop) -> None:
        self.lines.append(f"br label %{loop.head}.latch\n{loop.head}.latch:")
        self.lines.append(f"%{loop.head}.next = add i64 {loop.counter}, {loop.step}")
        self.lines.append(f"br label %{loop.head}")
        self.start(loop.after)

    def open_branch(self, test: str) -> str:
        inside, after = self.fresh(), self.fresh()
        self.lines.append(f"br i1 {test}, label %{inside}, label %{after}")
        self.start(inside)
        return after

    def close_branch(self, after: str) -> None:
        self.lines.append(f"br label %{after}")
        self.start(after)

    def vector(self, scalar: str) -> str:
        return f"<{self.lanes} x {scalar}>"

    def splat(self, scalar: str, name: str) -> str:
        kind, indices = self.vector(scalar), self.vector("i32")
        first = self.let(f"insertelement {kind} poison, {scalar} {name}, i32 0")
        return self.let(f"shufflevector {kind} {first}, {kind} poison, {indices} zeroinitializer")

    def steps(self, scalar: str, lanes: Iterable[int] | None = None) -> str:
        return f"<{', '.join(f'{scalar} {lane}' for lane in lanes or range(self.lanes))}>"

    def counting_from(self, scalar: str, first: str) -> str:
        start = self.splat(scalar, first)
        return self.let(f"add {self.vector(scalar)} {start}, {self.steps(scalar)}")

    def mask_bits(self, compared_bits: int = 32) -> int:
        return 1 if self.has_mask_registers else compared_bits

    def mask_of(self, flags: str, bits: int) -> Mask:
        return Mask(self.resized(Mask(flags, 1), bits := self.mask_bits(bits)), bits)

    def resized(self, mask: Mask, bits: int) -> str:
        if mask.bits == bits:
            return mask.text
        source, target = self.vector(f"i{mask.bits}"), self.vector(f"i{bits}")
        return self.let(
            f"{'sext' if bits > mask.bits else 'trunc'} {source} {mask.text} to {target}"
        )

    def flags(self, mask: Mask, bits: int) -> str:
        """The mask as i1, for choosing between values that are `bits` wide."""
        if mask.bits == 1:
            return mask.text
        return self.let(
            f"icmp slt {self.vector(f'i{bits}')} {self.resized(mask, bits)}, zeroinitializer"
        )

    def combined(self, op: str, a: Mask, b: Mask, bits: int) -> Mask:
        operands = f"{self.resized(a, bits)}, {self.resized(b, bits)}"
        return Mask(self.let(f"{op} {self.vector(f'i{bits}')} {operands}"), bits)

    def any_lane(self, mask: Mask) -> str:
        text, count = mask.text, self.lanes
        while count * mask.bits > 256:
            (low, high), count = self.halves(f"i{mask.bits}", text, count), count // 2
            text = self.let(f"or <{count} x i{mask.bits}> {low}, {high}")
        if mask.bits > 1:
            text = self.let(f"icmp slt <{count} x i{mask.bits}> {text}, zeroinitializer")
        packed = self.let(f"bitcast <{count} x i1> {text} to i{count}")
        return self.let(f"icmp ne i{count} {packed}, 0")

    def packed(self, mask: Mask) -> str:
        """An i32 with a bit for each lane."""
        word, flags = f"i{self.lanes}", self.flags(mask, mask.bits)
        bits = self.let(f"bitcast {self.vector('i1')} {flags} to {word}")
        return bits if self.lanes == 32 else self.let(f"zext {word} {bits} to i32")

    def lanes_set(self, mask: Mask) -> str:
        return self.let(self.intrinsic("llvm.ctpop.i32", "i32", ("i32", self.packed(mask))))

    def halves(self, scalar: str, text: str, count: int) -> list[str]:
        kind, half = f"<{count} x {scalar}>", count // 2
        shuffle = f"shufflevector {kind} {text}, {kind} poison, <{half} x i32>"
        return [
            self.let(f"{shuffle} {self.steps('i32', range(at, at + half))}") for at in (0, half)
        ]

    def constant_bytes(self, name: str, data: bytes) -> str:
        text = "\\" + data.hex("\\") if data else ""
        self.declarations[name] = (
            f'@{name} = private constant [{len(data)} x i8] c"{text}", align 8'
        )
        return f"@{name}"

    def permute(self, target: str, source: str, bits: int, indices: Sequence[int]) -> None:
        """Each vector of the target merges, one by one, the source's vectors that it draws on."""
        count = self.lanes * 32 // bits
        kind = f"<{count} x i{bits}>"

        def place(pointer: str, vector: int) -> str:
            return f"ptr {self.let(f'getelementptr {kind}, ptr {pointer}, i64 {vector}')}, align 1"

        needed = sorted({index // count for index in indices})
        loaded = {vector: self.let(f"load {kind}, {place(source, vector)}") for vector in needed}
        for start in range(0, len(indices), count):
            wanted = [divmod(index, count) for index in indices[start : start + count]]
            first, *others = sorted({vector for vector, _ in wanted})
            merged, order = loaded[first], [lane for _, lane in wanted]
            for other in others or [first]:
                picks = [
                    count + lane if vector == other else kept
                    for (vector, lane), kept in zip(wanted, order, strict=True)
                ]
                both, order = f"{kind} {merged}, {kind} {loaded[other]}", list(range(count))
                merged = self.let(
                    f"shufflevector {both}, <{count} x i32> {self.steps('i32', picks)}"
                )
            self.lines.append(f"store {kind} {merged}, {place(target, start // count)}")

    def peek(self, size: int, addresses: str) -> str:
        stored, kind = self.vector(f"i{8 * size}"), self.vector(f"i{max(8 * size, 32)}")
        name = self._access_function("peek", size)
        loaded = self.let(f"call {stored} @{name}({self.vector('i64')} {addresses})")
        return loaded if stored == kind else self.let(f"zext {stored} {loaded} to {kind}")

    def poke(self, size: int, addresses: str, values: str) -> None:
        stored, kind = self.vector(f"i{8 * size}"), self.vector(f"i{max(8 * size, 32)}")
        values = values if stored == kind else self.let(f"trunc {kind} {values} to {stored}")
        name = self._access_function("poke", size)
        self.lines.append(f"call void @{name}({self.vector('i64')} {addresses}, {stored} {values})")

    def _access_function(self, op: str, size: int) -> str:
        """One access where the addresses are consecutive, else one for each lane.

        It is a function because a copy at each use would take most of the time to compile.
        """
        if (name := f"{op}{size}") in self.declarations:
            return name
        code, element, words = Assembly(self.lanes), f"i{8 * size}", self.vector("i64")
        kind, flags = self.vector(element), f"i{self.lanes}"

        def access(lane: int, type: str, value: str) -> str:
            address = code.let(f"extractelement {words} %at, i32 {lane}")
            where = f"ptr {code.let(f'inttoptr i64 {address} to ptr')}, align 1"
            if op == "peek":
                return code.let(f"load {type}, {where}")
            code.lines.append(f"store {type} {value}, {where}")
            return ""

        first = code.splat("i64", code.let(f"extractelement {words} %at, i32 0"))
        steps = code.steps("i64", range(0, size * self.lanes, size))
        same = code.let(f"icmp eq {words} %at, {code.let(f'add {words} {first}, {steps}')}")
        same = code.let(f"bitcast {self.vector('i1')} {same} to {flags}")
        apart = code.open_branch(code.let(f"icmp eq {flags} {same}, -1"))
        returns = kind if op == "peek" else "void"
        code.lines.append(f"ret {returns} {access(0, kind, '%values')}")
        code.start(apart)
        gathered = "poison" if op == "peek" else ""
        for lane in range(self.lanes):
            if op == "peek":
                loaded = f"{element} {access(lane, element, '')}"
                gathered = code.let(f"insertelement {kind} {gathered}, {loaded}, i32 {lane}")
            else:
                access(lane, element, code.let(f"extractelement {kind} %values, i32 {lane}"))
        parameters = f"{words} %at" + ("" if op == "peek" else f", {kind} %values")
        head = f"define internal {returns} @{name}({parameters}) noinline {ATTRIBUTES} {{"
        self.declarations[name] = "\n".join([head, *code.lines, f"ret {returns} {gathered}\n}}"])
        return name
