"""Wrote this folder, with fewbits at 23a180e, which held every code in 4 or 8 bits.

It says what the files hold. Never write them again: add new ones beside them.
"""

import os
import pathlib
import pickle

import fewbits as fb
import fewbits.torch as ft
import numpy as np
import torch
from fewbits._formats.layout import Layout
from fewbits._formats.samples import random_parts
from fewbits._tensor import from_parts

os.chdir(pathlib.Path(__file__).parent)
names = ("int2", "int3", "uint3", "uint5", "uint6", "q5_0", "q5_1", "q2_k", "q3_k", "q5_k", "q6_k")
layouts = {name: Layout(name, (2, 256), np.dtype(np.float32)) for name in names}
weights = {name: from_parts(layout, random_parts(layout)) for name, layout in layouts.items()}
fb.save("weights.safetensors", weights)
pathlib.Path("weights.pickle").write_bytes(pickle.dumps(weights))
np.savez("decoded.npz", **{name: fb.dequantize(q) for name, q in weights.items()})
layers = torch.nn.ModuleDict({name: ft.QuantizedLinear(weights[name]) for name in ("q2_k", "q6_k")})
torch.save(layers, "layers.pt")
torch.save(layers.state_dict(), "layers_state.pt")
