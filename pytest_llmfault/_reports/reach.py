"""What a search reached and what it did not: the data, its stored form and its sentences."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from textwrap import wrap
from typing import NamedTuple, final

from pytest_llmfault._analysis.wording import abridged, count
from pytest_llmfault._model.code import Site
from pytest_llmfault._reports.history_data import Data
from pytest_llmfault._safety.text import plain

_WIDTH = 96
_MOST_NAMED = 12

# Why a tool was not called.
NEVER_ALLOWED = "which needs a tool_choice that allows it"
NEVER_ASKED_FOR = "which needs a reply that calls it"
NEVER_RAN = "which needs other arguments or an approval, since its code never ran"
_HOW_NEAR = {NEVER_ALLOWED: 1, NEVER_ASKED_FOR: 2, NEVER_RAN: 3}


class StageReach(NamedTuple):
    """A place in the code that asked a model. With a fallback, one stage has several of these."""

    file: str  # Empty if the request passed through no line of the user's.
    line: int
    model: str
    callers: tuple[Site, ...] = ()  # the outermost first
    through: tuple[Site, ...] = ()  # the lines of a library between this place and the SDK


class ToolReach(NamedTuple):
    """A tool that a request offered to a model, or that ran."""

    name: str
    called: bool
    reason: str = ""  # why it was not called, as a clause that follows its name


class HandlerReach(NamedTuple):
    """An `except` or a `finally` that a failure or a bad reply could lead to."""

    file: str
    line: int
    reached: bool
    clause: str = ""  # as it is written, such as "except ValueError"


@final
@dataclass(frozen=True, kw_only=True)
class Reach:
    """The parts of an application that a search reached, and those that it did not."""

    __module__ = "pytest_llmfault"

    stages: tuple[StageReach, ...] = ()
    tools: tuple[ToolReach, ...] = ()
    handlers: tuple[HandlerReach, ...] = ()
    unreadable: tuple[str, ...] = ()  # files with no source, whose handlers are not listed
    through_server: bool = False  # Requests came through the server, from code that was not seen.

    @property
    def percent(self) -> float:
        """The share of the handlers that were reached. With none to reach, it is 100."""
        if not self.handlers:
            return 0 if self.unreadable or self.through_server else 100
        return 100 * sum(handler.reached for handler in self.handlers) / len(self.handlers)

    def __str__(self) -> str:
        return "\n".join(reach_lines(self))


def merged(reaches: Iterable[Reach]) -> Reach:
    """What any of several searches reached. Their order does not matter."""
    reaches = list(reaches)
    # Of a tool's or a handler's entries the last is kept, which is the one that came furthest.
    tools = sorted(
        (tool for reach in reaches for tool in reach.tools),
        key=lambda tool: (tool.name, tool.called, _HOW_NEAR.get(tool.reason, 0)),
    )
    handlers = sorted(handler for reach in reaches for handler in reach.handlers)
    return Reach(
        stages=tuple(sorted({stage for reach in reaches for stage in reach.stages})),
        tools=tuple({tool.name: tool for tool in tools}.values()),
        handlers=tuple({(each.file, each.line): each for each in handlers}.values()),
        unreadable=tuple(sorted({file for reach in reaches for file in reach.unreadable})),
        through_server=any(reach.through_server for reach in reaches),
    )


def reach_data(reach: Reach) -> Data:
    """The stored form, which a report holds and an xdist worker sends."""
    return {
        "stages": [
            stage._asdict()
            | {"callers": _sites_data(stage.callers), "through": _sites_data(stage.through)}
            for stage in reach.stages
        ],
        "tools": [tool._asdict() for tool in reach.tools],
        "handlers": [handler._asdict() for handler in reach.handlers],
        "unreadable": list(reach.unreadable),
        **({"through_server": True} if reach.through_server else {}),
    }


def reach_from_data(data: Data) -> Reach:
    stages = (
        StageReach(s["file"], s["line"], s["model"], _sites(s["callers"]), _sites(s["through"]))
        for s in data["stages"]
    )
    handlers = (
        HandlerReach(each["file"], each["line"], each["reached"], each["clause"])
        for each in data["handlers"]
    )
    return Reach(
        stages=tuple(stages),
        tools=tuple(ToolReach(t["name"], t["called"], t["reason"]) for t in data["tools"]),
        handlers=tuple(handlers),
        unreadable=tuple(data["unreadable"]),
        through_server=data.get("through_server", False),
    )


def _sites_data(sites: Iterable[Site]) -> list[Data]:
    return [site._asdict() for site in sites]


def _sites(data: Iterable[Data]) -> tuple[Site, ...]:
    return tuple(Site(site["file"], site["line"], site["function"]) for site in data)


def reach_sentences(reach: Reach) -> list[str]:
    """The counts, and then what is missing from them."""
    sentences = [_counts(reach)]
    if missed := abridged(list(_not_reached(reach)), _MOST_NAMED, "and {} more"):
        sentences.append(f"Not reached: {'; '.join(missed)}.")
    if reach.unreadable:
        files = ", ".join(abridged(list(reach.unreadable), _MOST_NAMED))
        sentences.append(f"Not counted: the handlers in {files}, whose source cannot be read.")
    return sentences


def reach_lines(reach: Reach) -> list[str]:
    """The sentences, laid out for a terminal."""
    counts, *details = map(plain, reach_sentences(reach))
    lines = [counts]
    for detail in details:
        lines += wrap(
            detail,
            _WIDTH,
            initial_indent="  ",
            subsequent_indent="    ",
            break_long_words=False,
            break_on_hyphens=False,
        )
    return lines


def why_too_low(reach: Reach, least: float, flag: str) -> str | None:
    """Why the run fails, if it reached a smaller share of the handlers than `flag` asks for."""
    if reach.percent >= least:
        return None
    # Rounded down, since 66.67% must not be shown as the 66.7% that it falls short of.
    share = int(reach.percent * 10) / 10
    return f"The run reached {share:g}% of the error handlers, and {flag} asks for {least:g}%."


def _counts(reach: Reach) -> str:
    stages = {stage._replace(model="") for stage in reach.stages}
    parts = [count(len(stages), "stage")]
    if reach.tools:
        called = sum(tool.called for tool in reach.tools)
        parts.append(f"{called} of {count(len(reach.tools), 'tool')}")
    if not reach.handlers and reach.through_server:
        return f"Reached {' and '.join(parts)}. Error handlers cannot be seen through the server."
    if not reach.handlers:
        return f"Reached {' and '.join(parts)}, and found no error handler."
    reached = sum(handler.reached for handler in reach.handlers)
    handlers = f"{reached} of {count(len(reach.handlers), 'error handler')}"
    return f"Reached {', '.join(parts)} and {handlers}."


def _not_reached(reach: Reach) -> Iterator[str]:
    for handler in reach.handlers:
        if not handler.reached:
            yield f"{handler.clause} at {handler.file}:{handler.line}"
    names_by_reason: dict[str, list[str]] = {}
    for tool in reach.tools:
        if not tool.called:
            names_by_reason.setdefault(tool.reason, []).append(tool.name)
    for reason, names in names_by_reason.items():
        listed = ", ".join(abridged(names, _MOST_NAMED))
        if len(names) == 1:
            yield f"the tool {listed}, {reason}"
        else:
            yield f"the tools {listed}, each of {reason}"
