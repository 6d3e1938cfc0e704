"""Candidates for a reply that come from the code that reads it."""

import importlib
import json
import sys
from itertools import islice
from textwrap import dedent, indent

import pytest

from pytest_llmfault._explorer.playing_along.constants import replies_expected_by
from pytest_llmfault._model.scenarios import Ask, Scenario
from pytest_llmfault._subjects.program import finish
from pytest_llmfault._subjects.subject import Play
from tests.explorer.playing import executor_for

HEAD = """\
import enum, json, re
from typing import Literal
import openai, pydantic
from tests.sdks import user

def chat(prompt):
    reply = openai.OpenAI().chat.completions.create(model="gpt-4o", messages=user(prompt))
    return reply.choices[0].message.content
"""
T = "{text}"


@pytest.fixture
def expected_by(llmfault, tmp_path, monkeypatch):
    """Runs the body of `ask(prompt)`, and gives the candidates for its first request."""
    monkeypatch.syspath_prepend(tmp_path)

    def candidates(body, above="", beside=""):
        source = f"{HEAD}{dedent(above)}\ndef ask(prompt):\n{indent(dedent(body), '    ')}"
        (tmp_path / "reading_app.py").write_text(source)
        (tmp_path / "reading_types.py").write_text(dedent(beside))
        importlib.invalidate_caches()
        ask = importlib.import_module("reading_app").ask
        play = Play(Scenario((Ask("Hello"),)), recording="lines")
        record = finish(executor_for(llmfault, lambda: ask).observe(play)).record
        return list(islice(replies_expected_by(record, record.attempts[0]), 10))

    yield candidates
    for name in ("reading_app", "reading_types"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    "body",
    [
        "return chat(prompt).strip()",
        "def wrap(text): return {'answer': text}\nreturn wrap(chat(prompt))['answer']",
        """
        reply = openai.OpenAI().chat.completions.create(model="gpt-4o", messages=user(prompt))
        return reply.choices[0].finish_reason == "length" or reply.usage.total_tokens > 99
        """,
        r"return re.search(r'[^\x00-\x7f]', chat(prompt))",
        "reply = chat(prompt)\nif prompt == 'quit' or len(reply) > 500: return ''\nreturn reply",
        "reply = chat(prompt.split(':')[0])\nreturn {'words': len(reply.split()), 'text': reply}",
    ],
)
def test_code_that_takes_any_text_has_no_candidates(expected_by, body):
    assert expected_by(body) == []


@pytest.mark.parametrize(
    ("body", "wanted"),
    [
        ("return chat(prompt).strip().lower() == 'yes'", ["yes"]),
        ("return chat(prompt) in ('red', 'green')", ["red", "green"]),
        ("return 'DONE' in chat(prompt)", [f"DONE {T}"]),
        ("a = chat(prompt)\nreturn any(w in a for w in ['OK', 'FINE'])", [f"OK {T}", f"FINE {T}"]),
        ("return chat(prompt).startswith('SQL:')", [f"SQL: {T}"]),
        ("match chat(prompt):\n  case 'a' | 'b': pass\n  case 'c': pass", ["a", "b", "c"]),
        ("table = {'add': 1, 'drop': 2}\nreturn table[chat(prompt)]", ["add", "drop"]),
        ("return {'add': 1, 'drop': 2}.get(chat(prompt))", ["add", "drop"]),
        ("return int(chat(prompt))", ["1", "0"]),
        ("return len(chat(prompt).split('---')) == 3", [f"{T}---{T}---{T}"]),
        (
            "a = chat(prompt)\nreturn 'A:' in a and 'B:' in a",
            [f"A: {T}", f"B: {T}", f"A: {T}\nB: {T}"],
        ),
        ("import datetime\nreturn datetime.date.fromisoformat(chat(prompt))", ["2030-01-01"]),
        ("import sqlite3\nsqlite3.connect(':memory:').execute(chat(prompt))", [f"SELECT '{T}'"]),
        (
            "d = json.loads(chat(prompt))\nreturn all(key in d for key in ('a', 'b'))",
            ['{"a": "{text}", "b": "{text}"}'],
        ),
        (
            """
            def tag(text, name): return re.search(f"<{name}>(.*)</{name}>", text)[1]
            reply = chat(prompt)
            return tag(reply, "why"), int(tag(reply, "n"))
            """,
            [f"<why>{T}</why>\n<n>1</n>"],
        ),
        ("return float(chat(prompt)) >= 0.7", ["0.7", "0.8", "0.6"]),
        ("return chat(prompt).split('Answer:')[1]", [f"{T}Answer:{T}"]),
        ("name, age, job = chat(prompt).split('|')\nreturn int(age)", [f"{T}|1|{T}"]),
        (r"return re.search(r'<a>(.*?)</a>', chat(prompt), re.S).group(1)", [f"<a>{T}</a>"]),
        (r"return int(re.search(r'Stars: (\d+)', chat(prompt))[1]) > 3", ["Stars: 4", "Stars: 2"]),
        (
            "a = chat(prompt)\nreturn re.findall('Q: (.+)', a), re.findall('A: (.+)', a)",
            [f"Q: {T}\nA: {T}"],
        ),
        (
            """
            for line in chat(prompt).splitlines():
                if line.startswith("Name:"): name = line[5:]
                elif line.startswith("Job:"): job = line[4:]
            """,
            [f"Name: {T}\nJob: {T}"],
        ),
    ],
)
def test_a_text_gets_what_the_code_looks_for(expected_by, body, wanted):
    assert expected_by(body)[: len(wanted)] == wanted


def test_json_gets_the_keys_that_are_read_with_the_types_that_their_use_shows(expected_by):
    body = """
        data = parse(chat(prompt))
        if data["kind"] == "order" and data["sure"] > 0.5 and data.get("rush", False):
            return [item["name"].title() * int(item["count"]) for item in data["items"]]
        return ", ".join(data["tags"])
    """
    above = "def parse(text): return json.loads(text.strip())"
    first, second, *_ = map(json.loads, expected_by(body, above))
    items = [{"name": T, "count": 1}]
    assert first == {"kind": "order", "sure": 0.6, "rush": True, "items": items, "tags": [T]}
    assert (second["kind"], second["sure"], second["rush"]) == (T, 0.4, False)


def test_json_is_put_where_the_code_takes_it_from(expected_by):
    body = "return json.loads(re.search('<j>(.*)</j>', chat(prompt)).group(1))['a']"
    assert '<j>{"a": "{text}"}</j>' in expected_by(body)[:2]


def test_a_model_in_another_file_gives_its_fields(expected_by):
    beside = """
        import enum, typing, pydantic
        class Level(enum.Enum):
            LOW = "low"
            HIGH = "high"
        class Step(pydantic.BaseModel):
            minutes: int = pydantic.Field(ge=5, le=60)
        class Plan(pydantic.BaseModel):
            title: str | None
            level: Level
            kind: typing.Literal["work"]
            steps: list[Step]
    """
    body = "return Plan.model_validate_json(chat(prompt))"
    found = expected_by(body, "from reading_types import Plan", beside)
    plans = [sys.modules["reading_types"].Plan.model_validate_json(each) for each in found]
    assert [(plan.title, plan.level.value) for plan in plans[:2]] == [(T, "low"), (T, "high")]


def test_a_reply_is_followed_through_a_shared_state(expected_by):
    above = """
        def classify(state): return {"team": chat(state["question"])}
        def route(state): return state["team"] == "legal" or state["question"] == "help"
    """
    body = """
        state = {"question": prompt}
        for step in (classify, route):
            update = step(state)
            state = state | update if step is classify else state
    """
    assert expected_by(body, above) == ["legal"]


def test_each_request_gets_only_what_its_own_reader_expects(expected_by):
    assert expected_by("a = chat(prompt)\nb = chat(a)\nreturn a == 'one', b == 'two'") == ["one"]
