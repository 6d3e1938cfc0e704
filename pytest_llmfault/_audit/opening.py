"""The first lines of a printed test, which give it the audit's environment and limits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from pytest_llmfault._model.keys import DUMMY_KEY
from pytest_llmfault._reports.findings import Case
from pytest_llmfault._reports.printing import PrintedTest
from pytest_llmfault._safety import secrets
from pytest_llmfault._safety.text import masked


@dataclass(frozen=True, kw_only=True)
class Opening:
    variables: Mapping[str, str]
    key_lines: Sequence[str]
    import_needs_keys: bool
    folders: Sequence[str]  # for `sys.path`
    hides_arguments: bool  # The application may parse `sys.argv`, which holds pytest's.
    confining: Sequence[str]

    def added_to(self, test: PrintedTest) -> PrintedTest:
        lines = [f"monkeypatch.setenv({k!r}, {_shown(k, v)!r})" for k, v in self.variables.items()]
        lines += self.key_lines
        lines += (f"monkeypatch.syspath_prepend({folder!r})" for folder in self.folders)
        if self.hides_arguments:
            lines.append("monkeypatch.setattr('sys.argv', ['app'])")
        if lines:
            header = test.header.replace("(llmfault)", "(llmfault, monkeypatch)")
            test = replace(test, header=header)
        if lines or self.import_needs_keys:
            test = test.importing_inside()
        return replace(test, body=[*lines, *self.confining, *test.body])

    def added_to_case(self, case: Case) -> Case:
        return replace(case, reproduction=case.reproduction and self.added_to(case.reproduction))


def _shown(name: str, value: str) -> str:
    """A simulated provider takes any key, so a dummy one stands in for a secret."""
    is_secret = secrets.is_credential(name) or masked(value, keep_prefix=False) == "***"
    return DUMMY_KEY if is_secret and value else value
