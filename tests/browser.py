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


@contextmanager
def lab(notebook, home):
    """The page on which a copy of `notebook` in the folder `home` is running."""
    token = secrets.token_hex()
    shutil.copy(ROOT / "nbs" / notebook, home)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    folders = ["JUPYTER_CONFIG_DIR", "JUPYTER_RUNTIME_DIR", "JUPYTERLAB_WORKSPACES_DIR", "JUPYTERLAB_SETTINGS_DIR"]
    environment = (
        os.environ
        | {"IN_TEST": "1", "JUPYTER_PREFER_ENV_PATH": "1"}
        | {name: str(home / f".{name}") for name in folders}
    )
    command = [
        Path(sys.executable).with_name("jupyter-lab"),
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        f"--port={port}",
    ]
    command += [f"--IdentityProvider.token={token}", "--LabApp.expose_app_in_browser=True", "--LabApp.news_url=None"]
    command += [
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
    ]
    with (
        subprocess.Popen(command, cwd=home, env=environment, stderr=subprocess.DEVNULL) as server,
        sync_playwright() as playwright,
    ):
        try:
            for _ in range(300):
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.2)
            page = playwright.chromium.launch(executable_path=CHROMIUM).new_page(
                viewport={"width": 1400, "height": 4200}
            )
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
