"""Flags, ini options and the marker's registration."""

from __future__ import annotations

import sys
from contextlib import ExitStack
from typing import TYPE_CHECKING

import pytest

from pytest_llmfault._model.project import RECORD_MODES, Project, host_mapping, projects
from pytest_llmfault._plugin import report_options, sweep_options

if TYPE_CHECKING:
    from pytest_llmfault import LLMFault

HARNESS: pytest.StashKey[LLMFault] = pytest.StashKey()
IN_USE: pytest.StashKey[bool] = pytest.StashKey()


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("llmfault", "fault injection for code that calls LLMs")
    group.addoption(
        "--llmfault-record",
        choices=RECORD_MODES,
        help="record mode for every cassette=, in place of the tests' own record=",
    )
    sweep_options.add_options(group)
    report_options.add_options(group)
    parser.addini(
        "llmfault_hosts",
        "more hosts of providers, one 'host = provider' or 'host:port = provider' a line",
        type="linelist",
    )
    parser.addini("llmfault_ignore", "ids of rules that check() and verify() skip", type="args")
    parser.addini(
        "llmfault_dummy_keys",
        "fill missing API keys with dummies before conftest files load",
        type="bool",
        default=False,
    )


def fill_keys_early(config: pytest.Config) -> None:
    if config.getini("llmfault_dummy_keys"):
        from pytest_llmfault._model.keys import dummy_keys

        filled = ExitStack()
        filled.enter_context(dummy_keys())
        config.add_cleanup(filled.close)


def configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "llm_faults(*faults, target=None, settings=None, cassette=None, record='none', "
        "ignore_fields=(), upstream='auto', virtual_time=True, seed=0, allow_unfired=False): "
        "run the test against a simulated LLM provider that fails in these ways.",
    )
    project = Project(_hosts(config), _ignored_rules(config), config.getoption("llmfault_record"))
    project.root = str(config.rootpath)
    projects.append(project)
    config.add_cleanup(lambda: projects.remove(project))
    sweep_options.configure(config)
    report_options.configure(config)


def may_pool(item: pytest.Item) -> bool:
    return "pytest_llmfault._harness" in sys.modules and is_under_given(item)


def is_under_given(item: pytest.Item) -> bool:
    return getattr(getattr(item, "obj", None), "is_hypothesis_test", False) is True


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
        from pytest_llmfault._checks import check_rule_ids

        try:
            check_rule_ids(rules)
        except ValueError as error:
            raise pytest.UsageError(f"llmfault_ignore: {error}") from None
    return rules
