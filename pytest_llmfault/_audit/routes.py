"""Audits each route of a web application that asks a model, and joins the results."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace

from pytest_llmfault._audit import advice
from pytest_llmfault._audit.audit import Audit, AuditOptions
from pytest_llmfault._audit.inference.policy import InferredPolicy
from pytest_llmfault._audit.loading import load
from pytest_llmfault._audit.loading.functions import load_function
from pytest_llmfault._audit.loading.modules import object_named
from pytest_llmfault._audit.loading.named import NamedSubject
from pytest_llmfault._audit.progress import Progress
from pytest_llmfault._audit.startup import Unauditable, describe
from pytest_llmfault._clock import real_monotonic
from pytest_llmfault._explorer.cases import ranked
from pytest_llmfault._explorer.executor import Executor
from pytest_llmfault._explorer.routes import AS_FLAGS, FoundRoutes, Route, RouteFinder
from pytest_llmfault._explorer.routes.advice import NoRoute, ending_of
from pytest_llmfault._model.errors import HarnessError, NotExercised
from pytest_llmfault._model.findings import Bug
from pytest_llmfault._reports.findings import Case
from pytest_llmfault._reports.reach import merged
from pytest_llmfault._simulation.forking.messages import raised_by
from pytest_llmfault._subjects.program import Program, finish
from pytest_llmfault._subjects.web.application import WebApplication
from pytest_llmfault._workspace import received_interrupt

_BRIEFLY = " It shares its stages with an earlier route, and met fewer faults."

_WEIGHT_OF_A_NEW_ROUTE = 3  # in the default bound on work, beside one whose stages are known

AuditOne = Callable[[Program, AuditOptions], Audit]


def audit_routes(
    named: NamedSubject,
    found: FoundRoutes,
    options: AuditOptions,
    progress: Progress,
    audit_one: AuditOne,
) -> Audit:
    audits: list[Audit] = []
    refusals: list[Unauditable] = []
    notes, untried = [*found.notes], []

    def weight_of(route: Route) -> int:
        return _WEIGHT_OF_A_NEW_ROUTE if route.is_new else 1

    for index, route in enumerate(found.routes):
        if audits and _has_stopped(options):
            untried.append(route.name)
            continue
        progress.say(f"Auditing {route.name}")
        is_brief = bool(audits) and not (
            route.is_new or options.exhaustive or options.infers_policy
        )
        own = replace(
            _with_share(options, len(found.routes) - index),
            is_brief=is_brief,
            share_of_work=weight_of(route) / sum(map(weight_of, found.routes)),
        )
        try:
            audit = audit_one(load(replace(named, requests=route.requests)), own)
        except Unauditable as error:
            refusals.append(error)
            untried.append(f"{route.name} ({error.args[0].rstrip('.')})")
            continue
        behaviours = [replace(each, route=route.name) for each in audit.behaviours]
        cause, missing = audit.shortfall[:1], audit.shortfall[1:]
        shortfall = [*cause, *(f"{route.name}: {line}" for line in missing)]
        audits.append(replace(audit, behaviours=behaviours, shortfall=shortfall))
        notes.append(f"Audited {route.describe(AS_FLAGS)}{_BRIEFLY if is_brief else ''}")
    if not audits:
        raise refusals[0]
    return _joined(audits, notes, [f"Not audited: {'; '.join(untried)}."] if untried else [])


def find_routes(named: NamedSubject, executor: Executor, prompt: str) -> FoundRoutes:
    """The executor's subject is the application."""
    finder = RouteFinder(executor, prompt, AS_FLAGS)
    try:
        description = finish(finder.describe())
    except HarnessError:
        raise
    except (Exception, SystemExit) as error:
        raise Unauditable(
            f"As it started, the application raised {describe(raised_by(error))}.",
            *advice.for_start(executor, error),
            shows_shape=False,
        ) from None
    is_a_function = inspect.isroutine(object_named(named.path, "application"))
    if description.failure and is_a_function and not named.has_request:
        load_function(named)  # It only has the arguments of one, and this says how to give them.
    try:
        found = finish(finder.find(description))
        if not found.are_made_up:
            finish(finder.require_accepted(description))
    except NotExercised as error:
        application = executor.subject
        assert isinstance(application, WebApplication)
        if isinstance(error, NoRoute) and error.failed:
            tried = error.failed[0]
            aim = functools.partial(application.aim, tried.target)
            if lines := advice.for_surroundings(executor, prompt, aim):
                what = f"With no fault, {ending_of(tried)}"
                raise Unauditable(what, *lines, shows_shape=False) from None
        raise Unauditable(
            *str(error).splitlines(), *executor.unchecked(), shows_shape=False
        ) from None
    return found


def _has_stopped(options: AuditOptions) -> bool:
    deadline = options.deadline
    return bool(received_interrupt()) or (deadline is not None and real_monotonic() >= deadline.at)


def _with_share(options: AuditOptions, routes_left: int) -> AuditOptions:
    """The routes that do most come first, and each may take half of what is left of the budget."""
    if options.deadline is None:
        return options
    now = real_monotonic()
    at = now + (options.deadline.at - now) / min(routes_left, 2)
    return replace(options, deadline=replace(options.deadline, at=at))


def _joined(audits: Sequence[Audit], notes: Sequence[str], untried: Sequence[str]) -> Audit:
    cases: dict[Bug, Case] = {}
    for case in ranked(case for audit in audits for case in audit.cases):
        cases.setdefault(case.finding.bug, case)
    return replace(
        audits[-1],
        behaviours=[each for audit in audits for each in audit.behaviours],
        cases=list(cases.values()),
        policy=_joined_policy([audit.policy for audit in audits if audit.policy]),
        notes=list(dict.fromkeys([*notes, *(note for audit in audits for note in audit.notes)])),
        unused_replies=[
            note
            for note in audits[0].unused_replies
            if all(note in a.unused_replies for a in audits)
        ],
        reach=merged(audit.reach for audit in audits),
        shortfall=list(
            dict.fromkeys([*(s for audit in audits for s in audit.shortfall), *untried])
        ),
        scenarios=sum(audit.scenarios for audit in audits),
        requests=sum(audit.requests for audit in audits),
    )


def _joined_policy(policies: Sequence[InferredPolicy]) -> InferredPolicy | None:
    """One test, which verifies each route in turn."""
    if not policies:
        return None
    test = replace(
        max((each.test for each in policies), key=lambda test: len(test.header)),
        imports=frozenset(name for each in policies for name in each.test.imports),
        body=list(dict.fromkeys(line for each in policies for line in each.test.body)),
    )
    notes = dict.fromkeys(note for each in policies for note in each.notes)
    return replace(policies[0], test=test, notes=list(notes))
