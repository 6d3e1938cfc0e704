"""Which of a tool's arguments are recorded does not depend on what they are called."""

import json
from typing import Annotated

import pytest

from pytest_llmfault import ToolCall
from pytest_llmfault.specs import Tools
from tests.specs.apps import create, user
from tests.specs.edges.support import UNSEEN, verdict


class InjectedDose(str):
    pass


def book(
    cls, self, callbacks, run_manager, dose: InjectedDose, where: Annotated[str, "RunContext"]
):
    return "ok"


def test_every_argument_of_a_plain_function_is_recorded(llmfault):
    names = "cls", "self", "callbacks", "run_manager", "dose", "where"
    values = [InjectedDose(name) for name in names]
    llmfault.tool(book)(*values)
    assert llmfault.history.tool_calls[0].arguments == dict(zip(names, values, strict=True))


class Shop:
    def find(this, order):
        return order

    @classmethod
    def count(kind, order):
        return order


class Branch(Shop):
    pass


@pytest.mark.parametrize("method", ["find", "count"])
@pytest.mark.parametrize("is_patched", [True, False])
def test_a_methods_own_object_is_not(llmfault, method, is_patched):
    if is_patched:
        llmfault.tool(f"{__name__}.Shop.{method}")
        getattr(Branch(), method)("A17")
    else:
        llmfault.tool(getattr(Branch(), method))("A17")
    assert llmfault.history.tool_calls[0].arguments == {"order": "A17"}


@pytest.mark.parametrize("name", ["urls", "callbacks", "cls"])
@pytest.mark.parametrize(
    ("values", "rules"), [("ab", []), ("aa", ["tools-side-effect-repeated"]), ("a", UNSEEN)]
)
def test_calls_of_a_tool_are_told_apart_by_any_argument(llmfault, name, values, rules):
    tool = llmfault.tool(lambda **arguments: "ok", name="register")

    def ask(prompt):
        reply = create(prompt).choices[0].message
        turns = [*user(prompt), reply.model_dump(exclude_none=True)]
        for call in reply.tool_calls:
            result = tool(**json.loads(call.function.arguments))
            turns.append({"role": "tool", "tool_call_id": call.id, "content": result})
        return create(turns).choices[0].message.content

    llmfault.reply([ToolCall("register", {name: value}) for value in values], "Done")
    llmfault.run(ask, "Hi")
    assert verdict(llmfault, Tools(once=["register"])) == rules
