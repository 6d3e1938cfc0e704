"""Lays out the Python that we print for users to paste: tests, calls and markers."""

import ast
import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from textwrap import indent, wrap
from typing import NamedTuple

from pytest_llmfault._model.plans import Script
from pytest_llmfault._safety.text import plain
from pytest_llmfault._safety.urls import HIDDEN, hide_in_urls

# These widths leave room for the indentation of the test and of the report around it.
_STATEMENT_WIDTH, _ARGUMENT_WIDTH, _MARKER_WIDTH = 84, 88, 96


class Import(NamedTuple):
    module: str
    name: str = ""  # This is empty for `import module`.


@dataclass(frozen=True)
class PrintedTest:
    imports: frozenset[Import]
    header: str
    body: Sequence[str]

    @property
    def function(self) -> str:
        whole = f"{self.header}\n{block(self.body)}"
        # `llmfault.service` understands the tags, so its URL works without its secret.
        lines = [plain(line) for line in hide_in_urls(whole, tag=True).split("\n")]
        if "".join(lines).count(HIDDEN) > whole.count(HIDDEN):
            lines.append(
                f"    # {HIDDEN} hides what may be a secret. Only a service's URL works without it."
            )
        return "\n".join(lines)

    def importing_inside(self) -> "PrintedTest":
        """Imports the application in the test's body, where the dummy keys are set."""
        outside = {*sys.stdlib_module_names, "pytest", "pytest_llmfault"}
        late = {each for each in self.imports if each.module.partition(".")[0] not in outside}
        return PrintedTest(self.imports - late, self.header, [*import_lines(late), *self.body])

    def __str__(self) -> str:
        return "\n".join([*import_lines(self.imports), "", self.function])


def import_lines(imports: Iterable[Import]) -> Iterator[str]:
    """Yields one statement for each module."""
    ordered = sorted(set(imports), key=lambda each: (bool(each.name), each))
    for (module, is_from), group in itertools.groupby(ordered, lambda i: (i.module, bool(i.name))):
        names = ", ".join(each.name for each in group)
        yield plain(f"from {module} import {names}" if is_from else f"import {module}")


def block(lines: Iterable[str]) -> str:
    return indent("\n".join(lines), "    ")


def call(function: str, arguments: Sequence[str], width: int = _STATEMENT_WIDTH) -> str:
    line = f"{function}({', '.join(arguments)})"
    if len(line) <= width:
        return line
    return f"{function}(\n{block(f'{argument},' for argument in arguments)}\n)"


def argument(source: str) -> str:
    """Lays out a spec as an argument. If it is long, each keyword gets a line of its own."""
    if len(source) < _ARGUMENT_WIDTH:
        return f"{source},"
    node = ast.parse(source, mode="eval").body
    assert isinstance(node, ast.Call)
    lines = [", ".join(map(ast.unparse, node.args))] if node.args else []
    for keyword in node.keywords:
        text = ast.unparse(keyword)
        if keyword.arg in ("on", "waits"):  # Only these are sure to hold no string with a space.
            text = "\n".join(wrap(f"{text},", _ARGUMENT_WIDTH - 4, subsequent_indent="    "))[:-1]
        lines.append(text)
    return call(ast.unparse(node.func), lines, width=0) + ","


def markers(scripts: Sequence[Script], keywords: Mapping[str, object]) -> str:
    """Writes the `llm_faults` markers that inject these scripts. The first takes the keywords."""
    lines = []
    for script in scripts or [Script(())]:
        target = {"target": script.target} if script.target else {}
        written = [*map(repr, script.faults)]
        written += (f"{name}={value!r}" for name, value in {**target, **keywords}.items())
        lines.append(call("@pytest.mark.llm_faults", written, _MARKER_WIDTH))
        keywords = {}
    return "\n".join(lines)
