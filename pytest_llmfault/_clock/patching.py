"""Replacing other packages' functions and methods, and putting them back."""

import functools
import importlib.metadata
import pkgutil
import platform
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType, ModuleType
from typing import Any, TypeVar

from pytest_llmfault._model.errors import HarnessError

_INHERITED = object()
_Patch = TypeVar("_Patch", bound=Callable[..., Any])
_declared: list[tuple[object, str, Callable[..., Any]]] = []


def private(owner: object, path: str) -> Any:
    """Read an attribute that its package does not document, with a clear error if it is gone."""
    try:
        return functools.reduce(getattr, path.split("."), owner)
    except AttributeError:
        raise unsupported(owner, f"{_name(owner)}.{path}") from None


def _name(owner: object) -> str:
    if isinstance(owner, ModuleType):
        return owner.__name__
    cls = owner if isinstance(owner, type) else type(owner)
    return f"{cls.__module__}.{cls.__qualname__}"


def unsupported(owner: object, missing: str) -> HarnessError:
    """The error for the package of `owner`, whose installed version lacks something."""
    package = _name(owner).partition(".")[0]
    if package in sys.stdlib_module_names:
        release = f"Python {platform.python_version()}"
    else:
        names = importlib.metadata.packages_distributions().get(package)
        release = f"{names[0]} {importlib.metadata.version(names[0])}" if names else package
    return HarnessError(
        f"{release} is not supported: it has no {missing}, on which pytest-llmfault relies. "
        "Upgrade pytest-llmfault, or use another version."
    )


class Patches:
    """A set of replacements that are undone together, latest first."""

    def __init__(self) -> None:
        self._replacements: dict[tuple[object, str], object] = {}
        self._undo = ExitStack()

    def wrap(self, owner: Any, name: str, factory: Callable[[Any], Callable[..., Any]]) -> None:
        """Replace a function or a method by `factory(original)`, unless this set already has.

        The replacement must call the original when it has nothing to do, because it may outlive
        `undo`: if another library patches over it, that library will put it back later.
        """
        own = vars(owner).get(name, _INHERITED)
        if own is self._replacements.get((owner, name)):
            return
        original = private(owner, name)
        replacement = functools.wraps(original)(factory(original))
        self._replacements[owner, name] = replacement
        setattr(owner, name, replacement)

        def restore() -> None:
            if vars(owner).get(name) is not replacement:
                return
            if own is _INHERITED:
                delattr(owner, name)
            else:
                setattr(owner, name, own)

        self.on_undo(restore)

    def on_undo(self, restore: Callable[[], object]) -> None:
        """Have `undo` call `restore`, for a change that `wrap` cannot make."""
        self._undo.callback(restore)

    def undo(self) -> None:
        """Put the originals back. The set can then be used again."""
        self._undo.close()
        self._replacements.clear()


_permanent = Patches()


def around(owner: object, *names: str) -> Callable[[_Patch], _Patch]:
    """Declare one of the clock's patches. It is called with the original, then the arguments.

    A private class is given as "module:name", so that only opening a clock fails without it.
    """

    def declare(patch: _Patch) -> _Patch:
        _declared.extend((owner, name, patch) for name in names)
        return patch

    return declare


def caller() -> FrameType:
    """Called in a patch: the frame that called the patched function."""
    return sys._getframe(3)  # above this function, the patch and `_bind`'s function


def install() -> None:
    """Apply the declared patches permanently. They do nothing while no clock is open."""
    for owner, name, patch in _declared:
        if isinstance(owner, str):
            module, _, cls = owner.partition(":")
            owner = private(pkgutil.resolve_name(module), cls)
        wrap_permanently(owner, name, patch)


def wrap_permanently(owner: object, name: str, patch: Callable[..., Any]) -> None:
    _permanent.wrap(owner, name, functools.partial(_bind, patch))


def _bind(patch: Callable[..., Any], original: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: patch(original, *args, **kwargs)
