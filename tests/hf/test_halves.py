"""What only the hand-written halves do. test_training.py has what they share with records."""

import pytest
import training
from generation import OWN
from training import assert_alike, step

FAMILIES = ["llama", "llama-biases", "mistral", "qwen2", "qwen3", "qwen3-moe-mixed"]


@pytest.fixture(autouse=True)
def _by_halves(hf, monkeypatch):
    training.use_way(monkeypatch, "by_family")


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family(tuned, compare, name):
    compare(tuned(name))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    "options",
    [
        {"lora_dropout": 0.3, "rank_pattern": {"v_proj": 3, "down_proj": 40}},
        {"target_modules": ["k_proj", "up_proj"], "use_rslora": True},
        {"r": 72},
    ],
    ids=["dropout", "some", "large rank"],
)
def test_adapters_take_their_kernels(
    torch, tuned, error, torch_device, monkeypatch, dtype, options
):
    from fewbits.hf._training import adapters
    from fewbits.hf._training.kernels import Kernels

    model, names, launch = tuned("llama", dtype, **options)[0], set(), Kernels.launch
    monkeypatch.setattr(Kernels, "launch", lambda k, n, **f: names.add(n) or launch(k, n, **f))
    found = step(model, getattr(torch, dtype))
    on_nvidia = torch_device.startswith("cuda") and not torch.version.hip
    is_served = on_nvidia and torch.cuda.get_device_capability() >= (8, 0) and "r" not in options
    assert ({"adapt", "adapt_backward"} <= names) == is_served
    monkeypatch.setattr(adapters, "_workspace_bytes", lambda *_: 0)
    expected = step(model, getattr(torch, dtype))
    assert_alike(error, found, expected, 0.1 if dtype == "bfloat16" else 0.02)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_long_sequence_tiles_the_mlp(tuned, compare, monkeypatch, reentrant):
    from fewbits.hf._training import halves
    from fewbits.hf._training.kernels import Kernels

    monkeypatch.setattr(halves, "_MOST_UNTILED", 2 * 16 * 192)
    monkeypatch.setattr(halves, "_PER_MEMORY", 2**50)
    rows, swiglu = set(), Kernels.swiglu
    monkeypatch.setattr(Kernels, "swiglu", lambda k, x, y: rows.add(len(x)) or swiglu(k, x, y))
    for model in (models := tuned("llama-biases", bias="all")):
        if reentrant is not None:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    compare(models)
    assert max(rows) == 2 * 4


def test_tiles_draw_their_dropout_again_as_they_drew_it(tuned, error, monkeypatch):
    from fewbits.hf._training import halves

    monkeypatch.setattr(halves, "_MOST_UNTILED", 2 * 16 * 192)
    monkeypatch.setattr(halves, "_PER_MEMORY", 2**50)
    found = step(model := tuned(lora_dropout=0.3)[0])
    monkeypatch.setattr(halves, "checkpoint", lambda run, *given, **_: run(*given))
    assert_alike(error, found, step(model), 1e-5)


def test_a_change_in_transformers_costs_only_speed(tuned, compare, monkeypatch):
    from transformers.models.cohere import modeling_cohere
    from transformers.models.llama import modeling_llama

    compare(models := tuned())
    monkeypatch.setattr(modeling_llama, "rotate_half", modeling_cohere.rotate_half)
    compare(models, f"{OWN}: a fused layer differs")


@pytest.mark.parametrize("name", ["apply_rotary_pos_emb", "rotate_half", "silu", "rsqrt"])
def test_a_replaced_function_is_called(torch, tuned, compare, monkeypatch, name):
    """It is replaced after the first step, and differs only on more tokens than a check has."""
    from transformers.models.llama import modeling_llama

    owner = {"silu": torch.nn.functional, "rsqrt": torch}.get(name, modeling_llama)
    stock = getattr(owner, name)
    compare(models := tuned())
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, lambda x, *a, **k: stock(x * (1 + (19 in x.shape)), *a, **k))
        compare(models, f"{OWN}: it runs a {name} from outside")
    compare(models)


def test_a_family_without_fused_layers_says_so(hf, tuned):
    step(model := tuned("gemma2")[0])
    assert hf.explain(model).endswith(f"{OWN}: its family has no hand-written layers.")
