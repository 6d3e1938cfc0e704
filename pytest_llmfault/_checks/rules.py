"""Rules, and the words that their findings share."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from pytest_llmfault._checks.analysis.attempts import fault_met
from pytest_llmfault._model.errors import Finding
from pytest_llmfault._model.events import Attempt, Call, Site

Level = Literal["error", "warning"]


@dataclass(frozen=True)
class Breach(Finding):
    """A finding that also knows its call and its line, which it may have without any attempt."""

    call: int | None = None
    site: Site | None = None
    # Rules whose bug would look the same in this history. `verify` may find it in another.
    unless: tuple[str, ...] = ()


@dataclass(frozen=True)
class Rule:
    id: str
    message: str
    fix: str
    level: Level = "error"
    # Errors that, in the same call, already name the cause of what this rule would report.
    follows_from: tuple[str, ...] = ()

    def broken(
        self,
        attempts: Iterable[Attempt],
        *,
        expected: str,
        observed: str,
        call: Call[Any] | int | None = None,
        site: Site | None = None,
        level: Level | None = None,
        unless: tuple[str, ...] = (),
    ) -> Breach:
        shown = tuple(attempts)
        number = call.number if isinstance(call, Call) else call
        if shown:
            number, site = number or shown[-1].call, site or shown[-1].site
        return Breach(
            self.id, level or self.level, self.message, shown, expected, observed, self.fix,
            call=number, site=site, unless=unless,
        )  # fmt: skip


def seconds(value: float) -> str:
    return f"{value:.3f}".rstrip("0").rstrip(".") + " s"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def excerpt(text: str, limit: int = 120) -> str:
    """Quoted, and shortened in the middle, since prompts often differ only at the end."""
    if len(text) <= limit:
        return repr(text)
    # Cut between words: half of an API key would not be recognised, and so not be masked.
    head, tail = text[: limit // 2].rpartition(" ")[0], text[-limit // 2 :].partition(" ")[2]
    return repr(f"{head} ... {tail}".strip())


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}({excerpt(str(error), 200) if str(error) else ''})"


def describe_failure(attempt: Attempt) -> str:
    """Such as "#2 (rate_limit)"."""
    fault = fault_met(attempt) or attempt.fault
    if fault is None:
        return f"#{attempt.number}"
    return f"#{attempt.number} ({attempt.status if fault.kind == 'http' else fault.kind})"
