"""Policies for `check` and `verify`. Each is a frozen value whose `repr` can be pasted."""

from pytest_llmfault._specs import *  # noqa: F403
from pytest_llmfault._specs import __all__ as __all__
