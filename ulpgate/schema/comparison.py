"""The options and the report of a comparison of two tensor programs."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, PlainSerializer, PrivateAttr
from pydantic.json_schema import SkipJsonSchema

from ulpgate.approximations.numbers.formats import format_named
from ulpgate.schema.fields import Arch, StrictModel, folded
from ulpgate.schema.implementation import function_name
from ulpgate.schema.numbers import Number
from ulpgate.schema.report import Envelope, FailOn, Grade, ResultWarning, Severity, Verdict
from ulpgate.schema.request import Range, Seed

MAX_TRIALS = 100_000
TF32_BITS = 11
TensorCause = Literal[
    "fault", "shape", "overflow", "domain", "lost_nan", "leaked_nan", "lost_infinity", "integer",
    "wrong_value", "rounding", "bias",
]  # fmt: skip


def _significant_bits(given: Any) -> Any:
    name = folded(str(given))
    if name.isdigit():
        return int(name)
    return TF32_BITS if name == "tf32" else format_named(name).precision


def _argument_names(given: Any) -> Any:
    items = given.split(",") if isinstance(given, str) else given
    return [str(item).strip() for item in ([items] if isinstance(items, int) else items)]


def _by_name(given: Any) -> Any:
    return {str(key): ends for key, ends in given.items()} if isinstance(given, dict) else given


_Examples = Annotated[Callable[[int], Any], PlainSerializer(function_name, when_used="json")]


class CompareOptions(StrictModel):
    backward: bool = Field(default=False, description="Also judge gradients.")
    vary: Annotated[list[str], BeforeValidator(_argument_names)] | None = Field(
        default=None, description="The arguments that may change, by name or position."
    )
    ranges: Annotated[dict[str, Range], BeforeValidator(_by_name)] = Field(
        default={}, description="Argument to [lo, hi], which trials stay inside."
    )
    sizes: bool | SkipJsonSchema[_Examples] = Field(
        default=True, description="Whether other sizes are tried."
    )
    precision: (
        Annotated[
            int,
            Field(ge=1, le=53),
            BeforeValidator(_significant_bits, json_schema_input_type=int | str),
        ]
        | None
    ) = Field(default=None, description="A format, or significant bits, accepted on purpose.")
    trials: int = Field(default=200, ge=1, le=MAX_TRIALS, description="About how many are run.")
    seed: Seed = Field(default=0, description="Of the trials.")
    fail_on: FailOn | None = Field(default=None, description="What a gate fails on.")
    stop_early: bool = Field(default=False, description="Stop at a regression that fails the gate.")
    arch: Arch = Field(default="sm_90", description="The simulated device.")
    timeout: float = Field(
        default=60, gt=0, le=86_400, description="Seconds after which a call counts as endless."
    )


class Accuracy(BaseModel):
    """Against the exact value r, on the example."""

    rms_error: Number = Field(title="RMS error")
    max_error: Number = Field(title="max error")
    bias: Number = Field(description="|sum((y - r)*r)| / sum(r*r)")
    sqnr_db: Number = Field(title="SQNR (dB)")


class Output(BaseModel):
    name: str
    shape: list[int]
    dtype: str
    verdict: Verdict
    severity: Severity | None = None
    candidate: Accuracy | None = None
    baseline: Accuracy | None = None
    worst_ratio: Number = Field(description="The worst trial's RMS error over its yardstick.")


class TrialResult(BaseModel):
    """`error` and `yardstick` are in RMS, of the output that came nearest its limit."""

    recipe: str
    outcome: Literal["passed", "regression", "refused", "doubtful"]
    severity: Severity | None = None
    output: str | None = None
    error: Number | None = None
    yardstick: Number | None = None
    reason: str | None = Field(default=None, description="Why it was refused or doubtful.")


class TriedSize(BaseModel):
    shapes: dict[str, list[int]]
    trials: int = Field(description="Judged at this size.")
    refused: int


class ErrorMap(BaseModel):
    """An output as rows by its last axis, in at most 32 by 64 tiles."""

    rows: int
    columns: int
    ratios: list[list[Number]] = Field(description="Each tile's worst error over its yardstick.")


class TrialWitness(BaseModel):
    """The mildest trial that shows one cause."""

    recipe: str
    shapes: dict[str, list[int]]
    severity: Severity
    output: str
    index: list[int]
    candidate: Number | None
    baseline: Number | None
    reference: Number | None = Field(description="r, in fp64.")
    cause: TensorCause
    culprit: str = Field(default="", description="The source text, or the operator, to blame.")
    line: int | None = None
    reason: str = Field(default="", description="The cause and the culprit, as a clause.")
    request: dict[str, Any] | None = Field(
        default=None, description="For `evaluate`, where one row or dot product explains it."
    )
    error_map: ErrorMap | None = Field(default=None, description="Before sizes were cut down.")
    test: str = Field(default="", description="A test that fails on it, and needs no ulpgate.")
    _rebuild: Callable[[], tuple[Any, Any, Any]] | None = PrivateAttr(default=None)

    def args(self) -> tuple[Any, ...]:
        """The positional arguments of this trial, made anew."""
        return tuple(self._rebuilt()[0])

    def kwargs(self) -> dict[str, Any]:
        return dict(self._rebuilt()[1])

    def weights(self) -> dict[str, Any]:
        """The parameters and buffers of this trial, by the baseline's names."""
        return dict(self._rebuilt()[2])

    def _rebuilt(self) -> tuple[Any, Any, Any]:
        if self._rebuild is None:
            raise ValueError("a stored witness has no example to start from; run its `test`")
        return self._rebuild()


class ComparisonReport(Envelope):
    kind: Literal["comparison"] = "comparison"
    headline: str = ""
    summary: str = ""
    warnings: list[ResultWarning] = []
    simulated: bool = Field(default=False, description="A kernel's PTX was run on the CPU.")
    arch: str | None = Field(default=None, description="The device, where one was simulated.")
    stopped_early: bool = False
    trials: int = Field(default=0, description="All that were run, judged or not.")
    refused: int = Field(default=0, description="Trials on which a side raised.")
    doubtful: int = Field(default=0, description="Trials on which fp64 itself is in doubt.")
    sizes: list[TriedSize] = []
    outputs: list[Output] = []
    witnesses: list[TrialWitness] = Field(default=[], description="Worst first.")
    trial_results: list[TrialResult] = []

    def grades(self) -> list[Grade]:
        codes = [warning.code for warning in self.warnings]
        return [Grade(self.verdict, self.severity, codes, is_partial=self.stopped_early)]
