"""The rules of the `Degradation` spec."""

from pytest_llmfault._analysis.tiers import TIERS
from pytest_llmfault._model.findings import Cause
from pytest_llmfault._specs.defaults import behaviour, replies
from pytest_llmfault._specs.rules import Rule

RAISED = Rule(
    "degradation-raised",
    "A fault that the application should absorb reached the caller.",
    "Catch every provider's errors around the whole chain, those raised while reading a stream"
    " or parsing a reply too, and serve the next tier.",
    explained_by=(Cause(behaviour.UNEXPECTED_ERROR.id), Cause("assertion-failed")),
)
REPLY_DISCARDED = Rule(
    "degradation-reply-discarded",
    "A whole reply arrived, and something worse was served.",
    "Return the first whole reply. Look for an error between receiving and returning it.",
)
CACHE_MISSED = Rule(
    "degradation-cache-missed",
    "A prompt that had just been answered was not served from the cache.",
    "Store every whole reply and nothing else, and look in the cache before the static reply.",
)
CACHED_BAD_REPLY = Rule(
    "degradation-cached-bad-reply",
    "The cache served a reply that had been cut off.",
    "Store a reply only once it has content and a normal finish reason.",
    explained_by=(Cause(replies.BAD_REPLY_ACCEPTED.id, "inference"),),
    impact="high",
)
CACHED_OTHER_PROMPT = Rule(
    "degradation-cached-other-prompt",
    "The cache served the reply to another prompt.",
    'Key the cache on the whole prompt. If similar prompts may share answers, use cache="similar".',
    explained_by=(Cause(replies.WRONG_ANSWER.id, "inference"),),
    impact="high",
)
WRONG_TIER = Rule(
    "degradation-wrong-tier",
    "A result names another tier than the one that it came from.",
    "Set the tier where the answer is chosen. Only a whole reply is full or reduced, and"
    " reduced= says which targets are which.",
    explained_by=(Cause(replies.BAD_REPLY_ACCEPTED.id, "inference"),),
)
UNDECLARED_TIER = Rule(
    "degradation-undeclared-tier",
    "A result came from a tier that the spec does not list.",
    f"List it, or map the application's names in tier= to: {', '.join(TIERS)}.",
)
RULES = (
    RAISED,
    REPLY_DISCARDED,
    CACHE_MISSED,
    CACHED_BAD_REPLY,
    CACHED_OTHER_PROMPT,
    WRONG_TIER,
    UNDECLARED_TIER,
)
