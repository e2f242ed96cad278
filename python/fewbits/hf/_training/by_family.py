"""Whether a decoder layer can run as the hand-written halves, checked against its own forward.

A layer is read afresh every time, so this suits whatever PEFT does to the model later.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from fewbits._arrays.torch_adapter import ADAPTER, CODES
from fewbits._loader import backend_for
from fewbits.hf._families import FAMILIES, is_silu
from fewbits.hf._inspection import (
    Unserved,
    has_global_hooks,
    is_skippable,
    reason_of,
    split_adapters,
    twin_of,
)
from fewbits.hf._training.halves import After, Before
from fewbits.hf._training.provenance import Provenance, provenance_of
from fewbits.torch._layers import QuantizedLinear
from fewbits.torch._weights import compute_dtype_of

_CACHE_NAMES = ("cache", "past_key_values")

_faults: weakref.WeakKeyDictionary[nn.Module, dict[Any, str | None]] = weakref.WeakKeyDictionary()


def has_family(layer: Any) -> bool:
    attention = layer._modules.get("self_attn")
    family = getattr(getattr(attention, "config", None), "model_type", None)
    if family not in FAMILIES:
        return False
    # Another model may make layers of its own kind from such a config.
    home = f"transformers.models.{str(family).removesuffix('_text')}."
    return any(each.__module__.startswith(home) for each in type(layer).__mro__)


def find(own: Callable[..., Any], layer: Any, arguments: Any, named: dict[str, Any]) -> Any:
    """What runs the call, given the same as this. Unserved if nothing does."""
    if not has_family(layer):
        raise Unserved("its family has no hand-written layers")
    x, dtype = _admit(layer, arguments, named)
    halves = _halves_of(layer, x, dtype, named["position_embeddings"])
    key = x.device, dtype, *_code_of(own, layer, halves[1].has_mlp)
    faults = _faults.setdefault(layer, {})
    if key not in faults:
        faults[key] = _check(layer, own, x, dtype)
    if fault := faults[key]:
        raise Unserved(fault)
    return lambda _, layer, arguments, named: _run(layer, *halves, *arguments, **named)


def _code_of(own: Callable[..., Any], layer: Any, has_mlp: bool) -> list[Provenance]:
    """Of all the forwards that the halves stand in for."""
    parts = layer._modules
    modules = [parts["self_attn"], parts["input_layernorm"], parts["post_attention_layernorm"]]
    modules += filter(None, map(parts["self_attn"]._modules.get, ("q_norm", "k_norm")))
    modules += (parts["mlp"], parts["mlp"].act_fn) if has_mlp else ()
    if any(type(each).__call__ is not nn.Module.__call__ for each in modules):
        raise Unserved("a module has a __call__ of its own")
    found = [provenance_of(each) for each in (own, *(type(each).forward for each in modules))]
    for each in found:
        if each.stranger:
            raise Unserved(f"it runs a {each.stranger} from outside transformers and PyTorch")
    return found


def _admit(layer: Any, arguments: Any, named: dict[str, Any]) -> tuple[Tensor, torch.dtype]:
    """The layer's input, and the dtype to compute in."""
    x, angles = arguments[0] if len(arguments) == 1 else None, named.get("position_embeddings")
    if type(x) is not Tensor or x.ndim != 3 or x.dtype not in CODES or not x.numel() or not angles:
        raise Unserved("its arguments are not the usual ones")
    (cos, sin), device, dtype = angles, x.device, x.dtype
    alike = (cos.shape, cos.dtype, cos.device, sin.device) == (sin.shape, sin.dtype, device, device)
    if not alike or cos.requires_grad or cos.shape[:-1] not in (x.shape[:2], (1, x.shape[1])):
        raise Unserved("its rotary embedding is trained, or has another shape")
    if any(type(named.get(n)) not in (type(None), transformers.DynamicCache) for n in _CACHE_NAMES):
        raise Unserved("its cache is not a DynamicCache")
    place = ADAPTER.device(x) if device.type in ("cpu", "cuda") else None
    if place is None or backend_for(place).device != place:
        raise Unserved(f"fewbits has no kernels for layers on {device}")
    if has_global_hooks() or not is_skippable(layer.self_attn):
        raise Unserved("a module has a hook or a patched forward")
    if torch.is_autocast_enabled(device.type):
        return x, torch.get_autocast_dtype(device.type)
    base = split_adapters(layer.self_attn.q_proj)[0] if dtype == torch.float32 else None
    if isinstance(base, QuantizedLinear) and compute_dtype_of(base, dtype) != dtype:
        raise Unserved("it is in float32 with a 16-bit compute_dtype, and autocast is off")
    return x, dtype


def _halves_of(layer: Any, x: Tensor, dtype: torch.dtype, angles: Any) -> tuple[Before, After]:
    """An MLP that is not Llama's, such as a mixture of experts, is called as it is."""
    family, mlp = FAMILIES[layer.self_attn.config.model_type], layer.mlp
    activation = mlp._modules.get("act_fn")
    has_mlp = is_silu(activation) and is_skippable(mlp, activation)
    return Before(layer, x, dtype, angles, family.head_norms), After(layer, x, dtype, has_mlp)


def _run(
    layer: Any, before: Before, after: After, x: Tensor, attention_mask: Any = None, **options: Any
) -> Tensor:
    del options["position_embeddings"]
    x, q, k, v = before(x)
    return after(x, _attend(layer, q, k, v, attention_mask, options))


def _attend(
    layer: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]
) -> Tensor:
    module = layer.self_attn
    for name in _CACHE_NAMES:
        if (cache := options.pop(name, None)) is not None:
            k, v = cache.update(k, v, module.layer_idx)
    config, source = module.config, sys.modules[type(module).forward.__module__]
    if FAMILIES[layer.self_attn.config.model_type].window:
        window = getattr(module, "sliding_window", getattr(config, "sliding_window", None))
        options["sliding_window"] = window
    interface = source.ALL_ATTENTION_FUNCTIONS.get_interface(
        config._attn_implementation, source.eager_attention_forward
    )
    dropout = module.attention_dropout if module.training else 0.0
    out: Tensor = interface(
        module, q, k, v, mask, dropout=dropout, scaling=module.scaling, **options
    )[0]
    return out


def _check(layer: Any, own: Callable[..., Any], x: Tensor, dtype: torch.dtype) -> str | None:
    """Runs both forwards on a small input, without adapters, whose dropout would differ."""
    try:
        twin, draws = twin_of(layer), torch.Generator().manual_seed(0)
        twin.training = False
        for name in ("self_attn", "mlp"):
            module = twin._modules[name] = twin_of(twin._modules[name])
            module.training = False
            module._modules.update({n: split_adapters(m)[0] for n, m in module._modules.items()})
        twin.self_attn.config._attn_implementation_internal = "eager"
        if not hasattr(twin.mlp, "act_fn"):  # a tie between experts could fail the check
            twin.mlp = nn.Identity()
        # A small x leaves the layer's own work as most of the result.
        rows = torch.randn(1, 4, x.shape[2], generator=draws, device="cpu").to(x) / 64
        angles = torch.rand(1, 4, twin.self_attn.head_dim, generator=draws, device="cpu") * 6
        given = {"position_embeddings": (angles.cos().to(x), angles.sin().to(x))}
        with torch.no_grad():
            expected = own(twin, rows, attention_mask=None, **given).float()
            before, after = _halves_of(twin, rows, dtype, *given.values())
            found = _run(twin, before, after, rows, **given).float()
        error = float((found - expected).norm() / expected.norm())
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as failure:  # whatever transformers has changed, it only costs speed
        return reason_of(failure)
    if not error <= (0.05 if dtype != torch.float32 else 0.02):
        return "a fused layer differs from the model's own"
    return None
