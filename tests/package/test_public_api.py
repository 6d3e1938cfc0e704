"""Pins the public API, so that no change to it goes unnoticed.

`public_api.txt` may gain lines, and a signature may gain an optional argument. Any other change
breaks programs, and needs an upgrade step in the changelog.
"""

import argparse
import dataclasses
import inspect
import pkgutil
from pathlib import Path

import pytest

import pytest_llmfault
from pytest_llmfault import LLMFault, apps, faults, specs, strategies
from pytest_llmfault._analysis.metrics import Metrics
from pytest_llmfault._cli.arguments import build_parser
from pytest_llmfault._clock import Clock
from pytest_llmfault._harness.history import History
from pytest_llmfault._harness.serving import Served
from pytest_llmfault._model.catalogue import KINDS, plain_faults
from pytest_llmfault._plugin import configuration
from pytest_llmfault._specs import all_rules
from pytest_llmfault._verify.conclusion import Coverage

PINNED = Path(__file__).with_name("public_api.txt")
# Values that users read but never build, each with the attributes that the manual promises.
READ_ONLY = {
    "_model.events.Attempt": "number provider host model api stream request fault status started"
    " ended outcome timeouts sdk_retry",
    "_model.events.Call": "result error value attempts duration started ended cancelled_at",
    "_model.events.ToolRun": "name arguments fault started ended outcome value error",
    "_reports.reach.HandlerReach": "file line reached clause",
    "_reports.reach.StageReach": "file line model callers through",
    "_reports.reach.ToolReach": "name called reason",
    "_model.errors.Finding": "rule level message attempts expected observed fix",
    "_model.faults.Fault": "kind severity resend times retry_after",
    "_model.messages.Message": "role content tool_calls tool_call_id",
    "_model.messages.Request": "provider host api model stream messages tools body",
}


def signature(name, function):
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name not in ("self", "harness")]
    return f"{name}{inspect.Signature(bare)}"


def members(cls):
    fields = (
        [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    )
    for name in sorted({*fields, *vars(cls)}):
        if not name.startswith("_"):
            member, path = getattr(cls, name, None), f"{cls.__name__}.{name}"
            yield signature(path, member) if inspect.isfunction(member) else path


def flags(parser, prefix):
    for action in parser._actions:
        yield from (f"{prefix} {flag}" for flag in action.option_strings if flag.startswith("--"))
        if isinstance(action, argparse._SubParsersAction):
            for name, command in action.choices.items():
                yield from flags(command, f"{prefix} {name}")


class Options:
    def __init__(self):
        self.seen = []

    def getgroup(self, *args):
        return self

    def addoption(self, name, **options):
        self.seen.append(f"pytest {name}")

    def addini(self, name, *args, **options):
        self.seen.append(f"ini {name}")


def public_api():
    yield from (f"pytest_llmfault.{name}" for name in pytest_llmfault.__all__)
    yield signature("LLMFault", LLMFault)
    yield signature("ToolCall", pytest_llmfault.ToolCall)
    for cls in (LLMFault, History, Metrics, Coverage, pytest_llmfault.Reach, Served):
        yield from members(cls)
    yield from (line for line in members(Clock) if line.startswith(("Clock.now", "Clock.advance")))
    yield from (signature(f"faults.{kind}", getattr(faults, kind)) for kind in KINDS)
    yield from (f"{fault.kind}: {fault.severity}, {fault.resend}" for fault in plain_faults())
    for module in (apps, specs, strategies):
        for name in module.__all__:
            yield signature(f"{module.__name__.split('.')[-1]}.{name}", getattr(module, name))
    yield from (f"rule {rule.id}: {rule.level}" for rule in all_rules().values())
    options = Options()
    configuration.pytest_addoption(options)
    yield from options.seen
    yield from flags(build_parser(), "llmfault")


def test_the_api_is_as_pinned():
    assert sorted(public_api()) == PINNED.read_text().splitlines()


@pytest.mark.parametrize("path", READ_ONLY)
def test_values_keep_their_attributes(path):
    cls = pkgutil.resolve_name(f"pytest_llmfault.{path}")
    assert [
        name
        for name in READ_ONLY[path].split()
        if name not in dir(cls) and name not in cls.__dataclass_fields__
    ] == []


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted(public_api())))
