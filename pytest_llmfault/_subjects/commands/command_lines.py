"""Reads a command line, to tell whether it starts Python in this environment, and how."""

import getopt
import os
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Literal

# The interpreter's options that a fork can follow. Any other needs an interpreter of its own.
_OPTIONS = "BPquW:c:m:"
# pip writes this in place of a shebang that would be too long, or would hold a space.
_SHELL_LAUNCHER = re.compile(r"#!/bin/sh\n'''exec' (.+) \"\$0\" \"\$@\"\n")


class NoSuchCommand(ValueError):
    pass


@dataclass(frozen=True)
class PythonLine:
    """What a command line tells the interpreter."""

    kind: Literal["script", "module", "code"]
    target: str  # the script's path, the module's name, or the code
    arguments: tuple[str, ...]
    options: tuple[tuple[str, str], ...]  # each with its value, as in ("-W", "error")

    def has_option(self, option: str) -> bool:
        return any(name == option for name, _ in self.options)

    @property
    def main_module(self) -> str | None:
        """The module that is run, or whose function a console script calls."""
        if self.kind == "module":
            return self.target
        folder, name = os.path.split(os.path.realpath(self.target))
        if self.kind == "script" and folder == os.path.realpath(_own_folder()):
            scripts = entry_points(group="console_scripts", name=name)
            return next((script.module for script in scripts), None)
        return None


def search_path() -> str:
    """A bare name is first looked for in this environment, as if that were activated."""
    return os.pathsep.join([_own_folder(), *os.get_exec_path()])


def find_program(name: str) -> str:
    if found := shutil.which(name, path=search_path()):
        return found
    if os.path.isfile(name):
        how = f"python {name}" if name.endswith(".py") else "the program that runs it first"
        raise NoSuchCommand(f"{name} cannot be started as it is written. Write {how}.")
    raise NoSuchCommand(f"There is no command {name!r}.")


def python_line(argv: Sequence[str]) -> PythonLine | None:
    """None for a command that is not Python, or that a fork of this process cannot stand in for."""
    program, arguments = find_program(argv[0]), list(argv[1:])
    if not _is_this_python(program):
        interpreter = _interpreter_of(program)
        if not interpreter or not _is_this_python(interpreter[0]):
            return None
        arguments = [*interpreter[1:], program, *arguments]
    # The options end at the script, or with the value of -c or -m.
    for count in range(1, len(arguments) + 1):
        try:
            options, rest = getopt.getopt(arguments[:count], _OPTIONS)
        except getopt.GetoptError:
            continue  # The option is not known, or its value is still to come.
        others = tuple(arguments[count:])
        if rest:
            return None if rest == ["-"] else PythonLine("script", rest[0], others, tuple(options))
        if options and options[-1][0] in ("-c", "-m"):
            option, value = options.pop()
            return PythonLine("code" if option == "-c" else "module", value, others, tuple(options))
    return None


def _own_folder() -> str:
    return os.path.dirname(sys.executable)


def _is_this_python(program: str) -> bool:
    """Every environment links to the same interpreter, so the link's folder matters too."""
    folder = os.path.dirname(os.path.abspath(program))
    return (
        os.path.exists(program)
        and os.path.samefile(program, sys.executable)
        and os.path.samefile(folder, _own_folder())
    )


def _interpreter_of(program: str) -> list[str]:
    """The program and the options that its shebang names. Empty if it has none."""
    try:
        with open(program, "rb") as file:
            head = os.fsdecode(file.read(1024))
        if launcher := _SHELL_LAUNCHER.match(head):
            return shlex.split(launcher[1])
        words = head[2:].partition("\n")[0].split() if head.startswith("#!") else []
        if len(words) > 1 and os.path.basename(words[0]) == "env":
            name, *options = words[2:] if words[1] == "-S" else words[1:]
            return [find_program(name), *options]
    except (OSError, ValueError):
        return []
    return words
