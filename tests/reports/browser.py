"""Headless Chromium, kept off the network. Run as a module, it remakes the README's screenshot."""

import json
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import sync_playwright

from pytest_llmfault._reports.page import to_html

ROOT = Path(__file__).parents[2]
FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]


def find_chromium():
    return shutil.which("chromium") or shutil.which("chromium-browser")


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=find_chromium(), args=FLAGS)


def remake_screenshot(folder):
    data, page_file = folder / "report.json", folder / "report.html"
    command = ["pytest", "--tb=no", "tests/reports/sample_suite.py", f"--llmfault-json={data}"]
    subprocess.run([sys.executable, "-m", *command], cwd=ROOT, check=False)  # one test fails
    document = json.loads(data.read_text()) | {"title": "support-agent"}
    page_file.write_text(to_html(document), encoding="utf-8")
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 1240, "height": 800})
        page.goto(page_file.as_uri())
        clip = {"x": 0, "y": 0, "width": 1240, "height": page.locator("#tests").bounding_box()["y"]}
        page.screenshot(path=ROOT / "docs/images/report.png", full_page=True, clip=clip)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        remake_screenshot(Path(scratch))
