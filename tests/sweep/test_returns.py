"""The rules on replies, in tests that never call `llmfault.run`."""

import re

STREAMING = """
import dataclasses, enum, json, uuid

def streamed(request):
    deltas = [({"content": word}, None) for word in ("Do", " not", " mix", " them.")]
    chunks = [{"choices": [{"index": 0, "delta": d, "finish_reason": f}]}
              for d, f in [*deltas, ({}, "stop")]]
    body = "".join(f"data: {json.dumps(chunk)}\\n\\n" for chunk in chunks) + "data: [DONE]\\n\\n"
    return httpx.Response(200, text=body, headers={"content-type": "text/event-stream"})

def opened(sdk=openai.OpenAI, http=httpx.Client):
    own = sdk(http_client=http(transport=httpx.MockTransport(streamed)), max_retries=0)
    return own.chat.completions.create(model="gpt-4o", messages=user("Hi"), stream=True)

def read(stream):
    choices = [chunk.choices[0] for chunk in stream]
    return "".join(each.delta.content or "" for each in choices), choices[-1].finish_reason

@dataclasses.dataclass
class Answer:
    text: str
    extra: object = None

def joined(): return read(opened())[0]
def collect(stream): return read(stream)[0]
def with_id(): return Answer(joined(), uuid.uuid4().hex[:8])
def pieces():
    for chunk in opened():
        yield chunk.choices[0].delta.content or ""
def lazily(): return (chunk.choices[0].delta.content or "" for chunk in opened())
async def apieces():
    async for chunk in await opened(openai.AsyncOpenAI, httpx.AsyncClient):
        yield chunk.choices[0].delta.content or ""
async def ajoined(): return "".join([piece async for piece in apieces()])

def strict():
    text, finish = read(opened())
    if finish != "stop":
        raise ValueError("cut off")
    return text
async def astrict():
    text = await asyncio.ensure_future(ajoined())
    return text if text.endswith(".") else "No answer."
def threaded():
    from concurrent.futures import ThreadPoolExecutor
    with ThreadPoolExecutor() as pool:
        return "Whole." if pool.submit(joined).result().endswith(".") else "No answer."
def flagged():
    text, finish = read(opened())
    return Answer(text, finish == "stop")
def strict_pieces():
    for chunk in opened():
        yield chunk.choices[0].delta.content or ""
    if chunk.choices[0].finish_reason != "stop":
        raise ValueError("cut off")
class Keeper:
    _flaw = False
    def text(self):
        text, finish = read(opened())
        self._flaw = finish != "stop"
        return text
def check(text):
    if not text.endswith("."):
        raise ValueError("cut off")
def ignored(): joined()
"""
CARELESS = """
def test_exact(): assert app.joined() == "Do not mix them."
def test_loose(): assert app.joined()
def test_read_by_a_later_call(): app.collect(app.opened())
def test_an_id_is_no_mark(): app.with_id()
def test_generator(): list(app.pieces())
@pytest.fixture
def text(): return app.joined()
def test_fixture(text): pass
def test_generator_expression(): list(app.lazily())
def test_runner(): asyncio.run(app.ajoined())
def test_thread():
    from concurrent.futures import ThreadPoolExecutor
    with ThreadPoolExecutor() as pool: pool.submit(app.joined).result()
def asserts_something(): assert app.joined()
def test_helper(): asserts_something()

@pytest.mark.asyncio
async def test_async_generator(): [piece async for piece in app.apieces()]
"""
CAREFUL = """
def test_raises(): app.strict()
def test_checks_its_task(): asyncio.run(app.astrict())
def test_checks_its_thread(): app.threaded()
def test_marks_the_result(): app.flagged()
def test_generator_raises_last(): list(app.strict_pieces())
def test_marks_its_object(): app.Keeper().text()
def test_checks_in_a_later_call(): app.check(app.joined())
def test_returns_nothing(): app.ignored()
def test_left_early(): next(app.pieces())
def drops_the_mark(): return app.flagged().text
def test_helper(): drops_the_mark()
"""


def failed(result):
    return re.findall(r"^FAILED \S+::(\w+)", result.stdout.str(), re.MULTILINE)


def test_half_an_answer_that_comes_back_as_whole_is_a_finding(sweep):
    result = sweep(CARELESS, "stream_truncated", app=STREAMING)
    result.stdout.fnmatch_lines(
        [
            "*Observed: call 1 returned the fragment 'Do', unmarked",
            "app.py:* in opened: bad-reply-accepted, in * tests",
            "  Impact: high, *",
        ]
    )
    assert failed(result) == re.findall(r"def (test_\w+)", CARELESS)


def test_an_application_that_tells_of_the_damage_is_not_accused(sweep):
    result = sweep(CAREFUL, "stream_truncated,max_tokens", app=STREAMING)
    result.stdout.fnmatch_lines(["10 tests swept in *"])
    assert failed(result) == []


def test_a_fragment_joined_to_the_retry(sweep):
    app = """
def again():
    text = ""
    for _ in range(2):
        try:
            for piece in pieces():
                text += piece
            return text
        except Exception:
            time.sleep(1)
    raise ValueError("no answer")
"""
    result = sweep("def test_it(): app.again()", "stream_cut", app=STREAMING + app)
    result.stdout.fnmatch_lines(["app.py:* in opened: duplicated-output, in 1 test"])


def test_an_error_returned_as_the_answer_leads_although_it_is_a_warning(sweep):
    app = """
def chatty():
    try:
        return shout()
    except openai.APIError as error:
        return str(error)
"""
    result = sweep("def test_it(): app.chatty()", "auth_error,refusal", app=app)
    result.stdout.fnmatch_lines(
        [
            "*= llmfault sweep =*",
            "Warning: app.py:* in ask: error-as-answer",
            "These findings have a low impact.*",
            "app.py:* in shout: unexpected-error (AttributeError), in 1 test",
        ]
    )
    result = sweep("def test_it(): app.chatty()", "auth_error", "--llmfault-fail-on=high", app=app)
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["*_ llmfault-sweep.test_it _*", "error-as-answer at app.py:*"])


LEAKS = """
from unittest import mock
def first(): return next(text for text in [ask()] if text)
def generator(): yield first()
async def coroutine(): return first()
def explained():
    try:
        return first()
    except StopIteration as error:
        raise RuntimeError("The reply is empty.") from error
def with_tool(tool):
    tool()
    return ask() or tool()
class Words:
    def __next__(self): return first()
"""


def test_a_leaked_stop_iteration_is_an_unexpected_error(sweep):
    tests = """
def test_function(): app.first()
def test_generator(): list(app.generator())
def test_coroutine(): asyncio.run(app.coroutine())
def test_explained(): app.explained()
def test_mock(): app.with_tool(app.mock.Mock(side_effect=[1]))
def test_iterator(): next(app.Words())
"""
    result = sweep(tests, "refusal", app=LEAKS)
    result.stdout.fnmatch_lines(["app.py:* in first: unexpected-error (StopIteration), in 3 tests"])
    assert failed(result) == ["test_function", "test_generator", "test_coroutine"]


def test_a_crash_counts_if_a_runner_catches_it_but_not_if_the_test_expects_it(sweep):
    tests = """
def test_caught():
    from concurrent.futures import ThreadPoolExecutor
    with ThreadPoolExecutor() as pool: assert not pool.submit(app.shout).exception()
def test_expected():
    with pytest.raises(KeyError): app.strange()
def asserts_on(ask): assert ask().startswith("H")
def test_asserting_helper(): asserts_on(app.ask)
"""
    assert failed(sweep(tests, "refusal", app="def strange(): return {}[ask()]")) == ["test_caught"]
