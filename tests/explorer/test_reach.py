"""Which stages, tools and handlers a search counts, and which of them it has reached.

Each handler that must be listed has a comment, "reached" or "missed". No other may be listed.
"""

import importlib
import json
import py_compile
import re
import sys
from textwrap import dedent

import pytest

from pytest_llmfault import faults
from pytest_llmfault._explorer.reach import ReachTally
from pytest_llmfault._model.scenarios import Ask, Inject, Scenario
from pytest_llmfault._reports.reach import (
    NEVER_ALLOWED,
    NEVER_ASKED_FOR,
    HandlerReach,
    Reach,
    ToolReach,
    merged,
    reach_data,
    reach_from_data,
    why_too_low,
)
from pytest_llmfault._subjects.program import finish
from pytest_llmfault._subjects.subject import Play
from tests.explorer.playing import executor_for

HEAD = """\
import asyncio, contextlib, functools, json, queue, threading
from concurrent.futures import Future, ThreadPoolExecutor
import openai
from tests.sdks import user

client, aclient = openai.OpenAI(max_retries=0), openai.AsyncOpenAI(max_retries=0)

def chat(prompt, model="gpt-4o"):
    reply = client.chat.completions.create(model=model, messages=user(prompt))
    return reply.choices[0].message.content

async def achat(prompt):
    reply = await aclient.chat.completions.create(model="gpt-4o", messages=user(prompt))
    return reply.choices[0].message.content

def make_app():
    return ask
"""
DOWN = faults.unavailable()


class Application:
    def __init__(self, folder, llmfault):
        self.folder, self.llmfault = folder, llmfault

    def write(self, source, **modules):
        for name, text in {"reached_app": HEAD + dedent(source), **modules}.items():
            (self.folder / f"{name}.py").write_text(dedent(text), encoding="utf-8")

    def reach(self, *scripts):
        """Plays a healthy call, and one for each fault or `Inject`."""
        importlib.invalidate_caches()
        tally = ReachTally(str(self.folder))
        make_app = importlib.import_module("reached_app").make_app
        injects = [each if isinstance(each, Inject) else Inject((each,)) for each in scripts]
        with executor_for(self.llmfault, make_app) as executor:
            for actions in [(), *((inject,) for inject in injects)]:
                play = Play(Scenario((*actions, Ask("Hi"))), recording="lines")
                tally.add(finish(executor.observe(play)).record)
                tally.reach()  # A search asks on its way too, which must not fix the answer.
        return tally.reach()

    def marked(self):
        return {
            (file.name, number): mark[1] == "reached"
            for file in self.folder.glob("*.py")
            for number, line in enumerate(file.read_text(encoding="latin-1").split("\n"), 1)
            if (mark := re.search("# (reached|missed)$", line))
        }


@pytest.fixture
def app(tmp_path, monkeypatch, llmfault):
    monkeypatch.syspath_prepend(tmp_path)
    yield Application(tmp_path, llmfault)
    for file in tmp_path.glob("*.py*"):
        sys.modules.pop(file.stem, None)


def listed(reach):
    return {(handler.file, handler.line): handler.reached for handler in reach.handlers}


ON_THE_PATH = {
    "each clause of each caller": """
        def inner(prompt):
            try:
                return chat(prompt)
            except openai.RateLimitError:  # missed
                return "later"
            except (openai.InternalServerError,  # reached
                    KeyError):
                raise
            except Exception:  # missed
                return "never"
        def ask(prompt):
            try:
                return inner(prompt)
            except:  # reached
                return "sorry"
    """,
    "not a try beside the request": """
        def ask(prompt):
            try:
                number = int(prompt)
            except ValueError:
                number = 0
            text = chat(prompt)
            try:
                {}[number]
            except KeyError:
                pass
            return text
    """,
    "only the finally guards an else or an except": """
        def ask(prompt):
            try:
                len(prompt)
            except TypeError:
                pass
            else:
                return chat(prompt)
            # Not the line of: finally
            finally:  # reached

                len(prompt)
    """,
    "a finally that only ever ran healthy": """
        def safe(prompt):
            try:
                return chat(prompt)
            except openai.APIError:  # reached
                return "sorry"
            finally:  # reached
                len(prompt)
        def ask(prompt):
            try:
                return safe(prompt)
            finally:  # missed
                len(prompt)
    """,
    "clauses on one line": """
        def inner(prompt):
            try: return chat(prompt)
            except KeyError: return "never"  # missed
            except openai.APIError: raise  # reached
            finally: len(prompt)  # reached
        def ask(prompt):
            try: return inner(prompt)
            except OSError: raise  # missed
            except Exception: return "sorry"  # reached
    """,
    "another class of the same name": """
        class APIError(Exception):
            pass
        def ask(prompt):
            try:
                return chat(prompt)
            except APIError:  # missed
                raise
    """,
    "except star": """
        async def ask(prompt):
            try:
                async with asyncio.TaskGroup() as group:
                    group.create_task(achat(prompt))
            except* KeyError:  # missed
                pass
            except* openai.APIError:  # reached
                pass
            except* OSError:  # missed
                pass
    """,
    "a decorator": """
        def guarded(function):
            @functools.wraps(function)
            def wrapper(*args):
                try:
                    return function(*args)
                except openai.APIError:  # reached
                    return "sorry"
            return wrapper
        @guarded
        def ask(prompt):
            return chat(prompt)
    """,
    "a context manager": """
        @contextlib.contextmanager
        def translated():
            try:
                yield
            except KeyError:  # missed
                raise LookupError
        @contextlib.contextmanager
        def elsewhere():
            try:
                yield
            except KeyError:
                pass
        def ask(prompt):
            with elsewhere():
                len(prompt)
            with translated():
                return chat(prompt)
    """,
    "not a try that only defines the function": """
        def ask(prompt):
            try:
                def send():
                    return chat(prompt)
                later = lambda: send()
            except KeyError:
                pass
            return later()
    """,
    "the frame that awaits a task": """
        async def ask(prompt):
            task = asyncio.create_task(achat(prompt))
            try:
                await asyncio.sleep(0)
            except KeyError:
                pass
            try:
                return await task
            except KeyError:  # missed
                pass
            except openai.APIError:  # reached
                return "sorry"
    """,
    "the frame that waits for a future": """
        def ask(prompt):
            with ThreadPoolExecutor(1) as pool:
                futures = [pool.submit(chat, prompt)]
                for future in futures:
                    try:
                        return future.result()
                    except openai.RateLimitError:  # missed
                        return "later"
    """,
    "a failure that comes through a queue": """
        def work(jobs, prompt):
            future = jobs.get()
            try:
                future.set_result(chat(prompt))
            except Exception as error:  # reached
                future.set_exception(error)
        def wait_for(future):
            try:
                return future.result()
            except KeyError:  # missed
                pass
            except openai.APIError:  # reached
                return "sorry"
        def ask(prompt):
            jobs, future = queue.Queue(), Future()
            jobs.put(future)
            threading.Thread(target=work, args=(jobs, prompt)).start()
            return wait_for(future)
    """,
    "not the teardown of a factory": """
        def ask(prompt):
            return chat(prompt)
        def make_app():
            try:
                yield ask
            finally:
                pass
    """,
}

READING_A_REPLY = {
    "in the same function": """
        def ask(prompt):
            text = chat(prompt).strip()
            try:
                return json.loads(text)
            except json.JSONDecodeError:  # reached
                return None
            except RecursionError:  # missed
                return None
    """,
    "in a helper, by its parameter": """
        def parse(limit, text):
            try:
                limit = int(limit)
            except ValueError:
                limit = 1
            try:
                return text[:limit]
            except TypeError:  # missed
                return ""
        def ask(prompt):
            return parse("9", text=chat(prompt))
    """,
    "not in a helper that builds the request": """
        def build(prompt):
            try:
                return prompt.format()
            except KeyError:
                return prompt
        def ask(prompt):
            return client.chat.completions.create(model="m", messages=user(build(prompt.strip())))
    """,
    "not before the variable holds it, nor after": """
        def ask(text):
            try:
                int(text)
            except ValueError:
                pass
            text = chat(text)
            answer, text = text, "1"
            text = "2"
            try:
                int(text)
            except ValueError:
                pass
            return answer
    """,
    "in the next turn of a loop": """
        def ask(prompt):
            text = ""
            for _ in range(2):
                try:
                    len(text)
                except TypeError:  # missed
                    pass
                text = chat(prompt)
    """,
    "in a branch that never ran": """
        def repair(text):
            try:
                return json.loads(text)
            except ValueError:  # missed
                return None
        def unused(text):
            try:
                return json.loads(text)
            except ValueError:
                return None
        def ask(prompt):
            text = chat(prompt)
            return repair(text) if text.startswith("{") else text
    """,
    "in a method, through an attribute": """
        class Agent:
            limit = "1"
            def fetch(self, prompt):
                self.last = chat(prompt)
            def parse(self):
                try:
                    int(self.limit)
                except ValueError:
                    pass
                try:
                    return self.last.upper()
                except AttributeError:  # missed
                    return ""
        def ask(prompt):
            agent = Agent()
            agent.fetch(prompt)
            return agent.parse()
    """,
    "in the method that ran, of two with one name": """
        class Used:
            def parse(self, text):
                try:
                    return text.upper()
                except AttributeError:  # missed
                    return ""
        class Unused:
            def parse(self, text):
                try:
                    return text.lower()
                except AttributeError:
                    return ""
        def ask(prompt, parser=Used()):
            return parser.parse(chat(prompt))
    """,
    "in a constructor": """
        class Answer:
            def __init__(self, text):
                try:
                    self.number = int(text)
                except ValueError:  # reached
                    self.number = 0
        def ask(prompt):
            return Answer(chat(prompt)).number
    """,
    "from a list, by a function that is passed": """
        def parse(text):
            try:
                return text.upper()
            except AttributeError:  # missed
                return ""
        def ask(prompt):
            texts = []
            texts.append(chat(prompt))
            return list(map(parse, texts))
    """,
    "under one key, and not another": """
        def ask(prompt):
            state = {"count": "1"}
            state["reply"] = chat(prompt)
            try:
                int(state["count"])
            except ValueError:
                pass
            try:
                return state["reply"].upper()
            except AttributeError:  # missed
                return ""
    """,
    "two calls away, and no further": """
        def third(text):
            try:
                return text.upper()
            except AttributeError:
                return ""
        def second(text):
            try:
                return third(text)
            except AttributeError:  # missed
                return ""
        def first(text):
            return second(text)
        def ask(prompt):
            return first(chat(prompt))
    """,
    "in a closure": """
        def ask(prompt):
            def parse():
                try:
                    return text.upper()
                except AttributeError:  # missed
                    return ""
            text = chat(prompt)
            return parse()
    """,
    "in the decorator of a helper": """
        def lenient(function):
            def wrapper(*args):
                try:
                    return function(*args)
                except TypeError:  # missed
                    return ""
            return wrapper
        @lenient
        def parse(text):
            return text.upper()
        def ask(prompt):
            return parse(chat(prompt))
    """,
    "in the consumer of a stream": """
        def opened(prompt):
            return client.chat.completions.create(model="m", messages=user(prompt), stream=True)
        def pieces(stream):
            try:
                yield from stream
            except KeyError:  # missed
                pass
        def ask(prompt):
            chunks = pieces(opened(prompt))
            try:
                return [chunk.id for chunk in chunks]
            finally:  # missed
                chunks.close()
    """,
}


@pytest.mark.parametrize("case", ON_THE_PATH)
def test_handlers_on_the_path_of_a_request(app, case):
    app.write(ON_THE_PATH[case])
    assert listed(app.reach(DOWN)) == app.marked()


@pytest.mark.parametrize("case", READING_A_REPLY)
def test_handlers_that_read_a_reply(app, case):
    app.write(READING_A_REPLY[case])
    assert listed(app.reach()) == app.marked()


def test_a_reply_is_followed_into_another_module_under_another_name(app):
    helper = """
        import pydantic
        class Answer(pydantic.BaseModel):
            number: int
        def read(text):
            try:
                return Answer.model_validate_json(text).number
            except pydantic.ValidationError:  # reached
                return 0
        def loads(text):
            try:
                return int(text)
            except ValueError:
                return 0
    """
    source = """
        from reached_parsing import loads, read as parse
        def ask(prompt):
            loads(prompt)
            text = chat(prompt)
            json.loads(json.dumps(text))
            return parse(text)
    """
    app.write(source, reached_parsing=helper)
    reach = app.reach()
    assert listed(reach) == app.marked()
    assert reach.handlers[0].clause == "except pydantic.ValidationError"


def test_a_broken_stream_reaches_the_handlers_of_its_reader(app):
    app.write(READING_A_REPLY["in the consumer of a stream"])
    reach = app.reach(faults.stream_error())
    assert [(each.clause, each.reached) for each in reach.handlers] == [
        ("except KeyError", False),
        ("finally", True),
    ]


def test_the_test_that_runs_the_search_has_no_handlers_of_the_application(app):
    app.write(
        """
        def make_app():
            chat("A request while it starts has the test on its path.")
            return chat
        """
    )
    try:
        reach = app.reach(DOWN)
    except KeyError:
        raise AssertionError from None
    assert reach.handlers == ()


GUARDED = """
def ask(prompt):
    try:
        return chat(prompt + "é")
    except openai.APIError:  # reached
        return "sorry"
    finally:  # reached
        pass
"""


@pytest.mark.parametrize(
    ("first_line", "encoding"), [("", "utf-8-sig"), ("# coding: latin-1\n", "latin-1")]
)
def test_a_file_in_another_encoding(app, first_line, encoding):
    (app.folder / "reached_app.py").write_text(first_line + HEAD + GUARDED, encoding=encoding)
    assert listed(app.reach(DOWN)) == app.marked() != {}


def test_a_file_with_no_source_is_named_and_passes_no_threshold(app):
    app.write(GUARDED)
    source = app.folder / "reached_app.py"
    py_compile.compile(str(source), str(source.with_suffix(".pyc")))
    source.unlink()
    reach = app.reach(DOWN)
    assert (reach.handlers, reach.unreadable) == ((), ("reached_app.py",))
    assert "Not counted: the handlers in reached_app.py" in str(reach)
    assert why_too_low(reach, 1, "--min-reach")


def test_a_stage_is_a_place_with_its_callers_whatever_its_model(app):
    app.write(
        """
        def ask(prompt):
            plan = chat(prompt)
            for model in ("gpt-4o", "gpt-4o-mini"):
                chat(plan, model)
        """
    )
    reach = app.reach(DOWN)
    assert [(s.file, s.line, s.model, s.callers[-1].line) for s in reach.stages] == [
        ("reached_app.py", 9, "gpt-4o", 20),
        ("reached_app.py", 9, "gpt-4o", 22),
        ("reached_app.py", 9, "gpt-4o-mini", 22),
    ]
    assert str(reach) == "Reached 2 stages, and found no error handler."


AGENT = """
def search():
    return "found"
def send():
    return "sent"
TOOLS = {"search": search}
DECLARED = [
    {"type": "function", "function": {"name": name, "parameters": {"type": "object"}}}
    for name in ("search", "send")
]
def ask(prompt, **options):
    messages = user(prompt)
    while True:
        message = client.chat.completions.create(
            model="gpt-4o", messages=messages, tools=DECLARED, **options
        ).choices[0].message
        if not message.tool_calls:
            return message.content
        messages.append(message)
        for call in message.tool_calls:
            result = run(call.function.name)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
def run(name):
    return TOOLS[name]() if name in TOOLS else "not allowed"
"""


def reasons(reach):
    assert all(tool.called != bool(tool.reason) for tool in reach.tools)
    return {tool.name: tool.reason for tool in reach.tools}


def test_a_tool_is_called_once_a_reply_asks_for_it_and_its_code_runs(app):
    app.write(AGENT)
    reach = app.reach(faults.tool_loop())
    assert reasons(reach) == {"search": "", "send": "which needs a reply that calls it"}
    assert str(reach).startswith("Reached 1 stage and 1 of 2 tools")


def test_a_tool_that_the_application_refuses_to_run_is_not_called(app):
    app.write(AGENT + "TOOLS.clear()")
    reach = app.reach(faults.tool_loop())
    assert (
        reasons(reach)["search"]
        == "which needs other arguments or an approval, since its code never ran"
    )


def test_a_run_without_the_recorder_does_not_overrule_one_with_it(app):
    app.write(AGENT + "TOOLS.clear()")
    scenario, tally = Scenario((Inject((faults.tool_loop(),)), Ask("Hi"))), ReachTally()
    with executor_for(app.llmfault, importlib.import_module("reached_app").make_app) as executor:
        for recording, is_called in ("nothing", True), ("lines", False), ("nothing", False):
            tally.add(finish(executor.observe(Play(scenario, recording=recording))).record)
            assert tally.reach().tools[0][:2] == ("search", is_called)


def test_a_damaged_call_does_not_count(app):
    app.write(AGENT)
    reach = app.reach(faults.bad_tool_arguments(), faults.unknown_tool())
    assert "Not reached: the tools search, send, each of which needs a reply that calls it." in str(
        reach
    )


def test_a_tool_that_no_request_allows(app):
    app.write(AGENT + "ask = functools.partial(ask, tool_choice='none')")
    assert set(reasons(app.reach()).values()) == {"which needs a tool_choice that allows it"}


def test_handlers_on_the_path_of_a_tool(app):
    app.write(
        """
        def lookup():
            try:
                return "found"
            except KeyError:
                pass
        def make_app(llmfault):
            watched = llmfault.tool(lookup)
            def ask(prompt):
                try:
                    watched()
                except ConnectionError:  # reached
                    pass
                except KeyError:  # missed
                    pass
                return chat(prompt)
            return ask
        """
    )
    reach = app.reach(Inject((faults.tool_error(),), "tool/lookup"))
    assert listed(reach) == app.marked()
    assert reasons(reach) == {"lookup": ""}


def test_searches_merge_in_any_order_and_survive_json(app):
    app.write(AGENT + GUARDED.replace("def ask", "agent = ask\ndef ask").replace("chat", "agent"))
    healthy, faulted = app.reach(), app.reach(DOWN, faults.tool_loop())
    assert (healthy.percent, faulted.percent) == (0, 100)
    assert merged([healthy, faulted]) == merged([faulted, healthy]) == faulted
    assert reach_from_data(json.loads(json.dumps(reach_data(faulted)))) == faulted


def test_merged_searches_give_the_reason_that_holds_for_all():
    forbidding = Reach(tools=(ToolReach("send", False, NEVER_ALLOWED),))
    allowing = Reach(tools=(ToolReach("send", False, NEVER_ASKED_FOR),))
    assert merged([forbidding, allowing]) == merged([allowing, forbidding]) == allowing


def test_a_threshold_is_met_exactly_and_a_shortfall_is_never_rounded_up():
    reach = Reach(handlers=tuple(HandlerReach("a.py", n, n < 2, "finally") for n in range(3)))
    assert "reached 66.6% of the error handlers" in why_too_low(reach, 66.7, "--min-reach")
    assert why_too_low(Reach(handlers=reach.handlers[1:]), 50, "--min-reach") is None
    assert why_too_low(Reach(), 100, "--min-reach") is None


def test_a_long_list_is_cut_short():
    reach = Reach(handlers=tuple(HandlerReach("a.py", n, False, "finally") for n in range(40)))
    assert " ".join(str(reach).split()).endswith("finally at a.py:10; and 29 more.")
