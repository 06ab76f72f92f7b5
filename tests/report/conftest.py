import shutil
from contextlib import ExitStack

import pytest


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])
        yield browser
        browser.close()


@pytest.fixture
def visit(browser):
    """Opens a page offline. The test fails if it asks for anything else, or logs an error."""
    problems = []

    def visit(path, **options):
        page = stack.enter_context(browser.new_context(offline=True, **options)).new_page()
        page.set_default_timeout(20_000)
        page.on("request", lambda r: r.url == path.as_uri() or problems.append(r.url))
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(error.message))
        page.goto(path.as_uri())
        return page

    with ExitStack() as stack:
        yield visit
    assert problems == []
