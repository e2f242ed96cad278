"""Runs programs written for bitsandbytes on fewbits.

import fewbits.compat

fewbits.compat.install()  # before transformers and peft are imported
"""

from __future__ import annotations

import sys

from fewbits._errors import FewbitsError
from fewbits.compat import _finder, _transformers

__all__ = ["install"]

# These settle whether bitsandbytes exists while they are being imported.
_DECIDE_ON_IMPORT = ("peft", "transformers.integrations.bitsandbytes", "diffusers")


def install() -> None:
    """Makes `import bitsandbytes` give fewbits, in this process, even if the real one is present.

    It imports nothing itself, and may be called again.

    Raises:
        FewbitsError: It is too late: the real bitsandbytes is in use, or a library has already
            found that there is none.

    Examples:
        >>> fb.compat.install()
        >>> import bitsandbytes
        >>> bitsandbytes.nn.Linear4bit is fb.torch.Linear4bit
        True
    """
    if _finder.is_installed():
        return
    early = [_finder.NAME]
    if not _finder.real_one_exists():
        early += _DECIDE_ON_IMPORT
    for name in early:
        if sys.modules.get(name) is not None:
            raise FewbitsError(
                f"fewbits.compat.install() came too late: {name} is already imported. Call it at "
                "the top of the program, or start the program with `fewbits run`"
            )
    sys.modules.pop(_finder.NAME, None)
    sys.meta_path.insert(0, _finder.FINDER)
    _transformers.install()
    # transformers may have asked, but has not yet acted on the answer.
    utilities = sys.modules.get("transformers.utils.import_utils")
    asked = getattr(utilities, "is_bitsandbytes_available", None)
    getattr(asked, "cache_clear", lambda: None)()
