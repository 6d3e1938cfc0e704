"""`verify(..., isolate=True)`: the same verdicts, from scenarios that share no state."""

import asyncio
import collections
import contextlib
import dataclasses
import enum
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
import hypothesis
import openai
import pytest

from pytest_llmfault import HarnessError, LLMFault, SpecViolation, faults
from pytest_llmfault._explorer.executor import Executor
from pytest_llmfault._explorer.forks import ForkExecutor
from pytest_llmfault._model.scenarios import Ask, Inject, Scenario
from pytest_llmfault._simulation.forking import children
from pytest_llmfault._verify import verify as verifying
from tests.explorer.pasting import reproductions, run_pasted
from tests.explorer.playing import executor_for, record_of

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

QUICK = hypothesis.settings(database=None, derandomize=True, max_examples=2)
HI = Scenario((Ask("Hi"),))
client = openai.OpenAI(max_retries=0, timeout=10)
cache = {}


def complete(prompt):
    reply = client.chat.completions.create(
        model="m", messages=[{"role": "user", "content": prompt}]
    )
    return reply.choices[0].message.content


def cached(prompt):
    if prompt not in cache:
        cache[prompt] = complete(prompt)
    return cache[prompt]


def make_cached():
    cache.clear()
    return cached


@pytest.fixture(autouse=True)
def few_scenarios(monkeypatch):
    """Each fork costs time, and what is tested here does not depend on how many there are."""
    every = verifying.default_scenarios
    monkeypatch.setattr(verifying, "default_scenarios", lambda profile: [*every(profile)][:60:3])
    cache.clear()


def played(llmfault, make_app, scenario=HI, kind=ForkExecutor, readers=()):
    with executor_for(llmfault, make_app, kind) as executor:
        executor.readers += readers
        return record_of(executor, scenario)


def verdict(llmfault, make_app, **options):
    with pytest.raises(SpecViolation) as caught:
        llmfault.verify(make_app, settings=QUICK, **options)
    return str(caught.value)


def test_findings_and_reproductions_are_the_same(llmfault):
    plain = verdict(llmfault, make_cached)
    assert "unexpected-error" in plain
    assert "in complete" in plain
    assert verdict(llmfault, make_cached, isolate=True, workers=2) == plain


def test_state_at_module_level_needs_no_reset(llmfault):
    with pytest.raises(SpecViolation) as caught:
        llmfault.verify(lambda: cached, settings=QUICK, isolate=True)
    assert cache == {}
    # A control would fill the cache with good replies, and so must not be in this reproduction.
    with pytest.raises(SpecViolation, match="no-recovery"):
        run_pasted(reproductions(caught.value)["no-recovery"])
    cache.clear()
    with pytest.raises(HarnessError, match="Pass isolate=True"):
        llmfault.verify(lambda: cached)


def test_a_leak_is_reported_soon_after_it_begins(llmfault, monkeypatch):
    monkeypatch.undo()
    built, gave_up = [], []

    def ask(prompt):
        with contextlib.suppress(Exception):
            try:
                return "Sorry." if gave_up else complete(prompt)
            except openai.APITimeoutError:
                gave_up.append(len(built))
        return "Sorry."

    with pytest.raises(HarnessError, match="State leaks"):
        llmfault.verify(
            lambda: built.append(1) or ask, ignore=["no-recovery", "bad-reply-accepted"]
        )
    assert len(built) - gave_up[0] < 150


def test_state_outside_the_process_is_still_a_leak(llmfault, tmp_path):
    def ask(prompt):
        if not (file := tmp_path / "cache").exists():
            subprocess.run(["tee", file], input=complete(prompt), text=True, capture_output=True)
        return file.read_text()

    with pytest.raises(HarnessError, match="in a file that a subprocess or native code writes"):
        llmfault.verify(lambda: ask, isolate=True)


@pytest.mark.asyncio
async def test_averify_isolates_too(llmfault):
    permit = asyncio.Semaphore()

    async def ask(prompt):
        await permit.acquire()
        text = await asyncio.to_thread(complete, prompt)
        permit.release()
        return text

    with pytest.raises(SpecViolation, match="call-stuck"):
        await llmfault.averify(lambda: ask, settings=QUICK, isolate=True)
    assert not permit.locked()


def test_results_and_errors_arrive_as_plain_data(llmfault):
    @dataclasses.dataclass
    class Known:
        text: str
        lock: object = dataclasses.field(default_factory=threading.Lock, repr=False)

    def make_app():
        Tier = enum.Enum("Tier", "FULL STATIC")
        Pair = collections.namedtuple("Pair", "tier known")

        class Refused(LookupError):
            def __init__(self, *, why):
                super().__init__(f"because {why}")

        def ask(prompt):
            try:
                return [Pair(Tier.FULL, Known(complete(prompt))), httpx2.Response(200, json=[1])]
            except openai.APIError as error:
                raise ExceptionGroup("both", [Refused(why="it is down"), error]) from error

        return ask

    def tier(result):
        return result[0].tier

    scenario = Scenario((Ask("Hi"), Inject((faults.rate_limit(),)), Ask("Hi")))
    (fine, failed), (same, same_failure) = (
        played(llmfault, make_app, scenario, kind, [tier]).calls
        for kind in (ForkExecutor, Executor)
    )
    assert fine.snapshot.shown == same.snapshot.shown
    assert fine.snapshot.read(tier).labels == ("1", "FULL")
    own, sdks = failed.raised.members
    assert (own.is_a(LookupError), own.message) == (True, "because it is down")
    assert sdks.is_a(openai.RateLimitError)
    assert failed.raised.cause.identity == sdks.identity
    assert sdks.site == same_failure.raised.cause.site
    assert sdks.site.function == "complete"


def test_a_reader_sees_the_real_result_in_the_fork(llmfault):
    def make_app():
        class Answer:
            def __init__(self, text):
                self._text = text

            def text(self):
                return self._text

        return lambda prompt: Answer(complete(prompt))

    assert "bad-reply-accepted" in verdict(
        llmfault, make_app, answer=lambda result: result.text(), isolate=True, strict=True
    )


def test_a_request_to_a_service_may_have_no_body(llmfault):
    llmfault.service("orders", "https://orders.internal", reply={"status": "sent"})
    record = played(llmfault, lambda: lambda prompt: httpx2.get("https://orders.internal/1").text)
    assert "sent" in record.calls[0].snapshot.text


def test_an_error_of_the_factory_is_raised_here(llmfault):
    with pytest.raises(ZeroDivisionError) as caught:
        llmfault.verify(lambda: 1 / 0, isolate=True)
    assert "1 / 0" in str(caught.getrepr(style="short"))


def is_alive(pid):
    with contextlib.suppress(OSError):
        return ") Z " not in Path(f"/proc/{pid}/stat").read_text()
    return False


def assert_ends(pids):
    for _ in range(3000):
        if not any(map(is_alive, pids)):
            return
        time.sleep(0.01)
    pytest.fail(f"{pids} were left behind")


def crash_among_threads():
    for _ in range(20):
        threading.Thread(target=threading.Event().wait, daemon=True).start()
    signal.raise_signal(signal.SIGSEGV)


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        (lambda: os._exit(3), "died with the exit code 3"),
        (lambda: os.kill(os.getpid(), signal.SIGSEGV), r"(?s)died of SIGSEGV.*in ask"),
        (crash_among_threads, r"(?s)died of SIGSEGV.*in ask"),
        (lambda: 9**9**99, r"(?s)hung, and was killed.*Ask\(prompt='Hi'\).*in ask"),
    ],
    ids=["exit", "crash", "crash among threads", "hang"],
)
def test_a_lost_child_is_a_clear_error(monkeypatch, tmp_path, ending, message):
    monkeypatch.setattr(children, "PATIENCE", 1.5 if "hung" in message else 30)

    pids = (tmp_path / "pids").open("w")  # What the test has opened is not restored.

    def ask(prompt):
        helper = subprocess.Popen(["sleep", "600"], close_fds=False)
        print(os.getpid(), helper.pid, file=pids, flush=True)
        ending()

    with pids, LLMFault() as llmfault, pytest.raises(HarnessError, match=message):
        played(llmfault, lambda: ask)
    assert_ends((tmp_path / "pids").read_text().split())


@pytest.mark.skipif(sys.platform != "linux", reason="only there does SIGIO end a process")
def test_a_child_ends_with_a_parent_that_is_killed():
    script = """if True:
        import os
        from pytest_llmfault._simulation.forking.children import Children
        family = Children()
        family.start(lambda requests: print(os.getpid(), flush=True) or 9**9**99)
        family.gather(600)
    """
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        child = int(parent.stdout.readline())
        parent.kill()
    assert_ends([child])


def test_a_thread_of_the_application_is_refused():
    stop = threading.Event()
    worker = threading.Thread(target=lambda: stop.wait(), name="mailer")
    worker.start()
    try:
        with LLMFault() as llmfault, pytest.raises(HarnessError, match=r"mailer .*Start them in"):
            llmfault.verify(lambda: complete, isolate=True)
    finally:
        stop.set()
        worker.join()


def test_an_executor_that_has_been_used_works_in_a_fork():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with LLMFault() as llmfault:
            record = played(llmfault, lambda: lambda prompt: pool.submit(complete, prompt).result())
    assert record.calls[0].snapshot.text.startswith("Simulated reply")


def test_where_it_cannot_work_the_remedy_is_given(llmfault, monkeypatch, tmp_path):
    with pytest.raises(ValueError, match="needs isolate=True"):
        llmfault.verify(make_cached, workers=2)
    recording = LLMFault(cassette=tmp_path / "new.yaml", record="once")
    with recording, pytest.raises(HarnessError, match="Record first"):
        recording.verify(make_cached, isolate=True)
    monkeypatch.delattr(os, "fork")
    with pytest.raises(HarnessError, match=r"has no fork.*inside make_app"):
        llmfault.verify(make_cached, isolate=True)


def test_forks_need_no_waitid_which_macos_lacks(llmfault, monkeypatch):
    monkeypatch.delattr(os, "waitid", raising=False)
    assert played(llmfault, lambda: complete).calls[0].snapshot.text.startswith("Simulated reply")


def test_what_was_buffered_before_the_forks_is_written_once(llmfault, tmp_path):
    with (tmp_path / "log").open("w") as log:
        log.write("before\n")

        def ask(prompt):
            log.flush()
            return complete(prompt)

        for _ in range(2):
            played(llmfault, lambda: ask)
    assert (tmp_path / "log").read_text() == "before\n"
