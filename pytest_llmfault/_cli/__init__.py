"""The `llmfault` command. Each subcommand is a module with `run(arguments) -> Exit`."""

import importlib
import os
import sys
from collections.abc import Sequence

from pytest_llmfault._cli.arguments import COMMANDS, build_parser
from pytest_llmfault._cli.console import Exit, UsageError
from pytest_llmfault._model.validation import unknown


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and returns the exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    parser = build_parser()
    if words and not words[0].startswith("-") and words[0] not in COMMANDS:
        parser.error(unknown("command", words[0], COMMANDS))
    arguments = parser.parse_args(words)
    if arguments.command is None:
        parser.print_help(sys.stderr)
        return Exit.USAGE
    try:
        # Only the chosen command is imported, because the harness is slow to load.
        status: Exit = importlib.import_module(f"{__name__}.{arguments.command}").run(arguments)
        sys.stdout.flush()
    except UsageError as error:
        print(f"llmfault {arguments.command}: error: {error}", file=sys.stderr)
        return Exit.USAGE
    except KeyboardInterrupt:
        return Exit.INTERRUPTED
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would complain again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return Exit.BROKEN_PIPE
    return status
