"""The scenarios that `verify` plays for `Retry`."""

from collections.abc import Iterator

from pytest_llmfault import faults
from pytest_llmfault._model.profiles import AppProfile, Endpoint
from pytest_llmfault._model.scenarios import Heal, Scenario
from pytest_llmfault._specs.backoff import Backoff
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
    backoff: Backoff | None, deadline: float | None, endpoint: Endpoint, profile: AppProfile
) -> Iterator[Scenario]:
    """A Retry-After at the cap, one that fits the deadline only once, and one just past it."""
    longest = backoff.max if backoff else None
    waits = [longest] if longest else []
    if deadline:
        waits += min(round(deadline * 0.6, 3), longest or LONGEST_WAIT), deadline + 1
    for wait in waits:
        outage = endpoint.outage(faults.rate_limit(retry_after=wait))
        yield endpoint.scenario("Retry-After near a limit", outage, profile.ask)
