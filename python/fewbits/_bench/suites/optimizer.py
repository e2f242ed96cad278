"""An optimizer's step, host time included: on one large tensor, and on many small ones."""

from __future__ import annotations

import argparse
import functools
import importlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import fewbits as fb
from fewbits._arrays import Array
from fewbits._bench import arguments
from fewbits._bench.harness import Harness
from fewbits._bench.report import FLOOR, OURS, PEER, Result
from fewbits._dtypes import FLOAT32, Shape

_CLASSES = {
    name.lower(): name
    for name in ("Adam", "AdamW", "AdEMAMix", "Lion", "SGD", "RMSprop", "Adagrad", "LAMB", "LARS")
}
_FUSED = ("adam", "adamw", "sgd")  # in torch.optim, on every device
_AGREEMENT_TOLERANCE = 2e-2  # of the first step, which peers round differently in 16 bits
_LR = 0.25  # large enough to show in bfloat16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--optimizers", nargs="+", choices=list(_CLASSES), default=["adamw"])
    parser.add_argument("--bits", type=int, choices=(8, 32), default=8)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--paged", action="store_true", help="only fewbits' state is paged")
    parser.add_argument(
        "--elements", type=arguments.count, help="by default 2^27 on a GPU, 2^24 on the CPU"
    )
    parser.add_argument("--tensors", type=arguments.count, help="of 16 x 4096; by default 448")


def run(options: argparse.Namespace, harness: Harness) -> Iterator[Result]:
    count = options.elements or 1 << (16 if harness.quick else 27 if harness.on_gpu else 24)
    tensors = options.tensors or (2 if harness.quick else 448)
    for name in options.optimizers:
        yield _measure(options, harness, name, 1, (count,))
        yield _measure(options, harness, name, tensors, (16, 4096))


def _measure(
    options: argparse.Namespace, harness: Harness, name: str, count: int, shape: Shape
) -> Result:
    dtype = harness.dtype(options.dtype)
    start, grads = ([harness.random(shape, dtype) for _ in range(count)] for _ in range(2))
    rule: dict[str, Any] = {"lr": _LR, **({"momentum": 0.9} if name in ("sgd", "lars") else {})}
    clipping = {"lamb": {"max_unorm": 100.0}, "lars": {"max_unorm": 100.0}}.get(name, {})
    rule |= clipping  # too loose to bind, as bitsandbytes has none in 8 bits

    def time(step: Callable[[], object]) -> float:
        return harness.time(lambda _: step(), [None], eager=True)

    params = [harness.adapter.copy(param, dtype) for param in start]
    state = fb.optim.init(name, params, bits=options.bits, paged=options.paged)
    step = functools.partial(fb.optim.step, state, params, grads, **rule)
    step()
    expected = harness.adapter.copy(params[-1], FLOAT32)
    moved = 3 * count * math.prod(shape) * dtype.itemsize + 2 * state.nbytes
    times: dict[str, float | None] = {OURS: time(step)}
    if harness.torch:
        times["[fb.optim]"] = times[OURS]
    del params, state, step

    for label, make in _classes(options, harness, name).items():
        tensors = _parameters(harness, start, grads)
        optimizer = make(tensors, **rule)
        optimizer.step()
        harness.check(label, tensors[-1].detach(), expected, _AGREEMENT_TOLERANCE)
        times[label] = time(optimizer.step)
    times[FLOOR] = harness.floor(moved)
    case = {"optimizer": f"{name} {options.bits}-bit", "dtype": dtype.name}
    return Result({**case, "tensors": f"{count} of {'x'.join(map(str, shape))}"}, times, {})


def _classes(
    options: argparse.Namespace, harness: Harness, name: str
) -> dict[str, Callable[..., Any]]:
    """Like is timed against like: every one is a torch.optim.Optimizer."""
    if not harness.torch:
        return {}
    ours = getattr(importlib.import_module("fewbits.torch.optim"), _CLASSES[name])
    makers: dict[str, Callable[..., Any]] = {
        OURS: functools.partial(ours, optim_bits=options.bits, is_paged=options.paged)
    }
    if harness.bnb and not (harness.on_gpu and options.bits == 8 and name in ("lamb", "lars")):
        theirs = getattr(harness.bnb.optim, _CLASSES[name])
        makers[PEER] = functools.partial(theirs, optim_bits=options.bits)
    if name in _FUSED:
        fused = getattr(harness.torch.optim, _CLASSES[name])
        makers["torch fused"] = functools.partial(fused, fused=True)
    return makers


def _parameters(harness: Harness, start: list[Array], grads: list[Array]) -> list[Array]:
    params = [harness.torch.nn.Parameter(harness.as_torch(array).clone()) for array in start]
    for param, grad in zip(params, grads, strict=True):
        param.grad = harness.as_torch(grad)
    return params
