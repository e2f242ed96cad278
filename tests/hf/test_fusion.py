"""Which launches a decode step becomes."""

import every_architecture
import generation
import pytest
from generation import prompt, run

_LAUNCHES = {"llama": 19, "qwen3.5": 27, "qwen3.5-moe": 41, "gemma4": 59, "glm-flash": 40}


@pytest.mark.parametrize(
    ("name", "most"), (_LAUNCHES | {"gpt-oss": 29, "mamba2": 17, "mamba": 21}).items()
)
def test_layers_are_fused(hf, torch_device, name, most):
    from fewbits.hf._generation import records

    model = generation.load(name, torch_device, "bfloat16")
    run(model, prompt(torch_device, 1), 4)
    launches, text = generation.launches_of(model), hf.explain(model)
    steps = records.of(model).steps.latest().schedule.launches
    sources = sum(bool(getattr(each, "source", None)) for each in steps)  # a norm is still a launch
    assert len(launches) + sources <= most, launches
    assert ("as a CUDA graph" in text) == (torch_device != "cpu")


def test_an_activation_with_no_gate_is_one_load(hf, torch_device):
    """A GPU runs that within the product after it."""
    from fewbits.hf._generation import records

    model = every_architecture.quantized(every_architecture.make("starcoder2"), torch_device)
    generation.run(hf.optimize(model), every_architecture.prompt(torch_device, 1, 7, 0))
    launches = records.of(model).steps.latest().schedule.launches
    sources = [each for each in launches if getattr(each, "source", None) and not each.keeps_x]
    codes = [each.source.programs[0].code for each in sources]
    assert ["gelu_tanh", "identity"] in [[each.function for each in code] for code in codes]


@pytest.mark.parametrize("kind", ["mamba", "falcon_mamba", "jamba"])
def test_mamba_1_has_its_kernel_for_prompts_and_steps(hf, torch_device, kind):
    model = every_architecture.quantized(every_architecture.make(kind), torch_device)
    generation.run(hf.optimize(model), every_architecture.prompt(torch_device, 1, 7, 0))
    assert "recur" in generation.launches_of(model)
    assert "transformers read the prompt" not in hf.explain(model)


def test_small_matmuls_and_repeats_are_interpreted(hf, torch_device):
    model = every_architecture.quantized(every_architecture.make("gemma3n_text"), torch_device)
    generation.run(hf.optimize(model), every_architecture.prompt(torch_device, 1, 7, 0))
    assert {"bmm", "repeat"}.isdisjoint(generation.launches_of(model))
