"""A step of fine-tuning, on an optimized model and on one that takes transformers' own path."""

import generation

PROJECTIONS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
LINEAR = {
    "target_modules": r".*\.\d+\..*\b(\w*(?<!out)_proj\w*|in_proj\w*|dense\w*|query_key_value)"
}


def pair(device, name="llama", dtype="float32", prepare=lambda m: m, format="nf4", **options):
    """The two have the same adapters."""
    import peft
    import torch

    targets = r".*(attn|mlp)\.(" + "|".join(PROJECTIONS) + ")"
    options = {"r": 4, "target_modules": targets, "init_lora_weights": False} | options
    models = []
    for model in generation.pair(name, device, dtype, format=format):
        torch.manual_seed(0)
        models.append(peft.get_peft_model(prepare(model), peft.LoraConfig(**options)).train())
    return models


def batch(device):
    inputs = generation.prompt(device, 2, 19, padding=4)
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    labels[0, 4] = -100  # padding would predict it
    return inputs | {"labels": labels}


def tokens(device, length, rows=2):
    ids = generation.prompt(device, rows, length)["input_ids"]
    return {"input_ids": ids, "labels": ids, "attention_mask": None, "use_cache": False}


def settle_scores(model):
    """Gemma 4 does not scale its scores, so random heads of 512 would magnify every rounding."""
    for name, parameter in model.named_parameters() if "gemma4" in model.config.model_type else ():
        if "q_norm" in name:
            parameter.data /= 16


def settle_routers(model):
    """Each token takes every expert, so that no rounding changes a choice."""
    for module in model.modules():
        if hasattr(module, "top_k") and hasattr(module, "num_experts"):
            module.top_k = module.num_experts


def step(model, autocast=None, loss_of=lambda output: output.loss, **more):
    """The loss and every gradient."""
    import torch

    model.zero_grad()
    torch.manual_seed(2)
    with torch.autocast(model.device.type, autocast, enabled=autocast is not None):
        loss = loss_of(model(**(batch(model.device) | more)))
    loss.backward()
    return {"loss": loss} | {n: p.grad for n, p in model.named_parameters() if p.requires_grad}


def assert_alike(error, found, expected, tolerance=2e-3):
    assert found.keys() == expected.keys()
    assert len(found) > 4
    for name in expected:
        assert found[name].dtype == expected[name].dtype
        assert error(found[name], expected[name]) < tolerance, name


def use_small_chunks(monkeypatch):
    """Of five tokens. Returns a list that gets the rows of each product of a deferred head."""
    from fewbits.hf._training import formulas, loss

    monkeypatch.setattr(loss, "chunk_rows", lambda *_: 5)
    monkeypatch.setattr(loss, "_LEANER", 1)
    rows, compute = [], formulas.Projection.compute

    def counted(*arguments):
        rows.append(len(result := compute(*arguments)))
        return result

    monkeypatch.setattr(formulas.Projection, "compute", counted)
    return rows


def use_small_blocks(monkeypatch):
    """Of four queries. Returns a list that gets the shape of each mask that is then made."""
    from fewbits.hf._training import masks

    monkeypatch.setattr(masks, "block_queries", lambda *_: 4)
    shapes = []
    for name in ("part", "whole"):

        def counted(*arguments, make=getattr(masks.Parts, name)):  # noqa: B008
            shapes.append((result := make(*arguments)).shape[2:])
            return result

        monkeypatch.setattr(masks.Parts, name, counted)
    return shapes


def use_no_records(monkeypatch):
    from fewbits.hf._training import layers

    monkeypatch.setattr(layers, "_choose", lambda *_: None)
