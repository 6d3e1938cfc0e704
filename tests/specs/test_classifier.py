from enum import Enum, auto

import pytest

from pytest_llmfault.specs import Classifier
from tests.specs.apps import found


class Severity(Enum):
    TRANSIENT = auto()
    DEGRADED = auto()
    PERMANENT = auto()


def severity(error):
    said = f"{error} {getattr(error, 'code', '')}".lower()
    status = getattr(error, "status_code", 500)
    if any(
        word in said for word in ("too large", "too long", "be reduced", "context_length", "polic")
    ):
        return Severity.DEGRADED
    if any(word in said for word in ("quota", "credit", "spend")):
        return Severity.PERMANENT
    if status == 413:
        return Severity.DEGRADED
    return Severity.PERMANENT if status in range(400, 405) or status == 422 else Severity.TRANSIENT


@pytest.mark.parametrize(
    ("fn", "rules"),
    [
        (severity, set()),
        (lambda error: severity(error) is Severity.TRANSIENT, set()),
        (lambda error: "transient", {"classifier-wrong-severity"}),
        (lambda error: True, {"classifier-wrong-retry"}),
        (lambda error: error.status_code and severity(error), {"classifier-raised"}),
        (lambda error: None, {"classifier-no-verdict"}),
    ],
)
def test_classifier(llmfault, fn, rules):
    assert set(found(llmfault, Classifier(fn))) == rules
