"""Hybrid models train with a delta rule whose backward pass is linear in the length."""

import copy
import functools

import every_architecture
import pytest


@pytest.fixture(params=["kernels", "formulas"])
def way(request, need, monkeypatch):
    """The second is what float32 takes on a GPU."""
    for name in ("delta_rule", "convolution") if request.param == "formulas" else ():
        module = need(f"fewbits.hf._training.{name}")
        monkeypatch.setattr(module, "has_kernels", lambda *_: False)


@pytest.fixture
def rules(transformers, need, way):
    """Ours, and transformers' reference."""
    theirs = need("transformers.models.qwen3_5.modeling_qwen3_5").torch_chunk_gated_delta_rule
    return need("fewbits.hf._training.delta_rule").gated_delta_rule, theirs


def results_of(torch, rule, device, tokens, decay, autocast=False):
    draws = torch.Generator().manual_seed(tokens)
    shapes = [(2, tokens, 4, 16)] * 2 + [(2, tokens, 4, 24), (2, tokens, 4), (2, tokens, 4)]
    inputs = [torch.randn(s, generator=draws).to(device) for s in (*shapes, (2, 4, 16, 24))]
    q, k, v, g, beta, state = (each.requires_grad_() for each in inputs)
    options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    with torch.autocast(q.device.type, torch.bfloat16, enabled=autocast):
        outputs = rule(q, k, v, g=-decay * g.exp(), beta=beta.sigmoid(), **options)
    weights = [torch.randn(each.shape, generator=draws).to(each) for each in outputs]
    return [*outputs, *torch.autograd.grad(outputs, inputs, weights)]


@pytest.mark.parametrize("decay", [1e-4, 0.05, 3])
@pytest.mark.parametrize("tokens", [1, 64, 333])
def test_results_and_gradients(torch, rules, error, torch_device, tokens, decay):
    found, exact = (results_of(torch, each, torch_device, tokens, decay) for each in rules)
    assert max(map(error, found, exact)) < 1e-4
    rounded = [results_of(torch, each, torch_device, tokens, decay, True) for each in rules]
    ours, theirs = (max(map(error, each, exact)) for each in rounded)
    assert ours < 1.5 * theirs
    assert [each.dtype for each in rounded[0]] == [each.dtype for each in rounded[1]]


@pytest.mark.parametrize("checkpoints", [False, True])
def test_a_model_takes_it_only_if_it_is_optimized(
    need, torch, transformers, error, torch_device, monkeypatch, checkpoints
):
    module, calls = need("fewbits.hf._training.delta_rule"), []
    rule = module.gated_delta_rule
    monkeypatch.setattr(
        module, "gated_delta_rule", lambda *a, **k: calls.append(1) or rule(*a, **k)
    )
    plain = every_architecture.make("qwen3_5_text").to(torch_device).requires_grad_().train()
    if checkpoints:
        plain.gradient_checkpointing_enable()
    fast, results = need("fewbits.hf").optimize(copy.deepcopy(plain)), []
    ids = torch.arange(2 * 100, device=torch_device).view(2, -1) % 89
    for model in (plain, fast):
        assert not calls
        model(ids, labels=ids).loss.backward()
        results.append([p.grad for p in model.parameters()])
    assert calls
    assert max(map(error, *results[::-1])) < 1e-3


def scanned(torch, scan, device, tokens, decay, autocast=None):
    draws = torch.Generator().manual_seed(tokens)
    shapes = [(2, tokens, 4, 24), (2, tokens, 4), (4,), *[(2, tokens, 2, 16)] * 2, (4,), (4,)]
    inputs = [torch.randn(s, generator=draws).to(device) for s in (*shapes, (2, 4, 24, 16))]
    x, dt, A, B, C, *rest = (each.requires_grad_() for each in inputs)
    with torch.autocast(x.device.type, autocast, enabled=autocast is not None):
        outputs = scan(x, dt, -decay * A.exp(), B * 30, C, 32, *rest, True, (0.1, 3.0), True)
    weights = [torch.randn(each.shape, generator=draws).to(each) for each in outputs]
    return [*outputs, *torch.autograd.grad(outputs, inputs, weights)]


@pytest.mark.parametrize("decay", [1e-4, 0.05, 3])
@pytest.mark.parametrize("tokens", [2, 64, 333])
def test_mamba_s_scan(need, torch, transformers, way, error, torch_device, tokens, decay):
    theirs = need("transformers.models.mamba2.modeling_mamba2").mamba2_chunk_scan
    starts = torch.zeros(2, tokens, dtype=torch.bool, device=torch_device)
    ours = functools.partial(need("fewbits.hf._training.state_space").scan, starts)
    found, exact = (scanned(torch, each, torch_device, tokens, decay) for each in (ours, theirs))
    assert max(map(error, found, exact)) < 1e-3
    for dtype in (torch.bfloat16, torch.float16):
        rounded = scanned(torch, ours, torch_device, tokens, decay, dtype)
        assert max(map(error, rounded, exact)) < 0.03


def _hybrid(need, device, kind="qwen3_5_text"):
    """An optimized model with only recurrent layers, and one that is not optimized."""
    plain = every_architecture.make(kind).to(device).requires_grad_().train()
    del plain.model.layers[2 if "qwen" in kind else 1 :]
    for name, parameter in plain.named_parameters():  # a slow decay carries a leak far
        parameter.data -= 5 * name.endswith("A_log")
    return need("fewbits.hf").optimize(copy.deepcopy(plain)), plain


@pytest.mark.parametrize("reentrant", [None, True])
@pytest.mark.parametrize("names", ["seq_idx", "cu_seq_lens_q", "seq_idx cu_seq_lens_q"])
@pytest.mark.parametrize("kind", ["qwen3_5_text", "bamba"])
def test_packed_sequences_are_as_if_apart(
    need, torch, transformers, error, torch_device, way, names, reentrant, kind
):
    fast, plain = _hybrid(need, torch_device, kind)
    if reentrant:
        fast.gradient_checkpointing_enable({"use_reentrant": True})
    sizes = torch.tensor([2, 62, 1, 40], device=torch_device)
    ids = torch.arange(105, device=torch_device)[None] % 89
    packing = {"seq_idx": torch.repeat_interleave(sizes)[None].int()}
    packing["cu_seq_lens_q"] = torch.nn.functional.pad(sizes.cumsum(0), (1, 0)).int()
    found = fast(ids, **{name: packing[name] for name in names.split()}).logits
    apart = torch.cat([plain(each).logits for each in ids.split(sizes.tolist(), 1)], 1)
    assert error(found, apart) < 1e-4
    for logits in (found, apart):
        logits.sin().sum().backward()
    assert max(map(error, *([p.grad for p in m.parameters()] for m in (fast, plain)))) < 1e-3


def test_packing_of_another_shape_is_refused(need, torch, transformers, torch_device):
    model, ids = _hybrid(need, torch_device)[0], torch.ones(2, 9, device=torch_device).long()
    with pytest.raises(ValueError, match=r"seq_idx has shape \(1, 9\) but must have \(2, 9\)"):
        model(ids, seq_idx=ids[:1])
    with pytest.raises(ValueError, match="cu_seq_lens_q came with a batch of 2"):
        model(ids, cu_seq_lens_q=ids[0])


def test_second_derivatives(need, torch, transformers, error, torch_device):
    results, ids = [], torch.arange(2 * 20, device=torch_device).view(2, -1)
    for model in _hybrid(need, torch_device):
        first = torch.autograd.grad(
            model(ids).logits.sin().sum(), [*model.parameters()], None, True, True
        )
        sum(each.square().sum() for each in first).backward()
        results.append([p.grad for p in model.parameters()])
    assert max(map(error, *results)) < 1e-3
