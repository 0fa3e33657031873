"""The bodies of HTTP requests and replies that only the service has."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from ulpgate.schema.comparison import CompareOptions
from ulpgate.schema.report import Severity, Status, Verdict, WarningCode
from ulpgate.schema.request import first_error

Model = TypeVar("Model", bound=BaseModel)
JobKind = Literal["evaluation", "comparison", "scan"]
PROGRAMS = ("baseline", "candidate", "reference")
MAX_FILES = 1000  # an exporter may write a file of external data for each weight


def _without_mark(given: Any) -> Any:
    return given.removeprefix("\ufeff") if isinstance(given, str) else given


_Source = Annotated[str, Field(max_length=1_000_000), BeforeValidator(_without_mark)]
_Name = Annotated[str, Field(max_length=200, pattern=r"^[\w.]+$")]


class CompareRequest(CompareOptions):
    """Two tensor programs as Python source, and the options of their comparison."""

    baseline: _Source = Field(description="It defines `Model` and `get_inputs`.")
    candidate: _Source = Field(description="It defines `ModelNew`.")
    reference: _Source | None = Field(
        default=None, description="To run in fp64; else the baseline."
    )
    baseline_name: _Name | None = Field(default=None, description="In place of `Model`.")
    candidate_name: _Name | None = Field(default=None, description="In place of `ModelNew`.")
    reference_name: _Name | None = None
    files: dict[str, str | None] = Field(
        default={},
        max_length=MAX_FILES,
        description="Further files, as path to text. A report has null for an uploaded one.",
    )


def read_as(model: type[Model], fields: dict[str, Any]) -> Model:
    """Raises `RequestError`."""
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        raise first_error(error.errors()) from None


class Position(BaseModel):
    line: int
    column: int


class ErrorDetail(BaseModel):
    message: str
    field: str | None = Field(description="The dotted path of what is wrong.")
    position: Position | None = Field(description="Where in a formula, counted from 1.")


class Error(BaseModel):
    error: ErrorDetail


class ListedResult(BaseModel):
    approximation: str | None
    dtype: str
    length: int | dict[str, int] | None
    backend: str | None = Field(default=None, description="Where an evaluation runs.")
    verdict: Verdict | None = None
    severity: Severity | None = None
    severity_at_worst: Severity | None = None
    warnings: list[WarningCode] = []


class ListedReport(BaseModel):
    id: str
    kind: JobKind
    status: Status
    progress: float
    verdict: Verdict | None
    severity: Severity | None
    error: str | None = Field(description="Why a job failed.")
    created_at: str = Field(description="ISO 8601, in UTC.")
    title: str
    details: str = Field(description="What else was asked for, in one line.")
    as_catalogued: bool = Field(description="It judges catalogue entries with nothing overridden.")
    current: bool = Field(description="As catalogued, for the entries and the engine as they are.")
    shared: bool = Field(description="It is not over, and more than one request waits for it.")
    results: list[ListedResult] = Field(
        description="A scan or a comparison has one, for the whole."
    )


class ReportPage(BaseModel):
    items: list[ListedReport]
    total: int = Field(description="How many reports pass the filters, on all pages.")


class ApproximationVariant(BaseModel):
    """Fields that replace the entry's for some formats, from some row length on."""

    formats: list[str] | None
    min_length: int
    request: dict[str, Any]


class Approximation(BaseModel):
    id: str
    description: str
    project: str
    source: str
    note: str
    used_for: list[str] | None = Field(description="The formats that its project uses it for.")
    applies_to: list[str] | None = Field(description="Null means every float format.")
    request: dict[str, Any] = Field(description="The defaults that it supplies.")
    variants: list[ApproximationVariant]
    work: dict[str, int] = Field(description="Format to about how many values judging it runs.")


class Outline(BaseModel):
    """What a request would run. It is empty for source, and for one that is slow to plan."""

    work: int | None = Field(default=None, description="About how many values.")
    variables: dict[str, list[str]] = Field(
        default={}, description="Of the `candidate`, the `baseline` and the `reference`."
    )


class Capabilities(BaseModel):
    source: bool = Field(description="C, CUDA and PTX are accepted.")
    scan: bool = Field(description="The `onnx` extra is installed.")
    compare: bool = Field(description="Source is accepted, and the `torch` extra is installed.")
    gpu: bool = Field(description="The `gpu` back end is there.")
    max_upload: int = Field(description="In bytes.")
    catalogue_errors: list[str] = Field(description="Why each file of entries was left out.")


class Health(BaseModel):
    status: Literal["ok"]
    version: str
