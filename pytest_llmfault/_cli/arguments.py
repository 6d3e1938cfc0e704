"""The arguments of every subcommand."""

import argparse
import ast
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from pytest_llmfault import faults  # noqa: F401  (fills the catalogue)
from pytest_llmfault._cli.audit_options import OPTIONS
from pytest_llmfault._model.catalogue import KINDS, as_fault
from pytest_llmfault._model.faults import Fault
from pytest_llmfault._model.validation import check_choice
from pytest_llmfault._safety.text import plain


class _SafeParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(plain(message))  # It may quote a key, or a terminal's control codes.


def build_parser() -> argparse.ArgumentParser:
    parser = _SafeParser(
        prog="llmfault",
        description="Fault injection for code that calls LLMs.",
        epilog="Exit status: 0 when clean, 1 on findings, 2 if the command could not do its work.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, configure in COMMANDS.items():
        about = configure.__doc__
        configure(commands.add_parser(name, help=about, description=about, allow_abbrev=False))
    return parser


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version  # This loads more slowly than all the rest.

        print(f"llmfault {version('pytest-llmfault')}")
        parser.exit()


def _audit(parser: argparse.ArgumentParser) -> None:
    """Show what an application does under every fault."""
    parser.usage = "%(prog)s [OPTIONS] [MODULE:NAME | -- COMMAND...]"
    parser.add_argument(
        "subject",
        nargs="?",
        metavar="MODULE:NAME",
        help="a function, a method, a web application, or a factory of one, as in app:ask",
    )
    parser.epilog = (
        "With no subject, it runs the [[tool.llmfault.audit]] tables of pyproject.toml, whose keys "
        "are these options. If there are none, it lists the project's likely subjects."
    )
    # An option that is not given stays None, so that a table may supply it.
    for option in OPTIONS:
        if option.metavar is None:
            parser.add_argument(
                f"--{option.name}", action="store_true", default=None, help=option.help
            )
            continue
        parser.add_argument(
            f"--{option.name}",
            action="append" if option.repeats else "store",
            type=_explaining(option.read),
            metavar=option.metavar,
            help=f"{option.help}; repeat it for more" if option.repeats else option.help,
        )


def _explaining(read: Callable[[str], object]) -> Callable[[str], object]:
    """argparse shows the message of an ArgumentTypeError, but not that of a ValueError."""

    def checked(text: str) -> object:
        try:
            return read(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return checked


def _serve(parser: argparse.ArgumentParser) -> None:
    """Put the simulated provider behind a socket, until Ctrl-C."""
    parser.add_argument(
        "--fault",
        action="append",
        default=[],
        type=parse_fault,
        help="the next request's fault: a name from `llmfault faults`, or a call such as "
        "'rate_limit(retry_after=2, times=3)'; repeat it to make a script",
    )
    parser.add_argument("--target", help="what the faults hit: provider, provider/model or */model")
    parser.add_argument("--cassette", type=Path, metavar="FILE", help="replay healthy replies")
    parser.add_argument("--host", default="127.0.0.1", help="where to bind (default: %(default)s)")
    parser.add_argument("--port", type=_port, default=0, help="(default: any free port)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the history there on exit")


def _faults(parser: argparse.ArgumentParser) -> None:
    """List the kinds of fault."""
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help="list only these: kinds, severities (transient, degraded, permanent) or resend "
        "values (expected, allowed, wrong)",
    )


# The docstring of each function is the command's help.
COMMANDS = {"audit": _audit, "serve": _serve, "faults": _faults}


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} must be a number from 0 to 65535.")
    return int(text)


def parse_fault(text: str) -> Fault:
    """Reads a kind's name, or a call with literal arguments as `repr` writes it."""
    try:
        return _parse(text.strip().removeprefix("faults."))
    except (ValueError, TypeError) as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _parse(text: str) -> Fault:
    if "(" not in text:
        return as_fault(text)
    kind = text.partition("(")[0].strip()
    check_choice("fault", kind, KINDS)
    try:
        call = ast.parse(text, mode="eval").body
        if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name):
            raise SyntaxError
        args = [ast.literal_eval(node) for node in call.args]
        kwargs = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise ValueError(
            f"Cannot read {text!r}. Write one fault with literal arguments, such as "
            "'rate_limit(retry_after=2, times=3)'."
        ) from None
    for name in kwargs:
        check_choice(f"argument of {kind}", name, inspect.signature(KINDS[kind]).parameters)
    return KINDS[kind](*args, **kwargs)
