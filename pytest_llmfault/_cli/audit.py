"""Show what an application does under every fault, and write its policy as a test."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_llmfault._cli import application
from pytest_llmfault._cli.files import check_writable
from pytest_llmfault._cli.outcome import Exit, UsageError
from pytest_llmfault._cli.progress import ProgressLine
from pytest_llmfault._model.errors import HarnessError
from pytest_llmfault._model.project import Project, host_mapping, projects

if TYPE_CHECKING:
    from pytest_llmfault._explore.audit import Audit


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "factory",
        metavar="MODULE:FACTORY",
        help="a function that builds the application and returns ask(prompt), as in app:make_app",
    )
    parser.add_argument(
        "--prompt",
        action="append",
        default=[],
        metavar="TEXT",
        help="ask this, in place of the built-in prompts; repeat it for more",
    )
    parser.add_argument(
        "--reply", metavar="TEXT", help="the healthy reply, if it must have a certain form"
    )
    parser.add_argument(
        "--map-host",
        action="append",
        default=[],
        type=_host,
        metavar="HOST=PROVIDER",
        help="treat a gateway's host, or host:port, as a provider's; repeat it for more",
    )
    parser.add_argument(
        "--ignore", action="append", default=[], metavar="RULE", help="skip a rule; repeatable"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the report there as JSON")
    parser.add_argument("--html", type=Path, metavar="FILE", help="and as a page, with timelines")


@application.seldom_collecting()
def run(arguments: argparse.Namespace) -> Exit:
    from pytest_llmfault import _checks
    from pytest_llmfault._cli.audit_text import audit_lines

    factory = application.checked_name(arguments.factory)
    try:
        _checks.check_rule_ids(arguments.ignore)
    except ValueError as error:
        raise UsageError(f"--ignore: {error}") from None
    files = _files(arguments)
    found = _audit(factory, arguments)
    text = "\n".join(audit_lines(found))
    try:
        _write(found, files)
    finally:
        encoding = sys.stdout.encoding or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding))
    for form in files:
        print(f"Wrote {getattr(arguments, form)}", file=sys.stderr)
    return Exit.FINDINGS if any(case.fails for case in found.cases) else Exit.CLEAN


def _host(text: str) -> tuple[str, str]:
    if (mapping := host_mapping(text)) is None:
        raise argparse.ArgumentTypeError(
            f"{text!r} must read HOST=PROVIDER, as in llm.example.com=openai."
        )
    return mapping


def _files(arguments: argparse.Namespace) -> dict[str, Path]:
    """Absolute, since the application may change the working directory."""
    files = {form: path.resolve() for form in ("json", "html") if (path := vars(arguments)[form])}
    if len(set(files.values())) < len(files):
        raise UsageError("--json and --html name the same file.")
    for form, path in files.items():
        if path.suffix == ".py":
            raise UsageError(f"--{form} needs a file to write, and would overwrite {path.name}.")
        check_writable(path)
    return files


def _audit(factory: str, arguments: argparse.Namespace) -> Audit:
    from pytest_llmfault import LLMFault
    from pytest_llmfault._explore.audit import Unauditable, audit

    hosts = dict(arguments.map_host)
    try:
        # The harness comes first: a module may build clients, or use them, as it is imported.
        with ProgressLine() as progress, application.hushed(), _project(hosts), LLMFault() as llm:
            progress(f"Importing {factory.partition(':')[0]}", 0)
            found = audit(
                llm,
                application.load(factory),
                factory,
                prompts=arguments.prompt,
                replies=[] if arguments.reply is None else [arguments.reply],
                ignore=arguments.ignore,
                progress=progress,
            )
    except Unauditable as error:
        raise application.refusal(*error.lines, with_shape=error.misshapen) from None
    except HarnessError as error:
        raise application.refusal(*str(error).splitlines(), with_shape=False) from None
    needs = [
        f"The tests need `{host} = {name}` under llmfault_hosts in pytest's configuration."
        for host, name in hosts.items()
    ]
    return replace(found, notes=[*needs, *found.notes])


@contextmanager
def _project(hosts: dict[str, str]) -> Iterator[None]:
    projects.append(Project(hosts))
    try:
        yield
    finally:
        projects.pop()


def _write(found: Audit, files: dict[str, Path]) -> None:
    if not files:
        return
    from pytest_llmfault._explore.audit.document import to_document
    from pytest_llmfault._reports.json_text import to_json
    from pytest_llmfault._reports.page import to_html

    document = to_document(found)
    for form, path in files.items():
        try:
            path.write_text((to_json if form == "json" else to_html)(document), encoding="utf-8")
        except OSError as error:
            raise UsageError(f"Cannot write {path}: {error.strerror}.") from None
