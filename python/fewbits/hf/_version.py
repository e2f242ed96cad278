"""Imported first, so that an older transformers is named instead of a module that it lacks."""

import transformers
from packaging.version import Version

OLDEST = "5.20"

if Version(transformers.__version__).release < Version(OLDEST).release:
    raise ImportError(
        f"fewbits.hf needs transformers {OLDEST} or later, but this is {transformers.__version__}: "
        "pip install 'fewbits[hf]'",
        name="transformers",
    )
