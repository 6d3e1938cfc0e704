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
    if not test.__code__.co_argcount:
        test()
        return
    options = test.pytestmark[0].kwargs if hasattr(test, "pytestmark") else {}
    with LLMFault(**options) as llmfault:
        test(llmfault)
