"""Imports the application, and audits it in the quickest way that keeps its scenarios apart.

A fork for each scenario makes an audit several times slower. So each worker first plays all of its
scenarios in one fork, under watch for leaked state, and each gets its own only if that fails.
"""

import functools
import math
import os
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path

from pytest_llmfault import faults
from pytest_llmfault._audit import startup
from pytest_llmfault._audit.audit import Audit, AuditOptions, audit
from pytest_llmfault._audit.first_call import settle_keys
from pytest_llmfault._audit.keys import keys_on_demand
from pytest_llmfault._audit.loading import load
from pytest_llmfault._audit.loading.modules import reimporting
from pytest_llmfault._audit.loading.named import NamedSubject
from pytest_llmfault._audit.progress import Progress
from pytest_llmfault._explorer import prompts as prompting
from pytest_llmfault._explorer.forks import ForkExecutor
from pytest_llmfault._explorer.leaks import may_come_from_leaked_state
from pytest_llmfault._model.errors import HarnessError
from pytest_llmfault._model.scenarios import Ask, Inject, Scenario
from pytest_llmfault._reports.baseline import Searched
from pytest_llmfault._simulation.forking.work import in_fork, obstacle_to_forking
from pytest_llmfault._simulation.simulation import Simulation
from pytest_llmfault._subjects.program import Program
from pytest_llmfault._subjects.subject import Play
from pytest_llmfault._workspace import has_own_files, leave_network


def audit_named(
    simulation: Simulation,
    named: NamedSubject,
    options: AuditOptions,
    progress: Progress,
    *,
    workers: int | None,
    after_import: Callable[[], None],
) -> Audit:
    """With no number of `workers`, there is one for each core."""
    progress.begin(f"Importing {named.module or named.name}")
    with keys_on_demand() as keys:
        with suppress(startup.Unauditable):  # It may only lack a key.
            load(named)
        keys.is_read_at_import = keys.lookups > 0
        after_import()
        options = replace(options, keys=keys)
        return _audit_imported(simulation, named, options, progress, workers, after_import)


def _audit_imported(
    simulation: Simulation,
    named: NamedSubject,
    options: AuditOptions,
    progress: Progress,
    workers: int | None,
    after_import: Callable[[], None],
) -> Audit:
    if reason := obstacle_to_forking(simulation):
        note = f"The scenarios shared one process, since {reason}."
        options.keys.add(options.keys.spare)  # Without a fork, no call can show which it needs.
        try:
            found = audit(simulation, load(named), named.name, options, progress)
        except HarnessError as error:
            error.add_note(note)
            raise
        return replace(found, notes=[*found.notes, note])

    prompt = prompting.checked(options.prompts or None)[0]
    settle_keys(simulation, named, prompt, options.keys)
    with reimporting(named.module) if options.keys.added else nullcontext():
        program = load(named)
        after_import()
        count, notes = _count_workers(simulation, workers)

        def run(opening: Play | None) -> Audit:
            forks = functools.partial(
                ForkExecutor, workers=count, opening=opening, own_networks=count > 1
            )
            found = audit(simulation, load(named), named.name, options, progress, forks)
            return replace(found, notes=[*found.notes, *notes])

        try:
            return run(_opening(program, prompt))
        except Exception as error:
            if not (isinstance(error, startup.Unauditable) or may_come_from_leaked_state(error)):
                raise
        if known := simulation.project.known:
            known.searched = Searched()
        return run(None)


def _opening(program: Program, prompt: str) -> Play:
    """What a shared fork plays first, so that the application builds what it builds on first use.

    A function keeps all that this leaves behind. So its call is aborted at the first request,
    before anything can depend on a reply or an error.
    """
    abort = () if program.starts_afresh else (Inject((faults.crash(),)),)
    return Play(Scenario((*abort, Ask(prompt))))


def _count_workers(simulation: Simulation, wanted: int | None) -> tuple[int, list[str]]:
    """How many to use, and a note if that is fewer than the user has asked for."""
    count = wanted or _usable_cores()
    if count > 1 and (reason := _obstacle_to_workers(simulation)):
        note = f"One worker played the scenarios, and not {count}, since {reason}."
        return 1, [note] if wanted else []
    return count, []


def _obstacle_to_workers(simulation: Simulation) -> str | None:
    """Why scenarios that are played side by side might disturb one another."""
    confinement = simulation.project.confinement
    assert confinement
    if confinement.hosts:
        return "they would share the servers that --allow-host names"
    can_own_files, can_own_network = in_fork(simulation, lambda: (has_own_files(), leave_network()))
    if not can_own_files:
        return (
            "they would share their files: there is no overlay here, or the application keeps a "
            "file open from the time of its import"
        )
    if not can_own_network:
        return "they would share the ports of this machine"
    if confinement.local_servers.has_started_any():
        return "they would share a server that the application starts as it is imported"
    return None


def _usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with suppress(OSError, ValueError):  # A container may have a quota, or else the word "max".
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_bytes().split())
        return min(cores or 1, math.ceil(quota / period))
    return cores or 1
