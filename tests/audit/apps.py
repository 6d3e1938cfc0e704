"""Applications that are not in the corpus, for the audit to meet cold."""

import asyncio
import contextlib
import random
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pybreaker
import stamina
import tenacity

from fixtures.corpus.base import APOLOGY, CLAUDE, FAILURES, GPT, MINI, App, AsyncApp, is_transient
from fixtures.hardened_agent import BrokenReply, retry_after


def retrying(wait, stop, function, should_retry=is_transient):
    return tenacity.retry(
        retry=tenacity.retry_if_exception(should_retry),
        stop=stop,
        wait=lambda state: retry_after(state.outcome.exception()) or wait(state),
        reraise=True,
    )(function)


def waiting(wait, attempts, stop=tenacity.stop_never):
    def make_app():
        app = App()
        limit = tenacity.stop_after_attempt(attempts) | stop
        return retrying(wait, limit, lambda prompt: app.complete(GPT, prompt))

    return make_app


fixed = waiting(tenacity.wait_fixed(2.5), 4)
fixed_with_jitter = waiting(tenacity.wait_fixed(3) + tenacity.wait_random(0, 2), 3)
late_jitter = waiting(tenacity.wait_exponential(max=4) + tenacity.wait_random(0, 1), 6)
floor = waiting(tenacity.wait_exponential(multiplier=1, min=4, max=10), 7)
cookbook = waiting(tenacity.wait_random_exponential(min=1, max=20), 7)
linear = waiting(tenacity.wait_incrementing(1, 1), 6)
before_delay = waiting(tenacity.wait_exponential(0.5), 5, tenacity.stop_before_delay(70))
own_generator = waiting(lambda s: random.SystemRandom().uniform(0.5, 1) * 2**s.attempt_number, 4)
whole_seconds = waiting(lambda state: random.randint(1, 5), 3)
milliseconds = waiting(lambda state: state.attempt_number + random.randint(0, 1000) / 1000, 3)
folded = waiting(lambda state: 1 + abs(random.uniform(-3, 3)), 2)
after_delay = waiting(tenacity.wait_fixed(2), 4, tenacity.stop_after_delay(30))
only_a_deadline = waiting(tenacity.wait_fixed(10), 10**6, tenacity.stop_after_delay(30))

# Each of these differs from one above in one part of its policy.
fixed_but_longer = waiting(tenacity.wait_fixed(2.6), 4)
less_jitter = waiting(tenacity.wait_fixed(4), 3)
more_jitter = waiting(tenacity.wait_fixed(3) + tenacity.wait_random(0, 3), 3)
earlier_deadline = waiting(tenacity.wait_fixed(2), 4, tenacity.stop_after_delay(20))
later_deadline = waiting(tenacity.wait_fixed(2), 4, tenacity.stop_after_delay(40))


def default_stamina():
    app = App()
    retry = stamina.retry(on=lambda error: is_transient(error) and (retry_after(error) or True))
    return retry(lambda prompt: app.complete(GPT, prompt))


def own_deadline():
    app = App()

    def ask(prompt):
        end = time.monotonic() + 25
        for wait in (1, 2, 4, None):
            try:
                return app.complete(GPT, prompt)
            except openai.APIError as error:
                pause = wait and is_transient(error) and (retry_after(error) or wait)
                if not pause or time.monotonic() + pause >= end:
                    raise
                time.sleep(pause)
        return None

    return ask


def impatient():
    """Only timeouts can use up its deadline, since it gives up on any Retry-After."""

    def should_retry(error):
        return isinstance(error, openai.APIError) and is_transient(error) and not retry_after(error)

    app, stop = App(), tenacity.stop_after_attempt(4) | tenacity.stop_after_delay(30)
    return retrying(tenacity.wait_fixed(5), stop, lambda p: app.complete(GPT, p), should_retry)


def no_retries():
    app = App()
    return lambda prompt: app.complete(CLAUDE, prompt)


def only_rate_limits():
    def is_rate_limit(error):
        return isinstance(error, openai.RateLimitError) and is_transient(error)

    app, stop = App(), tenacity.stop_after_attempt(3)
    return retrying(tenacity.wait_fixed(1), stop, lambda p: app.complete(GPT, p), is_rate_limit)


class Guarded(App):
    """Odd numbers, around the SDK's own retries, with the tier in a dict."""

    sdk_retries, timeout = 1, openai.Timeout(12.5, connect=3)
    guarded = (GPT,)
    chain = ((GPT, "full"), (CLAUDE, "reduced"))

    def __init__(self):
        super().__init__()
        self.breaker = pybreaker.CircuitBreaker(
            fail_max=7, reset_timeout=37.5, success_threshold=4, exclude=[self.is_excused]
        )

    def is_excused(self, error):
        return not is_transient(error)

    def ask(self, prompt):
        for model, tier in self.chain:
            complete = self.breaker(self.complete) if model in self.guarded else self.complete
            with contextlib.suppress(*FAILURES, pybreaker.CircuitBreakerError):
                return {"text": complete(model, prompt), "level": tier}
        return {"text": APOLOGY, "level": "static"}


class RateLimitsDoNotCount(Guarded):
    def is_excused(self, error):
        return isinstance(error, openai.RateLimitError) or not is_transient(error)


class LongerReset(Guarded):
    def __init__(self):
        super().__init__()
        self.breaker.reset_timeout = 39


class RandomReset(Guarded):
    def __init__(self):
        super().__init__()
        self.breaker.reset_timeout = random.uniform(30.5, 44.5)


class OneBreakerForTwoModels(Guarded):
    guarded = (GPT, MINI)
    chain = ((GPT, "full"), (MINI, "full"), (CLAUDE, "reduced"))


class OneDeadline(AsyncApp):
    sdk_retries, timeout = 2, 8

    async def ask(self, prompt):
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(40):
                for model in (CLAUDE, GPT):
                    with contextlib.suppress(*FAILURES):
                        return await self.complete(model, prompt)
        return APOLOGY


class AsyncStream(AsyncApp):
    sdk_retries, timeout = 4, 15

    async def ask(self, prompt):
        text, finish = "", None
        async with await self.send(GPT, prompt, stream=True) as chunks:
            async for chunk in chunks:
                for choice in chunk.choices or ():
                    finish = choice.finish_reason or finish
                    if choice.delta.content:
                        text += choice.delta.content
                        yield choice.delta.content
        self.accept(text, finish)


class InAThread(App):
    timeout = 300

    def ask(self, prompt):
        pool = ThreadPoolExecutor()
        try:
            return pool.submit(self.complete, GPT, prompt).result(timeout=7)
        except TimeoutError:
            raise BrokenReply("too slow") from None
        finally:
            pool.shutdown(wait=False)


class Retrieving(App):
    sdk_retries = 2

    def ask(self, prompt):
        embed = self.openai.embeddings.create
        # Left to choose the format, the SDK decodes the reply, and crashes on an HTML page.
        match embed(model="text-embedding-3-small", input=prompt, encoding_format="float"):
            case object(data=[_]):
                with contextlib.suppress(*FAILURES):
                    return self.complete(GPT, prompt)
                return self.complete(CLAUDE, prompt)
        raise BrokenReply("no vector")


class Endless(App):
    def ask(self, prompt):
        while True:
            with contextlib.suppress(*FAILURES):
                return self.complete(GPT, prompt)
            time.sleep(1)


def quickstart():
    client = openai.OpenAI()

    def ask(prompt):
        messages = [{"role": "user", "content": prompt}]
        reply = client.chat.completions.create(model=GPT, messages=messages)
        return reply.choices[0].message.content

    return ask


class Voting(App):
    sdk_retries = 2

    def ask(self, prompt):
        votes = []
        for _ in range(3):
            with contextlib.suppress(*FAILURES):
                votes.append(self.complete(GPT, prompt))
        return max(votes, default=APOLOGY)


class Balancing(App):
    sdk_retries = 1

    def ask(self, prompt):
        for model in random.sample([GPT, CLAUDE], 2):
            with contextlib.suppress(*FAILURES):
                return self.complete(model, prompt)
        return APOLOGY


class TakingTurns(App):
    def ask(self, prompt):
        for model in (GPT, CLAUDE) * 2:
            try:
                return self.complete(model, prompt)
            except FAILURES as error:
                if not is_transient(error) or retry_after(error):
                    break
            time.sleep(1)
        return APOLOGY


class LargerOnOverflow(App):
    sdk_retries = 2

    def ask(self, prompt):
        try:
            return self.complete(MINI, prompt)
        except openai.BadRequestError as error:
            if error.code != "context_length_exceeded":
                raise
        return self.complete(GPT, prompt)
