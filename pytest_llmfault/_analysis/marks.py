"""Whether a result tells its caller that something is amiss, by anything beside its text."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any, Literal

from pytest_llmfault._analysis import Analysis
from pytest_llmfault._analysis.attempts import text_of
from pytest_llmfault._analysis.commands import is_command, output_of
from pytest_llmfault._analysis.noise import Noise
from pytest_llmfault._analysis.provenance import TracedResult, squeeze
from pytest_llmfault._model.events import Call
from pytest_llmfault._model.values import ClassName, Leaf, Member

Mark = Literal["marked", "maybe", "unmarked"]


def is_readable(traced: TracedResult, analysis: Analysis) -> bool:
    """Whether it is known where the result holds its reply. Only a control or `answer=` can say."""
    is_plain = traced.result.is_text or traced.call.snapshot.is_none
    return is_plain or bool(analysis.samples(traced.call))


def mark_of(traced: TracedResult, analysis: Analysis) -> Mark:
    if _has_new_flag(traced, analysis):
        return "marked"
    if is_command(traced.call):
        return "marked" if has_printed_a_notice(traced, analysis) else "unmarked"
    samples = analysis.samples(traced.call)
    if not samples:
        return _without_control(traced, analysis.noise)
    texts = text_paths(samples) | text_paths([traced])
    own = _fields(traced, texts, analysis.noise)
    usual = [_fields(sample, texts, analysis.noise) for sample in samples]
    marks = set()
    for path in own.keys() | usual[0].keys():
        values, healthy = own.get(path, set()), [fields.get(path, set()) for fields in usual]
        # An empty stream lacks the fields of its chunks, which is no sign.
        if values in healthy or (values < healthy[0] and is_blank(traced, analysis)):
            continue
        marks.add(_difference(values, healthy))
    return "marked" if "marked" in marks else "maybe" if "maybe" in marks else "unmarked"


def has_printed_a_notice(traced: TracedResult, analysis: Analysis) -> bool:
    """Whether a command printed a line beside its answer that no healthy call prints."""
    if not is_command(traced.call):
        return False
    # Where the answer is on standard output, the rules look for a notice in the answer itself.
    has_printed_answer = traced.result.pieces == (output_of(traced.call),)

    def lines_of(call: Call[Any]) -> set[str]:
        replies = sorted((text_of(attempt).strip() for attempt in call.attempts), key=len)
        lines: set[str] = set()
        for path, text in call.snapshot.leaves:
            if isinstance(text, str) and not (path == "stdout" and has_printed_answer):
                for reply in reversed(replies):
                    text = text.replace(reply, "")
                lines.update(map(squeeze, analysis.noise.removed_from(text, path).splitlines()))
        return lines - {""}

    usual = (line for sample in analysis.samples(traced.call) for line in lines_of(sample.call))
    return bool(lines_of(traced.call).difference(usual))


def _has_new_flag(traced: TracedResult, analysis: Analysis) -> bool:
    """Whether the call left a flag on the application's objects that no call of the control did."""
    call = traced.call
    if not call.snapshot.flags:
        return False

    def without_noise(flag: Leaf) -> Leaf:
        path, value = flag
        return Leaf(path, analysis.noise.removed_from(str(value), path))

    alike = (each for each in analysis.control.record.calls if each.definition == call.definition)
    usual = {without_noise(flag) for each in alike for flag in each.snapshot.flags}
    replies = [attempt.reply for attempt in call.attempts if attempt.reply]
    # The result's own strings are compared field by field, and a reply or its id tells nothing.
    texts = (*call.snapshot.strings, *(reply.text for reply in replies))
    echoes = {"", *map(str.strip, texts), *(reply.id for reply in replies)}
    return any(
        without_noise(flag) not in usual
        for flag in call.snapshot.flags
        if not isinstance(flag.value, str) or flag.value.strip() not in echoes
    )


def _without_control(traced: TracedResult, noise: Noise) -> Mark:
    """Goes by the types of the values, since nothing shows what they are in a healthy call."""
    values = [leaf.value for leaf in traced.call.snapshot.leaves]
    if any(isinstance(value, ClassName) and value.is_exception for value in values):
        return "marked"
    if not traced.result.is_text:
        return "unmarked"  # as far as can be told of a result that is not readable
    has_flag = any(isinstance(value, bool | Member) for value in values)
    # The events of a stream may differ in their type, and the last one may report an error.
    fields = _fields(traced, text_paths([traced]), noise)
    varies = any(len(values) > 1 for values in fields.values())
    return "maybe" if has_flag or varies else "unmarked"


def _difference(values: set[Hashable], healthy: list[set[Hashable]]) -> Mark:
    kinds = set(map(type, values))
    if all(kinds != set(map(type, each)) for each in healthy):
        return "marked"  # a field has come, gone, or turned from None into a value
    if any(each != healthy[0] for each in healthy):
        return "unmarked"  # it varies from call to call, as an id does
    return "maybe" if kinds == {float} else "marked"  # a score, but as likely a cost or a duration


def _fields(traced: TracedResult, texts: set[str], noise: Noise) -> dict[str, set[Hashable]]:
    """The values beside the text. Noise, and echoes of the call or its replies, are made alike."""
    call = traced.call
    replies = [attempt.reply for attempt in call.attempts if attempt.reply]
    echoes: set[object] = {*traced.arguments, *(reply.id for reply in replies)}
    sizes: set[object] = {len(traced.result.text)}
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
            value = "" if value in echoes else noise.removed_from(value, path)
        elif isinstance(value, int | float) and not noise.removed_from(str(value), path):
            value = type(value)(-1)
        fields[path].add(value)
    return fields


def text_paths(results: Iterable[TracedResult]) -> set[str]:
    """Where the results hold a reply."""
    return {path for traced in results for path in traced.text_paths}


def text_in(traced: TracedResult, analysis: Analysis) -> list[object] | None:
    """What the result has where the reply would be. In one that is not readable, that is anywhere.

    None if the control's results hold no reply either.
    """
    if traced.result.is_text or traced.call.snapshot.is_none:
        return list(traced.result.pieces)
    leaves = traced.call.snapshot.leaves
    if samples := analysis.samples(traced.call):
        paths = text_paths(samples)
        return [leaf.value for leaf in leaves if leaf.path in paths] if paths else None
    return [leaf.value for leaf in leaves]


def is_blank(traced: TracedResult, analysis: Analysis) -> bool:
    """Whether the result is known to have nothing where the reply would be."""
    found = text_in(traced, analysis)
    return is_readable(traced, analysis) and found is not None and all(map(_is_nothing, found))


def may_be_blank(traced: TracedResult, analysis: Analysis) -> bool:
    if is_readable(traced, analysis):
        return is_blank(traced, analysis)
    return any(_is_nothing(leaf.value) for leaf in traced.call.snapshot.leaves)


def _is_nothing(value: object) -> bool:
    return not value.strip() if isinstance(value, str) else value is None
