"""Imports the application, and audits it in the quickest way that keeps its scenarios apart.

A fork for each scenario makes an audit several times slower. So the scenarios first share one
fork, under watch for leaked state, and each gets its own only if that fails.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from pytest_llmfault._audit import keys, startup
from pytest_llmfault._audit.audit import Audit, AuditOptions, audit
from pytest_llmfault._audit.keys import Keys
from pytest_llmfault._audit.progress import Progress
from pytest_llmfault._explorer import prompts as prompting
from pytest_llmfault._explorer.leaks import may_come_from_leaked_state
from pytest_llmfault._model.errors import HarnessError
from pytest_llmfault._simulation.forking.children import ChildLost
from pytest_llmfault._simulation.forking.work import in_fork, obstacle_to_forking
from pytest_llmfault._simulation.simulation import Simulation

T = TypeVar("T")


def audit_named(
    simulation: Simulation,
    factory: str,
    options: AuditOptions,
    progress: Progress,
    present: Callable[[Audit], T],
) -> T:
    """`factory` is `module:name`. `present` makes plain data of the audit, perhaps in a fork."""
    progress.begin(f"Importing {factory.partition(':')[0]}")
    lookups, program = keys.Lookups(), None
    with suppress(startup.Unauditable), keys.watching(lookups):  # It may only lack a key.
        program = startup.load(factory)

    def settle_keys() -> Keys:
        prompt = prompting.checked(options.prompts or None)[0]
        return keys.settle(simulation, factory, prompt, lookups)

    def run(needed: Keys, *, isolate: bool) -> Audit:
        with needed.applied(factory):
            loaded, with_keys = startup.load(factory), replace(options, keys=needed)
            return audit(simulation, loaded, factory, with_keys, progress, isolate=isolate)

    if reason := obstacle_to_forking(simulation):
        note = f"The scenarios shared one process, since {reason}."
        try:
            found = run(Keys(), isolate=False)
        except HarnessError as error:
            error.add_note(note)
            raise
        return present(replace(found, notes=[*found.notes, note]))
    if program and program.starts_afresh:
        try:
            return in_fork(simulation, lambda: present(run(settle_keys(), isolate=False)))
        except Exception as error:
            if not (isinstance(error, startup.Unauditable) or may_come_from_leaked_state(error)):
                raise
    try:
        needed = in_fork(simulation, settle_keys)
    except ChildLost:
        needed = Keys()  # The first scenario will be lost in the same way, and say where.
    return present(run(needed, isolate=True))
