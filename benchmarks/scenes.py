"""The application's side of the timed scenes, the same for this plugin and for its peer."""

import contextlib
import time

import openai
import pybreaker

MESSAGES = [{"role": "user", "content": "Summarize the Q3 report."}]


def ask(client):
    return client.chat.completions.create(model="gpt-4o", messages=MESSAGES).choices[0].message


def rate_limited(client):
    """Needs two 429s with Retry-After 30."""
    assert ask(client).content


def breaker_cycle(client):
    """Needs one 503."""
    breaker = pybreaker.CircuitBreaker(fail_max=1, reset_timeout=60)
    client = client.with_options(max_retries=0)
    with contextlib.suppress(pybreaker.CircuitBreakerError):
        breaker.call(ask, client)
    assert breaker.current_state == "open"
    time.sleep(60)
    assert breaker.call(ask, client).content


def timed_out(client):
    """Needs a hang."""
    try:
        ask(client.with_options(max_retries=0, timeout=30))
    except openai.APITimeoutError:
        return
    raise AssertionError("the request did not time out")
