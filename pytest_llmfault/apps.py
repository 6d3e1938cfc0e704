"""Subjects for `verify`. In each, `{prompt}` marks the text that may vary."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from pytest_llmfault._model.validation import check_function
from pytest_llmfault._subjects.arguments import Arguments
from pytest_llmfault._subjects.commands.command import Command
from pytest_llmfault._subjects.functions import FunctionCall
from pytest_llmfault._subjects.web.application import WebApplication, web_application

__all__ = ["command", "function", "http"]


def function(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> FunctionCall:
    """A function or a method, sync or async, and the arguments that it is called with.

    Each call gets its own copy of the arguments that are data, with JSON's values converted to the
    types of the parameters. Without `{prompt}` in them, every call has the same input.
    """
    check_function("fn", fn, "to call with the arguments")
    arguments = Arguments(args, kwargs)
    if mismatch := arguments.mismatch(fn):
        raise TypeError(f"apps.function() has the wrong arguments for {fn!r}: {mismatch}.")
    return FunctionCall(fn, arguments)


def http(
    app: Callable[..., Any],
    route: str | None = None,
    *,
    body: Any = None,
    headers: Mapping[str, str] | None = None,
) -> WebApplication:
    """An ASGI or WSGI application, or its factory, and a request such as "POST /chat".

    A dictionary or a list is sent as JSON, unless `headers` give the Content-Type of a form. With
    no route, `verify` takes each route of the OpenAPI schema that asks a model.
    """
    return web_application(app, route, body, headers)


def command(*argv: str | os.PathLike[str], stdin: str | None = None) -> Command:
    """A command, word by word, and the text on its standard input. Each call is a new process."""
    return Command(argv, stdin)
