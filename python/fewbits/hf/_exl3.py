"""transformers skips a quant_method that it does not know, and gives a model of random weights."""

from __future__ import annotations

from typing import Any, NoReturn

from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

from fewbits._containers.published import exl3
from fewbits._errors import FormatError


class _Refusal:
    @classmethod
    def from_dict(cls, *_: Any, **__: Any) -> NoReturn:
        raise FormatError(
            "transformers cannot read EXL3 checkpoints by itself: load this one with "
            "fewbits.hf.from_pretrained, or call fewbits.hf.install() first"
        )


_known: dict[str, Any] = AUTO_QUANTIZATION_CONFIG_MAPPING
_known.setdefault(exl3.METHOD, _Refusal)  # exllamav3 may have put its own there
