"""The one frame from which users' functions are called, so that their own frames can be found."""

import traceback
from collections.abc import Callable
from typing import Any, TypeVar

_Result = TypeVar("_Result")


def call(function: Callable[..., _Result], /, *args: Any, **keywords: Any) -> _Result:
    return function(*args, **keywords)


def described(error: BaseException) -> str:
    """An exception's type and message, on one short line."""
    return " ".join(traceback.format_exception_only(error)[0].split())[:500]
