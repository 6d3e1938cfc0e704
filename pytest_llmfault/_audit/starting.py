"""Imports the application, and audits it in the quickest way that keeps its scenarios apart.

A fork for each scenario makes an audit several times slower. So each worker first plays all of its
scenarios in one fork, under watch for leaked state, and each gets its own only if that fails.
"""

import copy
import functools
import math
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from pytest_llmfault import faults
from pytest_llmfault._audit import real_time, routes, startup
from pytest_llmfault._audit.audit import Audit, AuditOptions, audit
from pytest_llmfault._audit.first_call import settle_keys
from pytest_llmfault._audit.keys import keys_on_demand
from pytest_llmfault._audit.loading import load
from pytest_llmfault._audit.loading.modules import reimporting
from pytest_llmfault._audit.loading.named import NamedSubject
from pytest_llmfault._audit.progress import Progress
from pytest_llmfault._explorer import prompts as prompting
from pytest_llmfault._explorer.cases import with_distinct_tests
from pytest_llmfault._explorer.executor import Executor
from pytest_llmfault._explorer.leaks import may_come_from_leaked_state
from pytest_llmfault._explorer.stand_ins import StandInExecutor, StandInForkExecutor, TriedHosts
from pytest_llmfault._model.errors import HarnessError
from pytest_llmfault._model.scenarios import Ask, Inject, Scenario
from pytest_llmfault._reports.baseline import Searched
from pytest_llmfault._simulation.forking.work import in_fork, obstacle_to_forking
from pytest_llmfault._simulation.simulation import Simulation
from pytest_llmfault._subjects.functions import MadeWebApplication
from pytest_llmfault._subjects.program import Program
from pytest_llmfault._subjects.subject import Conditions, Play
from pytest_llmfault._subjects.web.application import WebApplication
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
    progress.begin(f"Importing {named.module}" if named.module else f"Starting {named.name}")
    with keys_on_demand() as keys:
        with suppress(startup.Unauditable):  # It may only lack a key.
            load(named)
        keys.is_read_at_import = keys.lookups > 0
        after_import()
        options = replace(options, keys=keys)
        auditor = _Auditor(simulation, options, progress, workers, after_import)
        try:
            found = auditor.audit(named)
        except MadeWebApplication:  # Only calling a factory shows what it makes.
            found = auditor.audit(replace(named, is_web=True))
    return replace(found, cases=list(with_distinct_tests(found.cases)))


@dataclass
class _Auditor:
    simulation: Simulation
    options: AuditOptions
    progress: Progress
    wanted_workers: int | None
    after_import: Callable[[], None]

    def audit(self, named: NamedSubject) -> Audit:
        if reason := obstacle_to_forking(self.simulation):
            return self._audit_here(named, f"The scenarios shared one process, since {reason}.")
        with self._with_keys(named):
            count, notes = _count_workers(self.simulation, self.wanted_workers, load(named))
            forks = functools.partial(
                StandInForkExecutor, hosts=TriedHosts(), workers=count, own_networks=count > 1
            )
            audit_one = functools.partial(self._audit_in_forks, forks, named.name)
            found = self._audit_by_kind(named, audit_one, forks, self._with_keys)
        return replace(found, notes=[*found.notes, *notes])

    def _audit_here(self, named: NamedSubject, note: str) -> Audit:
        keys = self.options.keys
        keys.add(keys.spare)  # Without a fork, no call can show which it needs.
        here = functools.partial(StandInExecutor, hosts=TriedHosts())

        def audit_one(program: Program, options: AuditOptions) -> Audit:
            return audit(self.simulation, program, named.name, options, self.progress, here)

        try:
            found = self._audit_by_kind(named, audit_one, here, nullcontext)
        except HarnessError as error:
            error.add_note(note)
            raise
        return replace(found, notes=[*found.notes, note])

    def _audit_by_kind(
        self,
        named: NamedSubject,
        audit_one: routes.AuditOne,
        executor_for: Callable[[Program, Conditions], Executor],
        with_keys: Callable[[NamedSubject], AbstractContextManager[object]],
    ) -> Audit:
        program = load(named)
        if not isinstance(program, WebApplication):
            return audit_one(program, self.options)
        self.progress.begin("Finding its routes")
        with executor_for(program, Conditions(self.simulation)) as executor:
            found = routes.find_routes(named, executor, self._prompt)
        if not found.are_made_up:
            return audit_one(load(named), self.options)
        # So far the keys are only those that it needs in order to start.
        with with_keys(replace(named, requests=found.routes[0].requests)):
            return routes.audit_routes(named, found, self.options, self.progress, audit_one)

    @property
    def _prompt(self) -> str:
        return prompting.checked(self.options.prompts or None)[0]

    @contextmanager
    def _with_keys(self, named: NamedSubject) -> Iterator[None]:
        """Meanwhile the application is imported with the keys that a healthy call needs."""
        keys, before = self.options.keys, self.options.keys.added
        settle_keys(self.simulation, named, self._prompt, keys)
        with reimporting(named.module) if keys.added != before else nullcontext():
            load(named)
            self.after_import()
            yield

    def _audit_in_forks(
        self, forks: Callable[..., Executor], name: str, program: Program, options: AuditOptions
    ) -> Audit:
        if program.calls_are_processes or program.keeps_real_time:
            return audit(self.simulation, program, name, options, self.progress, forks)
        known = self.simulation.project.known
        earlier = copy.deepcopy(known.searched) if known else Searched()
        shared = functools.partial(forks, opening=_opening(program, self._prompt))
        try:
            return audit(self.simulation, program, name, options, self.progress, shared)
        except Exception as error:
            if not _may_pass_in_isolation(error):
                raise
        if known:
            known.searched = earlier
        return audit(self.simulation, program, name, options, self.progress, forks)


def _may_pass_in_isolation(error: Exception) -> bool:
    if isinstance(error, MadeWebApplication):
        return False
    return isinstance(error, startup.Unauditable) or may_come_from_leaked_state(error)


def _opening(program: Program, prompt: str) -> Play:
    """What a shared fork plays first, so that the application builds what it builds on first use.

    A function keeps all that this leaves behind. So its call is aborted at the first request,
    before anything can depend on a reply or an error.
    """
    abort = () if program.starts_afresh else (Inject((faults.crash(),)),)
    return Play(Scenario((*abort, Ask(prompt))))


def _count_workers(
    simulation: Simulation, wanted: int | None, program: Program
) -> tuple[int, list[str]]:
    """How many to use, and a note if that is fewer than the user has asked for."""
    count = wanted or (real_time.WORKERS if program.keeps_real_time else _usable_cores())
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
