"""The errors of Cohere's own API, which are flat."""

from pytest_llmfault._wire.dialects.base import EDGE, ORPHAN, Dialect, Wording

COHERE = Dialect(
    apis=("cohere-chat", "cohere-chat-v1", "cohere-embed", "cohere-rerank"),
    body=lambda wording, request_id: {
        "id": request_id,
        "message": wording.message,
        **wording.extra,
    },
    limit_headers=None,
    wordings={
        **EDGE,
        "quota_exhausted": Wording(402, "Please add or update your payment method to continue."),
        "context_overflow": Wording(
            400,
            "too many tokens: the request has {requested}. The limit for this model is {limit} "
            "tokens.",
            extra={"error_type": "TOO_MANY_TOKENS"},
        ),
        "auth_error": Wording(401, "Incorrect API key provided."),
        "model_not_found": Wording(
            404,
            "model '{model}' not found, make sure the correct model ID was used and that you have"
            " access to the model.",
        ),
        ORPHAN: Wording(400, "invalid request: tool calls have no results: {ids}"),
    },
)
