"""bitsandbytes' optimizer names, beside bitsandbytes itself."""

import copy
import inspect

import pytest

FAMILIES = {
    "Adam": {"weight_decay": 0.1},
    "AdamW": {},
    "AdEMAMix": {"t_alpha": 10, "t_beta3": 10},
    "Lion": {"weight_decay": 0.1},
    "SGD": {"momentum": 0.9, "weight_decay": 0.1},
    "RMSprop": {"alpha": 0.9},
    "Adagrad": {},
    "LAMB": {},
    "LARS": {"momentum": 0.9},
}


@pytest.fixture
def optim(need, torch):
    return need("fewbits.compat.optim")


@pytest.fixture
def functional(need, torch):
    return need("fewbits.compat.optim_functional")


def draw(seed, device="cpu"):
    import torch

    return torch.randn(64, 72, generator=torch.Generator().manual_seed(seed)).to(device)


def train(optimizer, steps):
    (param,) = optimizer.param_groups[0]["params"]
    for step in steps:
        param.grad = draw(step + 1, param.device)
        optimizer.step()
    return param.detach()


def positions(function):
    found = inspect.signature(function).parameters.values()
    return [(each.name, each.default) for each in found if each.kind is each.POSITIONAL_OR_KEYWORD]


def test_every_name_has_its_signature_and_its_module(bnb, optim, functional):
    names = [name for name in dir(bnb.optim) if name[0].isupper()]
    assert sorted(names) == sorted(optim.__all__)
    for name in set(names) - {"GlobalOptimManager"}:
        theirs, ours = getattr(bnb.optim, name), getattr(optim, name)
        expected = positions(theirs)
        if name == "Adagrad8bit":  # its name decides, whatever the default
            expected[expected.index(("optim_bits", 8))] = ("optim_bits", 32)
        assert positions(ours) == expected, name
        assert str(ours) == str(theirs)
        assert getattr(optim.SUBMODULES[theirs.__module__.rpartition(".")[2]], name) is ours
    for name in ("Optimizer1State", "Optimizer2State"):
        assert positions(getattr(optim, name)) == positions(getattr(bnb.optim.optimizer, name))
    for name in ("optimizer_update_32bit", "optimizer_update_8bit_blockwise"):
        assert positions(getattr(functional, name)) == positions(getattr(bnb.functional, name))


def test_a_name_decides_the_width_and_the_paging(torch, optim):
    for name in set(optim.__all__) - {"GlobalOptimManager"}:
        param = torch.nn.Parameter(draw(0))
        momentum = {"momentum": 0.9} if "SGD" in name or "LARS" in name else {}
        optimizer = getattr(optim, name)([param], lr=0.1, **momentum)
        train(optimizer, [0])
        assert (optimizer.state[param]["state1"].dtype == torch.uint8) == ("8bit" in name), name
        assert optimizer.is_paged == ("Paged" in name), name
        assert isinstance(optimizer, optim.optimizer.Optimizer8bit)


@pytest.mark.parametrize("name", FAMILIES)
def test_32_bit_names_follow_bitsandbytes_rules(torch, bnb, optim, name):
    results = [
        train(getattr(module, name)([draw(0) / 3], lr=0.01, **FAMILIES[name]), range(5))
        for module in (optim, bnb.optim)
    ]
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("bits", [8, 32])
@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("ours_first", [True, False], ids=["to", "from"])
def test_saved_state_crosses_over(torch, bnb, optim, torch_device, name, bits, ours_first):
    if name in ("LAMB", "LARS") and torch_device != "cpu":
        pytest.skip("bitsandbytes has other rules for these on a GPU")
    writer, reader = (optim, bnb.optim) if ours_first else (bnb.optim, optim)
    # In 8 bits, bitsandbytes does not clip.
    options = FAMILIES[name] | ({"max_unorm": 100} if name in ("LAMB", "LARS") else {})
    options |= {"lr": 0.01, "optim_bits": bits}
    first = getattr(writer, name)([draw(0, torch_device)], **options)
    start = train(first, range(8)).clone()
    second = getattr(reader, name)([start.clone()], **options | {"lr": 1.0})
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    expected, actual = (train(optimizer, [8, 9]) - start for optimizer in (first, second))
    # One flipped sign of Lion's is a large error.
    allowed = 2e-3 if bits == 32 else 0.15 if name == "Lion" else 0.03
    assert (actual - expected).norm() < allowed * expected.norm()


def test_state_saved_before_it_was_nested_loads(torch, optim):
    first, second = (optim.AdamW8bit([draw(0)], lr=0.01) for _ in range(2))
    second.param_groups[0]["params"][0].copy_(train(first, [0]))
    saved = first.state_dict()
    saved["state"][0] |= saved["state"][0].pop("__bnb_optimizer_quant_state__")
    second.load_state_dict(saved)
    assert train(second, [1]).equal(train(first, [1]))


def test_a_subclass_may_step_parameters_itself(optim):
    class OneByOne(optim.optimizer.Optimizer2State):
        def step(self):
            for param in self.param_groups[0]["params"]:
                self.init_state(self.param_groups[0], param, 0, 0)
                self.update_step(self.param_groups[0], param, 0, 0)

    actual = train(OneByOne("adam", [draw(0)], weight_decay=0.01, optim_bits=8), range(3))
    assert actual.equal(train(optim.AdamW8bit([draw(0)]), range(3)))


RULES = ["adam", "lamb", "momentum", "lars", "rmsprop", "adagrad", "lion", "ademamix"]


@pytest.mark.parametrize("name", RULES)
def test_update_32bit(torch, bnb, functional, torch_device, name):
    results = []
    for module, device in ((functional, torch_device), (bnb.functional, "cpu")):
        p, norm = draw(0, device), torch.zeros(1, device=device)
        first = p.new_zeros((2, *p.shape) if name == "ademamix" else p.shape)
        second = torch.zeros_like(p) if name in ("adam", "lamb", "ademamix") else None
        clipping = {"max_unorm": 0.1, "unorm_vec": norm} if name in ("lamb", "lars") else {}
        for step in (1, 2, 3):
            arguments = (name, draw(step, device), p, first, 0.9, 1e-8, step, 0.01, second)
            module.optimizer_update_32bit(*arguments, 0.99, 0.999, 2.0, 0.1, 0.5, **clipping)
        results.append([p, first, second, norm])
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5, check_device=False)


@pytest.mark.parametrize("name", RULES)
def test_update_8bit_blockwise(torch, bnb, functional, torch_device, name):
    results = []
    for module, device in ((functional, torch_device), (bnb.functional, "cpu")):
        p, stack = draw(0, device), (2,) * (name == "ademamix")
        maps = [bnb.functional.create_dynamic_map(signed).to(device) for signed in (True, False)]
        states = [p.new_zeros((*each, *p.shape), dtype=torch.uint8) for each in (stack, ())]
        scales = [p.new_zeros((*each, 18)) for each in (stack, ())]
        if name not in ("adam", "lamb", "ademamix"):
            maps[1] = states[1] = scales[1] = None
        for step in (1, 2, 3):
            arguments = (name, draw(step, device), p, *states, 0.9, 0.99, 0.999, 2.0, 1e-8, step)
            module.optimizer_update_8bit_blockwise(*arguments, 0.01, *maps, *scales)
        results.append(p.cpu() - draw(0))
    assert (results[0] - results[1]).norm() < (0.15 if name == "lion" else 0.03) * results[1].norm()


def test_update_refuses_state_of_the_wrong_size(torch, functional):
    p = draw(0)
    with pytest.raises(ValueError, match="state2 has shape"):
        functional.optimizer_update_32bit("adam", p, p.clone(), 0 * p, 0.9, 1e-8, 1, 0.1, p[:1])
    codes, table = torch.zeros_like(p, dtype=torch.uint8), torch.linspace(-1, 1, 256)
    arguments = ("lion", p, p.clone(), codes, None, 0.9, 0.99, 0, 0, 0, 1, 0.1, table, None)
    with pytest.raises(ValueError, match="absmax1 has shape"):
        functional.optimizer_update_8bit_blockwise(*arguments, torch.zeros(0), None)
