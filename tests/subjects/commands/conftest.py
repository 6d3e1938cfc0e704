import os
from textwrap import dedent

import pytest

collect_ignore_glob = [] if hasattr(os, "fork") else ["*"]

ASKING = """
import openai

def request(prompt="Hi", **options):
    messages = [{"role": "user", "content": prompt}]
    client = openai.OpenAI(timeout=30, max_retries=0)
    return client.chat.completions.create(model="gpt-4o", messages=messages, **options)

def chat(prompt="Hi"):
    return request(prompt).choices[0].message.content
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a file in a new working folder, which has a module that asks a model."""
    import openai.resources.chat  # noqa: F401  (or each call would import it)

    monkeypatch.chdir(tmp_path)

    def write(source, name="main.py"):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_text(dedent(source).lstrip("\n"), encoding="utf-8")
        path.chmod(0o755)
        return name

    write(ASKING, "asking.py")
    return write
