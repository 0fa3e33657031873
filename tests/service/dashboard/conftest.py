"""A real service and a real Chromium. A console error or an outside request fails any test."""

import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.service.harness import serving

PATIENCE_MS = 90_000  # only a failing test waits this long
_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-gpu"]

expect.set_options(timeout=PATIENCE_MS)


@pytest.fixture(scope="session")
def open_service(tmp_path_factory):
    """It has the entries of this folder's catalogue.toml too."""
    folder, catalogue = tmp_path_factory.mktemp("dashboard"), Path(__file__).parent
    with serving(folder, ULPGATE_CATALOGUE=str(catalogue)) as server:
        yield server


@pytest.fixture
def api(open_service):
    """The open service, which starts each test with no reports."""
    yield open_service
    for item in open_service.get("/reports").json()["items"]:
        open_service.delete(f"/reports/{item['id']}")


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
def dashboard(api, visit):
    """Opens a page of the open service, such as `#/history`."""
    return lambda fragment, **options: visit(api.url, fragment, **options)


@pytest.fixture
def report_page(api, dashboard):
    """Evaluates a request and opens its report. `alter` may change the report on its way."""

    def open_report(request, alter=None, **options):
        report = api.report(request)
        link = f"#/reports/{report['id']}"
        if alter is None:
            return dashboard(link, **options)
        alter(report)
        page = dashboard("#/history", **options)
        page.route(f"**/reports/{report['id']}", lambda route: route.fulfill(json=report))
        page.locator(f"a[href='{link}']").click()
        return page

    return open_report
