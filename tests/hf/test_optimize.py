"""An optimized model stays an ordinary model, and no change to it leaves a stale step."""

import copy
import gc
import io
import time
import types
import weakref

import children
import generation
import numpy
import pytest
from fewbits._ops.forcing import force_kernel
from generation import OWN, RECORD, assert_ran, compare, prompt, run


def test_who_is_optimized(hf, transformers, torch, monkeypatch):
    assert "is optimized" in hf.explain(generation.load("llama"))
    assert "is not optimized" in hf.explain(generation.load("llama", optimized=False))
    floats = transformers.AutoModelForCausalLM.from_pretrained(generation.folder_of("llama").name)
    assert "is not optimized" in hf.explain(floats)
    plain = copy.deepcopy(floats)
    assert hf.optimize(hf.optimize(floats)) is floats
    compare(floats, plain, prompt("cpu"))
    with pytest.raises(TypeError, match="optimize: model is a Linear but must be a model of"):
        hf.optimize(torch.nn.Linear(2, 2))
    monkeypatch.setenv("FEWBITS_OPTIMIZE", "maybe")
    with pytest.raises(ValueError, match="FEWBITS_OPTIMIZE is 'maybe'"):
        hf.from_pretrained(
            generation.folder_of("llama").name, quantization_config=hf.FewbitsConfig()
        )


def test_explain_predicts(hf, torch, transformers):
    model, state = generation.load("qwen3.5"), torch.get_rng_state()
    text = hf.explain(model)
    assert f"Decoding runs {RECORD}" in text
    assert text.endswith("It has not generated or trained yet.")
    assert torch.equal(state, torch.get_rng_state())
    text = hf.explain(generation.load("bloom"))
    assert f"Decoding takes {OWN}: transformer " in text


def test_a_step_is_recorded_once_for_each_batch_size(warm, observations, torch_device):
    for batch, length, steps in [(2, 30, 3), (1, 5, 3), (2, 300, 3), (1, 9, 300)]:
        run(warm[0], prompt(torch_device, batch, length), steps)
    assert observations == [1]


def _doubling(kind):
    return type("Doubling", (kind,), {"forward": lambda self, x: 2 * kind.forward(self, x)})


CHANGES = {
    "a weight in place": lambda m: m.model.norm.weight.data.neg_(),
    "a weight's memory": lambda m: setattr(m.lm_head.weight, "data", m.lm_head.weight.flip(0)),
    "a setting": lambda m: setattr(m.model.layers[1].self_attn, "scaling", 1.0),
    "a NumPy setting": lambda m: setattr(m.model.norm, "variance_epsilon", numpy.float32(2)),
    "the config": lambda m: setattr(m.config, "num_hidden_layers", 1),
    "a subclass": lambda m: setattr(m.model.norm, "__class__", _doubling(type(m.model.norm))),
    "training mode": lambda m: m.train(),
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


def _hook(function):
    return lambda model: model.model.norm.register_forward_hook(function).remove


# name: (what makes the change and returns what undoes it, the path while it lasts)
PATCHES = {
    "a hook that computes": (_hook(lambda _, __, y: -y), RECORD),
    "a patched forward": (lambda m: _patch_forward(m.model.layers[0].mlp), RECORD),
    "a hook that reads a value": (
        _hook(lambda _, __, y: y * (2 if y.sum() > 0 else -1)),
        f"{OWN}: model.norm reads a tensor's value in Python",
    ),
    "a hook that calls out": (
        _hook(lambda _, __, y: y * (time.time() > 0)),
        f"{OWN}: <lambda> calls time",
    ),
}


@pytest.mark.parametrize("name", PATCHES)
def test_a_patch_comes_and_goes(warm, torch_device, name):
    patch, path = PATCHES[name]
    removers = [patch(model) for model in warm]
    compare(*warm, prompt(torch_device), path)
    for remove in removers:
        remove()
    compare(*warm, prompt(torch_device))


def test_dropout_is_not_replayed(warm, torch_device):
    warm[0].train().model.layers[0].self_attn.attention_dropout = 0.5
    run(warm[0], prompt(torch_device))
    assert_ran(warm[0], f"{OWN}: model.layers.0.self_attn has dropout")


def test_a_hook_that_collects_sees_each_token_once(hf, torch, warm, torch_device):
    seen = [[], []]
    for model, own in zip(warm, seen, strict=True):
        model.model.norm.register_forward_hook(lambda _, __, y, own=own: own.append(y))
    for _ in range(2):
        hf.explain(warm[0])
        compare(*warm, prompt(torch_device), OWN)
    assert len(seen[0]) == len(seen[1]) == 24
    assert all(torch.allclose(*pair, atol=1e-2) for pair in zip(*seen, strict=True))


def test_what_a_hook_reads_is_watched(warm, torch_device):
    strengths = {"now": numpy.ones(1)}
    for model in warm:
        model.model.norm.register_forward_hook(lambda _, __, y: y * float(strengths["now"][0]))
    compare(*warm, prompt(torch_device))
    strengths["now"][0] = -2
    compare(*warm, prompt(torch_device))


def test_a_patched_class_or_function(warm, torch_device, monkeypatch):
    from transformers.models.llama import modeling_llama

    monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: x.flip(-1))
    compare(*warm, prompt(torch_device))
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", lambda q, k, *_, **__: (q, k))
    compare(*warm, prompt(torch_device))
    monkeypatch.setattr(type(warm[0].model.norm), "forward", lambda self, x: x.tanh())
    compare(*warm, prompt(torch_device))


def _streaming(sdpa, module, q, k, v, mask, **options):
    if q.shape[2] == 1 and k.shape[2] > 10:
        k, v = k[:, :, -10:], v[:, :, -10:]
    return sdpa(module, q, k, v, None, **options)


def _sharper(sdpa, module, q, k, v, mask, **options):
    return sdpa(module, q * (3 if k.shape[2] > 10 else 1), k, v, mask, **options)


@pytest.mark.parametrize(("attend", "path"), [(_streaming, OWN), (_sharper, RECORD)])
def test_registered_attention(transformers, warm, torch_device, monkeypatch, attend, path):
    """Each is SDPA until the context has 10 tokens."""
    functions = transformers.AttentionInterface._global_mapping
    sdpa = functions["sdpa"]
    monkeypatch.setitem(functions, "sdpa", lambda *given, **named: attend(sdpa, *given, **named))
    for _ in range(2):
        compare(*warm, prompt(torch_device), path)


def test_flash_attention(transformers, torch, warm, torch_device, monkeypatch):
    """With SDPA in place of the package's kernel."""
    from transformers.integrations import flash_attention

    def kernel(q, k, v, *_, softmax_scale, **__):
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        options = {"is_causal": q.shape[2] > 1, "scale": softmax_scale, "enable_gqa": True}
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, **options).transpose(1, 2)

    kernel = types.FunctionType(
        kernel.__code__, {"__name__": "flash_attn"}, closure=kernel.__closure__
    )
    monkeypatch.setattr(flash_attention, "_flash_attention_forward", kernel)
    for model in warm:
        model.config._attn_implementation_internal = "flash_attention_2"
    compare(*warm, prompt(torch_device))


def test_the_hubs_kernels(hf, need, torch, torch_device):
    kernels = need("kernels")

    class Silu(torch.nn.Module):
        def forward(self, input):
            return torch.from_dlpack(torch.nn.functional.silu(input))  # as a foreign kernel would

    class Repository:
        def load(self):
            return Silu

    kind = torch.device(torch_device).type
    fast, plain = generation.pair("llama", torch_device)
    with kernels.use_kernel_mapping({"SiLU": {kind: Repository()}}, inherit_mapping=False):
        kernels.kernelize(fast, mode=kernels.Mode.INFERENCE, device=kind)
    activation = fast.model.layers[0].mlp.act_fn
    assert activation.forward.__func__ is Silu.forward
    compare(fast, plain, prompt(torch_device))
    assert activation.forward.__func__ is Silu.forward


def test_idle_output_hooks(warm, torch_device):
    warm[0](**prompt(torch_device), output_hidden_states=True)
    assert warm[0].model.layers[0]._forward_hooks
    compare(*warm, prompt(torch_device))


def test_generating_leaves_no_trace(hf, transformers, torch_device):
    from transformers.models.qwen3_5 import modeling_qwen3_5

    def traces():
        hooks = [len(m._forward_hooks) + len(m._forward_pre_hooks) for m in fast.modules()]
        interface = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS
        names = [set(vars(module)) for module in fast.modules()]
        return hooks, names, dict(vars(modeling_qwen3_5)), set(vars(interface))

    fast, plain = generation.pair("qwen3.5", torch_device)
    before = traces()
    hf.explain(fast)
    compare(fast, plain, prompt(torch_device))
    assert traces() == before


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
    assert f"generate ran {RECORD}" in quantized
    assert "is not optimized" in floats
