"""The table of known libraries: all that a verdict takes from a library's name.

A library needs no row to work. Without one, it is an ordinary library that a finding may point
into, or an SDK if it has one of `GENERATED_SDK_FILES`. Each fact in each row is checked against
the real library in tests/frameworks/test_known_libraries.py.

A class is written as "module:Name". The module is never imported just to look for the class.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple


class RetryCounter(NamedTuple):
    """The local variable in which an SDK counts its own retries, if it sends no count."""

    module: str  # the end of the module's name, since an SDK may hold several copies of it
    functions: tuple[str, ...]
    variable: str


@dataclass(frozen=True, kw_only=True)
class Library:
    role: Literal["library", "sdk", "retrier", "plumbing"] = "library"  # see `owners.Role`

    # The names of its classes for a failed connection or a timeout, which another try may cure.
    connection_errors: tuple[str, ...] = ()
    retry_counter: RetryCounter | None = None
    # It logs the requests that pass through it, which is not the application's record of them.
    # This goes without saying for an SDK.
    logs_traffic: bool = False
    # Its httpx transports that call a web application in this process, and not a provider.
    in_process_transports: tuple[str, ...] = ()

    # It looks up a provider's key in order to send it, and not to choose a provider.
    # This too goes without saying for an SDK.
    sends_keys: bool = False
    key_prefixes: tuple[tuple[str, str], ...] = ()  # a variable, and how its value must begin

    # Its modules whose files must outlast a scenario, such as measurements and recordings.
    modules_that_keep_files: tuple[str, ...] = ()

    tool_class: str = ""  # the class of its tool objects
    tool_closure_variable: str = ""  # holds a decorated tool's function, if no attribute does
    # The classes of what it passes to a tool beside the model's arguments, or of its annotation.
    injected_into_tools: tuple[str, ...] = ()


# Stainless and Speakeasy generate most providers' SDKs, each with a file of this name.
GENERATED_SDK_FILES = ("_base_client.py", "basesdk.py")

_HTTPX_ERRORS = ("NetworkError", "TimeoutException")

# Each key is the name under which the library is imported.
LIBRARIES = {
    # Providers' SDKs
    "aiobotocore": Library(role="sdk"),
    "anthropic": Library(role="sdk", connection_errors=("APIConnectionError",)),
    "azure.ai": Library(role="sdk"),
    "azure.core": Library(role="sdk"),
    "botocore": Library(
        role="sdk",
        connection_errors=("ConnectionError", "ConnectionClosedError", "ReadTimeoutError"),
    ),
    "cohere": Library(
        role="sdk",
        retry_counter=RetryCounter(
            ".core.http_client", ("HttpClient.request", "AsyncHttpClient.request"), "retries"
        ),
    ),
    "google.genai": Library(role="sdk"),
    "groq": Library(role="sdk", connection_errors=("APIConnectionError",)),
    # It refuses a token without the prefix, as another provider's key.
    "huggingface_hub": Library(role="sdk", key_prefixes=(("HF_TOKEN", "hf_"),)),
    "mistralai": Library(
        role="sdk",
        retry_counter=RetryCounter(
            ".utils.retries", ("retry_with_backoff", "retry_with_backoff_async"), "retries"
        ),
    ),
    "ollama": Library(role="sdk"),
    "openai": Library(role="sdk", connection_errors=("APIConnectionError",)),
    # Retriers. Their loops do as they were told, so the line to fix is where they were set up.
    "backoff": Library(role="retrier"),
    "google.api_core": Library(role="retrier"),
    "retry": Library(role="retrier"),
    "retrying": Library(role="retrier"),
    "stamina": Library(role="retrier"),
    "tenacity": Library(role="retrier"),
    # Frameworks, and other libraries that a finding may point into
    "agents": Library(
        tool_class="agents.tool:FunctionTool",
        tool_closure_variable="the_func",
        injected_into_tools=("agents:RunContextWrapper",),
    ),
    "langchain_core": Library(
        tool_class="langchain_core.tools.base:BaseTool",
        injected_into_tools=(
            "langchain_core.callbacks.base:BaseCallbackManager",
            "langchain_core.callbacks.manager:BaseRunManager",
            "langchain_core.runnables.config:RunnableConfig",
            "langchain_core.tools.base:InjectedToolArg",
        ),
    ),
    "langgraph": Library(injected_into_tools=("langgraph.prebuilt:ToolRuntime",)),
    "litellm": Library(sends_keys=True),
    "pydantic_ai": Library(
        tool_class="pydantic_ai.tools:Tool", injected_into_tools=("pydantic_ai:RunContext",)
    ),
    "redis": Library(connection_errors=("ConnectionError", "TimeoutError")),
    # Plumbing: HTTP clients
    "aiohttp": Library(role="plumbing", connection_errors=("ClientConnectionError",)),
    "httpcore": Library(role="plumbing", connection_errors=_HTTPX_ERRORS, logs_traffic=True),
    "httpcore2": Library(role="plumbing", connection_errors=_HTTPX_ERRORS, logs_traffic=True),
    "httpx": Library(
        role="plumbing",
        connection_errors=_HTTPX_ERRORS,
        logs_traffic=True,
        in_process_transports=("httpx:ASGITransport", "httpx:WSGITransport"),
    ),
    "httpx2": Library(
        role="plumbing",
        connection_errors=_HTTPX_ERRORS,
        logs_traffic=True,
        in_process_transports=("httpx2:ASGITransport", "httpx2:WSGITransport"),
    ),
    "httpx_aiohttp": Library(role="plumbing"),
    "httpx_sse": Library(role="plumbing"),
    "requests": Library(role="plumbing", connection_errors=("ConnectionError", "Timeout")),
    "urllib3": Library(role="plumbing", connection_errors=("TimeoutError",), logs_traffic=True),
    # Plumbing: web frameworks and event loops
    "anyio": Library(role="plumbing"),
    "asgiref": Library(role="plumbing"),
    "django": Library(role="plumbing"),
    "fastapi": Library(role="plumbing"),
    "flask": Library(role="plumbing"),
    "gevent": Library(role="plumbing"),
    "nest_asyncio": Library(role="plumbing"),
    "outcome": Library(role="plumbing"),
    "quart": Library(role="plumbing"),
    "sse_starlette": Library(role="plumbing"),
    "starlette": Library(
        role="plumbing", in_process_transports=("starlette.testclient:_TestClientTransport",)
    ),
    "trio": Library(role="plumbing"),
    "uvloop": Library(role="plumbing"),
    "werkzeug": Library(role="plumbing"),
    # Plumbing: decorators and tracers
    "decorator": Library(role="plumbing"),
    "langsmith": Library(role="plumbing"),  # Its `_base_client.py` would make it an SDK.
    "opentelemetry": Library(role="plumbing"),
    "pybreaker": Library(role="plumbing"),
    "pydantic": Library(role="plumbing"),
    "typing_extensions": Library(role="plumbing"),
    "wrapt": Library(role="plumbing"),
    # Plumbing: test tools
    "_pytest": Library(
        role="plumbing",
        modules_that_keep_files=(
            "_pytest.assertion",
            "_pytest.cacheprovider",
            "_pytest.pathlib",
            "_pytest.tmpdir",
        ),
    ),
    "coverage": Library(role="plumbing", modules_that_keep_files=("coverage",)),
    "execnet": Library(role="plumbing"),
    "hypothesis": Library(role="plumbing", modules_that_keep_files=("hypothesis",)),
    "pluggy": Library(role="plumbing"),
    "pytest": Library(role="plumbing"),
    "pytest_asyncio": Library(role="plumbing"),
    "responses": Library(role="plumbing"),
    "respx": Library(role="plumbing"),
    "vcr": Library(role="plumbing", logs_traffic=True, modules_that_keep_files=("vcr",)),
    "xdist": Library(role="plumbing"),
}

# Unrelated libraries share each of these top-level packages, so their names have two parts.
NAMESPACES = frozenset(name.partition(".")[0] for name in LIBRARIES if "." in name)

_UNKNOWN = Library()


def library_named(package: str) -> Library:
    """The package's row, or an empty row if it has none."""
    return LIBRARIES.get(package, _UNKNOWN)
