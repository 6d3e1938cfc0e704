"""Reads a project's Python files, and picks those whose imports lead to a model's library.

Parsing is slow, so the imports are found with a regular expression.
"""

import codecs
import os
import re
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

_MOST_FILES = 5_000
_MOST_BYTES = 1_000_000  # A larger file is data.
_SKIPPED = re.compile(
    r"\..*|__pycache__|(site|dist)-packages|node_modules|build|dist|tests?|migrations|.*\.egg-info"
)
_MARKS_OF_AN_ENVIRONMENT = {"pyvenv.cfg", "conda-meta"}
_TEST = re.compile(r"test_.*|.*_test\.py|conftest\.py")
_IMPORT = re.compile(
    rb"^[ \t]*(?:from[ \t]+([\w.]+)[ \t]+import[ \t]*(\([^)]*|.*)|import[ \t]+(.*))", re.MULTILINE
)
_MODEL_LIBRARY = re.compile(
    r"(^|\.)(openai|anthropic|genai|generativeai|vertexai|cohere|mistralai|groq|ollama|together"
    r"|litellm|langchain\w*|langgraph|llama_index|pydantic_ai|instructor|dspy|crewai|autogen\w*"
    r"|smolagents|haystack|semantic_kernel|agno|azure\.ai)(\.|$)|^agents(\.|$)"
)
# Some programs use a plain HTTP client, or AWS's client for all of its services.
MODEL_ADDRESS = re.compile(rb"/chat/completions|/v1/messages|/v1/responses|bedrock-runtime")


@dataclass(eq=False)
class SourceFile:
    path: Path  # from the project's folder
    source: bytes
    imports: list["SourceFile"] = field(default_factory=list)
    uses_a_model_library: bool = False

    @property
    def module(self) -> str:
        return ".".join(_dotted(self)).removeprefix("src.")


def read_tree(root: Path) -> tuple[list[SourceFile], bool]:
    """The files, the nearest first, and whether those are all."""
    files: list[SourceFile] = []
    folders = deque([Path()])
    while folders:
        folder = folders.popleft()
        try:
            entries = {entry.name: entry for entry in os.scandir(root / folder)}
        except OSError:
            continue
        if folder.parts and entries.keys() & _MARKS_OF_AN_ENVIRONMENT:
            continue
        for name, entry in sorted(entries.items()):
            if entry.is_dir(follow_symlinks=False) and not _SKIPPED.fullmatch(name):
                folders.append(folder / name)
            elif name.endswith(".py") and not _TEST.fullmatch(name):
                if len(files) == _MOST_FILES:
                    return files, False
                with suppress(OSError):
                    if entry.is_file() and entry.stat().st_size <= _MOST_BYTES:
                        source = Path(entry).read_bytes().removeprefix(codecs.BOM_UTF8)
                        files.append(SourceFile(folder / name, source))
    return files, True


def near_a_model(files: Sequence[SourceFile]) -> list[SourceFile]:
    """Those that import a model's library, themselves or through other files of the project."""
    by_name: defaultdict[str, list[SourceFile]] = defaultdict(list)
    for file in files:
        # Any folder above it may be on the path, and a package may lack an `__init__.py`.
        parts = _dotted(file)
        for start in range(len(parts)):
            by_name[".".join(parts[start:])].append(file)
    importers: defaultdict[SourceFile, list[SourceFile]] = defaultdict(list)
    for file in files:
        file.uses_a_model_library = bool(MODEL_ADDRESS.search(file.source))
        for name in _imported_names(file):
            found = [each for each in by_name.get(name, ()) if each is not file]
            file.imports += found
            for each in found:
                importers[each].append(file)
            file.uses_a_model_library |= not found and bool(_MODEL_LIBRARY.search(name))
    pending = [file for file in files if file.uses_a_model_library]
    near = set(pending)
    while pending:
        new = set(importers[pending.pop()]) - near
        near |= new
        pending += new
    # Django's application imports its views only by the name of its settings.
    return [file for file in files if file in near or (near and file.path.stem in ("asgi", "wsgi"))]


def _dotted(file: SourceFile) -> tuple[str, ...]:
    parts = file.path.with_suffix("").parts
    return parts[:-1] if parts[-1] == "__init__" else parts


def _imported_names(file: SourceFile) -> Iterator[str]:
    for module, members, modules in _IMPORT.findall(file.source):
        listed = (members or modules).decode(errors="replace").split(",")
        names = [found[0] for each in listed if (found := re.search(r"[\w.]+", each))]
        if not module:
            yield from names
            continue
        base = module.decode()
        if dots := len(base) - len(base.lstrip(".")):
            above = file.path.parts[:-dots]
            base = ".".join(filter(None, [*above, base[dots:]]))
        yield base
        yield from (f"{base}.{name}".lstrip(".") for name in names)
