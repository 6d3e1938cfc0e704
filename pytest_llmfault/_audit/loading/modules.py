"""Imports the user's modules, and finds what the command line names in them."""

import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from pytest_llmfault._audit import advice
from pytest_llmfault._audit.advice import describe
from pytest_llmfault._audit.startup import Unauditable
from pytest_llmfault._model.errors import HarnessError
from pytest_llmfault._model.owners import claim_package_of
from pytest_llmfault._model.validation import unknown
from pytest_llmfault._provider.sites import Sources
from pytest_llmfault._simulation.forking.messages import raised_by

_imported: dict[str, set[str]] = {}  # the application's modules, under the one that was asked for


def object_named(text: str, what: str) -> Any:
    """`text` is `module:name`, and `what` is the word for the object in an error."""
    module, _, path = text.partition(":")
    found: Any = import_module(module)
    for name in path.split("."):
        if not hasattr(found, name):
            names = [
                each
                for each, value in getattr(found, "__dict__", {}).items()
                if callable(value) and not each.startswith("_")
            ]
            raise Unauditable(f"In {module}: {unknown(what, name, names)}")
        found = getattr(found, name)
    return found


def function_named(text: str, what: str) -> Callable[..., Any]:
    found = object_named(text, what)
    if not callable(found):
        raise Unauditable(f"{text} cannot be called: its type is {type(found).__name__}.")
    return found  # type: ignore[no-any-return]


@contextmanager
def reimporting(module: str) -> Iterator[None]:
    """Meanwhile `load` runs the module anew, and the modules that it brought in."""
    names = _imported.get(module, set())
    saved = {name: sys.modules.pop(name) for name in names if name in sys.modules}
    try:
        yield
    finally:
        for name in names:
            sys.modules.pop(name, None)
        sys.modules.update(saved)


def import_module(module: str, *, is_subject: bool = False) -> object:
    """The package of the audit's subject is the user's own, even if it is installed."""
    if is_subject:
        claim_package_of(module)
    before = set(sys.modules)
    try:
        return importlib.import_module(module)
    except HarnessError:
        raise
    except (Exception, SystemExit) as error:
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        if missing and f"{module}.".startswith(f"{missing}."):
            raise Unauditable(f"There is no module {missing!r} here.") from None
        what = f"Importing {module} raised {describe(raised_by(error))}."
        lines = advice.for_import(error)
        raise Unauditable(what, *lines, shows_shape=not lines) from None
    finally:
        new = {name: vars(m) for name, m in list(sys.modules.items()) if m and name not in before}
        own = (n for n in new if Sources().source_of(new[n].get("__file__") or "<frozen"))
        _imported.setdefault(module, set()).update(own, [module])
