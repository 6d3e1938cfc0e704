"""`llmfault audit`."""

import argparse
import functools
import gc
import io
import itertools
import os
import signal
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import replace
from pathlib import Path
from textwrap import fill
from typing import NamedTuple, TextIO

from pytest_llmfault._audit.audit import AuditOptions
from pytest_llmfault._audit.loading import command_line, search_path
from pytest_llmfault._audit.loading.named import NamedSubject, located
from pytest_llmfault._audit.progress import Progress
from pytest_llmfault._audit.starting import audit_named
from pytest_llmfault._audit.startup import Unauditable
from pytest_llmfault._audit.text import audit_lines, to_document
from pytest_llmfault._cli.baseline import AuditBaseline
from pytest_llmfault._cli.console import Exit, UsageError, paint, writing
from pytest_llmfault._cli.progress_line import ProgressLine
from pytest_llmfault._cli.worker import in_worker
from pytest_llmfault._explorer.budget import Deadline
from pytest_llmfault._explorer.prompts import checked
from pytest_llmfault._harness.harness import LLMFault, simulation_of
from pytest_llmfault._model.errors import HarnessError
from pytest_llmfault._model.findings import Impact, is_at_least
from pytest_llmfault._model.owners import claimed_packages, owning
from pytest_llmfault._provider.outside import Confinement
from pytest_llmfault._reports import plain
from pytest_llmfault._reports.baseline import Searched
from pytest_llmfault._reports.files import FORMS, write_report
from pytest_llmfault._reports.findings import Case
from pytest_llmfault._reports.history_data import Data
from pytest_llmfault._reports.known import KnownFindings
from pytest_llmfault._reports.reach import why_too_low
from pytest_llmfault._reports.terminal import WIDTH
from pytest_llmfault._safety.files import check_writable
from pytest_llmfault._simulation.project import Project, using
from pytest_llmfault._specs import check_rule_ids
from pytest_llmfault._workspace import Interrupts

_SHAPE = """
Name a function, a method, a web application or a factory of one, or else a command:

    llmfault audit app:ask
    llmfault audit app:graph.ainvoke --args '[{"question": "{prompt}"}]'
    llmfault audit -- python app.py

With no subject, `llmfault audit` lists the likely ones in this project."""


class _Outcome(NamedTuple):
    """What the worker sends back."""

    lines: list[str]
    fails: bool
    document: Data | None = None
    known: Searched | None = None
    shortfall: str | None = None  # why the audit fails for its reach


def run(arguments: argparse.Namespace) -> Exit:
    with _as_usage_errors():
        named = _named_subject(arguments)
        _check_ignored(arguments.ignore)
        files = _files(arguments)
        if arguments.serve:
            _check_served(arguments)
        if arguments.policy and arguments.only:
            raise UsageError("--policy needs every fault, and cannot be used with --only.")
        baseline = AuditBaseline(arguments, named.name) if arguments.baseline else None

        @_as_usage_errors()
        @owning(arguments.own)
        @search_path.from_working_folder(dict(arguments.env).get("PYTHONPATH", ""))
        def work(interrupts: Interrupts) -> _Outcome:
            # The SDKs' classes and the histories live to the end, and rescanning them is slow.
            gc.set_threshold(200_000)
            os.environ.update(arguments.env)
            known = baseline.known if baseline else None
            with command_line.hidden():
                if arguments.serve:
                    return _audit_served(named, arguments)
                return _audit(named, arguments, known, bool(files), interrupts)

        outcome, interrupt = in_worker(work, arguments.allow_host)
    notes = baseline.settle(outcome.known) if baseline and outcome.known and not interrupt else []
    if outcome.shortfall:
        notes = [*notes, outcome.shortfall]
    try:
        for form, path in files.items():
            assert outcome.document
            with writing(path):
                all_notes = [*outcome.document["notes"], *map(plain, notes)]
                write_report(outcome.document | {"notes": all_notes}, form, path)
    finally:
        _print("\n".join([*outcome.lines, *notes]))
    for form in files:
        print(f"Wrote {getattr(arguments, form)}", file=sys.stderr)
    if interrupt:
        raise interrupt
    return Exit.FINDINGS if outcome.fails or outcome.shortfall else Exit.CLEAN


def _named_subject(arguments: argparse.Namespace) -> NamedSubject:
    if bool(arguments.subject) == bool(arguments.argv):
        raise UsageError("Name one subject: either MODULE:NAME, or a command after `--`.")
    path, folder = located(arguments.subject) if arguments.subject else ("", "")
    named = NamedSubject(
        path=path,
        folder=folder,
        args=arguments.args,
        route=arguments.route,
        body=arguments.body,
        headers=dict(arguments.header),
        command=tuple(arguments.argv),
        stdin=arguments.stdin,
    )
    if named.command and (named.has_request or named.args is not None):
        raise UsageError("A command takes none of --args, --route, --body and --header.")
    if named.stdin is not None and not named.command:
        raise UsageError("--stdin is for a command, which is written after `--`.")
    return named


@contextmanager
def _as_usage_errors() -> Iterator[None]:
    try:
        yield
    except Unauditable as error:
        raise _refusal(*error.args, *_notes(error), shows_shape=error.shows_shape) from None
    except HarnessError as error:
        raise _refusal(*str(error).splitlines(), *_notes(error), shows_shape=False) from None


def _notes(error: Exception) -> list[str]:
    return [" ".join(note.split()) for note in getattr(error, "__notes__", ())]


def _refusal(*lines: str, shows_shape: bool) -> UsageError:
    here = os.getcwd() + os.sep
    shown = (plain(line.replace(f" at {here}", " at ")) for line in lines)
    # An indented line is there to be copied, and stays whole.
    wrapped = [
        line
        if line.startswith(" ")
        else fill(line, WIDTH, subsequent_indent="  ", break_long_words=False)
        for line in shown
    ]
    if shows_shape:
        wrapped.append(_SHAPE)
    return UsageError("\n".join(wrapped))


def _check_ignored(rules: list[str]) -> None:
    try:
        check_rule_ids(rules)
    except ValueError as error:
        raise UsageError(f"--ignore: {error}") from None


def _files(arguments: argparse.Namespace) -> dict[str, Path]:
    """The paths are made absolute, because the application may change the working directory."""
    files = {form: path.resolve() for form in FORMS if (path := vars(arguments)[form])}
    if arguments.update_baseline and not arguments.baseline:
        raise UsageError("--update-baseline needs --baseline FILE.")
    named = files | ({"baseline": arguments.baseline.resolve()} if arguments.baseline else {})
    for one, other in itertools.combinations(named, 2):
        if named[one] == named[other]:
            raise UsageError(f"--{one} and --{other} name the same file.")
    for form, path in files.items():
        if path.suffix == ".py":
            raise UsageError(f"--{form} needs a file to write, and would overwrite {path.name}.")
        with writing(path):
            check_writable(path)
    return files


def _project(arguments: argparse.Namespace) -> Project:
    confinement = Confinement(arguments.allow_host, arguments.allow_subprocess, is_audit=True)
    return Project(hosts=dict(arguments.map_host), confinement=confinement)


def _check_served(arguments: argparse.Namespace) -> None:
    if arguments.json or arguments.html or len(arguments.prompt) > 1:
        raise UsageError("--serve takes one --prompt at most, and neither --json nor --html.")
    if arguments.markdown or arguments.baseline:
        raise UsageError("--serve takes neither --markdown nor --baseline.")
    if arguments.answer or arguments.tier:
        raise UsageError("--serve takes neither --answer nor --tier.")
    if arguments.policy:
        raise UsageError("--serve does not take --policy, which needs simulated time.")
    if arguments.min_reach is not None:
        raise UsageError(
            "--serve cannot see the application's handlers, so it takes no --min-reach."
        )
    if (arguments.workers or 1) > 1:
        raise UsageError("--serve plays one scenario at a time, and takes no --workers.")
    if arguments.budget or arguments.exhaustive or arguments.only:
        raise UsageError("--serve takes none of --budget, --exhaustive and --only.")
    if not hasattr(signal, "setitimer"):
        raise UsageError("--serve needs a system with interval timers, which Windows is not.")


def _audit_served(named: NamedSubject, arguments: argparse.Namespace) -> _Outcome:
    from pytest_llmfault._audit import served  # Few audits need the server.

    with (
        closing(ProgressLine()) as progress,
        _silenced(),
        using(_project(arguments)),
        LLMFault(virtual_time=False) as llm,
    ):
        if arguments.reply is not None:
            llm.reply(arguments.reply)
        prompt = checked(arguments.prompt or None)[0]
        found = served.audit_served(simulation_of(llm), named, prompt, arguments.ignore, progress)
    return _Outcome(list(served.served_lines(found)), _fails(found.cases, arguments.fail_on))


def _print(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def _audit(
    named: NamedSubject,
    arguments: argparse.Namespace,
    known: KnownFindings | None,
    needs_document: bool,
    interrupts: Interrupts,
) -> _Outcome:
    project = replace(_project(arguments), known=known)
    replies = [] if arguments.reply is None else [arguments.reply]
    # The harness comes first: a module may build clients, or use them, as it is imported.
    with closing(ProgressLine()) as progress, _silenced(), using(project), LLMFault() as llm:
        if replies:
            llm.reply(*replies)
        options = AuditOptions(
            prompts=arguments.prompt,
            replies=replies,
            ignore=arguments.ignore,
            answer=arguments.answer,
            tier=arguments.tier,
            deadline=Deadline.after(arguments.budget) if arguments.budget else None,
            exhaustive=arguments.exhaustive,
            only=tuple(arguments.only),
            env=dict(arguments.env),
            infers_policy=arguments.policy,
        )
        found = audit_named(
            simulation_of(llm),
            named,
            options,
            Progress(progress),
            workers=arguments.workers,
            after_import=interrupts.install,
        )
    found = replace(found, notes=[*_configuration_for_tests(project), *found.notes])
    lines = list(audit_lines(found, paint))
    document = to_document(found) if needs_document else None
    shortfall = why_too_low(found.reach, arguments.min_reach or 0, "--min-reach")
    return _Outcome(lines, _fails(found.cases, arguments.fail_on), document, found.known, shortfall)


def _configuration_for_tests(project: Project) -> Iterator[str]:
    for host, name in project.hosts.items():
        yield f"The tests need `{host} = {name}` under llmfault_hosts in pytest's configuration."
    for package in claimed_packages():
        yield f"The tests need `{package}` under llmfault_own in pytest's configuration."


def _fails(cases: Iterable[Case], least: Impact | None) -> bool:
    """Without `least`, every error fails. With it, any finding of that impact or worse fails."""
    return any(is_at_least(case.finding.impact, least) if least else case.fails for case in cases)


@contextmanager
def _silenced() -> Iterator[None]:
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
