"""The audit from start to end: survey, observe, and gather the findings."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace

from pytest_llmfault._analysis.results import has_failed
from pytest_llmfault._audit import (
    advice,
    given_replies,
    outside,
    readers,
    real_time,
    searching,
    startup,
)
from pytest_llmfault._audit.behaviour import Behaviour, with_tiers
from pytest_llmfault._audit.inference.policy import InferredPolicy, VerifyCall, infer_policy
from pytest_llmfault._audit.inference.prober import Prober
from pytest_llmfault._audit.keys import Keys
from pytest_llmfault._audit.loading import command_line, search_path
from pytest_llmfault._audit.opening import Opening
from pytest_llmfault._audit.progress import Progress
from pytest_llmfault._explorer import prompts as prompting
from pytest_llmfault._explorer import survey
from pytest_llmfault._explorer.budget import MOST_WORK, Deadline, SearchBudget, SearchStopped
from pytest_llmfault._explorer.cases import cases_of, ranked
from pytest_llmfault._explorer.executor import Executor
from pytest_llmfault._explorer.explorer import Explorer, SearchMode
from pytest_llmfault._explorer.leaks import Canaries
from pytest_llmfault._model.profiles import AppProfile
from pytest_llmfault._model.scenarios import Ask, Scenario
from pytest_llmfault._reports.baseline import Searched
from pytest_llmfault._reports.findings import Case
from pytest_llmfault._reports.reach import Reach
from pytest_llmfault._simulation.simulation import Simulation
from pytest_llmfault._specs import all_rules
from pytest_llmfault._specs.defaults.requests import INVALID_REQUEST
from pytest_llmfault._specs.verdict import Policy
from pytest_llmfault._subjects.factories import FactoryOrFunction
from pytest_llmfault._subjects.program import Program, finish
from pytest_llmfault._subjects.subject import Conditions

_DEAD_END = (
    "With no fault, no reply was seen to reach the result or a file. The call may end before its "
    "real work, which would then not be audited. If so, give a --prompt that leads there, or a "
    "reply in a [[tool.llmfault.audit.replies]] table."
)
_MODE = SearchMode(
    name="audit", most_bugs_per_rule=3, reports_warnings_in_full=True, spares_the_recorder=True
)
_MARK_THE_PROMPT = "Write {prompt} in its input, in place of the text that may vary."
_ONE_INPUT = (
    "Not tried: the scenarios that need different prompts, such as those for caches, breakers and "
    f"answers that reach the wrong caller, since the program has one input. {_MARK_THE_PROMPT}"
)


@dataclass(frozen=True, kw_only=True)
class AuditOptions:
    """The command's options."""

    prompts: Sequence[str] = ()
    ignore: Sequence[str] = ()
    answer: str | None = None
    tier: str | None = None
    infers_policy: bool = False
    deadline: Deadline | None = None
    exhaustive: bool = False
    is_brief: bool = False  # Another route has had its longer scenarios tried on the same stages.
    only: tuple[str, ...] = ()  # kinds of fault, severities or `resend` values
    env: Mapping[str, str] = field(default_factory=dict)  # These are set already.
    keys: Keys = field(default_factory=Keys)
    share_of_work: float = 1  # The routes of a web application share the default bound.

    @property
    def most_work(self) -> float:
        """A user who gives a budget has said how long to wait, and a policy needs every fault."""
        is_lifted = self.deadline or self.exhaustive or self.infers_policy
        return math.inf if is_lifted else self.share_of_work * MOST_WORK


@dataclass(frozen=True, kw_only=True)
class Audit:
    name: str  # of the subject
    behaviours: Sequence[Behaviour]
    cases: Sequence[Case]  # The worst comes first.
    policy: InferredPolicy | None
    notes: Sequence[str]
    unused_replies: Sequence[str]  # further notes, which hold only if they do for every route
    reach: Reach
    shortfall: Sequence[str]  # why the search was stopped early, and what it did not try
    scenarios: int
    requests: int
    known: Searched  # What a baseline accepted.


def audit(
    simulation: Simulation,
    program: Program,
    name: str,
    options: AuditOptions | None = None,
    progress: Progress | None = None,
    executor_for: Callable[[Program, Conditions], Executor] = Executor,
) -> Audit:
    """`name` is what the report calls the program."""
    options, progress = options or AuditOptions(), progress or Progress()
    if program.keeps_real_time and options.infers_policy:
        problem = f"--policy needs simulated time, and {name} asks through the server."
        raise startup.Unauditable(problem, shows_shape=False)
    given = prompting.checked(options.prompts or None)
    answer, tier = (
        readers.reader("--answer", options.answer),
        readers.reader("--tier", options.tier),
    )
    conditions = Conditions(simulation, ignore=tuple(options.ignore), exhaustive=options.exhaustive)
    with (
        given_replies.noted_on_failure(simulation, program.learned),
        executor_for(program, conditions) as executor,
    ):
        executor.readers += filter(None, (answer, tier))
        how = ", with a process for each scenario" if executor.is_isolated else ""
        progress.begin(f"Finding its models{how}")
        leaks = startup.watch_for_leaks(executor, given)
        if options.prompts and not program.takes_prompts:
            raise startup.Unauditable(
                f"--prompt has no effect on {name}. {_MARK_THE_PROMPT}", shows_shape=False
            )
        refused = _refused_when_healthy(executor, leaks, given[0])
        if refused is not None:
            # Nothing else could be seen of an application whose every call is refused.
            conditions.ignore += (INVALID_REQUEST.id,)
            leaks = startup.watch_for_leaks(executor, given)
        policy = Policy(answer=answer, ignore=conditions.ignore)
        deadline = options.deadline
        if program.keeps_real_time and not options.exhaustive:
            deadline = deadline or Deadline.after(real_time.BUDGET)
        most_work = math.inf if program.keeps_real_time else options.most_work
        budget = SearchBudget.for_search(conditions, deadline, most_work)
        explorer = Explorer(executor, policy, _MODE, leaks, budget=budget, only=options.only)
        profiles: list[AppProfile] = []
        finish(survey.play_along(explorer, leaks, given if options.prompts else given[:1]))
        warnings = [_DEAD_END] if explorer.healthy_runs.is_dead_end else []
        for warning in warnings:
            progress.say(warning)
        readers.require_readable(executor, given[0], {"--answer": answer, "--tier": tier})
        tier_fields = [] if tier else readers.possible_tier_fields(executor, given[0])
        with budget.until_stopped(survey.WORK):
            profiles = startup.survey(explorer, given, each_prompt=bool(options.prompts))
            finish(survey.provoke_leaks(explorer, leaks, profiles[0]))

        prober = Prober(explorer, leaks, progress)
        with explorer.observed_by(prober.note) if options.infers_policy else nullcontext():
            tabulator = searching.search(explorer, profiles, progress, is_brief=options.is_brief)
        behaviours = tabulator.by_stage()
        _require_a_fault(explorer, options.only)
        records = [reaction.record for each in behaviours for reaction in each.reactions]
        tier = tier or readers.field_that_names_a_tier(tier_fields, records)
        inferred = None
        if options.infers_policy:
            keywords = {
                "prompts": list(options.prompts),
                "answer": answer,
                "ignore": list(conditions.ignore),
                "isolate": executor.is_isolated,
            }
            call = VerifyCall(
                program=program,
                setup=[call for _, call in simulation.shared_setup],
                keywords=keywords,
            )
            with budget.until_stopped("inferring the policy"):
                if not budget.is_complete:
                    raise SearchStopped
                inferred = infer_policy(prober, profiles, tabulator.by_model(), tier, call)
        found = ranked([*(refused or ()), *_cases(explorer)])
        finish(leaks.check_before_report(budget))

    observations = [trial.observation for trial in explorer.trials.values()]
    records = [simulation.provider.record(), *(observation.record for observation in observations)]
    records.insert(0, advice.met_by(executor))
    refusals = advice.notes_on_refusals(records, simulation.project.confinement)
    given_keys = {name for record in records for name in record.given_keys}
    is_a_main = isinstance(program, FactoryOrFunction) and not program.takes_prompts
    opening = Opening(
        variables=options.env,
        key_lines=options.keys.lines_for_a_test(given_keys),
        import_needs_keys=options.keys.is_read_at_import,
        folders=search_path.added,
        hides_arguments=command_line.was_parsed() or is_a_main,
        confining=outside.confining_line(records, simulation.project.confinement),
    )
    notes = [*warnings, *_narrowing_notes(options.only), *options.keys.notes(given_keys)]
    if program.keeps_real_time:
        notes += real_time.notes(explorer.trials.values())
    elif not program.takes_prompts:
        notes.append(_ONE_INPUT)
    if is_a_main:
        notes.append("What a function prints is not judged. To have that, audit it as a command.")
    return Audit(
        name=name,
        behaviours=[with_tiers(each, tier) for each in behaviours] if tier else behaviours,
        cases=[opening.added_to_case(case) for case in found],
        policy=inferred and replace(inferred, test=opening.added_to(inferred.test)),
        notes=list(dict.fromkeys([*notes, *refusals, *executor.notes()])),
        unused_replies=given_replies.unused(simulation, program.learned),
        reach=explorer.reach.reach(),
        shortfall=budget.shortfall(),
        scenarios=explorer.scenarios + prober.scenarios,
        requests=explorer.requests + prober.requests,
        known=known.searched if (known := simulation.project.known) else Searched(),
    )


def _require_a_fault(explorer: Explorer, only: Sequence[str]) -> None:
    """An audit that has tried no fault must not look like one that has found nothing."""
    wanted = (trial for scenario, trial in explorer.trials.items() if explorer.is_wanted(scenario))
    events = (event for trial in wanted for event in trial.observation.record.events)
    if explorer.budget.is_interrupted or any(event.fault for event in events):
        return
    if not explorer.budget.is_complete:
        problem = "The budget was spent before any fault could be tried."
    elif only:
        problem = f"--only {','.join(only)} selects no fault that its requests can meet."
    else:
        return
    raise startup.Unauditable(problem, shows_shape=False)


def _refused_when_healthy(executor: Executor, leaks: Canaries, prompt: str) -> list[Case] | None:
    """None, unless a call with no fault fails because the provider refuses its request."""
    call = leaks.first_call
    if not (call and has_failed(call) and call.attempts and call.attempts[-1].defect):
        return None
    others = [rule for rule in all_rules() if rule != INVALID_REQUEST.id]
    explorer = Explorer(executor, Policy(), _MODE, leaks)
    explorer.ignored += tuple(others)
    finish(explorer.observe(Scenario((Ask(prompt),))))
    note = "This happens with no fault. The rest of the audit ran as if the request were accepted."
    return [replace(case, notes=(note,)) for case in _cases(explorer)]


def _cases(explorer: Explorer) -> list[Case]:
    finish(explorer.drop_known())
    finish(explorer.shrink_failures())
    return finish(cases_of(explorer))


def _narrowing_notes(only: Sequence[str]) -> Iterator[str]:
    if only:
        yield f"Only the scenarios with these faults were tried: {', '.join(only)}."
