"""Runs the kernels of a transformer's layers on any backend, for the conformance suite."""

import numpy as np
import pytest
from fewbits import _dtypes, _loader
from fewbits._calls import layers, memory

ROUNDING = {"float32": 1e-5, "float16": 2.0**-10, "bfloat16": 2.0**-7}
_INTEGERS = {"int32": layers.INT32, "int64": layers.INT64, "uint8": layers.BYTE}
_WITHOUT_DTYPE = ("multiply_dense", "interpret", "sample", "convolve", "recur", "short_convolve")
_WITHOUT_DTYPE += ("short_convolve_backward", "apply_delta_rule", "apply_delta_rule_backward")
_WITHOUT_DTYPE += ("combine_backward", "pack_factors")


class Bench:
    """Puts arrays where a backend can reach them, amid poison, and runs calls on them."""

    def __init__(self, place, dtype):
        if place.backend.startswith("xpu"):
            pytest.skip("PyTorch's operators serve on XPU")
        self.place, self.backend = place, _loader.backend_for(place.device)
        self.dtype, self.rounding = _dtypes.named(dtype), ROUNDING[dtype]
        self.code, self.random = _dtypes.CODES[self.dtype], np.random.default_rng(0)
        self._fences = []

    def put(self, values, dtype=None):
        array, check = self.place.fenced(np.ascontiguousarray(values).astype(dtype or self.dtype))
        self._fences.append((array, check))
        return array

    def normal(self, *shape, scale=1.0, dtype=None):
        return self.put(self.random.standard_normal(shape) * scale, dtype)

    def blank(self, *shape, dtype=None):
        return self.put(np.full(shape, np.nan if dtype is None else -1), dtype)

    def get(self, array):
        return self.place.get(array).astype(np.float64)

    def at(self, array):
        return self.place.adapter.address(array)

    def strided(self, array, view=lambda values: values):
        """An fb_strided for what `view` makes of the array in NumPy."""
        whole = self.place.get(array)
        part, size = view(whole), whole.itemsize
        strides = [0] * layers.AXES + [stride // size for stride in part.strides]
        element = _INTEGERS.get(whole.dtype.name) or _dtypes.CODES[whole.dtype]
        return (
            self.at(array) + part.ctypes.data - whole.ctypes.data,
            element,
            strides[-layers.AXES :],
        )

    def run(self, name, **fields):
        plain = {key: self.at(v) if hasattr(v, "shape") else v for key, v in fields.items()}
        if name not in _WITHOUT_DTYPE:
            plain["dtype"] = self.code
        self.backend.check(layers.bind(self.backend, name, plain)(0))
        if self.place.on_gpu:
            memory.synchronize(self.backend, 0)
        self.check_fences()

    def check_fences(self):
        for _, check in self._fences:
            check()

    def assert_close(self, array, expected, view=lambda values: values):
        errors = np.linalg.norm(view(self.get(array)) - expected, axis=-1)
        assert (errors <= self.rounding * np.linalg.norm(expected, axis=-1)).all()


def op(operation, operand=None, function="identity", rounding=0, constant=0, index=0, step=0):
    """An fb_instruction. `operand` is a place, or an fb_strided."""
    place, array = (operand or "zero", ()) if type(operand) is not tuple else ("array", operand)
    codes = (
        layers.OPCODES.index(operation),
        layers.PLACES.index(place),
        layers.FUNCTIONS.index(function),
    )
    return *codes, rounding, constant, index, step, array


def programs_of(*programs):
    """The fields of an fb_programs, from each one's shape and instructions."""
    shapes = [(((1,) * layers.AXES + shape)[-layers.AXES :], len(code)) for shape, code in programs]
    code = [each for _, own in programs for each in own]
    return {"count": len(programs), "programs": shapes, "instructions": code}


def rms_norm(x, weight, eps):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * weight


def sigmoid(x):
    return 0.5 + 0.5 * np.tanh(x / 2)
