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


def application_site() -> Site | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if is_application(code.co_filename):
            return Site(code.co_filename, frame.f_lineno, code.co_name)
        frame = frame.f_back
    return None
