"""QuantState: all of a blockwise-quantized tensor but its codes, as bitsandbytes lays it out."""

from __future__ import annotations

import copy
import functools
import json
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.compiler import is_compiling

from fewbits import _checks, _dtypes
from fewbits._arrays.torch_runner import is_observed
from fewbits._containers import bitsandbytes
from fewbits._containers.bitsandbytes import PART_KEYS, STATE_KEY
from fewbits._dtypes import FLOAT_NAMES
from fewbits._errors import FormatError
from fewbits._formats.layout import FOUR_BIT, Layout, check_blocksize
from fewbits._formats.levels import four_bit_table
from fewbits._ops import codec
from fewbits.torch import _checkpoint, _parts
from fewbits.torch._parts import Pair, WeightParts, stationary

_DTYPES = {name: getattr(torch, name) for name in FLOAT_NAMES}


def is_4bit(layout: Layout) -> bool:
    """Whether a QuantState can describe the weight."""
    return layout.format in FOUR_BIT and bitsandbytes.holds(layout)


@functools.lru_cache(4096)
def _layout_text(format: Any, shape: Any, dtype: Any, blocksize: Any, nested: Any) -> str:
    if format != "int8":
        format = _checks.choice("the weight's quant_type", format, FOUR_BIT)
        blocksize = check_blocksize("the weight's blocksize", format, blocksize)
    if shape is None:
        raise ValueError("the weight's QuantState has no shape")
    original = _dtypes.resolve("dtype", dtype if dtype in _DTYPES.values() else torch.float32)
    return Layout(format, tuple(map(int, shape)), original, blocksize, nested).to_text()


def _constant_layout_text(*fields: Any) -> str:
    return _layout_text(*fields)


# This is torch.compiler.assume_constant_result, less the seconds that importing it takes.
vars(_constant_layout_text)["_dynamo_marked_constant"] = True


def _traced_layout_text(format: Any, shape: Any, dtype: Any, blocksize: Any, nested: Any) -> str:
    """A graph holds the layout as text, so it is specialized on these numbers."""
    sizes = tuple([operator.index(size) for size in shape])
    blocks = None if blocksize is None else operator.index(blocksize)
    return _constant_layout_text(format, sizes, dtype, blocks, operator.index(nested))


def int8_parts(codes: Tensor, scales: Tensor) -> WeightParts:
    text = _traced_layout_text if is_observed() else _layout_text
    return WeightParts((codes, scales), text("int8", codes.shape, torch.float16, None, 0))


def store(codes: Tensor, storage: torch.dtype) -> Tensor:
    """The same bytes as a column of another type: FSDP shards only floats."""
    if codes.numel() % storage.itemsize:
        raise ValueError(
            f"quant_storage is {storage}, but {codes.numel()} bytes of codes do not fill a whole "
            "number of those; use torch.uint8"
        )
    return codes.view(-1).view(storage).unsqueeze(1)


def pack_dict_to_tensor(source_dict: Mapping[str, Any]) -> Tensor:
    """JSON text as uint8, which safetensors can hold."""
    return torch.frombuffer(bytearray(json.dumps(source_dict).encode()), dtype=torch.uint8)


def unpack_tensor_to_dict(tensor_data: Tensor) -> dict[str, Any]:
    """The inverse of pack_dict_to_tensor."""
    if tensor_data.dtype != torch.uint8:
        raise ValueError(f"packed JSON must be uint8, not {tensor_data.dtype}")
    fields: dict[str, Any] = json.loads(tensor_data.cpu().numpy().tobytes())
    return fields


class QuantState:
    """The scales (`absmax`), table (`code`) and layout of a quantized tensor.

    If it is nested, `absmax` holds 8-bit codes, which `state2` decodes and `offset` is added to.
    """

    __module__ = "fewbits.torch"

    _layout: tuple[Any, str] = (None, "")  # as text, with the nested blocksize that it is for
    valid_quant_types = FOUR_BIT
    valid_qs_type_keys: ClassVar = [f"bitsandbytes__{name}" for name in ("fp4", "nf4")]
    valid_qs_keys: ClassVar = [
        *(*PART_KEYS.values(), "quant_state", "quant_type", "blocksize", "dtype", "shape"),
        *("nested_blocksize", "nested_dtype", "nested_offset"),
    ]

    def __init__(
        self,
        absmax: Tensor,
        shape: Sequence[int] | None = None,
        code: Tensor | None = None,
        blocksize: int | None = None,
        quant_type: str | None = None,
        dtype: torch.dtype | None = None,
        offset: Tensor | float | None = None,
        state2: QuantState | None = None,
    ) -> None:
        if code is None and quant_type in FOUR_BIT:
            code = torch.from_numpy(four_bit_table(quant_type)).to(absmax.device)
        self.absmax = absmax
        self.shape: Any = shape
        self.code = code
        self.blocksize: Any = blocksize
        self.quant_type: Any = quant_type
        self.dtype = dtype
        self.offset: Any = offset
        self.state2 = state2
        self.nested = state2 is not None
        self._convert(lambda part: part.float() if part.is_floating_point() else part)

    def __setattr__(self, name: str, value: Any) -> None:
        """Programs edit a state, and every call reads it, so it is put in order here."""
        if name == "shape" and value is not None:
            value = torch.Size(value)
        elif name == "offset" and value is not None and not isinstance(value, Tensor):
            value = torch.tensor(value, dtype=torch.float32, device=self.absmax.device)
        super().__setattr__(name, value)
        if name in ("shape", "blocksize", "quant_type", "dtype"):
            vars(self).pop("_layout", None)

    @classmethod
    def from_dict(
        cls, qs_dict: Mapping[str, Any], device: torch.device | str | int | None
    ) -> QuantState:
        """The inverse of `as_dict`. Keys may start with the weight's name."""
        fields = {key.rpartition(".")[2]: value for key, value in qs_dict.items()}
        texts = [value for key, value in qs_dict.items() if STATE_KEY in key]
        if len(texts) > 1 or not (texts or "quant_type" in fields):
            raise FormatError(f"expected one {STATE_KEY}nf4 or ..fp4 among {list(qs_dict)}")
        try:
            for text in texts:
                fields.update(unpack_tensor_to_dict(text))
            state = cls._from_fields(fields)
        except KeyError as error:
            raise FormatError(f"the quantization state lacks {error}") from None
        except (AttributeError, RuntimeError, TypeError, ValueError) as error:
            raise FormatError(f"the quantization state is malformed: {error}") from None
        if device is not None:
            state.to(device)
        return state

    def as_dict(self, packed: bool = False) -> dict[str, Any]:
        """With `packed`, only tensors: what a checkpoint holds beside the codes."""
        parts, nested = {"scales": self.absmax, "table": self.code}, None
        inner = self.state2
        if inner is not None and (self.nested or self.absmax.dtype is torch.uint8):
            # safetensors refuses tensors that share memory, as one table for all layers would.
            parts |= {"nested_scales": inner.absmax, "nested_table": copy.deepcopy(inner.code)}
            nested = inner.blocksize, math.nan if self.offset.is_meta else self.offset.item()
        dtype, shape = str(self.dtype).removeprefix("torch."), self.shape
        shape = None if shape is None else tuple(shape)
        fields = bitsandbytes.state_fields(self.quant_type, self.blocksize, dtype, shape, nested)
        if packed:
            fields = {f"{STATE_KEY}{self.quant_type}": pack_dict_to_tensor(fields)}
        return {PART_KEYS[name]: part for name, part in parts.items()} | fields

    def to(self, device: torch.device | str | int) -> QuantState:
        """Moves it, in place."""
        self._convert(lambda part: part.to(device))
        return self

    def __getitem__(self, index: int) -> Any:
        """The state was once a list, and old programs unpack it."""
        nesting = [self.offset, self.state2] if self.nested else None
        fields = [self.absmax, self.shape, self.dtype, self.blocksize, nesting, self.quant_type]
        return fields[index]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, QuantState):
            return NotImplemented
        pairs = (
            (value, vars(other).get(name)) for name, value in vars(self).items() if name[0] != "_"
        )
        return all(
            isinstance(b, Tensor) and torch.equal(a.cpu(), b.cpu())
            if isinstance(a, Tensor)
            else a == b
            for a, b in pairs
        )

    # Keys of a state_dict as attributes, for torch.distributed.checkpoint.
    @property
    def bitsandbytes__nf4(self) -> Tensor:
        text: Tensor = self.as_dict(packed=True)[f"{STATE_KEY}{self.quant_type}"]
        return text

    bitsandbytes__fp4 = bitsandbytes__nf4

    @classmethod
    def _from_fields(cls, fields: Mapping[str, Any]) -> QuantState:
        offset = inner = None
        if "nested_absmax" in fields or "nested_offset" in fields:
            offset = float(fields["nested_offset"])
            table, size = fields["nested_quant_map"], fields["nested_blocksize"]
            inner = cls(fields["nested_absmax"], None, table, size, None, torch.float32)
        # Any of PyTorch's names will do, such as "half".
        name = str(getattr(torch, fields["dtype"], fields["dtype"])).removeprefix("torch.")
        dtype = _DTYPES[_checks.choice("dtype", name, _DTYPES)]
        names = ("absmax", "shape", "quant_map", "blocksize", "quant_type")
        absmax, shape, code, blocksize, quant_type = (fields[name] for name in names)
        return cls(absmax, shape, code, blocksize, quant_type, dtype, offset, inner)

    @classmethod
    def _from_parts(cls, weight: WeightParts) -> QuantState:
        layout, (_, scales, *nested) = Layout.from_text(weight.layout), weight.parts
        if not is_4bit(layout):
            raise FormatError(
                f"it is {layout.format} in a layout that bitsandbytes' 4-bit layers cannot hold; "
                "QuantizedLinear and QuantizedEmbedding hold any format"
            )
        offset = inner = None
        if nested:
            inner = cls(nested[0], None, nested[1], layout.nested_blocksize, None, torch.float32)
            offset = nested[2].view(())
        fields = (layout.shape, None, layout.blocksize, layout.format, _DTYPES[layout.dtype.name])
        state = cls(scales, *fields, offset, inner)
        state._layout = layout.nested_blocksize, weight.layout
        return state

    @classmethod
    def _quantize(cls, values: Tensor, format: str, **options: Any) -> tuple[Tensor, QuantState]:
        q = codec.quantize(values, _checks.choice("quant_type", format, FOUR_BIT), **options)
        weight = _parts.from_tensor(q)
        return weight.parts[0], cls._from_parts(weight)

    def _check(self, codes: Tensor) -> None:
        """Raises a FormatError unless the state is whole and fits these codes."""
        if not self.absmax.is_meta:
            saved = {f"weight.{key}": value for key, value in self.as_dict(packed=True).items()}
            _checkpoint.read({"weight": codes, **saved}, "weight")

    def _pack(self, codes: Tensor) -> WeightParts:
        return WeightParts(*self._pair(codes))

    def _pair(self, codes: Tensor) -> Pair:
        scales, inner = self.absmax, self.state2
        parts: Any = (codes, scales)
        nested = 0
        # Programs that decode nested scales in place may leave state2 behind.
        if inner is not None and (self.nested or scales.dtype is torch.uint8):
            parts, nested = (codes, scales, inner.absmax, inner.code, self.offset), inner.blocksize
        known, text = self._layout
        if known != nested:
            fields = self.quant_type, self.shape, self.dtype, self.blocksize, nested
            if is_compiling():
                return parts, _traced_layout_text(*fields)
            text = _layout_text(*fields)
            self._layout = nested, text
        return parts, text

    def _convert(self, convert: Callable[[Tensor], Tensor]) -> None:
        for name in ("absmax", "code", "offset"):
            part = getattr(self, name)
            if part is not None:
                setattr(self, name, stationary(convert(part)))
        if self.state2 is not None:
            self.state2 = self.state2._map(convert)

    def _map(self, convert: Callable[[Tensor], Tensor]) -> QuantState:
        twin = copy.copy(self)
        twin._convert(convert)
        return twin
