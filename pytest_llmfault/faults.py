"""The catalogue of faults. Each function returns a frozen value whose `repr` can be pasted.

Every kind takes `times`: how many requests in a row it hits, or `None` for all later requests.
"""

from collections.abc import Callable, Mapping
from http import HTTPStatus
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, get_args

from pytest_llmfault._model import edits
from pytest_llmfault._model import faults as _effects
from pytest_llmfault._model.catalogue import KINDS, register
from pytest_llmfault._model.faults import Effect, ErrorShape, Fault, ResendAdvice, Severity, Trait
from pytest_llmfault._model.messages import Reply, Request
from pytest_llmfault._model.validation import check_choice, check_count, check_seconds, unknown

__tracebackhide__ = True

_Make = TypeVar("_Make", bound=Callable[..., Fault])
_Edit = Callable[[Request, Reply], Reply]
_Judgement = tuple[Severity, ResendAdvice]
_RETRY: _Judgement = ("transient", "expected")
_MAY_RETRY: _Judgement = ("transient", "allowed")
_CHANGE_REQUEST: _Judgement = ("degraded", "wrong")
_BAD_CONTENT: _Judgement = ("degraded", "allowed")
_GIVE_UP: _Judgement = ("permanent", "wrong")


class _PlainKind(Protocol):
    def __call__(self, *, times: int | None = 1) -> Fault: ...


class _HttpKind(Protocol):
    def __call__(self, *, retry_after: float | None = None, times: int | None = 1) -> Fault: ...


class _StreamKind(Protocol):
    def __call__(self, *, after: int = 1, times: int | None = 1) -> Fault: ...


def _keywords(**arguments: object) -> tuple[str, ...]:
    return tuple(f"{name}={value!r}" for name, value in arguments.items() if value is not None)


def _publish(make: _Make, kind: str, doc: str) -> _Make:
    make.__name__ = make.__qualname__ = kind
    make.__doc__ = doc
    return register(make)


def _kind(kind: str, judged: _Judgement, effect: Effect, doc: str, *traits: Trait) -> _PlainKind:
    def make(*, times: int | None = 1) -> Fault:
        return Fault(kind, *judged, effect, times, traits=traits)

    return _publish(make, kind, doc)


def _no_response(kind: str, ending: _effects.NoResponseEnding, doc: str) -> _PlainKind:
    return _kind(kind, _RETRY, _effects.NoResponse(ending), doc)


def _bad_body(kind: str, form: _effects.BodyForm, doc: str) -> _PlainKind:
    return _kind(kind, _MAY_RETRY, _effects.BadBody(form), doc)


def _edit(
    kind: str, edit: _Edit, doc: str, *traits: Trait, needs: _effects.Needs | None = None
) -> _PlainKind:
    return _kind(kind, _BAD_CONTENT, _effects.ReplyEdit(edit, needs), doc, *traits)


def _error(kind: str, judged: _Judgement, status: int, message: str, *traits: Trait) -> _HttpKind:
    def make(*, retry_after: float | None = None, times: int | None = 1) -> Fault:
        if retry_after is not None:
            check_seconds("retry_after", retry_after)
        effect = _effects.ErrorStatus(status, message, retry_after)
        return Fault(kind, *judged, effect, times, _keywords(retry_after=retry_after), traits)

    return _publish(make, kind, f"{message}. Usually a {status}.")


def _stream(kind: str, form: _effects.StreamForm, doc: str) -> _StreamKind:
    def make(*, after: int = 1, times: int | None = 1) -> Fault:
        check_count("after", after, minimum=0)
        written = _keywords(after=None if after == 1 else after)
        return Fault(kind, *_MAY_RETRY, _effects.StreamBreak(form, after), times, written)

    return _publish(make, kind, doc)


@register
def ok(*, times: int | None = 1) -> Fault:
    """A healthy reply: lets a request through before the next entry of a script."""
    return Fault("ok", None, None, _effects.Delay(0), times, traits=("passes",))


@register
def latency(seconds: float, *, times: int | None = 1) -> Fault:
    """A healthy reply after `seconds`, unless the request's own timeout comes first."""
    check_seconds("seconds", seconds)
    return Fault("latency", None, None, _effects.Delay(seconds), times, (repr(seconds),))


rate_limit = _error(
    "rate_limit",
    _RETRY,
    429,
    "Too many requests per minute",
    "counts_requests",
    "sends_retry_after",
)
token_rate_limit = _error(
    "token_rate_limit",
    _RETRY,
    429,
    "Too many tokens per minute",
    "counts_tokens",
    "sends_retry_after",
)
server_error = _error("server_error", _RETRY, 500, "The server failed")
bad_gateway = _error("bad_gateway", _RETRY, 502, "A proxy answers with an HTML page")
unavailable = _error("unavailable", _RETRY, 503, "The service is unavailable", "sends_retry_after")
gateway_timeout = _error("gateway_timeout", _RETRY, 504, "A gateway timed out")
overloaded = _error("overloaded", _RETRY, 503, "The provider is overloaded", "sends_retry_after")
connect_error = _no_response("connect_error", "refused", "The connection is refused.")
connection_reset = _no_response(
    "connection_reset", "reset", "The connection is reset before any response."
)
connect_timeout = _no_response(
    "connect_timeout", "unreachable", "The connection is never accepted."
)
hang = _no_response("hang", "stall", "The request is accepted and never answered.")
response_lost = _kind(
    "response_lost",
    _RETRY,
    _effects.NoResponse("stall"),
    "The other side does the work, and the reply never comes.",
    "does_work",
)

stream_cut = _stream("stream_cut", "cut", "The connection drops after `after` chunks.")


@register
def stream_error(*, after: int = 1, shape: ErrorShape = "nested", times: int | None = 1) -> Fault:
    """An error event follows `after` chunks.

    The Responses API has two more shapes, for which its SDK raises nothing: a "flat" error event,
    and a response that has "failed" without one.
    """
    check_count("after", after, minimum=0)
    check_choice("shape", shape, get_args(ErrorShape))
    written = _keywords(
        after=None if after == 1 else after, shape=None if shape == "nested" else shape
    )
    effect = _effects.StreamBreak("error", after, shape)
    return Fault("stream_error", *_MAY_RETRY, effect, times, written)


stream_stall = _stream("stream_stall", "stall", "Silence follows `after` chunks.")
stream_truncated = _stream(
    "stream_truncated",
    "truncated",
    "The body ends cleanly after `after` chunks, with no terminator.",
)
stream_corrupt = _stream(
    "stream_corrupt", "corrupt", "An event that is not JSON follows `after` chunks."
)


@register
def trickle(seconds: float = 600, *, times: int | None = 1) -> Fault:
    """Keep-alive bytes for `seconds`, which defeat a read timeout, and then a close."""
    check_seconds("seconds", seconds)
    written = _keywords(seconds=None if seconds == 600 else seconds)
    return Fault("trickle", *_MAY_RETRY, _effects.Trickle(seconds), times, written)


malformed_body = _bad_body("malformed_body", "malformed", "A 200 with broken JSON.")
html_body = _bad_body("html_body", "html", "A 200 with an HTML page.")
error_body = _bad_body("error_body", "error", "A 200 that holds an error.")
empty_reply = _kind(
    "empty_reply",
    _MAY_RETRY,
    _effects.ReplyEdit(edits.empty),
    "A reply with no content.",
    "edits_vectors",
)

context_overflow = _error(
    "context_overflow", _CHANGE_REQUEST, 400, "The prompt exceeds the context window", "oversized"
)
request_too_large = _error("request_too_large", _CHANGE_REQUEST, 413, "The body is too large")
exceeds_token_limit = _error(
    "exceeds_token_limit",
    _CHANGE_REQUEST,
    429,
    "One request exceeds the whole token limit",
    "counts_tokens",
    "oversized",
)
content_filter = _error(
    "content_filter", _CHANGE_REQUEST, 400, "The content policy blocks the request"
)

filtered_reply = _edit(
    "filtered_reply", edits.filtered, "A 200 whose content was filtered out.", "flagged"
)
refusal = _edit("refusal", edits.refused, "The model declines to answer.", "flagged")
max_tokens = _edit("max_tokens", edits.cut_at_token_limit, "The reply stops at the token limit.")
invalid_json = _edit("invalid_json", edits.invalid_json, "The reply's text is not valid JSON.")
schema_violation = _edit(
    "schema_violation",
    edits.off_schema,
    "The reply or a tool's arguments are JSON that does not fit the schema.",
    "breaks_schema",
    needs="structure",
)
bad_tool_arguments = _edit(
    "bad_tool_arguments",
    edits.broken_arguments,
    "A tool call's arguments are not JSON.",
    needs="tools",
)
unknown_tool = _edit(
    "unknown_tool",
    edits.unknown_tool,
    "The model calls a tool that was not declared.",
    needs="tools",
)
tool_loop = _edit(
    "tool_loop",
    edits.tool_again,
    "The model asks for a tool instead of answering.",
    "repeats_tool_call",
    needs="tools",
)
model_drift = _edit(
    "model_drift", edits.other_model, "Another model answers.", "keeps_content", "edits_vectors"
)

auth_error = _error("auth_error", _GIVE_UP, 401, "The API key is not valid")
permission_denied = _error("permission_denied", _GIVE_UP, 403, "The key may not use this resource")
bad_request = _error("bad_request", _GIVE_UP, 400, "A parameter is not valid", "blames_caller")
quota_exhausted = _error("quota_exhausted", _GIVE_UP, 429, "The account is out of credit")
model_not_found = _error("model_not_found", _GIVE_UP, 404, "The model does not exist")


@register
def http(
    status: int,
    *,
    body: Mapping[str, Any] | str | bytes | None = None,
    headers: Mapping[str, str] | None = None,
    severity: Severity | None = None,
    resend: ResendAdvice | None = None,
    retry_after: float | None = None,
    times: int | None = 1,
) -> Fault:
    """Any other response. Without `severity` and `resend`, the status decides them."""
    check_count("status", status, minimum=200)
    if status > 599:
        raise ValueError(f"status={status} must be at most 599.")
    written = _keywords(
        body=body, headers=headers, severity=severity, resend=resend, retry_after=retry_after
    )
    if retry_after is not None:
        check_seconds("retry_after", retry_after)
    usual_severity, usual_resend = _judgement_of(status)
    severity = severity or usual_severity
    if resend is None and severity != usual_severity:
        resend = "expected" if severity == "transient" else "wrong"
    resend = resend or usual_resend
    check_choice("severity", severity, get_args(Severity))
    check_choice("resend value", resend, get_args(ResendAdvice))
    phrase = next((known.phrase for known in HTTPStatus if known == status), "Error")
    effect = _effects.ErrorStatus(status, phrase, retry_after, body, dict(headers or {}))
    return Fault("http", severity, resend, effect, times, (repr(status), *written), ("custom",))


def _judgement_of(status: int) -> _Judgement:
    if status < 400 or status in (409, 501, 505):
        return _MAY_RETRY
    if status in (408, 429) or status >= 500:
        return _RETRY
    return _CHANGE_REQUEST if status == 413 else _GIVE_UP


@register
def crash(after: bool = False, *, times: int | None = 1) -> Fault:
    """Aborts the call at a request or a tool, before or `after` its work is done."""
    return Fault("crash", None, None, _effects.Crash(after), times, _keywords(after=after or None))


@register
def tool_error(
    exception: BaseException | type[BaseException] | None = None,
    after: bool = False,
    *,
    times: int | None = 1,
) -> Fault:
    """A tool raises `exception`, by default a `ConnectionError`, before or `after` its work."""
    cls = exception if isinstance(exception, type) else type(exception)
    if exception is not None and not issubclass(cls, BaseException):
        raise TypeError(f"exception={exception!r} must be an exception or its class.")
    named = () if exception is None else (cls.__name__ if exception is cls else repr(exception),)
    written = (*named, *_keywords(after=after or None))
    return Fault("tool_error", None, None, _effects.ToolError(exception, after), times, written)


@register
def tool_hang(*, times: int | None = 1) -> Fault:
    """A tool never returns."""
    return Fault("tool_hang", None, None, _effects.ToolHang(), times)


@register
def tool_result(value: object, *, times: int | None = 1) -> Fault:
    """A tool returns `value` without doing its work."""
    return Fault("tool_result", None, None, _effects.ToolResult(value), times, (repr(value),))


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        raise AttributeError(unknown("fault", name, KINDS))
