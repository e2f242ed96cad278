"""One of two gloo ranks: `python two_ranks.py RANK FOLDER`. It prints each check that passes."""

import copy
import sys

import fewbits as fb
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from fewbits.torch import optim
from ranks import run_checks
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

RANK, FOLDER = int(sys.argv[1]), sys.argv[2]


def network(rows=71):
    """71 rows split unevenly, and the last layer leaves one rank with nothing."""
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(64, rows), torch.nn.Tanh(), torch.nn.Linear(rows, 1))


def sharded(rows=71):
    return fully_shard(network(rows), mesh=init_device_mesh("cpu", (2,)))


def train(model, optimizer, steps, ranks=(RANK,)):
    for step in steps:
        x = torch.randn(2, 16, 64, generator=torch.Generator().manual_seed(step))[list(ranks)]
        optimizer.zero_grad()
        (model(x) - x[..., :1]).square().mean().backward()
        optimizer.step()
    params = [param.detach() for param in model.parameters()]
    return torch.cat([getattr(p, "full_tensor", p.clone)().flatten() for p in params])


def alone(kind, steps, rows=71, **options):
    model = network(rows)
    return train(model, kind(model.parameters(), **options), steps, ranks=(0, 1))


def checkpoint(model, optimizer, options=None):
    both = states.get_state_dict(model, optimizer, options=options)
    return dict(zip(("model_state_dict", "optim_state_dict"), both, strict=True))


def ddp_replicas_stay_identical():
    model = torch.nn.parallel.DistributedDataParallel(network(), gradient_as_bucket_view=True)
    optimizer = optim.AdamW8bit(model.parameters())
    train(model, optimizer, range(2))
    resumed = optim.AdamW8bit(model.parameters())
    resumed.load_state_dict(optimizer.state_dict())
    mine = train(model, resumed, range(2, 4))
    both = [torch.empty_like(mine) for _ in range(2)]
    dist.all_gather(both, mine)
    assert torch.equal(*both)
    torch.testing.assert_close(mine, alone(optim.AdamW8bit, range(4)), rtol=0, atol=1e-4)


def trust_ratios_span_the_shards():
    for kind in (optim.LAMB, optim.LARS):
        model, options = sharded(), {"lr": 0.1, "max_unorm": None}
        actual = train(model, kind(model.parameters(), **options), range(3))
        torch.testing.assert_close(actual, alone(kind, range(3), **options))


def fsdp_resumes_from_a_distributed_checkpoint():
    for kind in (optim.PagedAdamW8bit, optim.AdEMAMix8bit):
        model, folder = sharded(), f"{FOLDER}/{kind.__name__}"
        optimizer = kind(model.parameters())
        train(model, optimizer, range(2))
        assert optimizer.state[model[0].weight]["state1"].dtype == torch.uint8
        dcp.save(checkpoint(model, optimizer), checkpoint_id=folder)
        expected = train(model, optimizer, range(2, 4))
        # Shards have blocks and rounding of their own.
        start, unsharded = alone(kind, []), alone(kind, range(4))
        assert (expected - unsharded).norm() < 0.03 * (unsharded - start).norm()

        model = sharded()
        optimizer = kind(model.parameters())
        loaded = checkpoint(model, optimizer)
        dcp.load(loaded, checkpoint_id=folder)
        states.set_state_dict(model, optimizer, **loaded)
        assert torch.equal(train(model, optimizer, range(2, 4)), expected)


def fsdp_resumes_from_a_full_state_dict():
    full = states.StateDictOptions(full_state_dict=True)
    for rows in (71, 72):
        model = sharded(rows)
        optimizer = optim.AdamW8bit(model.parameters())
        train(model, optimizer, range(2))
        saved = copy.deepcopy(checkpoint(model, optimizer, full))
        expected = train(model, optimizer, [2])
        # Shards of 36 rows are whole blocks, so they can be joined.
        for model in (sharded(rows), network(rows))[: 1 + (rows == 72)]:
            optimizer, whole = (
                optim.AdamW8bit(model.parameters()),
                type(model) is torch.nn.Sequential,
            )
            states.set_state_dict(model, optimizer, **copy.deepcopy(saved), options=full)
            actual = train(model, optimizer, [2], ranks=(0, 1) if whole else (RANK,))
            torch.testing.assert_close(actual, expected, rtol=0, atol=1e-6 * whole)


def blocks_cut_for_other_shards_are_refused():
    model = sharded(70)
    optimizer = optim.AdamW8bit(model.parameters())
    train(model, optimizer, [0])
    with pytest.raises(fb.FormatError, match="as many ranks"):
        optim.AdamW8bit(network(70).parameters()).load_state_dict(optimizer.state_dict())


torch.set_num_threads(1)
run_checks(
    ddp_replicas_stay_identical,
    trust_ratios_span_the_shards,
    fsdp_resumes_from_a_distributed_checkpoint,
    fsdp_resumes_from_a_full_state_dict,
    blocks_cut_for_other_shards_are_refused,
)
