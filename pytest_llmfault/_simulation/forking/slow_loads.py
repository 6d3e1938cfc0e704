"""What libraries load slowly, and in the same way in every process. A parent can keep it ready.

A command does this anew in each call, where it may take longer than all the rest.
"""

import functools
import pickle
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from pytest_llmfault._clock import Patches

# Parsers that are written in Python. Given only a text, each always returns the same plain data.
# PyYAML is not among them, since a program can give it constructors of its own.
_PARSERS = (("json5", "loads"),)

_parsed: dict[tuple[str, str], bytes] = {}  # pickled, by the parser's module and the text


class SlowLoads(NamedTuple):
    vocabularies: frozenset[str] = frozenset()  # the names of tiktoken's encodings
    parsed: Mapping[tuple[str, str], bytes] = {}

    @classmethod
    def so_far(cls) -> "SlowLoads":
        loaded = getattr(sys.modules.get("tiktoken.registry"), "ENCODINGS", ())
        return cls(frozenset(loaded), dict(_parsed))

    def since(self, earlier: "SlowLoads") -> "SlowLoads":
        parsed = {key: data for key, data in self.parsed.items() if key not in earlier.parsed}
        return SlowLoads(self.vocabularies - earlier.vocabularies, parsed)

    def with_those_of(self, other: "SlowLoads") -> "SlowLoads":
        return SlowLoads(self.vocabularies | other.vocabularies, {**self.parsed, **other.parsed})

    def keep_ready(self) -> None:
        _parsed.update(self.parsed)
        for name in self.vocabularies:
            with suppress(Exception):
                sys.modules["tiktoken"].get_encoding(name)


def reuse_parsed_texts(patches: Patches) -> None:
    for module, function in _PARSERS:
        if hasattr(sys.modules.get(module), function):
            patches.wrap(sys.modules[module], function, functools.partial(_remembering, module))


def _remembering(module: str, original: Callable[..., Any]) -> Callable[..., Any]:
    def parse(*args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1 or type(args[0]) is not str:
            return original(*args, **kwargs)
        if known := _parsed.get((module, args[0])):
            return pickle.loads(known)
        value = original(*args)
        _parsed[module, args[0]] = pickle.dumps(value)
        return value

    return parse
