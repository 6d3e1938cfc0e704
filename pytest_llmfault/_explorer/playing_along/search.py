"""Searches for the healthy replies that take a program furthest, as a fuzzer would.

Each kind of request gets its candidates in turn, on top of the best replies so far. A run that
reaches something new is kept, and may bring new kinds of request to light.
"""

import itertools
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

from pytest_llmfault._explorer.budget import SearchBudget, SearchStopped
from pytest_llmfault._explorer.executor import Executor, Job
from pytest_llmfault._explorer.playing_along.constants import replies_expected_by
from pytest_llmfault._explorer.playing_along.examples import replies_shown_in
from pytest_llmfault._explorer.playing_along.kinds import ChosenReplies, RequestKind, RequestKinds
from pytest_llmfault._explorer.playing_along.runs import Ranking, Run
from pytest_llmfault._explorer.playing_along.structured import StructuredReply, structured_replies
from pytest_llmfault._model.errors import HarnessError
from pytest_llmfault._model.events import Attempt
from pytest_llmfault._model.markers import has_marker
from pytest_llmfault._model.messages import ToolCall
from pytest_llmfault._model.observations import Observation
from pytest_llmfault._model.reply_rules import ReplyRules, RuleReply, rule_for
from pytest_llmfault._model.scenarios import Ask, PlayAlong, Scenario, replies_in
from pytest_llmfault._subjects.subject import Play
from pytest_llmfault._wire import has_text

__tracebackhide__ = True

_Replies = tuple[RuleReply, ...]

_MOST_RUNS, _MOST_REQUESTS = 300, 5000
_MOST_KINDS = 24
_MOST_TEXTS = 10  # from the request, and as many from the code each time that it gets further
_FEW_TEXTS = 2
_PATIENCE = 2
_MOST_STEPS_INTO_THE_CODE = 3
_MOST_UNNAMED_CHOICES = 8  # of one schema, such as an empty list or a high number
# A candidate that keeps a loop going is stopped after this many more rounds than a usual call has.
_SPARE_ROUNDS = 12


@dataclass(eq=False)
class _Try:
    """The replies that one kind of request was given, and the run that came of them."""

    replies: _Replies
    run: Run
    is_new: bool


class ReplySearch:
    """The search for one prompt. `runs` holds those that have reached something new."""

    def __init__(
        self, executor: Executor, budget: SearchBudget, kinds: RequestKinds, prompt: str
    ) -> None:
        self._executor, self._budget, self._kinds, self._prompt = executor, budget, kinds, prompt
        self.runs: list[Run] = []
        self._reached: set[Hashable] = set()
        self._played = self._requests = 0

    async def run(self, settled: ChosenReplies) -> None:
        """`settled` holds the replies that earlier prompts have led to."""
        await self._play_all([settled])
        done: set[RequestKind] = set(settled)
        while kind := next((k for run in self.runs for k in run.requests if k not in done), None):
            if len(done) == _MOST_KINDS:
                return
            done.add(kind)
            if not self._kinds.is_shadowed(kind):
                await self._explore(kind)

    async def _explore(self, kind: RequestKind) -> None:
        start = self._best(run for run in self.runs if kind in run.requests)
        attempt = start.requests[kind][0]
        if not self._is_ours_to_answer(attempt, start):
            return
        tries = [_Try((None,), start, is_new=False)]
        plainest = list(structured_replies(attempt.request))
        tries += await self._try(
            kind, start, (each.replies() for each in plainest if not each.is_usual)
        )
        for structured in plainest:
            own = (each.run for each in tries if each.replies == structured.replies())
            tries += await self._vary(structured, kind, next(own, start))
        if attempt.request.schema in (None, {}) and not attempt.request.required_tools:
            tries += await self._try_texts(kind, start)
        await self._combine(kind, start, tries)

    def _is_ours_to_answer(self, attempt: Attempt, run: Run) -> bool:
        """A reply from the test, a cassette or a mock is the user's last word."""
        is_ruled = rule_for(attempt.request, self._kinds.rules_for(run.chosen)) is not None
        return attempt.source == "synthetic" or (attempt.source == "reply" and is_ruled)

    async def _vary(self, best: StructuredReply, kind: RequestKind, best_run: Run) -> list[_Try]:
        """Takes each choice of the schema in turn, and keeps its best option for the next."""
        tries: list[_Try] = []
        unnamed = 0
        for index in itertools.count():
            if index >= best.choices:
                break
            unnamed += not best.is_named_choice(index)
            if not best.is_named_choice(index) and unnamed > _MOST_UNNAMED_CHOICES:
                continue
            others = {repr(each.replies()): each for each in best.alternatives(index)}
            for each in await self._try(kind, best_run, (one.replies() for one in others.values())):
                tries.append(each)
                if self._best([best_run, each.run]) is each.run:
                    best, best_run = others[repr(each.replies)], each.run
        return tries

    async def _try_texts(self, kind: RequestKind, start: Run) -> list[_Try]:
        """Code that reads a reply shows more of what it expects each time that one gets further."""
        shown = list(
            itertools.islice(replies_shown_in(start.requests[kind][0].request), _MOST_TEXTS)
        )
        tries: list[_Try] = []
        furthest = start
        for _ in range(_MOST_STEPS_INTO_THE_CODE):
            tried = {*shown, *(each.replies[0] for each in tries)}
            expected = replies_expected_by(furthest.record, furthest.requests[kind][0])
            in_code = list(itertools.islice((t for t in expected if t not in tried), _MOST_TEXTS))
            if not in_code and start.passes_on(kind):
                shown = shown[:_FEW_TEXTS]  # Nothing suggests that the form of the reply matters.
            # Each source has its best candidates first, so they take turns.
            texts = [
                t for pair in itertools.zip_longest(shown, in_code) for t in pair if t is not None
            ]
            latest = await self._try_while_rewarding(kind, start, texts)
            tries += latest
            further = [each.run for each in latest if each.is_new and kind in each.run.requests]
            if not further:
                break
            furthest, shown = self._best(further), []
        return tries

    async def _try_while_rewarding(
        self, kind: RequestKind, start: Run, texts: list[str]
    ) -> list[_Try]:
        """A program that is dear to run gets a few more tries for each that reaches something."""
        size = _PATIENCE if self._budget.is_dear else max(len(texts), 1)
        tries: list[_Try] = []
        for first in range(0, len(texts), size):
            batch = await self._try(kind, start, ((text,) for text in texts[first : first + size]))
            tries += batch
            has_progress = self._best([start, *(each.run for each in tries)]) is not start
            if has_progress and not any(each.is_new for each in batch):
                break
        return tries

    async def _combine(self, kind: RequestKind, start: Run, tries: Sequence[_Try]) -> None:
        """Follows each reply that keeps a loop going with one that ends it, and joins them."""

        def rounds(each: _Try) -> int:
            return len(each.run.requests.get(kind, ()))

        fewest = min(rounds(each) for each in tries if len(each.replies) == 1)
        endings = [each for each in tries if rounds(each) == fewest and len(each.replies) == 1]
        best_ending = self._best(each.run for each in endings)
        ending = next(each.replies[-1] for each in endings if each.run is best_ending)
        steps = [each for each in tries if each not in endings]
        steps = [each for each in steps if each.is_new or each.run is start]
        ended = await self._try(kind, start, ((each.replies[0], ending) for each in steps))
        sound = [each.replies[0] for each in ended if each.run.works]
        sound += (each.replies[0] for each in steps if each.run.works and each.replies[1:])
        sound = list({repr(each): each for each in sound}.values())
        calls = {each.name: each for each in reversed(sound) if isinstance(each, ToolCall)}
        together: list[_Replies] = [(*sound, ending)] if len(sound) > 1 else []
        if len(calls) > 1:
            together.insert(0, (tuple(reversed(calls.values())), ending))
        await self._try(kind, start, together, keeps_all=True)

    async def _try(
        self,
        kind: RequestKind,
        start: Run,
        candidates: Iterable[_Replies],
        *,
        keeps_all: bool = False,
    ) -> list[_Try]:
        wanted = [{**start.chosen, kind: replies} for replies in candidates]
        played = await self._play_all([each for each in wanted if not self._is_known(each)])
        if keeps_all:  # Such a run reaches nothing new, but it reaches several things at once.
            self.runs += (run for run, is_new in played if not is_new)
        return [_Try(run.chosen[kind], run, is_new) for run, is_new in played]

    def _is_known(self, chosen: ChosenReplies) -> bool:
        return any(run.chosen == chosen for run in self.runs)

    async def _play_all(self, choices: Sequence[ChosenReplies]) -> list[tuple[Run, bool]]:
        """Each run that could be played, and whether it has reached something new."""
        jobs = [self._job(self._kinds.rules_for(chosen)) for chosen in choices]
        self._executor.expect(jobs)
        played = []
        for chosen, job in zip(choices, jobs, strict=True):
            if self._played >= _MOST_RUNS or self._requests >= _MOST_REQUESTS:
                break
            if run := await self._play(chosen, job):
                is_new = not run.reached <= self._reached
                if is_new or self._best([*self.runs, run]) is run:
                    self.runs.append(run)
                    self._reached |= run.reached
                played.append((run, is_new))
        self._executor.expect(())
        return played

    async def _play(self, chosen: ChosenReplies, job: Job) -> Run | None:
        if self._budget.has_stopped:
            raise SearchStopped
        try:
            observation, _ = await self._executor.run(job)
        except HarnessError:
            return None  # If the usual replies lead to this too, the survey will report it.
        self._played += 1
        self._requests += len(observation.record.all_attempts)
        run = self._read(chosen, observation)
        played, now = replies_in(job.play.scenario.actions), self._kinds.rules_for(chosen)
        if any(_replies_for(a, played) != _replies_for(a, now) for a in run.record.attempts):
            # A new kind of request has come to light, and got the replies of another.
            return await self._play(chosen, self._job(now)) if self._played < _MOST_RUNS else None
        return run

    def _job(self, rules: ReplyRules) -> Job:
        scenario = Scenario((PlayAlong(rules), Ask(self._prompt)))
        play = Play(scenario, recording="lines", reads_files=True)
        if self.runs:
            usual = 0 if self.runs[0].record.halt else len(self.runs[0].record.attempts)
            scripted = sum(len(replies) for _, replies in rules)
            play = play._replace(most_rounds=usual + scripted + _SPARE_ROUNDS)
        return Job(play)

    def _read(self, chosen: ChosenReplies, observation: Observation) -> Run:
        requests: dict[RequestKind, list[Attempt]] = {}
        for attempt in observation.record.attempts:
            if has_text(attempt.request):
                requests.setdefault(self._kinds.of(attempt, self._prompt), []).append(attempt)
        written = observation.written.values()
        return Run(
            chosen, observation.record, requests, sum(map(has_marker, written)), len(written)
        )

    def _best(self, among: Iterable[Run]) -> Run:
        """The earliest of those that go furthest."""
        runs = list(among)
        return max(runs, key=Ranking([*self.runs, *runs]).rank)


def _replies_for(attempt: Attempt, rules: ReplyRules) -> _Replies:
    index = rule_for(attempt.request, rules) if has_text(attempt.request) else None
    return (None,) if index is None else rules[index][1]
