"""Says why an application does not work with no fault, and the one thing that would get further."""

import json
import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from pytest_llmfault import _wire
from pytest_llmfault._analysis.results import has_failed
from pytest_llmfault._analysis.wording import describe_error, excerpt
from pytest_llmfault._explorer.executor import Executor
from pytest_llmfault._model.code import Raised, SeenError
from pytest_llmfault._model.commands import CHOSEN_EXIT
from pytest_llmfault._model.events import Record
from pytest_llmfault._model.outside_hosts import download_from, host_of, is_telemetry
from pytest_llmfault._model.scenarios import Ask, Scenario
from pytest_llmfault._model.services import Undeclared
from pytest_llmfault._provider.outside import Confinement, refused_host
from pytest_llmfault._simulation.forking.messages import raised_by
from pytest_llmfault._subjects.program import finish
from pytest_llmfault._subjects.subject import Play
from pytest_llmfault._transports.patches import active_provider
from pytest_llmfault._workspace import is_overlaid

_VARIABLE = re.compile(r"\b[A-Z][A-Z0-9]*(?:_[A-Z0-9]+)+\b")
_MISSING_FIELD = re.compile(r"^(\w+)\n\s+Field required", re.MULTILINE)
_TERMINAL_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_LINES_OF_OUTPUT = 12
_NEEDS_A_REPLY = (
    "It may need a reply of some form. Give one in pyproject.toml, for the requests that match:",
    "  [[tool.llmfault.audit.replies]]",
    '  when = "."',
    '  reply = "..."',
)
_NEEDS_ARGUMENTS = (
    "It may need other arguments. Give them with --args, as a JSON list or object, with {prompt} "
    "for the text that may vary."
)
_NEEDS_A_PROMPT = "If it needs a prompt of its own, give one with --prompt."
_NEEDS_THE_SERVER = "If it asks the model from another process, use --serve."


def describe(error: Raised) -> str:
    """Names an exception, and the application's line that it came from."""
    where = f" at {error.site.file}:{error.site.line}" if error.site else ""
    return describe_error(error) + where


def for_import(error: BaseException) -> list[str]:
    """The lines that follow the name of an exception which was raised in this process."""
    provider = active_provider()
    record = provider.record() if provider else Record()
    raised = raised_by(error)
    return [*_cause_line(raised), *_for_obstacle(raised, record, None)]


def for_start(executor: Executor, error: BaseException) -> list[str]:
    """The lines that follow the name of an exception with which a scenario failed to start."""
    raised, confinement = raised_by(error), executor.project.confinement
    return [*_cause_line(raised), *_for_obstacle(raised, met_by(executor), confinement)]


def met_by(executor: Executor) -> Record:
    """The hosts that any of its scenarios has met."""
    learned = executor.subject.learned
    undeclared, refused = learned.undeclared.values(), sorted(learned.refused_hosts)
    return Record(undeclared=tuple(undeclared), refused_hosts=tuple(refused))


def for_call(executor: Executor, prompt: str) -> list[str]:
    """The lines that follow the news that a call has failed, or has asked no model."""
    record = _call_again(executor, prompt, lambda: None)
    return for_record(record, executor.project.confinement, executor.subject.takes_prompts)


def for_surroundings(executor: Executor, prompt: str, prepare: Callable[[], object]) -> list[str]:
    """As `for_call`, but empty unless the call lacked a variable, a host or the like."""
    record = _call_again(executor, prompt, prepare)
    if not record.calls:
        return []
    lines, error = _cause_in(record)
    advice = _for_obstacle(error, record, executor.project.confinement)
    return [*lines, *advice] if advice else []


def _call_again(executor: Executor, prompt: str, prepare: Callable[[], object]) -> Record:
    """This time the exceptions that the application catches are recorded."""
    with suppress(Exception, SystemExit):
        play = Play(Scenario((Ask(prompt),)), recording="errors", prepare=prepare)
        return finish(executor.observe(play)).record
    return Record()


def for_record(record: Record, confinement: Confinement | None, takes_prompts: bool) -> list[str]:
    """As `for_call`, for a call that has been made."""
    if not record.calls:
        return []
    call = record.calls[-1]
    lines, error = _cause_in(record)
    if advice := _for_obstacle(error, record, confinement):
        return [*lines, *advice]
    if record.attempts:
        return [*lines, *_NEEDS_A_REPLY]
    if record.undeclared:
        return [*lines, *map(_unknown_api, record.undeclared)]
    if record.programs:
        return [*lines, _NEEDS_THE_SERVER]
    if call.snapshot.exit_status:
        return lines
    if call.raised and call.raised.is_a(TypeError, AttributeError):
        return [*lines, _NEEDS_ARGUMENTS]
    return [*lines, _NEEDS_A_PROMPT] if takes_prompts else lines


def _cause_in(record: Record) -> tuple[list[str], Raised | None]:
    """The lines on what went wrong first, and the exception that they are about."""
    call = record.calls[-1]
    if call.raised and not call.raised.is_a(SystemExit) and call.raised.classes[0] != CHOSEN_EXIT:
        return _cause_line(call.raised), call.raised
    if caught := _last_failure(record.errors):
        return [f"It caught {describe(caught)}.", *_cause_line(caught)], caught
    said = [line.message for line in record.logs if line.level >= logging.WARNING]
    if call.snapshot.exit_status and (printed := _last_lines(call.snapshot.strings))[1:]:
        # The last line is often only a hint, and the cause stands above it.
        complaint = Raised(name="", classes=("",), message="\n".join(printed), identity=0)
        return ["Its output ended with:", *(f"  {line}" for line in printed)], complaint
    if has_failed(call):
        said += (text.strip().rpartition("\n")[2] for text in call.snapshot.strings if text.strip())
    if not said:
        return [], call.raised
    complaint = Raised(name="", classes=("",), message=said[-1], identity=0)
    return [f"It said {excerpt(said[-1], 200)}."], complaint


def _last_lines(outputs: Sequence[str]) -> list[str]:
    """Those of standard error, unless it is empty."""
    text = next((each for each in reversed(outputs) if each.strip()), "")
    lines = map(str.strip, _TERMINAL_CODE.sub("", text).splitlines())
    return [line for line in lines if line][-_LINES_OF_OUTPUT:]


def _last_failure(errors: Sequence[SeenError]) -> Raised | None:
    """An exit is a symptom, and an import that fails is most often of something optional."""
    failures = [
        each.raised
        for each in errors
        if each.raised.is_a(Exception) and not each.raised.is_a(ImportError) and each.raised.site
    ]
    return failures[-1] if failures else None


def _cause_line(raised: Raised) -> list[str]:
    cause = raised.deepest
    if cause is None or cause.message == raised.message:
        return []
    return [f"The cause was {describe(cause)}."]


def _for_obstacle(
    raised: Raised | None, record: Record, confinement: Confinement | None
) -> list[str]:
    """Advice on what the audit's surroundings lack. Empty if they are not to blame."""
    errors = [each for each in (raised and raised.deepest, raised) if each]
    requests = {host_of(each): each for each in record.undeclared}
    hosts = [host for host in record.refused_hosts if not is_telemetry(host, requests.get(host))]
    if raised and (host := refused_host(raised)):
        return _for_host(host, requests.get(host), is_needed=True)
    if any(error.is_a(ModuleNotFoundError) for error in errors):
        return ["Run the audit in the environment where the application's packages are installed."]
    if variables := _missing_variables(errors):
        return [f"Set it with {' '.join(f'--env {name}=VALUE' for name in variables)}."]
    if programs := _for_programs(record.programs, confinement):
        return programs
    # A library may report a failed download in words of its own, and much later.
    is_unexplained = not record.attempts or any(error.is_a(OSError) for error in errors)
    if hosts and is_unexplained:
        return _for_host(hosts[-1], requests.get(hosts[-1]), is_needed=True)
    return []


def _missing_variables(errors: Sequence[Raised]) -> list[str]:
    for error in errors:
        names = _VARIABLE.findall(error.message)[:1]
        if any(frame.package == "pydantic_settings" for frame in error.path):
            names = [name.upper() for name in _MISSING_FIELD.findall(error.message)]
        elif error.is_a(KeyError) and (name := error.message.strip("'")).isupper():
            names = [name] if name.isidentifier() else []
        if unset := [name for name in names if name not in os.environ]:
            return unset
    return []


def notes_on_refusals(records: Sequence[Record], confinement: Confinement | None) -> list[str]:
    """What the application was refused, and went on without. A note may have several lines."""
    requests = {host_of(each): each for record in records for each in record.undeclared}
    hosts = sorted({host for record in records for host in record.refused_hosts})
    telemetry = [host for host in hosts if is_telemetry(host, requests.get(host))]
    notes = [
        "\n".join(_for_host(host, requests.get(host), is_needed=False))
        for host in hosts
        if host not in telemetry
    ]
    if telemetry:
        notes.append(f"No telemetry was sent to {', '.join(telemetry)}.")
    programs = sorted({name for record in records for name in record.programs})
    return [*notes, *_for_programs(programs, confinement)]


def _for_host(host: str, request: Undeclared | None, *, is_needed: bool) -> list[str]:
    if what := download_from(host, request):
        if not is_needed:
            return [f"It could not download {what} ({host}), and went on without."]
        return [
            f"It needs to download {what} ({host}), and the audit has no network. Run the "
            "application once by itself, so that its cache is filled. The audit then uses that."
        ]
    if request is None:
        return [
            f"A connection to {host} was refused, since the audit would repeat it hundreds of "
            f"times. To let it through, pass --allow-host {host}."
        ]
    if _wire.may_be_llm(*request.line.split(" ", 1)):
        return [
            f"{request.line} to {host} looks like a request to a model. To simulate it, pass "
            f"--map-host {host}={_provider_for(request)}."
        ]
    return [
        f"{request.origin} stayed down, so {request.line} failed. To simulate it, give the reply "
        "that the application needs in pyproject.toml:",
        *_service_table(request),
    ]


def _provider_for(request: Undeclared) -> str:
    apis = _wire.apis_at(request.line.partition(" ")[2])
    return apis[-1].owner if apis else "openai"


def _service_table(request: Undeclared) -> Iterator[str]:
    yield "  [[tool.llmfault.audit.services]]"
    yield f"  name = {json.dumps(request.name)}"
    yield f"  url = {json.dumps(request.origin)}"
    yield "  reply = {}  # its JSON, as in { results = [] }"


def _for_programs(programs: Sequence[str], confinement: Confinement | None) -> list[str]:
    if not programs or not confinement or confinement.allows_subprocess or is_overlaid():
        return []
    return [
        f"The application was not allowed to start {', '.join(programs)}, since on this system "
        "the audit cannot undo what a subprocess does to your files. If that is harmless, pass "
        "--allow-subprocess."
    ]


def _unknown_api(request: Undeclared) -> str:
    return (
        f"It sent {request.line} to {request.origin}. If that asks a model, the cause is an API "
        "that cannot be simulated, or an HTTP stack that needs --serve."
    )
