"""Goes through the code that gets a reply, and notes what it expects of each part of it.

`reach` only asks whether a variable holds something of a reply. Here it matters which part.
"""

import ast
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain

from pytest_llmfault._explorer.playing_along import uses
from pytest_llmfault._explorer.playing_along.definitions import Located, constant, members, resolved
from pytest_llmfault._explorer.playing_along.expectations import Expected
from pytest_llmfault._explorer.reach.functions import (
    FUNCTIONS,
    Functions,
    Scope,
    last_name,
    module_of,
    scope_at,
)
from pytest_llmfault._model.events import Attempt, Record
from pytest_llmfault._wire.documents import load

_Arguments = dict[str, Expected | Located]  # each a part of the reply, or another expression

_MOST_CALLS = 3  # one within another, from a function that has the reply
_MOST_VISITS = 500


def expected_of_reply(record: Record, attempt: Attempt) -> Expected:
    # A library that parses the reply has failed, unless the reply was JSON already.
    has_failed = any(call.raised for call in record.calls) or any(
        run.error for run in record.handlers
    )
    is_json = bool(attempt.reply and load(attempt.reply.text))
    is_through_library = any(frame.role == "library" for frame in attempt.path)
    reply = Expected(may_be_parsed=is_through_library and (has_failed or is_json))
    with suppress(RecursionError):  # After hundreds of `elif`s, what has been noted must do.
        _follow(reply, record, _senders(attempt))
    return reply


def _follow(reply: Expected, record: Record, senders: dict[Scope, list[ast.Call]]) -> None:
    files = list(dict.fromkeys(function.file for function in senders))
    functions = Functions([*files, *(file for file, _ in record.lines)], record.lines)
    sending = (calls for each in record.attempts for calls in _senders(each).values())
    walk = _Walk(functions, set(chain.from_iterable(sending)))
    returned = reply
    for function, calls in reversed(senders.items()):
        visit = _Visit(walk, function, {}, depth=0)
        visit.sent = dict.fromkeys(calls, returned)
        returned = visit.run() or returned
    # A reply that is kept under a key, as in a graph's state, is read by functions off the path.
    for file in files:
        for function in module_of(file).with_all_inner():
            if walk.kept and isinstance(function.node, FUNCTIONS) and functions.has_run(function):
                walk.call(function, {}, depth=1)


def _senders(attempt: Attempt) -> dict[Scope, list[ast.Call]]:
    """The application's functions on the path, the outermost first, with their calls along it."""
    senders = {}
    for index, frame in enumerate(attempt.path):
        if frame.role == "application" and (function := scope_at(frame.site)):
            further_along = {each.site.function for each in attempt.path[index + 1 :]}
            senders[function] = _sending_calls(function, frame.site.line, further_along)
    return senders


def _sending_calls(function: Scope, line: int, further_along: set[str]) -> list[ast.Call]:
    """The call that leads to the request. If its name does not tell, it is the first to end."""
    calls = [
        node
        for node in function.nodes
        if isinstance(node, ast.Call) and node.lineno <= line <= (node.end_lineno or line)
    ]
    named = [call for call in calls if last_name(call.func) in further_along]
    return named or sorted(calls, key=lambda call: (call.end_lineno, call.end_col_offset))[:1]


class _Walk:
    """What the visits to functions share."""

    def __init__(self, functions: Functions, requests: set[ast.Call]) -> None:
        self.functions = functions
        self.requests = requests  # the calls that ask a model, whose values are other replies
        self.kept: dict[str, Expected] = {}  # by the key or the attribute that holds it
        self._results: dict[object, Expected | None] = {}

    def call(self, function: Scope, given: _Arguments, depth: int) -> Expected | None:
        key = (
            function,
            *(each if isinstance(each, Expected) else each.node for each in given.values()),
        )
        if key not in self._results and depth <= _MOST_CALLS and len(self._results) < _MOST_VISITS:
            self._results[key] = None  # This ends a recursion.
            self._results[key] = _Visit(self, function, given, depth).run()
        return self._results.get(key)


class _Visit:
    """Reads a function once, with every branch. An expression's value is a part of the reply."""

    def __init__(self, walk: _Walk, scope: Scope, given: _Arguments, depth: int) -> None:
        self._walk, self._scope, self._depth = walk, scope, depth
        self._variables = {name: each for name, each in given.items() if isinstance(each, Expected)}
        self._constants = {name: each for name, each in given.items() if isinstance(each, Located)}
        self._returned: list[Expected] = []
        self.sent: dict[ast.Call, Expected] = {}

    def run(self) -> Expected | None:
        self._first(self._scope.node.body)
        return next((each for each in self._returned if each.method), None) or next(
            iter(self._returned), None
        )

    def _code(self, node: ast.expr) -> Located:
        return Located(node, self._scope, self._constants)

    def _first(self, nodes: Iterable[ast.AST]) -> Expected | None:
        """Reads all the nodes."""
        return next(filter(None, [self._read(node) for node in nodes]), None)

    def _read(self, node: ast.AST) -> Expected | None:
        match node:
            case ast.Name(name):
                return self._variables.get(name)
            case ast.Attribute(holder, name):
                value = self._read(holder)
                return uses.attribute_of(value, name) if value else self._walk.kept.get(name)
            case ast.Subscript(holder, index):
                return self._read_subscript(holder, index)
            case ast.Call():
                return self._read_call(node)
            case ast.BinOp(left, operator, right):
                return self._read_operation(left, operator, right)
            case ast.ListComp() | ast.SetComp() | ast.GeneratorExp() | ast.DictComp():
                return self._read_comprehension(node)
            case ast.Compare(left, operators, others):
                self._read_comparison([left, *others], operators)
            case ast.Dict(keys, values):
                for key, each in zip(keys, values, strict=True):
                    self._keep(constant(self._code(key)) if key else None, self._read(each))
            case _:
                value = self._read_statement(node)
                return None if isinstance(node, ast.JoinedStr) else value
        return None

    def _read_statement(self, node: ast.AST) -> Expected | None:
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                pass
            case ast.Assign(targets, given):
                value = self._read(given)
                for target in targets:
                    self._bind(target, value)
            case (
                ast.AnnAssign(target, _, ast.expr() as given)
                | ast.AugAssign(target, _, given)
                | ast.NamedExpr(target, given)
                | ast.withitem(given, ast.expr() as target)
            ):
                self._bind(target, value := self._read(given))
                return value
            case (
                ast.For(target, given, body)
                | ast.AsyncFor(target, given, body)
                | ast.comprehension(target, given, body)
            ):
                self._bind_loop(target, given)
                self._first(body)
            case (
                ast.Return(ast.expr() as given)
                | ast.Yield(ast.expr() as given)
                | ast.YieldFrom(given)
            ):
                self._returned += filter(None, [self._read(given)])
            case ast.If(test) | ast.IfExp(test) | ast.While(test):
                if tested := self._read(test):
                    tested.is_tested = True
                return self._first(each for each in ast.iter_child_nodes(node) if each is not test)
            case ast.Match(subject, cases):
                value = self._read(subject)
                for case in cases:
                    self._read_pattern(case.pattern, value)
                    self._first(case.body)
            case _:
                return self._first(ast.iter_child_nodes(node))
        return None

    def _read_comprehension(
        self, node: ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp
    ) -> Expected | None:

        self._first(node.generators)
        item = self._first((node.key, node.value) if isinstance(node, ast.DictComp) else [node.elt])
        return uses.list_of(item) if item else None

    def _bind_loop(self, target: ast.expr, given: ast.expr) -> None:
        match target, given:
            case ast.Tuple([_, item]), ast.Call(ast.Name("enumerate"), [items, *_]):
                self._bind_loop(item, items)
            case ast.Tuple(targets), ast.Call(ast.Name("zip"), lists):
                for item, items in zip(targets, lists, strict=False):
                    self._bind_loop(item, items)
            case ast.Tuple([item, _]), ast.Call(ast.Attribute(table, "items")) if members(
                self._code(table)
            ):
                self._bind_loop(item, table)
            case _ if value := self._read(given):
                self._bind(target, uses.each_of(value))
            case ast.Name(name), _:
                self._constants[name] = resolved(self._code(given))

    def _bind(self, target: ast.expr, value: Expected | None) -> None:
        match target:
            case ast.Name(name) if value:
                self._variables[name] = value
            case ast.Attribute(_, name):
                self._keep(name, value)
            case ast.Subscript(_, key):
                self._keep(constant(self._code(key)), value)
            case ast.Tuple(targets) | ast.List(targets) if value:
                first = 1 if value.method == "pattern" else 0
                for index, each in enumerate(targets, first):
                    self._bind(each, value.part(index) if value.method else value)

    def _keep(self, key: object, value: Expected | None) -> None:
        """Further from the request, a part of a reply has become the application's own data."""
        if value and isinstance(key, str) and self._depth == 0:
            self._walk.kept.setdefault(key, value)

    def _read_subscript(self, holder: ast.expr, index: ast.expr) -> Expected | None:
        value = self._read(holder)
        if used_as_key := self._read(index):
            used_as_key.values += members(self._code(holder)) if used_as_key.kind is not int else []
        if isinstance(index, ast.Slice):
            return value
        if value:
            uses.note_keys(value, self._code(index))
        key = constant(self._code(index))
        if key in self._walk.kept and not (value and value.method):
            return self._walk.kept[key]
        return uses.part_at(value, key) if value else None

    def _read_operation(
        self, left: ast.expr, operator: ast.operator, right: ast.expr
    ) -> Expected | None:
        values = self._read(left), self._read(right)
        for value, other in zip(values, (right, left), strict=True):
            if value:
                uses.note_arithmetic(value, operator, self._code(other))
        return values[0] or values[1]

    def _read_comparison(self, sides: list[ast.expr], operators: list[ast.cmpop]) -> None:
        values = [self._read(side) for side in sides]
        for index, operator in enumerate(operators):
            for own, other in ((index, index + 1), (index + 1, index)):
                if (value := values[own]) and not values[other]:
                    code = self._code(sides[other])
                    uses.note_comparison(uses.as_text(value), operator, code, is_left=own < other)

    def _read_pattern(self, pattern: ast.pattern, value: Expected | None) -> None:
        if value is None:
            return
        match pattern:
            case ast.MatchValue(given):
                uses.note_comparison(value, ast.Eq(), self._code(given), is_left=True)
            case ast.MatchOr(patterns):
                for each in patterns:
                    self._read_pattern(each, value)
            case ast.MatchMapping(keys, patterns):
                for key, each in zip(keys, patterns, strict=True):
                    self._read_pattern(each, uses.part_at(value, constant(self._code(key))))
            case ast.MatchSequence(patterns):
                for index, each in enumerate(patterns):
                    self._read_pattern(each, uses.part_at(value, index))
            case ast.MatchAs(name=str(name)):
                self._variables[name] = value

    def _read_call(self, call: ast.Call) -> Expected | None:
        name = last_name(call.func)
        receiver = self._read(
            call.func.value if isinstance(call.func, ast.Attribute) else call.func
        )
        positional = [self._read(each) or self._code(each) for each in call.args]
        by_keyword = {
            each.arg or "": self._read(each.value) or self._code(each.value)
            for each in call.keywords
        }
        if call in self._walk.requests:
            return self.sent.get(call)
        key = constant(self._code(call.args[0])) if name == "get" and call.args else None
        if key in self._walk.kept and not (receiver and receiver.method):
            return self._walk.kept[key]
        values = (
            each for each in (*positional, *by_keyword.values()) if isinstance(each, Expected)
        )
        value = next(values, None)
        if value and name in ("append", "extend") and isinstance(call.func, ast.Attribute):
            self._bind(call.func.value, uses.list_of(value) if name == "append" else value)
            return None
        if receiver:
            return uses.result_of_method(receiver, name, [*map(self._code, call.args)])
        if not value:
            return None
        for callee in self._walk.functions.meant_by(call.func, self._scope)[:1]:
            names = [each for each in callee.parameters if each != callee.instance]
            given = dict(zip(names, positional, strict=False)) | by_keyword
            if not self._walk.functions.has_run(callee):
                return value  # It is read once a candidate has got that far.
            return self._walk.call(callee, given, self._depth + 1)
        return uses.result_of_call(call, self._code(call), value)
