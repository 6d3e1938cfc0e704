"""A transport calls a web application if it is httpx's own for that, whatever it is called."""

import openai
import pytest

from tests.sdks import chat, completion, httpx


def test_a_transport_that_only_shares_the_name_meets_faults(llmfault):
    class WSGITransport(httpx.BaseTransport):
        def handle_request(self, request):
            return httpx.Response(200, json=completion("Hello"))

    llmfault.inject("unavailable")
    with pytest.raises(openai.InternalServerError):
        chat(http_client=httpx.Client(transport=WSGITransport()), max_retries=0)


def test_a_subclass_of_the_real_one_reaches_its_application(llmfault):
    class Gateway(httpx.WSGITransport):
        pass

    def application(environ, start_response):
        start_response("200 OK", [("Content-Type", "application/json")])
        return [httpx.Response(200, json=completion("Hello")).content]

    assert chat(http_client=httpx.Client(transport=Gateway(application))) == "Hello"
    assert not llmfault.history.attempts
