"""Tools that are reached through the real MCP client."""

import contextlib
import sys
from pathlib import Path

import httpx2
import mcp
import pytest
from mcp.client.streamable_http import streamable_http_client
from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

from pytest_llmfault import Inapplicable, SpecViolation, faults

ORDER = "order_status", {"order": "A17"}


def orders(done):
    server = MCPServer("orders", log_level="CRITICAL")

    @server.tool()
    async def order_status(order: str) -> dict[str, str]:
        done.append(order)
        return {"status": "sent"}

    @server.tool()
    async def broken(on_purpose: bool) -> str:
        raise ToolError("no stock") if on_purpose else RuntimeError("a secret")

    return server


def in_process(**options):
    return mcp.Client(orders([]), **options)


def over_stdio(**options):
    script = Path(__file__).parents[2] / "fixtures" / "helpdesk" / "order_system.py"
    server = mcp.StdioServerParameters(command=sys.executable, args=[str(script)])
    return mcp.Client(server, **options)


@contextlib.asynccontextmanager
async def over_http(**options):
    app = orders([]).streamable_http_app(json_response=True)
    async with (
        app.router.lifespan_context(app),
        httpx2.AsyncClient(transport=httpx2.ASGITransport(app)) as http,
    ):
        transport = streamable_http_client("http://127.0.0.1:9/mcp", http_client=http)
        async with mcp.Client(transport, mode="legacy", **options) as client:
            yield client


async def outcome(client, *call):
    try:
        result = await client.call_tool(*call or ORDER)
    except mcp.MCPError as error:
        return type(error).__name__, error.code
    return result.content[0].text if result.is_error else "ok"


async def one_call():
    async with in_process() as client:
        return await outcome(client)


@pytest.mark.parametrize(
    ("connect", "its_own"),
    [
        (in_process, []),
        pytest.param(over_stdio, ["response_lost", "connection_reset"], marks=pytest.mark.slow),
        (over_http, ["response_lost", "stream_cut", "unavailable", "http"]),
    ],
)
def test_each_failure_is_reported_as_the_sdk_reports_it(llmfault, connect, its_own):
    script = {
        faults.ok(): "ok",
        faults.tool_error(): "Error executing tool order_status",
        faults.tool_hang(): ("RequestTimeoutError", -32001),
        faults.stream_cut(): ("ConnectionClosedError", -32000),
        faults.unavailable(): ("MCPError", -32603),
        faults.malformed_body(): ("MCPError", -32700),
        faults.latency(1): "ok",
        faults.http(404): ("SessionNotFoundError", -32600),
    }

    async def use():
        async with connect(read_timeout_seconds=300) as client:
            llmfault.tool(client, *script)
            return [await outcome(client) for _ in range(len(script) + 1)]

    # The last call meets no fault, and finds the session still lost.
    assert llmfault.run(use).result() == [*script.values(), ("SessionNotFoundError", -32600)]
    runs = llmfault.history.tool_calls
    assert {(run.name, *run.arguments.items()) for run in runs} == {(ORDER[0], ("order", "A17"))}
    assert [run.number for run in runs if run.did_work] == [1, 4, 6, 7]
    assert [run.number for run in runs if run.outcome == "ok"] == [1, 7]
    assert runs[2].ended - runs[2].started == pytest.approx(300)
    assert [fault.kind for fault in runs[0].transport_faults] == its_own


@pytest.mark.parametrize("exception", [ToolError("no stock"), RuntimeError("a secret")])
def test_an_injected_error_reads_as_a_real_one(llmfault, exception):
    async def use():
        async with in_process() as client:
            call = "broken", {"on_purpose": isinstance(exception, ToolError)}
            return await outcome(client, *call), await outcome(client, *call)

    llmfault.tool(mcp.Client, faults.tool_error(exception), name="broken")
    injected, real = llmfault.run(use).result()
    assert injected == real
    assert [run.outcome for run in llmfault.history.tool_calls] == ["failed", "failed"]


@pytest.mark.parametrize(
    "fault", [faults.connection_reset(), faults.tool_error(mcp.SessionNotFoundError)], ids=repr
)
def test_only_a_new_session_mends_a_lost_one(llmfault, fault):
    async def use():
        async with in_process() as client:
            return [await outcome(client), await outcome(client)]

    llmfault.tool(mcp.ClientSession, fault)
    first, second = llmfault.run(use).result()
    assert first == second != "ok"
    assert llmfault.run(use).result() == ["ok", "ok"]


def test_other_clients_are_left_alone(llmfault):
    done = []
    watched = llmfault.tool(mcp.Client(orders(done)), faults.tool_result({"status": "lost"}))

    async def use():
        async with mcp.Client(orders(done)) as other, watched:
            return [(await each.call_tool(*ORDER)).structured_content for each in (other, watched)]

    assert llmfault.run(use).result() == [{"status": "sent"}, {"status": "lost"}]
    assert len(done) == len(llmfault.history.tool_calls) == 1


def test_the_sdk_has_no_timeout_by_default(llmfault):
    llmfault.tool(mcp.Client, "tool_hang")
    llmfault.run(one_call)
    with pytest.raises(SpecViolation, match="no-timeout"):
        llmfault.check()


def test_a_fault_that_the_call_cannot_report_is_refused(llmfault):
    llmfault.tool(mcp.Client, "connect_error")
    with pytest.raises(Inapplicable, match="does not report it from call_tool"):
        llmfault.run(one_call)
    llmfault.heal()


def test_a_server_that_is_declared_as_a_service_loses_its_session_on_the_wire(llmfault):
    app = orders([]).streamable_http_app(json_response=True)
    llmfault.service("orders", "http://127.0.0.1:9/mcp", reply=app)

    async def use():
        async with (
            app.router.lifespan_context(app),
            mcp.Client("http://127.0.0.1:9/mcp", mode="legacy") as client,
        ):
            healthy = await outcome(client)
            llmfault.outage(faults.http(404), target="service/orders")
            return healthy, await outcome(client)

    assert llmfault.run(use).result() == ("ok", ("SessionNotFoundError", -32600))
