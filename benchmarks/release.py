"""How fast `verify` and the audit are beside 0.2.0.

`verify` has Hypothesis's default of 100 examples, and is timed after the imports. An audit is a
whole process. Wall times need two idle cores.
"""

from benchmarks.comparing import (
    RELEASE,
    both_versions,
    judge_bounds,
    judge_speed,
    median_runs,
    require_verdict,
    show_findings,
)
from benchmarks.measuring import judge

ROUNDS = 3  # Work that takes minutes runs once.
LIMIT = 300  # seconds, after which either version is stopped
SHORT_LIMIT = 120  # for work that 0.2.0 does not finish, while its memory grows


def six_specs():
    """In CPU time, which a busy machine stretches less than the wall's."""
    verify_agent("hardened", "passed")
    verify_agent("tutorial", "failed")


def verify_agent(name, verdict):
    with both_versions() as versions:
        ours, released = median_runs(
            versions,
            lambda version: version.verify(f"fixtures.{name}_agent", limit=LIMIT),
            by="call_cpu",
            rounds=ROUNDS,
        )
    work = f"verify of the {name} agent in CPU"
    judge_speed(work, ours, released, by="call_cpu", at_least=3)
    require_verdict(work, ours, verdict)
    show_findings(ours, released)


def audit(name):
    with both_versions() as versions:
        return median_runs(
            versions, lambda version: version.audit(name, limit=LIMIT), by="wall", rounds=ROUNDS
        )


def tutorial_audit():
    ours, released = audit("fixtures.tutorial_agent:make_app")
    judge_speed("the audit of the tutorial agent", ours, released, by="wall", at_least=1)
    show_findings(ours, released)


def function_audit():
    function, released_function = audit("one_request:ask")
    factory, released_factory = audit("one_request:make_app")
    detail = (
        f"{function.wall:.1f} s against {factory.wall:.1f} s; "
        f"{released_function.wall / released_factory.wall:.2f} in {RELEASE}"
    )
    ratio = function.wall / factory.wall
    judge("the audit of a function, over that of a factory", ratio, detail, at_most=1.5)
    require_verdict("the audit of a factory", factory, "audited")
    print("     The function:")
    show_findings(function, released_function)
    print("     The factory:")
    show_findings(factory, released_factory)


def helpdesk():
    module, options = "fixtures.helpdesk.test_service", {"strict": True, "isolate": True}
    with both_versions() as versions:
        ours, released = (
            each.verify(module, limit=LIMIT, workers=2, **options) for each in versions
        )
    work = "verify of the helpdesk on two workers"
    judge_speed(work, ours, released, by="call_wall", at_least=3.6)
    judge_bounds(work, ours, seconds=30)
    require_verdict(work, ours, "passed")
    show_findings(ours, released)


def idle_workers():
    with both_versions() as versions:
        ours, released = (
            each.audit("idle_workers:make_app", limit=SHORT_LIMIT) for each in versions
        )
    judge_bounds("the audit beside 16 idle workers", ours, seconds=10, mib=512)
    show_findings(ours, released)


def wide_fan_out():
    with both_versions() as versions:
        ours, released = (each.verify("wide_fan_out", limit=SHORT_LIMIT) for each in versions)
    judge_bounds("verify of 1,000 requests at once", ours, seconds=30, mib=512)
    show_findings(ours, released)


def main():
    six_specs()
    tutorial_audit()
    function_audit()
    helpdesk()
    idle_workers()
    wide_fan_out()
