"""What training from a record adds: any model and adapter, any length, and no stale record."""

import copy
import gc
import weakref

import generation
import pytest
import training
from generation import OWN
from training import LINEAR, assert_alike, step, tokens


@pytest.fixture(autouse=True)
def recordings(hf, monkeypatch):
    """Gets the plan of each record that is made."""
    from fewbits._record import plans

    made, plan_for = [], plans.plan_for
    monkeypatch.setattr(plans, "plan_for", lambda *a: made.append(plan_for(*a)) or made[-1])
    return made


@pytest.fixture
def tuned(tuned):
    def make(name="llama", *arguments, **options):
        for model in (models := tuned(name, *arguments, **options)):
            training.settle_scores(model)
        return models

    return make


def layers_of(model):
    return model.get_base_model().model.layers


@pytest.mark.parametrize("name", ["llama", "gemma4", "gpt-oss", "qwen3.5-moe", "mamba2", "lfm2"])
def test_one_record_serves_every_length(tuned, compare, torch_device, recordings, name):
    """Among them those of the heads, of the hidden size, and of the recorded run."""
    models = tuned(name, **LINEAR)
    for length in (19, 3):  # within a window, a layer is given no mask
        compare(models, **tokens(torch_device, length))
    recordings.clear()
    for length in (32, 37, 128):
        compare(models, **tokens(torch_device, length))
    assert not recordings


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["gemma4-own-kv", "gpt-neox", "qwen3.5", "bloom"])
def test_checkpointing_with_dropout(tuned, compare, name, reentrant):
    for model in (models := tuned(name, lora_dropout=0.2, **LINEAR)):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    compare(models)


def test_a_cloned_product_still_takes_in_its_adapter(ft, tuned, compare, recordings, monkeypatch):
    """PEFT clones each result of bitsandbytes' layers."""
    own, models = ft.QuantizedLinear.forward, tuned()
    monkeypatch.setattr(ft.QuantizedLinear, "forward", lambda *given: own(*given).clone())
    for _ in range(3):
        step(models[0])
    compare(models)
    launches = [each for part in recordings[-1].forward for each in part.schedule.launches]
    nodes = [node for each in launches if each.name == "widen" for node in each.nodes]
    assert sum(node.arguments[6] is not None for node in nodes) == 7


def test_a_clamp_is_fused_in_the_backward_pass(tuned, compare, recordings):
    for model in (models := tuned("gpt-oss", **LINEAR)):
        for layer in layers_of(model):
            layer.mlp.experts.limit = 0.125  # which many values pass
    compare(models)
    names = {each.name for part in recordings[-1].backward for each in part.schedule.launches}
    assert names.isdisjoint(("where", "le", "ge"))


def test_a_checkpointed_layer_is_one_node(torch, tuned, error, torch_device, monkeypatch):
    """It may be differentiated twice, and in part. Sinks get their gradient from attention."""
    results, inputs = [], tokens(torch_device, 21)
    masks = training.use_small_blocks(monkeypatch)
    for model in tuned("gpt-oss", **LINEAR):
        model.gradient_checkpointing_enable({"use_reentrant": False})
        sinks = [layer.self_attn.sinks.requires_grad_() for layer in layers_of(model)]
        nodes = []
        layers_of(model)[1].register_forward_hook(lambda *a, to=nodes: to.append(a[2].grad_fn))
        loss = model(**inputs).loss
        part = dict(enumerate(torch.autograd.grad(loss, sinks, retain_graph=True)))
        loss.backward()
        trained = {n: p.grad for n, p in model.named_parameters() if p.requires_grad}
        assert ("Checkpointed" in nodes[0].name()) == (not results)
        results.append(part | trained)
    assert (21, 21) not in masks  # as it would be if the weights of attention were computed
    assert_alike(error, *results)


def test_a_checkpoint_keeps_its_adapters_thin_results(torch, tuned, torch_device):
    model, shapes = tuned()[0], []
    model.gradient_checkpointing_enable({"use_reentrant": False})
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: shapes.append(x.shape) or x, lambda x: x
    ):
        model(**tokens(torch_device, 21)).loss.backward()
    assert shapes.count((2 * 21, 4)) == 2 * 7


def test_shared_keys_under_checkpointing(tuned, compare):
    for model in (models := tuned("gemma4", **LINEAR)):
        model.gradient_checkpointing_enable({"use_reentrant": False})
    compare(models)


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("Lora", {"use_dora": True, "init_lora_weights": False}),
        ("IA3", {"feedforward_modules": ["down_proj"], "init_ia3_weights": False}),
        ("OFT", {"init_weights": False}),
        ("Vera", {"init_weights": False, "r": 8}),
    ],
    ids=lambda each: each if type(each) is str else "",
)
def test_other_adapters(peft, torch, compare, torch_device, method, options):
    models = []
    for model in generation.pair("llama", torch_device):
        torch.manual_seed(0)
        config = getattr(peft, f"{method}Config")(
            target_modules=["q_proj", "v_proj", "down_proj"], **options
        )
        models.append(peft.get_peft_model(model, config).train())
    compare(models)


def test_adapters_on_experts(tuned, compare, torch_device):
    targets = {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}
    compare(models := tuned("qwen3-moe", **targets))
    compare(
        models, **tokens(torch_device, 2, 1) | {"labels": None}, loss_of=lambda y: y.logits.std()
    )


@pytest.mark.parametrize("checkpoints", [False, True])
def test_the_routers_logits_are_collected(tuned, compare, checkpoints):
    def loss_of(output):
        assert len(output.router_logits) == 2
        return output.loss + 9 * output.aux_loss + output.router_logits[0].sin().mean()

    for model in (models := tuned("gpt-oss", **LINEAR)):
        if checkpoints:
            model.gradient_checkpointing_enable({"use_reentrant": False})
    compare(models, output_router_logits=True, loss_of=loss_of)
    compare(models)


def test_trained_sinks_and_recurrences(tuned, compare):
    for name, words in (("gpt-oss", ["sinks"]), ("qwen3.5", ["conv1d", "dt_bias"])):
        for model in (models := tuned(name, **LINEAR)):
            for label, parameter in model.named_parameters():
                parameter.requires_grad |= any(word in label for word in words)
        compare(models, use_cache=False)


def test_packed_recurrences(torch, tuned, error, torch_device, recordings, hf, monkeypatch):
    model = tuned("qwen3.5", **LINEAR)[0]
    batches = []
    for sizes in ([5, 14], [9, 1, 20]):
        sizes = torch.tensor(sizes, device=torch_device)
        packing = {"seq_idx": torch.repeat_interleave(sizes)[None].int()}
        packing["cu_seq_lens_q"] = torch.nn.functional.pad(sizes.cumsum(0), (1, 0)).int()
        packing["max_length_q"] = int(sizes.max())
        batches.append(tokens(torch_device, int(sizes.sum()), 1) | packing)
    found = [step(model, **each) for each in batches]
    assert len(recordings) == 2
    assert "2 of 2 layers ran fused layers" in hf.explain(model)
    training.use_no_records(monkeypatch)
    for ours, each in zip(found, batches, strict=True):
        assert_alike(error, ours, step(model, **each))


def move(projection, change):
    weight = projection.lora_B.default.weight
    weight.data = change(weight.data)


def test_what_records_again(torch, tuned, compare, recordings):
    models = tuned()
    for _ in range(2):
        compare(models)
        for model in models:
            torch.optim.SGD(model.parameters(), 0.1).step()
            with torch.no_grad(), model.disable_adapter():
                model(**training.batch(model.device), use_cache=False)
            move(layers_of(model)[1].mlp.up_proj, lambda x: 2 * x)
    assert len(recordings) == 4
    assert recordings[2] is recordings[3]  # layers that record alike share their plan
    changes = [
        lambda layer: layer.mlp.up_proj.scaling.update(default=5.0),
        lambda layer: setattr(layer.input_layernorm, "variance_epsilon", 0.5),
        lambda layer: layer.mlp.up_proj.lora_A.requires_grad_(False),
        lambda layer: move(layer.mlp.up_proj, lambda x: torch.cat([x, 2 * x])[len(x) :]),
    ]
    for count, change in enumerate(changes, 5):
        for model in models:
            change(layers_of(model)[1])
        compare(models)
        assert len(recordings) == count


def test_a_layer_that_always_changes_is_left_alone(tuned, compare, recordings, monkeypatch):
    from fewbits.hf._training import recorded

    monkeypatch.setattr(recorded, "_FIRST_TRIES", 0)
    models = tuned()
    for scale in (1.0, 2.0, 3.0):
        for layer in (*layers_of(models[0]), *layers_of(models[1])):
            layer.mlp.up_proj.scaling["default"] = scale
        compare(models, "fused layers" if scale < 3 else f"{OWN}: it, or the size of its batch")
    assert len(recordings) == 4


def test_backward_hooks_are_called(tuned, compare):
    compare(models := tuned())
    for layer in (*layers_of(models[0]), *layers_of(models[1])):
        layer.mlp.register_full_backward_hook(lambda _, found, __: (3 * found[0],))
    compare(models, f"{OWN}: a module has a hook")


def patch_mlps(models, change):
    for layer in (*layers_of(models[0]), *layers_of(models[1])):
        layer.mlp.forward = lambda x, own=layer.mlp.forward: change(own(x))


@pytest.mark.parametrize(
    ("change", "paths"),
    [
        (lambda y: y.sin() * (2 if y.shape[1] > 50 else 1), ["fused layers"] * 2),
        (lambda y: y * (19 in y.shape), [f"{OWN}: its record does not serve", "fused layers"]),
        (lambda y: y / y.shape[1] ** 0.5, [f"{OWN}: mlp does arithmetic with the number"] * 2),
        (lambda y: y - y.mean(1, keepdim=True), [f"{OWN}: the layer does arithmetic"] * 2),
        (lambda y: y * (1 + bool(y.sum() > 0)), [f"{OWN}: mlp reads a tensor's value"] * 2),
    ],
    ids=["branch", "one length", "root", "mean", "value"],
)
def test_python_that_depends_on_the_batch(tuned, compare, torch_device, change, paths):
    patch_mlps(
        models := tuned(), change if "record does" not in paths[0] else lambda y: y + change(y)
    )
    for length, path in zip((19, 64), paths, strict=True):
        for _ in range(2):
            compare(models, "", **tokens(torch_device, length))
        compare(models, path, **tokens(torch_device, length))


def test_code_with_effects_sees_only_the_real_calls(tuned, compare):
    seen = []
    patch_mlps(models := tuned(), lambda y: seen.append(y.shape[1]) or y)
    for _ in range(4):
        compare(models, OWN)
    assert seen == [19] * 16


def test_a_buffer_that_counts_is_not_touched_by_stand_ins(torch, tuned, compare):
    for model in (models := tuned()):
        for layer in layers_of(model):
            norm = torch.nn.BatchNorm1d(19, affine=False, device=model.device)
            layer.mlp.act_fn = torch.nn.Sequential(norm, layer.mlp.act_fn)
    compare(models, OWN)
    assert layers_of(models[0])[0].mlp.act_fn[0].num_batches_tracked == 1


@pytest.mark.parametrize("is_parametrized", [False, True])
def test_an_adapter_on_a_router(tuned, compare, is_parametrized):
    """Left to itself, PEFT changes the router's class for the time of a call."""
    models = tuned("qwen3-moe", target_modules=["q_proj"], target_parameters=["gate.weight"])
    for module in models[0].modules() if is_parametrized else ():
        vars(module).pop("_fewbits_beside_codes", None)
    for _ in range(2):
        compare(models, OWN if is_parametrized else "fused layers")


def test_a_backward_of_its_own(torch, tuned, compare):
    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda _, y: y.clone())
        backward = staticmethod(lambda _, gradient: -gradient)

    patch_mlps(models := tuned(), lambda y: Reversed.apply(y))
    for _ in range(4):
        compare(models, OWN)


def test_a_cache_is_filled_and_continued(torch, tuned, error, torch_device, hf):
    results = []
    for model in (models := tuned()):
        ids = tokens(torch_device, 20)["input_ids"]
        cache = model(ids[:, :9], use_cache=True).past_key_values
        assert model is models[1] or "2 of 2 layers ran fused layers" in hf.explain(model)
        results.append(step(model, **tokens(torch_device, 11) | {"past_key_values": cache}))
    assert_alike(error, *results)


def test_backward_twice_and_in_part(torch, tuned, error):
    results = []
    for model in tuned():
        trained = {n: p for n, p in model.named_parameters() if p.requires_grad}
        first, second = (model(**training.batch(model.device)).loss for _ in range(2))
        (part,) = torch.autograd.grad(first, [*trained.values()][-1], retain_graph=True)
        first.backward(retain_graph=True)
        (first + 2 * second).backward()
        results.append({"part": part} | {name: p.grad for name, p in trained.items()})
    assert_alike(error, *results)


def test_second_derivatives_with_dropout(torch, tuned, error):
    results = []
    for model in tuned("gemma2", lora_dropout=0.3):
        model.set_attn_implementation("eager")
        trained = {n: p for n, p in model.named_parameters() if p.requires_grad}
        torch.manual_seed(0)
        loss = model(**training.batch(model.device)).loss
        first = torch.autograd.grad(loss, [*trained.values()], create_graph=True)
        sum(each.square().sum() for each in first).backward()
        results.append({name: p.grad for name, p in trained.items()})
    assert_alike(error, *results)


def test_it_saves_less_than_half(torch, tuned):
    totals = []
    for model in tuned("gemma3", "bfloat16"):
        sizes, body = {}, model.get_base_model().model

        def pack(x, sizes=sizes):
            sizes[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
            return x

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
            kept = body(tokens(model.device, 64)["input_ids"], use_cache=False)
        totals.append(sum(sizes.values()))
        del kept
    assert totals[0] < totals[1] / 2


def test_records_keep_no_model_alive(tuned):
    step(model := copy.deepcopy(tuned()[0]))
    layer = layers_of(model)[0]
    references = [*map(weakref.ref, (layer, *layer.parameters()))]
    del model, layer
    gc.collect()
    assert not any(each() is not None for each in references)
