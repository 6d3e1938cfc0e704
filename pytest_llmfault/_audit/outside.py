"""What the audit says of traffic that it could not simulate."""

from collections.abc import Iterable

from pytest_llmfault._model.events import Record


def refusals(records: Iterable[Record]) -> list[str]:
    hosts = sorted({host for record in records for host in record.refused_hosts})
    return [
        f"A connection to {host} was refused, since the audit would repeat it hundreds of times. "
        f"To let it through, pass --allow-host {host}. For a model's gateway, use --map-host."
        for host in hosts
    ]


def why_unseen(record: Record) -> list[str]:
    """Where a call's requests went instead, if none was to a model."""
    return refusals([record]) + [
        f"It sent {each.line} to {each.origin}. If that asks a model, the cause is an API that "
        "cannot be simulated, or an HTTP stack that needs --serve."
        for each in record.undeclared
    ]
