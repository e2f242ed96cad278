"""FewbitsConfig(format="trellis")."""

import pytest
import small_models
from generation import RECORD
from small_models import distance, logits, model_class

SMALL = {"num_hidden_layers": 1, "num_local_experts": 2}


def layouts(model):
    weights = ((name, each) for name, each in model.named_parameters() if hasattr(each, "_layout"))
    return {name.removesuffix(".weight").rpartition(".")[2]: each._layout for name, each in weights}


@pytest.mark.parametrize("is_calibrated", [False, True])
@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral", "gpt_oss"])
def test_it_quantizes_saves_and_loads(hf, tmp_path, kind, is_calibrated):
    floats = small_models.save(kind, tmp_path / "in", SMALL if kind != "gpt2" else {"n_layer": 1})
    calibration = small_models.token_ids() if is_calibrated else None
    config = hf.FewbitsConfig(format="trellis", bits=5, calibration=calibration)
    model = model_class(kind).from_pretrained(tmp_path / "in", quantization_config=config)
    assert len(layouts(model)) >= 3
    assert all('"rate":5' in layout for layout in layouts(model).values())
    model.save_pretrained(tmp_path / "saved")
    again = model_class(kind).from_pretrained(tmp_path / "saved")
    assert again.config.quantization_config.bits == 5
    assert distance(logits(again), logits(model)) == 0
    decoded = model.dequantize().state_dict()
    for name, original in floats.state_dict().items():
        assert (decoded[name] - original).norm() <= 0.06 * original.norm(), name


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_it_generates_from_a_record(hf, torch, tmp_path, kind):
    small_models.save(kind, tmp_path, SMALL)
    layers = {"q_proj": {"bits": 2.5}, "o_proj": "nf4"}
    config = hf.FewbitsConfig("trellis", bits=5, embeddings=True, layers=layers)
    model = hf.from_pretrained(tmp_path, quantization_config=config)
    found = layouts(model)
    assert '"rate":2.5' in found["q_proj"]
    assert '"rate":5' in found["embed_tokens"]
    assert "nf4" in found["o_proj"]
    options = {"output_logits": True, "return_dict_in_generate": True, "min_new_tokens": 4}
    result = model.generate(small_models.token_ids()[:1], max_new_tokens=4, **options)
    assert RECORD in hf.explain(model).splitlines()[-1]
    with torch.no_grad():
        expected = model.dequantize()(result.sequences).logits[0, -5:-1]
    assert distance(torch.cat(result.logits), expected) < 1e-3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 3}, "bits is for trellis"),
        ({"format": "trellis", "bits": 2.2}, "steps of a half"),
        ({"format": "trellis", "nested": True}, "only bits"),
        ({"format": "trellis", "layers": {"q_proj": {"blocksize": 64}}}, "only bits"),
        ({"layers": {"q_proj": {"bits": 3}}}, r"\['q_proj'\]: bits is for trellis"),
    ],
)
def test_wrong_options(hf, options, message):
    with pytest.raises(ValueError, match=message):
        hf.FewbitsConfig(**options)
