"""What a `verify` that passed has covered."""

from collections.abc import Mapping
from dataclasses import dataclass
from textwrap import fill
from typing import final

from pytest_llmfault import _reports
from pytest_llmfault._checks.rules import count
from pytest_llmfault._model.errors import Finding


@final
@dataclass(frozen=True, kw_only=True)
class Coverage:
    """What `verify` put to the test. Print it for a summary."""

    scenarios: int
    attempts: int
    targets: tuple[str, ...]  # the models that the application reached
    kinds: frozenset[str]  # of the faults that fired
    clauses: Mapping[str, frozenset[str]]  # for each spec, by its repr
    warnings: tuple[Finding, ...]  # one for each rule

    def __str__(self) -> str:
        lines = [
            f"Verified in {count(self.scenarios, 'scenario')}, with "
            f"{count(self.attempts, 'request')} and {count(len(self.kinds), 'kind')} of fault.",
            f"Models: {', '.join(self.targets)}",
            *(f"{spec}: {'; '.join(sorted(clauses))}" for spec, clauses in self.clauses.items()),
            *(f"WARNING {warning.rule}: {warning.message}" for warning in self.warnings),
        ]
        return "\n".join(fill(_reports.plain(line), 96, subsequent_indent="    ") for line in lines)
