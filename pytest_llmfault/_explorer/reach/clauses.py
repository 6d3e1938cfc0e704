"""The `except` and `finally` clauses that guard a line, and whether each was seen to run."""

import ast
import linecache
import re
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from pytest_llmfault._explorer.reach.functions import (
    Functions,
    Scope,
    last_name,
    lines_of,
    scope_at,
)
from pytest_llmfault._model.code import Site

_FINALLY = re.compile(r"\s*finally\b")


class Clause(NamedTuple):
    """An `except` clause of a `try` statement, or its `finally`."""

    file: str
    statement: ast.Try | ast.TryStar
    handler: ast.ExceptHandler | None = None  # None for the `finally`

    @property
    def line(self) -> int:
        if self.handler:
            return self.handler.lineno
        # The syntax tree has no place for the word `finally`.
        first = self.statement.finalbody[0].lineno
        above = range(first, self.statement.lineno, -1)
        return next((n for n in above if _FINALLY.match(linecache.getline(self.file, n))), first)

    @property
    def text(self) -> str:
        if self.handler is None:
            return "finally"
        keyword = "except*" if isinstance(self.statement, ast.TryStar) else "except"
        return f"{keyword} {ast.unparse(self.handler.type)}" if self.handler.type else keyword

    def raises_again_unseen(self, classes: Iterable[str]) -> bool:
        """Whether it is `except E: raise` on one line, for a class such as "builtins.KeyError".

        To the recorder, that looks the same as a clause that did not match.
        """
        if self.handler is None or self.handler.end_lineno != self.handler.lineno:
            return False
        if not isinstance(self.handler.body[-1], ast.Raise):
            return False
        if (written := self.handler.type) is None:
            return True
        names = {*map(last_name, written.elts if isinstance(written, ast.Tuple) else [written])}
        return any(each.rpartition(".")[2] in names for each in classes)


def clauses_of(file: str, statement: ast.Try | ast.TryStar) -> list[Clause]:
    clauses = [Clause(file, statement, handler) for handler in statement.handlers]
    return [*clauses, Clause(file, statement)] if statement.finalbody else clauses


def guarding(function: Scope, line: int, functions: Functions) -> Iterator[Clause]:
    """The clauses that an exception at this line can come to before it leaves the function."""
    yield from _enclosing(function, line)
    for node in function.withs:
        if line in lines_of(node.body):
            for item in node.items:
                if isinstance(item.context_expr, ast.Call):
                    for manager in functions.meant_by(item.context_expr.func, function):
                        yield from _around_yields(manager)


def _around_yields(manager: Scope) -> Iterator[Clause]:
    """A context manager that is a generator gets the exception at its `yield`."""
    for node in manager.nodes:
        if isinstance(node, ast.Yield):
            yield from _enclosing(manager, node.lineno)


def _enclosing(function: Scope, line: int) -> Iterator[Clause]:
    for node in function.tries:
        if line in lines_of(node.body):
            yield from clauses_of(function.file, node)
        elif node.finalbody and node.lineno < line < node.finalbody[0].lineno:
            yield Clause(function.file, node)  # The line is in an `except` or in the `else`.


def clause_at(site: Site, *, is_finally: bool) -> Clause | None:
    """The clause that the recorder means. It gives a `finally` by the first line that ran in it."""
    function = scope_at(site)
    tries = function.tries if function else []
    for statement in sorted(tries, key=lambda node: node.lineno, reverse=True):
        if is_finally and site.line in lines_of(statement.finalbody):
            return Clause(site.file, statement)
        for handler in statement.handlers:
            if not is_finally and handler.lineno == site.line:
                return Clause(site.file, statement, handler)
    return None


def was_reached(
    clause: Clause, entered: Collection[Clause], lines: Collection[tuple[str, int]]
) -> bool:
    """`entered` holds those that an exception was seen to enter, and `lines` all that ran."""
    if clause in entered:
        return True
    if clause.handler is None:
        # It also runs when all is well, so it counts only after an exception.
        excepts = (each for each in clauses_of(clause.file, clause.statement) if each.handler)
        return any(was_reached(each, entered, lines) for each in excepts)
    # The clause's own lines run for every exception that is only compared with it.
    written = clause.handler.type
    head_ends = (written.end_lineno if written else None) or clause.handler.lineno
    body = lines_of(clause.handler.body)
    return any((clause.file, line) in lines for line in body if line > head_ends)
