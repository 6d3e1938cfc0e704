import pytest

HEAD = """
import asyncio, time
import openai, pytest
import app
from tests.sdks import chat, completion, httpx, user
"""
APP = """
import asyncio, time
import openai
from tests.sdks import completion, httpx, user

def answer(request):
    return httpx.Response(200, json=completion("Hello"))

def client(handler=answer, **options):
    http_client = httpx.Client(transport=httpx.MockTransport(handler))
    return openai.OpenAI(http_client=http_client, **{"max_retries": 0, **options})

def ask(prompt="Hi", **options):
    reply = client(**options).chat.completions.create(model="gpt-4o", messages=user(prompt))
    return reply.choices[0].message.content

async def aask(prompt="Hi"):
    http_client = httpx.AsyncClient(transport=httpx.MockTransport(answer))
    create = openai.AsyncOpenAI(http_client=http_client, max_retries=0).chat.completions.create
    return (await create(model="gpt-4o", messages=user(prompt))).choices[0].message.content

def shout(prompt="Hi"):
    return ask(prompt).upper()
"""


@pytest.fixture
def write(project):
    """Writes a test module, and an application for it that `app` adds to."""

    def write(tests, app=""):
        project.makepyfile(app=APP + app, test_it=HEAD + tests)

    return write


@pytest.fixture
def sweep(project, write):
    def sweep(tests, kinds, *args, app=""):
        write(tests, app)
        return project.runpytest(f"--llmfault-sweep={kinds}", *args)

    return sweep
