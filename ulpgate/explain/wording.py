"""The phrases that a result's headline, summary and warnings share."""

import math

import numpy as np

from ulpgate.approximations.numbers.formats import Format
from ulpgate.schema.numbers import brief, counted, few_digits
from ulpgate.schema.report import InputValues, Result, Witness
from ulpgate.sweep.case import Case

PASSING = ("safe", "likely_safe", "no_worse")


def short(value: float, held_in: Format) -> str:
    """A few digits that tell a value from its neighbours."""
    if isinstance(value, int) or not math.isfinite(value) or (value % 1 == 0 and abs(value) < 1e6):
        return str(value) if isinstance(value, int) else f"{value:g}"
    texts = (f"{value:.{digits}g}" for digits in range(4, 18))
    return next(text for text in texts if held_in.round(float(text)) == np.float32(value))


def at_inputs(inputs: InputValues, dtype: Format) -> str:
    return ", ".join(
        f"{name} = {short(value, dtype)}"
        for name, value in inputs.items()
        if not isinstance(value, list)
    )


def ulps(value: float) -> str:
    return f"{brief(value)} ULP"


def noun(case: Case) -> str:
    return "output" if case.lengths else "input"


def tolerance_text(case: Case) -> str:
    preset = case.request.tolerance
    return f"the {f'{preset} ' if isinstance(preset, str) else ''}tolerance ({case.tolerance})"


def total_text(result: Result, case: Case) -> str:
    if case.points is not None:
        kind = f"{result.dtype} output" if case.lengths else f"given {result.dtype} input"
        return counted(result.inputs, kind) + (" of the given rows" if case.lengths else "")
    kind = "" if result.exhaustive or result.stopped_early else "sampled "
    return counted(result.inputs, f"{kind}{result.dtype} {noun(case)}")


def interval_ends(low: float, high: float, case: Case) -> tuple[str, str]:
    """Of one variable. A zero has its sign where the interval leaves the other zero out."""
    (span,), dtype = case.spans.values(), case.dtype
    first, last = dtype.ordinals([low, high]).tolist()
    starts_between = low == 0 and first > span[0] and dtype.values(first - 1) == 0
    ends_between = high == 0 and last < span[1] and dtype.values(last + 1) == 0
    return (
        "+0" if starts_between else short(low + 0, dtype),
        "-0" if ends_between else short(high + 0, dtype),
    )


def stretch_text(low: float, high: float, case: Case) -> str:
    """Where a run of the one variable's inputs lies."""
    ((name, (first, last)),), ends = case.spans.items(), interval_ends(low, high, case)
    if low == high:
        return f"at {name} = {max(ends, key=len)}"
    is_first, is_last = case.dtype.ordinals([low, high]) == (first, last)
    if is_first == is_last:
        return f"for every {name} in [{ends[0]}, {ends[1]}]"
    return f"for every {name} " + (f"\u2265 {ends[0]}" if is_last else f"\u2264 {ends[1]}")


def result_text(value: float, case: Case) -> str:
    return short(value, case.output).replace("nan", "NaN")


def symptom_text(value: float) -> str:
    return "NaN" if math.isnan(value) else "infinite" if value else "0"


def witness_text(witness: Witness, case: Case) -> str:
    place = (
        f"On {witness.description}"
        if case.lengths
        else f"At {at_inputs(witness.inputs, case.dtype)}"
    )
    given = f"{place} it gives {result_text(witness.candidate, case)}"
    if witness.baseline is not None:
        given += f" (the baseline {result_text(witness.baseline, case)})"
    if witness.reference == "nan":
        given += " where the reference has no value"
    elif witness.reference != "undecided":
        given += f" for an exact {few_digits(witness.reference, case.output.is_integer)}"
    return f"{given}, because {witness.reason}."
