"""The few sentences that say what a result means."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal

import numpy as np

from ulpgate.approximations.numbers.formats import Format
from ulpgate.schema.numbers import brief, counted
from ulpgate.schema.report import InputValues, Measures, Result, StatementKind, Witness
from ulpgate.schema.tolerance import GROSS
from ulpgate.sweep.case import Case

_PASSING = ("safe", "likely_safe", "no_worse")
_ILL_CONDITIONED = "where one rounding of the inputs can move the exact result about as far"


@dataclass(frozen=True)
class Findings:
    """What the summary says that no field of the result holds."""

    extents: list[tuple[float, float]]  # where the results are like the first witness's
    largest_error: float  # of the finite violations
    largest_result: float  # |r| at any finite violation
    has_outcomes: bool  # the code may behave in several ways
    passes_nominally: bool
    other_failure: tuple[str, Witness] | None  # an outcome under which it fails, and where
    undefined_origin: str  # of a row on which the reference has no value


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


def few_digits(reference: str, is_integer: bool = False) -> str:
    """Its exponent may be beyond a double's. Beside an integer result, a whole one has all."""
    if reference == "undecided":
        return reference
    if is_integer and (exact := Decimal(reference)).is_finite() and 10**7 <= abs(exact) < 2**66:
        return f"{exact:.1f}".removesuffix(".0")
    mantissa, mark, exponent = reference.partition("e")
    return f"{float(mantissa) + 0:.7g}{mark}{exponent}"


def _ulps(value: float) -> str:
    return f"{brief(value)} ULP"


def _faults(measures: Measures) -> str:
    kinds = {
        "NaN": measures.nan,
        "infinite": measures.overflow,
        "finite where it should overflow": measures.missed_overflow,
    }
    return ", ".join(f"{count:,} {kind}" for kind, count in kinds.items() if count)


def _how_bad(measures: Measures, noun: str) -> str:
    faults = f" ({_faults(measures)})" if _faults(measures) else ""
    return f"{counted(measures.violations, noun)}, by up to {_ulps(measures.max_ulp)}{faults}"


def _tolerance(case: Case) -> str:
    preset = case.request.tolerance
    return f"the {f'{preset} ' if isinstance(preset, str) else ''}tolerance ({case.tolerance})"


def _noun(case: Case) -> str:
    return "output" if case.lengths else "input"


def _total(result: Result, case: Case) -> str:
    kind = "" if result.exhaustive or result.stopped_early else "sampled "
    return counted(result.inputs, f"{kind}{result.dtype} {_noun(case)}")


def _harm(result: Result, case: Case, findings: Findings) -> str:
    """What an engineer would tell a colleague about an unsafe result."""
    witness, candidate = result.witnesses[0], result.candidate
    is_mild = result.severity == "minor" and not case.request.parity
    if is_mild and case.lengths and _is_gross(witness):
        return f"{_outcome(witness, case)} {_place(witness, case)}, {_ILL_CONDITIONED}"
    if is_mild and witness.ulp_error <= candidate.max_ulp * 1.001 and witness.ulp_error:
        most = "at most" if result.exhaustive else "up to"
        harm = f"{most} {_ulps(candidate.max_ulp)}"
        if candidate.max_ulp > 100 and findings.largest_error < 1:
            # Thousands of ULP would sound grave.
            harm = f"off by {most} {findings.largest_error * 1.05:.2g}"
        if result.exhaustive and 0 < findings.largest_result <= 0.01:
            harm += (
                f", only for results below 1e{math.floor(math.log10(findings.largest_result)) + 1}"
            )
        if result.verdicts.get("torch") in _PASSING:
            return f"{harm}; passes `torch`"
        if case.lengths:
            preset = "torch" if "torch" in result.verdicts else "strict"
            return f"{harm}; within `{preset}`, or what rounding the inputs would cause"
        return f"{harm}, because {witness.reason}"
    if is_mild and math.isinf(witness.candidate):
        return f"{_outcome(witness, case)}, which is within the tolerance of overflowing"
    if not findings.extents:
        return f"{_outcome(witness, case)} {_place(witness, case)}, because {witness.reason}"
    value = "NaN" if math.isnan(witness.candidate) else "infinite" if witness.candidate else "0"
    where = " and ".join(_stretch(*extent, case) for extent in findings.extents)
    return f"{value} {where}, because {witness.reason}"


def _is_gross(witness: Witness) -> bool:
    exact = math.nan if witness.reference == "undecided" else float(witness.reference)
    return GROSS.atol + GROSS.rtol * abs(exact) < abs(witness.candidate - exact) < math.inf


def _stretch(low: float, high: float, case: Case) -> str:
    name, span = next(iter(case.spans.items()))
    first, last = case.dtype.values(span).tolist()
    ends = short(low, case.dtype), short(high, case.dtype)
    if low == high:
        return f"at {name} = {short(low or 0.0, case.dtype)}"
    if (low == first) == (high == last):
        return f"for every {name} in [{ends[0]}, {ends[1]}]"
    return f"for every {name} " + (f"\u2265 {ends[0]}" if high == last else f"\u2264 {ends[1]}")


def _place(witness: Witness, case: Case) -> str:
    if witness.description:
        return f"on {witness.description.partition(' (')[0]}"
    return f"at {at_inputs(witness.inputs, case.dtype)}"


def _outcome(witness: Witness, case: Case) -> str:
    given = short(witness.candidate, case.output).replace("nan", "NaN")
    if witness.baseline is not None and (case.request.parity or witness.reference == "nan"):
        return f"{given} for the baseline's {short(witness.baseline, case.output)}"
    return f"{given} for an exact {few_digits(witness.reference, case.output.is_integer)}"


def _verdict(result: Result, case: Case, findings: Findings) -> str:
    noun, tolerance, total = _noun(case), _tolerance(case), _total(result, case)
    scope = f"all {total}" if result.exhaustive and result.inputs > 1 else total
    candidate, baseline = result.candidate, result.baseline
    if result.verdict == "unsafe":
        breaks = "differs from the baseline's bits or breaks" if case.request.parity else "breaks"
        excuse = (
            " that the baseline does not excuse" if baseline and not case.request.parity else ""
        )
        faults = f" Its results include {_faults(candidate)}." if _faults(candidate) else ""
        count = f"{result.regressions:,} of {total}"
        if result.stopped_early:
            return (
                f"Unsafe: the run stopped at the first failing cell, so its figures cover {total}."
            )
        return f"Unsafe: the candidate {breaks} {tolerance} on {count}{excuse}.{faults}"
    if result.verdict == "no_worse" and baseline:
        return (
            f"No worse than the baseline over {scope}, but both break {tolerance}: the candidate "
            f"on {_how_bad(candidate, noun)}, and the baseline on {_how_bad(baseline, noun)}."
        )
    if result.verdict == "inconclusive":
        return f"Inconclusive: {_why_inconclusive(result, case, total, findings)}."
    if result.undefined:
        scope = f"the {result.inputs - result.undefined:,} of {total} that could be judged"
    passes = f"the candidate stays within {tolerance} on {scope}"
    passes += f"; the worst error is {_ulps(candidate.max_ulp)}"
    if candidate.max_ulp > max(case.tolerance.ulp, 4):
        terms = "the `scale`" if case.request.scale else "its rtol and atol"
        passes += f", which {terms} allow{'s' * bool(case.request.scale)} for a result of that size"
    if result.verdict == "safe":
        return f"Safe: {passes}."
    doubt = "hardware may round otherwise" if result.exhaustive else "a sample is not a proof"
    return f"Likely safe: {passes}, but {doubt}."


def _why_inconclusive(result: Result, case: Case, total: str, findings: Findings) -> str:
    if result.undecided:
        count = f"{result.undecided:,} of {total}"
        return f"the reference could not be pinned down within the work budget on {count}"
    if result.unrepresentable:
        count = f"{result.unrepresentable:,} of {total}"
        return f"{count} come from given values that {result.dtype} cannot hold"
    depends = "it passes under some of the outcomes that the code allows, and fails under"
    if findings.other_failure:
        outcome, witness = findings.other_failure
        return f"{depends} {outcome}. {_witness(witness, case).removesuffix('.')}"
    if findings.has_outcomes and (result.regressions or findings.passes_nominally):
        return f"{depends} others"
    if result.regressions:
        return "the sweep found regressions, but mpmath could not confirm one"
    if result.inputs:
        return "nothing could be judged, because the reference has no value at any input"
    return "nothing could be judged, because the precondition holds at no input tried"


def _witness(witness: Witness, case: Case) -> str:
    place = (
        f"On {witness.description}"
        if case.lengths
        else f"At {at_inputs(witness.inputs, case.dtype)}"
    )
    given = f"{place} it gives {short(witness.candidate, case.output)}"
    if witness.baseline is not None:
        given += f" (the baseline {short(witness.baseline, case.output)})"
    if witness.reference in ("nan", "undecided"):
        given += " where the reference has no value" * (witness.reference == "nan")
    else:
        given += f" for an exact {few_digits(witness.reference, case.output.is_integer)}"
    return f"{given}, because {witness.reason}."


def _advice(result: Result, case: Case) -> Iterator[str]:
    """The fields that would change the answer."""
    request = case.request
    if result.severity == "edge" and not request.parity:
        yield "Only extreme inputs fail that badly; give `ranges` if your data has none."
    if result.severity in ("minor", "major") and not request.parity:
        sums = any(node.op in ("sum", "add", "sub") for node in case.reference.nodes)
        is_lost = result.witnesses[0].cause in ("cancellation", "rounding")
        if sums and is_lost and not request.scale and (case.lengths or case.variables[1:]):
            yield "If the terms are meant to cancel, a `scale` takes the tolerance at their size."
    is_off = any(one.regression and one.cause == "approximation" for one in result.witnesses)
    if result.severity == "minor" and is_off and case.lengths and _is_gross(result.witnesses[0]):
        yield "Look at it all the same: the formula itself differs, not only its rounding."
    if result.severity and not request.baseline and not case.entry:
        yield "With the old code as `baseline`, only what got worse would count."
    if result.verdict in _PASSING and result.differences:
        yield f"It would fail `parity`, on {counted(result.differences, _noun(case))}."


def _ranges(ranges: list[tuple[float, float]], case: Case) -> str:
    widest = sorted(ranges, key=lambda ends: -int(np.diff(case.dtype.ordinals(ends))[0]))[:2]
    return " and ".join(
        f"[{short(low, case.dtype)}, {short(high, case.dtype)}]" for low, high in sorted(widest)
    )


def _presets(result: Result) -> str:
    groups = {
        "passes": ("safe", "likely_safe"),
        "is no worse under": ("no_worse",),
        "fails": ("unsafe",),
    }
    parts = [
        f"{verb} {', '.join(names)}"
        for verb, verdicts in groups.items()
        if (names := [name for name, verdict in result.verdicts.items() if verdict in verdicts])
    ]
    return f"Of the presets, it {'; it '.join(parts)}." if parts else ""


def statements(
    result: Result, case: Case, findings: Findings
) -> Iterator[tuple[StatementKind, str]]:
    """The first is the headline."""
    if result.severity:
        yield "headline", f"{result.severity}: {_harm(result, case, findings)}."
    yield "verdict" if result.severity else "headline", _verdict(result, case, findings)
    yield from (("warning", warning.message) for warning in result.warnings)
    is_finite = result.first_failure and np.isfinite([*result.first_failure.values()]).all()
    if result.first_failure and is_finite and result.severity and result.regressions > 1:
        found = "" if result.exhaustive else " that was found"
        place = at_inputs(result.first_failure, case.dtype)
        yield "range", f"The failure nearest zero{found} is {place}."
    regressions = [witness for witness in result.witnesses if witness.regression]
    for witness in regressions[:2] or result.witnesses[:1]:
        yield "witness", _witness(witness, case)
    failing = [family.summary for family in result.families if family.failing]
    clear = [family.name for family in result.families if family.is_clear]
    yield from (("family", text) for text in failing[:3])
    if failing and clear:
        yield "family", f"These families of rows are clear: {', '.join(clear)}."
    if result.decided_ranges:
        yield "range", f"Every input can be decided in {_ranges(result.decided_ranges, case)}."
    elif result.safe_ranges and result.candidate.violations:
        yield "range", f"It is free of violations in {_ranges(result.safe_ranges, case)}."
    if result.undecided and result.verdict == "unsafe":
        yield "unjudged", f"{result.undecided:,} more could not be decided."
    if 0 < result.undefined < result.inputs:
        hides = ", and on some the candidate returns a number" if result.undefined_examples else ""
        count = counted(result.undefined, _noun(case))
        among = f" ({findings.undefined_origin}, for one)" if findings.undefined_origin else ""
        yield "unjudged", f"The reference has no value on {count}{among}, left unjudged{hides}."
    if result.improvements:
        count = counted(result.improvements, _noun(case))
        yield "improvement", f"It improves on the baseline at {count}."
    yield from (("advice", text) for text in _advice(result, case))
    yield "presets", _presets(result)
    yield "arithmetic", case.sides[0].arithmetic(result.backend)
    if result.what_if and case.entry:
        project = case.entry.project or "its project"
        yield "note", f"This is a what-if: {project} does not use it in {result.dtype}."
    yield from (("note", note) for note in case.notes)
    yield from (("arithmetic", note) for side in case.sides for note in side.notes)
