"""Measures the report of 5,000 tests, for docs/reports.md: `python -m tests.reports.measure`."""

import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.reports.browser import ROOT, chromium

SUITE = """
import openai, pytest
from tests.offline import block_network
from tests.sdks import chat

block_network()
client = openai.OpenAI(api_key="dummy")

@pytest.mark.parametrize("number", range(5000))
@pytest.mark.llm_faults("rate_limit", "overloaded")
def test_retries(llmfault, number):
    llmfault.run(chat, f"Question {number}", client=client)
    llmfault.check()
"""


def cpu_seconds(folder, *flags):
    before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime
    command = [sys.executable, "-m", "pytest", "-q", *flags]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run(command, cwd=folder, env=environment, capture_output=True, check=True)
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime - before


def measure_page(file):
    """In the CPU time of the page's main thread, which a busy machine does not stretch."""
    with chromium() as browser:
        page = browser.new_page()
        session = page.context.new_cdp_session(page)
        session.send("Performance.enable", {"timeDomain": "threadTicks"})

        def spent():
            page.wait_for_timeout(500)
            metrics = session.send("Performance.getMetrics")["metrics"]
            return next(each["value"] for each in metrics if each["name"] == "TaskDuration")

        page.goto(file.as_uri())
        opened = spent()
        page.evaluate("document.querySelector('input').focus()")
        page.keyboard.insert_text("49")
        print(f"{file.stat().st_size / 1e6:.1f} MB, opens in {opened:.2f} CPU s")
        print(f"filters in {spent() - opened:.2f} CPU s")


def main(folder):
    (folder / "test_many.py").write_text(SUITE)
    file = folder / "report.html"
    print(f"pytest alone: {cpu_seconds(folder):.1f} CPU s")
    print(f"pytest with a page: {cpu_seconds(folder, f'--llmfault-html={file}'):.1f} CPU s")
    measure_page(file)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
