"""`llmfault faults`."""

import argparse
import inspect
import textwrap
from collections.abc import Callable

from pytest_llmfault._cli.console import Exit, UsageError, paint
from pytest_llmfault._model.catalogue import KINDS, is_selected, plain_faults, selectors
from pytest_llmfault._model.faults import Fault
from pytest_llmfault.faults import response_lost

_WIDTH = 100
_INDENT = 38


def run(arguments: argparse.Namespace) -> Exit:
    try:
        chosen = selectors(arguments.names)
    except ValueError as error:
        raise UsageError(error) from None
    samples = {fault.kind: fault for fault in (*plain_faults(), response_lost())}
    groups: dict[str, list[str]] = {}
    for kind, make in KINDS.items():
        sample = samples.get(kind)
        if not chosen or kind in chosen or (sample and is_selected(sample, chosen)):
            groups.setdefault(_heading(sample), []).append(_entry(kind, make))
    for heading, entries in sorted(groups.items(), key=lambda group: group[0] == _heading(None)):
        print(paint(heading, "bold"), *entries, "", sep="\n")
    print("Every kind takes times=1: how many requests in a row it hits, or None for all.")
    return Exit.CLEAN


def _heading(fault: Fault | None) -> str:
    if fault is None or fault.severity is None:
        return "Others"
    return f"{fault.severity.capitalize()}: to resend the same request is {fault.resend}"


def _entry(kind: str, make: Callable[..., Fault]) -> str:
    parameters = [
        parameter.name
        if parameter.default is parameter.empty
        else f"{parameter.name}={parameter.default!r}"
        for parameter in inspect.signature(make).parameters.values()
        if parameter.name != "times"
    ]
    head = f"  {kind}({', '.join(parameters)})" if parameters else f"  {kind}"
    summary = (inspect.getdoc(make) or "").partition("\n\n")[0]
    margin = " " * _INDENT
    text = textwrap.fill(summary, _WIDTH, initial_indent=margin, subsequent_indent=margin)
    return head + text[len(head) :] if len(head) < _INDENT - 1 else f"{head}\n{text}"
