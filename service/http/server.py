"""Runs the application under uvicorn, with its store and its workers."""

import asyncio
import fcntl
import gc
import ipaddress
import logging
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import uvicorn

from ulpgate.schema.errors import RequestError
from ulpgate.service.catalogue import current_catalogue, describe_built_in
from ulpgate.service.errors import Failure
from ulpgate.service.http.app import create_app
from ulpgate.service.http.context import Context
from ulpgate.service.jobs.queue import Jobs
from ulpgate.service.settings import Settings

_log = logging.getLogger("ulpgate")


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, jobs: Jobs) -> None:
        super().__init__(config)
        self._jobs = jobs

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # Jobs stop first, so that clients who are waiting get their 202.
        await asyncio.to_thread(self._jobs.stop)
        await super().shutdown(sockets)


def serve(settings: Settings) -> None:
    """Returns when told to stop. Raises `Failure` or `RequestError` if it cannot start."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    _log.setLevel(logging.INFO)
    if settings.catalogue and not settings.catalogue.is_dir():
        raise RequestError("catalogue", f"{settings.catalogue} is not a folder")
    for error in current_catalogue(settings.catalogue).errors:
        _log.warning("left out of the catalogue: %s", error)
    with _listening(settings) as listener, _sole_use_of(settings.data), ExitStack() as cleanup:
        context = Context(settings)
        cleanup.enter_context(closing(context.store))
        context.jobs.start()
        cleanup.callback(context.jobs.stop)
        config = uvicorn.Config(
            create_app(context), log_level="warning", timeout_graceful_shutdown=5
        )
        # A server that passes its health check has nothing left to load.
        describe_built_in()
        context.jobs.wait_until_loaded()
        gc.freeze()  # or each full collection walks every library, and a reply waits for it
        sys.setswitchinterval(0.0005)  # replies get the GIL often while a request is being planned
        host, port = listener.getsockname()[:2]
        if exposure := exposure_warning(host, settings):
            _log.warning(exposure)
        shown = f"[{host}]" if ":" in host else host
        _log.info("ulpgate is at http://%s:%d, with its data in %s", shown, port, settings.data)
        _Server(config, context.jobs).run([listener])


def exposure_warning(address: str, settings: Settings) -> str | None:
    if settings.token or ipaddress.ip_address(address).is_loopback:
        return None
    return (
        f"listening on {address} without a token: anyone who can reach it can run jobs, "
        "and read and delete reports. Set ULPGATE_TOKEN or --token"
    )


def _listening(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        made = socket.create_server((settings.host, settings.port), family=family)
    except OSError as error:
        raise Failure(f"cannot listen on {settings.host}:{settings.port}: {error}") from None
    # asyncio turns off Nagle's delay only on sockets that name their protocol.
    return socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP, made.detach())


@contextmanager
def _sole_use_of(folder: Path) -> Iterator[None]:
    """Two servers on one store would run each other's jobs. The lock ends with the process."""
    with ExitStack() as cleanup:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            lock = cleanup.enter_context((folder / "lock").open("a"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Failure(f"another server is using {folder}; choose another --data") from None
        except OSError as error:
            raise Failure(f"cannot use {folder} for data: {error.strerror}") from None
        yield
