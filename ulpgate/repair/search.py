"""Puts the most promising proposals through the request's own sweep, and reports what passes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from ulpgate.approximations.errors import FormulaError
from ulpgate.candidates.formula import Formula
from ulpgate.candidates.planned import Interface
from ulpgate.explain.specials import SpecialInputs
from ulpgate.judge import judge
from ulpgate.repair.cost import cost
from ulpgate.repair.examples import failures, sample
from ulpgate.repair.proposals import Proposal, Proposals
from ulpgate.repair.quick_check import UNUSABLE, QuickCheck
from ulpgate.repair.rules import passing_nan_on, special_guard
from ulpgate.schema.implementation import Implementation
from ulpgate.schema.report import (
    SEVERITIES_WORST_FIRST,
    VERDICTS_WORST_FIRST,
    Repair,
    Result,
    fails,
    mildest_failing,
    reaches,
)
from ulpgate.sweep.case import Case
from ulpgate.sweep.launcher import Launcher
from ulpgate.sweep.runner import Advance, CaseRunner

_LARGE_SWEEP = 1 << 26
# The quick check excuses less than a sweep does, so a few that fail it are swept all the same.
_NEAR_MISSES = 3
_PLAIN_STEPS = 2
_LONGEST_FORMULA = 120
# A narrowed proposal that fails its sweep is tried with more room to spare, then fully widened.
_SHARES = (0.8, 0.5, None)
_SHARES_IN_A_SEARCH = (0.5, 0.25, None)  # where the sweep itself can miss an input


def add_repairs(result: Result, case: Case, launcher: Launcher, advance: Advance) -> None:
    """Fills a failing result's `repairs`, and ends its summary with what came of the search."""
    outcome = _why_no_search(result, case) or _search(result, CaseRunner(case, launcher, advance))
    result.say("repair", outcome)
    result.say("repair", _of_baseline(result, case))


def _why_no_search(result: Result, case: Case) -> str | None:
    if not fails(result, case.request.fail_on):
        reasons = {
            "unsafe": f"its regressions are {result.severity} at worst, which `fail_on` allows",
            "inconclusive": f"it is {result.severity_at_worst} at worst, which `fail_on` allows",
            "no_worse": "it is no worse than the baseline. Without one, violations get repairs too",
        }
        return f"No repair is needed: {reasons.get(result.verdict, 'it has no violation')}."
    if result.verdict == "inconclusive":
        return "No repair is searched for: no regression was found, and no trial could be decided."
    if not case.sides[0].parsed or not case.sides[0].lowered:
        return "Repairs are searched for formulas and traced PyTorch functions only."
    return None


def _search(result: Result, runner: CaseRunner) -> str:
    case, candidate = runner.case, runner.case.sides[0]
    assert candidate.parsed
    baseline = case.request.baseline
    if not result.request.get("reference") and not (baseline and baseline.formula):
        # Otherwise a repair that is sent back would be its own reference.
        result.request["reference"] = candidate.given.formula
    search = _Search(result, runner, case.request.fail_on)
    if result.verdict == "unsafe" and candidate.given.formula is None and search.is_blind():
        return "No repair is searched for: its traced formula passes, so the fault is in a kernel."
    result.repairs = search.repairs(*((4, 1) if case.work > _LARGE_SWEEP else (8, 3)))
    outcome, is_plain = f"No repair passes{search.obstacle()}.", False
    if result.repairs:
        best = result.repairs[0]
        state = (
            f"leaves only {best.severity} regressions," if best.severity else f"is {best.verdict}"
        )
        outcome = f"The best repair {state.replace('_', ' ')} {_account(best)}"
        is_plain = any(search.is_plain(proposal) for proposal, _ in search.found)
    if not is_plain and not case.request.fail_on and result.severity in ("critical", "major"):
        lenient = _Search(result, runner, ["major"])
        for milder in lenient.repairs(3, 1):
            if not result.repairs or lenient.is_plain(lenient.found[0][0]):
                outcome += f' A {"simpler " * bool(result.repairs)}change clears `fail_on: "major"`'
                outcome += f" {_account(milder)}" + _spelled(milder)
    return outcome


def _account(repair: Repair) -> str:
    change = repair.description[0].lower() + repair.description[1:]
    return f"at about {repair.cost:g} times the cost: {change}"


def _spelled(repair: Repair) -> str:
    text = repair.candidate if isinstance(repair.candidate, str) else repair.candidate["formula"]
    return f" That is `{text}`." if len(text) <= _LONGEST_FORMULA else ""


def _of_baseline(result: Result, case: Case) -> str | None:
    is_clean = result.baseline and not result.baseline.violations and not result.stopped_early
    if not is_clean or result.verdict != "unsafe" or not fails(result, case.request.fail_on):
        return None
    own, other = (side.lowered for side in case.sides)
    price = f", at about {cost(other) / cost(own):.2g} times the cost" if own and other else ""
    return f"The baseline itself would do{price}."


class _Search:
    def __init__(self, result: Result, runner: CaseRunner, fail_on: Sequence[str] | None) -> None:
        self.result, self.runner, self.case, self.fail_on = result, runner, runner.case, fail_on
        examples = failures(result, self.case) + sample(self.case)
        self.check = QuickCheck(runner, examples, mildest_failing(fail_on))
        self.proposals = Proposals(self.check, result)
        self.found: list[tuple[Proposal, Repair]] = []
        self.swept, self.closed = {self.proposals.original}, {self.proposals.original}
        self.fresh: set[Proposal] = set()  # checked on all the examples so far

    def is_plain(self, proposal: Proposal) -> bool:
        """Whether a reviewer would take it as it stands: few steps, and no fp64."""
        return len(proposal.kinds) <= _PLAIN_STEPS and not self.proposals.needs_fp64(proposal)

    def is_blind(self) -> bool:
        """Whether the candidate's formula is right where the candidate itself is not."""
        graph = self.case.sides[0].lowered
        return not (graph and self.check.errors(graph).score().violations)

    def repairs(self, most_sweeps: int, wanted: int) -> list[Repair]:
        severities = [level for level in self.fail_on or () if level in SEVERITIES_WORST_FIRST]
        original = self.proposals.original
        if not fails(self.result, severities):
            self.clear_warnings()
        elif not (self.fails_only_at_specials() and self.sweep(original, original)):
            self.proposals.explore(original)
            self.run(most_sweeps, wanted)
        return sorted(
            (repair for _, repair in self.found),
            key=lambda repair: (-VERDICTS_WORST_FIRST.index(repair.verdict), repair.cost),
        )

    def fails_only_at_specials(self) -> bool:
        original = self.proposals.original
        is_sound = self.result.severity == "edge" and not self.proposals.score(original).regressions
        return is_sound and self.keeping_specials(original) != original

    def clear_warnings(self) -> None:
        """A wider format keeps a constant, and `min` and `max` keep a NaN."""
        original = self.proposals.original
        step, term = passing_nan_on(self.proposals.terms, original.term)
        for proposal in (original.then(step, term=term), replace(original, is_wide=True)):
            trial = self.proposals.finished(proposal, None)
            if trial.term != original.term and not self.found:
                self.sweep(proposal, trial)

    def run(self, most_sweeps: int, wanted: int) -> None:
        shares = _SHARES if self.result.exhaustive else _SHARES_IN_A_SEARCH
        attempts: Counter[Proposal] = Counter()
        near_misses = 0
        while len(self.swept) <= most_sweeps and len(self.found) < wanted:
            if (proposal := self.best()) is None:
                return
            is_near_miss = self.proposals.scores[proposal].regressions > 0
            near_misses += is_near_miss
            if is_near_miss and (self.found or near_misses > _NEAR_MISSES):
                return
            is_last = len(self.swept) == most_sweeps and not self.found
            narrows = proposal.is_wide and not is_near_miss and not is_last
            share = shares[attempts[proposal]] if narrows else None
            attempts[proposal] += 1
            trial = self.proposals.finished(proposal, share)
            if share is None:
                self.closed.add(proposal)
            if trial in self.swept or self.sweep(proposal, trial):
                continue
            if proposal in self.closed and not self.found and not is_near_miss:
                # The sweep has shown a fault that the quick check had not, so search on from here.
                starts = replace(proposal, is_wide=False), proposal.parent
                self.proposals.explore(*filter(None, starts))

    def best(self) -> Proposal | None:
        """The open proposal that ranks first. Only that one is scored again on new examples."""
        proposals = self.proposals

        def rank(proposal: Proposal) -> tuple[float, ...]:
            score = proposals.scores[proposal]
            is_spoiled = bool(score.violations and not self.check.threshold)
            steps, price = len(proposal.kinds), proposals.costs[proposal]
            return score.harm, proposals.needs_fp64(proposal), is_spoiled, steps, price

        while True:
            waiting = (proposal for proposal in proposals.scores if proposal not in self.closed)
            leader = min(waiting, key=rank, default=None)
            if leader is None or proposals.scores[leader] == UNUSABLE:
                return None
            if (
                self.adds_nothing(leader)
                or self.is_refuted(leader)
                or proposals.is_baseline(leader)
            ):
                self.closed.add(leader)
            elif leader in self.fresh:
                return leader
            else:
                proposals.score(leader)
                self.fresh.add(leader)

    def is_refuted(self, proposal: Proposal) -> bool:
        """Whether an example is surely a regression, though a sampled sweep might miss it."""
        score, baseline = self.proposals.scores[proposal], self.result.baseline
        may_be_excused = baseline and (baseline.violations or self.result.stopped_early)
        is_certain = score.is_hopeless or self.case.request.parity or not may_be_excused
        return bool(score.regressions and is_certain)

    def adds_nothing(self, proposal: Proposal) -> bool:
        """Whether a repair already found does as well, from the same start or in fewer steps."""
        if self.found and self.proposals.needs_fp64(proposal):
            return True
        is_clean = not self.proposals.scores[proposal].violations
        return any(
            (other.kinds <= proposal.kinds or other.steps[:1] == proposal.steps[:1])
            and not (is_clean and repair.verdict in ("no_worse", "unsafe"))
            for other, repair in self.found
        )

    def case_of(self, trial: Proposal) -> Case:
        """Raises `FormulaError` if it has outgrown the limits on a formula."""
        case, formula = self.case, self.proposals.terms.text(trial.term)
        options = vars(trial.options) | {
            "compute": trial.options.compute and trial.options.compute.name
        }
        given = Implementation.model_validate(
            options | {"formula": formula, "library": case.sides[0].given.library}
        )
        changes = {"candidate": given, "fail_on": self.fail_on, "stop_early": True}
        changed = replace(case, request=case.request.model_copy(update=changes))
        # From its text, so that what is judged is what is shown.
        planned = Formula.planned(given, "candidate", Interface.of(changed))
        (side,) = planned.prepared(changed, self.runner.launcher.backend)
        return replace(changed, sides=[side, *case.sides[1:]])

    def keeping_specials(self, trial: Proposal) -> Proposal:
        """With what it takes to treat infinities and NaN as the baseline does, if a gate asks."""
        terms, level = self.proposals.terms, mildest_failing(self.fail_on)

        def specials(one: Proposal) -> SpecialInputs:
            return SpecialInputs(
                CaseRunner(self.case_of(one), self.runner.launcher, self.runner.advance)
            )

        if (level and not reaches("edge", level)) or not (found := specials(trial)).regressions:
            return trial
        step, term = passing_nan_on(terms, trial.term)
        passing = trial.then(step, term=term)
        if len((fewer := specials(passing)).regressions) < len(found.regressions):
            trial, found = passing, fewer
        for suspect in found.regressions:
            places = [(name, str(x)) for name, x in suspect.inputs.items() if not x.ndim]
            if place := next((place for place in places if place in found.settled), None):
                step, term = special_guard(terms, trial.term, *place, found.settled[place])
                trial = trial if step in trial.steps else trial.then(step, term=term)
        return trial

    def sweep(self, proposal: Proposal, trial: Proposal) -> bool:
        self.swept.add(trial)
        try:
            trial = self.keeping_specials(self.proposals.guarded(trial))
            changed = self.case_of(trial)
        except FormulaError:
            return False
        case, side, given = self.case, changed.sides[0], changed.sides[0].given
        result = judge(changed, self.runner.launcher, self.runner.advance)
        if fails(result, self.fail_on):
            self.check.add(failures(result, case))
            self.fresh.clear()
            return False
        assert case.sides[0].lowered
        assert side.lowered
        fields, steps = given.model_dump(exclude_defaults=True), ", then ".join(trial.steps)
        repair = Repair(
            candidate=fields if len(fields) > 1 else str(given.formula),
            verdict=result.verdict,
            severity=result.severity,
            cost=round(cost(side.lowered) / cost(case.sides[0].lowered), 2),
            description=f"{steps[0].upper()}{steps[1:]}.",
        )
        self.closed.add(proposal)
        self.found.append((proposal, repair))
        return True

    def obstacle(self) -> str:
        scores, witnesses = self.proposals.scores, self.result.witnesses
        if any(not scores[one].regressions and self.proposals.is_baseline(one) for one in scores):
            return ", short of going back to the baseline's formula"
        if any(witness.regression and witness.cause == "approximation" for witness in witnesses):
            return ": the formula needs a closer approximation, not more precision"
        return ": no rule, wider format, clamp or branch removes all that fails it"
