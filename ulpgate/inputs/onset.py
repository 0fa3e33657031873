"""Where each family of rows starts to fail, in the user's terms."""

import math
from dataclasses import replace
from itertools import groupby
from typing import Literal

import numpy as np

from ulpgate.approximations.numbers.formats import Array
from ulpgate.inputs import families
from ulpgate.inputs.families import Cell
from ulpgate.schema.report import Family, FamilyLevel, Result
from ulpgate.sweep.runner import Sweep

_SYMPTOMS = {
    "vanished": "vanishes to zero",
    "negative": "goes negative",
    "candidate.nan": "goes NaN",
    "candidate.overflow": "overflows",
}


def family_reports(sweep: Sweep, cells: list[Cell]) -> list[Family]:
    """Failing families come first, the mildest onset leading."""
    of_block, least = sweep.blocks.cells, sweep.runner.case.least_row_magnitude
    cells = _moved_into_range(cells, least)
    statistics = sweep.statistics.grouped(of_block, len(cells))
    regressions = np.bincount(of_block, sweep.comparison().regressions(), len(cells))
    rows = np.bincount(of_block, sweep.blocks.counts)
    unjudged = sum(statistics[name] for name in ("excluded", "undefined", "undecided"))
    judged = rows * sweep.runner.case.width - unjudged
    has_baseline = len(sweep.runner.case.sides) == 2
    # Elements of a row may well be negative, so there the same symptom is a wrong sign.
    symptoms = _SYMPTOMS | ({"negative": "changes sign"} if sweep.runner.case.width > 1 else {})
    plainly = (
        "differs from the baseline" if sweep.runner.case.request.parity else "breaks the tolerance"
    )
    reports = []
    for family in dict.fromkeys(cell.family for cell in cells):
        own = sorted(
            (at for at, cell in enumerate(cells) if cell.family == family),
            key=lambda at: cells[at].level,
        )
        levels, failing = np.array([cells[at].level for at in own]), regressions[own] > 0
        onset, clauses = None, dict[str, list[str]]()
        if failing.any():
            onset, where = _onset(family, levels, failing)
            for symptom, verb in symptoms.items():
                if (shown := failing & (statistics[symptom][own] > 0)).any():
                    clauses.setdefault(_onset(family, levels, shown)[1], []).append(verb)
            clauses = {where: clauses.pop(where, [plainly]), **clauses}
        told = "; it ".join(
            f"{' or '.join(verbs)} {where}".strip() for where, verbs in clauses.items()
        )
        by_level = [
            FamilyLevel(
                level=cells[at].level,
                rows=rows[at],
                judged=judged[at],
                violations=statistics.violations("candidate")[at],
                regressions=regressions[at],
                max_ulp=statistics["candidate.max_ulp"][at],
                baseline_max_ulp=statistics["baseline.max_ulp"][at] if has_baseline else None,
            )
            for at in own
        ]
        passed = "No regression" if judged[own].any() else "Nothing could be judged"
        kind = family.rows_beyond(least)
        summary = f"On {kind} the result {told}." if told else f"{passed} on {kind}."
        reports.append(
            Family(
                name=family.name,
                parameter=family.parameter,
                failing=bool(told),
                onset=onset,
                direction=_direction(levels, failing, onset),
                summary=summary,
                levels=by_level,
            )
        )
    return sorted(
        reports,
        key=lambda report: (
            not report.failing,
            report.name != "offset",
            abs(math.log(report.onset or 1)),
        ),
    )


def _moved_into_range(cells: list[Cell], least: float) -> list[Cell]:
    """Rows that are too small for the range are added to its near end."""
    sized = [cell for cell in cells if cell.family.parameter == "magnitude"]
    reach = max([least, *(cell.level for cell in sized)])
    return [
        replace(cell, level=min(least + cell.level, reach))
        if cell.family.parameter == "magnitude" and cell.level < least
        else cell
        for cell in cells
    ]


def _direction(
    levels: Array, failing: Array, onset: float | None
) -> Literal["from", "up to", "at", "every"] | None:
    if onset is None or failing.all():
        return None if onset is None else "every"
    if failing[levels >= onset].all():
        return "from"
    return "up to" if failing[levels <= onset].all() else "at"


def _onset(family: families.RowFamily, levels: Array, failing: Array) -> tuple[float, str]:
    """The failing level nearest to everyday data, and a clause that says where the failures are."""
    everyday = (
        int(np.abs(np.log(levels + 1e-300)).argmin()) if family.parameter == "magnitude" else 0
    )
    members = np.flatnonzero(failing)
    if len(levels) == 1 and family == families.ZEROS:
        return 0.0, ""
    if failing.all():
        return float(levels[everyday]), f"at every {family.parameter} tried"
    if failing[everyday] and everyday:
        return float(levels[everyday]), f"even where {family.at(levels[everyday])}"
    above, below = members[members >= everyday], members[members < everyday]
    clauses = [_stretch(family, levels, part) for part in (above, below) if len(part)]
    return float(levels[above[0] if len(above) else below[-1]]), ", and ".join(clauses)


def _stretch(family: families.RowFamily, levels: Array, members: Array) -> str:
    """A clause for some failing levels. It is a range only if none between them is clear."""
    first, last = members[[0, -1]]
    if len(members) <= last - first:
        count = f"{len(members)} of the {last - first + 1} levels"
        return f"at {count} where {family.at(levels[first], levels[last])}"
    if last == len(levels) - 1:
        return f"once {family.at(levels[first])}"
    if first == 0 and family.parameter == "magnitude":
        return f"where {family.at(levels[last])} or less"
    return f"where {family.at(*dict.fromkeys(levels[[first, last]]))}"


def note_onset_lengths(results: list[Result]) -> None:
    """Where several lengths were tried, says from which one on each family fails."""
    for _, group in groupby(
        results, lambda result: (result.approximation, result.name, result.dtype)
    ):
        tried = sorted(
            (result.length, at, result)
            for at, result in enumerate(group)
            if isinstance(result.length, int)
        )
        first_failure: dict[str, int] = {}
        for length, _, result in tried if len(tried) > 1 else []:
            for family in result.families:
                if family.failing:
                    family.onset_length = first_failure.setdefault(family.name, length)
            later = [
                family for family in result.families if (family.onset_length or 0) > tried[0][0]
            ]
            for family in later:
                family.summary += f" Of the lengths tried, it starts at {family.onset_length:,}."
            if later:
                starts = ", ".join(f"{family.name} at {family.onset_length:,}" for family in later)
                result.say("family", f"These families fail only from some length on: {starts}.")
