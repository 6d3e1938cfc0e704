"""The audit's `--baseline` and `--update-baseline`."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

from pytest_llmfault._cli.audit_jobs import AuditJob
from pytest_llmfault._cli.console import UsageError, writing
from pytest_llmfault._reports.baseline import BadBaseline, Baseline, Searched
from pytest_llmfault._reports.known import KnownFindings
from pytest_llmfault._safety.files import check_writable

_FLAG = "--update-baseline"


class SharedSearches:
    """A baseline knows an audit by its subject, so the tables of one subject settle it together.

    Otherwise each would drop what only the others find.
    """

    def __init__(self, jobs: Sequence[AuditJob]) -> None:
        self._awaited = Counter((job.baseline, job.named.name) for job in jobs)
        self._searched: defaultdict[Hashable, Searched] = defaultdict(Searched)

    def completed_by(self, job: AuditJob, searched: Searched) -> Searched | None:
        """What they all have found, if this was the last of them."""
        key = job.baseline, job.named.name
        self._searched[key].found += searched.found
        self._searched[key].tests |= searched.tests
        self._awaited[key] -= 1
        return None if self._awaited[key] else self._searched[key]


class AuditBaseline:
    def __init__(self, job: AuditJob) -> None:
        assert job.baseline
        self._root, self._path, arguments = job.folder, job.baseline, job.arguments
        self._name, self._updates = str(arguments.baseline), arguments.update_baseline
        try:
            is_read = self._path.exists() or not self._updates
            self._baseline = Baseline.read(self._path, self._root, _FLAG) if is_read else Baseline()
        except BadBaseline as error:
            raise UsageError(str(error)) from None
        if self._updates:
            with writing(self._path):
                check_writable(self._path)
        self.known = KnownFindings(self._baseline, self._root, updates=self._updates)
        self.known.begin(job.named.name)

    def settle(self, searched: Searched) -> list[str]:
        try:
            notes = self._baseline.settle(
                searched, self._root, self._path, self._name, flag=_FLAG, updates=self._updates
            )
        except BadBaseline as error:
            raise UsageError(str(error)) from None
        if searched.found:
            notes.append("The tables and the policy still show what the known findings do.")
        return notes
