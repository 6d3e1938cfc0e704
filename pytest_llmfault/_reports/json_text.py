"""Histories and reports as JSON."""

import json

from pytest_llmfault._model.events import Record
from pytest_llmfault._reports.figures import Data
from pytest_llmfault._reports.history_data import history_data
from pytest_llmfault._reports.masking import Mask

# Raised only when a field goes or changes its meaning. Every earlier version must still render.
VERSION = 1


def to_json(document: Data) -> str:
    """ASCII, so that it survives any encoding."""
    return json.dumps(document, indent=1, allow_nan=False) + "\n"


def history_json(record: Record) -> str:
    heading = {"format": "llmfault-history", "version": VERSION}
    return to_json(heading | history_data(record, Mask()))
