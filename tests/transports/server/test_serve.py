"""`llmfault.serve()`: one provider and one history, for other processes too."""

import asyncio
import json
import multiprocessing
import os
import queue
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anthropic
import freezegun
import openai
import pytest

from pytest_llmfault import LLMFault, NotExercised, SpecViolation, faults, specs
from pytest_llmfault._clock import real_monotonic
from tests.cassette.support import as_yaml, said
from tests.sdks import achat, chat, claude, user
from tests.transports.server.raw import CHAT, exchange, post

ROOT = Path(__file__).parents[3]
# An application with no SDK, which starts quickly. Each try has a new connection.
APP = """
import json, os, sys, time, urllib.request

for wait in [*map(float, sys.argv[1:]), None]:
    request = urllib.request.Request(
        os.environ["OPENAI_BASE_URL"] + "/chat/completions",
        json.dumps({"model": "gpt-4o", "messages": [{"role": "user", "content": "Hi"}]}).encode(),
        {"authorization": "Bearer " + os.environ["OPENAI_API_KEY"]},
    )
    try:
        print(json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"])
        break
    except OSError:
        time.sleep(sys.exit(1) if wait is None else wait)
"""


def command(*waits):
    return [sys.executable, "-I", "-c", APP, *map(str, waits)]


def app(env, *waits):
    return subprocess.run(command(*waits), env=env, capture_output=True, text=True).stdout.strip()


def rules_of(raised):
    return [finding.rule for finding in raised.value.findings]


@pytest.mark.parametrize("in_a_call", [False, True])
def test_a_subprocess_that_keeps_its_policy_passes(llmfault, in_a_call):
    llmfault.inject("unavailable", "connection_reset")
    llmfault.reply("Hello")
    with llmfault.serve() as server:
        arguments = server.env, 0.1, 0.2
        answer = llmfault.run(app, *arguments).result() if in_a_call else app(*arguments)
    assert answer == "Hello"
    first, second = llmfault.history.waits
    assert (first >= 0.1, second >= 0.2) == (True, True)
    assert [attempt.call for attempt in llmfault.history.attempts] == [in_a_call or None] * 3
    assert llmfault.check(specs.Retry(3, backoff=specs.Backoff(0.1))) == []


@pytest.mark.parametrize("in_a_call", [False, True])
def test_a_subprocess_that_waits_too_little_fails(llmfault, in_a_call):
    llmfault.inject(faults.rate_limit(retry_after=30))
    with llmfault.serve() as server:
        llmfault.run(app, server.env, 0.05) if in_a_call else app(server.env, 0.05)
    with pytest.raises(SpecViolation, match="in real seconds") as raised:
        llmfault.check()
    assert rules_of(raised) == ["retry-after-ignored"]


@pytest.mark.parametrize(
    ("waits", "rule"),
    [((0.05,), "retry-too-few-attempts"), ((0.05, 0.05, 0.05), "retry-too-many-attempts")],
)
def test_a_subprocess_with_the_wrong_number_of_attempts_fails(llmfault, server, waits, rule):
    llmfault.outage()
    llmfault.run(app, server.env, *waits)
    with pytest.raises(SpecViolation) as raised:
        llmfault.check(specs.Retry(3))
    assert rules_of(raised) == [rule]


def test_a_second_process_is_not_a_retry_of_the_first(llmfault, server):
    llmfault.inject("auth_error")
    assert not app(server.env)
    time.sleep(0.05)
    assert app(server.env)
    assert llmfault.check() == []


def test_a_retry_within_one_process_is_one(llmfault, server):
    llmfault.inject("auth_error")
    app(server.env, 0.05)
    with pytest.raises(SpecViolation) as raised:
        llmfault.check()
    assert rules_of(raised) == ["permanent-retried"]


@pytest.mark.slow
def test_the_sdks_of_a_subprocess_need_nothing_but_the_environment(llmfault, monkeypatch):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:9")
    script = (
        "from tests.offline import block_network; block_network()\n"
        "import openai; from tests.sdks import chat, claude\n"
        "print(chat(), claude(), chat(client=openai.AzureOpenAI(api_version='1')))"
    )
    llmfault.inject(faults.rate_limit(retry_after=0.2))
    llmfault.reply(lambda request: request.provider)
    with llmfault.serve() as server:
        output = subprocess.check_output([sys.executable, "-c", script], env=server.env, cwd=ROOT)
    assert output.split() == [b"openai", b"anthropic", b"azure"]
    assert [attempt.sdk_retry for attempt in llmfault.history.attempts] == [0, 1, 0, 0]
    assert llmfault.check(specs.Retry(3)) == []


def test_the_environment_is_whole_and_holds_no_real_key(monkeypatch, server):
    for name in "OPENAI_API_KEY", "ANTHROPIC_AUTH_TOKEN", "GOOGLE_API_KEY", "GROQ_API_KEY":
        monkeypatch.setenv(name, "the-users-own")
    monkeypatch.setenv("OPENAI_API_BASE", "https://the-users-own.invalid")
    monkeypatch.setenv("no_proxy", "intranet")
    monkeypatch.delenv("NO_PROXY", raising=False)
    monkeypatch.delenv("AZURE_OPENAI_AD_TOKEN", raising=False)
    env = server.env
    assert [name for name, value in env.items() if "the-users-own" in value] == []
    assert env["PATH"] == os.environ["PATH"]
    assert env["NO_PROXY"] == env["no_proxy"] == "intranet,127.0.0.1,localhost"
    assert "AZURE_OPENAI_AD_TOKEN" not in env
    assert repr(server) == f"<Served at {server.url}>"


def test_the_environment_stays_out_of_reports(llmfault, server):
    llmfault.run(lambda env: None, env=server.env)
    name = next(iter(os.environ))
    for report in llmfault.history.timeline(), llmfault.history.to_json():
        assert ("<environment of" in report, f"'{name}'" in report) == (True, False)


def test_time_is_real_from_serve_on_and_goes_on_from_where_it_was(llmfault):
    clock = llmfault.clock
    time.sleep(3600)
    began = real_monotonic()
    with llmfault.serve():
        time.sleep(0.05)
    clock.advance(0.05)
    assert 3600.1 <= clock.now <= llmfault.clock.now <= 3600 + real_monotonic() - began


def test_the_next_harness_has_simulated_time_again():
    with LLMFault() as first, first.serve():
        pass
    with LLMFault() as second:
        time.sleep(3600)
        assert second.clock.now == 3600


def test_time_is_real_inside_another_harness_too(llmfault):
    with LLMFault() as inner, inner.serve() as server:
        began = real_monotonic()
        time.sleep(0.05)
        assert real_monotonic() - began >= 0.05
        chat(base_url=server.url)
    assert (len(inner.history.attempts), llmfault.history.attempts) == (1, [])


def test_polling_for_a_subprocess_does_not_time_out(llmfault, server):
    llmfault.inject(faults.latency(0.2))
    with subprocess.Popen(command(), env=server.env, stdout=subprocess.DEVNULL):
        deadline = time.monotonic() + 30
        while not any(attempt.outcome == "ok" for attempt in llmfault.history.attempts):
            assert time.monotonic() < deadline
            time.sleep(0.02)


def test_under_freezegun(llmfault):
    llmfault.inject(faults.latency(0.05))
    with freezegun.freeze_time("2030-01-01"), llmfault.serve() as server:
        assert exchange(server.url, post())[0] == 200
    assert llmfault.history.attempts[0].ended >= 0.05


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_a_forked_child_does_not_keep_the_server_from_stopping(llmfault):
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
    with llmfault.serve():
        child.start()
    assert child.is_alive()
    child.kill()
    child.join()


def test_threads_that_waited_in_simulated_time_go_on(llmfault):
    work, done = queue.Queue(), []
    worker = threading.Thread(target=lambda: done.append(chat(base_url=work.get())))
    worker.start()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(time.sleep, 60).result()
        with llmfault.serve() as server:
            work.put(server.url)
            done.append(pool.submit(chat, base_url=server.url).result(timeout=30))
            worker.join(30)
    assert len(done) == len(llmfault.history.attempts) == 2


@pytest.mark.asyncio
async def test_on_an_event_loop(llmfault):
    await asyncio.sleep(60)
    llmfault.inject(faults.latency(0.1))
    async with asyncio.timeout(30), openai.AsyncOpenAI() as client:
        with llmfault.serve() as server:
            call = await llmfault.arun(achat, client=client.with_options(base_url=server.url))
    assert call.result()
    assert call.duration >= 0.1


@pytest.mark.parametrize("name", ["127.0.0.1", "localhost"])
def test_a_client_in_this_process_uses_the_socket_and_counts_once(llmfault, server, name):
    threads = []
    llmfault.reply(lambda request: threads.append(threading.current_thread().name) or "Hello")
    assert chat(base_url=server.url.replace("127.0.0.1", name)) == chat() == "Hello"
    assert threads == ["llmfault-connection", threading.current_thread().name]


@pytest.mark.current_sdks
@pytest.mark.asyncio
async def test_so_does_one_on_aiohttp(llmfault, server):
    aiohttp = pytest.importorskip("aiohttp")
    llmfault.reply(lambda request: threading.current_thread().name)
    async with aiohttp.ClientSession() as session:
        response = await session.post(f"{server.url}/v1/chat/completions", json=CHAT)
        assert "llmfault-connection" in await response.text()
    assert len(llmfault.history.attempts) == 1


def test_the_history_is_whole_as_soon_as_the_client_has_its_answer(llmfault, server):
    with openai.OpenAI(base_url=server.url) as client:
        create = client.chat.completions.create
        for _ in range(20):
            call = llmfault.run(create, model="gpt-4o", messages=user("Hi"), stream=True)
            assert [(each.outcome, each.closed) for each in call.attempts] == [("ok", True)]


@pytest.mark.current_sdks  # older ones put neither their timeout nor their retries in a header
def test_a_clients_timeout_is_judged(llmfault, server):
    llmfault.inject("hang")
    llmfault.run(chat, base_url=server.url, timeout=0.2, max_retries=0)
    assert llmfault.history.attempts[0].timeouts.read == 0.2
    assert llmfault.check(specs.Timeouts(read=0.2)) == []


def test_a_connect_timeout_is_neither_blamed_nor_credited(llmfault, server):
    llmfault.inject("connect_timeout")
    llmfault.run(chat, base_url=server.url, timeout=0.7, max_retries=0)
    with pytest.raises(NotExercised):
        llmfault.check(specs.Timeouts(connect=0.01))


def test_a_prefix_names_the_provider(llmfault, server):
    llmfault.inject("quota_exhausted", target="deepseek")
    assert chat(base_url=f"{server.url}/v1")
    with pytest.raises(openai.APIStatusError, match="Insufficient Balance"):
        chat(base_url=f"{server.url}/deepseek/v1")
    assert [attempt.provider for attempt in llmfault.history.attempts] == ["openai", "deepseek"]


@pytest.mark.current_sdks
def test_models_are_listed_and_tokens_counted(llmfault, server):
    with anthropic.Anthropic(base_url=server.url) as client:
        assert client.messages.count_tokens(model="claude-x", messages=user("Hi")).input_tokens
        assert client.models.list().data[0] == anthropic.Anthropic().models.list().data[0]
    with openai.OpenAI(base_url=f"{server.url}/v1") as client:
        assert client.models.list().data[0] == openai.OpenAI().models.list().data[0]
    assert llmfault.history.attempts == []


@pytest.fixture
def cassette(tmp_path):
    path = tmp_path / "simulated.yaml"
    path.write_text(as_yaml(said("Hi", "From the cassette")))
    return path


def test_the_cassette_answers(cassette):
    with LLMFault(cassette=cassette) as llmfault, llmfault.serve() as server:
        llmfault.inject("unavailable")
        assert app(server.env, 0.03) == "From the cassette"


def test_a_cassette_miss_fails_the_test_whatever_the_client_does(cassette):
    with LLMFault(cassette=cassette) as llmfault:
        with pytest.raises(AssertionError, match="has no recording"), llmfault.serve() as server:
            chat("Something else", base_url=server.url)
        assert len(llmfault.history.attempts) == 1


def test_nothing_is_recorded_through_the_server(tmp_path):
    with (
        LLMFault(cassette=tmp_path / "new.yaml", record="once") as llmfault,
        pytest.raises(AssertionError, match="neither record nor go live"),
        llmfault.serve() as server,
    ):
        app(server.env)


def test_an_error_in_a_reply_function_reaches_the_test(llmfault):
    llmfault.reply(lambda request: 1 / 0)
    with pytest.raises(ZeroDivisionError), llmfault.serve() as server:
        claude(base_url=server.url)


def test_a_crash_is_refused(llmfault):
    llmfault.inject("crash")
    with pytest.raises(AssertionError, match="kill the process"), llmfault.serve() as server:
        app(server.env)


@pytest.mark.slow
def test_an_endless_client_is_reported_and_the_server_still_stops(llmfault):
    llmfault.outage()
    with pytest.raises(AssertionError, match="endless loop"), llmfault.serve() as server:
        answers = [exchange(server.url, post()) for _ in range(600)]
    assert "endless loop" in json.dumps(answers[-1])


def test_a_fault_that_no_request_met_fails_the_test():
    with pytest.raises(NotExercised), LLMFault() as llmfault, llmfault.serve():
        llmfault.inject("hang")
