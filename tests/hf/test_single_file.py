"""Single GGUF and FP8 files of diffusion models, against what diffusers makes of their floats."""

import contextlib
import json
import re

import fewbits as fb
import ml_dtypes
import numpy as np
import published_models as pm
import pytest
import tiny_diffusers as tiny
from fewbits._files import safetensors_file
from fewbits._files.safetensors_file import Stored
from fewbits._files.single import SingleFile
from tiny_diffusers import FLUX, MODELS, QWEN, WAN

PREFIX = "model.diffusion_model."
# From diffusers' names to the authors'. Flux's that end alike are joined, in this order.
NAMES = {
    FLUX: r"""
        time_text_embed.timestep_embedder time_in  time_text_embed.text_embedder vector_in
        linear_1 in_layer  linear_2 out_layer  context_embedder txt_in  x_embedder img_in
        ^proj_out final_layer.linear  norm_out.linear final_layer.adaLN_modulation.1
        single_transformer_blocks single_blocks  transformer_blocks double_blocks
        (single.*)(attn.to_[qkv]|proj_mlp) \1linear1  (single.*)proj_out \1linear2
        (single.*)attn. \1  \.norm\.linear .modulation.lin
        norm1.linear img_mod.lin  norm1_context.linear txt_mod.lin
        attn.to_[qkv] img_attn.qkv  attn.add_[qkv]_proj txt_attn.qkv
        attn.to_out.0 img_attn.proj  attn.to_add_out txt_attn.proj
        attn.norm_added_ txt_attn.norm_  \.attn.norm_ .img_attn.norm_
        norm_q.weight norm.query_norm.scale  norm_k.weight norm.key_norm.scale
        ff\.net img_mlp  ff_context.net txt_mlp  0\.proj\.(?=\w+$) 0.
    """,
    WAN: r"""
        condition_embedder.(\w+)_embedder.linear_1 \1_embedding.0
        condition_embedder.(\w+)_embedder.linear_2 \1_embedding.2
        condition_embedder.time_proj time_projection.1  attn1 self_attn  attn2 cross_attn
        to_out.0 o  to_([qkv]) \1  ^scale_shift_table head.modulation  scale_shift_table modulation
        proj_out head.head  ffn.net.0.proj ffn.0  ffn.net.2 ffn.2  norm2 norm3
    """,
    QWEN: "",
}


@pytest.fixture(scope="module")
def diffusers(hf, need):
    return need("diffusers")


@pytest.fixture
def floats(torch, diffusers, tmp_path, monkeypatch):
    """Saves a config, and gives the tensors under the authors' names."""
    split = torch.split

    def narrow_split(tensor, sizes, dim=0):  # diffusers takes every Flux to be 3072 wide
        is_flux = sizes == (3072, 3072, 3072, 12288)
        return split(tensor, (64, 64, 64, 256) if is_flux else sizes, dim)

    monkeypatch.setattr(torch, "split", narrow_split)

    def floats(kind):
        torch.manual_seed(0)
        model, words, found = getattr(diffusers, kind)(**MODELS[kind]), NAMES[kind].split(), {}
        model.save_config(tmp_path)
        for name, value in sorted(model.state_dict().items(), key=lambda item: "mlp" in item[0]):
            for old, new in zip(words[::2], words[1::2], strict=True):
                name = re.sub(old, new, name)
            found.setdefault(name, []).append(value.numpy())
        return {name: np.concatenate(parts) for name, parts in found.items()}

    return floats


def as_gguf(path, values, prefix=""):
    """Returns the values that the file stands for."""
    from fewbits._containers.published import gguf

    tensors, metadata, decoded = {}, {"general.architecture": "any"}, dict(values)
    for number, (name, value) in enumerate(values.items()):
        if value.ndim != 2 or value.size % 256:
            tensors[prefix + name] = pm.floats(value[0] if value.ndim == 3 else value)
            continue
        kind = ("Q8_0", "Q4_K", "Q5_1")[number % 3] if value.shape[1] % 32 == 0 else "Q8_0"
        if value.shape[1] % gguf.BLOCK_TYPES[kind].weights:
            metadata[f"comfy.gguf.orig_shape.{prefix}{name}"] = list(value.shape)
            value = value.reshape(-1, 256)
        q, block = fb.quantize(value, kind.lower()), gguf.BLOCK_TYPES[kind]
        tensors[prefix + name] = block.id, value.shape, gguf.packed(block, q._parts)
        decoded[name] = fb.dequantize(q).reshape(values[name].shape)
    path.write_bytes(pm.gguf_bytes(metadata, tensors))
    return decoded


def as_fp8(path, values, scale=None, prefix="", dtype="float8_e4m3fn", settings=None, more=()):
    tensors, decoded = dict(more), {}
    for name, value in values.items():
        is_scaled = bool(scale) and value.ndim == 2
        factor = np.abs(value).max() / np.float32(400) if is_scaled else np.float32(1)
        stored = tensors[prefix + name] = (value / factor).astype(getattr(ml_dtypes, dtype))
        decoded[name] = stored.astype(np.float32) * factor
        if is_scaled:
            layer = prefix + name.removesuffix("weight")
            tensors |= {layer + scale: np.array(factor), layer + "input_scale": np.array(factor)}
    layers = {name.removesuffix(".weight"): settings for name in values if values[name].ndim == 2}
    metadata = {"_quantization_metadata": json.dumps({"layers": layers})} if settings else {}
    with path.open("wb") as file:
        arrays = {key: Stored.of(key, array) for key, array in tensors.items()}
        safetensors_file.write(file, arrays, metadata)
    return decoded


def reference(diffusers, kind, values, folder):
    fb.save(folder / "floats.safetensors", values)
    path = str(folder / "floats.safetensors")
    return getattr(diffusers, kind).from_single_file(path, config=str(folder))


def packed_in(ft, model):
    return [name for name, p in model.named_parameters() if type(p) is ft.QuantizedWeight]


OTHERS = {f"{PREFIX}scaled_fp8": np.zeros(2, np.float32), "vae.weight": np.zeros((2, 2), np.int8)}
WRITERS = {
    "a.gguf": as_gguf,
    "prefixed.gguf": lambda *given: as_gguf(*given, PREFIX),
    "cast.safetensors": as_fp8,
    "scaled.safetensors": lambda *given: as_fp8(*given, "scale_weight", PREFIX, more=OTHERS),
    "mixed.safetensors": lambda *given: as_fp8(*given, "weight_scale", settings="float8_e4m3fn"),
}


@pytest.mark.parametrize("file", WRITERS)
@pytest.mark.parametrize("kind", MODELS)
def test_a_pipeline_gives_the_decoded_models_output(
    kind, file, hf, ft, diffusers, floats, error, torch_device, tmp_path
):
    decoded = reference(diffusers, kind, WRITERS[file](tmp_path / file, floats(kind)), tmp_path)
    model = hf.from_pretrained(tmp_path / file, getattr(diffusers, kind), config=str(tmp_path))
    matrices = [name for name, p in decoded.named_parameters() if p.ndim == 2 and "blocks" in name]
    packed = set(packed_in(ft, model)) & set(matrices)
    assert len(packed) >= len(matrices) * (0.5 if file.endswith("gguf") else 1)
    for name, expected in decoded.named_parameters():
        assert model.get_parameter(name).equal(expected), name
    model.save_pretrained(tmp_path / "saved")
    again = type(model).from_pretrained(tmp_path / "saved")
    assert packed_in(ft, again) == packed_in(ft, model)
    tiny.assert_same_state(again, model)
    assert error(tiny.latents(model.to(torch_device)), tiny.latents(decoded)) < 1e-3


def test_diffusers_own_call(hf, ft, torch, diffusers, floats, error, tmp_path):
    from fewbits.hf._takeover import serving

    decoded = reference(diffusers, WAN, as_gguf(tmp_path / "a.gguf", floats(WAN)), tmp_path)
    config = diffusers.GGUFQuantizationConfig(compute_dtype=torch.bfloat16)
    with serving():
        model = type(decoded).from_single_file(
            str(tmp_path / "a.gguf"), config=str(tmp_path), quantization_config=config
        )
    assert model.blocks[0].attn1.to_q.weight.dtype == torch.bfloat16
    assert model.scale_shift_table.dtype == torch.float32
    assert packed_in(ft, model)
    assert error(tiny.output(model.dequantize().float()), tiny.output(decoded)) < 0.02


@pytest.mark.filterwarnings("ignore:fewbits.*does not divide")
def test_floats_are_quantized_as_they_load(hf, ft, diffusers, floats, tmp_path):
    expected = ft.quantize_model(reference(diffusers, FLUX, floats(FLUX), tmp_path), "int4")
    options = {"config": str(tmp_path), "quantization_config": hf.FewbitsConfig("int4")}
    model = type(expected).from_single_file(str(tmp_path / "floats.safetensors"), **options)
    assert packed_in(ft, model) == packed_in(ft, expected)
    tiny.assert_same_state(model, expected)
    as_gguf(tmp_path / "a.gguf", floats(FLUX))
    with pytest.raises(ValueError, match="already quantized"):
        type(model).from_single_file(str(tmp_path / "a.gguf"), **options)


def test_e5m2_is_decoded(hf, diffusers, floats, tmp_path):
    path = tmp_path / "a.safetensors"
    values = as_fp8(path, floats(QWEN), "scale_weight", dtype="float8_e5m2")
    with pytest.warns(UserWarning, match="decoded to floats"):
        model = hf.from_pretrained(path, getattr(diffusers, QWEN), config=str(tmp_path))
    tiny.assert_same_state(model, reference(diffusers, QWEN, values, tmp_path))


def text(value):
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"settings": {"format": "nvfp4"}}, "format 'nvfp4'"),
        ({"settings": {"format": "float8_e4m3fn", "convrot": True}}, "setting 'convrot'"),
        ({"more": {"img_in.comfy_quant": text({"format": "int8_tensorwise"})}}, "int8_tensorwise"),
        ({"more": {"img_in.comfy_quant": text([1])}}, "damaged"),
        ({"more": {"img_in.pre_quant_scale": np.ones(4, np.float32)}}, "pre_quant_scale"),
        ({"more": {"img_in.weight_scale": np.ones((2, 2), np.float32)}}, "a float for the weight"),
        ({"more": {"img_in.block_scales": np.ones(4, np.float32)}}, "img_in.block_scales"),
    ],
)
def test_what_would_change_the_values_is_refused(options, message, hf, diffusers, floats, tmp_path):
    as_fp8(tmp_path / "a.safetensors", floats(QWEN), **options)
    with pytest.raises(fb.FormatError, match=message):
        hf.from_pretrained(
            tmp_path / "a.safetensors", getattr(diffusers, QWEN), config=str(tmp_path)
        )


def test_a_missing_weight_is_refused(hf, diffusers, floats, tmp_path):
    values = floats(QWEN)
    del values["img_in.bias"]
    as_gguf(tmp_path / "a.gguf", values)
    with pytest.raises(fb.FormatError, match=r"'img_in.bias' is missing"):
        hf.from_pretrained(tmp_path / "a.gguf", getattr(diffusers, QWEN), config=str(tmp_path))


def test_scales_in_a_state_dict_are_not_ignored(hf, need, diffusers, floats, tmp_path):
    from fewbits.hf._takeover import serving

    as_fp8(tmp_path / "a.safetensors", floats(WAN), "scale_weight", PREFIX)
    state = need("safetensors.torch").load_file(tmp_path / "a.safetensors")
    with serving(), pytest.raises(ValueError, match=r"would ignore .*scale_weight"):
        getattr(diffusers, WAN).from_single_file(state, config=str(tmp_path))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("file", WRITERS)
def test_a_damaged_header_is_read_or_refused(file, tmp_path):
    rng, path, refused = np.random.default_rng(0), tmp_path / file, 0
    shapes = {"a.bias": (8,), "b.weight": (8, 32), "c.weight": (4, 256), "d.weight": (2,) * 5}
    WRITERS[file](path, {name: rng.standard_normal(s, np.float32) for name, s in shapes.items()})
    whole = path.read_bytes()
    for _ in range(400):
        data = bytearray(whole)
        data[rng.integers(500)] = rng.choice([*b"\0\1\2\x08\x80\xff0128[U"])
        path.write_bytes(data)
        try:
            with contextlib.closing(SingleFile(str(path))) as stored:
                dict(stored.tensors())
        except fb.FormatError:
            refused += 1
    assert 0 < refused < 400


def test_a_quantized_file_takes_activations(hf, diffusers, floats, tmp_path):
    as_fp8(path := tmp_path / "a.safetensors", floats(QWEN))
    options = {"config": str(tmp_path), "quantization_config": hf.FewbitsConfig(activations="fp8")}
    layer = getattr(diffusers, QWEN).from_single_file(str(path), **options).transformer_blocks[0]
    assert (layer.attn.to_q.activations, layer.attn.to_q.weight.codes.shape) == ("fp8", (64, 64))
