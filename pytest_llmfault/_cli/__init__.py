"""The `llmfault` command. Each subcommand is a module with `run(arguments) -> Exit`."""

import importlib
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import TextIO

from pytest_llmfault._cli.arguments import COMMANDS, build_parser
from pytest_llmfault._cli.console import Exit, InternalError, UsageError
from pytest_llmfault._model.validation import unknown
from pytest_llmfault._safety.text import plain


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and returns the exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    parser = build_parser()
    if words and not words[0].startswith("-") and words[0] not in COMMANDS:
        parser.error(unknown("command", words[0], COMMANDS))
    # What follows `audit ... --` is the command to audit, with options of its own.
    end = words.index("--") if words[:1] == ["audit"] and "--" in words else len(words)
    arguments = parser.parse_args(words[:end])
    arguments.argv = words[end + 1 :]
    if arguments.command is None:
        parser.print_help(sys.stderr)
        return Exit.USAGE
    try:
        # Only the chosen command is imported, because the harness is slow to load.
        status: Exit = importlib.import_module(f"{__name__}.{arguments.command}").run(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt as interrupt:
        from pytest_llmfault._workspace import Terminated

        _drop_unwritten(sys.stdout)  # This writes a partial report, if it can.
        return Exit.TERMINATED if isinstance(interrupt, Terminated) else Exit.INTERRUPTED
    except BrokenPipeError:  # The program that read our output has exited, as `head` does.
        _drop_unwritten(sys.stdout)
        return Exit.BROKEN_PIPE
    except (UsageError, InternalError) as error:
        return _fail(arguments.command, str(error))
    except OSError as error:  # such as a full disk
        _drop_unwritten(sys.stdout)
        where = f": {error.filename}" if error.filename else ""
        return _fail(arguments.command, plain(f"{error.strerror or error}{where}."))
    return status


def _fail(command: str, message: str) -> Exit:
    with suppress(OSError):
        print(f"llmfault {command}: error: {message}", file=sys.stderr)
    _drop_unwritten(sys.stderr)
    return Exit.USAGE


def _drop_unwritten(stream: TextIO) -> None:
    """Discards output that cannot be written.

    Otherwise Python would try again as it exits, and then print an error and change the exit
    status.
    """
    try:
        stream.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
