"""`fanflow dashboard` in a process of its own, and a browser to look at it."""

import re
import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from tests.support.cluster import APP_MODULE
from tests.support.command import PROGRAM
from tests.support.process import REPOSITORY, Process
from tests.support.servers import missing

_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@contextmanager
def served(cluster, log_path):
    """Gives the link that the command prints."""
    command = [*PROGRAM, "--app", f"{APP_MODULE}:flow", "dashboard", "--port", "0"]
    server = Process(command, log_path, cluster.environment(), cwd=REPOSITORY)
    try:
        server.wait_until_ready(lambda: "token=" in server.log())
        yield re.search(r"http://\S+", server.log())[0]
    finally:
        server.kill()


@contextmanager
def chromium():
    program = shutil.which("chromium") or missing("chromium is not installed.")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=program, args=_QUIET) as browser,
    ):
        yield browser
