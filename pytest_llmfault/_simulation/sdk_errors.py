"""Asks the installed SDKs what they raise for a fault."""

import atexit
import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from pytest_llmfault import faults
from pytest_llmfault._model.catalogue import plain_faults
from pytest_llmfault._model.code import Raised
from pytest_llmfault._model.events import Record, SdkError
from pytest_llmfault._model.faults import Fault, ReplyEdit
from pytest_llmfault._model.keys import DUMMY_KEY
from pytest_llmfault._model.snapshots import Reader, Snapshot
from pytest_llmfault._model.targets import Target
from pytest_llmfault._provider.exceptions import as_raised
from pytest_llmfault._provider.sites import Sources
from pytest_llmfault._simulation.project import Project
from pytest_llmfault._simulation.simulation import Options, Simulation
from pytest_llmfault._specs.classifier import Classifier

__tracebackhide__ = True

_HOST = "provider.invalid"
_MESSAGES = [{"role": "user", "content": "Hello"}]


def _openai() -> Callable[[bool], Any]:
    client = import_module("openai").OpenAI(
        api_key=DUMMY_KEY, base_url=f"https://{_HOST}/v1", max_retries=0
    )
    return lambda stream: client.chat.completions.create(
        model="gpt-4o", messages=_MESSAGES, stream=stream
    )


def _anthropic() -> Callable[[bool], Any]:
    client = import_module("anthropic").Anthropic(
        api_key=DUMMY_KEY, base_url=f"https://{_HOST}", max_retries=0
    )
    return lambda stream: client.messages.create(
        model="claude", max_tokens=64, messages=_MESSAGES, stream=stream
    )


def _gemini() -> Callable[[bool], Any]:
    options = {"base_url": f"https://{_HOST}", "timeout": 600_000}
    client = import_module("google.genai").Client(api_key=DUMMY_KEY, http_options=options)

    def send(stream: bool) -> Any:
        generate = (
            client.models.generate_content_stream if stream else client.models.generate_content
        )
        return generate(model="gemini-2.5-flash", contents="Hello")

    return send


def _bedrock() -> Callable[[bool], Any]:
    config = import_module("botocore.config").Config(retries={"total_max_attempts": 1})
    client = (
        import_module("botocore.session")
        .Session()
        .create_client(
            "bedrock-runtime", "us-east-1", endpoint_url=f"https://{_HOST}", config=config
        )
    )
    asked = {"modelId": "model", "messages": [{"role": "user", "content": [{"text": "Hello"}]}]}
    return lambda stream: (
        client.converse_stream(**asked)["stream"] if stream else client.converse(**asked)
    )


def _ollama() -> Callable[[bool], Any]:
    client = import_module("ollama").Client(f"https://{_HOST}", timeout=600)
    return lambda stream: client.chat("model", _MESSAGES, stream=stream)


def _cohere() -> Callable[[bool], Any]:
    client = import_module("cohere").ClientV2(DUMMY_KEY, base_url=f"https://{_HOST}")
    asked = {"model": "model", "messages": _MESSAGES, "request_options": {"max_retries": 0}}
    return lambda stream: (client.chat_stream if stream else client.chat)(**asked)


# Each provider's own SDK. Every other provider is called through openai.
_CLIENTS = {
    "openai": ("openai", _openai),
    "anthropic": ("anthropic", _anthropic),
    "gemini": ("google.genai", _gemini),
    "vertex": ("google.genai", _gemini),
    "bedrock": ("botocore", _bedrock),
    "ollama": ("ollama", _ollama),
    "cohere": ("cohere", _cohere),
}


def _sender(provider: str) -> Callable[[bool], Any]:
    module, connect = _CLIENTS.get(provider, _CLIENTS["openai"])
    # Most providers also serve OpenAI's API, so a project may call them through openai alone.
    is_installed = find_spec(module.partition(".")[0]) and find_spec(module)
    return connect() if is_installed or provider in ("anthropic", "gemini") else _openai()


def raised_for(fault: Fault, provider: str, stream: bool) -> Exception | None:
    simulation = Simulation(Options(upstream="synthetic", hosts={_HOST: provider}), Project())
    simulation.inject([replace(fault, times=1)], Target())
    simulation.start()
    try:
        send = _sender(provider)
        try:
            reply = send(stream)
            if stream:
                list(reply)
        except Exception as error:
            if simulation.provider.errors:
                raise ValueError(str(simulation.provider.errors[0])) from None
            return error
        return None
    finally:
        simulation.stop()


def with_sdk_errors(record: Record, specs: Iterable[object], sources: Sources) -> Record:
    """Adds what the SDKs raise to the record, if one of the specs judges that."""
    classifiers = [spec.fn for spec in specs if isinstance(spec, Classifier)]
    if not classifiers:
        return record
    errors = (
        replace(error, verdicts={id(fn): _verdict(fn, error, sources) for fn in classifiers})
        for error in _sdk_errors(*_providers_for(classifiers))
    )
    return replace(record, sdk_errors=tuple(errors))


def _verdict(classifier: Reader, error: SdkError, sources: Sources) -> Snapshot | Raised:
    try:
        verdict = Snapshot(classifier(error.raised.original.get()))
    except Exception as bug:
        return as_raised(bug, sources)
    verdict.release()
    return verdict


def _providers_for(classifiers: list[Callable[..., object]]) -> list[str]:
    """The providers whose errors the classifiers must know.

    Other packages often install botocore and the like, so those SDKs count only if they are used.
    """
    used = {name for function in classifiers for name in _modules_near(function)}
    named = [
        provider
        for provider, (module, _) in _CLIENTS.items()
        if any(f"{name}.".startswith(f"{module}.") for name in used)
    ]
    if named and not {"openai", "anthropic"} & set(named):
        return named
    return [
        sdk
        for sdk in _CLIENTS
        if sdk in named or (sdk in ("openai", "anthropic") and find_spec(sdk))
    ]


def _modules_near(function: object, depth: int = 2) -> Iterator[str]:
    """The modules of the global names that a function uses, and that those functions use."""
    names = getattr(getattr(function, "__code__", None), "co_names", ())
    scope = getattr(function, "__globals__", {})
    pending = [scope[name] for name in names if name in scope]
    for value in pending:
        if isinstance(value, tuple | list | dict):  # Such as the exceptions that are retried.
            pending += (item for item in value if isinstance(item, type))
        elif isinstance(value, ModuleType):
            yield value.__name__
            pending += filter(inspect.isfunction, (vars(value).get(name) for name in names))
        elif isinstance(value, type):
            yield value.__module__
        elif depth and inspect.isfunction(value):
            yield from _modules_near(value, depth - 1)


@cache
def _sdk_errors(*providers: str) -> tuple[SdkError, ...]:
    """Every exception that a fault makes an installed SDK raise."""
    raising = [f for f in plain_faults() if f.severity and not isinstance(f.effect, ReplyEdit)]
    raising += [faults.http(408), faults.http(422), faults.http(520)]
    return tuple(
        SdkError(
            sdk=sdk, fault=fault, stream=stream, raised=as_raised(error, Sources()), verdicts={}
        )
        for sdk in providers
        for fault in raising
        for stream in (False, True)
        if (error := raised_for(fault, sdk, stream)) is not None
    )


# Their tracebacks hold the SDKs' stream generators, which complain if closed in the last moments.
atexit.register(_sdk_errors.cache_clear)
