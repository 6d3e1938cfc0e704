"""Hides AWS account ids in a recording, in such a way that it still matches its request."""

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import chain, combinations, islice
from urllib.parse import unquote

from pytest_llmfault._cassette.layouts import HeaderPairs, Interaction
from pytest_llmfault._wire.documents import as_object, load
from pytest_llmfault._wire.framing.aws import AwsFrames

# The placeholder has the form and length of an id, so ARNs and numbers in JSON stay valid.
PLACEHOLDER = "999999999999"
_MOST_GUESSES = 32

_ID = re.compile(r"(?:(?<!\d)(?<!\d\.)|(?<=%[0-9A-F]{2}))\d{12}(?!\d)")
_ARN = r"arn:aws[a-z-]*:{service}:[a-z0-9-]*:(\d{{12}})(?!\d)"
_IN_ANY_ARN = re.compile(_ARN.format(service="[a-z0-9-]+"))
_IN_BEDROCK_ARN = re.compile(_ARN.format(service="bedrock"))
_BY_NAME = re.compile(r"(?:account(?:[-_ ]?id)?|bucketOwner)\W{1,6}(\d{12})(?!\d)", re.IGNORECASE)


def accounts_of(call: Interaction, conversation_fields: Collection[str]) -> set[str]:
    """The ids of the caller's own accounts.

    A prompt or a successful reply may mention anyone's account, so only a Bedrock ARN or a bucket's
    owner counts there.
    """
    request = as_object(load(call.request_body))
    settings = {name: request[name] for name in request.keys() - {*conversation_fields} - {"model"}}
    request_text, reply_text = call.request_body.decode("latin-1"), call.body.decode("latin-1")
    own = "\n".join(
        [
            unquote(call.url),
            *(f"{name}: {unquote(value)}" for name, value in call.request_headers + call.headers),
            json.dumps([request.get("model"), settings]),
            *re.findall(r'"bucketOwner": ?"\d+"', request_text),
            reply_text if call.status >= 400 else "",
        ]
    )
    found = {*_IN_ANY_ARN.findall(own), *_IN_BEDROCK_ARN.findall(request_text + reply_text)}
    if found or ".amazonaws.com" in call.url:
        found.update(_BY_NAME.findall(own))
    return found - {PLACEHOLDER}


def hidden(text: str, accounts: Collection[str]) -> str:
    return _ID.sub(lambda found: PLACEHOLDER if found[0] in accounts else found[0], text)


def hidden_in_arns(text: str) -> str:
    return hidden(text, _IN_ANY_ARN.findall(text))


def without_accounts(interaction: Interaction, accounts: Collection[str]) -> Interaction:
    def in_bytes(data: bytes) -> bytes:
        return hidden(data.decode("latin-1"), accounts).encode("latin-1")

    def in_headers(headers: HeaderPairs) -> HeaderPairs:
        return tuple((name, hidden(value, accounts)) for name, value in headers)

    frames, body = AwsFrames(), interaction.body
    return replace(
        interaction,
        url=hidden(interaction.url, accounts),
        request_headers=in_headers(interaction.request_headers),
        request_body=in_bytes(interaction.request_body),
        headers=in_headers(interaction.headers),
        body=frames.edited(body, in_bytes) if frames.is_stream(body) else in_bytes(body),
    )


def guesses(text: str) -> Iterator[tuple[str, ...]]:
    """Which numbers of a request may have been hidden when it was recorded, the fewest first."""
    numbers = [number for number in dict.fromkeys(_ID.findall(text)) if number != PLACEHOLDER]
    numbers.sort(key=lambda number: f":{number}:" not in text)  # Those in an ARN come first.
    sets = (combinations(numbers, size) for size in range(1, len(numbers) + 1))
    return islice(chain.from_iterable(sets), _MOST_GUESSES)
