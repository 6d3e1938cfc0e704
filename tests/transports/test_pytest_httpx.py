"""pytest-httpx answers the healthy requests. It holds httpx back, so .ci/matrix installs it."""

import asyncio

import httpx
import pytest

pytest.importorskip("pytest_httpx")

URL = "https://api.openai.com/v1/chat/completions"
BODY = {"model": "gpt-4o", "messages": [{"role": "user", "content": "Hi"}]}
MESSAGE = {"role": "assistant", "content": "Shipped."}
REPLY = {"choices": [{"index": 0, "message": MESSAGE, "finish_reason": "stop"}]}


def post():
    return httpx.post(URL, json=BODY)


def apost():
    async def send():
        async with httpx.AsyncClient() as client:
            return await client.post(URL, json=BODY)

    return asyncio.run(send())


@pytest.mark.parametrize("send", [post, apost])
def test_it_answers_after_a_fault_until_it_has_no_reply_left(send, httpx_mock, llmfault):
    httpx_mock.add_response(url=URL, json=REPLY)
    llmfault.inject("unavailable")
    assert [send().status_code for _ in range(3)] == [503, 200, 200]
    assert [each.source for each in llmfault.history.attempts] == [None, "mock", "synthetic"]
    assert len(httpx_mock.get_requests()) == 1


def test_a_reusable_reply_and_another_route_of_the_provider(httpx_mock, llmfault):
    httpx_mock.add_response(url=URL, json=REPLY, is_reusable=True)
    httpx_mock.add_response(url="https://api.openai.com/v1/files", json={"data": ["a"]})
    assert post().json() == post().json() == REPLY
    assert httpx.get("https://api.openai.com/v1/files").json() == {"data": ["a"]}


@pytest.mark.httpx_mock(should_mock=lambda request: False)
def test_a_request_that_it_would_let_through_is_not_sent(httpx_mock, llmfault):
    httpx_mock.add_response(url=URL, json=REPLY, is_optional=True)
    post()
    assert llmfault.history.attempts[0].source == "synthetic"


def test_its_tests_are_swept(project):
    project.makepyfile(f"""
        import httpx

        def test_it(httpx_mock):
            httpx_mock.add_response(json={REPLY})
            assert "Shipped." in httpx.post({URL!r}, json={BODY}).text
    """)
    result = project.runpytest("--llmfault-sweep=auth_error")
    result.stdout.fnmatch_lines(["1 test swept in 2 runs: 2 failed cleanly."])
