"""TRL's and transformers' trainers, with their default settings, stay on the fast path."""

import generation
import pytest
import small_models
import training

ROWS = {
    "SFT": {"text": "hello world"},
    "DPO": {"prompt": "hello", "chosen": " world", "rejected": " nobody"},
    "GRPO": {"prompt": "hello"},
    "RLOO": {"prompt": "hello"},
}
OPTIONS = {"max_steps": 2, "per_device_train_batch_size": 4, "report_to": [], "save_strategy": "no"}


def adapters_of(torch, model):
    return torch.cat([p.flatten() for p in model.parameters() if p.requires_grad]).detach().cpu()


@pytest.mark.parametrize("name", ROWS)
def test_trl(hf, need, peft, torch, transformers, error, torch_device, tmp_path, name):
    trl, data = need("trl"), need("datasets").Dataset.from_list([ROWS[name]] * 8)
    small_models.save_tokenizer(tmp_path, 256)
    tokens = {"pad_token": "\0", "eos_token": "\2"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path, **tokens)
    options = OPTIONS | {"use_cpu": torch_device == "cpu", "bf16": False, "optim": "sgd"}
    more, changes, rolls_out = {}, [], name in ("GRPO", "RLOO")
    if rolls_out:
        options |= {"num_generations": 4, "max_completion_length": 6, "beta": 0.1}
        more["reward_funcs"] = lambda completion_ids, **_: [ids[0] / 9 for ids in completion_ids]
    kind = "qwen3-moe" if name == "SFT" else "qwen3"
    models = training.pair(torch_device, kind, target_modules=["q_proj"], task_type="CAUSAL_LM")
    for model in models:
        before = adapters_of(torch, model)
        settings = getattr(trl, f"{name}Config")(tmp_path, learning_rate=0.1, **options)
        getattr(trl, f"{name}Trainer")(
            model, args=settings, train_dataset=data, processing_class=tokenizer, **more
        ).train()
        changes.append(adapters_of(torch, model) - before)
    assert error(*changes) < 0.01
    report = hf.explain(models[0])
    assert "2 of 2 layers ran fused layers" in report
    assert generation.OWN not in report
    assert (f"generate ran {generation.RECORD}" in report) == rolls_out


def test_later_steps_of_grpo_record_nothing(
    hf, need, transformers, torch_device, tmp_path, monkeypatch
):
    """Though TRL turns checkpointing off and on around each rollout."""
    from fewbits._record.recorder import Recorder

    trl, data = need("trl"), need("datasets").Dataset.from_list([ROWS["GRPO"]] * 8)
    small_models.save_tokenizer(tmp_path, 256)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path, pad_token="\0", eos_token="\2")
    options = OPTIONS | {"max_steps": 3, "use_cpu": torch_device == "cpu", "bf16": False}
    options |= {"num_generations": 4, "max_completion_length": 6, "beta": 0.1}
    options["generation_kwargs"] = {"min_new_tokens": 6}
    trainer = trl.GRPOTrainer(
        training.pair(torch_device, target_modules=["q_proj"], task_type="CAUSAL_LM")[0],
        reward_funcs=lambda completion_ids, **_: [ids[0] / 9 for ids in completion_ids],
        args=trl.GRPOConfig(tmp_path, gradient_checkpointing=True, **options),
        train_dataset=data,
        processing_class=tokenizer,
    )
    steps, start = set(), Recorder.__init__

    def counted(*arguments, **named):
        steps.add(trainer.state.global_step)
        start(*arguments, **named)

    monkeypatch.setattr(Recorder, "__init__", counted)
    trainer.train()
    assert steps == {0}
    assert generation.OWN not in hf.explain(trainer.model)


def test_mixed_precision_reads_no_logits(
    hf, peft, transformers, monkeypatch, torch_device, tmp_path
):
    """accelerate converts every output to float32."""
    rows, (model, plain) = training.use_small_chunks(monkeypatch), training.pair(torch_device)
    data = [{"input_ids": list(range(3, 12)), "labels": list(range(3, 12))}] * 4
    options = OPTIONS | {"use_cpu": torch_device == "cpu", "bf16": True, "label_names": ["labels"]}
    settings = transformers.TrainingArguments(tmp_path, remove_unused_columns=False, **options)
    trainers = [transformers.Trainer(each, settings, train_dataset=data) for each in (model, plain)]
    found, expected = (each.train().training_loss for each in trainers)
    assert found == pytest.approx(expected, rel=5e-3)
    assert max(rows) == 5
    found, expected = (each.predict(data).predictions for each in trainers)
    assert found.shape == expected.shape == (4, 9, 256)
    assert found == pytest.approx(expected, abs=0.1)
