"""Gemini's refusals, as google-genai raises them."""

import json

import pytest
from google import genai

from tests.wire.refusal_cases import CASES, check_case


@pytest.mark.parametrize("case", [case for case in CASES if case.api == "gemini"], ids=str)
def test_a_refusal_beside_its_legal_neighbour(llmfault, case):
    client = genai.Client(api_key="dummy", vertexai=case.provider == "vertex")

    def send(body):
        # The SDK's own types would stop some of these bodies before they were sent.
        body = dict(body)
        path = f"models/{body.pop('model')}:generateContent"
        return json.loads(client._api_client.request("post", path, body).body)

    check_case(case, llmfault, send, genai.errors.ClientError)
