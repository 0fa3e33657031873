"""What a kernel did wrong, by its source lines."""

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
    """Code has no exact values to show, so the trace has only what each line gave."""

    def step(evaluated: Evaluated) -> Step:
        made = evaluated.instruction
        type = made.types[0].removesuffix("x2")
        return Step(
            text=quoted(made.location, lines) or str(made),
            format=_FORMAT_NAMES.get(type, type),
            value=evaluated.value,
            exact="",
            is_culprit=evaluated is culprit.evaluated,
            line=made.location.line if made.location else None,
        )

    trace = [step(evaluated) for evaluated in (*culprit.before, culprit.evaluated)]
    made, operands, value = culprit.evaluated
    last, shown = trace[-1], " and ".join(f"{operand:.7g}" for operand in operands)
    place = f"line {last.line}, `{last.text}`," if last.line else f"`{last.text}`"
    how = f"{made} of {shown} gives" if operands and made.opcode != "selp" else "it gives"
    reason = f"{place} {_VERBS[culprit.cause]} ({how} {f'{value:g}'.replace('nan', 'NaN')})"
    return Blame(culprit.cause, last.text, trace, last.line, reason)
