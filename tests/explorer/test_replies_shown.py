"""Candidates for a reply that come from the request, and how early the right one comes."""

import json
import time
from itertools import islice

import pytest

from pytest_llmfault._explorer.playing_along.examples import replies_shown_in
from pytest_llmfault._model.messages import Message, Request


def shown_in(*turns, schema=None, **body):
    """A turn is the user's text, or a role and a text."""
    messages = tuple(Message(*(("user", t) if isinstance(t, str) else t)) for t in turns)
    request = Request(
        provider="openai",
        host="api.openai.com",
        path="/v1/chat/completions",
        api="chat",
        model="gpt-4o",
        stream=False,
        messages=messages,
        schema=schema,
        body=body,
    )
    return list(islice(replies_shown_in(request), 10))


T = "{text}"


@pytest.mark.parametrize(
    "turns",
    [
        ["What is the capital of France?"],
        [""],
        [("system", "You are a helpful assistant. Answer briefly and politely."), "Hello there"],
        ["Hi", ("assistant", "Hello! How can I help you today?"), "Tell me a joke."],
        ["Answer the question from the context.\n\nContext: Cats purr.\nQuestion: Why?\nAnswer:"],
        ["Summarize this in 2-3 sentences.\n\nFirst paragraph.\n\nSecond paragraph."],
        ['Why does my server log {"status": 500, "path": "/cart"} so often?'],
        ["What does this do?\n```python\nprint(sorted(names))\n```"],
        ["Summarize the article.\n<article>\nThe harbour reopened on Monday.\n</article>"],
        ["Is it raining?", ("tool", 'Format: {"rain": true}')],
    ],
)
def test_a_prompt_that_asks_for_no_form_has_no_candidates(turns):
    assert shown_in(*turns) == []


@pytest.mark.parametrize(
    ("prompt", "first"),
    [
        ('Return JSON: {"title": "A short title", "pages": 3}', {"title": T, "pages": 3}),
        ("Reply as {'name': '<name>', 'tags': ['<tag>', ...]}", {"name": T, "tags": [T]}),
        ('Format:\n{{"plan": {{"steps": ["..."]}}}}', {"plan": {"steps": [T]}}),
        ('Format: {"a": {"b": "..."}}', {"a": {"b": T}}),
        ("Use JSON: {name: string, age: number, ok: boolean}", {"name": T, "age": 1, "ok": True}),
        ('Format:\n{\n "mood": string, // calm or angry\n ...\n}', {"mood": "calm"}),
        ('Format: {"score": <integer from 1 to 5>, "why": <reason>}', {"score": 5, "why": T}),
        ('Format: {"names": list[str], "size": float}', {"names": [T], "size": 1}),
        ('Example: {"file": "a/b.txt", "note": "It was moved"}', {"file": "a/b.txt", "note": T}),
        ("Return a JSON object with the keys city and country.", {"city": T, "country": T}),
        (
            'Answer in JSON with keys "why" (string) and "score" (integer, 0-10).',
            {"why": T, "score": 10},
        ),
        (
            "Return JSON with these fields:\n- title: the title\n- urgent: boolean\n\nText: hi",
            {"title": T, "urgent": True},
        ),
        (
            'Follow this schema: {"type": "object", "properties": {"n": {"type": "integer"}, '
            '"s": {"type": "string"}}}',
            {"n": 1, "s": T},
        ),
        ('Antworte so:\n{"titel": "Ein kurzer Satz"}', {"titel": T}),
        (
            "Return JSON mapping each id to a title.\nT-11: crash\nT-12: slow",
            {"T-11": T, "T-12": T},
        ),
        ("Give me a JSON array of search terms.", [T]),
        (
            'Example input: {"text": "It broke"}\nExample output: {"cause": "A loose wire"}',
            {"cause": T},
        ),
        (
            'Label each review. Format: [{"id": 1, "note": "..."}]\n'
            '[{"id": 17, "text": "Good"}, {"id": 23, "text": "Bad"}]',
            [{"id": 17, "note": T}, {"id": 23, "note": T}],
        ),
    ],
)
def test_json_is_read_as_people_write_it(prompt, first):
    assert json.loads(shown_in(prompt)[0]) == first


def test_each_boolean_and_each_alternative_of_an_example_is_tried():
    found = map(json.loads, shown_in('Format: {"safe": true, "to": "sales" | "legal" | "it"}')[:3])
    assert [(each["safe"], each["to"]) for each in found] == [
        (True, "sales"),
        (False, "legal"),
        (True, "it"),
    ]


def test_each_choice_of_a_quoted_schema_is_tried():
    schema = {"properties": {"to": {"enum": ["sales", "legal"]}, "ok": {"type": "boolean"}}}
    assert list(map(json.loads, shown_in(f"Follow this schema: {json.dumps(schema)}"))) == [
        {"to": "sales", "ok": True},
        {"to": "legal", "ok": True},
        {"to": "sales", "ok": False},
    ]


def test_a_fenced_example_is_tried_with_its_fence_and_without():
    prompt = 'Answer like this:\n```json\n{"a": "..."}\n```'
    assert shown_in(prompt)[:2] == ['```json\n{"a": "{text}"}\n```', '{"a": "{text}"}']


def test_json_mode_gets_only_bare_json_and_a_schema_gets_nothing():
    prompt = 'Say "yes" or "no", like this:\n```json\n{"a": "..."}\n```'
    assert shown_in(prompt, schema={}) == ['{"a": "{text}"}']
    assert shown_in(prompt, schema={"type": "object"}) == []


@pytest.mark.parametrize(
    ("prompt", "wanted"),
    [
        ("Is it spam? Answer yes or no.", ["yes", "no"]),
        ("Classify the ticket as billing, outage, or other.", ["billing", "outage", "other"]),
        ("Reply with 'keep' or 'drop' only.", ["keep", "drop"]),
        ("Pick one team:\n- sales: new deals\n- legal: contracts\n\nHi", ["sales", "legal"]),
        (
            "Categories: bug, feature request, praise\nText: hi",
            ["bug", "feature request", "praise"],
        ),
        ("If the draft is good, reply with APPROVED.", ["APPROVED"]),
        ('When you have finished, say "all done".', ["all done"]),
        ("Rate the essay from 1 to 10.", ["10", "1", "5"]),
        ("Text: great\nMood: glad\n\nText: awful\nMood: sad\n\nText: fine\nMood:", ["glad", "sad"]),
        ("Use this format:\nTitle: <title>\nStars: <1-5>", [f"Title: {T}\nStars: 5"]),
        ("Format:\nVERDICT: PASS or FAIL\nREASON: one sentence", [f"VERDICT: PASS\nREASON: {T}"]),
        ('End your answer with "Grade: [[<1-10>]]".', ["Grade: [[10]]"]),
        ("Put your answer in <answer> tags.", [f"<answer>{T}</answer>"]),
        (
            "Format:\n<review>\n<ok>yes or no</ok>\n<why>...</why>\n</review>",
            [f"<review>\n<ok>yes</ok>\n<why>{T}</why>\n</review>"],
        ),
        (
            "Template:\nperson;;<name>;;<job>\nplace;;<name>\n<<END>>\n\nText: hi",
            [f"person;;{T};;{T}\nplace;;{T}\n<<END>>"],
        ),
        ("Translate each line.\n1. Hund\n2. Katze\n3. Maus", [f"1. {T}\n2. {T}\n3. {T}"]),
        ("Translate, and keep the ids.\n[a17] Hund\n[b4] Katze", [f"[a17] {T}\n[b4] {T}"]),
        ("Translate, with the same number of paragraphs.\n\nEins.\n\nZwei.", [f"{T}\n\n{T}"]),
        (
            'Translate each.\n<s id="7">Hund</s>\n<s id="9">Ei</s>',
            [f'<s id="7">{T}</s>\n<s id="9">{T}</s>'],
        ),
        (
            "Output CSV with the columns name and price.",
            [f"name,price\n{T},{T}", "name,price\n1,1"],
        ),
        ("Use these sections:\n## Plan\n## Risks", [f"## Plan\n{T}\n## Risks\n{T}"]),
        ("When is it due? Answer as YYYY-MM-DD.", ["2030-01-01"]),
        ("Answer Y if you have more to add.", ["Y"]),
        ("Format as 'Ask: <question>' and then 'Why: <reason>'.", [f"Ask: {T}\nWhy: {T}"]),
        (
            "Text: a\nFacts:\n(Ada|born|She was born here)\n##\n"
            "(Bo|left|He left last year)\n\nText: b\nFacts:",
            [f"(Ada|born|{T})\n##\n(Bo|left|{T})"],
        ),
        ("Write four search queries, one per line.", ["\n".join([T] * 4)]),
        ("List the topics, separated by commas.", [f"{T}, {T}, {T}"]),
        ("Write a SQL query that counts orders.", [f"```sql\nSELECT '{T}'\n```", f"SELECT '{T}'"]),
        ("Answer in this format:\n```yaml\nname: <name>\n```", [f"name: {T}"]),
    ],
)
def test_the_form_that_is_asked_for_comes_first(prompt, wanted):
    assert shown_in(prompt)[: len(wanted)] == wanted


def test_earlier_turns_of_the_assistant_are_examples():
    assert shown_in("Great!", ("assistant", "glad"), "Awful!") == ["glad"]
    turn = "assistant", '{"reason": "It is late"}'
    assert shown_in("A", turn, "B")[0] == '{"reason": "{text}"}'


def test_a_dialogue_in_a_template_is_cut_into_turns_with_each_tool():
    prompt = (
        "Use this format:\n\nThought: what to do next\nAction: one of [lookup, add]\n"
        "Action Input: what the action gets\nObservation: what it gave\n"
        "Thought: that is enough\nFinal Answer: the answer\n\nGo on."
    )
    assert shown_in(prompt, stop=["\nObservation"])[:3] == [
        f"Thought: {T}\nAction: lookup\nAction Input: {T}",
        f"Thought: {T}\nFinal Answer: {T}",
        f"Thought: {T}\nAction: add\nAction Input: {T}",
    ]


def test_a_tool_that_the_prompt_lists_gets_its_own_arguments():
    tools = (
        "You have these tools:\n\n"
        "lookup: Finds a page. {'title': {'type': 'string'}}\n"
        "wait: Sleeps. {'seconds': {'type': 'integer'}}\n\n"
    )
    calls = shown_in(tools + 'Reply in this format: {"tool": NAME, "args": ARGUMENTS}')
    assert calls[0] == '{"tool": "lookup", "args": {"title": "{text}"}}'
    assert '{"tool": "wait", "args": {"seconds": 1}}' in calls[:3]
    calls = shown_in(tools + "Reply in this format:\nTool: <name>\nInput: <JSON>")
    assert calls[1] == 'Tool: wait\nInput: {"seconds": 1}'


@pytest.mark.parametrize(
    ("example", "edit"),
    [
        ("demo.js\n```\nlet a\n```", f"src/tax.py\n```\nRATE = 2\nCAP = 9\n# {T}\n```"),
        (
            "File demo.js:\n```\n<<< OLD\nlet a\n--- NEW\nlet b\n>>>\n```",
            f"File src/tax.py:\n```\n<<< OLD\nRATE = 2\n--- NEW\n# {T}\nRATE = 2\n>>>\n```",
        ),
        (
            "```diff\n--- demo.js\n+++ demo.js\n@@ ... @@\n-let a\n+let b\n```",
            f"```diff\n--- src/tax.py\n+++ src/tax.py\n"
            f"@@ ... @@\n-RATE = 2\n+# {T}\n+RATE = 2\n```",
        ),
    ],
)
def test_an_example_of_an_edit_is_applied_to_the_file_that_the_user_shows(example, edit):
    file = "src/tax.py\n```\nRATE = 2\nCAP = 9\n```\nRaise the cap."
    assert edit in shown_in("Rename a.", ("assistant", example), file)[0]


@pytest.mark.parametrize(
    "piece",
    [
        *("{", '{"a":', '["', "[", "<a>", "<a>x</a>", "```\n", "a.py\n```\nx\n```\n", " ", "\n"),
        *("a", "a.", "a/", "1. a\n", "A: <b>\n", "'", '"a" ', "|", "-", "one of a, ", "json keys "),
        *("Answer a or b.\n", '{"a": "..."} ', "1", "<a> tags ", "/*", "(", "a: ", "each 1 "),
    ],
)
def test_a_long_prompt_takes_little_time(piece):
    started = time.process_time()
    shown_in("Reply to each in this format: " + piece * (100_000 // len(piece)))
    assert time.process_time() - started < 3
