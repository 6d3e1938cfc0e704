"""Turns how a command's process ended into the result of its call."""

import subprocess
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from pytest_llmfault._model.code import Raised
from pytest_llmfault._model.commands import CommandResult
from pytest_llmfault._model.snapshots import Original
from pytest_llmfault._provider.exceptions import as_kind_of_error
from pytest_llmfault._subjects.commands.processes import Finished


class ProcessEnding(NamedTuple):
    process: Finished
    files: Mapping[str, str]
    raised: Raised | None = None  # what ended its main thread, which may be `SystemExit`


def result_of(ending: ProcessEnding, name: str) -> CommandResult:
    status, stdout, stderr, _ = ending.process
    failure = None
    if status:
        error = subprocess.CalledProcessError(status, name, stdout, stderr)
        failure = replace(_as_failure(ending, error), original=Original(error))
    return CommandResult(
        status=status, stdout=stdout, stderr=stderr, files=ending.files, _failure=failure
    )


def _as_failure(ending: ProcessEnding, error: subprocess.CalledProcessError) -> Raised:
    """To exit with a status is to fail on purpose. Checks would take `SystemExit` for an abort."""
    raised = ending.raised
    if raised and not raised.is_a(SystemExit):
        return raised
    last_words = (error.stderr.strip() or error.output.strip()).rpartition("\n")[2]
    failure = replace(as_kind_of_error(error), message=last_words)
    if raised is None:
        return failure
    return replace(failure, site=raised.site, path=raised.path, context=raised.context)
