"""What all the optimizers share: grouping parameters into native calls, saving and loading."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._compile import _disable_dynamo

from fewbits import _checks
from fewbits._context import CallContext
from fewbits._errors import FormatError
from fewbits.optim import _rules
from fewbits.optim._engine import Team
from fewbits.optim._pager import Pager
from fewbits.torch.optim import _batches, _groups, _layout, _origin, _saved, _sharding
from fewbits.torch.optim._batches import Batch, Plan
from fewbits.torch.optim._groups import Config
from fewbits.torch.optim._layout import Entry
from fewbits.torch.optim._overrides import GlobalOptimManager

Group = dict[str, Any]
_ARGS = {"optim_bits": 32, "min_8bit_size": 4096, "max_unorm": 0.0, "skip_zeros": False}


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
        # As in bitsandbytes, these belong to the optimizer and are not saved with its groups.
        shared = {key: options.pop(key, default) for key, default in _ARGS.items()}
        args = types.SimpleNamespace(**shared) if args is None else args
        self._set_up(family, args, is_paged, capturable)
        if "betas" in options:
            options["betas"] = _groups.parsed_betas(options["betas"])
        _rules.settings(label, family, options)
        defaults = _groups.with_betas(family, options)
        _groups.configure(label, family, self._shared_options(), defaults, {}, scheduled=False)
        super().__init__(params, defaults)
        self.defaults = _groups.for_schedulers(family, defaults, self.param_groups)

    def _set_up(self, family: str, args: object, is_paged: bool, capturable: bool) -> None:
        label = type(self).__name__
        self._family, self.args = family, args
        self.is_paged = _checks.flag(f"{label}: is_paged", is_paged)
        self._capturable = _checks.flag(f"{label}: capturable", capturable)
        self._plans: dict[object, Plan] = {}
        self._host_memory = Pager()

    def add_param_group(self, param_group: Group) -> None:
        """As in torch.optim. The group gets bitsandbytes' keys."""
        defaults, self.defaults = self.defaults, self._with_betas(self.defaults)
        try:
            super().add_param_group(param_group)
        finally:
            self.defaults = defaults

    def _with_betas(self, group: Group) -> Group:
        return _groups.with_betas(self._family, group)

    @property
    def _pager(self) -> Pager | None:
        return self._host_memory if self.is_paged else None

    def __getstate__(self) -> dict[str, Any]:
        self._wait_for_paged_state()
        own = {key: vars(self)[key] for key in ("_family", "_capturable", "is_paged", "args")}
        return {**super().__getstate__(), **own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._plans = {}
        vars(self).setdefault("_host_memory", Pager())
        for key, entry in self.state.items():
            if isinstance(entry, _Loaded):
                self.state[key] = entry.entry

    def _shared_options(self) -> dict[str, Any]:
        return {key: getattr(self.args, key, default) for key, default in _ARGS.items()}

    def _configure(self, group: Group, override: Mapping[str, Any]) -> Config:
        return _groups.configure(
            type(self).__name__, self._family, self._shared_options(), group, override
        )

    @_disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every parameter that has a gradient. Returns what `closure` does."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step_all()
        return loss

    def _step_all(self) -> None:
        self._step_groups([(group, group["params"]) for group in self.param_groups])

    @torch.no_grad()
    def _step_groups(self, groups: Sequence[tuple[Group, Sequence[torch.Tensor]]]) -> None:
        overrides = GlobalOptimManager.get_instance()._configs()
        known = self._plans
        # Every option is checked before anything changes.
        work = [
            ((index, key), batch, self._configure(group, batch.override))
            for index, (group, params) in enumerate(groups)
            for key, batch in _batches.split(
                params, overrides, known.get((index, _batches.WHOLE_GROUP))
            ).items()
        ]
        self._plans = {}
        state = _batches.entries_of(self.state, [batch for _, batch, _ in work])
        for (key, batch, config), entries in zip(work, state, strict=True):
            with CallContext(type(self).__name__, "params[0]", batch.shards[0]) as context:
                self._plans[key] = self._step_batch(context, batch, entries, config, known.get(key))

    def _step_batch(
        self,
        context: CallContext,
        batch: Batch,
        entries: list[Entry],
        config: Config,
        plan: Plan | None,
    ) -> Plan:
        has_graphs = not context.device.startswith(("cpu", "xpu"))
        capturing = has_graphs and torch.cuda.is_current_stream_capturing()
        if capturing and not self._capturable:
            raise RuntimeError("to capture a step, make the optimizer with capturable=True")
        parts = _layout.parts_in_use(self._family, config.settings.slots)
        if (
            plan is None
            or context.staged
            or not (batch.is_unchanged or plan.has_shapes(batch.shards))
            or not plan.has_state(entries, parts)
        ):
            members = []
            for param, shard, entry in zip(batch.params, batch.shards, entries, strict=True):
                self._complete(entry, param, shard, config, capturing)
                members.append(_layout.member_of(entry, parts, shard.shape))
            plan = Plan(Team(members), batch, entries, parts, self._capturable)
        steps = None if self._capturable else [entry.get("step", 0) + 1 for entry in entries]
        groups = batch.process_groups
        plan.team.step(
            context,
            config.settings,
            batch.shards,
            batch.grads,
            steps=steps,
            share_norms=functools.partial(_sharding.add_up, groups) if groups else None,
            same_params=batch.is_unchanged,
            gradients=plan.describe_grads(batch.grads) if batch.is_unchanged else None,
        )
        plan.team.release()
        for entry, step in zip(entries, steps or (), strict=False):
            entry["step"] = step
        return plan

    def _complete(
        self,
        entry: Entry,
        param: torch.Tensor,
        shard: torch.Tensor,
        config: Config,
        capturing: bool = False,
    ) -> None:
        """Makes any state that is missing, and brings it all within the parameter's reach."""
        parts = _layout.parts_in_use(self._family, config.settings.slots)
        held = [entry[part.values].dtype for part in _layout.parts_held(self._family, entry)]
        is_8bit = held[0] == torch.uint8 if held else config.width.is_8bit(param.numel())
        missing = [part for part in parts if part.values not in entry]
        if capturing and (missing or "step" not in entry):
            raise RuntimeError("take one step before capturing, to make the optimizer's state")
        for part in missing:
            _layout.add_part(entry, part, shard, is_8bit, self._pager)
        for part in parts:
            label = f"{type(self).__name__}: the state of a parameter"
            _layout.require_fit(ValueError, label, entry, part, shard.shape)
        self._place(entry, shard, copy=False)

    def _place(self, entry: Entry, shard: torch.Tensor, *, copy: bool) -> None:
        for part in _layout.parts_held(self._family, entry):
            entry[part.values] = _layout.place(entry[part.values], shard, self._pager, copy=copy)
            if part.scales in entry:
                entry[part.scales] = _layout.place(entry[part.scales], shard, None, copy=copy)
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

    def _indexed(self, groups: list[Group]) -> Iterator[tuple[Any, torch.Tensor, dict[str, Any]]]:
        """Pairs the keys in a state dict's groups with the parameters and their options.

        The options are not checked: whatever has been written there, a run can be saved.
        """
        overrides, args = GlobalOptimManager.get_instance()._configs(), self._shared_options()
        for saved, group in zip(groups, self.param_groups, strict=True):
            for key, param in zip(saved["params"], group["params"], strict=True):
                yield key, param, {**args, **saved, **overrides.get(id(param), {})}

    def state_dict(self) -> dict[str, Any]:
        """In bitsandbytes' form. As in torch.optim, its tensors are the live ones."""
        with self.register_state_dict_post_hook(lambda _, saved: self._export(saved), prepend=True):
            return super().state_dict()

    def _export(self, saved: dict[str, Any]) -> dict[str, Any]:
        self._wait_for_paged_state()
        state = dict(saved["state"])
        for key, param, options in self._indexed(saved["param_groups"]):
            entry = state.get(key)
            if not entry:
                continue
            if _sharding.is_distributed(param):
                entry = _sharding.wrap(self._family, entry, param)
            entry = {**entry, "step": int(entry["step"])} if "step" in entry else dict(entry)
            if options["max_unorm"] != 0 and _layout.NORM not in entry:
                entry[_layout.NORM] = torch.zeros(1, dtype=torch.float32, device=param.device)
            state[key] = _saved.nested(self._family, entry)
        groups = []
        for group in saved["param_groups"]:
            try:
                groups.append(self._with_betas(group))
            except ValueError:  # for the next step to refuse
                groups.append(group)
        return {**saved, "state": state, "param_groups": groups}

    def torch_state_dict(self) -> dict[str, Any]:
        """A float32 copy that torch.optim's Adam, AdamW, SGD, RMSprop or Adagrad can load."""
        if not _saved.torch_keys(self._family):
            raise ValueError(f"torch.optim has no optimizer with the state of {self._family}")
        self._wait_for_paged_state()
        saved, state = super().state_dict(), {}
        for key, param, _ in self._indexed(saved["param_groups"]):
            if entry := saved["state"].get(key):
                state[key] = _saved.copied(_saved.separate(self._family, entry, is_stock=False)[1])
                state[key].pop(_layout.NORM, None)
                state[key]["step"] = torch.tensor(float(entry.get("step", 0)), device="cpu")
                for name, values in _saved.to_torch_keys(self._family, entry).items():
                    distributed = _sharding.is_distributed(param)
                    state[key][name] = (
                        _sharding.wrap_values(values, param) if distributed else values
                    )
        groups = [_groups.for_torch(self._family, group) for group in saved["param_groups"]]
        return {"state": state, "param_groups": groups}

    def load_state_dict(self, state_dict: dict[str, Any], move_to_device: bool = True) -> None:
        """Copies state that fewbits, bitsandbytes or torch.optim saved.

        Args:
            state_dict: Keys that a subclass or a user added to a parameter's state are kept.
            move_to_device: If false, the moments stay on their device until the next step.

        Raises:
            FormatError: The state is damaged, or is that of another rule. Nothing has changed.
        """
        hook = functools.partial(type(self)._import, move_to_device=move_to_device)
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
        for own, group in zip(self.param_groups, groups, strict=True):
            entries = (_saved.flatten(_label(key), state.get(key, {})) for key in group["params"])
            has_two_moments = any("state2" in entry for entry in entries)
            _origin.require_same_rule(self._family, own, group, has_two_moments)
        groups = [
            {**self._with_betas(own), **self._with_betas(group)}
            for own, group in zip(self.param_groups, groups, strict=True)
        ]
        loaded = {
            key: _Loaded(self._read(_label(key), state[key], param, options, move_to_device))
            for key, param, options in self._indexed(groups)
            if key in state
        }
        state = {key: loaded.get(key) or _saved.copied(value) for key, value in state.items()}
        return {**saved, "state": state, "param_groups": groups}

    def _read(
        self, label: str, saved: object, param: torch.Tensor, options: Group, move_to_device: bool
    ) -> Entry:
        shard = _sharding.local(param)
        is_stock = type(self).__module__.startswith(("fewbits.", "bitsandbytes."))
        own, added = _saved.separate(self._family, _saved.flatten(label, saved), is_stock=is_stock)
        # Moments that fit no parameter are those of another model, unless someone has taken over.
        entry = _saved.read(
            label,
            self._family,
            _sharding.unwrap(label, own, param),
            shard,
            _groups.width(type(self).__name__, options).is_8bit(param.numel()),
            any_shape=not is_stock or bool(added.keys() - {_layout.NORM}),
        )
        if entry:
            self._place(entry, shard if move_to_device else entry.get("state1", shard), copy=True)
        return entry | dict(_saved.copied(added, shard.device if move_to_device else None))


def _label(key: object) -> str:
    return f"the state of parameter {key}"
