"""Hybrid models train with a delta rule whose backward pass is linear in the length."""

import copy

import every_architecture
import pytest


@pytest.fixture
def rules(transformers, need):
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
