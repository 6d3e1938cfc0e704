import json
import logging
from dataclasses import replace

import pytest

from pytest_llmfault import faults
from pytest_llmfault._reports.document import Report
from tests.reports import support
from tests.reports.support import build_report, entry_of, exhibit
from tests.sdks import chat


def history_of(shown):
    return build_report("", [shown])["tests"][0]["scenarios"][0]["history"]


def test_a_history_tells_retries_fallbacks_and_logs(llmfault):
    support.impatient(llmfault)
    history = json.loads(llmfault.history.to_json())
    assert (history["format"], history["version"]) == ("llmfault-history", 1)
    keys = "provider", "fault", "status", "started", "ended", "role", "follows", "wait"
    assert [[each[key] for key in keys] for each in history["attempts"]] == [
        ["openai", "rate_limit", 429, 0, 0, "first", None, None],
        ["openai", "hang", None, 0.5, 600.5, "retry", 1, 0.5],
        ["anthropic", None, 200, 600.5, 600.5, "fallback", 2, None],
    ]
    assert [(log["level"], log["fields"]) for log in history["logs"]] == [
        ("WARNING", {"prompt": "Hi"})
    ]
    assert history["calls"][0]["tier"] == "full"


def test_an_empty_history_is_valid(llmfault):
    assert json.loads(llmfault.history.to_json())["attempts"] == []


def test_a_load_is_counted_over_time():
    (load,) = history_of(exhibit("load", support.load))["loads"]
    assert load["series"] == {
        "requests_ok": [0, 0, 2, 2, 0],
        "requests_failed": [1, 1, 0, 0, 0],
        "calls_full": [0, 0, 0, 2, 2],
        "calls_degraded": [0] * 5,
        "calls_failed": [0] * 5,
    }
    assert load["metrics"]["flags"][0] == "retry rate 50% is above 20%"


def test_a_long_history_keeps_its_evidence_and_counts_the_rest():
    def play(llmfault):
        for number in range(400):
            if number == 200:
                support.impatient(llmfault)
            llmfault.run(str, number)

    history = history_of(exhibit("long", play))
    kept = sum(len(history[name]) for name in ("calls", "attempts", "logs"))
    assert [attempt["number"] for attempt in history["attempts"]] == [1, 2, 3]
    assert (kept, history["events_left_out"], history["metrics"]["calls"]) == (150, 255, 401)


def test_only_a_fault_that_is_alone_in_the_evidence_is_blamed():
    def cut_off(llmfault):
        llmfault.inject(faults.max_tokens())
        llmfault.run(chat)

    document = build_report("", [exhibit("a", support.impatient), exhibit("b", cut_off)])
    row = document["faults"]["targets"][1]
    assert row["tested"] == {"rate_limit": 1, "hang": 1, "max_tokens": 1}
    assert row["broken"] == ["max_tokens"]
    assert "server_error" in row["never"]
    assert "hang" not in row["never"]


def test_a_full_report_keeps_failures_first_whatever_the_order():
    failing = exhibit("", support.impatient)
    passing = failing._replace(findings=[])
    entries = [entry_of(f"t{n}", "passed", passing) for n in range(6)]
    # Small enough to slip into the room that is left, if it came last.
    small = passing._replace(record=replace(passing.record, events=(), calls=()))
    entries += [entry_of("u", "passed", small)]
    entries += [entry_of("z", "failed", failing)]
    size = len(json.dumps(entries[0]["scenarios"][0]["history"], separators=(",", ":")))

    def gathered(entries):
        report = Report(history_bytes=int(size * 3.9))
        for entry in entries:
            report.add(entry)
        return report.document("", source="pytest")

    document = gathered(entries)
    assert document == gathered(entries[::-1]) == gathered([*entries[7:], *entries[:7]])
    kept = [test["id"] for test in document["tests"] if test["scenarios"][0]["history"]]
    assert kept == ["t0", "t1", "z"]
    assert (document["summary"]["tests"], document["summary"]["timelines"]) == (8, 3)


@pytest.mark.parametrize("padding", [0, 280, 296, 490])
def test_a_key_is_masked_wherever_the_text_is_cut(monkeypatch, llmfault, padding):
    monkeypatch.setenv("MISTRAL_API_KEY", "Zq7f" * 8)
    llmfault.run(chat, f"{'.' * padding}{'Zq7f' * 8} sk-{'Zq7f' * 8}")
    logging.getLogger("app").warning("Sent", extra={"api_key": "Zq7fanotherkeyofnoknownshape"})
    assert "Zq7" not in llmfault.history.to_json()


def test_a_placeholder_for_a_key_is_left_alone(monkeypatch, llmfault):
    monkeypatch.setenv("MISTRAL_API_KEY", "test")
    llmfault.run(chat, "a test\nof two lines")
    assert json.loads(llmfault.history.to_json())["attempts"][0]["prompt"] == "a test\nof two lines"


def test_awkward_values_are_described(llmfault):
    class Awkward(Exception):
        def __repr__(self):
            raise RuntimeError

        __str__ = __repr__

    def fail(*_):
        raise Awkward

    assert llmfault.run(fail, Awkward(), object(), float("nan")).error is not None
    (call,) = json.loads(llmfault.history.to_json())["calls"]
    assert call["arguments"] == "<Awkward>, <object object>, nan"
    assert call["error"]["type"] == "Awkward"
