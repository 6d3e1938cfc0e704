"""The rules of the `Tools` spec."""

from pytest_llmfault._model.findings import Cause
from pytest_llmfault._specs.defaults.requests import ORPHAN_TOOL_CALL
from pytest_llmfault._specs.rules import Rule

TOO_FEW = Rule(
    "tools-too-few-attempts",
    "A tool that failed on a connection or a timeout was given up too soon.",
    "Retry the tool on such errors. A retry decorator that is not async sees nothing of an async"
    " tool's failures.",
)
TOO_MANY = Rule(
    "tools-too-many-attempts",
    "A tool was tried too many times for one tool call.",
    "Count the first try as an attempt, and retry in one layer only.",
)
TIMEOUT_EXCEEDED = Rule(
    "tools-timeout-exceeded",
    "The application waited too long for a tool.",
    "Use asyncio.timeout(), or future.result(timeout=...) on a pool that outlives the call:"
    " leaving `with ThreadPoolExecutor()` waits for the tool after all.",
)
NOT_FED_BACK = Rule(
    "tools-failure-not-fed-back",
    "A tool failed, and the model was never told.",
    "Catch the tool's exception, and send a message about it as the result for that call id."
    " If a failed tool should end the call, say so with feed_back=False.",
    explained_by=(Cause(ORPHAN_TOOL_CALL.id),),
)
UNKNOWN_TOOL_UNHANDLED = Rule(
    "tools-unknown-tool-unhandled",
    "The model asked for a tool that does not exist, and that ended the loop.",
    "Answer the call with an error that lists the tools, so that the model can try again.",
)
BROKEN_ARGUMENTS_UNHANDLED = Rule(
    "tools-broken-arguments-unhandled",
    "The model sent arguments that cannot be used, and that ended the loop.",
    "Answer the call with the error, so that the model can try again. LangChain keeps such calls"
    " apart, in invalid_tool_calls.",
)
BROKEN_ARGUMENTS_RAN = Rule(
    "tools-broken-arguments-ran",
    "A tool ran on arguments that were broken or cut off.",
    "Parse and validate the arguments strictly first. Do not repair them or fill in defaults:"
    " half of an amount is a valid amount.",
    impact="high",
)
SIDE_EFFECT_REPEATED = Rule(
    "tools-side-effect-repeated",
    "A tool that must run once did its work again.",
    "Note that it has begun before you run it, and never retry it: an error or a timeout may come"
    " after the work. When a request fails, repeat that request, not the whole run.",
    impact="high",
)
RULES = (
    TOO_FEW,
    TOO_MANY,
    TIMEOUT_EXCEEDED,
    NOT_FED_BACK,
    UNKNOWN_TOOL_UNHANDLED,
    BROKEN_ARGUMENTS_UNHANDLED,
    BROKEN_ARGUMENTS_RAN,
    SIDE_EFFECT_REPEATED,
)
