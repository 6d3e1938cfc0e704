"""Writes a report document in one of its forms."""

from pathlib import Path

from pytest_llmfault._reports.history_data import Data, to_json
from pytest_llmfault._reports.markdown import to_markdown
from pytest_llmfault._reports.page import to_html
from pytest_llmfault._safety.files import replace_file

FORMS = {"json": to_json, "html": to_html, "markdown": to_markdown}


def write_report(document: Data, form: str, path: Path) -> None:
    replace_file(path, FORMS[form](document).encode())
