"""What is particular to PyTorch tensors in the functional API."""

import fewbits as fb
import pytest
import reference


@pytest.fixture
def put(torch, torch_device):
    return lambda *shape: torch.from_numpy(reference.gaussian(shape, seed=shape[0])).to(
        torch_device
    )


@pytest.fixture
def q(put):
    return fb.quantize(put(48, 64))


def test_products_are_differentiable(torch, put, q):
    experts, offsets = fb.quantize(put(2, 48, 64)), [0, 2, 5]
    w, stack = fb.dequantize(q), fb.dequantize(experts)
    x, bias = put(5, 64).requires_grad_(), put(48).requires_grad_()
    with torch.no_grad():
        assert not fb.linear(x, q, bias).requires_grad  # and is remembered
    ours = fb.matmul(fb.linear(x, q, bias) * fb.grouped_linear(x, experts, offsets), q)
    grouped = torch.cat([x[:2] @ stack[0].T, x[2:] @ stack[1].T])
    theirs = ((x @ w.T + bias) * grouped) @ w
    for found, expected in zip(
        *(torch.autograd.grad(y.square().sum(), (x, bias)) for y in (ours, theirs)), strict=True
    ):
        assert (found - expected).norm() < 1e-3 * expected.norm()
    assert fb.linear(x.detach(), q, bias).requires_grad
    with pytest.raises(ValueError, match="requires a gradient"):
        fb.linear(x, q, out=put(5, 48))


def test_autograd_notices_an_overwritten_tensor(put, q):
    out = put(5, 48)
    loss = (put(48).requires_grad_() * out).sum()
    fb.linear(put(5, 64), q, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_parameters_and_modes(torch, put, q):
    x = put(5, 64)
    expected = fb.linear(x, q)
    assert torch.equal(fb.quantize(torch.nn.Parameter(put(48, 64))).codes, q.codes)
    assert torch.equal(fb.linear(torch._neg_view(-x), q), expected)
    assert fb.dequantize(q, dtype=torch.bfloat16).dtype == torch.bfloat16
    assert q.to(x.device) is q
    with torch.inference_mode():
        out = put(48, 5).T
        assert torch.equal(fb.linear(x, q, out=out), expected)
    with torch.autocast(x.device.type), torch.device("meta"):
        assert torch.equal(fb.linear(x, q), expected)


def test_tensors_without_plain_memory(torch, put, q):
    x, freed = put(5, 64), put(5, 64).clone()
    fb.linear(x, q)
    freed.untyped_storage().resize_(0)
    for message, tensor in {"sparse": x.to_sparse(), "meta": x.to("meta"), "freed": freed}.items():
        with pytest.raises((TypeError, ValueError), match=f"linear: x .*{message}"):
            fb.linear(tensor, q)


def test_a_weight_whose_memory_moves_or_goes(torch):
    x = torch.ones(5, 64)
    q = fb.quantize(torch.from_numpy(reference.gaussian((48, 64))))
    expected = fb.linear(x, q)
    for part in q.to_dict("w").values():
        part.share_memory_()
    assert torch.equal(fb.linear(x, q), expected)
    q = fb.quantize(x)
    fb.linear(x, q)
    q.codes.untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="freed"):
        fb.linear(x, q)
