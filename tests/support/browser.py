"""Headless Chromium from PATH, which asks nothing of the network by itself."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

_QUIET = "gpu quic background-networking component-update sync"
_PATIENCE_MS = 120_000  # a loaded machine must not look like a broken page


@contextmanager
def chromium(**context):
    """Yields a page. Its ``problems`` gathers console errors, and ``asked`` every address it requested."""
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "chromium is not on PATH: install it"
    flags = ["--no-first-run", *(f"--disable-{each}" for each in _QUIET.split())]
    expect.set_options(timeout=_PATIENCE_MS)
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=program, args=flags) as browser,
    ):
        page = browser.new_page(viewport={"width": 1400, "height": 900}, locale="en-US", **context)
        page.set_default_timeout(_PATIENCE_MS)
        page.problems, page.asked = [], []
        page.on(
            "console", lambda said: said.type == "error" and page.problems.append((said.text, said.location))
        )
        page.on("pageerror", lambda error: page.problems.append(str(error)))
        page.on("request", lambda request: page.asked.append(request.url))
        yield page
