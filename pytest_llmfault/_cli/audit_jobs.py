"""Works out which audits to run, from the flags and the tables, and checks their options."""

import argparse
import itertools
import os
import signal
from collections.abc import Iterator, Mapping, Sequence
from contextlib import chdir, contextmanager
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from pytest_llmfault._audit.loading.named import NamedSubject, located
from pytest_llmfault._cli.audit_options import OPTIONS
from pytest_llmfault._cli.console import UsageError, writing
from pytest_llmfault._cli.pyproject import AuditTable, Pyproject
from pytest_llmfault._cli.refusals import as_usage_errors
from pytest_llmfault._reports.files import FORMS
from pytest_llmfault._safety.files import check_writable

_HOW_IT_IS_CALLED = ("route", "args")  # These tell apart the tables of one subject.


@dataclass(frozen=True)
class AuditJob:
    named: NamedSubject
    arguments: argparse.Namespace  # every option, with paths that start from `folder`
    folder: Path  # the working folder of the audit
    place: str  # the table that it comes from, if any
    # These are absolute, because the application may change the working directory.
    reports: Mapping[str, Path]
    baseline: Path | None
    cassette: Path | None


def jobs_for(flags: argparse.Namespace, project: Pyproject) -> list[AuditJob]:
    """Empty if there is neither a subject nor a table."""
    if flags.subject and flags.argv:
        raise UsageError("Name one subject: either MODULE:NAME, or a command after `--`.")
    tables = project.tables
    if flags.subject or flags.argv:
        tables = _tables_of_the_subject(flags, project)
        if not tables:
            subject = {"subject": flags.subject, "argv": flags.argv}
            table = AuditTable("", {**project.for_any_subject, **subject})
            return [_job(_merged(table, flags, Path.cwd()), table, Path.cwd())]
    jobs = []
    for number, table in enumerate(tables, 1):
        arguments = _merged(table, flags, project.folder)
        for form in FORMS:
            if len(tables) > 1 and vars(flags)[form]:
                path = vars(arguments)[form]
                vars(arguments)[form] = path.parent / f"{path.stem}-{number}{path.suffix}"
        jobs.append(_job(arguments, table, project.folder))
    _check_apart(jobs)
    return jobs


def _tables_of_the_subject(flags: argparse.Namespace, project: Pyproject) -> list[AuditTable]:
    """In a folder beneath the project's, a name may mean another program than it does there."""
    is_beneath = project.folder != Path.cwd()
    if flags.argv:
        tables = [each for each in project.tables if each.values.get("argv") == flags.argv]
        return [] if is_beneath else tables
    with as_usage_errors():
        wanted = located(flags.subject)
    if is_beneath and PathFinder.find_spec(
        wanted[0].partition(":")[0].split(".")[0], [os.getcwd()]
    ):
        return []
    tables = []
    for table in project.tables:
        with _blaming(table.place), chdir(project.folder):
            if "subject" in table.values and located(table.values["subject"]) == wanted:
                tables.append(table)
    given = {key: value for key in _HOW_IT_IS_CALLED if (value := vars(flags)[key]) is not None}
    alike = [each for each in tables if all(each.values.get(k) == v for k, v in given.items())]
    if alike or not tables:
        return alike
    # The body was written for another route.
    values = {key: value for key, value in tables[0].values.items() if key != "body"}
    return [AuditTable(tables[0].place, values)]


def _merged(table: AuditTable, flags: argparse.Namespace, folder: Path) -> argparse.Namespace:
    values: dict[str, Any] = {"subject": None, "argv": [], "replies": [], "services": []}
    values |= table.values
    for option in OPTIONS:
        key, given = option.attribute, vars(flags)[option.attribute]
        values.setdefault(key, option.default)
        if isinstance(given, Path) and folder != Path.cwd():
            given = given.absolute()
        if given is not None:
            values[key] = [*values[key], *given] if option.repeats == "adds" else given
    values["only"] = list(itertools.chain.from_iterable(values["only"]))
    return argparse.Namespace(**values)


@contextmanager
def _blaming(place: str) -> Iterator[None]:
    try:
        with as_usage_errors():
            yield
    except UsageError as error:
        raise UsageError(f"{place}: {error}" if place else str(error)) from None


def _job(arguments: argparse.Namespace, table: AuditTable, folder: Path) -> AuditJob:
    with _blaming(table.place), chdir(folder):
        named = _named_subject(arguments)
        if arguments.serve:
            _check_served()
        if arguments.policy and arguments.only:
            raise UsageError("--policy needs every fault, and cannot be used with --only.")
        if arguments.record not in (None, "none") and not arguments.cassette:
            raise UsageError("--record needs --cassette FILE.")
        files = _files(arguments)
        if (
            arguments.cassette
            and arguments.record in (None, "none")
            and not arguments.cassette.exists()
        ):
            raise UsageError(
                f"The cassette {arguments.cassette} does not exist. Add --record once."
            )
    baseline, cassette = files.pop("baseline", None), files.pop("cassette", None)
    return AuditJob(named, arguments, folder, table.place, files, baseline, cassette)


def _named_subject(arguments: argparse.Namespace) -> NamedSubject:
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


def _files(arguments: argparse.Namespace) -> dict[str, Path]:
    keys = *FORMS, "baseline", "cassette"
    files = {key: path.resolve() for key in keys if (path := vars(arguments)[key])}
    if arguments.update_baseline and not arguments.baseline:
        raise UsageError("--update-baseline needs --baseline FILE.")
    for one, other in itertools.combinations(files, 2):
        if files[one] == files[other]:
            raise UsageError(f"--{one} and --{other} name the same file.")
    for form, path in files.items():
        if form not in FORMS:
            continue
        if path.suffix in (".py", ".toml"):
            raise UsageError(f"--{form} needs a file to write, and would overwrite {path.name}.")
        with writing(path):
            check_writable(path)
    return files


def _check_apart(jobs: Sequence[AuditJob]) -> None:
    """Audits may share a baseline or a cassette, since each keeps what the others put there."""
    for one, other in itertools.permutations(jobs, 2):
        for form, path in one.reports.items():
            if path in (*other.reports.values(), other.baseline, other.cassette):
                raise UsageError(
                    f"{one.place}: key {form!r}: it would overwrite {path.name}, "
                    f"which is also used by {other.place}."
                )


def _check_served() -> None:
    if not hasattr(signal, "setitimer"):
        raise UsageError("--serve needs a system with interval timers, which Windows is not.")
