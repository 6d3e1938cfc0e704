"""Makes sure that an application can be audited, and surveys it."""

import inspect
from collections.abc import Sequence

from pytest_llmfault._checks.defaults.conduct import raised_at
from pytest_llmfault._checks.rules import describe_error
from pytest_llmfault._explore.leaks import LeakWatch
from pytest_llmfault._explore.player import Player, finish
from pytest_llmfault._explore.session import Session
from pytest_llmfault._explore.survey import find_terrains
from pytest_llmfault._model.errors import HarnessError, NotExercised
from pytest_llmfault._model.scenarios import Ask, Scenario, Terrain


class Unauditable(Exception):
    """The application does not work even with no fault. `misshapen`: its shape may be why."""

    def __init__(self, *lines: str, misshapen: bool = False) -> None:
        super().__init__(*lines)
        self.lines = lines
        self.misshapen = misshapen


def describe(error: BaseException) -> str:
    """An exception, and the application's line that it came from."""
    site = raised_at(error)
    return describe_error(error) + (f" at {site.file}:{site.line}" if site else "")


def watch_for_leaks(player: Player, prompts: Sequence[str]) -> LeakWatch:
    """The first use of the factory, and so the place where a wrong one shows."""
    try:
        inspect.signature(player.make_app).bind()
    except TypeError as error:
        raise Unauditable(f"The factory takes arguments: {error}.", misshapen=True) from None
    except ValueError:
        pass  # a built-in has no signature
    leaks = LeakWatch(player, prompts)
    try:
        finish(leaks.start())
    except HarnessError:
        raise
    except (Exception, SystemExit) as error:
        _, refused, value = str(error).partition(" It returned ")
        if refused and isinstance(error, TypeError):
            raise Unauditable(f"The factory returned {value[:200]}", misshapen=True) from None
        raise Unauditable(f"The application raised {describe(error)}.", misshapen=True) from None
    return leaks


def survey(session: Session, prompts: Sequence[str], *, each_prompt: bool) -> list[Terrain]:
    for prompt in prompts if each_prompt else prompts[:1]:
        *_, call = finish(session.play(Scenario((Ask(prompt),)))).record.calls
        if call.error is None:
            continue
        what = f"With no fault, ask({prompt[:60]!r}) raised {describe(call.error)}."
        if call.attempts:
            raise Unauditable(what, "If it needs a reply of some form, give one with --reply.")
        raise Unauditable(what, _NEEDS_A_PROMPT, misshapen=True)
    try:
        return finish(find_terrains(session, prompts, each_prompt=each_prompt))
    except NotExercised:
        raise Unauditable(
            f"ask({prompts[0][:60]!r}) sent no request to a model.",
            _NEEDS_A_PROMPT,
            misshapen=True,
        ) from None


_NEEDS_A_PROMPT = "If it needs a prompt of its own, give one with --prompt."
