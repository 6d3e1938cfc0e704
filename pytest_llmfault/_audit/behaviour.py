"""What the application does when one model keeps failing in one way."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pytest_llmfault import faults
from pytest_llmfault._analysis import Analysis
from pytest_llmfault._analysis.attempts import is_cut_off, is_empty
from pytest_llmfault._analysis.marks import is_blank
from pytest_llmfault._analysis.provenance import TracedResult
from pytest_llmfault._analysis.results import gave_items_before_failing, has_failed, label_of
from pytest_llmfault._analysis.tiers import TIERS, inferred_tier
from pytest_llmfault._audit.prober import Prober, attempts_on, longest_sequence
from pytest_llmfault._explorer.trials import Trial
from pytest_llmfault._model.code import Raised
from pytest_llmfault._model.events import Attempt, Record
from pytest_llmfault._model.faults import Fault
from pytest_llmfault._model.findings import Finding
from pytest_llmfault._model.scenarios import AppProfile, Endpoint, Outage, Scenario

_WITH_RETRY_AFTER = (faults.rate_limit(retry_after=30), faults.rate_limit(retry_after=300))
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
    """How the application treats one model."""

    endpoint: Endpoint
    profile: AppProfile
    reactions: Sequence[Reaction]

    @property
    def target(self) -> str:
        return self.endpoint.target

    @property
    def is_endless(self) -> bool:
        return any(
            reaction.is_endless and reaction.fault.resend == "expected"
            for reaction in self.reactions
        )


def observe(prober: Prober, endpoint: Endpoint, profile: AppProfile) -> Behaviour:
    """Plays every fault with the same seed, so that faults treated alike get the same waits."""
    reactions = []
    for fault in (*endpoint.faults, *_WITH_RETRY_AFTER):
        trial = prober.trial(
            Scenario((*endpoint.setup, Outage(fault, endpoint.target), profile.ask))
        )
        if trial and (reaction := _read(trial, prober, fault, endpoint, profile)):
            reactions.append(reaction)
    return Behaviour(endpoint, profile, reactions)


def with_tiers(behaviour: Behaviour, tier: Callable[[Any], object]) -> Behaviour:
    """Adds the tier that each result names, beside what its traffic shows."""

    def labelled(reaction: Reaction) -> Reaction:
        calls = reaction.record.calls
        if reaction.outcome == "nothing" or not calls or has_failed(calls[-1]):
            return reaction
        label = label_of(calls[-1].snapshot.read(tier), TIERS)
        return replace(reaction, outcome=f"{reaction.outcome} (tier {label[:40]})")

    return replace(behaviour, reactions=[*map(labelled, behaviour.reactions)])


def _read(
    trial: Trial, prober: Prober, fault: Fault, endpoint: Endpoint, profile: AppProfile
) -> Reaction | None:
    run, analysis = trial.observation.body, prober.analysis_of(trial.observation.body)
    sequence = longest_sequence(endpoint.target, analysis)
    sent = run.record.attempts_on(sequence.first.dependency) if sequence else ()
    own = attempts_on(endpoint.target, [one for one in sent if one.call == sent[-1].call])
    if sequence is None or not own:
        return None  # The application picks its models at random, and missed this one.
    # After its first endless loop, the search makes outages finite. A loop is still endless if it
    # retried until such an outage was over.
    outlasted = own[-1].fault is None and Outage(fault, endpoint.target) not in run.played
    halt = run.record.halt
    is_endless = outlasted or (halt is not None and halt.reason == "runaway")
    traced = None if is_endless or halt else [*analysis.provenance][-1]
    later = [attempt for attempt in sent if attempt.number > own[0].number]
    others = [
        other.target for other in (*profile.endpoints, *profile.services) if other is not endpoint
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
        breaks_a_rule=is_endless or any(f.impact != "low" for f in trial.verdict.findings),
        findings=trial.verdict.findings,
    )


def _outcome(traced: TracedResult, analysis: Analysis) -> str:
    call = traced.call
    if any(attempt.endless and attempt is call.attempts[-1] for attempt in call.attempts):
        return "nothing"
    if call.raised:
        return "text" if gave_items_before_failing(call) else ""
    if traced.failed:
        return f"status {call.snapshot.status}"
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
