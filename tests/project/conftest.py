import pytest
import small_models

CHAT_TEMPLATE = "{% for m in messages %}{{ m.role[0] }}{{ m.content }}\x02{% endfor %}"
CHAT_TEMPLATE += "{% if add_generation_prompt %}a{% endif %}"


@pytest.fixture
def stand_in_model(transformers, tmp_path):
    """A tiny random Llama, which a program run in tmp_path gets for the manual's model."""
    folder = tmp_path / "HuggingFaceTB" / "SmolLM2-135M-Instruct"
    small_models.save("llama", folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_special_tokens({"eos_token": "\x02", "pad_token": "\x03"})
    tokenizer.chat_template = CHAT_TEMPLATE
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def expected(ft, need, request):
    """What the release that wrote the module's folder STORED computed from it."""
    return need("safetensors.torch").load_file(request.module.STORED / "expected.safetensors")


@pytest.fixture
def unpickle(torch, request):
    return lambda name: torch.load(request.module.STORED / name, weights_only=False)


@pytest.fixture
def check_folder(torch, hf, expected, error, need, request, tmp_path):
    """A stored model must save its tensors as they were. It gives the error of its logits."""

    def check(name):
        folder, read = request.module.STORED / name, need("safetensors.torch").load_file
        model = hf.from_pretrained(folder)
        model.save_pretrained(tmp_path)
        found, stored = (read(each / "model.safetensors") for each in (tmp_path, folder))
        # 8-bit codes have gained a last axis of one.
        found = {k: v[..., 0] if v.shape == (*stored[k].shape, 1) else v for k, v in found.items()}
        torch.testing.assert_close(found, stored, rtol=0, atol=0)
        return error(model(expected["tokens"]).logits, expected[name])

    return check
