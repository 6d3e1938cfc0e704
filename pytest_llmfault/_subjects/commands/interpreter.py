"""Does in a fork what a new interpreter does as it starts a program, and as it exits."""

import atexit
import builtins
import ctypes
import gc
import logging
import os
import runpy
import signal
import sys
import sysconfig
import threading
import warnings
import weakref
import zipfile
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from types import ModuleType, TracebackType
from typing import Any, NamedTuple

from pytest_llmfault._clock import Aborted, private
from pytest_llmfault._model.errors import Crashed
from pytest_llmfault._model.owners import Owners
from pytest_llmfault._provider import execution
from pytest_llmfault._subjects.commands.command_lines import PythonLine
from pytest_llmfault._workspace import every_file_object, flush

__tracebackhide__ = True

_CANNOT_OPEN = 2  # Python's status for a script that is not there


class ProgramExit(NamedTuple):
    status: int  # negative for a signal
    error: BaseException | None  # what ended the main thread, which may be `SystemExit`


def argv_for(line: PythonLine) -> list[str]:
    first = {"script": line.target, "module": "-m", "code": "-c"}[line.kind]
    return [first, *line.arguments]


def path_for(line: PythonLine) -> list[str]:
    """`sys.path`, without the folders that have been put before the standard library since."""
    standard = os.path.dirname(sysconfig.get_path("stdlib"))
    first = next((i for i, entry in enumerate(sys.path) if os.path.dirname(entry) == standard), 0)
    given = [
        os.path.abspath(each) for each in os.getenv("PYTHONPATH", "").split(os.pathsep) if each
    ]
    path = [*given, *sys.path[first:]]
    if is_package(line):
        return [os.path.abspath(line.target), *path]
    if line.has_option("-P") or os.getenv("PYTHONSAFEPATH"):
        return path
    if line.kind == "script":
        return [os.path.dirname(os.path.realpath(line.target)), *path]
    return [os.getcwd() if line.kind == "module" else "", *path]


def is_package(line: PythonLine) -> bool:
    """Whether the script is a folder or an archive, which has a `__main__` module."""
    return line.kind == "script" and (os.path.isdir(line.target) or zipfile.is_zipfile(line.target))


def users_modules(owners: Owners) -> list[str]:
    """The loaded modules of the user's own. An extension is left out, since it loads only once."""
    found = []
    for name, module in list(sys.modules.items()):
        names = vars(module) if type(module) is ModuleType else {}
        file = names.get("__file__")
        if file is None and "__path__" in names:  # a namespace package
            with suppress(Exception):
                file = os.path.join(next(iter(names["__path__"])), "__init__.py")
        if isinstance(file, str) and file.endswith(".py") and owners.of(file).is_the_users:
            found.append(name)
    return found


def start(line: PythonLine) -> None:
    """Takes back what this process has set for itself, and sets what the command line says."""
    sys.argv = argv_for(line)
    sys.dont_write_bytecode |= line.has_option("-B")
    sys.excepthook, sys.unraisablehook = sys.__excepthook__, sys.__unraisablehook__
    threading.excepthook = threading.__excepthook__
    # pytest's finder would rewrite the assertions of the modules that it takes for tests.
    sys.meta_path = [f for f in sys.meta_path if not type(f).__module__.startswith("_pytest")]
    _reset_warnings([value for option, value in line.options if option == "-W"])
    private(atexit, "_clear")()
    atexit.register(logging.shutdown)
    # The parent's finalizers would remove its temporary folders.
    private(weakref.finalize, "_registry").clear()
    weakref.finalize._registered_with_atexit = False  # type: ignore[attr-defined]
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main)["__builtins__"] = builtins


def _reset_warnings(options: list[str]) -> None:
    """Keeps the filters that hide a warning, since an import that is not repeated may set them."""
    hiding = [each for each in warnings.filters if each[0] == "ignore"]
    warnings.resetwarnings()
    warnings.filters.extend(hiding)  # type: ignore[attr-defined]
    for category in DeprecationWarning, PendingDeprecationWarning, ImportWarning, ResourceWarning:
        warnings.simplefilter("ignore", category, append=True)
    warnings.filterwarnings("default", category=DeprecationWarning, module="__main__")
    from_environment = filter(None, os.getenv("PYTHONWARNINGS", "").split(","))
    private(warnings, "_processoptions")([*from_environment, *options])

    def show(warning: warnings.WarningMessage) -> None:
        place = warning.filename, warning.lineno, warning.line
        sys.stderr.write(warnings.formatwarning(warning.message, warning.category, *place))

    vars(warnings)["_showwarnmsg_impl"] = show  # pytest has replaced it, to collect warnings.


def run(line: PythonLine) -> ProgramExit:
    """Runs the program to its end: its main code, then its threads, then its exit handlers."""
    try:
        ending = _run_main(line)
        try:
            _wait_for_threads()
        except KeyboardInterrupt as interrupt:
            _print_traceback(interrupt)
        private(atexit, "_run_exitfuncs")()
    except (Aborted, Crashed) as stop:  # The simulation has stopped it, as a kill would.
        return ProgramExit(-signal.SIGKILL, stop)
    return ending


def _run_main(line: PythonLine) -> ProgramExit:
    names = vars(sys.modules["__main__"])
    try:
        if line.kind == "code":
            exec(compile(line.target, "<string>", "exec", dont_inherit=True), names)
        elif line.kind == "module":
            private(runpy, "_run_module_as_main")(line.target)
        elif is_package(line):
            private(runpy, "_run_module_as_main")("__main__", alter_argv=False)
        elif not os.path.isfile(line.target):
            print(f"{sys.executable}: can't open file {line.target!r}", file=sys.stderr)
            return ProgramExit(_CANNOT_OPEN, None)
        else:
            loader = SourceFileLoader("__main__", path := os.path.abspath(line.target))
            names.update(__file__=path, __loader__=loader, __cached__=None)
            exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), names)
    except (Aborted, Crashed):
        raise
    except SystemExit as error:
        return ProgramExit(_status_for(error.code), error)
    except BaseException as error:
        _print_traceback(error)
        return ProgramExit(-signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1, error)
    return ProgramExit(0, None)


def _status_for(code: object) -> int:
    if code is None or isinstance(code, int):
        return (code or 0) & 0xFF
    print(code, file=sys.stderr)
    return 1


def _print_traceback(error: BaseException) -> None:
    start: TracebackType | None = error.__traceback__
    while start and start.tb_frame.f_globals is globals():
        start = start.tb_next
    execution.spare_thread()  # A hook that highlights source may take longer than the program did.
    with suppress(Exception, SystemExit):
        sys.excepthook(type(error), error.with_traceback(start), start)


def _wait_for_threads() -> None:
    """Python's own way to do this waits in real time, on locks that the clock does not know."""
    for stop_pools in reversed(private(threading, "_threading_atexits")):
        stop_pools()
    me = threading.current_thread()
    while waited := [t for t in threading.enumerate() if t is not me and _holds_up_exit(t)]:
        waited[0].join()


def _holds_up_exit(thread: threading.Thread) -> bool:
    return not thread.daemon and thread.is_alive()


def finalize() -> None:
    """Writes out what the program has left in the buffers of its files, and of the C library."""
    flush([sys.stdout, sys.stderr, *every_file_object()])
    main: Any = sys.modules.get("__main__")
    for name in [name for name in getattr(main, "__dict__", ()) if name != "__builtins__"]:
        delattr(main, name)  # An archive, for one, is completed as it is dropped.
    gc.collect()
    flush([sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__])
    ctypes.CDLL(None).fflush(None)
