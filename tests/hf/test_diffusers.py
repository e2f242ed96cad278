"""Models and pipelines of diffusers. Each is compared with its own decoded weights."""

import copy
import json

import fewbits as fb
import pytest
import small_models
from children import run
from fewbits._cli import main
from fewbits._containers.keys import quantized_names
from tiny_diffusers import FLUX, MODELS, assert_same_state, output


@pytest.fixture(scope="module")
def diffusers(hf, need):
    return need("diffusers")


@pytest.fixture
def make(torch, diffusers, tmp_path):
    def make(kind=FLUX):
        torch.manual_seed(0)
        model = getattr(diffusers, kind)(**MODELS[kind]).eval()
        model.save_pretrained(tmp_path / "floats")
        return model

    return make


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {"format": "nf4", "nested": True}) for kind in MODELS),
        (FLUX, {"format": "fp8", "layers": {"to_q": "nvfp4"}}),
        (FLUX, {"format": "int8"}),
        (FLUX, {"format": "trellis", "bits": 5}),
    ],
)
def test_quantizing_as_it_loads(kind, options, hf, make, error, torch_device, tmp_path):
    floats, config = make(kind), hf.FewbitsConfig(**options)
    load = type(floats).from_pretrained
    model = load(tmp_path / "floats", quantization_config=config).to(torch_device)
    assert config == hf.FewbitsConfig(**options)
    packed, found = quantized_names(model.state_dict()), output(model)
    assert len(packed) >= 10
    assert all("blocks" in name for name in packed)
    assert 0 < error(found, output(floats)) < 0.1
    model.save_pretrained(tmp_path / "saved", max_shard_size="3KB")  # which parts scales from codes
    again, info = load(tmp_path / "saved", output_loading_info=True)
    assert not any(info.values())
    assert_same_state(again, model)
    assert error(output(again.to(torch_device)), found) < 1e-3
    decoded = again.dequantize()
    assert not quantized_names(decoded.state_dict())
    assert "quantization_config" not in decoded.config
    assert error(found, output(decoded)) < (0.01 if options["format"] == "int8" else 1e-3)


def test_in_bfloat16_with_an_adapter(hf, peft, torch, ft, make, error, tmp_path):
    options = {"quantization_config": hf.FewbitsConfig("mxfp4"), "torch_dtype": torch.bfloat16}
    model = type(make()).from_pretrained(tmp_path / "floats", **options)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}
    decoded, before = copy.deepcopy(model).dequantize(), output(model)
    decoded.add_adapter(
        peft.LoraConfig(target_modules=["to_v", "proj_mlp"], init_lora_weights=False)
    )
    decoded.save_lora_adapter(tmp_path / "lora")
    model.load_lora_adapter(tmp_path / "lora", prefix=None, use_safetensors=True)
    assert error(output(model), output(decoded)) < error(output(model), before) / 4


@pytest.mark.parametrize("level", ["leaf_level", "block_level"])
def test_group_offloading(level, hf, torch, make, error, torch_device, tmp_path):
    floats, config = make(), hf.FewbitsConfig()
    model = type(floats).from_pretrained(tmp_path / "floats", quantization_config=config)
    assert model.get_memory_footprint() < floats.get_memory_footprint() / 2
    expected = output(model)
    model.enable_group_offload(
        torch.device(torch_device), offload_type=level, num_blocks_per_group=1
    )
    assert max(error(output(model), expected) for _ in range(2)) < 1e-3


@pytest.mark.filterwarnings("ignore:fewbits.*does not divide")
@pytest.mark.parametrize("format", ["fp8", "int4", "mxfp4", "nvfp4", "dynamic8", "q5_0"])
def test_quantize_model(format, ft, make, error, tmp_path):
    floats = make()
    model = ft.quantize_model(copy.deepcopy(floats), format)
    assert 0 < error(output(model), output(floats)) < 0.1
    model.save_pretrained(tmp_path / "saved")
    assert_same_state(type(model).from_pretrained(tmp_path / "saved"), model)


@pytest.mark.parametrize("flags", ["--format fp8", "--format int4 --zero-points", "--size 600kB"])
def test_the_command_on_a_model(flags, make, error, tmp_path, capsys):
    floats = make()
    assert main(["quantize", str(tmp_path / "floats"), str(tmp_path / "q"), *flags.split()]) == 0
    assert "diffusers" in capsys.readouterr().out.splitlines()[-1]
    assert main(["dequantize", str(tmp_path / "q"), str(tmp_path / "back")]) == 0
    found, decoded = (output(type(floats).from_pretrained(tmp_path / n)) for n in ("q", "back"))
    assert error(found, decoded) < 1e-4 < error(found, output(floats)) < 0.1


def test_a_fused_adapter_is_saved_and_loaded(hf, peft, make, error, tmp_path):
    load = type(make()).from_pretrained
    model = load(tmp_path / "floats", quantization_config=hf.FewbitsConfig("fp8"))
    model.add_adapter(peft.LoraConfig(target_modules=["to_v"], init_lora_weights=False))
    expected = output(model)
    model.fuse_lora()
    model.unload_lora()
    model.save_pretrained(tmp_path / "saved")
    assert error(output(load(tmp_path / "saved")), expected) < 2e-4


def test_activations_are_saved_and_can_be_overridden(hf, make, tmp_path):
    load, config = type(make()).from_pretrained, hf.FewbitsConfig("fp8", activations="fp8")
    load(tmp_path / "floats", quantization_config=config).save_pretrained(tmp_path / "saved")
    for config, kind in (None, "fp8"), (hf.FewbitsConfig(), None):
        model = load(tmp_path / "saved", quantization_config=config)
        assert model.transformer_blocks[0].attn.to_q.activations == kind


def test_a_weight_whose_scales_are_lost_is_refused(ft, make, tmp_path):
    model = ft.quantize_model(make(), "fp8")
    model.save_pretrained(tmp_path / "saved")
    state = {key: value for key, value in model.state_dict().items() if "to_q.weight." not in key}
    fb.save(tmp_path / "saved" / "diffusion_pytorch_model.safetensors", state)
    with pytest.raises(fb.FormatError, match=r"to_q.weight' is quantized, but it is not"):
        type(model).from_pretrained(tmp_path / "saved")


@pytest.fixture
def pipeline(torch, transformers, diffusers, make, tmp_path):
    """The folder of a tiny Flux."""
    small_models.save_tokenizer(tmp_path / "tokenizer")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "tokenizer")
    tokenizer.pad_token, tokenizer.model_max_length = "\0", 16
    sizes = {"vocab_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    clip = transformers.CLIPTextConfig(hidden_size=64, intermediate_size=64, **sizes)
    t5 = transformers.T5Config(vocab_size=128, d_model=64, d_ff=64, d_kv=32, num_layers=1)
    diffusers.FluxPipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(),
        diffusers.AutoencoderKL(block_out_channels=(32,), latent_channels=1, shift_factor=0.0),
        transformers.CLIPTextModel(clip),
        tokenizer,
        transformers.T5EncoderModel(t5),
        tokenizer,
        make(),
    ).save_pretrained(tmp_path / "pipeline")
    (tmp_path / "pipeline" / "all-in-one.safetensors").write_bytes(b"never read")
    return tmp_path / "pipeline"


def picture(pipeline):
    import torch

    options = {"height": 8, "width": 8, "num_inference_steps": 2, "max_sequence_length": 16}
    return pipeline("a cat", generator=torch.manual_seed(0), output_type="pt", **options).images


def packed_in(pipeline):
    models = {
        name: each for name, each in pipeline.components.items() if hasattr(each, "state_dict")
    }
    return {name for name, model in models.items() if quantized_names(model.state_dict())}


def test_a_pipeline_is_quantized_as_it_loads(hf, diffusers, pipeline, error, tmp_path):
    load, chosen = diffusers.DiffusionPipeline.from_pretrained, ["transformer", "text_encoder_2"]
    config = diffusers.PipelineQuantizationConfig("fewbits", {"format": "nvfp4"}, chosen)
    loaded = load(pipeline, quantization_config=config)
    assert packed_in(loaded) == set(chosen)
    loaded.save_pretrained(tmp_path / "saved")
    again, found = load(tmp_path / "saved"), picture(loaded)
    for name in chosen:
        assert_same_state(again.components[name], loaded.components[name])
        loaded.components[name].dequantize()
    assert error(found, picture(loaded)) < 1e-4


PROGRAM = """
import sys, diffusers
for name in sys.argv[1:]:
    model = diffusers.DiffusionPipeline.from_pretrained(name).transformer
    print(type(model.transformer_blocks[0].attn.to_q).__name__)
"""


def test_the_command_on_a_pipeline(hf, diffusers, pipeline, error, tmp_path, capsys):
    command = ["quantize", str(pipeline), str(tmp_path / "q"), "--skip", "to_k", "--force"]
    assert main([*command, "--size", "1MB"]) == 1
    assert "name one component's folder" in capsys.readouterr().err
    assert main([*command, "--dry-run"]) == 0
    assert not (tmp_path / "q").exists()
    assert main(command) == main([*command, "--format", "int4"]) == 0
    index = json.loads((pipeline / "model_index.json").read_text())
    assert {path.name for path in (tmp_path / "q").iterdir()} - {*index} == {"model_index.json"}
    loaded = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "q")
    assert packed_in(loaded) == {"transformer", "text_encoder", "text_encoder_2"}
    expected = picture(diffusers.DiffusionPipeline.from_pretrained(pipeline))
    assert 0 < error(picture(loaded), expected) < 0.05
    assert main(["quantize", str(pipeline), str(tmp_path / "nf4")]) == 0
    loaded = hf.from_pretrained(tmp_path / "nf4", diffusers.DiffusionPipeline)
    assert packed_in(loaded) == {"transformer", "text_encoder", "text_encoder_2"}
    assert 0 < error(picture(loaded), expected) < 0.05
    (tmp_path / "program.py").write_text(PROGRAM)
    done = run("-m", "fewbits", "run", "program.py", "q", folder=tmp_path)
    assert done.stdout.split() == ["QuantizedLinear"], done.stderr
