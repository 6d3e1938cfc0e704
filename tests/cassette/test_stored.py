"""A cassette that a release wrote replays in every later one. The file is never to be changed."""

from pathlib import Path

import httpx2

from pytest_llmfault import LLMFault
from tests.cassette.support import ask
from tests.cassette.test_aws_accounts import ENCODED, question


def test_a_cassette_of_an_earlier_release_replays():
    url = f"https://bedrock-runtime.us-east-1.amazonaws.com/model/{ENCODED}/converse"
    with LLMFault(cassette=Path(__file__).with_name("written-by-0.2.0.yaml")):
        assert ask("Plain?") == "In one piece."
        assert ask("Streamed?", stream=True) == "In pieces."
        assert "From Bedrock." in httpx2.post(url, json=question()).text
