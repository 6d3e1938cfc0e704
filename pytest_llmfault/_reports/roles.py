"""Why each request was sent: as a first try, a retry or a fallback. Every timeline says so."""

from itertools import pairwise
from typing import Literal, NamedTuple

from pytest_llmfault._analysis import Analysis


class AttemptRole(NamedTuple):
    name: Literal["first", "retry", "sdk-retry", "fallback"] = "first"
    follows: int | None = None  # the number of the attempt that this one replaces
    wait: float | None = None  # None for a retry that was sent while that attempt was still open


def roles_of(analysis: Analysis) -> dict[int, AttemptRole]:
    """The role of each attempt, by its number."""
    roles = {attempt.number: AttemptRole() for attempt in analysis.record.all_attempts}
    for step in analysis.all_steps:
        for primary, fallback in pairwise(step.sequences):
            first = fallback.first.number
            earlier = (attempt.number for attempt in primary.attempts if attempt.number < first)
            roles[first] = AttemptRole("fallback", max(earlier, default=None))
        for to_one_target in step.sequences:
            for resend in to_one_target.resends:
                roles[resend.attempt.number] = AttemptRole(
                    "sdk-retry" if resend.by_sdk else "retry", resend.failed.number, resend.wait
                )
    return roles
