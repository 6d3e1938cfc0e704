"""Writes a scenario as a complete test, which fails until the application is mended."""

import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from textwrap import indent

from pytest_llmfault import _reports
from pytest_llmfault._explore.player import Player
from pytest_llmfault._explore.prompts import FILLER, FILLER_TIMES
from pytest_llmfault._explore.session import Policy
from pytest_llmfault._explore.source import Source
from pytest_llmfault._model.scenarios import (
    Action,
    Ask,
    AskTogether,
    Heal,
    Inject,
    Outage,
    Wait,
)

_WIDTH = 84
_INDENT = "    "


def checking_test(
    name: str, actions: Sequence[Action], seed: int, player: Player, policy: Policy
) -> str:
    """A test that plays the actions and then calls `check`."""
    writer = _Writer(player)
    source = writer.source
    specs = policy.specs_for(actions)
    arguments = [source.write(spec, "spec") for spec in specs]
    if policy.answer:
        arguments.append(f"answer={source.write(policy.answer, 'answer')}")
    if policy.strict:
        arguments.append("strict=True")
    if policy.ignore:
        arguments.append(f"ignore={list(policy.ignore)!r}")
    body, check = writer.playing(actions), _call("llmfault.check", arguments)
    if specs and actions:
        source.imports.add("import contextlib")
        unexercised = source.use("NotExercised")
        body.append(
            f"with contextlib.suppress({unexercised}):  # some specs may have no part in it"
        )
        check = _indented([check])
    body.append(check)
    header = f"def test_{name.replace('-', '_')}(llmfault):"
    if options := writer.options(str(seed), actions):
        source.imports.add("import pytest")
        header = f"{_call('@pytest.mark.llm_faults', options)}\n{header}"
    return writer.module(header, body)


def jitter_test(actions: Sequence[Action], seeds: int, waits: list[int], player: Player) -> str:
    """A test that plays the actions under several seeds, and compares some of the waits."""
    writer = _Writer(player)
    harness = _call(f"with {writer.source.use('LLMFault')}", writer.options("seed", actions))
    run = [
        f"{harness} as llmfault:",
        _indented(writer.playing(actions)),
        "waits = enumerate(llmfault.history.waits)",
        f"seen.add(tuple(wait for index, wait in waits if index in {waits}))",
    ]
    body = [
        "seen = set()",
        f"for seed in range({seeds}):",
        _indented(run),
        'assert len(seen) > 1, f"retry-no-jitter: every seed gave the waits {seen}"',
    ]
    return writer.module("def test_retry_no_jitter():", body)


class _Writer:
    def __init__(self, player: Player) -> None:
        self.player = player
        self.source = Source()

    def module(self, header: str, body: list[str]) -> str:
        imports = sorted(self.source.imports)
        lines = [line for line in imports if line.startswith("import ")]
        named = [line.split(" import ") for line in imports if line.startswith("from ")]
        for start, group in itertools.groupby(named, key=lambda parts: parts[0]):
            lines.append(f"{start} import {', '.join(name for _, name in group)}")
        text = "\n".join([*lines, "", header, _indented([*self.source.definitions, *body])])
        return "\n".join(map(_reports.plain, text.split("\n")))

    def options(self, seed: str, actions: Sequence[Action]) -> list[str]:
        options = self.player.harness._options
        written = [] if seed == "0" else [f"seed={seed}"]
        if _may_go_unfired(actions):
            written.append("allow_unfired=True")
        if options.cassette:
            written.append(f"cassette={os.fspath(options.cassette)!r}")
        if options.ignore_fields:
            fields = self.source.write(list(options.ignore_fields), "ignore_fields")
            written.append(f"ignore_fields={fields}")
        return written

    def playing(self, actions: Sequence[Action]) -> list[str]:
        if not actions:
            return []
        scenery = list(self._scenery())
        factory = self.source.write(self.player.make_app, "make_app")
        if factory.startswith("lambda: "):
            built = factory.removeprefix("lambda: ")
        else:
            built = f"({factory})()" if factory.startswith("lambda ") else f"{factory}()"
        ask = "ask_app" if "ask" in self.source.names else "ask"
        lines = [f"{ask} = {'await ' if self.player.awaits_factory else ''}{built}"]
        if built.isidentifier() and not self.player.awaits_factory:
            ask, lines = built, []
        lines += (self._statement(action, ask) for action in actions)
        if not self.player.uses_loop:
            return scenery + lines
        self.source.imports.add("import asyncio")
        return [*scenery, "async def scenario():", _indented(lines), "asyncio.run(scenario())"]

    def _scenery(self) -> Iterator[str]:
        for _, (method, args, given) in self.player.harness._arrangements.scenery:
            keywords = {name: value for name, value in given.items() if value}
            arguments = [self.source.write(each, f"{method}_{n}") for n, each in enumerate(args, 1)]
            arguments += (f"{k}={self.source.write(v, k)}" for k, v in keywords.items() if v)
            yield _call(f"llmfault.{method}", arguments)

    def _statement(self, action: Action, ask: str) -> str:
        on_loop = self.player.uses_loop
        match action:
            case Ask(prompt):
                run = "await llmfault.arun" if on_loop else "llmfault.run"
                return _call(run, [ask, _prompt(prompt)])
            case AskTogether(prompts):
                calls = [f"llmfault.arun({ask}, {_prompt(prompt)})" for prompt in prompts]
                return _call("await asyncio.gather", calls)
            case Wait(seconds):
                wait = "await asyncio.sleep" if on_loop else "llmfault.clock.advance"
                return f"{wait}({seconds!r})"
            case Heal(target):
                return f"llmfault.heal({repr(target) if target else ''})"
            case Inject(faults, target):
                method = "inject"
            case Outage(fault, target):
                method, faults = "outage", (fault,)
        arguments = [self.source.write(fault, "fault") for fault in faults]
        return _call(f"llmfault.{method}", arguments + ([f"target={target!r}"] if target else []))


def _may_go_unfired(actions: Sequence[Action]) -> bool:
    """Whether a fault may be left over, now or once the application is mended.

    Only the first request is sure to be sent, and a mend may change its target.
    """
    for index, action in enumerate(actions):
        if not isinstance(action, Inject | Outage):
            continue
        later = actions[index + 1 :]
        if Heal() in later or Heal(action.target) in later:
            continue
        script = action.faults if isinstance(action, Inject) else (replace(action.fault, times=1),)
        needs_one_request = len(script) == 1 and script[0].times in (1, None)
        is_called = bool(later) and isinstance(later[0], Ask | AskTogether)
        if index or action.target or not (needs_one_request and is_called):
            return True
    return False


def _prompt(prompt: str) -> str:
    pieces = [repr(piece) if piece else "" for piece in prompt.split(FILLER * FILLER_TIMES)]
    filler = f"{FILLER!r} * {FILLER_TIMES}"
    terms = [term for piece in pieces for term in (filler, piece)][1:]
    return " + ".join(filter(None, terms)) or "''"


def _call(function: str, arguments: Sequence[str]) -> str:
    line = f"{function}({', '.join(arguments)})"
    if len(line) <= _WIDTH:
        return line
    return f"{function}(\n{_indented([f'{argument},' for argument in arguments])}\n)"


def _indented(lines: Sequence[str]) -> str:
    return indent("\n".join(lines), _INDENT)
