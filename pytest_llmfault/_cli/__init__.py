"""The `llmfault` command.

Each subcommand is a module whose docstring is its help, with `configure(parser)` and
`run(arguments) -> Exit`. All are imported at start-up, so they import the harness inside `run`.
"""

import argparse
import os
import sys
from collections.abc import Sequence

from pytest_llmfault._cli import audit, faults, serve
from pytest_llmfault._cli.outcome import Exit, UsageError
from pytest_llmfault._model.validation import unknown

_COMMANDS = {"audit": audit, "serve": serve, "faults": faults}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and returns the exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    parser = _parser()
    if words and not words[0].startswith("-") and words[0] not in _COMMANDS:
        parser.error(unknown("command", words[0], _COMMANDS))
    arguments = parser.parse_args(words)
    if arguments.command is None:
        parser.print_help(sys.stderr)
        return Exit.USAGE
    try:
        status: Exit = _COMMANDS[arguments.command].run(arguments)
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


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="llmfault",
        description="Fault injection for code that calls LLMs.",
        epilog="Exit status: 0 when clean, 1 on findings, 2 on bad usage.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, module in _COMMANDS.items():
        about = module.__doc__
        module.configure(
            commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        )
    return parser


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version  # slower to load than all the rest

        print(f"llmfault {version('pytest-llmfault')}")
        parser.exit()
