"""A run can always be saved, and what is saved comes back whole."""

import copy
import itertools

import fewbits as fb
import pytest

# Those of one meaning exchange their state.
MEANINGS = {"Adam": 0, "AdamW": 0, "LAMB": 0, "SGD": 1, "LARS": 1}
MEANINGS |= {"AdEMAMix": 2, "Lion": 3, "RMSprop": 4, "Adagrad": 5}


@pytest.fixture
def optim(need, torch):
    return need("fewbits.compat.optim")


def weight():
    import torch

    return torch.nn.Parameter(torch.linspace(-1, 1, 96 * 128).view(96, 128))


def train(optimizer, steps, scheduler=None):
    params = [param for group in optimizer.param_groups for param in group["params"]]
    for step in range(steps):
        for param in params:
            param.grad = (param.detach() * 0 + 1).cumsum(-1).add(step).sin()
        optimizer.step()
        if scheduler:
            scheduler.step()
    return params


SCHEDULES = {
    "lr ends below zero": lambda s, o: s.LinearLR(o, end_factor=0.0),
    "lr is negative": lambda s, o: s.LambdaLR(o, lambda step: 1 - step / 3),
    "one cycle": lambda s, o: s.OneCycleLR(o, 0.01, total_steps=9, anneal_strategy="linear"),
    "momentum falls past zero": lambda s, o: s.OneCycleLR(
        o, 0.01, total_steps=10, base_momentum=-0.1, anneal_strategy="linear"
    ),
    "momentum touches zero": lambda s, o: s.CyclicLR(o, 1e-3, 0.01, 3, base_momentum=0),
}


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize(
    ("name", "options", "group"),
    [
        ("AdamW", {}, {}),
        ("SGD", {"momentum": 0.9, "nesterov": True}, {}),
        ("SGD", {}, {"momentum": 0.5}),
        ("RMSprop", {"alpha": 0.9}, {}),
    ],
)
def test_schedulers_mean_what_they_do_in_torch_optim(torch, optim, schedule, name, options, group):
    results = []
    for module in (torch.optim, optim):
        optimizer = getattr(module, name)([{"params": [weight()], **group}], lr=0.01, **options)
        optimizer.add_param_group({"params": [weight()]})
        scheduler = SCHEDULES[schedule](torch.optim.lr_scheduler, optimizer)
        for steps in (5, 4):
            params = train(optimizer, steps, scheduler)
            optimizer.load_state_dict(optimizer.state_dict())
        results.append(params)
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("key", ["lr", "eps", "betas", "weight_decay", "optim_bits"])
@pytest.mark.parametrize("name", ["AdamW8bit", "RMSprop8bit"])
def test_a_run_is_saved_whatever_its_groups_hold(optim, name, key):
    optimizer = getattr(optim, name)([weight()])
    train(optimizer, 1)
    optimizer.param_groups[0][key] = float("nan")
    with pytest.raises(ValueError, match=key):
        optimizer.step()
    assert optimizer.state_dict()["state"][0]["step"] == 1


@pytest.mark.parametrize("steps", [0, 2])
def test_added_keys_survive(torch, optim, steps):
    first, second = optim.AdamW8bit([weight()]), optim.AdamW8bit([weight()])
    (param,), (other,) = train(first, steps), train(second, 0)
    added = {"state_ema": torch.ones(3).half(), "absmax": None, 7: [{"a": torch.arange(2)}, 1.5]}
    first.state[param].update(added)
    first.state["total"] = torch.ones(1)
    saved = first.state_dict()
    assert added.keys() <= saved["state"][0].keys() & first.torch_state_dict()["state"][0].keys()
    second.load_state_dict(saved)
    assert second.state[other].keys() == first.state[param].keys()
    torch.testing.assert_close({key: second.state[other][key] for key in added}, added)
    assert not addresses(first.state.values()) & addresses(second.state.values())


def tensors_in(value):
    from torch.utils._pytree import tree_leaves

    return [leaf for leaf in tree_leaves(list(value)) if hasattr(leaf, "data_ptr")]


def addresses(value):
    return {tensor.data_ptr() for tensor in tensors_in(value)}


def test_no_tensor_is_shared(optim):
    first, second, third = (optim.AdEMAMix8bit([weight(), weight()]) for _ in range(3))
    train(first, 1)
    train(second, 1)
    third.load_state_dict(first.state_dict())
    entries = [entry for each in (first, second, third) for entry in each.state.values()]
    assert len(addresses(entries)) == len(tensors_in(entries)) == 36


def test_state_that_was_zeroed_in_place_is_saved_rightly(torch, optim):
    first, second = optim.AdamW8bit([weight()]), optim.AdamW8bit([weight()])
    train(first, 1)
    for tensor in tensors_in(first.state.values()):
        tensor.zero_()
    train(second, 0)[0].data.copy_(*train(first, 1))
    assert first.torch_state_dict()["state"][0]["exp_avg"].any()
    second.load_state_dict(first.state_dict())
    assert torch.equal(*train(first, 1), *train(second, 1))


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize("writer", ["fewbits", "bitsandbytes", "torch"])
def test_only_moments_of_one_meaning_are_exchanged(torch, optim, need, writer, steps):
    module = optim if writer == "fewbits" else need(writer).optim

    def make(module, name):
        momentum = {"momentum": 0.9} if name in ("SGD", "LARS") else {}
        return getattr(module, name)([weight()], lr=0.01, **momentum)

    for source, target in itertools.product(MEANINGS, repeat=2):
        if not hasattr(module, source):
            continue
        first, second = make(module, source), make(optim, target)
        train(first, steps)
        if MEANINGS[source] == MEANINGS[target]:
            second.load_state_dict(first.state_dict())
            assert second.state[train(second, 1)[0]]["step"] == steps + 1
        elif steps or writer != "bitsandbytes" or MEANINGS[source] != 0:
            before = second.state_dict()
            with pytest.raises(fb.FormatError, match="not a state of"):
                second.load_state_dict(first.state_dict())
            assert second.state_dict() == before


@pytest.mark.parametrize("name", ["Adamax", "NAdam", "Adadelta", "ASGD", "Rprop"])
def test_rules_that_only_torch_has_are_refused(torch, optim, name):
    other = getattr(torch.optim, name)([weight()])
    train(other, 1)
    for target in MEANINGS:
        with pytest.raises(fb.FormatError):
            getattr(optim, target)([weight()], lr=1).load_state_dict(other.state_dict())


def test_another_models_state_is_refused(torch, optim):
    first = optim.AdamW8bit([weight()])
    train(first, 1)
    with pytest.raises(fb.FormatError, match="state1 has shape"):
        optim.AdamW8bit([torch.ones(128, 96)]).load_state_dict(first.state_dict())


def low_rank(base):
    """Works as GaLore does, down to the two arguments that bitsandbytes has since dropped."""
    import torch

    class LowRank(base):
        def __init__(self, params, bits):
            super().__init__(
                "adam", params, 0.01, "(0.9, 0.99)", 1e-8, 0, bits, None, 64, 100, True
            )

        @torch.no_grad()
        def step(self):
            (group,) = self.param_groups
            (p,) = group["params"]
            state = self.state[p]
            state.setdefault("step", 0)
            basis = state.setdefault("basis", torch.eye(40, 96).roll(state["step"], 1))
            whole, grad = p.data, basis @ p.grad
            p.data = torch.zeros_like(grad)
            p.grad = grad
            if "state1" not in state:
                self.init_state(group, p, 0, 0)
            self.prefetch_state(p)
            self.update_step(group, p, 0, 0)
            p.data = whole + basis.T @ p.data

    return LowRank


@pytest.mark.parametrize("bits", [8, 32])
def test_moments_of_a_lower_rank_resume(torch, optim, bits):
    first, second = (low_rank(optim.optimizer.Optimizer2State)([weight()], bits) for _ in range(2))
    train(second, 0)[0].data.copy_(*train(first, 2))
    second.load_state_dict(first.state_dict())
    (expected,), (found,) = train(first, 2), train(second, 2)
    assert second.state[found]["state1"].shape == (40, 128)
    assert torch.equal(found, expected)
    assert not torch.equal(found, weight())


def test_overridden_hooks_are_called_as_bitsandbytes_calls_them(torch, bnb, optim, need):
    def run(module, functional):
        class Halved(module.AdamW):
            def init_state(self, group, p, gindex, pindex):
                super().init_state(group, p, gindex, pindex)
                self.state[p]["copy"] = self.get_state_buffer(p, dtype=p.dtype)

            def update_step(self, group, p, gindex, pindex):
                state, config = self.state[p], self.get_config(gindex, pindex, group)
                state["step"] += 1
                first, second = config["betas"]
                arguments = (state["state1"], first, config["eps"], state["step"], config["lr"] / 2)
                functional.optimizer_update_32bit(
                    self.optimizer_name, p.grad, p, *arguments, state["state2"], second
                )
                state["copy"].copy_(p)

        optimizer = Halved([weight()], lr=0.1)
        (param,) = train(optimizer, 3)
        return optimizer.state[param], optimizer.get_config(0, 0, optimizer.param_groups[0])

    ours = run(optim, need("fewbits.compat.optim_functional"))
    torch.testing.assert_close(ours, run(bnb.optim, bnb.functional), rtol=1e-4, atol=1e-5)


def test_a_rule_of_ones_own(torch, optim):
    class Summing(optim.optimizer.Optimizer8bit):
        def init_state(self, group, p, gindex, pindex):
            self.state[p]["state3"] = self.get_state_buffer(p, torch.float64)

        def update_step(self, group, p, gindex, pindex):
            p -= group["lr"] * self.state[p]["state3"].add_(p.grad)

    first, second = (Summing([weight()], {"lr": 0.1}) for _ in range(2))
    train(second, 0)[0].data.copy_(*train(first, 2))
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    assert torch.equal(*train(first, 1), *train(second, 1))
