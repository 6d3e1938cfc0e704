"""One module for each API. A new one is written here and listed below."""

from pytest_llmfault._wire.apis.base import Api
from pytest_llmfault._wire.apis.chat import Chat
from pytest_llmfault._wire.apis.embeddings import Embeddings
from pytest_llmfault._wire.apis.gemini import Gemini
from pytest_llmfault._wire.apis.messages import Messages
from pytest_llmfault._wire.apis.responses import Responses

APIS: dict[str, Api] = {
    api.name: api for api in (Chat(), Responses(), Embeddings(), Messages(), Gemini())
}
