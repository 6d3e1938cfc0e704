"""Finds the outermost definitions that lead to a model, by the names that each one mentions."""

import ast
import re
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from pytest_llmfault._audit.discovery.files import MODEL_ADDRESS, SourceFile
from pytest_llmfault._audit.loading.example_arguments import graph_input

SubjectKind = Literal["web", "graph", "script", "function", "other"]
_Function = ast.FunctionDef | ast.AsyncFunctionDef

# The calls with which SDKs and frameworks ask a model.
_ASKING = re.compile(
    r"(completions|messages|responses|embeddings)\.(create|parse|stream)|a?completion|a?invoke"
    r"|astream(_events)?|generate_content\w*|converse\w*|invoke_model\w*|run_sync|kickoff"
)
# These have many other meanings, so they count only in a file that imports a model's library.
_PERHAPS_ASKING = re.compile(r"a?(chat|complete|generate|query|run|batch|stream)|send_message")
_WEB = frozenset(
    [
        "FastAPI",
        "Starlette",
        "Quart",
        "Flask",
        "Litestar",
        "get_asgi_application",
        "get_wsgi_application",
    ]
)
_GRAPH = frozenset({"compile", "create_react_agent", "create_agent"})
_SCRIPT = "__main__"


@dataclass(eq=False)
class DefinedName:
    """A function, a method, a module's variable, or what a file does when it is run."""

    file: SourceFile
    name: str
    kind: SubjectKind = "other"
    mentions: set[str] = field(default_factory=set)
    asks_directly: bool = False
    parameters: list[str] = field(default_factory=list)  # those that need an argument
    graph_input: dict[str, Any] = field(default_factory=dict)

    def add(self, node: ast.AST) -> set[str]:
        """Takes in more of its code, and returns the names that this calls."""
        called = set()
        for each in ast.walk(node):
            self.mentions.add(_last_name(each))
            if isinstance(each, ast.Call):
                called.add(_last_name(each.func))
                self.asks_directly |= _is_asking(each, self.file)
            elif isinstance(each, ast.Constant) and isinstance(each.value, str):
                self.asks_directly |= bool(
                    MODEL_ADDRESS.search(each.value.encode(errors="replace"))
                )
        return called


def entry_points(files: Sequence[SourceFile]) -> list[DefinedName]:
    """Web applications and scripts, and the graphs and functions that nothing else here uses."""
    definitions: list[DefinedName] = []
    for file in files:
        definitions += _definitions_in(file)
    users: defaultdict[str, list[DefinedName]] = defaultdict(list)
    for definition in definitions:
        for name in definition.mentions:
            users[name].append(definition)

    def users_of(used: DefinedName) -> list[DefinedName]:
        found = users[used.name.rpartition(".")[2]]
        return [each for each in found if each is not used and _can_see(each.file, used.file)]

    pending = [each for each in definitions if each.asks_directly or each.kind == "graph"]
    asking = set(pending)
    while pending:
        new = set(users_of(pending.pop())) - asking
        asking |= new
        pending += new

    def is_an_entry(definition: DefinedName) -> bool:
        if definition.kind in ("web", "script"):
            return True
        if definition.kind == "other" or definition not in asking:
            return False
        # A script stands for its `main`, but a function with an input is worth an audit of its own.
        has_an_input = definition.kind == "graph" or bool(definition.parameters)
        return all(has_an_input and _is_only_a_runner(user) for user in users_of(definition))

    return list(filter(is_an_entry, definitions))


def _is_only_a_runner(user: DefinedName) -> bool:
    return user.kind == "script" or (user.kind == "function" and not user.parameters)


def _can_see(user: SourceFile, home: SourceFile) -> bool:
    """A package's `__init__.py` may pass a name on."""
    passing = (each for each in user.imports if each.path.stem == "__init__")
    return user is home or home in user.imports or any(home in each.imports for each in passing)


def _definitions_in(file: SourceFile) -> list[DefinedName]:
    try:
        with warnings.catch_warnings(action="ignore"):
            module = ast.parse(file.source)
    except (SyntaxError, ValueError, RecursionError):
        return []
    found: dict[str, DefinedName] = {}

    def named(name: str) -> DefinedName:
        return found.setdefault(name, DefinedName(file, name))

    for statement in module.body:
        match statement:
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                _read_function(named(statement.name), statement, module)
                # A decorator such as `@app.post` or `@tool` hands it to something else.
                for owner in filter(found.get, map(_first_name, statement.decorator_list)):
                    named(owner).mentions.add(statement.name)
            case ast.ClassDef():
                for method in _methods(statement):
                    _read_function(
                        named(f"{statement.name}.{method.name}"), method, module, is_method=True
                    )
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(
                ast.Name(name), _, ast.expr() as value
            ):
                _read_variable(named(name), value, module)
            case ast.Expr(value) if _first_name(value) in found and not _is_asking(value, file):
                named(_first_name(value)).add(value)  # as in `builder.add_node(research)`
            case ast.If(test) if _SCRIPT in ast.unparse(test):
                named(_SCRIPT).add(statement)
                named(_SCRIPT).kind = "script"
    if file.path.stem == _SCRIPT or any(_asks_as_it_runs(each, file) for each in module.body):
        named(_SCRIPT).kind = "script"
    return list(found.values())


def _read_function(
    definition: DefinedName, node: _Function, module: ast.Module, *, is_method: bool = False
) -> None:
    called = definition.add(node)
    definition.mentions.discard(node.name)
    positional = [*node.args.posonlyargs, *node.args.args]
    needed = positional[int(is_method) : len(positional) - len(node.args.defaults)]
    keywords = zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True)
    needed += (each for each, default in keywords if default is None)
    definition.parameters = [each.arg for each in needed]
    is_plain = not is_method and not needed
    if node.name.startswith("_"):
        return
    if is_plain and called & _WEB:
        definition.kind = "web"
    elif is_plain and _returns_a_graph(node, definition.file):
        definition.kind, definition.graph_input = "graph", _input_of_graph(module)
    else:
        definition.kind = "function"


def _read_variable(definition: DefinedName, value: ast.expr, module: ast.Module) -> None:
    definition.add(value)
    if isinstance(value, ast.Call) and _last_name(value.func) in _WEB:
        definition.kind = "web"
    elif _is_a_graph(value, definition.file):
        definition.kind, definition.graph_input = "graph", _input_of_graph(module)


def _is_a_graph(value: ast.AST | None, file: SourceFile) -> bool:
    is_built = isinstance(value, ast.Call) and _last_name(value.func) in _GRAPH
    return is_built and _first_name(value) != "re" and b"lang" in file.source


def _returns_a_graph(function: _Function, file: SourceFile) -> bool:
    return any(
        isinstance(each, ast.Return) and _is_a_graph(each.value, file) for each in function.body
    )


def _input_of_graph(module: ast.AST) -> dict[str, Any]:
    """Made from the fields of its state, if the class of that is in the same file."""
    nodes = list(ast.walk(module))
    calls = (each for each in nodes if isinstance(each, ast.Call) and each.args)
    states = {_last_name(call.args[0]) for call in calls if _last_name(call.func) == "StateGraph"}
    for each in nodes:
        if isinstance(each, ast.ClassDef) and each.name in states:
            fields = [_last_name(s.target) for s in each.body if isinstance(s, ast.AnnAssign)]
            if fields and "MessagesState" not in map(_last_name, each.bases):
                return graph_input(fields)
    return graph_input(["messages"])


def _methods(node: ast.ClassDef) -> Iterator[_Function]:
    return (each for each in node.body if isinstance(each, _Function))


def _is_asking(node: ast.AST, file: SourceFile) -> bool:
    if not isinstance(node, ast.Call):
        return False
    name = _last_name(node.func)
    owner = _last_name(node.func.value) if isinstance(node.func, ast.Attribute) else ""
    if _ASKING.fullmatch(name) or _ASKING.fullmatch(f"{owner}.{name}"):
        return True
    is_a_library_call = file.uses_a_model_library and owner not in sys.stdlib_module_names
    return is_a_library_call and bool(_PERHAPS_ASKING.fullmatch(name))


def _asks_as_it_runs(statement: ast.stmt, file: SourceFile) -> bool:
    """Whether it belongs to a script that has no test of `__name__`."""
    is_run = isinstance(statement, ast.Expr | ast.Assign | ast.For | ast.While | ast.With)
    return is_run and any(_is_asking(each, file) for each in ast.walk(statement))


def _last_name(node: ast.AST) -> str:
    if isinstance(node, ast.Attribute):
        return node.attr
    return node.id if isinstance(node, ast.Name) else ""


def _first_name(node: ast.AST | None) -> str:
    while isinstance(node, ast.Call | ast.Attribute):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else ""
