"""Makes one kernel of a module's entry: reads its statements, and inlines what it calls."""

import math
import re
from dataclasses import dataclass, replace

from ulpgate.gpu.ptx.flow import MEETINGS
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
_BARRIER_KINDS = ("warp", "red", "arrive")
_CARRY = Register("carry", 32)
_OUT_OF_SCOPE = {
    "Blackwell's tensor cores": "tcgen05",
    "textures": "tex tld4 txq suld sust sured suq",
    "clusters": "mapa getctarank multimem clusterlaunchcontrol",
}
_FEATURES = {opcode: name for name, opcodes in _OUT_OF_SCOPE.items() for opcode in opcodes.split()}
# They tune speed, or order accesses in ways that the simulator does not check.
_IGNORED = re.compile(
    r"nanosleep|prefetch|griddepcontrol|createpolicy|setmaxnreg|cp\.async\.bulk\.prefetch"
    r"|(fence|membar)\.(proxy|mbarrier_init)"
)
# Without a cluster, this names the block's own shared memory.
_COPY_TO_OWN_BLOCK = re.compile(r"(?<=\.shared::)cluster(?=\.global\.)")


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
        self._addressed: dict[Parameter, Variable] = {}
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
        if _IGNORED.match(found[2]):
            return
        opcode, *modifiers = (name := _COPY_TO_OWN_BLOCK.sub("cta", found[2])).split(".")
        opcode = "fence" if opcode == "membar" else opcode
        if feature := _FEATURES.get(opcode, "clusters" if "cluster" in name else None):
            raise UnsupportedError(f"the simulator lacks {feature}, which `{found[2]}` needs")
        guard = self._operand(frame, scope, found[1]) if found[1] else None
        if not (guard is None or (isinstance(guard, Register) and guard.bits == 1)):
            raise ValueError(text)
        if opcode in ("bar", "barrier"):
            variant = [f".{word}" for word in modifiers if word in _BARRIER_KINDS]
            opcode = "bar" + "".join(variant)
            modifiers = [
                m for m in modifiers if m not in (*_BARRIER_KINDS, "sync", "cta", "aligned")
            ]
        skip = self._label()
        if is_branched := guard and opcode in ("call", "trap", *MEETINGS):
            otherwise = replace(guard, negated=not guard.negated)
            self.instructions.append(Instruction("bra", (), (skip,), otherwise, location))
            guard = None
        texts = [item.strip() for item in _OPERAND.findall(found[3])]
        if opcode == "call":
            self._call(frame, scope, texts, location)
        elif opcode == "ret":
            self.instructions.append(Instruction("bra", (), (end,), guard, location))
        else:
            operands = tuple(self._operand(frame, scope, item) for item in texts)
            self._add(Instruction(opcode, tuple(modifiers), operands, guard, location))
        if is_branched:
            self.instructions.append(Instruction("label", (), (skip,)))

    def _add(self, made: Instruction) -> None:
        is_of_parameter = any(word.startswith("param") for word in made.modifiers)
        if is_of_parameter and made.opcode in ("ld", "st"):
            address = made.operands[made.opcode == "ld"]
            if isinstance(address, Address) and isinstance(address.base, Parameter | str):
                self.instructions += self._parameter_moves(made, address)
                return
        made = replace(made, operands=tuple(map(self._in_memory, made.operands)))
        if is_of_parameter and made.opcode == "cvta":
            made = replace(made, opcode="mov", modifiers=made.modifiers[-1:])
        target, sources = made.operands[:1], made.operands[1:]
        if "cc" in made.modifiers:
            target = ((*target, _CARRY),)
        if made.opcode in ("addc", "subc", "madc"):
            sources = (*sources, _CARRY)
        self.instructions.append(replace(made, operands=(*target, *sources)))

    def _in_memory(self, operand: Operand) -> Operand:
        """A kernel's parameter whose address is taken becomes a variable of the same name."""
        if isinstance(operand, Address):
            return Address(self._in_memory(operand.base), operand.offset)
        if isinstance(operand, tuple):
            return tuple(map(self._in_memory, operand))
        if isinstance(operand, Parameter):
            return self._addressed.setdefault(
                operand, Variable(operand.name, "param", operand.size)
            )
        return operand

    def _parameter_moves(self, access: Instruction, address: Address) -> list[Instruction]:
        values, type, moves = access.operands[access.opcode == "st"], access.types[-1], []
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
        if text[0] == "[" and "," in text:  # a tensor's descriptor, and a place in the tensor
            descriptor, *place = re.findall(r"[^\s,\[\]{}]+", text)
            return tuple(self._operand(frame, scope, part) for part in (f"[{descriptor}]", *place))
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
