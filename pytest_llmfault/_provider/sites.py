"""Finds the application's own line on the stack."""

import os
import sys
import sysconfig
from functools import lru_cache
from types import FrameType

from pytest_llmfault._model.events import Site

_NOT_THE_APPLICATION = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    sysconfig.get_path("stdlib") + os.sep,
    sysconfig.get_path("scripts") + os.sep,
    "<frozen",
)


@lru_cache(maxsize=4096)
def is_application(file: str) -> bool:
    installed = "site-packages" in file or "dist-packages" in file
    return not installed and not file.startswith(_NOT_THE_APPLICATION)


def application_frame() -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not is_application(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def site_of(frame: FrameType | None) -> Site | None:
    if frame is None:
        return None
    code = frame.f_code
    return Site(code.co_filename, frame.f_lineno, code.co_name)


def application_site() -> Site | None:
    return site_of(application_frame())
