"""Runs a model on all the samples at once, a layer at a time, whatever its architecture.

Each batch goes through the model's own forward in a thread, which serves as a coroutine: only one
runs at any time. It stops in front of every listed module, until the others have come as far.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import nn

_current = threading.local()


class _Abandoned(BaseException):
    """Unwinds a run whose result nobody needs."""


class Run:
    """One call of a model."""

    def __init__(self, call: Callable[[], object]) -> None:
        self.module: nn.Module | None = None  # in front of which it waits
        self.arguments: tuple[Any, ...] = ()  # of that module
        self._error: Exception | None = None
        self._is_abandoned = False
        self._go, self._stopped = threading.Semaphore(0), threading.Semaphore(0)
        self._thread = threading.Thread(target=self._work, args=(call,), daemon=True)
        self._thread.start()

    def advance(self) -> None:
        """Through the module, and on to the next one or to the end."""
        self.module, self.arguments = None, ()
        self._go.release()
        self._stopped.acquire()
        if self._error is not None:
            raise self._error

    def abandon(self) -> None:
        self._is_abandoned = True
        self._go.release()
        self._thread.join()

    def _work(self, call: Callable[[], object]) -> None:
        _current.run = self
        try:
            self._wait()
            with torch.no_grad():
                call()
        except _Abandoned:
            pass
        except Exception as error:  # for `advance` to raise
            self._error = error
        finally:
            self._stopped.release()

    def _wait(self) -> None:
        self._go.acquire()
        if self._is_abandoned:
            raise _Abandoned


def _stop(module: nn.Module, given: tuple[Any, ...], named: dict[str, Any]) -> None:
    run: Run | None = getattr(_current, "run", None)
    if run is not None:
        run.module, run.arguments = module, (*given, *named.values())
        run._stopped.release()
        run._wait()


# Each module in turn, with the runs that wait in front of it. The caller advances them.
Stops = Iterator[tuple[nn.Module, list[Run]]]


@contextlib.contextmanager
def started(
    model: nn.Module, calls: Sequence[Callable[[], object]], modules: Collection[nn.Module]
) -> Iterator[Stops]:
    with contextlib.ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_pre_hook(_stop, with_kwargs=True))
        runs = []
        for call in calls:
            runs.append(Run(call))
            stack.callback(runs[-1].abandon)
            runs[-1].advance()
        yield _stops(model, runs)


def _stops(model: nn.Module, runs: Sequence[Run]) -> Stops:
    """Runs that have parted, as among experts, meet again since the earliest module goes first."""
    position = {module: index for index, module in enumerate(model.modules())}
    while waiting := [run.module for run in runs if run.module is not None]:
        module = min(waiting, key=position.__getitem__)
        yield module, [run for run in runs if run.module is module]
