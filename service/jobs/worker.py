"""A worker process, which can be killed, can crash and keeps compiled kernels between jobs."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from ulpgate.fingerprint import engine_fingerprint
from ulpgate.schema.errors import RequestError
from ulpgate.service.errors import Failure, explain

Answer = TypeVar("Answer")
_TICK_SECONDS = 0.05


class Crashed(Failure):
    """The process died under its task."""


class TimedOut(Failure):
    """The process was killed at its time limit."""


class Worker:
    """The server's end. The process starts when it is needed, and again after it has gone."""

    def __init__(self, niceness: int = 0, preloaded: tuple[str, ...] = ()) -> None:
        """`preloaded` names modules to import before the first task comes."""
        self._arguments = [str(niceness), *preloaded]
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None

    def start(self) -> Connection:
        if self._running and self._running[0].poll() is not None:
            self.stop()
        if self._running is None:
            ours, theirs = socket.socketpair()
            with ours, theirs:
                process = subprocess.Popen(
                    [sys.executable, "-Pm", __name__, str(theirs.fileno()), *self._arguments],
                    stdin=subprocess.PIPE,
                    pass_fds=[theirs.fileno()],
                    env=_environment(),
                    process_group=0,  # so that Ctrl-C reaches the server alone
                )
                self._running = process, Connection(ours.detach())
        return self._running[1]

    def stop(self) -> int:
        """Kills the process, and returns its exit status."""
        if self._running is None:
            return 0
        (process, connection), self._running = self._running, None
        with process, connection, suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)  # with any compiler that it started
        return process.returncode

    def call(
        self,
        task: Callable[..., Answer],
        arguments: tuple[Any, ...],
        time_limit: float,
        watch: Callable[[float], None] | None = None,
    ) -> Answer:
        """Runs `task` there. With `watch`, its last argument is a progress callback.

        `watch` is called often with the fraction done; raising from it kills the process.
        """
        connection = self.start()
        deadline, kind, value = time.monotonic() + time_limit, "progress", 0.0
        try:
            connection.send((task, arguments, watch is not None))
            while kind == "progress":
                if watch:
                    watch(value)
                if time.monotonic() > deadline:
                    raise TimedOut(f"it ran past the time limit of {time_limit:g} s")
                if connection.poll(_TICK_SECONDS):
                    kind, value = connection.recv()
        except (EOFError, OSError):
            status = self.stop()
            how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise Crashed(f"its worker process died ({how})") from None
        except BaseException:
            self.stop()
            raise
        outcome: Any = value
        if kind == "answer":
            return outcome  # type: ignore[no-any-return]
        if isinstance(outcome, Failure):
            self.stop()  # a failed launch can leave a GPU context unusable
        raise outcome


def _environment() -> dict[str, str]:
    kept = {name: value for name, value in os.environ.items() if name.upper() != "ULPGATE_TOKEN"}
    return {"MALLOC_ARENA_MAX": "2"} | kept  # each arena keeps its own freed memory


def _die_with_server() -> None:
    """The server holds the other end of standard input, so it closes however the server ends."""
    os.read(0, 1)
    os.killpg(os.getpid(), signal.SIGKILL)


def _serve(connection: Connection, preloaded: list[str]) -> None:
    for module in preloaded:
        import_module(module)
    engine_fingerprint()  # of the code as it is loaded, should the files change later
    told, sending = 0.0, threading.Lock()

    def progress(fraction: float) -> None:
        nonlocal told
        with sending:
            if time.monotonic() - told > _TICK_SECONDS:
                told = time.monotonic()
                connection.send(("progress", float(fraction)))

    while True:
        task, arguments, is_watched = connection.recv()
        try:
            answer = task(*arguments, progress) if is_watched else task(*arguments)
            connection.send(("answer", answer))
        except (RequestError, Failure) as error:
            connection.send(("error", error))
        except Exception as error:
            traceback.print_exc()
            connection.send(("error", Failure(explain(error))))
        task = arguments = answer = None  # an idle worker holds no job's memory


if __name__ == "__main__":
    threading.Thread(target=_die_with_server, daemon=True).start()
    os.nice(int(sys.argv[2]))
    try:
        _serve(Connection(int(sys.argv[1])), sys.argv[3:])
    except (EOFError, ConnectionError):
        sys.exit(1)
