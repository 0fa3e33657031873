"""Catalogue entries as the API and `ulpgate list --json` give them."""

import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from ulpgate.approximations.numbers.formats import FORMATS
from ulpgate.cpu.cache import cached
from ulpgate.fingerprint import engine_fingerprint
from ulpgate.plan.frontends.catalogue import read_catalogue
from ulpgate.plan.planner import make_plan
from ulpgate.schema.entry import Entry
from ulpgate.schema.errors import RequestError
from ulpgate.schema.request import read_request
from ulpgate.service.schemas import Approximation, ApproximationVariant

_FLOATS = [name for name, form in FORMATS.items() if not form.is_integer]
_known: dict[str, tuple[Entry, Approximation]] = {}


@dataclass(frozen=True)
class Catalogue:
    entries: dict[str, Entry]
    errors: list[str]
    revisions: frozenset[str]


def revision(entry: Entry) -> str:
    """Changes when the entry or the engine does."""
    return hashlib.sha256(f"{engine_fingerprint()}{entry.model_dump_json()}".encode()).hexdigest()


def current_catalogue(folder: Path | None) -> Catalogue:
    """Parsed again only when a file's content has changed, so that a listing can be polled."""
    try:
        paths = sorted(folder.glob("*.[tT][oO][mM][lL]")) if folder else []
        contents = tuple((path.name, path.read_bytes()) for path in paths)
    except OSError:  # reading the catalogue says which file, and why
        return _catalogue.__wrapped__(folder, None)
    return _catalogue(folder, contents or (folder and folder.is_dir()))


@lru_cache(maxsize=1)
def _catalogue(folder: Path | None, _contents: object) -> Catalogue:
    entries, errors = read_catalogue(folder)
    return Catalogue(entries, errors, frozenset(map(revision, entries.values())))


def described(entry: Entry, folder: Path | None) -> Approximation:
    """Kept until the entry changes, and its `work` on disk too: that takes a plan per format."""
    if entry.id not in _known or _known[entry.id][0] != entry:
        own = entry.model_dump(include=set(Approximation.model_fields) - {"request", "variants"})
        variants = [
            ApproximationVariant(
                formats=one.formats, min_length=one.min_length, request=one.request.as_json()
            )
            for one in entry.variants
        ]
        stored = cached(revision(entry), lambda: json.dumps(_work(entry, folder)).encode())
        request, work = entry.request.as_json(), json.loads(stored)
        _known[entry.id] = (
            entry,
            Approximation(**own, request=request, variants=variants, work=work),
        )
    return _known[entry.id][1]


def describe_built_in() -> None:
    """Ahead of the first listing, which would wait for it."""
    for entry in read_catalogue()[0].values():
        described(entry, None)


def _work(entry: Entry, folder: Path | None) -> dict[str, int]:
    work = {}
    for dtype in entry.applies_to or _FLOATS:
        with suppress(RequestError):  # such as a tolerance that has no values for this format
            request = read_request({"approximation": entry.id, "dtype": dtype})
            work[dtype] = make_plan(request, folder).work
    return work
