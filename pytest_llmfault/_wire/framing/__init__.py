"""The ways in which a stream is cut into events. Each API names its own."""

from pytest_llmfault._wire.framing.aws import AwsChunks, AwsFrames
from pytest_llmfault._wire.framing.base import Framing
from pytest_llmfault._wire.framing.ndjson import JsonLines
from pytest_llmfault._wire.framing.sse import SSE, ServerSentEvents

__all__ = ["SSE", "AwsChunks", "AwsFrames", "Framing", "JsonLines", "ServerSentEvents"]
