"""The subject that is a command."""

import os
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import AsyncExitStack, ExitStack, contextmanager
from dataclasses import replace

from pytest_llmfault._model.commands import CommandResult
from pytest_llmfault._model.errors import HarnessError
from pytest_llmfault._model.events import Attempt
from pytest_llmfault._model.observations import Observation
from pytest_llmfault._model.owners import claim_package_of, owning
from pytest_llmfault._provider import Provider
from pytest_llmfault._provider.local_servers import unix_sockets
from pytest_llmfault._provider.outside import reaches_no_host
from pytest_llmfault._reports.printing import block, call
from pytest_llmfault._reports.source import SourceWriter
from pytest_llmfault._simulation.forking import warming
from pytest_llmfault._simulation.simulation import Simulation
from pytest_llmfault._subjects import served
from pytest_llmfault._subjects.actions import Invoke
from pytest_llmfault._subjects.commands import preloading, python_calls, served_calls
from pytest_llmfault._subjects.commands.command_lines import python_line
from pytest_llmfault._subjects.commands.results import result_of
from pytest_llmfault._subjects.inputs import has_prompt, with_prompt
from pytest_llmfault._subjects.program import Program
from pytest_llmfault._subjects.subject import Conditions, OpenWorkspace, Play
from pytest_llmfault._transports.patches import active_provider
from pytest_llmfault._workspace import CommandFiles, Workspace

__tracebackhide__ = True


class Command(Program):
    """Calling this gives a context manager, inside which the command can be run."""

    can_overlap = False
    calls_are_processes = True

    def __init__(self, argv: Sequence[str | os.PathLike[str]], stdin: str | None = None) -> None:
        super().__init__()
        if not argv or not all(isinstance(word, str | os.PathLike) for word in argv):
            raise TypeError("Give each word as an argument, as in command('python', 'ask.py').")
        if not isinstance(stdin, str | None):
            raise TypeError(f"stdin must be text, and not {type(stdin).__name__}.")
        if not hasattr(os, "fork"):
            raise HarnessError("A command needs a platform with fork, such as Linux or macOS.")
        self._argv, self._stdin = tuple(os.fspath(word) for word in argv), stdin
        self._python = python_line(self._argv)
        self.keeps_real_time = self._python is None
        self.can_cancel = not self.keeps_real_time
        self.takes_prompts = has_prompt((self._argv, stdin))
        self._warmer, self._pid = warming.Warmer(), os.getpid()
        self._attempts: Sequence[Attempt] = ()  # of the latest scenario
        self._written: dict[str, str] = {}  # by the calls of the latest instance

    @property
    def name(self) -> str:
        return shlex.join(self._argv)

    def __repr__(self) -> str:
        return f"<command {os.path.basename(self._argv[0])}>"

    @contextmanager
    def __call__(self) -> Iterator[Callable[..., CommandResult]]:
        """Gives `run(prompt)`. What its calls do to files is undone when the block ends."""
        self.claim_own_package()
        with Workspace(), self._instance() as invoke:
            yield invoke

    def claim_own_package(self) -> None:
        if module := self._python and self._python.main_module:
            claim_package_of(module)

    async def start(self, simulation: Simulation, exits: AsyncExitStack, on_loop: bool) -> Invoke:
        return exits.enter_context(self._instance())

    @contextmanager
    def _instance(self) -> Iterator[Callable[..., CommandResult]]:
        self._written = {}
        provider, url = _provider(), ""
        confinement = provider.outside.confinement
        # Only a network of its own can confine a program whose connections we cannot see.
        is_cut_off = self.keeps_real_time and reaches_no_host(confinement)
        with ExitStack() as exits:
            files = exits.enter_context(CommandFiles(unix_sockets, own_network=is_cut_off))
            if self.keeps_real_time:
                served_calls.require_harmless(provider, os.path.basename(self._argv[0]), files)
                url = exits.enter_context(served.serving(provider, unbound=files.unbound_socket))

            def run(prompt: str = "") -> CommandResult:
                return self._run(prompt, files, url)

            line = self._python
            program = line.target if line and line.kind != "code" else self._argv[0]
            run.__name__ = os.path.basename(program)
            yield run

    def _run(self, prompt: str, files: CommandFiles, url: str) -> CommandResult:
        provider, stdin = _provider(), with_prompt(self._stdin, prompt)
        earlier = len(provider.journal.attempts)
        if self._python:
            line = replace(self._python, arguments=with_prompt(self._python.arguments, prompt))
            ending = python_calls.call(provider, line, stdin, files)
        else:
            ending = served_calls.call(provider, with_prompt(self._argv, prompt), stdin, files, url)
        provider.journal.hang_up(since=earlier)
        self._written |= ending.files
        self.learned.changes_files |= bool(ending.files)
        return result_of(ending, os.path.basename(self._argv[0]))

    async def play(
        self, play: Play, conditions: Conditions, open_workspace: OpenWorkspace
    ) -> Observation:
        if os.getpid() == self._pid:  # A fork leaves this to its parent.
            while warming.used_by_forks:
                self._warmer.warm(warming.used_by_forks.pop(), self._attempts)
        seen = await super().play(play._replace(reads_files=False), conditions, open_workspace)
        self._attempts = seen.record.all_attempts
        return replace(seen, written=self._written) if play.reads_files else seen

    @contextmanager
    def searching(self, conditions: Conditions) -> Iterator[None]:
        confinement = conditions.simulation.project.confinement
        with owning(()):
            self.claim_own_package()
            if self._python and confinement and confinement.is_audit:
                preloading.preload(self._python, conditions.simulation.provider)
            with super().searching(conditions):
                yield

    def as_argument(self, source: SourceWriter) -> str:
        arguments = [repr(word) for word in self._argv]
        if self._stdin is not None:
            arguments.append(f"stdin={self._stdin!r}")
        return call(f"{source.use('apps')}.command", arguments)

    def printed(self, source: SourceWriter, statements: Callable[[str], list[str]]) -> list[str]:
        if (definition := f"command = {self.as_argument(source)}") not in source.definitions:
            source.definitions.append(definition)
        return ["with command() as ask:", block(statements("ask"))]


def _provider() -> Provider:
    if (provider := active_provider()) is None:
        raise HarnessError("A command can be run only while the llmfault fixture is in use.")
    return provider
