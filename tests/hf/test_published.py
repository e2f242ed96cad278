"""Published checkpoints in transformers. Each is compared with a float model of its values."""

import copy
import functools
import json
import pathlib
import re
import sys

import fewbits as fb
import generation
import numpy as np
import published_models as pm
import pytest
from children import run
from fewbits._cli import main
from fewbits._ops.forcing import force_kernel

SIZES = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
FAMILIES = {
    "llama": {},
    "qwen2": {},
    "qwen3": {},
    "gemma3_text": {},
    "mamba": {"intermediate_size": 128, "time_step_rank": 32},
    "mixtral": EXPERTS,
    "starcoder2": {"bos_token_id": 0, "eos_token_id": 1},
    "qwen3_moe": EXPERTS | {"moe_intermediate_size": 32, "norm_topk_prob": True},
    "gpt_oss": EXPERTS | {"intermediate_size": 64},
}
PROJECTIONS = r"_proj\.weight|\.w\d\.weight"


@pytest.fixture
def hf(transformers, need, monkeypatch):
    need("accelerate")
    monkeypatch.setitem(sys.modules, "gguf", None)
    return need("fewbits.hf")


@pytest.fixture
def tokens(torch):
    return torch.arange(5, 17)[None]


@pytest.fixture
def make(hf, torch, transformers, tmp_path):
    """Saves a model in floats, with `write`'s weights, and returns it with the tensors written."""

    def make(family, write, chosen=PROJECTIONS, **options):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family] | options)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "floats")
        rng, floats, written = np.random.default_rng(0), fb.load(tmp_path / "floats"), {}
        for name, values in floats.items():
            if re.search(chosen, name):
                written[name], floats[name] = write(rng, values.shape)
            elif values.ndim == 1 or name.endswith("bias"):
                floats[name] = np.float32(values + rng.normal(size=values.shape) / 8)
        fb.save(tmp_path / "floats" / "model.safetensors", floats)
        reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "floats")
        return reference, {k: v for k, v in floats.items() if k not in written}, written

    return make


@pytest.fixture
def publish(make, tmp_path):
    """Returns the folder of a model in one of the cases, and the model of its values."""

    def publish(family, case, chosen=PROJECTIONS, write=None, **options):
        settings, _, writer = pm.CASES[case]
        reference, tensors, written = make(family, write or writer, chosen, **options)
        for name, layer in written.items():
            tensors |= pm.under(name.removesuffix("weight"), layer)
        return pm.save(
            tmp_path / "packed", tensors, settings, **reference.config.to_dict()
        ), reference

    return publish


def in_float32(model):
    """The CPU's fastest kernels round x to 16 bits, which would hide a reader's small fault."""
    return force_kernel("stream" if model.device.type == "cpu" else None)


@pytest.fixture
def check(hf, torch, transformers, tokens, error, tmp_path):
    """All that a loaded model must do. `packed` is how many of its weights must be so."""

    def check(model, reference, packed):
        ids, state = tokens.to(model.device), model.state_dict()
        assert len(fb._containers.keys.quantized_names(state)) == packed
        assert {t.device for name, t in state.items() if "quant_state" not in name} == {ids.device}
        gradients = []
        for each in (model, reference):
            x = each.get_input_embeddings()(tokens.to(each.device)).detach().requires_grad_()
            with in_float32(model):
                each(inputs_embeds=x).logits.square().sum().backward()
            gradients.append(x.grad)
        assert error(*gradients) < 1e-4
        logits = model(ids).logits
        assert error(logits, reference(tokens).logits) < 1e-4
        options = {"max_new_tokens": 3, "do_sample": False}
        assert (
            model.generate(ids, **options).tolist()
            == reference.generate(tokens, **options).tolist()
        )
        generation.assert_ran(model, generation.RECORD)

        model.save_pretrained(tmp_path / "saved", max_shard_size="20KB")
        again = transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path / "saved", device_map=model.device
        )
        assert torch.equal(again(ids).logits, logits)
        assert main(["dequantize", str(tmp_path / "saved"), str(tmp_path / "decoded")]) == 0
        decoded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "decoded")
        assert torch.equal(decoded(tokens).logits, reference(tokens).logits)
        # It stays optimized, and so keeps fewbits' convolution.
        floats = again.dequantize().cpu()
        assert torch.equal(floats(tokens).logits, hf.optimize(decoded)(tokens).logits)

    return check


@pytest.mark.parametrize(
    "case",
    ["gptq-3-v2-act-order", "awq", "round-v2", "ct-w8a8", "modelopt-nvfp4", "fp8-block", "mxfp8"],
)
def test_linear_layers(case, hf, publish, check, torch_device):
    folder, reference = publish("qwen2", case, r"_proj\.weight|lm_head")
    model = hf.from_pretrained(folder, device_map=torch_device)
    assert model.name_or_path == str(folder)
    check(model, reference, packed=8)


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_a_tied_embedding_is_held_and_saved_once(
    family, hf, publish, check, torch_device, tmp_path
):
    folder, reference = publish(family, "mlx-4", r"_proj\.w|embed", tie_word_embeddings=True)
    model = hf.from_pretrained(folder, device_map=torch_device)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    check(model, reference, packed=9)
    assert not any("lm_head" in name for name in fb.load(tmp_path / "saved"))


def some_symmetric(rng, shape):
    return pm.gptq(
        rng, shape, sym=rng.random() < 0.5, shuffled=shape[1] == 96 and rng.random() < 0.7
    )


@pytest.mark.parametrize(
    ("family", "case", "write"),
    [
        ("qwen3_moe", "ct-nvfp4", None),
        ("qwen3_moe", "fp8-block", None),
        ("mixtral", "gptq-4", some_symmetric),
    ],
)
def test_experts_stored_one_by_one(family, case, write, hf, publish, check, torch_device):
    folder, reference = publish(family, case, write=write)
    check(hf.from_pretrained(folder, device_map=torch_device), reference, packed=6)


@pytest.fixture
def publish_exl3(make, tmp_path):
    """Biases are padded too, and so is a layer that is left as floats."""

    def publish(family, chosen, write=pm.exl3, **options):
        reference, tensors, written = make(family, write, chosen, **options)
        for name, values in tensors.items():
            if re.search(r"_proj\.(bias|weight)", name):
                tensors[name] = np.pad(values, [(0, -size % 128) for size in values.shape])
        for name, layer in written.items():
            tensors |= pm.under(name.removesuffix("weight"), layer)
        return pm.save(
            tmp_path / "packed", tensors, pm.EXL3, **reference.config.to_dict()
        ), reference

    return publish


@pytest.mark.parametrize(
    ("family", "chosen", "packed"),
    [
        ("qwen2", r"[^o]_proj\.weight|lm_head", 7),
        ("qwen3_moe", PROJECTIONS, 6),
        ("mixtral", PROJECTIONS, 6),
    ],
)
def test_exl3(family, chosen, packed, hf, publish_exl3, check, torch_device, tmp_path):
    folder, reference = publish_exl3(family, chosen)
    check(hf.from_pretrained(folder, device_map=torch_device), reference, packed)
    assert main(["dequantize", str(folder), str(tmp_path / "direct")]) == 0
    direct, floats = fb.load(tmp_path / "direct"), fb.load(tmp_path / "floats")
    np.testing.assert_equal(direct, floats)


def test_exl3_has_its_own_head_though_the_config_ties_it(hf, publish_exl3, check, torch):
    folder, reference = publish_exl3("llama", r"_proj\.weight|lm_head")
    config = json.loads((folder / "config.json").read_text()) | {"tie_word_embeddings": True}
    (folder / "config.json").write_text(json.dumps(config))
    check(hf.from_pretrained(folder), reference, packed=8)


def test_exl3_experts_of_different_rates(hf, publish_exl3):
    folder, _ = publish_exl3("mixtral", PROJECTIONS, lambda r, s: pm.exl3(r, s, r.integers(2, 6)))
    with pytest.raises(fb.FormatError, match="differ in the rate"):
        hf.from_pretrained(folder)


def test_a_model_that_reads_its_layers_weights(hf, publish, check):
    folder, reference = publish("mamba", "ct-4")
    check(hf.from_pretrained(folder), reference, packed=4)


@pytest.mark.parametrize(
    ("family", "case", "layer", "key", "power"),
    [
        ("starcoder2", "awq", "mlp.c_proj", "mlp.act.scales", -1),
        ("llama", "modelopt-nvfp4", "mlp.down_proj", "mlp.down_proj.pre_quant_scale", 1),
    ],
)
def test_a_layer_whose_inputs_are_scaled(
    family, case, layer, key, power, hf, publish, check, torch, torch_device, tmp_path
):
    folder, reference = publish(family, case, rf"{PROJECTIONS}|c_fc\.weight")
    scales, tensors = np.float32(2.0 ** (np.arange(96) % 3)), fb.load(folder)
    fb.save(folder / "model.safetensors", tensors | {f"model.layers.0.{key}": scales})
    weight = reference.get_parameter(f"model.layers.0.{layer}.weight")
    weight.data *= torch.from_numpy(scales**power)
    check(hf.from_pretrained(folder, device_map=torch_device), reference, 7 - (case == "awq"))
    assert main(["dequantize", str(folder), str(tmp_path / "direct")]) == 0
    np.testing.assert_equal(fb.load(tmp_path / "direct"), fb.load(tmp_path / "decoded"))


def test_a_quantized_router_becomes_floats(hf, publish, check):
    folder, reference = publish("qwen3_moe", "mlx-8", rf"{PROJECTIONS}|\.gate\.")
    check(hf.from_pretrained(folder), reference, packed=6)


def test_experts_that_cannot_be_joined(hf, publish):
    folder, _ = publish("qwen3_moe", "gptq-4-v2-act-order")
    with pytest.raises(fb.FormatError, match=r"gate_up_proj.*order their columns differently"):
        hf.from_pretrained(folder)


def test_gpt_oss(hf, make, check, torch_device, tmp_path):
    def write(rng, shape):
        count, cols, rows = shape
        layer, values = pm.mxfp4(rng, (count, rows, cols), ("_blocks", "_scales"))
        layer["_blocks"] = layer["_blocks"].reshape(count, rows, -1, 16)
        return layer, values.swapaxes(1, 2)

    reference, tensors, written = make("gpt_oss", write, r"_proj$")
    for name, layer in written.items():
        tensors |= pm.under(name, layer)
    config = reference.config.to_dict()
    folder = pm.save(tmp_path / "packed", tensors, {"quant_method": "mxfp4"}, **config)
    model = hf.from_pretrained(folder, device_map=torch_device)
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr("fewbits.torch._functions.dequantize")
        model.generate(max_new_tokens=1, inputs=model.dummy_inputs["input_ids"].to(torch_device))
    check(model, reference, packed=2)
    assert main(["dequantize", str(folder), str(tmp_path / "direct")]) == 0
    np.testing.assert_equal(fb.load(tmp_path / "direct"), fb.load(tmp_path / "floats"))


GGUF_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    r"self_attn\.(\w)(?:_proj)?": r"attn_\1",
    r"(mlp|block_sparse_moe)\.gate\.": "ffn_gate_inp.",
    r"mlp\.(\w+)_proj": r"ffn_\1",
    r"\w+\.experts\.\d\.(gate_proj|w1)": "ffn_gate_exps",
    r"\w+\.experts\.\d\.(up_proj|w3)": "ffn_up_exps",
    r"\w+\.experts\.\d\.(down_proj|w2)": "ffn_down_exps",
}


def gguf_name(name):
    return functools.reduce(lambda text, rule: re.sub(*rule, text), GGUF_NAMES.items(), name)


def write_gguf(path, family, floats, written):
    architecture = {"mixtral": "llama", "qwen3_moe": "qwen3moe"}.get(family, family)
    tensors = {}
    for name, (kind, shape, data) in (
        {k: pm.floats(v) for k, v in floats.items()} | written
    ).items():
        name = gguf_name(name)
        if architecture == "llama" and re.search(r"attn_[qk]\.", name):
            data = data.reshape(shape[0] // 32, 2, 16, -1).swapaxes(1, 2)
        if "_exps" in name:
            shape, data = (3, *shape), np.concatenate([*tensors.get(name, ())[2:], data])
        tensors[name] = kind, shape, data
    options = {"rope__freq_base": 1e6 if family == "mixtral" else 1e4}
    if "num_local_experts" in FAMILIES[family]:
        options |= {"expert_count": 3, "expert_used_count": 2, "expert_feed_forward_length": 32}
    path.write_bytes(pm.gguf_bytes(pm.gguf_metadata(architecture, **options), tensors))
    return path


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "qwen3_moe", "mixtral"])
def test_gguf(family, hf, make, check, torch_device, tmp_path):
    options = {"tie_word_embeddings": family == "qwen3", "rms_norm_eps": 1e-6}
    options |= {"attention_bias": True} if family == "llama" else {}
    reference, *tensors = make(family, pm.q8_0, f"{PROJECTIONS}|embed|lm_head", **options)
    write_gguf(tmp_path / "m.gguf", family, *tensors)
    model = hf.from_pretrained(
        tmp_path, gguf_file="m.gguf", device_map=torch_device, dtype="float32"
    )
    assert type(model) is type(reference)
    check(model, reference, packed=8 if "num_local_experts" in FAMILIES[family] else 9)


def test_gpt_oss_in_gguf(hf, make, check, torch_device, tmp_path):
    def write(rng, shape):
        tensor, values = pm.q8_0(rng, (shape[0], shape[2], shape[1]))
        return tensor, values.swapaxes(1, 2)

    reference, floats, written = make("gpt_oss", write, r"_proj$", sliding_window=8)
    tensors = {}
    for name, (kind, shape, data) in (
        {k: pm.floats(v) for k, v in floats.items()} | written
    ).items():
        if match := re.search(r"experts\.(\w+)_proj(_bias)?", name):
            halves = match[1].split("_")
            for turn, half in enumerate(halves):
                own = data.reshape(*shape[:2], -1)[:, turn :: len(halves)]
                key = f"blk.0.ffn_{half}_exps.{'bias' if match[2] else 'weight'}"
                tensors[key] = kind, (*own.shape[:2], *shape[2:]), own
        else:
            name = name.replace("self_attn.sinks", "attn_sinks.weight").replace("router", "gate")
            name = gguf_name(name).replace("ffn_norm", "post_attention_norm")
            tensors[name] = kind, shape, data
    rope = {"type": "yarn", "factor": 32.0, "original_context_length": 4096}
    options = {"expert_count": 3, "expert_used_count": 2, "attention__sliding_window": 8}
    options |= {"feed_forward_length": 64, "attention__layer_norm_rms_epsilon": 1e-5}
    options |= pm.under("rope.scaling.", rope) | {"rope__freq_base": 15e4, "context_length": 2**17}
    (tmp_path / "m.gguf").write_bytes(
        pm.gguf_bytes(pm.gguf_metadata("gpt-oss", **options), tensors)
    )
    model = hf.from_pretrained(tmp_path / "m.gguf", device_map=torch_device, dtype="float32")
    check(model, reference, packed=2)


def test_gguf_of_floats(hf, make, torch, tokens, tmp_path):
    reference, *tensors = make("qwen3_moe", None, "^$")
    model = hf.from_pretrained(write_gguf(tmp_path / "m.gguf", "qwen3_moe", *tensors).parent)
    assert torch.equal(model(tokens).logits, reference(tokens).logits)
    assert not hasattr(model.config, "quantization_config")


TEMPLATE = "{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}"
BYTE_LEVEL = {"model": "gpt2", "pre": "qwen2", "merges": ["a b", "Ġ ab", "1 1"]}
BYTE_LEVEL["tokens"] = ["<s>", "</s>", "a", "b", "Ġ", "1", "ab", "Ġab", "11"]
PIECES = {"model": "llama", "scores": [0.0, 0.0, -5.0, -5.0, -5.0, 0.0, -1.0, -2.0, -3.0]}
PIECES["tokens"] = ["<s>", "</s>", "a", "b", "▁", "<0x31>", "ab", "▁ab", "▁a"]


@pytest.mark.parametrize(
    ("words", "ids"), [(BYTE_LEVEL, [6, 7, 5, 5]), (PIECES, [0, 7, 7, 5, 5])], ids=["bpe", "spm"]
)
def test_a_gguf_files_tokenizer(words, ids, hf, transformers, tmp_path):
    words = words | {"token_type": [3, 3] + [1] * 7, "bos_token_id": 0, "eos_token_id": 1}
    metadata = pm.gguf_metadata() | pm.under("tokenizer.ggml.", words)
    tensors = {"token_embd.weight": pm.blocks(np.random.default_rng(0), "Q4_0", (9, 64))}
    path = tmp_path / "m.gguf"
    path.write_bytes(pm.gguf_bytes(metadata | {"tokenizer.chat_template": TEMPLATE}, tensors))
    assert main(["dequantize", str(path), str(tmp_path / "floats")]) == 0
    for tokenizer in (
        hf.from_pretrained(tmp_path, transformers.AutoTokenizer, gguf_file="m.gguf"),
        transformers.AutoTokenizer.from_pretrained(tmp_path / "floats"),
    ):
        assert tokenizer("ab ab11").input_ids == ids
        assert tokenizer.decode([*ids, 1], skip_special_tokens=True) == "ab ab11"
        chat = tokenizer.apply_chat_template([{"role": "user", "content": "b"}]).input_ids
        assert (chat[0], *chat[-2:]) == (0, 3, tokenizer.eos_token_id)
    path.write_bytes(pm.gguf_bytes(metadata | {"tokenizer.ggml.model": "rwkv"}, {}))
    with pytest.raises(fb.FormatError, match=r"tokenizer 'rwkv'. Load the tokenizer from the orig"):
        hf.from_pretrained(path, transformers.AutoTokenizer)


def test_options_and_other_heads(hf, publish, torch, transformers, tokens, error):
    folder, reference = publish("llama", "ct-4")
    transformers.GenerationConfig(max_new_tokens=7).save_pretrained(folder)
    model, info = hf.from_pretrained(
        folder,
        transformers.AutoModelForCausalLM,
        dtype=torch.bfloat16,
        output_loading_info=True,
        use_cache=False,
    )
    assert not any(info.values())
    assert (model.generation_config.max_new_tokens, model.config.use_cache) == (7, False)
    assert error(copy.deepcopy(model)(tokens).logits, reference(tokens).logits) < 0.02
    body = hf.from_pretrained(folder, transformers.AutoModel)
    with in_float32(body):
        assert error(body(tokens)[0], reference.model(tokens)[0]) < 1e-5
    scorer = hf.from_pretrained(folder, transformers.LlamaForSequenceClassification, num_labels=3)
    assert scorer(tokens).logits.shape == (1, 3)
    with pytest.raises(ValueError, match="already quantized, by compressed-tensors"):
        hf.from_pretrained(folder, quantization_config=hf.FewbitsConfig())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"intermediate_size": 128}, r"disagrees.*has shape \(64, 96\), but the model needs"),
        ({"num_hidden_layers": 2}, "disagrees.*needs 'model.layers.1.*missing"),
        ({"quantization_config": {"quant_method": "exl2"}}, "quant_method 'exl2'"),
        ({"quantization_config": {"quant_method": "aqlm"}}, "quant_method 'aqlm'"),
        ({"quantization_config": pm.CASES["gptq-8"][0]}, "disagrees.*8 bits"),
    ],
)
def test_refusals(changes, message, hf, publish):
    folder, _ = publish("llama", "gptq-4")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    with pytest.raises(fb.FormatError, match=message):
        hf.from_pretrained(folder)


def test_one_weight_is_read_at_a_time(hf, publish, monkeypatch):
    """GPTQ's codes are transposed, so what was read is freed once its weight is made."""
    import weakref

    from fewbits._files.pinned import PinnedFile

    folder, _ = publish("llama", "gptq-4", num_hidden_layers=3)
    read, alive, peaks = PinnedFile.read, weakref.WeakValueDictionary(), []

    def watched(file, start, nbytes):
        data = read(file, start, nbytes)
        if nbytes in (64 * 64 // 2, 64 * 96 // 2):
            alive[start] = data
            peaks.append(len(alive))
        return data

    monkeypatch.setattr(PinnedFile, "read", watched)
    hf.from_pretrained(folder)
    assert peaks == [1] * 15


def test_lora_trains_and_its_folder_loads(
    hf, peft, torch, publish, transformers, tokens, error, tmp_path
):
    from tiny_models import lightly_tuned

    folder, reference = publish("llama", "awq")
    tuned = lightly_tuned(hf.from_pretrained(folder), tokens)
    assert tuned(tokens, labels=tokens).loss < reference(tokens, labels=tokens).loss
    tuned.save_pretrained(tmp_path / "adapter")
    with hf._takeover.serving():
        again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "adapter")
    with torch.no_grad():  # or only one of them would run fused layers
        assert error(again(tokens).logits, tuned(tokens).logits) < 1e-6


PROGRAM = """
import sys
assert "torch" not in sys.modules
sys.modules["gguf"] = None
from transformers import AutoModelForCausalLM, LlamaForCausalLM
for model in (
    AutoModelForCausalLM.from_pretrained("packed"),
    LlamaForCausalLM.from_pretrained(pretrained_model_name_or_path="packed"),
    AutoModelForCausalLM.from_pretrained(".", gguf_file="m.gguf"),
    AutoModelForCausalLM.from_pretrained("floats"),
):
    print(type(model.model.layers[0].mlp.up_proj).__name__)
"""


def test_an_unedited_program(hf, make, publish, tmp_path):
    write_gguf(tmp_path / "m.gguf", "llama", *make("llama", pm.q8_0)[1:])
    publish("llama", "mlx-4")
    (tmp_path / "program.py").write_text(PROGRAM)
    child = [sys.executable, "program.py"]  # so that it must follow suit, as torchrun's workers do
    (tmp_path / "parent.py").write_text(f"import subprocess; subprocess.run({child!r})")
    done = run("-m", "fewbits", "run", "--all-formats", "parent.py", folder=tmp_path)
    assert done.stdout.split() == ["QuantizedLinear"] * 3 + ["Linear"], done.stderr


def pytest_generate_tests(metafunc):
    if "checkpoint" in metafunc.fixturenames:
        given = metafunc.config.getoption("--checkpoints")
        folders = sorted(pathlib.Path(given).iterdir()) if given else []
        metafunc.parametrize("checkpoint", folders, ids=[folder.name for folder in folders])


def test_whole_checkpoints(checkpoint, hf, torch, torch_device):
    """logits.npy is the output in float32 for the tokens 100 to 115."""
    file = next((path.name for path in checkpoint.glob("*.gguf")), None)
    model = hf.from_pretrained(checkpoint, gguf_file=file, dtype="float32", device_map=torch_device)
    assert fb._containers.keys.quantized_names(model.state_dict())
    ids, expected = (
        torch.arange(100, 116, device=torch_device)[None],
        np.load(checkpoint / "logits.npy"),
    )
    x = model.get_input_embeddings()(ids).detach().requires_grad_()
    logits = model(inputs_embeds=x).logits
    assert np.abs(logits.detach().cpu().numpy() - expected).max() < 1e-3 * np.abs(expected).max()
    logits.sum().backward()
    assert 0 < x.grad.abs().sum() < float("inf")
    made = model.generate(ids, min_new_tokens=4, max_new_tokens=4, do_sample=False)
    generation.assert_ran(model, generation.RECORD)
    assert made[0, 16:].tolist() == model(made).logits[0, 15:-1, :].argmax(-1).tolist()


@pytest.mark.parametrize(
    ("case", "kind", "static"),
    [("ct-w8a8", "int8", 2**-6), ("modelopt-fp8", "fp8", 0.003), ("fp8-tensor", "fp8", None)],
)
def test_activations_take_the_checkpoints_scheme_when_asked(
    case, kind, static, hf, torch, publish, error, tmp_path
):
    def write(rng, shape):
        tensors, values = pm.CASES[case][2](rng, shape)
        return tensors | ({"input_scale": np.float32([static])} if static else {}), values

    folder, ids = publish("llama", case, write=write)[0], torch.arange(5, 45)[None]
    model, x = hf.from_pretrained(folder), torch.randn(40, 64)
    plain, expected = model(ids).logits, hf.optimize(model, activations=kind)(ids).logits
    assert error(expected, plain) > 1e-4
    scale = static or x.abs().amax(1, keepdim=True) / 448  # a static one clips some of x
    codes = (x / scale).round().clamp(-128, 127)
    if kind == "fp8":
        codes = (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float()
    layer = model.model.layers[0].mlp.up_proj
    assert error(layer(x), codes * scale @ layer.weight.dequantize().T) < 2e-4
    for _ in range(2):  # the second call replays the prompt's record
        assert error(generation.run(model, {"input_ids": ids}, 1).logits[0], expected[:, -1]) < 0.02
    asked = hf.from_pretrained(folder, quantization_config=hf.FewbitsConfig(activations=kind))
    asked.save_pretrained(tmp_path / "again")
    for each in asked, hf.from_pretrained(tmp_path / "again"):
        assert each(ids).logits.equal(expected)
