"""Notices state that outlives `make_app()`, which would make every finding doubtful."""

from collections.abc import Iterator, Sequence
from typing import Any

from pytest_llmfault import faults
from pytest_llmfault._explore.player import Player, Run
from pytest_llmfault._model.errors import HarnessError
from pytest_llmfault._model.events import Call
from pytest_llmfault._model.scenarios import Ask, Heal, Inject, Outage, Scenario, Terrain

__tracebackhide__ = True

# An application that picks its provider by chance will act as it first did within so many runs.
_TRIES = 50
_FAILED_CALLS = 10


class LeakWatch:
    """Replays the very first scenario, whose application was surely fresh, and compares."""

    def __init__(self, player: Player, prompts: Sequence[str]) -> None:
        self._player = player
        first, last = Ask(prompts[0]), Ask(prompts[-1])
        down = Inject((faults.unavailable(times=40),))
        # The short one takes no time, so an open breaker stays open while it is repeated.
        self._canaries = Scenario((first,)), Scenario((first, down, last, Heal(), last))
        self._fresh: dict[tuple[int, str], str] = {}
        self._replies: set[str] = set()

    async def start(self) -> None:
        run = await self._player.play(self._canaries[-1])
        self._replies = {a.reply.text for a in run.record.attempts if a.reply and a.reply.text}
        self._fresh = dict(self._traits(run))
        await self.check()

    async def provoke(self, terrain: Terrain) -> None:
        """Fails enough calls to open a breaker, and looks whether it is still open."""
        down = Outage(faults.unavailable(), terrain.stops[0].target)
        asks = map(Ask, (terrain.prompts * _FAILED_CALLS)[-_FAILED_CALLS:])
        await self._player.play(Scenario((down, *asks)))
        await self.check()

    async def check(self) -> None:
        for canary in self._canaries:
            changed: dict[tuple[int, str], str] | None = None
            for _ in range(_TRIES):
                traits = self._traits(await self._player.play(canary))
                changed = {
                    key: value
                    for key, value in traits
                    if value != self._fresh.get(key, value) and (changed is None or key in changed)
                }
                if not changed:
                    break
            if changed:
                raise self._leak(*next(iter(changed.items())))

    def _traits(self, run: Run) -> Iterator[tuple[tuple[int, str], str]]:
        for call in run.record.calls:
            yield (call.number, "requests"), f"sent {len(call.attempts)} request(s)"
            yield (call.number, "result"), self._result(call)
            for first in call.attempts[:1]:
                yield (call.number, "model"), f"began with {first.provider}/{first.model}"
                yield (call.number, "size"), f"sent {len(first.request.messages)} message(s)"

    def _result(self, call: Call[Any]) -> str:
        if call.error is not None:
            return "raised"
        if any(attempt.outcome == "ok" for attempt in call.attempts):
            return "got a reply"
        shown = repr(call.value) + repr(getattr(call.value, "__dict__", ""))
        remembered = any(reply in shown for reply in self._replies)
        return "served a remembered reply" if remembered else "had no reply to serve"

    def _leak(self, key: tuple[int, str], now: str) -> HarnessError:
        what = "a call in an outage" if key[0] == 2 else "a call to a healthy provider"
        return HarnessError(
            "State leaks between scenarios, so no finding could be trusted.\n"
            f"  On the first application from make_app(), {what} {self._fresh[key]}.\n"
            f"  On a later one, the same call {now}.\n"
            "  Something outlives make_app(): a breaker, cache, counter or conversation at module "
            "or class level, or an object that it returns every time. Build that inside "
            "make_app(), or reset it there, as with breaker.close() or cache.clear()."
        )
