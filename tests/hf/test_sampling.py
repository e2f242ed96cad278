"""The kernel that cuts and draws gives transformers' tokens under the same seed."""

from unittest import mock

import generation
import pytest


@pytest.mark.parametrize(
    "cuts",
    [{}, {"TopK": 40}, {"TopP": 0.8}, {"MinP": 0.1}, {"TopK": 5000, "TopP": 0.9, "MinP": 0.01}],
)
def test_the_draws_are_transformers(hf, torch, transformers, torch_device, cuts):
    from fewbits.hf._generation.sampling import Cuts

    torch.manual_seed(0)
    # With ties, as a head's logits have. A GPU's sort keeps their order only in long rows.
    scores = (2 * torch.randn(50, 4999, device=torch_device)).bfloat16().float()
    random = torch if torch_device == "cpu" else torch.cuda
    warpers = [getattr(transformers, f"{name}LogitsWarper")(value) for name, value in cuts.items()]
    state, ours = random.get_rng_state(), Cuts(warpers)
    found, after = ours.draw(scores), random.get_rng_state()
    random.set_rng_state(state)
    odds = transformers.LogitsProcessorList(warpers)(None, scores).softmax(-1)
    assert ours.first == 0
    assert found.equal(torch.multinomial(odds, 1))
    assert after.equal(random.get_rng_state())


def test_generate_takes_it_and_keeps_transformers_error(hf, torch, torch_device):
    model, options = generation.load("llama", torch_device), {"do_sample": True, "top_p": 0.9}
    with mock.patch.object(torch, "sort", side_effect=AssertionError):
        generation.run(model, generation.prompt(torch_device), **options)
    model.model.norm.weight.data[0] = torch.nan
    with pytest.raises(RuntimeError, match="probability tensor contains"):
        generation.run(model, generation.prompt(torch_device), **options)
