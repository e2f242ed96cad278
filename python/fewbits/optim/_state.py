"""An optimizer's state, and the functions that make and advance it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from fewbits import _arrays
from fewbits._arrays import Array, HostArray
from fewbits._calls import memory
from fewbits._context import CallContext, stream_handle
from fewbits._devices import CPU
from fewbits._dtypes import FLOAT32, FLOATS, INT64, UINT8, DType, Shape, describe
from fewbits.optim import _rules, _stored
from fewbits.optim._engine import Member, Moment, Team, block_count
from fewbits.optim._pager import Pager
from fewbits.optim._rules import Settings
from fewbits.optim._stored import Contents, Layout


class State:
    """What an optimizer keeps between steps. `init` and `from_dict` make one.

    It lives beside the parameters of its latest step. Do not step it from two threads at once.
    """

    def __init__(self, layout: Layout, contents: Contents) -> None:
        self._layout = layout
        self._contents = contents
        self._teams: dict[tuple[int, ...], Team] = {}  # by the slots in use
        # Kept for good, as a captured graph holds its address.
        self._workspaces: dict[str, tuple[Array, int]] = {}
        self._device = CPU
        self._pager = Pager()
        self._stream: object = None  # of the latest step, if it can be kept alive

    @property
    def optimizer(self) -> str:
        return self._layout.optimizer

    @property
    def bits(self) -> int:
        return self._layout.bits

    @property
    def paged(self) -> bool:
        return self._layout.paged

    @property
    def nbytes(self) -> int:
        """Of the states and their scales, paged ones included."""
        return sum(array.nbytes for array in self._moments())

    def _moments(self) -> Iterator[Array]:
        moments = (moment for column in self._contents.moments.values() for moment in column)
        return (array for moment in moments for array in moment if array is not None)

    def __repr__(self) -> str:
        count = len(self._layout.shapes)
        return f"<fewbits.optim.State: {self.optimizer}, {self.bits}-bit, {count} parameters>"

    def to_dict(self, prefix: str = "optimizer", *, stream: object = None) -> dict[str, HostArray]:
        """Takes a snapshot, for `fewbits.save`.

        Args:
            prefix: The start of every key.
            stream: The stream to wait for. By default that of the latest step.

        Returns:
            NumPy arrays by key.

        Raises:
            TypeError: The state is on a GPU, and `stream` is not a stream.

        Examples:
            >>> params = [np.ones(4, np.float32)]
            >>> state = fb.optim.init("adamw", params)
            >>> fb.save("run.safetensors", state.to_dict())
        """
        waiting: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
        stream = self._stream if stream is None else stream
        if stream is not None and self._device != CPU:
            adapter, _ = _arrays.accept("to_dict: state", self._contents.steps)
            waiting = adapter.use_stream(self._device, stream_handle("to_dict: stream", stream))
        with waiting:
            return _stored.write(self._layout, self._contents, prefix)

    @classmethod
    def from_dict(cls, tensors: Mapping[str, Array], prefix: str = "optimizer") -> State:
        """The inverse of `to_dict`.

        Args:
            tensors: Arrays by key, which are copied. Other keys are ignored.
            prefix: The one that they were saved with.

        Returns:
            A state that moves to its parameters' device at its next step.

        Raises:
            FormatError: A part is missing, misshapen or invalid.

        Examples:
            >>> params = [np.ones(4, np.float32)]
            >>> state = fb.optim.init("adamw", params)
            >>> fb.optim.State.from_dict(state.to_dict()).optimizer
            'adamw'
        """
        if not isinstance(tensors, Mapping):
            raise TypeError(f"from_dict: tensors must be a mapping, not {type(tensors).__name__}")
        return cls(*_stored.read(tensors, prefix))

    def __reduce__(self) -> tuple[Any, ...]:
        return State.from_dict, (self.to_dict(),)

    def _pinned(self, context: CallContext, shape: Shape, dtype: DType) -> HostArray | None:
        """Memory for a moment, if it is to be paged and can be."""
        is_paged = self.paged and context.device != CPU
        return self._pager.empty(shape, dtype, context.device) if is_paged else None

    def _add_slot(self, context: CallContext, slot: int) -> None:
        def zeros(shape: Shape, dtype: DType) -> Array:
            return _zeros(context, shape, dtype, self._pinned(context, shape, dtype))

        self._contents.moments[slot] = [
            Moment(
                zeros(shape, UINT8),
                _zeros(context, (block_count(shape),), FLOAT32),
            )
            if self._layout.is_8bit(shape)
            else Moment(zeros(shape, FLOAT32))
            for shape in self._layout.shapes
        ]

    def _move_to(self, context: CallContext) -> None:
        def move(array: Array, is_moment: bool = False) -> Array:
            host = _arrays.to_numpy(array)
            pinned = self._pinned(context, host.shape, host.dtype) if is_moment else None
            if pinned is None:
                return (
                    context.adapter.from_numpy(host, context.device)
                    if context.device != CPU
                    else host.copy()
                )
            pinned[...] = host
            return pinned

        steps = move(self._contents.steps)
        moments = {
            slot: [
                Moment(move(values, True), None if scales is None else move(scales))
                for values, scales in column
            ]
            for slot, column in self._contents.moments.items()
        }
        self._contents, self._device, self._teams = Contents(steps, moments), context.device, {}

    def _team(self, context: CallContext, settings: Settings) -> Team:
        slots = tuple(settings.slots)
        missing = [slot for slot in slots if slot not in self._contents.moments]
        if (missing or self._device != context.device) and context.on_gpu:
            # This fails under graph capture, where every replay would clear the new state again.
            memory.synchronize(context.backend, context.stream)
        if self._device != context.device:
            self._move_to(context)
        for slot in missing:
            self._add_slot(context, slot)
        if slots not in self._teams:
            steps, moments = self._contents
            self._teams[slots] = Team(
                [
                    Member(shape, {slot: moments[slot][index] for slot in slots}, steps, index)
                    for index, shape in enumerate(self._layout.shapes)
                ]
            )
        return self._teams[slots]

    def _workspace(self, context: CallContext, team: Team, settings: Settings) -> int:
        device = context.backend.device
        if device not in self._workspaces:
            buffer = context.empty((team.workspace_bytes(context, settings),), UINT8)
            self._workspaces[device] = buffer.array, buffer.address
        return self._workspaces[device][1]


def _zeros(
    context: CallContext, shape: Shape, dtype: DType, host: HostArray | None = None
) -> Array:
    if host is None:
        if context.device != CPU:
            return context.zeros(shape, dtype).array
        host = _arrays.NUMPY.empty(shape, dtype, CPU)
    host[...] = 0
    return host


def _as_list(label: str, arrays: Any) -> list[Array]:
    if isinstance(arrays, (list, tuple)):
        return list(arrays)
    if _arrays.adapter_of(arrays) or isinstance(arrays, (str, Mapping, set, frozenset)):
        raise TypeError(f"{label} must be a list of arrays, not one {type(arrays).__name__}")
    try:
        return list(arrays)
    except TypeError:
        raise TypeError(f"{label} must be a list of arrays, not {type(arrays).__name__}") from None


def _shape_of(context: CallContext, name: str, param: Array) -> Shape:
    adapter, plain = _arrays.accept(f"init: {name}", param)
    if adapter.dtype(plain) not in FLOATS:
        raise TypeError(f"init: {name} is {adapter.dtype(plain)} but must be {describe(FLOATS)}")
    context.require_device(name, adapter.device(plain))
    return tuple(plain.shape)


def init(
    optimizer: str,
    params: Iterable[Array],
    *,
    bits: int = 8,
    min_8bit_size: int = 0,
    paged: bool = False,
    stream: object = None,
) -> State:
    """Makes an optimizer's state.

    Args:
        optimizer: "adam", "adamw", "ademamix", "lion", "sgd", "rmsprop", "adagrad", "lamb" or
            "lars".
        params: Arrays on one device.
        bits: 8 or 32.
        min_8bit_size: A parameter of fewer elements keeps 32-bit state.
        paged: Keep the state of GPU parameters in pinned host memory.
        stream: On a GPU, the stream to run on, in place of the array library's current one.

    Returns:
        The state before the first step.

    Raises:
        TypeError: `params` is not a list of float32, float16 or bfloat16 arrays.
        ValueError: It is empty or spans devices, or the optimizer or `bits` is unknown.

    Examples:
        >>> params = [np.ones(4, np.float32)]
        >>> state = fb.optim.init("adamw", params)
        >>> state.optimizer
        'adamw'
    """
    layout = _stored.checked_layout("init", optimizer, bits, min_8bit_size, paged, ())
    params = _as_list("init: params", params)
    if not params:
        raise ValueError("init: params is empty")
    with CallContext("init", "params[0]", params[0], stream) as context:
        shapes = [_shape_of(context, f"params[{index}]", p) for index, p in enumerate(params)]
        steps = _zeros(context, (len(params),), INT64)
        state = State(layout._replace(shapes=shapes), Contents(steps, {}))
        state._device = context.device
        settings = _rules.settings("init", optimizer, {})
        for slot in settings.slots:
            state._add_slot(context, slot)
        state._workspace(context, state._team(context, settings), settings)
        return state


def step(
    state: State,
    params: Iterable[Array],
    grads: Iterable[Array | None],
    *,
    stream: object = None,
    **options: Any,
) -> None:
    """Updates `params` and `state` in place.

    Args:
        state: From `init` or `State.from_dict`.
        params: The arrays that it was made for, in that order.
        grads: One for each. A parameter whose gradient is None sits the step out.
        stream: On a GPU, the stream to run on, in place of the array library's current one.
        **options: Named as in torch.optim; docs/optimizers.md lists them. None is remembered from
            one step to the next. On a GPU, `lr` may be an array there, of one element.

    Raises:
        TypeError: The optimizer has no such option, or an array is not floats.
        ValueError: An option is out of range, or the arrays do not fit the state or share memory.

    Examples:
        >>> params = [np.ones(4, np.float32)]
        >>> state = fb.optim.init("adamw", params)
        >>> fb.optim.step(state, params, [np.ones(4, np.float32)], lr=0.5, weight_decay=0)
        >>> params[0].round(3)
        array([0.5, 0.5, 0.5, 0.5], dtype=float32)
    """
    if not isinstance(state, State):
        raise TypeError(f"step: state must come from fb.optim.init, not be {type(state).__name__}")
    settings = _rules.settings("step", state.optimizer, options)
    params, grads = _as_list("step: params", params), _as_list("step: grads", grads)
    count = len(state._layout.shapes)
    if not len(params) == len(grads) == count:
        raise ValueError(
            f"step: the state is for {count} parameters, but came with {len(params)} params and "
            f"{len(grads)} grads"
        )
    rows = [row for row, grad in enumerate(grads) if grad is not None]
    if not rows:
        return
    if len(rows) < count:
        params, grads = [params[row] for row in rows], [grads[row] for row in rows]
    with CallContext("step", f"params[{rows[0]}]", params[0], stream) as context:
        team = state._team(context, settings)
        state._stream = getattr(context.stream, "owner", None)
        if stream is not None:
            for array in (state._contents.steps, *state._moments()):
                context.use(_arrays.accept("step: state", array)[0], (array,))
        team.step(
            context,
            settings,
            params,
            grads,
            rows=rows if len(rows) < count else None,
            workspace=state._workspace(context, team, settings),
        )
