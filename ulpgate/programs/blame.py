"""What a kernel did wrong, by its source lines."""

import math

from ulpgate.gpu.ptx.blame import Culprit, Evaluated
from ulpgate.gpu.ptx.kernel import Location
from ulpgate.programs.device import LineText, Record, quoted
from ulpgate.schema.blame import Blame
from ulpgate.schema.report import Step

_VERBS = {
    "overflow": "overflows",
    "domain": "has no value",
    "underflow": "underflows to zero",
    "cancellation": "cancels to zero",
    "rounding": "loses accuracy",
}
_FORMAT_NAMES = {
    "f16": "fp16", "f32": "fp32", "f64": "fp64", "e4m3": "fp8e4m3fn", "e5m2": "fp8e5m2",
}  # fmt: skip


def last_store(record: Record) -> Location | None:
    """To global memory, in the kernel that was launched last."""
    stores = (
        made.location
        for made in reversed(record.last_kernel.instructions if record.last_kernel else [])
        if made.opcode in ("st", "atom", "red")
        and not any(word.startswith(("shared", "local")) for word in made.modifiers)
    )
    return next(stores, None)


def blame_for(culprit: Culprit, lines: LineText) -> Blame:
    def step(evaluated: Evaluated) -> Step:
        issued, is_culprit = evaluated.instruction, evaluated is culprit.evaluated
        return Step(
            text=quoted(issued.location, lines) or str(issued),
            format=_format(issued.types[0]),
            value=evaluated.value,
            exact=repr(culprit.exact) if is_culprit and culprit.exact is not None else "",
            is_culprit=is_culprit,
            line=issued.location.line if issued.location else None,
        )

    trace = [step(evaluated) for evaluated in (*culprit.before, culprit.evaluated)]
    last, location = trace[-1], culprit.evaluated.instruction.location
    place = f"{location}, `{last.text}`," if last.line else f"`{last.text}`"
    reason = f"{place} {predicate(culprit)} ({_figures(culprit)})"
    return Blame(culprit.cause, last.text, trace, last.line, reason)


def _format(type: str) -> str:
    return _FORMAT_NAMES.get(type := type.removesuffix("x2"), type)


def predicate(culprit: Culprit) -> str:
    issued, verb = culprit.evaluated.instruction, _VERBS[culprit.cause]
    if culprit.source:
        source = culprit.source.instruction
        where = f" at {source.location}" if source.location else ""
        return f"cancels, which magnifies the {_format(source.types[0])} rounding{where}"
    if not issued.collective:
        return f"{verb} in {_format(issued.types[0])}" if culprit.cause == "rounding" else verb
    inputs, *_, total = issued.collective.types
    if total == "f16":
        return f"{verb} in a tensor core's fp16 accumulator"
    if culprit.cause != "rounding":
        return f"{verb} in a tensor core"
    bits = issued.collective.adder.result_bits + 1
    cut = "its inputs to tf32" if inputs == "tf32" else f"its sums to {bits} bits"
    return f"{verb} in a tensor core, which truncates {cut}"


def _figures(culprit: Culprit) -> str:
    issued, operands, value = culprit.evaluated
    if culprit.exact is not None and math.isfinite(value):
        return f"it gives {value:.9g}, and would give {culprit.exact:.9g} if nothing rounded"
    shown = " and ".join(f"{operand:.7g}" for operand in operands)
    is_plain = operands and issued.opcode != "selp" and not issued.collective
    subject = f"{issued} of {shown}" if is_plain else "it"
    return f"{subject} gives {f'{value:g}'.replace('nan', 'NaN')}"
