"""Copies the application's log records into the history, and changes nothing about them.

A handler would not do: it misses loggers that do not propagate, and it silences both
`logging.basicConfig` and the handler of last resort.
"""

import logging
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from types import ModuleType
from typing import Any

from pytest_llmfault._model.owners import Owners
from pytest_llmfault._safety.showing import message_of, show
from pytest_llmfault._transports.patches import active_provider, before, installed

# What the SDKs and what lies beneath them say is not the application's record of an event.
_BENEATH_THE_SDKS = ("asyncio", "httpcore", "httpcore2", "httpx", "httpx2", "urllib3", "vcr")
_STANDARD_FIELDS = {*vars(logging.makeLogRecord({})), "message", "asctime"}
_STRUCTLOG_LEVELS = {"exception": "ERROR", "err": "ERROR", "failure": "ERROR", "msg": "INFO"}


def install() -> None:
    before(logging.Logger, "callHandlers", _copy_record)


def install_structlog(structlog: ModuleType) -> None:
    installed.wrap(structlog.BoundLoggerBase, "_process_event", partial(_copying_events, structlog))


@lru_cache(maxsize=1024)
def _is_in_or_beneath_an_sdk(file: str) -> bool:
    if Owners().of(file).role == "sdk":
        return True
    modules = (sys.modules.get(name) for name in _BENEATH_THE_SDKS)
    folders = (folder for module in modules for folder in getattr(module, "__path__", ()))
    return any(file.startswith(folder + os.sep) for folder in folders)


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
        if not isinstance(logger._logger, logging.Logger):  # `logging` would copy it again.
            name = _STRUCTLOG_LEVELS.get(method_name, method_name.upper())
            level = logging.getLevelNamesMapping().get(name, logging.INFO)
            fields = {**structlog.contextvars.get_contextvars(), **logger._context, **event_kw}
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
