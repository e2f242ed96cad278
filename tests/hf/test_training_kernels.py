"""A GPU's kernels for training are taken, and are as near to float32 as the plain path is."""

import functools

import generation
import pytest
import training
from training import LINEAR, assert_alike, step, tokens


@pytest.fixture
def watch(hf, monkeypatch):
    """Gives a set that gets the name of each native call that is bound from then on, each
    window that flash attention takes, and "cap" for a soft cap."""
    from fewbits._calls import layers
    from fewbits.hf._training import flash

    def start():
        seen, bind, attend = set(), layers.bind, flash.in_band
        monkeypatch.setattr(layers, "bind", lambda *a: seen.add(a[1]) or bind(*a))
        monkeypatch.setattr(flash, "in_band", lambda *a: seen.add(a[4].window) or attend(*a))
        capped = flash.with_cap
        monkeypatch.setattr(flash, "with_cap", lambda *a: seen.add("cap") or capped(*a))
        return seen

    return start


@pytest.fixture
def has_kernels(torch, torch_device):
    on_nvidia = torch_device.startswith("cuda") and not torch.version.hip
    return on_nvidia and torch.cuda.get_device_capability() >= (8, 0)


@pytest.fixture
def as_near(hf, torch, error, watch):
    """Takes a step on both of `tuned`'s models, and then on the plain one in float32."""

    def check(models, autocast, **inputs):
        step(
            models[0],
            autocast,
            **{
                n: x[:, :14] if torch.is_tensor(x) else x
                for n, x in (training.batch(models[0].device) | inputs).items()
            },
        )
        calls = watch()  # a record would not be made with this in its way
        found, theirs = (step(model, autocast, **inputs) for model in models)
        calls = set(calls)  # explain runs the model too, on two tokens with no padding
        assert "layers ran fused layers." in hf.explain(models[0])
        exact = step(models[1].float(), **inputs)
        assert found.keys() == exact.keys()
        errors = ([error(each[n], exact[n]) for n in exact] for each in (found, theirs))
        ours, theirs = (sum(each) / len(each) for each in errors)
        assert ours < 1.5 * theirs < 0.4
        return calls

    return check


@pytest.mark.parametrize("kind", ["plain", "autocast", "prepared", "float16"])
@pytest.mark.parametrize(
    "options",
    [
        {"lora_dropout": 0.3, "rank_pattern": {"v_proj": 3, "down_proj": 40}},
        {"target_modules": ["k_proj", "up_proj"], "use_rslora": True},
        {"r": 72, "target_modules": ["q_proj", "up_proj"]},
    ],
    ids=["dropout", "some", "large rank"],
)
def test_adapters(peft, torch, tuned, error, watch, has_kernels, kind, options):
    dtype = "float16" if kind == "float16" else "bfloat16"
    prepare = peft.prepare_model_for_kbit_training if kind == "prepared" else lambda model: model
    autocast = None if kind == "plain" else getattr(torch, dtype)
    calls = watch()
    found, expected = (step(each, autocast) for each in tuned("llama", dtype, prepare, **options))
    assert ("multiply_thin" in calls) == (has_kernels and "r" not in options)
    assert_alike(error, found, expected, 0.15 if dtype == "bfloat16" else 0.02)


@pytest.mark.parametrize("rank", [5, 16])
def test_adapters_join_a_decoded_weight(torch, tuned, as_near, has_kernels, monkeypatch, rank):
    from fewbits._record import thin

    monkeypatch.setattr(thin, "_WIDENED_PER_MICROSECOND", 1e-3)
    calls = as_near(tuned("llama-biases", "bfloat16", r=rank), torch.bfloat16)
    assert ("merge" in calls) == has_kernels


def test_a_recomputed_layer_decodes_each_weight_once(
    torch, tuned, as_near, has_kernels, monkeypatch
):
    from fewbits._record import thin

    decodings, step_of = [], thin.step_of

    def counted(*given):
        decode = step_of(*given)
        return lambda *now: decodings.append(decode(*now))

    monkeypatch.setattr(thin, "_WIDENED_PER_MICROSECOND", 1e-3)
    monkeypatch.setattr(thin, "step_of", counted)
    for model in (models := tuned("llama-biases", "bfloat16", r=12)):
        model.gradient_checkpointing_enable({"use_reentrant": False})
    as_near(models, torch.bfloat16)
    decodings.clear()
    step(models[0], torch.bfloat16)
    assert len(decodings) == 2 * (7 + 7) * has_kernels  # and not 7 + 6 + 7


@pytest.mark.parametrize("dropout", [0, 0.2])
def test_adapters_join_the_product_on_hopper(
    torch, tuned, error, has_kernels, torch_device, monkeypatch, dropout
):
    from fewbits._record import relocatable

    taken, product = [], relocatable.Sized._product

    def watched(sized, node, widening=None):
        taken.append((part := product(sized, node, widening)) and widening)
        return part

    monkeypatch.setattr(relocatable.Sized, "_product", watched)
    inputs = tokens(torch_device, 250, 24 if has_kernels else 1)
    models = tuned("llama-biases", "bfloat16", r=8, lora_dropout=dropout)
    assert_alike(error, *(step(each, torch.bfloat16, **inputs) for each in models), 0.1)
    assert any(taken) == (has_kernels and torch.cuda.get_device_capability() == (9, 0))


def test_adapters_on_experts(torch, tuned, as_near, has_kernels):
    targets = {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]}
    for model in (models := tuned("qwen3-moe", "bfloat16", **targets)):
        training.settle_routers(model)
    calls = as_near(models, torch.bfloat16)
    assert ("multiply_thin" in calls) == has_kernels


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("qwen3.5", {"apply_delta_rule_backward", "short_convolve_backward"}),
        ("qwen3.5-moe", {"apply_delta_rule_backward", "combine_backward"}),
        ("mamba2", {"apply_delta_rule_backward", "short_convolve_backward"}),
        ("lfm2", {"short_convolve_backward"}),
        ("gpt-oss", {"combine_backward"}),
        ("gemma4", {"cross_entropy"}),
        ("gemma2", {"cap"}),
        ("llama", set()),
    ],
)
@pytest.mark.parametrize("is_padded", [False, True])
def test_families(
    torch, tuned, as_near, has_kernels, torch_device, monkeypatch, name, wanted, is_padded
):
    training.use_small_chunks(monkeypatch)
    for model in (models := tuned(name, "bfloat16", **LINEAR)):
        model.gradient_checkpointing_enable()
        training.settle_scores(model)
        training.settle_routers(model)
    calls = as_near(models, torch.bfloat16, **{} if is_padded else tokens(torch_device, 150))
    assert wanted <= calls or not has_kernels
    assert 19 in calls or name != "llama" or not (has_kernels and is_padded)
    assert (12 in calls) == (has_kernels and name in ("gpt-oss", "gemma4"))


def ragged(torch, rows, window):
    """A mask, from the lengths of each row's sequences. Padding's is negative."""
    sizes = [torch.tensor(row) for row in rows]
    is_key, numbers = (
        torch.stack([of(row).repeat_interleave(row.abs()) for row in sizes])
        for of in (lambda row: row > 0, lambda row: (row > 0).cumsum(0))
    )
    mask = (numbers[:, :, None] == numbers[:, None]) & is_key[:, None]
    return mask.tril().triu(1 - window)[:, None]


@pytest.mark.parametrize("window", [1, 7, 200, 300])
@pytest.mark.parametrize(
    "rows",
    [
        [[300], [140, -160], [1, -299]],
        [[-170, 130], [-300], [-5, 200, -95]],
        [[1, 1, 150, 148], [299, 1], [100, 60, -140]],
    ],
    ids=["right", "left", "packed"],
)
def test_padding_and_packing(need, torch, hf, error, torch_device, has_kernels, rows, window):
    """The padding's own results count too."""
    mask = ragged(torch, rows, window).to(torch_device)
    band = need("fewbits.hf._training.bands").Band(3, 300, window, torch_device)
    assert band.take_in((span, mask[:, :, span]) for span in (slice(0, 170), slice(170, 300)))
    own, seen = band.sequences, mask.new_zeros(900, 900)
    for i in range(len(own.key_bounds) - 1):  # as flash attention defines them
        queries, keys = (order[ends[i] : ends[i + 1]] for order, ends in (own[0:3:2], own[1:4:2]))
        shift, ones = len(keys) - len(queries), mask.new_ones(len(queries), len(keys))
        seen[queries[:, None], keys] = ones.triu(shift).tril(shift + window - 1)
    assert torch.equal(seen, torch.block_diag(*mask[:, 0]))
    if not has_kernels:
        return
    shapes = (3, 4, 300, 64), (3, 2, 300, 64), (3, 2, 300, 64), (3, 4, 300, 64)
    *qkv, seed = (torch.randn(each, device=torch_device).bfloat16() for each in shapes)
    ours = need("fewbits.hf._training.flash").in_band(
        *map(torch.Tensor.requires_grad_, qkv), None, band, None
    )
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        attend = torch.nn.functional.scaled_dot_product_attention
        exact = attend(*(each.float() for each in qkv), mask, enable_gqa=True)
    found, expected = (
        torch.cat([x.flatten() for x in (y, *torch.autograd.grad(y, qkv, seed.to(y)))])
        for y in (ours, exact)
    )
    assert (found - expected).abs().max() < 0.01 * expected.abs().max()
    assert error(found, expected) < 0.01


def test_a_mask_with_a_hole_is_no_band(need, torch, hf):
    mask = ragged(torch, [[9]], 9)
    mask[..., 4] = False
    assert (
        not need("fewbits.hf._training.bands").Band(1, 9, 9, "cpu").take_in([(slice(0, 9), mask)])
    )


def test_only_the_first_few_lengths_wait_for_cudnn(need, torch, hf, torch_device, monkeypatch):
    attention, found = need("fewbits.hf._training.attention"), []
    monkeypatch.setattr(attention, "_with_cudnn", {})
    for length in (30, 300, 301, 302, 303, 304, 300, 304, 5000):
        with attention.choosing_kernels(torch.empty(1, 1, length, 8, device=torch_device)):
            found += [length] * (not torch.backends.cuda.cudnn_sdp_enabled())
    assert found == ([30, 304, 304] if torch_device.startswith("cuda") else [])


@pytest.mark.parametrize("name", ["gpt_oss", "granite_swa", "flint", "mimo_v2_flash"])
@pytest.mark.parametrize("window", [None, 9, 50])
@pytest.mark.parametrize("is_ragged", [False, True])
def test_sinks(need, torch, hf, error, torch_device, has_kernels, name, window, is_ragged):
    """With no window, the mask is any. Second derivatives are compared too."""
    flash = need("fewbits.hf._training.flash")
    eager = need(f"transformers.models.{name}.modeling_{name}").eager_attention_forward
    if window and not has_kernels:
        pytest.skip("it needs sm_80")
    torch.manual_seed(0)
    shapes = (2, 4, 50, 32), (2, 2, 50, 32), (2, 2, 50, 32), (4,)
    given = [torch.randn(each, device=torch_device).bfloat16() for each in shapes]
    mask = torch.rand(2, 1, 50, 50, device=torch_device) < (2 if window else 0.5)
    mask, seed = mask.tril().triu(1 - (window or 50)), torch.randn_like(given[0])
    if is_ragged:
        mask &= ragged(torch, [[-3, 20, 1, 26], [30, -20]], 50).to(torch_device)

    def theirs(q, k, v, sinks):
        module = torch.nn.Module()
        vars(module).update(sinks=sinks, num_key_value_groups=2)
        return eager(module, q, k, v, ~mask * -1e30, scaling=0.3)[0].transpose(1, 2)

    def results(attend, dtype):
        inputs = [each.to(dtype).requires_grad_() for each in given]
        out = attend(*inputs)
        found = [out, *torch.autograd.grad(out, inputs, seed.to(dtype), retain_graph=True)]
        if window:
            (first,) = torch.autograd.grad(out, inputs[0], seed.to(dtype), create_graph=True)
            found += torch.autograd.grad(first, inputs[1], seed.to(dtype))
        return found

    band = need("fewbits.hf._training.bands").Band(2, 50, window or 50, torch_device)
    assert band.take_in([(slice(0, 50), mask)]) == bool(window)
    ours = functools.partial(flash.in_band, band=band, scale=0.3)
    ours = ours if window else functools.partial(flash.with_sinks, 0.3, mask)
    assert max(map(error, results(ours, torch.bfloat16), results(theirs, torch.float32))) < 0.03


def test_a_long_prompt_goes_by_chunks(torch, error, watch, has_kernels, torch_device):
    inputs, models = (
        generation.prompt(torch_device, 2, 200),
        generation.pair("qwen3.5", torch_device, "bfloat16"),
    )
    models[0].generate(**generation.prompt(torch_device, 2, 140), max_new_tokens=2)
    calls = watch()
    options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    found, expected = (
        model.generate(**inputs, **options, do_sample=False).logits[0] for model in models
    )
    assert error(found, expected) < 0.05
    assert "apply_delta_rule" in calls or not has_kernels
