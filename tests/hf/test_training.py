"""Fused layers give the gradients of transformers' and PEFT's own path."""

import generation
import pytest
import training
from generation import OWN, prompt
from training import assert_alike, step


@pytest.mark.parametrize("name", ["llama-biases", "mistral", "qwen2", "qwen3", "qwen3-moe-mixed"])
def test_each_family(tuned, compare, name):
    compare(tuned(name))


def test_adalora_is_not_taken_for_lora(hf, peft, torch, torch_device, compare):
    models = []
    for model in generation.pair("llama", torch_device):
        torch.manual_seed(0)
        config = peft.AdaLoraConfig(target_modules=["q_proj"], total_step=9, task_type="CAUSAL_LM")
        models.append(peft.get_peft_model(model, config).train())
        for name, parameter in models[-1].named_parameters():
            if "lora_E" in name:
                parameter.data.fill_(1)
    compare(models)


def test_layers_of_a_subclass_keep_their_adapters(tuned, compare):
    """FSDP2 gives each layer that it shards a class of its own."""
    models = tuned()
    for layer in models[0].get_base_model().model.layers:
        for module in (layer, layer.mlp):
            module.__class__ = type(type(module).__name__, (type(module),), {})
    compare(models)


@pytest.mark.parametrize(
    "options",
    [
        {"lora_dropout": 0.3},
        {"use_rslora": True, "rank_pattern": {"v_proj": 3, "down_proj": 9}},
        {"target_modules": ["k_proj", "down_proj"]},
        {"bias": "all"},
        {"format": "mxfp4"},
        {"format": "int3"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_options_of_the_adapters(tuned, compare, options):
    compare(tuned("llama-biases", **options))


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(tuned, compare, monkeypatch, reentrant):
    from fewbits.torch import _functions

    models = tuned(lora_dropout=0.2)
    for model in models:
        model.gradient_checkpointing_enable(
            gradient_checkpointing_kwargs={"use_reentrant": reentrant}
        )
        model.enable_input_require_grads()
    compare(models)
    if models[0].device.type != "cpu":  # where a record makes its products itself
        return
    products, run = [], _functions.run
    monkeypatch.setattr(_functions, "run", lambda *given: products.append(1) or run(*given))
    step(models[1])
    assert len(products) >= 2 * 3 * 7 - 2  # a model that is not optimized still checkpoints
    products.clear()
    step(models[0])
    # Forward, again but for down_proj if it can stop early, and backward.
    assert len(products) == 2 * (7 + 6 + reentrant + 7)


@pytest.mark.parametrize("name", ["llama", "qwen3"])
@pytest.mark.parametrize("kind", ["plain", "autocast", "prepared"])
def test_bfloat16_is_no_further_from_float32(hf, peft, torch, tuned, error, name, kind):
    prepare = peft.prepare_model_for_kbit_training if kind == "prepared" else lambda model: model
    fast, plain = tuned(name, "bfloat16", prepare)
    autocast = None if kind == "plain" else torch.bfloat16
    found, theirs = step(fast, autocast), step(plain, autocast)
    assert "2 of 2 layers ran fused layers" in hf.explain(fast)
    exact = step(plain.float())
    ours, theirs = (max(error(each[n], exact[n]) for n in exact) for each in (found, theirs))
    assert ours < 1.5 * theirs < 0.3


def test_an_adapter_edited_before_backward_is_noticed(torch, tuned, torch_device):
    model, ids = tuned()[0], prompt(torch_device)["input_ids"]
    loss = model(ids, labels=ids).loss
    with torch.no_grad():
        [p for p in model.parameters() if p.requires_grad][-1].mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_no_float32_copy_of_an_activation_is_saved(torch, tuned):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        step(tuned(dtype="bfloat16")[0])
    wide = [x for x in saved if x.dtype == torch.float32 and x.shape[-1:] in ((128,), (192,))]
    assert len(wide) <= 2  # of the final norm, which is the model's own


def test_packed_sequences(torch, tuned, compare, torch_device):
    positions = torch.cat([torch.arange(n) for n in (5, 14, 11, 8)]).view(2, 19).to(torch_device)
    compare(tuned(), attention_mask=None, position_ids=positions, use_cache=False)


def test_several_active_adapters(peft, torch, tuned, compare):
    models = tuned()
    for model in models:
        torch.manual_seed(1)
        model.add_adapter("b", peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
        model.base_model.set_adapter(["default", "b"])
    compare(models)
    compare(tuned(lora_bias=True))


def test_hooks_are_called(tuned, compare):
    models = tuned()
    for model in models:
        for layer in model.get_base_model().model.layers:
            layer.mlp.register_forward_hook(lambda _, __, y: -y)
    compare(models, "")
    for model in models:
        for layer in model.get_base_model().model.layers:
            layer.self_attn.v_proj.lora_A.default.register_forward_hook(lambda _, __, y: -y)
    compare(models, f"{OWN}: a module has a hook")


def test_trained_norms(tuned, compare):
    models = tuned()
    for model in models:
        for layer in model.get_base_model().model.layers:
            layer.post_attention_layernorm.requires_grad_()
    compare(models)


def test_a_registered_attention_is_called(transformers, tuned, compare):
    def recent(module, q, k, v, mask, position_ids, **options):
        v = v * position_ids[:, None, :, None]
        return transformers.AttentionInterface()["sdpa"](module, q, k, v, mask, **options)

    transformers.AttentionInterface.register("recent", recent)
    compare(models := tuned())
    for model in models:
        model.set_attn_implementation("recent")
    for path in ("", "", "fused layers"):  # a record comes once it has been watched
        compare(models, path)


def test_a_layer_with_a_forward_of_its_own(hf, torch, tuned, compare):
    """It agrees with the stock one in eval mode."""
    models = tuned()
    stock = type(models[0].get_base_model().model.layers[0])

    class DroppingDecoderLayer(stock):
        def forward(self, *arguments, **options):
            result = super().forward(*arguments, **options)
            return torch.nn.functional.dropout(result, 0.5, self.training)

    for model in models:
        for layer in model.get_base_model().model.layers:
            layer.__class__ = DroppingDecoderLayer
    compare([hf.optimize(models[0]), models[1]])


def test_outputs_that_transformers_collects(hf, tuned, compare):
    """Its hooks stay for ever, but matter only to a call that wants their outputs."""
    compare(tuned("qwen3-moe"), output_router_logits=True)
    for model in (models := tuned()):
        model.set_attn_implementation("eager")
    compare(models, OWN, output_attentions=True, loss_of=lambda y: y.loss + y.attentions[1].std())
    compare(models, output_hidden_states=True, loss_of=lambda y: y.loss + y.hidden_states[1].std())


@pytest.mark.parametrize("change", ["hook added", "hook removed", "mlp's removed", "attentions"])
def test_a_layer_is_recomputed_as_it_ran(torch, tuned, error, torch_device, change):
    results = []
    for model in tuned(lora_dropout=0.2):
        model.gradient_checkpointing_enable({"use_reentrant": False})
        model.set_attn_implementation("eager")
        layer = model.get_base_model().model.layers[0]
        hooked = layer.mlp if change == "mlp's removed" else layer.self_attn
        hook = hooked.register_forward_hook(lambda *_: None) if "removed" in change else None
        torch.manual_seed(0)
        loss = model(**training.batch(torch_device), output_attentions=change == "attentions").loss
        if hook:
            hook.remove()
        elif change == "hook added":
            hooked.register_forward_hook(lambda *_: None)
        loss.backward()
        results.append({n: p.grad for n, p in model.named_parameters() if p.requires_grad})
    assert_alike(error, *results)


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_gradients_of_gradients(hf, torch, tuned, error, torch_device, is_checkpointed):
    results = []
    for model in (models := tuned()):
        if is_checkpointed:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        model.set_attn_implementation("eager")
        trained = {n: p for n, p in model.named_parameters() if p.requires_grad}
        ids = prompt(torch_device)["input_ids"]
        loss = model(ids, labels=ids).loss
        first = torch.autograd.grad(loss, list(trained.values()), create_graph=True)
        sum(each.square().sum() for each in first).backward()
        results.append({name: p.grad for name, p in trained.items()})
    assert "2 of 2 layers ran fused layers" in hf.explain(models[0])
    assert_alike(error, *results)
