"""The text of a request, and what it says about the form of the reply."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate, islice
from typing import Any

from pytest_llmfault._explorer.playing_along.alternatives import one_of
from pytest_llmfault._explorer.playing_along.descriptions import options_in, value_described
from pytest_llmfault._explorer.playing_along.listed_tools import tools_listed_in
from pytest_llmfault._model.messages import Request
from pytest_llmfault._model.reply_rules import FREE_TEXT

ASKS = re.compile(
    r"\b(?:answer|respon[ds]e?|reply|output|return|say|write|print|give|provide|put|wrap|enclose"
    r"|think|explain|end|use|generate|convert|translate|list|format"
    r"|classify|categori[sz]e|label|choose|pick|select|decide|route|rate|score|grade)\b",
    re.IGNORECASE,
)
_SHOWS_FORM = re.compile(
    r"\b(?:format|form\b|template|structure|schema|shape|example|as follows|like (?:this|so)"
    r"|exactly|json|yaml|csv|(?:respond|reply|answer) (?:only )?(?:with|in|as|using)"
    r"|output|return|sections|headings|(?:response|result):$)",
    re.IGNORECASE,
)
_OFFERS_OPTIONS = re.compile(r"one of|(?:options|categories|labels):", re.IGNORECASE)
_POINTS_BELOW = re.compile(r"\b(?:one|which|following|these|options|categories)\b", re.IGNORECASE)
_FENCE = re.compile(r"\s*```\w*\s*")
_BETWEEN_MESSAGES = "\n\n\f\n\n"
_MOST_DEFINITIONS = 8  # that are read for one name
_DEFINED = re.compile(
    r"""\b(\w{1,40}+)["'`*>]{0,3}+"""
    r"""(?=:| ?\(| [-\u2013] | (?:is|must|should|can|field|key|tags?)\b)"""
)
_DEFINITION_END = re.compile(r"""\n|\. |["']\w+["']:|(?<=\))(?:,| and)|, ["'`]\w+["'`] ?\(""")
_SENTENCE = re.compile(r"(?:[^\n.?!]|[.?!](?=\S))++[.?!]?")
_BULLET = re.compile(
    r"""\s*(?:[-*•]|\w{1,2}[.)]) +["'`*]*([\w-]+(?: [\w-]+){0,2}?)["'`*]*(?:$|:| [-\u2013(])"""
)


class PromptText:
    """All the messages as one text. What a tool has returned is data, and is left out."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.messages = [message for message in request.messages if message.role != "tool"]
        contents = [message.content.replace("\r\n", "\n") for message in self.messages]
        self.text = _BETWEEN_MESSAGES.join(contents)
        self._ends = list(accumulate(len(text) + len(_BETWEEN_MESSAGES) for text in contents))
        self._values: dict[str, Any] = {}

    def role_at(self, position: int) -> str:
        return self.messages[bisect_right(self._ends, position)].role

    def introduction(self, position: int) -> str:
        """The last two lines before this position, within its message."""
        before = self.text[max(0, position - 300) : position].rpartition("\f")[2]
        lines = [line for line in before.split("\n") if line.strip() and not _FENCE.fullmatch(line)]
        return "\n".join(lines[-2:])

    def is_shown_as_form(self, position: int) -> bool:
        """Whether what begins here is a model for the reply, and not the data to work on."""
        is_own_turn = self.role_at(position) == "assistant"
        introduction = self.introduction(position)
        # In another language, a colon is the only sign that can be read.
        is_announced = introduction.endswith((":", "\uff1a")) and not self._is_english
        return is_own_turn or is_announced or bool(_SHOWS_FORM.search(introduction))

    @cached_property
    def _is_english(self) -> bool:
        return bool(self.instructions or re.search(r"(?i)\b(?:the|this|you|what|is)\b", self.text))

    def value_named(self, name: str) -> Any:
        """What the prompt says that a field of this name holds. By default that is free text."""
        if name not in self._values:
            values = map(self._value_defined_at, self._definitions.get(name.lower(), ()))
            self._values[name] = next((value for value in values if value != FREE_TEXT), FREE_TEXT)
        return self._values[name]

    def with_its_alternatives(self, word: str) -> list[str]:
        """The word, and the others of a list of options that holds it."""
        return [word, *next((each for each in self.option_lists if word in each), ())]

    @cached_property
    def instructions(self) -> list[re.Match[str]]:
        """The sentences that ask for something."""
        return [
            sentence
            for sentence in _SENTENCE.finditer(self.text)
            if ASKS.search(sentence[0]) or _OFFERS_OPTIONS.search(sentence[0])
            if self.role_at(sentence.start()) != "assistant"
        ]

    @cached_property
    def asks_for_json(self) -> bool:
        return any("json" in sentence[0].lower() for sentence in self.instructions)

    @cached_property
    def tools(self) -> dict[str, Any]:
        return tools_listed_in(self.text)

    @cached_property
    def option_lists(self) -> list[list[str]]:
        found = (
            options_in(sentence[0]) or self._options_below(sentence)
            for sentence in self.instructions
        )
        return list(islice(filter(None, found), 20))

    def _options_below(self, sentence: re.Match[str]) -> list[str]:
        if not _POINTS_BELOW.search(sentence[0]):
            return []
        return list(self._bullets_after(sentence.end()))

    def _bullets_after(self, position: int) -> Iterator[str]:
        for line in self.text[position : position + 3000].split("\n")[1:]:
            if bullet := _BULLET.match(line):
                yield bullet[1]
            elif line.strip():
                return

    @cached_property
    def _definitions(self) -> dict[str, list[int]]:
        """For each word, where the text goes on to explain it."""
        found: dict[str, list[int]] = defaultdict(list)
        for word in _DEFINED.finditer(self.text):
            if len(places := found[word[1].lower()]) < _MOST_DEFINITIONS:
                places.append(word.end())
        return found

    def _value_defined_at(self, position: int) -> Any:
        description = _DEFINITION_END.split(self.text[position : position + 400], maxsplit=1)[0]
        if re.match(r""": ?["'\[{]""", description) and self.text[position - 1] in "\"'":
            return FREE_TEXT  # This is a key in an example, and no explanation.
        if re.search(r"(?i)one of", description) and not options_in(description):
            return one_of(list(self._bullets_after(position)) or [FREE_TEXT])
        return value_described(description)
