"""The arguments of every subcommand."""

import argparse
import ast
import inspect
import json
import math
from contextlib import suppress
from pathlib import Path

from pytest_llmfault import faults  # noqa: F401  (fills the catalogue)
from pytest_llmfault._model.catalogue import KINDS, as_fault, selectors
from pytest_llmfault._model.faults import Fault
from pytest_llmfault._model.findings import IMPACTS
from pytest_llmfault._model.owners import check_package
from pytest_llmfault._model.validation import RECORD_MODES, as_percent, check_choice
from pytest_llmfault._simulation.project import host_mapping


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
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
    parser.add_argument(
        "--args",
        type=_call_arguments,
        metavar="JSON",
        help="the function's arguments: a list, or an object of keywords, with {prompt} in a text",
    )
    parser.add_argument(
        "--route", metavar="ROUTE", help="the request to a web application, as in 'POST /chat'"
    )
    parser.add_argument("--body", type=_body, help="that request's body, as JSON or plain text")
    parser.add_argument(
        "--header",
        action="append",
        default=[],
        type=_header,
        metavar="'NAME: VALUE'",
        help="a header of that request; repeat it for more",
    )
    parser.add_argument("--stdin", metavar="TEXT", help="the command's standard input")
    parser.add_argument(
        "--env",
        action="append",
        default=[],
        type=_variable,
        metavar="NAME=VALUE",
        help="set a variable before the application is imported; repeat it for more",
    )
    parser.add_argument(
        "--own",
        action="append",
        default=[],
        type=_package,
        metavar="PACKAGE",
        help="treat this installed package as your own code; repeat it for more",
    )
    parser.add_argument(
        "--cassette", type=Path, metavar="FILE", help="take healthy replies from this recording"
    )
    parser.add_argument(
        "--record",
        choices=RECORD_MODES,
        metavar="MODE",
        help="record one real call in the cassette: once, new_episodes or all (default: none)",
    )
    parser.add_argument(
        "--prompt",
        action="append",
        default=[],
        metavar="TEXT",
        help="ask this, in place of the built-in prompts; repeat it for more",
    )
    parser.add_argument(
        "--reply", metavar="TEXT", help="the healthy reply, if it must have a certain form"
    )
    for option, what in ("--answer", "the text that the user sees"), ("--tier", "the tier"):
        parser.add_argument(
            option,
            metavar="FIELD",
            help=f"where a result holds {what}: a path such as a.0.b, or a MODULE:FUNCTION",
        )
    parser.add_argument(
        "--policy",
        action="store_true",
        help="also infer its retries, timeouts, breakers and fallbacks, and print them as a test",
    )
    parser.add_argument(
        "--budget",
        type=_seconds,
        metavar="SECONDS",
        help="stop searching after this much real time, and report what was found and not tried",
    )
    parser.add_argument(
        "--exhaustive",
        action="store_true",
        help="skip no scenario as being like another, and put no bound on the requests",
    )
    parser.add_argument(
        "--only",
        action="extend",
        default=[],
        type=_kinds,
        metavar="KINDS",
        help="try just these kinds of fault, severities or resend values, as in permanent,hang",
    )
    parser.add_argument(
        "--fail-on",
        choices=IMPACTS,
        metavar="IMPACT",
        help="exit 1 only for findings of this impact or worse: high, medium or low "
        "(default: for every error)",
    )
    parser.add_argument(
        "--min-reach",
        type=_percent,
        metavar="PERCENT",
        help="exit 1 if a smaller share of the application's error handlers was reached",
    )
    parser.add_argument(
        "--map-host",
        action="append",
        default=[],
        type=_host,
        metavar="HOST=PROVIDER",
        help="treat a gateway's host, or host:port, as a provider's; repeat it for more",
    )
    parser.add_argument(
        "--allow-host",
        action="append",
        default=[],
        metavar="HOST",
        help="let the application really connect to this host, glob, localhost:PORT or Unix socket;"
        " repeat it for more",
    )
    parser.add_argument(
        "--allow-subprocess",
        action="store_true",
        help="let it start programs, even where their changes to your files cannot be undone",
    )
    parser.add_argument(
        "--workers",
        type=_count,
        metavar="N",
        help="play so many scenarios side by side (default: one for each core, where that is safe)",
    )
    parser.add_argument(
        "--serve",
        action="store_true",
        help="audit through a socket, in real time, for a subprocess or an HTTP stack of its own",
    )
    parser.add_argument(
        "--ignore", action="append", default=[], metavar="RULE", help="skip a rule; repeatable"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the report there as JSON")
    parser.add_argument("--html", type=Path, metavar="FILE", help="and as a page, with timelines")
    parser.add_argument(
        "--markdown",
        type=Path,
        metavar="FILE",
        help="and as a summary for a job's page or a comment",
    )
    parser.add_argument(
        "--baseline", type=Path, metavar="FILE", help="accept the findings that FILE lists"
    )
    parser.add_argument(
        "--update-baseline", action="store_true", help="accept all findings, and write them there"
    )


def _json(text: str) -> object:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise argparse.ArgumentTypeError(f"this is not valid JSON: {error}") from None
    except RecursionError:
        raise argparse.ArgumentTypeError("this JSON is nested too deeply") from None


def _call_arguments(text: str) -> object:
    if not isinstance(value := _json(text), list | dict):
        raise argparse.ArgumentTypeError(
            'write a JSON list or an object of keywords, as in ["{prompt}", 3]'
        )
    return value


def _body(text: str) -> object:
    is_json = text.lstrip().startswith(("{", "[")) and not text.lstrip().startswith("{prompt}")
    return _json(text) if is_json else text


def _header(text: str) -> tuple[str, str]:
    """The text is not repeated in the error, since it may hold a secret."""
    name, colon, value = text.partition(":")
    if not colon or len(name.split()) != 1:
        raise argparse.ArgumentTypeError("write 'NAME: VALUE', as in 'X-User: 1'")
    return name.strip(), value.strip()


def _variable(text: str) -> tuple[str, str]:
    """The text is not repeated in the error, since it may hold a secret."""
    name, equals, value = text.partition("=")
    if not equals or name.split() != [name] or "\0" in text:
        raise argparse.ArgumentTypeError("write NAME=VALUE, as in MODEL=gpt-4o")
    return name, value


def _package(text: str) -> str:
    try:
        return check_package(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")


def _kinds(text: str) -> tuple[str, ...]:
    try:
        return selectors(name.strip() for name in text.split(","))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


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


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def _host(text: str) -> tuple[str, str]:
    if (mapping := host_mapping(text)) is None:
        raise argparse.ArgumentTypeError(
            f"{text!r} must read HOST=PROVIDER, as in llm.example.com=openai."
        )
    return mapping


def _percent(text: str) -> float:
    try:
        return as_percent(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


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
