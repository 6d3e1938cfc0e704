"""What is known of models by their names. A name that is not listed is assumed to allow anything.

The lists follow the providers' SDKs and the model profiles of pydantic-ai.
"""

import re
from functools import lru_cache

_CLOUD_PREFIX = re.compile(r"^(?:[a-z-]+\.)?anthropic\.")
_SNAPSHOT = re.compile(
    r"(?:[-@]\d{8}|-\d{4}-\d\d-\d\d|-latest|-preview(?:-\d\d-\d+)?)?(?:-v\d(?::\d)?)?$"
)


@lru_cache(maxsize=256)
def base_name(model: str) -> str:
    """The name without a cloud's prefix, a snapshot's date or a version."""
    return _SNAPSHOT.sub("", _CLOUD_PREFIX.sub("", model), count=1)


def _named(prefix: str, endings: str) -> frozenset[str]:
    return frozenset(prefix + ending for ending in endings.split())


CLAUDE_BEFORE_4_5 = _named(
    "claude-",
    "3-haiku 3-opus 3-5-haiku 3-5-sonnet 3-7-sonnet sonnet-4 sonnet-4-0 opus-4 opus-4-0 opus-4-1",
)
CLAUDE_4_5 = _named("claude-", "haiku-4-5 sonnet-4-5 opus-4-5")
CLAUDE_4_6 = _named("claude-", "sonnet-4-6 opus-4-6")
CLAUDE_BOUND_THINKING = _named("claude-", "fable-5-2 mythos-5-2")
CLAUDE_UNFORCED = CLAUDE_BOUND_THINKING | _named(
    "claude-", "opus-5-5 sonnet-5-5 fable-5-1 mythos-5-1"
)
CLAUDE_FROM_4_7 = CLAUDE_UNFORCED | _named(
    "claude-", "opus-4-7 opus-4-8 opus-5 sonnet-5 fable-5 mythos-5 haiku-5-5 opus-5-6 sonnet-5-6"
)

GPT_5 = _named("gpt-", "5 5-mini 5-nano")
# These reason whatever the request says.
OPENAI_ALWAYS_REASONING = (
    GPT_5
    | _named("gpt-", "5-pro 5-codex 5.1-codex 5.2-codex 5.2-pro")
    | _named("o", "1 1-pro 3 3-mini 3-pro 4-mini")
)
GPT_FROM_5_4 = _named(
    "gpt-", "5.4 5.4-mini 5.6 5.6-sol 5.6-terra 5.6-luna 6-sol 6-luna 6-astra 6.1-sol 6.1-terra"
)
GPT_FROM_5 = GPT_5 | GPT_FROM_5_4 | _named("gpt-", "5.1 5.2 5.5")

GEMINI_WITHOUT_PREFILL = _named("gemini-", "3.5-flash-lite 3.6-flash 3.7-flash 3.8-flash")
GEMINI_3 = GEMINI_WITHOUT_PREFILL | _named(
    "gemini-", "3-pro 3-flash 3.1-pro 3.1-flash-lite 3.5-flash"
)

DEEPSEEK_THINKING = _named("deepseek-", "reasoner flash v4-flash v4-pro")

_MAKERS = {
    "anthropic": re.compile(r"claude-"),
    "openai": re.compile(r"gpt-(?!oss)|chatgpt-|o[134](-|$)"),
    "gemini": re.compile(r"gemini-"),
}
_FAMILIES = re.compile(
    r"(^|[/:.])(o[134](-|$)|(chatgpt|gpt|claude|gemini|gemma|(meta-|code|tiny)?llama|llava|qwen|qwq"
    r"|m[ai](s|x|nis|gis)tral|codestral|devstral|pixtral|deepseek|grok|kimi|glm|phi|granite|sonar"
    r"|command-[ar]|text-embedding|(nomic|mxbai)-embed|embed-(english|multilingual|v)|rerank-|bge"
    r"|all-minilm|whisper|tts|dall-e)([-:\d]|(?<=[-v])|$))",
    re.IGNORECASE,
)


def is_of_known_family(name: str) -> bool:
    """Whether a text is a model's name, to judge by how it begins."""
    return _FAMILIES.search(name) is not None


@lru_cache(maxsize=256)
def maker_of(model: str) -> str | None:
    return next((maker for maker, start in _MAKERS.items() if start.match(model)), None)
