"""The overlay covers what Python cannot see, and behaves as the real folders do."""

import os
import subprocess
import tempfile

import pytest

from pytest_llmfault._workspace import is_overlaid, use_overlay
from tests.workspace.support import enter_overlay, require_overlay, run, start_again, tree


@pytest.fixture(autouse=True)
def _needs_overlay(root):
    require_overlay()
    (root / "work/index").mkdir()
    (root / "work/index/part").write_text("real")


def assert_leaves_no_trace(root, work):
    def in_overlay():
        enter_overlay()
        work()

    before = tree(root)
    assert run(root, in_overlay) == 0
    start_again(root)
    assert tree(root) == before


def test_a_subprocess_sees_and_changes_only_the_overlay(root):
    def work():
        subprocess.run("rm -r index && mkdir index && touch ~/new", shell=True, check=True)
        assert (os.listdir("index"), (root / "home/new").exists()) == ([], True)

    assert_leaves_no_trace(root, work)


def test_renames_work_as_on_the_real_folders(root):
    def work():
        with tempfile.NamedTemporaryFile("w", delete=False) as draft:
            draft.write("new")
        os.replace(draft.name, "index/part")
        os.rename("index", "old")
        assert (os.listdir(), (root / "work/old/part").read_text()) == (["old"], "new")

    assert_leaves_no_trace(root, work)


def test_each_fork_has_its_own_on_top_of_its_parents(root):
    def work():
        (root / "work/imported").write_text("")
        if (pid := os.fork()) == 0:
            use_overlay()
            os._exit(subprocess.call(["rm", "imported"]) or not is_overlaid())
        assert (os.waitpid(pid, 0)[1], os.path.exists("imported")) == (0, True)

    assert_leaves_no_trace(root, work)
