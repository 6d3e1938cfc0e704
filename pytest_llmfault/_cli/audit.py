"""`llmfault audit`."""

import argparse
import gc
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import chdir, closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from pytest_llmfault._audit import real_time
from pytest_llmfault._audit.audit import AuditOptions
from pytest_llmfault._audit.progress import Progress
from pytest_llmfault._audit.starting import audit_named
from pytest_llmfault._audit.text import audit_lines, to_document
from pytest_llmfault._cli import pyproject
from pytest_llmfault._cli.audit_jobs import AuditJob, jobs_for
from pytest_llmfault._cli.audit_setting import apply_entries, project_for, set_up_for, silenced
from pytest_llmfault._cli.baseline import AuditBaseline, SharedSearches
from pytest_llmfault._cli.console import Exit, InternalError, UsageError, paint, writing
from pytest_llmfault._cli.progress_line import ProgressLine
from pytest_llmfault._cli.recording import record_if_asked
from pytest_llmfault._cli.worker import in_worker
from pytest_llmfault._explorer.budget import Deadline
from pytest_llmfault._harness.harness import LLMFault, simulation_of
from pytest_llmfault._model.findings import Impact, is_at_least
from pytest_llmfault._model.owners import claimed_packages
from pytest_llmfault._reports import plain
from pytest_llmfault._reports.baseline import Searched
from pytest_llmfault._reports.files import write_report
from pytest_llmfault._reports.findings import Case
from pytest_llmfault._reports.history_data import Data
from pytest_llmfault._reports.known import KnownFindings
from pytest_llmfault._reports.reach import why_too_low
from pytest_llmfault._reports.terminal import WIDTH
from pytest_llmfault._simulation.project import Project, using
from pytest_llmfault._workspace import Interrupts

_ENDINGS = {Exit.CLEAN: "passed", Exit.FINDINGS: "failed", Exit.USAGE: "not done"}


class _WorkerResult(NamedTuple):
    """What the worker sends back."""

    lines: list[str]
    fails: bool
    document: Data | None = None
    known: Searched | None = None
    shortfall: str | None = None  # why the audit fails for its reach


def run(flags: argparse.Namespace) -> Exit:
    project = pyproject.nearest(is_needed=not (flags.subject or flags.argv))
    jobs = jobs_for(flags, project)
    if not jobs:
        _list_likely_subjects(project)
        raise UsageError("Nothing was audited, since no subject was named.")
    searches = SharedSearches(jobs)
    if len(jobs) > 1:
        return _run_all(jobs, searches)
    if jobs[0].place:
        print(plain(f"Using {jobs[0].place}."), file=sys.stderr)
    return _run_one(jobs[0], searches)


def _list_likely_subjects(project: pyproject.Pyproject) -> None:
    from pytest_llmfault._audit.discovery import listing  # Few runs need this.

    scripts = project.console_scripts() if project.folder == Path.cwd() else {}
    _print("\n".join(map(plain, listing(Path.cwd(), scripts))))


def _run_all(jobs: Sequence[AuditJob], searches: SharedSearches) -> Exit:
    """An audit that cannot be done does not stop the others."""
    statuses = []
    for number, job in enumerate(jobs, 1):
        title = plain(f"## Audit {number} of {len(jobs)}: {job.named.name} ").ljust(WIDTH, "#")
        _print(f"{paint(title, 'bold')}\n")
        try:
            statuses.append(_run_one(job, searches))
        except (UsageError, InternalError) as error:
            print(f"llmfault audit: error: {plain(job.place)}: {error}", file=sys.stderr)
            statuses.append(Exit.USAGE)
        _print("")
    for number, (job, status) in enumerate(zip(jobs, statuses, strict=True), 1):
        _print(plain(f"Audit {number} {_ENDINGS[status]}: {job.named.name}"))
    return max(statuses)


def _run_one(job: AuditJob, searches: SharedSearches) -> Exit:
    with chdir(job.folder):
        baseline = AuditBaseline(job) if job.baseline else None
        record_if_asked(job)

        def work(interrupts: Interrupts) -> _WorkerResult:
            # The SDKs' classes and the histories live to the end, and rescanning them is slow.
            gc.set_threshold(200_000)
            known = baseline.known if baseline else None
            with set_up_for(job):
                if job.arguments.serve:
                    named = replace(job.named, server_port=real_time.reserve_address())
                    return _audit(replace(job, named=named), known, interrupts)
                return _audit(job, known, interrupts)

        result, interrupt = in_worker(work, job.arguments.allow_host)
    notes: list[str] = []
    if baseline and result.known and not interrupt:
        searched = searches.completed_by(job, result.known)
        notes += baseline.settle(searched) if searched else ()
    if result.shortfall:
        notes.append(result.shortfall)
    try:
        for form, path in job.reports.items():
            assert result.document
            with writing(path):
                all_notes = [*result.document["notes"], *map(plain, notes)]
                write_report(result.document | {"notes": all_notes}, form, path)
    finally:
        _print("\n".join([*result.lines, *notes]))
    for form in job.reports:
        print(plain(f"Wrote {getattr(job.arguments, form)}"), file=sys.stderr)
    if interrupt:
        raise interrupt
    return Exit.FINDINGS if result.fails or result.shortfall else Exit.CLEAN


def _print(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def _set_replies(llm: LLMFault, job: AuditJob) -> None:
    apply_entries(llm, job)
    if job.arguments.reply is not None:
        llm.reply(job.arguments.reply)
    if job.cassette:
        llm.reply_from(job.arguments.cassette)


def _audit(job: AuditJob, known: KnownFindings | None, interrupts: Interrupts) -> _WorkerResult:
    arguments, project = job.arguments, replace(project_for(job), known=known)
    # The harness comes first: a module may build clients, or use them, as it is imported.
    with closing(ProgressLine()) as progress, silenced(), using(project), LLMFault() as llm:
        _set_replies(llm, job)
        options = AuditOptions(
            prompts=arguments.prompt,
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
            job.named,
            options,
            Progress(progress),
            workers=arguments.workers,
            after_import=interrupts.install,
        )
    found = replace(
        found, notes=[*found.unused_replies, *_configuration_for_tests(project), *found.notes]
    )
    lines = list(audit_lines(found, paint))
    document = to_document(found) if job.reports else None
    shortfall = why_too_low(found.reach, arguments.min_reach or 0, "--min-reach")
    return _WorkerResult(
        lines, _fails(found.cases, arguments.fail_on), document, found.known, shortfall
    )


def _configuration_for_tests(project: Project) -> Iterator[str]:
    for host, name in project.hosts.items():
        yield f"The tests need `{host} = {name}` under llmfault_hosts in pytest's configuration."
    for package in claimed_packages():
        yield f"The tests need `{package}` under llmfault_own in pytest's configuration."


def _fails(cases: Iterable[Case], least: Impact | None) -> bool:
    """Without `least`, every error fails. With it, any finding of that impact or worse fails."""
    return any(is_at_least(case.finding.impact, least) if least else case.fails for case in cases)
