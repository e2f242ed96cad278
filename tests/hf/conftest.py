"""What the tests of an optimized model share."""

import generation
import pytest
from generation import compare, prompt


@pytest.fixture
def warm(hf, torch_device):
    """A pair whose optimized model already has a step."""
    models = generation.pair("llama", torch_device)
    compare(*models, prompt(torch_device), steps=3)
    return models


@pytest.fixture
def observations(hf, monkeypatch):
    """The batch size of each step that is recorded."""
    from fewbits.hf._generation import step

    sizes, observe = [], step.observe

    def counted(model, shelf, now):
        sizes.append(len(now.given["input_ids"]))
        return observe(model, shelf, now)

    monkeypatch.setattr(step, "observe", counted)
    return sizes
