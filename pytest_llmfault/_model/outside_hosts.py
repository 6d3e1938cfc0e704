"""What is known of the hosts that libraries call by themselves."""

from fnmatch import fnmatchcase
from urllib.parse import urlsplit

from pytest_llmfault._model.services import Undeclared

# From each host to what is usually downloaded from it.
_DOWNLOADS = {
    "openaipublic.blob.core.windows.net": "a vocabulary of tiktoken",
    "huggingface.co": "files from Hugging Face",
    "*.hf.co": "files from Hugging Face",
    "*.githubusercontent.com": "a file from GitHub",  # NLTK's data, and LiteLLM's prices
    "download.pytorch.org": "a model's weights",
    "pypi.org": "a package's version",
}
_FILE_ENDINGS = """
    .bin .csv .gguf .gz .json .model .onnx .parquet .pkl .pt .safetensors .tar .tiktoken .txt .whl
    .yaml .yml .zip
"""
_TELEMETRY = """
    *.amplitude.com *.datadoghq.com *.datadoghq.eu *.honeycomb.io *.langfuse.com *.mixpanel.com
    *.posthog.com *.scarf.sh *.segment.com *.segment.io *.sentry.io *.smith.langchain.com
    api.agentops.ai api.traceloop.com api.wandb.ai logfire-*.pydantic.dev os-api.agno.com
    telemetry.* *.telemetry.*
"""


def download_from(host: str, request: Undeclared | None) -> str | None:
    """What the application was downloading, if that is what it did. `request` is its first."""
    for pattern, what in _DOWNLOADS.items():
        if fnmatchcase(host, pattern):
            return what
    method, _, path = request.line.partition(" ") if request else ("", "", "")
    if method in ("GET", "HEAD") and path.endswith(tuple(_FILE_ENDINGS.split())):
        return path.rpartition("/")[2]
    return None


def is_telemetry(host: str, request: Undeclared | None) -> bool:
    """A library sends it to a known collector, or with none of the user's code waiting for it."""
    if request and request.sender == "the user":
        return False
    is_known = any(fnmatchcase(host, pattern) for pattern in _TELEMETRY.split())
    return is_known or (request is not None and request.sender == "a library alone")


def host_of(request: Undeclared) -> str:
    return urlsplit(request.origin).hostname or ""
