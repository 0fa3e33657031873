"""Decides whether a request becomes a job, without letting it hold up the server."""

import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from ulpgate.approximations.codegen.backend import BackendError
from ulpgate.service.errors import Failure, Refusal
from ulpgate.service.jobs import evaluations, scans
from ulpgate.service.jobs.cluster import placement
from ulpgate.service.jobs.records import Accepted, JobSettings
from ulpgate.service.jobs.worker import Crashed, TimedOut, Worker
from ulpgate.service.schemas import Outline
from ulpgate.service.settings import Settings
from ulpgate.sweep.launcher import Launcher

Answer = TypeVar("Answer")
_CHECK_SECONDS = 30.0


class Admission:
    """Its methods raise `RequestError`, `Refusal` or `Failure`."""

    def __init__(self, settings: Settings) -> None:
        self._allows_source = settings.allow_source
        self._check_seconds = min(_CHECK_SECONDS, settings.time_limit)
        self._backend: str | None = None
        self.job_settings = JobSettings(
            catalogue=settings.catalogue,
            scheduler=settings.scheduler,
            max_work=settings.max_work,
            max_cpu_seconds=settings.max_cpu_seconds,
            max_memory=settings.max_memory,
            max_upload=settings.max_upload,
            server_run=uuid.uuid4().hex,
        )

    def has_source(self, fields: dict[str, Any]) -> bool:
        """Refuses a request that has it and may not. Nothing is compiled to find out."""
        field = evaluations.source_field(fields, self.job_settings.catalogue)
        if field:
            self.require_source(field)
        return bool(field)

    def require_source(self, field: str) -> None:
        if not self._allows_source:
            cause = (
                "source runs your code, so this server refuses it; "
                "its operator can set --allow-source and a token"
            )
            raise Refusal(403, cause, field)

    def has_gpu(self) -> bool:
        """Here, or on the cluster's workers. They are asked until they have answered once."""
        if self._backend is None:
            with suppress(Failure, BackendError), placement(self.job_settings.scheduler) as workers:
                self._backend = Launcher("auto", **workers).backend
        return self._backend == "gpu"

    def outline(self, fields: dict[str, Any]) -> Outline:
        return evaluations.outline(fields, self.job_settings, may_plan=not self.has_source(fields))

    def evaluation(self, fields: dict[str, Any], uploads: Path) -> Accepted:
        arguments = (fields, uploads, self.job_settings)
        if not self.has_source(fields):
            return evaluations.accept(*arguments)
        checked = self._in_own_process(evaluations.accept, arguments)
        return checked or evaluations.accept(*arguments, may_plan=False)

    def scan(
        self, request: dict[str, str], uploads: Path, is_known: Callable[[str], object]
    ) -> Accepted:
        """A model is not parsed again if the store has the answer for its key."""
        accepted = scans.accept(request, uploads, self.job_settings)
        if not is_known(accepted.key):
            self._in_own_process(scans.check, (request, uploads, self.job_settings))
        return accepted

    def _in_own_process(
        self, check: Callable[..., Answer], arguments: tuple[Any, ...]
    ) -> Answer | None:
        """For a check that compiles source or parses a model. None leaves it to the job."""
        worker = Worker()
        try:
            return worker.call(check, arguments, self._check_seconds)
        except (Crashed, TimedOut):
            return None
        finally:
            worker.stop()
