"""Headless Chromium, and a tab that fails its test on a script error or a policy violation."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.processes.conftest import bytecode_cache, shared_cluster, start_cluster  # noqa: F401
from tests.processes.harness import TIMEOUT_S

CHROMIUM = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-sync"]


# Playwright keeps an event loop running in this thread, so it must end before any async test.
@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=TIMEOUT_S * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS)


@pytest.fixture
def page(browser):
    faults = []

    def on_console(message):
        # The browser also logs each refused request, and tests cause those on purpose.
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            faults.append(message.text)

    with browser.new_context(color_scheme="light", reduced_motion="reduce") as context:
        page = context.new_page()
        page.on("console", on_console)
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        yield page
    assert faults == []
