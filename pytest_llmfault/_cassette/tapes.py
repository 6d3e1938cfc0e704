"""What outlives one harness: parsed files, and the recording that a test has under way."""

import gc
import os
import sys
import threading
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from pytest_llmfault._cassette.documents import read_document
from pytest_llmfault._cassette.layouts import read_exchanges
from pytest_llmfault._cassette.misses import missing_file
from pytest_llmfault._cassette.recordings import Index, Matcher, Recording, Subject
from pytest_llmfault._model.errors import HarnessError


@dataclass
class Tape:
    """The recordings that a test may play, and those of them that are not yet on disk."""

    index: Index
    records: bool = False
    unsaved: list[Recording] = field(default_factory=list)
    saved: set[Subject] = field(default_factory=set)
    lock: threading.Lock = field(default_factory=threading.Lock)


def open_tape(path: Path, record: str, matcher: Matcher) -> Tape:
    if record == "none":
        return _new_tape(path, record, matcher)
    # Hypothesis makes a harness for each example, and each would pay for the same calls again.
    kept = _kept_for(os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" ")[0])
    key = (path.absolute(), record, matcher)
    if key not in kept or not _in_example():
        kept[key] = _new_tape(path, record, matcher)
    return kept[key]


@lru_cache(maxsize=1)
def _kept_for(test: str) -> dict[tuple[Path, str, Matcher], Tape]:
    return {}


def _in_example() -> bool:
    hypothesis = sys.modules.get("hypothesis")
    return hypothesis is not None and hypothesis.currently_in_test_context()


def _new_tape(path: Path, record: str, matcher: Matcher) -> Tape:
    if not path.exists():
        if record == "none":
            raise HarnessError(missing_file(path))
        return Tape(Index(), records=True)
    # Read under "all" too: a file that cannot be added to is refused before anything is paid for.
    stat = path.stat()
    version = (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    index = _load(path.absolute(), version, matcher)
    if record in ("none", "once"):
        return Tape(index)
    return Tape(Index(index.recordings if record == "new_episodes" else ()), records=True)


@lru_cache(maxsize=8)
def _load(path: Path, version: tuple[int, ...], matcher: Matcher) -> Index:
    # Parsing makes many objects and no cycles, so each collection that it set off would be wasted.
    collecting = gc.isenabled()
    gc.disable()
    try:
        return Index(matcher.recordings(read_exchanges(read_document(path))))
    finally:
        if collecting:
            gc.enable()
