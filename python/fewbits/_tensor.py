"""QuantizedTensor: packed codes and scales, in arrays of whichever library made them."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn, SupportsIndex

from fewbits import _arrays, _devices, _dtypes
from fewbits._arrays import Adapter, Array
from fewbits._containers import keys
from fewbits._dtypes import DType, Shape
from fewbits._errors import OutOfRangeError
from fewbits._formats import slicing, widening
from fewbits._formats.layout import Layout


class QuantizedTensor:
    """An immutable tensor in 8 bits or fewer. `quantize`, `load` and `from_dict` make one."""

    __module__ = "fewbits"
    __slots__ = ("__weakref__", "_layout", "_parts", "_plans", "_weight")

    _layout: Layout
    _parts: keys.Parts  # contiguous, of one library and device, as the layout describes them
    _weight: Any  # the native descriptor, once an operation has needed it
    _plans: dict[Any, Any]  # see _ops/plan_cache.py

    def __init__(self) -> None:
        raise TypeError("make a QuantizedTensor with quantize, load or QuantizedTensor.from_dict")

    @property
    def format(self) -> str:
        """Its name, such as "nf4", "int8" or "q4_k"."""
        return self._layout.format

    @property
    def shape(self) -> Shape:
        return self._layout.shape

    @property
    def ndim(self) -> int:
        return len(self._layout.shape)

    @property
    def dtype(self) -> DType:
        """The original's, as a NumPy dtype."""
        return self._layout.dtype

    @property
    def blocksize(self) -> int:
        """How many adjacent elements share a scale."""
        return self._layout.blocksize

    @property
    def device(self) -> str:
        return self._adapter.device(self._parts["codes"])

    @property
    def nbytes(self) -> int:
        """Of the codes, scales and tables together."""
        return self._layout.nbytes

    @property
    def codes(self) -> Array:
        """As stored, and of bit planes only the first. NF4 and FP4 have shape (bytes, 1)."""
        return self._adapter.alias(self._parts["codes"])

    @property
    def _adapter(self) -> Adapter:
        return _arrays.accept("the weight", self._parts["codes"])[0]

    def to(self, device: str) -> QuantizedTensor:
        """Moves the tensor.

        Args:
            device: "cpu", "cuda:0" and so on.

        Returns:
            The tensor there, in the same array library if that can hold it.

        Raises:
            ValueError: `device` is not the name of a device.
            BackendError: No library can run there.

        Examples:
            >>> q = fb.quantize(np.ones((8, 64), np.float32))
            >>> q.to("cpu").device
            'cpu'
        """
        return moved(self, _devices.resolve("to: device", device))

    def to_dict(self, name: str) -> dict[str, Array]:
        """The tensor as plain arrays, under bitsandbytes' keys if its format has any.

        Args:
            name: The key of the codes, from which the others derive.

        Returns:
            Arrays that share the tensor's memory.

        Raises:
            TypeError: `name` is not a string.

        Examples:
            >>> q = fb.quantize(np.ones((8, 64), np.float32))
            >>> sorted(q.to_dict("w"))
            ['w', 'w.absmax', 'w.quant_map', 'w.quant_state.bitsandbytes__nf4']
        """
        if not isinstance(name, str):
            raise TypeError(f"to_dict: name must be a string, not {name!r}")
        parts = {part: self._adapter.alias(array) for part, array in self._parts.items()}
        return keys.encode(name, self._layout, parts)

    @staticmethod
    def from_dict(tensors: Mapping[str, Array], name: str) -> QuantizedTensor:
        """The inverse of `to_dict`.

        The keys of int8 do not hold the original dtype, which is taken to be float16.

        Args:
            tensors: Arrays by key. Other keys are ignored.
            name: The key of the codes.

        Returns:
            A tensor that shares the arrays' memory.

        Raises:
            FormatError: A part is missing, or does not fit the others.

        Examples:
            >>> q = fb.quantize(np.ones((8, 64), np.float32))
            >>> fb.QuantizedTensor.from_dict(q.to_dict("w"), "w").shape
            (8, 64)
        """
        if not isinstance(tensors, Mapping) or not isinstance(name, str):
            raise TypeError("from_dict takes a mapping of arrays, and the name of a tensor in it")
        return from_parts(*keys.decode(tensors, name))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a QuantizedTensor with no dimensions has no length")
        return self.shape[0]

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: SupportsIndex | slice) -> QuantizedTensor:
        """One entry of the first axis, or a range of them, with the same decoded values.

        It shares the tensor's codes, unless it starts inside a byte.

        Raises:
            IndexError: The entry does not exist.
            TypeError: `index` is neither an integer nor a slice.
            ValueError: The slice has a step, or would split a block of trellis codes.
        """
        length, stored = len(self), self._stored()
        if isinstance(index, slice):
            start, stop, step = index.indices(length)
            if step != 1:
                raise ValueError(f"a slice of a QuantizedTensor must have step 1, not {step}")
            return assemble(*slicing.cut(stored, start, max(start, stop)))
        if isinstance(index, bool) or not isinstance(index, SupportsIndex):
            raise TypeError(
                f"a QuantizedTensor takes an integer or a slice of its first axis, not "
                f"{type(index).__name__}. To gather rows, use fewbits.embedding"
            )
        if not -length <= (at := operator.index(index)) < length:
            raise OutOfRangeError(f"index {at} is outside a first axis of {length}")
        entry = slicing.cut(stored, at % length, at % length + 1)
        return assemble(*slicing.reshaped(entry, self.shape[1:]))

    def __iter__(self) -> Iterator[QuantizedTensor]:
        return map(self.__getitem__, range(len(self)))

    def _stored(self) -> slicing.Stored:
        check_parts(self._layout, self._parts)
        return slicing.Stored(self._layout, self._parts)

    def __array__(self, *arguments: object, **options: object) -> NoReturn:
        raise TypeError("a QuantizedTensor is not an array: decode it with fewbits.dequantize")

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self._layout.to_text(), self._parts)

    def __repr__(self) -> str:
        nested = ", nested=True" if self._layout.spec.scales == "table" else ""
        try:
            device = f", device={self.device!r}"
        except (TypeError, ValueError):  # as a pytree, it may hold tracers or anything else
            device = ""
        return (
            f"QuantizedTensor({self.format!r}, shape={self.shape}, dtype={self.dtype}, "
            f"blocksize={self.blocksize}{nested}{device})"
        )


def concatenate(tensors: Sequence[QuantizedTensor]) -> QuantizedTensor:
    """Joins tensors along their first axis. The decoded values do not change.

    Args:
        tensors: Of one format, dtype, array library and device, and of one shape but for the first
            size. NF4, FP4 and dynamic8 may differ in their blocksize and nesting.

    Returns:
        The joined tensor. Scales that `quantize` nested become float32.

    Raises:
        TypeError: `tensors` is not a list or tuple of QuantizedTensors.
        ValueError: There are none, or they differ in another way.

    Examples:
        >>> q = fb.quantize(np.ones((8, 64), np.float32))
        >>> fb.concatenate([q, q[:2]]).shape
        (10, 64)
    """
    if not isinstance(tensors, Sequence):
        raise TypeError(f"concatenate: tensors must be a list, not {type(tensors).__name__}")
    if not tensors:
        raise ValueError("concatenate: tensors is empty, but must hold at least one")
    facts = []
    for index, q in enumerate(tensors):
        if not require(f"concatenate: tensors[{index}]", q).shape:
            raise ValueError(f"concatenate: tensors[{index}] has no first axis")
        facts.append(
            {
                "format": q.format,
                "other sizes": q.shape[1:],
                "dtype": q.dtype,
                "array library": q._adapter.name,
                "device": q.device,
            }
        )
        for what, found in facts[-1].items():
            if found != facts[0][what]:
                raise ValueError(
                    f"concatenate: tensors[{index}] has the {what} {found}, but must have that "
                    f"of tensors[0], {facts[0][what]}"
                )
    return assemble(*slicing.join([q._stored() for q in tensors]))


def assemble(layout: Layout, parts: keys.Parts) -> QuantizedTensor:
    """The parts are checked when an operation first uses them."""
    if "jax.numpy" in sys.modules and "fewbits.jax" not in sys.modules:
        _arrays.xla_operations()  # so that it is a pytree
    q = object.__new__(QuantizedTensor)
    q._layout, q._parts, q._weight, q._plans = layout, parts, None, {}
    return q


def from_parts(layout: Layout, parts: Mapping[str, Array]) -> QuantizedTensor:
    """From arrays with the sizes that `layout.parts()` says.

    The codes may be of any dtype, and a part that is held as bits may be bfloat16 or float8.
    """
    shaped = {}
    for name, (shape, dtype) in layout.parts().items():
        adapter, array = _arrays.accept(f"the weight's {name}", parts[name])
        found = adapter.dtype(array)
        fits = math.prod(array.shape) * found.itemsize == math.prod(shape) * dtype.itemsize
        is_bits = found.name.startswith(("bfloat16", "float8")) and dtype.kind != "f"
        if fits and (found == dtype or is_bits or name == "codes"):
            plain = array if adapter.is_contiguous(array) else adapter.copy(array, found)
            array = adapter.view(plain, shape, dtype)
        shaped[name] = array
    check_parts(layout, shaped)
    return assemble(layout, shaped)


def check_parts(layout: Layout, parts: keys.Parts) -> None:
    """Native code trusts the layout, and a pytree's leaves can be swapped for anything."""
    adapter, codes = _arrays.accept("the weight's codes", parts["codes"])
    for name, (shape, dtype) in layout.parts().items():
        label = f"the weight's {name}"
        holder, array = _arrays.accept(label, parts[name])
        if holder is not adapter or adapter.device(array) != adapter.device(codes):
            raise ValueError(f"{label} must be of the same library and device as its codes")
        found = adapter.dtype(array), tuple(array.shape)
        if found != (dtype, shape) or not adapter.is_contiguous(array):
            raise ValueError(
                f"{label} must be contiguous {dtype} of shape {shape}, not {found[0]} of {found[1]}"
            )


def moved(q: QuantizedTensor, device: str, like: Adapter | None = None) -> QuantizedTensor:
    if q.device == device and like in (None, q._adapter):
        return q
    like = like or q._adapter
    return assemble(
        q._layout, {name: _arrays.move(part, device, like) for name, part in q._parts.items()}
    )


def widened(q: QuantizedTensor) -> QuantizedTensor:
    """With codes of 4 or 8 bits."""
    return assemble(*widening.widened(*q._stored())) if q._layout.spec.is_narrow else q


def _unpickle(layout: str, parts: keys.Parts) -> QuantizedTensor:
    return from_parts(Layout.from_text(layout), parts)


def _restore(
    format: str, shape: Shape, dtype: str, blocksize: int, nested: int, parts: keys.Parts
) -> QuantizedTensor:
    """The oldest stored pickles call this."""
    original = _dtypes.resolve("dtype", dtype)
    return from_parts(Layout(format, shape, original, blocksize, nested), parts)


def require(label: str, q: object) -> QuantizedTensor:
    if not isinstance(q, QuantizedTensor):
        raise TypeError(f"{label} must be a QuantizedTensor, not {type(q).__name__}")
    return q
