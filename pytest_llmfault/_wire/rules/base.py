"""What a rule on requests is, and the parts from which most are built."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from pytest_llmfault._model.events import Attempt
from pytest_llmfault._model.messages import Request
from pytest_llmfault._wire.dialects import Wording
from pytest_llmfault._wire.documents import Json, as_object, as_objects, as_text
from pytest_llmfault._wire.models import maker_of

# The values that the provider's message quotes. "turn" is the index of the turn at fault.
Facts = Mapping[str, object]
Check = Callable[["Sent"], Iterable[Facts]]
EvidenceGrade = Literal["recorded", "documented", "reported"]

_NAME = re.compile(r"[a-zA-Z0-9_-]+")
# No tokenizer packs more characters than this into a token of ordinary text.
_MOST_CHARACTERS_PER_TOKEN = 8


@dataclass(frozen=True)
class RequestRule:
    condition: str
    check: Check
    wording: Wording | str  # A string is a key of the dialect's wordings.
    evidence: EvidenceGrade
    providers: Collection[str] | None  # None is every host but a local server's.
    models: Collection[str] | None = None  # Base names. None is every model.
    # The kind of fault that the refusal counts as. If that kind is not permanent, the request is
    # over a limit, and is not reported as malformed.
    kind: str = "bad_request"
    is_orphan: bool = False


@dataclass
class Sent:
    """A request as the rules see it."""

    request: Request
    turns: list[Json]  # As they were sent, with {} in place of anything but an object.
    # The index of the first turn to check: 0, or the start of a reply. The turns before it were
    # accepted in an earlier request.
    start: int
    is_official: bool  # The host is the provider's own, not a gateway that the user mapped to it.
    issuer: Callable[[object], Attempt | None]  # Finds the attempt whose reply had this id.
    parts_key: str

    def __post_init__(self) -> None:
        self.new_turns = list(enumerate(self.turns[self.start :], self.start))
        self.new_parts = [
            (index, position, part)
            for index, turn in self.new_turns
            for position, part in enumerate(as_objects(turn.get(self.parts_key)))
        ]
        self.tools = as_objects(self.body.get("tools"))

    @property
    def body(self) -> Mapping[str, Any]:
        return self.request.body

    @cached_property
    def new_runs(self) -> list[tuple[int, str, list[Json]]]:
        """Adjacent turns of one role, joined: the first's index, the role and all their parts."""
        runs: list[tuple[int, str, list[Json]]] = []
        for index, turn in self.new_turns:
            role, content = as_text(turn.get("role")), turn.get(self.parts_key)
            if not runs or runs[-1][1] != role:
                runs.append((index, role, []))
            runs[-1][2].extend([{"text": content}] if as_text(content) else as_objects(content))
        return runs


def body_where(is_wrong: Callable[[Mapping[str, Any]], object]) -> Check:
    return lambda sent: [{}] if is_wrong(sent.body) else []


def request_where(is_wrong: Callable[[Request], object]) -> Check:
    return lambda sent: [{}] if is_wrong(sent.request) else []


def any_field(*names: str) -> Check:
    return lambda sent: [
        {"field": name} for name in names if sent.request.body.get(name) is not None
    ]


def turn_where(is_wrong: Callable[[Json], object]) -> Check:
    return lambda sent: (
        {"turn": index, "role": turn.get("role")}
        for index, turn in sent.new_turns
        if is_wrong(turn)
    )


def turn_with_field(*names: str) -> Check:
    return lambda sent: (
        {"turn": index, "field": name}
        for index, turn in sent.new_turns
        for name in names
        if turn.get(name) is not None
    )


def last_turn_where(is_wrong: Callable[[Json], object]) -> Check:
    def check(sent: Sent) -> Iterator[Facts]:
        if sent.new_turns:
            index, turn = sent.new_turns[-1]
            if is_wrong(turn):
                yield {"turn": index}

    return check


def part_where(is_wrong: Callable[[Json], object]) -> Check:
    return lambda sent: (
        {"turn": index, "part": position, "type": part.get("type")}
        for index, position, part in sent.new_parts
        if is_wrong(part)
    )


def tool_where(is_wrong: Callable[[Json], object]) -> Check:
    return lambda sent: ({"tool": index} for index, tool in enumerate(sent.tools) if is_wrong(tool))


def foreign_model(sent: Sent) -> Iterator[Facts]:
    if sent.is_official and maker_of(sent.request.model) not in (None, sent.request.provider):
        yield {}


def field(holder: Mapping[str, Any], name: str, inner: str) -> Any:
    return as_object(holder.get(name)).get(inner)


def is_bad_name(value: object) -> bool:
    return isinstance(value, str) and not _NAME.fullmatch(value)


def fewest_tokens(text: str) -> int:
    """A lower bound. The usual estimate may be too high, which would refuse a good request."""
    return max(len(text.split()), len(text) // _MOST_CHARACTERS_PER_TOKEN)
