"""The files of the first release, taken from the repository's history."""

import subprocess
from pathlib import Path

COMMIT = "97ab575"
_ROOT = Path(__file__).parents[1]


def is_in_history():
    command = ["git", "cat-file", "-e", COMMIT]
    return subprocess.run(command, cwd=_ROOT, capture_output=True).returncode == 0


def extract(folder, *paths):
    Path(folder).mkdir(exist_ok=True)
    archive = subprocess.check_output(["git", "archive", COMMIT, *paths], cwd=_ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
