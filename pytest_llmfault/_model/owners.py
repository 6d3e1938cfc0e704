"""The map from files to their owners: the one answer to "whose code is this?"."""

import filecmp
import os
import re
import sysconfig
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from types import FrameType
from typing import Literal, NamedTuple

Role = Literal[
    "application",
    "test",  # a module of the user's that pytest has loaded as a test or a conftest
    "sdk",  # a provider's own client, such as openai
    "retrier",  # a library that only repeats what it is given, such as tenacity
    "plumbing",  # a library that only passes calls on, such as httpx or pytest
    "library",  # any other installed package, such as langchain
    "standard library",
    "ours",  # this package
    "generated",  # code with no file, such as the `__init__` of a dataclass
]

_SDKS = frozenset(
    {
        *("aiobotocore", "anthropic", "azure.ai", "azure.core", "boto3", "botocore", "cohere"),
        *("google.api_core", "google.genai", "groq", "huggingface_hub", "mistralai", "ollama"),
        *("openai", "together"),
    }
)
# Stainless and Speakeasy generate most providers' SDKs, each with a file of this name.
_SIGNS_OF_AN_SDK = ("_base_client.py", "basesdk.py")
# Their loops do as they were told, so the line to mend is where they were set up.
_RETRIERS = frozenset({"backoff", "retry", "retrying", "stamina", "tenacity"})
_PLUMBING = frozenset(
    {
        *("_pytest", "hypothesis", "pluggy", "pytest", "pytest_asyncio", "xdist", "execnet"),
        *("aiohttp", "httpcore", "httpcore2", "httpx", "httpx2", "httpx_aiohttp", "httpx_sse"),
        *("requests", "responses", "respx", "urllib3", "vcr", "fastapi", "starlette"),
        *("anyio", "gevent", "nest_asyncio", "outcome", "trio", "uvloop"),
        *("decorator", "opentelemetry", "pybreaker", "pydantic", "typing_extensions", "wrapt"),
    }
)
_NAMESPACES = ("azure", "google")
_OUR_PACKAGE = __name__.partition(".")[0]
_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_LIBRARY = (sysconfig.get_path("stdlib") + os.sep, "<frozen")
_SCRIPTS = sysconfig.get_path("scripts") + os.sep
_INSTALLED = re.compile(r"(.*(?:site|dist)-packages)[/\\](.*)")


class Owner(NamedTuple):
    """Whose a file is."""

    role: Role
    file: str  # for an installed copy of the application, its source in the project
    package: str = ""  # the name under which a library is imported
    short_name: str = ""  # a library's file as it is on every machine, such as "openai/_client.py"

    @property
    def is_the_users(self) -> bool:
        return self.role in ("application", "test")


@dataclass(frozen=True)
class Owners:
    """Tells whose code a file is, from the point of view of one project."""

    root: str | None = None  # the project's folder, which holds the source of what it installs

    def of(self, file: str) -> Owner:
        """A test's file counts as the application's here. Only `of_frame` tells the two apart."""
        return _owner_of(file, self.root)

    def of_frame(self, frame: FrameType) -> Owner:
        owner = self.of(frame.f_code.co_filename)
        # pytest leaves this name in each module whose assertions it has rewritten.
        if owner.role == "application" and "@pytest_ar" in frame.f_globals:
            return owner._replace(role="test")
        return owner


@lru_cache(maxsize=8192)
def _owner_of(file: str, root: str | None) -> Owner:
    if file.startswith(_OUR_FOLDER):
        return Owner("ours", file, _OUR_PACKAGE)
    # This comes before the standard library, whose folder may hold the installed packages.
    if installed := _INSTALLED.match(file):
        folder, relative = installed.groups()
        if source := _source_in_project(file, relative, root):
            return Owner("application", source)
        return _library(file, folder, relative)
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
    parts = parts[: 2 if parts[0] in _NAMESPACES else 1]
    package = ".".join(parts)
    role = _role_of_package(package, os.path.join(folder, *parts))
    return Owner(role, file, package, relative.replace("\\", "/"))


def _role_of_package(package: str, folder: str) -> Role:
    if package in _PLUMBING:
        return "plumbing"
    if package in _RETRIERS:
        return "retrier"
    is_generated = any(os.path.exists(os.path.join(folder, sign)) for sign in _SIGNS_OF_AN_SDK)
    return "sdk" if package in _SDKS or is_generated else "library"
