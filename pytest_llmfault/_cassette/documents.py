"""From a YAML or JSON file to plain data."""

import base64
import json
import re
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml

from pytest_llmfault._cassette import limits
from pytest_llmfault._cassette.compression import GZIP_MAGIC, decompress
from pytest_llmfault._cassette.limits import Unusable

_Parser = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader
_TAG = "tag:yaml.org,2002:"
# The types that a plain scalar may have. JSON has no dates, so text that looks like one stays text.
_TYPED = {_TAG + name for name in ("null", "bool", "int", "float")}
_SCALARS = yaml.SafeLoader("")
# Git's conflict markers, at the start of a line. A reply may quote such markers, but there they are
# indented. Real markers inside a quoted string are valid YAML, so they are looked for before
# parsing.
_CONFLICT = re.compile(r"\n(<{7}|={7}|>{7})[ \r\n]")
_NO_KEY = object()
_LONGEST_NUMBER = 64  # Longer scalars are text, which saves resolving their type.
_NODE_BYTES = 32  # The size that a value counts for, in addition to its text.


def read_document(path: Path) -> Any:
    text = _read_text(path)
    if not text.strip():
        raise Unusable("is empty. Delete it and record it again")
    if text.startswith("version https://git-lfs"):
        raise Unusable("is a Git LFS pointer. Fetch its content with `git lfs pull`")
    if conflict := _CONFLICT.search(f"\n{text}"):
        line = text.count("\n", 0, conflict.start()) + 1
        raise Unusable(f"has the marks of a merge conflict at line {line}. Resolve it")
    try:
        document = json.loads(text)
    except ValueError as error:
        if ".json" in path.suffixes:
            raise Unusable(f"is cut off, or is not valid JSON: {error}") from None
        return _parse_yaml(text)
    _measure(document, {})
    return document


def _read_text(path: Path) -> str:
    if not path.is_file():
        raise Unusable("is not a file")
    if path.stat().st_size > limits.MAX_BYTES:
        raise limits.too_large()
    data = path.read_bytes()
    if data.startswith(GZIP_MAGIC):
        data = decompress(data, "gzip", limits.MAX_BYTES)
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise Unusable(f"is not UTF-8 text (see line {line})") from None


def _parse_yaml(text: str) -> Any:
    try:
        document = _build(_Parser(text))
    except (yaml.YAMLError, ValueError) as error:
        cause = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        raise Unusable(f"is cut off, or is not valid YAML: {cause}") from None
    # A file that is cut between two interactions is still valid YAML. The missing last line is the
    # only way to tell.
    if isinstance(document, dict) and "interactions" in document and "version" not in document:
        raise Unusable(
            "looks cut off: it lacks the line `version: 1`, with which vcrpy ends a file. "
            "If it is whole, add that line"
        )
    return document


@dataclass(slots=True)
class _Collection:
    """A mapping or sequence whose end has not come yet."""

    items: Any
    start: Any = None
    key: Any = _NO_KEY

    def add(self, value: Any, event: Any) -> None:
        if isinstance(self.items, list):
            self.items.append(value)
        elif self.key is _NO_KEY:
            if isinstance(value, (list, dict)):
                raise _invalid("a key that is not text", event)
            if value in self.items:
                raise _invalid(f"the key {value!r} a second time", event)
            self.key = value
        else:
            self.items[self.key], self.key = value, _NO_KEY

    def close(self) -> Any:
        items = self.items
        if isinstance(items, list):
            # A call on one string, such as multidict's istr("Accept"), stands for that string.
            is_call = self.start.tag and self.start.tag.startswith(_TAG + "python/object/")
            return items[0] if is_call and len(items) == 1 else items
        if "<<" in items:
            merged = items["<<"] if isinstance(items["<<"], list) else [items["<<"]]
            if all(isinstance(base, dict) for base in merged):
                del items["<<"]
                for base in merged:
                    items = base | items
        return items


def _build(parser: Any) -> Any:
    """Assembles the parser's events.

    `yaml.load` takes several times as long, and its C composer recurses without a limit, so that
    a deeply nested file kills the process. Nor is there any way here for a tag to run code.
    """
    stack = [_Collection([])]
    anchors: dict[str, Any] = {}
    sizes: dict[int, tuple[int, int, Any]] = {}
    aliased = 0
    for event in iter(parser.get_event, None):
        kind = type(event)
        if kind is yaml.ScalarEvent:
            value, anchor = _scalar(event), event.anchor
        elif kind is yaml.MappingStartEvent or kind is yaml.SequenceStartEvent:
            if len(stack) > limits.MAX_DEPTH:
                raise limits.too_deep()
            stack.append(_Collection({} if kind is yaml.MappingStartEvent else [], event))
            continue
        elif kind is yaml.MappingEndEvent or kind is yaml.SequenceEndEvent:
            collection = stack.pop()
            value, anchor = collection.close(), collection.start.anchor
        elif kind is yaml.AliasEvent:
            value, anchor = _anchored(anchors, event), None
            aliased += _measure(value, sizes, len(stack) - 1)[0]
            if aliased > limits.MAX_BYTES:
                raise limits.too_large(" once its YAML aliases are expanded")
        else:
            continue
        if anchor:
            anchors[anchor] = value
        stack[-1].add(value, event)
    return _only([document for document in stack[0].items if document is not None])


def _only(documents: list[Any]) -> Any:
    if len(documents) != 1:
        raise Unusable(f"holds {len(documents)} YAML documents, where a cassette is one")
    return documents[0]


def _anchored(anchors: dict[str, Any], event: Any) -> Any:
    if event.anchor not in anchors:
        raise _invalid(f"an undefined or circular alias *{event.anchor}", event)
    return anchors[event.anchor]


def _scalar(event: Any) -> Any:
    tag, text = event.tag, event.value
    if tag is None:
        return _plain(text) if event.implicit[0] and len(text) < _LONGEST_NUMBER else text
    if tag in (_TAG + "binary", _TAG + "python/bytes"):
        try:
            return base64.b64decode(text)
        except ValueError:
            raise _invalid("broken !!binary data", event) from None
    return _plain(text) if tag in _TYPED else text


@lru_cache(maxsize=1024)
def _plain(text: str) -> Any:
    tag = _SCALARS.resolve(yaml.ScalarNode, text, (True, False))
    if tag not in _TYPED:
        return text
    return _SCALARS.yaml_constructors[tag](_SCALARS, yaml.ScalarNode(tag, text))


def _invalid(what: str, event: Any) -> ValueError:
    return ValueError(f"found {what} at line {event.start_mark.line + 1}")


def _measure(value: Any, known: dict[int, tuple[int, int, Any]], depth: int = 0) -> tuple[int, int]:
    """The size and the height of `value` with aliases expanded. Refuses too deep a nesting."""
    if not isinstance(value, dict | list):
        return _NODE_BYTES + (len(value) if isinstance(value, str | bytes) else 0), 0
    if id(value) not in known:
        size, height = _NODE_BYTES, 0
        children = (*value, *value.values()) if isinstance(value, dict) else value
        for child in children:
            child_size, child_height = _measure(child, known, depth + 1)
            size, height = size + child_size, max(height, child_height)
        known[id(value)] = size, height + 1, value  # Holding the value keeps its id unique.
    size, height, _ = known[id(value)]
    if depth + height > limits.MAX_DEPTH:
        raise limits.too_deep()
    return size, height
