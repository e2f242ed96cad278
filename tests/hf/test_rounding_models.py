"""Language models whose layers round their inputs to 8 bits."""

import copy
import json

import fewbits as fb
import generation
import pytest
import training
from fewbits._ops.forcing import force_kernel
from places import GPU_PLACES


def kinds_in(model):
    return {m.activations for m in model.modules() if isinstance(m, fb.torch.QuantizedLinear)}


def logits_of(model):
    return model(**generation.prompt("cpu", 4, 64)).logits.detach()


def test_generation_sees_each_change(hf, error):
    model, inputs, seen = generation.load("llama"), generation.prompt("cpu", 1, 70), []
    for kind in (None, "fp8", "int8", None):
        seen.append(generation.run(hf.optimize(model, activations=kind), inputs, 2).logits[0])
        generation.assert_ran(model, generation.RECORD)
        assert "read the prompt" not in hf.explain(model)
        assert (f"to {kind}," in hf.explain(model)) == bool(kind)
    plain, fp8, int8, again = seen
    assert error(again, plain) < 2e-3 < min(error(fp8, int8), error(int8, plain))
    assert error(int8, plain) < error(fp8, plain) < 0.3


@pytest.mark.parametrize("name", ["llama", "gemma3"])  # by its family, and from a record
def test_fused_layers_round_forward_and_backward(name, hf, peft):
    fast, batch = training.pair("cpu", name)[0], generation.prompt("cpu", 2, 40)
    for kind in ("int8", "fp8"):
        hf.optimize(hf.optimize(fast, activations=kind))  # the second call changes nothing
        with force_kernel(None) as forcing:
            training.step(fast, **batch, labels=batch["input_ids"])
        assert "2 of 2 layers ran fused" in hf.explain(fast)
        used = {(plan.kernel, plan.backward) for plan in forcing.plans if plan.struct.m == 80}
        assert used == {(f"{kind}_many", False), (f"{kind}_many", True)}


def test_experts_round_and_the_head_does_not(hf, error):
    only_experts = {"skip": ["self_attn"], "embeddings": True}
    model = generation.load("qwen3-moe", **only_experts)
    plain = logits_of(model)
    hf.optimize(model, activations="int8")
    assert model.lm_head.activations is None
    assert 1e-4 < error(logits_of(model), plain) < 0.2


def test_the_config_is_saved_and_can_be_overridden(hf, transformers, tmp_path):
    model = generation.load("llama", activations="fp8")
    assert kinds_in(model) == {"fp8"}
    model.save_pretrained(tmp_path)
    stored = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert stored["activations"] == "fp8"
    assert "activations" not in hf.FewbitsConfig().to_dict()
    load = transformers.AutoModelForCausalLM.from_pretrained
    assert logits_of(load(tmp_path)).equal(logits_of(model))
    for kind in ("int8", None):
        config = hf.FewbitsConfig(activations=kind)
        assert kinds_in(load(tmp_path, quantization_config=config)) == {kind}
    assert kinds_in(copy.deepcopy(model).dequantize()) == set()
    with pytest.raises(ValueError, match="FewbitsConfig: activations is 'int4'"):
        hf.FewbitsConfig(activations="int4")


def test_a_checkpoint_of_bitsandbytes_takes_the_option(hf, ft, transformers, tmp_path):
    load = transformers.AutoModelForCausalLM.from_pretrained
    ft.quantize_model(load(generation.folder_of("llama").name)).save_pretrained(tmp_path)
    config = hf.FewbitsConfig(activations="int8")
    assert kinds_in(hf.from_pretrained(tmp_path, quantization_config=config)) == {"int8"}


def test_a_model_of_floats_is_refused_and_left_alone(hf, transformers):
    model = transformers.AutoModelForCausalLM.from_pretrained(generation.folder_of("llama").name)
    with pytest.raises(ValueError, match="has no quantized layer"):
        hf.optimize(model, activations="int8")
    assert "is not optimized" in hf.explain(model)


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "rank"), [("fp8", 8), ("int8", 16), ("fp8", 40)])
def test_hopper_adds_adapters_in_its_products(kind, rank, hf, peft, torch, error, monkeypatch):
    if not (GPU_PLACES and torch.cuda.is_available()) or torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs Hopper")
    from fewbits._record import thin

    batch, kinds, found, part_of = training.tokens("cuda:0", 150, 4), set(), [], thin.part_of

    def watched(sized, nodes, packing):
        if sized.scaled(nodes[0].arguments[0].shape)[0] == 600:  # a record is first tried on fewer
            kinds.add(nodes[0].name)
        return part_of(sized, nodes, packing)

    monkeypatch.setattr(thin, "part_of", watched)
    fast, plain = training.pair("cuda:0", "llama", "bfloat16", r=rank)
    for model in (hf.optimize(fast, activations=kind), fb.torch.set_activations(plain, kind)):
        gradients = training.step(model, torch.bfloat16, **batch)
        found.append(torch.cat([each.flatten() for name, each in gradients.items() if "." in name]))
    assert kinds == {"narrow", "correlate"}
    assert error(*found) < (0.25 if kind == "fp8" else 0.1)  # some roundings go the other way
