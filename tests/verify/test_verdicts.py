"""What `verify` demands of an application, and the names that it gives a bug."""

import asyncio
import time

import openai
import pytest

from fixtures.corpus.base import GPT, App, AsyncApp, is_transient
from pytest_llmfault import SpecViolation, faults, specs
from tests.explorer.pasting import QUICK
from tests.specs.apps import found, retrying


def all_but(status):
    return lambda error: is_transient(error) and getattr(error, "status_code", None) != status


def app(when, waits=(1, 2)):
    return lambda: retrying(lambda prompt: App().complete(GPT, prompt), waits, when)


def broken(llmfault, make_app, *policy):
    try:
        llmfault.verify(make_app, *policy, settings=QUICK)
    except SpecViolation as violation:
        return [finding.rule for finding in violation.findings]
    return []


@pytest.mark.parametrize(
    ("status", "rules"), [(408, []), (520, ["classifier-wrong-retry", "retry-missing"])]
)
@pytest.mark.slow
def test_only_statuses_that_providers_send_must_be_retried(llmfault, status, rules):
    policy = specs.Retry(3), specs.Classifier(all_but(status))
    assert broken(llmfault, app(all_but(status)), *policy) == rules


def test_a_408_of_the_users_own_must_be_retried(llmfault):
    llmfault.inject(faults.http(408))
    llmfault.run(app(all_but(408))(), "hi")
    assert found(llmfault, specs.Retry(3)) == ["retry-missing"]


@pytest.mark.slow
def test_too_low_a_limit_is_one_bug_whatever_the_last_fault(llmfault):
    assert broken(llmfault, app(is_transient), specs.Retry(4)) == ["retry-too-few-attempts"]


@pytest.mark.parametrize(
    ("limit", "rules"), [(5, {"loop-blocked"}), (50, {"loop-blocked", "timeouts-total-exceeded"})]
)
@pytest.mark.slow
def test_a_blocked_loop_explains_only_the_limits_that_it_breaks(llmfault, limit, rules):
    class Blocking(AsyncApp):
        async def ask(self, prompt):
            async with asyncio.timeout(limit):
                try:
                    return await self.complete(GPT, prompt)
                except openai.RateLimitError:
                    time.sleep(10)
                    raise

    assert set(broken(llmfault, Blocking.make_app, specs.Timeouts(total=5))) == rules


@pytest.mark.parametrize(
    ("key", "rules"),
    [(str, []), (len, ["wrong-answer"]), (lambda p: frozenset(p.split()), ["wrong-answer"])],
    ids=["whole", "length", "words"],
)
def test_a_cache_key_must_keep_the_order_of_words(llmfault, key, rules):
    def make_app():
        client, cache = App(), {}

        def ask(prompt):
            if key(prompt) not in cache:
                cache[key(prompt)] = client.complete(GPT, prompt)
            return cache[key(prompt)]

        return ask

    assert broken(llmfault, make_app) == rules
