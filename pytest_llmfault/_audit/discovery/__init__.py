"""Finds a project's likely subjects by reading its source. None of its code is run."""

import itertools
import json
import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path

from pytest_llmfault._audit.discovery.definitions import DefinedName, entry_points
from pytest_llmfault._audit.discovery.files import SourceFile, near_a_model, read_tree
from pytest_llmfault._subjects.inputs import PROMPT

_MOST_OF_A_KIND = 8
_MOST_PARSED_BYTES = 4_000_000
_TITLES = {
    "web": "Web applications",
    "graph": "Graphs",
    "command": "Commands",
    "script": "Scripts",
    "function": "Functions",
}


def listing(root: Path, console_scripts: Mapping[str, str]) -> Iterator[str]:
    files, is_whole = read_tree(root)
    near = near_a_model(files)
    sizes = itertools.accumulate(len(file.source) for file in near)
    parsed = [file for file, size in zip(near, sizes, strict=True) if size <= _MOST_PARSED_BYTES]
    commands: dict[str, list[str]] = {kind: [] for kind in _TITLES}
    for definition in entry_points(parsed):
        commands[definition.kind].append(_arguments_for(definition))
    for name, target in console_scripts.items():
        module = target.partition(":")[0].strip()
        if any(f".{file.module}".endswith(f".{module}") for file in near):
            commands["command"].append(f"-- {shlex.quote(name)}")
    if any(commands.values()):
        yield "These seem to ask a model. Pick one, and add the arguments that it needs:"
    else:
        yield "Nothing in this folder seems to ask a model. Name the subject, as in:"
        yield from ("", "  llmfault audit app:ask", "  llmfault audit -- python app.py")
    for kind, found in commands.items():
        if found:
            yield from ("", _TITLES[kind])
            yield from (f"  llmfault audit {each}" for each in found[:_MOST_OF_A_KIND])
        if len(found) > _MOST_OF_A_KIND:
            yield f"  and {len(found) - _MOST_OF_A_KIND} more"
    if not is_whole or len(parsed) < len(near):
        yield from ("", "The project is large, so its deepest folders were not read.")
    yield from ("", "A [[tool.llmfault.audit]] table in pyproject.toml keeps a subject's options.")


def _arguments_for(definition: DefinedName) -> str:
    file = definition.file
    if definition.kind == "script":
        return f"-- python {_as_script(file)}"
    is_importable = all(part.isidentifier() for part in file.module.split("."))
    module = file.module if is_importable else file.path.as_posix()
    subject = shlex.quote(f"{module}:{definition.name}")
    if definition.kind == "graph":
        return f"{subject}.ainvoke --args {shlex.quote(json.dumps([definition.graph_input]))}"
    if definition.kind == "function" and len(definition.parameters) > 1:
        example = dict.fromkeys(definition.parameters, "...") | {definition.parameters[0]: PROMPT}
        return f"{subject} --args {shlex.quote(json.dumps(example))}"
    return subject


def _as_script(file: SourceFile) -> str:
    has_relative_imports = re.search(rb"^from \.", file.source, re.MULTILINE)
    if "." in file.module and (file.path.stem == "__main__" or has_relative_imports):
        return f"-m {shlex.quote(file.module.removesuffix('.__main__'))}"
    return shlex.quote(file.path.as_posix())
