"""The default search plays less than the exhaustive one, and must not find less."""

import asyncio
import contextlib
import os
import signal
import threading
import time

import hypothesis
import openai
import pytest

from pytest_llmfault import (
    NotExercised,
    ResilienceWarning,
    SpecViolation,
    ToolCall,
    faults,
    specs,
)
from pytest_llmfault._explorer import budget
from pytest_llmfault._explorer.executor import Executor
from pytest_llmfault._verify import conclusion
from tests.sdks import achat, user

DIRECTED = hypothesis.settings(database=None, phases=[])
SHRUNK = hypothesis.settings(database=None, phases=[hypothesis.Phase.shrink])


class Unusable(Exception):
    pass


def new_client():
    return openai.OpenAI(timeout=30, max_retries=0)


def complete(client, prompt):
    reply = client.chat.completions.create(model="gpt-4o", messages=user(prompt))
    choices = getattr(reply, "choices", None)
    if not choices or choices[0].finish_reason != "stop" or not choices[0].message.content:
        raise Unusable
    return choices[0].message.content


def make_careful():
    client = new_client()

    def ask(prompt):
        try:
            return complete(client, prompt)
        except Exception as error:
            raise Unusable from error

    return ask


def broken_rules(llmfault, make_app, *policy, **options):
    with pytest.raises(SpecViolation) as raised:
        llmfault.verify(make_app, *policy, **{"settings": DIRECTED} | options)
    return {finding.rule: finding for finding in raised.value.findings}


@pytest.fixture
def plays(monkeypatch):
    """Each play of a scenario that is judged, with what it came to."""
    seen, run = [], Executor.run

    async def noting(executor, job):
        observation, verdict = await run(executor, job)
        if job.judge:
            seen.append((job.play, observation))
        return observation, verdict

    monkeypatch.setattr(Executor, "run", noting)
    return seen


def test_the_default_search_tries_every_fault_in_fewer_requests(llmfault):
    default = llmfault.verify(make_careful, settings=DIRECTED)
    exhaustive = llmfault.verify(make_careful, settings=DIRECTED, exhaustive=True)
    assert default.complete
    assert str(default).startswith("Verified in ")
    assert default.kinds == exhaustive.kinds
    assert default.reach == exhaustive.reach
    assert default.attempts < exhaustive.attempts


def test_only_the_exhaustive_search_plays_and_records_everything(llmfault, plays):
    llmfault.verify(make_careful, settings=DIRECTED)
    assert any(seen.skipped_epilogue for _, seen in plays)
    assert any(play.recording == "nothing" for play, _ in plays)
    plays.clear()
    llmfault.verify(make_careful, settings=DIRECTED, exhaustive=True)
    assert not any(seen.skipped_epilogue for _, seen in plays)
    assert {play.recording for play, _ in plays} == {"lines"}


def test_a_branch_that_no_traffic_shows_still_gets_its_epilogue(llmfault):
    def make_app():
        client, is_off = new_client(), threading.Event()

        def ask(prompt):
            if is_off.is_set():
                raise Unusable
            try:
                return complete(client, prompt)
            except Exception as error:
                if getattr(error, "status_code", None) == 504:
                    is_off.set()
                raise Unusable from error

        return ask

    assert "gateway_timeout" in broken_rules(llmfault, make_app)["no-recovery"].observed


def test_a_fault_that_only_leaves_other_data_still_gets_its_epilogue(llmfault):
    pauses = {502: 30_000, 503: 30}

    def make_app():
        client, resting_until = new_client(), [0]

        def ask(prompt):
            if time.monotonic() < resting_until[-1]:
                raise Unusable
            try:
                return complete(client, prompt)
            except Exception as error:
                pause = pauses.get(getattr(error, "status_code", None), 0)
                resting_until.append(time.monotonic() + pause)
                raise Unusable from error

        return ask

    assert "bad_gateway" in broken_rules(llmfault, make_app)["no-recovery"].observed


def test_a_transient_fault_does_not_stand_for_a_permanent_one_in_a_later_turn(llmfault):
    """The first request treats all errors alike, by giving up. The later ones retry them all."""

    def make_app():
        client = new_client()

        def ask(prompt):
            for part in range(3):
                for attempts_left in (1, 0) if part else (0,):
                    try:
                        prompt = complete(client, f"Part {part}: {prompt}")
                        break
                    except Exception as error:
                        if not attempts_left:
                            raise Unusable from error
                        time.sleep(60)
            return prompt

        return ask

    assert "permanent-retried" in broken_rules(llmfault, make_app)


def test_a_stage_in_the_middle_of_a_pipeline_meets_every_fault(llmfault):
    def make_app():
        client = new_client()

        def ask(prompt):
            try:
                text = complete(client, f"Plan: {prompt}")
                text = complete(client, f"Draft: {text}")
                try:
                    text = complete(client, f"Check: {text}")
                except openai.PermissionDeniedError:
                    text = complete(client, f"Check: {text}")
                text = complete(client, f"Polish: {text}")
                return complete(client, f"Translate: {text}")
            except Exception as error:
                raise Unusable from error

        return ask

    assert "permanent-retried" in broken_rules(llmfault, make_app)


@pytest.mark.parametrize("attempts", [2, 4])
def test_an_outage_lasts_as_long_as_the_inner_layer_of_retries(llmfault, attempts):
    """The outer layer starts the work again, and does so only after a connection error."""

    def make_app(llmfault):
        client = new_client()
        refund = llmfault.tool(lambda: "refunded", name="refund")
        llmfault.reply(lambda r: [ToolCall("refund", {})] if r.tools else faults.ok())
        tools = [{"type": "function", "function": {"name": "refund", "parameters": {}}}]

        def confirm(prompt):
            for _ in range(attempts - 1):
                with contextlib.suppress(openai.APIConnectionError):
                    return complete(client, f"Confirm: {prompt}")
                time.sleep(1)
            return complete(client, f"Confirm: {prompt}")

        def work(prompt):
            client.chat.completions.create(model="gpt-4o", messages=user(prompt), tools=tools)
            refund()
            return confirm(prompt)

        def ask(prompt):
            with contextlib.suppress(openai.APIConnectionError):
                return work(prompt)
            time.sleep(1)
            return work(prompt)

        return ask

    found = broken_rules(llmfault, make_app, specs.Tools(once=["refund"]))
    assert "tools-side-effect-repeated" in found


def test_a_finding_of_a_longer_scenario_points_at_its_handler(llmfault):
    """Only a second call retries, so the scenario that shows it is first played unrecorded."""

    def make_app():
        client, asked = new_client(), []

        def ask(prompt):
            asked.append(prompt)
            for _ in range(20 if len(asked) > 1 else 1):
                try:
                    return complete(client, prompt)
                except openai.InternalServerError:  # the line to fix
                    time.sleep(1)
                except Exception:
                    break
            raise Unusable

        return ask

    at = broken_rules(llmfault, make_app)["retry-storm"].at
    with open(at.file, encoding="utf-8") as source:
        assert "# the line to fix" in source.readlines()[at.line - 1]


def test_a_handler_that_needs_several_calls_is_reached(llmfault):
    class Open(Exception):
        pass

    def make_app():
        client, failures = new_client(), []

        def guarded(prompt):
            if len(failures) >= 5 and time.monotonic() < failures[-1] + 30:
                raise Open
            return complete(client, prompt)

        def ask(prompt):
            try:
                return guarded(prompt)
            except Open:
                raise Unusable from None
            except Exception as error:
                failures.append(time.monotonic())
                raise Unusable from error

        return ask

    handlers = llmfault.verify(make_app, settings=DIRECTED).reach.handlers
    assert [handler.reached for handler in handlers] == [True, True]


def test_drawing_stops_when_nothing_new_comes(llmfault, plays):
    settings = hypothesis.settings(database=None, derandomize=True, max_examples=60)

    def drawn(**options):
        plays.clear()
        llmfault.verify(make_careful, settings=settings, **options)
        return {play.scenario for play, _ in plays if not play.scenario.clause}

    assert 0 < len(drawn()) <= 30 < len(drawn(exhaustive=True))


def test_runs_that_add_nothing_to_the_report_are_not_kept(llmfault, monkeypatch):
    kept, conclude = [], conclusion.conclude

    def noting(explorer, *others):
        kept.append(len(explorer.trials))
        return conclude(explorer, *others)

    monkeypatch.setattr(conclusion, "conclude", noting)
    coverage = llmfault.verify(make_careful, settings=DIRECTED, exhaustive=True)
    assert kept[0] < 0.7 * coverage.scenarios


def make_wide(width, retried=()):
    def make_app():
        client = openai.AsyncOpenAI(timeout=30, max_retries=0)

        async def part(prompt):
            with contextlib.suppress(*retried):
                return await achat(prompt, client=client)
            return await achat(prompt, client=client)

        async def ask(prompt):
            parts = (part(f"Part {number}: {prompt}") for number in range(width))
            await asyncio.gather(*parts, return_exceptions=True)

        return ask

    return make_app


@pytest.fixture
def small_bound(monkeypatch):
    """Forty requests at once then stand for a thousand."""
    monkeypatch.setattr(budget, "MOST_REQUESTS", 600)
    monkeypatch.setattr(budget, "MOST_REQUESTS_OF_A_SCENARIO", 80)


@pytest.mark.usefixtures("small_bound")
def test_a_search_that_meets_its_bound_says_so_and_is_repeatable(llmfault):
    with pytest.warns(ResilienceWarning, match="a healthy call sends 40 requests"):
        first, again = (llmfault.verify(make_wide(40), settings=DIRECTED) for _ in range(2))
    assert not first.complete
    assert "Verified" not in str(first)
    assert "Not tried: " in str(first)
    assert first.attempts <= 600
    assert str(first) == str(again)


@pytest.mark.usefixtures("small_bound")
def test_a_wide_call_meets_every_fault_however_few_calls_are_afforded(llmfault):
    found = broken_rules(llmfault, make_wide(40, retried=[openai.NotFoundError]))
    assert "model_not_found" in found["permanent-retried"].expected


@pytest.mark.usefixtures("small_bound")
def test_an_exhaustive_search_has_no_bound(llmfault):
    coverage = llmfault.verify(make_wide(4), settings=DIRECTED, exhaustive=True)
    assert coverage.complete
    assert coverage.attempts > 600


def stopping_at_build(number, stop, make_app):
    built = []

    def counting():
        built.append(True)
        if len(built) == number:
            stop()
        return make_app()

    return counting


@pytest.fixture
def spend_budget(monkeypatch):
    """The budget's clock stands still until this is called."""
    now = [0]
    monkeypatch.setattr(budget, "real_monotonic", lambda: now[0])
    return lambda: now.insert(0, 1000)


def make_crashing():
    client = new_client()

    def ask(prompt):
        try:
            return complete(client, prompt)
        except openai.InternalServerError as error:
            return error.no_such_attribute
        except Exception as error:
            raise Unusable from error

    return ask


def test_a_spent_budget_is_a_warning_and_never_verified(llmfault, spend_budget):
    make_app = stopping_at_build(45, spend_budget, make_careful)
    with pytest.warns(ResilienceWarning, match="its budget of 5 s was spent"):
        coverage = llmfault.verify(make_app, budget=5)
    assert not coverage.complete
    assert str(coverage).startswith("Nothing failed in ")
    assert "Not finished: drawing scenarios." in str(coverage)
    assert "every fault on every model (" in str(coverage)


def test_a_budget_that_is_not_spent_changes_nothing(llmfault, spend_budget):
    assert llmfault.verify(make_careful, settings=DIRECTED, budget=5).complete


def test_a_spent_budget_still_reports_what_was_found(llmfault, spend_budget):
    make_app = stopping_at_build(45, spend_budget, make_crashing)
    with pytest.raises(SpecViolation, match=r"(?s)unexpected-error.*Not tried: .*Reproduce with"):
        llmfault.verify(make_app, settings=SHRUNK, budget=5)


def test_a_budget_that_allows_no_fault_is_no_pass(llmfault, spend_budget):
    with pytest.raises(NotExercised, match="stopped before any fault"):
        llmfault.verify(stopping_at_build(1, spend_budget, make_careful), budget=5)


@pytest.mark.parametrize("options", [{"budget": -1}, {"budget": "5"}, {"exhaustive": "yes"}])
def test_bad_options_are_refused(llmfault, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        llmfault.verify(make_careful, **options)


@pytest.mark.skipif(os.name != "posix", reason="sends signals")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize(
    ("make_app", "found"),
    [(make_careful, "Nothing failed in"), (make_crashing, "unexpected-error")],
)
def test_an_interrupt_carries_the_partial_report(llmfault, number, make_app, found):
    interrupted = stopping_at_build(45, lambda: signal.raise_signal(number), make_app)
    with pytest.raises(KeyboardInterrupt, match=f"(?s){found}.*it was interrupted.*Not tried: "):
        llmfault.verify(interrupted, settings=SHRUNK)


@pytest.mark.skipif(os.name != "posix", reason="sends signals")
def test_a_signal_stops_the_search_although_its_exception_is_dropped(llmfault):
    def signal_in_vain():
        with contextlib.suppress(KeyboardInterrupt):  # as Python does in a finalizer
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(KeyboardInterrupt, match="it was interrupted"):
        llmfault.verify(stopping_at_build(45, signal_in_vain, make_careful), settings=DIRECTED)
