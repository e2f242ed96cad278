"""`fewbits run` puts this folder on PYTHONPATH, so that Python processes run it as they start."""

import importlib.machinery
import importlib.util
import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _here]

# A process of another environment may have no fewbits.
if importlib.util.find_spec("fewbits") is not None:
    import fewbits.compat._all_formats

    fewbits.compat.install()
    fewbits.compat._all_formats.install_if_asked()
elif importlib.util.find_spec("bitsandbytes") is not None:
    print(
        f"fewbits run: {sys.executable} has no fewbits, so it keeps bitsandbytes", file=sys.stderr
    )

_hidden = importlib.machinery.PathFinder.find_spec("sitecustomize")
if _hidden is not None and _hidden.loader is not None:
    sys.modules["sitecustomize"] = importlib.util.module_from_spec(_hidden)
    _hidden.loader.exec_module(sys.modules["sitecustomize"])
