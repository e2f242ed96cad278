"""Run a Python program with fewbits standing in for bitsandbytes."""

from __future__ import annotations

import argparse
import os
import runpy
import sys

import fewbits.compat

RUNS_USER_CODE = True

_USAGE_ERROR = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] (script | -m module) [argument ...]"
    parser.add_argument("-m", dest="is_module", action="store_true", help="as in python -m")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="a script, then its arguments")


def run(options: argparse.Namespace) -> int:
    program = options.program[1:] if options.program[:1] == ["--"] else options.program
    if not program or not (options.is_module or os.path.exists(program[0])):
        problem = f"there is no file {program[0]!r}" if program else "name a script, or -m a module"
        print(f"fewbits run: {problem}", file=sys.stderr)
        return _USAGE_ERROR
    fewbits.compat.install()
    # The Python processes that the program starts, such as torchrun's workers, follow suit.
    startup = os.path.join(os.path.dirname(fewbits.compat.__file__), "_startup")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (startup, os.getenv("PYTHONPATH"))))
    sys.argv = program
    if not getattr(sys.flags, "safe_path", sys.flags.isolated):
        script_folder = os.path.dirname(os.path.realpath(program[0]))
        sys.path[0] = os.getcwd() if options.is_module else script_folder
    if options.is_module:
        runpy.run_module(program[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(os.path.abspath(program[0]), run_name="__main__")
    return 0
