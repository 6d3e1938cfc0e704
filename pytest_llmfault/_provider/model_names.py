"""Finds the models that a program names, so that a provider's list of models can include them.

A name that is missing may stop the program, and one too many seldom matters. So this is generous,
except that nothing which may be a secret is ever listed.
"""

import os
import re
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import Enum
from functools import lru_cache
from types import FrameType, ModuleType

from pytest_llmfault._model.owners import REWRITTEN
from pytest_llmfault._provider.sites import Sources
from pytest_llmfault._safety import secrets
from pytest_llmfault._safety.objects import MAX_DEPTH, children_of
from pytest_llmfault._wire.models import is_of_known_family

_Labelled = tuple[str, str]  # a text, after the name of the variable, key or flag that holds it

_NAME = re.compile(r"[A-Za-z](?:[\w.@-]|[:/](?!/)){0,98}\w")
_LABEL_OF_A_MODEL = re.compile(r"model|deployment|engine|llm(?!fault)", re.IGNORECASE)
_VERSIONED = re.compile(r"[-:\d]")
_KEY = re.compile(rf"^({secrets.KEY_PREFIX})|[A-Za-z0-9]{{20}}")
_QUOTED = re.compile(r"""(["'`])([^\s"'`]+)\1""")
_SETTINGS_SUFFIXES = (".cfg", ".conf", ".env", ".ini", ".json", ".toml", ".yaml", ".yml")
_LARGEST_FILE = 500_000
_LONGEST_TEXT = 1000
_MOST_VALUES = 20_000


def models_named(sources: Sources) -> set[str]:
    """The names in the program's code, settings, environment and arguments."""
    frames = [frame for frame, owner in sources.frames_on_path() if owner.is_the_users]
    namespaces = [*(frame.f_globals for frame in frames), *_application_modules(sources)]
    files = {file for names in namespaces if isinstance(file := names.get("__file__"), str)}
    settings = [
        *os.environ.items(),
        *_arguments(),
        *_texts_in([*(dict(frame.f_locals) for frame in frames), *namespaces], sources),
    ]
    found = _models_among(settings)
    # The code that asks for the list may compare it with a name of any make.
    at_hand = (pair for frame in frames for pair in _texts_at_hand(frame))
    found |= {name for name in _names_among(at_hand) if _VERSIONED.search(name)}
    files.update(text for _, text in settings if text.endswith(_SETTINGS_SUFFIXES))
    for file in files.union(sys.argv[1:]):
        names, settings_files = _read(file)
        found.update(names, *(_read(each)[0] for each in settings_files))
    return found.difference(secrets.known())


def _application_modules(sources: Sources) -> Iterator[dict[str, object]]:
    for module in list(sys.modules.values()):
        names = vars(module) if type(module) is ModuleType else {}
        file = names.get("__file__")
        if isinstance(file, str) and REWRITTEN not in names and sources.source_of(file):
            yield names


def _arguments() -> Iterator[_Labelled]:
    for before, argument in zip(sys.argv, sys.argv[1:], strict=False):
        flag, equals, value = argument.partition("=")
        yield (flag, value) if equals else (before if before.startswith("-") else "", argument)


def _texts_at_hand(frame: FrameType) -> Iterator[_Labelled]:
    """A function's constants and variables, and the items of those that are collections."""
    code, variables = frame.f_code, frame.f_globals
    named = {name: variables[name] for name in code.co_names if name in variables}
    constants = [("", constant) for constant in code.co_consts]
    for label, value in [*constants, *named.items(), *dict(frame.f_locals).items()]:
        items = list(value) if type(value) in (list, tuple, set, frozenset) else [value]
        yield from ((label, item) for item in items[:100] if type(item) is str)


def _texts_in(roots: Iterable[object], sources: Sources) -> Iterator[_Labelled]:
    """The strings that these values hold, the nearest first."""
    waiting = deque(("", root, 0) for root in roots)
    seen: dict[int, object] = {}
    while waiting and len(seen) < _MOST_VALUES:
        label, value, depth = waiting.popleft()
        kind = type(value)
        if issubclass(kind, Enum):
            waiting.append((f"{label} {kind.__name__}", vars(value).get("_value_"), depth))
        elif issubclass(kind, str):
            yield label, str.__str__(value)
        elif depth < MAX_DEPTH and id(value) not in seen:
            seen[id(value)] = value
            with suppress(Exception):  # Another thread may be changing it.
                # A library's object may be a setting, but what lies deeper in it is the library's.
                step = 1 if _is_plain_or_the_users(kind, sources) else MAX_DEPTH // 2
                for key, child in children_of(value).pairs:
                    name = key if type(key) is str and key else label
                    if not name.startswith("__") and type(child) not in (int, float):
                        waiting.append((name, child, depth + step))


def _is_plain_or_the_users(kind: type, sources: Sources) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return file is None or sources.source_of(file) is not None


def _read(file: str) -> tuple[frozenset[str], frozenset[str]]:
    """The models that a file names, and the files of settings that it names."""
    with suppress(OSError, ValueError):
        if os.path.isfile(file) and (status := os.stat(file)).st_size <= _LARGEST_FILE:
            return _read_version(os.path.abspath(file), status.st_mtime_ns)
    return frozenset(), frozenset()


@lru_cache(maxsize=4096)
def _read_version(file: str, modified: int) -> tuple[frozenset[str], frozenset[str]]:
    texts: list[_Labelled] = []
    with open(file, encoding="utf-8-sig", errors="replace") as lines:
        for line in lines:
            if len(line) > _LONGEST_TEXT:
                continue
            for quoted in _QUOTED.finditer(line):
                label = re.search(r"""(\w+)["']?(?:: \w+)?[\s=:,(\[]+$""", line[: quoted.start()])
                texts.append((label[1] if label else "", quoted[2]))
            if file.endswith(_SETTINGS_SUFFIXES) and (
                bare := re.match(r"\s*(?:([\w.-]+)\s*[=:]|-)\s*(\S+)", line)
            ):
                texts.append((bare[1] or "", bare[2]))
    named = {text for _, text in texts if text.endswith(_SETTINGS_SUFFIXES)}
    beside = {os.path.join(os.path.dirname(file), name) for name in named}
    return frozenset(_models_among(texts)), frozenset(named | beside)


def _models_among(texts: Iterable[_Labelled]) -> set[str]:
    return {
        name
        for label, text in texts
        for name in _names_among([(label, text)])
        if is_of_known_family(name) or _LABEL_OF_A_MODEL.search(label)
    }


def _names_among(texts: Iterable[_Labelled]) -> Iterator[str]:
    """What has the shape of a model's name. A setting may list several, with commas."""
    for label, text in texts:
        if len(text) > _LONGEST_TEXT:
            continue
        for name in map(str.strip, text.split(",")):
            is_shaped = _NAME.fullmatch(name) and not name.endswith((".py", *_SETTINGS_SUFFIXES))
            if is_shaped and not _KEY.search(name) and not secrets.may_be_credential(label):
                yield name
