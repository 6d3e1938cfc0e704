"""A reproduction is a complete test, however the original test built its arguments."""

import functools
import json
import re

import pytest

from fixtures.corpus.base import GPT, App
from pytest_llmfault import LLMFault, SpecViolation, faults, specs
from pytest_llmfault._explorer.reproduction import checking_test
from pytest_llmfault._model.scenarios import Ask, Heal, Inject, Outage
from pytest_llmfault._reports.source import SourceWriter
from pytest_llmfault._specs.verdict import Policy
from tests.explorer.pasting import QUICK, reproductions, run_pasted
from tests.explorer.playing import executor_for

AGENT = """
import openai

class Agent:
    def __init__(self, timeout):
        self.client = openai.OpenAI(timeout=timeout, max_retries=0)

    def ask(self, prompt):
        messages = [{{"role": "user", "content": prompt}}]
        try:
            reply = self.client.chat.completions.create(model="gpt-4o", messages=messages)
            assert reply.choices[0].finish_reason == "stop" and reply.choices[0].message.content
        except Exception:
            return {{"text": "Sorry", "tier": {tier!r}}}
        return {{"text": reply.choices[0].message.content, "tier": "full"}}
"""

ORIGINAL = """
import hypothesis
from agent import Agent
from pytest_llmfault import specs

def test_policy(llmfault):
    timeout = 5
    llmfault.reply(lambda request: f"You said {request.messages[-1].content}")
    llmfault.verify(
        lambda: Agent(timeout).ask,
        specs.Degradation("full", "static", tier=lambda answer: answer["tier"]),
        prompts=["It's \\"late\\"\\n\\x1b[31m", "Hello"],
        answer=lambda answer: answer["text"],
        settings=hypothesis.settings(max_examples=1, database=None),
    )
"""


def test_pasted_from_pytests_output_it_fails_and_then_passes(pytester):
    pytester.syspathinsert()
    pytester.makepyfile(agent=AGENT.format(tier="full"), test_original=ORIGINAL)
    result = pytester.runpytest("test_original.py", "-p", "no:asyncio")
    assert "\x1b" not in result.stdout.str()
    assert "_explore" not in result.stdout.str()
    lines = [line[1:] for line in result.outlines if line.startswith("E ")]
    start = next(n for n, line in enumerate(lines) if "Reproduce with:" in line) + 1
    pytester.makepyfile(test_pasted="\n".join(lines[start:]))

    failed = pytester.runpytest("test_pasted.py", "-p", "no:asyncio")
    failed.assert_outcomes(failed=1)
    failed.stdout.fnmatch_lines(["*SpecViolation: 1 rule broken: degradation-wrong-tier"])
    pytester.makepyfile(agent=AGENT.format(tier="static"))
    pytester.runpytest("test_pasted.py", "-p", "no:asyncio").assert_outcomes(passed=1)


def test_an_application_defined_inside_the_test_is_copied(llmfault):
    model = GPT

    class Careless(App):
        def ask(self, prompt):
            return self.send(model, prompt).choices[0].message.content

    def make_app():
        ask = Careless().ask
        return lambda prompt: ask(prompt.strip())

    with pytest.raises(SpecViolation) as raised:
        llmfault.verify(make_app, settings=QUICK)
    pasted = reproductions(raised.value)
    assert set(pasted) == {"bad-reply-accepted", "unexpected-error"}
    for rule, source in pasted.items():
        with pytest.raises(SpecViolation, match=rule):
            run_pasted(source)


LIMITS = {"cheap": 1}


def written(value):
    source = SourceWriter()
    expression = source.write(value, "given")
    namespace = {}
    exec(str(source.test("def value():", [f"return {expression}"])), namespace)
    return namespace["value"]()


def test_functions_are_written_with_what_they_refer_to():
    offset = 10
    first, second = (lambda x: x + offset), (lambda x: json.dumps(x * LIMITS["cheap"]))
    assert written(first)(1) == 11
    assert written(second)(2) == "2"
    # Outside an assert, whose columns pytest 8.2 overwrites. A lambda there gets a stand-in.
    nested, with_default = written(lambda: lambda x=3: x), written(lambda x=offset: x)
    spec = written(specs.Classifier(lambda error: offset))
    assert nested()() == 3
    assert with_default() == 10
    assert written(functools.partial(int, base=2))("11") == 3
    assert written(App.make_app) == App.make_app
    assert spec.fn(None) == 10


def test_an_object_that_cannot_be_written_gets_a_stand_in():
    database = object()
    source = SourceWriter()
    expression = source.write(lambda: str(database), "make_app")
    assert expression == "lambda: str(database)"
    assert source.definitions == ["database = ...  # put your own database (object) here"]


@pytest.mark.parametrize(
    "pattern", [re.compile("id-" + "[0-9]" * 60), re.compile("a.b", re.I | re.S)]
)
def test_a_regex_among_the_ignored_fields_is_written_whole(pattern, tmp_path):
    harness = LLMFault(cassette=tmp_path / "any.yaml", ignore_fields=["user", pattern])
    with executor_for(harness, App) as executor:
        source = str(checking_test("any", [Ask("hi")], 0, executor, Policy()))
    namespace = {}
    exec(source, namespace)
    assert namespace["test_any"].pytestmark[0].kwargs["ignore_fields"] == ["user", pattern]


ONE, TWO = faults.unavailable(), faults.unavailable(times=2)
HI = Ask("hi")


@pytest.mark.parametrize(
    ("actions", "is_needed"),
    [
        ([], False),
        ([Inject((ONE,)), HI], False),
        ([Outage(ONE), HI], False),
        ([Inject((TWO,), "openai"), HI, Heal("openai"), HI], False),
        ([Inject((TWO,)), HI], True),  # the fix may be to stop retrying
        ([Inject((ONE, ONE)), HI], True),
        ([Outage(ONE, "anthropic"), HI], True),
        ([HI, Outage(ONE), HI], True),  # a cache may answer
        ([Inject((TWO,)), HI, Heal("openai")], True),
    ],
)
def test_unfired_faults_are_allowed_only_where_there_may_be_some(actions, is_needed):
    with executor_for(LLMFault(), App) as executor:
        source = str(checking_test("any", actions, 0, executor, Policy()))
    assert ("allow_unfired" in source) == ("import pytest\n" in source) == is_needed
