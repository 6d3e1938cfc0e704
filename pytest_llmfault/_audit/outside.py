"""What the audit says of the connections and programs that it could not simulate."""

from collections.abc import Collection, Iterable

from pytest_llmfault._model.events import Record
from pytest_llmfault._provider.outside import Confinement
from pytest_llmfault._reports.printing import call
from pytest_llmfault._workspace import is_overlaid


def refusals(records: Collection[Record], confinement: Confinement | None) -> list[str]:
    notes = []
    for host in sorted({host for record in records for host in record.refused_hosts}):
        notes.append(
            f"A connection to {host} was refused, since the audit would repeat it hundreds of "
            f"times. To let it through, pass --allow-host {host}. For a model's gateway, use "
            "--map-host."
        )
    programs = sorted({name for record in records for name in record.programs})
    if programs and confinement and not confinement.allows_subprocess and not is_overlaid():
        notes.append(
            f"The application was not allowed to start {', '.join(programs)}, since on this system "
            "the audit cannot undo what a subprocess does to your files. If that is harmless, pass "
            "--allow-subprocess."
        )
    return notes


def confining_line(records: Iterable[Record], confinement: Confinement | None) -> list[str]:
    """What a printed test needs in order to do no more harm than the audit did, if anything."""
    if confinement is None:
        return []
    if not any(
        r.refused_hosts or (r.programs and not confinement.allows_subprocess) for r in records
    ):
        return []
    arguments = [f"allow_hosts={list(confinement.hosts)!r}"] if confinement.hosts else []
    if confinement.allows_subprocess:
        arguments.append("allow_subprocess=True")
    return [call("llmfault.confine", arguments)]


def why_unseen(record: Record, confinement: Confinement | None) -> list[str]:
    """Where a call's requests went instead, if none was to a model."""
    return refusals([record], confinement) + [
        f"It sent {each.line} to {each.origin}. If that asks a model, the cause is an API that "
        "cannot be simulated, or an HTTP stack that needs --serve."
        for each in record.undeclared
    ]
