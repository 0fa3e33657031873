"""What the dashboard's tests do on a page, and a job queue that they control."""

import json
import re
import shlex
from urllib.parse import parse_qsl, urlsplit

from playwright.sync_api import expect

TOKEN = "correct horse"
WIDE, PHONE = {"width": 1280, "height": 900}, {"width": 360, "height": 740}


def press(page, name):
    page.get_by_role("button", name=name, exact=isinstance(name, str)).click()


def box(page, name):
    """A control of the form, by its path in a request."""
    return page.locator(f"[name='{name}']")


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


def copied_command(page):
    press(page, "Copy as curl")
    expect(page.get_by_role("dialog")).to_be_visible()
    command = page.get_by_role("dialog").locator("pre").text_content()
    page.wait_for_function(
        "async text => await navigator.clipboard.readText() === text", arg=command
    )
    page.keyboard.press("Escape")
    return command


def copied_request(page):
    words = shlex.split(copied_command(page).replace("\\\n", ""))
    return json.loads(words[words.index("-d") + 1])


def next_report(page, api, action):
    """The report that an action starts, once the page shows it."""
    with page.expect_response(re.compile(r"/(evaluate|compare|scan)\?")) as reply:
        action()
    started = reply.value.headers["location"].removeprefix("/reports/")
    expect(page.locator(f".title a[href*='{started}']").first).to_be_attached()
    return api.get(f"/reports/{started}").json()


def fits_a_phone(page):
    page.set_viewport_size(PHONE)
    page.wait_for_function(f"() => document.documentElement.scrollWidth === {PHONE['width']}")


class MockJobs:
    """Stands in for the routes that start, list and cancel jobs. A job moves only when told to."""

    def __init__(self, page):
        self.items, self.is_down = [], False
        page.route(re.compile(r"/(reports|evaluate)[/?](?!.*#)"), self._answer)

    def add(self, approximation, dtype, status="queued", backend="cpu", **fields):
        result = {"approximation": approximation, "dtype": dtype, "backend": backend}
        item = {
            "id": f"job{len(self.items)}",
            "kind": "evaluation",
            "status": status,
            "progress": 0.25,
            "created_at": "2026-01-02T03:04:05Z",
            "title": approximation,
            "current": True,
            "shared": False,
            "request": {"approximation": approximation, "dtype": dtype},
            "results": [result],
        }
        self.items.insert(0, item | fields)
        return self.items[0]

    def finish(self, item, verdict, **fields):
        item["status"] = "done"
        item["results"][0] |= {"verdict": verdict} | fields

    def having(self, status):
        return sorted(
            f"{item['title']} {item['results'][0]['dtype']}"
            for item in self.items
            if item["status"] == status
        )

    def _answer(self, route):
        address = urlsplit(route.request.url)
        query, (first, *rest) = dict(parse_qsl(address.query)), address.path[1:].split("/")
        if self.is_down:
            return route.fulfill(status=502, body="no upstream")
        if first == "evaluate":
            return route.fulfill(json=self.add(**route.request.post_data_json))
        if not rest:
            shown = self.items[int(query["offset"]) :][: int(query["limit"])]
            return route.fulfill(json={"items": shown, "total": len(self.items)})
        item = next(item for item in self.items if item["id"] == rest[0])
        if route.request.method == "DELETE":
            self.items.remove(item)
        elif rest[1:] == ["cancel"]:
            if item["shared"] and "unless_shared" in query:
                return route.fulfill(status=409, json={"error": {"message": "shared"}})
            item["status"] = "cancelled"
        return route.fulfill(json=item)
