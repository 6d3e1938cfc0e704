"""Asks the installed SDKs what they raise for a fault."""

import atexit
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from pytest_llmfault import faults
from pytest_llmfault._harness.options import Options
from pytest_llmfault._harness.simulation import Simulation
from pytest_llmfault._model.catalogue import plain_faults
from pytest_llmfault._model.events import SdkError
from pytest_llmfault._model.faults import Fault, ReplyEdit
from pytest_llmfault._model.keys import DUMMY_KEY
from pytest_llmfault._model.targets import Target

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


# Every other provider is called through openai.
_SENDERS = {"anthropic": _anthropic, "gemini": _gemini}


def raised_for(fault: Fault, provider: str, stream: bool) -> Exception | None:
    simulation = Simulation(Options(upstream="synthetic", hosts={_HOST: provider}))
    simulation.provider.schedule.add_script([replace(fault, times=1)], Target())
    simulation.start()
    try:
        send = _SENDERS.get(provider, _openai)()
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


@cache
def sdk_errors() -> tuple[SdkError, ...]:
    """Every exception that a fault makes an installed SDK raise."""
    raising = [f for f in plain_faults() if f.severity and not isinstance(f.effect, ReplyEdit)]
    raising += [faults.http(408), faults.http(422), faults.http(520)]
    return tuple(
        SdkError(sdk=sdk, fault=fault, stream=stream, exception=error)
        for sdk in ("openai", "anthropic")
        if find_spec(sdk)
        for fault in raising
        for stream in (False, True)
        if (error := raised_for(fault, sdk, stream)) is not None
    )


# Their tracebacks hold the SDKs' stream generators, which complain if closed in the last moments.
atexit.register(sdk_errors.cache_clear)
