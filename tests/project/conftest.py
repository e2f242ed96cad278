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
