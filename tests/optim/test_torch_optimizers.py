"""fewbits.torch.optim as a torch.optim.Optimizer."""

import copy
import gc
import io
import pickle
import weakref

import fewbits as fb
import pytest
from optimizer_reference import TORCH_CASES, case_id
from stand_in import refusing_pinned_memory

NESTED = "__bnb_optimizer_quant_state__"
CLASSES = {name.lower(): name for name in ("Adam", "AdamW", "SGD", "RMSprop", "Adagrad")}


@pytest.fixture
def optim(need, torch):
    module = need("fewbits.torch.optim")
    yield module
    module.GlobalOptimManager.get_instance().initialize()


@pytest.fixture
def make(torch, torch_device):
    """A parameter large enough for 8 bits, and a small one."""

    def parameters(dtype=torch.float32):
        seeded = torch.Generator().manual_seed(0)
        values = (torch.randn(shape, generator=seeded) for shape in [(67, 70), (5,)])
        return [torch.nn.Parameter(value.to(torch_device, dtype)) for value in values]

    return parameters


def train(optimizer, steps):
    import torch

    params = [param for group in optimizer.param_groups for param in group["params"]]
    for step in steps:
        seeded = torch.Generator().manual_seed(step + 1)
        for param in params:
            param.grad = torch.randn(param.shape, generator=seeded).to(param)
        optimizer.step()
    return params


def through_a_file(state):
    import torch

    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True, map_location="cpu")


def ours(optim, name, params, options, **more):
    more |= {"decoupled_weight_decay": False} if name == "adam" else {}
    return getattr(optim, CLASSES[name])(params, lr=0.01, **options, **more)


@pytest.mark.parametrize(("name", "options"), TORCH_CASES, ids=case_id)
def test_state_goes_to_torch_optim_and_back(torch, optim, make, name, options):
    peer = getattr(torch.optim, CLASSES[name])
    expected = train(peer(make(), lr=0.01, **options), range(9))
    params = make()
    first = ours(optim, name, params, options)
    train(first, range(3))
    # The options travel in the groups.
    second = peer(params, lr=5)
    second.load_state_dict(through_a_file(first.torch_state_dict()))
    train(second, range(3, 6))
    third = ours(optim, name, params, {})
    third.load_state_dict(through_a_file(second.state_dict()))
    torch.testing.assert_close(train(third, range(6, 9)), expected, rtol=1e-5, atol=1e-5)


def test_torch_optim_state_is_narrowed_to_8_bits(torch, optim, make):
    expected, params = train(torch.optim.AdamW(make()), range(6)), make()
    first = torch.optim.AdamW(params)
    train(first, range(5))
    second = optim.AdamW8bit(params)
    second.load_state_dict(first.state_dict())
    assert [second.state[param]["state2"].dtype for param in params] == [torch.uint8, torch.float32]
    torch.testing.assert_close(train(second, [5]), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("PagedAdamW8bit", {"amsgrad": True, "stochastic_rounding": True}),
        ("AdamW32bit", {"capturable": True}),
        ("PagedAdEMAMix8bit", {"t_alpha": 5}),
        ("RMSprop8bit", {"centered": True, "momentum": 0.5}),
        ("LAMB8bit", {"max_unorm": None}),
        ("SGD", {"lr": 0.1}),
    ],
)
def test_state_resumes_bit_for_bit(torch, optim, make, name, options, dtype):
    kind, dtype = getattr(optim, name), getattr(torch, dtype)
    expected = train(kind(make(dtype), **options), range(4))
    first = kind(make(dtype), **options)
    params = train(first, range(2))
    copies = [copy.deepcopy(first), pickle.loads(pickle.dumps(first))]
    second = kind(params, **options)
    second.load_state_dict(through_a_file(first.state_dict()))
    for optimizer in (second, *copies):
        torch.testing.assert_close(train(optimizer, range(2, 4)), expected, rtol=0, atol=0)


def test_loading_copies_the_state_and_runs_hooks(optim, make):
    first, second = optim.AdamW8bit(make()), optim.AdamW8bit(make())
    (param, _), seen = train(first, [0]), []
    before = first.state[param]["state1"].clone()
    first.register_state_dict_post_hook(lambda _, saved: seen.append(saved["state"][0]["step"]))
    second.register_load_state_dict_pre_hook(
        lambda _, saved: seen.append(saved["state"][1]["step"])
    )
    second.load_state_dict(first.state_dict())
    train(second, [1])
    assert seen == [1, 1]
    assert first.state[param]["state1"].equal(before)


@pytest.mark.parametrize(
    ("key", "damage"),
    [
        ("absmax1", lambda scales: scales[:0]),
        ("absmax2", lambda scales: scales[:-1]),
        ("absmax2", lambda scales: scales.half()),
        ("absmax2", lambda scales: scales / 0),
        ("absmax2", lambda scales: None),
        ("qmap1", lambda table: table[:16]),
        ("state1", lambda codes: codes[1:]),
        ("state2", lambda codes: None),
    ],
)
def test_damaged_state_is_a_format_error_and_changes_nothing(torch, optim, make, key, damage):
    optimizer = optim.AdamW8bit(make())
    train(optimizer, [0])
    saved = through_a_file(optimizer.state_dict())
    saved["param_groups"][0]["lr"] = 1.0
    saved["state"][0][NESTED][key] = damage(saved["state"][0][NESTED][key])
    with pytest.raises(fb.FormatError, match=f"parameter 0: {key}"):
        optimizer.load_state_dict(saved)
    expected = train(optim.AdamW8bit(make()), range(2))
    torch.testing.assert_close(train(optimizer, [1]), expected, rtol=0, atol=0)


def test_another_optimizers_state_is_refused(torch, optim, make):
    for other in (optim.AdamW(make()), torch.optim.Adamax(make())):
        train(other, [0])
        with pytest.raises(fb.FormatError, match="not a state of lion"):
            optim.Lion(make()).load_state_dict(other.state_dict())


def test_live_state_may_be_replaced_offloaded_or_cleared(torch, optim, make):
    optimizer = optim.AdamW8bit(make())
    param, _ = train(optimizer, [0])
    entry = optimizer.state[param]
    entry["state1"], entry["absmax2"] = (
        entry["state1"].cpu().clone(),
        entry["absmax2"].cpu().clone(),
    )
    expected = train(optim.AdamW8bit(make()), range(3))
    torch.testing.assert_close(train(optimizer, [1, 2]), expected, rtol=0, atol=0)
    entry["absmax1"] = entry["absmax1"][:3]
    with pytest.raises(ValueError, match="absmax1 has shape"):
        optimizer.step()
    train(optimizer := optim.AdamW8bit([param]), range(2))
    codes = weakref.ref(optimizer.state[param]["state1"])
    optimizer.state.clear()
    assert codes() is None
    optimizer.step()
    assert optimizer.state[param]["step"] == 1


def test_a_repeated_step_looks_only_at_what_may_have_changed(torch, optim, make, monkeypatch):
    from fewbits.optim._engine import Team

    optimizer = optim.AdamW8bit(make())
    train(optimizer, [0])
    monkeypatch.setattr(Team, "_column", None)
    monkeypatch.setattr(Team, "__init__", None)
    optimizer.step()
    for param in optimizer.state:
        param.grad = param.grad.clone()
    optimizer.step()
    assert [entry["step"] for entry in optimizer.state.values()] == [3, 3]


def test_state_that_takes_the_place_of_other_state_is_checked(torch, optim, make):
    optimizer = optim.AdamW8bit(make())
    entry = optimizer.state[train(optimizer, [0])[0]]
    storage = entry.pop("state1").untyped_storage()
    entry["state1"] = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(
        storage, 0, (7,)
    )
    with pytest.raises(ValueError, match="state1 has shape"):
        optimizer.step()


CHANGES = {
    "parameter moved": lambda p, state: setattr(p, "data", p.data.clone()),
    "parameter transposed": lambda p, state: setattr(p, "data", p.data.t()),
    "gradient moved": lambda p, state: setattr(p, "grad", -p.grad),
    "gradient transposed": lambda p, state: setattr(p, "grad", p.grad.t()),
    "gradient negated lazily": lambda p, state: setattr(p, "grad", p.grad.clone()._neg_view()),
    "gradient dropped": lambda p, state: setattr(p, "grad", None),
    "state moved": lambda p, state: [setattr(t, "data", t.data * 2) for t in state if t.dim()],
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_steps_is_seen(torch, optim, torch_device, change):
    results = []
    for kind in (torch.optim.AdamW, optim.AdamW):
        optimizer = kind([torch.nn.Parameter(torch.eye(9, device=torch_device)) for _ in range(2)])
        params = train(optimizer, [0])
        optimizer.step()
        CHANGES[change](params[1], filter(torch.is_tensor, optimizer.state[params[1]].values()))
        optimizer.step()
        optimizer.step()
        results.append(params)
    torch.testing.assert_close(*results, rtol=1e-6, atol=1e-6)


def test_groups_and_schedulers(torch, optim, make):
    results = []
    for kind in (torch.optim.SGD, optim.SGD):
        large, small = make()
        optimizer = kind([{"params": [large], "momentum": 0.5}], lr=0.1, momentum=0.9)
        optimizer.add_param_group({"params": [small], "lr": 0.3, "weight_decay": 0.1})
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 5)
        for step in range(4):
            train(optimizer, [step])
            scheduler.step()
        results.append([large, small])
    torch.testing.assert_close(*results)


def test_a_scheduler_may_cycle_betas_and_lr_may_be_a_tensor(torch, optim, make, torch_device):
    results = []
    for kind, lr in ((torch.optim.AdamW, 0.1), (optim.AdamW, torch.tensor(0.1).to(torch_device))):
        optimizer = kind(make(), lr=lr)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)
        for step in range(5):
            params = train(optimizer, [step])
            scheduler.step()
        results.append(params)
    torch.testing.assert_close(*results)


def test_a_closure_a_frozen_parameter_and_channels_last(torch, optim, torch_device):
    torch.manual_seed(0)
    layer = torch.nn.Conv2d(4, 8, 3).to(torch_device, memory_format=torch.channels_last)
    layer.bias.requires_grad_(False)
    twin, x = copy.deepcopy(layer), torch.randn(2, 4, 5, 5, device=torch_device)
    for model, kind in ((layer, optim.AdamW), (twin, torch.optim.AdamW)):
        optimizer = kind(model.parameters())
        assert optimizer.step(lambda model=model: model(x).square().sum().backward() or 7) == 7
        assert len(optimizer.state) == 1
    torch.testing.assert_close(layer.state_dict(), twin.state_dict())


def test_grad_scaler_unscales_and_skips(torch, optim, make, torch_device):
    (param, _), (expected, _) = make(), make()
    optimizer, scaler = optim.SGD8bit([param], 0.5, 0.9), torch.amp.GradScaler(param.device.type)
    for factor in (float("inf"), 1.0):
        optimizer.zero_grad()
        scaler.scale(param.sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    torch.testing.assert_close(param, expected - 0.5)
    assert optimizer.state[param]["step"] == 1


def test_overrides_of_single_parameters(torch, optim, torch_device):
    manager = optim.GlobalOptimManager.get_instance()
    model = torch.nn.ModuleList(torch.nn.Linear(64, 64, bias=False) for _ in range(3))
    manager.register_parameters(model.parameters())
    manager.register_module_override(model[0], "weight", {"optim_bits": 32})
    manager.override_config([model[1].weight], key_value_dict={"lr": 0, "betas": (0.5, 0.9)})
    before = copy.deepcopy(model.to(torch_device))
    optimizer = optim.Adam8bit(model.parameters())
    params = train(optimizer, range(2))
    widths = [optimizer.state[param]["state1"].dtype for param in params]
    assert widths == [torch.float32, torch.uint8, torch.uint8]
    assert list(map(torch.equal, params, before.parameters())) == [False, True, False]

    manager.override_config(model[2].weight, "momentun", 1)
    with pytest.raises(TypeError, match="momentun is not an option"):
        optimizer.step()
    del model, optimizer, params
    gc.collect()
    assert not manager._configs()


@pytest.mark.parametrize(
    ("name", "options", "error"),
    [
        ("Adam32bit", {"optim_bits": 8}, ValueError),
        ("Adam", {"optim_bits": 4}, ValueError),
        ("Adam", {"lr": -1}, ValueError),
        ("Adam", {"max_unorm": 1}, ValueError),
        ("AdamW8bit", {"nesterov": True}, TypeError),
        ("SGD8bit", {"lr": 1, "nesterov": True}, ValueError),
    ],
)
def test_options_that_cannot_be_honoured_are_refused(torch, optim, name, options, error):
    with pytest.raises(error):
        getattr(optim, name)([torch.ones(2)], **options)


def test_a_parameter_listed_twice_steps_once(torch, optim, make):
    (param, _), (expected, _) = make(), make()
    param.grad = torch.ones_like(param)
    with pytest.warns(UserWarning, match="duplicate"):
        optim.SGD([param, param], lr=1).step()
    torch.testing.assert_close(param, expected - 1)


def test_sparse_gradients_are_refused(torch, optim):
    layer = torch.nn.Embedding(4, 4, sparse=True)
    layer(torch.tensor([1])).sum().backward()
    with pytest.raises(TypeError, match="sparse"):
        optim.Adam(layer.parameters()).step()


@pytest.mark.gpu
def test_a_step_is_captured_only_when_that_is_safe(torch, optim, make, torch_device):
    if torch_device == "cpu":
        pytest.skip("needs a GPU")
    expected = train(optim.AdamW8bit(make()), [0, 0, 0])
    optimizer, graph = optim.AdamW8bit(make(), capturable=True), torch.cuda.CUDAGraph()
    params = train(optimizer, [0])
    plain = optim.AdamW8bit(params)
    with torch.cuda.graph(graph):
        optimizer.step()
        with pytest.raises(RuntimeError, match="capturable=True"):
            plain.step()
    graph.replay()
    graph.replay()
    torch.testing.assert_close(params, expected, rtol=0, atol=0)
    assert optimizer.state_dict()["state"][0]["step"] == 3


def test_paged_state_is_on_the_host(optim, make):
    optimizer = optim.PagedAdamW8bit(make())
    param, _ = train(optimizer, [0])
    assert optimizer.state[param]["state1"].is_cpu
    assert optimizer.state[param]["state1"].is_pinned() == param.is_cuda


def test_paged_state_goes_to_the_gpu_where_pinned_memory_is_refused(optim, make, on_gpu):
    with refusing_pinned_memory(after=1), pytest.warns(RuntimeWarning, match="refused") as caught:
        found = train(optimizer := optim.PagedAdamW8bit(make()), range(2))
    assert len(caught) == 1
    assert [optimizer.state[found[0]][key].is_cpu for key in ("state1", "state2")] == [True, False]
    assert all(
        a.equal(b) for a, b in zip(found, train(optim.AdamW8bit(make()), range(2)), strict=True)
    )
