"""`llmfault audit` on a compiled LangGraph graph."""

import shlex
import sys

import pytest

from pytest_llmfault._cli import main
from tests.audit.test_functions import BUGGY, QUICK, assert_reproduced

pytest.importorskip("langgraph")

GRAPH = """
from langgraph.graph import START, StateGraph
from typing_extensions import TypedDict

class State(TypedDict):
    topic: str
    article: str

def write(state):
    return {"article": complete(state["topic"])}

graph = StateGraph(State).add_node(write).add_edge(START, "write").compile()
"""


def test_the_suggested_command_audits_the_graph(project, monkeypatch, capfd):
    monkeypatch.setattr(sys, "path", [*sys.path])
    project.makepyfile(pipeline=BUGGY + GRAPH)
    assert main(["audit", "pipeline:graph"]) == 2
    words = shlex.split(capfd.readouterr().err.splitlines()[-1])
    assert words == ["pipeline:graph.ainvoke", "--args", '[{"topic": "{prompt}"}]']
    assert main(["audit", *words, *QUICK]) == 1
    assert_reproduced(project, capfd.readouterr().out)
