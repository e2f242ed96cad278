"""On real weights, which are downloaded, the fused paths give what the ordinary ones do."""

import copy
import pydoc_data.topics

import pytest
from generation import RECORD, assert_ran

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def load(transformers, need, monkeypatch):
    def quantized(optimized):
        monkeypatch.setenv("FEWBITS_OPTIMIZE", str(int(optimized)))
        return transformers.AutoModelForCausalLM.from_pretrained(
            NAME, quantization_config=need("fewbits.hf").FewbitsConfig(), dtype="float32"
        )

    return quantized


@pytest.fixture
def tokenizer(transformers):
    return transformers.AutoTokenizer.from_pretrained(NAME)


def test_the_same_greedy_text(load, tokenizer):
    chat = [{"role": "user", "content": "What is the capital of France, and what is it known for?"}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    fast, plain = load(True), load(False)
    found, expected = (model.generate(**inputs, max_new_tokens=40) for model in (fast, plain))
    assert_ran(fast, RECORD)
    assert tokenizer.decode(found[0]) == tokenizer.decode(expected[0])
    assert "Paris" in tokenizer.decode(found[0])


@pytest.fixture
def describer(hf, need, transformers, monkeypatch):
    """SmolVLM, not yet optimized; its processor; and inputs that ask it about a red disc."""
    name, picture = "HuggingFaceTB/SmolVLM-256M-Instruct", need("PIL.Image").new("RGB", (96, 96))
    picture.paste("white", (0, 0, 96, 96))
    need("PIL.ImageDraw").Draw(picture).ellipse((16, 16, 80, 80), "red")
    processor = transformers.AutoProcessor.from_pretrained(name, do_image_splitting=False)
    question = {"type": "text", "text": "Describe the image in detail."}
    chat = [{"role": "user", "content": [{"type": "image"}, question]}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    monkeypatch.setenv("FEWBITS_OPTIMIZE", "0")
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        name, quantization_config=hf.FewbitsConfig(), dtype="float32"
    )
    return model, processor, processor(text=text, images=[picture], return_tensors="pt")


@pytest.mark.slow
def test_the_same_description_of_a_picture(hf, describer):
    model, processor, inputs = describer

    def answer():
        ids = model.generate(**inputs, max_new_tokens=30)
        return processor.decode(ids[0, inputs["input_ids"].shape[1] :])

    expected = answer()
    hf.optimize(model)
    assert answer() == expected
    assert_ran(model, RECORD)
    assert "red" in expected


@pytest.mark.slow
def test_the_same_loss_curve_about_a_picture(hf, peft, torch, describer):
    base, processor, inputs = describer
    answer = processor.tokenizer(pydoc_data.topics.topics["calls"], return_tensors="pt").input_ids
    asked = inputs.pop("input_ids")
    del inputs["attention_mask"]

    def train(optimized):
        torch.manual_seed(0)
        config = peft.LoraConfig(r=8, target_modules=r".*text_model.*_proj")
        model = peft.get_peft_model(copy.deepcopy(base), config).train()
        if optimized:
            hf.optimize(model)
        optimizer, losses = torch.optim.AdamW(model.parameters(), 3e-4), []
        for step in range(50):
            labels = answer[:, step % 10 * 16 :][:, :16]
            ids, labels = (torch.cat([x, labels], 1) for x in (asked, torch.full_like(asked, -100)))
            (loss := model(input_ids=ids, labels=labels, **inputs).loss).backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        assert ("30 of 30 layers ran fused layers" in hf.explain(model)) == optimized
        return losses

    expected = train(False)
    assert sum(expected[-10:]) < 0.8 * sum(expected[:10])
    assert train(True) == pytest.approx(expected, rel=2e-3)


@pytest.mark.slow
def test_the_same_loss_curve_across_a_resume(transformers, peft, torch, load, tokenizer, tmp_path):
    import fewbits.hf

    ids = tokenizer(pydoc_data.topics.topics["calls"])["input_ids"]
    rows = [{"input_ids": ids[i : i + 32], "labels": ids[i : i + 32]} for i in range(0, 320, 32)]

    def train(optimized, resume=None):
        torch.manual_seed(0)
        config = peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
        model = peft.get_peft_model(load(optimized), config)
        steps = {"max_steps": 50, "save_steps": 25, "logging_steps": 1, "learning_rate": 3e-4}
        arguments = transformers.TrainingArguments(
            tmp_path / str(optimized), per_device_train_batch_size=1, use_cpu=True, **steps
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        trainer.train(resume and str(resume))
        assert ("30 of 30 layers ran fused layers" in fewbits.hf.explain(model)) == optimized
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    expected, found = train(False), train(True)
    resumed = train(True, tmp_path / "True" / "checkpoint-25")
    assert sum(expected[-10:]) < 0.8 * sum(expected[:10])
    assert found == pytest.approx(expected, rel=2e-3)
    assert resumed == pytest.approx(found, rel=1e-5)
