"""The control: the same calls with no fault, which show what the application means to do."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from functools import cached_property
from itertools import pairwise, product
from math import inf
from typing import Any, NamedTuple

from pytest_llmfault._analysis.attempts import (
    Destination,
    destination_of,
    is_embedding,
    is_trouble,
    last_prompt_of,
    system_prompt_of,
)
from pytest_llmfault._analysis.noise import Noise
from pytest_llmfault._analysis.results import (
    has_failed,
    repeats_an_item,
    text_arguments,
    was_aborted,
)
from pytest_llmfault._model.code import Site
from pytest_llmfault._model.events import Attempt, Call, Record
from pytest_llmfault._model.markers import without_markers
from pytest_llmfault._model.targets import Dependency

# Later turns may add a stage, such as a summary. A fleet's further calls add nothing.
_MOST_SAMPLES = 32


class Stage(NamedTuple):
    """One job that a healthy call gives to a model, such as classifying or answering."""

    is_embedding: bool
    system: str
    question: str
    destination: Destination
    site: Site | None

    def likeness(self, other: "Stage") -> tuple[int, bool, bool]:
        """The wording counts most, because a fallback keeps that and changes the model."""
        wording = [self.system == other.system, self.question == other.question].count(True)
        return wording, self.destination == other.destination, self.site == other.site


class _StageFinder:
    """A call that works on a thousand parts at once has a thousand stages, so they are indexed."""

    def __init__(self, stages: Iterable[Stage]) -> None:
        # None in a key stands for any wording.
        self._by_wording: dict[tuple[bool, str | None, str | None], list[Stage]] = defaultdict(list)
        for stage in stages:
            for system, question in product((stage.system, None), (stage.question, None)):
                self._by_wording[stage.is_embedding, system, question].append(stage)

    def likest(self, own: Stage) -> Stage | None:
        """None if no single stage is more like `own` than all the others."""

        def worded(system: str | None, question: str | None) -> list[Stage]:
            return self._by_wording.get((own.is_embedding, system, question), [])

        stages = (
            worded(own.system, own.question)
            or worded(own.system, None) + worded(None, own.question)
            or worded(None, None)
        )
        likenesses = list(map(own.likeness, stages))
        best = max(likenesses, default=None)
        return stages[likenesses.index(best)] if best and likenesses.count(best) == 1 else None


class Control:
    """The record's own control if it has one. Otherwise its healthy calls serve."""

    def __init__(self, record: Record) -> None:
        self._judged = record
        self.is_exact = record.control is not None
        self.record = record.control or record
        self.noise = Noise(record)
        self._ranked: dict[Hashable, list[Call[Any]]] = {}
        self._stages: dict[Hashable, dict[Stage, list[Attempt]]] = {}
        self._finders: dict[Hashable, _StageFinder] = {}
        self._templates: dict[Hashable, str] = {}
        self._sent_once: dict[Hashable, bool] = {}

    @cached_property
    def calls(self) -> list[Call[Any]]:
        """The healthy calls that asked a model."""
        return [call for call in self._healthy_calls if "model" in self._answered_by(call)]

    @cached_property
    def _healthy_calls(self) -> list[Call[Any]]:
        troubled = {event.call for event in self.record.events if is_trouble(event)}
        return [
            call
            for call in self.record.calls
            if call.number not in troubled and not has_failed(call) and not was_aborted(call)
        ]

    def _answered_by(self, call: Call[Any]) -> set[Dependency]:
        return {event.dependency for event in self.record.events_of(call) if event.outcome == "ok"}

    @cached_property
    def _first_trouble(self) -> float:
        """From here on, a call that meets no fault may still be degraded, as by an open breaker."""
        return min((a.start_order for a in self.record.all_attempts if is_trouble(a)), default=inf)

    @cached_property
    def _samples(self) -> dict[Hashable, list[Call[Any]]]:
        early: dict[Hashable, list[Call[Any]]] = defaultdict(list)
        late: dict[Hashable, list[Call[Any]]] = defaultdict(list)
        for call in self._healthy_calls:
            samples = early if call.end_order < self._first_trouble else late
            for dependency in self._answered_by(call):
                samples[call.name, dependency].append(call)
        return {key: calls[:_MOST_SAMPLES] for key, calls in (late | early).items()}

    def samples(self, call: Call[Any], dependency: Dependency = "model") -> list[Call[Any]]:
        """Healthy calls of the same function that used `dependency`, the most similar first."""
        if (key := (call.number, dependency)) not in self._ranked:
            same, arguments = self.counterpart(call), text_arguments(call)
            self._ranked[key] = sorted(
                self._samples.get((call.name, dependency), []),
                key=lambda sample: (sample is not same, text_arguments(sample) != arguments),
            )
        return self._ranked[key]

    def counterpart(self, call: Call[Any]) -> Call[Any] | None:
        """The very same call in an exact control."""
        return self._counterparts.get(call.number)

    @cached_property
    def _counterparts(self) -> dict[int, Call[Any]]:
        if not self.is_exact:
            return {}
        waiting: dict[Hashable, list[Call[Any]]] = defaultdict(list)
        for call in reversed(self.record.calls):
            waiting[text_arguments(call)].append(call)
        same = ((call, waiting[text_arguments(call)]) for call in self._judged.calls)
        return {call.number: theirs.pop() for call, theirs in same if theirs}

    def stages(
        self, call: Call[Any], dependency: Dependency = "model"
    ) -> dict[Stage, list[Attempt]]:
        """Each stage, with its requests in one healthy call. Empty if there is no such call."""
        if (key := (call.number, dependency)) not in self._stages:
            stages = self._stages[key] = {}
            for sample in self.samples(call, dependency):
                if sample.end_order > self._first_trouble:
                    continue
                known = {(stage.destination, stage.site) for stage in stages}
                for attempt in self.record.attempts_of(sample, dependency):
                    if (destination_of(attempt), attempt.site) not in known:
                        stages.setdefault(self._own_stage(attempt, sample), []).append(attempt)
        return self._stages[key]

    def stage_of(self, attempt: Attempt, call: Call[Any] | None) -> Stage | None:
        """The stage whose place the attempt takes. None if the control cannot tell."""
        if call is None:
            return None
        own = self._own_stage(attempt, call)
        if (key := (call.number, attempt.dependency)) not in self._finders:
            self._finders[key] = _StageFinder(self.stages(call, attempt.dependency))
        return self._finders[key].likest(own)

    def _own_stage(self, attempt: Attempt, call: Call[Any]) -> Stage:
        arguments = text_arguments(call)
        system = self._template("\n".join(system_prompt_of(attempt)), arguments)
        question = self._template(last_prompt_of(attempt), arguments)
        return Stage(is_embedding(attempt), system, question, destination_of(attempt), attempt.site)

    def _template(self, text: str, arguments: tuple[str, ...]) -> str:
        """What is left of a prompt without the call's arguments, noise and markers."""
        if (key := (text, arguments)) not in self._templates:
            text = self.noise.learned_removed_from(text)  # The word before it may be an argument's.
            for argument in filter(None, arguments):
                text = text.replace(argument, "")
            self._templates[key] = self.noise.removed_from(without_markers(text))
        return self._templates[key]

    def may_replace(self, later: Attempt, failed: Attempt, call: Call[Any] | None) -> bool:
        """Whether `later` may be doing the job of `failed`, and not the next one."""
        if is_embedding(later) != is_embedding(failed):
            return False
        stages = {self.stage_of(later, call), self.stage_of(failed, call)}
        return len(stages) == 1 or None in stages

    def sends_once(
        self, attempt: Attempt, call: Call[Any] | None, *, whatever_its_ids: bool = False
    ) -> bool | None:
        """Whether a healthy call sends this request once, unlike a vote. None if unknown.

        With `whatever_its_ids`, a like request for another record counts as a second one.
        """
        if call is None:
            return True if whatever_its_ids and self._is_only_one_of_its_kind(attempt) else None
        if not self.counterpart(call) and repeats_an_item(call):
            return False
        if not (stages := self.stages(call, attempt.dependency)):
            return None
        stage = self.stage_of(attempt, call)
        if (
            key := (call.number, attempt.dependency, stage, whatever_its_ids)
        ) not in self._sent_once:
            candidates = [stages[stage]] if stage else stages.values()
            several = (group for attempts in candidates for group in self._like_groups(attempts))
            self._sent_once[key] = not any(
                whatever_its_ids or self._holds_a_repeat(group) for group in several
            )
        return self._sent_once[key]

    def _like_groups(self, attempts: list[Attempt]) -> list[list[Attempt]]:
        """Each group of two or more attempts that ask the same."""
        if len(attempts) < 2:
            return []
        alike = defaultdict(list)
        for each in attempts:
            alike[self.noise.conversation_of(each), self.noise.instructions_of(each)].append(each)
        return [group for group in alike.values() if len(group) > 1]

    def _is_only_one_of_its_kind(self, attempt: Attempt) -> bool:
        """Without `run` there are no calls to compare, so this looks at the whole control."""
        return self.is_exact and self._times_sent[self.noise.conversation_of(attempt)] == 1

    @cached_property
    def _times_sent(self) -> Counter[Hashable]:
        return Counter(map(self.noise.conversation_of, self.record.all_attempts))

    def _holds_a_repeat(self, alike: list[Attempt]) -> bool:
        if len({tuple(self.noise.ids_of(attempt)) for attempt in alike}) < len(alike):
            return True
        return not all(self.noise.has_other_ids(*pair) for pair in pairwise(alike))
