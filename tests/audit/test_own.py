"""An installed package that is the user's own."""

import json
import sys

import pytest

from pytest_llmfault._model.owners import claim_package_of, claimed_packages, owning

LIBRARY = """
import openai

def ask(prompt):
    try:
        messages = [{"role": "user", "content": prompt}]
        client = openai.OpenAI(timeout=30)
        return client.chat.completions.create(model="gpt-4o", messages=messages)
    except openai.APIError as error:
        return error.explanation
"""
CALLER = "from helper.chat import ask as inner\ndef ask(prompt): return inner(prompt)"
QUICK = "--only", "unavailable", "--workers", "1", "--json", "report.json"


@pytest.fixture(autouse=True)
def _installed(audit, project, tmp_path, monkeypatch):
    package = tmp_path / "site-packages" / "helper"
    package.mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "chat.py").write_text(LIBRARY)
    sys.path.append(str(package.parent))


def handlers(project):
    report = json.loads((project.path / "report.json").read_text())
    return [(each["file"], each["line"]) for each in report["reach"]["handlers"]]


def test_an_installed_package_is_a_library(audit, project):
    _, output, _ = audit(CALLER, *QUICK, factory="app:ask")
    assert handlers(project) == []
    assert "llmfault_own" not in output


@pytest.mark.parametrize("words", [["app:ask", "--own", "helper"], ["helper.chat:ask"]])
def test_a_claimed_package_has_handlers_and_short_paths(audit, project, words):
    baseline = "--baseline", "known.json", "--update-baseline"
    _, output, _ = audit(CALLER, *words[1:], *QUICK, *baseline, factory=words[0])
    assert handlers(project) == [("helper/chat.py", 9)]
    assert "`helper` under llmfault_own" in output
    known = (project.path / "known.json").read_text()
    assert '"file": "helper/chat.py"' in known
    assert "site-packages" not in output + known


def test_a_package_that_is_not_installed_is_refused(audit, capfd):
    with pytest.raises(SystemExit):
        audit(CALLER, "--own", "helper-chat")
    assert "No package 'helper-chat' is installed" in capfd.readouterr().err


def test_a_known_library_is_not_claimed_as_a_subject():
    with owning([]):
        for module in "openai.cli", "tenacity", "json.tool", "missing", "helper.chat":
            claim_package_of(module)
        assert claimed_packages() == ("helper",)
    assert claimed_packages() == ()


@pytest.mark.parametrize(("own", "role"), [("helper", "application"), ("", "library")])
def test_the_ini_option_claims_a_package(project, own, role):
    project.makepyfile(f"""
        from helper.chat import ask

        def test_it(llmfault):
            llmfault.inject("bad_request")
            [attempt] = llmfault.run(ask, "Hello").attempts
            assert attempt.path[0].role == {role!r}
    """)
    project.runpytest("-o", f"llmfault_own={own}").assert_outcomes(passed=1)
