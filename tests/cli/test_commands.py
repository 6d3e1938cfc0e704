"""The command line's frame, `llmfault faults`, and the syntax of a fault."""

import subprocess
import sys
from argparse import ArgumentTypeError
from importlib.metadata import version

import pytest

from pytest_llmfault import faults
from pytest_llmfault._cli import main
from pytest_llmfault._cli.arguments import parse_fault
from pytest_llmfault._model.catalogue import KINDS, plain_faults


def listed(text):
    entries = (line for line in text.splitlines() if line.startswith("  ") and line[2] != " ")
    return [line.split()[0].partition("(")[0] for line in entries]


def test_faults_lists_every_kind_once(capsys):
    assert main(["faults"]) == 0
    output = capsys.readouterr().out
    assert sorted(listed(output)) == sorted(KINDS)
    assert "stream_cut(after=1)" in output
    assert "\x1b" not in output


def test_faults_takes_kinds_and_severities(capsys):
    assert main(["faults", "permanent", "latency"]) == 0
    permanent = [fault.kind for fault in plain_faults() if fault.severity == "permanent"]
    assert listed(capsys.readouterr().out) == [*permanent, "latency"]


def test_faults_suggests_the_nearest_name(capsys):
    assert main(["faults", "permanant"]) == 2
    assert "Did you mean 'permanent'?" in capsys.readouterr().err


@pytest.mark.parametrize(("no_color", "coloured"), [("", True), ("1", False)])
def test_a_terminal_gets_colour_unless_it_declines(capsys, monkeypatch, no_color, coloured):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("NO_COLOR", no_color)
    main(["faults"])
    assert ("\x1b[" in capsys.readouterr().out) == coloured


def test_no_command_shows_the_help(capsys):
    assert main([]) == 2
    assert "List the kinds of fault." in capsys.readouterr().err


def test_an_unknown_command_suggests_the_nearest(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["server"])
    assert "Did you mean 'serve'?" in capsys.readouterr().err


def test_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"llmfault {version('pytest-llmfault')}\n"


def test_the_module_runs_and_loads_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "pytest_llmfault", "faults"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "rate_limit" in done.stdout
    assert "pytest_llmfault._cli" in loaded
    assert loaded.isdisjoint({"asyncio", "h11", "hypothesis", "pytest", "yaml"})


def test_a_reader_that_leaves_causes_no_traceback():
    command = [sys.executable, "-m", "pytest_llmfault", "faults"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""


def test_every_fault_is_read_from_its_name_and_its_repr():
    for fault in plain_faults():
        assert parse_fault(fault.kind) == parse_fault(repr(fault)) == fault


@pytest.mark.parametrize(
    "fault",
    [
        faults.rate_limit(retry_after=1.5, times=None),
        faults.latency(2, times=3),
        faults.http(418, body={"error": ["(", None]}, headers={"x": "faults.y"}),
    ],
    ids=repr,
)
def test_arguments_are_read(fault):
    assert parse_fault(repr(fault)) == fault
    assert parse_fault(f" {fault!r} ".replace("faults.", "", 1)) == fault


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("ratelimit", "Did you mean 'rate_limit'?"),
        ("ratelimit(times=2)", "Did you mean 'rate_limit'?"),
        ("rate_limit(retry=2)", "Did you mean 'retry_after'?"),
        ("rate_limit(times=0)", "times=0 must be 1 or more"),
        ("latency", "needs an argument"),
        ("latency()", "it is faults.latency(seconds, *, times=1)"),
        ("latency('1')", "must be a number of seconds"),
        ("latency(1", "Cannot read"),
        ("latency(1 + 1)", "literal arguments"),
        ("latency(print('ran'))", "literal arguments"),
        ("hang().kind", "Cannot read"),
        ("hang(), hang()", "Write one fault"),
        ("print('ran')", "Unknown fault"),
        ("", "Unknown fault"),
    ],
)
def test_anything_else_is_refused_and_not_run(capsys, text, phrase):
    with pytest.raises(ArgumentTypeError) as raised:
        parse_fault(text)
    assert phrase in str(raised.value)
    assert capsys.readouterr().out == ""
