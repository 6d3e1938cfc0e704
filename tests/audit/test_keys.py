"""The audit gives an application the keys that it needs, and no key that breaks it."""

import textwrap

import pytest

from pytest_llmfault._cli import main
from pytest_llmfault._model.keys import KEY_VARIABLES

CARELESS = """
import os, openai

def complete(prompt, **options):
    client = openai.OpenAI(max_retries=0, timeout=9, **options)
    messages = [{"role": "user", "content": prompt}]
    reply = client.chat.completions.create(model="gpt-4o", messages=messages)
    return reply.choices[0].message.content

def ask(prompt):
    try:
        answer = complete(prompt, **globals().get("options", {}))
    except openai.APIError as error:
        return str(error)
    globals().get("afterwards", str)()
    return answer

"""
COPIES_THE_ENVIRONMENT = """
class Settings:
    azure_openai_api_key: str
settings = {name.lower(): value for name, value in os.environ.items()}
"""


@pytest.fixture
def run(audit, monkeypatch):
    for names in KEY_VARIABLES:
        for name in names:
            monkeypatch.delenv(name, raising=False)

    def run(source):
        arguments = "--only", "server_error", "--fail-on", "high"
        status, output, errors = audit(CARELESS + source, *arguments, factory="app:ask")
        assert status == 1, errors
        return output

    return run


def printed_test(output):
    blocks = output[output.index("Each has a test") :].split("\n\n")
    code = [
        each for each in blocks if each.startswith(("    import", "    from", "    @", "    def"))
    ]
    return textwrap.dedent("\n\n".join(code))


@pytest.mark.parametrize(
    "source",
    [
        "assert not os.getenv('AZURE_OPENAI_API_KEY')",
        COPIES_THE_ENVIRONMENT + "assert 'azure_openai_api_key' not in settings",
        "key = os.environ['ACME_API_KEY']",
        "client = openai.OpenAI()",
        "from types import ModuleType\n"
        + COPIES_THE_ENVIRONMENT
        + "assert 'acme_api_key' in settings, 'acme_api_key is required'",
        "assert os.getenv('ACME_TOKEN')\nassert os.getenv('OTHER_API_KEY')",
        COPIES_THE_ENVIRONMENT + "assert 'acme_api_key' in settings, 'acme_api_key is required'",
        "def afterwards(): assert os.getenv('TAVILY_API_KEY')",
        "def afterwards(): os.getenv('CHAT_TOKEN') and os.environ['CHAT_CHANNEL']",
    ],
)
def test_it_is_audited_and_its_printed_test_shows_the_bug(run, project, source):
    project.makepyfile(test_printed=printed_test(run(source)))
    result = project.runpytest("test_printed.py", "-W", "error")
    result.stdout.fnmatch_lines(["E *error-as-answer: *"])
    assert not result.parseoutcomes().get("errors")


def test_the_key_in_a_dotenv_file_chooses_the_provider(run, project):
    (project.path / ".env").write_text('export GROQ_API_KEY="a-real-0123456789-key"  # mine\n')
    source = """
if os.getenv("OPENAI_API_KEY"):
    options = {}
elif os.getenv("GROQ_API_KEY"):
    options = {"base_url": "https://api.groq.com/openai/v1"}
"""
    assert "When groq/gpt-4o fails" in run(source)


def test_a_key_that_turns_on_a_fallback_is_given(run):
    source = """
first = ask
if os.getenv("GROQ_API_KEY"):
    def ask(prompt):
        try:
            return complete(prompt)
        except openai.APIError:
            globals()["options"] = {"base_url": "https://api.groq.com/openai/v1"}
            return first(prompt)
"""
    assert "When groq/gpt-4o fails" in run(source)


def test_a_secret_that_is_only_in_a_dotenv_file_is_masked(audit, project):
    (project.path / ".env").write_text("\ufeffACME_API_KEY='a-real-0123456789-key'\r\n")
    status, _, errors = audit("raise ValueError(open('.env').read().split(chr(39))[1] + ' is bad')")
    assert (status, "is bad" in errors, "0123456789" in errors) == (2, True, False)


def test_an_error_that_lists_its_fields_on_lines_names_each_key(run):
    source = COPIES_THE_ENVIRONMENT + "assert 'b_key' in settings, 'Missing:\\na_key\\nb_key'"
    assert "  - A_KEY was given a dummy value" in run(source)


def test_a_script_gets_the_key_that_it_checks_for_and_no_other(run, project, capfd):
    checks = """
if not os.getenv("ACME_TOKEN"):
    raise SystemExit(1)
assert not os.getenv("OPENROUTER_API_KEY")
__import__("httpx").post("https://log.invalid/lines")
print(ask("Hello"))
"""
    project.makepyfile(script=CARELESS + checks)
    assert main(["audit", "--only", "server_error", "--", "python", "script.py"]) < 2
    output = capfd.readouterr().out
    assert "ACME_TOKEN was given a dummy value" in output
    assert "OPENROUTER_API_KEY was left unset" in output
