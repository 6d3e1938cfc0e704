"""`llmfault serve`."""

import argparse
import shlex
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from pytest_llmfault import _reports, _specs
from pytest_llmfault._cli.console import Exit, UsageError, paint, writing
from pytest_llmfault._harness.harness import LLMFault, simulation_of
from pytest_llmfault._model.errors import HarnessError
from pytest_llmfault._model.faults import Crash, ToolEffect
from pytest_llmfault._model.targets import Target
from pytest_llmfault._safety.files import check_writable, replace_file
from pytest_llmfault._safety.text import plain_lines
from pytest_llmfault._transports.server import Server, variables
from pytest_llmfault._transports.server.handler import CRASH_ADVICE

# These providers have environment variables of their own. Any other takes OpenAI's place.
_HAVE_VARIABLES = ("*", "openai", "anthropic", "gemini", "azure")


def run(arguments: argparse.Namespace) -> Exit:
    _check_files(arguments)
    complaints: list[str] = []
    with ExitStack() as exits:
        llmfault = LLMFault(cassette=arguments.cassette, virtual_time=False)
        simulation = simulation_of(llmfault)
        simulation.options = replace(simulation.options, advises_test=False)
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
        except Exception as error:  # A fault never fired, or the server refused a request.
            complaints.append(str(error))
    return _report(llmfault, complaints, arguments.json)


def _check_files(arguments: argparse.Namespace) -> None:
    """Runs before serving, because a history that cannot be written would be lost."""
    cassette, report = arguments.cassette, arguments.json
    if cassette and not cassette.is_file():
        raise UsageError(f"The cassette {cassette} is not a file.")
    if report is None:
        return
    if cassette and report.exists() and report.samefile(cassette):
        raise UsageError(f"--json {report} would overwrite the cassette.")
    with writing(report):
        check_writable(report)


def _inject(llmfault: LLMFault, arguments: argparse.Namespace) -> None:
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
    host, port = arguments.host, arguments.port
    if not host:  # An empty host would mean every interface.
        raise UsageError("--host is empty.")
    try:
        return Server(simulation_of(llmfault).provider, host, port)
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
    """Prints the settings as a shell script, so that they can be pasted or sourced whole."""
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
    if json_file:
        with writing(json_file):
            replace_file(json_file, llmfault.history.to_json().encode())
    record = simulation_of(llmfault).provider.record()
    findings = _specs.judge(record, ()).findings
    print()
    if findings:
        print(plain_lines(_reports.violation_text(findings, record, "")))
    else:
        print(paint("Timeline, in real seconds:", "bold"), llmfault.history.timeline(), sep="\n")
    for complaint in complaints:
        print(f"\n{paint('ERROR', 'red')}", plain_lines(complaint))
    if record.attempts and not findings and not complaints:
        print(f"\n{paint('No findings.', 'green')}")
    failed = complaints or any(finding.level == "error" for finding in findings)
    return Exit.FINDINGS if failed else Exit.CLEAN
