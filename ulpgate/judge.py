"""Judges one case: sweeps its batches of inputs and draws the verdict."""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np

from ulpgate.approximations.language.printer import formula_text
from ulpgate.explain.audit import audit
from ulpgate.explain.points import EvaluatedPoint, absolute_errors_at_ends, input_values
from ulpgate.explain.profile import ProfileBuilder
from ulpgate.explain.ranges import decided_ranges, extents_of, safe_ranges
from ulpgate.explain.specials import (
    changed_specials,
    compares_specials,
    dropped_nan,
    special_points,
)
from ulpgate.explain.summary import Findings, statements
from ulpgate.explain.suspects import Suspects
from ulpgate.explain.warnings import warnings_of
from ulpgate.explain.witnesses import find_witnesses
from ulpgate.inputs.exhaustive import AllInputs
from ulpgate.inputs.given import GivenInputs
from ulpgate.inputs.rows import RowSearch
from ulpgate.inputs.scalars import ScalarSearch
from ulpgate.schema.report import (
    VERDICTS_WORST_FIRST,
    HistogramBin,
    Measures,
    Point,
    Result,
    Verdict,
    Witness,
    Worst,
    fails,
    worst_first,
)
from ulpgate.schema.request import ROLES
from ulpgate.schema.tolerance import presets_for
from ulpgate.sweep.case import Case
from ulpgate.sweep.grid import cell_spans
from ulpgate.sweep.launcher import Launcher
from ulpgate.sweep.protocols import InputSource
from ulpgate.sweep.runner import Advance, CaseRunner, Sweep
from ulpgate.sweep.statistics import HISTOGRAM_EDGES, Statistics
from ulpgate.sweep.verdict import SEVERITY_OF_RANK, verdict_of

_SOURCES: dict[str, type[InputSource]] = {
    "grid": AllInputs, "points": GivenInputs, "search": ScalarSearch, "rows": RowSearch,
}  # fmt: skip
_PROBE_SAMPLES = 1 << 14
_PROBED_CELLS = 3


def judge(case: Case, launcher: Launcher, advance: Advance) -> Result:
    may_stop = case.request.stop_early and case.method == "grid" and case.is_long
    if may_stop and (result := _early_failure(case, launcher, lambda _: advance(0))):
        return result
    result = _Judgement(CaseRunner(case, launcher, advance)).result()
    if not case.sides[0].tail or result.severity == "critical":
        return result
    tails = replace(case, sides=[side.tail or side for side in case.sides])
    return worst_first([result, judge(tails, launcher, lambda _: advance(0))])[0]


def _early_failure(case: Case, launcher: Launcher, advance: Advance) -> Result | None:
    """Sweeps the cells in which a quick search fails. If one fails the gate, so would the whole."""
    request = case.request.model_copy(update={"samples": _PROBE_SAMPLES})
    probe = _Judgement(CaseRunner(replace(case, request=request), launcher, advance))
    suspects = sorted(probe.suspects.violations, key=lambda suspect: suspect.rank)
    cells = [cell_spans(one.inputs, case.spans, case.dtype) for one in suspects if one.severity]
    for spans in [*{repr(spans): spans for spans in cells}.values()][:_PROBED_CELLS]:
        runner = CaseRunner(replace(case, spans=spans), launcher, advance)
        result = _Judgement(runner, stopped_early=True).result()
        complete = result.model_copy(update={"stopped_early": False, "warnings": []})
        if result.verdict == "unsafe" and fails(complete, case.request.fail_on):
            return result
    return None


class _Judgement:
    """The constructor sweeps the case, and `result` then reports on it."""

    def __init__(self, runner: CaseRunner, stopped_early: bool = False) -> None:
        self.runner, self.case, self.stopped_early = runner, runner.case, stopped_early
        self.source = _SOURCES[self.case.method](runner)
        self.is_exhaustive = self.source.is_exhaustive and not self.case.sides[0].is_sampled
        self.profile, self.suspects = ProfileBuilder(self.case), Suspects()
        self.totals = Statistics({}, np.zeros((0, 0)))
        self.regressions = np.zeros(len(self.case.tolerances), np.int64)
        self.swept = self.improvements = 0
        self.errors_at_ends: list[list[float]] = []
        self.other_failure: tuple[str, Witness] | None = None  # under another outcome
        self.last: Sweep | None = None  # the only one, for rows and for one variable
        for sweep in self.source.sweeps():
            self.add(sweep)
        if compares_specials(self.case) and not stopped_early:
            changed = changed_specials(self.specials)
            self.regressions += len(changed)
            self.suspects.violations += changed
        self.unrepresentable = self.source.unrepresentable * self.case.width
        self.judged = self.swept - self.count("undefined") - self.count("undecided")

    def add(self, sweep: Sweep) -> None:
        comparison, blocks = sweep.comparison(), sweep.blocks
        audit(sweep)
        self.last = sweep
        total = sweep.statistics.grouped(np.zeros(len(blocks), int), 1)
        self.totals = self.totals.joined(total) if self.totals.columns else total
        self.swept += int(blocks.counts.sum() * self.case.width - total.total("excluded"))
        self.errors_at_ends.append(absolute_errors_at_ends(sweep))
        self.regressions += [
            int(comparison.regressions(at).sum()) for at in range(len(self.case.tolerances))
        ]
        self.improvements += int(comparison.improvements().sum())
        self.profile.add(sweep, comparison.regressions())
        self.suspects.gather(sweep, comparison, self.source.extremity(blocks))

    def count(self, name: str) -> int:
        return int(self.totals.total(name))

    @cached_property
    def specials(self) -> list[EvaluatedPoint]:
        return special_points(self.runner)

    def verdicts(self) -> list[Verdict]:
        """One for each tolerance."""
        is_complete = self.judged > 0 and not self.unrepresentable and not self.stopped_early
        return [
            verdict_of(self.totals, number, count, is_complete, self.is_exhaustive)
            for number, count in enumerate(self.regressions.tolist())
        ]

    def under_all_outcomes(self, verdicts: list[Verdict]) -> list[Verdict]:
        """Where code may behave in several ways, a pass must hold for each, and proves less."""
        rank = VERDICTS_WORST_FIRST.index
        for other in self.case.other_outcomes():
            if all(rank(verdict) <= rank("inconclusive") for verdict in verdicts):
                break
            runner = CaseRunner(other, self.runner.launcher, lambda _: self.runner.advance(0))
            judgement = _Judgement(runner)
            theirs = [max(one, "inconclusive", key=rank) for one in judgement.verdicts()]
            if judgement.regressions[0] and rank(verdicts[0]) > rank("inconclusive"):
                worst = min(judgement.suspects.violations, key=lambda suspect: suspect.rank)
                for witness in find_witnesses(judgement.source, [replace(worst, severity=0)]):
                    self.other_failure = "".join(side.outcome for side in other.sides), witness
            verdicts = [
                min(*pair, "likely_safe", key=rank) for pair in zip(verdicts, theirs, strict=True)
            ]
        return verdicts

    def measures(self, role: str) -> Measures:
        totals, measured = self.totals, self.judged - self.count(f"{role}.unmeasured")
        above = [self.count(f"{role}.above.{slot}") for slot in range(len(HISTOGRAM_EDGES))]
        counts = (-np.diff([measured, *above, 0])).tolist()
        at_ends = [errors[ROLES.index(role)] for errors in self.errors_at_ends]
        worst = None
        if suspect := self.suspects.worst.get(role):
            point = EvaluatedPoint.at(self.runner, suspect.inputs, suspect.element)
            ulps = point.errors(ROLES.index(role))[1] if point.mpmath_value else suspect.ulps
            worst = Worst(**point.fields(), ulp_error=ulps)
        derived = {
            "violations": int(totals.violations(role).sum()),
            "max_abs_error": max([totals.total(f"{role}.max_abs_error"), *at_ends]),
            "mean_ulp": totals.total(f"{role}.sum_ulp") / max(measured, 1),
            "histogram": [
                HistogramBin(up_to=edge, count=count)
                for edge, count in zip((*HISTOGRAM_EDGES, math.inf), counts, strict=True)
            ],
            "worst": worst,
        }
        # Every other measure is the statistic of its name.
        plain = {
            name: totals.total(f"{role}.{name}") for name in Measures.model_fields.keys() - derived
        }
        return Measures.model_validate(plain | derived)

    def request(self) -> dict[str, object]:
        """A request that stands alone, even where the reference was traced from a function."""
        case, left_out = self.case, {"points", "repair", "stop_early"}
        fields = case.request.model_dump(mode="json", exclude_unset=True, exclude=left_out)
        intended = next((side for side in case.sides[::-1] if side.parsed), None)
        if (
            not case.request.reference
            and intended
            and intended.parsed
            and not intended.given.formula
        ):
            fields["reference"] = formula_text(intended.parsed)
        return fields

    def undefined_origin(self) -> str:
        if not self.last or self.case.method != "rows" or not self.count("undefined"):
            return ""
        return self.source.origin(self.last.blocks.cells[self.last.statistics["undefined"] > 0][0])

    def result(self) -> Result:
        case, suspects = self.case, self.suspects
        witnesses = find_witnesses(self.source, suspects.violations)
        verdicts, severity = self.verdicts(), SEVERITY_OF_RANK[suspects.severity]
        if verdicts[0] == "unsafe" and not any(witness.regression for witness in witnesses):
            # The presets that failed have no surer witness than the request's own tolerance.
            verdicts = ["inconclusive" if one == "unsafe" else one for one in verdicts]
        nominal, verdicts = verdicts[0], self.under_all_outcomes(verdicts)
        first, lengths = suspects.first_failure(), set(case.lengths.values())
        alike = len(lengths) == 1 and len(case.lengths) == len(case.variables)
        is_whole = self.is_exhaustive and not self.stopped_early
        has_ranges = is_whole and case.method == "grid" and len(case.variables) == 1
        line = self.last if has_ranges else None  # one variable's sweep, in ascending order
        is_simulated = any(side.is_simulated for side in case.sides)
        result = Result(
            approximation=case.entry.id if case.entry else None,
            name=case.name,
            dtype=case.dtype.name,
            output_dtype=case.output.name,
            length=lengths.pop() if alike else case.lengths or None,
            backend=self.runner.launcher.backend,
            arch=case.request.arch if is_simulated else None,
            simulated=is_simulated,
            verdict=verdicts[0],
            severity=severity if verdicts[0] == "unsafe" else None,
            summary="",
            verdicts={
                name: verdicts[case.tolerances.index(preset)]
                for name, preset in presets_for(case.output).items()
            },
            tolerance=vars(case.tolerance),
            what_if=bool(case.entry and case.entry.is_what_if(case.dtype.name)),
            request=self.request(),
            exhaustive=is_whole,
            stopped_early=self.stopped_early,
            inputs=self.swept + self.unrepresentable,
            undefined=self.count("undefined"),
            undecided=self.count("undecided") + self.count("deciding_tie.0"),
            unrepresentable=self.unrepresentable,
            regressions=self.regressions[0],
            improvements=self.improvements,
            differences=self.count("differences"),
            candidate=self.measures("candidate"),
            baseline=self.measures("baseline") if case.sides[1:] else None,
            witnesses=witnesses,
            first_failure=input_values(first.inputs) if first and not case.lengths else None,
            safe_ranges=safe_ranges(line) if line else [],
            decided_ranges=decided_ranges(line) if line else [],
            undefined_examples=[
                Point(**EvaluatedPoint.at(self.runner, one.inputs, one.element).fields())
                for one in suspects.hidden_nans
            ],
            profile=self.profile.profile(),
            families=self.source.families(self.last) if self.last else [],
            specials=[Point(**point.fields()) for point in self.specials],
        )
        result.warnings = warnings_of(
            result, case, self.totals, dropped_nan(self.runner, self.specials)
        )
        findings = Findings(
            extents=extents_of(line, witnesses[0]) if line and result.severity else [],
            largest_error=self.totals.total("candidate.worst_abs.0"),
            largest_result=self.totals.total("largest_result"),
            has_outcomes=bool(case.other_outcomes()),
            passes_nominally=nominal not in ("unsafe", "inconclusive"),
            other_failure=self.other_failure,
            undefined_origin=self.undefined_origin(),
        )
        for kind, text in statements(result, case, findings):
            result.say(kind, text)
        result.headline = result.statements[0].text
        return result
