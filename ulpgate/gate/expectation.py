"""What a check expects of a report, and what to say when the report falls short."""

from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, BeforeValidator, ValidationError

from ulpgate.gate.outcome import CheckOutcome
from ulpgate.render.document import Document, Heading, Items, code
from ulpgate.render.phrases import figure, point_text, subject
from ulpgate.render.reports import in_brief, skipped, sources, title
from ulpgate.schema.report import (
    VERDICTS_WORST_FIRST,
    FailOn,
    Report,
    Result,
    Verdict,
    gate_status,
    mildest_failing,
    reaches,
    worst_first,
)
from ulpgate.schema.request import Allowance, first_error

_BUDGETS = ("max_ulp", "mean_ulp", "max_abs_error", "max_rel_error")
_SHOWN_RESULTS = 10


class _Shortfall(NamedTuple):
    text: str
    is_certain: bool = True  # else the check is inconclusive
    is_verdict: bool = False  # the result's own headline says it best


def _verdict_name(given: Any) -> Any:
    return "_".join(given.lower().replace("-", " ").split()) if isinstance(given, str) else given


class Expectation(BaseModel):
    """All that is given must hold. With nothing given, `no_worse` or better passes."""

    expect: Annotated[Verdict, BeforeValidator(_verdict_name)] | None = None
    fail_on: FailOn | None = None
    max_ulp: Allowance | None = None
    mean_ulp: Allowance | None = None
    max_abs_error: Allowance | None = None
    max_rel_error: Allowance | None = None

    @classmethod
    def split(cls, fields: dict[str, Any]) -> tuple["Expectation", dict[str, Any]]:
        """A check's expectation, and the request that settles it soonest. Raises `RequestError`."""
        try:
            own = cls.model_validate({name: fields.get(name) for name in cls.model_fields})
        except ValidationError as error:
            raise first_error(error.errors()) from None
        request = {name: fields[name] for name in fields if name not in ("expect", *_BUDGETS)}
        needs_figures = own.budget or own.expect == "unsafe" or request.get("repair")
        return own, request if needs_figures else {"stop_early": True} | request

    @property
    def budget(self) -> dict[str, float]:
        return {name: most for name in _BUDGETS if (most := getattr(self, name)) is not None}

    def assess(self, report: Report) -> CheckOutcome:
        if report.status != "done" or not report.results:
            cause = report.error or "it has no results"
            return CheckOutcome("error", f"the job is {report.status}: {cause}")
        found = [(one, [*self._faults(one, report)]) for one in worst_first(report.results)]
        found.sort(key=lambda pair: (not any(fault.is_certain for fault in pair[1]), not pair[1]))
        explained: Document = []
        judged: Document = []
        for number, (result, faults) in enumerate(found):
            reasons = "; ".join(fault.text for fault in faults)
            brief = [reasons and f"Not met: {reasons}.", *self._in_brief(result, report)]
            judged += [Heading(title(result), 4), *brief, *sources(result)]
            if faults:
                explained += [Heading(title(result))] if number else []
                explained += brief if number < _SHOWN_RESULTS else []
        explained.append(skipped(report))
        judged += [skipped(report), self._stated()]
        result, faults = found[0]
        if not faults:
            return CheckOutcome("passed", self._passing(result, report), [], judged)
        first = max(faults, key=lambda fault: fault.is_certain)
        headline = title(result) if first.is_verdict else f"{first.text} ({subject(result)})"
        status = "failed" if first.is_certain else "inconclusive"
        return CheckOutcome(status, headline, explained, judged)  # type: ignore[arg-type]

    def _stated(self) -> str:
        given = self.model_dump(exclude_none=True, exclude={"fail_on"})
        terms = ", ".join(code(f"{name} = {value}") for name, value in given.items())
        return terms and f"The check asks for {terms}."

    def _in_brief(self, result: Result, report: Report) -> Document:
        worst = result.candidate.worst if self.budget else None
        return [*in_brief(result, report), Items([f"Worst: {point_text(worst)}"] if worst else [])]

    def _passing(self, worst: Result, report: Report) -> str:
        figures = [
            f"{name} {figure(max(getattr(one.candidate, name) for one in report.results))}"
            for name in self.budget
        ]
        # A budget is held to the figures, and those are of a sample, or of one simulated run.
        limits = {
            "on a sample": not all(one.exhaustive for one in report.results),
            "in the simulator's nominal run": any(one.simulated for one in report.results),
        }
        scope = "".join(f" {words}" for words, applies in limits.items() if applies)
        headline = f"within the budget{scope}: {', '.join(figures)}" if figures else title(worst)
        codes = {warning.code: None for one in report.results for warning in one.warnings}
        codes |= {"skipped": None} if report.skipped else {}
        return f"{headline}; warnings: {', '.join(map(code, codes))}" if codes else headline

    def _faults(self, result: Result, report: Report) -> Iterator[_Shortfall]:
        yield from self._of_verdict(result, report.verdict)
        yield from self._of_budget(result) if self.budget else ()
        messages = {"skipped": " ".join(skipped(report).texts[:1])} if report.skipped else {}
        messages |= {warning.code: warning.message for warning in result.warnings}
        for name in self.fail_on or ():
            if name in messages:
                yield _Shortfall(f"{code(name)}: {messages[name].removesuffix('.')}")
        # An entry is skipped in a format that it does not apply to. A program was meant to be run.
        if report.skipped and report.request.get("fpcore") and self.expect != "inconclusive":
            names = list(dict.fromkeys(one.approximation for one in report.skipped))
            rest = f" and {len(names) - 1} more" if len(names) > 1 else ""
            yield _Shortfall(f"the program {code(names[0])}{rest} could not be judged", False)

    def _of_verdict(self, result: Result, worst: Verdict | None) -> Iterator[_Shortfall]:
        verdict, rank = result.verdict, VERDICTS_WORST_FIRST.index
        level = mildest_failing(self.fail_on)
        if self.expect in ("unsafe", "inconclusive"):
            if self.expect not in (worst, verdict):
                text = f"expected {self.expect}, but it is {verdict}"
                yield _Shortfall(text, verdict != "inconclusive")
        elif self.expect or not (level or self.budget):
            least = self.expect or "no_worse"
            if rank(verdict) < rank(least):
                text = f"expected {least}{' or better' * (least != 'safe')}, but it is {verdict}"
                yield _Shortfall(text, verdict != "inconclusive", rank(verdict) < rank("no_worse"))
        elif level and (status := gate_status(result, [level])) == "failed":
            text = f"it is {result.severity or 'unsafe, and has no severity'}"
            yield _Shortfall(f"{text}; `fail_on` is {level}", True, True)
        elif level and status == "inconclusive":
            if reaches(result.severity_at_worst, level):
                text = f"it may be {result.severity_at_worst} on a device; `fail_on` is {level}"
            elif verdict == "inconclusive":
                text = "it is inconclusive"
            else:
                text = f"{_unjudged(result) or 'some'} inputs could not be judged"
            yield _Shortfall(text, False, verdict == "inconclusive")

    def _of_budget(self, result: Result) -> Iterator[_Shortfall]:
        measures = result.candidate
        for name, most in self.budget.items():
            if not (found := getattr(measures, name)) <= most:
                yield _Shortfall(f"{name} is {found:.6g}, over the budget of {most:g}")
        # The figures leave these results out, so a budget on the figures alone would pass them.
        unmeasured = {
            # In a format with no infinity, NaN is right where the exact value overflows.
            "NaN": min(measures.nan, measures.violations),
            "wrongly infinite": measures.overflow,
            "finite where they should overflow": measures.missed_overflow,
        }
        if self.max_rel_error is not None:
            unmeasured["not zero where the exact value is"] = measures.nonzero_for_zero or 0
        if result.request.get("parity"):  # the specials are among the regressions only
            unmeasured["not the baseline's bits"] = max(result.differences, result.regressions)
        for kind, count in unmeasured.items():
            yield from [_Shortfall(f"{count:,} results are {kind}")] if count else []
        is_uncounted = self.max_rel_error is not None and measures.nonzero_for_zero is None
        doubts = {
            f"{result.undecided:,} inputs are undecided": result.undecided,
            f"{result.unrepresentable:,} inputs are unrepresentable": result.unrepresentable,
            "no input could be judged": result.inputs == result.undefined,
            "the run stopped early": result.stopped_early,
            "the report does not count results where the exact value is zero": is_uncounted,
            "it is inconclusive": result.verdict == "inconclusive",
        }
        if doubt := next((text for text, applies in doubts.items() if applies), None):
            yield _Shortfall(f"{doubt}, so no budget can be shown to hold", False)


def _unjudged(result: Result) -> str:
    return figure(result.undecided + result.unrepresentable).removeprefix("0")
