"""The map from files to their owners."""

import json
import os
import site
import sys

import openai
import pytest
import tenacity

import pytest_llmfault
from pytest_llmfault import SpecViolation
from pytest_llmfault._model.owners import Owner, Owners
from tests.sdks import httpx


def write(file, text="x = 1"):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    return str(file)


@pytest.mark.parametrize(
    ("file", "role", "package"),
    [
        (openai.__file__, "sdk", "openai"),
        (tenacity.__file__, "retrier", "tenacity"),
        (httpx.__file__, "plumbing", httpx.__name__),
        (pytest_llmfault.__file__, "ours", "pytest_llmfault"),
        (json.__file__, "standard library", ""),
        (os.getenv.__code__.co_filename, "standard library", ""),
        ("<string>", "generated", ""),
        ("/shop/tests/openai/client.py", "application", ""),
        ("/env/site-packages/agentkit/tests/loop.py", "library", "agentkit"),
        ("/usr/lib/python3/dist-packages/agentkit.py", "library", "agentkit"),
        ("C:\\env\\site-packages\\google\\genai\\models.py", "sdk", "google.genai"),
        ("/env/site-packages/google/adk/agents.py", "library", "google.adk"),
    ],
    ids=lambda value: os.path.basename(value),
)
def test_role_and_package(file, role, package):
    owner = Owners().of(file)
    assert (owner.role, owner.package, owner.file) == (role, package, file)


def test_a_librarys_file_has_a_name_that_is_the_same_on_every_machine():
    assert Owners().of("C:\\env\\site-packages\\kit\\loop.py").short_name == "kit/loop.py"
    assert Owners().of("/shop/kit/loop.py").short_name == ""


@pytest.mark.parametrize(
    ("name", "role"), [("_base_client.py", "sdk"), ("basesdk.py", "sdk"), ("base.py", "library")]
)
def test_a_generated_sdk_needs_no_row(tmp_path, name, role):
    assert Owners().of(write(tmp_path / "site-packages" / "together" / name)).role == role


@pytest.mark.parametrize("folder", ["", "src"])
def test_an_installed_copy_of_the_project_leads_to_its_source(tmp_path, folder):
    owners = Owners(str(tmp_path))
    source = write(tmp_path / folder / "shop" / "ask.py")
    copy = write(tmp_path / "env" / "site-packages" / "shop" / "ask.py")
    other = write(tmp_path / "old" / "site-packages" / "shop" / "ask.py", "x = 2")
    assert owners.of(copy) == Owner("application", source)
    assert owners.of(other).role == "library"


def test_a_test_is_what_pytest_rewrote_or_what_is_listed():
    assert Owners().of_frame(sys._getframe()).role == "test"
    owners = Owners(tests=frozenset({os.path.join(os.sep, "shop", "checks")}))
    assert owners.of(os.path.join(os.sep, "shop", "checks", "a", "b.py")).role == "test"
    assert owners.of(os.path.join(os.sep, "shop", "checks_out.py")).role == "application"


KIT = """
import openai

def shout(prompt):
    messages = [{"role": "user", "content": prompt}]
    reply = openai.OpenAI().chat.completions.create(model="gpt-4o", messages=messages)
    return reply.choices[0].message.content.upper()
"""


@pytest.mark.parametrize(
    ("folder", "owner"), [("checkout", "application"), ("site-packages", "sibling_kit")]
)
def test_an_editable_package_from_outside_the_project_is_the_applications(
    llmfault, tmp_path, monkeypatch, request, folder, owner
):
    file = write(tmp_path / folder / "sibling_kit.py", KIT)
    write(tmp_path / "site-packages" / "__editable__.sibling_kit.pth", str(tmp_path / "checkout"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    site.addsitedir(str(tmp_path / "site-packages"))
    request.addfinalizer(lambda: sys.modules.pop("sibling_kit"))

    llmfault.inject("refusal")
    llmfault.run(__import__("sibling_kit").shout, "Hi")
    with pytest.raises(SpecViolation) as raised:
        llmfault.check(strict=True)
    (finding,) = raised.value.findings
    assert (finding.owner, finding.at.file) == (owner, file)


def test_an_assertion_in_an_installed_plugin_is_not_the_tests(project):
    """pytest rewrites all of a package that has a plugin, as anyio and langsmith do."""
    project.makepyfile(
        **{"env/site-packages/checked_kit": "def check(reply): assert reply"},
        test_it="""
        import pytest
        pytest.register_assert_rewrite("checked_kit")
        import checked_kit
        from tests.sdks import chat

        def test_it(llmfault):
            assert "@pytest_ar" in vars(checked_kit)
            llmfault.inject("empty_reply")
            llmfault.run(lambda prompt: checked_kit.check(chat(prompt)), "Hi")
            llmfault.check()
        """,
    )
    project.syspathinsert(project.path / "env/site-packages")
    project.runpytest().assert_outcomes(passed=1)
