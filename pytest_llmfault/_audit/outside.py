"""Keeps a printed test from the connections and programs that the audit has refused."""

from collections.abc import Iterable

from pytest_llmfault._model.events import Record
from pytest_llmfault._provider.outside import Confinement
from pytest_llmfault._reports.printing import call


def confining_line(records: Iterable[Record], confinement: Confinement | None) -> list[str]:
    """What a printed test needs in order to do no more harm than the audit did, if anything."""
    if confinement is None:
        return []
    if not any(
        record.refused_hosts
        or (record.programs and not (confinement.allows_subprocess and record.simulated))
        for record in records
    ):
        return []
    arguments = [f"allow_hosts={list(confinement.hosts)!r}"] if confinement.hosts else []
    if confinement.allows_subprocess:
        arguments.append("allow_subprocess=True")
    return [call("llmfault.confine", arguments)]
