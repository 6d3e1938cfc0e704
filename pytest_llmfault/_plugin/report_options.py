"""The flags of the report."""

import pytest


def add_options(group: pytest.OptionGroup) -> None:
    pass


def configure(config: pytest.Config) -> None:
    pass
