"""A file that the application keeps open is restored at exit, unless real work came between."""

import pytest

from tests.workspace.test_explorers import launch

SCRIPT = """
import time
from pytest_llmfault._workspace import Workspace

with Workspace():
    log = open("log", "a")
time.sleep(0.05)  # A file's times are coarse.
print("later", file=log, flush=True)
"""


@pytest.mark.parametrize("is_in_pytest", [True, False])
def test_later_writes_are_kept_only_outside_pytest(root, monkeypatch, is_in_pytest):
    if not is_in_pytest:
        monkeypatch.delenv("PYTEST_VERSION", raising=False)
        monkeypatch.delenv("PYTEST_CURRENT_TEST")
    (root / "work/script.py").write_text(SCRIPT)
    (log := root / "work/log").write_text("earlier\n")
    output = launch(root, "script.py").communicate()[0]
    assert log.read_text() == ("earlier\n" if is_in_pytest else "earlier\nlater\n"), output
