"""`fewbits run --all-formats`: calls `fewbits.hf.install` once the program imports transformers.

No sooner, since a program may first set variables that PyTorch and the Hub read on import.
"""

from __future__ import annotations

import importlib
import os

from fewbits import _patches

VARIABLE = "_FEWBITS_ALL_FORMATS"  # by which the program's own processes follow suit


def install_if_asked() -> None:
    if os.environ.get(VARIABLE):
        _patches.when_imported(
            "transformers", lambda _: importlib.import_module("fewbits.hf._takeover").install()
        )
