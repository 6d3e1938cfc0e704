"""Nothing that an application returns, raises, logs or gives to a tool crashes us or is changed."""

import dataclasses
import enum
import logging
import random
import weakref
from collections import UserDict, deque, namedtuple
from collections.abc import Mapping
from contextlib import suppress
from types import MappingProxyType, NoneType, SimpleNamespace

import openai
import pytest
import sqlalchemy
from sqlalchemy import orm

from pytest_llmfault import LLMFault, SpecViolation, faults
from pytest_llmfault._reports.page import to_html
from tests.reports.support import Exhibit, build_report
from tests.sdks import chat

RAN = []


def trap(*_):
    """Stands for a query. It is noted, since we might swallow what it raises."""
    RAN.append("the application's code")
    raise RuntimeError("not loaded")


class AttrDict(dict):
    __getattr__ = dict.__getitem__


class Opaque:
    __repr__ = __str__ = __eq__ = __bool__ = __getattr__ = __len__ = trap
    __hash__ = object.__hash__


class Proxy:
    __dict__ = __class__ = property(trap)


class LazyMapping(Mapping):
    __getitem__ = __iter__ = __len__ = trap


class LazyList(list):
    __iter__ = __repr__ = trap


class Mute(Exception):
    def __str__(self):
        raise RuntimeError("no message")


@dataclasses.dataclass(slots=True)
class Answer:
    text: object
    status_code: int = 200
    headers: object = None


class Row(orm.declarative_base()):
    __tablename__ = "responses"
    id = sqlalchemy.Column(sqlalchemy.Integer, primary_key=True)
    status_code = sqlalchemy.Column(sqlalchemy.Integer)
    headers = sqlalchemy.Column(sqlalchemy.JSON)


@pytest.fixture(scope="module")
def row():
    """A row whose next attribute would be fetched from the database."""
    engine = sqlalchemy.create_engine("sqlite://")
    Row.metadata.create_all(engine)
    with orm.Session(engine) as session:
        session.add(saved := Row(status_code=200))
        session.commit()
        sqlalchemy.event.listen(engine, "before_execute", lambda *_: RAN.append("a query"))
        yield saved
    engine.dispose()


def circle(inner):
    items = [inner]
    items.append(items)
    return items


ODD = [
    *(Opaque, Proxy, LazyMapping, Mute, lambda: LazyList([1]), lambda: {Opaque(): 1}),
    *(lambda: 10**5000, lambda: float("nan"), lambda: "\ud800\x1b", lambda: b"\xff"),
    *(lambda: weakref.proxy(Opaque()), lambda: enum.Flag("Flags", "a b")(0), lambda: Opaque),
]
WRAPPERS = [
    *(circle, Answer, ValueError, lambda inner: deque([inner]), lambda inner: (inner,)),
    *(lambda inner: AttrDict(text=inner), lambda inner: SimpleNamespace(text=inner)),
    *(lambda inner: UserDict(text=inner), lambda inner: MappingProxyType({1: inner})),
    namedtuple("Pair", "text"),
]


@pytest.fixture(scope="module")
def client():
    return openai.OpenAI(api_key="dummy", max_retries=0)


@pytest.mark.parametrize("seed", range(3 * (len(ODD) + 1)))
def test_any_value_is_read_without_running_its_code(seed, row, client):
    RAN.clear()
    depth, which = divmod(seed, len(ODD) + 1)
    value = [*ODD, lambda: row][which]()
    for wrap in random.Random(seed).choices(WRAPPERS, k=depth * 2):
        value = wrap(value)
    logger = logging.getLogger("odd")

    with LLMFault() as llmfault:
        tool = llmfault.tool(lambda given: given, name="echo")

        def ask(given, raises):
            chat(client=client)
            logger.warning("Odd", extra={"value": given})
            if raises:
                raise ValueError(given)
            return tool(given)

        llmfault.inject(faults.latency(1), faults.max_tokens())
        calls = [llmfault.run(ask, value, raises) for raises in (False, False, True)]
        findings = []
        with suppress(SpecViolation):
            findings = llmfault.check()
        assert "call 3" in llmfault.history.timeline()
        assert llmfault.history.to_json()
    run = Exhibit("odd", llmfault._simulation.provider.record(), findings)
    document = build_report("odd", [run])
    assert document["summary"]["timelines"] == 1
    assert to_html(document)
    assert [type(call.error) for call in calls] == [NoneType, NoneType, ValueError]
    assert calls[0].value is value
    assert RAN == []


def test_a_reply_is_still_found_in_a_mapping_of_the_applications_own(llmfault):
    llmfault.inject(faults.max_tokens())
    llmfault.run(lambda: UserDict(text=chat()))
    with pytest.raises(SpecViolation, match="bad-reply-accepted"):
        llmfault.check(strict=True)


def test_a_proxy_is_drained_only_if_its_object_is_an_iterator(llmfault):
    record, items = Opaque(), (letter for letter in "ab")
    assert llmfault.run(weakref.proxy, record).error is None
    assert llmfault.run(weakref.proxy, items).result() == ["a", "b"]
