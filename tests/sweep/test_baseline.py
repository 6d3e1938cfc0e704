import json

import pytest

from pytest_llmfault._reports.baseline import (
    MAX_BYTES,
    BadBaseline,
    Baseline,
    BaselineEntry,
    BaselineKey,
    Searched,
)

USE = ("--llmfault-baseline=known.json",)
UPDATE = (*USE, "--llmfault-update-baseline")
TESTS = "def test_a(): app.shout()\ndef test_b(): app.ask()"
ENTRY = {
    "file": "app.py",
    "function": "shout",
    "code": "return ask(prompt).upper()",
    "rule": "unexpected-error",
    "error": "AttributeError",
    "found_by": "sweep",
    "callers": [],
    "faults": ["refusal"],
    "test": "test_it.py::test_a",
}


def document(*entries):
    return json.dumps({"llmfault_baseline": 2, "findings": entries}, indent=2) + "\n"


@pytest.fixture
def file(project):
    file = project.path / "known.json"
    file.write_text(document(ENTRY))
    return file


def test_the_flag_writes_the_file(sweep, file):
    file.unlink()
    result = sweep(TESTS, "refusal", *UPDATE)
    result.stdout.fnmatch_lines(["Wrote 1 known finding to known.json: 1 added, 0 dropped."])
    assert (result.ret, file.read_text()) == (0, document(ENTRY))


def test_a_known_finding_passes_after_its_line_has_moved(project, write, file):
    write(TESTS + "\ndef test_new(): app.shout('Ho')")
    app = project.path / "app.py"
    app.write_text("\n\n\n" + app.read_text())
    result = project.runpytest("--llmfault-sweep=refusal", *USE)
    result.stdout.fnmatch_lines(["  kk  refusal", "*2 survived, 4 with a known finding."])
    assert result.ret == 0


@pytest.mark.slow
def test_another_line_or_another_fault_is_new(sweep, file):
    tests = TESTS + "\ndef test_c(): app.whisper()"
    result = sweep(tests, "refusal,html_body", *USE, app="def whisper(): return ask().lower()")
    result.stdout.fnmatch_lines(["app.py:* in whisper: unexpected-error*"])
    result.stdout.no_fnmatch_line("app.py:* in shout: unexpected-error*")
    file.write_text(document({**ENTRY, "faults": ["max_tokens"]}))
    assert sweep(TESTS, "refusal", *USE).ret == 1


@pytest.mark.parametrize(("kinds", "test"), [("auth_error", "test_a"), ("refusal", "test_b")])
@pytest.mark.slow
def test_a_partial_sweep_drops_nothing_that_it_did_not_look_for(sweep, file, kinds, test):
    assert sweep(TESTS, kinds, "-k", test, *UPDATE).ret == 0
    assert file.read_text() == document(ENTRY)


@pytest.mark.parametrize("gone", [{"function": "ask"}, {"file": "old.py", "test": "old::test"}])
@pytest.mark.slow
def test_a_mended_finding_is_pointed_out_and_dropped(sweep, file, gone):
    file.write_text(document(ENTRY, {**ENTRY, **gone}))
    sweep(TESTS, "refusal", *USE).stdout.fnmatch_lines(["known.json lists 1 finding that *"])
    sweep(TESTS, "refusal", *UPDATE)
    assert file.read_text() == document(ENTRY)


@pytest.mark.slow
def test_keys_are_masked(sweep, file):
    app = "def leaky(): return ask(api_key='sk-0123456789abcdefghij').upper()"
    sweep("def test_it(): app.leaky()", "refusal", *UPDATE, app=app)
    assert "leaky" in file.read_text()
    assert "0123456789" not in file.read_text()


@pytest.mark.parametrize(
    "data",
    [
        document(ENTRY).replace("\n", "\r\n").encode("utf-8-sig"),
        document(ENTRY).encode("utf-16"),
        document(dict(reversed(ENTRY.items())), ENTRY).encode(),
        document({**ENTRY, "code": " return\xa0ask(prompt).upper()"}).encode(),
    ],
    ids=["notepad", "powershell", "reordered and merged", "pasted"],
)
def test_a_file_saved_otherwise_reads_the_same(file, data):
    expected = Baseline.read(file)
    file.write_bytes(data)
    assert Baseline.read(file) == expected != Baseline()


def accepts_under(rule, file):
    bug = BaselineKey("app.py", "shout", ENTRY["code"], rule, "", "sweep", ())
    return Baseline.read(file).accepts(BaselineEntry(bug, frozenset(["refusal"]), ENTRY["test"]))


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("old", "new"), [("retry-storm", "endless-loop"), ("wrong-answer", "context-leaked")]
)
def test_only_version_1_covers_a_rule_that_was_split_off(write, file, version, old, new):
    write(TESTS)
    entry = {**ENTRY, "rule": old, "error": ""}
    file.write_text(json.dumps({"llmfault_baseline": version, "findings": [entry]}))
    assert (accepts_under(old, file), accepts_under(new, file)) == (True, version == 1)
    # An update that did not run the entry's test cannot tell which rule was meant.
    Baseline.read(file).updated(Searched(), file.parent).write(file)
    assert (accepts_under(old, file), accepts_under(new, file)) == (True, version == 1)


BAD = {
    "is empty": "\n",
    "cut off": document(ENTRY)[:-20],
    "some other file": "[]",
    "Git LFS": "version https://git-lfs.github.com/spec/v1\n",
    "merge conflict": "{\n<<<<<<< HEAD\n",
    "version 3": '{"llmfault_baseline": 3}',
    "'callers' must be a list": document({**ENTRY, "callers": "app.py::ask"}),
    "Did you mean 'verify'": document({**ENTRY, "found_by": "verfy"}),
    "nested too deeply": "[" * 200_000,
    "larger than the limit": " " * (MAX_BYTES + 1),
    "finding 2: 'faults' must be a list": document(ENTRY, {**ENTRY, "faults": "refusal"}),
    "Did you mean 'error'": document({**ENTRY, "eror": ""}),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_file_is_named_with_the_cause(file, cause):
    file.write_text(BAD[cause])
    with pytest.raises(BadBaseline, match=f"known.json cannot be read: .*{cause}"):
        Baseline.read(file)


def test_a_foreign_file_is_not_overwritten(sweep, file):
    file.write_text("{}")
    assert sweep(TESTS, "refusal", *UPDATE).ret == pytest.ExitCode.USAGE_ERROR
    assert file.read_text() == "{}"
