"""The request, as every way in gives it."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainSerializer,
    PlainValidator,
    ValidationError,
)

from ulpgate.approximations.errors import suggestion
from ulpgate.schema.arrays import as_numpy, is_array
from ulpgate.schema.errors import RequestError
from ulpgate.schema.fields import (
    MAX_LISTED,
    Arch,
    FormatName,
    FormatNames,
    Names,
    StrictModel,
    folded,
)
from ulpgate.schema.implementation import GivenImplementation
from ulpgate.schema.numbers import Number, read_number, write_number
from ulpgate.schema.report import FailOn
from ulpgate.schema.tolerance import PRESETS

MAX_SAMPLES = 1 << 24
MAX_LENGTH = 1 << 20
MAX_FPCORE = 1_000_000  # characters
ROLES = ("candidate", "baseline")


def _term(value: float) -> float:
    if not 0 <= value < math.inf:
        raise ValueError("must be finite and not negative")
    return value


Allowance = Annotated[Number, AfterValidator(_term)]


class ToleranceTerms(StrictModel):
    """An error passes up to max(ulp * ulp(r), atol + rtol * |r|)."""

    ulp: Allowance = 0
    rtol: Allowance = 0
    atol: Allowance = 0


def _tolerance(given: Any) -> str | ToleranceTerms:
    if isinstance(given, Mapping | ToleranceTerms):
        return ToleranceTerms.model_validate(given)
    if not isinstance(given, str):
        raise ValueError(f'expected a preset ({", ".join(PRESETS)}) or terms, as in {{"ulp": 4}}')
    if folded(given) not in PRESETS:
        hint = suggestion(given, PRESETS) or "."
        raise ValueError(
            f"unknown preset '{given[:40]}'{hint} The presets are {', '.join(PRESETS)}"
        )
    return str(folded(given))


def _ends(given: Any) -> Any:
    if given is None:
        return None, None
    ends = as_numpy(given).tolist() if is_array(given) else given
    if not isinstance(ends, list | tuple) or len(ends) != 2:
        raise ValueError("a range is two numbers, [lo, hi]; null leaves an end open")
    return ends


def _range(ends: tuple[float | None, float | None]) -> tuple[float | None, float | None]:
    if any(end != end for end in ends):
        raise ValueError("a range cannot end at nan")
    if ends[0] is not None and ends[1] is not None and ends[0] > ends[1]:
        raise ValueError(f"the range runs backwards: {ends[0]} is above {ends[1]}")
    return ends


def _points(given: Any) -> Any:
    """A list of numbers or of rows; in Python also an array, which is not copied."""
    if is_array(given):
        values = as_numpy(given)
        # An array of another library stays one: a function is first tried on its kind.
        return given if hasattr(given, "shape") and hasattr(given, "dtype") else values
    listed = given if isinstance(given, list | tuple | range) else [given]
    items: list[Any] = [as_numpy(item).tolist() if is_array(item) else item for item in listed]
    if items and all(isinstance(item, list | tuple | range) for item in items):
        if len({len(row) for row in items}) > 1:
            raise ValueError("the rows differ in length; send each length in a request of its own")
        return [list(map(read_number, row)) for row in items]
    if any(isinstance(item, list | tuple) for item in items):
        raise ValueError("it mixes numbers and rows; give one or the other")
    return list(map(read_number, items))


def _write_points(given: Any) -> Any:
    if not isinstance(given, list):
        return f"array of shape {tuple(given.shape)}, {given.dtype}"
    return [_write_points(item) if isinstance(item, list) else write_number(item) for item in given]


def _length(given: Any) -> list[int] | dict[str, int]:
    # Text is not split at commas here: "4,096" is not the lengths 4 and 96.
    lengths = given if isinstance(given, dict | list | tuple | range) else [given]
    items = list(map(read_number, lengths.values() if isinstance(lengths, dict) else lengths))
    if len(items) > MAX_LISTED:
        raise ValueError(f"{len(items):,} lengths is past the limit of {MAX_LISTED}")
    if not items or any(not 1 <= item <= MAX_LENGTH or item % 1 for item in items):
        raise ValueError(f"a length is a whole number from 1 to {MAX_LENGTH:,}")
    if isinstance(lengths, dict) and not all(
        isinstance(name, str) and name.isidentifier() for name in lengths
    ):
        raise ValueError('expected each variable by name, as in {"x": 64}')
    whole = list(map(int, items))
    return dict(zip(lengths, whole, strict=True)) if isinstance(lengths, dict) else whole


_AS_IT_IS = PlainSerializer(lambda value: value, return_type=Any)
Points = Annotated[
    Any,
    PlainValidator(_points, json_schema_input_type=list[Number] | list[list[Number]]),
    PlainSerializer(_write_points, return_type=Any, when_used="json"),
]
Lengths = Annotated[
    list[int] | dict[str, int],
    PlainValidator(_length, json_schema_input_type=int | list[int] | dict[str, int]),
    _AS_IT_IS,
]
GivenTolerance = Annotated[
    str | ToleranceTerms,
    PlainValidator(_tolerance, json_schema_input_type=Literal[PRESETS] | ToleranceTerms),
    _AS_IT_IS,
]
Range = Annotated[
    tuple[Number | None, Number | None], BeforeValidator(_ends), AfterValidator(_range)
]
# 1e6, "1e6" and "0x10" are whole numbers too, and true is not.
_WHOLE = BeforeValidator(read_number)
Seed = Annotated[int, Field(ge=0, lt=2**63), _WHOLE]


class Request(StrictModel):
    """What to judge. A field that is left out, or null, takes its default."""

    approximation: Names | None = Field(
        default=None, description="A catalogue id, a glob or a list. It supplies defaults."
    )
    fpcore: str | None = Field(
        default=None, max_length=MAX_FPCORE, description="FPCore programs. They supply defaults."
    )
    candidate: GivenImplementation | None = Field(default=None, description="The rewrite.")
    baseline: GivenImplementation | None = Field(
        default=None, description="What the rewrite replaces."
    )
    reference: str | None = Field(
        default=None, description="The intended mathematics; by default the baseline's formula."
    )
    dtype: FormatNames | None = Field(
        default=None, description="Input formats; fp16 and fp32 by default."
    )
    output_dtype: FormatName | None = Field(default=None, description="The format of results.")
    ranges: dict[str, Range] | None = Field(
        default=None, description="Variable to closed [lo, hi]; null leaves an end open."
    )
    points: dict[str, Points] | None = Field(
        default=None, description="Variable to values or rows, paired by position."
    )
    origins: dict[str, Annotated[str, Field(max_length=1000)]] | None = Field(
        default=None, description="Variable to the file and tensor that its points came from."
    )
    precondition: str | None = Field(
        default=None, description="A formula; inputs where it is false are left out."
    )
    length: Lengths | None = Field(default=None, description="Makes variables rows of this length.")
    samples: Annotated[int, Field(ge=1, le=MAX_SAMPLES), _WHOLE] | None = Field(
        default=None, description="Sample this many inputs."
    )
    seed: Seed = Field(default=0, description="Of the sample.")
    tolerance: GivenTolerance = Field(
        default="strict", description="A preset, or `ulp`, `rtol` and `atol`."
    )
    scale: str | None = Field(
        default=None, description="A formula. Tolerance is taken at max(|reference|, |scale|)."
    )
    parity: bool = Field(
        default=False, description="Any bit that differs from the baseline's is a regression."
    )
    repair: bool = Field(default=False, description="Also search for cheap changes that pass.")
    fail_on: FailOn | None = Field(
        default=None, description="What a gate fails on. A repair need only clear that."
    )
    stop_early: bool = Field(
        default=False, description="Try hard inputs first, and stop at a regression that fails."
    )
    backend: Annotated[Literal["auto", "cpu", "gpu", "simulator"], BeforeValidator(folded)] = Field(
        default="auto", description="`simulator` runs on the CPU the kernels that `gpu` would."
    )
    arch: Arch = Field(default="sm_90", description="The simulated device.")

    def varied(self) -> frozenset[str]:
        """The variables that have a range or points."""
        return frozenset([*(self.ranges or ()), *(self.points or ())])

    def given(self) -> dict[str, Any]:
        """The fields that were set."""
        return {
            name: getattr(self, name)
            for name in type(self).model_fields
            if name in self.model_fields_set
        }

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_unset=True)


def first_error(errors: Any) -> RequestError:
    """The first of pydantic's errors, as a `RequestError`."""
    error = errors[0]
    path = [str(part) for part in error["loc"]]
    cause = error.get("ctx", {}).get("error", error["msg"])
    if isinstance(cause, RequestError):
        return RequestError(".".join([*path, cause.field]), cause.cause, cause.position)
    if error["type"] == "model_type" and not path:
        cause = "expected an object of fields"
    if error["type"] == "string_unicode":
        cause = "it holds a lone surrogate, which is not text"
    if error["type"] == "dict_type" and path[-1:] in (["ranges"], ["points"]):
        cause = 'expected each variable by name, as in {"x": [1, 2]}'
    return RequestError(".".join(path) or "request", str(cause))


def read_request(fields: Any) -> Request:
    """Raises `RequestError`."""
    try:
        return Request.model_validate(fields)
    except ValidationError as error:
        raise first_error(error.errors()) from None
    except UnicodeEncodeError:  # pydantic cannot pass on a message that quotes a lone surrogate
        raise RequestError("request", "it holds a character that is not text") from None
