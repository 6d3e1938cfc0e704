"""Writes the inferred policy as a test."""

import ast
from collections.abc import Iterator, Sequence
from textwrap import indent, wrap

from pytest_llmfault._checks import Spec
from pytest_llmfault._explore.audit.drafts import Draft
from pytest_llmfault._explore.audit.tiers import TierField
from pytest_llmfault._reports import plain

_INDENT = "    "
_WIDTH = 88  # for an argument of `verify`, which the report indents three times


def policy_test(
    factory: str,
    drafts: Sequence[Draft],
    *,
    prompts: Sequence[str],
    replies: Sequence[str],
    ignore: Sequence[str],
) -> str:
    """`factory` reads `module:name`."""
    module, _, name = factory.partition(":")
    arguments = [f"{name},"]
    for draft in drafts:
        arguments += (f"# {line}" for line in draft.remark.splitlines())
        arguments += _lines(draft.spec)
    options = {"prompts": prompts, "ignore": ignore}
    arguments += (f"{key}={list(value)!r}," for key, value in options.items() if value)
    lines = [
        f"from {module} import {name.partition('.')[0]}",
        *["from pytest_llmfault import specs"] * bool(drafts),
        "",
        "def test_policy(llmfault):",
        *[f"{_INDENT}llmfault.reply({', '.join(map(repr, replies))})"] * bool(replies),
        f"{_INDENT}llmfault.verify(",
        *(indent(argument, _INDENT * 2) for argument in arguments),
        f"{_INDENT})",
    ]
    return "\n".join(map(plain, lines))


def _lines(spec: Spec) -> Iterator[str]:
    source = repr(spec)
    if isinstance(tier := getattr(spec, "tier", None), TierField):
        source = source.replace("tier=...", f"tier={tier.source}", 1)
    if len(source) < _WIDTH:
        yield f"{source},"
        return
    call = ast.parse(source, mode="eval").body
    assert isinstance(call, ast.Call)
    yield f"{ast.unparse(call.func)}("
    if call.args:
        yield f"{_INDENT}{', '.join(map(ast.unparse, call.args))},"
    for keyword in call.keywords:
        text = f"{_INDENT}{ast.unparse(keyword)},"
        # Only the names of faults are sure to hold no space.
        hanging = " " * len(f"{_INDENT}on=(")
        yield from wrap(text, _WIDTH, subsequent_indent=hanging) if keyword.arg == "on" else [text]
    yield "),"
