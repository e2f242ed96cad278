"""quantize_model, dequantize_model and merge_lora."""

import copy

import fewbits as fb
import pytest


def names_of(model, kind):
    return {name for name, module in model.named_modules() if isinstance(module, kind)}


@pytest.fixture
def tokens(torch):
    return torch.randint(128, (2, 16))


@pytest.fixture(params=["llama", "gpt2"])
def model(request, transformers):
    from tiny_models import tiny

    return tiny(request.param)


@pytest.mark.parametrize("format", ["nf4", "fp4", "int8"])
def test_round_trip(torch, ft, torch_device, model, tokens, error, format):
    expected, kinds = model(tokens).logits, [type(module) for module in model.modules()]
    assert ft.quantize_model(model, format, device=torch_device) is model
    layers = names_of(model, ft.QuantizedLinear)
    assert len(layers) == (4 if model.config.model_type == "gpt2" else 7)
    assert type(model.lm_head) is torch.nn.Linear
    found = model(tokens.to(torch_device)).logits
    assert 0 < error(found, expected) < 0.2

    ft.dequantize_model(model)
    assert [type(module) for module in model.modules()] == kinds
    assert error(model(tokens.to(torch_device)).logits, found) < (
        2e-2 if format == "int8" else 1e-3
    )
    assert not hasattr(model.config, "quantization_config")


def test_skip_and_tied_heads(torch, ft, model):
    tied = model.lm_head.weight is model.get_input_embeddings().weight
    with pytest.raises(ValueError, match="'ml'"):
        ft.quantize_model(model, skip=["ml"])
    layers = names_of(ft.quantize_model(model, skip=["mlp"]), ft.QuantizedLinear)
    assert not any("mlp" in name for name in layers)
    assert ("lm_head" in layers) != tied


def test_a_meta_model_loads_a_quantized_state(torch, ft):
    def network():
        shared = torch.nn.Linear(64, 64)
        return torch.nn.Sequential(shared, torch.nn.Tanh(), shared)

    source, x = ft.quantize_model(network(), nested=True, blocksize=128), torch.randn(2, 64)
    assert source[0] is source[2]
    with torch.device("meta"):
        empty = ft.quantize_model(network())
    empty.load_state_dict(source.state_dict(), assign=True)
    assert torch.equal(empty(x), source(x))


def test_pytorchs_own_transformer(torch, ft, error):
    layer = torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    encoder, x, calls = torch.nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 5, 64), []
    with torch.no_grad():
        expected = encoder(x)
        encoder.layers[0].linear1.register_forward_hook(lambda *_: calls.append(1))
        assert 0 < error(ft.quantize_model(encoder)(x), expected) < 0.1
    assert calls == [1]


def test_an_error_leaves_the_model_as_it_was(torch, ft):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))
    model[1].weight.data[0, 0] = torch.inf
    with pytest.raises(ValueError, match=r"quantize_model: 1: .*infinity"):
        ft.quantize_model(model)
    assert not names_of(model, ft.QuantizedLinear)
    with pytest.raises(ValueError, match="lone layer"):
        ft.quantize_model(model[0])
    with pytest.raises(TypeError, match="LoRA"):
        ft.merge_lora(model)


@pytest.mark.filterwarnings("ignore:.*fan_in_fan_out")
def test_merging_keeps_a_light_adapter(torch, ft, peft, model, tokens, error):
    from tiny_models import lightly_tuned

    base = ft.quantize_model(model)(tokens).logits
    tuned = lightly_tuned(model, tokens)
    effect = tuned(tokens).logits - base
    merged = ft.merge_lora(tuned)
    assert error(merged(tokens).logits - base, effect) < 0.02
    assert error(ft.quantize_model(copy.deepcopy(merged))(tokens).logits - base, effect) > 0.5


def test_skip_takes_wildcards_and_any_name_of_a_shared_layer(torch, ft, model):
    layers = names_of(ft.quantize_model(model, skip=["*.0.*attn", "lm_head"]), ft.QuantizedLinear)
    assert layers
    assert all("mlp" in name for name in layers)
    shared = torch.nn.Linear(8, 8)
    assert not names_of(
        ft.quantize_model(torch.nn.Sequential(shared, shared), skip="1"), ft.QuantizedLinear
    )


def test_a_model_that_reads_its_weights_gets_values(torch, ft, error):
    class Reader(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.read, self.cast = torch.nn.Linear(64, 64), torch.nn.Linear(64, 64)

        def forward(self, x):
            x = (x @ self.read.weight) * self.read.weight[0]
            return self.cast(x.to(self.cast.weight.dtype))

    for format in ("nf4", "int8"):
        model, x = ft.quantize_model(Reader(), format, threshold=1e-9), torch.randn(3, 64)
        assert names_of(model, ft.QuantizedLinear) == {"read", "cast"}
        assert error(model(x), ft.dequantize_model(copy.deepcopy(model))(x)) < 1e-3


def test_the_options_of_bitsandbytes(torch, ft):
    def layer(**options):
        torch.manual_seed(0)
        return ft.quantize_model(torch.nn.Sequential(torch.nn.Linear(64, 8)), **options)[0]

    x = torch.randn(3, 64)
    raw = layer(quant_storage=torch.bfloat16, compute_dtype=torch.bfloat16)
    assert (type(raw), raw.weight.shape) == (ft.Linear4bit, (128, 1))
    assert torch.equal(layer(compute_dtype=torch.bfloat16)(x), raw(x))
    assert not torch.equal(layer()(x), raw(x))


def test_an_adapter_stays_trainable(torch, ft, peft):
    base = torch.nn.Sequential(torch.nn.Linear(64, 64))
    model = ft.quantize_model(peft.get_peft_model(base, peft.LoraConfig(target_modules=["0"])))
    assert isinstance(base[0].base_layer, ft.QuantizedLinear)
    model(torch.ones(2, 64)).sum().backward()
    assert base[0].lora_B["default"].weight.grad.any()


def test_mixed_widths_are_not_saved_under_a_config_of_one(ft, transformers, tmp_path):
    from tiny_models import tiny

    model = ft.quantize_model(tiny("llama"), skip=["down_proj", "lm_head"])
    with pytest.raises(ValueError, match="both 4-bit and int8"):
        ft.quantize_model(model, "int8").save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())
    ft.dequantize_model(model).save_pretrained(tmp_path)
    assert (tmp_path / "model.safetensors").exists()


@pytest.mark.parametrize("format", ["dynamic8", "q4_k", "iq4_nl", "trellis"])
def test_any_format_that_quantize_writes(torch, ft, format):
    model = torch.nn.Sequential(torch.nn.Linear(256, 16))
    model.config, model.save_pretrained = {"a": 1}, print  # of neither library
    options = {"bits": 2} if format == "trellis" else {}
    expected = fb.dequantize(fb.quantize(model[0].weight.detach(), format, **options))
    assert ft.quantize_model(model, format, **options)[0].weight.dequantize().equal(expected)
    assert model.config == {"a": 1}


def test_rows_that_do_not_fit_the_format_change_nothing(torch, ft):
    model = torch.nn.Sequential(torch.nn.Linear(256, 48), torch.nn.Linear(48, 16))
    with pytest.raises(ValueError, match=r"quantize_model: 1: .*q4_k .*`skip`"):
        ft.quantize_model(model, "q4_k")
    assert {type(layer) for layer in model} == {torch.nn.Linear}
