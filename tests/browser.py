"""Running a notebook in JupyterLab, through Chromium."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from conftest import ROOT
from playwright.sync_api import expect, sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
needs_chromium = pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="needs Chromium on PATH")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_for(port):
    """Wait until the server that we started listens on `port`, for a minute at most."""
    for _ in range(300):
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.2)


def start_lab(home, port, token):
    """Start a JupyterLab that keeps all its files in `home`, and asks the internet for nothing."""
    environment = os.environ | {"IN_TEST": "1", "JUPYTER_PREFER_ENV_PATH": "1"}
    for name in ["JUPYTER_CONFIG_DIR", "JUPYTER_RUNTIME_DIR", "JUPYTERLAB_WORKSPACES_DIR", "JUPYTERLAB_SETTINGS_DIR"]:
        environment[name] = str(home / f".{name}")
    command = [
        Path(sys.executable).with_name("jupyter-lab"),
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        f"--port={port}",
        f"--IdentityProvider.token={token}",
        "--LabApp.expose_app_in_browser=True",
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
    ]
    return subprocess.Popen(command, cwd=home, env=environment, stderr=subprocess.DEVNULL)


@contextmanager
def lab(notebook, home):
    """Run a copy of `notebook` in the folder `home`, and yield its page."""
    shutil.copy(ROOT / "nbs" / notebook, home)
    port = free_port()
    token = secrets.token_hex()
    with start_lab(home, port, token) as server, sync_playwright() as playwright:
        try:
            wait_for(port)
            browser = playwright.chromium.launch(executable_path=CHROMIUM)
            # JupyterLab draws only the cells that are in view, so the window holds the whole notebook.
            page = browser.new_page(viewport={"width": 1400, "height": 5200})
            expect.set_options(timeout=120_000)
            page.goto(f"http://127.0.0.1:{port}/lab/tree/{notebook}?token={token}")
            expect(page.get_by_text("| Idle")).to_be_visible()
            page.evaluate("void window.jupyterapp.commands.execute('notebook:run-all-cells')")
            yield page
        finally:
            server.terminate()


def upload(page, button, path):
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name=button, exact=True).last.click()
    chooser.value.set_files(path)
