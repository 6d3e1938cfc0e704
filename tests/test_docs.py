"""Runs the manual. A page's `python` blocks are joined into one test module, which must pass.

A block after `<!-- fails -->` must fail, and print the `text` block that follows it, in which a
line of `...` stands for any lines.
"""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"^(<!-- fails -->\s+)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def examples(page):
    """The page's code, and for each test that must fail, the output that the page shows."""
    blocks = BLOCK.findall(page.read_text(encoding="utf-8"))
    code = "\n\n".join(text for _, language, text in blocks if language == "python")
    failing = {}
    for index, (fails, _, text) in enumerate(blocks):
        if fails:
            shown = next(text for _, language, text in blocks[index:] if language == "text")
            failing[re.findall(r"def (test_\w+)", text)[-1]] = shown
    return code, failing


def squeezed(text):
    """Without pytest's margin, and without the line numbers and paths of the joined module."""
    text = re.sub(r"^E(?= |$)", "", text, flags=re.MULTILINE)
    return " ".join(re.sub(r"[\w./-]+\.py:\d+", "FILE:LINE", text).split())


def name_of(page):
    return page.relative_to(ROOT).as_posix()


@pytest.mark.slow
@pytest.mark.current_sdks
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)[0]], ids=name_of)
def test_examples(project, page):
    for folder in ("fixtures", "docs"):
        (project.path / folder).symlink_to(ROOT / folder)
    code, failing = examples(page)
    output = failures_of(project, code)
    assert output.keys() == failing.keys(), "\n\n".join(output.values())
    for name, shown in failing.items():
        pieces = re.split(r"^(?:E )? *\.\.\.$", shown, flags=re.MULTILINE)
        pattern = ".*".join(re.escape(squeezed(piece)) for piece in pieces)
        assert re.search(pattern, squeezed(output[name])), output[name]


def failures_of(project, code):
    """Runs the code as a test module, and returns the output of each test that failed."""
    for needed in re.findall(r"^(?:from|import) (lang\w+|pydantic_ai|litellm|agents)", code, re.M):
        pytest.importorskip(needed)
    recorder = project.inline_run(project.makepyfile(test_page=code))
    assert recorder.getfailedcollections() == []
    passed, skipped, failed = recorder.listoutcomes()
    assert passed or failed
    assert skipped == []
    return {report.head_line: report.longreprtext for report in failed}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    prose = BLOCK.sub("", page.read_text(encoding="utf-8"))
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []
