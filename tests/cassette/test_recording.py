"""Recording against a loopback provider."""

import gzip
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import vcr
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_llmfault import LLMFault, faults, specs
from pytest_llmfault._cassette import Cassette
from pytest_llmfault._model.errors import HarnessError
from pytest_llmfault._wire import Hosts, recognize
from tests.cassette.support import URL, ask, completion, error, interaction, question, replay, said

FIRST, SECOND = "réponse number 1", "réponse number 2"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "new" / "simulated.yaml"


def record(provider, path, *prompts, mode="once", **parameters):
    with LLMFault(cassette=path, record=mode):
        return [ask(prompt, **{"via": provider.client, **parameters}) for prompt in prompts]


def interactions(path):
    return yaml.safe_load(path.read_bytes())["interactions"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", ["a.yaml", "a.json"])
def test_we_and_plain_vcrpy_replay_what_was_recorded(provider, tmp_path, name, stream):
    path = tmp_path / name
    assert record(provider, path, "a", "a", stream=stream) == [FIRST, SECOND]
    assert record(provider, path, "a", "a", stream=stream, mode="none") == [FIRST, SECOND]
    options = {"serializer": path.suffix[1:], "match_on": ["method", "uri", "body"]}
    with vcr.use_cassette(str(path), record_mode="none", **options):
        assert [ask("a", provider.client, stream=stream) for _ in "12"] == [FIRST, SECOND]
    assert len(provider.seen) == 2
    assert "chat.completion" in path.read_text()


def test_a_gz_name_gets_a_gzipped_file(provider, tmp_path):
    path = tmp_path / "a.yaml.gz"
    record(provider, path, "a")
    assert gzip.decompress(path.read_bytes()).startswith(b"interactions:")
    assert replay(path, "a") == [FIRST]


def test_once_only_replays_a_file_that_exists(provider, path):
    record(provider, path, "a")
    assert record(provider, path, "a", "a") == [FIRST, FIRST]
    with pytest.raises(HarnessError, match="no recording"):
        record(provider, path, "b")
    assert len(provider.seen) == 1


def test_new_episodes_adds_and_keeps_other_traffic(provider, cassette):
    other = interaction({"q": 1}, b"\x1f\x8b\xff", url="https://files.test/a.tar.gz?page=2")
    path = cassette(other, said("a", "old"))
    assert record(provider, path, "a", "b", mode="new_episodes") == ["old", FIRST]
    assert replay(path, "a", "b") == ["old", FIRST]
    assert interactions(path)[:2] == [other, said("a", "old")]


def test_all_replaces_the_recordings_of_what_it_asks(provider, cassette):
    path = cassette(said("a", "old"), said("another test's", "kept"))
    assert record(provider, path, "a", mode="all") == [FIRST]
    assert record(provider, path, "a", mode="all") == [SECOND]
    assert replay(path, "a", "another test's") == [SECOND, "kept"]
    assert len(interactions(path)) == 2


def test_nothing_new_writes_nothing(provider, cassette, path):
    record(provider, path)
    assert not path.parent.exists()
    existing = cassette(said("a", "A"))
    existing.write_bytes(content := b"# by hand\n" + existing.read_bytes())
    record(provider, existing, "a", mode="new_episodes")
    assert existing.read_bytes() == content


def test_an_unknown_mode_suggests_the_nearest(provider, path):
    with pytest.raises(ValueError, match="'new_episodes'"):
        record(provider, path, mode="new-episodes")


def test_a_foreign_file_is_refused_before_any_call(provider, tmp_path):
    (path := tmp_path / "settings.yaml").write_text("debug: true\n")
    with pytest.raises(HarnessError, match="not a vcrpy cassette"):
        record(provider, path, "a", mode="all")
    assert (provider.seen, path.read_text()) == ([], "debug: true\n")


def test_injected_faults_are_not_recorded_and_their_retries_are_free(provider, path):
    retrying = provider.client.with_options(max_retries=1)
    with LLMFault(cassette=path, record="once") as llm:
        llm.inject(faults.unavailable(), faults.stream_truncated(after=1))
        assert [ask("a", retrying, stream=True) for _ in "12"] == ["réponse ", FIRST]
    assert len(provider.seen) == len(interactions(path)) == 1
    assert replay(path, "a") == [FIRST]


def test_the_providers_own_errors_are_recorded(provider, path):
    provider.script = [(503, error("down"))]
    assert record(provider, path, "a", via=provider.client.with_options(max_retries=1)) == [SECOND]
    assert [one["response"]["status"]["code"] for one in interactions(path)] == [503, 200]


@pytest.mark.parametrize("mode", ["once", "new_episodes", "all"])
def test_later_examples_reuse_what_earlier_ones_paid_for(provider, path, mode):
    answers = {}

    @settings(max_examples=15, deadline=None, database=None)
    @given(st.sampled_from("abc"), st.integers())
    def example(prompt, _):
        [answer] = record(provider, path, prompt, mode=mode)
        assert answers.setdefault(prompt, answer) == answer

    example()
    assert len(provider.seen) == len(interactions(path)) == len(answers) > 1


def test_headers_cookies_and_query_strings_are_scrubbed(provider, path):
    provider.extra_headers = {
        "SET-COOKIE": "session=hidden-01; Path=/",
        "OpenAI-Organization": "hidden-02",
        "anthropic-ORGANIZATION-id": "hidden-03",
        "x-ratelimit-remaining-tokens": "7",
    }
    names = ["X-API-Key", "Api-Key", "x-goog-api-key", "Cookie", "Helicone-Auth", "OpenAI-Project"]
    record(
        provider,
        path,
        "a",
        extra_headers={name: f"hidden-{name}" for name in names},
        extra_query={"KEY": "hidden-04", "apiKey": "hidden-05", "api-version": "2026-01-01"},
        extra_body={"sources": [{"api_key": "hidden-06"}], "user": "hidden-02"},
    )
    text = path.read_text()
    assert "hidden" not in text
    assert provider.key not in text
    assert "?api-version=2026-01-01\n" in text
    assert "x-ratelimit-remaining-tokens" in text
    assert replay(path, "a") == [FIRST]


def test_ids_are_scrubbed_from_error_messages_and_paths(provider, path):
    provider.script = [(429, error(f"Limit for org-{'Ab1' * 8} and My-Project-7."))]
    via = provider.client.with_options(base_url=f"{provider.url}/projects/my-project-7/openapi")
    with LLMFault(cassette=path, record="once"), pytest.raises(openai.RateLimitError):
        ask("a", via)
    [saved] = interactions(path)
    assert saved["response"]["body"]["string"] == error("Limit for REDACTED and REDACTED.")
    assert "/projects/REDACTED/" in saved["request"]["uri"]


def test_older_recordings_are_scrubbed_on_every_write(provider, cassette):
    path = cassette(interaction(question("a"), completion("A"), headers={"Set-Cookie": ["a=hid"]}))
    record(provider, path, "b", mode="new_episodes")
    assert "a=hid" not in path.read_text()


@pytest.mark.parametrize(
    "place", ["request body", "response body", "response header x-request-id", "reply's text"]
)
def test_a_key_that_remains_refuses_the_write(provider, cassette, place):
    path, key = cassette(said("a", "A")), provider.key
    before = path.read_bytes()
    provider.parts = {"response body": [key.upper()], "reply's text": [key[:9], key[9:]]}.get(place)
    provider.extra_headers = {"X-Request-Id": key} if "header" in place else {}
    prompt = key if place == "request body" else "b"
    with pytest.raises(HarnessError, match=f"appears in the {place} of interaction 2") as caught:
        record(provider, path, prompt, mode="new_episodes", stream=True)
    assert key not in str(caught.value)
    assert path.read_bytes() == before


@pytest.mark.parametrize("key", ["sk-ant-" + "a1" * 20, "AIza" + "b" * 35, "from-the-environment"])
def test_a_key_that_was_not_this_requests_own_refuses_it_too(provider, path, monkeypatch, key):
    monkeypatch.setenv("SEARCH_API_KEY", "from-the-environment")
    with pytest.raises(HarnessError, match="appears in the request body"):
        record(provider, path, f"My settings:\n{key}")
    assert not path.exists()


def test_words_are_not_taken_for_keys(provider, path):
    prompt = "Is anything in task-0123456789abcdefghijkl sk-learn-compatible-estimators?"
    record(provider, path, prompt, via=provider.client.with_options(api_key="anything"))
    assert replay(path, prompt) == [FIRST]


def test_a_failed_test_writes_nothing(provider, cassette):
    path = cassette(said("a", "old"))

    def failing():
        with LLMFault(cassette=path, record="all"):
            assert ask("a", provider.client) == "something else"

    with pytest.raises(AssertionError, match="something else"):
        failing()
    assert replay(path, "a") == ["old"]


def recognized(body):
    return recognize("POST", "api.openai.com", "/v1/chat/completions", body, Hosts())


def with_new_recording(path, prompt):
    body = json.dumps(question(prompt)).encode()
    cassette = Cassette(path, record="new_episodes", ignore_fields=(), hosts=Hosts())
    cassette.add(
        recognized(body),
        url=URL,
        request_headers=[],
        request_body=body,
        status=200,
        headers=[],
        body=completion(prompt.upper()).encode(),
    )
    return cassette


def test_a_fork_plays_unsaved_recordings_from_the_start(path):
    cassette = with_new_recording(path, "a")
    request = recognized(json.dumps(question("a")).encode())
    assert cassette.rewound().play(request, consume=True).reply.text == "A"
    assert cassette.play(request, consume=True) is None


def test_a_failed_write_leaves_the_old_file_and_no_litter(cassette, monkeypatch):
    def full(descriptor):
        raise OSError("No space left on device")

    path = cassette(said("a", "old"))
    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(HarnessError, match="No space left"):
        with_new_recording(path, "b").save()
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


@pytest.mark.slow
def test_a_kill_while_writing_leaves_the_old_file(cassette, pytestconfig):
    path = cassette(said("a", "old"))
    before = path.read_bytes()
    script = (
        "import os, pathlib, sys, tests.offline; tests.offline.block_network()\n"
        "from tests.cassette.test_recording import with_new_recording\n"
        "os.fsync = lambda descriptor: os._exit(9)\n"
        "with_new_recording(pathlib.Path(sys.argv[1]), 'b').save()"
    )
    killed = subprocess.run([sys.executable, "-c", script, path], cwd=pytestconfig.rootpath)
    assert (killed.returncode, path.read_bytes()) == (9, before)


@pytest.mark.skipif(sys.platform == "win32", reason="there the last writer wins")
def test_simultaneous_writers_lose_nothing(cassette):
    path = cassette(said("a", "A"))
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(Cassette.save, [with_new_recording(path, prompt) for prompt in "bcdefg"]))
    assert replay(path, *"abcdefg") == [*"ABCDEFG"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs links and modes")
def test_a_write_keeps_links_and_permissions(cassette, tmp_path):
    path = cassette(said("a", "A"))
    path.chmod(0o640)
    (link := tmp_path / "link.yaml").symlink_to(path)
    with_new_recording(link, "b").save()
    assert (replay(path, "b"), path.stat().st_mode & 0o777) == (["B"], 0o640)


@pytest.mark.parametrize("stream", [False, True])
def test_an_async_client_records_and_replays(provider, path, stream):
    async def application():
        async with openai.AsyncOpenAI(base_url=provider.url) as client:
            answer = await client.chat.completions.create(**question("a", stream=stream))
            if stream:
                return "".join([chunk.choices[0].delta.content or "" async for chunk in answer])
            return answer.choices[0].message.content

    for _ in range(2):
        with LLMFault(cassette=path, record="once") as llm:
            assert llm.run(application).result() == FIRST
    assert len(provider.seen) == 1


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["once", "all"])
def test_verify_keeps_every_call_that_it_pays_for(provider, path, mode):
    retrying = provider.client.with_options(max_retries=2)
    with LLMFault(cassette=path, record=mode) as llm:
        llm.verify(
            lambda: lambda prompt: ask(prompt, retrying),
            specs.Retry(max_attempts=3),
            prompts=["a"],
            ignore=["bad-reply-accepted", "unexpected-error"],
        )
    assert len(provider.seen) == len(interactions(path))
