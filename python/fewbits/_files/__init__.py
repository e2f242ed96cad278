"""Reading and writing checkpoints.

`safetensors_file` knows the format, `folder` finds a model's files, `reader` joins its shards, and
`tensors` turns their keys into quantized tensors and back.
"""

from fewbits._files.tensors import load, read_tensors, save

__all__ = ["load", "read_tensors", "save"]
