"""The one line that an engineer would tell a colleague about a result."""

import math
import re
import textwrap
from dataclasses import dataclass

import numpy as np

from ulpgate.explain.ranges import Extent
from ulpgate.explain.wording import (
    PASSING,
    at_inputs,
    result_text,
    stretch_text,
    symptom_text,
    tolerance_text,
    total_text,
    ulps,
)
from ulpgate.schema.numbers import few_digits
from ulpgate.schema.report import Result, Witness
from ulpgate.schema.tolerance import GROSS
from ulpgate.sweep.blocks import Columns
from ulpgate.sweep.case import Case
from ulpgate.sweep.statistics import Statistics

LONGEST_HEADLINE = 140
_LONG_CODE = re.compile(r"`([^`]{24})[^`]{5,}([^`]{8})`")
_LAST_ASIDE = re.compile(r" \([^()`]*\)$")


@dataclass(frozen=True)
class Findings:
    """What the summary says that no field of the result holds."""

    extents: list[Extent]  # where the results are like the first witness's; its own comes first
    regressed: Statistics  # of the blocks with finite errors that the baseline does not excuse
    regressed_everyday: Statistics
    everyday_witness: Witness | None  # of generated rows, where the worst row is not everyday
    at_specials: int  # regressions at infinities and NaN, which are not among the inputs
    failure_at_specials: str  # why a side could not take those, where they are outside the verdict
    open_outcome: tuple[str, Witness] | None  # a clause on where it fails, and its witness
    undefined_origin: str  # of a row on which the reference has no value


def headline(result: Result, case: Case, findings: Findings) -> str:
    """The fullest wording that fits."""
    if result.severity:
        what, why = _harm(result, case, findings)
        what = f"{result.severity}: {what}"
    else:
        what, why = _standing(result, case, findings)
    briefer = _LONG_CODE.sub(r"`\1...\2`", why)
    for text in (what + why, what + briefer, what + _LAST_ASIDE.sub("", briefer), what):
        if len(text) < LONGEST_HEADLINE:
            return f"{text}."
    return textwrap.shorten(what, LONGEST_HEADLINE, placeholder=" ...")


def _standing(result: Result, case: Case, findings: Findings) -> tuple[str, str]:
    total = total_text(result, case)
    scope = f"all {total}" if result.exhaustive and result.inputs > 1 else total
    if result.undefined:
        scope = f"the {result.inputs - result.undefined:,} of {total} that could be judged"
    files = dict.fromkeys((case.request.origins or {}).values() if case.points else ())
    source = f", from {', '.join(f'`{name}`' for name in files)}" if files else ""
    if result.verdict == "inconclusive":
        at_worst = f", {result.severity_at_worst} at worst" if result.severity_at_worst else ""
        return f"Inconclusive{at_worst}: {_why_inconclusive(result, total, findings)}", source
    if result.verdict == "no_worse":
        return (
            f"No worse than the baseline over {scope}",
            f", but both break {tolerance_text(case)}",
        )
    start = "Safe" if result.verdict == "safe" else "Likely safe"
    return f"{start}: within {tolerance_text(case)} on {scope}", source


def _why_inconclusive(result: Result, total: str, findings: Findings) -> str:
    if result.undecided:
        count = f"{result.undecided:,} of {total}"
        return f"the reference could not be pinned down within the work budget on {count}"
    if result.unrepresentable:
        count = f"{result.unrepresentable:,} of {total}"
        return f"{count} come from values that {result.dtype} cannot hold"
    if findings.open_outcome:
        return findings.open_outcome[0]
    if result.regressions:
        return "the sweep found regressions, but mpmath could not confirm one"
    if result.inputs > result.undefined:
        return "it could not be judged under every outcome that its code allows"
    if result.inputs:
        return "nothing could be judged, because the reference has no value at any input"
    return "nothing could be judged, because the precondition holds at no input tried"


def _harm(result: Result, case: Case, findings: Findings) -> tuple[str, str]:
    """What goes wrong, and a clause that may follow it."""
    witness = result.witnesses[0]
    because = f", because {witness.reason}"
    is_mild = result.severity == "minor" and not case.request.parity
    if is_mild and math.isinf(witness.candidate):
        return _outcome(witness, case), ", which is within the tolerance of overflowing"
    if is_mild and findings.regressed.total("own_ulp"):
        if result.verdicts.get("torch") in PASSING:
            because = "; passes `torch`"
        elif case.lengths:
            preset = "torch" if "torch" in result.verdicts else "strict"
            because = f"; within `{preset}`, or what rounding the inputs would cause"
        return _mild_errors(result, case, findings), because
    if is_ill_conditioned(result, case):
        because = ", where rounding the inputs moves the result as far"
    if not findings.extents:
        return f"{_outcome(witness, case)} {_place(witness, case)}", because
    alike = [one for one in findings.extents if one.reason in (witness.reason, None)]
    where = " and ".join(stretch_text(one.low, one.high, case) for one in sorted(alike))
    if findings.extents[0].reason is None:
        because = f"; {_place(witness, case)}, {witness.reason}"
    return f"{symptom_text(witness.candidate)} {where}", because


def _mild_errors(result: Result, case: Case, findings: Findings) -> str:
    """Only of the regressions: an error that the baseline shares is not what fails."""
    if case.method != "rows":
        return _at_most(findings.regressed, result.exhaustive)
    if findings.regressed_everyday.total("own_ulp"):
        return f"on everyday rows, {_at_most(findings.regressed_everyday, False)}"
    return f"no regression on everyday rows; on others, {_at_most(findings.regressed, False)}"


def _at_most(regressed: Statistics, is_exhaustive: bool) -> str:
    most = "at most" if is_exhaustive else "up to"
    in_ulps, error = (regressed.total(f"own_{unit}") for unit in ("ulp", "abs"))
    # Thousands of ULP would sound grave.
    is_absolute = in_ulps > (100 if error < 1 else 1e6)
    text = f"off by {most} {error * 1.05:.2g}" if is_absolute else f"{most} {ulps(in_ulps)}"
    if is_exhaustive and 0 < (size := regressed.total("own_result")) <= 0.01:
        text += f", only for results below 1e{math.floor(math.log10(size)) + 1}"
    return text


def is_ill_conditioned(result: Result, case: Case) -> bool:
    """Whether it is `edge` for that, and not for extreme inputs."""
    if result.severity != "edge" or not case.lengths:
        return False
    witness = result.witnesses[0]
    row = _row(witness, case)
    exact = math.nan if witness.reference == "undecided" else float(witness.reference)
    is_gross = GROSS.atol + GROSS.rtol * abs(exact) < abs(witness.candidate - exact) < math.inf
    is_finite = all(abs(values).max() < math.inf for values in row.values())
    return bool(is_gross and is_finite and case.is_everyday(row)[0])


def _row(witness: Witness, case: Case) -> Columns:
    return {name: case.dtype.round([values]) for name, values in witness.inputs.items()}


def _place(witness: Witness, case: Case) -> str:
    if not witness.description:
        return f"at {at_inputs(witness.inputs, case.dtype)}"
    place = f"on {witness.description.partition(' (')[0]}"
    for name, values in _row(witness, case).items():
        if (
            not case.is_everyday({name: values})[0]
            and (sizes := abs(values[np.isfinite(values)])).size
        ):
            return f"{place} with |{name}| up to {sizes.max():.2g}"
    return place


def _outcome(witness: Witness, case: Case) -> str:
    given = result_text(witness.candidate, case)
    if witness.baseline is not None and (case.request.parity or witness.reference == "nan"):
        return f"{given} for the baseline's {result_text(witness.baseline, case)}"
    if witness.reference == "nan":
        return given
    return f"{given} for an exact {few_digits(witness.reference, case.output.is_integer)}"
