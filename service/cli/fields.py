"""From flags as people type them to a request's fields. The schema reads the numbers."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ulpgate.io.files import read_json
from ulpgate.plan.frontends.catalogue import load_catalogue, matching
from ulpgate.request_files import TENSOR_FILE, load_request, read_tensor
from ulpgate.schema.arrays import is_array
from ulpgate.schema.errors import RequestError
from ulpgate.schema.fields import CODE_FIELDS, folded
from ulpgate.schema.implementation import Launch
from ulpgate.service.cli.request_flags import OPTIONS

_SOURCE_FILE = re.compile(r".+\.(cu|cuh|c|h|ptx|py(:.+)?)", re.IGNORECASE)
_NEXT_ASSIGNMENT = re.compile(r"[,;\s]+(?=\w[\w.]*\s*=(?!=))")


def read_flags(flags: dict[str, Any]) -> dict[str, Any]:
    """`flags` has a list of texts for each flag that takes a value. Raises `RequestError`."""
    return {
        name: _READERS.get(name, _last)(name, given) if isinstance(given, list) else given
        for name, given in flags.items()
    }


def _last(_field: str, texts: list[str]) -> str:
    return texts[-1]


def request_fields(
    flags: dict[str, Any], catalogue: Path | None = None, is_local: bool = True
) -> dict[str, Any]:
    """Raises `RequestError`."""
    typed = dict(flags)
    ids = typed.pop("ids", [])
    if sources := [one for one in ids if _SOURCE_FILE.fullmatch(one)]:
        if len(sources) > 1 or "candidate" in typed:
            raise RequestError("candidate", "give one; what it replaces goes after --baseline")
        typed["candidate"] = sources
    if ids := [one for one in ids if one not in sources]:
        typed["approximation"] = [*ids, *typed.get("approximation", ())]
    typed = read_flags(typed)
    options = {name: typed.pop(name) for name in OPTIONS if name in typed}
    fields = load_request(typed, is_local=is_local, by_variable=("ranges", "points"))
    if typed.get("points"):
        texts = _assignments("points", flags["points"], "x=VALUES")
        if files := [name for name, given in typed["points"].items() if is_array(given)]:
            fields["origins"] = fields.get("origins", {}) | {name: texts[name] for name in files}
    if not options:
        return fields
    if (candidate := _candidate(fields, catalogue)) is not None:
        return fields | {"candidate": candidate | options}
    # The simulator gives CUDA's functions to every entry, on both sides. So does a GPU.
    if options.keys() == {"library"} and folded(options["library"]) == "cuda":
        return (
            fields if folded(fields.get("backend")) == "gpu" else fields | {"backend": "simulator"}
        )
    raise RequestError(
        f"--{next(iter(options.keys() - {'library'} or options)).replace('_', '-')}",
        "it applies to one formula: give --candidate, or a single entry that has no variants",
    )


@contextmanager
def pointing_into(fields: dict[str, Any]) -> Iterator[None]:
    """Adds the source's line and a caret to an error that has a position."""
    try:
        yield
    except RequestError as error:
        text = fields.get(error.field.partition(".")[0])
        if isinstance(text, dict):
            text = next(filter(None, map(text.get, CODE_FIELDS)), None)
        if error.position and isinstance(text, str):
            line, column = error.position
            start = max(0, column - 60)
            for source in text.splitlines()[line - 1 : line]:
                shown = "".join(c if c.isprintable() else " " for c in source[start : start + 100])
                error.add_note(f"  {shown}\n  {'^':>{max(1, column - start)}}")
        raise


def _candidate(fields: dict[str, Any], catalogue: Path | None) -> dict[str, Any] | None:
    """The candidate that option flags add to, which may be a catalogue entry's."""
    if (given := fields.get("candidate")) is not None:
        return given if isinstance(given, dict) else {"formula": given}
    if isinstance(pattern := fields.get("approximation"), str):
        first, *others = matching(load_catalogue(catalogue), pattern.strip().lower().split(","))
        if not others and not any(variant.request.candidate for variant in first.variants):
            return dict(first.request.as_json()["candidate"])
    return None


def _implementation(field: str, texts: list[str]) -> Any:
    return read_json(texts[-1], field) if texts[-1].lstrip().startswith("{") else texts[-1]


def _assignments(
    field: str, texts: list[str], form: str, read: Callable[[str, str], Any] = lambda _, text: text
) -> dict[str, Any]:
    """Reads `x=... y=...` or a JSON object, from each of a flag's uses."""
    found: dict[str, Any] = {}
    for text in texts:
        if text.lstrip().startswith("{"):
            pairs = list(read_json(text, field).items())
        else:
            pairs = []
            for part in _NEXT_ASSIGNMENT.split(text.strip()):
                name, equals, value = (piece.strip() for piece in part.partition("="))
                if not (name and equals):
                    raise RequestError(field, f"write {form}, not '{part[:60]}'")
                pairs.append((name, read(f"{field}.{name}", value)))
        for name, value in pairs:
            if name in found:
                raise RequestError(f"{field}.{name}", "it is given twice")
            found[name] = value
    return found


def _range(field: str, text: str) -> list[str | None]:
    inner = text[1:-1] if text.startswith("[") and text.endswith("]") else text
    ends = [end.strip() for end in re.split(r"[:,]|\.\.", inner)]
    if len(ends) != 2 or "..." in text:
        raise RequestError(field, f"write a range as LO:HI, such as -10:10, not '{text[:60]}'")
    _refuse_grouped_digits(field, inner)
    return [None if end.lower() in ("", "null", "none") else end for end in ends]


def _refuse_grouped_digits(field: str, text: str) -> None:
    if grouped := re.search(r"\d+,0\d\d\b", text):
        raise RequestError(field, f"'{grouped[0]}' may be one number or two; commas only separate")


def _values(field: str, text: str) -> Any:
    if TENSOR_FILE.fullmatch(text) or os.path.isfile(text):  # the loader says what it makes of it
        return read_tensor(field, text)
    _refuse_grouped_digits(field, text)
    if text.startswith("["):
        return read_json(re.sub(r'"?([^\[\],\s"]+)"?', r'"\1"', text), field)
    return [value for value in re.split(r"[,\s]+", text) if value]


def _length(field: str, texts: list[str]) -> Any:
    for text in texts:
        _refuse_grouped_digits(field, text)
    if any("=" in text or "{" in text for text in texts):
        return _assignments(field, texts, "x=N")
    return [part for text in texts for part in text.strip("[] ").split(",")]


def _tolerance(field: str, texts: list[str]) -> Any:
    text = texts[-1]
    has_terms = re.search("[={]", text)
    return _assignments(field, [text.lower()], "ulp=U,rtol=R,atol=A") if has_terms else text


def _launch(field: str, texts: list[str]) -> Any:
    """A name that is no key of `launch` is an argument of the kernel, as is `args.NAME`."""
    if texts[-1].lstrip().startswith("{"):
        return read_json(texts[-1], field)
    given = _assignments(field, [text for text in texts if text], "block=256,out=result")
    launch = {name: given.pop(name) for name in Launch.model_fields if name in given}
    for name in launch.keys() & {"block", "grid"}:
        if re.fullmatch(r"[^,()]+(,[^,()]+)+", launch[name]):
            _refuse_grouped_digits(f"{field}.{name}", launch[name])
            launch[name] = launch[name].strip("[]").split(",")
    return {"args": {name.removeprefix("args."): value for name, value in given.items()}} | launch


_READERS: dict[str, Callable[[str, list[str]], Any]] = {
    **dict.fromkeys(
        ("approximation", "dtype", "fail_on", "vary"), lambda _, texts: ",".join(texts)
    ),
    **dict.fromkeys(("candidate", "baseline"), _implementation),
    "include": lambda _, texts: texts,
    "flags": lambda _, texts: " ".join(texts),
    "ranges": lambda field, texts: _assignments(field, texts, "x=LO:HI", _range),
    "points": lambda field, texts: _assignments(field, texts, "x=VALUES", _values),
    "length": _length,
    "tolerance": _tolerance,
    "launch": _launch,
}
