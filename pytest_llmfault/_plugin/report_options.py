"""The flags of the report. This module loads on every run, and the rest only when one is given."""

import pytest


def add_options(group: pytest.OptionGroup) -> None:
    group.addoption(
        "--llmfault-report",
        action="store_true",
        help="end the run with the findings, and the faults that each target was tested with",
    )
    group.addoption(
        "--llmfault-html", metavar="FILE", help="write that report, with timelines, as one page"
    )
    group.addoption("--llmfault-json", metavar="FILE", help="write that report as JSON")


def configure(config: pytest.Config) -> None:
    if any(
        config.getoption(f"llmfault_{name}") not in (None, False)
        for name in ("report", "html", "json")
    ):
        from pytest_llmfault._plugin.report_gathering import Gatherer
        from pytest_llmfault._plugin.report_writing import Writer

        config.pluginmanager.register(Gatherer(config), "llmfault-gatherer")
        if not hasattr(config, "workerinput"):  # which xdist gives to its workers
            config.pluginmanager.register(Writer(config), "llmfault-writer")
