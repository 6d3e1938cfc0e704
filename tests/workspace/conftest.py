import os

import pytest

from tests.workspace.support import make_folders

collect_ignore_glob = [] if hasattr(os, "fork") else ["*"]


@pytest.fixture
def root(tmp_path):
    return make_folders(tmp_path.resolve())
