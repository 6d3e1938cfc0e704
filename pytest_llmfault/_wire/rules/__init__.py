"""The requests that providers refuse, as data: one module for each API.

A false refusal is worse than a missed one, so a rule names the providers and the models for which
there is evidence. docs/providers.md counts them by their evidence.
"""

from pytest_llmfault._wire.rules import chat, converse, embeddings, gemini, messages, responses
from pytest_llmfault._wire.rules.base import RequestRule, Sent

__all__ = ["RULES", "RequestRule", "Sent"]

RULES = {
    "chat": chat.RULES,
    "responses": responses.RULES,
    "embeddings": embeddings.RULES,
    "messages": messages.RULES,
    "gemini": gemini.RULES,
    "converse": converse.RULES,
    "invoke": (*messages.INVOKE_RULES, *messages.RULES),
}
