"""A long sequence tiles its MLPs, and keeps its checkpoints in host memory."""

import gc

import pytest
import training
from training import assert_alike, step


@pytest.fixture
def tiles(hf, monkeypatch):
    """Gets the number of tiles of each MLP that is differentiated in some."""
    from fewbits.hf._training import tiles

    for name, size in {"_TILE": 8 * 192, "_FEWEST": 1, "_ALWAYS": 1, "_FEWEST_TOKENS": 1}.items():
        monkeypatch.setattr(tiles, name, size)
    counts, backward = [], tiles._Tiles.backward

    def counted(own, x):
        counts.append((len(own._runs), x.shape[1]))
        return backward(own, x)

    monkeypatch.setattr(tiles._Tiles, "backward", counted)
    return counts


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("name", ["llama-biases", "gemma3"])
def test_the_mlp_goes_in_tiles(tuned, compare, tiles, name, reentrant):
    for model in (models := tuned(name, bias="all")):
        if reentrant is not None:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    compare(models)
    assert tiles.count((5, 19)) == 2


def test_an_mlp_that_mixes_tokens_stays_whole(torch, tuned, compare, tiles):
    for model in (models := tuned()):
        for layer in model.get_base_model().model.layers:
            layer.mlp.act_fn = torch.nn.Softmax(1)
    compare(models)
    assert not tiles


def test_tiles_draw_their_dropout_again_as_they_drew_it(torch, tuned, tiles):
    """The loss changes along a gradient as that says."""
    model = tuned(lora_dropout=0.3)[0]
    found = step(model)
    trained = {n: p for n, p in model.named_parameters() if p.requires_grad and "mlp" in n}
    size, losses = sum(found[n].square().sum() for n in trained) ** 0.5, []
    for move in (0.01, -0.02):
        for name, parameter in trained.items():
            parameter.data += move * found[name] / size
        losses.append(step(model)["loss"])
    assert tiles
    assert ((losses[0] - losses[1]) / 0.02).item() == pytest.approx(size.item(), rel=0.01)


def test_second_derivatives_of_tiles(torch, tuned, error, tiles, torch_device):
    results, ids = [], torch.arange(2 * 19, device=torch_device).view(2, -1)
    for model in tuned():
        model.set_attn_implementation("eager")
        trained = {n: p for n, p in model.named_parameters() if p.requires_grad}
        loss = model(ids, labels=ids).loss
        first = torch.autograd.grad(loss, [*trained.values()], create_graph=True)
        sum(each.square().sum() for each in first).backward()
        results.append({name: p.grad for name, p in trained.items()})
    assert tiles
    assert_alike(error, *results)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_wait_in_host_memory(on_gpu, torch, tuned, compare, monkeypatch, reentrant):
    from fewbits.hf._training import parking

    monkeypatch.setattr(parking, "_FEWEST_BYTES", 1)
    for model in (models := tuned("gemma4-own-kv")):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        training.settle_scores(model)
    compare(models)
    held, inputs = [], training.tokens(model.device, 512)
    for most in (2**30, 2**30, 0):
        monkeypatch.setattr(parking, "_most_bytes", lambda most=most: most)
        loss = models[0](**inputs).loss
        gc.collect()  # or an earlier test's model may go between two readings
        held.append(torch.cuda.memory_allocated())
        loss.backward()
    assert held[2] - held[1] >= 2 * 1024 * 128 * 4  # of the first three, one may be an embedding
