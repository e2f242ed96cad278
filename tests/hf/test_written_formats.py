"""FewbitsConfig and quantize_model in the formats that bitsandbytes lacks."""

import fewbits as fb
import pytest
import small_models
from small_models import distance, logits, model_class

pytestmark = pytest.mark.filterwarnings("ignore:fewbits.*does not divide")


def check_round_trip(hf, model, folder, format):
    model.save_pretrained(folder)
    stored = fb.load(folder).values()
    assert {q.format for q in stored if isinstance(q, fb.QuantizedTensor)} == {format}
    assert logits(hf.from_pretrained(folder)).equal(logits(model))


@pytest.mark.parametrize(
    ("kind", "format", "options"),
    [
        ("llama", "int4", {"symmetric": False, "method": "search"}),
        ("qwen3_moe", "int3", {"symmetric": False, "method": "search", "blocksize": 16}),
        ("llama", "int8", {"blocksize": 64}),
        ("gpt2", "fp8", {}),
        ("llama", "dynamic8", {"nested": True}),
        ("qwen3_moe", "nvfp4", {}),
        ("gpt_oss", "mxfp4", {}),
    ],
)
def test_config(hf, tmp_path, kind, format, options):
    expected = logits(small_models.save(kind, tmp_path / "floats"))
    config = hf.FewbitsConfig(format, **options)
    model = model_class(kind).from_pretrained(tmp_path / "floats", quantization_config=config)
    assert 0 < distance(logits(model), expected) < (0.05 if "8" in format else 0.3)
    check_round_trip(hf, model, tmp_path / "packed", format)
    saved = hf.FewbitsConfig.from_dict(model.config.quantization_config.to_dict())
    assert saved.symmetric == options.get("symmetric", True)


@pytest.mark.parametrize(("kind", "format"), [("llama", "int4"), ("gpt2", "nvfp4")])
def test_quantize_model(hf, tmp_path, kind, format):
    model = small_models.save(kind, tmp_path / "floats")
    expected = logits(model)
    fb.torch.quantize_model(model, format)
    assert 0 < distance(logits(model), expected) < 0.3
    check_round_trip(hf, model, tmp_path / "packed", format)


def test_a_smaller_block_is_announced(torch):
    model = torch.nn.Sequential(torch.nn.Linear(576, 128), torch.nn.Linear(128, 8))
    with pytest.warns(UserWarning, match="blocksize is 64 where K is 576$"):
        fb.torch.quantize_model(model, "int4", symmetric=False)
    keys = model.state_dict()
    assert [fb.QuantizedTensor.from_dict(keys, f"{i}.weight").blocksize for i in (0, 1)] == [
        64,
        128,
    ]
