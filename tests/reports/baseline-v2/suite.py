import agent


def test_checked(llmfault):
    llmfault.service("hooks", "https://hooks.test", reply={})
    llmfault.inject("hang", target="service/hooks")
    llmfault.run(agent.notify)
    llmfault.check()


def test_swept(llmfault):
    assert agent.ask("Where is my order?")
