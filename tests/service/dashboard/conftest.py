"""A real service and a real Chromium. A console error or an outside request fails any test."""

import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

PATIENCE_MS = 90_000  # only a failing test waits this long
TOKEN = "correct horse"
_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-gpu"]

expect.set_options(timeout=PATIENCE_MS)


@contextmanager
def _serving(folder, **settings):
    """Yields the service's address. It has the entries of this folder's catalogue.toml too."""
    inherited = {name: text for name, text in os.environ.items() if not name.startswith("ULPGATE_")}
    settings |= {"port": 0, "data": folder / "data", "catalogue": Path(__file__).parent}
    own = {f"ULPGATE_{name.upper()}": str(value) for name, value in settings.items()}
    log = folder / "log"
    command = [sys.executable, "-m", "service.cli", "serve"]
    with log.open("w") as output:
        process = subprocess.Popen(command, env=inherited | own, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + PATIENCE_MS / 1000
        while not (found := re.search(r"http://127\.0\.0\.1:\d+(?=\D)", log.read_text())):
            assert process.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        yield found[0]
    finally:
        process.terminate()
        process.wait()


@pytest.fixture(scope="session")
def open_service(tmp_path_factory):
    with _serving(tmp_path_factory.mktemp("open")) as address:
        yield address


@pytest.fixture
def locked_service(tmp_path):
    """The address and token of a service that needs one."""
    with _serving(tmp_path, token=TOKEN) as address:
        yield address, TOKEN


@pytest.fixture
def api(open_service):
    """A client of the open service, which starts each test with no reports."""
    with httpx.Client(base_url=open_service, timeout=PATIENCE_MS / 1000, trust_env=False) as client:
        yield client
        for item in client.get("/reports", params={"limit": 1000}).json()["items"]:
            client.delete(f"/reports/{item['id']}")


# Not for the session: Playwright keeps an event loop running, which other tests must not meet.
@pytest.fixture(scope="module")
def browser():
    names = ("chromium", "chromium-browser", "google-chrome")
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None:
        pytest.skip("the dashboard's tests need chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=_QUIET)


@pytest.fixture
def refusals():
    """HTTP statuses that a test provokes. Chromium logs each one to the console."""
    return set()


@pytest.fixture
def visit(browser, refusals):
    """Opens an address in a fresh browser profile."""
    faults, contexts = [], []

    def on_console(message):
        is_provoked = any(f"a status of {status}" in message.text for status in refusals)
        if message.type in ("error", "warning") and not is_provoked:
            faults.append(message.text)

    def open_page(address, fragment="", **options):
        def on_request(request):
            if not request.url.startswith((f"{address}/", f"blob:{address}/", "data:")):
                faults.append(f"outside request: {request.url}")

        options.setdefault("viewport", {"width": 1280, "height": 900})
        permissions = ["clipboard-read", "clipboard-write"]
        contexts.append(browser.new_context(permissions=permissions, **options))
        page = contexts[-1].new_page()
        page.set_default_timeout(PATIENCE_MS)
        page.on("console", on_console)
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("request", on_request)
        page.goto(f"{address}/{fragment}")
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert faults == []


@pytest.fixture
def dashboard(api, visit, open_service):
    """Opens a page of the open service, such as `#/history`."""
    return lambda fragment, **options: visit(open_service, fragment, **options)


@pytest.fixture
def report_page(api, dashboard):
    """Evaluates a request and opens its report. `alter` may change the report on its way."""

    def open_report(request, alter=None, **options):
        report = api.post("/evaluate", json=request).raise_for_status().json()
        link = f"#/reports/{report['id']}"
        if alter is None:
            return dashboard(link, **options)
        alter(report)
        page = dashboard("#/history", **options)
        page.route(f"**/reports/{report['id']}", lambda route: route.fulfill(json=report))
        page.locator(f"a[href='{link}']").click()
        return page

    return open_report
