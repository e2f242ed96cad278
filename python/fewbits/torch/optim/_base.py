"""What all the optimizers share: grouping parameters into native calls, saving and loading."""

from __future__ import annotations

import functools
import itertools
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch._compile import _disable_dynamo

from fewbits import _checks
from fewbits._context import CallContext
from fewbits._errors import FormatError
from fewbits.optim import _rules
from fewbits.optim._engine import Team
from fewbits.torch.optim import _groups, _layout, _saved, _sharding
from fewbits.torch.optim._groups import Config
from fewbits.torch.optim._layout import Entry, Part
from fewbits.torch.optim._overrides import GlobalOptimManager

Group = dict[str, Any]
_ARGS = {"optim_bits": 32, "min_8bit_size": 4096, "max_unorm": 0.0, "skip_zeros": False}


class _Batch(NamedTuple):
    """Parameters of one group that one native call can step."""

    override: Mapping[str, Any]
    process_groups: tuple[Any, ...]
    params: list[torch.Tensor]
    shards: list[torch.Tensor]  # this rank's part of each
    grads: list[torch.Tensor]


class _Loaded:
    """Gets an entry past torch.optim, which would cast its tensors to the parameter's dtype."""

    def __init__(self, entry: Entry) -> None:
        self.entry = entry


class Optimizer(torch.optim.Optimizer):
    """The base of every optimizer here. `options` are those of fb.optim.step for `family`."""

    def __init__(
        self,
        family: str,
        params: Iterable[Any],
        *,
        args: object = None,
        is_paged: bool = False,
        capturable: bool = False,
        **options: Any,
    ) -> None:
        label = type(self).__name__
        self._family = family
        self.is_paged = _checks.flag(f"{label}: is_paged", is_paged)
        self._capturable = _checks.flag(f"{label}: capturable", capturable)
        self._teams: dict[object, tuple[list[Any], Team]] = {}
        # As in bitsandbytes, these belong to the optimizer and are not saved with its groups.
        shared = {key: options.pop(key, default) for key, default in _ARGS.items()}
        self.args = types.SimpleNamespace(**shared) if args is None else args
        _rules.settings(label, family, options)
        defaults = _groups.with_betas(family, options)
        self._configure(defaults, {})
        super().__init__(params, defaults)

    def __getstate__(self) -> dict[str, Any]:
        self._wait_for_paged_state()
        own = {key: vars(self)[key] for key in ("_family", "_capturable", "is_paged", "args")}
        return {**super().__getstate__(), **own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._teams = {}
        for key, entry in self.state.items():
            if isinstance(entry, _Loaded):
                self.state[key] = entry.entry

    def _configure(self, group: Group, override: Mapping[str, Any]) -> Config:
        args = {key: getattr(self.args, key, default) for key, default in _ARGS.items()}
        return _groups.configure(type(self).__name__, self._family, args, group, override)

    @_disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every parameter that has a gradient. Returns what `closure` does."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step_groups([(group, group["params"]) for group in self.param_groups])
        return loss

    @torch.no_grad()
    def _step_groups(self, groups: Sequence[tuple[Group, Sequence[torch.Tensor]]]) -> None:
        overrides = GlobalOptimManager.get_instance()._configs()
        # Every option is checked before anything changes.
        work = [
            ((index, key), batch, self._configure(group, batch.override))
            for index, (group, params) in enumerate(groups)
            for key, batch in _batches(params, overrides).items()
        ]
        known, self._teams = self._teams, {}
        for key, batch, config in work:
            with CallContext(type(self).__name__, "params[0]", batch.shards[0]) as context:
                has_graphs = not context.device.startswith(("cpu", "xpu"))
                capturing = has_graphs and torch.cuda.is_current_stream_capturing()
                if capturing and not self._capturable:
                    raise RuntimeError("to capture a step, make the optimizer with capturable=True")
                entries = [self.state[param] for param in batch.params]
                parts = _layout.parts_in_use(self._family, config.settings.slots)
                signature, team = known.get(key, (None, None))
                if (
                    team is None
                    or context.staged
                    or signature != self._signature(batch, entries, parts)
                ):
                    team = self._assemble(batch, entries, parts, config, capturing)
                    signature = self._signature(batch, entries, parts)
                self._teams[key] = signature or [], team
                self._step_batch(context, team, batch, entries, config)
                team.release()  # so that state which is offloaded or dropped frees its memory

    def _step_batch(
        self, context: CallContext, team: Team, batch: _Batch, entries: list[Entry], config: Config
    ) -> None:
        steps = None if self._capturable else [entry["step"] + 1 for entry in entries]
        groups = batch.process_groups
        share = functools.partial(_sharding.add_up, groups) if groups else None
        team.step(
            context, config.settings, batch.shards, batch.grads, steps=steps, share_norms=share
        )
        for entry, step in zip(entries, steps or (), strict=False):
            entry["step"] = step

    def _signature(self, batch: _Batch, entries: list[Entry], parts: list[Part]) -> list[Any]:
        """Changes if the parameters do, or if anyone replaces or moves a tensor of their state."""
        keys = [key for part in parts for key in (part.values, part.scales)]
        keys += ["step"] * self._capturable
        tensors = [entry[key] for key in keys for entry in entries if key in entry]
        return [
            keys,
            list(map(id, batch.params)),
            list(map(len, entries)),
            list(map(torch.Tensor.data_ptr, tensors)),
            list(map(torch.Tensor.numel, tensors)),
        ]

    def _assemble(
        self,
        batch: _Batch,
        entries: list[Entry],
        parts: list[Part],
        config: Config,
        capturing: bool,
    ) -> Team:
        """Makes any state that is missing, and brings it all within the parameters' reach."""
        members = []
        for param, shard, entry in zip(batch.params, batch.shards, entries, strict=True):
            held = [entry[part.values].dtype for part in _layout.parts_held(self._family, entry)]
            is_8bit = held[0] == torch.uint8 if held else config.is_8bit(param.numel())
            missing = [part for part in parts if part.values not in entry]
            if capturing and (missing or "step" not in entry):
                raise RuntimeError("take one step before capturing, to make the optimizer's state")
            for part in missing:
                _layout.add_part(entry, part, shard, is_8bit, self.is_paged)
            for part in parts:
                label = f"{type(self).__name__}: the state of a parameter"
                _layout.require_fit(ValueError, label, entry, part, shard.shape)
            self._place(entry, shard, copy=False)
            members.append(_layout.member_of(entry, parts, shard.shape))
        return Team(members)

    def _place(self, entry: Entry, shard: torch.Tensor, *, copy: bool) -> None:
        for part in _layout.parts_held(self._family, entry):
            entry[part.values] = _layout.place(entry[part.values], shard, self.is_paged, copy=copy)
            if part.scales in entry:
                entry[part.scales] = _layout.place(entry[part.scales], shard, False, copy=copy)
        step = entry.get("step", 0)
        if self._capturable:
            entry["step"] = torch.as_tensor(step, dtype=torch.int64, device=shard.device).reshape(
                ()
            )
        else:
            entry["step"] = int(step)

    def _wait_for_paged_state(self) -> None:
        """The host can read it at any time, even while a step is writing it."""
        if self.is_paged:
            for device in {p.device for group in self.param_groups for p in group["params"]}:
                if device.type == "cuda":
                    torch.cuda.synchronize(device)
                elif device.type == "xpu":
                    torch.xpu.synchronize(device)

    def _indexed(self, groups: list[Group]) -> Iterator[tuple[Any, torch.Tensor, Config]]:
        """Pairs the keys in a state dict's groups with this optimizer's parameters."""
        overrides = GlobalOptimManager.get_instance()._configs()
        for saved, group in zip(groups, self.param_groups, strict=True):
            config = self._configure(saved, {})
            for key, param in zip(saved["params"], group["params"], strict=True):
                override = overrides.get(id(param))
                yield key, param, self._configure(saved, override) if override else config

    def state_dict(self) -> dict[str, Any]:
        """In bitsandbytes' form. As in torch.optim, its tensors are the live ones."""
        with self.register_state_dict_post_hook(lambda _, saved: self._export(saved), prepend=True):
            return super().state_dict()

    def _export(self, saved: dict[str, Any]) -> dict[str, Any]:
        self._wait_for_paged_state()
        state = dict(saved["state"])
        for key, param, config in self._indexed(saved["param_groups"]):
            entry = state.get(key)
            if not entry:
                continue
            if _sharding.is_distributed(param):
                entry = _sharding.wrap(self._family, entry, param)
            tensors = {name: value for name, value in entry.items() if name != "step"}
            if config.settings.measures:  # bitsandbytes' scratch, which it expects to find
                tensors["unorm_vec"] = torch.zeros(1, dtype=torch.float32, device=param.device)
            state[key] = {"step": int(entry.get("step", 0)), _saved.NESTED_KEY: tensors}
        groups = [_groups.with_betas(self._family, group) for group in saved["param_groups"]]
        return {**saved, "state": state, "param_groups": groups}

    def torch_state_dict(self) -> dict[str, Any]:
        """A float32 copy that torch.optim's Adam, AdamW, SGD, RMSprop or Adagrad can load."""
        if not _saved.torch_keys(self._family):
            raise ValueError(f"torch.optim has no optimizer with the state of {self._family}")
        self._wait_for_paged_state()
        saved, state = super().state_dict(), {}
        for key, param, _ in self._indexed(saved["param_groups"]):
            if entry := saved["state"].get(key):
                state[key] = {"step": torch.tensor(float(entry["step"]), device="cpu")}
                for name, values in _saved.to_torch_keys(self._family, entry).items():
                    distributed = _sharding.is_distributed(param)
                    state[key][name] = (
                        _sharding.wrap_values(values, param) if distributed else values
                    )
        groups = [_groups.for_torch(self._family, group) for group in saved["param_groups"]]
        return {"state": state, "param_groups": groups}

    def load_state_dict(self, state_dict: dict[str, Any], move_to_device: bool = True) -> None:
        """Copies state that fewbits, bitsandbytes or torch.optim saved.

        Damaged state is a FormatError, and changes nothing. Without `move_to_device`, tensors stay
        on their device until the next step.
        """
        hook = functools.partial(Optimizer._import, move_to_device=move_to_device)
        with self.register_load_state_dict_pre_hook(hook):
            super().load_state_dict(state_dict)

    def _import(self, saved: dict[str, Any], move_to_device: bool) -> dict[str, Any]:
        try:
            state, groups = dict(saved["state"]), saved["param_groups"]
            sizes = [len(group["params"]) for group in groups]
        except (KeyError, TypeError, ValueError) as error:
            raise FormatError(f"this is not an optimizer's state dict: {error!r}") from None
        if sizes != [len(group["params"]) for group in self.param_groups]:
            return saved  # for torch.optim to refuse in its usual words
        groups = [
            {**_groups.with_betas(self._family, own), **_groups.with_betas(self._family, group)}
            for own, group in zip(self.param_groups, groups, strict=True)
        ]
        for key, param, config in self._indexed(groups):
            if key not in state:
                continue
            label, shard = f"the state of parameter {key}", _sharding.local(param)
            entry = _sharding.unwrap(label, _saved.flatten(label, state[key]), param)
            entry = _saved.read(label, self._family, entry, shard, config.is_8bit(param.numel()))
            if entry:
                self._place(
                    entry, shard if move_to_device else entry.get("state1", shard), copy=True
                )
            state[key] = _Loaded(entry)
        return {**saved, "state": state, "param_groups": groups}


def _batches(
    group: Sequence[Any], overrides: Mapping[int, Mapping[str, Any]]
) -> dict[object, _Batch]:
    if len(set(map(id, group))) < len(group):  # torch.optim only warns of a parameter listed twice
        group = list(dict.fromkeys(group))
    grads = [param.grad for param in group]
    present = [grad is not None for grad in grads]
    params, grads = (list(itertools.compress(each, present)) for each in (group, grads))
    uniform = (
        len({param.device for param in params}) == 1
        and set(map(type, params)) == {torch.nn.Parameter}
        and overrides.keys().isdisjoint(map(id, params))
    )
    if uniform:  # the usual case, without a loop in Python
        return {params[0].device: _Batch({}, (), params, params, grads)}

    batches: dict[object, _Batch] = {}
    for param, grad in zip(params, grads, strict=True):
        override, shard = overrides.get(id(param), {}), param
        groups: tuple[Any, ...] = ()
        if _sharding.is_distributed(param):
            shard, grad = _sharding.local(param), _sharding.local_gradient(param)
            groups = _sharding.groups_of(param)
        key = (shard.device, groups, *((name, id(value)) for name, value in override.items()))
        if key not in batches:
            batches[key] = _Batch(override, groups, [], [], [])
        batch = batches[key]
        batch.params.append(param)
        batch.shards.append(shard)
        batch.grads.append(grad)
    return batches
