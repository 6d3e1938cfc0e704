"""Readies the cloud SDKs for a simulation.

They get dummy credentials before they can ask a metadata server or STS for any.
"""

import os
import sys
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from inspect import iscoroutinefunction
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from pytest_llmfault._model.keys import AWS_KEY_VARIABLES, DUMMY_KEY
from pytest_llmfault._provider.outside import reaches_no_host
from pytest_llmfault._transports.patches import active_provider, before, installed

_PROJECT = "llmfault-dummy-project"
# The scopes of a token for Azure OpenAI and for Foundry.
_AZURE_MODEL_SCOPES = ("https://cognitiveservices.azure.", "https://ai.azure.")
_AZURE_TOKENS = {"get_token": "AccessToken", "get_token_info": "AccessTokenInfo"}  # by method
_TOKEN_SECONDS = 3600
_refilled: WeakKeyDictionary[object, WeakSet[object]] = WeakKeyDictionary()


def install_in_botocore(session: ModuleType) -> None:
    """Supplies keys, since botocore ignores those in the environment if code names a profile."""
    before(session.Session, "get_credentials", partial(_give_keys, "botocore", "Credentials"))


def install_in_aiobotocore(session: ModuleType) -> None:
    hook = partial(_give_keys, "aiobotocore", "AioCredentials")
    before(session.AioSession, "get_credentials", hook)


def install_in_retry_quota(quota: ModuleType) -> None:
    """Refills botocore's retry budget for each new call.

    A client stops retrying once earlier calls have spent the budget. That would look like a missing
    retry, or like state that leaks between scenarios.
    """
    before(quota.RetryQuota, "acquire", _refill_for_new_call)


def install_in_google_auth(auth: ModuleType) -> None:
    installed.wrap(auth, "default", _with_dummy_default)


def install_in_azure_identity(identity: ModuleType) -> None:
    """Its credentials share no base class, so each one is patched."""
    for credential in (getattr(identity, name) for name in identity.__all__):
        for method, token in _AZURE_TOKENS.items():
            if hasattr(credential, method):
                installed.wrap(credential, method, partial(_with_dummy_token, token))


def _needs_no_real_credentials() -> bool:
    provider = active_provider()
    return provider is not None and not provider.may_go_live


def _give_keys(package: str, name: str, session: Any) -> None:
    if session._credentials is None and _needs_no_real_credentials():
        keys = (os.environ.get(variable) or DUMMY_KEY for variable in AWS_KEY_VARIABLES)
        make = getattr(sys.modules[f"{package}.credentials"], name)
        session._credentials = make(*keys, os.environ.get("AWS_SESSION_TOKEN"))
        # boto3 and anthropic keep their sessions, and a later test may need real credentials.
        installed.on_undo(partial(setattr, session, "_credentials", None))


def _refill_for_new_call(quota: Any, amount: int) -> None:
    if provider := active_provider():
        caller = provider.journal.call_behind() or provider.journal
        if quota not in _refilled.setdefault(caller, WeakSet()):
            _refilled[caller].add(quota)
            quota._available_capacity = quota._max_capacity


def _with_dummy_default(original: Callable[..., Any]) -> Callable[..., Any]:
    def default(*args: Any, **kwargs: Any) -> Any:
        if not _needs_no_real_credentials():
            return original(*args, **kwargs)
        credentials = import_module("google.oauth2.credentials").Credentials(DUMMY_KEY)
        credentials.refresh = lambda request: None
        return credentials, os.environ.get("GOOGLE_CLOUD_PROJECT", _PROJECT)

    return default


def _with_dummy_token(token: str, original: Callable[..., Any]) -> Callable[..., Any]:
    def get(credential: object, *scopes: str, **options: Any) -> Any:
        return _azure_token(token, scopes) or original(credential, *scopes, **options)

    async def get_async(credential: object, *scopes: str, **options: Any) -> Any:
        return _azure_token(token, scopes) or await original(credential, *scopes, **options)

    return get_async if iscoroutinefunction(original) else get


def _azure_token(class_name: str, scopes: tuple[str, ...]) -> object | None:
    """None if a real token is needed, as by a test that uses a real storage account."""
    provider = active_provider()
    if provider is None or provider.may_go_live:
        return None
    is_for_a_model = any(each.startswith(_AZURE_MODEL_SCOPES) for each in scopes)
    if not (is_for_a_model or reaches_no_host(provider.outside.confinement)):
        return None
    make = getattr(import_module("azure.core.credentials"), class_name)
    token: object = make(DUMMY_KEY, int(time.time()) + _TOKEN_SECONDS)
    return token
