"""A recording holds no id of the caller's AWS account, and still replays."""

import json
from urllib.parse import quote

import httpx2
import pytest
import yaml

from pytest_llmfault import HarnessError, LLMFault
from pytest_llmfault._wire.framing.aws import AwsFrames
from tests.cassette.support import as_yaml, interaction
from tests.loopback import Handler, loopback_server

ACCOUNT, OTHER, STAND_IN = "123456789012", "210987654321", "999999999999"
PROFILE = f"arn:aws:bedrock:us-east-1:{ACCOUNT}:application-inference-profile/abc123"
ENCODED = quote(PROFILE, safe="")
ROLE = f"arn:aws:sts::{ACCOUNT}:assumed-role/app/session"
TRACE = {"trace": {"promptRouter": {"invokedModelId": PROFILE}}}


def reply(text="Hello", **fields):
    message = {"role": "assistant", "content": [{"text": text}]}
    return json.dumps({"output": {"message": message}, "stopReason": "end_turn", **fields}).encode()


def question(prompt="Hi", **fields):
    return {"messages": [{"role": "user", "content": [{"text": prompt}]}], **fields}


class Bedrock(Handler):
    def answer(self, body):
        return self.server.response


@pytest.fixture
def bedrock(tmp_path):
    with loopback_server(Bedrock) as server:
        server.response, server.file = (200, {}, reply()), tmp_path / "bedrock.yaml"
        yield server


def post(bedrock, model="amazon.nova-pro-v1:0", action="converse", record="once", **fields):
    with LLMFault(cassette=bedrock.file, record=record):
        return httpx2.post(f"{bedrock.url}/model/{model}/{action}", json=question(**fields))


def written(bedrock):
    """The file with its binary bodies and folded lines undone."""
    return repr(yaml.safe_load(bedrock.file.read_text()))


PLACES = {
    "an encoded URL": ({"model": ENCODED}, None),
    "a plain URL": ({"model": PROFILE}, None),
    "a setting": ({"requestMetadata": {"role": ROLE}}, None),
    "the prompt too": ({"model": ENCODED, "prompt": f"Bill {ACCOUNT}, not {OTHER}."}, None),
    "a reply's trace": ({}, (200, {}, reply(**TRACE))),
    "a reply's header": ({}, (200, {"x-amzn-bedrock-invoked-model": PROFILE}, reply())),
    "an error": ({}, (403, {}, json.dumps({"message": f"User: {ROLE} is not allowed"}).encode())),
    "an error, bare": (
        {"model": ENCODED},
        (400, {}, b'{"message": "Not for %s"}' % ACCOUNT.encode()),
    ),
}


@pytest.mark.parametrize(("asked", "response"), PLACES.values(), ids=PLACES)
def test_the_account_is_left_out_and_the_call_replays(bedrock, asked, response):
    bedrock.response = response or bedrock.response
    live = post(bedrock, **asked)
    assert ACCOUNT not in written(bedrock)
    replayed = post(bedrock, **asked)
    assert (replayed.status_code, len(bedrock.seen)) == (live.status_code, 1)
    assert replayed.text == live.text.replace(ACCOUNT, STAND_IN)


def test_a_stream_keeps_sound_checksums(bedrock):
    frames = AwsFrames()
    events = {
        "messageStart": {"role": "assistant"},
        "contentBlockDelta": {"contentBlockIndex": 0, "delta": {"text": "Hello"}},
        "messageStop": {"stopReason": "end_turn"},
        "metadata": TRACE,
    }
    body = b"".join(frames.event(data, name) for name, data in events.items())
    bedrock.response = 200, {"content-type": frames.content_type}, body
    post(bedrock, action="converse-stream")
    assert ACCOUNT not in written(bedrock)
    replayed = post(bedrock, action="converse-stream").content
    assert [frames.fields(each)[0] for each in frames.split(replayed)] == list(events)


def test_an_account_that_is_only_talked_about_stays(bedrock):
    role = f"arn:aws:iam::{OTHER}:role/admin"
    bedrock.response = 200, {}, reply(f"Remove {role}.")
    post(bedrock, ENCODED, prompt=f"Is {role} safe?")
    assert role in post(bedrock, ENCODED, prompt=f"Is {role} safe?").text


def test_another_number_is_a_miss_that_does_not_blame_the_model(bedrock):
    post(bedrock, ENCODED, prompt=f"Order {OTHER}")
    with pytest.raises(HarnessError, match="no recording") as caught:
        post(bedrock, ENCODED, prompt="Order 555555555555")
    assert "model:" not in str(caught.value)


@pytest.mark.parametrize("record", ["all", "new_episodes"])
def test_recording_again_adds_no_twin(bedrock, record):
    post(bedrock, ENCODED)
    post(bedrock, ENCODED, record=record)
    assert len(yaml.safe_load(bedrock.file.read_text())["interactions"]) == 1


def test_an_older_file_plays_and_is_cleaned_by_the_next_write(bedrock):
    url = f"{bedrock.url}/model/{ENCODED}/converse"
    bedrock.file.write_text(as_yaml(interaction(question(), reply("Old").decode(), url=url)))
    assert "Old" in post(bedrock, ENCODED).text
    post(bedrock, prompt="New", record="new_episodes")
    assert ACCOUNT not in written(bedrock)
    assert "Old" in post(bedrock, ENCODED).text
