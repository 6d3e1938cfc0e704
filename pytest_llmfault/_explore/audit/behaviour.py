"""What the application does when one model keeps failing in one way."""

from collections.abc import Sequence
from dataclasses import dataclass

from pytest_llmfault import faults
from pytest_llmfault._checks import Analysis
from pytest_llmfault._checks.analysis.attempts import is_cut_off, is_empty
from pytest_llmfault._checks.analysis.provenance import Served
from pytest_llmfault._checks.analysis.results import http_status
from pytest_llmfault._checks.tiers import inferred_tier
from pytest_llmfault._explore.audit.bench import Bench, attempts_on, last_attempts, longest_leg
from pytest_llmfault._explore.session import Trial
from pytest_llmfault._model.events import Attempt, Record
from pytest_llmfault._model.faults import Fault
from pytest_llmfault._model.scenarios import Outage, Scenario, Stop, Terrain

_TOLD_TO_WAIT = (faults.rate_limit(retry_after=30), faults.rate_limit(retry_after=300))
_TIERS = {"cached": "a cached answer", "static": "a static answer", "partial": "part of an answer"}


@dataclass(frozen=True, kw_only=True)
class Reaction:
    """One call, with `fault` on every request to a model."""

    fault: Fault
    record: Record
    attempts: int  # of one request, on that model
    by_sdk: int  # how many of those were the SDK's retries
    is_endless: bool
    waits: tuple[float, ...]
    seconds: float  # from its first request to that model until the call ended
    then: tuple[str, ...]  # the other models that it asked afterwards
    outcome: str  # what the caller got
    error: type[BaseException] | None
    breaks_a_rule: bool


@dataclass(frozen=True)
class Conduct:
    """How the application treats one model."""

    stop: Stop
    terrain: Terrain
    reactions: Sequence[Reaction]

    @property
    def target(self) -> str:
        return self.stop.target

    @property
    def is_endless(self) -> bool:
        return any(each.is_endless and each.fault.resend == "expected" for each in self.reactions)


def observe(bench: Bench, stop: Stop, terrain: Terrain) -> Conduct:
    """One seed for all, so that faults which are treated alike get the very same waits."""
    reactions = []
    for fault in (*stop.faults, *_TOLD_TO_WAIT):
        trial = bench.trial(Scenario((*stop.way, Outage(fault, stop.target), terrain.ask)))
        if trial and (reaction := _read(trial, bench, fault, stop, terrain)):
            reactions.append(reaction)
    return Conduct(stop, terrain, reactions)


def _read(
    trial: Trial, bench: Bench, fault: Fault, stop: Stop, terrain: Terrain
) -> Reaction | None:
    run, analysis = trial.run, bench.analysis_of(trial.run)
    leg = longest_leg(stop.target, analysis)
    own = attempts_on(stop.target, last_attempts(run.record))
    if leg is None or not own:
        return None  # the application picks its models by chance
    # Once a session has met an endless loop it ends each outage, and such a loop outlasts that.
    outlasted = own[-1].fault is None and Outage(fault, stop.target) not in run.played
    is_endless = run.runaway is not None or outlasted
    served = None if is_endless else [*analysis.provenance][-1]
    later = run.record.attempts[own[0].number :]
    others = [each.target for each in terrain.stops if each is not stop]
    then = (name for attempt in later for name in others if attempts_on(name, [attempt]))
    return Reaction(
        fault=fault,
        record=run.record,
        attempts=len(leg.attempts),
        by_sdk=sum(resend.by_sdk for resend in leg.resends),
        is_endless=is_endless,
        waits=tuple(resend.wait for resend in leg.resends if resend.wait is not None),
        seconds=run.record.now - own[0].started,
        then=tuple(dict.fromkeys(then)),
        outcome=_outcome(served, analysis) if served else "nothing",
        error=type(served.call.error) if served and served.call.error else None,
        breaks_a_rule=is_endless or any(f.level == "error" for f in trial.verdict.findings),
    )


def _outcome(served: Served, analysis: Analysis) -> str:
    call = served.call
    if any(attempt.endless and attempt is call.attempts[-1] for attempt in call.attempts):
        return "nothing"
    if call.error is not None:
        return "text, then an exception" if call.value else "an exception"
    if served.failed:
        return f"status {http_status(call.value)}"
    if served.fresh:
        return _kind_of_reply(served.fresh)
    tier = inferred_tier(served, analysis)
    if tier != "full" and served.result.is_empty:
        return "None" if call.value is None else "an empty answer"
    last = call.attempts[-1]
    if tier != "full" and last.reply and last.reply.text.strip() in served.result.pieces:
        return _kind_of_reply([last])
    return _TIERS.get(tier, "a whole reply")


def _kind_of_reply(sources: Sequence[Attempt]) -> str:
    if any(source.outcome == "ok" for source in sources):
        return "a whole reply"
    if any(map(is_cut_off, sources)):
        return "a cut-off reply"
    return "an empty answer" if all(map(is_empty, sources)) else "the reply as sent"
