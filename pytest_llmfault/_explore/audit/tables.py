"""The application's reactions as the cells of a table."""

from collections.abc import Sequence
from typing import NamedTuple, get_args

from pytest_llmfault._explore.audit.behaviour import Conduct, Reaction
from pytest_llmfault._model.faults import Fault, Severity

COLUMNS = ("Fault", "Attempts", "Waits (s)", "Time", "Then asks", "Caller gets")
_MOST_WAITS = 8
_MOST_ERRORS = 3
_FEWEST_UNNAMED = 3


class Row(NamedTuple):
    cells: tuple[str, ...]
    breaks_a_rule: bool


def heading(conduct: Conduct) -> str:
    before = " and ".join(outage.target or "" for outage in conduct.stop.way)
    return f"When {conduct.target} fails" + (f", after {before}" if before else "")


def cells(reaction: Reaction) -> tuple[str, ...]:
    return name_of(reaction.fault), *_traffic(reaction), _outcome([reaction])


def grouped_rows(conduct: Conduct) -> list[Row]:
    """One row for each way to react. A severity's commonest way does not name its faults."""
    alike: dict[object, list[Reaction]] = {}
    for each in conduct.reactions:
        # Which of an SDK's exceptions it is matters less than that it is a slip of the code's.
        slip = each.error if each.error and each.error.__module__ == "builtins" else None
        key = _traffic(each), each.outcome, slip, each.breaks_a_rule
        alike.setdefault(key, []).append(each)
    groups = sorted(alike.values(), key=lambda group: -group[0].attempts)
    labels: list[list[str]] = [[] for _ in groups]
    unnamed = [[reaction.fault for reaction in group] for group in groups]
    for severity in get_args(Severity):
        counts = [sum(fault.severity == severity for fault in faults) for faults in unnamed]
        if max(counts) >= _FEWEST_UNNAMED:
            index = counts.index(max(counts))
            labels[index].append(f"{severity} faults" + "*" * (max(counts) < sum(counts)))
            unnamed[index] = [fault for fault in unnamed[index] if fault.severity != severity]
    rows = []
    for group, severities, faults in zip(groups, labels, unnamed, strict=True):
        names = ", ".join([*severities, *map(name_of, faults)])
        rows.append(Row((names, *_traffic(group[0]), _outcome(group)), group[0].breaks_a_rule))
    return rows


def name_of(fault: Fault) -> str:
    if fault.retry_after is not None:
        return f"Retry-After={fault.retry_after:g}"
    return repr(fault).removeprefix("faults.").removesuffix("()")


def _traffic(reaction: Reaction) -> tuple[str, str, str, str]:
    attempts = str(reaction.attempts)
    if reaction.is_endless:
        attempts = "endless"
    elif reaction.by_sdk:
        own = reaction.attempts - reaction.by_sdk
        attempts += " (SDK)" if own == 1 else f" ({own} x SDK)"
    waits = [*map(_number, reaction.waits[:_MOST_WAITS])]
    if reaction.is_endless:
        waits[3:] = ["..."]
    elif len(reaction.waits) > _MOST_WAITS:
        waits.append("...")
    time = "for ever" if reaction.outcome == "nothing" else f"{_number(reaction.seconds)} s"
    then = ", ".join(target.partition("/")[2] for target in reaction.then)
    return attempts, " ".join(waits) or "-", time, then or "-"


def _outcome(reactions: Sequence[Reaction]) -> str:
    errors = list(dict.fromkeys(each.error.__name__ for each in reactions if each.error))
    if len(errors) > _MOST_ERRORS:
        errors[_MOST_ERRORS - 1 :] = [f"{len(errors) - _MOST_ERRORS + 1} other exceptions"]
    return reactions[0].outcome.replace("an exception", ", ".join(errors))


def _number(seconds: float) -> str:
    return f"{seconds:.0f}" if seconds >= 10 else f"{round(seconds, 1 if seconds >= 0.1 else 3):g}"
