"""The few statements that say what a result means."""

from collections.abc import Iterator

import numpy as np

from ulpgate.explain.headline import Findings, headline, is_ill_conditioned
from ulpgate.explain.wording import (
    PASSING,
    at_inputs,
    interval_ends,
    noun,
    stretch_text,
    symptom_text,
    tolerance_text,
    total_text,
    ulps,
    witness_text,
)
from ulpgate.schema.numbers import counted
from ulpgate.schema.report import Measures, Result, StatementKind
from ulpgate.sweep.case import Case

Statements = Iterator[tuple[StatementKind, str]]


def statements(result: Result, case: Case, findings: Findings) -> Statements:
    """The first is the headline."""
    yield "headline", headline(result, case, findings)
    yield "verdict", _verdict(result, case, findings)
    yield from (("warning", warning.message) for warning in result.warnings)
    yield from _failures(result, case, findings)
    yield from _unjudged(result, case, findings)
    if result.improvements:
        count = counted(result.improvements, noun(case))
        yield "improvement", f"It improves on the baseline at {count}."
    yield from (("advice", text) for text in _advice(result, case))
    yield "presets", _presets(result)
    if case.is_own_reference:
        missed = "so rounding, overflow and NaN are judged, but not whether the formula is right"
        yield "reference", f"The candidate is its own reference, {missed}."
    yield "origin", _origins(case)
    yield "arithmetic", case.sides[0].arithmetic
    if result.what_if and case.entry:
        project = case.entry.project or "its project"
        yield "note", f"This is a what-if: {project} does not use it in {result.dtype}."
    yield from (("note", note) for note in case.notes)
    yield from (("arithmetic", note) for side in case.sides for note in side.notes)


def _faults(measures: Measures) -> str:
    kinds = {
        "NaN": measures.nan,
        "infinite": measures.overflow,
        "finite where it should overflow": measures.missed_overflow,
    }
    return ", ".join(f"{count:,} {kind}" for kind, count in kinds.items() if count)


def _how_bad(measures: Measures, case: Case) -> str:
    faults = f" ({_faults(measures)})" if _faults(measures) else ""
    is_finite = measures.violations > measures.nan + measures.overflow + measures.missed_overflow
    size = f", by up to {ulps(measures.max_ulp)}" if is_finite else ""
    return f"{counted(measures.violations, noun(case))}{size}{faults}"


def _verdict(result: Result, case: Case, findings: Findings) -> str:
    """The figures behind the headline."""
    candidate, baseline = result.candidate, result.baseline
    if result.verdict == "unsafe":
        return f"Unsafe: {_regressions(result, case, findings)}"
    if result.verdict == "inconclusive":
        return ""
    if result.verdict == "no_worse" and baseline:
        own, theirs = _how_bad(candidate, case), _how_bad(baseline, case)
        return f"The candidate breaks it on {own}, and the baseline on {theirs}."
    text = f"The worst error is {ulps(candidate.max_ulp)}"
    if candidate.max_ulp > max(case.tolerance.ulp, 4):
        terms = "the `scale` allows" if case.request.scale else "rtol and atol allow"
        text += f", which {terms} for a result of that size"
    if result.verdict == "safe":
        return f"{text}."
    doubt = "hardware may round otherwise" if result.exhaustive else "a sample is not a proof"
    return f"{text}, but {doubt}."


def _regressions(result: Result, case: Case, findings: Findings) -> str:
    total, parity = total_text(result, case), case.request.parity
    if result.stopped_early:
        return f"the run stopped at the first failing cell, so its figures cover {total}."
    specials = (
        f"differs from the baseline on {counted(findings.at_specials, 'infinite or NaN input')}"
    )
    if not (count := result.regressions - findings.at_specials):
        return f"the candidate has no regression on {total}, but it {specials}."
    breaks = "differs from the baseline's bits or breaks" if parity else "breaks"
    text = f"the candidate {breaks} {tolerance_text(case)} on {count:,} of {total}"
    if result.baseline and not parity:
        text += " that the baseline does not excuse"
    if findings.at_specials:
        text += f", and {specials}"
    faults = _faults(result.candidate)
    return f"{text}. Its results include {faults}." if faults else f"{text}."


def _failures(result: Result, case: Case, findings: Findings) -> Statements:
    regressions = [witness for witness in result.witnesses if witness.regression]
    shown = regressions[:2] or result.witnesses[:1]
    if findings.everyday_witness:
        shown = [findings.everyday_witness, *shown[:1]]
    if findings.open_outcome and result.verdict == "inconclusive":
        shown = [findings.open_outcome[1]]
    yield from (("witness", witness_text(witness, case)) for witness in shown)
    if findings.open_outcome and result.verdict == "unsafe":
        clause, witness = findings.open_outcome
        yield "unjudged", f"It may be {witness.severity}: {clause}. {witness_text(witness, case)}"
    for extent in findings.extents[1:]:
        if extent.reason != regressions[0].reason:
            where = stretch_text(extent.low, extent.high, case)
            symptom = symptom_text(regressions[0].candidate)
            yield "range", f"It is also {symptom} {where}, because {extent.reason}."
    is_finite = result.first_failure and np.isfinite([*result.first_failure.values()]).all()
    if result.first_failure and is_finite and result.severity and result.regressions > 1:
        found = "" if result.exhaustive else " that was found"
        place = at_inputs(result.first_failure, case.dtype)
        yield "range", f"The failure nearest zero{found} is {place}."
    failing = [family.summary for family in result.families if family.failing]
    clear = [family.name for family in result.families if family.is_clear]
    yield from (("family", text) for text in failing[:3])
    if failing and clear:
        moved = ", once moved into the range" if case.least_row_magnitude else ""
        yield "family", f"These families of rows are clear{moved}: {', '.join(clear)}."
    if result.safe_ranges and result.candidate.violations and not result.decided_ranges:
        yield "range", f"It is free of violations in {_ranges(result.safe_ranges, case)}."


def _unjudged(result: Result, case: Case, findings: Findings) -> Statements:
    if result.undecided and result.verdict == "unsafe":
        yield "unjudged", f"{result.undecided:,} more could not be decided."
    if ties := result.candidate.misrounded_open:
        count = f"{counted(ties, 'result')} {'is' if ties == 1 else 'are'}"
        yield "arithmetic", f"{count} too near a tie to decide, and left out of `misrounded`."
    if cause := findings.failure_at_specials:
        yield "unjudged", f"At zeros, infinities or NaN, outside the verdict: {cause}."
    if result.decided_ranges:
        yield "unjudged", f"Every input can be decided in {_ranges(result.decided_ranges, case)}."
    if 0 < result.undefined < result.inputs:
        hides = ", and on some the candidate returns a number" if result.undefined_examples else ""
        count = counted(result.undefined, noun(case))
        among = f" ({findings.undefined_origin}, for one)" if findings.undefined_origin else ""
        yield "unjudged", f"The reference has no value on {count}{among}, left unjudged{hides}."


def _advice(result: Result, case: Case) -> Iterator[str]:
    """The fields that would change the answer."""
    request, first = case.request, next(iter(result.witnesses), None)
    if result.severity == "edge" and not request.parity and not is_ill_conditioned(result, case):
        yield "Only extreme inputs fail that badly; give `ranges` if your data has none."
    if first and result.severity in ("minor", "major") and not request.parity:
        sums = any(node.op in ("sum", "add", "sub") for node in case.reference.nodes)
        is_lost = first.cause in ("cancellation", "rounding")
        if sums and is_lost and not request.scale and (case.lengths or case.variables[1:]):
            yield "If the terms are meant to cancel, a `scale` takes the tolerance at their size."
    if first and result.severity and not request.baseline and not case.entry:
        if first.reference == "nan":
            yield "Guard that case, or leave it out with `ranges` or a `precondition`."
        else:
            yield "With the old code as `baseline`, only what got worse would count."
    if result.verdict in PASSING and result.differences:
        yield f"It would fail `parity`, on {counted(result.differences, noun(case))}."


def _ranges(ranges: list[tuple[float, float]], case: Case) -> str:
    widest = sorted(ranges, key=lambda ends: -int(np.diff(case.dtype.ordinals(ends))[0]))[:2]
    return " and ".join("[{}, {}]".format(*interval_ends(*ends, case)) for ends in sorted(widest))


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


def _origins(case: Case) -> str:
    """Arrays are not copied into a report, so it says which they were."""
    files, found = case.request.origins or {}, []
    for name, given in (case.request.points or {}).items():
        if name in files or not isinstance(given, list):
            source = f"`{files[name]}`" if name in files else "an array"
            shape = np.shape(given) if isinstance(given, list) else tuple(given.shape)
            found.append(f"{name} is {source}, of shape {shape}")
    return f"The inputs were given: {'; '.join(found)}." if found else ""
