"""One of two gloo ranks: `python parallel_ranks.py RANK FOLDER`. It prints each check that passes.

FOLDER has the models, with the logits and gradients that one rank gets from each.
"""

import contextlib
import os
import sys
from unittest import mock

import fewbits.hf
import fewbits.torch as ft
import generation
import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from fewbits._files.pinned import PinnedFile
from fewbits._ops import codec
from fewbits._record import launches
from generation import OWN, RECORD
from ranks import run_checks
from transformers.distributed import DistributedConfig

RANK, FOLDER = int(sys.argv[1]), sys.argv[2]
IDS = torch.arange(3, 19).view(2, 8)
WAYS = {
    "tensor": {"tp_plan": "auto"},
    "fsdp": {"fsdp_size": 2},
    "expert": {"tp_size": 2, "ep_size": 2},
}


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
        for name in ("gptq experts", "fp8 experts", "experts.gguf"):
            check(name, None, way)
    for way in ("tensor", "expert"):
        for name in ("experts", "gpt_oss.gguf"):
            check(name, None, way)
    check("gpt_oss", {"format": "mxfp4"}, "expert")


def trainer_tunes_a_sharded_model():
    """Every example is the same, so that one process can take the same steps."""

    def adapted(way):
        base = load("nf4", None, way)
        model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj", "down_proj"]))
        for name, parameter in model.named_parameters():
            if "lora_" in name:
                torch.nn.init.constant_(parameter, 0.01)
        return model

    ids, whole = IDS[:1], adapted(None)
    optimizer = torch.optim.SGD([p for p in whole.parameters() if p.requires_grad], 0.5)
    before = whole(ids).logits
    for _ in range(2):
        whole(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    options = {"max_steps": 2, "learning_rate": 0.5, "optim": "sgd", "max_grad_norm": 0}
    options |= {"lr_scheduler_type": "constant", "save_strategy": "no", "disable_tqdm": True}
    arguments = transformers.TrainingArguments(f"{FOLDER}/run", use_cpu=True, **options)
    examples = [{"input_ids": ids[0], "labels": ids[0]}] * 32
    transformers.Trainer(model := adapted("fsdp"), arguments, train_dataset=examples).train()
    found, expected = model(ids).logits, whole(ids).logits
    assert (found - expected).norm() < 0.02 * (before - expected).norm()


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


def _for_generation(name, settings, way="tensor"):
    """A rank's share, and the whole model on transformers' own path."""
    with mock.patch.dict(os.environ, FEWBITS_OPTIMIZE="0"):
        whole = load(name, settings)
    return load(name, settings, way), whole


def _compare(model, whole, path=RECORD, **options):
    """A rank with one collective too many or too few would get other logits, or wait for good."""
    inputs = {"input_ids": IDS, "attention_mask": (IDS > 4).long()}
    generation.compare(model, whole, inputs, path, 6, min_new_tokens=6, **options)


def generation_is_from_a_record():
    _compare(*_for_generation("mixtral", {}, "expert"))
    _compare(*_for_generation("experts", None))
    _compare(*_for_generation("llama", {"embeddings": True}), do_sample=True)
    model, whole = _for_generation("nf4", None)
    _compare(model, whole)
    assert generation.launches_of(model).count("communicate") == 4  # with the two ends'
    beams = [each.generate(IDS, num_beams=2, max_new_tokens=5) for each in (model, whole)]
    assert beams[0].equal(beams[1])
    generation.assert_ran(model, RECORD)
    options = {"prompt_lookup_num_tokens": 2, "max_new_tokens": 5}
    assert model.generate(IDS[:1], **options).equal(whole.generate(IDS[:1], **options))
    generation.assert_ran(model, f"{OWN}: the model is sharded")


def ranks_stay_in_step_by_different_paths():
    model, whole = _for_generation("nf4", None)
    if RANK:
        fewbits.hf.explain(model)
    _compare(model, whole)

    def unsettle(ids, scores):
        """One rank records again, while the other replays."""
        if ids.shape[1] == 10 + RANK:
            model.config.note = ids.shape[1]
        return scores

    _compare(model, whole, logits_processor=[unsettle])
    if RANK:
        model.model.norm.register_forward_hook(lambda *_: print(end=""))
    _compare(model, whole, OWN if RANK else RECORD)


def a_failure_is_never_tried_again_after_a_collective():
    """Before any, the rank takes the forward itself. Both fail here, so that neither waits."""
    model, whole = _for_generation("nf4", None)
    refused = mock.patch.object(launches.Native, "bind", side_effect=fewbits.BackendError("no"))
    with refused if RANK else contextlib.nullcontext():
        _compare(model, whole, OWN if RANK else RECORD)
    model, whole = _for_generation("nf4", None)
    failing = mock.patch.object(
        launches.Native, "bind", return_value=[mock.Mock(side_effect=MemoryError)]
    )
    with failing, pytest.raises(RuntimeError, match="other ranks have begun"):
        _compare(model, whole)


transformers.logging.disable_progress_bar()
run_checks(
    dense_models,
    tied_ends_are_sharded_and_saved,
    mixtures,
    what_cannot_be_cut_is_refused,
    a_rank_reads_and_quantizes_its_share,
    generation_is_from_a_record,
    ranks_stay_in_step_by_different_paths,
    a_failure_is_never_tried_again_after_a_collective,
    trainer_tunes_a_sharded_model,
)
