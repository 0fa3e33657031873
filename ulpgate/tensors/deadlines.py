"""Stops a call that never returns. Only the main thread gets signals, so only there."""

import signal
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from ulpgate.programs.calling import call
from ulpgate.schema.errors import RequestError

# The share of its time that counts against a call, by the start of a module's name. The least
# applies. nvcc and the simulator have limits of their own.
_SHARES = {
    0.0: ("ulpgate.programs.cuda.nvcc", "ulpgate.programs.cuda.extensions"),
    0.1: (
        "ulpgate.gpu", "ulpgate.cpu", "ulpgate.programs.cuda", "triton", "torch._inductor",
        "torch._dynamo", "importlib",
    ),
}  # fmt: skip
_TICK = 0.25
_thread = threading.local()  # its `seconds` are those that the call in progress has left


class _Overdue(BaseException):
    """It passes through the handlers of the code that is stopped. The message says where."""


@contextmanager
def deadline(role: str, seconds: float) -> Iterator[None]:
    """Inside `deadlines`, it raises `RequestError` for a `call` that takes longer."""
    _thread.seconds = seconds
    try:
        yield
    except _Overdue as overdue:
        cause = f"it did not return within {seconds:g} s{overdue}; `timeout` allows more"
        raise RequestError(role, cause) from None
    finally:
        _thread.seconds = None


@contextmanager
def deadlines() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handler, started = signal.signal(signal.SIGALRM, _tick), time.monotonic()
    left, interval = signal.setitimer(signal.ITIMER_REAL, _TICK, _TICK)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, signal.SIG_DFL if handler is None else handler)
        if left:  # the caller's own timer, such as pytest-timeout's
            left = max(left - (time.monotonic() - started), _TICK)
            signal.setitimer(signal.ITIMER_REAL, left, interval)


def _tick(number: int, frame: FrameType | None) -> None:
    if getattr(_thread, "seconds", None) is None:
        return
    inside = []
    for one, line in traceback.walk_stack(frame):
        if one.f_code is call.__code__:
            break
        inside.append((str(one.f_globals.get("__name__")), one.f_code.co_filename, line))
    else:
        return  # the call has not begun, or has ended
    shares = (one for one in _SHARES for module, *_ in inside if module.startswith(_SHARES[one]))
    _thread.seconds -= _TICK * min(shares, default=1)
    if _thread.seconds < 0:
        own = (place for module, *place in inside if not module.startswith(("torch", "ulpgate")))
        raise _Overdue(next((f", and was at line {line} of {file}" for file, line in own), ""))
