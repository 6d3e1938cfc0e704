"""Each fact in each row of the table of known libraries holds for the real library."""

import linecache
import logging
from dataclasses import fields, replace
from importlib import import_module
from traceback import extract_tb

import pytest

from pytest_llmfault import HarnessError, SpecViolation, faults, specs
from pytest_llmfault._audit.keys import dummy_for, keys_on_demand
from pytest_llmfault._harness.harness import simulation_of
from pytest_llmfault._model.libraries import LIBRARIES, Library
from pytest_llmfault._model.owners import Owners
from pytest_llmfault._transports.httpx_upstream import is_in_process
from pytest_llmfault._workspace import Workspace
from tests.frameworks import library_uses as uses
from tests.loopback import loopback_server
from tests.sdks import chat
from tests.specs.edges.support import UNSEEN, verdict

# The uses that check each role, and each other field of a row.
USES = {
    "sdk": uses.REQUESTS,
    "retrier": uses.RETRYING,
    "plumbing": uses.FAILURES,
    "connection_errors": uses.ERRORS,
    "retry_counter": uses.RETRIED_REQUESTS,
    "logs_traffic": uses.TRAFFIC,
    "in_process_transports": uses.TRANSPORTS,
    "sends_keys": uses.KEY_READERS,
    "key_prefixes": uses.OWN_KEYS,
    "modules_that_keep_files": uses.WRITES,
    "tool_class": uses.TOOLS,
    "tool_closure_variable": {"agents": uses.TOOLS["agents"]},
    "injected_into_tools": uses.ANNOTATIONS,
}


def facts_in(library):
    stated = (f.name for f in fields(Library) if getattr(library, f.name) != f.default)
    return {library.role if name == "role" else name for name in stated}


def test_every_fact_in_the_table_has_its_check():
    assert all(map(facts_in, LIBRARIES.values())), "a row says nothing"
    stated = {(name, fact) for name, row in LIBRARIES.items() for fact in facts_in(row)}
    assert stated == {(name, fact) for fact, by_name in USES.items() for name in by_name}


def for_each_row_with(fact):
    return pytest.mark.parametrize(("name", "use"), USES[fact].items(), ids=list(USES[fact]))


@pytest.fixture
def library(name):
    return pytest.importorskip(name)


def findings_of(llmfault, *checked):
    with pytest.raises(SpecViolation) as raised:
        llmfault.check(*checked, strict=True)
    return {finding.rule: finding for finding in raised.value.findings}


@for_each_row_with("sdk")
def test_a_request_passes_through_the_sdk_and_no_other_library(library, llmfault, name, use):
    (attempt,) = llmfault.run(use, library).attempts
    assert {frame.role for frame in attempt.path if frame.package == name} == {"sdk"}
    assert not [frame for frame in attempt.path if frame.role == "library"]


# Mistral's SDK always has a timeout.
@pytest.mark.parametrize("name", [name for name in uses.REQUESTS if name != "mistralai"])
def test_an_endless_hang_is_the_applications_and_high_with_any_sdk(library, llmfault, name):
    llmfault.inject("hang")
    llmfault.run(uses.REQUESTS[name], library)
    finding = findings_of(llmfault)["no-timeout"]
    assert (finding.impact, finding.owner) == ("high", "application")
    assert finding.at.file == uses.__file__


@for_each_row_with("retrier")
def test_a_retriers_mistake_is_shown_where_it_was_set_up(library, llmfault, use):
    @use(library)
    def ask(prompt):
        return chat(prompt, max_retries=0)

    llmfault.inject("auth_error")
    llmfault.run(ask, "Hi")
    finding = findings_of(llmfault)["permanent-retried"]
    assert finding.owner == "application"
    assert linecache.getline(finding.at.file, finding.at.line).strip() == "@use(library)"


def test_a_tracer_that_looks_like_an_sdk_does_not_hide_the_retrier(llmfault):
    tenacity = import_module("tenacity")

    @import_module("langsmith").traceable
    def ask(prompt):
        return retried(prompt)

    @tenacity.retry(wait=tenacity.wait_fixed(1))
    def retried(prompt):
        return chat(prompt, max_retries=0)

    llmfault.inject("auth_error")
    llmfault.run(ask, "Hi")
    at = findings_of(llmfault)["permanent-retried"].at
    assert "@tenacity.retry" in linecache.getline(at.file, at.line)


@for_each_row_with("plumbing")
def test_plumbing_is_left_out_of_an_exceptions_path(library, llmfault, name, use):
    call = llmfault.run(use, library)
    passed = {Owners().of(line.filename).package for line in extract_tb(call.error.__traceback__)}
    assert name in passed
    assert name not in {frame.package for frame in call.raised.path}


CLASSES = [
    *(
        (module, class_name, ["tools-too-few-attempts"])
        for name, (module, _) in uses.ERRORS.items()
        for class_name in LIBRARIES[name].connection_errors
    ),
    *((module, unrelated, UNSEEN) for module, unrelated in uses.ERRORS.values()),
]


@pytest.mark.parametrize(("module", "class_name", "rules"), CLASSES)
def test_only_a_connection_error_is_owed_a_retry(llmfault, module, class_name, rules):
    class Failure(getattr(import_module(module), class_name)):
        """Each of the libraries' classes would want arguments of its own."""

        __init__, __repr__, __str__ = Exception.__init__, Exception.__repr__, Exception.__str__

    llmfault.run(llmfault.tool(lambda: "ok", faults.tool_error(Failure), name="get"))
    assert verdict(llmfault, specs.Tools(max_attempts=3, feed_back=False)) == rules


@for_each_row_with("retry_counter")
@pytest.mark.parametrize("is_async", [False, True])
def test_an_sdks_retries_are_counted(library, llmfault, use, is_async):
    llmfault.inject(faults.unavailable(times=2))
    call = llmfault.run(use[is_async], library)
    assert [attempt.sdk_retry for attempt in call.attempts] == [0, 1, 2]


@for_each_row_with("retry_counter")
@pytest.mark.parametrize(
    "renamed", [{"module": ".moved"}, {"functions": ("moved",)}, {"variable": "moved"}], ids=str
)
def test_a_counter_that_has_moved_is_reported(library, llmfault, monkeypatch, name, use, renamed):
    row = LIBRARIES[name]
    monkeypatch.setitem(
        LIBRARIES, name, replace(row, retry_counter=row.retry_counter._replace(**renamed))
    )
    with pytest.raises(HarnessError, match=f"{name} .* is not supported: it has no .*moved"):
        llmfault.run(use[0], library)


@for_each_row_with("logs_traffic")
def test_a_log_of_traffic_is_not_the_applications(
    library, llmfault, caplog, monkeypatch, tmp_path, name, use
):
    monkeypatch.chdir(tmp_path)
    with loopback_server() as server, caplog.at_level(logging.DEBUG, name):
        use(library, server.url)
        logging.getLogger(name).info("The application may use any logger.")
    assert name in {Owners().of(logged.pathname).package for logged in caplog.records}
    record = simulation_of(llmfault).provider.record()
    assert [log.message for log in record.logs] == ["The application may use any logger."]


@for_each_row_with("in_process_transports")
def test_a_transport_into_an_application_is_known(library, name, use):
    transports = use(library)
    assert len(transports) == len(LIBRARIES[name].in_process_transports)
    assert all(is_in_process(type(transport)) for transport in transports)


@for_each_row_with("sends_keys")
def test_a_key_is_read_as_by_an_sdk(library, llmfault, use):
    with keys_on_demand() as keys:
        assert "DEEPSEEK_API_KEY" in keys.withheld
        use(library)
    assert [attempt.status for attempt in llmfault.history.attempts] == [200]


@for_each_row_with("key_prefixes")
def test_a_dummy_key_is_taken_for_the_librarys_own(library, name, use):
    for variable, prefix in LIBRARIES[name].key_prefixes:
        value = dummy_for(variable)
        assert use(library, value)
        assert not use(library, value.removeprefix(prefix))


@for_each_row_with("modules_that_keep_files")
def test_a_test_tools_files_outlast_a_scenario(library, tmp_path, monkeypatch, use):
    monkeypatch.chdir(tmp_path)
    with Workspace():
        use(library)
        (tmp_path / "the application's").write_text("simulated")
    assert list(tmp_path.iterdir())
    assert not (tmp_path / "the application's").exists()


def stock(item: str) -> str:
    """Says whether the item is in stock."""
    return item


@for_each_row_with("tool_class")
def test_a_tool_object_is_watched_at_its_function(library, llmfault, use):
    make, run = use
    tool = llmfault.tool(make(library, stock))
    assert run(tool, {"item": "tea"}) == "tea"
    assert [(run.name, run.arguments) for run in llmfault.history.tool_calls] == [
        ("stock", {"item": "tea"})
    ]


@for_each_row_with("tool_closure_variable")
def test_a_closure_variable_that_has_moved_is_reported(library, llmfault, monkeypatch, name, use):
    monkeypatch.setitem(LIBRARIES, name, replace(LIBRARIES[name], tool_closure_variable="moved"))
    with pytest.raises(HarnessError, match="is not supported: it has no variable 'moved'"):
        llmfault.tool(use[0](library, stock))


def test_an_agent_that_is_a_tool_has_no_such_variable(llmfault):
    agents = import_module("agents")
    tool = llmfault.tool(agents.Agent("Clerk").as_tool("stock", "Knows the stock."))
    assert uses.run_agents_tool(tool, {"input": "tea"})
    assert [(run.name, run.outcome) for run in llmfault.history.tool_calls] == [("stock", "ok")]


@for_each_row_with("injected_into_tools")
def test_what_a_framework_injects_is_no_argument(library, llmfault, name, use):
    annotations = use(library)
    assert len(annotations) == len(LIBRARIES[name].injected_into_tools)
    for annotation in (*annotations, str):

        def look_up(item: str, extra: annotation):
            return item

        llmfault.tool(look_up)("tea", "extra")
    *injected, ordinary = (set(run.arguments) for run in llmfault.history.tool_calls)
    assert injected == [{"item"}] * len(annotations)
    assert ordinary == {"item", "extra"}
