"""Put the simulated provider behind a socket, until Ctrl-C."""

from __future__ import annotations

import argparse
import shlex
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_llmfault._cli.colour import paint
from pytest_llmfault._cli.fault_syntax import parse_fault
from pytest_llmfault._cli.files import check_writable
from pytest_llmfault._cli.outcome import Exit, UsageError
from pytest_llmfault._model.errors import HarnessError
from pytest_llmfault._model.faults import Crash, ToolEffect
from pytest_llmfault._model.targets import Target

if TYPE_CHECKING:
    from pytest_llmfault import LLMFault
    from pytest_llmfault._server import Server

# The variables reach these providers as they are. Any other takes OpenAI's place.
_HAVE_VARIABLES = ("*", "openai", "anthropic", "gemini", "azure")


def configure(parser: argparse.ArgumentParser) -> None:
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


def run(arguments: argparse.Namespace) -> Exit:
    from pytest_llmfault import LLMFault

    _check_files(arguments)
    complaints: list[str] = []
    with ExitStack() as exits:
        llmfault = LLMFault(cassette=arguments.cassette, virtual_time=False)
        try:
            _inject(llmfault, arguments)
            exits.enter_context(llmfault)
        except (ValueError, HarnessError) as error:
            raise UsageError(error) from None
        with _awaiting_signal() as wait, _bind(llmfault, arguments) as server:
            _announce(server, arguments)
            wait()
        try:
            exits.close()
        except Exception as error:  # an unfired fault, or whatever made the server refuse
            # The advice that follows an unfired fault is for a test.
            complaints.append(str(error).partition("\n  If that is as it should be")[0])
    try:
        return _report(llmfault, complaints, arguments.json)
    except OSError as error:
        if error.filename is None:
            raise
        raise UsageError(f"Cannot write {error.filename}: {error.strerror}.") from None


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} must be a number from 0 to 65535.")
    return int(text)


def _check_files(arguments: argparse.Namespace) -> None:
    """Before serving: a history that cannot be written would be lost."""
    cassette, report = arguments.cassette, arguments.json
    if cassette and not cassette.is_file():
        raise UsageError(f"The cassette {cassette} is not a file.")
    if report is None:
        return
    if cassette and report.exists() and report.samefile(cassette):
        raise UsageError(f"--json {report} would overwrite the cassette.")
    check_writable(report)


def _inject(llmfault: LLMFault, arguments: argparse.Namespace) -> None:
    from pytest_llmfault._server.player import CRASH_ADVICE

    for fault in arguments.fault:
        if isinstance(fault.effect, Crash):
            raise UsageError(CRASH_ADVICE)
        if isinstance(fault.effect, ToolEffect):
            raise UsageError(f"{fault!r} is for a tool, and the server runs none.")
    provider = Target.parse(arguments.target).provider
    if "." in provider or ":" in provider:
        raise UsageError(f"--target must name a provider: the server never sees {provider!r}.")
    llmfault.inject(*arguments.fault, target=arguments.target)


def _bind(llmfault: LLMFault, arguments: argparse.Namespace) -> Server:
    from pytest_llmfault._server import Server

    host, port = arguments.host, arguments.port
    if not host:  # which would mean every interface
        raise UsageError("--host is empty.")
    try:
        return Server(llmfault._active.provider, host, port)
    except (OSError, TypeError) as error:
        raise UsageError(f"Cannot listen on {host}, port {port}: {error}") from None


@contextmanager
def _awaiting_signal() -> Iterator[Callable[[], object]]:
    """Yields a wait for SIGINT or SIGTERM, which ends at once if one has come already."""
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    with reader, writer, ExitStack() as undo:
        # A handler alone would not do: the signal may land on one of the server's threads.
        undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer.fileno()))
        for number in signal.SIGINT, signal.SIGTERM:
            undo.callback(signal.signal, number, signal.signal(number, lambda *_: None))
        yield lambda: reader.recv(1)


def _announce(server: Server, arguments: argparse.Namespace) -> None:
    """As a shell script, so that it can be pasted or sourced whole."""
    from pytest_llmfault._server import variables

    if not server.is_loopback:
        warning = paint("Warning:", "yellow", sys.stderr)
        print(
            f"{warning} anyone who can reach {arguments.host} can use this server, and read the "
            "cassette's replies.",
            file=sys.stderr,
        )
    provider = Target.parse(arguments.target).provider
    settings = variables(
        server.url, speaks_openai="openai" if provider in _HAVE_VARIABLES else provider
    )
    lines = [
        paint(f"# Serving on {server.url}", "bold"),
        *(f"export {name}={shlex.quote(value)}" for name, value in settings.items()),
        "# Press Ctrl-C to stop, and to see the history and the findings.",
    ]
    print("\n".join(lines), flush=True)


def _report(llmfault: LLMFault, complaints: list[str], json_file: Path | None) -> Exit:
    from pytest_llmfault import _checks, _reports

    if json_file:
        json_file.write_text(llmfault.history.to_json(), encoding="utf-8")
    record = llmfault._record()
    findings = _checks.judge(record, ()).findings
    print()
    if findings:
        print(_reports.violation_text(findings, record, ""))
    else:
        print(paint("Timeline, in real seconds:", "bold"), llmfault.history.timeline(), sep="\n")
    for complaint in complaints:
        lines = map(_reports.plain, complaint.splitlines())
        print(f"\n{paint('ERROR', 'red')}", "\n".join(lines))
    if record.attempts and not findings and not complaints:
        print(f"\n{paint('No findings.', 'green')}")
    failed = complaints or any(finding.level == "error" for finding in findings)
    return Exit.FINDINGS if failed else Exit.CLEAN
