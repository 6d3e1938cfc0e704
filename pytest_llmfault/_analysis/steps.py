"""Groups attempts into retry sequences, one for each request, and the sequences into steps."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from pytest_llmfault._analysis.attempts import (
    Destination,
    destination_of,
    end_of,
    fault_met,
    resend_advice,
    stalls,
    system_prompt_of,
)
from pytest_llmfault._analysis.noise import Noise
from pytest_llmfault._model.events import Attempt
from pytest_llmfault._model.faults import ErrorStatus
from pytest_llmfault._model.services import SERVICE
from pytest_llmfault._model.stages import stage_of

# Whether a healthy call has one request in the place of two like attempts. None if unknown.
IsOneRequest = Callable[[Attempt, Attempt], bool | None]
# Whether the first attempt may be doing the job of the second.
MayReplace = Callable[[Attempt, Attempt], bool]


@dataclass(frozen=True, slots=True)
class Resend:
    """A retry: `attempt` repeats `failed`."""

    failed: Attempt
    attempt: Attempt
    wait: float | None  # None: the application left `failed` hanging, at a time that we cannot see
    direct: bool  # no other target was tried in between

    @property
    def by_sdk(self) -> bool:
        return self.attempt.sdk_retry > 0

    @property
    def sender(self) -> str:
        return "the SDK" if self.by_sdk else "the application"


@dataclass(eq=False, slots=True)
class RetrySequence:
    """The attempts of a step on one target."""

    conversation: int  # a number shared by the attempts of one call that ask the same
    destination: Destination
    attempts: list[Attempt]
    resends: list[Resend] = field(default_factory=list)
    # The count of attempts is a lower bound: some retries may have been taken for new requests.
    maybe_longer: bool = False
    # The count of attempts is an upper bound: they may be several requests that look alike.
    maybe_several: bool = False

    @property
    def first(self) -> Attempt:
        return self.attempts[0]

    @property
    def last(self) -> Attempt:
        return self.attempts[-1]

    def sure_resends(self) -> Iterator[Resend]:
        """The retries that cannot be new requests which merely look alike."""
        return (resend for resend in self.resends if resend.by_sdk or not self.maybe_several)


@dataclass(eq=False, slots=True)
class Step:
    """One logical request. Each sequence after the first is a fallback."""

    sequences: list[RetrySequence]

    @property
    def attempts(self) -> list[Attempt]:
        every = (attempt for sequence in self.sequences for attempt in sequence.attempts)
        return sorted(every, key=lambda attempt: attempt.number)


def _left_behind(earlier: Attempt, later: Attempt) -> bool:
    """Whether `earlier` had failed, or kept the application waiting in vain, as `later` began."""
    if end_of(earlier).order < later.start_order:
        return fault_met(earlier) is not None
    return stalls(earlier) and later.started > earlier.started


def _has_new_credentials(failed: Attempt, later: Attempt, noise: Noise) -> bool:
    """Whether `later` may come with rights or limits that `failed` was refused for lacking."""
    effect = failed.fault.effect if failed.fault else None
    status = effect.status if isinstance(effect, ErrorStatus) else None
    if failed.key_digest != later.key_digest:
        return status in (401, 402, 403, 404, 429)
    # A service may take its token in the query or the body.
    is_refused = status in (401, 403) and later.provider == SERVICE
    return is_refused and noise.has_other_ids(failed, later)


def _in_one_call(earlier: Attempt, later: Attempt) -> bool:
    """Whether two attempts on one conversation are known to belong together."""
    return later.call is not None or 0 != earlier.invocation == later.invocation


def _asks_the_same(failed: Attempt, later: Attempt, noise: Noise) -> bool:
    """Whether two attempts on one conversation and target are one request."""
    if failed.request.body == later.request.body:
        return True
    if not _in_one_call(failed, later):
        return False
    if resend_advice(failed) == "wrong":  # any option may be the change that the fault calls for
        return noise.is_only_difference(failed, later)
    return noise.instructions_of(failed) == noise.instructions_of(later)


class _LegFinder:
    """Tells retries from requests that merely look alike, by who sent them and when."""

    def __init__(
        self,
        attempts: Sequence[Attempt],
        conversations: Sequence[int],
        is_one_request: IsOneRequest,
        may_replace: MayReplace,
        noise: Noise,
        instant: float,
    ) -> None:
        self.sequences: list[RetrySequence] = []
        self._tool_turns = [each for each in attempts if each.reply and each.reply.tool_calls]
        self._noise = noise
        self._instant = instant
        self._is_one_request = is_one_request
        self._may_replace = may_replace
        # A key that ends in an actor is for that task or thread. With None, it is for any actor.
        self._latest_sequence: dict[Hashable, RetrySequence] = {}
        self._latest: dict[Hashable, Attempt] = {}
        self._success: dict[Hashable, Attempt] = {}
        self._final: dict[Hashable, Attempt] = {}
        self._repeated: set[Hashable] = set()
        self._find_repeated_conversations(attempts, conversations)
        for attempt, conversation in zip(attempts, conversations, strict=True):
            self._place(attempt, conversation)

    def _find_repeated_conversations(
        self, attempts: Sequence[Attempt], conversations: Sequence[int]
    ) -> None:
        """Finds the conversations that are sent again after an answer, as in a batch or a vote."""
        answered: dict[Hashable, float] = {}
        latest_answered: dict[Hashable, Attempt] = {}
        asked: set[Hashable] = set()
        for attempt, conversation in zip(attempts, conversations, strict=True):
            self._final[conversation, attempt.actor] = attempt
            for key in (conversation, attempt.actor), (conversation, None):
                line = key, destination_of(attempt)
                is_answered = key in answered and answered[key] < attempt.start_order
                is_again = is_answered and line in asked and not attempt.sdk_retry
                if is_again and not self._noise.has_other_ids(latest_answered[key], attempt):
                    self._repeated.add(key)
                asked.add(line)
                if attempt.outcome == "ok":
                    answered.setdefault(key, end_of(attempt).order)
                    latest_answered[key] = attempt

    def _place(self, attempt: Attempt, conversation: int) -> None:
        destination = destination_of(attempt)
        line = conversation, destination, system_prompt_of(attempt), attempt.key_digest
        own = self._latest_sequence.get((line, attempt.actor))
        if own and own.last.actor == attempt.actor and self._is_open(own, attempt, attempt.actor):
            earlier: RetrySequence | None = own
        else:
            earlier = self._latest_sequence.get((conversation, destination))
            if earlier and not self._is_open(earlier, attempt, None):
                earlier = None

        if earlier and self._is_resend(earlier, attempt):
            sequence = earlier
            self._extend(sequence, attempt)
        else:
            sequence = RetrySequence(
                conversation, destination, [attempt], maybe_longer=attempt.sdk_retry > 0
            )
            self.sequences.append(sequence)
            if earlier:
                earlier.maybe_longer = sequence.maybe_longer = True

        self._latest_sequence[line, attempt.actor] = self._latest_sequence[
            conversation, destination
        ] = sequence
        for key in (conversation, attempt.actor), (conversation, None):
            self._latest[key] = attempt
            if attempt.outcome == "ok":
                self._success[key] = attempt

    def _is_open(self, sequence: RetrySequence, attempt: Attempt, actor: int | None) -> bool:
        success = self._success.get((sequence.conversation, actor))
        is_since = (
            success and sequence.last.start_order < end_of(success).order < attempt.start_order
        )
        if success and is_since and self._may_replace(success, sequence.last):
            return False
        return _left_behind(sequence.last, attempt)

    def _looks_like_batch(self, sequence: RetrySequence, attempt: Attempt) -> bool:
        actor = attempt.actor if attempt.actor == sequence.last.actor else None
        once = self._is_one_request(sequence.last, attempt)
        if once is None and self._noise.has_other_ids(sequence.last, attempt):
            return True
        repeats = (sequence.conversation, actor) in self._repeated if once is None else not once
        return repeats and _in_one_call(sequence.last, attempt)

    def _is_resend(self, sequence: RetrySequence, attempt: Attempt) -> bool:
        failed = sequence.last
        if not _asks_the_same(failed, attempt, self._noise):
            return False
        if attempt.sdk_retry:
            return attempt.sdk_retry == failed.sdk_retry + 1
        if _has_new_credentials(failed, attempt, self._noise) or self._is_ordered_anew(
            failed, attempt
        ):
            return False
        if self._is_one_request(failed, attempt):
            return True
        if attempt.actor == failed.actor:
            before = self._latest[sequence.conversation, attempt.actor]
            in_doubt = not _in_one_call(failed, attempt) or self._looks_like_batch(
                sequence, attempt
            )
        elif self._final[sequence.conversation, failed.actor].number > attempt.number:
            return False  # the task that failed goes on by itself
        else:
            # A timeout often runs each try in a task or thread of its own, but so does a batch.
            before = failed
            in_doubt = failed.outcome == "failed" and end_of(failed).order < attempt.start_order
        # The next call or item follows at once, and a retry after a pause.
        return not in_doubt or attempt.started - end_of(before).time > self._instant

    def _is_ordered_anew(self, failed: Attempt, later: Attempt) -> bool:
        """Whether a tool asks a model, and an agent has called that tool again in between."""
        if later.dependency != "model":
            return False
        turns = [
            t for t in self._tool_turns if t.call == later.call and stage_of(t) != stage_of(later)
        ]
        earlier = {stage_of(turn) for turn in turns if end_of(turn).order < failed.start_order}
        return any(
            end_of(failed).order < turn.start_order < later.start_order
            and stage_of(turn) in earlier
            for turn in turns
        )

    def _extend(self, sequence: RetrySequence, attempt: Attempt) -> None:
        failed, end = sequence.last, end_of(sequence.last)
        if not attempt.sdk_retry and (
            self._looks_like_batch(sequence, attempt)
            or (not _in_one_call(failed, attempt) and sequence.maybe_longer)
            or attempt.invocation != failed.invocation
        ):
            sequence.maybe_several = sequence.maybe_longer = True
        wait = round(attempt.started - end.time, 9) if end.order < attempt.start_order else None
        actor = attempt.actor if attempt.actor == failed.actor else None
        sequence.resends.append(
            Resend(failed, attempt, wait, self._latest[sequence.conversation, actor] is failed)
        )
        sequence.attempts.append(attempt)


def find_sequences(
    attempts: Sequence[Attempt],
    conversations: Sequence[int],
    is_one_request: IsOneRequest,
    may_replace: MayReplace,
    noise: Noise,
    instant: float,
) -> list[RetrySequence]:
    """`conversations` has a number for each attempt. A gap of up to `instant` is no wait."""
    return _LegFinder(
        attempts, conversations, is_one_request, may_replace, noise, instant
    ).sequences


def find_steps(sequences: Sequence[RetrySequence], may_replace: MayReplace) -> list[Step]:
    steps: list[Step] = []
    latest: dict[Hashable, Step] = {}
    for sequence in sequences:
        own, of_any_actor = (
            (sequence.conversation, sequence.first.actor),
            (sequence.conversation, None),
        )
        candidates = (latest.get(own), latest.get(of_any_actor))
        fitting = (step for step in candidates if step and _falls_back(step, sequence))
        step = next(
            (step for step in fitting if may_replace(sequence.first, step.sequences[0].first)), None
        )
        if step is None:
            step = Step([])
            steps.append(step)
        step.sequences.append(sequence)
        latest[own] = latest[of_any_actor] = step
    return steps


def _falls_back(step: Step, sequence: RetrySequence) -> bool:
    if any(other.destination == sequence.destination for other in step.sequences):
        return False
    if any(
        other.last.outcome == "ok" and end_of(other.last).order < sequence.first.start_order
        for other in step.sequences
    ):
        return False
    return _left_behind(step.sequences[-1].first, sequence.first)
