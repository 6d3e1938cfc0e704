"""The JSON is a stored format: what a release has written, every later one must open."""

import json
from pathlib import Path

import pytest

from pytest_llmfault._reports.history_data import to_json
from pytest_llmfault._reports.terminal import to_lines
from tests.reports.support import everything, sample

# The keys of these objects are data.
MAPS = ("tested", "tiers", "tokens_by_model", "fields")


@pytest.fixture(scope="module")
def fresh():
    return json.loads(to_json(everything()))


def shape(value, path=()):
    if isinstance(value, dict):
        pairs = [("*" if path and path[-1] in MAPS else k, v) for k, v in value.items()]
        return {leaf for key, child in pairs for leaf in shape(child, (*path, key))}
    if isinstance(value, list):
        return {leaf for child in value for leaf in shape(child, (*path, "*"))}
    return {(path, "number" if type(value) in (int, float) else type(value).__name__)}


def test_no_field_of_version_1_has_gone_or_changed_its_type(fresh):
    assert (fresh["format"], fresh["version"]) == ("llmfault-report", 1)
    assert shape(sample()) - shape(fresh) == set()


def test_every_field_is_documented(fresh):
    docs = Path(__file__).parents[2] / "docs"
    manual = (docs / "reports.md").read_text("utf-8")
    manual += (docs / "load.md").read_text("utf-8").partition("## Metrics")[2]
    names = {name for path, _ in shape(fresh) for name in path} - {"*"}
    assert sorted(name for name in names if f"`{name}`" not in manual) == []


def test_version_1_still_prints():
    text = "\n".join(line.text for line in to_lines(sample()))
    assert "ERROR retry-after-ignored" in text
    assert "Tested:   rate_limit(1), unavailable(3), hang(1)" in text
    assert "any degraded fault, any permanent fault" in text
    assert "retry rate 50% is above 20%" in text
