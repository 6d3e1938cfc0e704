"""Lays out why an audit cannot be done."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from textwrap import fill

from pytest_llmfault._audit.startup import Unauditable
from pytest_llmfault._cli.console import UsageError
from pytest_llmfault._model.errors import HarnessError
from pytest_llmfault._reports.terminal import WIDTH
from pytest_llmfault._safety.text import plain

_SHAPE = """
Name a function, a method, a web application or a factory of one, or else a command:

    llmfault audit app:ask
    llmfault audit app:graph.ainvoke --args '[{"question": "{prompt}"}]'
    llmfault audit -- python app.py

With no subject, `llmfault audit` lists the likely ones in this project."""


@contextmanager
def as_usage_errors() -> Iterator[None]:
    try:
        yield
    except Unauditable as error:
        raise _refusal(*error.args, *_notes(error), shows_shape=error.shows_shape) from None
    except HarnessError as error:
        raise _refusal(*str(error).splitlines(), *_notes(error), shows_shape=False) from None


def _notes(error: Exception) -> list[str]:
    return [" ".join(note.split()) for note in getattr(error, "__notes__", ())]


def _refusal(*lines: str, shows_shape: bool) -> UsageError:
    here = os.getcwd() + os.sep
    shown = (plain(line.replace(f" at {here}", " at ")) for line in lines)
    # An indented line is there to be copied, and stays whole.
    wrapped = [
        line
        if line.startswith(" ")
        else fill(
            line, WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
        )
        for line in shown
    ]
    if shows_shape:
        wrapped.append(_SHAPE)
    return UsageError("\n".join(wrapped))
