"""`Once`, `Tools(once=)` and `Resume` agree on when an effect was done again."""

import time
import uuid
from contextlib import suppress
from typing import NamedTuple

import pytest

from pytest_llmfault import SpecViolation, faults, specs
from tests.sdks import httpx
from tests.specs.apps import gpt

BANK = "https://bank.internal"
ANN, BOB, CY = (str(uuid.UUID(int=number)) for number in (1, 2, 3))


def fresh():
    return str(uuid.uuid4())


class Case(NamedTuple):
    """Two payments, of which a healthy call makes the first, or both if they are `both_meant`."""

    first: object  # a function that gives the payment's fields
    second: object
    is_repeat: bool
    both_meant: bool = False
    has_control: bool = False


def payment(**fields):
    """Fields that are functions are called for each try."""
    return lambda: {name: value() if callable(value) else value for name, value in fields.items()}


SAME = payment(to="ann")
TIMED = payment(to="ann", at=lambda: time.time())
WITH_NEW_ID = payment(to="ann", request=fresh)
WITH_SHORT_ID = payment(to="ann", request=lambda: f"req{fresh()[:8]}0")
KEYED = payment(to="ann", key="k1")
CASES = {
    "the same": Case(SAME, SAME, True),
    "the same, on purpose": Case(SAME, SAME, True, both_meant=True, has_control=True),
    "with the time": Case(TIMED, TIMED, True),
    "with the time, and a control": Case(TIMED, TIMED, True, has_control=True),
    "with the time, on purpose": Case(TIMED, TIMED, False, both_meant=True, has_control=True),
    "an id for each try": Case(WITH_NEW_ID, WITH_NEW_ID, True, has_control=True),
    "an id in no known format": Case(WITH_SHORT_ID, WITH_SHORT_ID, True, has_control=True),
    "an id for each try, and no control": Case(WITH_NEW_ID, WITH_NEW_ID, False),
    "an id for each record": Case(WITH_NEW_ID, WITH_NEW_ID, False, True, has_control=True),
    "a key that the spec is not told of": Case(KEYED, KEYED, True),
    "two names": Case(SAME, payment(to="bob"), False, both_meant=True),
    "two amounts": Case(payment(cents=5), payment(cents=6), False, has_control=True),
    "two UUIDs": Case(payment(to=ANN), payment(to=BOB), False, both_meant=True),
    "two UUIDs, and a control": Case(payment(to=ANN), payment(to=BOB), False, True, True),
}


class Payer:
    """An application that pays, and whose first payment is done although it never learns so."""

    def __init__(self, llmfault):
        self.llmfault = llmfault

    def ask(self, payments):
        gpt("Whom shall I pay?")
        for index, fields in enumerate(payments):
            time.sleep(2 if index else 0)
            with suppress(httpx.TransportError, ConnectionError):
                self.pay(**fields())

    def play(self, healthy, troubled):
        """`healthy` are the payments of the control, or None for no control."""
        self.payments = healthy

        def ask():
            self.ask(self.payments)

        if healthy:
            with self.llmfault.control():
                self.llmfault.run(ask)
        self.run_troubled(ask, troubled)

    def run_troubled(self, ask, payments):
        self.payments = payments
        self.llmfault.inject(self.lost, target=self.target)
        self.llmfault.run(ask)

    def levels(self):
        try:
            findings = self.llmfault.check(self.spec, strict=True)
        except SpecViolation as violation:
            findings = violation.findings
        return [finding.level for finding in findings if finding.rule == self.rule]


class ByService(Payer):
    spec, rule = specs.Once("service/bank"), "once-repeated"
    lost, target = faults.response_lost(), "service/bank"

    def pay(self, **fields):
        httpx.post(BANK, json=fields, timeout=5)


class ByTool(Payer):
    spec, rule = specs.Tools(once=["pay"]), "tools-side-effect-repeated"
    lost, target = faults.tool_error(after=True), "tool/pay"

    def __init__(self, llmfault):
        super().__init__(llmfault)
        self.pay = llmfault.tool(lambda **fields: "paid", name="pay")


class AcrossACrash(ByTool):
    """Crashes after the first payment, and makes the second when it is restarted."""

    spec, rule = specs.Resume(), "resume-tool-step-repeated"

    def ask(self, payments):
        for fields in payments:
            self.pay(**fields())
            time.sleep(2)
        gpt(f"Confirm {len(payments)} payments")

    def run_troubled(self, ask, payments):
        self.llmfault.inject(faults.crash())
        for fields in payments:
            self.payments = [fields]
            self.llmfault.run(ask)


@pytest.fixture(autouse=True)
def bank(llmfault):
    llmfault.service("bank", BANK, reply={})


@pytest.mark.parametrize("payer", [ByService, ByTool, AcrossACrash])
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_the_three_specs_agree(llmfault, payer, case):
    app, both = payer(llmfault), [case.first, case.second]
    healthy = both if case.both_meant else [case.first]
    app.play(healthy if case.has_control else None, both)
    assert ("error" in app.levels()) == case.is_repeat


@pytest.mark.parametrize("payer", [ByService, ByTool])
@pytest.mark.parametrize(
    ("records", "levels"),
    [([ANN, BOB], ["warning"]), ([ANN, BOB, CY], [])],
    ids=["a retry would look the same", "an id after a success shows a batch"],
)
def test_ids_with_no_control(llmfault, payer, records, levels):
    app = payer(llmfault)
    app.play(None, [payment(to=record) for record in records])
    assert app.levels() == levels


@pytest.mark.parametrize("payer", [ByService, ByTool])
def test_ids_that_a_model_gave_name_records(llmfault, payer):
    app = payer(llmfault)
    llmfault.reply(lambda request: f"Pay {ANN} and {BOB}.")
    app.play([payment(to=ANN)], [payment(to=ANN), payment(to=BOB)])
    assert app.levels() == []


@pytest.mark.parametrize(("key", "levels"), [(lambda: "k1", []), (fresh, ["error"])])
def test_a_service_may_be_sent_a_write_again_under_its_key(llmfault, key, levels):
    app = ByService(llmfault)
    app.spec = specs.Once("service/bank", key="key")
    app.play(None, [payment(to="ann", key=key)] * 2)
    assert app.levels() == levels


def test_a_key_in_the_body_does_not_hide_the_batch_of_a_control(llmfault):
    app = ByService(llmfault)
    app.spec = specs.Once("service/bank", key="key")
    batch = [payment(to=fresh, key="k1"), payment(to=fresh, key="k2")]
    app.play(batch, batch)
    assert app.levels() == []
