"""How long `verify` takes to pass, and to fail with every finding shrunk.

CPU seconds, each the median of three runs after a first that warms the SDKs up. Hypothesis has
its default of 100 examples.
"""

import hypothesis

from benchmarks.measuring import cpu_seconds, judge, side_by_side
from fixtures import hardened_agent, tutorial_agent
from pytest_llmfault import LLMFault, SpecViolation, specs

SETTINGS = hypothesis.settings(hypothesis.settings.get_profile("default"), database=None)
FOUR_SPECS = (
    specs.Retry(max_attempts=3, backoff=specs.Backoff(initial=1, max=60, jitter=5)),
    specs.Breaker("openai", fail_max=5, reset_timeout=60, success_threshold=2),
    specs.Fallback("openai/gpt-4o", "anthropic"),
    specs.Degradation("full", "cached", "static", tier=lambda answer: answer.tier),
)


def verify(make_app, policy):
    with LLMFault() as llmfault:
        try:
            coverage = llmfault.verify(make_app, *policy, settings=SETTINGS)
        except SpecViolation as violation:
            return f"{len(violation.findings)} rules broken"
    return f"passed {coverage.scenarios} scenarios, {coverage.attempts:,} requests"


def measure(work, make_app, policy, outcome, at_most):
    details = []
    (seconds,) = side_by_side(
        lambda: cpu_seconds(lambda: details.append(verify(make_app, policy))), rounds=3
    )
    assert all(outcome in detail for detail in details), details
    judge(work, seconds, details[-1], at_most=at_most)


def main():
    measure("the hardened agent, four specs, s", hardened_agent.make_app, FOUR_SPECS, "passed", 3)
    measure(
        "the tutorial agent, six specs, with shrinking, s",
        tutorial_agent.make_app,
        tutorial_agent.SPECS,
        "broken",
        10,
    )
