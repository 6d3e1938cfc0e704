"""The package installs from a wheel and from a git URL, and works with only one SDK."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.test_docs import BLOCK

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

ROOT = Path(__file__).parents[2]
APPS = {
    "openai": """
import openai

def make_app():
    create = openai.OpenAI().chat.completions.create
    return lambda prompt: create(model="gpt-4o", messages=[{"role": "user", "content": prompt}])
""",
    "anthropic": """
import anthropic

def make_app():
    create = anthropic.Anthropic().messages.create
    return lambda prompt: create(
        model="claude", max_tokens=9, messages=[{"role": "user", "content": prompt}]
    )
""",
}
# The README's example, as a user of the other SDK would write it.
FOR_ANTHROPIC = {
    "time, openai": "time, anthropic",
    "openai.OpenAI(": "anthropic.Anthropic(",
    "chat.completions.create(": "messages.create(max_tokens=99, ",
    "gpt-4o": "claude-sonnet-5",
    "choices[0].message.content": "content[0].text",
}


def run(*command, cwd):
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)


def uv(*arguments, cwd):
    result = run(sys.executable, "-m", "uv", *arguments, cwd=cwd)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("sdk", APPS)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_in_a_clean_environment(tmp_path, monkeypatch, source, sdk):
    for name in ("PYTHONPATH", "OPENAI_API_KEY", "ANTHROPIC_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    location = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        uv("build", "--wheel", "--out-dir", tmp_path, cwd=ROOT)
        location = next(tmp_path.glob("*.whl")).as_uri()
    uv("venv", "--python", sys.executable, "env", cwd=tmp_path)
    uv("pip", "install", "--python", "env", f"pytest-llmfault[{sdk}] @ {location}", cwd=tmp_path)
    [packages] = tmp_path.glob("env/lib/*/site-packages")
    others = {"freezegun", "respx", "vcr", *APPS} - {sdk}
    assert [name for name in others if (packages / name).exists()] == []
    assert (packages / "pytest_llmfault" / "py.typed").exists()
    offline = (ROOT / "tests" / "offline.py").read_text()
    (packages / "sitecustomize.py").write_text(f"{offline}\nblock_network()\n")

    blocks = BLOCK.findall((ROOT / "README.md").read_text())
    example = next(text for _, language, text in blocks if language == "python")
    for old, new in FOR_ANTHROPIC.items() if sdk == "anthropic" else ():
        assert old in example
        example = example.replace(old, new)
    (tmp_path / "test_readme.py").write_text(example)
    tested = run("env/bin/pytest", "test_readme.py", cwd=tmp_path)
    assert re.search(r"retry-after-ignored.*1 failed", tested.stdout, re.DOTALL), tested.stdout

    (tmp_path / "app.py").write_text(APPS[sdk])
    command = "env/bin/llmfault audit app:make_app --policy --html a.html"
    audited = run(*command.split(), cwd=tmp_path)
    assert audited.returncode == 0, audited.stdout + audited.stderr
    assert "specs.Retry(max_attempts=3" in audited.stdout
    assert "<style" in (tmp_path / "a.html").read_text()
