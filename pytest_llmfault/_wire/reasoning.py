"""The reasoning of a synthetic reply, and its signature.

A signature is derived from what it signs, so a lost or edited block is found without any state.
"""

import base64
import hashlib

from pytest_llmfault._model.messages import Reply

# The text holds no marker, so that reasoning in a result is not mistaken for the reply.
TEXT = "Simulated reasoning comes before the answer."
TOKENS = 16
# Lengths are multiples of three bytes, so that base64 keeps the parts apart and needs no padding.
_OURS = base64.b64encode(b"simulated").decode()
_DIGEST_BYTES = 6


def sign(api: str, *signed: object) -> str:
    """Base64 of letters and digits alone, which survives an SDK that decodes and encodes it."""
    digests = (hashlib.sha256(ascii(part).encode()).hexdigest() for part in (api, *signed))
    return _OURS + base64.b64encode("".join(d[:_DIGEST_BYTES] for d in digests).encode()).decode()


def is_ours(signature: str) -> bool:
    """Whether we made the signature. Others may come from a recording, and cannot be checked."""
    return signature.startswith(_OURS)


def precedes(reply: Reply) -> bool:
    """Whether the reply has content for reasoning to lead up to."""
    return bool(reply.parts or reply.tool_calls) and reply.finish != "refusal"


def tokens_in(reply: Reply) -> int:
    return min(TOKENS, reply.usage.output_tokens)
