"""Takes the reproductions out of a failure's message, and runs them."""

import re
import textwrap

import hypothesis

from pytest_llmfault import LLMFault

QUICK = hypothesis.settings(database=None, max_examples=5)


def reproductions(violation):
    blocks = re.findall(r"^Reproduce with:\n((?:(?: {4}.*)?(?:\n|$))+)", str(violation), re.M)
    rules = [finding.rule for finding in violation.findings]
    return dict(zip(rules, map(textwrap.dedent, blocks), strict=True))


def run_pasted(source, **replacements):
    """Does for one pasted test what pytest would, which is too slow to start for a whole corpus."""
    namespace = {}
    exec(source, namespace)
    namespace.update(replacements)
    (test,) = (value for name, value in namespace.items() if name.startswith("test_"))
    if not hasattr(test, "pytestmark"):
        test()
        return
    with LLMFault(**test.pytestmark[0].kwargs) as llmfault:
        test(llmfault)
