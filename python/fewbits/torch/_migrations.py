"""Opens what earlier releases stored from PyTorch: pickles, state_dicts and exported programs."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from fewbits._dtypes import FLOAT32
from fewbits._files.models import INPUT_SCALE
from fewbits._formats.layout import NESTED_BLOCKSIZE, Layout
from fewbits.torch import _checkpoint, _functions, _operators, _parts, _surgery
from fewbits.torch._bitsandbytes import parametrization
from fewbits.torch._bitsandbytes.facade import Facade
from fewbits.torch._parts import Conversion, WeightParts
from fewbits.torch._subclass import QuantizedWeight, as_parameter, wrap

# Pickled layers whose weight was raw codes.


class Scales:
    """All of such a weight but its codes."""

    parts: tuple[Tensor, ...]
    layout: str

    def _pack(self, codes: Tensor) -> WeightParts:
        return WeightParts((codes, *self.parts), self.layout)

    def _map(self, convert: Conversion) -> Scales:
        twin = Scales()
        twin.parts, twin.layout = tuple(map(convert, self.parts)), self.layout
        return twin


def update_layer(layer: Any) -> None:
    """For one of our layers, once it has been unpickled."""
    own = vars(layer)
    if isinstance(layer, Facade) or "_remembered" not in own:
        return
    codes, remembered = layer._parameters["weight"], own.pop("_remembered")
    stored = (getattr(codes, "quant_state", None) or remembered)._pack(codes)
    for hooks, old in ((layer._forward_pre_hooks, _scaled), (layer._forward_hooks, _scale_rows)):
        for key, hook in list(hooks.items()):
            if hook is old:
                del hooks[key]
            elif getattr(hook, "func", None) is old:
                own["embed_scale"] = hook.args[0]  # where PEFT looks for it
    # Tied layers have the same codes, and an embedding knows the dtype that they are read in.
    weight = vars(codes).get("_updated")
    if weight is None:
        weight = wrap(stored, stored.dtype, False, layer._buffers.pop(INPUT_SCALE, None))
        vars(codes)["_updated"] = as_parameter(weight)
    if "dtype" in own:
        weight.data = weight.to(own.pop("dtype"))
    layer._parameters["weight"] = weight


def _scaled(layer: Any, inputs: tuple[Tensor, ...]) -> Tensor:
    factors: Tensor = layer._buffers[INPUT_SCALE]
    return (inputs[0] * factors).to(inputs[0].dtype)


def _scale_rows(factor: float, module: nn.Module, inputs: object, rows: Tensor) -> Tensor:
    return rows * torch.tensor(factor, dtype=rows.dtype)


def _forward_of_experts(module: Any, *arguments: Any, **named: Any) -> Any:
    return type(module).forward(module, *arguments, **named)


# State_dicts with codes for layers that are floats now.


def accept_codes(layer: Any) -> None:
    """Lets a layer of floats load a quantized weight."""
    refuse_codes(layer)
    layer._register_load_state_dict_pre_hook(_decode_entries, with_module=True)


def refuse_codes(layer: Any) -> None:
    hooks = layer._load_state_dict_pre_hooks
    for key in [key for key, each in hooks.items() if getattr(each, "hook", 0) is _decode_entries]:
        del hooks[key]


def _decode_entries(layer: Any, state: dict[str, Any], prefix: str, *_: object) -> None:
    name = prefix + "weight"
    if name not in state or isinstance(layer.weight, QuantizedWeight):
        return
    weight, used = _checkpoint.read(state, name)
    if weight is not None:
        values = _functions.dequantize(weight, layer.weight.dtype)
        for key in used:
            state.pop(key, None)
        state[name] = values if isinstance(layer, nn.Linear) else values.t().contiguous()


# The operators of exported programs whose weights were bitsandbytes'.

_OLD_WEIGHT = (
    "Tensor codes, Tensor scales, Tensor? nested_scales, Tensor? nested_table, "
    "Tensor? nested_offset, str format, SymInt[] shape, SymInt blocksize"
)
_OLD_PRODUCT = f"Tensor x, Tensor? bias, float threshold, bool backward, {_OLD_WEIGHT}"


@functools.lru_cache(1024)
def _old_layout(format: str, shape: tuple[int, ...], blocksize: int, nested: bool) -> str:
    return Layout(format, shape, FLOAT32, blocksize, NESTED_BLOCKSIZE * nested).to_text()


def _old_weight(fields: Sequence[Any]) -> tuple[list[Tensor], str]:
    *tensors, format, shape, blocksize = fields
    parts = [tensor for tensor in tensors if tensor is not None]
    return parts, _old_layout(format, tuple(map(int, shape)), int(blocksize), len(parts) > 2)


def _old_multiply(x: Tensor, bias: Any, threshold: float, backward: bool, *fields: Any) -> Any:
    return _operators.matmul(x, *_old_weight(fields), bias, None, threshold, backward, False)


def _old_dequantize(dtype: torch.dtype, *fields: Any) -> Any:
    return torch.ops.fewbits.decode(*_old_weight(fields), dtype)


def _old_embedding(indices: Tensor, dtype: torch.dtype, *fields: Any) -> Any:
    return torch.ops.fewbits.decode_rows(indices, *_old_weight(fields), dtype)


def install() -> None:
    _operators.composite("multiply", _OLD_PRODUCT, _old_multiply)
    _operators.composite("product", _OLD_PRODUCT, _old_multiply)
    _operators.composite("dequantize", f"ScalarType dtype, {_OLD_WEIGHT}", _old_dequantize)
    embedding = f"Tensor indices, ScalarType dtype, {_OLD_WEIGHT}"
    _operators.composite("embedding", embedding, _old_embedding)
    # The names that pickles hold.
    vars(_parts).update(Scales=Scales)
    vars(_surgery).update(_scaled=_scaled, _decode_entries=_decode_entries)
    gone: dict[str, dict[str, Any]] = {
        "fewbits.hf._experts": {"_forward": _forward_of_experts},
        "fewbits.hf._packed": {"_scale": _scale_rows},
        "fewbits.torch._parametrize": {
            "Decoder": parametrization.Decoder,
            "_Chain": parametrization.Chain,
            "_mark_call": parametrization.mark_call,
            "_save": parametrization.save,
            "_load": parametrization.load,
        },
    }
    for name, contents in gone.items():
        sys.modules[name] = module = ModuleType(name)
        vars(module).update(contents)
