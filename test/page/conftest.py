"""One Chromium for all tests of the page. `.ci/run` installs it."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from curv._page import write_page

CHROMIUM = next(filter(None, map(shutil.which, ("google-chrome", "chromium", "chromium-browser"))), None)
QUIET = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
QUIET += ["--disable-component-update", "--disable-sync"]
PATIENCE = 120_000  # milliseconds, for a busy machine


@pytest.fixture(scope="module")
def tab():
    if CHROMIUM is None:
        pytest.skip("needs Chromium or Chrome on the PATH")
    expect.set_options(timeout=PATIENCE)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)
        page = browser.new_page(viewport={"width": 1280, "height": 900}, offline=True)
        page.set_default_timeout(PATIENCE)
        yield page


@pytest.fixture
def opened(tab, tmp_path):
    """Writes the page of some sources and opens it. The test fails if the page complains, or asks for another file."""
    addresses, requests, complaints = [], [], []
    listeners = {
        "request": lambda request: requests.append(request.url),
        "pageerror": lambda error: complaints.append(error),
        "console": lambda message: complaints.append(message.text),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)

    def open_page(*sources, verdict=None):
        addresses.append(write_page(sources, tmp_path / f"page-{len(addresses)}.html", verdict).as_uri())
        tab.goto(addresses[-1])
        tab.wait_for_selector("body[data-drawn]")
        return tab

    yield open_page
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert (requests, complaints) == (addresses, [])
    assert tab.evaluate("document.documentElement.scrollWidth") <= 1280
