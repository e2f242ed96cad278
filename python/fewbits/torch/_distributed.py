"""What DDP, FSDP2 and torch.distributed.checkpoint have no hook for."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fewbits import _patches
from fewbits._files.models import INPUT_SCALE
from fewbits.torch import _checkpoint, _holding, _sharding
from fewbits.torch._bitsandbytes import parametrization
from fewbits.torch._bitsandbytes.facade import Facade
from fewbits.torch._subclass import QuantizedWeight
from fewbits.torch._weights import quantized_names

_CHECKPOINTS = "torch.distributed.checkpoint.state_dict"


def extend() -> None:
    if not torch.distributed.is_available():
        return
    _patches.patch("torch.nn.parallel.distributed", "_sync_module_states", _synchronize)
    fsdp = "torch.distributed.fsdp._fully_shard._fsdp_param"
    _patches.patch(fsdp, "FSDPParam._init_sharded_param", _sharding.start)
    _patches.patch("accelerate.utils.fsdp_utils", "fsdp2_prepare_model", _prepare)
    _patches.patch(_CHECKPOINTS, "_get_fqns", _names)
    _patches.patch(_CHECKPOINTS, "_load_model_state_dict", _load)


def _synchronize(synchronize: Any, *arguments: Any, **options: Any) -> None:
    """DDP sends the first rank's parameters to the others. Quantized ones go as their parts."""
    call = inspect.signature(synchronize).bind(*arguments, **options)
    given = call.arguments
    model, ignored = given["module"], given["params_and_buffers_to_ignore"]
    sent = {name: p for name, p in model.named_parameters() if name not in ignored}
    weights = {name: p for name, p in sent.items() if isinstance(p, QuantizedWeight)}
    given["params_and_buffers_to_ignore"] = {*ignored, *weights}
    synchronize(*call.args, **call.kwargs)
    parts = [getattr(weight, name) for weight in weights.values() for name in weight._names]
    parts += _scales_of_raw_codes(model, set(map(id, sent.values())))
    # As bytes, since the backends lack int16.
    parts = [part.detach().view(-1).view(torch.uint8) for part in parts]
    utilities: Any = torch.distributed.utils
    utilities._sync_params_and_buffers(
        given["process_group"], parts, given["broadcast_bucket_size"], given["src"]
    )


def _scales_of_raw_codes(model: nn.Module, codes: set[int]) -> Iterator[Tensor]:
    for module in model.modules():
        weights = [module._held()] if isinstance(module, Facade) else []
        names = parametrization.quantized_names(module)
        for weight in (*weights, *(parametrization.stored_parts(module, name) for name in names)):
            if weight is not None and id(weight.parts[0]) in codes:
                yield from weight.parts[1:]


def _prepare(prepare: Any, accelerator: Any, model: nn.Module) -> Any:
    """Every rank has loaded a quantized model, and accelerate could not send its scales."""
    plugin = accelerator.state.fsdp_plugin
    before = plugin.cpu_ram_efficient_loading
    plugin.cpu_ram_efficient_loading = before and not any(map(_holding.names_in, model.modules()))
    try:
        return prepare(accelerator, model)
    finally:
        plugin.cpu_ram_efficient_loading = before


def _names(names: Any, model: Any, name: str, *arguments: Any, **options: Any) -> Any:
    """It follows a key as a chain of attributes, which those of scales are not."""
    steps, owner = name.split("."), model
    for at, step in enumerate(steps):
        is_codes = step == "parametrizations" and steps[at + 2 :] == ["original"]
        own = steps[at + 1 : at + 2] if is_codes else steps[at:]
        child = getattr(owner, step, None) if step not in quantized_names(owner) else None
        if own[0] in quantized_names(owner) or (child is None and quantized_names(owner)):
            found = names(model, ".".join([*steps[:at], "training"]), *arguments, **options)
            return {each.removesuffix("training") + ".".join(own) for each in found}
        if not isinstance(owner := child, nn.Module):
            break
    return names(model, name, *arguments, **options)


def _load(load: Any, model: Any, entries: dict[str, Any], info: Any) -> Any:
    """set_model_state_dict broadcasts only parameters and buffers, by the shapes that they have."""
    owners = {path: each for path, each in model.named_modules() if quantized_names(each)}
    if not info.broadcast_from_rank0 or not owners:
        return load(model, entries, info)
    module = sys.modules[_CHECKPOINTS]
    entries = dict(entries)
    added: dict[str, Any] = {}
    for path, owner in owners.items():
        for name in quantized_names(owner):
            key = f"{path}.{name}".removeprefix(".")
            (stored,) = module._get_fqns(model, key)
            is_native = name in _holding.names_in(owner)
            keys = _checkpoint.keys_beside(stored, entries)
            keys += [stored, stored.removesuffix("weight") + INPUT_SCALE] * is_native
            # A weight at a time, so that no other rank holds them all.
            start = len(stored) - len(name)
            sent = [{k[start:]: entries.pop(k).to("cpu", copy=True) for k in keys if k in entries}]
            torch.distributed.broadcast_object_list(sent, src=0)
            if is_native and name in sent[0]:
                with torch.no_grad():
                    _holding.load_weight(owner, name, sent[0], getattr(owner, name).is_meta)
                sent = [_holding.entries_of(name, owner._parameters[name])]
            added |= {key.removesuffix(name) + each: value for each, value in sent[0].items()}
    with model._register_load_state_dict_pre_hook(lambda given, *_: given.update(added)):
        return load(model, entries, info)
