import sys

import pytest
import stamina

from pytest_llmfault._cli import main


@pytest.fixture(autouse=True)
def _without_staminas_hooks():
    stamina.instrumentation.set_on_retry_hooks([])
    yield
    stamina.instrumentation.set_on_retry_hooks(None)


@pytest.fixture
def audit(project, monkeypatch, capfd):
    """Writes an app.py, audits it, and returns the status, the output and the errors."""
    monkeypatch.setattr(sys, "path", [*sys.path])

    def run(source, *arguments, factory="app:make_app"):
        project.makepyfile(app=source)
        sys.modules.pop("app", None)
        return main(["audit", factory, *arguments]), *capfd.readouterr()

    return run
