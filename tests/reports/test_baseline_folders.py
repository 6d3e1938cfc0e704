"""One baseline serves runs from every folder of a project."""

import json
import shutil
import sys

import pytest

from pytest_llmfault._reports.baseline import Baseline, BaselineEntry, BaselineKey, Searched
from tests.reports.test_known_findings import APP, HEAD, SUMMARIZE

CODE = "return client.responses.create(**request)"


@pytest.fixture
def top(tmp_path):
    for folder in ("src", "other", "ci", ".git"):
        (tmp_path / "top" / folder).mkdir(parents=True)
    for folder in ("src", "other"):
        (tmp_path / "top" / folder / "app.py").write_text(CODE)
    return tmp_path / "top"


def sighting(prefix="", test="app:make_app"):
    callers = (f"{prefix}app.py::ask",)
    bug = BaselineKey(f"{prefix}app.py", "complete", CODE, "no-timeout", "", "audit", callers)
    return BaselineEntry(bug, frozenset(["hang"]), test)


def update(file, root, *found):
    """What an audit of `app:make_app` in `root` does."""
    before = Baseline.read(file, root) if file.exists() else Baseline()
    searched = Searched([*found], {("audit", "app:make_app")})
    before.settle(searched, root, file, file.name, flag="--update-baseline", updates=True)
    return [(each["file"], each["test"]) for each in json.loads(file.read_text())["findings"]]


@pytest.mark.parametrize("name", ["known.json", "ci/known.json", "src/known.json", "../known.json"])
def test_an_entry_is_accepted_from_any_folder_and_for_its_own_file_only(top, name):
    update(top / name, top / "src", sighting())
    assert Baseline.read(top / name, top / "src").accepts(sighting())
    assert Baseline.read(top / name, top).accepts(sighting("src/"))
    assert Baseline.read(top / name, top / "other").accepts(sighting("../src/"))
    assert not Baseline.read(top / name, top).accepts(sighting("other/"))


@pytest.mark.parametrize("name", ["known.json", "ci/known.json", "src/known.json", "../known.json"])
def test_two_applications_of_one_name_keep_their_own_entries(top, name):
    update(top / name, top / "src", sighting())
    assert not Baseline.read(top / name, top / "other").accepts(sighting())
    assert update(top / name, top / "other", sighting()) == [
        ("other/app.py", "other/app:make_app"),
        ("src/app.py", "src/app:make_app"),
    ]
    assert update(top / name, top / "other") == [("src/app.py", "src/app:make_app")]


def test_an_entry_whose_line_is_gone_is_dropped_from_any_folder(top):
    update(top / "known.json", top / "src", sighting())
    (top / "src" / "app.py").write_text("pass")
    assert update(top / "known.json", top / "other") == []


def test_paths_that_start_from_an_earlier_runs_folder_are_found(top):
    """Release 0.2.0 wrote them so."""
    shutil.rmtree(top / "other")
    update(top / "src" / "known.json", top / "src", sighting())
    file = (top / "src" / "known.json").rename(top / "known.json")
    assert Baseline.read(file, top / "src").accepts(sighting())
    assert update(file, top / "ci") == [("src/app.py", "src/app:make_app")]


def test_pytest_keeps_and_accepts_the_entries_of_another_rootdir(project, monkeypatch):
    file = project.path / "known.json"
    for name in ("one", "two"):
        folder = project.mkdir(name)
        (folder / "pytest.ini").write_text("[pytest]\nasyncio_default_fixture_loop_scope=function")
        (folder / "app.py").write_text(APP)
        (folder / "test_it.py").write_text(HEAD + SUMMARIZE)
        monkeypatch.chdir(folder)
        project.runpytest("--llmfault-baseline=../known.json", "--llmfault-update-baseline")
    assert [each["test"] for each in json.loads(file.read_text())["findings"]] == [
        "one/test_it.py::test_summarize",
        "two/test_it.py::test_summarize",
    ]
    monkeypatch.chdir(project.path)
    result = project.runpytest("one", f"--rootdir={project.path}", f"--llmfault-baseline={file}")
    result.assert_outcomes(passed=1)


@pytest.mark.slow
def test_the_audit_accepts_at_the_top_what_it_wrote_in_a_subfolder(project, monkeypatch):
    def audit(subject, *flags):
        return project.run(sys.executable, "-m", "pytest_llmfault", "audit", subject, *flags)

    (project.mkdir("src") / "app.py").write_text(f"{APP}\ndef make_app(): return summarize")
    with monkeypatch.context() as patch:
        patch.chdir("src")
        audit("app:make_app", "--baseline=../known.json", "--update-baseline")
    result = audit("src.app:make_app", "--baseline=known.json")
    result.stdout.fnmatch_lines(["known.json accepted * known finding*"])
    assert result.ret == 0
