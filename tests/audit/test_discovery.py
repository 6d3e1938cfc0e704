"""The likely subjects that a bare `llmfault audit` lists."""

import pytest

from pytest_llmfault._cli import main

CORE = """
import openai
raise SystemExit("This must never be run.")

def _send(text):
    return openai.OpenAI().chat.completions.create(model="m", messages=[text])

def answer(text):
    return _send(text)

def translate(text, language, formal=False):
    return _send(text)

def shorten(text):
    return text[:9]

class Agent:
    def ask(self, question):
        return _send(question)
"""
FILES = {
    "src/shop/core.py": CORE,
    "src/shop/web.py": """
from fastapi import FastAPI
from .core import answer
app = FastAPI()

@app.post("/chat")
def chat(text):
    return answer(text)

def create_app():
    return FastAPI()
""",
    "src/shop/flow.py": """
from langgraph.graph import StateGraph
class State(dict):
    topic: str
def write(state):
    return model.invoke(state)
builder = StateGraph(State)
builder.add_node(write)
graph = builder.compile()
""",
    "src/shop/cli.py": "from shop import (\n    core,\n)\n",
    "src/shop/admin.py": "from flask import Flask\napp = Flask(__name__)",
    "my scripts/batch.py": """
import anthropic
def main():
    anthropic.Anthropic().messages.create()
if __name__ == "__main__":
    main()
""",
    "broken.py": "import openai\ndef (",
    "tests/helper.py": CORE,
    "env/pyvenv.cfg": "",
    "env/lib/tool.py": CORE,
    "pyproject.toml": '[project.scripts]\nshop = "shop.cli:main"\nadmin = "shop.admin:main"',
}


@pytest.fixture
def listed(tmp_path, monkeypatch, capsys):
    def listed(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.chdir(tmp_path)
        assert main(["audit"]) == 2
        return capsys.readouterr().out

    return listed


def test_each_kind_is_listed_with_its_command(listed):
    lines = listed(FILES).splitlines()
    assert [line.removeprefix("  llmfault audit ") for line in lines if line[:2] == "  "] == [
        "shop.web:app",
        "shop.web:create_app",
        """shop.flow:graph.ainvoke --args '[{"topic": "{prompt}"}]'""",
        "-- shop",
        "-- python 'my scripts/batch.py'",
        """shop.core:translate --args '{"text": "{prompt}", "language": "..."}'""",
        "shop.core:Agent.ask",
    ]


def test_a_project_with_no_model_is_told_so(listed):
    assert "Nothing in this folder seems to ask a model" in listed({"a.py": "def run(x): x.run()"})
