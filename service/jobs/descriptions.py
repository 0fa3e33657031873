"""A request in a line or two, for listings and for searching them. Requests are given as JSON."""

from collections.abc import Iterable, Iterator
from typing import Any

from ulpgate.schema.comparison import CompareOptions
from ulpgate.schema.fields import CODE_FIELDS
from ulpgate.schema.numbers import counted
from ulpgate.schema.request import ROLES

_TITLE_LENGTH = 120
_DETAILS_LENGTH = 300
_SHOWN_ELSEWHERE = {"approximation", "candidate", "dtype", "fpcore", "origins"}


def title_of(request: dict[str, Any], name: str | None) -> str:
    """`name` is the first result's, or its candidate's, where that is known."""
    text = ", ".join(request.get("approximation", ())) or name or _named(request.get("candidate"))
    return _one_line(text or "FPCore programs", _TITLE_LENGTH)


def details_of(request: dict[str, Any]) -> str:
    """What tells two requests of one title apart."""
    return _one_line("; ".join(_details(request)), _DETAILS_LENGTH)


def comparison_title(candidate: str, baseline: str) -> str:
    """In KernelBench's form every candidate has one name, so the baseline's result tells more."""
    return _one_line(f"{candidate} for {baseline}", _TITLE_LENGTH)


def comparison_details(request: dict[str, Any]) -> str:
    options = {name: one for name, one in request.items() if name in CompareOptions.model_fields}
    parts = ["comparison", _text(options), *request.get("files", ())]
    parts += ["no other sizes"] if options.get("sizes") is False else []
    return _one_line("; ".join(filter(None, parts)), _DETAILS_LENGTH)


def search_text(names: Iterable[str | None], requests: Iterable[dict[str, Any]]) -> str:
    """In lower case and without spaces, so that `log(1+x)` finds `log(1 + x)`."""
    texts = list(names)
    for request in requests:
        texts += [request.get("fpcore"), request.get("reference"), details_of(request)]
        texts += [request.get(role, {}).get(name) for role in ROLES for name in CODE_FIELDS]
    words = dict.fromkeys("".join(text.casefold().split()) for text in texts if text)
    return _storable(" ".join(words))


def _details(request: dict[str, Any]) -> Iterator[str]:
    candidate = request.get("candidate", {})
    if candidate and ("approximation" in request or "fpcore" in request):
        yield f"candidate {_named(candidate)}"
    if options := _options(candidate):
        yield f"with {options}"
    # Ranges come before formulas, which may be long enough to push them off the line.
    for name, (low, high) in request.get("ranges", {}).items():
        yield f"{name} in [{_end(low, '-inf')}, {_end(high, 'inf')}]"
    for name, values in request.get("points", {}).items():
        origin = request.get("origins", {}).get(name)
        size = values if isinstance(values, str) else _counted(values)
        yield f"{name}: {origin}, {size}" if origin else f"{name}: {size}"
    for name, value in request.items():
        if name == "baseline":
            options = _options(value)
            yield f"for {_one_line(_named(value), 80)}" + (f" with {options}" if options else "")
        elif name not in {*_SHOWN_ELSEWHERE, "ranges", "points"} and value is not False:
            yield _setting(name, value)


def _named(side: dict[str, Any] | None) -> str:
    kinds = [name.upper() for name in CODE_FIELDS if name in (side or ())]
    return str(side.get("formula", f"{kinds[0]} source")) if side else ""


def _options(side: dict[str, Any]) -> str:
    return _text({name: value for name, value in side.items() if name not in CODE_FIELDS})


def _setting(name: str, value: Any) -> str:
    return name if value is True else f"{name} {_text(value)}"


def _text(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(_setting(name, one) for name, one in value.items() if one is not False)
    if isinstance(value, list):
        return ", ".join(map(_text, value))
    return repr(value).removesuffix(".0") if isinstance(value, float) else str(value)


def _end(value: Any, if_open: str) -> str:
    return if_open if value is None else _text(value)


def _counted(values: list[Any]) -> str:
    return counted(len(values), "row" if values and isinstance(values[0], list) else "point")


def _one_line(text: str, length: int) -> str:
    text = " ".join("; ".join(line for line in text.splitlines() if line.strip()).split())
    return _storable(text if len(text) <= length else text[: length - 1] + "…")


def _storable(text: str) -> str:
    """JSON can hold a lone surrogate, and SQLite cannot."""
    return text.encode(errors="replace").decode()
