from agent import ask


def test_ask(llmfault):
    assert ask("Where is my order?")
