"""Whether a result tells its caller that something is amiss, by anything beside its text."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Literal

from pytest_llmfault._analysis import Analysis
from pytest_llmfault._analysis.attempts import text_of, unstamped
from pytest_llmfault._analysis.provenance import Served, squeeze
from pytest_llmfault._model.markers import find_markers
from pytest_llmfault._model.values import Leaf, Member, Vector

Mark = Literal["marked", "maybe", "unmarked"]

# With no control to compare with, the field names that 0.1.0 knew still count, so that the tests
# which relied on them keep passing. They can only excuse a result or point to its text.
_TEXT = re.compile(r"(\w+_)?(text|content|answer|reply|output|summary)")
_FLAW = re.compile(
    r"partial|truncat|incomplete|cut.?off|interrupt|degraded|error|fail|filter|refus"
    r"|^length$|max_(output_)?tokens",
    re.IGNORECASE,
)
_SOUND = re.compile(r"(is_)?(complete|completed|whole|finished|done|final|ok|success)|\w+_reason")
_STATUS = re.compile(r"(\w+_)?(status|state|reason|tier|quality|type|kind|event)")


def mark_of(served: Served, analysis: Analysis) -> Mark:
    samples = analysis.samples(served.call)
    if not samples:
        return _by_names(served.call.snapshot.leaves)
    texts = _text_paths(samples) | _text_paths([served])
    own, usual = _fields(served, texts), [_fields(sample, texts) for sample in samples]
    marks = set()
    for path in own.keys() | usual[0].keys():
        values, healthy = own.get(path, set()), [fields.get(path, set()) for fields in usual]
        # An empty stream lacks the fields of its chunks, which is no sign.
        if values in healthy or (values < healthy[0] and is_blank(served, analysis)):
            continue
        marks.add(_difference(values, healthy))
    return "marked" if "marked" in marks else "maybe" if "maybe" in marks else "unmarked"


def _difference(values: set[Hashable], healthy: list[set[Hashable]]) -> Mark:
    kinds = set(map(type, values))
    if all(kinds != set(map(type, each)) for each in healthy):
        return "marked"  # a field has come, gone, or turned from None into a value
    if any(each != healthy[0] for each in healthy):
        return "unmarked"  # it varies from call to call, as an id does
    return "maybe" if kinds == {float} else "marked"  # a score, but as likely a cost or a duration


def _fields(served: Served, texts: set[str]) -> dict[str, set[Hashable]]:
    """The values beside the text. Those that merely echo the call or its replies are made alike."""
    call = served.call
    replies = [attempt.reply for attempt in call.attempts if attempt.reply]
    echoes: set[object] = {*served.arguments, *(reply.id for reply in replies)}
    sizes: set[object] = {len(served.result.text)}
    for group in (*([reply] for reply in replies), replies):
        used = [sum(each.usage.input_tokens for each in group)]
        used.append(sum(each.usage.output_tokens for each in group))
        text = "".join(each.text for each in group)
        sizes |= {*used, sum(used), len(text), len(text.split())}
    fields: dict[str, set[Hashable]] = defaultdict(set)
    for path, value in (*call.snapshot.leaves, Leaf(":status", call.snapshot.status)):
        if path in texts:
            continue
        if type(value) is int and value in sizes and value > 1:
            value = -1
        elif isinstance(value, str):
            value = "" if value in echoes else unstamped(value)
        fields[path].add(value)
    return fields


def _text_paths(results: Iterable[Served]) -> set[str]:
    """Where the results hold a reply."""
    paths = set()
    for served in results:
        replies = [squeeze(text_of(source)) for source in (*served.fresh, *served.reused)]
        for path, value in served.call.snapshot.leaves:
            text = squeeze(value) if isinstance(value, str) else ""
            is_reply = text and any(reply and (reply in text or text in reply) for reply in replies)
            if isinstance(value, Vector) or is_reply or find_markers(text):
                paths.add(path)
    return paths


def text_in(served: Served, analysis: Analysis) -> list[object] | None:
    """What the result has where the reply would be. None if that place is unknown."""
    leaves = served.call.snapshot.leaves
    if served.result.is_text or served.call.value is None:
        return list(served.result.pieces)
    if samples := analysis.samples(served.call):
        paths = _text_paths(samples)
        return [leaf.value for leaf in leaves if leaf.path in paths] if paths else None
    return [leaf.value for leaf in leaves if _TEXT.fullmatch(leaf.name)] or None


def is_blank(served: Served, analysis: Analysis) -> bool:
    found = text_in(served, analysis)
    return found is not None and not any(v.strip() if isinstance(v, str) else v for v in found)


def _by_names(leaves: Iterable[Leaf]) -> Mark:
    named = [(leaf.name, leaf.value) for leaf in leaves if leaf.path and ":" not in leaf.path]
    for name, value in named:
        if (_SOUND.fullmatch(name) and not value) or (_FLAW.search(name) and value):
            return "marked"
        is_status = _STATUS.fullmatch(name) or isinstance(value, Member)
        if is_status and isinstance(value, str) and _FLAW.search(value):
            return "marked"
    unknown = (v for name, v in named if not (_SOUND.fullmatch(name) or _FLAW.search(name)))
    return "maybe" if any(isinstance(value, bool | Member) for value in unknown) else "unmarked"
