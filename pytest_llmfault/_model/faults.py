"""What a fault is, and the effects that one can have. `pytest_llmfault.faults` lists them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, final

from pytest_llmfault._model.messages import Reply, Request
from pytest_llmfault._model.validation import check_count

Severity = Literal["transient", "degraded", "permanent"]
ResendAdvice = Literal["expected", "allowed", "wrong"]
NoResponseEnding = Literal["refused", "unreachable", "reset", "stall"]
BodyForm = Literal["malformed", "html", "error"]
Needs = Literal["tools", "structure"]  # "structure" is a schema or tools.
StreamForm = Literal["cut", "error", "stall", "truncated", "corrupt"]
ErrorShape = Literal["nested", "flat", "failed"]
# What sets a kind apart from the others that have the same effect.
Trait = Literal[
    "passes",  # It only holds a place in a script, and is recorded as no fault.
    "custom",  # The test chose the status and the body, so no provider's wording applies.
    "sends_retry_after",  # Providers often say how long to wait.
    "counts_requests",  # It reports a limit on requests per minute.
    "counts_tokens",  # It reports a limit on tokens per minute.
    "oversized",  # The request's own tokens exceed the limit, so no wait helps.
    "blames_caller",  # It says nothing about the provider's health.
    "keeps_content",  # The reply is still whole, so the application does not ask again.
    "flagged",  # Only a flag on the reply shows it, which some APIs do not have.
    "edits_vectors",  # It applies to a reply that holds neither text nor tool calls.
    "breaks_schema",  # The JSON is valid, so only a check against the schema reveals it.
    "repeats_tool_call",  # The model never gets to its answer.
    # It differs from another kind only in that a side effect happens, and a model has none.
    "does_work",
]


@dataclass(frozen=True)
class ErrorStatus:
    """An HTTP error. A provider that has its own form of the kind overrides status and message."""

    status: int
    message: str
    retry_after: float | None = None
    body: Mapping[str, Any] | str | bytes | None = None
    headers: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class NoResponse:
    ending: NoResponseEnding


@dataclass(frozen=True)
class BadBody:
    """A 200 that holds no reply."""

    form: BodyForm


@dataclass(frozen=True)
class Trickle:
    seconds: float


@dataclass(frozen=True)
class StreamBreak:
    form: StreamForm
    after: int
    shape: ErrorShape = "nested"


@dataclass(frozen=True)
class ReplyEdit:
    """A well-formed 200 whose content is wrong."""

    edit: Callable[[Request, Reply], Reply]
    needs: Needs | None = None


@dataclass(frozen=True)
class Delay:
    seconds: float


@dataclass(frozen=True)
class Crash:
    after: bool


@dataclass(frozen=True)
class ToolError:
    exception: BaseException | type[BaseException] | None
    after: bool

    def __reduce__(self) -> tuple[object, ...]:
        """The user's exception stays in its process. A history needs only the fault's `repr`."""
        return ToolError, (None, self.after)


@dataclass(frozen=True)
class ToolHang:
    pass


@dataclass(frozen=True)
class ToolResult:
    value: Any

    def __reduce__(self) -> tuple[object, ...]:
        """The user's value stays in its process. A history needs only the fault's `repr`."""
        return ToolResult, (None,)


RequestEffect = ErrorStatus | NoResponse | BadBody | Trickle | StreamBreak | ReplyEdit
ToolEffect = ToolError | ToolHang | ToolResult
Effect = RequestEffect | ToolEffect | Delay | Crash


@final
@dataclass(frozen=True, repr=False)
class Fault:
    """Something that goes wrong, `times` times in a row, or permanently if `times` is `None`.

    `severity` says how bad it is, and `resend` whether sending the same request again is expected,
    allowed or wrong. Both are `None` for a kind that is not a failure, such as `latency`.
    """

    kind: str
    severity: Severity | None
    resend: ResendAdvice | None
    effect: Effect = field(compare=False)
    times: int | None = 1
    arguments: tuple[str, ...] = ()  # as source text, which is all that `repr` and `==` need
    traits: tuple[Trait, ...] = field(default=(), compare=False)

    def __post_init__(self) -> None:
        if self.times is not None:
            check_count("times", self.times)

    @property
    def retry_after(self) -> float | None:
        return self.effect.retry_after if isinstance(self.effect, ErrorStatus) else None

    @property
    def hits_requests(self) -> bool:
        return not isinstance(self.effect, ToolEffect)

    @property
    def hits_tools(self) -> bool:
        return not isinstance(self.effect, RequestEffect)

    def __repr__(self) -> str:
        times = () if self.times == 1 else (f"times={self.times}",)
        return f"faults.{self.kind}({', '.join(self.arguments + times)})"


def needs_another_request(fault: Fault | None) -> bool:
    """Whether a changed request may succeed where this one cannot, as after an overflow."""
    return fault is not None and fault.severity == "degraded" and fault.resend == "wrong"


def has_trait(fault: Fault | None, trait: Trait) -> bool:
    return fault is not None and trait in fault.traits
