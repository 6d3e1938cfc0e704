"""Makes sure that the user's application can be audited, and surveys it."""

from collections.abc import Sequence

from pytest_llmfault._analysis.results import describe_status, has_failed
from pytest_llmfault._analysis.wording import describe_exit
from pytest_llmfault._audit import advice
from pytest_llmfault._audit.advice import describe as describe
from pytest_llmfault._explorer.executor import Executor
from pytest_llmfault._explorer.explorer import Explorer
from pytest_llmfault._explorer.leaks import Canaries
from pytest_llmfault._explorer.survey import find_profiles
from pytest_llmfault._model.errors import HarnessError, NotExercised
from pytest_llmfault._model.events import Record
from pytest_llmfault._model.profiles import AppProfile
from pytest_llmfault._model.scenarios import Ask, Scenario
from pytest_llmfault._simulation.forking.messages import raised_by
from pytest_llmfault._subjects.functions import NotCallable
from pytest_llmfault._subjects.program import finish
from pytest_llmfault._subjects.served import HEALTHY_LIMIT, OutOfTime

_SENT_NOTHING = (
    "With no fault, it sent nothing to the server. It must take the address from OPENAI_BASE_URL, "
    "ANTHROPIC_BASE_URL or the like."
)
_WAITS_FOR_THE_NETWORK = (
    "The audit has no network. If the program waits for one, as a check for updates may, turn that "
    "off with one of its own options or with --env."
)


class Unauditable(Exception):
    """The application does not work even with no fault. Each argument is a line of the message."""

    def __init__(self, *lines: str, shows_shape: bool = True) -> None:
        """`shows_shape` asks for an example of a factory, because a wrong one may be the cause."""
        super().__init__(*lines)
        self.shows_shape = shows_shape


def watch_for_leaks(executor: Executor, prompts: Sequence[str]) -> Canaries:
    """Calls the factory for the first time, and so also refuses one of the wrong shape."""
    leaks = Canaries(executor, prompts)
    try:
        finish(leaks.start())
    except HarnessError:
        raise
    except NotCallable as error:
        raise Unauditable(
            f"It asked no model, and returned {error.args[0][:200]}, which is no function."
        ) from None
    except (Exception, SystemExit) as error:
        lines = advice.for_start(executor, error)
        what = f"The application raised {describe(raised_by(error))}."
        raise Unauditable(what, *lines, shows_shape=not lines) from None
    return leaks


def survey(explorer: Explorer, prompts: Sequence[str], *, each_prompt: bool) -> list[AppProfile]:
    surveyed = prompts if each_prompt else prompts[:1]
    for prompt in surveyed:
        record = finish(explorer.observe(Scenario((Ask(prompt),)))).record
        if record.failed_assertion:
            raise Unauditable(f"The application raised {describe(record.failed_assertion)}.")
        call = record.calls[-1]
        if call.raised and record.halt and record.halt.reason == "runaway":
            what = f"With no fault, {_call_of(explorer, prompt)} never stops sending requests."
            raise _with_advice(what, explorer.executor, prompt)
        if call.raised and call.snapshot.exit_status is not None:
            what = f"With no fault, the command {describe_exit(call)}."
            if explorer.executor.subject.keeps_real_time and not record.attempts:
                raise Unauditable(what, _SENT_NOTHING, shows_shape=False)
            raise _with_advice(what, explorer.executor, prompt)
        require_in_time(record)
        if call.raised:
            what = f"With no fault, {_call_of(explorer, prompt)} raised {describe(call.raised)}."
        elif call.snapshot.status and has_failed(call):
            what = f"With no fault, the request was answered with {describe_status(call.snapshot)}."
        else:
            continue
        raise _with_advice(what, explorer.executor, prompt)
    try:
        return finish(find_profiles(explorer, prompts, each_prompt=each_prompt))
    except NotExercised:
        what = f"With no fault, {_call_of(explorer, prompts[0])} sent no request to a model."
        if explorer.executor.subject.keeps_real_time:
            raise Unauditable(_SENT_NOTHING, shows_shape=False) from None
        if explorer.executor.subject.calls_are_processes:
            what = f"The command sent no request to a model. It {describe_exit(record.calls[-1])}."
        raise _with_advice(what, explorer.executor, prompts[0]) from None


def require_in_time(healthy: Record) -> None:
    """Refuses a program that was stopped in real time, which each further call would wait for."""
    if any(call.raised and call.raised.is_a(OutOfTime) for call in healthy.calls):
        what = f"With no fault, a call took over {HEALTHY_LIMIT} s."
        raise Unauditable(what, _WAITS_FOR_THE_NETWORK, shows_shape=False)


def _call_of(explorer: Explorer, prompt: str) -> str:
    return f"ask({prompt[:60]!r})" if explorer.executor.subject.takes_prompts else "the call"


def _with_advice(what: str, executor: Executor, prompt: str) -> Unauditable:
    return Unauditable(what, *advice.for_call(executor, prompt), shows_shape=False)
