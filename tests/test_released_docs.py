"""The first release's manual runs unchanged, with its own agents, against today's code."""

import re
import subprocess
import sys

import pytest

from tests import released
from tests.test_docs import ROOT, examples, failures_of

pytestmark = [pytest.mark.slow, pytest.mark.current_sdks]
if not released.is_in_history():
    pytest.skip("needs the repository's history", allow_module_level=True)

_SEARCH = ["git", "grep", "-l", "^```python", released.COMMIT, "--", "README.md", "docs"]
PAGES = re.findall(r":(.*)", subprocess.check_output(_SEARCH, cwd=ROOT, text=True))
# The false passes that the changelog names: each test, with the rule that it now breaks.
CORRECTED = {}


@pytest.mark.parametrize("page", PAGES)
def test_examples(project, page, monkeypatch):
    released.extract(project.path, "README.md", "docs", "fixtures")
    for name in [name for name in sys.modules if name.partition(".")[0] == "fixtures"]:
        monkeypatch.delitem(sys.modules, name)
    project.syspathinsert()
    code, failing = examples(project.path / page)
    broken = {name: re.findall(r"(?:ERROR|WARNING) ([\w-]+):", failing[name]) for name in failing}
    broken |= CORRECTED.get(page, {})
    output = failures_of(project, code)
    assert output.keys() == broken.keys(), "\n\n".join(output.values())
    for name, rules in broken.items():
        assert [rule for rule in rules if rule not in output[name]] == [], output[name]
