"""Makes sure that the user's application can be audited, and surveys it."""

from collections.abc import Sequence

from pytest_llmfault._analysis.wording import describe_error
from pytest_llmfault._audit import outside
from pytest_llmfault._explorer.executor import Executor
from pytest_llmfault._explorer.explorer import Explorer
from pytest_llmfault._explorer.leaks import Canaries
from pytest_llmfault._explorer.survey import find_profiles
from pytest_llmfault._model.code import Raised
from pytest_llmfault._model.errors import HarnessError, NotExercised
from pytest_llmfault._model.events import Record
from pytest_llmfault._model.profiles import AppProfile
from pytest_llmfault._model.scenarios import Ask, Scenario
from pytest_llmfault._provider.outside import Confinement
from pytest_llmfault._simulation.forking.messages import raised_by
from pytest_llmfault._subjects.functions import NotCallable
from pytest_llmfault._subjects.program import finish

_NEEDS_A_PROMPT = "If it needs a prompt of its own, give one with --prompt."
_NEEDS_A_REPLY = "If it needs a reply of some form, give one with --reply."
_NEEDS_THE_SERVER = "If it asks the model from another process, use --serve."


class Unauditable(Exception):
    """The application does not work even with no fault. Each argument is a line of the message."""

    def __init__(self, *lines: str, shows_shape: bool = True) -> None:
        """`shows_shape` asks for an example of a factory, because a wrong one may be the cause."""
        super().__init__(*lines)
        self.shows_shape = shows_shape


def describe(error: Raised) -> str:
    """Names an exception, and the application's line that it came from."""
    where = f" at {error.site.file}:{error.site.line}" if error.site else ""
    return describe_error(error) + where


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
        raise Unauditable(f"The application raised {describe(raised_by(error))}.") from None
    return leaks


def survey(explorer: Explorer, prompts: Sequence[str], *, each_prompt: bool) -> list[AppProfile]:
    confinement = explorer.executor.project.confinement
    surveyed = prompts if each_prompt else prompts[:1]
    for prompt in surveyed:
        record = finish(explorer.observe(Scenario((Ask(prompt),)))).record
        if record.failed_assertion:
            raise Unauditable(f"The application raised {describe(record.failed_assertion)}.")
        call = record.calls[-1]
        if call.raised is None:
            continue
        what = f"With no fault, ask({prompt[:60]!r}) raised {describe(call.raised)}."
        if call.attempts:
            advice = outside.refusals([record], confinement) or [_NEEDS_A_REPLY]
            raise Unauditable(what, *advice, shows_shape=False)
        raise _asks_no_model(what, record, confinement)
    try:
        return finish(find_profiles(explorer, prompts, each_prompt=each_prompt))
    except NotExercised:
        what = f"ask({prompts[0][:60]!r}) sent no request to a model."
        raise _asks_no_model(what, record, confinement) from None


def _asks_no_model(what: str, record: Record, confinement: Confinement | None) -> Unauditable:
    if causes := outside.why_unseen(record, confinement):
        return Unauditable(what, *causes, shows_shape=False)
    return Unauditable(what, _NEEDS_A_PROMPT, _NEEDS_THE_SERVER)
