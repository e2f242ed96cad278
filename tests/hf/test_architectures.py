"""No model is named in the fast path, so every one is tried."""

import copy
import warnings

import every_architecture
import generation
import pytest
import training
from every_architecture import prompt, quantized
from generation import OWN, RECORD, compare, run


def test_every_causal_language_model(hf, torch, torch_device):
    """With padding, past the window, and then from a prompt that is shorter than it."""
    from fewbits.hf._generation import records

    prompts = [prompt(torch_device, *each) for each in ((2, 11, 3), (2, 13, 2), (1, 5, 0))]
    recorded, wrong = {}, {}
    for kind in every_architecture.kinds():
        warnings.simplefilter("ignore")
        try:
            model = quantized(every_architecture.make(kind), torch_device)
            expected = [run(model, each, 7, do_sample=False) for each in prompts]
        except Exception:  # transformers' own path cannot run it at this size
            continue
        recorded[kind] = True
        for inputs, theirs in zip(prompts, expected, strict=True):
            ours = run(hf.optimize(model), inputs, 7, do_sample=False)
            ours, theirs = torch.stack(ours.logits), torch.stack(theirs.logits)
            if not (error := ((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)).max()) < 2e-3:
                wrong[kind] = float(error)
            report = hf.explain(model).splitlines()[-1]
            recorded[kind] &= RECORD in report
            if "did not foresee" in report:
                wrong[kind] = report
        # On a GPU, an index that is out of bounds would end the process.
        for record in records.of(model).fixed.records:
            assert "Error(" not in (record.refusal or ""), kind
    assert not wrong
    assert len(recorded) > 0.8 * len(every_architecture.kinds())
    left = [kind for kind, is_recorded in recorded.items() if not is_recorded]
    assert len(left) <= len(recorded) / 4, left


def _gradients(model, inputs):
    import torch

    model.zero_grad()
    torch.manual_seed(0)
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    (loss := model(**inputs, labels=labels, use_cache=False).loss).backward()
    found = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return found | {"loss": loss.detach()}


def _with_adapters(peft, torch, model):
    """On every linear layer that PEFT allows, the head among them."""
    is_mamba = any("mixer" in name or "mamba" in name for name, _ in model.named_modules())
    names = [name for name, each in model.named_modules() if isinstance(each, torch.nn.Linear)]
    names = [name for name in names if not (is_mamba and name.endswith("out_proj"))]
    config = peft.LoraConfig(r=2, target_modules=names, init_lora_weights=False)
    return peft.get_peft_model(model, config).train()


def _worst(found, expected):
    """Some gradients are zero but for rounding, so each is measured against the largest too."""
    assert found.keys() == expected.keys()
    floor = 1e-3 * max(each.norm() for each in expected.values())
    return max(float((found[n] - x).norm() / (x.norm() + floor)) for n, x in expected.items())


def test_every_adapters_gradient(hf, peft, torch, torch_device, monkeypatch):
    warnings.simplefilter("ignore")
    rows, inputs = training.use_small_chunks(monkeypatch), prompt(torch_device, 2, 13, 0)
    inputs["attention_mask"][0, -2:] = 0
    masks, errors, whole, in_blocks = training.use_small_blocks(monkeypatch), {}, [], []
    from fewbits.hf._training import layers

    fused = []
    for kind in every_architecture.kinds():
        try:
            model = quantized(every_architecture.make(kind), torch_device)
            model = _with_adapters(peft, torch, model)
            with torch.no_grad():  # BigBird's first call replaces modules, which draws numbers
                model(**inputs, use_cache=False)
            expected = _gradients(model, inputs)
        except Exception:  # transformers' own path cannot train it at this size
            continue
        del rows[:], masks[:]
        errors[kind] = _worst(_gradients(hf.optimize(model), inputs), expected)
        report = getattr(layers.last_step(model), "text", OWN)
        assert "did not foresee" not in report, kind
        fused += [kind] * (OWN not in report)
        if OWN not in report and model.supports_gradient_checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": False})
            errors[kind] = max(errors[kind], _worst(_gradients(model, inputs), expected))
        if max(rows, default=0) != 5:
            whole.append(kind)
        if max(masks, default=(0,))[0] == 4:
            in_blocks.append(kind)
    assert not {kind: error for kind, error in errors.items() if not error < 2e-3}
    assert len(errors) > 0.8 * len(every_architecture.kinds())
    assert len(fused) > 0.75 * len(errors), errors.keys() - fused
    assert {"llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "gpt_oss"} <= {*fused}
    assert len(in_blocks) > len(errors) / 2
    assert len(whole) < len(errors) / 10, whole


def test_an_invented_architecture(hf, need, torch, transformers, torch_device):
    from transformers.masking_utils import create_sliding_window_causal_mask

    nn = torch.nn

    class Block(nn.Module):
        """Attention that is spelt out and gated, beside an MLP with a sine in it."""

        def __init__(self, index):
            super().__init__()
            self.index, self.mix = index, nn.Parameter(torch.randn(128))
            self.inner, self.outer = nn.Linear(128, 6 * 64), nn.Linear(128, 128, bias=False)

        def forward(self, x, mask, cache):
            normal = x / (x.abs().mean(-1, keepdim=True) + 0.1) * self.mix
            q, k, v, gate, a, b = self.inner(normal).chunk(6, -1)
            q, k, v = (each.unflatten(-1, (2, 32)).transpose(1, 2) for each in (q, k.tanh(), v))
            k, v = cache.update(k, v, self.index)
            weights = (5 * torch.tanh(q @ k.mT / 9) + mask).softmax(-1)
            attended = (weights @ v).transpose(1, 2).flatten(2) * gate.sigmoid()
            return 0.9 * x + self.outer(torch.cat([attended, a.sin() * b.cumsum(-1)], -1))

    class Invented(transformers.PreTrainedModel, transformers.GenerationMixin):
        def __init__(self, config):
            super().__init__(config)
            self.embed, self.lm_head = nn.Embedding(256, 128), nn.Linear(128, 256)
            self.blocks = nn.ModuleList(map(Block, range(2)))

        def forward(self, input_ids, attention_mask, position_ids, cache, **_):
            x = self.embed(input_ids) + (position_ids[..., None] / 3).cos()
            mask = create_sliding_window_causal_mask(self.config, x, attention_mask, cache)
            for block in self.blocks:
                x = block(x, mask, cache)
            return transformers.modeling_outputs.CausalLMOutputWithPast(logits=self.lm_head(x))

    torch.manual_seed(0)
    config = transformers.MistralConfig(
        num_hidden_layers=2, vocab_size=256, sliding_window=9, eos_token_id=None, pad_token_id=0
    )
    config._attn_implementation = "eager"
    plain = Invented(config).eval().to(torch_device)
    plain = need("fewbits.torch").quantize_model(plain)
    fast = hf.optimize(copy.deepcopy(plain))
    for length in (5, 14):
        compare(fast, plain, generation.prompt(torch_device, 2, length, padding=2))


_IMAGE = 90
# type: (changes to its config, the tokens of an image, and the shape of its pixels)
_PICTURES = {
    "qwen3_vl": ({"out_hidden_size": 64, "deepstack_visual_indexes": [0]}, 4, (16, 1536)),
    "qwen3_vl_moe": ({"out_hidden_size": 64, "deepstack_visual_indexes": [0]}, 4, (16, 1536)),
    "qwen3_5": ({"out_hidden_size": 64}, 4, (16, 1536)),
    "qwen4_moe": ({"out_hidden_size": 64}, 4, (16, 1536)),
    "gemma3": ({"image_size": 32}, 4, (1, 3, 32, 32)),
    "idefics3": ({"image_size": 128}, 4, (1, 1, 3, 128, 128)),
}


@pytest.mark.parametrize("kind", _PICTURES)
def test_text_about_a_picture(hf, peft, torch, transformers, torch_device, monkeypatch, kind):
    if kind == "qwen4_moe" and not hasattr(transformers, "StaticCompressedLayer"):
        pytest.skip("this transformers has no static cache for Qwen4")
    vision, count, shape = _PICTURES[kind]
    settings = every_architecture.settings_of(kind)
    settings["vision_config"] |= vision
    settings.setdefault("image_token_index" if kind == "gemma3" else "image_token_id", _IMAGE)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **settings)
    config.mm_tokens_per_image = count
    made = every_architecture.shaken(transformers.AutoModelForImageTextToText.from_config(config))
    plain = quantized(made, torch_device)
    fast = hf.optimize(copy.deepcopy(plain))
    for length in (9, 0, 12):
        inputs = prompt(torch_device, 1, length or 7, 0)
        if length:
            inputs["input_ids"][0, 2 : 2 + count] = _IMAGE
            inputs["pixel_values"] = torch.randn(shape, device=torch_device)
            is_image = (inputs["input_ids"] == _IMAGE).long()
            if kind == "gemma3":
                inputs["token_type_ids"] = is_image
            elif kind.startswith("qwen"):
                inputs["mm_token_type_ids"] = is_image
                inputs["image_grid_thw"] = torch.tensor([[1, 4, 4]], device=torch_device)
        compare(fast, plain, inputs)
    rows, model = training.use_small_chunks(monkeypatch), _with_adapters(peft, torch, plain)
    training.use_small_blocks(monkeypatch)
    expected = _gradients(model, inputs)
    assert _worst(_gradients(hf.optimize(model), inputs), expected) < 2e-3
    assert max(rows) == 5
    ending = "in Python." if kind == "qwen4_moe" else "layers ran fused layers."  # its indexer
    assert hf.explain(model).endswith(ending)


def test_explain_on_a_model_that_needs_a_picture(hf, torch_device):
    model = quantized(every_architecture.make("kosmos-2", "ImageTextToText"), torch_device)
    assert "as the first call will show" in hf.explain(hf.optimize(model))


def test_interleaved_rope_is_fused(hf, torch_device):
    model = hf.optimize(quantized(every_architecture.make("glm4"), torch_device))
    assert f"Decoding runs {RECORD}" in hf.explain(model)
    assert "Left to PyTorch" not in hf.explain(model)
