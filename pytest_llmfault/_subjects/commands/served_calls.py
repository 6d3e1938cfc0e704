"""One call of a command that is started for real, and that asks our server."""

import os
import subprocess
import sys
from collections.abc import Sequence

from pytest_llmfault._provider import Provider
from pytest_llmfault._subjects.commands.command_lines import find_program, search_path
from pytest_llmfault._subjects.commands.processes import LeaveReport, run_in_process
from pytest_llmfault._subjects.commands.results import ProcessEnding
from pytest_llmfault._subjects.served import TimeLimit
from pytest_llmfault._transports import patches
from pytest_llmfault._workspace import CommandFiles, WrittenFiles

__tracebackhide__ = True

_CANNOT_EXECUTE = 126  # as a shell reports it


def require_harmless(provider: Provider, name: str, files: CommandFiles) -> None:
    confinement = provider.outside.confinement
    provider.outside.programs[name] = None
    if files.is_private or (confinement and confinement.allows_subprocess):
        return
    is_audit = confinement and confinement.is_audit
    remedy = (
        "pass --allow-subprocess" if is_audit else "call llmfault.confine(allow_subprocess=True)"
    )
    provider.refuse(
        f"{name} was not started, since this system gives no overlay, and what it does to your "
        f"files could not be undone. If it is harmless, {remedy}."
    )


def call(
    provider: Provider, argv: Sequence[str], stdin: str | None, files: CommandFiles, url: str
) -> ProcessEnding:
    from pytest_llmfault._transports.server import environment

    program = find_program(argv[0])
    # Each call has a key of its own, so that its request is not taken for an earlier one's retry.
    variables = environment(url, len(provider.journal.calls()) + 1) | {"PATH": search_path()}

    def supervise(leave_report: LeaveReport) -> int:
        patches.providers.clear()  # Starting the command has been allowed.
        files.enter_in_fork()
        with WrittenFiles(is_new_process=True) as written:
            try:
                status = subprocess.call(argv, executable=program, env=variables)
            except OSError as error:
                os.write(2, f"{argv[0]}: {error.strerror}\n".encode(sys.getfilesystemencoding()))
                status = _CANNOT_EXECUTE
            leave_report(written.read())
        return status

    finished = run_in_process(supervise, stdin or "", TimeLimit(provider).is_reached)
    return ProcessEnding(finished, finished.report or {})
