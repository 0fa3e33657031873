"""Makes one kernel of a module's entry: reads its statements, and inlines what it calls."""

import math
import re
from dataclasses import dataclass, replace

from ulpgate.gpu.ptx.kernel import (
    MAX_THREADS,
    TYPE_BITS,
    Address,
    Immediate,
    Instruction,
    Kernel,
    KernelError,
    Location,
    Operand,
    Parameter,
    Register,
    Special,
    UnsupportedError,
    Variable,
)
from ulpgate.gpu.ptx.parser import NAME, Declared, Function, Module, Scope, immediate

MAX_INSTRUCTIONS = 20_000
_MAX_CALL_DEPTH = 64
_STATEMENT = re.compile(rf"(?:@\s*(!?\s*{NAME})\s+)?([a-z][\w.:]*)(.*)", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|\([^)]*\)|[^,\s][^,]*")
_NAME_OF_NO_REGISTER = re.compile(r"(?<![\w$%.])[A-Za-z_$][\w$]*")
_CARRY = Register("carry", 32)
_OUT_OF_SCOPE = {
    "Blackwell's tensor cores": "tcgen05",
    "textures": "tex tld4 txq suld sust sured suq",
    "asynchronous copies": "cp mbarrier tensormap",
    "clusters": "mapa getctarank multimem clusterlaunchcontrol",
}
_FEATURES = {opcode: name for name, opcodes in _OUT_OF_SCOPE.items() for opcode in opcodes.split()}
# They order or time accesses, which here all take effect at once.
_IGNORED = frozenset({
    "membar", "fence", "nanosleep", "prefetch", "prefetchu", "griddepcontrol", "createpolicy",
})  # fmt: skip


def link(module: Module, entry: str) -> Kernel:
    kernel, linker = outline(module, entry), _Linker(module)
    passed: dict[str, Operand] = {item.name: item for item in kernel.parameters}
    linker.inline(_Frame(module.functions[entry], 0, passed, None, ()))
    return replace(kernel, instructions=linker.instructions)


def outline(module: Module, entry: str) -> Kernel:
    """All that a launch must know, without the instructions, which the simulator may refuse."""
    function = module.functions[entry]
    required, most = (
        tuple(map(int, re.findall(r"\d+", found[1]))) if found else None
        for name in ("reqntid", "maxntid")
        for found in [re.search(rf"\.{name}([\d\s,]+)", function.directives)]
    )
    reached, shared = [function], {}
    for caller in reached:
        for text, scope, _ in caller.statements:
            for name in _NAME_OF_NO_REGISTER.findall(text):
                found = (scope.find(name) or (None, None))[1]
                if isinstance(found, Variable) and found.space == "shared":
                    shared[found] = found.size or 0
                elif (callee := module.functions.get(name)) and callee not in reached:
                    reached.append(callee)
    most_threads = math.prod(most or [MAX_THREADS])
    return Kernel(entry, parameters_of(function), [], required, most_threads, sum(shared.values()))


def parameters_of(function: Function) -> list[Parameter]:
    declared = [function.scope.names[name] for name in function.parameters]
    return [
        Parameter(name, position, item.type, item.size)
        for position, (name, item) in enumerate(zip(function.parameters, declared, strict=True))
        if isinstance(item, Declared)
    ]


@dataclass(frozen=True)
class _Frame:
    """One call. `passed` maps its parameters to the kernel's, or to the caller's operands."""

    function: Function
    number: int
    passed: dict[str, Operand]
    called_at: Location | None
    callers: tuple[str, ...]


class _Linker:
    """A call's parameter becomes a register for each offset at which it is stored."""

    def __init__(self, module: Module) -> None:
        self.instructions: list[Instruction] = []
        self._module, self._serial = module, 0
        self._stored: dict[str, int] = {}  # the bits in each of those registers

    def _label(self) -> str:
        self._serial += 1
        return f"label {self._serial}"

    def inline(self, frame: _Frame) -> None:
        end = self._label()
        for text, scope, own_location in frame.function.statements:
            location = own_location or frame.called_at
            if len(self.instructions) > MAX_INSTRUCTIONS:
                raise UnsupportedError(f"the kernel has over {MAX_INSTRUCTIONS:,} instructions")
            try:
                self._statement(frame, text, scope, location, end)
            except KernelError as error:
                error.location = error.location or location
                raise
            except (ValueError, LookupError):
                raise KernelError(
                    f"cannot read `{' '.join(text.split())[:80]}`", location
                ) from None
        self.instructions.append(Instruction("label", (), (end,)))

    def _statement(
        self, frame: _Frame, text: str, scope: Scope, location: Location | None, end: str
    ) -> None:
        if text.endswith(":"):
            self.instructions.append(
                Instruction("label", (), (self._name(frame, scope, text[:-1]),))
            )
            return
        if not (found := _STATEMENT.fullmatch(text)):
            raise ValueError(text)
        opcode, *modifiers = found[2].split(".")
        if feature := _FEATURES.get(opcode, "clusters" if "cluster" in found[2] else None):
            raise UnsupportedError(f"the simulator lacks {feature}, which `{found[2]}` needs")
        guard = self._operand(frame, scope, found[1]) if found[1] else None
        if not (guard is None or (isinstance(guard, Register) and guard.bits == 1)):
            raise ValueError(text)
        if opcode in ("bar", "barrier"):
            variant = [f".{word}" for word in modifiers if word in ("warp", "red", "arrive")]
            opcode = "bar" + "".join(variant)
            modifiers = [m for m in modifiers if m not in ("warp", "red", "sync", "cta", "aligned")]
        skip = self._label()
        if is_branched := guard and opcode in ("call", "trap", "bar", "bar.red"):
            otherwise = replace(guard, negated=not guard.negated)
            self.instructions.append(Instruction("bra", (), (skip,), otherwise, location))
            guard = None
        texts = [item.strip() for item in _OPERAND.findall(found[3])]
        if opcode == "call":
            self._call(frame, scope, texts, location)
        elif opcode == "ret":
            self.instructions.append(Instruction("bra", (), (end,), guard, location))
        elif opcode not in _IGNORED:
            operands = tuple(self._operand(frame, scope, item) for item in texts)
            self._add(Instruction(opcode, tuple(modifiers), operands, guard, location))
        if is_branched:
            self.instructions.append(Instruction("label", (), (skip,)))

    def _add(self, made: Instruction) -> None:
        if made.opcode in ("ld", "st") and any(m.startswith("param") for m in made.modifiers):
            self.instructions += self._parameter_moves(made)
            return
        target, sources = made.operands[:1], made.operands[1:]
        if "cc" in made.modifiers:
            target = ((*target, _CARRY),)
        if made.opcode in ("addc", "subc", "madc"):
            sources = (*sources, _CARRY)
        self.instructions.append(replace(made, operands=(*target, *sources)))

    def _parameter_moves(self, access: Instruction) -> list[Instruction]:
        address, values = access.operands[:: -1 if access.opcode == "ld" else 1]
        if not isinstance(address, Address) or not isinstance(address.base, Parameter | str):
            raise UnsupportedError("the simulator lacks the addresses of parameters")
        type, moves = access.types[-1], []
        bits = TYPE_BITS[type]
        for slot, value in enumerate(values if isinstance(values, tuple) else (values,)):
            offset = address.offset + slot * bits // 8
            held: Operand = Address(address.base, offset)
            if isinstance(address.base, str):
                held = Register(name := f"{address.base}+{offset}", max(bits, 32))
                if access.opcode == "st":
                    self._stored[name] = bits
                elif bits > self._stored.get(name, 0) or held.bits != max(self._stored[name], 32):
                    raise UnsupportedError("the simulator cannot pass this structure in a call")
            operands = (value, held) if access.opcode == "ld" else (held, value)
            moves.append(replace(access, opcode="mov", modifiers=(type,), operands=operands))
        return moves

    def _call(self, frame: _Frame, scope: Scope, texts: list[str], at: Location | None) -> None:
        returned = texts.pop(0) if texts[0].startswith("(") else ""
        name, arguments = texts[0], "".join(texts[1:2])
        if name == "vprintf":  # prints nothing, and says so
            result = Address(self._operand(frame, scope, returned.strip("()")), 0)
            self._add(Instruction("st", ("param", "b32"), (result, Immediate(0)), None, at))
            return
        if name == "__assertfail":
            self.instructions.append(Instruction("trap", (), (), None, at))
            return
        callee, callers = self._module.functions.get(name), (*frame.callers, frame.function.name)
        if not callee:
            raise UnsupportedError(
                f"the simulator cannot call `{name}`: the PTX has no body for it"
            )
        if name in callers or len(callers) > _MAX_CALL_DEPTH:
            raise UnsupportedError(f"the simulator lacks recursion, which `{name}` uses")
        items = re.findall(r"[^\s,()]+", f"{returned} {arguments}")
        actual = [self._operand(frame, scope, item) for item in items]
        if not all(isinstance(item, str) for item in actual):
            raise UnsupportedError("the simulator passes arguments only as `.param` variables")
        self._serial += 1
        passed = dict(zip(callee.returns + callee.parameters, actual, strict=True))
        self.inline(_Frame(callee, self._serial, passed, at, callers))

    def _operand(self, frame: _Frame, scope: Scope, text: str) -> Operand:
        text = text.strip()
        if text[0] == "{" or "|" in text:
            return tuple(
                self._operand(frame, scope, part) for part in re.split("[,|]", text.strip("{}"))
            )
        if number := immediate(text):
            return number
        if text[0] == "!" and isinstance(
            test := self._name(frame, scope, text[1:].strip()), Register
        ):
            return replace(test, negated=True)
        if text[0] != "[" and "+" not in text:
            return self._name(frame, scope, text)
        base, *rest = re.split(r"\+|(?=-)", re.sub(r"[\[\]\s]", "", text), maxsplit=1)
        if not (offset := immediate(rest[0] if rest else "0")):
            raise ValueError(text)
        return Address(immediate(base) or self._name(frame, scope, base), int(offset.number))

    def _name(self, frame: _Frame, scope: Scope, name: str) -> Operand:
        if name == "_":
            return Register("unused", 64)
        if not (found := scope.find(name)):
            if name == "WARP_SZ":
                return Immediate(32)
            if name.startswith("%"):
                return Special(name)
            raise UnsupportedError(f"`{name[:60]}` is not a register, a variable or a label")
        owner, declared = found
        if isinstance(declared, Variable):
            if declared.initial is None:
                raise UnsupportedError(f"the simulator lacks tables of addresses, such as `{name}`")
            return declared
        if owner is frame.function.scope and name in frame.passed:
            return frame.passed[name]
        unique = f"{name} {owner.number} {frame.number}"
        return Register(unique, TYPE_BITS[declared.type]) if declared.space == "reg" else unique
