"""Judges one case: sweeps its batches of inputs and draws the verdict."""

import math
from dataclasses import replace

import numpy as np

from ulpgate.approximations.language.printer import formula_text
from ulpgate.explain.audit import audit
from ulpgate.explain.headline import Findings
from ulpgate.explain.points import EvaluatedPoint, absolute_errors_at_ends, input_values
from ulpgate.explain.profile import ProfileBuilder
from ulpgate.explain.ranges import decided_ranges, extents_of, safe_ranges
from ulpgate.explain.specials import SpecialInputs
from ulpgate.explain.summary import statements
from ulpgate.explain.suspects import Suspects
from ulpgate.explain.warnings import warnings_of
from ulpgate.explain.witnesses import find_witnesses, passing_outcome, worst_witness
from ulpgate.inputs.exhaustive import AllInputs
from ulpgate.inputs.given import GivenInputs
from ulpgate.inputs.rows import RowSearch
from ulpgate.inputs.scalars import ScalarSearch
from ulpgate.inputs.source import InputSource
from ulpgate.schema.report import (
    VERDICTS_WORST_FIRST,
    HistogramBin,
    Measures,
    Point,
    Result,
    Verdict,
    Witness,
    Worst,
    gate_status,
    mildest_failing,
    reaches,
)
from ulpgate.schema.request import ROLES
from ulpgate.schema.tolerance import presets_for
from ulpgate.sweep.blocks import as_columns
from ulpgate.sweep.case import Case
from ulpgate.sweep.grid import cell_spans
from ulpgate.sweep.launcher import Launcher
from ulpgate.sweep.runner import Advance, CaseRunner, Sweep
from ulpgate.sweep.statistics import HISTOGRAM_EDGES, Statistics
from ulpgate.sweep.verdict import CRITICAL, MINOR, SEVERITY_OF_RANK, verdict_of

_SOURCES: dict[str, type[InputSource]] = {
    "grid": AllInputs, "points": GivenInputs, "search": ScalarSearch, "rows": RowSearch,
}  # fmt: skip
_PROBE_SAMPLES = 1 << 14
_PROBED_CELLS = 3


def judge(case: Case, launcher: Launcher, advance: Advance) -> Result:
    may_stop = case.request.stop_early and case.method == "grid" and case.is_long
    if may_stop and (result := _early_failure(case, launcher, lambda _: advance(0))):
        return result
    return _Judgement(CaseRunner(case, launcher, advance)).result()


def _early_failure(case: Case, launcher: Launcher, advance: Advance) -> Result | None:
    """Sweeps the cells in which a quick search fails. If one fails the gate, so would the whole."""
    request = case.request.model_copy(update={"samples": _PROBE_SAMPLES})
    probe = _Judgement(CaseRunner(replace(case, request=request), launcher, advance))
    suspects = sorted(probe.suspects.violations, key=lambda suspect: suspect.rank)
    suspects = [one for one in suspects if one.severity and one.size < math.inf]
    cells = [cell_spans(one.inputs, case.spans, case.dtype) for one in suspects]
    for spans in [*{repr(spans): spans for spans in cells}.values()][:_PROBED_CELLS]:
        runner = CaseRunner(replace(case, spans=spans), launcher, advance)
        result = _Judgement(runner, stopped_early=True).result()
        complete = result.model_copy(update={"stopped_early": False, "warnings": []})
        if gate_status(complete, case.request.fail_on) == "failed":
            return result
    return None


class _Judgement:
    """The constructor sweeps the case, and `result` then reports on it."""

    def __init__(self, runner: CaseRunner, stopped_early: bool = False) -> None:
        self.runner, self.case, self.stopped_early = runner, runner.case, stopped_early
        self.source = _SOURCES[self.case.method](runner)
        self.is_exhaustive = self.source.is_exhaustive and not self.case.sides[0].is_sampled
        self.profile, self.suspects = ProfileBuilder(self.case), Suspects()
        nothing = Statistics({}, np.zeros((0, 0)))
        self.totals = self.everyday = self.regressed = self.regressed_everyday = nothing
        self.regressions = np.zeros(len(self.case.tolerances), np.int64)
        self.swept = self.improvements = 0
        self.errors_at_ends: list[list[float]] = []
        self.last: Sweep | None = None  # the only one, for rows and for one variable
        for sweep in self.source.sweeps():
            self.add(sweep)
        self.specials = SpecialInputs(runner)
        at_specials = [] if stopped_early else self.specials.regressions
        self.at_specials = len(at_specials)
        self.regressions += self.at_specials
        self.suspects.violations += at_specials
        self.unrepresentable = self.source.unrepresentable * self.case.width
        self.judged = self.swept - self.count("undefined") - self.count("undecided")

    def add(self, sweep: Sweep) -> None:
        comparison, blocks = sweep.comparison(), sweep.blocks
        audit(sweep)
        self.last = sweep
        statistics, is_lost = sweep.statistics, comparison.finite_unexcused() > 0
        self.totals = self.totals.with_total_of(statistics, np.ones(len(blocks), bool))
        self.regressed = self.regressed.with_total_of(statistics, is_lost)
        if self.case.method == "rows":
            # A block that also has other rows would lend their errors to these figures.
            is_no_mask = blocks.masked * statistics["excluded"] > 0
            is_everyday = (sweep.everyday_share == 1) & ~is_no_mask
            self.everyday = self.everyday.with_total_of(statistics, is_everyday)
            self.regressed_everyday = self.regressed_everyday.with_total_of(
                statistics, is_everyday & is_lost
            )
        self.swept += int(blocks.counts.sum() * self.case.width - statistics.total("excluded"))
        self.errors_at_ends.append(absolute_errors_at_ends(sweep))
        self.regressions += [
            int(comparison.regressions(at).sum()) for at in range(len(self.case.tolerances))
        ]
        self.improvements += int(comparison.improvements().sum())
        self.profile.add(sweep, comparison.regressions())
        self.suspects.gather(sweep, comparison, self.source.extremity(blocks))

    def count(self, name: str) -> int:
        return int(self.totals.total(name))

    def verdicts(self) -> list[Verdict]:
        """One for each tolerance."""
        is_complete = self.judged > 0 and not self.unrepresentable and not self.stopped_early
        return [
            verdict_of(self.totals, number, count, is_complete, self.is_exhaustive)
            for number, count in enumerate(self.regressions.tolist())
        ]

    def under_all_outcomes(
        self, verdicts: list[Verdict]
    ) -> "tuple[list[Verdict], _Judgement | None]":
        """Where code may behave in several ways, a pass must hold for each, and proves less.

        The run with the worst regression comes with them, if every run could be judged.
        """
        rank, level = VERDICTS_WORST_FIRST.index, mildest_failing(self.case.request.fail_on)
        worst, others, is_bounded = self, self.case.other_outcomes(), True
        for other in others:
            severity = SEVERITY_OF_RANK[worst.suspects.severity]
            fails_gate = verdicts[0] == "unsafe" and (not level or reaches(severity, level))
            is_settled = fails_gate or worst.suspects.severity == CRITICAL
            if is_settled and all(rank(verdict) <= rank("inconclusive") for verdict in verdicts):
                break
            runner = CaseRunner(other, self.runner.launcher, lambda _: self.runner.advance(0))
            judgement = _Judgement(runner)
            is_bounded &= verdicts[0] == "unsafe" or not judgement.count("undecided")
            worst = max(worst, judgement, key=lambda run: run.suspects.severity)
            theirs = [max(one, "inconclusive", key=rank) for one in judgement.verdicts()]
            verdicts = [
                min(*pair, "likely_safe", key=rank) for pair in zip(verdicts, theirs, strict=True)
            ]
        return verdicts, worst if others and is_bounded and worst.suspects.severity else None

    def open_outcome(self, run: "_Judgement") -> tuple[str, Witness] | None:
        """A clause that names the outcome that decides, and the run's worst regression."""
        worst = min(run.suspects.violations, key=lambda suspect: suspect.rank)
        other = passing_outcome(self.runner, worst) if run is self else run.case
        if not other or not (witness := worst_witness(run.source, [worst])):
            return None
        outcome = next(side.outcome.phrase for side in other.sides if side.outcome)
        clause = "it fails nominally, but not under" if run is self else "it fails under"
        return f"{clause} {outcome}", witness

    def everyday_witness(self, witnesses: list[Witness]) -> Witness | None:
        """For mild errors on generated rows, whose worst in ULP is often among tiny values."""
        case = self.case
        if case.method != "rows" or self.suspects.severity != MINOR or not witnesses:
            return None
        regressions = (one for one in self.suspects.violations if one.severity)
        everyday = [one for one in regressions if case.is_everyday(as_columns(one.inputs))[0]]
        witness = worst_witness(self.source, everyday) if everyday else None
        return witness if witness and witness.ulp_error < witnesses[0].ulp_error else None

    def measures(self, role: str) -> Measures:
        totals, measured = self.totals, self.judged - self.count(f"{role}.unmeasured")
        above = [self.count(f"{role}.above.{slot}") for slot in range(len(HISTOGRAM_EDGES))]
        counts = (-np.diff([measured, *above, 0])).tolist()
        at_ends = [errors[ROLES.index(role)] for errors in self.errors_at_ends]
        worst, everyday = None, self.everyday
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
            "everyday_max_ulp": everyday.total(f"{role}.max_ulp") if everyday.columns else None,
        }
        # Every other measure is the statistic of its name.
        plain = {
            name: totals.total(f"{role}.{name}") for name in Measures.model_fields.keys() - derived
        }
        return Measures.model_validate(plain | derived)

    def request(self) -> dict[str, object]:
        """A request that stands alone, even where the reference was traced from a function."""
        case, left_out = self.case, {"points", "origins", "repair", "stop_early"}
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
        verdicts, worst_run = self.under_all_outcomes(verdicts)
        open_outcome = None
        if worst_run and (verdicts[0] == "inconclusive" or worst_run is not self):
            open_outcome = self.open_outcome(worst_run)
        if verdicts[0] == "unsafe" and witnesses[0].severity != severity:
            # The severity is the nominal run's, so its witness leads though it is not sure.
            witnesses[:0] = filter(None, [worst_witness(self.source, suspects.violations)])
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
            severity_at_worst=open_outcome[1].severity if open_outcome else None,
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
            specials=[Point(**point.fields()) for point in self.specials.reported],
        )
        result.warnings = warnings_of(
            result, self.runner, self.totals, self.specials, suspects.unjudged_nan
        )
        findings = Findings(
            extents=extents_of(self.source, line, witnesses[0]) if line and result.severity else [],
            regressed=self.regressed,
            regressed_everyday=self.regressed_everyday,
            everyday_witness=self.everyday_witness(witnesses),
            at_specials=self.at_specials,
            failure_at_specials="" if self.specials.refused else "".join(self.specials.causes[:1]),
            open_outcome=open_outcome,
            undefined_origin=self.undefined_origin(),
        )
        for kind, text in statements(result, case, findings):
            result.say(kind, text)
        result.headline = result.statements[0].text
        return result
