"""The active provider, and the patches that lead to it."""

from collections.abc import Callable
from typing import Any

from pytest_llmfault._clock import as_leftover
from pytest_llmfault._provider import Provider

# Process-wide, because requests come from any thread. The innermost harness answers.
providers: list[Provider] = []
# The last to end, while threads that a test left at work may yet send requests. Only they see it.
ended: list[Provider] = []

_INHERITED = object()
_replacements: dict[tuple[Any, str], Any] = {}
_undo: list[Callable[[], None]] = []


def active_provider() -> Provider | None:
    innermost = providers[-1:]  # one step, since another thread may be leaving
    if not innermost and as_leftover():
        innermost = ended[-1:]
    return innermost[0] if innermost else None


def patch(owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
    """Replaces an attribute by `wrap(original)`, which must pass through when nothing is active."""
    own = vars(owner).get(name, _INHERITED)
    if own is _replacements.get((owner, name)):  # kept for leftovers, or one module has two names
        return
    replacement = _replacements[owner, name] = wrap(getattr(owner, name))
    setattr(owner, name, replacement)

    def restore() -> None:
        # Someone who patched over us will put ours back later. It is inert, so that is safe.
        if vars(owner).get(name) is not replacement:
            return
        if own is _INHERITED:
            delattr(owner, name)
        else:
            setattr(owner, name, own)

    on_undo(restore)


def on_undo(restore: Callable[[], None]) -> None:
    _undo.append(restore)


def undo_all() -> None:
    while _undo:
        _undo.pop()()
    _replacements.clear()
