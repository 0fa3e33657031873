"""Field types that the models of a request share."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema, model_validator

from ulpgate.approximations.errors import suggestion
from ulpgate.approximations.numbers.formats import FP64, find_format, format_named
from ulpgate.schema.errors import RequestError

MAX_LISTED = 256  # formats, lengths or catalogue ids in one request
CODE_FIELDS = ("formula", "c", "cuda", "ptx", "function")  # an implementation has one of them


def folded(given: Any) -> Any:
    return given.strip().lower() if isinstance(given, str) else given


def _arch(given: Any) -> Any:
    """Also takes `90`, `sm90` and `sm_90a`."""
    digits = re.fullmatch(r"(?:sm_?|compute_)?(\d\d)a?", str(folded(given)))
    return f"sm_{digits[1]}" if digits else given


def _spelling(given: Any) -> str:
    """Also takes the dtype objects of NumPy, PyTorch and their like."""
    return given.__name__ if isinstance(given, type) else str(given)


def _format_name(given: Any) -> str:
    return format_named(_spelling(given)).name


def _compute_name(given: Any) -> str:
    return FP64.name if find_format(_spelling(given)) == FP64 else _format_name(given)


def _as_list(given: Any) -> Any:
    if isinstance(given, str):
        given = [part for part in given.split(",") if part.strip()]
    items = given if isinstance(given, list | tuple | range) else [given]
    if not items:
        raise ValueError("the list is empty")
    if len(items) > MAX_LISTED:
        raise ValueError(f"{len(items):,} items is past the limit of {MAX_LISTED} in one list")
    return items


_TEXTS = {"type": "array", "items": {"type": "string"}, "minItems": 1, "maxItems": MAX_LISTED}
_ONE_OR_MANY = WithJsonSchema({"anyOf": [{"type": "string"}, _TEXTS]})
Arch = Annotated[Literal["sm_80", "sm_89", "sm_90"], BeforeValidator(_arch)]
FormatName = Annotated[str, BeforeValidator(_format_name)]
ComputeName = Annotated[str, BeforeValidator(_compute_name)]
Names = Annotated[
    list[Annotated[str, BeforeValidator(folded), Field(max_length=200)]],
    BeforeValidator(_as_list),
    _ONE_OR_MANY,
]
FormatNames = Annotated[list[FormatName], BeforeValidator(_as_list), _ONE_OR_MANY]


class StrictModel(BaseModel):
    # Only text with a constraint is checked for lone surrogates.
    model_config = ConfigDict(extra="forbid", frozen=True, str_min_length=0)

    @model_validator(mode="before")
    @classmethod
    def _known_fields(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        for name in given:
            if name not in cls.model_fields:
                hint = suggestion(str(name), cls.model_fields)
                raise RequestError(str(name)[:100], f"unknown field{hint}")
        return {name: value for name, value in given.items() if value is not None}
