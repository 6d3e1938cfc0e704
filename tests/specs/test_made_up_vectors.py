"""Numbers that stand in for an embedding are a static answer, not a full one."""

import random
from array import array

import openai
import pytest

from pytest_llmfault import faults
from pytest_llmfault.specs import Degradation
from tests.specs.apps import found
from tests.specs.edges.support import cases

UNDECLARED = ["degradation-undeclared-tier"]
STAND_INS = {
    "a few zeros": [0.0] * 8,
    "many zeros": [0.0] * 1536,
    "whole zeros": [0] * 1536,
    "ones": [1.0] * 64,
    "random numbers": [random.Random(n).gauss() for n in range(64)],
    "a short array": array("f", [0.0] * 8),
}


def embed(text, **options):
    create = openai.OpenAI(max_retries=0, timeout=30).embeddings.create
    return create(model="text-embedding-3-small", input=text, **options).data[0].embedding


def or_else(stand_in, **options):
    def ask(text):
        try:
            return embed(text, **options)
        except openai.APIError:
            return stand_in

    return ask


SHAPES = {
    "alone": lambda ask: ask,
    "in a field": lambda ask: lambda text: {"text": text, "vector": ask(text)},
    "in a batch": lambda ask: lambda text: [ask(text), ask(f"More on {text}")],
}


def fail_once(llmfault, app):
    with llmfault.control():
        llmfault.run(app, "Hi")
    llmfault.inject(faults.unavailable())
    llmfault.run(app, "Hi")


@cases("shape", SHAPES)
@cases("stand_in", STAND_INS)
def test_they_need_the_static_tier(llmfault, stand_in, shape):
    fail_once(llmfault, shape(or_else(stand_in)))
    assert found(llmfault, Degradation("full")) == UNDECLARED
    assert found(llmfault, Degradation("full", "static")) == []


@cases("stand_in", STAND_INS)
def test_with_no_control(llmfault, stand_in):
    llmfault.outage()
    llmfault.run(or_else(stand_in), "Hi")
    assert found(llmfault, Degradation("full")) == UNDECLARED


def test_when_embeddings_are_too_short_to_trace(llmfault):
    fail_once(llmfault, or_else([0.0] * 8, dimensions=8))
    assert found(llmfault, Degradation("full")) == UNDECLARED


def test_a_batch_that_holds_them_is_not_full(llmfault):
    fail_once(llmfault, SHAPES["in a batch"](or_else([0.0] * 64)))
    spec = Degradation("full", "partial", tier=lambda result: "full")
    assert found(llmfault, spec) == ["degradation-wrong-tier"]
    assert llmfault.history.metrics().tiers == {"partial": 1}


@cases("shape", SHAPES)
def test_none_says_that_there_is_no_embedding(llmfault, shape):
    fail_once(llmfault, shape(or_else(None)))
    assert found(llmfault, Degradation("full")) == []


def test_a_field_may_say_so_too(llmfault):
    def ask(text):
        vector = or_else([0.0] * 64)(text)
        return {"vector": vector, "is_real": any(vector)}

    fail_once(llmfault, ask)
    assert found(llmfault, Degradation("full")) == []


@pytest.mark.parametrize("options", [{}, {"dimensions": 8}], ids=["traced", "too short"])
def test_a_vector_from_the_cache_is_not_made_up(llmfault, options):
    cache = {}

    def ask(text):
        cache[text] = or_else(cache.get(text), **options)(text)
        return cache[text]

    llmfault.run(ask, "Hi")
    llmfault.outage()
    llmfault.run(ask, "Hi")
    assert found(llmfault, Degradation("full", "cached")) == []
