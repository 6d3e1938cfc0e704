"""What the application does when a model keeps failing in one way, from one stage on."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pytest_llmfault import faults
from pytest_llmfault._analysis import Analysis
from pytest_llmfault._analysis.attempts import is_cut_off, is_empty
from pytest_llmfault._analysis.marks import is_blank, mark_of
from pytest_llmfault._analysis.provenance import TracedResult
from pytest_llmfault._analysis.results import (
    describe_status,
    gave_items_before_failing,
    has_failed,
    label_of,
)
from pytest_llmfault._analysis.tiers import TIERS, inferred_tier
from pytest_llmfault._explorer.explorer import Explorer
from pytest_llmfault._explorer.trials import Trial
from pytest_llmfault._model.code import Raised
from pytest_llmfault._model.commands import name_of_status
from pytest_llmfault._model.events import Attempt, Record
from pytest_llmfault._model.faults import Fault
from pytest_llmfault._model.findings import Finding
from pytest_llmfault._model.observations import Observation
from pytest_llmfault._model.profiles import AppProfile, Endpoint, StageProfile
from pytest_llmfault._model.scenarios import Aim, Inject, Scenario
from pytest_llmfault._model.stages import stage_of
from pytest_llmfault._model.targets import Target

TOLD_TO_WAIT = (faults.rate_limit(retry_after=30), faults.rate_limit(retry_after=300))
_TIERS = {"cached": "a cached answer", "static": "a static answer", "partial": "part of an answer"}


@dataclass(frozen=True, kw_only=True)
class Reaction:
    """How one call went while `fault` hit every request to one model."""

    fault: Fault
    record: Record
    attempts: int  # of one request on that model
    by_sdk: int  # how many of the attempts were the SDK's own retries
    is_endless: bool
    waits: tuple[float, ...]
    seconds: float  # from the first request to that model until the call ended
    then: tuple[str, ...]  # the other models that the call asked afterwards
    outcome: str  # what the caller got, apart from `error`
    error: Raised | None
    breaks_a_rule: bool  # with a high or a medium impact
    findings: Sequence[Finding]


@dataclass(frozen=True)
class Behaviour:
    """How the application treats one model, at one stage or at all of them."""

    endpoint: Endpoint
    profile: AppProfile
    reactions: Sequence[Reaction]
    stage: StageProfile | None = None
    route: str = ""  # of a web application whose routes the audit has found

    @property
    def target(self) -> str:
        return self.endpoint.target

    @property
    def is_endless(self) -> bool:
        return any(
            reaction.is_endless and reaction.fault.resend == "expected"
            for reaction in self.reactions
        )


class Tabulator:
    """Keeps the trial of each fault at each stage, and reads the application's reactions."""

    def __init__(self, explorer: Explorer, profiles: Sequence[AppProfile]) -> None:
        self._explorer = explorer
        self._trials: dict[Aim, Trial] = {}
        self._stages: dict[Aim, tuple[StageProfile, Endpoint, AppProfile]] = {}
        for profile in profiles:
            for endpoint in (*profile.endpoints, *profile.branches, *profile.services):
                for stage in endpoint.stages:
                    self._stages.setdefault(stage.aim(None), (stage, endpoint, profile))

    def note(self, scenario: Scenario, trial: Trial) -> None:
        if scenario.aim:
            self._trials.setdefault(scenario.aim, trial)

    def by_stage(self) -> list[Behaviour]:
        return self._read_all(
            Behaviour(endpoint, profile, (), stage)
            for stage, endpoint, profile in self._stages.values()
        )

    def by_model(self) -> list[Behaviour]:
        """Each reaction is that of the stage that retries most."""
        firsts: dict[str, Behaviour] = {}
        for _, endpoint, profile in self._stages.values():
            if endpoint not in profile.branches:
                firsts.setdefault(endpoint.target, Behaviour(endpoint, profile, ()))
        return self._read_all(firsts.values())

    def _read_all(self, blanks: Iterable[Behaviour]) -> list[Behaviour]:
        read = (replace(each, reactions=list(self._reactions(each))) for each in blanks)
        return [behaviour for behaviour in read if behaviour.reactions]

    def _reactions(self, behaviour: Behaviour) -> Iterator[Reaction]:
        stage = behaviour.stage or behaviour.endpoint.stages[0]
        is_real = self._explorer.executor.subject.keeps_real_time
        told_in_real_time = [faults.rate_limit(retry_after=1)] if is_real else []
        for fault in (*stage.faults, *TOLD_TO_WAIT, *told_in_real_time):
            if trial := self._trials.get(stage.aim(fault)):
                seen = trial.observation
                analysis = Analysis(seen.body.record, self._explorer.policy.answer)
                if reaction := _read(seen.body, analysis, trial.verdict.findings, fault, behaviour):
                    yield reaction


def with_tiers(behaviour: Behaviour, tier: Callable[[Any], object]) -> Behaviour:
    """Adds the tier that each result names, beside what its traffic shows."""

    def labelled(reaction: Reaction) -> Reaction:
        calls = reaction.record.calls
        if reaction.outcome == "nothing" or not calls or has_failed(calls[-1]):
            return reaction
        label = label_of(calls[-1].snapshot.read(tier), TIERS)
        return replace(reaction, outcome=f"{reaction.outcome} (tier {label[:40]})")

    return replace(behaviour, reactions=[*map(labelled, behaviour.reactions)])


def attempts_on(target: str, attempts: Iterable[Attempt]) -> list[Attempt]:
    aim = Target.parse(target)
    return [attempt for attempt in attempts if aim.matches(attempt.request)]


def _read(
    run: Observation,
    analysis: Analysis,
    findings: Sequence[Finding],
    fault: Fault,
    behaviour: Behaviour,
) -> Reaction | None:
    endpoint, profile, stage = behaviour.endpoint, behaviour.profile, behaviour.stage
    sequences = analysis.sequences_on(Target.parse(endpoint.target))
    if stage:
        sequences = [each for each in sequences if stage_of(each.first) == stage.key]
    sequence = max(sequences, key=lambda each: len(each.attempts), default=None)
    sent = run.record.attempts_on(sequence.first.dependency) if sequence else ()
    own = attempts_on(endpoint.target, [one for one in sent if one.call == sent[-1].call])
    own = own[stage.positions[0] :] if stage else own
    if sequence is None or not own:
        return None  # The application picks its models at random, and missed this one.
    # After its first endless loop, the search makes outages finite. A loop is still endless if it
    # retried until such an outage was over.
    scripts = (action.faults for action in run.played if isinstance(action, Inject))
    was_finite = any(s[-1].kind == fault.kind and s[-1].times for s in scripts)
    outlasted = was_finite and own[-1].fault is None
    halt = run.record.halt
    is_endless = outlasted or (halt is not None and halt.reason == "runaway")
    traced = None if is_endless or halt or run.unjudgeable else [*analysis.provenance][-1]
    later = [attempt for attempt in sent if attempt.number > own[0].number]
    others = [
        other.target
        for other in (*profile.endpoints, *profile.services)
        if other.target != endpoint.target
    ]
    then = (name for attempt in later for name in others if attempts_on(name, [attempt]))
    is_left_waiting = own[-1].endless and own[-1].dependency == "service"
    return Reaction(
        fault=fault,
        record=run.record,
        attempts=len(own if is_endless else sequence.attempts),
        by_sdk=sum(resend.by_sdk for resend in sequence.resends),
        is_endless=is_endless,
        waits=tuple(resend.wait for resend in sequence.resends if resend.wait is not None),
        seconds=run.record.now - own[0].started,
        then=tuple(dict.fromkeys(then)),
        outcome=_outcome(traced, analysis) if traced and not is_left_waiting else "nothing",
        error=traced.call.raised if traced else None,
        breaks_a_rule=is_endless or any(f.impact != "low" for f in findings),
        findings=findings,
    )


def _outcome(traced: TracedResult, analysis: Analysis) -> str:
    call = traced.call
    if any(attempt.endless and attempt is call.attempts[-1] for attempt in call.attempts):
        return "nothing"
    if status := call.snapshot.exit_status:
        return f"exits with {name_of_status(status)}"
    if call.raised:
        return "text" if gave_items_before_failing(call) else ""
    if traced.failed:
        return describe_status(call.snapshot)
    answer = _answer_in(traced, analysis)
    # A service may tell of trouble in an event or a field of its own.
    may_be_marked = call.snapshot.status and answer != "a whole reply"
    is_marked = may_be_marked and mark_of(traced, analysis) == "marked"
    return f"{answer}, marked" if is_marked else answer


def _answer_in(traced: TracedResult, analysis: Analysis) -> str:
    call = traced.call
    if traced.fresh:
        return _kind_of_reply(traced.fresh)
    tier = inferred_tier(traced, analysis)
    if tier != "full" and is_blank(traced, analysis):
        return "None" if call.snapshot.is_none else "an empty answer"
    if tier != "full" and call.attempts:
        last = call.attempts[-1]
        if last.reply and last.reply.text.strip() in traced.result.pieces:
            return _kind_of_reply([last])
    return _TIERS.get(tier, "a whole reply")


def _kind_of_reply(sources: Sequence[Attempt]) -> str:
    if any(source.outcome == "ok" for source in sources):
        return "a whole reply"
    if any(map(is_cut_off, sources)):
        return "a cut-off reply"
    return "an empty answer" if all(map(is_empty, sources)) else "the reply as sent"
