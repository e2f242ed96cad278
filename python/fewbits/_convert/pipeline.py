"""The folder of a diffusers pipeline, which has a model in each of some of its subfolders."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path

from fewbits import _selection
from fewbits._convert import decoded, destination
from fewbits._convert.conversion import Conversion, Request
from fewbits._convert.source import PIPELINE_INDEX, Source, is_companion
from fewbits._files.text import read_json

# The denoisers and the text encoders. The others are small, and a VAE is made of convolutions.
_QUANTIZED = ("transformer", "unet", "text_encoder", "prior")


class Pipeline:
    """Making one refuses all that can be known to fail without reading the weights."""

    def __init__(self, folder: Path, request: Request) -> None:
        self._folder = folder
        index = read_json(str(folder / PIPELINE_INDEX))
        self._components = [path for path in sorted(folder.iterdir()) if path.name in index]
        sources = {}
        for path in self._components:
            if path.name.startswith(_QUANTIZED) and path.is_dir():
                source = Source(str(path))
                sources[path.name] = decoded.as_floats(source) or source
        if not sources:
            raise ValueError(f"{folder} has none of the folders {', '.join(_QUANTIZED)}")
        names = [name for source in sources.values() for name in source.tensors]
        if (pattern := _selection.unmatched(request.skip, names)) is not None:
            raise ValueError(f"--skip {pattern!r} matches no tensor; `fewbits inspect` lists them")
        self.conversions = {}
        for name, source in sources.items():
            skip = [p for p in request.skip if _selection.unmatched([p], source.tensors) is None]
            own = dataclasses.replace(request, skip=skip, is_for_diffusers=True)
            self.conversions[name] = Conversion(source, own)

    @contextlib.contextmanager
    def writing(self, name: str, replace: bool) -> Iterator[Path]:
        """A folder with all but the converted models, which then becomes the destination."""
        with destination.staged(
            name, [self._folder, *self._folder.rglob("*")], False, replace
        ) as new:
            copier = destination.Writer(new, 0, "")
            for path in sorted(self._folder.iterdir()):
                is_kept = path in self._components or (is_companion(path) and not path.is_dir())
                if is_kept and path.name not in self.conversions:
                    copier.copy(path)
            yield new
