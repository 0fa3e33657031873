"""The queue, and the slots that take jobs from it to worker processes."""

import json
import logging
import shutil
import threading
import time
import uuid
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ulpgate.schema.errors import RequestError
from ulpgate.schema.report import Status
from ulpgate.service.errors import Failure, Refusal, explain
from ulpgate.service.jobs import evaluations
from ulpgate.service.jobs.admission import Admission
from ulpgate.service.jobs.kinds import KINDS
from ulpgate.service.jobs.metrics import Metrics
from ulpgate.service.jobs.records import Accepted, Finished, Work
from ulpgate.service.jobs.store import Store, StoreError
from ulpgate.service.jobs.tensor_files import TensorFile
from ulpgate.service.jobs.worker import Crashed, Worker
from ulpgate.service.settings import Settings

MAX_CRASHES = 3
# A job may be what brings the whole server down, so starts are counted in the store too.
MAX_STARTS = 5
SHORT_NICENESS, LONG_NICENESS = 1, 5
_log = logging.getLogger("ulpgate")


@dataclass(frozen=True)
class _WorkerSlot:
    takes_short: bool
    niceness: int  # replies come before short jobs, and those before long ones
    is_prestarted: bool = False
    patience: float = 0  # leaves a job to another slot for this many seconds
    is_kept_warm: bool = True


_SLOTS = (
    _WorkerSlot(takes_short=True, niceness=SHORT_NICENESS, is_prestarted=True),
    _WorkerSlot(takes_short=False, niceness=LONG_NICENESS, is_prestarted=True),
    # For when a job that looked short is not.
    _WorkerSlot(takes_short=True, niceness=SHORT_NICENESS, patience=1.5, is_kept_warm=False),
)
_IDLE_SECONDS, _LOADING_SECONDS = 10.0, 60.0
# The engine leaves the libraries until their first use, which the first job would wait for.
_PRELOADED = (evaluations.__name__, "ml_dtypes", "scipy.special")


@dataclass
class Job:
    """A job that has not ended, or whose end the store could not record."""

    id: str
    key: str
    is_short: bool
    starts: int = 0
    plan: bytes | None = None  # as it was made when the job was accepted
    client: str | None = None  # as the request that made it named itself
    is_shared: bool = False  # another client has been answered with it
    crashes: int = 0
    status: Status = "queued"
    progress: float = 0.0
    error: str | None = None
    queued_at: float = field(default_factory=time.monotonic)
    settled: Future[None] = field(default_factory=Future)  # nothing more to wait for

    @property
    def is_over(self) -> bool:
        return self.status not in ("queued", "running")


class _Interrupted(Exception):
    """The job was cancelled, or the server is stopping."""


def new_id() -> str:
    return uuid.uuid4().hex


class Jobs:
    def __init__(
        self, settings: Settings, admission: Admission, store: Store, metrics: Metrics
    ) -> None:
        self._admission = admission
        self._settings, self._store, self._metrics = settings, store, metrics
        # Held across writes to the store, so the event loop never takes it; it reads `live`.
        self._changed = threading.Condition()
        self._is_stopping = False
        self.live = {
            row["id"]: Job(row["id"], row["key"], bool(row["is_short"]), row["starts"])
            for row in store.unfinished()
        }
        self._loaded = {slot: threading.Event() for slot in _SLOTS if slot.is_prestarted}
        self._threads = [
            threading.Thread(target=self._work, args=(slot,), daemon=True) for slot in _SLOTS
        ]
        metrics.jobs.labels("queued").set_function(lambda: len(self._having("queued")))
        metrics.jobs.labels("running").set_function(lambda: len(self._having("running")))

    def start(self) -> None:
        for folder in self.uploads("").glob("*"):
            if folder.name not in self.live:
                self.discard_uploads(folder.name)
        for job in list(self.live.values()):
            self._requeue(job)
        for thread in self._threads:
            thread.start()

    def wait_until_loaded(self) -> None:
        """Until the workers that start ahead of their jobs have imported the engine."""
        for loaded in self._loaded.values():
            loaded.wait()

    def stop(self) -> None:
        """Running jobs go back to the queue, for the next server on this store."""
        with self._changed:
            self._is_stopping = True
            self._changed.notify_all()
        for thread in self._threads:
            thread.join()
        with self._changed:
            for job in self.live.values():
                if not job.settled.done():
                    job.settled.set_result(None)

    def uploads(self, report_id: str) -> Path:
        """Where a job's files are kept until it ends."""
        return self._settings.data / "uploads" / report_id

    def discard_uploads(self, report_id: str) -> None:
        shutil.rmtree(self.uploads(report_id), ignore_errors=True)

    def submit(self, report_id: str, accepted: Accepted, client: str | None = None) -> str:
        """Queues a job and returns `report_id`, or returns the id of one for the same request."""
        with self._changed:
            if stored := self._store.answer_to(accepted.key):
                self._metrics.store_hits.inc()
                return stored
            for job in self.live.values():
                if job.key == accepted.key and not job.is_over:
                    job.is_shared |= not client or client != job.client
                    return job.id
            if self._is_stopping:
                raise Refusal(503, "the server is stopping")
            # Each length of job has a queue of its own, so that long ones cannot keep short out.
            waiting = sum(job.is_short == accepted.is_short for job in self._having("queued"))
            if waiting >= self._settings.max_queue:
                length = "short" if accepted.is_short else "long"
                cause = f"the queue is full, with {waiting} {length} jobs; try again later"
                raise Refusal(429, cause)
            self._store.add(report_id, accepted)
            self.live[report_id] = Job(
                report_id, accepted.key, accepted.is_short, plan=accepted.plan, client=client
            )
            self._changed.notify_all()
        return report_id

    def cancel(self, report_id: str, unless_shared: bool = False) -> None:
        with self._changed:
            if (job := self.live.get(report_id)) and not job.is_over:
                if unless_shared and job.is_shared:
                    raise Refusal(409, "another request waits for this job too", "id")
                self._end(job, "cancelled")

    def delete(self, report_id: str) -> bool:
        with self._changed:
            self.cancel(report_id)
            found = self._store.delete(report_id)
            if self.live.pop(report_id, None):
                self.discard_uploads(report_id)
        return found

    def _having(self, status: Status) -> list[Job]:
        return [job for job in list(self.live.values()) if job.status == status]

    def _work(self, slot: _WorkerSlot) -> None:
        worker = Worker(slot.niceness, _PRELOADED)
        if slot.is_prestarted:
            with suppress(OSError, Failure):  # the first job will meet the error, and report it
                worker.call(int, (), _LOADING_SECONDS)
            self._loaded[slot].set()
        while not self._is_stopping:
            if slot.is_prestarted:
                with suppress(OSError):  # the next job will meet the error, and report it
                    worker.start()
            if job := self._claim(slot):
                self._attempt(job, worker)
                continue
            self._record_ends()
            if not slot.is_kept_warm:
                worker.stop()
        worker.stop()

    def _claim(self, slot: _WorkerSlot) -> Job | None:
        """The slot's oldest job, or None after an idle spell."""
        give_up = time.monotonic() + _IDLE_SECONDS
        with self._changed:
            while not self._is_stopping and (now := time.monotonic()) < give_up:
                own = (job for job in self._having("queued") if job.is_short == slot.takes_short)
                job = next(own, None)
                due = job.queued_at + slot.patience if job else give_up
                if job and due <= now:
                    job.status = "running"
                    job.starts += 1
                    return job
                self._changed.wait(min(due, give_up) - now)
        return None

    def _attempt(self, job: Job, worker: Worker) -> None:
        try:
            self._store.mark(job.id, "running", job.starts)
            with self._metrics.job_seconds.time():
                finished = self._run(job, worker)
            with self._changed:
                if not job.is_over:
                    self._store.finish(job.id, finished)
                    self._end(job, "done", verdict=finished.verdict)
        except _Interrupted:
            job.starts -= 1
            self._requeue(job)
        except Crashed as crash:
            self._metrics.crashes.inc()
            job.crashes += 1
            if job.crashes >= MAX_CRASHES:
                self._end(job, "failed", f"{crash}, {job.crashes} times in a row")
            self._requeue(job)
        except RequestError as error:
            self._end(job, "failed", str(error))
        except Exception as error:
            if not isinstance(error, Failure | Refusal):
                _log.exception("job %s", job.id)
            self._end(job, "failed", explain(error))

    def _run(self, job: Job, worker: Worker) -> Finished:
        def watch(fraction: float) -> None:
            if job.is_over or self._is_stopping:
                raise _Interrupted
            job.progress = min(max(job.progress, fraction), 1.0)

        row, request = self._store.job(job.id), self._store.document(job.id, "request")
        if row is None or request is None:
            raise _Interrupted
        fields, uploads = json.loads(request), self.uploads(job.id)
        for variable, (path, name) in json.loads(row["tensors"]).items():
            fields["points"][variable] = TensorFile(uploads / path, name)
        settings, limit = self._admission.job_settings, self._settings.time_limit
        work = Work(job.id, fields, uploads, job.plan, settings, time.monotonic() + limit)
        # Users' code and models share a process with no other job. A held plan has no source.
        is_apart = not job.plan and (
            row["kind"] != "evaluation" or self._admission.has_source(fields)
        )
        if row["kind"] == "comparison":  # it may have been queued by a server that allowed it
            self._admission.require_source("candidate")
        chosen = Worker(SHORT_NICENESS if job.is_short else LONG_NICENESS) if is_apart else worker
        try:
            return chosen.call(KINDS[row["kind"]].run, (work,), limit, watch)
        finally:
            if is_apart:
                chosen.stop()

    def _requeue(self, job: Job) -> None:
        with self._changed:
            if job.starts >= MAX_STARTS:
                self._end(job, "failed", f"its worker or the server died {job.starts} times")
            if not job.is_over:
                job.status, job.progress = "queued", 0.0
                with suppress(StoreError):  # it is stored as unfinished either way
                    self._store.mark(job.id, "queued", job.starts)
                self._changed.notify_all()

    def _end(
        self, job: Job, status: Status, error: str | None = None, verdict: str | None = None
    ) -> None:
        with self._changed:
            if job.is_over:
                return
            if error:
                error = error.encode(errors="backslashreplace").decode()
                _log.warning("job %s failed: %s", job.id, error)
            job.error, job.status = error, status
            self._record_ends()
            self._metrics.ended.labels(status, verdict or "").inc()
            if not job.settled.done():
                job.settled.set_result(None)

    def _record_ends(self) -> None:
        """On a full disk a job stays in `live`, where readers look first, until a later try."""
        with self._changed, suppress(StoreError):
            for job in [job for job in self.live.values() if job.is_over]:
                self._store.mark(job.id, job.status, job.starts, job.error)
                self.discard_uploads(job.id)
                del self.live[job.id]
