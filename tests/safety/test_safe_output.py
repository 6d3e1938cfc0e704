"""No key and no terminal escape gets into what we raise, print or write."""

import httpx2
import pytest

from pytest_llmfault import HarnessError, LLMFault, NotExercised, ResilienceWarning, SpecViolation
from pytest_llmfault._clock import Aborted
from pytest_llmfault._safety.text import plain

URL = "https://api.openai.com/v1/chat/completions"
SHAPED = "sk-proj-" + "dummy7" * 5
SHAPELESS = "vault9dummy8value7of6no5shape"
ESCAPES = "\x1b]0;title\x07\x9b2J\r\u202e"


def post(prompt="Hi", *, headers=None, **fields):
    body = {"model": "gpt-4o", "messages": [{"role": "user", "content": prompt}], **fields}
    return httpx2.post(URL, json=body, headers=headers)


def is_safe(text):
    return "dummy" not in text and text.replace("\n", "").isprintable()


@pytest.mark.parametrize("quote", [str, repr, ascii, lambda text: repr(text.encode())])
@pytest.mark.parametrize("space", ["\xa0", "\u2028", "\u3000", "\x0b", "\U000e0020", "%20"])
def test_a_key_is_masked_after_any_space_however_it_is_quoted(quote, space):
    assert is_safe(plain(quote(f"My key is{space}{SHAPED}")))


@pytest.mark.parametrize("variable", ["GITHUB_TOKEN", "AWS_SECRET_ACCESS_KEY", "DB_PASSWORD"])
def test_any_secret_of_the_environment_is_masked_even_if_cut_short(monkeypatch, variable):
    monkeypatch.setenv(variable, f"env{SHAPELESS}")
    assert plain(f"a env{SHAPELESS} b env{SHAPELESS[:18]}...") == "a *** b ***..."


@pytest.mark.parametrize(
    ("variable", "value"),
    [("KEY_FILE", "keys/prod-1.json"), ("MAX_TOKENS", "10000000"), ("DB_PASSWORD", "postgres")],
)
def test_settings_and_plain_words_are_not_masked(monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    assert plain(value) == value


def test_a_key_that_only_a_request_carried_is_masked(llmfault):
    llmfault.run(post, f"Use {SHAPELESS}", headers={"Authorization": f"Bearer {SHAPELESS}"})
    assert SHAPELESS not in llmfault.history.to_json()


@pytest.mark.parametrize(
    "kind", [Aborted, HarnessError, NotExercised, ResilienceWarning, SpecViolation]
)
def test_each_of_our_exceptions_makes_its_message_safe(kind):
    message = str(kind(f"First line.\n{ESCAPES} {SHAPED}"))
    assert is_safe(message)
    assert message.startswith("First line.\n")


def test_a_schema_cannot_steer_the_terminal():
    schema = {"name": "x", "schema": {"$ref": f"{ESCAPES} {SHAPED}"}}
    with pytest.raises(HarnessError, match="outside the schema") as caught, LLMFault():
        post(response_format={"type": "json_schema", "json_schema": schema})
    assert is_safe(str(caught.value))
