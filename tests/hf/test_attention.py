"""Long sequences train by blocks of queries, with the results of attention in one piece."""

import functools
import weakref

import pytest
import training
from training import assert_alike, batch, step

KINDS = [("gpt-oss", "eager"), ("gemma2", "eager"), ("gemma3", "sdpa"), ("mistral", "sdpa")]
TARGETS = {"target_modules": ["q_proj", "k_proj", "v_proj"]}


@pytest.fixture
def tuned(tuned):
    return functools.partial(tuned, **TARGETS)


@pytest.fixture
def masks(tuned, monkeypatch):
    return training.use_small_blocks(monkeypatch)


@pytest.mark.parametrize("checkpoints", [None, "reentrant", "not reentrant"])
@pytest.mark.parametrize(("name", "attention"), KINDS)
def test_sinks_soft_caps_and_windows(torch, tuned, masks, error, name, attention, checkpoints):
    """The labels are the inputs, so that even the padding's own results count."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Squares(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            assert getattr(result, "shape", ())[-2:] != (19, 19), func
            return result

    results = []
    for model in (models := tuned(name)):
        assert model.config._attn_implementation == attention
        if checkpoints:
            model.gradient_checkpointing_enable({"use_reentrant": checkpoints == "reentrant"})
        for key, parameter in model.named_parameters():
            parameter.requires_grad |= key.endswith("sinks")
        results.append(step(model, labels=batch(model.device)["input_ids"]))
    assert_alike(error, *results, 1e-4)
    assert max(masks) == (4, 19)
    assert (4, 4 + 11) in masks  # the window is 12
    loss = models[0](**batch(models[0].device)).loss
    with Squares():
        loss.backward()


@pytest.mark.parametrize("name", ["gpt-oss", "gemma3"])
def test_packed_sequences_under_autocast(torch, tuned, masks, error, torch_device, name):
    positions = torch.cat([torch.arange(n) for n in (5, 14, 11, 8)]).view(2, 19).to(torch_device)
    packed = {"attention_mask": None, "position_ids": positions, "use_cache": False}
    fast, plain = tuned(name)
    assert_alike(error, step(fast, **packed), exact := step(plain, **packed), 1e-4)
    ours, theirs = (step(each, torch.bfloat16, **packed) for each in (fast, plain))
    ours, theirs = (max(error(each[n], exact[n]) for n in exact) for each in (ours, theirs))
    assert ours < 1.5 * theirs
    assert max(masks) == (4, 19)


@pytest.mark.parametrize("name", ["gemma2", "gemma3"])
def test_checkpointing_frees_what_attention_read(tuned, masks, torch_device, name):
    model, values = tuned(name)[0], []
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.get_base_model().model.layers[0].self_attn.v_proj.register_forward_hook(
        lambda _, __, y: values.append(weakref.ref(y.untyped_storage()))
    )
    loss = model(**batch(torch_device)).loss
    assert masks
    assert [each() for each in values] == [None], loss


def test_checkpoints_in_host_memory(on_gpu, tuned, masks, error, monkeypatch):
    rows = training.use_small_chunks(monkeypatch)
    for model in (models := tuned("mistral")):
        model.gradient_checkpointing_enable(offload=True)
    assert_alike(error, *map(step, models), 1e-4)
    assert (max(masks), max(rows)) == ((4, 19), 5)


def test_layers_that_share_keys_get_no_whole_mask(tuned, masks, error):
    for model in (models := tuned("gemma4")):
        training.settle_scores(model)
    assert_alike(error, *map(step, models))
    assert max(masks) == (4, 19)


def test_sdpa_still_gets_no_mask_where_it_needs_none(tuned, masks):
    step(tuned()[0], attention_mask=None)
    assert not masks


def test_the_weights_are_there_for_whoever_reads_them(tuned, masks, error):
    def loss_of(output):
        return output.loss + output.attentions[1].square().mean()

    steps = [step(each, None, loss_of, output_attentions=True) for each in tuned("gemma2")]
    assert_alike(error, *steps, 1e-4)


def test_an_edited_mask_and_dropout_are_honoured(tuned, masks, error):
    def hide(_, __, options):
        options["attention_mask"][:, :, 9:, 8] = -1e9

    for model in (models := tuned("gemma2")):
        layers = model.get_base_model().model.layers
        layers[0].self_attn.register_forward_pre_hook(hide, with_kwargs=True)
        layers[1].self_attn.attention_dropout = 0.3
    assert_alike(error, *map(step, models), 1e-4)


def test_gradients_of_gradients(torch, tuned, masks, error, torch_device):
    results = []
    for model in tuned("gemma2"):
        trained = {n: p for n, p in model.named_parameters() if p.requires_grad}
        loss = model(**batch(torch_device)).loss
        first = torch.autograd.grad(loss, list(trained.values()), create_graph=True)
        sum(each.square().sum() for each in first).backward()
        results.append({name: p.grad for name, p in trained.items()})
    assert_alike(error, *results)
    assert max(masks) == (4, 19)


def test_a_compiled_layer_gets_a_plain_mask(tuned, masks):
    model = tuned("gemma2")[0]
    model.get_base_model().model.layers[0].mlp.act_fn.compile(backend="eager")
    step(model)
    assert not masks
