"""Uses transformers and PEFT with fewbits standing in: `fewbits run THIS FOLDER DEVICE`.

It prints the name of each check that passes, and leaves checkpoints and their logits in FOLDER.
"""

import copy
import sys
import traceback

import bitsandbytes as bnb
import fewbits.torch as ft
import peft
import torch
import transformers
from tiny_models import lightly_tuned, tiny

FOLDER, DEVICE = sys.argv[1:]
FORMATS = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "nested-fp4": {"load_in_4bit": True, "bnb_4bit_use_double_quant": True},
    "storage": {"load_in_4bit": True, "bnb_4bit_quant_storage": "float32"},
    "int8": {"load_in_8bit": True},
}
TOKENS = torch.arange(32, device=DEVICE).view(2, 16)


def load(name, format=None):
    options = {"device_map": DEVICE, "dtype": torch.float32}
    if format:
        options["quantization_config"] = transformers.BitsAndBytesConfig(**FORMATS[format])
    return transformers.AutoModelForCausalLM.from_pretrained(f"{FOLDER}/{name}", **options)


def logits(model):
    return model.eval()(TOKENS).logits.detach()


def error(found, expected):
    return (found - expected).norm() / expected.norm()


def loads_and_saves():
    for family in ("llama", "gpt2"):
        tiny(family).save_pretrained(f"{FOLDER}/{family}")
        for format in FORMATS:
            model = load(family, format)
            assert any(isinstance(m, (ft.Linear4bit, ft.Linear8bitLt)) for m in model.modules())
            found = logits(model)
            assert 0 < error(found, logits(load(family))) < 0.2
            assert model.num_parameters() == load(family).num_parameters()
            model.save_pretrained(f"{FOLDER}/{family}-{format}")
            torch.save(found.cpu(), f"{FOLDER}/{family}-{format}/logits.pt")
            assert torch.equal(logits(load(f"{family}-{format}")), found)
            assert torch.equal(logits(copy.deepcopy(model)), found)
            assert error(logits(model.dequantize(torch.float32)), found) < 2e-2


def reads_what_quantize_model_saves():
    for format in ("nf4", "int8"):
        model = ft.quantize_model(load("llama"), format, skip=["lm_head", "up_proj"])
        model.save_pretrained(f"{FOLDER}/own-{format}")
        assert torch.equal(logits(load(f"own-{format}")), logits(model))


def trains_and_resumes():
    def train(format, resume=None):
        arguments = transformers.TrainingArguments(
            f"{FOLDER}/run-{format}",
            optim="paged_adamw_8bit",
            learning_rate=1e-2,
            max_steps=4,
            save_steps=2,
            use_cpu=DEVICE == "cpu",
            report_to=[],
            disable_tqdm=True,
        )
        model = peft.prepare_model_for_kbit_training(load("llama", format))
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(r=64, target_modules="all-linear"))
        rows = [{"input_ids": row, "labels": row} for row in TOKENS.cpu()]
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        trainer.train(resume)
        assert isinstance(trainer.optimizer.optimizer, bnb.optim.AdamW)
        return model

    for format in ("nf4", "int8"):
        tuned = train(format)
        before, after = (m.eval()(TOKENS, labels=TOKENS).loss for m in (load("llama"), tuned))
        assert after < before - 0.2
        resumed = train(format, f"{FOLDER}/run-{format}/checkpoint-2")
        assert error(logits(resumed), logits(tuned)) < 1e-4


def merges():
    for family, format, options in [
        ("llama", "nf4", {}),
        ("llama", "storage", {"use_dora": True}),
        ("llama", "int8", {"modules_to_save": ["norm"]}),
        ("gpt2", "nested-fp4", {}),
    ]:
        base = logits(load(family, format))
        tuned = lightly_tuned(load(family, format), TOKENS, **options)
        expected = logits(tuned)
        in_place = copy.deepcopy(tuned)
        in_place.merge_adapter()
        found = [logits(in_place)]
        in_place.unmerge_adapter()
        assert torch.equal(logits(in_place), expected)
        assert list(map(type, in_place.modules())) == list(map(type, tuned.modules()))
        for merged in (in_place.merge_and_unload(), ft.merge_lora(tuned)):
            merged.save_pretrained(f"{FOLDER}/merged")
            found.append(logits(load("merged")))
        for merged in found:
            if format == "int8":  # whose activations are no longer quantized
                assert error(merged, expected) < 2e-2
            else:
                assert error(merged - base, expected - base) < 0.02


def other_methods_get_values():
    for format, kind in (("int8", peft.HRAConfig), ("storage", peft.OFTConfig)):
        found = []
        for base in (load("llama", format), ft.dequantize_model(load("llama", format))):
            torch.manual_seed(0)
            tuned = peft.get_peft_model(base, kind(target_modules=["v_proj"], init_weights=False))
            found += [logits(tuned), logits(tuned.merge_and_unload())]
        assert max(error(each, found[2]) for each in found) < 2e-2


def a_quantized_head_gives_values():
    config = transformers.BitsAndBytesConfig(load_in_8bit=True, llm_int8_skip_modules=["o_proj"])
    model = transformers.AutoModelForCausalLM.from_pretrained(
        f"{FOLDER}/llama", quantization_config=config, device_map=DEVICE
    )
    assert isinstance(model.lm_head.weight, ft.QuantizedWeight)
    assert error(model.lm_head.weight.cpu(), tiny("llama").lm_head.weight) < 0.02
    expected = logits(model)
    model.save_pretrained(f"{FOLDER}/head")
    assert torch.equal(logits(load("head")), expected)
    model.dequantize().save_pretrained(f"{FOLDER}/decoded")
    assert error(logits(load("decoded")), expected) < 2e-2


def accelerate_offloads():
    import accelerate

    for format in ("nf4", "int8"):
        model = load("llama", format)
        expected = logits(model)
        # accelerate sends int8 weights by way of the first GPU.
        if format == "nf4" or DEVICE != "cpu":
            accelerate.cpu_offload(model.model.layers[0].mlp, torch.device(DEVICE))
        assert torch.equal(logits(model), expected)


assert bnb.nn.Linear4bit is ft.Linear4bit
for check in (
    loads_and_saves,
    reads_what_quantize_model_saves,
    trains_and_resumes,
    merges,
    other_methods_get_values,
    a_quantized_head_gives_values,
    accelerate_offloads,
):
    try:
        check()
        print("passed", check.__name__)
    except Exception:
        traceback.print_exc()
