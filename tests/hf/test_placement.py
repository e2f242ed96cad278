"""Models that are offloaded by a device_map, or sharded over two ranks as they load."""

import re
from pathlib import Path

import fewbits as fb
import numpy as np
import published_models as pm
import pytest
import small_models
from fewbits._cli import main
from ranks import run_two
from small_models import distance, logits

SIZES = {"vocab_size": 64, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}


def test_two_ranks_give_what_one_does(torch, transformers, hf, peft, tmp_path):
    if not hasattr(transformers.distributed.DistributedConfig, "ep_size"):
        pytest.skip("this transformers has no DistributedConfig for experts")
    torch.manual_seed(0)
    kinds = {"llama": {"tie_word_embeddings": True}, "mixtral": EXPERTS, "gpt_oss": EXPERTS}
    for kind, options in kinds.items():
        config = transformers.AutoConfig.for_model(kind, **SIZES, **options)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / kind)
    for name, (kind, flags) in {
        "nf4": ("llama", "--nested"),
        "wide": ("llama", "--blocksize 256"),
        "fp8": ("llama", "--format fp8"),
        "model.gguf": ("llama", "--format q4_0"),
        "q4_k.gguf": ("llama", "--format q4_k"),
        "experts": ("mixtral", "--format int4 --experts"),
        "fp8 experts": ("mixtral", "--format fp8 --experts"),
        "experts.gguf": ("mixtral", "--format q5_0"),
        "gpt_oss.gguf": ("gpt_oss", "--format q8_0"),
    }.items():
        assert main(["quantize", str(tmp_path / kind), str(tmp_path / name), *flags.split()]) == 0
    rng, settings = np.random.default_rng(0), {"quant_method": "gptq", "bits": 4, "group_size": 32}
    for kind, folder in (("llama", "gptq"), ("mixtral", "gptq experts")):
        tensors = fb.load(tmp_path / kind)
        for name in [name for name in tensors if re.search(r"(_proj|w\d)\.weight$", name)]:
            stored = pm.gptq(rng, tensors.pop(name).shape)[0]
            tensors |= pm.under(name.removesuffix("weight"), stored)
        config = transformers.AutoConfig.from_pretrained(tmp_path / kind).to_dict()
        pm.save(tmp_path / folder, tensors, settings, **config)
    texts = run_two(torch, Path(__file__).with_name("parallel_ranks.py"), tmp_path)
    assert [text.count("passed ") for text in texts] == [9, 9]


def device_map(device, where):
    """The second layer and both ends are offloaded."""
    kept = dict.fromkeys(("model.layers.0", "model.norm", "model.rotary_emb"), device)
    return kept | dict.fromkeys(("model.layers.1", "model.embed_tokens", "lm_head"), where)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("where", ["cpu", "disk"])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"embeddings": True, "nested": True}),
        ("gpt_oss", {"format": "mxfp4"}),
        ("mixtral", {}),
    ],
)
def test_offloading(torch, ft, hf, torch_device, tmp_path, kind, options, where):
    if where == torch_device:
        pytest.skip("the model is there already")
    small_models.save(kind, tmp_path / "floats")
    settings = {"quantization_config": hf.FewbitsConfig(**options)}
    whole = hf.from_pretrained(tmp_path / "floats", device_map=torch_device, **settings)
    whole.save_pretrained(tmp_path / "packed")
    places = {"device_map": device_map(torch_device, where), "offload_folder": tmp_path / "offload"}
    ids = small_models.token_ids(torch_device)
    for name, more in (("floats", settings), ("packed", {})):
        model = hf.from_pretrained(tmp_path / name, **places, **more)
        away = [p for p in model.model.layers[1].parameters() if isinstance(p, ft.QuantizedWeight)]
        assert len(away) >= 6
        assert all(weight.is_meta for weight in away)
        with torch.no_grad():
            assert distance(model(ids).logits.cpu(), logits(whole)) < 1e-3
    model.save_pretrained(tmp_path / "again")
    assert fb.load(tmp_path / "again").keys() == fb.load(tmp_path / "packed").keys()
    assert distance(logits(hf.from_pretrained(tmp_path / "again")), logits(whole)) < 1e-3


def test_a_published_model_is_planned_by_its_packed_size(torch, ft, hf, tmp_path):
    small_models.save("llama", tmp_path / "floats")
    assert (
        main(["quantize", str(tmp_path / "floats"), str(tmp_path / "q"), "--format", "int4"]) == 0
    )
    whole = hf.from_pretrained(tmp_path / "q")
    size, options = whole.get_memory_footprint(), {"device_map": "auto"}
    model = hf.from_pretrained(tmp_path / "q", max_memory={"cpu": 2 * size}, **options)
    assert not any(weight.is_meta for weight in model.parameters())
    options["max_memory"] = {"cpu": size * 9 // 10}
    with pytest.raises(ValueError, match="offload_folder"):
        hf.from_pretrained(tmp_path / "q", **options)
    model = hf.from_pretrained(tmp_path / "q", offload_folder=tmp_path / "offload", **options)
    assert any(weight.is_meta for weight in model.parameters())
    assert distance(model(small_models.token_ids()).logits.detach(), logits(whole)) < 1e-3
