"""A file in any real form replays, and any other is refused with its name and the cause."""

import gzip
import json
import random
import re
import sys
import zlib

import brotli
import httpx2
import pytest
import yaml

from pytest_llmfault import LLMFault
from pytest_llmfault._cassette import Cassette, limits
from pytest_llmfault._cassette.documents import read_document
from pytest_llmfault._model.errors import HarnessError
from pytest_llmfault._wire import Hosts, recognize
from tests.cassette.support import (
    URL,
    as_yaml,
    completion,
    document,
    events,
    interaction,
    question,
    replay,
    said,
)

PROMPT, ANSWER = "Où est le café? ☕", "Là-bas. 🙂"
ONE = said(PROMPT, ANSWER)
YAML = as_yaml(ONE)
JSON = json.dumps(document(ONE), indent=2)
BODY = completion(ANSWER).encode()


def encoded(body, encoding=None):
    headers = {"Content-Encoding": [encoding], "Content-Length": ["3"]} if encoding else {}
    return as_yaml(interaction(question(PROMPT), body, headers=headers))


def with_request(**fields):
    request = {"method": "POST", "uri": URL, **fields}
    return as_yaml({"request": request, "response": ONE["response"]})


def with_response(**response):
    return as_yaml({"request": ONE["request"], "response": response})


def with_body_text(text):
    return with_request(body="BODY").replace("BODY", text)


def reversed_keys(value):
    if isinstance(value, dict):
        return {key: reversed_keys(value[key]) for key in reversed(value)}
    return [reversed_keys(item) for item in value] if isinstance(value, list) else value


QUOTED = json.dumps(json.dumps(question(PROMPT)))
FORMS = {
    "plain.yaml": YAML,
    "plain.json": JSON,
    "yaml-without-suffix": YAML,
    "json-without-suffix": JSON,
    "crlf.yaml": YAML.replace("\n", "\r\n"),
    "crlf.json": JSON.replace("\n", "\r\n"),
    "bom.yaml": YAML.encode("utf-8-sig"),
    "bom.json": JSON.encode("utf-8-sig"),
    "utf-16.yaml": YAML.encode("utf-16"),
    "utf-16.json": JSON.encode("utf-16"),
    "markers.yaml": f"# simulated\n---\n{YAML}...\n",
    "flow.yaml": yaml.safe_dump(document(ONE), default_flow_style=True),
    "key-order.yaml": yaml.safe_dump(reversed_keys(document(ONE)), sort_keys=False),
    "merge-key.yaml": "ok: &ok {code: 200}\n" + YAML.replace("code: 200", "<<: *ok"),
    "single.json": json.dumps(ONE).replace('"uri"', '"url"'),
    "lists.yaml.gz": gzip.compress(
        yaml.safe_dump({"requests": [ONE["request"]], "responses": [ONE["response"]]}).encode()
    ),
    "lower-case-method.yaml": YAML.replace("POST", "post"),
    "parsed-request.yaml": with_request(parsed_body=question(PROMPT)),
    "binary-request.yaml": with_request(body=json.dumps(question(PROMPT)).encode()),
    "bytesio.yaml": with_body_text(f"!!python/object/new:_io.BytesIO {{state: [{QUOTED}, 0]}}"),
    "iterator.yaml": with_body_text(f"!!python/object/apply:builtins.iter {{args: [[{QUOTED}]]}}"),
    "redacted-request.yaml": with_request(body="**REDACTED**"),
    "parsed-response.yaml": with_response(status={"code": 200}, parsed_body=json.loads(BODY)),
    "old-httpx.yaml": with_response(status_code=200, content=BODY.decode()),
    "tagged-header.yaml": YAML.replace(
        "content-type:", "? !!python/object/apply:multidict.istr [content-type]\n      :"
    ),
    "gzip.yaml": encoded(gzip.compress(BODY), "gzip"),
    "gzip-without-header.yaml": encoded(gzip.compress(BODY)),
    "header-without-gzip.yaml": encoded(BODY.decode(), "gzip"),
    "deflate.yaml": encoded(zlib.compress(BODY), "deflate"),
    "brotli.yaml": encoded(brotli.compress(BODY), "br"),
    "other-traffic.yaml": as_yaml(
        interaction(None, b"\x1f\x8b broken", url="https://files.example/tokenizer"), ONE
    ),
}


def saved(folder, name, content):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def refusal(path):
    with pytest.raises(HarnessError, match=re.escape(str(path))) as caught, LLMFault(cassette=path):
        pass
    return str(caught.value).replace(str(path), "")


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_answer(tmp_path, name):
    assert replay(saved(tmp_path, name, FORMS[name]), PROMPT) == [ANSWER]


@pytest.mark.parametrize("headers", [{}, {"Content-Type": "**REDACTED**"}])
@pytest.mark.parametrize(("body", "kind"), [(BODY, "json"), (events("a"), "event-stream")])
def test_a_lost_content_type_is_supplied(tmp_path, headers, body, kind):
    path = saved(tmp_path, "a.yaml", with_response(status=200, headers=headers, body=body))
    with LLMFault(cassette=path):
        response = httpx2.post(URL, json=question(PROMPT))
    assert kind in response.headers["content-type"]


def test_zstd_is_read(tmp_path):
    zstd = pytest.importorskip("backports.zstd")
    path = saved(tmp_path, "a.yaml", encoded(zstd.compress(BODY), "zstd"))
    assert replay(path, PROMPT) == [ANSWER]


def test_zstd_without_a_decoder_names_the_package(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "backports.zstd", None)
    monkeypatch.setitem(sys.modules, "compression.zstd", None)
    path = saved(tmp_path, "a.yaml", encoded(b"\x28\xb5\x2f\xfd", "zstd"))
    assert re.search(r"needs \w+\.zstd", refusal(path))


def test_scalars_read_as_pyyaml_reads_them_but_dates_stay_text(tmp_path):
    text = "[1, -2.5, 1.0e-3, 1e3, '3', true, no, null, ~, '', 0x1f, !!str 4, !!int '5', a b]"
    assert read_document(saved(tmp_path, "a.yaml", text)) == yaml.safe_load(text)
    assert read_document(saved(tmp_path, "b.yaml", "[2026-01-31]")) == ["2026-01-31"]


def test_a_tag_is_never_executed(tmp_path):
    folder = tmp_path / "made"
    text = f"note: !!python/object/apply:os.mkdir ['{folder}']\n{YAML}"
    assert replay(saved(tmp_path, "a.yaml", text), PROMPT) == [ANSWER]
    assert not folder.exists()


LAUGHS = "a0: &a0 [x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(30)
)
LADDER = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(300))
REFUSED = {
    "empty.yaml": ("", "is empty"),
    "blank.json": ("\ufeff \r\n", "is empty"),
    "comment.yaml": ("# nothing\n", "0 YAML documents"),
    "lfs.yaml": ("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "Git LFS"),
    "workflow.yaml": ("jobs:\n  test: {}\n", "not a vcrpy cassette"),
    "package.json": ('{"name": "x"}', "not a vcrpy cassette"),
    "page.yaml": ("<html>Sign in</html>", "not a vcrpy cassette"),
    "image.yaml": (b"\x89PNG\r\n\x1a\n", "not UTF-8"),
    "latin-1.yaml": (as_yaml(said("a", "café")).encode("latin-1"), "not UTF-8"),
    "conflict.yaml": (f"<<<<<<< HEAD\n{YAML}=======\n", "merge conflict at line 1"),
    "twice.yaml": (YAML + YAML, "'interactions' a second time"),
    "two-documents.yaml": (f"{YAML}---\n{YAML}", "2 YAML documents"),
    "cut.json": (JSON[:-40], "cut off"),
    "cut.yaml.gz": (gzip.compress(YAML.encode())[:-20], "cut-off"),
    "cut-gzip.yaml": (encoded(gzip.compress(BODY)[:-20], "gzip"), "cut-off or damaged gzip"),
    "cut-brotli.yaml": (encoded(brotli.compress(BODY)[:-9], "br"), "cut-off or damaged br"),
    "cut-deflate.yaml": (encoded(zlib.compress(BODY)[:-9], "deflate"), "cut-off"),
    "uneven.yaml": ("requests: [{}]\nresponses: []\n", "1 requests, 0 responses"),
    "no-response.yaml": (as_yaml(ONE, {"request": {}}), "interaction 2: it has no `response`"),
    "bad-status.yaml": (YAML.replace("code: 200", "code: 20"), "20 is not an HTTP status"),
    "bad-method.yaml": (YAML.replace("POST", "POST."), "'POST.' is not an HTTP method"),
    "bad-body.yaml": (with_request(body='{"model": gpt}'), "request body that is not valid JSON"),
    "deep.yaml": ("a: " + "[" * 100_000, "nest"),  # libyaml may have a limit of its own
    "just-too-deep.yaml": ("- " * 201 + "a", "limit of 200 levels"),
    "deep.json": ("[" * 100_000, "limit of 200 levels"),
    "just-too-deep.json": ("[" * 201 + "]" * 201, "limit of 200 levels"),
    "deep-aliases.yaml": (LADDER, "limit of 200 levels"),
    "laughs.yaml": (LAUGHS, "256 MiB once its YAML aliases are expanded"),
    "circular.yaml": ("a: &a [*a]", "circular alias"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, name):
    content, cause = REFUSED[name]
    assert cause in refusal(saved(tmp_path, name, content))


def test_nesting_up_to_the_limit_is_read(tmp_path):
    text = "[" * 200 + "]" * 200
    assert read_document(saved(tmp_path, "a.yaml", f"# YAML\n{text}")) == json.loads(text)
    assert read_document(saved(tmp_path, "a.json", text)) == json.loads(text)


def test_a_folder_is_refused(tmp_path):
    assert "is not a file" in refusal(tmp_path)


def test_a_huge_file_is_refused(tmp_path):
    with (tmp_path / "huge.yaml").open("wb") as file:
        file.truncate(limits.MAX_BYTES + 1)
    assert "over the limit of 256 MiB" in refusal(tmp_path / "huge.yaml")


@pytest.mark.parametrize("form", ["file", "gzip", "br", "deflate", "bodies together"])
def test_what_expands_past_the_limit_is_refused(tmp_path, monkeypatch, form):
    monkeypatch.setattr(limits, "MAX_BYTES", 2**20)
    half = interaction(question("a"), gzip.compress(b" " * 600_000))
    content = {
        "file": lambda data: gzip.compress(data),
        "gzip": lambda data: encoded(gzip.compress(data), "gzip"),
        "br": lambda data: encoded(brotli.compress(data, quality=1), "br"),
        "deflate": lambda data: encoded(zlib.compress(data), "deflate"),
        "bodies together": lambda data: as_yaml(half, half),
    }[form](b" " * 2**21)
    assert "1 MiB once decompressed" in refusal(saved(tmp_path, "a.yaml", content))


def test_a_cut_anywhere_is_noticed(tmp_path):
    text = as_yaml(said("a", "b"), said("a", "c"))
    for end in range(1, text.index("version: 1"), 7):
        assert re.search("cut off|not a vcrpy", refusal(saved(tmp_path, f"{end}.yaml", text[:end])))


@pytest.mark.parametrize("name", ["refnud.yaml", "cassettes/refnud.yaml", "casettes/refund.yaml"])
def test_a_missing_file_suggests_the_nearest_and_recording(tmp_path, name):
    (tmp_path / "cassettes").mkdir()
    real = saved(tmp_path, "cassettes/refund.yaml" if "/" in name else "refund.yaml", YAML)
    message = refusal(tmp_path / name)
    assert f"Did you mean {real}?" in message
    assert 'record="once"' in message


def test_a_file_is_parsed_once_until_it_changes(cassette, monkeypatch):
    reads = []
    monkeypatch.setattr(
        "pytest_llmfault._cassette.cassette.read_document",
        lambda p: reads.append(p) or read_document(p),
    )
    path = cassette(said("a", "old"))
    assert replay(path, "a") + replay(path, "a") == ["old", "old"]
    assert len(reads) == 1
    assert replay(cassette(said("a", "newer")), "a") == ["newer"]


ODD = [None, True, 7, 1.5, "", "x", b"\xff", [], [[]], [None], {}, {"string": 7}, "http://[:x"]


def with_odd_value(value, rng):
    if not value or not isinstance(value, dict | list) or rng.random() < 0.15:
        return rng.choice(ODD)
    copy = value.copy()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    copy[key] = with_odd_value(value[key], rng)
    return copy


def mutants(rng):
    parsed = yaml.safe_load(FORMS["parsed-request.yaml"])
    parsed["interactions"][0]["response"] = {"status_code": 200, "parsed_body": json.loads(BODY)}
    for _ in range(150):
        yield yaml.safe_dump(with_odd_value(rng.choice([parsed, document(ONE)]), rng))
    for content in [*FORMS.values()] * 6:
        data = bytearray(content if isinstance(content, bytes) else content.encode())
        at = rng.randrange(len(data))
        data[at : at + rng.randrange(9)] = rng.choices(b"\n :-&*!?[]{}'\"\\#0\xff", k=2)
        yield bytes(data)


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 3))])
def test_a_damaged_file_plays_or_is_refused_but_never_crashes(tmp_path, seed):
    outcomes = set()
    for number, content in enumerate(mutants(random.Random(seed))):
        path = saved(tmp_path, f"{number}.yaml", content)
        outcomes.add(play_directly(path))
    assert outcomes == {"played", "missed", "refused"}


def play_directly(path):
    hosts = Hosts()
    body = json.dumps(question(PROMPT)).encode()
    request = recognize("POST", "api.openai.com", "/v1/chat/completions", body, hosts)
    try:
        cassette = Cassette(path, record="none", ignore_fields=(), hosts=hosts)
    except HarnessError:
        return "refused"
    if cassette.play(request, consume=True):
        return "played"
    assert "no recording" in cassette.explain_miss(request)
    return "missed"
