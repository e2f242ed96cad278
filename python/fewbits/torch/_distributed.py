"""DDP and FSDP2 send the first rank's parameters to the others. The scales go along."""

from __future__ import annotations

import inspect
from types import ModuleType
from typing import Any

import torch

from fewbits._containers import keys
from fewbits._patches import when_imported, wrap
from fewbits.torch import _parametrize
from fewbits.torch._module import QuantizedModule
from fewbits.torch._weights import has_codes


def extend() -> None:
    if torch.distributed.is_available():
        wrap(torch.nn.parallel.distributed, "_sync_module_states", _synchronize)
        when_imported("torch.distributed.checkpoint.state_dict", _extend_checkpoints)


def _extend_checkpoints(module: ModuleType) -> None:
    wrap(module, "_get_fqns", _names)
    wrap(module, "_load_model_state_dict", _load)


def _synchronize(synchronize: Any, *arguments: Any, **options: Any) -> None:
    synchronize(*arguments, **options)
    given = inspect.signature(synchronize).bind(*arguments, **options).arguments
    model, ignored = given["module"], given["params_and_buffers_to_ignore"]
    sent = {id(codes) for name, codes in model.named_parameters() if name not in ignored}
    scales = []
    for module in model.modules():
        weights = [module._held()] if isinstance(module, QuantizedModule) else []
        names = _parametrize.quantized_names(module)
        for weight in (*weights, *(_parametrize.stored_parts(module, name) for name in names)):
            if weight is not None and id(weight.parts[0]) in sent:
                # As bytes, since the backends lack int16.
                scales += [part.detach().view(-1).view(torch.uint8) for part in weight.parts[1:]]
    utilities: Any = torch.distributed.utils
    utilities._sync_params_and_buffers(
        given["process_group"], scales, given["broadcast_bucket_size"], given["src"]
    )


def _names(names: Any, model: Any, name: str, *arguments: Any, **options: Any) -> Any:
    """It follows a key as a chain of attributes, which would decode a quantized parameter."""
    steps, owner = name.split("."), model
    for at, step in enumerate(steps):
        is_codes = step == "parametrizations" and steps[at + 2 :] == ["original"]
        own = steps[at + 1 : at + 2] if is_codes else steps[at:]
        if _parametrize.decoder_of(owner, own[0]):
            found = names(model, ".".join([*steps[:at], "parametrizations"]), *arguments, **options)
            return {each.removesuffix("parametrizations") + ".".join(own) for each in found}
        if not isinstance(owner := getattr(owner, step, None), torch.nn.Module):
            break
    return names(model, name, *arguments, **options)


def _load(load: Any, model: Any, entries: dict[str, Any], info: Any) -> Any:
    """set_model_state_dict broadcasts only the entries that are parameters or buffers."""
    if not info.broadcast_from_rank0 or not any(map(has_codes, model.modules())):
        return load(model, entries, info)
    names = set(keys.quantized_names(entries))
    of_int8 = {key for name in names for key in keys.int8_keys(name)}
    scales = {
        key: value.to("cpu", copy=True)
        for key, value in entries.items()
        if key in of_int8 or {f".{key}".rsplit(".", steps)[0][1:] for steps in (1, 2)} & names
    }
    sent = [scales]
    torch.distributed.broadcast_object_list(sent, src=0)
    rest = {key: value for key, value in entries.items() if key not in scales}
    with model._register_load_state_dict_pre_hook(lambda given, *_: given.update(sent[0])):
        return load(model, rest, info)
