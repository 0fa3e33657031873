"""What the routes that start jobs share: from a body to a job, and the wait for it."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

from anyio import to_thread
from fastapi import Query, Request
from pydantic import BaseModel
from starlette.datastructures import FormData

from ulpgate.service.errors import Refusal
from ulpgate.service.http.replies import documented
from ulpgate.service.jobs.queue import Jobs, new_id
from ulpgate.service.jobs.records import Accepted

MAX_WAIT = 86_400
Fields = TypeVar("Fields")
Wait = Annotated[float, Query(ge=0, le=MAX_WAIT, description="Seconds to wait.")]
ClientName = Annotated[
    str | None, Query(max_length=100, description="Repeats under one name do not share a job.")
]
WithProfile = Annotated[
    bool, Query(description="False leaves out each profile's bins, which are most of a report.")
]


def job_replies(report: type[BaseModel]) -> dict[int | str, dict[str, Any]]:
    unfinished = {"model": report, "description": "Not over yet; follow `Location`."}
    return documented(400, 403, 404, 413, 422, 429, 503, 507) | {202: unfinished}


async def saved_form(request: Request, save: Callable[[FormData], Fields], **limits: int) -> Fields:
    try:
        async with request.form(max_fields=32, **limits) as form:
            return await to_thread.run_sync(save, form)
    except OSError as error:
        cause = f"cannot store the upload ({error.strerror}); is the disk full?"
        raise Refusal(507, cause) from None


async def submit(
    jobs: Jobs, accept: Callable[[Path], Awaitable[Accepted]], wait: float, client: str | None
) -> str:
    """The report's id, once its job or the wait is over. `accept` gets a folder for uploads."""
    fresh, report_id = new_id(), None
    try:
        accepted = await accept(jobs.uploads(fresh))
        report_id = await to_thread.run_sync(jobs.submit, fresh, accepted, client)
    finally:
        if report_id != fresh:
            jobs.discard_uploads(fresh)
    if wait and (job := jobs.live.get(report_id)):
        await asyncio.wait([asyncio.wrap_future(job.settled)], timeout=wait)
    return report_id
