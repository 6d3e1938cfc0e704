"""Finds and imports the user's application."""

import atexit
import functools
import gc
import importlib
import io
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from importlib.machinery import PathFinder
from pathlib import PurePath
from textwrap import fill
from typing import Any, TextIO

from pytest_llmfault._cli.outcome import UsageError
from pytest_llmfault._model.errors import HarnessError
from pytest_llmfault._model.validation import unknown

_SHAPE = """
Expected MODULE:FACTORY, such as app:make_app, for an app.py in the current directory with:

    def make_app():         # no arguments; builds fresh state
        agent = Agent()
        return agent.ask    # ask(prompt), sync or async, which calls a model"""


def refusal(*lines: str, with_shape: bool = True) -> UsageError:
    from pytest_llmfault._reports import plain

    here = os.getcwd() + os.sep
    shown = (plain(line.replace(f" at {here}", " at ")) for line in lines)
    wrapped = [fill(line, 96, subsequent_indent="  ", break_long_words=False) for line in shown]
    return UsageError("\n".join(wrapped + [_SHAPE] * with_shape))


def checked_name(text: str) -> str:
    """`module:name`. A shell completes paths, so `pkg/app.py:name` is taken too."""
    module, _, name = text.rpartition(":")
    if module.endswith(".py"):
        path = PurePath(os.path.relpath(module))
        if path.stem.isidentifier() and not all(map(str.isidentifier, path.parent.parts)):
            raise refusal(
                f"{module} cannot be imported from here. Run this in {path.parent}, as"
                f" {path.stem}:{name}."
            )
        module = ".".join(path.with_suffix("").parts)
    if not all(part.isidentifier() for part in f"{module}.{name}".split(".")):
        raise refusal(f"Cannot read {text!r} as a module and a name in it.")
    return f"{module}:{name}"


def load(factory: str) -> Callable[[], Any]:
    module, _, path = factory.partition(":")
    found: Any = _import(module)
    for name in path.split("."):
        if not hasattr(found, name):
            names = [
                each
                for each, value in getattr(found, "__dict__", {}).items()
                if callable(value) and not each.startswith("_")
            ]
            raise refusal(f"In {module}: {unknown('factory', name, names)}")
        found = getattr(found, name)
    if not callable(found):
        raise refusal(f"{factory} cannot be called: its type is {type(found).__name__}.")
    return found  # type: ignore[no-any-return]


def _import(module: str) -> object:
    from pytest_llmfault._explore.audit.opening import describe

    if os.getcwd() not in sys.path:  # as `python -m` has it, and a console script does not
        sys.path.insert(0, os.getcwd())
    try:
        return importlib.import_module(module)
    except HarnessError:
        raise
    except (Exception, SystemExit) as error:
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        if missing and f"{module}.".startswith(f"{missing}."):
            raise refusal(f"There is no module {missing!r} here.") from None
        advice = _where_to_run(module, missing) if missing else []
        raise refusal(f"Importing {module} raised {describe(error)}.", *advice) from None


def _where_to_run(module: str, missing: str) -> list[str]:
    """For a script that imports its neighbours, or a package under src/."""
    parts = module.split(".")
    for depth in range(1, len(parts)):
        folder = os.path.join(*parts[:depth])
        if PathFinder.find_spec(missing.partition(".")[0], [folder]):
            return [f"It is in {folder}: run this there, on {'.'.join(parts[depth:])}."]
    return []


@contextmanager
def hushed() -> Iterator[None]:
    """Drops what the application prints and logs, and gives it no input to wait for."""
    stdin, sys.stdin = sys.stdin, io.StringIO()
    try:
        with redirect_stdout(_nowhere()), redirect_stderr(_nowhere()):
            yield
    finally:
        sys.stdin = stdin


@contextmanager
def seldom_collecting() -> Iterator[None]:
    """The SDKs' classes and the histories live to the end, and rereading them takes seconds."""
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)  # spares the last collections too
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@functools.cache
def _nowhere() -> TextIO:
    """Never closed, since the application's log handlers hold on to it."""
    descriptor = os.open(os.devnull, os.O_WRONLY)
    return open(descriptor, "w", encoding="utf-8", errors="replace", closefd=False)
