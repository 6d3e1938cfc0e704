"""Frameworks ask for a form in prose, and their own parsers accept what is made up for it."""

import importlib
from typing import Literal

import pytest
from langchain_core import output_parsers as parsers
from langchain_openai import ChatOpenAI
from pydantic import BaseModel

from pytest_llmfault._explorer.playing_along.constants import replies_expected_by
from pytest_llmfault._explorer.playing_along.examples import replies_shown_in
from pytest_llmfault._model.scenarios import Ask, Scenario
from pytest_llmfault._subjects.program import finish
from pytest_llmfault._subjects.subject import Play
from tests.explorer.playing import executor_for


class Ticket(BaseModel):
    team: Literal["sales", "legal"]
    tags: list[str]


def record_of(llmfault, ask):
    play = Play(Scenario((Ask("Hello"),)), recording="lines")
    return finish(executor_for(llmfault, lambda: ask).observe(play)).record


@pytest.mark.parametrize(
    ("parser", "parsed"),
    [
        (
            parsers.PydanticOutputParser(pydantic_object=Ticket),
            Ticket(team="sales", tags=["{text}"]),
        ),
        (parsers.NumberedListOutputParser(), ["{text}"] * 3),
        (parsers.MarkdownListOutputParser(), ["{text}"] * 3),
    ],
)
def test_a_langchain_parser_accepts_the_first_candidate(llmfault, parser, parsed):
    model = ChatOpenAI(model="gpt-4o")
    record = record_of(
        llmfault, lambda text: model.invoke(f"{parser.get_format_instructions()}\n{text}")
    )
    assert parser.parse(next(replies_shown_in(record.attempts[0].request))) == parsed


def test_keys_are_read_from_a_reply_that_langchain_has_parsed(llmfault, tmp_path, monkeypatch):
    (tmp_path / "parsing_app.py").write_text(
        "from langchain_core.output_parsers import JsonOutputParser\n"
        "from langchain_openai import ChatOpenAI\n"
        "def ask(text):\n"
        "    grade = (ChatOpenAI(model='gpt-4o') | JsonOutputParser()).invoke(text)\n"
        "    return grade['relevant'] == 'yes'\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    record = record_of(llmfault, importlib.import_module("parsing_app").ask)
    assert next(replies_expected_by(record, record.attempts[0])) == '{"relevant": "yes"}'
