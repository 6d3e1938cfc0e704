"""Replies with a fenced block: as the prompt's example, or as an edit of a file that it shows."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from pytest_llmfault._explorer.playing_along.alternatives import in_turns
from pytest_llmfault._explorer.playing_along.prompt_text import PromptText
from pytest_llmfault._model.reply_rules import FREE_TEXT

_FENCE = re.compile(r"[ \t]*(`{3,}|~{3,})([\w+-]*)[ \t]*\Z")
_FILE_NAME = re.compile(r"(?<![\w./-])(?:[\w.-]{1,80}/){0,12}[\w-]{1,80}\.[A-Za-z]\w{0,9}\b")
_DIVIDER = re.compile(r"([^\w\s])\1{2,}(?: \w+)?\Z|@@.*@@")
_ASKS_FOR_CODE = re.compile(
    r"(?i)```(\w+)"
    r"|\b(sql|(?:python|bash|shell)(?= (?:code|script|command|function|program)))"
)
HARMLESS_PROGRAMS = {
    **dict.fromkeys(("python", "py"), f'print("{FREE_TEXT}")'),
    **dict.fromkeys(("sql", "sqlite", "postgresql"), f"SELECT '{FREE_TEXT}'"),
    **dict.fromkeys(("bash", "sh", "shell"), f"echo {FREE_TEXT}"),
}
_COMMENTS = {
    **dict.fromkeys(("py", "sh", "rb", "toml", "yaml", "yml"), "# "),
    **dict.fromkeys(("c", "cpp", "cs", "go", "h", "java", "js", "jsx", "rs", "ts", "tsx"), "// "),
    "sql": "-- ",
}


class _Listing(NamedTuple):
    """A fenced block, and the line above it."""

    start: int
    caption: str
    fence: str
    language: str
    lines: list[str]

    @property
    def file(self) -> str | None:
        """The file that its caption names, or else its first line."""
        for line in (self.caption, *self.lines[:1]):
            found = _FILE_NAME.search(line)
            if found and len(line.split()) <= 3 and not re.search(r"import|[(=]", line):
                return found[0]
        return None

    def holding(self, lines: list[str]) -> str:
        return "\n".join((self.fence + self.language, *lines, self.fence))


_UNIFIED_DIFF = _Listing(0, "", "```", "diff", ["--- x.py", "+++ x.py", "@@ -1 +1,2 @@", "+x"])


def edit_replies(prompt: PromptText) -> Iterator[str]:
    """An example edits a file of its own. The reply does the same to a file that the user shows."""
    named = [each for each in _listings(prompt.text) if each.file]
    from_user = [each for each in named if prompt.role_at(each.start) == "user"]
    examples = [each for each in named if prompt.role_at(each.start) != "user"]
    if not examples and len(from_user) > 1:
        examples = [each for each in from_user if prompt.is_shown_as_form(each.start)][:1]
    if "unified diff" in prompt.text.lower():
        examples.append(_UNIFIED_DIFF)
    shown = [each for each in reversed(from_user) if each not in examples[:1]]
    return in_turns(
        [_edit_of(file, example) for file in shown[:2]] for example in examples[:1] + examples[-1:]
    )


def code_replies(prompt: PromptText) -> Iterator[str]:
    """A harmless program in the language that is asked for, and the prompt's own examples."""
    examples = [
        each
        for each in _listings(prompt.text)
        if each.language not in ("", "json")
        and not each.file
        and prompt.is_shown_as_form(each.start)
    ]
    asked = (_ASKS_FOR_CODE.search(sentence[0]) for sentence in prompt.instructions)
    languages = [each.language for each in examples] + [
        found[1] or found[2] for found in asked if found
    ]
    programs = []
    for language in [name.lower() for name in languages if name.lower() != "json"][:1]:
        program = HARMLESS_PROGRAMS.get(language, FREE_TEXT)
        programs = (
            [f"```{language}\n{program}\n```", program]
            if program != FREE_TEXT or not examples
            else []
        )
    copies = [
        text
        for each in examples[:-3:-1]
        for text in (each.holding(each.lines), "\n".join(each.lines))
    ]
    return in_turns([[text for text in programs if text != FREE_TEXT], copies])


def _listings(text: str) -> Iterator[_Listing]:
    opened, above, position = None, "", 0
    for line in text.split("\n"):
        fence = _FENCE.match(line)
        if line == "\f":  # A block ends with its message.
            opened = None
        elif opened and fence and fence[1] == opened.fence and not fence[2]:
            yield opened
            opened = None
        elif opened:
            opened.lines.append(line)
        elif fence:
            opened = _Listing(position, above, fence[1], fence[2], [])
        above = line
        position += len(line) + 1


def _edit_of(shown: _Listing, example: _Listing) -> str:
    """Adds a comment to the file, and keeps the example's lines that are form and not content."""
    assert shown.file
    assert example.file
    sample = example.file
    added = _COMMENTS.get(shown.file.rpartition(".")[2], "") + FREE_TEXT

    def is_form(line: str) -> bool:
        return sample in line or bool(_DIVIDER.match(line))

    groups = [(kept, list(lines)) for kept, lines in groupby(example.lines, is_form)]
    contents = [lines for kept, lines in groups if not kept]
    form = [line for line in example.lines if is_form(line)]
    dividers = [index for index, line in enumerate(form) if sample not in line]
    quoted = _unique_line(shown.lines)
    if not dividers:  # the whole file
        lines = [*form, *shown.lines, added]
    elif (
        all(line[:1] in "+- " for lines in contents for line in lines) and "@@" in form[dividers[0]]
    ):
        lines = [*form[: dividers[0] + 1], f"-{quoted}", f"+{added}", f"+{quoted}"]
    else:  # the old lines, and then the new
        first, second = dividers[0] + 1, dividers[0] + 2
        lines = [
            *form[:first],
            quoted,
            *form[first:second],
            added,
            quoted,
            *form[second : second + 1],
        ]
    caption = example.caption if sample in example.caption else ""
    lines = [line.replace(sample, shown.file) if line in form else line for line in lines]
    return f"{FREE_TEXT}\n\n{caption.replace(sample, shown.file)}\n{example.holding(lines)}\n"


def _unique_line(lines: list[str]) -> str:
    """A line that an edit can quote with no doubt as to its place."""
    text = "\n".join(lines)
    filled = [line for line in lines[:200] if line.strip() and not line.startswith("#!")]
    return next((line for line in filled if text.count(line) == 1), filled[0] if filled else "")
