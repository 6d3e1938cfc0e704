"""Strings that fit a JSON schema's format, pattern and length."""

import ast
import re
from collections.abc import Iterator
from functools import lru_cache
from random import Random
from typing import Any

from pytest_llmfault._wire.documents import Json

KEYWORDS = ("format", "pattern", "minLength", "maxLength")

_MAX_LENGTH = 1_000_000
_UUID = "00000000-0000-{version}000-8000-{{n:012}}"
_FORMATS = {
    "date-time": "{year}-01-01T00:00:00Z",
    "date": "{year}-01-01",
    "time": "12:00:{second:02}Z",
    "duration": "PT{n}S",
    "time-delta": "PT{n}S",
    **dict.fromkeys(("email", "idn-email"), "user{n}@example.com"),
    "name-email": "User <user{n}@example.com>",
    **dict.fromkeys(("hostname", "idn-hostname"), "host{n}.example.com"),
    **dict.fromkeys(("uri", "url", "iri", "uri-reference"), "https://example.com/{n}"),
    **dict.fromkeys(("ipv4", "ipvanyaddress"), "192.0.2.{n}"),
    "ipv6": "2001:db8::{n}",
    **dict.fromkeys(("ipv4network", "ipv4interface", "ipvanynetwork"), "192.0.2.{n}/32"),
    **dict.fromkeys(("ipv6network", "ipv6interface"), "2001:db8::{n}/128"),
    "uuid": _UUID.format(version=4),
    **{f"uuid{version}": _UUID.format(version=version) for version in range(1, 9)},
    **dict.fromkeys(("base64", "base64url", "byte"), "c2ltdWxhdGVk"),
    "json-pointer": "/{n}",
}
_DESCRIBED = re.compile(r"(?:\A|\n\n)\{(\w+: .*)\}\Z", re.DOTALL)
_QUOTED = re.compile(r"""(?<!\w)(["'`])([^"'`\n]{1,60})\1(?!\w)""")
_MOST = 6  # strings that one schema may suggest
_NEXT_RULE = re.compile(r", (?=\w+: )")
_MOVED = re.compile(
    "format|pattern|multipleOf|uniqueItems|prefixItems"
    "|(min|max)(imum|Length|Items)|exclusiveM(in|ax)imum"
)


def fitting(schema: Json, free: str, nth: int) -> str | None:
    """`free` if the schema allows it, else the `nth` other string that fits, else None."""
    least, most = int(schema.get("minLength", 0)), int(schema.get("maxLength", _MAX_LENGTH))
    if least > min(most, _MAX_LENGTH):
        return None
    if template := _FORMATS.get(schema.get("format", "")):
        text = template.format(n=nth + 1, year=2030 + nth, second=nth % 60)
    elif "pattern" in schema:
        return _matching(schema["pattern"], least, most, nth)
    else:
        text = (free if len(free) <= most else f"{nth or ''}simulated"[:most]).ljust(least, "x")
    if least <= len(text) <= most and re.search(schema.get("pattern", ""), text):
        return text
    return _matching(schema["pattern"], least, most, nth) if "pattern" in schema else None


def suggested(schema: Json) -> list[str]:
    """The strings that a schema gives as examples, or that its description quotes."""
    examples, description = schema.get("examples"), schema.get("description")
    texts = [*(examples if isinstance(examples, list) else ()), schema.get("default")]
    if isinstance(description, str):
        texts += (match[2] for match in _QUOTED.finditer(description))
    distinct = dict.fromkeys(text for text in texts if text and isinstance(text, str))
    has_form = "format" in schema or "pattern" in schema
    return [text for text in distinct if not has_form and fitting(schema, text, 0) == text][:_MOST]


def described_rules(description: object) -> Json:
    """The rules that Anthropic's SDK has moved into a description, as in "{minimum: 5}".

    The model reads them there, and the SDK still validates the reply against them.
    """
    match = _DESCRIBED.search(description) if isinstance(description, str) else None
    if match is None:
        return {}
    rules = {}
    for rule in _NEXT_RULE.split(match[1]):
        keyword, _, text = rule.partition(": ")
        if not _MOVED.fullmatch(keyword):
            continue
        try:
            rules[keyword] = text if keyword in ("pattern", "format") else ast.literal_eval(text)
        except (SyntaxError, ValueError):
            continue  # prose that only looks like a rule
    return rules


class _Modest(Random):
    """Repeats little and prefers letters and digits, in an order that no hash seed changes."""

    def __init__(self, attempt: int, extra: int) -> None:
        super().__init__(attempt)
        self._extra = extra

    def randint(self, a: int, b: int) -> int:
        return min(b, a + super().randint(self._extra // 2, self._extra))

    def choice(self, seq: Any) -> Any:
        if all(isinstance(option, str) for option in seq):
            seq = sorted([option for option in seq if option.isalnum()] or seq)
        return super().choice(seq)


@lru_cache(maxsize=1024)
def _matching(pattern: str, least: int, most: int, nth: int) -> str | None:
    found: list[str] = []
    try:
        for text in _candidates(pattern, least, nth):
            if least <= len(text) <= most and text not in found and re.search(pattern, text):
                found.append(text)
                if len(found) > nth:
                    break
    except (re.error, LookupError):  # syntax or characters that Python, or rstr, does not have
        return None
    return found[nth % len(found)] if found else None


def _candidates(pattern: str, least: int, nth: int) -> Iterator[str]:
    from rstr.xeger import Xeger  # few schemas have a pattern

    extras = (2, 0, 1, 4, least // 2, least, 2 * least)
    for attempt in range(100 + 4 * nth):
        text = Xeger(_Modest(attempt, extras[attempt % len(extras)])).xeger(pattern)
        yield text
        yield text.ljust(least, text[-1:] or "x")
