"""The quantizer that transformers calls while it loads a model."""

from __future__ import annotations

import collections
import copy
import inspect
import re
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.core_model_loading import ConversionOps, WeightConverter
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.quantizers.auto import register_quantizer
from transformers.quantizers.base import HfQuantizer

from fewbits import _patches, _selection
from fewbits._calibration import fitting, samples
from fewbits._containers import keys
from fewbits._convert.progress import share_bar
from fewbits._dtypes import FLOAT32
from fewbits._errors import FormatError
from fewbits._files.models import INPUT_SCALE
from fewbits._formats import cuts
from fewbits._formats import layout as layouts
from fewbits._ops import codec, trellis
from fewbits._tensor import QuantizedTensor
from fewbits.hf import _weights
from fewbits.hf._config import METHOD, Calibration, FewbitsConfig, merged
from fewbits.hf._hosting import Hosting
from fewbits.hf._optimize import optimize_by_default
from fewbits.hf._placement import Placement, stored_bytes, stored_layouts, with_offloaded
from fewbits.hf._steps import Gather, Quantize, ending_of
from fewbits.hf._weights import Slot
from fewbits.torch import (
    _activations,
    _checkpoint,
    _experts,
    _holding,
    _mixing,
    _surgery,
    dequantize_model,
)
from fewbits.torch._layers import QuantizedLinear
from fewbits.torch._subclass import Packed, wrap


class Quantizer(HfQuantizer):
    quantization_config: FewbitsConfig

    def __init__(self, quantization_config: FewbitsConfig, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        # A copy, since the caller may load another model with theirs.
        self.quantization_config = copy.copy(quantization_config)
        self.calibration = quantization_config._calibration
        self.quantization_config._calibration = None
        self.reader = vars(self.quantization_config).pop("_reader", None)  # of a published format
        self.slots: dict[str, Slot] = {}  # only while loading
        self.twins: dict[str, set[str]] = {}
        self.faults: list[str] = []
        self.placement: Placement | None = None
        self.hosting = Hosting()
        self._sizes: dict[str, int] = {}  # in bytes, where each weight may have its own format

    def _process_model_before_weight_loading(self, model: Any, **given: Any) -> None:
        config = self.quantization_config
        self.twins = _selection.vocabulary_weights(model) if config.embeddings else {}
        is_any = config._source or config._is_mixed
        candidates = (_weights.matrices_in if is_any else _weights.layers_in)(model)
        if self.reader is not None:
            model.name_or_path, self.slots = self.reader.name, self.reader.slots(model)
        elif self.pre_quantized:
            self.slots = _weights.stored(model, config, candidates)
        elif config._source:
            raise ValueError(
                f"quantization_config is that of a model from {config._source}, which fewbits "
                "only reads: make a FewbitsConfig to quantize floats"
            )
        else:
            self.slots = _weights.to_quantize(model, config)
        config._weights = _weights.record(model, self.slots, candidates)
        if isinstance(given.get("device_map"), str) and self.reader is not None:
            self._sizes = {name: self.reader.nbytes(name) for name in self.slots}
        elif isinstance(given.get("device_map"), str) and self.pre_quantized and is_any:
            self._sizes = stored_bytes(model, given.get("checkpoint_files") or ())
        if self.reader is not None:
            config._scaled = _weights.record(model, self.reader.scaled, candidates)
            scales = self.reader.input_scales().items()
            config._input_scales = {_weights.inner(model, n): scale for n, scale in scales}
            config._transposed = _weights.record(model, self.reader.transposed, candidates)
        else:
            for name in _weights.named_in(model, config._transposed, self.slots):
                self.slots[name].transpose()
        # Until the weight has come, and takes them in.
        for name in _weights.named_in(model, config._scaled, self.slots):
            factors = torch.empty(self.slots[name].shape[-1], dtype=torch.float32, device="meta")
            self.slots[name].module.register_buffer(INPUT_SCALE, factors)

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return param_name in self.slots and self.calibration is None

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        """On a GPU."""
        if param_name in self.hosting.devices:
            return 0
        if not self.param_needs_quantization(model, param_name):
            return param.element_size()
        if param_name in self._sizes:
            return self._sizes[param_name] / param.numel()
        if self.quantization_config._source:
            return self.quantization_config._bits / 8
        held = self.layout_for(param_name, self.slots[param_name].shape)
        return held.nbytes / max(held.rows * held.cols, 1)

    def layout_for(self, name: str, shape: tuple[int, ...]) -> layouts.Layout:
        """That which the config asks for."""
        return self._recipe_for(name).layout(shape, FLOAT32)

    def get_quantize_ops(self) -> ConversionOps:
        return Quantize(self)

    def update_weight_conversions(self, weight_conversions: Any, model: Any = None) -> list[Any]:
        """Gathers the keys of each stored weight.

        The first converter to match a key wins. The model's own would take experts' codes for
        floats, but must see the floats of single experts, which are named like linear layers.
        """
        if not self.pre_quantized:
            return list(weight_conversions)

        def gathering(rank: int) -> list[Any]:
            names = {
                ending_of(name) for name, slot in self.slots.items() if len(slot.shape) == rank
            }
            return [Gather(self, name).converter() for name in sorted(names, key=len, reverse=True)]

        return [*gathering(3), *weight_conversions, *gathering(2)]

    def place(self, model: Any, stored: Any, load_config: Any, disk_index: Any) -> Any:
        """Just before the weights load. Returns the load_config to use."""
        self.placement = Placement(model, self.slots, load_config, disk_index, self.hosting.staged)
        config, is_sharded = self.quantization_config, bool(self.placement.sharded)
        if is_sharded and config._scaled:
            raise ValueError(f"fewbits cannot shard weights that have a {INPUT_SCALE} as they load")
        _activations.require_on(
            "FewbitsConfig", config.activations, (load_config.device_map or {}).values()
        )
        places = {str(place) for place in (load_config.device_map or {}).values()}
        is_offloaded = "disk" in places or ("cpu" in places and len(places) > 1)
        if self.calibration is not None and (is_sharded or is_offloaded):
            raise ValueError(
                "FewbitsConfig: calibration needs the whole model on its devices, not sharded or "
                "offloaded. `fewbits quantize --calibrate` holds one layer at a time"
            )
        if self.reader is not None:
            self.placement.require_cuts(self.reader.require)
        elif self.placement.picks:
            held = stored_layouts(model, stored) if self.pre_quantized else None
            self.placement.require_cuts(partial(self._require_cut, held))
        return self.placement.load_config

    def _require_cut(
        self, stored: Mapping[str, layouts.Layout] | None, slot: Slot, picks: cuts.Picks
    ) -> None:
        if stored is None:
            cuts.require(self.layout_for(slot.name, slot.shape), picks)
        elif slot.name in stored and stored[slot.name].shape == slot.shape:
            cuts.require(stored[slot.name], picks)

    def placed(self, model: Any, slot: Slot, whole: Tensor, picks: cuts.Picks) -> Tensor:
        """What transformers is to be given of a weight that has just been read."""
        placement, name = self.placement, slot.name
        if placement is not None and name in placement.sharded:
            return placement.share_of(name, whole, picks)
        if name in self.hosting.devices:
            return self.hosting.take(name, whole)
        ties = model.all_tied_weights_keys
        is_final = name not in (*ties, *ties.values()) and INPUT_SCALE not in slot.module._buffers
        if (
            placement is not None
            and is_final
            and _is_quantized(model, name)
            and placement.is_on_disk(name)
        ):
            placement.write(name)
            whole = model.get_parameter(name)
        return whole

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        self.finish(model)
        _activations.assign("FewbitsConfig", model, self.quantization_config.activations, False)
        optimize_by_default(model)
        return model

    def finish(self, model: Any) -> None:
        """Once the weights are tied, and before accelerate takes any away."""
        if not self.slots:
            return
        slots, self.slots, self.reader = self.slots, {}, None
        placement, self.placement, names = self.placement, None, list(slots)
        if self.calibration is not None:
            self._calibrate(model, slots, self.calibration)
            self.calibration = None
        # Of a tied weight, a checkpoint holds one name or both.
        ties = _ties_to(model, [name for name, slot in slots.items() if slot.filled])
        missing = (n for n, slot in slots.items() if not slot.filled and n not in ties)
        if faults := self.faults or [f"{name!r} is missing" for name in missing]:
            more = f" (and {len(faults) - 1} more)" if len(faults) > 1 else ""
            raise FormatError(f"{model.name_or_path}: {faults[0]}{more}")
        slots = {name: slot for name, slot in slots.items() if _is_quantized(model, name)}
        for slot in slots.values():
            self._finish(slot)
            scale = self.quantization_config._input_scales.get(_weights.inner(model, slot.name))
            if scale and isinstance(slot.module, QuantizedLinear):
                slot.module._input_scale = scale
        self._finish_ties(model, ties)
        self.hosting.finish(model)
        # Saving undoes the conversions that loading made, but codes cannot be split or stacked.
        model._weight_conversions = [
            step
            for step in getattr(model, "_weight_conversions", None) or ()
            if not isinstance(step, WeightConverter)
            or not any(re.search(target, name) for target in step.target_patterns for name in slots)
        ]
        for name in (*names, *ties):
            if placement is not None and placement.is_on_disk(name):
                placement.write(name)

    def _finish(self, slot: Slot) -> None:
        module = slot.module
        weight = getattr(module, slot.attribute).requires_grad_(False)
        if (factors := module._buffers.pop(INPUT_SCALE, None)) is not None:
            weight.data = wrap(weight._parts(), weight.dtype, weight._is_transposed, factors)
        if _mixing.is_standard(module):
            module.config._experts_implementation_internal = _experts.IMPLEMENTATION

    def _finish_ties(self, model: Any, ties: Mapping[str, str]) -> None:
        """Saving drops the codes of one of two tied weights, so its other keys must go too."""
        sources = model.get_expanded_tied_weights_keys(all_submodels=True) if ties else {}
        for name, owner in ties.items():
            if not _is_quantized(model, name):
                continue
            path, _, attribute = name.rpartition(".")
            module, weight = model.get_submodule(path), model.get_parameter(name)
            if _checkpoint.is_sharded(weight):
                _holding.extend(module)
            else:
                _surgery.install(module, attribute, weight, self.threshold)
            dropped = owner if sources.get(owner) == name else name
            ignored = model._keys_to_ignore_on_save or ()
            model._keys_to_ignore_on_save = {*ignored, *_scale_keys(dropped, weight)}

    @property
    def threshold(self) -> float:
        """In a mix, or from another tool, int8 has no outliers."""
        config = self.quantization_config
        return 0.0 if config._is_packed else config.threshold

    def _recipe_for(self, name: str) -> _selection.Recipe:
        return self.quantization_config._recipe_for(self.twins.get(name, [name]))

    def encode(self, name: str, values: Tensor, importance: Tensor | None) -> QuantizedTensor:
        recipe = self._recipe_for(name)
        options = recipe.options(values.shape[-1])
        return codec.quantize(values, recipe.format, importance=importance, **options)

    def _calibrate(self, model: Any, slots: Mapping[str, Slot], given: Calibration) -> None:
        targets: dict[Any, fitting.Target] = {}
        for name, slot in slots.items():
            parameter = getattr(slot.module, slot.attribute)
            how = self._recipe_for(name).bits <= 4, partial(self.encode, name)
            target = fitting.Target(name, name, slot.is_transposed, parameter.dtype, *how)
            if rate := self._recipe_for(name).rate:
                device = str(parameter.device) if parameter.is_cuda else "cpu"
                search = partial(trellis.encode, rate, device=device)
                target = target._replace(is_fitted=True, search=search)
            targets.setdefault(parameter, target)
        # The model stays as floats until every layer has been fitted.
        subject = fitting.Subject(model, _token_ids(model, given), {})
        results = {}
        with share_bar("Calibrating") as bar:
            for name, fitted in fitting.quantized(subject, list(targets.values())):
                results[name] = fitted
                bar.update(1 / len(targets))
        uses = collections.defaultdict(list)
        for module in model.modules():
            for attribute, parameter in module.named_parameters(recurse=False):
                uses[id(parameter)].append((module, attribute))
        for parameter, target in targets.items():
            slot = slots[target.name]
            q = results.pop(target.name, None) or target.encode(slot.orient(parameter.data), None)
            weight = slot.fill(q.to_dict("weight"), self.threshold)
            for module, attribute in uses[id(parameter)]:  # those that are tied to it
                module._parameters[attribute] = weight

    def _dequantize(self, model: Any, dtype: torch.dtype | str | None = None) -> Any:
        # Saving a model leaves the dtype in its config as a name.
        return dequantize_model(model, getattr(torch, dtype) if isinstance(dtype, str) else dtype)

    def get_state_dict_and_metadata(self, model: Any) -> tuple[Any, dict[str, Any]]:
        return with_offloaded(model), {}

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True


def _run_experts(module: Any, *arguments: Any, **named: Any) -> Any:
    if not _experts.runs_packed(module):  # this layer's stayed floats, or have been decoded
        return ALL_EXPERTS_FUNCTIONS["grouped_mm"](module, *_in_order(module, arguments, named))
    return _experts.forward(module, *_in_order(module, arguments, named))


def _in_order(module: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
    """Models name the tokens, their choices and their shares differently."""
    if not named:
        return arguments
    return inspect.signature(type(module).forward).bind(module, *arguments, **named).args[1:]


def _load(
    load: Any, model: Any, state_dict: Any, load_config: Any, *rest: Any, **named: Any
) -> Any:
    if not (isinstance(quantizer := load_config.hf_quantizer, Quantizer) and quantizer.slots):
        return load(model, state_dict, load_config, *rest, **named)
    own_config = quantizer.place(model, state_dict, load_config, named.get("disk_offload_index"))
    result = load(model, state_dict, own_config, *rest, **named)
    quantizer.hosting.take_the_rest(model, load_config.device_map)
    return result


def _plan(plan: Any, model: Any, device_map: Any, max_memory: Any, hf_quantizer: Any) -> Any:
    def usual(memory: Any) -> Any:
        return plan(model, device_map, memory and dict(memory), hf_quantizer)

    is_ours = isinstance(hf_quantizer, Quantizer) and hf_quantizer.calibration is None
    if is_ours and isinstance(device_map, str):
        return hf_quantizer.hosting.plan(model, hf_quantizer, max_memory, usual)
    return usual(max_memory)


def _dispatch(dispatch: Any, model: Any, hf_quantizer: Any, *rest: Any, **named: Any) -> Any:
    if isinstance(hf_quantizer, Quantizer):
        hf_quantizer.finish(model)
    return dispatch(model, hf_quantizer, *rest, **named)


# A quantizer is called neither once a model is sharded, nor before it is offloaded.
_patches.patch("transformers.modeling_utils", "convert_and_load_state_dict_in_model", _load)
_patches.patch("transformers.modeling_utils", "_get_device_map", _plan)
_patches.patch("transformers.modeling_utils", "accelerate_dispatch", _dispatch)
_patches.patch("transformers.quantizers.auto", "AutoHfQuantizer.merge_quantization_configs", merged)
register_quantizer(METHOD)(Quantizer)
ALL_EXPERTS_FUNCTIONS.register(_experts.IMPLEMENTATION, _run_experts)


def _is_quantized(model: Any, name: str) -> bool:
    return isinstance(_local(model.get_parameter(name)), Packed)


def _local(parameter: Tensor) -> Any:
    return getattr(parameter, "_local_tensor", parameter)


def _scale_keys(name: str, weight: Tensor) -> list[str]:
    return keys.keys_of(name, layouts.Layout.from_text(_local(weight)._layout))[1:]


def _ties_to(model: Any, names: Collection[str]) -> dict[str, str]:
    """The other parameters that transformers has tied to these, and to which."""
    owners = {id(model.get_parameter(name)): name for name in names}
    parameters = model.named_parameters(remove_duplicate=False)
    found = {name: owners[id(p)] for name, p in parameters if id(p) in owners}
    return {name: owner for name, owner in found.items() if name != owner}


def _token_ids(model: Any, given: Calibration) -> samples.Samples:
    samples.require_text(model, "FewbitsConfig: calibration")
    texts = [item for item in given if isinstance(item, str)]
    if not texts:
        return samples.thinned(
            [ids for ids in given if not isinstance(ids, str)], samples.MAX_TOKENS
        )
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.name_or_path)
    return samples.windows(model, tokenizer, texts)
