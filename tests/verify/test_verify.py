"""What `verify` does around the judging: its arguments, prompts, event loops and memory."""

import asyncio
import contextlib
import itertools
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import hypothesis
import openai
import pytest
from hypothesis import Phase
from hypothesis.database import InMemoryExampleDatabase

from fixtures import hardened_agent
from fixtures.corpus.base import CLAUDE, FAILURES, GPT, App, AsyncApp
from fixtures.corpus.with_tenacity import WithTenacity
from pytest_llmfault import LLMFault, NotExercised, SpecViolation, specs
from tests.explorer.pasting import QUICK, reproductions, run_pasted

ONCE = specs.Retry(max_attempts=1)


class Plain(App):
    def ask(self, prompt):
        return self.complete(GPT, prompt)


class AsyncPlain(AsyncApp):
    async def ask(self, prompt):
        return await self.complete(GPT, prompt)


@pytest.mark.slow
def test_the_policy_of_the_hardened_agent(llmfault):
    coverage = llmfault.verify(
        lambda: hardened_agent.Agent().ask,
        specs.Retry(max_attempts=3, backoff=specs.Backoff(initial=1, max=60, jitter=5)),
        specs.Breaker("openai", fail_max=5, reset_timeout=60, success_threshold=2),
        specs.Fallback("openai/gpt-4o", "anthropic"),
        specs.Degradation("full", "cached", "static", tier=lambda answer: answer.tier),
        settings=QUICK,
    )
    assert coverage.targets == (
        "openai/gpt-4o",
        "anthropic/claude-sonnet-5",
        "anthropic/claude-haiku-4-5",
    )
    assert {"rate_limit", "hang", "quota_exhausted", "max_tokens"} <= coverage.kinds
    breaker = next(names for spec, names in coverage.clauses.items() if "Breaker" in spec)
    assert {"opens", "reopens", "closes", "lets a probe through"} <= breaker
    assert str(coverage).startswith(f"Verified in {coverage.scenarios} scenarios")


@pytest.mark.parametrize(
    ("make_app", "arguments", "error", "message"),
    [
        ("app", {}, TypeError, "must take no arguments and return ask"),
        (Plain, {}, TypeError, "It returned <"),
        (lambda prompt: "", {}, TypeError, "must take no arguments"),
        (Plain.make_app, {"prompts": "Hi"}, TypeError, "list of one or more strings"),
        (Plain.make_app, {"prompts": []}, TypeError, "list of one or more strings"),
        (Plain.make_app, {"settings": {}}, TypeError, "hypothesis.settings"),
        (Plain.make_app, {"ignore": ["no-backof"]}, ValueError, "Did you mean 'no-backoff'"),
        (lambda: str.upper, {}, NotExercised, "asked no model"),
    ],
)
def test_bad_arguments(llmfault, make_app, arguments, error, message):
    with pytest.raises(error, match=message):
        llmfault.verify(make_app, **arguments)


def test_real_time_is_refused():
    with LLMFault(virtual_time=False) as llmfault, pytest.raises(ValueError, match="virtual_time"):
        llmfault.verify(Plain.make_app)


def test_a_spec_that_no_scenario_reaches_is_no_pass(llmfault):
    unreachable = specs.Breaker("anthropic", fail_max=2, reset_timeout=5)
    with pytest.raises(NotExercised, match="The application reached: openai/gpt-4o"):
        llmfault.verify(Plain.make_app, ONCE, unreachable, settings=QUICK)


def test_an_application_that_fails_when_all_is_well_gets_one_finding(llmfault):
    with pytest.raises(SpecViolation) as raised:
        llmfault.verify(lambda: lambda prompt: Plain().ask(prompt).text, ONCE)
    assert [finding.rule for finding in raised.value.findings] == ["unexpected-error"]


@pytest.mark.slow
def test_an_application_that_takes_only_its_own_prompts(llmfault):
    questions = {"a": "Where is order a?", "b": "Where is order b?"}

    def make_app():
        return lambda key: Plain().ask(questions[key])

    assert llmfault.verify(make_app, ONCE, prompts=["a", "b"], settings=QUICK).scenarios > 30


def test_a_cassette_needs_its_own_prompts(request):
    with LLMFault(cassette=request.config.rootpath / "fixtures/cassettes/refund.yaml") as llmfault:
        assert llmfault.verify(
            Plain.make_app, ONCE, prompts=["Where is my refund?"], settings=QUICK
        )
        with pytest.raises(AssertionError, match="the recorded ones in prompts="):
            llmfault.verify(Plain.make_app, ONCE)


@pytest.mark.slow
def test_each_route_that_the_prompts_take_is_explored(llmfault):
    def make_app():
        return lambda prompt: App().complete(CLAUDE if "poem" in prompt else GPT, prompt)

    coverage = llmfault.verify(make_app, ONCE, prompts=["A sum", "A poem"], settings=QUICK)
    assert coverage.targets == ("openai/gpt-4o", "anthropic/claude-sonnet-5")


@pytest.mark.slow
def test_one_model_on_two_hosts(llmfault):
    class Deployed(Plain):
        def ask(self, prompt):
            spare = Plain()
            spare.openai = self.openai.with_options(base_url="http://localhost:9/v1")
            try:
                return super().ask(prompt)
            except FAILURES:
                return spare.ask(prompt)

    coverage = llmfault.verify(Deployed.make_app, ONCE, settings=QUICK)
    assert coverage.targets == ("api.openai.com/gpt-4o", "localhost:9/gpt-4o")


@pytest.mark.slow
def test_embeddings_before_the_chat(llmfault):
    class Retrieving(Plain):
        def ask(self, prompt):
            try:
                self.openai.embeddings.create(model="text-embedding-3-small", input=prompt)
            except Exception:
                return "Search is down."
            return super().ask(prompt)

    coverage = llmfault.verify(Retrieving.make_app, ONCE, settings=QUICK)
    assert coverage.targets == ("openai/text-embedding-3-small", "openai/gpt-4o")


def test_an_application_that_returns_nothing_has_accepted_no_bad_reply(llmfault):
    class Sending(App):
        def ask(self, prompt):
            self.send(GPT, prompt)

    assert llmfault.verify(Sending.make_app, settings=QUICK).warnings == ()


def test_a_fragment_is_known_inside_the_applications_own_words(llmfault):
    class Framing(Plain):
        def accept(self, text, finish):
            return f"Our answer: {super().accept(text, 'stop')} Anything else?"

    with pytest.raises(SpecViolation, match="bad-reply-accepted"):
        llmfault.verify(Framing.make_app, settings=QUICK)


def test_replies_stay_set_between_scenarios(llmfault):
    llmfault.reply("42")
    assert llmfault.verify(lambda: lambda prompt: int(Plain().ask(prompt)), ONCE, settings=QUICK)


@pytest.mark.slow
def test_a_request_left_to_a_thread_has_been_given_up(llmfault):
    class Threaded(Plain):
        def once(self, prompt):
            pool = ThreadPoolExecutor(1)
            try:
                return pool.submit(super().ask, prompt).result(self.honoured)
            finally:
                pool.shutdown(wait=False)

        def ask(self, prompt):
            try:
                return self.once(prompt)
            except TimeoutError:
                time.sleep(1)
            return self.once(prompt)

    Threaded.honoured = 8
    assert llmfault.verify(Threaded.make_app, specs.Timeouts(read=8), settings=QUICK)
    Threaded.honoured = 9
    with pytest.raises(SpecViolation, match="timeouts-read-exceeded"):
        llmfault.verify(Threaded.make_app, specs.Timeouts(read=8), settings=QUICK)


@pytest.mark.slow
def test_samples_for_a_vote_are_no_retries(llmfault):
    class Voting(Plain):
        sdk_retries = 1

        def ask(self, prompt):
            votes = []
            for _ in range(2):
                with contextlib.suppress(*FAILURES):
                    votes.append(super().ask(prompt))
            return max(votes, key=votes.count, default="Sorry.")

    assert llmfault.verify(Voting.make_app, specs.Retry(2), settings=QUICK)
    with pytest.raises(SpecViolation, match="retry-too-many-attempts"):
        llmfault.verify(Voting.make_app, ONCE, settings=QUICK)


def test_one_worker_for_overlapping_calls(llmfault):
    class Queued(AsyncPlain):
        jobs = None

        async def work(self):
            while True:
                prompt, answer = await self.jobs.get()
                with contextlib.suppress(asyncio.InvalidStateError):  # Its caller has left.
                    try:
                        answer.set_result(await super().ask(prompt))
                    except FAILURES as error:
                        answer.set_exception(error)

        async def ask(self, prompt):
            if self.jobs is None:
                self.jobs = asyncio.Queue()
                self.worker = asyncio.create_task(self.work())
            self.jobs.put_nowait((prompt, answer := asyncio.Future()))
            return await answer

    assert llmfault.verify(Queued.make_app, ONCE, settings=QUICK)


@pytest.mark.slow
def test_anthropics_oversized_request_cannot_be_told_from_a_rate_limit(llmfault):
    def make_app(model):
        app = WithTenacity()
        app.should_retry = lambda error: getattr(error, "status_code", 0) == 429
        return lambda prompt: app.retrying(app.complete, model, prompt)

    llmfault.verify(lambda: make_app(CLAUDE), settings=QUICK)
    with pytest.raises(SpecViolation, match="exceeds_token_limit"):
        llmfault.verify(lambda: make_app(GPT), settings=QUICK)


@pytest.mark.current_sdks  # older ones ignore a Retry-After above 60 s, and verify finds it
@pytest.mark.slow
def test_warnings_fail_only_if_strict(llmfault):
    class Retrying(Plain):
        sdk_retries = 1

    (warning,) = llmfault.verify(Retrying.make_app, settings=QUICK).warnings
    with pytest.raises(SpecViolation, match=warning.rule):
        llmfault.verify(Retrying.make_app, settings=QUICK, strict=True)


@pytest.mark.slow
def test_a_loop_that_never_repeats_its_request_is_endless(llmfault):
    class Rewording(Plain):
        def ask(self, prompt):
            messages = [{"role": "user", "content": prompt}]
            tries = itertools.count(2)
            while True:
                try:
                    return self.read(
                        self.openai.chat.completions.create(model=GPT, messages=messages)
                    )
                except openai.AuthenticationError:
                    messages[1:] = [{"role": "user", "content": f"This is try {next(tries)}."}]
                    time.sleep(1)

    with pytest.raises(SpecViolation, match=r"1 rule broken .*: endless-loop"):
        llmfault.verify(Rewording.make_app, settings=QUICK)


def test_a_backoff_whose_cap_leaves_no_room_for_jitter_needs_none(llmfault):
    class Capped(Plain):
        def ask(self, prompt):
            try:
                return super().ask(prompt)
            except openai.APIConnectionError:
                time.sleep(min(5 + random.random(), 5))
            except openai.InternalServerError as error:
                time.sleep(float(error.response.headers.get("retry-after", 5)))
            return super().ask(prompt)

    backoff = specs.Backoff(initial=5, max=5, jitter=1)
    retry = specs.Retry(max_attempts=2, backoff=backoff, on=["unavailable"])
    assert llmfault.verify(Capped.make_app, retry, settings=QUICK)


@pytest.mark.asyncio
@pytest.mark.parametrize("app", [Plain, AsyncPlain])
async def test_averify_runs_on_the_tests_loop(llmfault, app):
    loops = set()

    async def make_app():
        loops.add(asyncio.get_running_loop())
        return app().ask

    await llmfault.averify(make_app, ONCE, settings=QUICK)
    assert loops == {asyncio.get_running_loop()}


@pytest.mark.asyncio
async def test_verify_on_a_running_loop_points_to_averify(llmfault):
    with pytest.raises(AssertionError, match=r"await llmfault\.averify"):
        llmfault.verify(AsyncPlain.make_app)


@pytest.mark.slow
def test_a_semaphore_that_outlives_the_application_keeps_its_loop(llmfault):
    one_at_a_time = asyncio.Semaphore()

    async def ask(prompt):
        async with one_at_a_time:
            await asyncio.sleep(0)
            return await AsyncPlain().ask(prompt)

    assert llmfault.verify(lambda: lambda prompt: ask(prompt), ONCE, settings=QUICK)


class Grudging(Plain):
    """Its bug takes a series of faults that no spec would think of."""

    def __init__(self):
        super().__init__()
        self.met = set()

    def ask(self, prompt):
        if {429, 200} <= self.met:
            raise KeyError(prompt)
        try:
            return super().ask(prompt)
        except FAILURES as error:
            self.met.add(getattr(error, "status_code", 200))
            raise


@pytest.mark.slow
def test_a_drawn_failure_is_shrunk_saved_and_played_first_next_time(llmfault, monkeypatch):
    monkeypatch.setattr(hypothesis.core, "global_force_seed", 0)  # as --hypothesis-seed does
    database = InMemoryExampleDatabase()
    searching = hypothesis.settings(max_examples=400, derandomize=False, database=database)
    replaying = hypothesis.settings(searching, phases=[Phase.reuse])
    assert llmfault.verify(Grudging.make_app, settings=replaying)

    with pytest.raises(SpecViolation) as found:
        llmfault.verify(Grudging.make_app, settings=searching)
    source = reproductions(found.value)["unexpected-error"]
    assert source.count("llmfault.run(") == 3
    assert source.count("faults.") == 2

    with pytest.raises(SpecViolation) as replayed:
        llmfault.verify(Grudging.make_app, settings=replaying)
    assert reproductions(replayed.value)["unexpected-error"] == source


def test_threads_that_take_two_locks_in_either_order(llmfault):
    def make_app():
        app, locks = Plain(), [threading.Lock(), threading.Lock()]

        def ask(prompt):
            first, second = locks
            locks.reverse()
            with first:
                text = app.ask(prompt)
                with second:
                    return text

        return ask

    with pytest.raises(SpecViolation) as raised:
        llmfault.verify(make_app, settings=QUICK)
    assert [finding.rule for finding in raised.value.findings] == ["call-stuck"]
    with pytest.raises(BaseException, match="Simulated time stalled"):
        run_pasted(reproductions(raised.value)["call-stuck"])


@pytest.mark.slow
def test_a_loop_that_rewords_its_prompt_is_stopped(llmfault):
    def ask(prompt):
        while True:
            with contextlib.suppress(*FAILURES):
                return app.ask(prompt)
            prompt += " Please."
            time.sleep(1)

    app = Plain()
    with pytest.raises(SpecViolation, match="stopped after 500 requests"):
        llmfault.verify(lambda: ask, settings=hypothesis.settings(QUICK, phases=[]))


@pytest.mark.slow
def test_a_loop_that_changes_only_the_time_in_its_prompt_is_a_retry_loop(llmfault):
    def ask(prompt):
        while True:
            with contextlib.suppress(*FAILURES):
                return app.ask(f"At {time.monotonic()}: {prompt}")
            time.sleep(1)

    app = Plain()
    with pytest.raises(SpecViolation) as caught:
        llmfault.verify(lambda: ask, settings=hypothesis.settings(QUICK, phases=[]))
    rules = {finding.rule for finding in caught.value.findings}
    assert "retry-storm" in rules
    assert "endless-loop" not in rules
