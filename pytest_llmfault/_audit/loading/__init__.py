"""Turns what the user has named into a program. Each kind of subject has a module here."""

from pytest_llmfault._audit.loading import search_path
from pytest_llmfault._audit.loading.commands import load_command
from pytest_llmfault._audit.loading.functions import load_function, load_method_of_new_object
from pytest_llmfault._audit.loading.modules import import_module, object_named
from pytest_llmfault._audit.loading.named import NamedSubject
from pytest_llmfault._audit.loading.web import load_web
from pytest_llmfault._subjects.interfaces import interface_of
from pytest_llmfault._subjects.program import Program
from pytest_llmfault._subjects.web.application import WebApplication


def load(named: NamedSubject) -> Program:
    """Imports the subject if that is still to do, and returns a new program for it."""
    if named.command:
        return load_command(named)
    program = _load_object(named)
    if named.server_port is not None:
        program.ask_through_server(named.server_port)
    return program


def _load_object(named: NamedSubject) -> Program:
    search_path.add_folders_for(named)
    import_module(named.module, is_subject=True)
    if not named.has_request and (method := load_method_of_new_object(named)):
        return method
    found = object_named(named.path, "factory")
    if isinstance(found, WebApplication):  # what `apps.http` has returned
        return load_web(named)
    if isinstance(found, Program):  # what another function of `apps` has returned
        return found
    if named.has_request or (named.args is None and interface_of(found)):
        return load_web(named)
    return load_function(named)
