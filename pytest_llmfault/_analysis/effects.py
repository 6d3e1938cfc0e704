"""Effects, and when one repeats another. `Once`, `Tools(once=)` and `Resume` share this answer.

An effect is work that a dependency did: a write to a service, a run of a tool, or a model's reply.
Each spec chooses which effects must not repeat, and within which calls.
"""

import json
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, pairwise
from typing import Generic, NamedTuple, TypeVar

from pytest_llmfault._analysis import Analysis, cached
from pytest_llmfault._analysis.attempts import (
    conversation_of,
    destination_of,
    end_of,
    system_prompt_of,
    text_of,
)
from pytest_llmfault._analysis.results import repeats_an_item
from pytest_llmfault._analysis.tools import ToolUse, agent_runs, tool_calls_of
from pytest_llmfault._model.events import Attempt, Event, ToolRun
from pytest_llmfault._model.findings import Level
from pytest_llmfault._model.services import ServiceRequest
from pytest_llmfault._model.stamps import differ_only_by_the_clock
from pytest_llmfault._model.targets import Dependency
from pytest_llmfault._wire.services import payload_of

E = TypeVar("E", bound=Event, covariant=True)


@dataclass(frozen=True, eq=False)
class SideEffect(Generic[E]):
    """What an event asked a dependency to do."""

    event: E
    action: Hashable  # the model, the tool, or the service with the request's method and path
    content: str  # the conversation, the arguments, or the query and the body
    key_field: str = ""  # the field with the idempotency key, which `content` leaves out


class Repeat(NamedTuple, Generic[E]):
    """`again` did what `first` had done."""

    first: E
    again: E
    # False: they differ in an id, and only a healthy call could show that it names no record.
    is_certain: bool

    @property
    def level(self) -> Level:
        return "error" if self.is_certain else "warning"

    def with_doubt(self, observed: str) -> str:
        """A finding's `observed`, with the doubt if there is one."""
        if self.is_certain:
            return observed
        return (
            f"{observed}, unless the id in which they differ names another record. A healthy call"
            " inside `with llmfault.control():` would settle that"
        )


def effect_of_request(attempt: Attempt, key_field: str = "") -> SideEffect[Attempt]:
    request = attempt.request
    if not isinstance(request, ServiceRequest):
        question = system_prompt_of(attempt), conversation_of(attempt)
        return SideEffect(attempt, destination_of(attempt), repr(question))
    body = request.body
    if isinstance(body, bytes):
        body = payload_of("", request.headers, body)
    parts = [_without(part, key_field) for part in (request.query, body)]
    content = json.dumps(parts, sort_keys=True, ensure_ascii=False)
    return SideEffect(attempt, (attempt.target, request.line), content, key_field)


def _without(part: object, name: str) -> object:
    if isinstance(part, Mapping):
        return {key: value for key, value in part.items() if key != name}
    return part


def effect_of_run(run: ToolRun, use: ToolUse) -> SideEffect[ToolRun]:
    return SideEffect(run, run.target, use.arguments)


def find_repeats(effects: Iterable[SideEffect[E]], analysis: Analysis) -> Iterator[Repeat[E]]:
    """Pairs each effect that is a repeat with the earliest effect that it repeats."""
    for alike in _group_alike(effects, analysis).values():
        # An application that goes on to another id after a success is working through records.
        is_batch = any(
            earlier.event.outcome == "ok" and _have_other_ids(earlier, later, analysis)
            for earlier, later in pairwise(alike)
        )
        for index, later in enumerate(alike[1:], start=1):
            repeated = (first for first in alike[:index] if is_repeat(first, later, analysis))
            if first := next(repeated, None):
                yield Repeat(first.event, later.event, is_certain=True)
            elif not is_batch and _may_be_retry(alike[index - 1], later, analysis):
                yield Repeat(alike[index - 1].event, later.event, is_certain=False)


def is_repeat(first: SideEffect[Event], later: SideEffect[Event], analysis: Analysis) -> bool:
    """Whether `later` certainly does again what `first` did."""
    if first.action != later.action:
        return False
    if first.content == later.content:
        return True
    if _likeness(analysis, first) != _likeness(analysis, later):
        return False
    # They differ in a time or an id. Either may be made anew for each try, or name a record.
    is_one = _is_one_when_healthy(first, later, analysis)
    if _have_other_ids(first, later, analysis):
        return bool(is_one) and not _names_another_record(first, later, analysis)
    return _is_second_try(first.event, later.event) if is_one is None else is_one


@cached
def _likeness(analysis: Analysis, effect: SideEffect[Event]) -> Hashable:
    """Equal for two effects that differ in nothing but noise."""
    return effect.action, analysis.noise.removed_from(effect.content)


def _group_alike(
    effects: Iterable[SideEffect[E]], analysis: Analysis
) -> dict[Hashable, list[SideEffect[E]]]:
    groups = defaultdict(list)
    for effect in sorted(effects, key=lambda effect: effect.event.start_order):
        groups[_likeness(analysis, effect)].append(effect)
    return groups


@cached
def _ids_in(analysis: Analysis, effect: SideEffect[Event]) -> list[str]:
    """The times and ids in the content. Any in an idempotency key are left out with the key."""
    return [value for value in analysis.noise.ids_of(effect.event) if value in effect.content]


def _have_other_ids(
    earlier: SideEffect[Event], later: SideEffect[Event], analysis: Analysis
) -> bool:
    """Whether two like effects differ in more than the time at which each began."""
    before, after = _ids_in(analysis, earlier), _ids_in(analysis, later)
    elapsed = later.event.started - earlier.event.started
    return not differ_only_by_the_clock(before, after, elapsed)


def _names_another_record(
    first: SideEffect[Event], later: SideEffect[Event], analysis: Analysis
) -> bool:
    """Whether they differ in an id that the application did not make, such as a model's."""
    if analysis.noise.names_another_record(first.event, later.event):
        return True
    new_ids = set(_ids_in(analysis, later)).difference(_ids_in(analysis, first))
    replies = _replies_by_call(analysis)[later.event.call]
    return any(value in reply for value in new_ids for reply in replies)


def _is_second_try(first: Event, later: Event) -> bool:
    """Whether `first` had failed or been left behind, or `later` came after a restart."""
    was_left_behind = first.started < later.started < end_of(first).time
    return first.outcome != "ok" or was_left_behind or first.call != later.call


def _may_be_retry(first: SideEffect[Event], later: SideEffect[Event], analysis: Analysis) -> bool:
    """Whether only the timing can tell, and is that of a retry with a new id."""
    if first.event.outcome == "ok" or _is_one_when_healthy(first, later, analysis) is not None:
        return False
    if _names_another_record(first, later, analysis):
        return False
    # A retry follows a pause that the failure caused. A paced batch pauses after a success too.
    pause = later.event.started - end_of(first.event).time
    next_pause = analysis.moved_on(later.event).time - end_of(later.event).time
    is_paced = later.event.outcome == "ok" and abs(next_pause - pause) <= analysis.tolerance
    return pause > analysis.instant and not is_paced


def _is_one_when_healthy(
    first: SideEffect[Event], later: SideEffect[Event], analysis: Analysis
) -> bool | None:
    """Whether a healthy call has one effect in the place of two like ones. None if unknown."""
    call = analysis.call_of(later.event)
    if call is None:
        return None
    if repeats_an_item(call) and not analysis.control.counterpart(call):
        return False
    dependency, target = later.event.dependency, later.event.target
    healthy = _healthy_effects(analysis, call.number, dependency, target, later.key_field)
    if not healthy:
        return None
    # The healthy call may have had other inputs, and then any of its effects may be the one.
    likeness = _likeness(analysis, later)
    groups = [healthy[likeness]] if likeness in healthy else healthy.values()
    if _have_other_ids(first, later, analysis):
        return all(len(group) == 1 for group in groups)
    # A batch of records with an id each does not show that one record is written twice.
    pairs = (pair for group in groups for pair in combinations(group, 2))
    return all(_have_other_ids(*pair, analysis) for pair in pairs)


@cached
def _replies_by_call(analysis: Analysis) -> Mapping[int | None, list[str]]:
    """The text of each reply, and the arguments of each tool call in it."""
    replies: dict[int | None, list[str]] = defaultdict(list)
    for attempt in analysis.record.all_attempts:
        arguments = (str(tool_call.arguments) for tool_call in tool_calls_of(attempt))
        replies[attempt.call] += text_of(attempt), *arguments
    return replies


@cached
def _healthy_effects(
    analysis: Analysis, call_number: int, dependency: Dependency, target: str, key_field: str
) -> Mapping[Hashable, Sequence[SideEffect[Event]]]:
    """The effects on `target`, grouped by likeness, of the most similar healthy call with any."""
    healthy = analysis.healthy
    for sample in analysis.control.samples(analysis.calls[call_number], dependency):
        # After a fault, even a call that meets none may be finishing another call's work.
        if healthy.trouble_before(sample.end_order):
            continue
        effects = _effects_by_call(healthy, key_field).get(sample.number, [])
        if on_target := [effect for effect in effects if effect.event.target == target]:
            return _group_alike(on_target, analysis)
    return {}


@cached
def _effects_by_call(
    analysis: Analysis, key_field: str
) -> dict[int | None, list[SideEffect[Event]]]:
    effects: list[SideEffect[Event]] = [
        effect_of_request(attempt, key_field) for attempt in analysis.record.all_attempts
    ]
    for agent_run in agent_runs(analysis):
        effects += (effect_of_run(run, use) for use in agent_run.uses for run in use.runs)
    by_call = defaultdict(list)
    for effect in effects:
        by_call[effect.event.call].append(effect)
    return by_call
