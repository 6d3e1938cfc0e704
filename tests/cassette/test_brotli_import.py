"""brotli is a compiled extension that few cassettes need, so it is imported only for those."""

import subprocess
import sys

import brotli
import pytest

from pytest_llmfault import HarnessError, LLMFault
from tests.cassette.support import as_yaml, completion, interaction, question, said

# It uses no HTTP client, since those import brotli themselves if it is installed.
OPENS_A_CASSETTE = """
import sys

from pytest_llmfault import LLMFault

with LLMFault(cassette=sys.argv[1]):
    print("brotli" in sys.modules)
"""

ORDINARY = said("Hello?", "Hello.")
COMPRESSED = interaction(
    question("Hello?"),
    brotli.compress(completion("Hello.").encode()),
    headers={"Content-Encoding": ["br"]},
)


@pytest.mark.parametrize(
    ("recording", "is_imported"), [(ORDINARY, False), (COMPRESSED, True)], ids=["ordinary", "br"]
)
def test_brotli_is_imported_only_for_a_cassette_that_needs_it(tmp_path, recording, is_imported):
    path = tmp_path / "cassette.yaml"
    path.write_text(as_yaml(recording))
    command = [sys.executable, "-c", OPENS_A_CASSETTE, str(path)]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stdout == f"{is_imported}\n"


def test_without_brotli_the_error_says_to_install_it(tmp_path, monkeypatch):
    path = tmp_path / "cassette.yaml"
    path.write_text(as_yaml(COMPRESSED))
    monkeypatch.setitem(sys.modules, "brotli", None)
    with pytest.raises(HarnessError, match=r"needs brotli\. Install it"), LLMFault(cassette=path):
        pass
