"""An adapter on experts gives each row its own expert's delta, and does no other work."""

import pytest


@pytest.fixture
def case(torch, ft, need):
    """The second expert has no rows, and the last row no expert."""
    draws = torch.Generator().manual_seed(0)
    shapes = (7, 5), (4, 2, 5), (6, 2, 4)
    inputs = [torch.randn(s, generator=draws).double().requires_grad_() for s in shapes]
    offsets, low_rank = torch.tensor([0, 3, 3, 4, 6]).int(), need("fewbits.torch._experts").LowRank
    return lambda rows, down, up: low_rank(down, up, 1.5).product(rows, offsets), inputs


def test_values_and_two_derivatives(torch, case):
    product, (rows, down, up) = case
    deltas = [1.5 * up[:, :, expert] @ down[expert] for expert in (0, 0, 0, 2, 3, 3)]
    expected = torch.stack([*map(torch.mv, deltas, rows), rows.new_zeros(6)])
    torch.testing.assert_close(product(rows, down, up), expected)
    torch.testing.assert_close(torch.func.vjp(product, rows, down, up)[0], expected)
    assert torch.autograd.gradcheck(product, (rows, down, up), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(product, (rows, down, up))


def test_an_expert_that_is_not_chosen_is_not_read(torch, case):
    product, (rows, down, up) = case
    down.data[1] = up.data[:, :, 1] = torch.nan
    assert product(rows, down, up).isfinite().all()
