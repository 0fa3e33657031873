"""The report, as every way out gives it."""

from collections.abc import Collection, Iterable
from typing import Annotated, Any, Literal, NamedTuple, get_args

from pydantic import BaseModel, BeforeValidator, Field

from ulpgate.approximations.errors import suggestion
from ulpgate.schema.numbers import Number

SCHEMA_VERSION = 1
Verdict = Literal["unsafe", "inconclusive", "no_worse", "likely_safe", "safe"]
VERDICTS_WORST_FIRST: tuple[Verdict, ...] = get_args(Verdict)
Status = Literal["queued", "running", "done", "failed", "cancelled"]
Cause = Literal["overflow", "domain", "underflow", "approximation", "cancellation", "rounding"]
Severity = Literal["critical", "major", "edge", "minor"]
SEVERITIES_WORST_FIRST: tuple[Severity, ...] = get_args(Severity)
WarningCode = Literal[
    "nan_dropped", "result_overflows", "constant_lost", "baseline_narrower", "differs_in_kind",
    "other_arithmetic", "extra_variable", "skipped", "nan_unjudged", "overwrites_input",
]  # fmt: skip
StatementKind = Literal[
    "headline", "verdict", "warning", "witness", "family", "range", "unjudged", "improvement",
    "advice", "repair", "presets", "reference", "origin", "arithmetic", "note",
]  # fmt: skip
GateStatus = Literal["passed", "failed", "inconclusive"]
_FAIL_ON: tuple[str, ...] = (*SEVERITIES_WORST_FIRST, *get_args(WarningCode))


def _fail_on(given: Any) -> list[str]:
    """Also takes "Major, nan-dropped", as a command line has it."""
    items = given if isinstance(given, list | tuple | set | frozenset) else [given]
    words = [word for item in items for word in str(item).lower().replace(",", " ").split()]
    for word in (names := [word.replace("-", "_") for word in words]):
        if word not in _FAIL_ON:
            hint = suggestion(word, _FAIL_ON) or f"; the choices are {', '.join(_FAIL_ON)}"
            raise ValueError(f"'{word[:40]}' is neither a severity nor a warning's code{hint}")
    return list(dict.fromkeys(names))


FailOn = Annotated[
    list[Severity | WarningCode],
    BeforeValidator(
        _fail_on, json_schema_input_type=Severity | WarningCode | list[Severity | WarningCode]
    ),
]
InputValues = dict[str, list[Number] | Number]


class Step(BaseModel):
    """One operation: what it gave, and what it would give if nothing before it had rounded."""

    text: str
    format: str
    value: Number
    exact: str
    is_culprit: bool = False
    line: int | None = Field(default=None, description="In the user's source, where it is code.")
    element: int | None = Field(
        default=None, description="The element shown, where the value is a row."
    )


class Point(BaseModel):
    """What each side gives at one input. `reference` is a decimal string from mpmath."""

    inputs: InputValues
    element: int | None = Field(
        default=None, description="The output element, where the result is a row."
    )
    candidate: Number
    baseline: Number | None = None
    reference: str = Field(description="`nan` where it has no value, `undecided` where unknown.")
    inputs_hex: dict[str, str] = Field(default={}, description="Scalar inputs only.")
    candidate_hex: str = ""
    baseline_hex: str | None = None


class Worst(Point):
    ulp_error: Number


class Witness(Worst):
    regression: bool
    severity: Severity | None = Field(default=None, description="Of a regression.")
    cause: Cause
    culprit: str
    line: int | None = Field(default=None, description="The culprit's, where the source is code.")
    reason: str = Field(default="", description="The cause and the culprit, as a clause.")
    description: str | None = Field(default=None, description="A row of inputs, in a few words.")
    trace: list[Step] = Field(description="Empty where the code cannot be traced.")


class HistogramBin(BaseModel):
    """Inputs whose error is above the previous bin's `up_to` and no more than this one's."""

    up_to: Number
    count: int


class Measures(BaseModel):
    violations: int
    misrounded: int
    misrounded_open: int | None = Field(
        default=None,
        title="maybe misrounded",
        description="Results so near a tie that the work budget left them out of `misrounded`.",
    )
    overflow: int
    nan: int = Field(title="NaN")
    underflow: int
    missed_overflow: int
    intermediate_overflow: int
    nonzero_for_zero: int | None = Field(
        default=None,
        title="not zero for zero",
        description="Results that are not zero where r is, which `max_rel_error` leaves out.",
    )
    everyday_max_ulp: Number | None = Field(
        default=None, title="max ULP on everyday rows", description="For generated rows."
    )
    max_ulp: Number = Field(title="max error (ULP)")
    mean_ulp: Number = Field(title="mean error (ULP)")
    max_abs_error: Number = Field(title="max absolute error")
    max_rel_error: Number = Field(title="max relative error")
    histogram: list[HistogramBin]
    worst: Worst | None = Field(description="Where `max_ulp` is reached; null if that is 0.")


class BinMeasures(BaseModel):
    max_ulp: Number
    max_abs_error: Number
    violations: int
    overflow: int
    nan: int


class ProfileBin(BaseModel):
    """`index`, `lo` and `hi` have one entry for each of the profile's variables."""

    index: list[int]
    lo: list[Number]
    hi: list[Number]
    inputs: int
    undefined: int
    undecided: int
    excluded: int = 0
    regressions: int
    candidate: BinMeasures
    baseline: BinMeasures | None = None


class Profile(BaseModel):
    """Error by input range: a curve for one variable, a heat map over the first two of more."""

    variables: list[str]
    bins: list[ProfileBin]


class FamilyLevel(BaseModel):
    level: Number
    rows: int
    judged: int | None = Field(default=None, description="Outputs that could be judged.")
    violations: int
    regressions: int
    max_ulp: Number
    baseline_max_ulp: Number | None = None


class Family(BaseModel):
    """One family of generated rows, by rising `parameter`."""

    name: str
    parameter: str
    failing: bool
    onset: Number | None = Field(description="The level at which regressions start.")
    direction: Literal["from", "up to", "at", "every"] | None = Field(
        default=None, description="On which side of `onset` the levels fail."
    )
    onset_length: int | None = Field(default=None, description="The least length tried that fails.")
    summary: str
    levels: list[FamilyLevel]

    @property
    def is_clear(self) -> bool:
        return not self.failing and any(level.judged != 0 for level in self.levels)


class Repair(BaseModel):
    candidate: str | dict[str, Any] = Field(description="Usable as a request's `candidate`.")
    verdict: Verdict
    severity: Severity | None = Field(default=None, description="Of what `fail_on` lets through.")
    cost: Number
    description: str


class ResultWarning(BaseModel):
    """What a reader should know, whatever the verdict."""

    code: WarningCode
    message: str


class Statement(BaseModel):
    """A sentence or two of a summary. A reader of reports picks among them by `kind`."""

    kind: StatementKind
    text: str


class Grade(NamedTuple):
    """What a gate reads of a result, a comparison or a scan."""

    verdict: Verdict | None
    severity: Severity | None
    warnings: Collection[str] = ()  # their codes
    at_worst: Severity | None = None  # what it may be, though that was not shown
    is_partial: bool = False  # a part was not judged, and may be of any severity


class Result(BaseModel):
    approximation: str | None
    name: str | None = Field(default=None, description="The name of an FPCore program.")
    dtype: str
    output_dtype: str
    length: int | dict[str, int] | None
    backend: str
    arch: str | None = Field(default=None, description="The device, where one was simulated.")
    simulated: bool = Field(default=False, description="A kernel's PTX was run on the CPU.")
    verdict: Verdict
    severity: Severity | None = Field(default=None, description="The worst regression's.")
    severity_at_worst: Severity | None = Field(
        default=None,
        description="Where PTX leaves outcomes open and they decide: the worst under any of them.",
    )
    warnings: list[ResultWarning] = []
    headline: str = Field(default="", description="The harm in one line; the summary's start.")
    summary: str = Field(description="The `statements`, joined.")
    statements: list[Statement] = Field(default=[], description="Empty in older reports.")
    verdicts: dict[str, Verdict]
    tolerance: dict[str, Number] = Field(description="The `ulp`, `rtol` and `atol` applied.")
    what_if: bool = Field(description="The entry's project does not use it in this format.")
    request: dict[str, Any] = Field(
        description="A request for this result alone, formulas spelled out, without `points`."
    )
    exhaustive: bool
    stopped_early: bool = Field(
        default=False, description="A gate stopped at a regression, so figures are of a part only."
    )
    inputs: int
    undefined: int
    undecided: int
    unrepresentable: int = 0
    regressions: int
    improvements: int
    differences: int
    candidate: Measures
    baseline: Measures | None
    witnesses: list[Witness]
    first_failure: InputValues | None = Field(
        description="The regression, or else the violation, nearest zero; not for rows."
    )
    safe_ranges: list[tuple[Number, Number]]
    decided_ranges: list[tuple[Number, Number]] = Field(
        description="With one variable and undecided inputs: ranges that have none."
    )
    undefined_examples: list[Point]
    repairs: list[Repair] = []
    profile: Profile
    families: list[Family] = []
    specials: list[Point]

    def say(self, kind: StatementKind, text: str | None) -> None:
        if text:
            self.statements.append(Statement(kind=kind, text=text))
            self.summary = " ".join(statement.text for statement in self.statements)

    def warn(self, code: WarningCode, message: str) -> None:
        self.warnings.append(ResultWarning(code=code, message=message))
        self.say("warning", message)

    def grades(self) -> list[Grade]:
        codes = [warning.code for warning in self.warnings]
        is_partial = bool(self.undecided or self.unrepresentable or self.stopped_early)
        return [Grade(self.verdict, self.severity, codes, self.severity_at_worst, is_partial)]


def worst_first(results: Iterable[Result]) -> list[Result]:
    verdict, severity = VERDICTS_WORST_FIRST.index, (None, *SEVERITIES_WORST_FIRST).index
    return sorted(
        results,
        key=lambda one: (verdict(one.verdict), severity(one.severity or one.severity_at_worst)),
    )


def worst_of(variants: Iterable[Result]) -> Result:
    """One result for several runs of a case. It keeps what a gate would read in the others."""
    worst, *others = worst_first(variants)
    for other in others:
        at_worst, known = other.severity_at_worst, worst.severity_at_worst or worst.severity
        if at_worst and known and not reaches(known, at_worst):
            worst.severity_at_worst = at_worst
            worst.say("unjudged", f"Run another way, it may be {at_worst}. {other.headline}")
        for warning in other.warnings:
            if warning.code not in (own.code for own in worst.warnings):
                worst.warn(warning.code, warning.message)
    return worst


class Skipped(BaseModel):
    approximation: str
    dtype: str
    reason: str


class Envelope(BaseModel):
    """What the reports of evaluations, comparisons and scans share."""

    id: str
    schema_version: int = SCHEMA_VERSION
    status: Status
    progress: float = Field(ge=0, le=1)
    request: dict[str, Any]
    environment: dict[str, str] = {}
    verdict: Verdict | None = Field(default=None, description="The worst; null until done.")
    severity: Severity | None = Field(default=None, description="The worst.")
    error: str | None = Field(default=None, description="Why a job failed.")

    def grades(self) -> list[Grade]:
        """A kind of report that has warnings, or parts that are not judged, adds those."""
        return [Grade(self.verdict, self.severity)]


class Report(Envelope):
    results: list[Result] = []
    skipped: list[Skipped] = []

    def grades(self) -> list[Grade]:
        return [grade for result in self.results for grade in result.grades()]


def mildest_failing(fail_on: Collection[str] | None) -> Severity | None:
    return next((name for name in SEVERITIES_WORST_FIRST[::-1] if name in (fail_on or ())), None)


def reaches(severity: Severity | None, level: Severity) -> bool:
    return severity in SEVERITIES_WORST_FIRST[: SEVERITIES_WORST_FIRST.index(level) + 1]


def _status(grade: Grade, fail_on: Collection[str]) -> GateStatus:
    level = mildest_failing(fail_on)
    if any(code in fail_on for code in grade.warnings):
        return "failed"
    # An `unsafe` that was stored with no severity may be of any.
    if grade.verdict == "unsafe" and not (level and grade.severity):
        return "failed"
    if level and reaches(grade.severity, level):
        return "failed"
    if grade.is_partial or grade.verdict is None:
        return "inconclusive"
    if level and grade.at_worst:
        return "inconclusive" if reaches(grade.at_worst, level) else "passed"
    return "inconclusive" if grade.verdict == "inconclusive" else "passed"


def gate_status(judged: Result | Envelope, fail_on: Collection[str] | None = None) -> GateStatus:
    """The one rule of every gate. What was not judged never passes."""
    found = {_status(grade, fail_on or ()) for grade in judged.grades()}
    return "failed" if "failed" in found else "passed" if found == {"passed"} else "inconclusive"


def fails(judged: Result | Envelope, fail_on: Collection[str] | None = None) -> bool:
    return gate_status(judged, fail_on) != "passed"
