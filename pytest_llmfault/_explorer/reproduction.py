"""Writes a scenario as a complete test, which fails until the application is fixed."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace

from pytest_llmfault._explorer.executor import Executor
from pytest_llmfault._explorer.prompts import FILLER, FILLER_TIMES
from pytest_llmfault._model.scenarios import (
    Action,
    Ask,
    AskTogether,
    Cancel,
    Heal,
    Inject,
    Outage,
    PlayAlong,
    Wait,
    replies_in,
)
from pytest_llmfault._reports.printing import Import, PrintedTest, block, call
from pytest_llmfault._reports.source import SourceWriter
from pytest_llmfault._specs.verdict import Policy
from pytest_llmfault._subjects.program import Program


def checking_test(
    name: str,
    actions: Sequence[Action],
    seed: int,
    executor: Executor,
    policy: Policy,
    controls: Sequence[Sequence[Action]] = (),
) -> PrintedTest:
    """A test that plays the `controls` and the actions, and then calls `check`."""
    writer = _Writer(executor)
    source = writer.source
    specs = policy.for_scenario(actions).specs
    arguments = [source.write(spec, "spec") for spec in specs]
    if policy.answer:
        arguments.append(f"answer={source.write(policy.answer, 'answer')}")
    if policy.strict:
        arguments.append("strict=True")
    if policy.ignore:
        arguments.append(f"ignore={list(policy.ignore)!r}")
    body, check = writer.playing(actions, controls), call("llmfault.check", arguments)
    if specs and actions:
        source.module("contextlib")
        unexercised = source.use("NotExercised")
        body.append(
            f"with contextlib.suppress({unexercised}):  # some specs may have no part in it"
        )
        check = block([check])
    body.append(check)
    header = f"def test_{name.replace('-', '_')}(llmfault):"
    if options := writer.options(str(seed), actions):
        source.module("pytest")
        header = f"{call('@pytest.mark.llm_faults', options)}\n{header}"
    return writer.source.test(header, body)


def jitter_test(
    actions: Sequence[Action], seeds: int, waits: list[int], executor: Executor
) -> PrintedTest:
    """A test that plays the actions under several seeds, and compares some of the waits."""
    writer = _Writer(executor)
    harness = call(f"with {writer.source.use('LLMFault')}", writer.options("seed", actions))
    run = [
        f"{harness} as llmfault:",
        block(writer.playing(actions)),
        "waits = enumerate(llmfault.history.waits)",
        f"seen.add(tuple(wait for index, wait in waits if index in {waits}))",
    ]
    body = [
        "seen = set()",
        f"for seed in range({seeds}):",
        block(run),
        'assert len(seen) > 1, f"retry-no-jitter: every seed gave the waits {seen}"',
    ]
    return writer.source.test("def test_retry_no_jitter():", body)


class _Writer:
    def __init__(self, executor: Executor) -> None:
        assert isinstance(executor.subject, Program)
        self._program = executor.subject
        self._simulation = executor.conditions.simulation
        self._usual_replies = executor.conditions.replies
        self._uses_loop = self._program.uses_loop(executor.conditions)
        self.source = SourceWriter()

    def options(self, seed: str, actions: Sequence[Action]) -> list[str]:
        options = self._simulation.options
        written = [] if seed == "0" else [f"seed={seed}"]
        if _may_go_unfired(actions):
            written.append("allow_unfired=True")
        if options.cassette:
            written.append(f"cassette={os.fspath(options.cassette)!r}")
        if options.ignore_fields:
            fields = self.source.write(list(options.ignore_fields), "ignore_fields")
            written.append(f"ignore_fields={fields}")
        return written

    def playing(
        self, actions: Sequence[Action], controls: Sequence[Sequence[Action]] = ()
    ) -> list[str]:
        if not actions:
            return []
        setup, lines = [*self._setup(), *self._made_up_replies(actions)], []
        remarks = "the same calls, with no fault", "again, to show which values are noise"
        for control, remark in zip(controls, remarks, strict=False):
            lines.append(f"with llmfault.control():  # {remark}")
            lines.append(block(self._with_application(control)))
        lines += self._with_application(actions)
        if not self._uses_loop:
            return setup + lines
        self.source.module("asyncio")
        return [*setup, "async def scenario():", block(lines), "asyncio.run(scenario())"]

    def _with_application(self, actions: Sequence[Action]) -> list[str]:
        def statements(invoke: str) -> list[str]:
            steps = (action for action in actions if not isinstance(action, PlayAlong))
            return [self._statement(action, invoke) for action in steps]

        lines = self._program.printed(self.source, statements)
        if self._program.server_port is None:
            return lines
        self.source.imports.add(Import("unittest", "mock"))
        patch = f"mock.patch.dict({self.source.module('os')}.environ, server.env)"
        return [f"with llmfault.serve() as server, {patch}:", block(lines)]

    def _setup(self) -> Iterator[str]:
        setup = self._simulation.shared_setup
        methods = {each.method for _, each in setup}
        if self._program.learned.changes_files and "protect_files" not in methods:
            yield "llmfault.protect_files()"
        is_confined = "confine" in methods or self._simulation.project.confinement
        if self._program.learned.refused_hosts and not is_confined:
            yield "llmfault.confine(allow_hosts=['localhost'], allow_subprocess=True)"
        yield from (each.printed(self.source) for _, each in setup)

    def _made_up_replies(self, actions: Sequence[Action]) -> Iterator[str]:
        for pattern, replies in replies_in(actions, self._usual_replies):
            arguments = [self.source.write(each, "reply") for each in (pattern, *replies)]
            yield call("llmfault.reply_when", arguments)

    def _statement(self, action: Action, ask: str) -> str:
        on_loop = self._uses_loop
        match action:
            case Ask(prompt):
                run = "await llmfault.arun" if on_loop else "llmfault.run"
                return call(run, [ask, _prompt(prompt)])
            case AskTogether(prompts) if not on_loop:
                self.source.imports.add(Import("concurrent.futures", "ThreadPoolExecutor"))
                calls = [f"threads.submit(llmfault.run, {ask}, {_prompt(p)})" for p in prompts]
                waited = call("for future in ", calls) + ":\n    future.result()"
                return f"with ThreadPoolExecutor({len(prompts)}) as threads:\n{block([waited])}"
            case Cancel(after):
                return f"llmfault.cancel({after!r})"
            case AskTogether(prompts):
                calls = [f"llmfault.arun({ask}, {_prompt(prompt)})" for prompt in prompts]
                return call("await asyncio.gather", calls)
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
        return call(f"llmfault.{method}", arguments + ([f"target={target!r}"] if target else []))


def _may_go_unfired(actions: Sequence[Action]) -> bool:
    """Whether a fault may be left over, now or once the application is fixed.

    Only the first request is sure to be sent, and a fix may change its target.
    """
    for index, action in enumerate(actions):
        if isinstance(action, Cancel):
            return True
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
