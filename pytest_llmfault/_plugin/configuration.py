"""Flags, ini options and the marker's registration."""

from contextlib import AbstractContextManager, ExitStack
from typing import TYPE_CHECKING

import pytest

from pytest_llmfault._model.validation import RECORD_MODES, as_percent
from pytest_llmfault._plugin.state import EVENTS, PROJECT, Events
from pytest_llmfault._simulation.project import Project, host_mapping, using

if TYPE_CHECKING:
    from pytest_llmfault._reports.known import KnownFindings


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("llmfault", "fault injection for code that calls LLMs")
    group.addoption(
        "--llmfault-record",
        choices=RECORD_MODES,
        help="record mode for every cassette=, in place of the tests' own record=",
    )
    group.addoption(
        "--llmfault-sweep",
        nargs="?",
        const=True,
        metavar="KINDS",
        help="rerun each passing test that makes LLM requests, with each fault at each request. "
        "--llmfault-sweep=KINDS makes every run, and takes all, or kinds, severities and "
        "resend values, with commas",
    )
    group.addoption(
        "--llmfault-fail-on",
        choices=("high", "medium", "low"),
        metavar="IMPACT",
        help="fail a sweep only on findings of this impact or worse: high, medium or low "
        "(default: on every error)",
    )
    group.addoption(
        "--llmfault-min-swept",
        type=float,
        default=0,
        metavar="PERCENT",
        help="fail a sweep that includes a smaller share of the passing tests that ask a model",
    )
    group.addoption(
        "--llmfault-min-reach",
        default="0",
        metavar="PERCENT",
        help="fail a sweep or a verify() that reaches a smaller share of the error handlers",
    )
    group.addoption(
        "--llmfault-baseline",
        metavar="FILE",
        help="accept the findings that FILE lists, so that only new ones fail",
    )
    group.addoption(
        "--llmfault-update-baseline",
        action="store_true",
        help="accept all of this run's findings, and write them to the baseline's FILE",
    )
    group.addoption(
        "--llmfault-report",
        action="store_true",
        help="end the run with the findings, and the faults that each target was tested with",
    )
    group.addoption(
        "--llmfault-html", metavar="FILE", help="write that report, with timelines, as one page"
    )
    group.addoption("--llmfault-json", metavar="FILE", help="write that report as JSON")
    group.addoption(
        "--llmfault-markdown", metavar="FILE", help="write a summary for a job's page or a comment"
    )
    parser.addini(
        "llmfault_hosts",
        "more hosts of providers, one 'host = provider' or 'host:port = provider' a line",
        type="linelist",
    )
    parser.addini("llmfault_own", "installed packages that are your own code", type="args")
    parser.addini("llmfault_ignore", "ids of rules that check() and verify() skip", type="args")
    parser.addini(
        "llmfault_dummy_keys",
        "fill missing API keys with dummies before conftest files load",
        type="bool",
        default=False,
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    if early_config.getini("llmfault_dummy_keys"):
        from pytest_llmfault._simulation.keys import dummy_keys

        _enter(early_config, dummy_keys())


def _enter(config: pytest.Config, context: AbstractContextManager[None]) -> None:
    exits = ExitStack()
    exits.enter_context(context)
    config.add_cleanup(exits.close)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "llm_faults(*faults, target=None, settings=None, cassette=None, record='none', "
        "ignore_fields=(), upstream='auto', virtual_time=True, seed=0, allow_unfired=False): "
        "run the test against a simulated LLM provider that fails in these ways.",
    )
    config.stash[PROJECT] = project = Project(
        hosts=_hosts(config),
        ignore=_ignored_rules(config),
        record=config.getoption("llmfault_record"),
        root=str(config.rootpath),
        known=_known_findings(config),
        min_reach=_min_reach(config),
        listener=config.stash.setdefault(EVENTS, Events()),
    )
    _enter(config, using(project))
    _claim_packages(config)
    _configure_sweep(config)
    _configure_report(config)


def _claim_packages(config: pytest.Config) -> None:
    if names := config.getini("llmfault_own"):
        from pytest_llmfault._model.owners import check_package, owning

        try:
            _enter(config, owning([check_package(name) for name in names]))
        except ValueError as error:
            raise pytest.UsageError(f"llmfault_own: {error}") from None


def _hosts(config: pytest.Config) -> dict[str, str]:
    hosts = []
    for line in config.getini("llmfault_hosts"):
        if (mapping := host_mapping(line)) is None:
            raise pytest.UsageError(
                f"llmfault_hosts: {line!r} must read 'host = provider' or 'host:port = provider', "
                "as in 'llm.example.com = openai'."
            )
        hosts.append(mapping)
    return dict(hosts)


def _ignored_rules(config: pytest.Config) -> tuple[str, ...]:
    rules = tuple(
        rule for word in config.getini("llmfault_ignore") for rule in word.split(",") if rule
    )
    if rules:
        from pytest_llmfault._specs import check_rule_ids

        try:
            check_rule_ids(rules)
        except ValueError as error:
            raise pytest.UsageError(f"llmfault_ignore: {error}") from None
    return rules


def _min_reach(config: pytest.Config) -> float:
    try:
        return as_percent(config.getoption("llmfault_min_reach"))
    except ValueError as error:
        raise pytest.UsageError(f"--llmfault-min-reach: {error}") from None


def _known_findings(config: pytest.Config) -> "KnownFindings | None":
    if not config.getoption("llmfault_baseline"):
        if config.getoption("llmfault_update_baseline"):
            raise pytest.UsageError("--llmfault-update-baseline needs --llmfault-baseline=FILE.")
        return None
    from pytest_llmfault._plugin.baseline import BaselineKeeper

    keeper = BaselineKeeper(config)
    config.pluginmanager.register(keeper, "llmfault-baseline")
    return keeper.known


def _configure_sweep(config: pytest.Config) -> None:
    if config.getoption("llmfault_sweep") is not None:
        from pytest_llmfault._plugin.sweep.hooks import register

        register(config)


def _configure_report(config: pytest.Config) -> None:
    if any(
        config.getoption(f"llmfault_{name}") not in (None, False)
        for name in ("report", "html", "json", "markdown")
    ):
        from pytest_llmfault._plugin.reports.gathering import EntryCollector
        from pytest_llmfault._plugin.reports.writing import ReportWriter

        config.pluginmanager.register(EntryCollector(config), "llmfault-collector")
        if not hasattr(config, "workerinput"):  # Only xdist's workers have this attribute.
            config.pluginmanager.register(ReportWriter(config), "llmfault-writer")
