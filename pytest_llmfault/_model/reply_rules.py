"""Rules that choose a healthy reply by the text of the request."""

import re
from collections.abc import Sequence

from pytest_llmfault._model.messages import Request, ToolCall

# In a rule's replies this stands for free text. The provider puts a marker in its place.
FREE_TEXT = "{text}"

# None stands for the reply that the request would get with no rule.
RuleReply = str | ToolCall | tuple[ToolCall, ...] | None
# A regular expression, and the replies that a call gets for the requests in which it is found.
ReplyRule = tuple[str, tuple[RuleReply, ...]]
ReplyRules = tuple[ReplyRule, ...]


def searchable_text(request: Request) -> str:
    """What a pattern is looked for in: the messages, and the names of tools and of fields."""
    fields = (request.schema or {}).get("properties") or ()
    return "\n".join([*(message.content for message in request.messages), *request.tools, *fields])


def rule_for(request: Request, rules: Sequence[ReplyRule]) -> int | None:
    """The index of the first rule that applies."""
    text = searchable_text(request) if rules else ""
    return next((n for n, (pattern, _) in enumerate(rules) if re.search(pattern, text)), None)
