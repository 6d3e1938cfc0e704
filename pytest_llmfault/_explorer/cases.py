"""Turns each bug that a search reports into a case: its example, a test to paste, and notes."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

from pytest_llmfault._explorer.controls import without_faults
from pytest_llmfault._explorer.executor import Executor
from pytest_llmfault._explorer.explorer import Explorer
from pytest_llmfault._explorer.forks import ForkExecutor
from pytest_llmfault._explorer.leaks import may_come_from_leaked_state
from pytest_llmfault._explorer.reproduction import checking_test
from pytest_llmfault._explorer.trials import Trial
from pytest_llmfault._model.errors import StateLeak
from pytest_llmfault._model.findings import IMPACTS, Bug, Finding
from pytest_llmfault._model.observations import Observation
from pytest_llmfault._model.scenarios import Action, Ask, Scenario
from pytest_llmfault._reports.findings import Case
from pytest_llmfault._reports.printing import PrintedTest
from pytest_llmfault._specs import all_rules
from pytest_llmfault._subjects.program import finish
from pytest_llmfault._subjects.subject import Play

__tracebackhide__ = True

_MOST_LISTED = 8


async def cases_of(explorer: Explorer) -> list[Case]:
    """Once the search has been interrupted, this replays nothing."""
    with explorer.budget.until_stopped("replaying what was found"):
        return [await _case_of(explorer, bug) for bug in explorer.reported_bugs()]
    return [await _case_of(explorer, bug) for bug in explorer.reported_bugs()]


async def _case_of(explorer: Explorer, bug: Bug) -> Case:
    case = explorer.trials.case_of(bug)
    if case.fails:
        case = replace(case, notes=await _notes(explorer, case.finding))
    if case.fails or explorer.mode.reports_warnings_in_full:
        case = replace(case, reproduction=await _reproduction(explorer, bug))
    return case


def ranked(cases: Iterable[Case]) -> list[Case]:
    """By impact and level. Then a wrong answer comes first, and wasted requests last."""
    rules = all_rules()
    positions = {name: position for position, name in enumerate(rules)}

    def rank(case: Case) -> tuple[int, ...]:
        rule = rules[case.finding.rule]
        harm = not rule.reads_one_result, rule.is_about_retries
        return IMPACTS.index(case.finding.impact), not case.fails, *harm, positions[rule.id]

    return sorted(cases, key=rank)


def with_distinct_tests(cases: Iterable[Case]) -> Iterator[Case]:
    """Numbers the tests that share a name, since in one file the last would hide the others."""
    seen: Counter[str] = Counter()
    for case in cases:
        if test := case.reproduction:
            start, _, parameters = test.header.rpartition("(")
            name = start.rpartition(" ")[2]
            seen[name] += 1
            if seen[name] > 1:
                test = replace(test, header=f"{start}_{seen[name]}({parameters}")
        yield replace(case, reproduction=test)


async def _notes(explorer: Explorer, finding: Finding) -> tuple[str, ...]:
    trials, notes = explorer.trials, []
    if clause := trials.examples[finding.bug].observation.scenario.clause:
        notes.append(f"Found while trying: {clause}.")
    notes += _elsewhere(explorer, finding)
    symptoms = [rule for rule in trials.bugs_by_rule() if finding.rule in trials.causes_of(rule)]
    if symptoms:
        notes.append(f"It may be all that lies behind {', '.join(symptoms)}.")
    if explorer.executor.conditions.tolerated_defects:
        notes.append(
            "The provider refuses the application's request even with no fault, which the "
            "baseline accepts. The test below shows this finding only once that is fixed."
        )
    if not explorer.budget.is_interrupted and not await explorer.recurs(finding.bug):
        if explorer.executor.can_isolate:
            raise StateLeak(f"{finding.rule} may have come from an earlier scenario.")
        notes.append(
            "The scenario did not fail again when replayed. The application draws on "
            "randomness other than the `random` module's, or on state that outlives make_app()."
        )
    return tuple(notes)


async def _reproduction(explorer: Explorer, bug: Bug) -> PrintedTest:
    trial, policy = explorer.trials.examples[bug], explorer.policy
    if not trial.fails_with(bug):  # The test of a warning must use a strict check in order to fail.
        others = sorted({finding.rule for finding in trial.verdict.findings} - {bug.rule})
        policy = replace(policy, strict=True, ignore=(*policy.ignore, *others))
    seen = trial.observation
    control = without_faults(seen.scenario.actions) if _needs_control(explorer, trial) else ()
    may_play = bool(control) and not explorer.budget.is_interrupted
    if may_play and _control_hides(explorer, bug, control, seen):
        # A healthy call of another prompt, in the same history, is the next best control.
        for opening in ((), (Ask(explorer.prompts[-1]),)):
            opened = replace(seen.scenario, actions=(*opening, *seen.played))
            other = finish(explorer.executor.observe(Play(opened)))
            if bug in explorer.judged(other).bugs:
                seen, control = other, ()
                break
    seed = seen.scenario.seed
    controls = [control] if control else []
    if control and may_play and await _needs_second_control(explorer, bug, seen):
        controls.append(control)
    return checking_test(bug.rule, seen.played, seed, explorer.executor, policy, controls)


async def _needs_second_control(explorer: Explorer, bug: Bug, seen: Observation) -> bool:
    """Whether the bug shows only once two healthy runs have told what is noise."""
    control = await explorer.controls.of(seen.scenario.actions, seen.scenario.seed)
    if control is None:
        return False
    alone = explorer.judged(seen.compared_with(replace(control, control=None)))
    if bug in alone.bugs:
        return False
    return bug in explorer.judged(seen.compared_with(control)).bugs


def _needs_control(explorer: Explorer, trial: Trial) -> bool:
    """Whether `check` would come to another verdict from the scenario's history alone."""

    def broken_rules(judged: Trial) -> set[tuple[str, str]]:
        return {(finding.rule, finding.level) for finding in judged.verdict.findings}

    alone = explorer.judged(trial.observation.compared_with(None))
    return broken_rules(alone) != broken_rules(trial)


def _control_hides(
    explorer: Explorer, bug: Bug, control: tuple[Action, ...], seen: Observation
) -> bool:
    """Whether a control hides the bug in a pasted test, where the two share the module's state."""
    if explorer.executor.subject.calls_are_processes:
        return False
    if not (isinstance(explorer.executor, ForkExecutor) and explorer.executor.is_isolated):
        return False

    def shows_when_pasted(shared: Executor) -> bool:
        healthy = finish(shared.observe(Play(Scenario(control))))
        again = finish(shared.observe(Play(seen.scenario)))
        return bug in explorer.judged(again.compared_with(healthy.record)).bugs

    try:
        return not explorer.executor.in_one_fork(shows_when_pasted)
    except Exception as error:
        if not may_come_from_leaked_state(error):
            raise
        return True


def _elsewhere(explorer: Explorer, shown: Finding) -> list[str]:
    """The other single faults that break the same rule, each of which may be a bug of its own."""
    places: dict[str, dict[str, None]] = {}
    for finding in explorer.trials.findings(shown.rule):
        if place := _place(finding):
            places.setdefault(place[0], {})[place[1]] = None
    if place := _place(shown):
        places.get(place[0], {}).pop(place[1], None)
    listed = [f"{target}: {_some(list(kinds))}" for target, kinds in places.items() if kinds]
    return [f"Also broken on {'; '.join(listed)}."] if listed else []


def _place(finding: Finding) -> tuple[str, str] | None:
    if any(attempt.outcome == "ok" for attempt in finding.attempts[:1]):
        return None  # it began with a reply, so the fault that followed is beside the point
    faulted = {(f"{a.provider}/{a.model}", a.fault.kind) for a in finding.attempts if a.fault}
    return faulted.pop() if len(faulted) == 1 else None


def _some(kinds: list[str]) -> str:
    more = len(kinds) - _MOST_LISTED
    return ", ".join(kinds[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")
