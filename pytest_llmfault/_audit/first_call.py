"""Makes the first healthy call, in a fork, and makes it again if other keys may get it further.

Most applications need only the one call. Each further one imports the user's own modules again.
"""

import os
from collections.abc import Sequence
from contextlib import nullcontext
from typing import NamedTuple

from pytest_llmfault._analysis.results import has_failed
from pytest_llmfault._audit.keys import KEY_NAME, Keys
from pytest_llmfault._audit.loading import load
from pytest_llmfault._audit.loading.modules import reimporting
from pytest_llmfault._audit.loading.named import NamedSubject
from pytest_llmfault._audit.startup import Unauditable, require_in_time
from pytest_llmfault._explorer.stand_ins import StandInExecutor
from pytest_llmfault._model.events import Attempt, Record
from pytest_llmfault._model.scenarios import Ask, Scenario
from pytest_llmfault._provider.outside import REFUSAL
from pytest_llmfault._safety.showing import message_of
from pytest_llmfault._simulation.forking.children import ChildLost
from pytest_llmfault._simulation.forking.warming import FirstUses, Loaded, Warmer
from pytest_llmfault._simulation.forking.work import in_fork
from pytest_llmfault._simulation.simulation import Simulation
from pytest_llmfault._subjects.functions import MadeWebApplication
from pytest_llmfault._subjects.program import finish
from pytest_llmfault._subjects.subject import Conditions, Play
from pytest_llmfault._subjects.web.application import WebApplication

_MOST_CALLS = 8


class _CallOutcome(NamedTuple):
    attempts: Sequence[Attempt]
    complaint: str | None  # None if the call worked, or failed only for a bad request
    missed: dict[str, bool]  # as in `Keys`
    given: tuple[str, ...]  # the keys that lookups got
    first_uses: FirstUses

    @property
    def progress(self) -> tuple[bool, int]:
        return self.complaint is None, len(self.attempts)

    def differs_from(self, earlier: "_CallOutcome", added: Sequence[str]) -> bool:
        """Whether the keys that were added have changed anything."""
        looks_further = self.missed.keys() - {*earlier.missed, *added}
        ends_alike = (self.progress, self.complaint) == (earlier.progress, earlier.complaint)
        return bool(looks_further) or not ends_alike


def settle_keys(simulation: Simulation, named: NamedSubject, prompt: str, keys: Keys) -> None:
    """Adds to `keys` what a healthy call needs. The application must then be imported anew."""
    warmer = Warmer()

    def call(*added: str) -> _CallOutcome:
        outcome = in_fork(simulation, lambda: _call(simulation, named, prompt, keys, added))
        warmer.warm(outcome.first_uses, outcome.attempts)
        return outcome

    try:
        added: tuple[str, ...] = ()
        outcome = call()
        if outcome.complaint is not None and (optional := set(outcome.given) - keys.withheld):
            # A key that we gave may have turned on something that does not work.
            keys.missed |= dict.fromkeys(optional, False)
            if (without := call()).progress > outcome.progress:
                outcome = without
            else:
                keys.missed = {k: v for k, v in keys.missed.items() if k not in optional}
        tried, latest = added, outcome
        for _ in range(_MOST_CALLS):
            if not (wanted := _wanted(latest, keys, tried)):
                break
            tried += wanted
            earlier, latest = latest, call(*tried)
            if latest.differs_from(earlier, wanted):
                added, outcome = added + wanted, latest
        keys.missed |= outcome.missed
        extra = [name for name in _optional(outcome, keys) if name not in (*added, *outcome.given)]
        if extra and _is_alike(call(*added, *extra), outcome):
            added += tuple(extra)
    except ChildLost:
        return  # The first scenario will be lost in the same way, and say where.
    keys.add(added)


def _wanted(outcome: _CallOutcome, keys: Keys, tried: Sequence[str]) -> tuple[str, ...]:
    """The keys to try next: those in the error, the last one missed, or every provider's."""
    if outcome.complaint is None or REFUSAL in outcome.complaint:
        return ()

    def untried(names: Sequence[str]) -> tuple[str, ...]:
        unset = (name for name in names if name not in tried and not os.environ.get(name))
        return tuple(dict.fromkeys(unset))

    words = outcome.complaint.upper()
    in_error = untried([found[0] for found in KEY_NAME.finditer(words)])
    if in_error or outcome.attempts:
        # An error may offer a choice, while settings list each field that they lack.
        return in_error[:1] if outcome.missed.keys() & set(in_error) else in_error
    by_the_user = untried([name for name, is_the_users in outcome.missed.items() if is_the_users])
    return by_the_user[-1:] or (untried(keys.spare) if "KEY" in words else ())


def _optional(outcome: _CallOutcome, keys: Keys) -> list[str]:
    """Keys that may turn on a fallback or a tool, which is worth auditing."""
    if outcome.complaint is not None or not outcome.attempts:
        return []
    if not any(attempt.request.tools for attempt in outcome.attempts):
        return keys.left_unset
    missed = [name for name, is_the_users in keys.missed.items() if is_the_users]
    others = [name for name in missed if name.endswith("_API_KEY") and name not in keys.withheld]
    return [*keys.left_unset, *others]


def _is_alike(one: _CallOutcome, other: _CallOutcome) -> bool:
    """Whether the first works too, and no other provider has been chosen."""
    return one.complaint is None and one.attempts[0].target == other.attempts[0].target


def _call(
    simulation: Simulation, named: NamedSubject, prompt: str, keys: Keys, added: Sequence[str]
) -> _CallOutcome:
    keys.add(added)
    record, loaded = Record(), Loaded()
    with reimporting(named.module) if added else nullcontext():
        try:
            program = load(named)
            with StandInExecutor(program, Conditions(simulation)) as executor:
                record = finish(executor.observe(Play(Scenario((Ask(prompt),))))).record
            # A web application whose requests have yet to be found need only start.
            only_starts = isinstance(program, WebApplication) and program.target.request is None
            complaint = None if only_starts else _complaint(record)
        except MadeWebApplication:
            raise
        except (Exception, SystemExit) as error:
            # Our own message about a failed import has only an excerpt of the application's.
            original = error.__context__ if isinstance(error, Unauditable) else None
            complaint = message_of(original or error)
        first_uses = loaded.take_new(simulation.provider.sources)
    require_in_time(record)
    missed = keys.missed | dict(record.missed_keys)
    return _CallOutcome(record.attempts, complaint, missed, record.given_keys, first_uses)


def _complaint(record: Record) -> str | None:
    if record.failed_assertion or not record.calls:
        return record.failed_assertion.message if record.failed_assertion else ""
    call = record.calls[-1]
    if record.attempts and (not has_failed(call) or any(each.defect for each in record.attempts)):
        return None
    errors = filter(None, (call.raised, call.raised and call.raised.deepest))
    said = [error.message for error in errors]
    said += call.snapshot.strings
    return " ".join([*said, *(line.message for line in record.logs)])
