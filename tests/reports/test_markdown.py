"""The summary for pull requests, as a Markdown parser reads it."""

import functools
import re
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from pytest_llmfault._reports.markdown import MOST_BYTES, to_markdown
from pytest_llmfault._reports.terminal import to_lines
from tests.reports.support import everything, ranked, sample

PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])
OUR_TAGS = re.compile(r"<details><summary>[\w ,!-]+</summary>|</details>")
MARKUP = [
    "<img src=x> <!-- </details>",
    "@octocat #12 GH-3 www.example.com http://example.com a@example.com :smile: $x$",
    "[link](x) ![image](x) *stress* _stress_ ~~gone~~ &amp; \\",
    "`a`` ```\n```\n# Heading\n| a | b |\n|---|---|\n- item",
    "1. item",
    "`",
]


everything_once = functools.cache(everything)


def tokens(text):
    return [each for token in PARSER.parse(text) for each in (token, *(token.children or ()))]


def with_text(text):
    document = everything_once()
    finding = document["findings"][0] | {"expected": text, "observed": text, "owner": text}
    finding["test"] = 0
    finding["at"] = {"file": text, "line": 1, "function": "ask"}
    test = document["tests"][0] | {"id": text}
    test["scenarios"] = [test["scenarios"][0] | {"reproduction": text, "notes": [text]}]
    table = {"type": "table", "columns": [text], "rows": [[text]], "marked": [0]}
    section = {"title": text, "blocks": [{"type": "text", "text": text}, table]}
    failed = test | {"failure": text, "flags": [text]}
    return document | {
        "title": text,
        "source": "pytest",
        "notes": [text],
        "sections": [section],
        "findings": [finding],
        "tests": [test, failed],
    }


@pytest.mark.parametrize("text", MARKUP)
def test_text_stays_text(text):
    def blocks(text):
        return [token.type for token in PARSER.parse(to_markdown(with_text(text)))]

    assert blocks(text) == blocks("plain")
    found = tokens(to_markdown(with_text(text)))
    kinds = {token.type.partition("_")[0] for token in found}
    assert not kinds & {"link", "image", "em", "s"}
    assert all(OUR_TAGS.fullmatch(t.content.strip()) for t in found if t.type.startswith("html"))
    # GitHub makes links, mentions and formulas of these, anywhere outside code.
    prose = " ".join(token.content for token in found if token.type == "text")
    assert not re.search(r"@|#\d|GH-|www\.|://|:\w+:|\$", prose)
    assert f"{text}\n" in [token.content for token in found if token.type == "fence"]


def test_the_worst_comes_first_and_the_low_are_folded():
    text = to_markdown(ranked())
    assert re.findall(r"^\| (\w+) \| (\w+) \| `", text, re.M) == [
        ("high", "error"),
        ("high", "warning"),
        ("medium", "error"),
        ("low", "error"),
    ]
    assert "<details><summary>a-low</summary>" in text
    headings = [line.text for line in to_lines(ranked()) if line.style in ("red", "yellow")]
    assert [each.split()[1] for each in headings[:4]] == [
        "z-high:",
        "y-high:",
        "b-medium:",
        "a-low:",
    ]


def test_a_huge_report_fits_a_comment_and_says_so():
    document = sample()
    first = document["findings"][0] | {"observed": "long " * 400}
    document["findings"] = [first | {"rule": f"rule-{n}"} for n in range(80)]
    text = to_markdown(document)
    assert MOST_BYTES - 3000 < len(text.encode()) <= MOST_BYTES
    assert text.count("<details>") == text.count("</details>")
    assert "`rule-79`" in text
    assert "this leaves out" in text.splitlines()[-1]


def test_a_run_that_went_wrong_does_not_read_as_clean(project):
    project.makepyfile("import no_such_module")
    project.runpytest("--llmfault-markdown=out/summary.md")
    text = Path("out/summary.md").read_text()
    assert "No test sent a request" in text
    assert "pytest ended with status 2" in text


def test_two_forms_cannot_share_a_file(project):
    result = project.runpytest("--llmfault-markdown=out", "--llmfault-json=out")
    result.stderr.fnmatch_lines(["*--llmfault-json and --llmfault-markdown name the same file."])
