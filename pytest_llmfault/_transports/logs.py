"""Copies the application's log records into the history, and changes nothing about them.

A handler would not do: it misses loggers that do not propagate, and it silences both
`logging.basicConfig` and the handler of last resort.
"""

import asyncio
import logging
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import Any

from pytest_llmfault._clock import private
from pytest_llmfault._model.libraries import library_named
from pytest_llmfault._model.owners import Owners
from pytest_llmfault._safety.showing import message_of, show
from pytest_llmfault._transports.patches import active_provider, before, installed

_OWNERS = Owners()
_ASYNCIO = os.path.dirname(asyncio.__file__) + os.sep
_STANDARD_FIELDS = {*vars(logging.makeLogRecord({})), "message", "asctime"}
_STRUCTLOG_LEVELS = {"exception": "ERROR", "err": "ERROR", "failure": "ERROR", "msg": "INFO"}


def install() -> None:
    before(logging.Logger, "callHandlers", _copy_record)


def install_structlog(structlog: ModuleType) -> None:
    installed.wrap(structlog.BoundLoggerBase, "_process_event", partial(_copying_events, structlog))


def _is_in_or_beneath_an_sdk(file: str) -> bool:
    """What such code logs is not the application's record of an event.

    Other plumbing does not count, since a thread pool may run the application's `logger.error`.
    """
    owner = _OWNERS.of(file)
    if owner.role == "sdk" or library_named(owner.package).logs_traffic:
        return True
    return file.startswith(_ASYNCIO)


def _copy_record(logger: logging.Logger, record: logging.LogRecord) -> None:
    # The file tells who wrote a record. An application may use any logger, even an SDK's.
    if _is_in_or_beneath_an_sdk(str(record.pathname)):
        return
    fields = {k: v for k, v in vars(record).items() if k not in _STANDARD_FIELDS}
    message: Any = record.msg
    if issubclass(type(message), dict):  # structlog passes its event on to a formatter like this.
        fields = dict(dict.items(message))
        message = fields.pop("event", "")
    else:
        with suppress(Exception):  # logging itself reports a broken format.
            message = record.getMessage()
    _note(record.name, record.levelno, message, fields)


def _copying_events(structlog: ModuleType, original: Callable[..., Any]) -> Callable[..., Any]:
    def _process_event(logger: Any, method_name: str, event: object, event_kw: Any) -> Any:
        processed = original(logger, method_name, event, event_kw)  # A dropped event raises.
        # An event that goes on to `logging` is copied there.
        if not isinstance(private(logger, "_logger"), logging.Logger):
            name = _STRUCTLOG_LEVELS.get(method_name, method_name.upper())
            level = logging.getLevelNamesMapping().get(name, logging.INFO)
            bound = private(logger, "_context")
            fields = {**structlog.contextvars.get_contextvars(), **bound, **event_kw}
            _note("structlog", level, event or "", fields)
        return processed

    return _process_event


def _note(logger: str, level: int, message: object, fields: Mapping[str, object]) -> None:
    if provider := active_provider():
        provider.journal.note_log(logger, level, _as_text(message), fields)


def _as_text(message: Any) -> str:
    if issubclass(type(message), BaseException):
        return message_of(message)
    return str.__str__(message) if issubclass(type(message), str) else show(message)
