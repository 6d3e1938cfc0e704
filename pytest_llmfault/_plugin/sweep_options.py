"""The flags of the sweep. This module loads on every run, and the sweep only when asked for."""

import pytest


def add_options(group: pytest.OptionGroup) -> None:
    group.addoption(
        "--llmfault-sweep",
        nargs="?",
        const="all",
        metavar="KINDS",
        help="rerun each passing test that makes LLM requests, with each fault at each request. "
        "--llmfault-sweep=KINDS takes kinds, severities and resend values, with commas",
    )
    group.addoption(
        "--llmfault-baseline",
        metavar="FILE",
        help="accept the findings that FILE lists, so that a sweep fails only on new ones",
    )
    group.addoption(
        "--llmfault-update-baseline",
        action="store_true",
        help="accept all of this sweep's findings, and write them to the baseline's FILE",
    )


def configure(config: pytest.Config) -> None:
    sweeps = config.getoption("llmfault_sweep") is not None
    if config.getoption("llmfault_update_baseline") and not (
        sweeps and config.getoption("llmfault_baseline")
    ):
        raise pytest.UsageError(
            "--llmfault-update-baseline needs --llmfault-sweep and --llmfault-baseline=FILE."
        )
    if sweeps:
        from pytest_llmfault._plugin import sweep

        sweep.register(config)
