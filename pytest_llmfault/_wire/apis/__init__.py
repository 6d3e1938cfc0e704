"""One module for each API, or for one provider's own APIs. Each is listed below."""

from pytest_llmfault._wire.apis.base import Api
from pytest_llmfault._wire.apis.bedrock import Converse, InvokeClaude
from pytest_llmfault._wire.apis.chat import Chat
from pytest_llmfault._wire.apis.cohere import CohereChat, CohereChatV1, CohereEmbed, CohereRerank
from pytest_llmfault._wire.apis.embeddings import Embeddings
from pytest_llmfault._wire.apis.gemini import Gemini
from pytest_llmfault._wire.apis.messages import Messages
from pytest_llmfault._wire.apis.ollama import OllamaChat, OllamaEmbed, OllamaGenerate
from pytest_llmfault._wire.apis.responses import Responses

APIS: dict[str, Api] = {
    api.name: api
    for api in (
        *(Chat(), Responses(), Embeddings(), Messages(), Gemini()),
        *(Converse(), InvokeClaude()),
        *(OllamaChat(), OllamaGenerate(), OllamaEmbed()),
        *(CohereChat(), CohereChatV1(), CohereEmbed(), CohereRerank()),
    )
}
