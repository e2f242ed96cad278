"""Attention masks that are made only if they are needed, and then a block of queries at a time.

transformers describes a mask by a function of positions, so any part of it can be made alone.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from torch._C import DisableTorchFunctionSubclass
from torch.utils import _pytree
from transformers import masking_utils

from fewbits._arrays.torch_runner import is_observed
from fewbits.hf._training.bands import Band

# In one block: scores of eager attention, or elements of the mask for SDPA, which makes no scores.
_BLOCK_ELEMENTS = {"cpu": 2**23, "gpu": 2**27}
_FEWEST_QUERIES = 64
_FACTS = ("shape", "dtype", "device", "ndim")
_METADATA = {Tensor.size, Tensor.dim, *(vars(torch._C.TensorBase)[n].__get__ for n in _FACTS)}

_models: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # by their configs
_served: weakref.WeakSet[Any] = weakref.WeakSet()  # whose eager attention `flash` has


def block_queries(elements_per_query: int, device: torch.device) -> int:
    budget = _BLOCK_ELEMENTS["cpu" if device.type == "cpu" else "gpu"]
    return max(_FEWEST_QUERIES, budget // elements_per_query)


class Later(Tensor):
    """A tensor that is computed, with its graph, when anything but its shape is first asked for."""

    values: Callable[[], Tensor]

    @classmethod
    def of(cls, compute: Callable[[], Tensor], shape: Any, like: Tensor) -> Any:
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)
        self.values = functools.cache(compute)
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _METADATA:
            with DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = _pytree.tree_map_only(Later, lambda x: x.values(), (args, kwargs or {}))
        return func(*args, **kwargs)


class Block(NamedTuple):
    queries: slice
    keys: slice  # all that any of its queries may see


class Parts:
    """Of one mask. `make` is transformers' function, and `options` are its arguments."""

    def __init__(self, make: Callable[..., Tensor], options: dict[str, Any], size: int) -> None:
        self._make, self._options, self._size = make, options, size
        self._whole: Tensor | None = None
        self.is_small = options["q_length"] <= size

    def whole(self) -> Tensor:
        if self._whole is None:
            self._whole = self._make(**self._options)
        return self._whole

    def is_edited(self) -> bool:
        return self._whole is not None and self._whole._version > 0

    def part(self, block: Block) -> Tensor:
        options = self._options | {"allow_is_causal_skip": False}
        options["allow_is_bidirectional_skip"] = False
        for name, span in zip(("q", "kv"), block, strict=True):
            options[f"{name}_offset"] += span.start
            options[f"{name}_length"] = span.stop - span.start
        return self._make(**options)

    def _visible(self) -> Iterator[tuple[slice, Tensor]]:
        count, keys = self._options["q_length"], slice(0, self._options["kv_length"])
        for at in range(0, count, self._size):
            part = self.part(Block(span := slice(at, min(at + self._size, count)), keys))
            yield span, part if part.dtype == torch.bool else part == 0

    @functools.cached_property
    def band(self) -> Band | None:
        """If it is one. This and the next wait for the device, once for all the layers."""
        options, tokens = self._options, self._options["kv_length"]
        window = options.get("local_size") or tokens
        band = Band(options["batch_size"], tokens, window, options.get("device", "cpu"))
        return band if band.take_in(self._visible()) else None

    @functools.cached_property
    def blocks(self) -> list[Block]:
        spans, ends = [], []
        for span, part in self._visible():
            spans.append(span)
            # Eager attention spreads a query that may see nothing, such as padding, over all keys.
            seen = (part.flatten(0, -2).any(0) | ~part.any(-1).all()).byte()
            ends.append(torch.stack([seen.argmax(), len(seen) - seen.flip(0).argmax()]))
        pairs = zip(spans, torch.stack(ends).tolist(), strict=True)
        return [Block(span, slice(*pair)) for span, pair in pairs]


class LazyMask(Later):
    parts: Parts
    attend: Callable[..., Tensor | None]  # stands in for SDPA, or returns None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.scaled_dot_product_attention:
            found = cls.attend(*args, **(kwargs or {}))
            if found is not None:
                return found
        if func == Tensor.requires_grad.__get__:  # type: ignore[attr-defined]
            return False
        if func is Tensor.__getitem__ and type(args[0]) is cls and _takes_all(*args):
            return args[0]
        return super().__torch_function__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        # Checkpointing detaches its arguments, and must recompute with the same kind of mask.
        if func in (Tensor.detach, torch.ops.aten.detach.default):
            return _lazy(args[0].parts, args[0].shape, args[0])
        return super().__torch_dispatch__(func, types, args, kwargs)


def _takes_all(mask: Tensor, index: Any) -> bool:
    """As Gemma 4's cut does, before the layers that share keys."""
    if type(index) is not tuple or len(index) > mask.ndim:
        return False
    pairs = zip(index, mask.shape, strict=False)
    return all(type(each) is slice and each.indices(n) == (0, n, 1) for each, n in pairs)


def _lazy(parts: Parts, shape: Any, like: Tensor) -> LazyMask:
    mask: LazyMask = LazyMask.of(parts.whole, shape, like)
    mask.parts = parts
    return mask


def _has_sinks_or_cap(module: Any) -> bool:
    return hasattr(module, "sinks") or bool(vars(module).get("attn_logit_softcapping"))


def install(model: Any) -> None:
    for each in model.modules():
        if isinstance(each, transformers.PreTrainedModel):
            _models[id(each.config)] = each
            if any(map(_has_sinks_or_cap, each.modules())):
                _served.add(each)
    registry = masking_utils.AttentionMaskInterface
    for name in ("sdpa", "eager"):
        if (own := registry._global_mapping[name]) is getattr(masking_utils, f"{name}_mask"):
            registry.register(name, wrapper := functools.partial(_mask, own, name == "eager"))
            vars(wrapper)["stands_for"] = own  # a record of generation takes it for that


def _is_compiled(module: Any) -> bool:
    """It or any part. Most modules of a PEFT model are parts of adapters, which see no mask."""
    own, parts = vars(module), module._modules
    if "_orig_mod" in parts or own.get("_compiled_call_impl") is not None:
        return True
    if hasattr(own.get("forward"), "_torchdynamo_orig_callable"):
        return True
    inner = [parts["base_layer"]] if "base_layer" in parts else parts.values()
    return any(_is_compiled(each) for each in inner if each is not None)


def _mask(own: Callable[..., Any], is_eager: bool, *arguments: Any, **options: Any) -> Any:
    if is_observed() or arguments:
        return own(*arguments, **options)
    model: Any = _models.get(id(config := options.get("config")))
    sizes = [options.get(n) for n in ("batch_size", "q_length", "kv_length", "q_offset")]
    if model is None or model.config is not config or any(type(n) is not int for n in sizes):
        return own(**options)
    batch, queries, keys = options["batch_size"], options["q_length"], options["kv_length"]
    heads = getattr(config, "num_attention_heads", 1) if is_eager else 2
    device = torch.device(options.get("device", "cpu"))
    size = block_queries(max(1, batch * heads * keys), device)
    has_kernel = (
        device.type == "cuda" and queries == keys > 1 and (not is_eager or model in _served)
    )
    is_lazy = queries > size or (has_kernel and not torch.cuda.is_current_stream_capturing())
    is_training = torch.is_grad_enabled() or (
        model.training and not torch.is_inference_mode_enabled()
    )
    if not is_lazy or not is_training:
        return own(**options)
    if not is_eager and own(**options | _NO_PATTERN) is None:  # SDPA needs no mask for it
        return None
    if _is_compiled(model):
        return own(**options)
    if options.get("attention_mask") is not None:  # its owner may edit it before the backward pass
        options["attention_mask"] = options["attention_mask"].clone()
    parts = Parts(own, options, size)
    return _lazy(parts, (batch, 1, queries, keys), parts.part(Block(slice(0, 1), slice(0, 1))))


_NO_PATTERN = {"mask_function": lambda batch, *_: batch >= 0, "use_vmap": False}
