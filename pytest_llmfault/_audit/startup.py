"""Imports the user's application, makes sure that it can be audited, and surveys it."""

import importlib
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import PathFinder
from pathlib import PurePath
from typing import Any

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
from pytest_llmfault._model.validation import unknown
from pytest_llmfault._provider.outside import Confinement
from pytest_llmfault._provider.sites import Sources
from pytest_llmfault._simulation.forking.messages import raised_by
from pytest_llmfault._subjects.functions import Factory, NamedFunction, NotCallable, as_program
from pytest_llmfault._subjects.program import Program, finish

_NEEDS_A_PROMPT = "If it needs a prompt of its own, give one with --prompt."
_NEEDS_A_REPLY = "If it needs a reply of some form, give one with --reply."
_NEEDS_THE_SERVER = "If it asks the model from another process, use --serve."
_imported: dict[str, set[str]] = {}  # the application's modules, under the one that was asked for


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
        raise Unauditable("The factory returned " + f"{error.args[0]}."[:200]) from None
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


def checked_name(text: str) -> str:
    """Returns `module:name`. A shell completes paths, so `pkg/app.py:name` is accepted too."""
    module, _, name = text.rpartition(":")
    if module.endswith(".py"):
        path = PurePath(os.path.relpath(module))
        if path.stem.isidentifier() and not all(map(str.isidentifier, path.parent.parts)):
            raise Unauditable(
                f"{module} cannot be imported from here. Run this in {path.parent}, as"
                f" {path.stem}:{name}."
            )
        module = ".".join(path.with_suffix("").parts)
    if not all(part.isidentifier() for part in f"{module}.{name}".split(".")):
        raise Unauditable(f"Cannot read {text!r} as a module and a name in it.")
    return f"{module}:{name}"


def load(factory: str) -> Program:
    """The subject that the command line names."""
    found = function_named(factory, "factory")
    if _takes_a_prompt(found):
        return NamedFunction(found, *factory.split(":"))
    program = as_program(found)
    if not isinstance(program, Factory):
        return program
    try:
        given = {"llmfault": None} if program.takes_harness else {}
        inspect.signature(found).bind(**given)
    except TypeError as error:
        raise Unauditable(f"The factory takes arguments: {error}.") from None
    except ValueError:
        pass  # A built-in has no signature.
    return program


def function_named(text: str, what: str) -> Callable[..., Any]:
    module, _, path = text.partition(":")
    found: Any = _import(module)
    for name in path.split("."):
        if not hasattr(found, name):
            names = [
                each
                for each, value in getattr(found, "__dict__", {}).items()
                if callable(value) and not each.startswith("_")
            ]
            raise Unauditable(f"In {module}: {unknown(what, name, names)}")
        found = getattr(found, name)
    if not callable(found):
        raise Unauditable(f"{text} cannot be called: its type is {type(found).__name__}.")
    return found  # type: ignore[no-any-return]


def _takes_a_prompt(function: Callable[..., Any]) -> bool:
    """Whether it is `ask` itself. A class is a factory, and so is what needs no argument."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return False
    named = (
        each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    )
    needed = [each.name for each in named if each.default is each.empty]
    return len(needed) == 1 and needed != ["llmfault"] and not isinstance(function, type)


@contextmanager
def reimporting(factory: str) -> Iterator[None]:
    """Meanwhile `load` runs the factory's module anew, and the modules that it brought in."""
    names = _imported.get(factory.partition(":")[0], set())
    saved = {name: sys.modules.pop(name) for name in names if name in sys.modules}
    try:
        yield
    finally:
        for name in names:
            sys.modules.pop(name, None)
        sys.modules.update(saved)


def _import(module: str) -> object:
    if os.getcwd() not in sys.path:  # `python -m` adds it, but a console script does not.
        sys.path.insert(0, os.getcwd())
    before = set(sys.modules)
    try:
        return importlib.import_module(module)
    except HarnessError:
        raise
    except (Exception, SystemExit) as error:
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        if missing and f"{module}.".startswith(f"{missing}."):
            raise Unauditable(f"There is no module {missing!r} here.") from None
        advice = _where_to_run(module, missing) if missing else []
        raise Unauditable(
            f"Importing {module} raised {describe(raised_by(error))}.", *advice
        ) from None
    finally:
        new = {name: vars(m) for name, m in list(sys.modules.items()) if m and name not in before}
        own = (n for n in new if Sources().source_of(new[n].get("__file__") or "<frozen"))
        _imported.setdefault(module, set()).update(own, [module])


def _where_to_run(module: str, missing: str) -> list[str]:
    """Advises on a script that imports its neighbours, or on a package under src/."""
    parts = module.split(".")
    for depth in range(1, len(parts)):
        folder = os.path.join(*parts[:depth])
        if PathFinder.find_spec(missing.partition(".")[0], [folder]):
            return [f"It is in {folder}: run this there, on {'.'.join(parts[depth:])}."]
    return []
