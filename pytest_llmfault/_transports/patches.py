"""The active provider, and the patches that lead to it."""

from collections.abc import Callable
from typing import Any

from pytest_llmfault._clock import Patches, as_leftover
from pytest_llmfault._provider import Provider

# The stack is process-wide, because requests come from any thread. The innermost harness answers.
providers: list[Provider] = []
# The last provider to end is kept for the threads that its test left running. Only those threads
# see it.
ended: list[Provider] = []
installed = Patches()


def active_provider() -> Provider | None:
    # Slicing is atomic, which matters because another thread may be removing its provider.
    innermost = providers[-1:]
    if not innermost and as_leftover():
        innermost = ended[-1:]
    return innermost[0] if innermost else None


def before(owner: Any, name: str, hook: Callable[..., None], patches: Patches = installed) -> None:
    """Has `hook` see the arguments of each call of a function, before the function runs."""

    def hooked(original: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            hook(*args, **kwargs)
            return original(*args, **kwargs)

        return call

    patches.wrap(owner, name, hooked)
