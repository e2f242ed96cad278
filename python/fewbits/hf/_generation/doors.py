"""Where fewbits' own calls enter a forward while it is recorded.

Each door stands in for a function that transformers registers, or marks as one that a kernel may
replace. It calls that function, so the result is the model's own, and records one call for it.
Other threads pass straight through, and no door outlasts the recording.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import masking_utils
from transformers.integrations.flash_attention import flash_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from fewbits._record import operations
from fewbits._record.graph import Unsupported, leaves, mapped
from fewbits._record.inputs import MASK
from fewbits._record.lengths import Length
from fewbits._record.past import ENCODED, ENCODER_MASK
from fewbits._record.recorder import Recorder
from fewbits.hf._generation import recurrent
from fewbits.torch import _mixing

_ABSENT = object()
_MOST_WITHOUT_CUDNN = 4096
_MASK_AXES = ("batch", "head", "query", "position")
_WARNING = "warn_if_padding_and_no_attention_mask"  # it reads the tokens, and only logs
_PAD_BLOCKS = masking_utils.maybe_pad_block_sequence_ids
_IN_NO_BLOCK = "_fewbits_in_no_block"
_NEEDED_FROM = "_fewbits_needed_from"
_SKIPS = ("allow_is_causal_skip", "allow_is_bidirectional_skip")
_KERNEL_FUNCTIONS = ("_kernel_funcs", "_hidden_kernels")


class Doors(contextlib.ExitStack):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def swap(self, table: Any, name: Any, value: Any = _ABSENT) -> None:
        before = table.get(name, _ABSENT)
        self.callback(_put, table, name, before)
        _put(table, name, value)

    def open(self, table: Any, name: Any, plain: Any, door: Callable[..., Any]) -> None:
        """`door(recorder, plain, *arguments)` serves the thread that is recording."""
        recorder = self._recorder

        def entry(*arguments: Any, **named: Any) -> Any:
            if recorder.is_recording:
                return door(recorder, plain, *arguments, **named)
            arguments, named = plain_sizes((arguments, named))
            return plain(*arguments, **named)

        self.swap(table, name, entry)

    def open_all(self, model: nn.Module) -> None:
        modules = list(model.modules())
        for module in modules:
            functions = (
                f for name in _KERNEL_FUNCTIONS for f in vars(module).get(name, {}).values()
            )
            for each in filter(_has_hub_kernel, (module, *functions)):
                self.swap(vars(each), "forward")
        for source in {kind.__module__ for module in modules for kind in type(module).__mro__}:
            names = vars(sys.modules[source]) if source.startswith("transformers.models.") else {}
            for name, value in list(names.items()):
                if door := recurrent.DOORS.get(_mark_of(value)):
                    self.open(names, name, value, door)
                elif value is _PAD_BLOCKS:
                    self.open(names, name, value, _pad_blocks)
        self.open(vars(masking_utils), _PAD_BLOCKS.__name__, _PAD_BLOCKS, _pad_blocks)
        self.open(vars(_mixing), "dispatch", _mixing.dispatch, operations.dispatch)
        self.open(vars(_mixing), "combine", _mixing.combine, operations.combine)
        for module in modules:
            if hasattr(module, _WARNING):
                self.open(vars(module), _WARNING, getattr(module, _WARNING), _unrecorded)
        interface = ALL_ATTENTION_FUNCTIONS
        self.open(vars(interface), "get_interface", interface.get_interface, _attention)
        masks = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS
        door = _prompt_mask if self._recorder.free.is_prime else _mask
        for name in list(masks):
            if _stock_name(getattr(masks[name], "stands_for", masks[name])):  # see _training.masks
                self.open(masks._local_mapping, name, masks[name], door)


def _put(table: Any, name: Any, value: Any) -> None:
    if value is _ABSENT:
        table.pop(name, None)
    else:
        table[name] = value


def plain_sizes(tree: Any) -> Any:
    return mapped(lambda length: length.value, Length, tree)


def _unrecorded(recorder: Recorder, plain: Any, *arguments: Any, **named: Any) -> Any:
    with recorder.paused():
        return plain(*arguments, **named)


def _has_hub_kernel(module: nn.Module) -> bool:
    """Such a kernel writes memory unseen, so the class's own forward is recorded in its place."""
    own = vars(module)
    if "forward" not in own or "_kernel_repo" not in own:
        return False
    loaded = getattr(sys.modules.get("kernels._internals.layer.layer"), "_CACHED_LAYER", {})
    layer = loaded.get(own["_kernel_repo"])
    return layer is not None and getattr(own["forward"], "__func__", None) is layer.forward


def _mark_of(value: Any) -> str | None:
    """The name under which a kernel may replace a function."""
    if isinstance(value, nn.Module):
        return getattr(value, "kernel_layer_name", None)
    if inspect.isfunction(value) and value.__globals__["__name__"].endswith(".hub_kernels"):
        return _cells(value).get("func_name")
    return None


def _cells(function: Any) -> dict[str, Any]:
    pairs = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in pairs}


def _stock_name(function: Any) -> str | None:
    is_stock = getattr(function, "__globals__", None) is vars(masking_utils)
    return function.__qualname__.partition(".")[0] if is_stock else None


def _pad_blocks(recorder: Recorder, plain: Any, blocks: Tensor, *arguments: Any) -> Any:
    """An image's tokens see each other. A new token gets the padding, which is in no block."""
    if recorder.free.is_prime or recorder.past.of(blocks) or blocks.shape[-1] != 1:
        return plain(blocks, *arguments)
    with recorder.paused():
        padded = plain(blocks, *plain_sizes(arguments))
    if padded is not blocks:
        recorder.past.hide(padded)
        setattr(padded, _IN_NO_BLOCK, True)
    return padded


def _adds_nothing(mask_function: Any) -> bool:
    is_blockwise = _stock_name(mask_function) == "blockwise_overlay"
    return is_blockwise and hasattr(_cells(mask_function)["block_sequence_ids"], _IN_NO_BLOCK)


def _window_of(mask_function: Any) -> int:
    """Of a mask that hides nothing else from a new token; 0 for none."""
    name = _stock_name(mask_function)
    if name == "causal_mask_function":
        return 0
    if name == "sliding_window_overlay":
        return int(_cells(mask_function)["sliding_window"])
    if name == "and_masks":
        return min(
            filter(None, map(_window_of, _cells(mask_function)["mask_functions"])), default=0
        )
    if name == "or_masks":
        first, *others = _cells(mask_function)["mask_functions"]
        if all(map(_adds_nothing, others)):
            return _window_of(first)
    raise Unsupported("has an attention mask that is neither causal nor a sliding window")


def _mask(recorder: Recorder, plain: Any, **named: Any) -> Any:
    """Always makes one, so that it can be seen which layer gets which."""
    with recorder.paused():
        mask = plain(**plain_sizes(named) | {"allow_is_causal_skip": False})
    padding, past = named.get("attention_mask"), recorder.past
    function = named.get("mask_function", masking_utils.causal_mask_function)
    is_encoders = getattr(past.of(padding), "name", None) == ENCODER_MASK
    if _stock_name(function) == "bidirectional_mask_function":
        if mask is None and (padding is None or is_encoders):
            return None  # it hides nothing, at any length
        if is_encoders and isinstance(mask, Tensor) and mask.shape[1:-1] == (1, 1):
            past.label(mask, "mask", _MASK_AXES, None, ENCODED)
            return mask
    try:
        window = _window_of(function)
        if padding is None and past.is_padded:
            raise Unsupported("attends without the mask")
        if padding is not None and getattr(past.of(padding), "name", None) != MASK:
            raise Unsupported("changes the attention mask")
        if named.get("q_length", 1) != 1:
            raise Unsupported("attends with several tokens in a step")
    except Unsupported as reason:
        recorder.refuse(str(reason))
    else:
        if isinstance(mask, Tensor) and mask.ndim == len(_MASK_AXES):
            past.label(mask, "mask", _MASK_AXES, None, window)
    return mask


def _prompt_mask(_: Recorder, plain: Any, *arguments: Any, **named: Any) -> Any:
    """transformers makes none for a prompt within its window. Here attention decides that, in each
    replay, so that one record serves both sides of the window."""
    window = named.get("local_size")
    mask = plain(*arguments, **named | {"local_size": None} if window else named)
    if mask is None and window:
        mask = plain(*arguments, **named | dict.fromkeys(named.keys() & _SKIPS, False))
        if mask is not None:
            setattr(mask, _NEEDED_FROM, window)
    return mask


def _attention(recorder: Recorder, plain: Any, *arguments: Any) -> Any:
    function = plain(*arguments)
    if recorder.free.is_prime:
        return functools.partial(_attend_to_prompt, recorder, function)
    is_flash = function is flash_attention_forward
    return functools.partial(_attend_by_flash, recorder) if is_flash else function


def _attend_to_prompt(recorder: Recorder, function: Any, *arguments: Any, **named: Any) -> Any:
    """It is called again in each replay, since its kernels are chosen by the length."""

    places = [*enumerate(arguments), *named.items()]
    masks = {at: vars(x)[_NEEDED_FROM] for at, x in places if hasattr(x, _NEEDED_FROM)}

    def attend(*arguments: Any, **named: Any) -> Any:
        tokens = arguments[1].shape[2]
        if idle := [at for at, fewest in masks.items() if tokens < fewest]:
            arguments = tuple(None if at in idle else x for at, x in enumerate(arguments))
            named = {at: None if at in idle else x for at, x in named.items()}
        with without_cudnn(tokens):
            return function(*arguments, **named)[0]

    given, options = plain_sizes((arguments, named))
    with recorder.paused():
        out = attend(*given, **options).clone(memory_format=torch.contiguous_format)
    kinds = (Tensor, nn.Module, Length, bool, int, float, str, type(None))
    if not all(isinstance(each, kinds) for each in (*arguments, *named.values())):
        recorder.refuse("passes an object to its attention")
    recorder.add(recorder.with_autocast(attend), arguments, named, [out])
    return out, None


@contextlib.contextmanager
def without_cudnn(tokens: int) -> Iterator[None]:
    """cuDNN's attention takes 60 ms to set up for each new length, which only long ones repay."""
    flags: Any = torch.backends.cuda
    is_off = (
        tokens <= _MOST_WITHOUT_CUDNN and flags.cudnn_sdp_enabled() and flags.flash_sdp_enabled()
    )
    if is_off:
        flags.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        if is_off:
            flags.enable_cudnn_sdp(True)


def _attend_by_flash(
    recorder: Recorder, module: Any, q: Tensor, k: Tensor, v: Tensor, *more: Any, **named: Any
) -> Any:
    with recorder.paused():
        out = flash_attention_forward(module, q, k, v, *more, **named)[0].contiguous()
    tensors = {name for name, value in named.items() if any(True for _ in leaves(Tensor, value))}
    if (
        len(more) > 1
        or named.get("dropout")
        or tensors - {"position_ids", "s_aux", "attention_mask"}
    ):
        recorder.refuse("attends with dropout, a mask or a bias of its own")
    options = {"scale": named.get("scaling"), "sinks": named.get("s_aux")}
    options |= {"softcap": named.get("softcap") or 0.0, "window": named.get("sliding_window") or 0}
    if getattr(getattr(recorder.past.of(k), "source", None), "is_cross", False):
        options["window"] = options["window"] or None  # as it has no mask
    recorder.past.attend(q, k, v, None, out, **options)
    return out, None
