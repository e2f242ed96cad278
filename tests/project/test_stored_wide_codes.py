"""Codes that were stored in 4 or 8 bits still open. tests/stored/wide_codes/make.py wrote them."""

import pathlib
import pickle

import fewbits as fb
import numpy as np
from fewbits._formats.layout import Layout
from fewbits._formats.widening import wide_layout
from format_cases import random_weight
from reference import assert_same_bits

STORED = pathlib.Path(__file__).parents[1] / "stored" / "wide_codes"
DECODED = dict(np.load(STORED / "decoded.npz"))


def test_files_and_pickles():
    pickled = pickle.loads((STORED / "weights.pickle").read_bytes())
    for weights in fb.load(STORED / "weights.safetensors"), pickled:
        assert weights.keys() == DECODED.keys()
        for name, q in weights.items():
            assert_same_bits(fb.dequantize(q), DECODED[name])
            assert q._layout == wide_layout(Layout(name, q.shape, q.dtype))


def test_layers_and_their_state(torch, ft, unpickle):
    pickled = unpickle("layers.pt")
    narrow = {name: ft.QuantizedLinear(random_weight(name, (2, 256))) for name in pickled}
    loaded = torch.nn.ModuleDict(narrow)
    loaded.load_state_dict(torch.load(STORED / "layers_state.pt"))
    for layers in pickled, loaded:
        for name, layer in layers.items():
            assert_same_bits(layer.weight.dequantize().numpy(), DECODED[name])
