"""Reads a fault from the command line, without running it as code."""

import argparse
import ast
import inspect

from pytest_llmfault import faults  # noqa: F401  (fills the catalogue)
from pytest_llmfault._model.catalogue import KINDS, as_fault
from pytest_llmfault._model.faults import Fault
from pytest_llmfault._model.validation import check_choice


def parse_fault(text: str) -> Fault:
    """An argparse type: a kind's name, or a call with literal arguments, as `repr` writes it."""
    try:
        return _parse(text.strip().removeprefix("faults."))
    except (ValueError, TypeError) as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _parse(text: str) -> Fault:
    if "(" not in text:
        return as_fault(text)
    kind = text.partition("(")[0].strip()
    check_choice("fault", kind, KINDS)
    try:
        call = ast.parse(text, mode="eval").body
        if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name):
            raise SyntaxError
        args = [ast.literal_eval(node) for node in call.args]
        kwargs = {str(each.arg): ast.literal_eval(each.value) for each in call.keywords}
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise ValueError(
            f"Cannot read {text!r}. Write one fault with literal arguments, such as "
            "'rate_limit(retry_after=2, times=3)'."
        ) from None
    for name in kwargs:
        check_choice(f"argument of {kind}", name, inspect.signature(KINDS[kind]).parameters)
    return KINDS[kind](*args, **kwargs)
