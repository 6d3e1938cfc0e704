"""Builds histories by hand, with no SDK, provider or clock.

    history(call(send(DOWN), wait(1), send(), returns=reply(2)))

Each event is a function that adds to the history, so rows of a table can share events.
"""

import itertools
from dataclasses import replace

from pytest_llmfault import faults
from pytest_llmfault._analysis import Analysis
from pytest_llmfault._model.events import Attempt, Call, Record, ToolRun
from pytest_llmfault._model.markers import Marker
from pytest_llmfault._model.messages import Message, Reply, Request, Usage
from pytest_llmfault._model.snapshots import Snapshot
from pytest_llmfault._provider.exceptions import as_raised
from pytest_llmfault._provider.sites import Sources

DOWN = faults.unavailable()
GPT, CLAUDE = "openai/gpt", "anthropic/claude"


def history(*events):
    """The record of `events`, which happen one after another."""
    builder = _Builder()
    builder.play(events)
    return Record(
        events=tuple(sorted(builder.attempts + builder.tool_runs, key=lambda e: e.start_order)),
        calls=tuple(builder.calls),
        now=builder.now,
        providers=frozenset({"openai", "anthropic"}),
    )


def analyse(*events):
    return Analysis(history(*events))


def reply(number, parts=2):
    """The text of the reply to attempt `number`, or its first `parts` chunks."""
    return "".join(_chunks(number)[:parts])


def wait(seconds):
    def event(builder):
        builder.now += seconds

    return event


def call(*events, prompt="hi", returns="Sorry.", raises=None):
    """One call of the application, during which `events` happen."""

    def event(builder):
        number, first = len(builder.calls) + 1, len(builder.attempts)
        start = {"started": builder.now, "start_order": next(builder.orders)}
        builder.call, builder.prompt = number, prompt
        builder.play(events)
        builder.call = None
        result = {"raised": as_raised(raises, Sources())} if raises else {}
        result["snapshot"] = Snapshot.of(None if raises else returns)
        end = {"ended": builder.now, "end_order": next(builder.orders)}
        own = builder.attempts[first:]
        builder.calls.append(
            Call(
                number=number,
                name="ask",
                inputs={0: Snapshot(prompt)},
                attempts=own,
                **start,
                **end,
                **result,
            )
        )

    return event


def send(fault=None, to=GPT, *, prompt=None, system="", body=None, tool_calls=(), **fields):
    """One attempt. It gets a whole reply, or fails with `fault`.

    `takes=` is its duration, `chunks=` cuts its reply short, and other keywords are its fields.
    """
    takes, chunks = fields.pop("takes", 0), fields.pop("chunks", None)

    def begin(builder):
        number, (provider, model) = len(builder.attempts) + 1, to.split("/")
        turns = (Message("system", system), Message("user", prompt or builder.prompt))
        request = Request(
            provider=provider,
            host=f"{provider}.test",
            path="/chat",
            api="chat",
            model=model,
            stream=chunks is not None,
            messages=turns,
            body={"messages": [turn.content for turn in turns], **(body or {})},
        )
        whole = Reply(parts=_chunks(number), tool_calls=tool_calls, usage=Usage(10, 4))
        if chunks is not None:
            cut = Reply(parts=whole.parts[:chunks], finish=None)
            response = {"status": 200, "reply": cut, "intact": whole}
        elif fault:
            response = {"status": getattr(fault.effect, "status", None)}
        else:
            response = {"status": 200, "reply": whole}
        attempt = Attempt(
            number=number,
            request=request,
            fault=fault,
            outcome="failed" if fault else "ok",
            started=builder.now,
            ended=builder.now + takes,
            start_order=next(builder.orders),
            call=builder.call,
            stamp=_stamp(number),
            source="synthetic",
        )
        builder.attempts.append(replace(attempt, **response | fields))

    def event(builder):
        together(event)(builder)

    event.begin = begin
    return event


def together(*sends):
    """Attempts that begin at one instant, and end in the order of their durations."""

    def event(builder):
        for each in sends:
            each.begin(builder)
        for attempt in sorted(builder.attempts[-len(sends) :], key=lambda attempt: attempt.ended):
            builder.attempts[attempt.number - 1] = replace(attempt, end_order=next(builder.orders))
            builder.now = attempt.ended

    return event


def run_tool(name, fault=None, **arguments):
    """One run of a tool. It succeeds, or fails with `fault`."""

    def event(builder):
        run = ToolRun(
            number=len(builder.tool_runs) + 1,
            name=name,
            inputs={name: Snapshot(value) for name, value in arguments.items()},
            fingerprints={name: repr(value) for name, value in arguments.items()},
            fault=fault,
            outcome="failed" if fault else "ok",
            raised=as_raised(ConnectionError(), Sources()) if fault else None,
            did_work=not fault,
            call=builder.call,
            started=builder.now,
            ended=builder.now,
            start_order=next(builder.orders),
            end_order=next(builder.orders),
        )
        builder.tool_runs.append(run)

    return event


def numbers(events):
    return [event.number for event in events]


class _Builder:
    def __init__(self):
        self.attempts, self.calls, self.tool_runs = [], [], []
        self.now, self.orders = 0, itertools.count(1)
        self.call, self.prompt = None, "hi"

    def play(self, events):
        for event in events:
            event(self)


def _stamp(number):
    return f"sim{number}x00000"


def _chunks(number):
    return tuple(f"{Marker(_stamp(number), part)} " for part in range(2))


def table(**rows):
    """Keywords for `parametrize`: each row is a case, and its name is the case's id."""
    return {"argvalues": list(rows.values()), "ids": list(rows)}
