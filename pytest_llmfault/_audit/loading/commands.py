"""Loads a subject that is a command."""

from pytest_llmfault._audit.loading.named import NamedSubject
from pytest_llmfault._audit.startup import Unauditable
from pytest_llmfault._subjects.commands.command import Command
from pytest_llmfault._subjects.commands.command_lines import NoSuchCommand


def load_command(named: NamedSubject) -> Command:
    try:
        command = Command(named.command, named.stdin)
        if named.server_port is not None and not command.keeps_real_time:
            command = Command(("env", *named.command), named.stdin)  # That is no Python command.
    except NoSuchCommand as error:
        raise Unauditable(str(error), shows_shape=False) from None
    command.claim_own_package()
    return command
