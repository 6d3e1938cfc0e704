"""The default search reports the rules that the exhaustive one does, on every application we have.

Each application gets one of ten seeds. LLMFAULT_CORPUS_SEEDS gives it more of them.
"""

import functools
import importlib
import os
import zlib

import hypothesis
import pytest
from hypothesis import core

from fixtures import tutorial_agent
from fixtures.corpus.bugs import BUGS
from pytest_llmfault import LLMFault, SpecViolation
from tests.verify.test_corpus import CORRECT, _without_logs  # noqa: F401  (a fixture)
from tests.verify.test_field import CASES

pytestmark = [pytest.mark.slow, pytest.mark.current_sdks]

ROUNDS = range(int(os.environ.get("LLMFAULT_CORPUS_SEEDS", "1")))
UNSHRUNK = hypothesis.settings(
    hypothesis.settings.get_profile("default"), database=None, phases=[hypothesis.Phase.generate]
)
# These have a bug that both searches report. A drawn scenario shows a further symptom of it, in
# whichever search happens to draw one.
BY_CHANCE = ("bug:OpensOneEarly", "field:both_models_rerolled:True")


def reported(seed, make_app, policy, **options):
    try:
        with LLMFault(seed=seed) as llmfault:
            findings = llmfault.verify(
                make_app, *policy, **options | {"settings": UNSHRUNK}
            ).warnings
    except SpecViolation as violation:
        findings = violation.findings
    return {(finding.rule, finding.level) for finding in findings}


@pytest.fixture(params=ROUNDS)
def assert_same(request, monkeypatch):
    def compare(name, make_app, policy, **options):
        seed = (zlib.crc32(name.encode()) + request.param) % 10
        monkeypatch.setattr(core, "global_force_seed", seed)  # as --hypothesis-seed does
        default = reported(seed, make_app, policy, **options)
        exhaustive = reported(seed, make_app, policy, exhaustive=True, **options)
        if name in BY_CHANCE and default != exhaustive and default & exhaustive:
            pytest.xfail(f"only one search drew a scenario that breaks {default ^ exhaustive}")
        assert default == exhaustive

    return compare


@pytest.mark.parametrize("name", [*CORRECT, "tutorial_agent"])
def test_an_application_of_the_corpus(assert_same, name):
    app = CORRECT.get(name, tutorial_agent)
    assert_same(f"ok:{name}", app.make_app, app.SPECS)


@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug(assert_same, name):
    assert_same(f"bug:{name}", BUGS[name].app.make_app, BUGS[name].specs)


@pytest.mark.parametrize("buggy", [True, False])
@pytest.mark.parametrize("name", CASES)
def test_a_field_report(assert_same, name, buggy):
    case = importlib.import_module(f"fixtures.field.{name}")
    make_app, options = functools.partial(case.make_app, buggy), getattr(case, "OPTIONS", {})
    assert_same(f"field:{name}:{buggy}", make_app, case.SPECS, **options)


@pytest.mark.timeout(1800)
def test_the_helpdesk(assert_same):
    from fixtures.helpdesk import test_service as helpdesk

    options = {"strict": True, "isolate": True, "workers": 2}
    assert_same("helpdesk", helpdesk.make_app, helpdesk.SPECS, **options)
