"""Verifies each route of a web application that asks a model, one after another."""

from collections.abc import Awaitable, Callable, Sequence

from pytest_llmfault._explorer.executor import Executor
from pytest_llmfault._explorer.routes import AS_KEYWORDS, RouteFinder
from pytest_llmfault._model.errors import NotExercised
from pytest_llmfault._reports.reach import merged
from pytest_llmfault._subjects.web.application import WebApplication
from pytest_llmfault._verify.conclusion import Coverage

__tracebackhide__ = True


async def verify_routes(
    executor: Executor, prompt: str, verify_one: Callable[[], Awaitable[Coverage]]
) -> Coverage:
    """All routes share the executor's event loop, to which a module's locks are tied."""
    application = executor.subject
    assert isinstance(application, WebApplication)
    given, finder = application.target, RouteFinder(executor, prompt, AS_KEYWORDS)
    try:
        if not given.is_incomplete:
            try:
                return await verify_one()
            except NotExercised:  # The response may show why.
                await finder.require_accepted(await finder.describe())
                raise
        found = await finder.find(await finder.describe())
        if not found.are_made_up:
            await finder.require_accepted(await finder.describe())
        coverages = []
        for route in found.routes:
            application.aim(route.target)
            try:
                coverages.append(await verify_one())
            except NotExercised as error:
                error.add_note(f"The route was {route.describe(AS_KEYWORDS)}")
                raise
        return _joined(coverages, found.notes)
    finally:
        application.aim(given)


def _joined(coverages: Sequence[Coverage], notes: Sequence[str]) -> Coverage:
    def all_of(field: str) -> tuple[str, ...]:
        return tuple(dict.fromkeys(item for each in coverages for item in getattr(each, field)))

    warnings = {finding.rule: finding for each in coverages[::-1] for finding in each.warnings}
    return Coverage(
        scenarios=sum(each.scenarios for each in coverages),
        attempts=sum(each.attempts for each in coverages),
        targets=all_of("targets"),
        kinds=frozenset(all_of("kinds")),
        clauses={
            spec: frozenset().union(*(each.clauses[spec] for each in coverages))
            for spec in coverages[0].clauses
        },
        warnings=tuple(warnings.values()),
        reach=merged(each.reach for each in coverages),
        unchecked=(*notes, *all_of("unchecked")),
        shortfall=all_of("shortfall"),
    )
