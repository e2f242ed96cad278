"""One of two gloo ranks: `python qlora_ranks.py RANK FOLDER`. It prints each check that passes."""

import sys
import types

import fewbits.torch as ft
import torch
import torch.distributed.checkpoint as dcp
from ranks import run_checks
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

RANK, FOLDER = int(sys.argv[1]), sys.argv[2]
KINDS = [
    {"quant_storage": torch.float32, "nested": True},
    {"quant_storage": torch.bfloat16},
    {"nested": True},
    {"format": "int8"},
    {"format": "int4", "symmetric": False},
    {"format": "nvfp4"},
    {"parameter": True},  # as experts are held
]


class Adapted(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.base = torch.nn.Linear(128, 128).requires_grad_(False)
        self.down, self.up = torch.nn.Linear(128, 64), torch.nn.Linear(64, 128)

    def forward(self, x):
        return torch.tanh(self.base(x) + self.up(self.down(x)))


def network(kind, seed=0):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(Adapted(), Adapted())
    if kind.get("quant_storage") == torch.bfloat16:
        model.bfloat16()
    if kind.get("parameter"):
        for layer in model:
            ft.quantize_parameter(layer.base, "weight")
        return model
    return ft.quantize_model(model, skip=["down", "up"], **kind)


def sharded(kind, seed=0, **options):
    model, mesh = network(kind, seed), init_device_mesh("cpu", (2,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def adamw(model):
    return ft.optim.PagedAdamW8bit([p for p in model.parameters() if p.requires_grad])


def batch(model, step):
    dtype = next(p.dtype for p in model.parameters() if p.requires_grad)
    return torch.randn(2, 8, 128, generator=torch.Generator().manual_seed(step)).to(dtype)


def train(model, optimizer, steps, ranks=(RANK,)):
    for step in steps:
        x = batch(model, step)[list(ranks)]
        optimizer.zero_grad()
        (model(x) - x).square().mean().backward()
        optimizer.step()
    with torch.no_grad():
        return model(batch(model, 99)).float()


def assert_trains_as_one_process_does(found, kind):
    model = network(kind)
    start, expected = train(model, None, []), train(model, adamw(model), range(4), (0, 1))
    assert (found - expected).norm() < 0.1 * (expected - start).norm()


def ddp_trains_and_resumes():
    for kind in KINDS:
        model = torch.nn.parallel.DistributedDataParallel(network(kind))
        optimizer, file = adamw(model), f"{FOLDER}/{RANK}.pt"
        train(model, optimizer, range(2))
        torch.save([model.state_dict(), optimizer.state_dict()], file)
        expected = train(model, optimizer, range(2, 4))
        assert_trains_as_one_process_does(expected, kind)
        model = torch.nn.parallel.DistributedDataParallel(network(kind, seed=1))
        optimizer = adamw(model)
        for part, saved in zip((model, optimizer), torch.load(file), strict=True):
            part.load_state_dict(saved)
        assert torch.equal(train(model, optimizer, range(2, 4)), expected)


def ranks_need_not_load_the_same_weights():
    for kind in KINDS:
        model = network(kind, seed=RANK)
        ft.quantize_parameter(model[0].up, "weight", nested=True)
        first = network(kind)
        ft.quantize_parameter(first[0].up, "weight", nested=True)
        torch.nn.parallel.DistributedDataParallel(model)
        assert torch.equal(train(model, None, []), train(first, None, []))
    options = states.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    for kind in KINDS:
        model, saved = sharded(kind, seed=1 + RANK), {} if RANK else network(kind).state_dict()
        states.set_model_state_dict(model, saved, options=options)
        assert torch.equal(train(model, None, []), train(network(kind), None, []))


def checkpoint(model, optimizer):
    both = states.get_state_dict(model, optimizer)
    return dict(zip(("model_state_dict", "optim_state_dict"), both, strict=True))


def fsdp_trains_and_resumes():
    for number, kind in enumerate(KINDS):
        model, folder = sharded(kind), f"{FOLDER}/{number}"
        codes = next(p for p in model[0].base.parameters() if p.ndim == 2)
        assert codes.to_local().numel() * 2 == codes.numel()
        optimizer = adamw(model)
        train(model, optimizer, range(2))
        dcp.save(checkpoint(model, optimizer), checkpoint_id=folder)
        expected = train(model, optimizer, range(2, 4))
        assert_trains_as_one_process_does(expected, kind)
        # A distributed checkpoint loads into tensors of the saved sizes, and the length of a
        # nested weight's JSON depends on its values.
        model = sharded(kind, seed=0 if kind.get("nested") else 1)
        optimizer = adamw(model)
        loaded = checkpoint(model, optimizer)
        dcp.load(loaded, checkpoint_id=folder)
        states.set_state_dict(model, optimizer, **loaded)
        assert torch.equal(train(model, optimizer, range(2, 4)), expected)


def fsdp_gathers_and_loads_a_full_state_dict():
    for kind in KINDS:
        options = states.StateDictOptions(full_state_dict=True)
        saved = states.get_model_state_dict(sharded(kind), options=options)
        alone, again = network(kind, seed=1), sharded(kind, seed=2)
        alone.load_state_dict(saved)
        states.set_model_state_dict(again, saved, options=options)
        for model in (alone, again):
            assert torch.equal(train(model, None, []), train(network(kind), None, []))


def fsdp_mixed_precision_needs_the_same_storage():
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    found = train(sharded(KINDS[1], mp_policy=policy), None, [])
    assert torch.equal(found, train(network(KINDS[1]), None, []))
    try:
        train(sharded(KINDS[0], mp_policy=policy), None, [])
    except TypeError as error:
        if "quant_storage" in str(error):
            return
    raise AssertionError("codes that were cast must be refused")


def fsdp_takes_uneven_shards_from_the_meta_device():
    def make(seed, device="cpu"):
        torch.manual_seed(seed)
        with torch.device(device):
            layers = torch.nn.Linear(33, 7), torch.nn.Linear(7, 1)
        return ft.quantize_model(torch.nn.Sequential(*layers), nested=True)

    whole, x, mesh = make(0), torch.ones(2, 33), init_device_mesh("cpu", (2,))
    options = states.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    for is_emptied in (False, True):
        model = fully_shard(make(1, "meta"), mesh=mesh, reshard_after_forward=True)
        if is_emptied:
            model.to_empty(device="cpu")
        states.set_model_state_dict(model, {} if RANK else whole.state_dict(), options=options)
        with torch.no_grad():
            assert torch.equal(model(x), whole(x))
        for layer, expected in zip(model, whole, strict=True):
            assert torch.equal(layer.weight.full_tensor(), expected.weight)


def fsdp_mixed_precision_leaves_codes_alone():
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    found = train(sharded(KINDS[2], mp_policy=policy), None, [])
    assert torch.equal(found, train(network(KINDS[2]).bfloat16(), None, []))


def accelerate_shards_what_every_rank_has_loaded():
    import accelerate
    from accelerate.utils import fsdp2_prepare_model

    plugin = accelerate.FullyShardedDataParallelPlugin(
        fsdp_version=2, cpu_ram_efficient_loading=True
    )
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("dp",))
    accelerator = types.SimpleNamespace(
        state=types.SimpleNamespace(fsdp_plugin=plugin),
        parallelism_config=types.SimpleNamespace(fsdp_dim_names=["dp"]),
        **{"torch_device_mesh": mesh, "mixed_precision": "no", "device": torch.device("cpu")},
        is_main_process=not RANK,
    )
    model = fsdp2_prepare_model(accelerator, network(KINDS[2]))
    assert torch.equal(train(model, None, []), train(network(KINDS[2]), None, []))


run_checks(
    ddp_trains_and_resumes,
    ranks_need_not_load_the_same_weights,
    fsdp_trains_and_resumes,
    fsdp_gathers_and_loads_a_full_state_dict,
    fsdp_mixed_precision_needs_the_same_storage,
    fsdp_takes_uneven_shards_from_the_meta_device,
    fsdp_mixed_precision_leaves_codes_alone,
    accelerate_shards_what_every_rank_has_loaded,
)
