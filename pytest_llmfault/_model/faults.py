"""What a fault is, and the effects that one can have. `pytest_llmfault.faults` lists them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, final

from pytest_llmfault._model.messages import Reply, Request
from pytest_llmfault._model.validation import check_count

Severity = Literal["transient", "degraded", "permanent"]
Resend = Literal["expected", "allowed", "wrong"]
StreamForm = Literal["cut", "error", "stall", "truncated", "corrupt"]
ErrorShape = Literal["nested", "flat", "failed"]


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
    ending: Literal["refused", "unreachable", "reset", "stall"]


@dataclass(frozen=True)
class BadBody:
    """A 200 that holds no reply."""

    form: Literal["malformed", "html", "error"]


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
    needs: Literal["tools", "structure"] | None = None  # structure: a schema, or tools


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


@dataclass(frozen=True)
class ToolHang:
    pass


@dataclass(frozen=True)
class ToolResult:
    value: Any


RequestEffect = ErrorStatus | NoResponse | BadBody | Trickle | StreamBreak | ReplyEdit
ToolEffect = ToolError | ToolHang | ToolResult
Effect = RequestEffect | ToolEffect | Delay | Crash


@final
@dataclass(frozen=True, repr=False)
class Fault:
    """Something that goes wrong, `times` times in a row (`None`: for good).

    `severity` says how bad it is, and `resend` whether sending the same request again is
    expected, allowed or wrong. Both are `None` for what is no failure, such as `latency`.
    """

    kind: str
    severity: Severity | None
    resend: Resend | None
    effect: Effect = field(compare=False)
    times: int | None = 1
    arguments: tuple[str, ...] = ()  # as source text, which is all that `repr` and `==` need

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
