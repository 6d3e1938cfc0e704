"""The audit from start to end: survey, observe, infer, confirm, and gather the findings."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from pytest_llmfault._checks import Spec, all_rules
from pytest_llmfault._checks.directed import defaults
from pytest_llmfault._explore import prompts as prompting
from pytest_llmfault._explore.audit import breakers, fallbacks, opening, retries, tiers, timeouts
from pytest_llmfault._explore.audit.behaviour import Conduct, observe
from pytest_llmfault._explore.audit.bench import Bench, Progress
from pytest_llmfault._explore.audit.drafts import Draft, confirm
from pytest_llmfault._explore.audit.writing import policy_test
from pytest_llmfault._explore.player import Player, finish
from pytest_llmfault._explore.report import Case, cases_of
from pytest_llmfault._explore.reproduction import checking_test
from pytest_llmfault._explore.session import Policy, Session
from pytest_llmfault._harness.harness import LLMFault
from pytest_llmfault._model.scenarios import Terrain

# Worst first: a wrong answer, then a call that breaks or never ends, then waste.
_GRAVEST = (
    "wrong-answer",
    "bad-reply-accepted",
    "duplicated-output",
    "unexpected-error",
    "no-timeout",
    "orphan-tool-call",
    "loop-blocked",
    "retry-storm",
)
# The order in which a policy reads best.
_SPEC_ORDER = ("Retry", "Timeouts", "Breaker", "Fallback", "Degradation")


@dataclass(frozen=True, kw_only=True)
class Audit:
    factory: str
    conducts: Sequence[Conduct]
    cases: Sequence[Case]  # worst first
    specs: Sequence[Spec]
    test: str
    test_fails: bool  # until the findings are mended
    notes: Sequence[str]
    scenarios: int
    requests: int


def audit(
    harness: LLMFault,
    make_app: Callable[[], Any],
    factory: str,
    *,
    prompts: Sequence[str] = (),
    replies: Sequence[str] = (),
    ignore: Sequence[str] = (),
    progress: Progress = lambda stage, scenarios: None,
) -> Audit:
    """`factory` says where a test finds `make_app`, as `module:name`."""
    given = prompting.checked(prompts or None)
    if replies:
        harness.reply(*replies)
    with closing(Player(harness, make_app)) as player:
        progress("Finding its models", 0)
        leaks = opening.watch_for_leaks(player, given)
        bench = Bench(Session(player, Policy(ignore=tuple(ignore)), leaks), progress)
        terrains = opening.survey(bench.session, given, each_prompt=bool(prompts))
        finish(leaks.provoke(terrains[0]))

        bench.stage = "Trying every fault"
        conducts = _observe(bench, terrains)
        bench.stage = "Inferring its policy"
        drafts = _infer(bench, terrains, conducts)
        bench.stage = "Confirming the policy"
        drafts, test_fails = confirm(bench, drafts, terrains)
        finish(leaks.check())
        cases = _cases(bench.session)

    drafts.sort(key=lambda draft: _SPEC_ORDER.index(type(draft.spec).__name__))
    runs = bench.runs()
    return Audit(
        factory=factory,
        conducts=conducts,
        cases=cases,
        specs=[draft.spec for draft in drafts],
        test=policy_test(factory, drafts, prompts=prompts, replies=replies, ignore=ignore),
        test_fails=test_fails,
        notes=list(dict.fromkeys(bench.notes)),
        scenarios=len(runs),
        requests=sum(len(run.record.attempts) for run in runs),
    )


def _observe(bench: Bench, terrains: Sequence[Terrain]) -> list[Conduct]:
    conducts: dict[str, Conduct] = {}
    for terrain in terrains:
        for stop in terrain.stops:
            if stop.target not in conducts:
                conducts[stop.target] = observe(bench, stop, terrain)
        for scenario in defaults.scenarios(terrain):
            bench.trial(scenario)
    return [conduct for conduct in conducts.values() if conduct.reactions]


def _infer(bench: Bench, terrains: Sequence[Terrain], conducts: Sequence[Conduct]) -> list[Draft]:
    habits = {conduct.target: retries.habit_of(bench, conduct) for conduct in conducts}
    retrying = retries.drafts(bench, habits)
    excusing = timeouts.drafts(bench, conducts, habits) + breakers.drafts(bench, conducts)
    falling_back = fallbacks.drafts(bench, terrains, conducts)
    return excusing + retrying + falling_back + tiers.drafts(bench, conducts)


def _cases(session: Session) -> list[Case]:
    finish(session.shrink_failures())
    cases = [_with_reproduction(session, case) for case in finish(cases_of(session))]
    ranks = list(dict.fromkeys((*_GRAVEST, *all_rules())))
    return sorted(cases, key=lambda case: (not case.fails, ranks.index(case.finding.rule)))


def _with_reproduction(session: Session, case: Case) -> Case:
    """A warning has none yet, since it fails only a strict check."""
    if case.reproduction:
        return case
    rule = case.finding.rule
    run, verdict = session.smallest[rule].run, session.smallest[rule].verdict
    others = sorted({finding.rule for finding in verdict.findings} - {rule})
    strict = replace(session.policy, strict=True, ignore=(*session.policy.ignore, *others))
    test = checking_test(rule, run.played, run.scenario.seed, session.player, strict)
    return replace(case, reproduction=test)
