"""The two ways in which a finding is left out: it is explained by another, or it is excused."""

import pytest

from pytest_llmfault import faults, specs
from pytest_llmfault._specs import judge
from pytest_llmfault._specs.rules import explanations
from tests.analysis.histories import DOWN, call, history, send, table, wait

RETRY = specs.Retry(3)
GIVES_UP, HAS_A_BUG = call(send(DOWN)), call(send(DOWN), raises=TypeError())
FUTILE = call(send(faults.auth_error()), wait(1), send(faults.auth_error()))

FOUND = table(
    cause_in_the_same_call=([HAS_A_BUG], [RETRY], {}, ["unexpected-error"]),
    cause_in_another_call=(
        [HAS_A_BUG, GIVES_UP],
        [RETRY],
        {},
        ["retry-missing", "unexpected-error"],
    ),
    cause_ignored=([HAS_A_BUG], [RETRY], {"ignore": "unexpected-error"}, ["retry-missing"]),
    default_rule=([FUTILE], [], {}, ["permanent-retried"]),
    excused_by_a_spec=([FUTILE], [RETRY], {}, ["retry-permanent-fault"]),
    spec_on_another_target=(
        [FUTILE],
        [specs.Retry(3, target="anthropic")],
        {},
        ["permanent-retried"],
    ),
    omission_excused=([GIVES_UP], [RETRY, specs.Budget(attempts=1)], {}, []),
    excused_by_an_explorer=([FUTILE], [], {"excuses": lambda breach: breach.call == 1}, []),
)


@pytest.mark.parametrize(("events", "policy", "options", "expected"), **FOUND)
def test_what_is_reported(events, policy, options, expected):
    assert [f.rule for f in judge(history(*events), policy, **options).findings] == expected


def test_a_cause_counts_only_in_its_scope_and_if_the_history_allows_it():
    first, second = judge(history(GIVES_UP, GIVES_UP), [RETRY]).findings
    early = {"breaker-opened-early"}
    assert explanations(first, "search", early) == set()  # no breaker opens before a failure
    assert explanations(second, "search", early) == early
    assert explanations(second, "call", early) == set()
