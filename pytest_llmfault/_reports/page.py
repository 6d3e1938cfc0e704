"""A report document as one HTML file that needs nothing else."""

import base64
import hashlib
import html
import json
from importlib.resources import files
from string import Template

from pytest_llmfault._reports.figures import Data
from pytest_llmfault._reports.terminal import to_lines

_SCRIPTS = ("elements.js", "events.js", "timeline.js", "plot.js", "scenario.js", "page.js")


def to_html(document: Data) -> str:
    """The page holds the document as data, and its script makes only text nodes of it."""
    style, script = _asset("page.css"), "\n".join(map(_asset, _SCRIPTS))
    data = json.dumps(document, separators=(",", ":"), allow_nan=False)
    return Template(_asset("page.html")).substitute(
        title=html.escape(document["title"]),
        policy=f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}",
        style=style,
        script=script,
        # Without a "<", nothing in it can end the element or begin a comment.
        data=data.replace("<", "\\u003c"),
        text=html.escape("\n".join(line.text for line in to_lines(document))),
    )


def _asset(name: str) -> str:
    return (files(__package__) / "assets" / name).read_text(encoding="utf-8")


def _digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
