"""The tools that a prompt lists in its text, and the fields of a reply that call one."""

import re
from collections.abc import Iterator
from itertools import islice, pairwise
from typing import Any

from pytest_llmfault._explorer.playing_along.loose_json import loose_json_in, plain_value
from pytest_llmfault._explorer.playing_along.prose_schemas import form_that_fits
from pytest_llmfault._model.reply_rules import FREE_TEXT

NAMES_A_TOOL = re.compile(
    r"(?:next[ _])?(?:tool|action|function|command|agent|destination|route)(?:[ _]?name)?|name",
    re.IGNORECASE,
)
HOLDS_ARGUMENTS = re.compile(r"(?:\w+[ _])?(?:input|args|arguments|parameters)", re.IGNORECASE)

_MOST_TOOLS = 8
_LONGEST_LIST = 10_000  # characters
_HEADING = re.compile(
    r"\b(?:tools|functions|actions|commands|agents|candidates?)\b[^\n.]{0,80}[^\w\s.] *\n"
    r"|^#* ?(?:available )?tools *\n",
    re.IGNORECASE | re.MULTILINE,
)
# "- search: Looks things up", "search(query) - ...", or "Tool name: search"
_ENTRY = re.compile(
    r"""^(?:[-*>]|\d+\.)? ?(?:(?i:(?:tool )?name): *([\w -]{1,60}\w)"""
    r"""|(?:def )?[`*"]*([a-z_][\w-]{0,60}|[A-Z]\w{0,60}(?=[`*]|[(\[]))[`*"]*(?::|[(\[]| - ))""",
    re.MULTILINE,
)
_LIST_END = re.compile(r"\n\n(?![\s>*-]|(?i:tool|name|def )|\d+\.|\w+[:(])")


def tools_listed_in(text: str) -> dict[str, Any]:
    """The name of each, and a form of its arguments. That is free text if it has no schema."""
    for heading in islice(_HEADING.finditer(text), 20):
        below = text[heading.end() : heading.end() + _LONGEST_LIST].lstrip("\n")
        if tools := dict(_entries(_LIST_END.split(below, maxsplit=1)[0])):
            return tools
    return {}


def _entries(text: str) -> Iterator[tuple[str, Any]]:
    entries = list(islice(_ENTRY.finditer(text), _MOST_TOOLS + 1))
    spans = pairwise([*(entry.end() for entry in entries), len(text)])
    for entry, (start, end) in zip(entries[:_MOST_TOOLS], spans, strict=False):
        forms = (form_that_fits(plain_value(each.value)) for each in loose_json_in(text[start:end]))
        yield entry[1] or entry[2], next(filter(None, forms), FREE_TEXT)
