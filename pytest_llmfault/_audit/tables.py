"""The application's reactions as the cells of a table."""

from collections.abc import Sequence
from typing import NamedTuple, get_args

from pytest_llmfault._analysis.wording import abridged
from pytest_llmfault._audit.behaviour import Behaviour, Reaction
from pytest_llmfault._model.commands import CHOSEN_EXIT
from pytest_llmfault._model.faults import ErrorStatus, Fault, Severity, has_trait
from pytest_llmfault._reports.findings import place

COLUMNS = ("Fault", "Attempts", "SDK retries", "Waits (s)", "Time", "Then asks", "Caller gets")
_MOST_WAITS = 8
_MOST_ERRORS = 3
_WAITS_OF_ENDLESS = 3
_FEWEST_UNNAMED = 3


class Row(NamedTuple):
    cells: tuple[str, ...]
    breaks_a_rule: bool


def heading(behaviour: Behaviour) -> str:
    outages = behaviour.endpoint.outages
    before = " and ".join(outage.target or "every model" for outage in outages)
    when = f"{behaviour.route}, when" if behaviour.route else "When"
    return f"{when} {behaviour.target} fails{place_of_stage(behaviour)}" + (
        f", after {before}" if before else ""
    )


def place_of_stage(behaviour: Behaviour) -> str:
    """Names a stage by the innermost line that sets it apart, if its model has several."""
    stage = behaviour.stage
    profile = behaviour.profile
    alike = (
        each for each in (*profile.endpoints, *profile.branches) if each is not behaviour.endpoint
    )
    stages = (each for one in (behaviour.endpoint, *alike) for each in one.stages)
    others = [each.key for each in stages if each.target == behaviour.target and each is not stage]
    if not stage or not stage.key or not others:
        return ""
    # The fewer stages pass through a line, the better it tells them apart.
    site = min(reversed(stage.key), key=lambda site: sum(site in key for key in others))
    return f" at {place(site)}"


def cells(reaction: Reaction) -> tuple[str, ...]:
    return name_of(reaction.fault), *_traffic(reaction), _outcome([reaction])


def grouped_rows(behaviour: Behaviour) -> list[Row]:
    """Makes one row for each way to react.

    The row that has most of a severity's faults names the severity, and not each of them.
    """
    alike: dict[object, list[Reaction]] = {}
    for reaction in behaviour.reactions:
        # The SDK's exceptions share a row. A built-in one suggests a bug, and gets its own.
        bug = reaction.error.name if reaction.error and reaction.error.is_built_in else None
        is_chosen = reaction.error is not None and reaction.error.classes[0] == CHOSEN_EXIT
        key = _traffic(reaction), reaction.outcome, bug, is_chosen, reaction.breaks_a_rule
        alike.setdefault(key, []).append(reaction)
    groups = sorted(alike.values(), key=lambda group: -group[0].attempts)
    labels: list[list[str]] = [[] for _ in groups]
    unnamed = [[reaction.fault for reaction in group] for group in groups]
    for severity in get_args(Severity):
        counts = [sum(fault.severity == severity for fault in faults) for faults in unnamed]
        if max(counts) >= _FEWEST_UNNAMED:
            index = counts.index(max(counts))
            has_all = max(counts) == sum(counts)
            labels[index].append(f"{severity} faults" if has_all else f"other {severity} faults")
            unnamed[index] = [fault for fault in unnamed[index] if fault.severity != severity]
    rows = []
    for group, severities, faults in zip(groups, labels, unnamed, strict=True):
        names = ", ".join([*severities, *map(name_of, faults)])
        rows.append(Row((names, *_traffic(group[0]), _outcome(group)), group[0].breaks_a_rule))
    return rows


def name_of(fault: Fault) -> str:
    if fault.retry_after is not None:
        return f"Retry-After={fault.retry_after:g}"
    if isinstance(fault.effect, ErrorStatus) and has_trait(fault, "custom"):
        return f"http({fault.effect.status})"
    return repr(fault).removeprefix("faults.").removesuffix("()")


def _traffic(reaction: Reaction) -> tuple[str, ...]:
    attempts = str(reaction.attempts)
    # Real times differ by chance, which would give each fault a row of its own.
    number = _number if reaction.record.simulated else "{:.0f}".format
    waits = [*map(number, reaction.waits[:_MOST_WAITS])]
    if reaction.is_endless:
        # The audit stopped this retry loop, so the loop's own limit, if it has one, is not known.
        attempts += " or more"
        waits[_WAITS_OF_ENDLESS:] = ["..."]
    elif len(reaction.waits) > _MOST_WAITS:
        waits.append("...")
    time = "stopped" if reaction.outcome == "nothing" else f"{number(reaction.seconds)} s"
    then = ", ".join(target.partition("/")[2] for target in reaction.then)
    return attempts, str(reaction.by_sdk or "-"), " ".join(waits) or "-", time, then or "-"


def _outcome(reactions: Sequence[Reaction]) -> str:
    raised = (each.error for each in reactions if each.error)
    errors = list(dict.fromkeys(error.name for error in raised if error.classes[0] != CHOSEN_EXIT))
    got = reactions[0].outcome
    if got == "nothing":  # The call hung, so its error is only the harness stopping it.
        return got
    named = ", ".join(abridged(errors, _MOST_ERRORS, "{} other exceptions"))
    joint = " on " if reactions[0].record.calls[-1].snapshot.exit_status else ", then "
    return joint.join(filter(None, [got, named]))


def _number(seconds: float) -> str:
    return f"{seconds:.0f}" if seconds >= 10 else f"{round(seconds, 1 if seconds >= 0.1 else 3):g}"
