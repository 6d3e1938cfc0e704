"""The map from files to their owners: the one answer to "whose code is this?".

A library is what an installer has copied into `site-packages`. A package that is installed as
editable is a checkout that the user works on, so it is the application's wherever it lies.
So is an installed package that the user has claimed, as with `--own`.
"""

import filecmp
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from importlib.util import find_spec
from pathlib import PurePath
from types import FrameType, ModuleType
from typing import Literal, NamedTuple

from pytest_llmfault._model.libraries import GENERATED_SDK_FILES, LIBRARIES, NAMESPACES

Role = Literal[
    "application",
    "test",  # the user's tests, with their conftest files and helpers
    "sdk",  # a provider's own client, such as openai
    "retrier",  # a library that only repeats what it is given, such as tenacity
    "plumbing",  # a library that only passes calls on, such as httpx or pytest
    "library",  # any other installed package, such as langchain
    "standard library",
    "ours",  # this package
    "generated",  # code with no file, such as the `__init__` of a dataclass
]

# pytest leaves this name in each module and function whose assertions it has rewritten.
REWRITTEN = "@pytest_ar"

_OUR_PACKAGE = __name__.partition(".")[0]
_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
# A symbolic link can make the first two folders differ.
_STANDARD_LIBRARY = (
    sysconfig.get_path("stdlib") + os.sep,
    os.path.dirname(os.__file__) + os.sep,
    "<frozen",
)
_SCRIPTS = sysconfig.get_path("scripts") + os.sep
_INSTALLED = re.compile(r"(.*(?:site|dist)-packages)[/\\](.*)")

_claimed: list[str] = []  # the installed packages that are the user's, by their dotted names


@contextmanager
def owning(packages: Iterable[str]) -> Iterator[None]:
    """Meanwhile these installed packages are the user's. It also ends claims that were added."""
    before = list(_claimed)
    _claimed.extend(packages)
    try:
        yield
    finally:
        _claimed[:] = before


def claim_package_of(module: str) -> None:
    """Makes the package of a subject the user's, if it is installed and not a known library."""
    parts = module.split(".")
    spec = None
    with suppress(ValueError):  # A module that was made by hand has no spec.
        spec = find_spec(parts[0])
    if spec is None:
        return
    for path in spec.submodule_search_locations or [spec.origin or ""]:
        owner = Owners().of(os.path.join(path, *parts[1:]))
        if owner.role == "library" and owner.package not in LIBRARIES:
            _claimed.append(owner.package)


def claimed_packages() -> tuple[str, ...]:
    return tuple(dict.fromkeys(_claimed))


def check_package(name: str) -> str:
    """Returns the name, if a package can be imported under it. Nothing is imported."""
    parts = name.split(".")
    if not all(part.isidentifier() for part in parts) or not find_spec(parts[0]):
        raise ValueError(
            f"No package {name!r} is installed. Give the name under which it is imported."
        )
    return name


class Owner(NamedTuple):
    """Whose a file is."""

    role: Role
    file: str  # for an installed copy of the application, its source in the project
    package: str = ""  # the name under which a library is imported
    short_name: str = ""  # an installed file as it is on every machine, as "openai/_client.py"

    @property
    def is_the_users(self) -> bool:
        return self.role in ("application", "test")


@dataclass(frozen=True)
class Owners:
    """Tells whose code a file is, from the point of view of one project."""

    root: str | None = None  # the project's folder, which holds the source of what it installs
    tests: frozenset[str] = frozenset()  # the files and the folders that are known to hold tests
    claimed: tuple[str, ...] = field(default_factory=claimed_packages)

    def of(self, file: str) -> Owner:
        """A test's file that `tests` does not list counts as the application's."""
        owner = _owner_of(file, self.root, self.claimed)
        if self.tests and owner.role == "application" and _is_among(file, self.tests):
            return owner._replace(role="test")
        return owner

    def of_frame(self, frame: FrameType) -> Owner:
        """Unlike `of`, this knows every module that pytest has rewritten to be a test's."""
        owner = self.of(frame.f_code.co_filename)
        if owner.role == "application" and REWRITTEN in frame.f_globals:
            return owner._replace(role="test")
        return owner


def rewritten_files() -> list[str]:
    """The files of the loaded modules whose assertions pytest has rewritten."""
    loaded = (vars(module) for module in list(sys.modules.values()) if type(module) is ModuleType)
    return [names["__file__"] for names in loaded if REWRITTEN in names and "__file__" in names]


@lru_cache(maxsize=8192)
def _is_among(file: str, paths: frozenset[str]) -> bool:
    """Whether the file is one of the paths, or lies beneath one."""
    return file in paths or any(str(folder) in paths for folder in PurePath(file).parents)


@lru_cache(maxsize=8192)
def _owner_of(file: str, root: str | None, claimed: tuple[str, ...]) -> Owner:
    if file.startswith(_OUR_FOLDER):
        return Owner("ours", file, _OUR_PACKAGE)
    # This comes before the standard library, whose folder may hold the installed packages.
    if installed := _INSTALLED.match(file):
        folder, relative = installed.groups()
        if source := _source_in_project(file, relative, root):
            return Owner("application", source)
        library = _library(file, folder, relative)
        module = library.short_name.removesuffix(".py").replace("/", ".")
        if any(f"{module}.".startswith(f"{package}.") for package in claimed):
            return Owner("application", file, short_name=library.short_name)
        return library
    if file.startswith(_STANDARD_LIBRARY):
        return Owner("standard library", file)
    if file.startswith(_SCRIPTS):  # The launcher of a command, such as `pytest`.
        return Owner("plumbing", file)
    if not file or file.startswith("<"):
        return Owner("generated", file)
    return Owner("application", file)


def _source_in_project(file: str, relative: str, root: str | None) -> str | None:
    """What tox or `pip install .` has installed is a copy of a file in the project."""
    if root is None or _INSTALLED.match(root + os.sep):
        return None
    for folder in root, os.path.join(root, "src"):
        source = os.path.join(folder, relative)
        with suppress(OSError):
            if filecmp.cmp(file, source, shallow=False):
                return source
    return None


def _library(file: str, folder: str, relative: str) -> Owner:
    """`relative` is the path of the file below `folder`, from which its package is imported."""
    parts = re.split(r"[/\\]", relative.removesuffix(".py"))
    parts = parts[: 2 if parts[0] in NAMESPACES else 1]
    package = ".".join(parts)
    role = _role_of_package(package, os.path.join(folder, *parts))
    return Owner(role, file, package, relative.replace("\\", "/"))


def _role_of_package(package: str, folder: str) -> Role:
    if package in LIBRARIES:
        return LIBRARIES[package].role
    is_generated = any(os.path.exists(os.path.join(folder, name)) for name in GENERATED_SDK_FILES)
    return "sdk" if is_generated else "library"
