"""Which kind of side an implementation is."""

from pkgutil import resolve_name

from ulpgate.candidates.planned import Planned
from ulpgate.schema.implementation import Implementation
from ulpgate.schema.request import ROLES, Request

# By the field that holds the code. A kind is imported when a request first uses it.
_KINDS = {
    "formula": "formula:Formula",
    "function": "python:PythonFunction",
    "c": "c:NativeC",
    "cuda": "cuda:Cuda",
    "ptx": "cuda:Ptx",
}


def kind_of(given: Implementation) -> type[Planned]:
    kind: type[Planned] = resolve_name(f"{__package__}.{_KINDS[given.field]}")
    return kind


def untrusted_field(request: Request) -> str | None:
    """The first field that would run the caller's code. Nothing is compiled to find out."""
    for role in ROLES:
        if (given := getattr(request, role)) and given.formula is None:
            return f"{role}.{given.field}"
    return None
