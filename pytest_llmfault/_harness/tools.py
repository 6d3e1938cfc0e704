"""Puts the application's tools under observation, keeping their signatures."""

import functools
import inspect
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pytest_llmfault._intercept.patches import active_provider
from pytest_llmfault._provider.tool_runs import running_tool

__tracebackhide__ = True


@dataclass(frozen=True)
class Tool:
    name: str
    handle: Any  # what the test gets back
    patch: Callable[[], Callable[[], None]] | None = None  # patches in place; returns the undoing


def resolve(tool: Any, name: str | None) -> Tool:
    if isinstance(tool, str):
        owner_path, _, attribute = tool.rpartition(".")
        owner = pkgutil.resolve_name(owner_path)
        original = getattr(owner, attribute)
        wrapped = _watched(original, name or attribute)

        def patch() -> Callable[[], None]:
            setattr(owner, attribute, wrapped)
            return lambda: setattr(owner, attribute, original)

        return Tool(name or attribute, wrapped, patch)
    name = name or tool.__name__
    return Tool(name, _watched(tool, name))


def _watched(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    signature = inspect.signature(function)

    def sync(*args: Any, **kwargs: Any) -> Any:
        if (provider := active_provider()) is None:
            return function(*args, **kwargs)
        with running_tool(provider, name, signature.bind(*args, **kwargs).arguments) as run:
            if run.delay:
                provider.clock.wait(run.delay)
            return run.end(function(*args, **kwargs) if run.begin() else None)

    async def asynchronous(*args: Any, **kwargs: Any) -> Any:
        if (provider := active_provider()) is None:
            return await function(*args, **kwargs)
        with running_tool(provider, name, signature.bind(*args, **kwargs).arguments) as run:
            if run.delay:
                await provider.clock.await_(run.delay)
            return run.end(await function(*args, **kwargs) if run.begin() else None)

    return functools.wraps(function)(
        asynchronous if inspect.iscoroutinefunction(function) else sync
    )
