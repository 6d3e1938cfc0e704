"""What surrounds the application while it is audited, or while a call of it is recorded."""

import functools
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import TextIO
from unittest import mock

from pytest_llmfault._audit.loading import command_line, search_path
from pytest_llmfault._cli.audit_jobs import AuditJob
from pytest_llmfault._cli.refusals import as_usage_errors
from pytest_llmfault._harness.harness import LLMFault
from pytest_llmfault._model.owners import owning
from pytest_llmfault._provider.outside import Confinement
from pytest_llmfault._simulation.project import Project


def project_for(job: AuditJob) -> Project:
    arguments = job.arguments
    confinement = Confinement(arguments.allow_host, arguments.allow_subprocess, is_audit=True)
    return Project(hosts=dict(arguments.map_host), confinement=confinement)


def apply_entries(llm: LLMFault, job: AuditJob) -> None:
    """Declares the replies and the services that the job's table lists."""
    for pattern, replies in job.arguments.replies:
        llm.reply_when(pattern, *replies)
    for service in job.arguments.services:
        llm.service(service.name, service.url, reply=service.reply)


@contextmanager
def set_up_for(job: AuditJob) -> Iterator[None]:
    variables = dict(job.arguments.env)
    with (
        mock.patch.dict(os.environ, variables),
        as_usage_errors(),  # This hides the secrets among the variables.
        owning(job.arguments.own),
        search_path.from_working_folder(variables.get("PYTHONPATH", "")),
        command_line.hidden(),
    ):
        yield


@contextmanager
def silenced() -> Iterator[None]:
    """Drops what the application prints and logs, and gives it no input to wait for."""
    stdin, sys.stdin = sys.stdin, io.StringIO()
    try:
        with redirect_stdout(_nowhere()), redirect_stderr(_nowhere()):
            yield
    finally:
        sys.stdin = stdin


@functools.cache
def _nowhere() -> TextIO:
    """This file is never closed, because the application's log handlers hold on to it."""
    descriptor = os.open(os.devnull, os.O_WRONLY)
    return open(descriptor, "w", encoding="utf-8", errors="replace", closefd=False)
