"""Imports the application, and audits it in the quickest way that keeps its scenarios apart.

A fork for each scenario makes an audit several times slower. So the scenarios first share one
fork, under watch for leaked state, and each gets its own only if that fails.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from pytest_llmfault._audit import keys, startup
from pytest_llmfault._audit.audit import Audit, Wishes, audit
from pytest_llmfault._audit.forked import in_fork
from pytest_llmfault._audit.keys import Keys
from pytest_llmfault._audit.progress import Progress
from pytest_llmfault._model.errors import HarnessError
from pytest_llmfault._simulation.simulation import Simulation
from pytest_llmfault._verify import isolation
from pytest_llmfault._verify import prompts as prompting
from pytest_llmfault._verify.factories import Ready


def audit_named(simulation: Simulation, factory: str, wishes: Wishes, progress: Progress) -> Audit:
    """`factory` is `module:name`."""
    progress.begin(f"Importing {factory.partition(':')[0]}")
    lookups, make_app = keys.Lookups(), None
    with suppress(startup.Unauditable), keys.watching(lookups):  # It may only lack a key.
        make_app = startup.load(factory)

    def settle() -> Keys:
        prompt = prompting.checked(wishes.prompts or None)[0]
        return keys.settle(simulation, factory, prompt, lookups)

    def run(needed: Keys, *, isolate: bool) -> Audit:
        with needed.applied(factory):
            loaded = startup.load(factory)
            return audit(
                simulation, loaded, factory, replace(wishes, keys=needed), progress, isolate=isolate
            )

    def shared(sign_of_life: Callable[[], None]) -> Audit:
        progress.on_step = sign_of_life
        return run(settle(), isolate=False)

    if reason := isolation.obstacle(simulation):
        note = f"The scenarios shared one process, since {reason}."
        try:
            found = run(Keys(), isolate=False)
        except HarnessError as error:
            error.add_note(note)
            raise
        return replace(found, notes=[*found.notes, note])
    if make_app and not isinstance(make_app, Ready) and (whole := in_fork(simulation, shared)):
        return whole
    return run(in_fork(simulation, lambda _: settle()) or Keys(), isolate=True)
