"""Run a Python program or a command with fewbits standing in for bitsandbytes."""

from __future__ import annotations

import argparse
import builtins
import importlib.machinery
import os
import pkgutil
import runpy
import shutil
import signal
import subprocess
import sys
import types

import fewbits.compat
from fewbits.compat import _all_formats

RUNS_USER_CODE = True

_USAGE_ERROR = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] [--all-formats] (script | command | -m module) [argument ...]"
    parser.add_argument(
        "--all-formats",
        action="store_true",
        help="also have transformers load GPTQ, AWQ, FP8, GGUF and the like through fewbits",
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="as in python -m")
    parser.add_argument(
        "program",
        nargs=argparse.REMAINDER,
        help="a script, or a command such as accelerate; then its arguments",
    )


def run(options: argparse.Namespace) -> int:
    program = options.program[1:] if options.program[:1] == ["--"] else options.program
    command = _command(program[0]) if program and not options.is_module else None
    if not program or not (options.is_module or command or os.path.exists(program[0])):
        problem = "name a script, a command, or -m a module"
        if program:
            problem = f"there is no file {program[0]!r}, and no such command on the PATH"
        print(f"fewbits run: {problem}", file=sys.stderr)
        return _USAGE_ERROR
    fewbits.compat.install()
    if options.all_formats:
        os.environ[_all_formats.VARIABLE] = "1"
    _all_formats.install_if_asked()
    # The Python processes that the program starts, such as torchrun's workers, follow suit.
    startup = os.path.join(os.path.dirname(fewbits.compat.__file__), "_startup")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (startup, os.getenv("PYTHONPATH"))))
    if command:
        return _become(command, program)
    _run_as_main(program, options.is_module)
    return 0


def _command(name: str) -> str | None:
    """What Python itself could run comes first. A checkout named `trl` is not that."""
    if os.path.isfile(name) or os.path.isfile(os.path.join(name, "__main__.py")):
        return None
    return shutil.which(name)


def _become(command: str, program: list[str]) -> int:
    if sys.platform == "win32":  # where exec would leave the shell to go on at once
        signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is for the command to answer
        return subprocess.call([command, *program[1:]])
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores, and would pass on
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execv(command, program)
    except OSError as error:
        sys.exit(f"fewbits run: cannot start {command!r}: {error.strerror}")


def _run_as_main(program: list[str], is_module: bool) -> None:
    """runpy's public functions take `__main__` away again, while threads and atexit need it."""
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    sys.argv, path = program, os.path.join(os.getcwd(), program[0])
    is_archive = not is_module and pkgutil.get_importer(path) is not None  # a folder or a zip
    if not getattr(sys.flags, "safe_path", sys.flags.isolated):
        del sys.path[0]
        if not is_archive:
            sys.path.insert(
                0, os.getcwd() if is_module else os.path.dirname(os.path.realpath(path))
            )
    if is_archive:
        sys.path.insert(0, path)
    if is_module or is_archive:
        name = program[0] if is_module else "__main__"
        runpy._run_module_as_main(name, is_module)  # type: ignore[attr-defined]
        return
    main.__file__ = path
    if sys.version_info < (3, 15):
        vars(main)["__cached__"] = None
    if path.endswith(".pyc"):
        compiled = importlib.machinery.SourcelessFileLoader("__main__", path)
        main.__loader__ = compiled
        compiled.exec_module(main)
    else:
        loader = importlib.machinery.SourceFileLoader("__main__", path)
        main.__loader__ = loader
        exec(loader.source_to_code(loader.get_data(path), path), vars(main))
