"""Libraries that are imported while the harness is active, each in a fresh process."""

import sys

import pytest

pytestmark = pytest.mark.slow

PRELUDE = """
import asyncio, sys
from tests.offline import block_network
from pytest_llmfault import LLMFault

block_network()
URL = "https://api.openai.com/v1/chat/completions"
BODY = {"model": "gpt-4o", "messages": [{"role": "user", "content": "Hi"}]}

async def with_aiohttp():
    import aiohttp
    async with aiohttp.request("POST", URL, json=BODY) as response:
        return response.status
"""


@pytest.fixture
def run(project):
    def run(code):
        result = project.run(sys.executable, "-c", PRELUDE + code)
        assert result.ret == 0, result.stderr.str()

    return run


def test_nothing_is_imported_until_the_application_imports_it(run):
    run("""
for _ in range(2):
    with LLMFault():
        assert not {"aiohttp", "httpx", "httpx2", "httpcore2", "uvloop", "vcr"} & set(sys.modules)
for _ in range(2):
    with LLMFault() as harness:
        harness.outage()
        assert harness.run(with_aiohttp).result() == 503
        assert "httpx" not in sys.modules
with LLMFault() as harness:
    harness.outage()
    import httpx
    assert httpx.post(URL, json=BODY).status_code == 503
""")


def test_a_late_import_is_seen_after_the_finders_were_restored(run):
    run("""
finders = [*sys.meta_path]
with LLMFault():
    pass
sys.meta_path[:] = finders
with LLMFault() as harness:
    harness.outage()
    assert harness.run(with_aiohttp).result() == 503
""")


def test_vcr_imported_inside_the_test_keeps_none_of_our_patches(run):
    run("""
for _ in range(2):
    with LLMFault() as harness:
        import vcr
        harness.outage()
        with vcr.use_cassette("tape.yaml", record_mode="none"):
            assert harness.run(with_aiohttp).result() == 503
import aiohttp
assert "__getattribute__" not in vars(aiohttp.ClientSession)
""")


@pytest.mark.current_sdks
@pytest.mark.parametrize("before", ["import httpx2; httpx2.alias_httpx()", ""])
def test_httpx_as_an_alias_of_httpx2(run, before):
    run(f"""
{before}
for _ in range(2):
    with LLMFault() as harness:
        import httpx2
        httpx2.alias_httpx()
        import httpx
        harness.inject("unavailable")
        assert httpx is httpx2
        assert [httpx.post(URL, json=BODY).status_code for _ in range(2)] == [503, 200]
        assert len(harness.history.attempts) == 2
assert httpx.Client._send_single_request.__qualname__ == "Client._send_single_request"
""")
