import pytest
import stamina


@pytest.fixture(autouse=True)
def _without_staminas_hooks():
    stamina.instrumentation.set_on_retry_hooks([])
    yield
    stamina.instrumentation.set_on_retry_hooks(None)
