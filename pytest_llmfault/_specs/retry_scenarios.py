"""The scenarios that `verify` plays for `Retry`."""

from collections.abc import Iterator

from pytest_llmfault import faults
from pytest_llmfault._model.profiles import AppProfile, Endpoint
from pytest_llmfault._model.scenarios import Heal, Scenario
from pytest_llmfault._specs.ranges import Seconds, as_range
from pytest_llmfault._specs.spec import DOWN, LONGEST_WAIT


def around_max_attempts(
    max_attempts: int, endpoint: Endpoint, profile: AppProfile
) -> Iterator[Scenario]:
    new_calls = profile.new_calls()
    ask, other = next(new_calls), next(new_calls)
    if max_attempts > 1:
        short = endpoint.inject(faults.unavailable(times=max_attempts - 1))
        yield endpoint.scenario("one failure short of max_attempts", short, ask, short, other)
    exact = endpoint.inject(faults.unavailable(times=max_attempts))
    yield endpoint.scenario(
        "exactly max_attempts failures", exact, ask, Heal(endpoint.target), other
    )
    if max_attempts > 2:
        # An application that counts each kind of error apart gives each a full set of attempts.
        mixed = (DOWN, faults.rate_limit(), faults.connect_error()) * max_attempts
        yield endpoint.scenario("failures of mixed kinds", endpoint.inject(*mixed), ask)


def around_time_limits(
    longest: float | None, deadline: Seconds | None, endpoint: Endpoint, profile: AppProfile
) -> Iterator[Scenario]:
    """The longest Retry-After, one that fits the deadline only once, and one just past it."""
    waits = [longest] if longest else []
    earliest, latest = as_range(deadline or 0)
    if latest:
        waits += min(round(latest * 0.6, 3), longest or LONGEST_WAIT), latest + 1
    for wait in waits:
        outage = endpoint.outage(faults.rate_limit(retry_after=wait))
        yield endpoint.scenario("Retry-After near a limit", outage, profile.ask)
    if latest:
        # The Retry-After uses up the time, and the next failure shows whether any is left.
        for wait in (round(earliest * 0.8, 3), latest + 1):
            script = endpoint.inject(faults.rate_limit(retry_after=wait), DOWN)
            yield endpoint.scenario("a failure on either side of the deadline", script, profile.ask)
