"""`optimize` on models of diffusers. Each is compared with a copy that takes its own path."""

import copy
import gc
import pickle
import re
import weakref

import pytest
from fewbits._ops.forcing import force_kernel
from places import GPU_PLACES
from tiny_diffusers import FLUX, MODELS, QWEN, WAN, latents, output

OWN = "diffusers' own path"
# The kernels round x to 16 bits, so a last bit that differs before one of them grows to this.
CLOSE = 2e-4


@pytest.fixture
def pair(hf, ft, torch, need, torch_device):
    """An optimized model of three blocks or more, and the same one left alone."""

    def make(kind=FLUX, dtype="float32", format="nf4"):
        torch.manual_seed(0)
        # Flux's second single block is given two views of one tensor.
        counts = {"num_layers": 3} | ({"num_single_layers": 3} if kind == FLUX else {})
        model = getattr(need("diffusers"), kind)(**MODELS[kind] | counts).eval()
        torch.nn.Module.to(model, getattr(torch, dtype))
        plain = ft.quantize_model(model, format).to(torch_device)
        return hf.optimize(copy.deepcopy(plain)), plain

    return make


def last_of(model):
    import fewbits.hf

    return fewbits.hf.explain(model).splitlines()[-1]


def made_by(model):
    import fewbits.hf

    return int(re.search(r"Records made: (\d+)", fewbits.hf.explain(model))[1])


def assert_replayed(model):
    assert re.fullmatch(r"In the last call, (\d) of \1 blocks ran from a record\.", last_of(model))


@pytest.fixture
def compare(error):
    def compare(fast, plain, tolerance=CLOSE):
        expected = output(plain)
        assert max(error(output(fast), expected) for _ in range(3)) < tolerance
        return expected

    return compare


@pytest.mark.parametrize("kind", MODELS)
def test_a_pipeline_with_an_adapter_and_offloading(
    kind, pair, ft, peft, torch, error, torch_device, tmp_path
):
    """It gives what the decoded model does, whatever is changed between two pictures."""
    fast, plain = pair(kind)
    decoded = ft.dequantize_model(plain)
    assert error(latents(fast), before := latents(decoded)) < CLOSE
    assert_replayed(fast)
    assert made_by(fast) == 1 + 2 * (kind == FLUX)

    targets = ["to_q", "to_v", "to_out.0"]
    decoded.add_adapter(peft.LoraConfig(target_modules=targets, init_lora_weights=False))
    state = {"transformer_lora_layers": peft.get_peft_model_state_dict(decoded)}
    expected = latents(decoded, lambda pipeline: pipeline.save_lora_weights(tmp_path, **state))
    assert error(expected, before) > 10 * CLOSE
    name = "pytorch_lora_weights.safetensors"
    found = latents(fast, lambda pipeline: pipeline.load_lora_weights(tmp_path, weight_name=name))
    assert error(found, expected) < CLOSE
    assert_replayed(fast)

    made, device = made_by(fast), torch.device(torch_device)
    fast.enable_group_offload(device, offload_type="block_level", num_blocks_per_group=1)
    assert error(latents(fast), expected) < CLOSE
    assert_replayed(fast)
    assert made_by(fast) == made

    scaled = {f"{'joint_' * (kind == FLUX)}attention_kwargs": {"scale": 0.5}}
    assert error(latents(fast, **scaled), latents(decoded, **scaled)) < CLOSE
    assert error(latents(fast, lambda pipeline: pipeline.disable_lora()), before) < CLOSE
    assert_replayed(fast)


@pytest.mark.parametrize("kind", MODELS)
def test_in_bfloat16(kind, pair, compare):
    fast, plain = pair(kind, "bfloat16", "fp8")
    compare(fast, plain, 2**-6)  # a few roundings of its last place
    assert_replayed(fast)


@pytest.fixture
def instructions(monkeypatch, hf):
    """Those of every program that is scheduled."""
    from fewbits._record.schedule import Schedule

    found, made = [], Schedule.__init__

    def noting(self, launches, *arguments):
        programs = [each for launch in launches for each in getattr(launch, "programs", ())]
        found.extend(each for program in programs for each in program.code)
        made(self, launches, *arguments)

    monkeypatch.setattr(Schedule, "__init__", noting)
    return found


@pytest.mark.parametrize("kind", MODELS)
def test_each_spelling_of_rope_is_fused(kind, pair, compare, instructions):
    compare(*pair(kind))
    assert any(each.operation == "turn" for each in instructions)
    assert all(each.view.strides[-1] < 2 for each in instructions if each.view)


@pytest.mark.parametrize("case", ["backwards", "other sines", "read between", "both views"])
def test_what_only_resembles_rope_keeps_its_meaning(case, pair, compare, torch, torch_device):
    def rotate(module, inputs, x):
        if case == "both views":
            y = torch.view_as_complex(x.unflatten(-1, (-1, 2))) * table
            return (torch.view_as_real(y) + y.abs()[..., None]).flatten(-2)
        y, even, odd, cos, sin = torch.empty_like(x), x[..., ::2], x[..., 1::2], *angles
        y[..., ::2] = odd * cos - even * sin if case == "backwards" else even * cos - odd * sin
        half = y[..., ::2].sum(-1, keepdim=True) / 8 if case == "read between" else 0
        y[..., 1::2] = even * (sin.flip(0) if case == "other sines" else sin) + odd * cos
        return y + half

    fast, plain = pair(WAN)
    pairs = plain.blocks[0].scale_shift_table.shape[-1] // 2
    table = torch.randn(3 + pairs, dtype=torch.complex64, device=torch_device)[3:]
    angles = torch.randn(2, pairs, device=torch_device).unbind()
    for model in fast, plain:
        model.blocks[1].ffn.register_forward_hook(rotate)
    compare(fast, plain)
    assert_replayed(fast)


def test_under_autocast_and_inference_mode(pair, compare, torch, torch_device):
    fast, plain = pair()
    with torch.inference_mode():
        compare(fast, plain)
    with torch.autocast(torch.device(torch_device).type, torch.bfloat16):
        compare(fast, plain, 2**-6)
    assert_replayed(fast)
    compare(fast, plain)


def test_a_block_that_differs_gets_a_record_of_its_own(pair, compare, torch, error):
    fast, plain = pair(WAN)
    before = compare(fast, plain)
    for model in fast, plain:
        model.blocks[1].norm1.eps = 4.0
        model.blocks[2].scale_shift_table.data = 2 * model.blocks[2].scale_shift_table.data
    assert error(compare(fast, plain), before) > 10 * CLOSE
    assert made_by(fast) == 2
    assert_replayed(fast)


def test_patches_and_hooks_that_only_compute_are_recorded(pair, compare, monkeypatch, need, error):
    fast, plain = pair(QWEN)
    seen, gain = [compare(fast, plain)], [2.0]
    for model in fast, plain:
        layer = model.transformer_blocks[1].img_mlp
        layer.register_forward_hook(lambda module, inputs, y: y * gain[0])
    seen.append(compare(fast, plain))
    gain[0] = -3.0
    seen.append(compare(fast, plain))
    source = need("diffusers.models.transformers.transformer_qwenimage")
    monkeypatch.setattr(source, "apply_rotary_emb_qwen", lambda x, *_, **__: 3 * x)
    seen.append(compare(fast, plain))
    assert_replayed(fast)
    assert min(map(error, seen[1:], seen)) > 10 * CLOSE


def test_a_hook_that_keeps_things_runs_in_every_call(pair, compare):
    fast, plain = pair(WAN)
    kept = []
    fast.blocks[1].ffn.register_forward_hook(lambda module, inputs, y: kept.append(y))
    fast.blocks[2].register_forward_hook(lambda module, inputs, y: kept.append(y))
    for _ in range(3):
        compare(fast, plain)
    assert len(kept) == 18
    assert "2 of 3 blocks ran from a record" in last_of(fast)
    assert f"1 of 3 blocks took {OWN}" in last_of(fast)


def test_a_patch_that_reads_one_blocks_weight_is_not_shared(pair, compare, monkeypatch):
    fast, plain = pair(WAN)
    table, kind = fast.blocks[1].scale_shift_table, type(fast.blocks[1].ffn)
    monkeypatch.setattr(kind, "forward", lambda self, x: x * table[:, 0] * 50)
    compare(fast, plain)
    assert f"{OWN}: a hook or a patch reaches its tensors" in last_of(fast)


def test_a_block_that_counts_its_calls_is_left_alone(pair, torch):
    class Counting(torch.nn.Module):
        def forward(self, x):
            self.count += 1
            return x * self.count

    fast, plain = pair(WAN)
    for model in fast, plain:
        model.blocks[1].ffn = Counting()
        model.blocks[1].ffn.count = 0
    for _ in range(6):
        found, expected = output(fast), output(plain)
        torch.testing.assert_close(found, expected, rtol=0, atol=10 * CLOSE)
    assert f"1 of 3 blocks took {OWN}: it, or the shape of its input, changes" in last_of(fast)


def test_it_steps_aside_for_gradients_and_for_offloaded_leaves(pair, compare, torch, torch_device):
    fast, plain = pair(WAN)
    x = torch.randn(1, 4, 1, 8, 8, device=torch_device, requires_grad=True)
    text, time = torch.randn(1, 8, 64, device=torch_device), torch.ones(1, device=torch_device)
    found, expected = (torch.autograd.grad(m(x, time, text)[0].sum(), x)[0] for m in (fast, plain))
    assert found.equal(expected)
    assert f"3 of 3 blocks took {OWN}: gradients are enabled" in last_of(fast)
    fast.enable_group_offload(torch.device(torch_device), offload_type="leaf_level")
    compare(fast, plain)
    why = ".* has the hook group_offloading" if torch_device == "cpu" else "the model is spread"
    assert re.search(f"3 of 3 blocks took {OWN}: {why}", last_of(fast))


def test_offloading_may_come_first(hf, ft, torch, need, compare, torch_device):
    class Block(need("diffusers.models.transformers.transformer_wan").WanTransformerBlock):
        def forward(self, *arguments):
            return super().forward(*arguments)

    plain = ft.quantize_model(need("diffusers").WanTransformer3DModel(**MODELS[WAN]))
    plain.blocks[0].__class__ = Block  # which no other test has had optimized
    fast = copy.deepcopy(plain)
    fast.enable_group_offload(torch.device(torch_device), num_blocks_per_group=1)
    compare(hf.optimize(fast), plain.to(torch_device))
    assert_replayed(fast)


@pytest.mark.parametrize("kind", ["int8", "fp8"])
def test_activations(kind, pair, hf, ft, error, torch_device):
    side, rows = (128, 64) if torch_device == "cpu" else (384, 576)  # from which it surely rounds
    if torch_device != "cpu" and not GPU_PLACES[0].rounds_to(kind):
        pytest.skip(f"this GPU lacks {kind}")
    (fast, plain), size = pair(), {"height": side, "width": side}
    before = latents(fast, **size)
    with force_kernel(None) as forcing:
        latents(hf.optimize(fast, activations=kind), **size)
    found = latents(fast, **size)
    assert {plan.kernel[:3] for plan in forcing.plans if plan.struct.m >= rows} == {kind[:3]}
    assert 1e-5 < error(found, before) < (0.02 if kind == "int8" else 0.06)
    assert error(found, latents(ft.set_activations(plain, kind), **size)) < error(found, before)
    assert_replayed(fast)


def test_copies_work_and_no_memory_is_held(pair, compare):
    fast, plain = pair()
    compare(fast, plain)
    for other in copy.deepcopy(fast), pickle.loads(pickle.dumps(fast)):
        compare(other, plain)
        assert_replayed(other)
    codes = weakref.ref(fast.transformer_blocks[0].attn.to_q.weight.codes)
    del fast
    gc.collect()
    assert codes() is None


def test_what_is_not_a_model_is_refused(pair, hf):
    with pytest.raises(TypeError, match="Of a pipeline, pass its `transformer`"):
        latents(pair()[1], hf.optimize)
