"""For each fact in the table of known libraries, a use of the real library that depends on it.

Each function takes the imported library.
"""

import asyncio
import json
import runpy
from functools import partial
from importlib import import_module as module
from pathlib import Path
from typing import Annotated
from unittest import mock

import openai

from tests.frameworks.clients import BLOCKS, CLAUDE, MESSAGES, bedrock

# The role "sdk": one request, without the SDK's retries, and if possible without a timeout.


def ask_aiobotocore(_):
    async def ask():
        retries = {"total_max_attempts": 1}
        config = module("aiobotocore.config").AioConfig(read_timeout=None, retries=retries)
        session = module("aiobotocore.session").get_session()
        async with session.create_client("bedrock-runtime", "us-east-1", config=config) as client:
            return await client.converse(modelId=CLAUDE, messages=BLOCKS)

    return asyncio.run(ask())


def ask_azure(_):
    client = module("azure.ai.inference").ChatCompletionsClient(
        "https://shop.services.ai.azure.com/models",
        module("azure.core.credentials").AzureKeyCredential("dummy"),
        retry_total=0,
        read_timeout=None,
    )
    return client.complete(model="gpt-4o", messages=MESSAGES)


def ask_bedrock(_):
    return bedrock(timeout=None).converse(modelId=CLAUDE, messages=BLOCKS)


def ask_cohere(cohere, retries=0):
    client = cohere.ClientV2("dummy", httpx_client=module("httpx").Client(timeout=None))
    options = {"max_retries": retries}
    return client.chat(model="command-a", messages=MESSAGES, request_options=options)


def ask_gemini(genai):
    with genai.Client() as client:
        return client.models.generate_content(model="gemini-2.5-flash", contents="Hi")


def ask_hugging_face(hub):
    client = hub.InferenceClient(base_url="https://router.huggingface.co/v1", api_key="hf_dummy")
    return client.chat_completion(MESSAGES, model="qwen3")


def mistral_client(**options):
    return module("mistralai.client").Mistral(api_key="dummy", **options)


def ask_mistral(_):
    with mistral_client() as client:
        return client.chat.complete(model="mistral-small", messages=MESSAGES)


def ask_stainless(client_class):
    client = client_class(api_key="dummy", timeout=None, max_retries=0)
    return client.chat.completions.create(model="llama", messages=MESSAGES)


def ask_anthropic(anthropic):
    client = anthropic.Anthropic(timeout=None, max_retries=0)
    return client.messages.create(model="claude-x", max_tokens=9, messages=MESSAGES)


REQUESTS = {
    "aiobotocore": ask_aiobotocore,
    "anthropic": ask_anthropic,
    "azure.ai": ask_azure,
    "azure.core": ask_azure,
    "botocore": ask_bedrock,
    "cohere": ask_cohere,
    "google.genai": ask_gemini,
    "groq": lambda groq: ask_stainless(groq.Groq),
    "huggingface_hub": ask_hugging_face,
    "mistralai": ask_mistral,
    "ollama": lambda ollama: ollama.Client().chat("qwen3", MESSAGES),
    "openai": lambda openai: ask_stainless(openai.OpenAI),
}

# The role "retrier": a decorator that tries again after any error of openai's.

RETRYING = {
    "backoff": lambda backoff: backoff.on_exception(backoff.expo, openai.APIError, max_tries=2),
    "google.api_core": lambda _: module("google.api_core.retry").Retry(lambda error: True),
    "retry": lambda retry: retry.retry(openai.APIError, tries=2, delay=1),
    "retrying": lambda retrying: retrying.retry(stop_max_attempt_number=2, wait_fixed=1000),
    "stamina": lambda stamina: stamina.retry(on=openai.APIError, attempts=2),
    "tenacity": lambda tenacity: tenacity.retry(wait=tenacity.wait_fixed(1)),
}

# The role "plumbing": something that makes an exception pass through the library.


def fail(*args, **kwargs):
    raise LookupError


async def afail(*args, **kwargs):
    raise LookupError


def through_fastapi(fastapi):
    app = fastapi.FastAPI()
    app.get("/")(lambda: fail())
    module("starlette.testclient").TestClient(app).get("/")


def through_nest_asyncio(nest_asyncio):
    nest_asyncio._patch_loop(object())  # `apply` would patch asyncio for every later test.


def through_pluggy(pluggy):
    pluggy.PluginManager("shop").unregister()


def through_httpx_aiohttp(httpx_aiohttp):
    asyncio.run(httpx_aiohttp.AiohttpTransport(client=fail).handle_async_request(None))


def through_pytest_as_a_module(_):
    with mock.patch("sys.argv", ["pytest", "--version"]):
        try:
            runpy.run_module("pytest", run_name="__main__")
        except SystemExit as ending:
            raise LookupError().with_traceback(ending.__traceback__) from None


FAILURES = {
    "_pytest": lambda _: module("pytest").approx(1, rel="a") == 2,
    "aiohttp": lambda aiohttp: aiohttp.BasicAuth("a:b"),
    "anyio": lambda anyio: anyio.run(afail),
    "asgiref": lambda _: module("asgiref.sync").async_to_sync(afail)(),
    "coverage": lambda coverage: coverage.Coverage(config_file="no such file"),
    "decorator": lambda decorator: decorator.decorator(fail)(lambda: None)(),
    "django": lambda _: module("django.utils.functional").keep_lazy(),
    "execnet": lambda execnet: execnet.dumps(object()),
    "fastapi": through_fastapi,
    "flask": lambda flask: flask.url_for("chat"),
    "gevent": lambda gevent: gevent.with_timeout(None, fail),
    "httpcore": lambda httpcore: httpcore.URL(1),
    "httpcore2": lambda httpcore: httpcore.URL(1),
    "httpx": lambda httpx: httpx.URL(1),
    "httpx2": lambda httpx: httpx.URL(1),
    "httpx_aiohttp": through_httpx_aiohttp,
    "httpx_sse": lambda httpx_sse: httpx_sse.ServerSentEvent(data="{").json(),
    "hypothesis": lambda hypothesis: hypothesis.settings(max_examples=0),
    "langsmith": lambda _: module("langsmith.utils").get_env_var("A", namespaces=1),
    "nest_asyncio": through_nest_asyncio,
    "opentelemetry": lambda _: module("opentelemetry.trace").format_trace_id("a"),
    "outcome": lambda outcome: outcome.capture(fail).unwrap(),
    "pluggy": through_pluggy,
    "pybreaker": lambda pybreaker: pybreaker.CircuitBreaker().call(fail),
    "pydantic": lambda pydantic: pydantic.validate_call(lambda: fail())(),
    "pytest": through_pytest_as_a_module,
    "pytest_asyncio": lambda pytest_asyncio: pytest_asyncio.fixture(0),
    "quart": lambda quart: quart.url_for("chat"),
    "requests": lambda requests: requests.Request("GET", "no scheme").prepare(),
    "responses": lambda responses: responses.activate(fail)(),
    "respx": lambda respx: respx.mock(fail)(),
    "sse_starlette": lambda sse_starlette: sse_starlette.EventSourceResponse([], sep="?"),
    "starlette": lambda _: through_fastapi(module("fastapi")),
    "trio": lambda trio: trio.run(afail),
    "typing_extensions": lambda typing_extensions: typing_extensions.deprecated(1),
    "urllib3": lambda urllib3: urllib3.Timeout(-1),
    "uvloop": lambda uvloop: uvloop.run(afail()),
    "vcr": lambda vcr: vcr.use_cassette("no such cassette", record_mode="none")(fail)(),
    "werkzeug": lambda _: module("werkzeug.exceptions").abort(404),
    "wrapt": lambda wrapt: wrapt.synchronized(fail)(),
    "xdist": lambda xdist: xdist.is_xdist_worker(None),
}

# `sends_keys`: a request that takes its key from DEEPSEEK_API_KEY, once that is seen to be set.


def ask_deepseek(litellm):
    assert litellm.validate_environment("deepseek/deepseek-chat")["keys_in_environment"]
    litellm.completion("deepseek/deepseek-chat", MESSAGES)


KEY_READERS = {"litellm": ask_deepseek}

# `key_prefixes`: whether the library takes a value for a key of its own.


def is_a_hugging_face_token(_, value):
    helper = module("huggingface_hub.inference._providers").get_provider_helper(
        "together", "conversational", "qwen3"
    )
    try:
        return "huggingface.co" in helper._prepare_base_url(value)
    except ValueError:
        return False


OWN_KEYS = {"huggingface_hub": is_a_hugging_face_token}

# `retry_counter`: a sync and an async request, with the SDK's retries on.


def mistral_that_retries():
    utils = module("mistralai.client.utils")
    backoff = utils.BackoffStrategy(500, 5000, 1.5, 60_000)
    return mistral_client(retry_config=utils.RetryConfig("backoff", backoff, True))


def retry_mistral(_):
    with mistral_that_retries() as client:
        return client.chat.complete(model="mistral-small", messages=MESSAGES)


async def aretry_mistral(_):
    async with mistral_that_retries() as client:
        return await client.chat.complete_async(model="mistral-small", messages=MESSAGES)


async def aretry_cohere(cohere):
    asked = {"model": "command-a", "messages": MESSAGES, "request_options": {"max_retries": 2}}
    return await cohere.AsyncClientV2("dummy").chat(**asked)


RETRIED_REQUESTS = {
    "cohere": (partial(ask_cohere, retries=2), aretry_cohere),
    "mistralai": (retry_mistral, aretry_mistral),
}

# `connection_errors`: the module that has the classes, and a class that is no such error.

ERRORS = {
    "aiohttp": ("aiohttp", "ClientResponseError"),
    "anthropic": ("anthropic", "BadRequestError"),
    "botocore": ("botocore.exceptions", "ClientError"),
    "groq": ("groq", "BadRequestError"),
    "httpcore": ("httpcore", "UnsupportedProtocol"),
    "httpcore2": ("httpcore2", "UnsupportedProtocol"),
    "httpx": ("httpx", "HTTPStatusError"),
    "httpx2": ("httpx2", "HTTPStatusError"),
    "openai": ("openai", "BadRequestError"),
    "redis": ("redis.exceptions", "ResponseError"),
    "requests": ("requests.exceptions", "HTTPError"),
    "urllib3": ("urllib3.exceptions", "LocationParseError"),
}

# `logs_traffic`: a request to the loopback server at a URL.


def get_under_vcr(vcr, url):
    with vcr.use_cassette("traffic.yaml"):
        module("urllib3").request("GET", url)


TRAFFIC = {
    "httpcore": lambda httpcore, url: httpcore.request("GET", url),
    "httpcore2": lambda httpcore, url: httpcore.request("GET", url),
    "httpx": lambda httpx, url: httpx.get(url),
    "httpx2": lambda httpx, url: httpx.get(url),
    "urllib3": lambda urllib3, url: urllib3.request("GET", url),
    "vcr": get_under_vcr,
}

# `in_process_transports`: each of the library's transports into an application.

TRANSPORTS = {
    "httpx": lambda httpx: [httpx.ASGITransport(afail), httpx.WSGITransport(fail)],
    "httpx2": lambda httpx: [httpx.ASGITransport(afail), httpx.WSGITransport(fail)],
    "starlette": lambda _: [module("starlette.testclient").TestClient(afail)._transport],
}

# `modules_that_keep_files`: something that has the library write beneath the working folder.


def save_coverage(coverage):
    data = coverage.CoverageData("measured")
    data.add_lines({"shop.py": [1]})
    data.close()


def save_example(_):
    module("hypothesis.database").DirectoryBasedExampleDatabase("examples").save(b"key", b"value")


def save_cassette(_):
    persister = module("vcr.persisters.filesystem").FilesystemPersister
    empty = {"requests": [], "responses": []}
    persister.save_cassette("kept.yaml", empty, module("vcr.serializers.yamlserializer"))


def make_temporary_folder(_):
    module("_pytest.pathlib").make_numbered_dir(Path.cwd(), "test")


WRITES = {
    "_pytest": make_temporary_folder,
    "coverage": save_coverage,
    "hypothesis": save_example,
    "vcr": save_cassette,
}

# `tool_class` and `tool_closure_variable`: a tool object for a function, and a way to run it.


def run_agents_tool(tool, arguments):
    context = module("agents.tool_context").ToolContext(
        None, tool_name=tool.name, tool_call_id="1", tool_arguments="{}"
    )
    return asyncio.run(tool.on_invoke_tool(context, json.dumps(arguments)))


TOOLS = {
    "agents": (lambda agents, function: agents.function_tool(function), run_agents_tool),
    "langchain_core": (
        lambda _, function: module("langchain_core.tools").tool(function),
        lambda tool, arguments: tool.invoke(arguments),
    ),
    "pydantic_ai": (
        lambda pydantic_ai, function: pydantic_ai.Tool(function),
        lambda tool, arguments: asyncio.run(tool.function_schema.call(arguments, None)),
    ),
}

# `injected_into_tools`: the annotations with which a tool asks for each of them.

ANNOTATIONS = {
    "agents": lambda agents: [agents.RunContextWrapper],
    "langchain_core": lambda _: [
        module("langchain_core.callbacks").CallbackManager,
        module("langchain_core.callbacks").CallbackManagerForToolRun,
        module("langchain_core.runnables").RunnableConfig,
        Annotated[str, module("langchain_core.tools").InjectedToolArg],
    ],
    "langgraph": lambda _: [module("langgraph.prebuilt").ToolRuntime],
    "pydantic_ai": lambda pydantic_ai: [pydantic_ai.RunContext],
}
