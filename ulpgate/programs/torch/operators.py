"""What a dispatch mode needs to know of the operator that it is given."""

import inspect
import linecache
import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from typing import Any

import torch

from ulpgate.programs.calling import call

Source = tuple[str, tuple[int, int] | None]  # an operation's text, and its line and column
LONGEST_TEXT = 200
_LIBRARIES = ("torch", "triton", "ulpgate", "contextlib")


def eager_mode(is_wanted: bool = True) -> AbstractContextManager[Any]:
    if is_wanted and "torch._dynamo" in sys.modules:
        return torch.compiler.set_stance("force_eager")  # type: ignore[no-any-return]
    return nullcontext()


def is_random(operator: Any, arguments: Mapping[str, Any]) -> bool:
    """Attention and RReLU are tagged as random even where they draw nothing."""
    is_off = not all(arguments.get(name, True) for name in ("dropout_p", "train", "training"))
    return torch.Tag.nondeterministic_seeded in operator.tags and not is_off


def user_source(whole_line: bool = False) -> Source:
    """The expression that is running in the innermost frame that is not PyTorch's or ours."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not call.__code__:
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES:
            code = frame.f_code
            first, last, start, end = next(islice(code.co_positions(), frame.f_lasti // 2, None))
            lines = linecache.getlines(code.co_filename, frame.f_globals)[(first or 1) - 1 : last]
            if not lines or start is None:
                return "", (frame.f_lineno, 1)
            if whole_line:
                return lines[0].strip()[:LONGEST_TEXT], (first or 1, 1)
            # Columns count bytes.
            parts = [line.encode() for line in lines]
            parts[-1] = parts[-1][:end]
            text = b"".join(parts)[start:].decode(errors="replace")
            return " ".join(text.split()), (first or 1, start + 1)
        frame = frame.f_back
    return "", None
