"""Keeps a sweep's reruns from reaching a provider or changing a recording."""

import copy
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import lru_cache
from typing import Any
from unittest import mock

from pytest_llmfault._simulation.project import Listener, Project, using
from pytest_llmfault._simulation.simulation import Options, Simulation

__tracebackhide__ = True


@contextmanager
def offline(project: Project) -> Iterator[Simulation]:
    """This must also surround the fixtures that outlive one rerun."""
    project = replace(project, record="none", listener=Listener())
    with using(project), ExitStack() as exits:
        if importlib.util.find_spec("vcr"):
            _protect_cassettes(exits)
            _parse_cassettes_once(exits)
        # The guard uses real time, or a wider fixture's threads would end with the first rerun.
        guard = Simulation(Options(virtual_time=False, hosts=project.hosts), project)
        guard.start()
        exits.callback(guard.stop)
        yield guard


def _protect_cassettes(exits: ExitStack) -> None:
    from vcr.cassette import Cassette
    from vcr.record_mode import RecordMode

    def store(cassette: Any, mode: object) -> None:
        vars(cassette)["record_mode"] = mode

    replay_only = property(lambda _: RecordMode.NONE, store)
    exits.enter_context(mock.patch.object(Cassette, "record_mode", replay_only, create=True))
    exits.enter_context(mock.patch.object(Cassette, "_save", return_value=None))
    # pytest-recording's "rewrite" mode deletes the file before vcrpy is asked.
    if recording := sys.modules.get("pytest_recording._vcr"):
        merge = recording.merge_kwargs

        def merge_kwargs(*args: object) -> dict[str, object]:
            return {**merge(*args), "record_mode": "none"}

        exits.enter_context(mock.patch.object(recording, "merge_kwargs", merge_kwargs))


def _parse_cassettes_once(exits: ExitStack) -> None:
    from vcr.serializers import yamlserializer

    parse = lru_cache(maxsize=8)(yamlserializer.deserialize)
    exits.enter_context(
        mock.patch.object(yamlserializer, "deserialize", lambda text: copy.deepcopy(parse(text)))
    )
