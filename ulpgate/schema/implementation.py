"""A candidate or a baseline, as a request gives it."""

import math
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, model_validator
from pydantic.json_schema import SkipJsonSchema

from ulpgate.approximations.language.graph import Options
from ulpgate.approximations.numbers.formats import NAMED
from ulpgate.schema.fields import CODE_FIELDS, ComputeName, StrictModel, folded

MAX_SOURCE = 100_000  # characters
MAX_PTX = MAX_CUDA = 2_000_000
MAX_HEADERS = 30_000_000  # characters in all
MAX_MULTIPLE = 1 << 16


def function_name(function: Callable[..., Any]) -> str:
    inner = function.func if isinstance(function, partial) else function
    return str(getattr(inner, "__name__", type(inner).__name__))


def _argument(given: Any) -> Any:
    """Strict JSON has no infinity, so one is kept as its text."""
    given = given.item() if hasattr(given, "item") else given
    return str(given) if isinstance(given, float) and not math.isfinite(given) else given


def _by_position(given: Any) -> Any:
    if isinstance(given, list | tuple):
        given = dict(enumerate(given))
    return {str(k).strip(): v for k, v in given.items()} if isinstance(given, Mapping) else given


def _relative_path(path: str) -> str:
    """It becomes a file's name, and an argument that nvcc hands to a shell."""
    if not re.fullmatch(r"(?!/)[\w./+@ -]{1,1000}", path) or ".." in path.split("/"):
        raise ValueError(
            f"'{path[:60]}' must be a relative path of letters, digits and ./+@-, without `..`; "
            "the command line and `ulpgate.cuda_module` take files where they stand"
        )
    return path


_Path = Annotated[str, AfterValidator(_relative_path)]
_Text = Annotated[str, Field(max_length=1000)]
_Size = int | _Text  # a number, or a formula in `n`, `rows` and `count`
_Sizes = _Size | Annotated[list[_Size], Field(min_length=1, max_length=3)]


class Launch(StrictModel):
    """How a `__global__` kernel is called. A size may be a formula in `n`, `rows` and `count`."""

    kernel: _Text | None = Field(default=None, description="Needed where there are several.")
    block: _Sizes | None = Field(
        default=None, description="Threads in a block: by default what the PTX requires, or 256."
    )
    grid: _Sizes | None = Field(
        default=None, description="By default `rows`, or for scalars `ceil(count/block)`."
    )
    shared: _Size = Field(default=0, description="Dynamic shared memory, in bytes.")
    args: Annotated[
        dict[_Text, Annotated[int | float | _Text, BeforeValidator(_argument)]],
        BeforeValidator(_by_position),
    ] = Field(
        default={},
        max_length=256,
        description="By name or position: a variable, `result`, a number or a formula.",
    )


class Implementation(StrictModel):
    """A formula, source or (in Python) a function, and the arithmetic that it runs in."""

    formula: str | None = None
    cuda: str | None = Field(
        default=None,
        max_length=MAX_CUDA,
        description="A `__device__` function or, with `launch`, a `__global__` kernel.",
    )
    headers: dict[_Path, str] = Field(
        default={}, max_length=10_000, description="Files that `cuda` may include, by path."
    )
    include: list[_Path] = Field(
        default=[], max_length=100, description="Folders of `headers` to search, as with `-I`."
    )
    path: _Path | None = Field(default=None, description="Where `cuda` stands among `headers`.")
    ptx: str | None = Field(default=None, max_length=MAX_PTX, description="A compiled kernel.")
    launch: Launch | None = Field(default=None, description="How a `__global__` kernel is called.")
    c: str | None = Field(
        default=None,
        max_length=MAX_SOURCE,
        description="A C function of scalars, of one SIMD vector, or `(n, output, input)`.",
    )
    flags: str | list[str] | None = Field(
        default=None, description="More options for the compiler of `c` or `cuda`."
    )
    multiple_of: int = Field(
        default=1,
        ge=1,
        le=MAX_MULTIPLE,
        description="Code gets only multiples of this many values, or rows.",
    )
    device: SkipJsonSchema[Annotated[Literal["cuda", "cpu"], BeforeValidator(folded)]] = "cuda"
    function: SkipJsonSchema[
        Annotated[
            Callable[..., Any] | None, PlainSerializer(function_name, when_used="json-unless-none")
        ]
    ] = None
    compute: ComputeName | None = Field(
        default=None, description="A wider format to widen inputs to."
    )
    ftz: bool = Field(default=False, description="Subnormal operands and results become zero.")
    contract: bool = Field(default=False, description="A product used once by a sum fuses with it.")
    order: Annotated[Literal["pairwise", "sequential", "block"], BeforeValidator(folded)] = Field(
        default="pairwise", description="The order in which a row is summed."
    )
    saturate: bool = Field(default=False, description="Conversions clamp.")
    fast_math: bool = Field(
        default=False, description="CUDA's approximate intrinsics; needs `gpu` or `library`."
    )
    library: Annotated[Literal["ideal", "cuda"], BeforeValidator(folded)] = Field(
        default="ideal",
        description="On the CPU, `cuda` simulates the formula's kernel, with CUDA's functions.",
    )
    arithmetic: Annotated[Literal["ieee", "torch"], BeforeValidator(folded)] = Field(
        default="ieee", description="`torch` computes a formula as PyTorch's eager mode does."
    )

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if sum(getattr(self, name) is not None for name in CODE_FIELDS) != 1:
            raise ValueError(f"give exactly one of {', '.join(CODE_FIELDS[:-1])}")
        if self.flags and self.field not in ("c", "cuda"):
            raise ValueError("`flags` go with `c` or `cuda`")
        if (self.headers or self.include or self.path) and self.cuda is None:
            raise ValueError("`headers`, `include` and `path` go with `cuda`")
        if sum(map(len, self.headers.values())) > MAX_HEADERS:
            raise ValueError(f"`headers` may have {MAX_HEADERS:,} characters in all")
        if self.launch and self.field not in ("cuda", "ptx"):
            raise ValueError("`launch` goes with `cuda` or `ptx`")
        if self.multiple_of > 1 and self.formula is not None:
            raise ValueError("`multiple_of` goes with code, not with a formula")
        if self.device == "cpu" and self.function is None:
            raise ValueError("`device` goes with a Python function")
        if self.library != "ideal" and self.formula is None:
            raise ValueError("`library` goes with `formula`")
        return self

    @property
    def field(self) -> str:
        """The field that holds the code."""
        return next(name for name in CODE_FIELDS if getattr(self, name) is not None)

    def options(self) -> Options:
        named = {name: getattr(self, name) for name in vars(Options())}
        named["compute"] = NAMED[self.compute] if self.compute else None
        return Options(**named)


def _as_implementation(given: Any) -> Any:
    if isinstance(given, str):
        return {"formula": given}
    if callable(given):
        return {"function": given}
    if not isinstance(given, Mapping | Implementation):
        raise ValueError('expected a formula, or {"formula": ..., options}')
    return given


GivenImplementation = Annotated[
    Implementation, BeforeValidator(_as_implementation, json_schema_input_type=str | Implementation)
]
