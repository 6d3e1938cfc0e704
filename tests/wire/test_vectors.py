"""Synthetic embeddings pass the thresholds of retrieval, and not those of a semantic cache."""

import itertools
import math
import operator

import httpx
import openai
import pytest

from pytest_llmfault._explorer import prompts

DOCUMENTS = [
    "A refund is paid within thirty days of the return.",
    "Ebenezer Scrooge kept his counting-house cold.",
    "Passwords expire yearly, and support can reset a password.",
    "发票会在付款后寄出",
    "???",
]
QUESTIONS = prompts.checked(None)


def embed(texts, **options):
    reply = openai.OpenAI().embeddings.create(
        model="text-embedding-3-small", input=list(texts), **options
    )
    return [item.embedding for item in reply.data]


def cosine(first, second):
    return sum(map(operator.mul, first, second)) / math.hypot(*first) / math.hypot(*second)


@pytest.mark.parametrize(
    ("url", "body", "read"),
    [
        (
            "https://api.openai.com/v1/embeddings",
            {"model": "text-embedding-3-large"},
            lambda reply: [item["embedding"] for item in reply["data"]],
        ),
        ("http://localhost:11434/api/embed", {"model": "any"}, lambda reply: reply["embeddings"]),
        (
            "https://api.cohere.com/v2/embed",
            {"model": "embed-v4.0", "input_type": "search_query"},
            lambda reply: reply["embeddings"]["float"],
        ),
    ],
)
def test_retrieval_finds_unrelated_texts(llmfault, url, body, read):
    texts = [QUESTIONS[4], *DOCUMENTS]
    field = "texts" if "cohere" in url else "input"
    question, *documents = read(httpx.post(url, json={**body, field: texts}).json())
    assert math.hypot(*question) == pytest.approx(1)
    assert all(0.8 < cosine(question, document) < 0.9 for document in documents)


@pytest.mark.parametrize(
    ("question", "best"), [("Is my REFUND paid?", 0), (QUESTIONS[1], 2), ("发票寄出", 3)]
)
def test_a_text_that_shares_words_ranks_first(llmfault, question, best):
    asked, *documents = embed([question, *DOCUMENTS])
    assert max(documents, key=lambda document: cosine(asked, document)) is documents[best]


@pytest.mark.parametrize("dimensions", [64, 256, 768, 1536])
def test_no_cache_takes_two_of_our_prompts_for_one(llmfault, dimensions):
    first, second = QUESTIONS[:2]
    twins = itertools.chain.from_iterable(prompts.twins(first, second))
    alike = {first, prompts.lengthened(first), *prompts.numbered(QUESTIONS)[::8], *twins}
    pairs = itertools.combinations(embed(alike, dimensions=dimensions), 2)
    assert max(itertools.starmap(cosine, pairs)) < 0.9


def test_a_vector_that_is_cut_short_is_still_near(llmfault):
    first, second = embed(DOCUMENTS[:2])
    assert cosine(first[:256], second[:256]) > 0.7


@pytest.mark.parametrize("dimensions", [1, 24, 32, 33])
def test_a_tiny_vector_has_its_size(llmfault, dimensions):
    [vector] = embed(["a"], dimensions=dimensions)
    assert (len(vector), math.hypot(*vector)) == (dimensions, pytest.approx(1))
