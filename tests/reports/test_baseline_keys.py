"""`check` and the sweep store some findings under different keys, and users' files hold both."""

import json
from pathlib import Path

APP = """
from concurrent.futures import ThreadPoolExecutor
import openai

REQUEST = {"model": "gpt-4o", "messages": [{"role": "user", "content": "Hi"}]}

def grouped():
    reply = openai.OpenAI(max_retries=0, timeout=None).chat.completions.create(**REQUEST)
    try:
        return reply.choices[0].message.content.upper()
    except AttributeError as error:
        raise ExceptionGroup("failed", [error]) from None

def pooled():
    create = openai.OpenAI(max_retries=0, timeout=None).chat.completions.create
    with ThreadPoolExecutor() as pool:
        return pool.submit(create, **REQUEST).result().object
"""
TESTS = """
import app, pytest

def test_grouped(llmfault): app.grouped()
def test_pooled(llmfault): app.pooled()

@pytest.mark.parametrize(("name", "fault"), [("grouped", "refusal"), ("pooled", "hang")])
def test_check(llmfault, name, fault):
    llmfault.inject(fault)
    llmfault.run(getattr(app, name))
    llmfault.check()
"""


def test_a_wrapped_error_and_a_finding_with_no_line_keep_their_stored_keys(project):
    project.makepyfile(app=APP, test_it=TESTS)
    update = "--llmfault-baseline=known.json", "--llmfault-update-baseline"
    project.runpytest("-k", "test_check", *update)
    project.runpytest("-k", "not test_check", "--llmfault-sweep=refusal,hang", *update)
    entries = json.loads(Path("known.json").read_text())["findings"]
    assert {(e["found_by"], e["file"], e["function"], e.get("error")) for e in entries} == {
        ("check", "app.py", "grouped", "ExceptionGroup"),
        ("sweep", "app.py", "grouped", "AttributeError"),
        ("sweep", "app.py", "grouped", None),
        ("check", "test_it.py", "test_check[pooled-hang]", None),
        ("sweep", "test_it.py", "a library's thread or task", None),
    }
