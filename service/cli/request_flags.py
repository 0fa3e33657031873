"""A flag for each field of a request or option of a comparison, made from the schema."""

import inspect
from collections.abc import Callable
from functools import partial, wraps
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo
from typer import Argument, Option

from ulpgate.schema.comparison import CompareOptions
from ulpgate.schema.fields import CODE_FIELDS
from ulpgate.schema.implementation import Implementation
from ulpgate.schema.request import Request
from ulpgate.schema.tolerance import PRESETS

FIELDS = {
    name: field for name, field in Request.model_fields.items() if name not in ("fpcore", "origins")
}
OPTIONS = {
    name: one
    for name, one in Implementation.model_fields.items()
    if name not in (*CODE_FIELDS, "headers", "include", "path")  # those three come with a file
}
# A flag's placeholder, and what the schema's description cannot know about typing it.
_FORMS = {
    "approximation": ("ID_OR_GLOB", "The same as the argument."),
    "candidate": ("CODE", "A formula, JSON with options, FILE.c, .cu or .ptx, or FILE.py:NAME."),
    "baseline": ("CODE", "In the same forms."),
    "dtype": ("FORMAT,...", ""),
    "ranges": ("x=LO:HI", "Here, x=0: leaves it open."),
    "points": ("x=VALUES", "x=1,2,3, x=[[1,2],[3,4]], or x=FILE[:TENSOR] (npy, npz, safetensors)."),
    "length": ("N,...|x=N", ""),
    "tolerance": ("PRESET", f"{', '.join(PRESETS)}, or ulp=U,rtol=R,atol=A."),
    "fail_on": ("SEVERITY,CODE,...", ""),
    "launch": ("NAME=VALUE,...", "kernel=rms,block=256,out=result,cols=n, or JSON."),
    "flags": ("FLAGS", ""),
    **dict.fromkeys(("reference", "precondition", "scale"), ("FORMULA", "")),
    **dict.fromkeys(("output_dtype", "compute"), ("FORMAT", "")),
    **dict.fromkeys(("samples", "seed", "trials", "multiple_of"), ("N", "")),
    "vary": ("ARGUMENT,...", ""),
    "precision": ("FORMAT|BITS", "Such as tf32."),
    "timeout": ("SECONDS", ""),
}


def _flag(name: str, field: FieldInfo) -> Any:
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ["TEXT"]
    placeholder, hint = _FORMS.get(name, ("|".join(choices), ""))
    text = " ".join(filter(None, ["Candidate:" * (name in OPTIONS), field.description, hint]))
    if isinstance(field.default, bool):
        return Annotated[bool | None, Option(help=text)]
    spellings = ("--range", "--ranges") if name == "ranges" else ()
    return Annotated[list[str] | None, Option(*spellings, metavar=placeholder, help=text)]


_FLAGS = {
    "ids": Annotated[
        list[str] | None,
        Argument(metavar="ID_OR_GLOB|FILE", help="Catalogue entries, or the candidate's file."),
    ],
    "include": Annotated[
        list[str] | None,
        Option("--include", "-I", metavar="DIR", help="A folder to search for FILE.cu's headers."),
    ],
    "file": Annotated[
        Path | None,
        Option(metavar="REQUEST", help="A .json, .toml or .fpcore file. Flags override it."),
    ],
    **{name: _flag(name, field) for name, field in (FIELDS | OPTIONS).items()},
}


def _with_flags(
    flags: dict[str, Any], command: Callable[..., int | None]
) -> Callable[..., int | None]:
    """Shows Typer the flags in place of the first parameter, which gets those that were typed."""

    @wraps(command)
    def run(**arguments: Any) -> int | None:
        typed = {name: arguments.pop(name) for name in flags}
        return command({name: one for name, one in typed.items() if one is not None}, **arguments)

    kind = inspect.Parameter.KEYWORD_ONLY
    _, *own = inspect.signature(command).parameters.values()
    parameters = [
        *(inspect.Parameter(name, kind, default=None, annotation=flags[name]) for name in flags),
        *(parameter.replace(kind=kind) for parameter in own),
    ]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


with_request_flags = partial(_with_flags, _FLAGS)
with_compare_flags = partial(
    _with_flags, {name: _flag(name, field) for name, field in CompareOptions.model_fields.items()}
)
