"""The `fewbits` command.

Each module here without a leading underscore is a subcommand. Its docstring is its help, and it
has `add_arguments(parser)` and `run(options)`, which returns the exit status.
"""

from __future__ import annotations

import argparse
import io
import os
import sys
from collections.abc import Sequence

import fewbits
from fewbits._cli._plugins import add_subcommands
from fewbits._errors import printable

_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="fewbits", description="4- and 8-bit neural networks.")
    parser.add_argument("--version", action="version", version=f"fewbits {fewbits.__version__}")
    add_subcommands(parser, __name__, "command")
    options = parser.parse_args(arguments)
    command = options.command_module
    if getattr(command, "RUNS_USER_CODE", False):  # whose errors keep their tracebacks
        return int(command.run(options))
    if isinstance(sys.stdout, io.TextIOWrapper):  # a tensor's name may be in any script
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = int(command.run(options))
        sys.stdout.flush()
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (fewbits.FewbitsError, OSError, ValueError, MemoryError) as error:
        lines = f"fewbits {options.command}: {str(error) or type(error).__name__}".split("\n")
        print(*map(printable, lines), sep="\n", file=sys.stderr)
        return 1
    return status
