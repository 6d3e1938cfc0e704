"""The variables that point a process's SDKs at the server."""

import os
import re

from pytest_llmfault._model.keys import AWS_KEY_VARIABLES, DUMMY_KEY, KEY_HEADERS, KEY_VARIABLES

# Each variable's path on the server. Frameworks have names of their own, which they prefer.
_BASE_URLS = {
    "OPENAI_BASE_URL": "/v1",
    "OPENAI_API_BASE": "/v1",
    "ANTHROPIC_BASE_URL": "",
    "ANTHROPIC_API_BASE": "",
    "ANTHROPIC_API_URL": "",
    "GOOGLE_GEMINI_BASE_URL": "",
    "GEMINI_API_BASE": "/v1beta",
    "AZURE_OPENAI_ENDPOINT": "/azure",
    "AWS_ENDPOINT_URL_BEDROCK_RUNTIME": "",
    "AWS_BEDROCK_RUNTIME_ENDPOINT": "",
    "ANTHROPIC_BEDROCK_BASE_URL": "",
    "ANTHROPIC_VERTEX_BASE_URL": "/vertex/v1",
    "GOOGLE_VERTEX_BASE_URL": "/vertex",
    "OLLAMA_HOST": "",
    "OLLAMA_API_BASE": "",
    "CO_API_URL": "",
}
_AWS_TOKENS = ("AWS_SESSION_TOKEN", "AWS_BEARER_TOKEN_BEDROCK")
_NO_LOOKUPS = {"AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true"}
_NUMBERED_KEY = re.compile(re.escape(DUMMY_KEY) + r"-\d+")


class _Environment(dict[str, str]):
    """An environment that hides its values, since reports show a call's arguments."""

    def __repr__(self) -> str:
        return f"<environment of {len(self)} variables>"


def variables(url: str, *, key: str = DUMMY_KEY, speaks_openai: str = "openai") -> dict[str, str]:
    """What to set. `speaks_openai` is the provider that OpenAI's SDK is to reach."""
    prefix = "" if speaks_openai == "openai" else f"/{speaks_openai}"
    urls = {
        name: url + (prefix if name.startswith("OPENAI_") else "") + path
        for name, path in _BASE_URLS.items()
    }
    keys = {
        name: key
        for usual, *others in KEY_VARIABLES
        for name in (usual, *filter(os.environ.get, others))
    }
    keys |= dict.fromkeys((*AWS_KEY_VARIABLES, *filter(os.environ.get, _AWS_TOKENS)), key)
    return urls | keys | _NO_LOOKUPS | dict.fromkeys(("NO_PROXY", "no_proxy"), _unproxied(url))


def environment(url: str, caller: int) -> dict[str, str]:
    """This process's environment with the variables set, and keys that name the `caller`."""
    return _Environment(os.environ, **variables(url, key=f"{DUMMY_KEY}-{caller}"))


def caller_behind(headers: dict[str, str]) -> str:
    """The numbered key that a request carries, if any. No other key is looked at."""
    match = _NUMBERED_KEY.search(" ".join(headers.get(name, "") for name in KEY_HEADERS))
    return match[0] if match else ""


def _unproxied(url: str) -> str:
    host = url.removeprefix("http://").rpartition(":")[0].strip("[]")
    listed = f"{os.environ.get('NO_PROXY', '')},{os.environ.get('no_proxy', '')}".split(",")
    hosts = dict.fromkeys(filter(None, map(str.strip, (*listed, host, "localhost"))))
    return "*" if "*" in hosts else ",".join(hosts)
