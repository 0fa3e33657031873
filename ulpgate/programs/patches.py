"""Replaces attributes of other libraries for a while."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any

_ABSENT = object()


class Patches:
    """They are in place while any thread is inside `applied`, so each must serve the others too."""

    def __init__(self, *replacements: tuple[Any, str, Any]) -> None:
        self._replacements, self._lock = replacements, threading.Lock()
        self._users = 0
        self._originals: list[tuple[Any, str, Any]] = []

    @contextmanager
    def applied(self) -> Iterator[None]:
        with self._lock:
            for owner, name, replacement in () if self._users else self._replacements:
                own = type(owner) if name == "__class__" else vars(owner).get(name, _ABSENT)
                self._originals.append((owner, name, own))
                setattr(owner, name, replacement)
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                while self._originals and not self._users:
                    owner, name, original = self._originals.pop()
                    if original is _ABSENT:
                        delattr(owner, name)
                    else:
                        setattr(owner, name, original)


def instead(
    owner: Any, name: str, stand_in: Callable[..., Any], switch: ContextVar[Any]
) -> tuple[Any, str, Any]:
    """A patch of a function or property. Where `switch` is set, `stand_in` gets the original."""
    found = getattr(owner, name)
    original = found.__get__ if isinstance(found, property) else found

    @wraps(original)
    def either(*args: Any, **keywords: Any) -> Any:
        if switch.get():
            return stand_in(original, *args, **keywords)
        return original(*args, **keywords)

    return owner, name, property(either) if isinstance(found, property) else either
