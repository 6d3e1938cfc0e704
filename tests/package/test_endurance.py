"""A long, mixed suite leaves nothing behind, and Ctrl-C leaves cleanly."""

import json
import signal
import subprocess
import sys

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.current_sdks]

CONFTEST = """
import gc, json, os, random, socket, sys, threading, time
import httpx2, pytest
from tests.offline import block_network

block_network()
sizes = []


def patched():
    return (
        httpx2.Client._send_single_request,
        httpx2.AsyncClient._send_single_request,
        socket.getaddrinfo,
        {name: value for name, value in os.environ.items() if name.endswith("_KEY")},
    )


BEFORE = patched()


def pytest_collection_modifyitems(items):
    random.Random(0).shuffle(items)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item):
    result = yield
    assert patched() == BEFORE
    item.config.finished = getattr(item.config, "finished", 0) + 1
    if item.config.finished % 500 == 0:
        gc.collect()
        modules = [str(type(each).__module__) for each in gc.get_objects()]
        sizes.append(sum(module.startswith("pytest_llmfault") for module in modules))
    return result


def pytest_sessionfinish(session):
    if sizes:
        time.sleep(2)  # for idle threads to notice that they are not needed
        threads = [thread.name for thread in threading.enumerate()]
        start, wall = time.monotonic(), time.time()
        time.sleep(0.05)
        real = time.monotonic() - start >= 0.05 and time.time() > wall
        with open(f"left-{os.getpid()}.json", "w") as file:
            json.dump({"sizes": sizes, "threads": threads, "real": real}, file)
"""
SUITE = """
import threading, time
from concurrent.futures import ThreadPoolExecutor
import pytest
from hypothesis import settings
from pytest_llmfault import faults, specs, strategies
from tests.sdks import achat, chat, chat_stream, claude

many = pytest.mark.parametrize("n", range(620))

@many
@pytest.mark.llm_faults(faults.rate_limit(retry_after=30))
def test_sync(llmfault, n):
    assert claude()
    assert llmfault.history.waits == [30]

@many
@pytest.mark.asyncio
async def test_async(llmfault, n):
    llmfault.inject("hang")
    assert await achat(timeout=7)
    assert llmfault.history.attempts[0].ended == 7

@many
def test_stream(llmfault, n):
    llmfault.inject("stream_cut")
    assert llmfault.run(chat_stream).error

@many
def test_pool(llmfault, n):
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(time.sleep, [10] * 3))
    assert llmfault.clock.now == 10

@many
def test_leftover_thread(llmfault, n):
    llmfault.inject("hang")
    threading.Thread(target=chat).start()
    time.sleep(1)
    assert len(llmfault.history.attempts) == 1

@many
@pytest.mark.xfail(strict=True)
def test_failing(llmfault, n):
    llmfault.inject("unavailable")
    llmfault.run(chat, max_retries=0)
    llmfault.check(specs.Retry(3))

@many
@pytest.mark.xfail(strict=True)
@pytest.mark.llm_faults("hang")
def test_unfired(n):
    pass

@many
def test_without_us(n):
    start = time.monotonic()
    time.sleep(0.001)
    assert 0.001 <= time.monotonic() - start < 30

@pytest.mark.parametrize("n", range(40))
@pytest.mark.llm_faults(strategies.plans(), settings=settings(max_examples=5), allow_unfired=True)
def test_fuzzed(llmfault, n):
    llmfault.run(chat)
"""


@pytest.mark.timeout(900)
@pytest.mark.parametrize("workers", ["0", "2"])
def test_five_thousand_mixed_tests(project, workers):
    project.makeconftest(CONFTEST)
    project.makepyfile(test_mixed=SUITE)
    # pytest-rerunfailures keeps a thread of its own, which would pass for one that we had left.
    result = project.runpytest_subprocess("-n", workers, "-q", "--tb=line", "-pno:rerunfailures")
    result.assert_outcomes(passed=3760, xfailed=1240)
    reports = [json.loads(path.read_text()) for path in project.path.glob("left-*.json")]
    assert len(reports) == max(1, int(workers))
    for left in reports:
        assert (left["threads"], left["real"]) == (["MainThread"], True)
        # Bounded caches fill early. A leak of one object for every ten tests would show.
        assert left["sizes"][-1] - left["sizes"][1] < 50 * (len(left["sizes"]) - 2)


INTERRUPTED = """
import pytest
from hypothesis import settings
from pytest_llmfault import strategies
from tests.sdks import chat

ENDLESS = settings(max_examples=10**7)
runs = []

def ask(prompt="Hi"):
    runs.append(prompt)
    if len(runs) == 20:
        print("under way", flush=True)
    return chat(prompt)

@pytest.mark.llm_faults(strategies.plans(), settings=ENDLESS)
def test_fuzz(llmfault):
    llmfault.run(ask)

def test_verify(llmfault):
    llmfault.verify(lambda: ask, settings=ENDLESS, ignore=["unexpected-error"])
"""


# A signal can land anywhere. pytest crashes if that is an instruction with no line, and an SDK's
# half-built client prints a traceback when it is collected.
@pytest.mark.flaky(reruns=4, only_rerun=["tb_lineno", "Traceback"])
@pytest.mark.parametrize("test", ["test_fuzz", "test_verify"])
def test_ctrl_c(project, test):
    project.makepyfile(INTERRUPTED)
    command = [sys.executable, "-m", "pytest", "-s", "-k", test]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            assert any("under way" in line for line in process.stdout)
            process.send_signal(signal.SIGINT)
            output = process.communicate(timeout=60)[0]
        finally:
            process.kill()
    assert process.returncode == pytest.ExitCode.INTERRUPTED, output
    assert "KeyboardInterrupt" in output
    assert "Traceback" not in output
    assert "Error" not in output
