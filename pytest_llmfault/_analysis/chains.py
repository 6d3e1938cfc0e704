"""How a history uses a chain of fallback targets. A target's rank is its place in the chain."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from itertools import pairwise
from typing import Any

from pytest_llmfault._analysis import Analysis
from pytest_llmfault._analysis.attempts import Destination, fault_met, is_embedding, scope_of
from pytest_llmfault._analysis.control import Stage
from pytest_llmfault._analysis.steps import RetrySequence
from pytest_llmfault._model.events import Attempt, Call
from pytest_llmfault._model.faults import has_trait
from pytest_llmfault._model.targets import Target


class FallbackChain:
    def __init__(self, targets: Iterable[Target], analysis: Analysis) -> None:
        self.targets = list(targets)
        self._analysis = analysis
        # The requests to the chain's targets, apart from those for another stage of the call.
        self.rank: dict[RetrySequence, int] = {}
        # By call and rank: the number of the first attempt.
        self.first_use: dict[Hashable, int] = {}
        # By call and rank: the number of the last attempt that began or resumed a step.
        self.last_opening: dict[Hashable, int] = defaultdict(int)
        # By conversation and rank: the first request.
        self.by_conversation: dict[int, dict[int, RetrySequence]] = defaultdict(dict)
        # By rank: the order at which the target first had a permanent fault of its own.
        self.failed_permanently: dict[int, int] = {}
        self._first_stages: dict[int, dict[Stage, Attempt]] = {}  # by call
        self._rank_requests()
        self._find_openings()

    def rank_of(self, attempt: Attempt) -> int | None:
        matching = [
            target
            for target in self.targets
            # Vectors of two models do not mix, so a provider's name alone does not cover them.
            if target.matches(attempt.request)
            and (target.model != "*" or not is_embedding(attempt))
        ]
        best = max(matching, key=lambda target: target.specificity, default=None)
        return self.targets.index(best) if best else None

    def _rank_requests(self) -> None:
        ranks: dict[tuple[Destination, str], int | None] = {}
        for sequence in self._analysis.sequences:
            key = sequence.destination, sequence.first.api
            if key not in ranks:
                ranks[key] = self.rank_of(sequence.first)
            if (rank := ranks[key]) is None or self._is_another_job(sequence.first):
                continue
            self.rank[sequence] = rank
            self.first_use.setdefault((scope_of(sequence.first), rank), sequence.first.number)
            self.by_conversation[sequence.conversation].setdefault(rank, sequence)
            fault = fault_met(sequence.last)
            if fault and fault.severity == "permanent" and not has_trait(fault, "blames_caller"):
                self.failed_permanently.setdefault(rank, sequence.last.start_order)

    def _find_openings(self) -> None:
        for step in self._analysis.steps:
            resumed = [b for a, b in pairwise(step.sequences) if self._was_reworded_between(a, b)]
            for sequence in (step.sequences[0], *resumed):
                if sequence in self.rank:
                    place = scope_of(sequence.first), self.rank[sequence]
                    self.last_opening[place] = max(self.last_opening[place], sequence.first.number)

    def _was_reworded_between(self, earlier: RetrySequence, later: RetrySequence) -> bool:
        """Whether a changed prompt was tried, after an overflow or a bad reply, before `later`."""
        fault, sent = fault_met(earlier.last), self._analysis.next_in_call(earlier.last)
        return bool(
            fault
            and (fault.severity == "degraded" or earlier.last.status == 200)
            and sent
            and sent.actor == earlier.last.actor
            and earlier.last.number < sent.number < later.first.number
        )

    def _is_another_job(self, attempt: Attempt) -> bool:
        """Whether the control asks a later target for a stage of its own, such as classifying."""
        call, control = self._analysis.call_of(attempt), self._analysis.control
        stage = control.stage_of(attempt, call)
        if call is None or stage is None:
            return False
        firsts, opening = self._stages_of_first_target(call), control.stages(call)[stage][0]
        # Each provider may have its own system prompt, so a difference in that alone marks another
        # job only if the job comes before the first target's.
        return stage not in firsts and any(
            stage.question != first.question
            or (stage.system != first.system and opening.start_order < sent.start_order)
            for first, sent in firsts.items()
        )

    def _stages_of_first_target(self, call: Call[Any]) -> dict[Stage, Attempt]:
        """Each stage that the control opens on the chain's first target, with that request."""
        if call.number not in self._first_stages:
            stages = self._analysis.control.stages(call)
            self._first_stages[call.number] = {
                stage: sent[0] for stage, sent in stages.items() if self.rank_of(sent[0]) == 0
            }
        return self._first_stages[call.number]
