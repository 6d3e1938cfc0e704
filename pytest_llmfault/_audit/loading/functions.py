"""Loads a function, a method or a factory."""

import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

from pytest_llmfault._audit.loading import example_arguments
from pytest_llmfault._audit.loading.modules import function_named, object_named
from pytest_llmfault._audit.loading.named import NamedSubject
from pytest_llmfault._audit.startup import Unauditable
from pytest_llmfault._subjects.arguments import JUST_THE_PROMPT, Arguments
from pytest_llmfault._subjects.factories import BuiltCall, FactoryOrFunction
from pytest_llmfault._subjects.functions import Factory, FunctionCall
from pytest_llmfault._subjects.inputs import PROMPT
from pytest_llmfault._subjects.program import Program


def load_function(named: NamedSubject) -> Program:
    found = object_named(named.path, "factory")
    if not callable(found) and hasattr(found, "ainvoke"):
        method = f"{named.path}.ainvoke {example_arguments.flag_for(found.ainvoke)}"
        raise Unauditable(
            f"{named.path} cannot be called. Name a method of it:", f"  {method}", shows_shape=False
        )
    function, given = function_named(named.path, "factory"), _given(named)
    is_for_harness = Factory(function).takes_harness
    if given is None:
        if is_for_harness and not Arguments((), {"llmfault": None}).mismatch(function):
            return Factory(function, named.path)
        if not Arguments().mismatch(function):
            return FactoryOrFunction(function, Arguments(), named.path)
        given = _prompt_alone(function, named)
    if given != Arguments() and (is_for_harness or _has_no_parameters(function)):
        return BuiltCall(function, named.path, "", given)
    _require_fit(given, function, named)
    if given.has_prompt:
        return FunctionCall(function, given, named.path)
    return FactoryOrFunction(function, given, named.path)


def load_method_of_new_object(named: NamedSubject) -> Program | None:
    """For `app:Agent.ask` and `app:make_graph.ainvoke`. None if nothing has to be built."""
    module, _, attributes = named.path.partition(":")
    names = attributes.split(".")
    for count in range(1, len(names)):
        path = f"{module}:{'.'.join(names[:count])}"
        builder, method = object_named(path, "factory"), ".".join(names[count:])
        member = inspect.getattr_static(builder, names[count], None)
        is_method = isinstance(builder, type) and inspect.isfunction(member)
        if not is_method and not (
            inspect.isroutine(builder) and not hasattr(builder, names[count])
        ):
            continue
        if mismatch := Arguments().mismatch(builder):
            raise Unauditable(
                f"{path} cannot be built with no arguments: {mismatch}.",
                "Name a method of an object that a module holds, or write a factory.",
            )
        given = _given(named)
        if is_method:
            bound = MethodType(member, builder)
            given = given or (
                _prompt_alone(bound, named) if Arguments().mismatch(bound) else Arguments()
            )
            _require_fit(given, bound, named)
        return BuiltCall(builder, path, method, given or JUST_THE_PROMPT)
    return None


def _given(named: NamedSubject) -> Arguments | None:
    if isinstance(named.args, dict):
        return Arguments((), named.args)
    return None if named.args is None else Arguments(tuple(named.args))


def _has_no_parameters(function: Callable[..., Any]) -> bool:
    try:
        return not inspect.signature(function).parameters
    except ValueError:  # A built-in has no signature.
        return False


def _prompt_alone(function: Callable[..., Any], named: NamedSubject) -> Arguments:
    """The arguments when the user has given none."""
    example = example_arguments.for_function(function)
    if isinstance(function, type) or len(example) != 1 or list(example.values()) != [PROMPT]:
        raise _needs_arguments(f"{named.path} needs arguments.", function)
    return Arguments((), example) if JUST_THE_PROMPT.mismatch(function) else JUST_THE_PROMPT


def _require_fit(given: Arguments, function: Callable[..., Any], named: NamedSubject) -> None:
    if mismatch := given.mismatch(function):
        raise _needs_arguments(f"--args does not fit {named.path}: {mismatch}.", function)


def _needs_arguments(problem: str, function: Callable[..., Any]) -> Unauditable:
    return Unauditable(
        f"{problem} Give them like this, with {PROMPT} for the text that may vary:",
        f"  {example_arguments.flag_for(function)}",
        shows_shape=False,
    )
