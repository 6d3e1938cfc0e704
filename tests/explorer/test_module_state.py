"""A function's scenarios may share a fork only while they leave its modules as they were."""

import importlib
import sys
import textwrap

import pytest

from pytest_llmfault._explorer.module_state import ModuleState
from pytest_llmfault._model.owners import Owners

HEAD = """
import collections, contextvars, dataclasses, functools, itertools, logging, os, sqlite3, threading
import httpx2, openai, pybreaker, tenacity
from tests.sdks import chat
"""
KEEPING = {
    "global": "seen = None\ndef ask(p):\n    global seen\n    seen = p",
    "history": "turns = []\ndef ask(p): turns.append(p)",
    "key": "last = {}\ndef ask(p):\n    last.clear()\n    last[p] = True",
    "window": "turns = collections.deque(maxlen=1)\ndef ask(p): turns.append(p)",
    "cache": "@functools.lru_cache(1)\ndef ask(p): return 'Hi'",
    "default": "def ask(p, turns=[]): turns.append(p)",
    "attribute": "def ask(p): ask.last = p",
    "class": "class Agent: calls = 0\ndef ask(p): Agent.calls += 1",
    "method": "class Agent:\n    def ask(self, p): self.last = p\nask = Agent().ask",
    "closure": "ask = (lambda turns: lambda p: turns.append(p))([])",
    "breaker": (
        "breaker = pybreaker.CircuitBreaker()\ndef ask(p):\n"
        "    try: breaker.call(int, p)\n    except ValueError: pass"
    ),
    "lock": "lock = threading.Lock()\ndef ask(p): p == 'two' and lock.acquire()",
    "context": "last = contextvars.ContextVar('last')\ndef ask(p): last.set(p)",
    "environment": "def ask(p): os.environ['LAST_PROMPT'] = p",
    "iterator": "models = itertools.cycle('ab')\ndef ask(p): next(models)",
    "database": "db = sqlite3.connect(':memory:')\ndef ask(p): db.execute(f'create table {p} (a)')",
}
NOT_KEEPING = {
    "client": "client = openai.OpenAI()\ndef ask(p): chat(p, client=client)",
    "lazy client": "client = functools.cache(openai.OpenAI)\ndef ask(p): chat(p, client=client())",
    "tenacity": "@tenacity.retry(stop=tenacity.stop_after_attempt(2))\ndef ask(p): chat(p)",
    "http": ("http = httpx2.Client()\ndef ask(p): chat(p, client=openai.OpenAI(http_client=http))"),
    "typing": "import typing\nkind = typing.Literal.__getitem__\ndef ask(p): typing.Literal[p]",
    "logger": "log = logging.getLogger('bot')\ndef ask(p): log.isEnabledFor(ord(p[0]))",
    "put back": "load = {'now': 1000}\ndef ask(p):\n    load['now'] += 1\n    load['now'] -= 1",
    "dataclass": "@dataclasses.dataclass\nclass Answer: text: str\ndef ask(p): repr(Answer(p))",
}


class OneFile(Owners):
    """The suite's other modules are no part of the application."""

    def of(self, file):
        owner = super().of(file)
        is_another = owner.is_the_users and not file.endswith("stateful.py")
        return owner._replace(role="ours") if is_another else owner


@pytest.mark.parametrize("kind", [*KEEPING, *NOT_KEEPING])
@pytest.mark.usefixtures("llmfault")
def test_a_second_call_is_seen_to_change_state_only_if_it_does(tmp_path, monkeypatch, kind):
    (tmp_path / "stateful.py").write_text(HEAD + textwrap.dedent((KEEPING | NOT_KEEPING)[kind]))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("LAST_PROMPT", "")
    module = importlib.import_module("stateful")
    try:
        module.ask("one")
        state = ModuleState(OneFile(), [module.ask])
        module.ask("two")
        assert state.may_have_changed() == (kind in KEEPING)
    finally:
        del sys.modules["stateful"]
        if hasattr(module, "db"):
            module.db.close()
