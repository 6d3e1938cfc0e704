"""State that outlives `make_app()` is named as the cause, and never shown as a finding."""

import secrets

import pytest

from fixtures import hardened_agent
from fixtures.corpus.base import CLAUDE, GPT, App
from fixtures.corpus.cache_first import CacheFirst
from fixtures.corpus.handwritten import Handwritten
from pytest_llmfault import SpecViolation, specs
from tests.explorer.pasting import QUICK


def sharing(app, attribute):
    shared = getattr(app(), attribute)

    def make_app():
        fresh = app()
        setattr(fresh, attribute, shared)
        return fresh.ask

    return make_app


@pytest.mark.parametrize(
    ("app", "attribute", "symptom"),
    [
        (hardened_agent.Agent, "breaker", "began with anthropic|sent 1 request"),
        (Handwritten, "circuits", "began with anthropic|sent 1 request"),
        (hardened_agent.Agent, "cache", "served a remembered reply"),
        (CacheFirst, "cache", "sent 0 request"),
    ],
)
@pytest.mark.parametrize("reply", [None, "A fixed reply."])
def test_shared_state_is_named(llmfault, app, attribute, symptom, reply):
    if reply:
        llmfault.reply(reply)
    with pytest.raises(AssertionError, match="State leaks between scenarios") as raised:
        llmfault.verify(sharing(app, attribute), *hardened_agent.SPECS, settings=QUICK)
    assert raised.match(symptom)
    assert raised.match(r"inside make_app\(\)")
    assert not isinstance(raised.value, SpecViolation)


def test_a_shared_conversation_is_named(llmfault):
    messages = []

    def ask(prompt):
        messages.append({"role": "user", "content": prompt})
        return App().openai.chat.completions.create(model=GPT, messages=messages)

    with pytest.raises(AssertionError, match=r"State leaks(?s:.*)message"):
        llmfault.verify(lambda: ask)


@pytest.mark.current_sdks  # older ones ignore a Retry-After above 60 s, and verify finds it
def test_a_shared_client_is_no_leak(llmfault):
    assert llmfault.verify(sharing(CacheFirst, "openai"), specs.Retry(2), settings=QUICK)


def test_a_choice_by_chance_is_no_leak(llmfault):
    app = App()

    def ask(prompt):
        return app.complete(secrets.choice([GPT, CLAUDE]), prompt)

    assert llmfault.verify(lambda: ask, specs.Retry(1), settings=QUICK)
