"""A list of models includes those that the program names."""

import runpy
import sys

import anthropic
import httpx
import openai
import pytest

LISTING = """
import argparse, dataclasses, openai

def listed(*arguments):
    return [model.id for model in openai.OpenAI().models.list()]
"""


@pytest.fixture
def listed_by(llmfault, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(source):
        (tmp_path / "program.py").write_text(LISTING + source)
        return runpy.run_path("program.py")["names"]

    return run


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("def later(): return 'gpt-4.1-nano'\nnames = listed()", "gpt-4.1-nano"),
        ("def later(model: str = 'tiny'): ...\nnames = listed()", "tiny"),
        ("def later(): return 'openai:gpt-4.1'\nnames = listed()", "gpt-4.1"),
        ("def check(wanted): return listed()\nnames = check('acme' + str(-7))", "acme-7"),
        ("options = argparse.Namespace(model='ac' + 'ME'.lower())\nnames = listed()", "acme"),
    ],
)
def test_in_its_code_and_values(listed_by, source, name):
    names = listed_by(source)
    assert names[0] == "simulated-model"
    assert name in names


def test_in_its_environment_arguments_and_settings_files(listed_by, monkeypatch, tmp_path):
    monkeypatch.setenv("CHAT_MODELS", "first, second")
    monkeypatch.setattr(sys, "argv", ["program", "--model", "third", "--llm=fourth", "--to", "me"])
    (tmp_path / "settings.yaml").write_text("chat:\n  model: fifth\n  colour: blue\n")
    names = set(listed_by("def later(): return open('settings.yaml')\nnames = listed()"))
    assert names >= {"first", "second", "third", "fourth", "fifth"}
    assert not names & {"me", "blue"}


def test_in_an_earlier_request(llmfault):
    client = openai.OpenAI()
    client.chat.completions.create(model="x" * 3, messages=[{"role": "user", "content": "Hi"}])
    assert "XXX".lower() in [model.id for model in client.models.list()]


def test_no_secret_is_listed(listed_by, monkeypatch):
    monkeypatch.setenv("MODEL_API_KEY", "hunter-2-hunter")
    names = listed_by("import os\nheld = os.environ['MODEL_API_KEY']\nnames = listed(held)")
    assert not [name for name in names if "hunter" in name]


def test_a_maker_lists_only_its_own_models(llmfault):
    both = {"gpt-4o", "claude-sonnet-4-5"}
    assert both & {model.id for model in openai.OpenAI().models.list()} == {"gpt-4o"}
    assert both - {model.id for model in anthropic.Anthropic().models.list()} == {"gpt-4o"}
    listed = httpx.get("https://openrouter.ai/api/v1/models").json()["data"]
    assert both <= {model["id"] for model in listed}


def test_ollama_lists_a_name_with_its_tag(llmfault):
    wanted = "llama3.2"
    listed = httpx.get("http://localhost:11434/api/tags").json()["models"]
    assert f"{wanted}:latest" in [model["model"] for model in listed]
