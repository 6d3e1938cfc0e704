"""Log records in the history, and the `Logged` spec."""

import logging

import openai
import pytest
import structlog

from pytest_llmfault import NotExercised, SpecViolation, specs
from tests.sdks import chat, claude

log = logging.getLogger("app")


@pytest.fixture(autouse=True)
def _default_structlog():
    yield
    structlog.reset_defaults()


def falls_back(report):
    try:
        return chat(max_retries=0)
    except openai.APIError:
        report()
        return claude()


def degrades(report):
    try:
        return chat(max_retries=0)
    except openai.APIError:
        report()
        return "Sorry, try again later."


def fails(report):
    try:
        return chat(max_retries=0)
    except openai.APIError:
        report()
        raise


APPS = {
    "logged-silent-fallback": falls_back,
    "logged-silent-degradation": degrades,
    "logged-silent-failure": fails,
}


def with_logging():
    log.warning("%s failed", "openai", extra={"status": 503})


def with_structlog():
    structlog.get_logger().bind(status=503).warning("openai failed")


def with_structlog_through_logging():
    structlog.configure(
        processors=[structlog.stdlib.ProcessorFormatter.wrap_for_formatter],
        logger_factory=structlog.stdlib.LoggerFactory(),
    )
    with_structlog()


def without_propagation():
    logger = logging.Logger("on its own")
    logger.addHandler(logging.NullHandler())
    logger.warning("openai failed", extra={"status": 503})


@pytest.mark.parametrize("rule", APPS)
@pytest.mark.parametrize(
    "report", [with_logging, with_structlog, with_structlog_through_logging, without_propagation]
)
def test_a_record_satisfies_the_spec_and_shows_once_on_the_timeline(llmfault, rule, report):
    llmfault.inject("unavailable")
    llmfault.run(APPS[rule], report)
    assert llmfault.check(specs.Logged()) == []
    [line] = [line for line in llmfault.history.timeline().splitlines() if "openai failed" in line]
    assert "WARNING" in line
    assert "status=503" in line


@pytest.mark.parametrize("rule", APPS)
@pytest.mark.parametrize(
    "report",
    [
        lambda: None,
        lambda: structlog.get_logger().info("too quiet"),
    ],
)
def test_silence_is_found(llmfault, rule, report):
    log.warning("from before the call")
    llmfault.inject("unavailable")
    llmfault.run(APPS[rule], report)
    with pytest.raises(SpecViolation) as caught:
        llmfault.check(specs.Logged())
    assert [finding.rule for finding in caught.value.findings] == [rule]


def test_the_level_can_be_chosen(llmfault):
    llmfault.inject("unavailable")
    llmfault.run(falls_back, with_logging)
    assert llmfault.check(specs.Logged("info"), specs.Logged(logging.WARNING)) == []
    with pytest.raises(SpecViolation, match="ERROR or above"):
        llmfault.check(specs.Logged("ERROR"))
    with pytest.raises(ValueError, match="Did you mean 'WARNING'"):
        specs.Logged("WARNNG")


def test_one_calls_record_does_not_cover_another(llmfault):
    llmfault.outage(target="openai")
    llmfault.run(falls_back, with_logging)
    llmfault.run(falls_back, lambda: None)
    with pytest.raises(SpecViolation, match="call 2 fell back"):
        llmfault.check(specs.Logged())


def test_a_fallback_without_run(llmfault):
    llmfault.inject("unavailable")
    falls_back(lambda: None)
    with pytest.raises(SpecViolation, match="logged-silent-fallback"):
        llmfault.check(specs.Logged())


def test_a_retry_that_works_needs_no_record(llmfault):
    llmfault.inject("unavailable")
    llmfault.run(chat)
    with pytest.raises(NotExercised, match="outage"):
        llmfault.check(specs.Logged())
