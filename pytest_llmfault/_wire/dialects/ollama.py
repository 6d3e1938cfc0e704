"""The errors of Ollama's own API, each of which is one string."""

from pytest_llmfault._wire.dialects.base import EDGE, Dialect, Wording

OLLAMA = Dialect(
    apis=("ollama-chat", "ollama-generate", "ollama-embed"),
    body=lambda wording, request_id: {"error": wording.message},
    retry_after=None,
    limit_headers=None,
    wordings={
        **EDGE,
        "quota_exhausted": Wording(402, "usage limit reached"),
        "server_error": Wording(500, "model runner has unexpectedly stopped"),
        "overloaded": Wording(
            503, "server busy, please try again. maximum pending requests exceeded"
        ),
        "context_overflow": Wording(400, "the input length exceeds the context length"),
        "auth_error": Wording(401, "unauthorized"),
        "model_not_found": Wording(404, "model '{model}' not found"),
    },
)
