"""Of a URL, our output shows only what is known to be harmless."""

import asyncio
import logging
import secrets
import sys

import aiohttp
import httpx
import openai
import pytest
import requests

from pytest_llmfault import HarnessError, LLMFault, SpecViolation, faults, specs
from pytest_llmfault._safety.text import plain
from tests.explorer.pasting import QUICK, reproductions, run_pasted

FORMS = {
    "a password": "https://elastic:{}@hooks.test/search",
    "a token as the user": "https://{}@hooks.test/search",
    "a parameter": "https://hooks.test/find?page=2&appid={}",
    "a bare query": "https://hooks.test/find?{}",
    "a fragment": "https://hooks.test/find#{}",
    "Slack": "https://hooks.test/services/T024BE7LD/B01A2B3C4D5/{}",
    "Discord": "https://hooks.test/api/webhooks/112233445566778899/a_b-{}?wait=true",
    "Telegram": "https://hooks.test/bot123456:{}/sendMessage",
    "after a space": "https://hooks.test/my%20team/{}",
}
every_form = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)


@pytest.fixture
def secret():
    """It is new in each test, so that no earlier request has made it known."""
    return f"Zx8{secrets.token_hex(10)}"


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("https://a.test/hooks/Zx81kQw7Lm.", "https://a.test/hooks/***."),
        ("https://a.test/ping/5f0c8e1a-77aa-4bde-9c3e-0a1b2c3d4e5f", "https://a.test/ping/***"),
        ("https://a.test/qwhzlkdmvnrtypsb/x", "https://a.test/***/x"),
        ("https://a.test/ZxkQwLmVbRtYpHnD", "https://a.test/***"),
        ("https://a.test/1234-5678-9012", "https://a.test/***"),
        ("https://a.test/correct-horse-battery", "https://a.test/***"),
        ("'https://a.test/?pin=12&q=it's&b=c'", "'https://a.test/?pin=***&q=***&b=***'"),
        ("https://a.test/?f={%22a%22:1}&b=c", "https://a.test/?f=***&b=***"),
        ("redis://:hunter@cache:6379/0", "redis://***@cache:6379/0"),
        ("amqp://me:pa/ss#rd@queue/", "amqp://***@queue/"),
        ("https://me:Zx81kQw7", "https://me:***"),
        ("exceeded with url: /a/Zx81kQw7?k=v (Caused", "exceeded with url: /a/***?k=*** (Caused"),
        ("Refused POST a.test:81/Zx81kQw7/files: no", "Refused POST a.test:81/***/files: no"),
        ("failed: '/find?k=v'", "failed: '/find?k=***'"),
        ("GET /go?to=https://a.test&k=v", "GET /go?to=***&k=***"),
    ],
)
def test_what_is_not_known_to_be_harmless_is_hidden(text, shown):
    assert plain(text) == shown == plain(shown)


@pytest.mark.parametrize(
    "text",
    [
        "POST /v1/orders/A100/refunds",
        "GET https://[::1]:8000/v1beta1/locations/us-central1/chat.postMessage",
        "https://a.test/deployments/gpt-4o/chat/completions?api-version=2024-10-21-preview",
        "see https://developer.mozilla.org/en-US/docs/Web/HTTP/Status/503.",
        '''f"http://localhost:{port}/orders/{order['id']}?q={query}"''',
        '{"url":"https://a.test","mail":"me@a.test"}',
        "/tmp/pytest-17/test_x0/8f3k2j9d.yaml, sqlite:///data/8f3k2j9d.db",
    ],
)
def test_what_is_harmless_stays(text):
    assert plain(text) == text


def with_httpx(url):
    httpx.get(url).raise_for_status()


def with_requests(url):
    requests.get(url, timeout=5).raise_for_status()


def with_aiohttp(url):
    async def get():
        async with aiohttp.ClientSession(raise_for_status=True) as session:
            await session.get(url)

    asyncio.run(get())


@every_form
@pytest.mark.parametrize("get", [with_httpx, with_requests, with_aiohttp])
@pytest.mark.parametrize("fault", ["unavailable", "connect_timeout"])
def test_no_history_holds_it(llmfault, secret, form, get, fault):
    llmfault.service("hooks", "https://hooks.test", reply={})
    llmfault.inject(fault, target="service/hooks")
    error = llmfault.run(get, form.format(secret)).error
    logging.getLogger("app").warning("Not sent: %s", error)
    history = llmfault.history
    assert "service/hooks GET /" in history.timeline()
    assert secret not in history.timeline() + history.to_json()


@every_form
def test_no_finding_holds_it(llmfault, secret, form):
    def notify():
        try:
            httpx.post(form.format(secret))
        except httpx.TransportError:
            httpx.post(form.format(secret))

    llmfault.service("hooks", "https://hooks.test", reply={})
    llmfault.inject(faults.response_lost(), target="service/hooks")
    llmfault.run(notify)
    with pytest.raises(SpecViolation, match=r"POST /\S* is done once") as caught:
        llmfault.check(specs.Once("service/hooks"))
    assert secret not in f"{caught.value} {caught.value.findings}"


def test_a_declared_secret_is_hidden_outside_a_url_too(llmfault, secret):
    llmfault.service("hooks", f"https://hooks.test/{secret}", reply={})
    llmfault.run(lambda: f"The hook {secret} is gone.")
    assert "The hook *** is gone." in llmfault.history.timeline()


@pytest.mark.parametrize("url", ["https://a.test/?k={}", "me:{}@a.test", "ftp://a.test/{}"])
def test_a_refused_declaration_does_not_quote_it(llmfault, secret, url):
    with pytest.raises(ValueError, match="must be a scheme") as caught:
        llmfault.service("hooks", url.format(secret))
    assert secret not in str(caught.value)


def test_a_refused_request_does_not_quote_it(secret):
    with (
        pytest.raises(HarnessError, match=r"POST api.openai.com/\*\*\*/files") as caught,
        LLMFault(),
    ):
        httpx.post(f"https://api.openai.com/{secret}/files?key={secret}")
    assert secret not in str(caught.value)


HOOKS = {}


def make_app():
    client = openai.OpenAI(timeout=30, max_retries=0)

    def ask(prompt):
        if httpx.get(HOOKS["flags"], timeout=5).json() == "on":
            httpx.post(HOOKS["alerts"], timeout=None)
        return client.responses.create(model="gpt-4o", input=prompt).status

    return ask


@pytest.mark.slow
@pytest.mark.current_sdks
def test_a_reproduction_runs_without_the_secrets_of_its_services(monkeypatch, secret):
    """The two URLs differ only in what is hidden."""
    for name in ("flags", "alerts"):
        monkeypatch.setitem(HOOKS, name, f"https://me:{secret}@hooks.test/{name}{secret}/send")
    with LLMFault() as llmfault:
        llmfault.service("flags", HOOKS["flags"], reply="on")
        llmfault.service("alerts", HOOKS["alerts"], reply="sent")
        with pytest.raises(SpecViolation) as caught:
            llmfault.verify(make_app, settings=QUICK)
    assert secret not in str(caught.value)
    with pytest.raises(SpecViolation, match="no-timeout"):
        run_pasted(reproductions(caught.value)["no-timeout"])


APP = """
import httpx, openai

crm = httpx.Client(transport=httpx.MockTransport(lambda request: httpx.Response(200)))

def ask(prompt):
    client = openai.OpenAI(base_url="https://gateway.test/{0}/v1", timeout=30, max_retries=0)
    text = client.responses.create(model="gpt-4o", input=prompt).output_text
    crm.post("https://crm.test/{0}?k={0}")
    return httpx.post("https://hooks.test/bot{0}/send", timeout=None).raise_for_status() and text

def make_app(llmfault):
    llmfault.service("hooks", "https://hooks.test", reply={{}})
    return ask
"""
SUITE = """
import app

def test_it(llmfault):
    app.make_app(llmfault)
    llmfault.inject("unavailable", "hang", target="service/hooks")
    llmfault.run(app.ask, "Hi")
    llmfault.run(app.ask, "Hi")
    llmfault.check()
"""
FORMATS = ("json", "html", "markdown")


def assert_hidden(secret, project, result, files):
    texts = {name: (project.path / f"out.{name}").read_text() for name in files}
    texts["terminal"] = f"{result.stdout}{result.stderr}"
    assert [name for name, text in texts.items() if "no-timeout" not in text] == []
    assert [name for name, text in texts.items() if secret in text] == []


@pytest.mark.current_sdks
def test_no_report_of_pytest_holds_it(project, secret):
    project.makepyfile(app=APP.format(secret), test_it=SUITE)
    project.runpytest("--llmfault-baseline=out.baseline", "--llmfault-update-baseline")
    flags = (f"--llmfault-{name}=out.{name}" for name in FORMATS)
    result = project.runpytest("--junitxml=out.junit", *flags)
    assert_hidden(secret, project, result, [*FORMATS, "junit", "baseline"])


@pytest.mark.slow
@pytest.mark.current_sdks
def test_no_report_of_the_audit_holds_it(project, secret):
    project.makepyfile(app=APP.format(secret))
    flags = (f"--{name}=out.{name}" for name in FORMATS)
    result = project.run(sys.executable, "-m", "pytest_llmfault", "audit", "app:make_app", *flags)
    assert "https://crm.test, such as POST /***" in " ".join(str(result.stdout).split())
    assert_hidden(secret, project, result, FORMATS)
