"""Finds the application's own line on the stack."""

import sys
from types import FrameType

from pytest_llmfault._model.events import Site
from pytest_llmfault._model.sources import innermost_of_application, source_of


def is_application(file: str) -> bool:
    return source_of(file) is not None


def application_frame() -> FrameType | None:
    return innermost_of_application(sys._getframe(1))


def site_of(frame: FrameType | None) -> Site | None:
    if frame is None:
        return None
    code = frame.f_code
    return Site(source_of(code.co_filename) or code.co_filename, frame.f_lineno, code.co_name)


def application_site() -> Site | None:
    return site_of(application_frame())
