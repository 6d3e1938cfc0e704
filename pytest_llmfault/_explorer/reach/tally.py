"""Gathers what each history of a search shows of its reach, without keeping the histories."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from pytest_llmfault._explorer.reach import clauses
from pytest_llmfault._explorer.reach.clauses import Clause
from pytest_llmfault._explorer.reach.functions import Functions, Scope, module_of, scope_at
from pytest_llmfault._explorer.reach.replies import SendingLines, reading_lines
from pytest_llmfault._explorer.reach.tools import ToolTally
from pytest_llmfault._model.code import Frame, Site
from pytest_llmfault._model.events import Record
from pytest_llmfault._model.stages import StageKey, stage_of
from pytest_llmfault._provider.sites import Sources
from pytest_llmfault._reports.reach import HandlerReach, Reach, StageReach, merged
from pytest_llmfault._reports.stored import short_file
from pytest_llmfault._safety.text import plain

IsTest = Callable[[Site], bool]


class _Arrival(NamedTuple):
    """An exception has come to an `except` or a `finally` of the application."""

    site: Site
    is_finally: bool
    was_entered: bool
    classes: tuple[str, ...]
    is_from_request: bool


class ReachTally:
    """Adding a history is cheap. The source is read only when `reach` is asked for."""

    def __init__(self, root: str | None = None, is_test: IsTest | None = None) -> None:
        """Files are named from `root`, or else from the working folder.

        By default, the test is the code that is waiting for this search.
        """
        self._root = Path(root) if root else None
        self._sources = Sources(root)
        self._is_test = is_test or self._is_waiting
        self._waiting: set[Site] = set()  # the lines on the stack of whoever asks for the reach
        self._stages: set[tuple[StageKey, str]] = set()  # each with a model that it asked
        self._request_paths: set[tuple[Frame, ...]] = set()
        self._tool_paths: set[tuple[Frame, ...]] = set()
        self._arrivals: set[_Arrival] = set()
        self._lines: set[tuple[str, int]] = set()
        self._tools = ToolTally()
        self._is_served = False
        # The sets only grow, so their sizes tell whether the source has to be read again.
        self._handlers_by_sizes: dict[tuple[int, ...], tuple[HandlerReach, ...]] = {}

    def add(self, record: Record) -> None:
        self._stages.update((stage_of(attempt), attempt.model) for attempt in record.attempts)
        for attempt in record.all_attempts:
            self._request_paths.update((attempt.path, attempt.reader_path))
        self._tool_paths.update(run.path for run in record.tool_runs)
        for run in record.handlers:
            if run.kind in ("except", "finally") and run.path[-1].role == "application":
                classes = run.error.classes if run.error else ()
                is_finally, is_from_request = run.kind == "finally", run.attempt is not None
                self._arrivals.add(
                    _Arrival(run.site, is_finally, run.was_entered, classes, is_from_request)
                )
        self._lines |= record.lines
        self._is_served |= any(attempt.via_server for attempt in record.attempts)
        self._tools.add(record)

    def reach(self) -> Reach:
        self._waiting = {frame.site for frame in self._sources.current_path()}
        sites = {
            frame.site
            for path in self._request_paths | self._tool_paths
            for frame in path
            if frame.role == "application" and not self._is_test(frame.site)
        }
        files = {site.file for site in sites}
        # The recorder also hears of a library's lines, while an exception passes through them.
        ran = filter(self._sources.source_of, {file for file, _ in self._lines})
        functions = Functions(files.union(ran), self._lines)
        tools = self._tools.tools(functions)
        sizes = len(self._request_paths), len(sites), len(self._arrivals), len(self._lines)
        if sizes not in self._handlers_by_sizes:
            self._handlers_by_sizes = {sizes: tuple(self._handlers(sites, functions))}
        found = Reach(
            stages=tuple(self._stages_reached()),
            tools=tuple(tool._replace(name=plain(tool.name)) for tool in tools),
            handlers=self._handlers_by_sizes[sizes],
            through_server=self._is_served,
            unreadable=tuple(self._shown(file) for file in files if not module_of(file).node.body),
        )
        return merged([found])  # This sorts it.

    def _is_waiting(self, site: Site) -> bool:
        return site in self._waiting

    def _stages_reached(self) -> Iterator[StageReach]:
        for stage, model in self._stages:
            own = [site for site in stage if self._sources.source_of(site.file)]
            through = [self._shown_site(site) for site in stage if site not in own]
            # If a test calls the SDK itself, its line is the only place there is.
            own = [site for site in own if not self._is_test(site)] or own[-1:]
            *callers, place = [*map(self._shown_site, own)] or [Site("", 0, "")]
            yield StageReach(place.file, place.line, plain(model), tuple(callers), tuple(through))

    def _handlers(self, on_paths: set[Site], functions: Functions) -> Iterator[HandlerReach]:
        places = {(scope, site.line) for site in on_paths if (scope := scope_at(site))}
        places |= reading_lines(self._senders(on_paths), functions)
        listed = {
            clause
            for function, line in places
            if not self._is_test(Site(function.file, line, function.name))
            for clause in clauses.guarding(function, line, functions)
        }
        entered: set[Clause] = set()
        for arrival in self._arrivals:
            clause = clauses.clause_at(arrival.site, is_finally=arrival.is_finally)
            if clause is None or self._is_test(arrival.site):
                continue
            # A failure may come by a way that the source does not show, such as a queue.
            if arrival.is_from_request:
                # An `except` does not guard the `else` from which it may have come to a `finally`.
                of_its_try = clauses.clauses_of(clause.file, clause.statement)
                listed.update(of_its_try if clause.handler else [clause])
            if arrival.was_entered or clause.raises_again_unseen(arrival.classes):
                entered.add(clause)
        for clause in listed:
            reached = clauses.was_reached(clause, entered, self._lines)
            yield HandlerReach(self._shown(clause.file), clause.line, reached, plain(clause.text))

    def _senders(self, on_paths: set[Site]) -> dict[Scope, SendingLines]:
        further_along: dict[Site, set[str]] = defaultdict(set)
        for path in self._request_paths:
            for index, frame in enumerate(path):
                if frame.site in on_paths:
                    further_along[frame.site].update(f.site.function for f in path[index + 1 :])
        senders: dict[Scope, dict[int, set[str]]] = defaultdict(dict)
        for site, names in further_along.items():
            if function := scope_at(site):
                senders[function][site.line] = names
        return dict(senders)

    def _shown_site(self, site: Site) -> Site:
        return Site(self._shown(site.file), site.line, plain(site.function))

    def _shown(self, file: str) -> str:
        return plain(Path(short_file(file, self._root)).as_posix())
