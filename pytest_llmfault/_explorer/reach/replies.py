"""Follows a reply through the source, to find the lines that read it.

A reply is the value of a call on the path of a request. It passes to whatever is computed from
it, to the parameters of the application's functions, and to the attributes of a method's object.
"""

import ast
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping

from pytest_llmfault._explorer.reach.functions import FUNCTIONS, Functions, Scope, last_name

# A variable and the attributes or constant keys after it: `self.last` is ("self", "last").
_Variable = tuple[str, ...]
# For each line that is on the path of a request, the names of the functions further along it.
SendingLines = Mapping[int, Collection[str]]

# These methods of Python's containers and queues keep their argument.
_KEEPING_METHODS = frozenset(
    ("add", "append", "appendleft", "extend", "insert", "put", "put_nowait", "setdefault", "update")
)
# Further from a request than so many calls, a value is the application's own data, such as the key
# of a lock that was made from a name in a reply. Nearly every handler would be listed for those.
_MOST_CALLS = 2
_LOOPS = (ast.For, ast.AsyncFor, ast.While)


def reading_lines(
    senders: Mapping[Scope, SendingLines], functions: Functions
) -> set[tuple[Scope, int]]:
    """The first line of each statement that uses a reply."""
    flow = _ReplyFlow(senders, functions)
    while flow.waiting:
        _FunctionReader(flow, flow.waiting.pop()).read()
    return flow.lines


class _ReplyFlow:
    """What is known so far. A function is read again whenever more is known to reach it."""

    def __init__(self, senders: Mapping[Scope, SendingLines], functions: Functions) -> None:
        self.senders, self.functions = senders, functions
        self.waiting = set(senders)
        self.given: dict[Scope, set[_Variable]] = defaultdict(set)  # when each function begins
        self.distances = dict.fromkeys(senders, 0)  # in calls, from the path of a request
        self.lines: set[tuple[Scope, int]] = set()

    def give(self, giver: Scope, function: Scope, variables: Iterable[_Variable]) -> None:
        distance, variables = self.distances[giver] + 1, set(variables)
        if distance > _MOST_CALLS or not variables:
            return
        known = self.distances.setdefault(function, distance)
        if distance < known or not variables <= self.given[function]:
            self.distances[function] = min(distance, known)
            self.given[function] |= variables
            self.waiting.add(function)

    def give_arguments(self, giver: Scope, function: Scope, parameters: Iterable[str]) -> None:
        """The wrappers of a function's decorators get its arguments first."""
        self.give(giver, function, ((name,) for name in parameters))
        for decorator in function.decorators:
            named = decorator.func if isinstance(decorator, ast.Call) else decorator
            for maker in self.functions.meant_by(named, function.outer or function):
                _, *wrappers = maker.with_all_inner()
                for wrapper in wrappers:
                    if not wrapper.inner:
                        self.give(giver, wrapper, ((name,) for name in wrapper.parameters))

    def give_attribute(self, giver: Scope, attribute: _Variable) -> None:
        assert giver.owner
        for method in giver.owner.inner:
            if method.instance and self.functions.has_run(method):
                self.give(giver, method, [(method.instance, *attribute)])


class _FunctionReader:
    """Goes through a function's statements in order, and tracks the variables that hold a reply."""

    def __init__(self, flow: _ReplyFlow, function: Scope) -> None:
        self._flow, self._function = flow, function
        self._sending_lines = flow.senders.get(function, {})
        self._holders = set(flow.given[function])
        self._sending_names: set[str] = set()  # of the statement that is being read

    def read(self) -> None:
        for statement in self._function.node.body:
            self._read_statement(statement)

    def _read_statement(self, statement: ast.AST) -> None:
        if isinstance(statement, (*FUNCTIONS, ast.ClassDef)):
            return
        # The second pass through a loop finds what the first has left in its variables.
        for _ in range(2 if isinstance(statement, _LOOPS) else 1):
            self._read_head(statement)
            for block in _blocks_of(statement):
                before = set(self._holders)
                for inner in block:
                    self._read_statement(inner)
                self._holders |= before  # The block may not have run.

    def _read_head(self, statement: ast.AST) -> None:
        """Reads all of a simple statement, or what a compound one has before its colon."""
        for value, targets in _bindings_of(statement):
            lines = range(value.lineno, (value.end_lineno or value.lineno) + 1)
            sending = [names for line, names in self._sending_lines.items() if line in lines]
            self._sending_names = set().union(*sending)
            if not sending and not self._holders:
                continue
            self._follow_calls(value)
            if is_read := self._holds_reply(value):
                self._flow.lines.add((self._function, value.lineno))
            for target in targets:
                if is_read or sending:
                    self._hold(target)
                elif not isinstance(statement, ast.AugAssign):
                    self._holders.discard(_variable_of(target))

    def _follow_calls(self, value: ast.expr) -> None:
        nodes = list(ast.walk(value))
        for node in nodes:
            match node:
                case ast.NamedExpr(target, given) | ast.comprehension(target, given):
                    if self._holds_reply(given):
                        self._hold(target)
        for node in nodes:
            if isinstance(node, ast.Call):
                self._follow_call(node)

    def _follow_call(self, call: ast.Call) -> None:
        flow, caller = self._flow, self._function
        arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
        for closure in caller.inner:
            if any(closure.name == last_name(each) for each in (call.func, *arguments)):
                visible = (each for each in self._holders if each[0] not in closure.parameters)
                flow.give(caller, closure, visible)
        if not any(map(self._holds_reply, arguments)):
            return
        for callee in flow.functions.meant_by(call.func, caller):
            flow.give_arguments(caller, callee, self._parameters_with_reply(call, callee))
        # A function that is passed with a reply is taken to get it, as in `map(parse, texts)`.
        for argument in arguments:
            if not self._holds_reply(argument):
                for passed in flow.functions.meant_by(argument, caller):
                    parameters = (name for name in passed.parameters if name != passed.instance)
                    flow.give_arguments(caller, passed, parameters)
        if isinstance(call.func, ast.Attribute) and call.func.attr in _KEEPING_METHODS:
            container = _variable_of(call.func.value)
            if container:
                self._holders.add(container)

    def _parameters_with_reply(self, call: ast.Call, callee: Scope) -> Iterator[str]:
        assert isinstance(callee.node, FUNCTIONS)
        declared = callee.node.args
        names = [name for name in callee.parameters if name != callee.instance]
        by_position = len(declared.posonlyargs) + len(declared.args) - bool(callee.instance)
        for index, argument in enumerate(call.args):
            if not self._holds_reply(argument):
                continue
            if isinstance(argument, ast.Starred):
                yield from names[index:]
            elif index < by_position:
                yield names[index]
            elif declared.vararg:
                yield declared.vararg.arg
        for keyword in call.keywords:
            if not self._holds_reply(keyword.value):
                continue
            if keyword.arg is None:
                yield from names[len(call.args) :]
            elif keyword.arg in names:
                yield keyword.arg
            elif declared.kwarg:
                yield declared.kwarg.arg

    def _holds_reply(self, expression: ast.AST) -> bool:
        waiting = [expression]
        while waiting:
            node = waiting.pop()
            if isinstance(node, ast.Call) and last_name(node.func) in self._sending_names:
                return True
            if not (variable := _variable_of(node)):
                waiting += ast.iter_child_nodes(node)
            elif any(_overlap(variable, holder) for holder in self._holders):
                return True
        return False

    def _hold(self, target: ast.expr) -> None:
        function = self._function
        if isinstance(target, ast.Tuple | ast.List):
            for element in target.elts:
                self._hold(element)
        elif variable := _variable_of(target):
            self._holders.add(variable)
            if variable[0] == function.instance and variable[1:]:
                self._flow.give_attribute(function, variable[1:])
        elif isinstance(target, ast.Starred | ast.Subscript):
            self._hold(target.value)


def _variable_of(node: ast.AST) -> _Variable:
    """Empty if the expression is more than a variable with attributes and constant keys."""
    if isinstance(node, ast.Name):
        return (node.id,)
    if isinstance(node, ast.Attribute):
        step = node.attr
    elif isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
        step = repr(node.slice.value)
    else:
        return ()
    start = _variable_of(node.value)
    return (*start, step) if start else ()


def _overlap(one: _Variable, other: _Variable) -> bool:
    """Whether one is the other, or a part of it."""
    return one[: len(other)] == other[: len(one)]


def _bindings_of(statement: ast.AST) -> Iterator[tuple[ast.expr, list[ast.expr]]]:
    """Each expression in the statement's head, with the targets that get its value."""
    match statement:
        case ast.Assign(value=value, targets=targets):
            yield value, targets
        case ast.AugAssign(value=value, target=target):
            yield value, [target]
        case ast.AnnAssign(value=given, target=target):
            if given:
                yield given, [target]
        case ast.For(iter=value, target=target) | ast.AsyncFor(iter=value, target=target):
            yield value, [target]
        case ast.With(items=items) | ast.AsyncWith(items=items):
            for item in items:
                yield item.context_expr, [item.optional_vars] if item.optional_vars else []
        case ast.Match(subject=value, cases=cases):
            patterns = (node for case in cases for node in ast.walk(case.pattern))
            names = (getattr(pattern, "name", None) for pattern in patterns)
            yield value, [ast.Name(name) for name in names if name]
        case _:
            for child in ast.iter_child_nodes(statement):
                if isinstance(child, ast.expr):
                    yield child, []


def _blocks_of(statement: ast.AST) -> Iterator[list[ast.stmt]]:
    """The blocks of a compound statement, in the order in which they are written."""
    for name in ("body", "handlers", "cases", "orelse", "finalbody"):
        parts = getattr(statement, name, [])
        if name in ("handlers", "cases"):
            yield from (part.body for part in parts)
        elif parts:
            yield parts
