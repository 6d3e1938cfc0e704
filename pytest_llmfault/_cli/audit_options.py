"""The audit's options. Each is both a flag, and a key of a table in pyproject.toml."""

import json
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pytest_llmfault import faults  # noqa: F401  (fills the catalogue)
from pytest_llmfault._model.catalogue import selectors
from pytest_llmfault._model.findings import IMPACTS
from pytest_llmfault._model.owners import check_package
from pytest_llmfault._model.validation import RECORD_MODES, as_percent, check_choice
from pytest_llmfault._simulation.project import host_mapping


@dataclass(frozen=True)
class Option:
    name: str
    metavar: str | None  # None for a switch, which takes no value
    help: str
    read: Callable[[str], Any] = str  # It raises ValueError for a text that will not do.
    # Whether it may be given again, and if so, what flags then do to the values of a table.
    repeats: Literal["adds", "replaces"] | None = None
    # What a table may hold in place of the flag's text: a number, JSON's values as TOML, or a table
    # of pairs, each of which stands for its two parts with this separator between them.
    in_a_table: Literal["number", "json", "=", ":"] | None = None

    @property
    def attribute(self) -> str:
        return self.name.replace("-", "_")

    @property
    def default(self) -> object:
        if self.metavar is None:
            return False
        return [] if self.repeats else None


def _json(text: str) -> object:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"this is not valid JSON: {error}") from None
    except RecursionError:
        raise ValueError("this JSON is nested too deeply") from None


def _call_arguments(text: str) -> object:
    if not isinstance(value := _json(text), list | dict):
        raise ValueError('write a JSON list or an object of keywords, as in ["{prompt}", 3]')
    return value


def _body(text: str) -> object:
    is_json = text.lstrip().startswith(("{", "[")) and not text.lstrip().startswith("{prompt}")
    return _json(text) if is_json else text


def _header(text: str) -> tuple[str, str]:
    """The text is not repeated in the error, since it may hold a secret."""
    name, colon, value = text.partition(":")
    if not colon or len(name.split()) != 1:
        raise ValueError("write 'NAME: VALUE', as in 'X-User: 1'")
    return name.strip(), value.strip()


def _variable(text: str) -> tuple[str, str]:
    """The text is not repeated in the error, since it may hold a secret."""
    name, equals, value = text.partition("=")
    if not equals or name.split() != [name] or "\0" in text:
        raise ValueError("write NAME=VALUE, as in MODEL=gpt-4o")
    return name, value


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise ValueError(f"{text!r} is not a number of seconds above 0")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ValueError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def _host(text: str) -> tuple[str, str]:
    if (mapping := host_mapping(text)) is None:
        raise ValueError(f"{text!r} must read HOST=PROVIDER, as in llm.example.com=openai.")
    return mapping


def _kinds(text: str) -> tuple[str, ...]:
    return selectors(name.strip() for name in text.split(","))


def _rule(text: str) -> str:
    from pytest_llmfault._specs import check_rule_ids  # This is slow to load.

    check_rule_ids([text])
    return text


def _file(text: str) -> Path:
    if not text or "\0" in text:
        raise ValueError(f"{text!r} is not the name of a file")
    return Path(text)


def _one_of(what: str, choices: Sequence[str]) -> Callable[[str], str]:
    def read(text: str) -> str:
        check_choice(what, text, choices)
        return text

    return read


_FIELD = "a path such as a.0.b, or a MODULE:FUNCTION"

OPTIONS = (
    Option(
        "args",
        "JSON",
        "the function's arguments: a list, or an object of keywords, with {prompt} in a text",
        _call_arguments,
        in_a_table="json",
    ),
    Option("route", "ROUTE", "the request to a web application, as in 'POST /chat'"),
    Option("body", "BODY", "that request's body, as JSON or plain text", _body, in_a_table="json"),
    Option("header", "'NAME: VALUE'", "a header of that request", _header, "adds", ":"),
    Option("stdin", "TEXT", "the command's standard input"),
    Option("env", "NAME=VALUE", "set a variable before the import", _variable, "adds", "="),
    Option("own", "PACKAGE", "treat this installed package as your code", check_package, "adds"),
    Option("prompt", "TEXT", "ask this, in place of the built-in prompts", repeats="replaces"),
    Option("reply", "TEXT", "the healthy reply, if it must have a certain form", in_a_table="json"),
    Option("cassette", "FILE", "take healthy replies from this recording", _file),
    Option(
        "record",
        "MODE",
        "first record one real call in the cassette: once, new_episodes or all (default: none)",
        _one_of("record mode", RECORD_MODES),
    ),
    Option("answer", "FIELD", f"where a result holds the text that the user sees: {_FIELD}"),
    Option("tier", "FIELD", f"where a result holds the tier: {_FIELD}"),
    Option(
        "policy",
        None,
        "also infer its retries, timeouts, breakers and fallbacks, and print them as a test",
    ),
    Option(
        "budget",
        "SECONDS",
        "stop searching after this much real time, and report what was found and not tried",
        _seconds,
        in_a_table="number",
    ),
    Option(
        "exhaustive",
        None,
        "skip no scenario as being like another, and put no bound on the requests",
    ),
    Option(
        "only",
        "KINDS",
        "try just these kinds of fault, severities or resend values, as in permanent,hang",
        _kinds,
        "replaces",
    ),
    Option(
        "fail-on",
        "IMPACT",
        "exit 1 only for findings of this impact or worse: high, medium or low "
        "(default: for every error)",
        _one_of("impact", IMPACTS),
    ),
    Option(
        "min-reach",
        "PERCENT",
        "exit 1 if a smaller share of the application's error handlers was reached",
        as_percent,
        in_a_table="number",
    ),
    Option(
        "map-host",
        "HOST=PROVIDER",
        "treat a gateway's host, or host:port, as a provider's",
        _host,
        "adds",
        "=",
    ),
    Option(
        "allow-host",
        "HOST",
        "let the application really connect to this host, glob, localhost:PORT or Unix socket",
        repeats="adds",
    ),
    Option(
        "allow-subprocess",
        None,
        "let it start programs, even where their changes to your files cannot be undone",
    ),
    Option(
        "workers",
        "N",
        "play so many scenarios side by side (default: one for each core, where that is safe)",
        _count,
        in_a_table="number",
    ),
    Option(
        "serve",
        None,
        "audit through a socket, in real time, for a subprocess or an HTTP stack of its own",
    ),
    Option("ignore", "RULE", "skip a rule", _rule, "adds"),
    Option("json", "FILE", "write the report there as JSON", _file),
    Option("html", "FILE", "and as a page, with timelines", _file),
    Option("markdown", "FILE", "and as a summary for a job's page or a comment", _file),
    Option("baseline", "FILE", "accept the findings that FILE lists", _file),
    Option("update-baseline", None, "accept all findings, and write them there"),
)
