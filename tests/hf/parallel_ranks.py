"""One of two gloo ranks: `python parallel_ranks.py RANK FOLDER`. It prints each check that passes.

FOLDER has the models, with the logits and gradients that one rank gets from each.
"""

import os
import sys
from unittest import mock

import fewbits.hf
import fewbits.torch as ft
import pytest
import torch
import torch.distributed as dist
import transformers
from fewbits._files.pinned import PinnedFile
from fewbits._ops import codec
from ranks import run_checks
from transformers.distributed import DistributedConfig

RANK, FOLDER = int(sys.argv[1]), sys.argv[2]
IDS = torch.arange(3, 19).view(2, 8)
WAYS = {"tensor": {"tp_size": 2}, "fsdp": {"fsdp_size": 2}, "expert": {"tp_size": 2, "ep_size": 2}}


def load(name, settings=None, way=None):
    options = {"distributed_config": DistributedConfig(**WAYS[way])} if way else {}
    if settings is not None:
        options["quantization_config"] = fewbits.hf.FewbitsConfig(**settings)
    return fewbits.hf.from_pretrained(f"{FOLDER}/{name}", dtype=torch.float32, **options)


def outcome(model):
    """The logits with and without gradients, and the gradient of the first norm."""
    with torch.no_grad():
        first = model(IDS).logits
    (second := model(IDS).logits).square().mean().backward()
    gradient = model.model.layers[0].input_layernorm.weight.grad
    return first, second.detach(), getattr(gradient, "full_tensor", lambda: gradient)()


def check(name, settings, way):
    whole, model = load(name, settings), load(name, settings, way)
    for found, expected in zip(outcome(model), outcome(whole), strict=True):
        assert (found - expected).norm() < 2e-3 * expected.norm(), (name, settings, way)
    sizes = [
        (parameter._local_tensor.nbytes, whole.get_parameter(key).nbytes)
        for key, parameter in model.named_parameters()
        if hasattr(parameter, "_local_tensor")
        and isinstance(whole.get_parameter(key), ft.QuantizedWeight)
    ]
    assert len(sizes) >= 2
    held, total = map(sum, zip(*sizes, strict=True))
    assert held <= 0.55 * total, (name, settings, way, held / total)
    return model, whole


def dense_models():
    for way in ("tensor", "fsdp"):
        for name in ("nf4", "gptq", "fp8", "model.gguf"):
            check(name, None, way)
        check("llama", {"format": "int4", "symmetric": False}, way)


def tied_ends_are_sharded_and_saved():
    for way in ("tensor", "fsdp"):
        model, whole = check("llama", {"embeddings": True}, way)
        assert torch.equal(model.lm_head.weight.full_tensor(), whole.lm_head.weight)
        model.save_pretrained(f"{FOLDER}/{way}")
        dist.barrier()
        torch.testing.assert_close(load(way)(IDS).logits, whole(IDS).logits, rtol=0, atol=1e-3)


def mixtures():
    for way in WAYS:
        check("mixtral", {"format": "nf4"}, way)
    for way in ("tensor", "expert"):
        for name in ("experts", "experts.gguf", "gpt_oss.gguf"):
            check(name, None, way)
    check("gpt_oss", {"format": "mxfp4"}, "expert")


def what_cannot_be_cut_is_refused():
    """Before transformers has read a weight."""
    with mock.patch("transformers.core_model_loading.spawn_materialize") as read:
        for name, settings in (("llama", {"blocksize": 256}), ("wide", None), ("q4_k.gguf", None)):
            with pytest.raises(ValueError, match=r"give this rank .* of model.*multiples of 256"):
                load(name, settings, "tensor")
    assert not read.called


def a_rank_reads_and_quantizes_its_share():
    def nbytes(name, way):
        original = PinnedFile.read_into
        with mock.patch.object(PinnedFile, "read_into", autospec=True, side_effect=original) as spy:
            load(name, None, way)
        return sum(stop - start for call in spy.call_args_list for _, start, stop in call.args[2])

    of_experts = 4 * 3 * 256 * 256 // 2
    assert nbytes("experts", None) - nbytes("experts", "expert") > of_experts // 2
    with mock.patch.object(codec, "quantize", side_effect=codec.quantize) as spy:
        load("llama", {}, "tensor")
    assert {call.args[0].numel() for call in spy.call_args_list} == {128 * 256, 64 * 256}


os.environ.update(RANK=str(RANK), LOCAL_RANK=str(RANK), WORLD_SIZE="2")
transformers.logging.disable_progress_bar()
run_checks(
    dense_models,
    tied_ends_are_sharded_and_saved,
    mixtures,
    what_cannot_be_cut_is_refused,
    a_rank_reads_and_quantizes_its_share,
)
