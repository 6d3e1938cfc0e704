"""The sweep learns noise from its second healthy rerun, which has another seed."""

from tests.sweep.test_returns import failed

APP = """
import random
def ref(): return f"7{random.getrandbits(40):010x}"
def hasty(prompts):
    for prompt in prompts:
        try:
            return ask(prompt())
        except openai.RateLimitError:
            time.sleep(1)
def with_nonce(): return hasty([lambda: f"Request {ref()}. Hi"] * 2)
def next_record(): return hasty([lambda: "Order A-10231", lambda: "Order A-10232"])
"""
TESTS = """
def test_nonce(): app.with_nonce()
def test_next_record(): app.next_record()
def test_needs_its_seed(llmfault):
    app.ask()
    assert app.random.random() == app.random.Random(0).random()
"""


def test_a_nonce_hides_no_retry_and_a_test_may_rely_on_its_seed(sweep):
    result = sweep(TESTS, "rate_limit", app=APP)
    result.stdout.fnmatch_lines(["*retry-after-ignored, in 1 test", "3 tests swept in *"])
    assert failed(result) == ["test_nonce"]
