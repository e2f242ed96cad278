"""An optimized model stays an ordinary model, and no change to it leaves a stale step."""

import copy
import gc
import io
import weakref

import children
import generation
import pytest
from fewbits._ops.forcing import force_kernel
from generation import FUSED, OWN, REPLAYED, assert_ran, assert_same, compare, prompt, run


@pytest.fixture
def hf(transformers, need):
    return need("fewbits.hf")


@pytest.fixture
def warm(hf, torch_device):
    """A pair whose optimized model already has a step."""
    models = generation.pair("llama", torch_device)
    compare(*models, prompt(torch_device), steps=3)
    return models


@pytest.fixture
def builds(hf, monkeypatch):
    """The batch size of each step that is built."""
    from fewbits.hf._generation.step import Step

    sizes, build = [], Step.__init__

    def counted(self, program, batch, layers):
        sizes.append(batch)
        build(self, program, batch, layers)

    monkeypatch.setattr(Step, "__init__", counted)
    return sizes


def test_who_is_optimized(hf, transformers, torch, monkeypatch):
    assert "is optimized" in hf.explain(generation.load("llama"))
    assert "is not optimized" in hf.explain(generation.load("llama", optimized=False))
    floats = transformers.AutoModelForCausalLM.from_pretrained(generation.folder_of("llama").name)
    assert "is not optimized" in hf.explain(floats)
    plain = copy.deepcopy(floats)
    assert hf.optimize(hf.optimize(floats)) is floats
    compare(floats, plain, prompt("cpu"))
    with pytest.raises(TypeError, match="optimize: model is a Linear but must be a transformers"):
        hf.optimize(torch.nn.Linear(2, 2))
    monkeypatch.setenv("FEWBITS_OPTIMIZE", "maybe")
    with pytest.raises(ValueError, match="FEWBITS_OPTIMIZE is 'maybe'"):
        hf.from_pretrained(
            generation.folder_of("llama").name, quantization_config=hf.FewbitsConfig()
        )


def test_explain_says_why(hf):
    assert "Decoding runs fused layers" in hf.explain(generation.load("llama"))
    text = hf.explain(generation.load("llama-gelu"))
    assert f"Decoding runs {REPLAYED}" in text
    assert "Not by fused layers: its activation is GELUActivation, not SiLU" in text
    assert "changes with the length" in hf.explain(generation.load("granite-dynamic-rope"))


def test_a_step_is_built_once_for_each_batch_size(warm, builds, torch_device):
    for batch, length, steps in [(2, 30, 3), (1, 5, 3), (2, 300, 3), (1, 9, 300)]:
        run(warm[0], prompt(torch_device, batch, length), steps)
    assert builds == [1]


def test_siblings_share_a_launch(hf, on_gpu, torch_device):
    from fewbits.hf import _optimize

    model = generation.load("llama", torch_device, "bfloat16")
    run(model, prompt(torch_device, 1), 3)
    plans = _optimize._decoders[model]._steps[1].program.plans
    assert [len(plan.siblings) for plan in plans] == [2, 0, 1, 0] * 2


CHANGES = {
    "a weight in place": lambda m: m.model.norm.weight.data.neg_(),
    "a weight's memory": lambda m: setattr(m.lm_head.weight, "data", m.lm_head.weight.flip(0)),
    "a setting": lambda m: setattr(m.model.layers[1].self_attn, "scaling", 1.0),
    "two layers": lambda m: m.model.layers[0].__setattr__("mlp", m.model.layers[1].mlp),
    "scales in place": lambda m: m.model.layers[0].mlp.up_proj.weight.scales.mul_(3),
    "a round trip": lambda m: (device := m.device, m.to("cpu").to(device)),
    "a reload": lambda m: m.load_state_dict(generation.load("llama-biases").state_dict(), False),
    "dequantize": lambda m: m.dequantize(),
}


@pytest.mark.parametrize("name", CHANGES)
def test_no_change_leaves_a_stale_step(warm, torch_device, name):
    for model in warm:
        CHANGES[name](model)
    compare(*warm, prompt(torch_device))


def _patch_forward(module):
    own = module.forward
    module.forward = lambda *arguments, **named: 2 * own(*arguments, **named)
    return lambda: setattr(module, "forward", own)


OBSTACLES = {
    "has a hook": lambda m: m.model.norm.register_forward_hook(lambda _, __, y: -y).remove,
    "has a patched forward": lambda m: _patch_forward(m.model.layers[0].mlp),
    "is in training mode": lambda m: m.train().eval,
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_an_obstacle_comes_and_goes(hf, warm, torch_device, reason):
    removers = [OBSTACLES[reason](model) for model in warm]
    compare(*warm, prompt(torch_device), OWN)
    assert reason in hf.explain(warm[0])
    for remove in removers:
        remove()
    compare(*warm, prompt(torch_device))


def test_a_patched_class(warm, torch_device, monkeypatch):
    monkeypatch.setattr(type(warm[0].model.norm), "forward", lambda self, x: x.tanh())
    compare(*warm, prompt(torch_device), OWN)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_change_in_transformers_costs_only_speed(hf, torch_device, monkeypatch, dtype):
    from transformers.models.llama import modeling_llama

    monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: x.flip(-1))
    fast, plain = generation.pair("llama", torch_device, dtype)
    assert "self_attn differs from the model's own" in hf.explain(fast)
    if dtype == "float32":
        compare(fast, plain, prompt(torch_device), REPLAYED)


def test_a_forward_that_reads_the_device_is_not_replayed(hf, torch_device, monkeypatch):
    from transformers.models.granite import modeling_granite

    own = modeling_granite.rotate_half
    monkeypatch.setattr(
        modeling_granite, "rotate_half", lambda x: own(x) * bool(x.isfinite().all())
    )
    fast, plain = generation.pair("granite", torch_device)
    compare(fast, plain, prompt(torch_device), OWN)
    assert "makes the host wait" in hf.explain(fast)


def test_running_out_of_memory_falls_back(hf, torch, warm, torch_device, monkeypatch):
    from fewbits.hf._generation.step import Step

    def advance(self):
        if torch.cuda.is_current_stream_capturing():
            torch.empty(2**50, device=torch_device)
        return own(self)

    def fail(*arguments):
        raise MemoryError

    own = Step.advance
    with monkeypatch.context() as patch:
        patch.setattr(
            Step, *(("__init__", fail) if torch_device == "cpu" else ("advance", advance))
        )
        compare(*warm, prompt(torch_device, 3), f"{OWN}: memory ran out", do_sample=True)
    compare(*warm, prompt(torch_device, 3))


def test_copies_and_files(hf, torch, warm, torch_device, tmp_path):
    fast, plain = warm
    assert [name for name, _ in fast.named_modules()] == [n for n, _ in plain.named_modules()]
    assert list(fast.state_dict()) == list(plain.state_dict())
    torch.save(fast, stored := io.BytesIO())
    fast.save_pretrained(tmp_path)
    copies = [
        copy.deepcopy(fast),
        torch.load(io.BytesIO(stored.getvalue()), weights_only=False),
        hf.from_pretrained(tmp_path, device_map=torch_device),
    ]
    fast.lm_head.weight.data.zero_()
    for twin in copies:
        compare(twin, plain, prompt(torch_device))


def test_compiling_and_exporting(torch, warm, torch_device):
    fast, plain = warm
    ids = prompt(torch_device)["input_ids"]
    # The CPU's fastest kernel rounds x, which magnifies a last bit of an exported attention.
    with torch.no_grad(), force_kernel("stream" if torch_device == "cpu" else None):
        expected = plain(ids).logits
        program = torch.export.export(fast, (ids,), {"use_cache": False})
        assert torch.allclose(program.module()(ids, use_cache=False).logits, expected, atol=1e-4)
    fast.forward = torch.compile(fast.forward, backend="eager")
    compare(fast, plain, prompt(torch_device), OWN, steps=3)


def test_a_users_own_cuda_graph(torch, on_gpu, warm, torch_device):
    fast, plain = warm
    ids, graph = prompt(torch_device)["input_ids"], torch.cuda.CUDAGraph()
    mask = torch.ones(2, 1, 7, 7, dtype=torch.bool, device=torch_device).tril()
    inputs = {"input_ids": ids, "attention_mask": mask, "use_cache": False}
    with torch.no_grad():
        fast(**inputs)
        with torch.cuda.graph(graph):
            logits = fast(**inputs).logits
        ids.copy_(ids.flip(1))
        compare(fast, plain, prompt(torch_device))
        graph.replay()
        assert torch.allclose(logits, plain(**inputs).logits, atol=1e-4)


def test_offloading_between_calls(need, warm, torch_device):
    fast, plain = warm
    fast, hook = need("accelerate").cpu_offload_with_hook(fast, torch_device)
    for _ in range(2):
        compare(fast, plain, prompt(torch_device), OWN, steps=3)
        hook.offload()
    hook.remove()
    compare(fast.to(torch_device), plain, prompt(torch_device))


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_a_step_keeps_no_weight_alive(hf, torch_device, name):
    model = generation.load(name, torch_device)
    run(model, prompt(torch_device), 3)
    layer = weakref.ref(model.model.layers[0].mlp.up_proj.weight.untyped_storage())
    model.dequantize()
    gc.collect()
    assert layer() is None
    whole = weakref.ref(model)
    run(model, prompt(torch_device), 3)
    del model
    gc.collect()
    assert whole() is None


def _adapted(peft, torch, model, **options):
    torch.manual_seed(0)
    options = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | options
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options)).eval()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"r": 16, "use_rslora": True, "lora_dropout": 0.5, "rank_pattern": {"v_proj": 3}},
        {"target_modules": ["q_proj", "v_proj", "lm_head"]},
        {"target_modules": ["k_proj", "up_proj"], "lora_bias": True},
    ],
    ids=["all", "ranks", "some", "bias"],
)
def test_adapters(hf, peft, torch, warm, torch_device, options):
    before = run(warm[1], prompt(torch_device))
    fast, plain = (_adapted(peft, torch, model, **options) for model in warm)
    found, _ = compare(fast, plain, prompt(torch_device))
    assert not torch.equal(found.sequences, before.sequences)
    assert ("Left to their own forward: k_proj" in hf.explain(fast)) == ("lora_bias" in options)
    with fast.disable_adapter():
        assert_same(run(fast, prompt(torch_device)), before)
        assert_ran(fast, FUSED)


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_switching_and_training_adapters(hf, peft, torch, torch_device, name):
    models = [_adapted(peft, torch, model) for model in generation.pair(name, torch_device)]
    inputs, seen = prompt(torch_device), []

    def add(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(r=8, target_modules=["o_proj", "k_proj"], init_lora_weights=False)
        model.add_adapter("other", config)
        model.set_adapter("other")
        model.eval()

    def train(model):
        model(**inputs, labels=inputs["input_ids"]).loss.backward()
        torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 1.0).step()

    def both(model):
        model.base_model.set_adapter(["default", "other"])

    def weaken(model):
        for module in model.modules():
            if isinstance(module, peft.tuners.lora.LoraLayer):
                module.scale_layer(0.3)

    for change in (hf.explain, add, train, both, weaken):
        for model in models:
            change(model)
        found, _ = compare(*models, inputs, generation.MODELS[name][2], steps=5)
        assert not any(torch.allclose(found.logits[-1], other, atol=0.01) for other in seen)
        seen.append(found.logits[-1])


@pytest.mark.parametrize("first", ["", "import transformers.modeling_utils"])
def test_the_stand_in_optimizes_what_it_loads(hf, first):
    script = f"""
{first}
import fewbits.compat
fewbits.compat.install()
import torch, transformers as T
for config in (T.BitsAndBytesConfig(load_in_4bit=True), None):
    model = T.AutoModelForCausalLM.from_pretrained(
        {generation.folder_of("llama").name!r},
        quantization_config=config, dtype="bfloat16", device_map="cpu",
    )
    model.generate(torch.tensor([[5, 6]]), max_new_tokens=3)
    import fewbits.hf
    print(fewbits.hf.explain(model).splitlines()[-1])
"""
    quantized, floats = children.run_python(script).splitlines()
    assert f"call ran {FUSED}" in quantized
    assert "is not optimized" in floats
