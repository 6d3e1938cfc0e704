"""Sorts requests into kinds, and writes the patterns that tell the kinds apart.

A stage is a place in the code, but a reproduction must find it again after a fix has moved that
code. So a made-up reply is tied to words of the request. A queue may also send several kinds of
request from one stage.
"""

import re
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from pytest_llmfault._model.events import Attempt
from pytest_llmfault._model.markers import without_markers
from pytest_llmfault._model.reply_rules import ReplyRules, RuleReply, searchable_text
from pytest_llmfault._model.stages import stage_of

# Words with no digit, and nothing between them that a regular expression would have to escape.
_PHRASE = re.compile(r"[^\W\d]{1,40}(?:[ ,'-]{1,2}[^\W\d]{1,40}){0,6}")
_SHORTEST_PHRASE = 4
_MOST_PHRASES = 400
_MOST_SAMPLES = 8
_OUR_WORDS = re.compile(r"Simulated reply|goes on|and on|and ends|simulated")


@dataclass(eq=False)
class RequestKind:
    """Requests that one stage makes from one template, and that can take the same reply."""

    form: Hashable  # the stage, the tools and the schema
    ends: tuple[str, str]  # the first and the last phrase of the first message
    phrases: list[str]  # those that every request so far has held
    samples: list[str] = field(default_factory=list)  # the texts of a few requests

    def takes(self, form: Hashable, ends: tuple[str, str]) -> bool:
        """A template has the same words at its start or at its end."""
        return form == self.form and (ends[0] == self.ends[0] or ends[1] == self.ends[1])

    def holds(self, phrase: str) -> bool:
        return any(phrase in sample for sample in self.samples)


# The replies that are made up for each kind. The others get the usual simulated reply.
ChosenReplies = Mapping[RequestKind, tuple[RuleReply, ...]]


class RequestKinds:
    def __init__(self) -> None:
        self._kinds: list[RequestKind] = []

    def of(self, attempt: Attempt, prompt: str) -> RequestKind:
        """The kind of a request that a call with this prompt has sent. It may be a new one."""
        request = attempt.request
        form = stage_of(attempt), *request.tools, request.required_tools, repr(request.schema)
        opening = _phrases(request.messages[0].content, prompt) if request.messages else []
        ends = (opening[0], opening[-1]) if opening else ("", "")
        text = searchable_text(request)
        kind = next((each for each in self._kinds if each.takes(form, ends)), None)
        if kind is None:
            kind = RequestKind(form, ends, _some(_phrases(text, prompt)))
            self._kinds.append(kind)
        elif text not in kind.samples:
            kind.phrases = [phrase for phrase in kind.phrases if phrase in text]
        if text not in kind.samples and len(kind.samples) < _MOST_SAMPLES:
            kind.samples.append(text)
        return kind

    def pattern_of(self, kind: RequestKind) -> str:
        """The first of its phrases that the fewest other kinds hold. A bare prompt has none."""
        # A single word is more likely to turn up in a request that has not been seen.
        return min(
            kind.phrases, key=lambda each: (self._holders(each), " " not in each), default=""
        )

    def is_shadowed(self, kind: RequestKind) -> bool:
        """Whether no pattern tells it from an earlier kind, whose replies it then shares."""
        pattern, earlier = self.pattern_of(kind), self._kinds[: self._kinds.index(kind)]
        return any(each.holds(pattern) and kind.holds(self.pattern_of(each)) for each in earlier)

    def rules_for(self, chosen: ChosenReplies) -> ReplyRules:
        """A kind whose requests another's pattern would catch gets an earlier rule of its own."""
        if not chosen:
            return ()
        patterns = {kind: self.pattern_of(kind) for kind in self._kinds}
        ruled = [
            kind
            for kind in self._kinds
            if kind in chosen
            or (any(kind.holds(patterns[each]) for each in chosen) and not self.is_shadowed(kind))
        ]
        ruled.sort(key=lambda kind: self._holders(patterns[kind]))
        rules = [(patterns[kind], chosen.get(kind, (None,))) for kind in ruled]
        while rules and rules[-1][1] == (None,):
            rules.pop()
        return tuple(rules)

    def _holders(self, phrase: str) -> int:
        return sum(kind.holds(phrase) for kind in self._kinds)


def _phrases(text: str, prompt: str) -> list[str]:
    """The runs of words in a text, apart from the prompt and from our own replies."""
    if words := re.findall(r"\w+", prompt):
        text = re.sub(r"\W+".join(words), "\n", text, flags=re.IGNORECASE)
    text = _OUR_WORDS.sub("\n", without_markers(text, "\n"))
    return [each for each in _PHRASE.findall(text) if len(each) >= _SHORTEST_PHRASE]


def _some(phrases: list[str]) -> list[str]:
    """Instructions stand at the start or the end, around whatever a request is about."""
    distinct = list(dict.fromkeys(phrases))
    half = _MOST_PHRASES // 2
    return distinct if len(distinct) <= _MOST_PHRASES else distinct[:half] + distinct[-half:]
