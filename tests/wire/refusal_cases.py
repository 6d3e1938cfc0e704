"""For each rule on requests: a body that breaks it, and its nearest legal neighbour.

Each is a change to the API's usual body, or a function that makes one from earlier replies.
"""

from typing import NamedTuple

import pytest

from pytest_llmfault import SpecViolation

OMIT = object()


class Case(NamedTuple):
    api: str
    provider: str
    phrase: str
    bad: object
    good: object
    model: str | None = None
    status: int = 400
    rule: str | None = "invalid-request"

    def __str__(self):
        return f"{self.provider}-{self.api}-{self.phrase[:40]}"


def says(role, content, **more):
    return {"role": role, "content": content, **more}


def turns(*each):
    return {"messages": list(each)}


def items(*each, **more):
    return {"input": list(each), **more}


def contents(*each):
    return {"contents": list(each)}


USER, REPLY, SYSTEM = says("user", "Hi"), says("assistant", "Hello"), says("system", "Be brief")
SCHEMA = {"type": "object", "properties": {}}
USUAL = {
    "chat": {"model": "any-model", **turns(USER)},
    "responses": {"model": "any-model", **items(USER)},
    "embeddings": {"model": "text-embedding-3-small", "input": "Hi", "dimensions": 2},
    "messages": {"model": "claude-test", "max_tokens": 2000, **turns(USER)},
    "gemini": {"model": "gemini-test", **contents({"role": "user", "parts": [{"text": "Hi"}]})},
}
CASES = []


def cases_for(api, usual_provider):
    def add(phrase, bad, good=None, provider=usual_provider, **options):
        CASES.append(Case(api, provider, phrase, bad, good or {}, **options))

    return add


def calls(*ids, arguments="{}", **more):
    function = {"name": "look", "arguments": arguments}
    made = [{"id": id, "type": "function", "function": function} for id in ids]
    return says("assistant", None, tool_calls=made, **more)


def result(id):
    return says("tool", "Done", tool_call_id=id)


def exchange(*ids, **options):
    return turns(USER, calls(*ids, **options), *map(result, ids))


def function(name="look"):
    return {"type": "function", "function": {"name": name, "parameters": SCHEMA}}


def tools(*each):
    return {"tools": list(each)}


def numbered(count):
    return [f"c{number}" for number in range(count)]


def echoing(body, keep):
    """Goes on from a forced tool call, with what `keep` leaves of the reply."""
    return lambda send: body | keep(send(body))


chat = cases_for("chat", "openai")
TOOL, FLAT_TOOL = tools(function()), {"type": "function", "name": "look", "parameters": SCHEMA}
CLAUDE_TOOL = {"name": "look", "input_schema": SCHEMA}
LATE = turns(USER, calls("a"), USER, result("a"))
STRAY = turns(USER, REPLY, result("a"))
NULL = turns(USER, says("assistant", None), USER)
BLANK = turns(USER, says("assistant", ""), USER)
chat(
    "did not have response messages: b",
    turns(USER, calls("a", "b"), result("a")),
    exchange("a", "b"),
    rule="orphan-tool-call",
)
chat("parameter: 'messages'", {"messages": OMIT})
chat("'messages': empty array", turns())
chat("provide a model", {"model": OMIT}, provider="openai")
chat("does not exist", {"model": "claude-haiku-4-5"}, {"model": "gpt-unheard-of"}, status=404)
chat("argument supplied: system", {"system": "Be brief"}, {"unheard_of": 1})
chat("'messages[0].role'", turns({"content": "Hi"}))
chat(
    "Invalid value: 'model'",
    turns(USER, says("model", "Hello"), USER),
    turns(USER, REPLY, SYSTEM, USER),
)
chat("string or array", turns(says("user", {"text": "Hi"})))
chat(
    "content[0].type",
    turns(says("user", [{"text": "Hi"}])),
    turns(says("user", [{"type": "text", "text": "Hi"}])),
)
chat(
    "Invalid value: 'input_text'",
    turns(says("user", [{"type": "input_text", "text": "Hi"}])),
    turns(says("user", [{"type": "unheard_of"}])),
)
chat("[1].tool_call_id", turns(USER, says("tool", "Done")), exchange("a"))
chat("tool_calls[0].id", turns(USER, calls(None), USER), exchange("a"))
chat("but got an object", exchange("a", arguments={}), exchange("a", arguments="{"))
chat("tools[0].type", tools(CLAUDE_TOOL), TOOL)
chat("tools[0].function'", tools(FLAT_TOOL), TOOL)
chat(
    "parameter: 'tools[0].function.name",
    tools({"type": "function", "function": {"parameters": SCHEMA}}),
    TOOL,
)
chat("does not match pattern", tools(function("a.b")), tools(function("a-b")))
chat("expected a string, got null", NULL, BLANK)
chat(
    "tool_calls': empty array",
    turns(USER, REPLY | {"tool_calls": []}, USER),
    turns(USER, REPLY | {"tool_calls": None}, USER),
)
chat("string too long", exchange("a" * 65), exchange("a" * 40))
chat("tool_calls': array too long", exchange(*numbered(129)), exchange(*numbered(128)))
chat(
    "'tools': array too long",
    tools(*map(function, numbered(129))),
    tools(*map(function, numbered(128))),
)
chat("only allowed when 'tools'", {"tool_choice": "none"}, TOOL | {"tool_choice": "none"})
chat("must be followed by tool messages", LATE, turns(USER, calls("a"), result("a"), USER))
chat("preceeding message", STRAY, exchange("a"))
chat("preceeding message", turns(result("a"), USER), exchange("a"), provider="azure")
chat(
    "'max_completion_tokens' instead",
    {"max_tokens": 9},
    {"max_completion_tokens": 9},
    model="gpt-5-2025-08-07",
)
chat("'temperature' does not support", {"temperature": 0}, {"temperature": 1}, model="gpt-5-mini")
chat(
    "use /v1/responses",
    TOOL | {"reasoning_effort": "low"},
    TOOL | {"reasoning_effort": "none"},
    model="gpt-5.4",
)
chat("does not support 'system'", turns(SYSTEM, USER), model="o1-mini")

chat(
    "after role 'user'",
    turns(USER, result("a")),
    turns(USER, calls("a"), result("a"), USER),
    provider="mistral",
)
chat("Not the same number", STRAY, exchange("a"), provider="mistral")
chat("either content or tool_calls", BLANK, turns(USER, REPLY, USER), provider="mistral")
chat(
    "Expected last role",
    turns(USER, REPLY),
    turns(USER, REPLY | {"prefix": True}),
    provider="mistral",
)
chat("insufficient tool messages", LATE, exchange("a"), provider="deepseek")
chat("preceding message", STRAY, exchange("a"), provider="deepseek")
chat("content or tool_calls must be set", NULL, BLANK, provider="deepseek")
chat(
    "must be passed back",
    exchange("a"),
    exchange("a", reasoning_content=""),
    provider="deepseek",
    model="deepseek-reasoner",
)
chat(
    "must be passed back",
    exchange("a") | {"thinking": {"type": "enabled"}},
    exchange("a"),
    provider="deepseek",
    model="deepseek-chat",
)
FORCED = TOOL | {"tool_choice": "required"}
chat(
    "this tool_choice",
    FORCED,
    FORCED | {"thinking": {"type": "disabled"}},
    provider="deepseek",
    model="deepseek-v4-flash",
)
chat(
    "unavailable now",
    {"response_format": {"type": "json_schema"}},
    {"response_format": {"type": "json_object"}},
    provider="deepseek",
)
chat("not valid JSON", exchange("a", arguments='{"q'), exchange("a"), provider="vllm")

responses = cases_for("responses", "openai")
CALL = {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"}
OUTPUT = {"type": "function_call_output", "call_id": "a", "output": "Done"}
CALL_B, OUTPUT_B = CALL | {"call_id": "b"}, OUTPUT | {"call_id": "b"}
ASKS = tools(FLAT_TOOL) | {"tool_choice": "required"}
UNSTORED = {"store": False}
JSON_OBJECT = {"text": {"format": {"type": "json_object"}}}


def following(first, make_input):
    def body(send):
        reply = send(first)
        return items(*make_input(reply["output"]), previous_response_id=reply["id"])

    return body


def replaying(first, keep):
    return echoing(first, lambda reply: items(USER, *keep(reply["output"])))


def answered(output):
    return [*output, OUTPUT | {"call_id": output[-1]["call_id"]}]


responses(
    "No tool output found",
    items(USER, CALL, USER),
    items(USER, CALL, OUTPUT),
    rule="orphan-tool-call",
)
responses("Unsupported parameter: 'messages'", {"input": OMIT, **turns(USER)})
responses("parameter: 'input'", {"input": OMIT}, {"input": OMIT, "previous_response_id": "resp_1"})
responses("does not exist", {"model": "gemini-2.5-flash"}, status=404)
responses("Invalid value: 'tool'", items(USER, result("a")), items(USER, CALL, OUTPUT))
responses("input[1].tool_calls", items(USER, calls("a")))
responses("input[1].content", items(USER, says("assistant", None), USER), items(*BLANK["messages"]))
responses(
    "Invalid value: 'text'",
    items(says("user", [{"type": "text", "text": "Hi"}])),
    items(says("user", [{"type": "input_text", "text": "Hi"}])),
)
responses("tools[0].type", tools(CLAUDE_TOOL), tools(FLAT_TOOL))
responses("parameter: 'tools[0].name", TOOL, tools(FLAT_TOOL))
responses("does not match pattern", tools(FLAT_TOOL | {"name": "a b"}), tools(FLAT_TOOL))
responses(
    "Mutually exclusive",
    {"previous_response_id": "resp_1", "conversation": "conv_1"},
    {"conversation": "conv_1"},
)
responses(
    "Previous response with id",
    following(UNSTORED, lambda _: [USER]),
    following({}, lambda _: [USER]),
)
responses(
    "No tool output found for function call call_",
    following(ASKS, lambda _: [USER]),
    following(ASKS, lambda output: answered(output)[-1:]),
    rule="orphan-tool-call",
)
responses("No tool call found", items(USER, OUTPUT), items(OUTPUT, previous_response_id="resp_1"))
responses(
    "not persisted",
    replaying(UNSTORED, lambda output: [output[0] | {"encrypted_content": None}, output[1], USER]),
    replaying(UNSTORED, lambda output: [*output, USER]),
    model="o3",
    status=404,
)
responses(
    "required following item",
    replaying({}, lambda output: [output[0], REPLY, USER]),
    replaying({}, lambda output: [*output, USER]),
    model="gpt-5",
)
responses(
    "required 'reasoning' item",
    replaying(ASKS, lambda output: answered(output)[1:]),
    replaying(ASKS, lambda output: answered([output[1] | {"id": None}])),
    model="o3",
)
responses(
    "Duplicate item",
    items(USER, REPLY | {"id": "msg_1"}, REPLY | {"id": "msg_1"}),
    items(USER, REPLY | {"id": "msg_1"}, REPLY | {"id": "msg_2"}),
)
responses(
    "Duplicate item found with id msg_sim",
    following({}, lambda output: [*output, USER]),
    following({}, lambda _: [REPLY, USER]),
)
responses(
    "the word 'json'", JSON_OBJECT | {"instructions": "In JSON"}, JSON_OBJECT | {"input": "In JSON"}
)
responses(
    "'temperature' is not supported",
    {"temperature": 0, "reasoning": {"effort": "low"}},
    {"temperature": 0},
    model="gpt-5.2",
)
responses(
    "for tool call a",
    items(USER, CALL, REPLY, CALL_B, OUTPUT, OUTPUT_B),
    items(USER, REPLY, CALL, CALL_B, OUTPUT, OUTPUT_B),
    provider="deepseek",
)

embeddings = cases_for("embeddings", "openai")
embeddings("parameter: 'input'", {"input": OMIT})
embeddings("empty string", {"input": ["Hi", ""]}, {"input": ["Hi", " "]})
embeddings("2048 or less", {"input": ["a"] * 2049}, {"input": ["a"] * 2048})
embeddings(
    "maximum context length is 8192",
    {"input": "a " * 8193},
    {"input": ["word " * 8000] * 2},
    rule=None,
)
embeddings(
    "max 300000 tokens", {"input": ["a " * 8000] * 38}, {"input": ["a " * 8000] * 37}, rule=None
)

messages = cases_for("messages", "anthropic")
TEXT = {"type": "text", "text": "Hi"}
THINKING = {"thinking": {"type": "enabled", "budget_tokens": 1024}}
ADAPTIVE = {"thinking": {"type": "adaptive"}}
ANY = tools(CLAUDE_TOOL) | {"tool_choice": {"type": "any"}}


def uses(*ids, input=SCHEMA):
    return says(
        "assistant", [{"type": "tool_use", "id": id, "name": "look", "input": input} for id in ids]
    )


def results(*ids, before=(), after=()):
    blocks = [{"type": "tool_result", "tool_use_id": id, "content": "Done"} for id in ids]
    return says("user", [*before, *blocks, *after])


def rethinking(first, opening=USER, **changes):
    def keep(reply):
        thought, text = reply["content"]
        return turns(opening, says("assistant", [thought | changes, text]), USER)

    return echoing(first, keep)


USED = turns(USER, uses("a"), results("a"))
messages(
    "immediately after: a",
    turns(USER, uses("a"), USER),
    turns(USER, uses("a")),
    rule="orphan-tool-call",
)
messages("at least one message", turns(), turns(REPLY, USER, USER))
messages("model: Field required", {"model": OMIT})
messages("max_tokens: Field required", {"max_tokens": OMIT}, {"max_tokens": 0})
messages("model: gpt-4o", {"model": "gpt-4o"}, {"model": "claude-unheard-of"}, status=404)
messages("stop: Extra inputs", {"stop": ["."]}, {"stop_sequences": ["."]})
messages('Unexpected role "tool"', exchange("a"), USED)
messages("1.tool_calls: Extra inputs", turns(USER, calls("a"), USER), USED)
messages("valid list", NULL)
messages(
    "Input tag 'image_url'",
    turns(says("user", [{"type": "image_url"}])),
    turns(says("user", [{"type": "image"}])),
)
messages("input: Input should be", turns(USER, uses("a", input="{}"), results("a")), USED)
messages("Input tag 'function'", TOOL, tools(CLAUDE_TOOL))
messages(
    "input_schema: Field required",
    tools({"name": "look", "parameters": SCHEMA}),
    tools({"name": "web_search", "type": "web_search_20250305"}),
)
messages("name: String should match", tools(CLAUDE_TOOL | {"name": "a.b"}), tools(CLAUDE_TOOL))
messages("tool_choice: Input should be", ANY | {"tool_choice": "auto"}, ANY)
messages("must have non-empty content", BLANK, turns(USER, says("assistant", [])))
messages(
    "blocks must be non-empty",
    turns(says("user", [TEXT, TEXT | {"text": ""}])),
    turns(says("user", [TEXT, TEXT])),
)
messages("non-whitespace", turns(says("user", " ")), turns(says("user", " a")))
messages(
    "tool_use.id: String should match",
    turns(USER, uses("f.look:0"), results("f.look:0")),
    turns(USER, uses("call_0"), results("call_0")),
)
messages(
    "ids must be unique",
    turns(*USED["messages"], uses("a"), results("a")),
    turns(*USED["messages"], uses("b"), results("b")),
)
messages(
    "immediately after: b",
    turns(USER, uses("a", "b"), results("a"), REPLY, results("b")),
    turns(USER, uses("a", "b"), results("a"), results("b")),
)
messages("unexpected `tool_use_id`", turns(results("a")), USED)
messages(
    "must begin with a matching",
    turns(USER, uses("a"), results("a", before=[TEXT])),
    turns(USER, uses("a"), results("a", after=[TEXT])),
)
messages(
    "Invalid `signature`",
    rethinking(THINKING, signature=""),
    rethinking(THINKING, signature="RnJvbSBhIGNhc3NldHRl"),
)
messages("cannot be modified", rethinking(THINKING, thinking="Shorter."), rethinking(THINKING))
messages("forces tool use", ANY | THINKING, ANY | ADAPTIVE)
messages("equal to 1024", {"thinking": {"type": "enabled", "budget_tokens": 1023}}, THINKING)
messages(
    "message prefill",
    turns(USER, REPLY),
    turns(USER, REPLY) | {"model": "claude-haiku-4-5"},
    model="claude-sonnet-4-6",
)
messages(
    "trailing whitespace",
    turns(USER, says("assistant", "It is ")),
    turns(USER, says("assistant", "It is")),
)
messages(
    "role 'system'",
    turns(USER, SYSTEM),
    turns(USER, SYSTEM) | {"model": "claude-opus-4-8"},
    model="claude-haiku-4-5-20251001",
)
messages(
    "different conversation",
    rethinking(ADAPTIVE, says("user", "In short")),
    rethinking(ADAPTIVE),
    model="claude-fable-5-2",
)
messages('"any" are not supported', ANY, ANY | {"model": "claude-opus-5"}, model="claude-opus-5-5")
messages("thinking.type.adaptive", THINKING, ADAPTIVE, model="claude-opus-4-7")
messages(
    "`top_k` is deprecated",
    {"top_k": 5},
    {"top_k": 5, "model": "claude-opus-4-6"},
    model="claude-opus-4-7",
)
messages(
    "cannot both be specified",
    {"temperature": 0, "top_p": 0.9},
    {"temperature": 0},
    model="claude-sonnet-4-5",
)
LONG = turns(says("user", "a " * 199_000))
messages(
    "exceed context limit", LONG, LONG | {"max_tokens": 500}, model="claude-opus-4-1", rule=None
)

gemini = cases_for("gemini", "gemini")
ASKED, TOLD = ({"role": role, "parts": [{"text": "Hi"}]} for role in ("user", "model"))
DECLARED = tools({"functionDeclarations": [{"name": "look"}]})
CALLING = DECLARED | {"toolConfig": {"functionCallingConfig": {"mode": "ANY"}}}


def calling(count):
    return {"role": "model", "parts": [{"functionCall": {"name": "look", "args": {}}}] * count}


def responding(count):
    return {
        "role": "user",
        "parts": [{"functionResponse": {"name": "look", "response": {}}}] * count,
    }


def resigned(**changes):
    def keep(reply):
        (part,) = reply["candidates"][0]["content"]["parts"]
        return contents(ASKED, {"role": "model", "parts": [part | changes]}, responding(1))

    return echoing(CALLING, keep)


CALLED = contents(ASKED, calling(1), responding(1))
SPLIT = contents(ASKED, calling(2), responding(1), responding(1))
NO_PARTS, EMPTY_PART = (contents(ASKED, TOLD | {"parts": p}, ASKED) for p in ([], [{"text": ""}]))
gemini('Unknown name "messages"', {"contents": OMIT, **turns(USER)})
gemini("contents is not specified", contents())
gemini("is not found", {"model": "gpt-4o"}, status=404)
gemini('Unknown name "content"', contents(USER))
gemini(
    "valid role",
    contents(ASKED, TOLD | {"role": "assistant"}, ASKED),
    contents(ASKED, TOLD, TOLD, ASKED),
)
gemini('Unknown name "function"', TOOL, DECLARED)
gemini("parts must not be empty", NO_PARTS, EMPTY_PART)
gemini("at least one parts field", NO_PARTS, EMPTY_PART, provider="vertex")
gemini("call turn comes immediately", contents(calling(1), responding(1)), CALLED)
gemini(
    "number of function response parts",
    contents(ASKED, calling(2), responding(1)),
    SPLIT,
    rule="orphan-tool-call",
)
gemini(
    "number of function response parts",
    SPLIT,
    contents(ASKED, calling(2), responding(2)),
    provider="vertex",
)
gemini("response turn comes immediately", contents(ASKED, TOLD, responding(1)), CALLED)
gemini(
    "missing a thought_signature",
    resigned(thoughtSignature=None),
    resigned(),
    model="gemini-3-flash-preview",
)
gemini(
    "missing a thought_signature in",
    CALLED,
    contents(*CALLED["contents"], TOLD, ASKED),
    model="gemini-3.5-flash",
)
gemini(
    "ending with a model turn",
    contents(ASKED, TOLD),
    contents(ASKED, TOLD) | {"model": "gemini-3.5-flash"},
    model="gemini-3.6-flash",
)


def body_for(case, changes, send):
    """`send` takes a whole body, and returns the reply's JSON."""
    usual = USUAL[case.api] | ({"model": case.model} if case.model else {})

    def whole(changes):
        return {name: value for name, value in (usual | changes).items() if value is not OMIT}

    return whole(changes(lambda first: send(whole(first))) if callable(changes) else changes)


def check_case(case, llmfault, send, errors):
    """`errors` is what the client raises for a status."""
    send(body_for(case, case.good, send))
    llmfault.check()
    bad = body_for(case, case.bad, send)
    with pytest.raises(errors) as caught:
        send(bad)
    refused = llmfault.history.attempts[-1]
    assert (refused.provider, refused.status) == (case.provider, case.status)
    response = getattr(caught.value, "response", None)
    said = getattr(response, "text", None) or str(caught.value)
    assert case.phrase in said.replace('\\"', '"')
    if case.rule is None:
        assert llmfault.check() == []
    else:
        with pytest.raises(SpecViolation) as violation:
            llmfault.check()
        assert [finding.rule for finding in violation.value.findings] == [case.rule]
